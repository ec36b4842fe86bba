//! How the circumstances of two runs differ: hosts, devices, versions, settings and labels.

use std::collections::{BTreeMap, BTreeSet};

use collbench_run::Run;
use serde::Serialize;

#[derive(Debug, PartialEq, Serialize)]
pub struct Difference {
    pub what: String,
    pub first: String,
    pub second: String,
}

/// By name. A kind of fact that a run does not record is empty.
type Facts = BTreeMap<String, String>;

pub fn differences(first: &Run, second: &Run) -> Vec<Difference> {
    let mut differences = Vec::from_iter(hosts(first, second));
    differences.extend(differing(&machine(first), &machine(second), None));
    differences.extend(differing(&versions(first), &versions(second), None));
    // A log without debug lines, like a bare table, says nothing of settings.
    if [first, second].iter().all(|run| run.is_folder() || !run.info.settings.is_empty()) {
        differences.extend(differing(&settings(first), &settings(second), Some("unset")));
    }
    differences.extend(differing(&first.info.plan.flags.spelt(), &second.info.plan.flags.spelt(), None));
    differences
}

/// Only the hosts that the other run lacks, since a job may have thousands.
fn hosts(first: &Run, second: &Run) -> Option<Difference> {
    let [first, second] =
        [first, second].map(|run| BTreeSet::from_iter(run.info.hosts.iter().map(String::as_str)));
    let only = |one: &BTreeSet<&str>, other| match Vec::from_iter(one.difference(other).copied()) {
        names if names.is_empty() => "none".into(),
        names => names.join(", "),
    };
    (first != second && !first.is_empty() && !second.is_empty()).then(|| Difference {
        what: "hosts in one run only".into(),
        first: only(&first, &second),
        second: only(&second, &first),
    })
}

fn machine(run: &Run) -> Facts {
    let info = &run.info;
    let yes_or_no = |flag| if flag { "yes" } else { "no" }.to_owned();
    let facts = [
        ("devices", list(info.devices.iter().map(|device| &device.name))),
        ("transports", list(&info.transports)),
        ("shared GPU", yes_or_no(info.shared_gpu)),
        ("virtual nodes", yes_or_no(info.virtual_nodes)),
    ];
    facts
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}

fn versions(run: &Run) -> Facts {
    let mut versions = run.info.versions.clone();
    let in_rows = list(run.rows.iter().filter_map(|row| row.cell.nccl_version.as_ref()));
    if !in_rows.is_empty() {
        versions.remove("rccl");
        versions.insert("nccl".into(), in_rows);
    }
    versions.into_iter().map(|(name, version)| (format!("{name} version"), version)).collect()
}

fn settings(run: &Run) -> Facts {
    let settings = run.info.settings.iter().map(|setting| (setting.name.clone(), setting.value.clone()));
    settings
        .chain(run.info.labels.iter().map(|(key, value)| (format!("label {key}"), value.clone())))
        .collect()
}

fn list<'a>(values: impl IntoIterator<Item = &'a String>) -> String {
    Vec::from_iter(BTreeSet::from_iter(values.into_iter().map(String::as_str))).join(", ")
}

/// With `absent`, a fact that one run lacks has that value. Otherwise it is unknown.
fn differing(first: &Facts, second: &Facts, absent: Option<&str>) -> Vec<Difference> {
    let difference = |what: &String| {
        let [first, second] = [first, second].map(|facts| facts.get(what).map(String::as_str).or(absent));
        let (first, second) = first.zip(second).filter(|(first, second)| first != second)?;
        Some(Difference { what: what.clone(), first: first.into(), second: second.into() })
    };
    BTreeSet::from_iter(first.keys().chain(second.keys())).into_iter().filter_map(difference).collect()
}
