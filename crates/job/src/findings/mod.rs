//! What is set up wrongly, from NCCL's logs. `docs/job-findings.md` lists the kinds.

mod differences;
mod errors;
#[cfg(test)]
mod tests;
mod transports;

use std::collections::{BTreeMap, BTreeSet};

use collbench_analysis::wording::listed;
use collbench_core::named_enum;
use collbench_records::{Record, Setup};
use collbench_run::redact_setting;
use serde::Serialize;

/// A misconfiguration or an error.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub message: String,
}

named_enum! {
    pub enum FindingKind as "finding" {
        Error = "error",
        MixedVersions = "mixed-versions",
        MixedSettings = "mixed-settings",
        SocketFallback = "socket-fallback",
        PluginNotLoaded = "plugin-not-loaded",
        NoGpuDirect = "no-gpudirect",
        MissingAdapter = "missing-adapter",
        NoP2p = "no-p2p",
        NoNvls = "no-nvls",
    }
}

/// A process whose log was read.
#[derive(Clone, Copy)]
struct Logged<'a> {
    record: &'a Record,
    setup: &'a Setup,
}

/// The most important first.
pub fn find(records: &[Record]) -> Vec<Finding> {
    let logs = Logged::all(records);
    // Only processes that share communicators must agree.
    let mut linked = BTreeMap::<u32, Vec<&Record>>::new();
    records.iter().for_each(|record| linked.entry(record.linked_set).or_default().push(record));
    let within_sets = |find: fn(&[&Record], &[Logged]) -> Vec<String>| {
        linked.values().flat_map(|set| find(set, &Logged::all(set.iter().copied()))).collect()
    };
    let of_kind =
        |kind, messages: Vec<String>| messages.into_iter().map(move |message| Finding { kind, message });
    let kinds = [
        of_kind(FindingKind::Error, Vec::from_iter(errors::first(&logs))),
        of_kind(FindingKind::MixedVersions, within_sets(differences::versions)),
        of_kind(FindingKind::MixedSettings, within_sets(|_, logs| differences::settings(logs))),
        of_kind(FindingKind::SocketFallback, transports::sockets(&logs)),
        of_kind(FindingKind::PluginNotLoaded, transports::plugins(&logs)),
        of_kind(FindingKind::NoGpuDirect, transports::no_gpudirect(&logs)),
        of_kind(FindingKind::MissingAdapter, Vec::from_iter(differences::adapters(&logs))),
        of_kind(FindingKind::NoP2p, transports::no_p2p(&logs)),
        of_kind(FindingKind::NoNvls, transports::no_nvls(records, &logs)),
    ];
    kinds.into_iter().flatten().collect()
}

impl<'a> Logged<'a> {
    fn all(records: impl IntoIterator<Item = &'a Record>) -> Vec<Self> {
        records
            .into_iter()
            .filter_map(|record| Some(Self { record, setup: record.setup.as_deref()? }))
            .collect()
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.setup.variables.get(name).map(String::as_str)
    }

    /// As `NAME=VALUE` without any secret, if it is set.
    fn shown(&self, name: &str) -> Option<String> {
        Some(format!("{name}={}", redact_setting(name, self.variable(name)?)))
    }

    fn is_on(&self, name: &str) -> bool {
        self.variable(name).is_some_and(|value| value != "0")
    }
}

/// Some processes, such as `ranks 8-15 on gpu02`.
fn who<'a>(records: impl IntoIterator<Item = &'a Record>) -> String {
    let records = Vec::from_iter(records);
    let hosts =
        Vec::from_iter(BTreeSet::from_iter(records.iter().filter_map(|record| record.host.as_deref())));
    let ranks = Vec::from_iter(BTreeSet::from_iter(records.iter().filter_map(|record| record.rank)));
    let run = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let runs = listed(&Vec::from_iter(ranks.chunk_by(|a, b| a + 1 == *b).map(run)));
    let pid = records.first().and_then(|record| record.setup.as_ref()?.pid);
    let processes = match (ranks.len(), records.len(), pid) {
        (0, 1, Some(pid)) => format!("process {pid}"),
        (0, 1, None) => "a process".into(),
        (0, count, _) => format!("{count} processes"),
        (1, ..) => format!("rank {runs}"),
        _ => format!("ranks {runs}"),
    };
    if hosts.is_empty() { processes } else { format!("{processes} on {}", listed(&hosts)) }
}
