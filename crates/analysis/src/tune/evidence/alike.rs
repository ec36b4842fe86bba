//! Chooses the runs that can be pooled: those of one GPU model, and for each shape those with the same settings.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use collbench_core::settings::is_per_host;
use collbench_core::{Result, settings};
use collbench_run::{Engine, Row, Run, RunInfo, Status, Used, slowest_and_faulty};

use super::platform::Platform;
use crate::tune::setting::is_limit;

/// The keys of a plan that change times and are no column of its rows.
const PLAN_KEYS: [&str; 6] = ["transport", "zero-copy", "rotate", "batch", "unalign", "planted-slowdown"];
/// They differ between hosts, and still decide which network a job gets.
const NETWORK_SETTINGS: [&str; 2] = [settings::SOCKET_IFNAME, settings::IB_HCA];

/// A run, and those of its rows that count.
pub struct Source<'a> {
    pub run: &'a Run,
    pub rows: Vec<&'a Row>,
}

impl<'a> Source<'a> {
    fn of(run: &'a Run) -> Self {
        let files = BTreeSet::from_iter(
            run.rows.iter().filter(|row| row.cell.is_msccl()).map(|row| &row.cell.algorithm),
        );
        // Where `auto` ran a file that was being swept, the row is not what a job gets by default.
        let is_mislabelled = |row: &Row| {
            !row.cell.is_msccl() && row.used.algorithm.as_ref().is_some_and(|it| files.contains(it))
        };
        // A lost process says nothing against a setting.
        let rows = run.rows.iter().filter(|row| row.location.lost.is_empty() && !is_mislabelled(row));
        Self { run, rows: slowest_and_faulty(rows) }
    }
}

/// What a run did not record is taken to be as in the others.
pub fn alike_runs<'a>(
    runs: &'a [Run],
    engine: Option<Engine>,
    warnings: &mut Vec<String>,
) -> Result<Vec<Source<'a>>> {
    let mut sources = Vec::from_iter(runs.iter().map(Source::of));
    let all = Vec::from_iter(sources.iter().flat_map(|source| source.rows.iter().copied()));
    let platform = Platform::choose(&all, engine)?;
    let counts = |row: &Row| Platform::of(row) == platform && row.status == Status::Ok;

    if let Some(chosen) = commonest(&sources, |run| gpu_model(&run.info), counts) {
        sources.retain(|Source { run, .. }| match gpu_model(&run.info).filter(|model| *model != chosen) {
            Some(model) => {
                warnings.push(format!(
                    "Left out: {}, which ran on {model}. The advice is for {chosen}.",
                    run.name()
                ));
                false
            }
            None => true,
        });
    }
    let shape = |row: &Row| (row.cell.ranks, row.cell.nodes);
    for (ranks, nodes) in BTreeSet::from_iter(all.iter().filter(|row| counts(row)).map(|row| shape(row))) {
        let is_of_shape = |row: &Row| Platform::of(row) == platform && shape(row) == (ranks, nodes);
        for setup in [nccl_settings, plan_flags] {
            let Some(chosen) = commonest(&sources, setup, |row| is_of_shape(row) && counts(row)) else {
                continue;
            };
            for Source { run, rows } in
                sources.iter_mut().filter(|it| it.rows.iter().any(|row| is_of_shape(row)))
            {
                let Some(difference) = setup(run).and_then(|own| difference(&own, &chosen)) else { continue };
                rows.retain(|row| !is_of_shape(row));
                warnings.push(format!(
                    "Left out: the rows of {} for {ranks} ranks, since {difference}.",
                    run.name()
                ));
            }
        }
    }
    sources.retain(|source| !source.rows.is_empty());
    Ok(sources)
}

pub fn gpu_model(run: &RunInfo) -> Option<String> {
    let gpus = run.devices.iter().filter(|device| device.ordinal.is_some() && !device.name.is_empty());
    let models = Vec::from_iter(BTreeSet::from_iter(gpus.map(|device| device.name.as_str())));
    (!models.is_empty()).then(|| models.join(" and "))
}

/// The value that most rows have, and of equals the first run's.
fn commonest<T: PartialEq>(
    sources: &[Source],
    value_of: impl Fn(&Run) -> Option<T>,
    counts: impl Fn(&Row) -> bool,
) -> Option<T> {
    let mut totals: Vec<(T, usize)> = Vec::new();
    for (source, value) in sources.iter().filter_map(|source| Some((source, value_of(source.run)?))) {
        let rows = source.rows.iter().filter(|row| counts(row)).count();
        match totals.iter_mut().find(|(known, _)| *known == value) {
            Some((_, total)) => *total += rows,
            None => totals.push((value, rows)),
        }
    }
    totals
        .into_iter()
        .rev()
        .filter(|&(_, rows)| rows > 0)
        .max_by_key(|&(_, rows)| rows)
        .map(|(value, _)| value)
}

/// Those under which a run's rows were measured. A bare table does not say.
fn nccl_settings(run: &Run) -> Option<BTreeMap<String, String>> {
    // A log's rows have some of them as their axes.
    let is_axis = |name: &str| {
        run.rows.iter().any(|Row { cell, .. }| match name {
            settings::ALGO => !cell.algorithm.is_auto(),
            settings::PROTO => cell.protocol.is_some(),
            _ => is_limit(name) && cell.channels.is_some(),
        })
    };
    let is_per_host_only = |name: &str| is_per_host(name) && !NETWORK_SETTINGS.contains(&name);
    let matters = |name: &str| !is_per_host_only(name) && (run.is_folder() || !is_axis(name));
    let settings = run.info.settings.iter().filter(|setting| matters(&setting.name));
    (!run.info.hosts.is_empty())
        .then(|| settings.map(|it| (it.name.clone(), it.value.trim().to_owned())).collect())
}

fn plan_flags(run: &Run) -> Option<BTreeMap<String, String>> {
    let plan = &run.info.plan;
    let matrix = plan.alltoallv.as_ref().map(|matrix| ("alltoallv".into(), matrix.to_string()));
    let flags =
        plan.flags.spelt().into_iter().filter(|(key, _)| PLAN_KEYS.contains(&key.as_str())).chain(matrix);
    run.is_folder().then(|| flags.map(|(key, value)| (format!("the plan's `{key}`"), value)).collect())
}

fn difference(own: &BTreeMap<String, String>, chosen: &BTreeMap<String, String>) -> Option<String> {
    let name = own.keys().chain(chosen.keys()).find(|&name| own.get(name) != chosen.get(name))?;
    let [own, chosen] = [own, chosen].map(|setup| setup.get(name).map_or("unset", String::as_str));
    Some(format!("{name} is {own} there, and {chosen} in the rows that the advice is from"))
}

/// Copies of the rows that all have NCCL's count of nodes, if that is not the count of hosts. Rows that did not run
/// lack it, and so do some of older releases.
pub fn with_nccl_nodes(rows: &[&Row]) -> Option<Vec<Row>> {
    let hosts = |row: &Row| (row.cell.ranks, row.cell.nodes);
    let differing =
        |row: &&Row| Some((hosts(row), row.used.nccl_nodes.filter(|&nodes| nodes != row.cell.nodes)?));
    let counts: HashMap<_, _> = rows.iter().filter_map(differing).collect();
    let complete = |&row: &&Row| {
        let nccl_nodes = row.used.nccl_nodes.or(counts.get(&hosts(row)).copied());
        Row { used: Used { nccl_nodes, ..row.used.clone() }, ..row.clone() }
    };
    (!counts.is_empty()).then(|| rows.iter().map(complete).collect())
}
