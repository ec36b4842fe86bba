//! What the page says of the runs: where they ran, what went wrong, and their settings.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use collbench_core::collective::Backend;
use collbench_core::collective::names::counted;
use collbench_run::{Axis, Engine, Row, Run, Split, Status};

use crate::tune::files::shell_word;
use crate::wording::{hosts, phrase, size_range};

/// As few of each path's last parts as tell the runs apart, since a page that is passed on needs no more.
pub fn short_names(runs: &[Run]) -> Vec<String> {
    let parts = |run: &Run| {
        let path = std::path::absolute(run.name()).unwrap_or_else(|_| run.name().into());
        let path: &Path = path.parent().filter(|_| path.ends_with("results.csv")).unwrap_or(&path);
        Vec::from_iter(path.iter().skip(1).map(|part| part.to_string_lossy().into_owned()))
    };
    let paths: Vec<Vec<String>> = runs.iter().map(parts).collect();
    let endings = |length: usize| {
        Vec::from_iter(paths.iter().map(|parts| parts[parts.len().saturating_sub(length)..].join("/")))
    };
    let longest = paths.iter().map(Vec::len).max().unwrap_or(0);
    let distinct = (1..=longest).map(endings).find(|names| BTreeSet::from_iter(names).len() == names.len());
    distinct.unwrap_or_else(|| {
        endings(1).iter().zip(1..).map(|(name, number)| format!("{name} ({number})")).collect()
    })
}

fn distinct<T: Ord>(values: impl IntoIterator<Item = T>, spell: impl Fn(T) -> String) -> String {
    Vec::from_iter(BTreeSet::from_iter(values).into_iter().map(spell)).join(", ")
}

pub fn facts(run: &Run) -> Vec<String> {
    let cells = || run.rows.iter().map(|row| &row.cell);
    let engine = |(engine, version): (Engine, Option<&str>)| match (engine, version) {
        (Engine::Native, _) => "Native engine".into(),
        (_, Some(version)) if version.starts_with("rccl") => version.replace('-', " ").to_uppercase(),
        (_, version) => format!("NCCL {}", version.unwrap_or_default()).trim_end().into(),
    };
    let gpus = run.info.devices.iter().filter(|device| device.ordinal.is_some());
    let facts = [
        distinct(cells().map(|cell| (cell.engine, cell.nccl_version.as_deref())), engine),
        shapes(run.rows.iter().filter(|row| row.cell.split == Split::None)),
        groups(run),
        distinct(gpus.map(|device| &device.name), String::clone),
        match run.info.cells as usize {
            // A search sets out to measure only a part of its grid, and more than the rows that it leaves here.
            _ if run.info.plan.is_search() => "a tuning search".into(),
            planned if planned > run.rows.len() => format!("{} of {planned} planned cells", run.rows.len()),
            _ => counted(run.rows.len(), "cell"),
        },
        run.info.started.get(..16).map(|minute| minute.replace('T', " ") + " UTC").unwrap_or_default(),
    ];
    facts.into_iter().filter(|fact| !fact.is_empty()).collect()
}

fn shapes<'a>(rows: impl Iterator<Item = &'a Row>) -> String {
    distinct(rows.map(|row| (row.cell.ranks, row.cell.nodes)), |(ranks, nodes)| {
        format!("{} on {}", counted(ranks as usize, "rank"), counted(nodes as usize, "node"))
    })
}

/// What its splits cover, and their groups' shapes. Empty without a split.
fn groups(run: &Run) -> String {
    let rows = || run.rows.iter().filter(|row| row.cell.split != Split::None);
    let names_the_whole = run.rows.iter().any(|row| row.cell.split == Split::None);
    match (shapes(rows()), BTreeSet::from_iter(rows().flat_map(|row| &row.location.nodes)).len()) {
        (shapes, _) if shapes.is_empty() => shapes,
        (shapes, nodes) if nodes == 0 || names_the_whole => format!("groups of {shapes}"),
        (shapes, nodes) => format!("{}, in groups of {shapes}", counted(nodes, "node")),
    }
}

/// What limits the worth of its figures.
pub fn cautions(run: &Run) -> Vec<&'static str> {
    let timed = || run.rows.iter().filter_map(|row| Some((row, row.timing?)));
    let lone = run.rows.iter().filter(|row| row.cell.ranks == 1).count();
    let cautions = [
        (run.rows.iter().any(|row| row.cell.backend == Backend::Cpu), "Ran on the CPU"),
        (run.info.shared_gpu, "Ranks shared a GPU: no link is measured"),
        (run.info.virtual_nodes, "Virtual nodes on one host"),
        (lone > 0 && lone == run.rows.len(), "One rank: no communication is measured"),
        (lone > 0 && lone < run.rows.len(), "Some cells have one rank, and measure no communication"),
        (timed().any(|(_, timing)| timing.interval_us().is_none()), "Times without intervals"),
        (timed().any(|(row, _)| row.wrong.is_none()), "Some results were not checked"),
        (run.is_unfinished() && !run.missing.is_empty(), "The sweep did not finish"),
    ];
    cautions.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text).collect()
}

/// Cells that have no time, for one reason.
pub struct Problem<'a> {
    pub status: Status,
    pub what: String,
    pub sizes: String,
    pub cells: usize,
    pub note: &'a str,
}

pub fn problems<'a>(runs: &'a [Run], names: &[String]) -> Vec<Problem<'a>> {
    let mut groups: BTreeMap<_, Vec<&Row>> = BTreeMap::new();
    for (run, row) in
        runs.iter().enumerate().flat_map(|(index, run)| run.rows.iter().map(move |row| (index, row)))
    {
        // A fault's note is its own, but skipped cells share theirs.
        let own = row.is_fault().then(|| setting(row));
        if row.status != Status::Ok {
            groups
                .entry((row.status, run, row.cell.collective, own, (!row.is_fault()).then_some(&row.note)))
                .or_default()
                .push(row);
        }
    }
    let problems = groups.into_iter().map(|((status, run, collective, _, _), rows)| {
        let run = if runs.len() > 1 { format!("{}: ", names[run]) } else { String::new() };
        let what = if status == Status::Skipped {
            distinct(rows.iter().map(|row| &row.cell.algorithm), ToString::to_string)
        } else {
            setting(rows[0])
        };
        let sizes = || rows.iter().map(|row| row.cell.bytes);
        let sizes = size_range(sizes().min().unwrap_or(0), sizes().max().unwrap_or(0));
        Problem {
            status,
            what: format!("{run}{collective}, {what}"),
            sizes,
            cells: rows.len(),
            note: &rows[0].note,
        }
    });
    problems.collect()
}

fn setting(row: &Row) -> String {
    let axes = [Axis::Engine, Axis::Algorithm, Axis::Protocol, Axis::Channels, Axis::Split];
    let setting = phrase(axes.map(|axis| (axis, row.cell.value(axis))));
    if row.location.nodes.is_empty() {
        setting
    } else {
        format!("{setting} on {}", hosts(&row.location.nodes))
    }
}

/// As a shell takes it. Empty if it is not known.
pub fn command(run: &Run) -> String {
    Vec::from_iter(run.info.command.iter().map(|word| shell_word(word))).join(" ")
}

/// Each term and its value.
pub fn details(Run { info, .. }: &Run) -> Vec<(String, String)> {
    let mut lines = vec![
        ("Id".to_owned(), info.id.clone()),
        ("Hosts".into(), info.hosts.join(", ")),
        ("Transports".into(), info.transports.join(", ")),
    ];
    lines.extend(info.versions.iter().map(|(name, version)| (format!("{name} version"), version.clone())));
    lines.extend(info.labels.iter().map(|(key, value)| (format!("Label {key}"), value.clone())));
    lines.extend(
        info.settings.iter().map(|each| (each.name.clone(), format!("{} ({})", each.value, each.origin))),
    );
    lines.retain(|(_, value)| !value.is_empty());
    lines
}
