//! Chooses the rows that can be pooled: those of one GPU model, and for each shape those with the same settings and network.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use collbench_core::collective::Transport;
use collbench_core::settings::is_per_host;
use collbench_core::{Result, settings};
use collbench_run::{Engine, Row, Run, RunInfo, Status, TestSetup, Used, slowest_and_faulty};

use super::hosts::on_unlike_hosts;
use super::platform::Platform;
use crate::grouped;
use crate::tune::setting::{Candidate, is_limit};

/// The keys of a plan that change times and are no column of its rows.
const PLAN_KEYS: [&str; 6] = ["transport", "zero-copy", "rotate", "batch", "unalign", "planted-slowdown"];
/// They differ between hosts, and still decide which network a job gets.
const NETWORK_SETTINGS: [&str; 2] = [settings::SOCKET_IFNAME, settings::IB_HCA];
/// It is another address in each job.
const RENDEZVOUS: &str = "NCCL_COMM_ID";

/// Names, as messages give them, and their values.
type Setup = BTreeMap<String, String>;

/// A run, and those of its rows that count.
pub struct Source<'a> {
    pub run: &'a Run,
    pub rows: Vec<&'a Row>,
}

/// The rows that can be pooled.
pub struct AlikeRuns<'a> {
    pub sources: Vec<Source<'a>>,
    pub gpu: Option<String>,
    /// Whether a setting is left out wholly, for some shape.
    pub lacks_settings: bool,
}

/// Rows of one run that were measured alike: all of them, or those of some tests in its logs.
struct Part<'a> {
    /// The position of its run.
    run: usize,
    name: String,
    gpu: Option<String>,
    /// NCCL's settings, the plan's flags and the network, each if it is known.
    setups: [Option<Setup>; 3],
    /// Whether it is of tests without NCCL's messages. They seem to have no settings, and must not outvote those that tell.
    lacks_debug_lines: bool,
    rows: Vec<&'a Row>,
}

impl<'a> Part<'a> {
    fn all_of(position: usize, run: &'a Run) -> Vec<Self> {
        let files = BTreeSet::from_iter(
            run.rows.iter().filter(|row| row.cell.is_msccl()).map(|row| &row.cell.algorithm),
        );
        // Where `auto` ran a file that was being swept, the row is not what a job gets by default.
        let is_mislabelled = |row: &Row| {
            !row.cell.is_msccl() && row.used.algorithm.as_ref().is_some_and(|it| files.contains(it))
        };
        // A lost process says nothing against a setting.
        let rows = run.rows.iter().filter(|row| row.location.lost.is_empty() && !is_mislabelled(row));
        let test_of = |row: &Row| run.setups.partition_point(|test| test.cells.end <= row.cell.number);
        let of_test = |((test, network), rows): ((usize, Option<Transport>), Vec<&'a Row>)| {
            let test = run.setups.get(test);
            let gpu = test.map_or_else(
                || gpu_model(&run.info),
                |test| joined(test.gpu_models.iter().map(String::as_str)),
            );
            let logged = || test?.network.clone().filter(|_| rows[0].cell.nodes > 1);
            let network = network
                .map(|it| it.to_string())
                .or_else(logged)
                .map(|it| [("the transport".into(), it)].into());
            let lacks_debug_lines =
                test.is_some_and(|test| test.settings.is_empty() && test.network.is_none());
            (
                (gpu, [nccl_settings(run, test, &rows), plan_flags(run), network], lacks_debug_lines),
                (test, rows),
            )
        };
        let tests = grouped(rows.map(|row| ((test_of(row), network(row)), row))).into_iter().map(of_test);
        let part =
            |((gpu, setups, lacks_debug_lines), tests): (_, Vec<(Option<&TestSetup>, Vec<&'a Row>)>)| {
                let name = match tests[0].0.filter(|_| run.setups.len() > 1) {
                    Some(first) if tests.len() > 1 => format!("{} and {} more", first.place, tests.len() - 1),
                    Some(only) => only.place.clone(),
                    None => run.name(),
                };
                Self {
                    run: position,
                    name,
                    gpu,
                    setups,
                    lacks_debug_lines,
                    rows: tests.into_iter().flat_map(|(_, rows)| rows).collect(),
                }
            };
        let mut parts = Vec::from_iter(grouped(tests).into_iter().map(part));
        parts.sort_by_key(|part| part.rows[0].cell.number);
        parts
    }
}

/// What a run did not record is taken to be as in the others.
pub fn alike_runs<'a>(
    runs: &'a [Run],
    engine: Option<Engine>,
    warnings: &mut Vec<String>,
) -> Result<AlikeRuns<'a>> {
    let mut parts = Vec::from_iter(runs.iter().enumerate().flat_map(|(at, run)| Part::all_of(at, run)));
    let all = Vec::from_iter(parts.iter().flat_map(|part| part.rows.iter().copied()));
    let platform = Platform::choose(&all, engine)?;
    let counts = |row: &Row| Platform::of(row) == platform && row.status == Status::Ok;

    let gpu = commonest(parts.iter(), |part| &part.gpu, counts);
    parts.retain(|part| {
        let other = part.gpu.as_ref().zip(gpu.as_ref()).filter(|(own, chosen)| own != chosen);
        let left_out = |(own, chosen)| {
            format!("Left out: {}, which ran on {own}. The advice is for {chosen}.", part.name)
        };
        warnings.extend(other.map(left_out));
        other.is_none()
    });
    let shape = |row: &Row| (row.cell.ranks, row.cell.nodes);
    for (ranks, nodes) in BTreeSet::from_iter(all.iter().filter(|row| counts(row)).map(|row| shape(row))) {
        let is_of_shape = |row: &Row| Platform::of(row) == platform && shape(row) == (ranks, nodes);
        for which in 0..3 {
            let Some(chosen) = commonest(
                parts.iter().filter(|part| !part.lacks_debug_lines),
                |part| &part.setups[which],
                |row| is_of_shape(row) && counts(row),
            ) else {
                continue;
            };
            for Part { name, setups, rows, .. } in
                parts.iter_mut().filter(|it| it.rows.iter().any(|row| is_of_shape(row)))
            {
                let Some(difference) = setups[which].as_ref().and_then(|own| difference(own, &chosen)) else {
                    continue;
                };
                rows.retain(|row| !is_of_shape(row));
                warnings.push(format!("Left out: the rows of {name} for {ranks} ranks, since {difference}."));
            }
        }
    }

    let placed = parts.iter().flat_map(|part| part.rows.iter().map(|&row| (&runs[part.run], row)));
    let unlike = on_unlike_hosts(placed.filter(|(_, row)| Platform::of(row) == platform), warnings);
    let kept = parts.into_iter().flat_map(|part| part.rows.into_iter().map(move |row| (part.run, row)));
    let source = |(at, mut rows): (usize, Vec<&'a Row>)| {
        rows.sort_by_key(|row| row.cell.number);
        Source { run: &runs[at], rows: slowest_and_faulty(rows) }
    };
    let sources = Vec::from_iter(grouped(kept.filter(|(_, row)| !unlike.ran(row))).into_iter().map(source));
    let setting = |row: &Row| (shape(row), Candidate::of(&row.cell));
    let settings =
        BTreeSet::from_iter(sources.iter().flat_map(|source| &source.rows).map(|row| setting(row)));
    let lacks_settings = all.iter().any(|row| counts(row) && !settings.contains(&setting(row)));
    Ok(AlikeRuns { sources, gpu, lacks_settings })
}

pub fn gpu_model(run: &RunInfo) -> Option<String> {
    let gpus = run.devices.iter().filter(|device| device.ordinal.is_some() && !device.name.is_empty());
    joined(gpus.map(|device| device.name.as_str()))
}

fn joined<'a>(models: impl Iterator<Item = &'a str>) -> Option<String> {
    let models = Vec::from_iter(BTreeSet::from_iter(models));
    (!models.is_empty()).then(|| models.join(" and "))
}

fn network(row: &Row) -> Option<Transport> {
    row.used.transport.filter(|transport| matches!(transport, Transport::Fabric | Transport::Tcp))
}

/// The value that most rows have, and of equals the first.
fn commonest<'p, T: PartialEq + Clone + 'p>(
    parts: impl Iterator<Item = &'p Part<'p>>,
    value_of: impl Fn(&'p Part) -> &'p Option<T>,
    counts: impl Fn(&Row) -> bool,
) -> Option<T> {
    let mut totals: Vec<(&T, usize)> = Vec::new();
    for (part, value) in parts.filter_map(|part| Some((part, value_of(part).as_ref()?))) {
        let rows = part.rows.iter().filter(|row| counts(row)).count();
        match totals.iter_mut().find(|(known, _)| *known == value) {
            Some((_, total)) => *total += rows,
            None => totals.push((value, rows)),
        }
    }
    let most = totals.into_iter().rev().filter(|&(_, rows)| rows > 0).max_by_key(|&(_, rows)| rows);
    most.map(|(value, _)| value.clone())
}

/// Those under which some rows were measured: their run's, or in a log their test's. A bare table does not say.
fn nccl_settings(run: &Run, test: Option<&TestSetup>, rows: &[&Row]) -> Option<Setup> {
    // A log's rows have some of them as their axes.
    let is_axis = |name: &str| {
        rows.iter().any(|Row { cell, .. }| match name {
            settings::ALGO => !cell.algorithm.is_auto(),
            settings::PROTO => cell.protocol.is_some(),
            _ => is_limit(name) && cell.channels.is_some(),
        })
    };
    let is_per_host_only = |name: &str| is_per_host(name) && !NETWORK_SETTINGS.contains(&name);
    let matters =
        |name: &str| !is_per_host_only(name) && name != RENDEZVOUS && (run.is_folder() || !is_axis(name));
    let all = match test {
        Some(test) => Vec::from_iter(&test.settings),
        None => run.info.settings.iter().map(|setting| (&setting.name, &setting.value)).collect(),
    };
    let settings = all.into_iter().filter(|(name, _)| matters(name));
    (!run.info.hosts.is_empty())
        .then(|| settings.map(|(name, value)| (name.clone(), value.trim().to_owned())).collect())
}

fn plan_flags(run: &Run) -> Option<Setup> {
    let plan = &run.info.plan;
    let matrix = plan.alltoallv.as_ref().map(|matrix| ("alltoallv".into(), matrix.to_string()));
    let flags =
        plan.flags.spelt().into_iter().filter(|(key, _)| PLAN_KEYS.contains(&key.as_str())).chain(matrix);
    run.is_folder().then(|| flags.map(|(key, value)| (format!("the plan's `{key}`"), value)).collect())
}

fn difference(own: &Setup, chosen: &Setup) -> Option<String> {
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
