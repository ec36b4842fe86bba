//! A job's records as the workload that `tune` weighs settings by.

mod rank;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use collbench_analysis::tune::{Call, Usage, Workload};
use collbench_core::collective::distinct;
use collbench_core::collective::names::counted;
use collbench_core::{Error, Result};
use collbench_records::{Record, Records, Source};
use rank::RankCalls;

use crate::join::Job;

/// The nodes that NCCL counted, by a group's size and stride. A trace's host names do not show NVLink domains.
type NcclNodes = HashMap<(u32, Option<u32>), Option<u32>>;

/// `name` is for messages.
pub fn workload(name: &str, all: &Records) -> Result<Workload> {
    let (records, world) = (&all.records[..], crate::world(&all.records));
    let sources = BTreeSet::from_iter(records.iter().map(|record| record.source));
    let jobs = Vec::from_iter(sources.into_iter().map(|source| Job::of(records, source, world)));
    let nodes = nccl_nodes(&jobs);
    let Some((job, ranks)) =
        jobs.iter().map(|job| (job, RankCalls::of_job(job, &nodes))).find(|(_, ranks)| !ranks.is_empty())
    else {
        return Err(why_no_calls(name, records));
    };
    let garbled =
        garbled(records).into_iter().filter(|_| job.source == Source::NcclLog).map(|(path, count, first)| {
            format!("{path}: {} could not be read, first line {first}.", counted(count, "call"))
        });
    let problems = all.problems.iter().map(|problem| format!("{}: {}.", problem.file, problem.message));

    let mut calls = BTreeMap::<Call, Usage>::new();
    // Stages of a pipeline differ, so each kind of call counts as on the rank that makes it most often.
    for (call, usage) in ranks.iter().flat_map(RankCalls::usage) {
        let most = calls.entry(call).or_insert(usage);
        *most = if usage.count > most.count { usage } else { *most };
    }
    // The rank that waits least sets the job's pace.
    let with_steps = ranks
        .iter()
        .filter(|rank| rank.has_steps() && !job.has_cut_steps())
        .map(|rank| (rank.waiting_us(), rank));
    let pacing = with_steps.min_by(|a, b| a.0.total_cmp(&b.0));
    Ok(Workload {
        name: name.into(),
        calls,
        concurrent: ranks.iter().rev().flat_map(RankCalls::concurrent).collect(),
        ranks: Some(world),
        steps: pacing.map_or(Vec::new(), |(_, rank)| rank.steps()),
        warnings: garbled.chain(problems).collect(),
    })
}

fn is_from_nccl(source: Source) -> bool {
    matches!(source, Source::NcclLog | Source::Watch | Source::Inspector)
}

fn nccl_nodes(jobs: &[Job]) -> NcclNodes {
    let mut counts = NcclNodes::new();
    for job in jobs.iter().filter(|job| is_from_nccl(job.source)) {
        for group in job.groups.iter().filter(|group| group.nodes.is_some()) {
            let shape = job.shapes[group.shape];
            let known = counts.entry((shape.ranks, shape.stride)).or_insert(group.nodes);
            *known = known.filter(|_| *known == group.nodes);
        }
    }
    counts
}

/// Each log with calls that could not be read, their count, and the first one's line.
fn garbled(records: &[Record]) -> Vec<(String, usize, u64)> {
    distinct(records.iter().filter_map(|record| {
        let lines = &record.setup.as_ref()?.garbled;
        Some((record.path.display().to_string(), lines.len(), *lines.first()?))
    }))
}

/// Ranks that share a file garble a few of each other's lines, so only a log with no good line is refused for that.
fn why_no_calls(name: &str, records: &[Record]) -> Error {
    match garbled(records).first() {
        Some((path, _, line)) => Error::invalid(
            format_args!("{path}:{line}"),
            "a call needs its `count`, a known `datatype` and `[nranks=N]`",
        ),
        None => Error::invalid(
            name,
            "it lists no calls with their sizes. A log needs NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=COLL",
        ),
    }
}
