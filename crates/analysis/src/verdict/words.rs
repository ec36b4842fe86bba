//! The verdict's clauses, and the table of bandwidths with its notes.

use std::collections::BTreeSet;

use collbench_core::collective::names::counted;
use collbench_core::collective::{distinct, size};
use collbench_run::{Axis, Run, Status};

use super::bandwidth::{Bandwidth, LowGroup};
use super::collapse::Collapse;
use super::figures::{Figure, Figures, Kind};
use super::reading::{Standing, Test};
use crate::explain::Suspect;
use crate::nodes::{Checkup, Finding};
use crate::wording::{hosts, listed, phrase};

/// Those of [`bandwidth_lines`].
pub const HEADINGS: [&str; 7] = ["test", "machine", "groups", "size", "busbw (GB/s)", "expected", "result"];

fn is_or_are(count: usize) -> &'static str {
    if count == 1 { "is" } else { "are" }
}

fn collectives<'a>(tests: impl IntoIterator<Item = &'a Bandwidth<'a>>) -> Vec<&'static str> {
    distinct(tests.into_iter().map(|it| it.test.collective.name()))
}

pub fn suspect_name(Suspect { rank, peer, host, .. }: &Suspect) -> String {
    let host = host.as_ref().map_or(String::new(), |host| format!(" on {host}"));
    match peer {
        Some(peer) => format!("the link from rank {rank}{host} to rank {peer}"),
        None => format!("rank {rank}{host}"),
    }
}

/// A clause for each thing that is wrong, with whoever is at fault first.
pub fn faults(bandwidth: &[Bandwidth], checkup: &Checkup, suspects: &[Suspect]) -> Vec<String> {
    let mut culprits = distinct(checkup.findings.iter().filter_map(Finding::bad_node).map(String::from));
    culprits.extend(suspects.iter().map(suspect_name));
    let mut clauses = Vec::new();
    if !culprits.is_empty() {
        clauses.push(format!("{} {} at fault", listed(&culprits), is_or_are(culprits.len())));
    }
    let rest = checkup.findings.iter().filter(|it| it.bad_node().is_none());
    let (sets, others): (Vec<_>, Vec<_>) = rest.partition(|it| !it.sets.is_empty());
    if let Some(sets) = sets.first() {
        let how = if sets.share_of_median > 0.0 { "are slow" } else { "fail" };
        // A node in no set was not cleared.
        let cleared = BTreeSet::from_iter(&sets.nodes);
        let mut nodes =
            checkup.tables.iter().flat_map(|table| &table.scores).flat_map(|it| &it.location.nodes);
        let nobody = if culprits.is_empty() && nodes.all(|node| cleared.contains(node)) {
            "no node is bad, but "
        } else {
            ""
        };
        clauses.push(format!(
            "{nobody}{}, {how} only between each other, so suspect a switch or an uplink",
            sets.name
        ));
    }
    let others = Vec::from_iter(others.iter().map(|it| &it.name));
    if !others.is_empty() {
        clauses.push(format!(
            "the suspect{} {}",
            if others.len() == 1 { " is" } else { "s are" },
            listed(&others)
        ));
    }
    clauses.extend(slow_tests(bandwidth));
    clauses.extend(collapses(bandwidth));
    let wrong = checkup.faulty_cells.iter().filter(|it| it.status == Status::Wrong).count();
    clauses.extend((wrong > 0).then(|| format!("{} gave wrong results", counted(wrong, "cell"))));
    clauses.extend(match &checkup.dead[..] {
        [] => None,
        [hosts] => Some(format!("a test died on {}", place(hosts))),
        all if all.iter().all(|hosts| hosts.len() == 2) => Some(format!("tests died on {} pairs", all.len())),
        all => Some(format!("tests died in {} groups", all.len())),
    });
    clauses
}

/// The clauses for bandwidth that is too low where no bad node accounts for it, and no other group clears the nodes.
pub fn slow_without_a_culprit(bandwidth: &[Bandwidth], checkup: &Checkup) -> Vec<String> {
    let named = BTreeSet::from_iter(checkup.findings.iter().filter_map(Finding::bad_node));
    let is_open = |group: &LowGroup| {
        !group.are_hosts_cleared && group.hosts.iter().all(|node| !named.contains(node.as_str()))
    };
    let slow = slow_tests(bandwidth).filter(|_| bandwidth.iter().flat_map(|it| &it.low).any(is_open));
    slow.into_iter().chain(collapses(bandwidth)).collect()
}

fn collapses(bandwidth: &[Bandwidth]) -> Vec<String> {
    let clause = |(it, name): (&Bandwidth, String)| {
        let Collapse { bytes, busbw_gb_s, from_gb_s } = it.collapse?;
        Some(format!("{name} falls from {from_gb_s:.2} to {busbw_gb_s:.2} GB/s at {}", size::format(bytes)))
    };
    bandwidth.iter().zip(names(bandwidth)).filter_map(clause).collect()
}

/// The clause for the tests that are below their figure.
fn slow_tests(bandwidth: &[Bandwidth]) -> Option<String> {
    let low = || bandwidth.iter().filter(|it| it.status == Standing::Low);
    let names = Some(collectives(low())).filter(|names| !names.is_empty())?;
    let is_partly_low = |it: &Bandwidth| {
        let kind = |it: &Bandwidth| (it.test.collective, it.test.machine.nodes);
        bandwidth.iter().any(|other| kind(other) == kind(it) && other.low.len() < other.groups)
    };
    let groups = Vec::from_iter(low().flat_map(|it| &it.low));
    let place = if low().all(is_partly_low) {
        format!(" on {}", places(groups.iter().copied()))
    } else {
        String::new()
    };
    let cause = cause_among(&groups)
        .map_or(String::new(), |(place, cause)| format!(", {place}probably because {cause}"));
    Some(format!("{} {} slower than expected{place}{cause}", listed(&names), is_or_are(names.len())))
}

/// The first cause that any of these groups has. Before it comes `on HOSTS `, unless all have it.
fn cause_among<'a>(groups: &[&'a LowGroup<'a>]) -> Option<(String, &'a str)> {
    let cause = groups.iter().find_map(|it| it.cause)?;
    let own = Vec::from_iter(groups.iter().copied().filter(|it| it.cause == Some(cause)));
    Some((if own.len() < groups.len() { format!("on {} ", places(own)) } else { String::new() }, cause))
}

fn places<'a>(groups: impl IntoIterator<Item = &'a LowGroup<'a>>) -> String {
    listed(&distinct(groups.into_iter().map(|group| place(group.hosts))))
}

fn place(nodes: &[String]) -> String {
    match nodes {
        [] => "unknown hosts".into(),
        [one, other] => format!("{one} + {other}"),
        all => hosts(all),
    }
}

/// A clause for each thing that stands in the way of an all-clear.
pub fn gaps(bandwidth: &[Bandwidth], checkup: &Checkup, run: &Run) -> Vec<String> {
    let open = bandwidth.iter().filter(|it| it.status != Standing::AsExpected).count();
    let gaps = [
        (!run.missing.is_empty()).then(|| "some results are missing".into()),
        (checkup.not_judged.len() > run.missing.len()).then(|| "some nodes could not be judged".into()),
        match (open, bandwidth.len()) {
            _ if run.is_recording() => {
                Some("a job's calls wait for its computation, so their bandwidth is not judged".into())
            }
            (_, 0) => Some("no communication was timed".into()),
            (0, _) => None,
            (open, all) if open == all => {
                Some("there is no matching figure to judge the bandwidth by".into())
            }
            (open, all) => Some(format!("there is no matching figure for {open} of {all} tests")),
        },
    ];
    gaps.into_iter().flatten().collect()
}

pub fn all_clear(bandwidth: &[Bandwidth], checkup: &Checkup) -> String {
    let tests = match &collectives(bandwidth)[..] {
        [one] => format!("{one} is"),
        [one, other] => format!("{one} and {other} are"),
        all => format!("all {} collectives are", all.len()),
    };
    let nodes = if checkup.has_evidence() { ", and no node is at fault" } else { "" };
    let is_inside_nodes =
        bandwidth.iter().all(|it| it.test.machine.nodes == 1 && it.test.machine.gpu.is_some());
    let network = if is_inside_nodes { " The network was not measured." } else { "" };
    format!("Healthy: {tests} as expected{nodes}.{network}")
}

/// Each test's collective, and whatever else besides its machine tells it from the others.
fn names(bandwidth: &[Bandwidth]) -> Vec<String> {
    let axes = |Test { collective, engine, nccl_version, split, .. }: &Test| {
        [
            (Axis::Collective, collective.to_string()),
            (Axis::Engine, engine.to_string()),
            (Axis::NcclVersion, nccl_version.clone().unwrap_or_default()),
            (Axis::Split, split.to_string()),
        ]
    };
    let all = Vec::from_iter(bandwidth.iter().map(|it| axes(&it.test)));
    let is_told = [0, 1, 2, 3].map(|at| at == 0 || all.iter().any(|axes| axes[at] != all[0][at]));
    let name = |axes: &[(Axis, String); 4]| {
        phrase(
            axes.iter().zip(is_told).filter(|(_, is_told)| *is_told).map(|((axis, value), _)| (*axis, value)),
        )
    };
    all.iter().map(name).collect()
}

/// A line for each test, under [`HEADINGS`].
pub fn bandwidth_lines(bandwidth: &[Bandwidth]) -> Vec<[String; 7]> {
    let line = |(it, name): (&Bandwidth, String)| {
        [
            name,
            it.test.machine.to_string(),
            match (it.groups, it.range_gb_s) {
                (1, _) => "1".into(),
                (groups, [least, most]) => format!("{groups}, from {least:.1} to {most:.1}"),
            },
            size::format(it.bytes),
            format!("{:.2}", it.busbw_gb_s),
            it.expected_gb_s.map_or("-".into(), |gb_s| format!("{gb_s:.2}")),
            result(it),
        ]
    };
    bandwidth.iter().zip(names(bandwidth)).map(line).collect()
}

fn result(it: &Bandwidth) -> String {
    let ceiling = match (it.ceiling_gb_s, it.test.machine.nvlink_gb_s()) {
        (Some(gb_s), _) => format!("; the topology's ceiling is {gb_s:.0}"),
        (None, Some(gb_s)) if it.test.machine.nodes == 1 => format!("; a GPU's NVLinks carry {gb_s}"),
        _ => String::new(),
    };
    match (it.status, &it.low[..], it.figure) {
        (Standing::AsExpected, ..) => "as expected".into(),
        (_, [only], _) if it.groups == 1 => {
            format!("low, at {:.0}%", 100.0 * only.busbw_gb_s / only.expected_gb_s)
        }
        (Standing::Low, low, _) => format!("low in {} of {} groups", low.len(), it.groups),
        (Standing::OtherSettings, ..) => "no figure for these settings".into(),
        (Standing::OtherSizes, _, Some(figure)) => format!("needs {}{ceiling}", size::format(figure.bytes)),
        _ => format!("no matching figure{ceiling}"),
    }
}

/// What the lines leave out, in sentences.
pub fn bandwidth_notes(bandwidth: &[Bandwidth], figures: &Figures) -> Vec<String> {
    let mut notes = Vec::new();
    for (it, name) in bandwidth.iter().zip(names(bandwidth)) {
        let remarks = [low_groups(it), cause(it), missing_figure(it), traffic(it)];
        notes.extend(
            remarks.into_iter().flatten().map(|remark| format!("{name}, {}: {remark}.", it.test.machine)),
        );
    }
    let unmatched = figures.unmatched(&Vec::from_iter(bandwidth.iter().map(|it| &it.test)));
    notes.extend(unmatched.iter().map(|name| {
        format!("Nothing in {name} has the engine, collective, GPU, ranks, nodes and fabric of a test in this run.")
    }));
    notes.extend(distinct(bandwidth.iter().filter_map(|it| it.figure).map(source)));
    notes
}

fn low_groups(it: &Bandwidth) -> Option<String> {
    let slowest = it.low.first().filter(|_| it.groups > 1)?;
    let (gb_s, size) = (slowest.busbw_gb_s, size::format(slowest.bytes));
    let place =
        if it.low.len() == it.groups { "in every group".into() } else { format!("on {}", places(&it.low)) };
    Some(format!("low {place}, down to {gb_s:.2} GB/s at {size}"))
}

fn cause(it: &Bandwidth) -> Option<String> {
    let (place, cause) = cause_among(&Vec::from_iter(&it.low))?;
    Some(format!("{place}this is the bandwidth that such a machine has when {cause}"))
}

fn missing_figure(it: &Bandwidth) -> Option<String> {
    match (it.status, it.figure) {
        (Standing::NoFigure, _) if !it.fabrics.is_empty() => Some(format!(
            "figures depend on what joins the nodes, and there are some for `--fabric {}`",
            it.fabrics.join("` and `--fabric ")
        )),
        (Standing::OtherSizes, Some(Figure { busbw_gb_s, bytes, .. })) => {
            Some(format!("the nearest figure is {busbw_gb_s:.2} GB/s at {}. Measure that size", size::format(*bytes)))
        }
        (Standing::OtherSettings, _) => Some(
            "it is below the figure, which is for other settings. Measure the engine's own choice, with a sum of 16- or \
             32-bit numbers at an aligned size"
                .into(),
        ),
        _ => None,
    }
}

fn traffic(it: &Bandwidth) -> Option<String> {
    it.traffic.as_ref().map(|traffic| format!("bus bandwidth can exceed the wire's rate; {traffic}"))
}

fn source(Figure { kind, condition, source, .. }: &Figure) -> String {
    let what = if *kind == Kind::Threshold { "Pass threshold" } else { "Figures" };
    format!("{what} from {source}{}", condition.as_ref().map_or(String::new(), |it| format!(" ({it})")))
}
