//! A critical path's segments, summed by part and by rank or link.

use std::collections::BTreeMap;

use collbench_run::{Row, TracedOperation};
use serde::Serialize;

use super::path::{Part, RankOrLink, Segment};

/// The parts of one traced operation's time.
#[derive(Debug, Serialize)]
pub struct Breakdown {
    /// Its position among the cell's traced operations.
    pub operation: u16,
    /// From the first kernel step's start to the last one's end.
    pub length_ns: u64,
    /// The same work in the timed pass.
    pub untraced_ns: u64,
    pub limited_by: Part,
    /// The parts that the engine shows. They add up to `length_ns`.
    pub parts_ns: BTreeMap<Part, u64>,
    /// So do these. Longest first.
    pub stays: Vec<Stay>,
    /// Steps of the operation that were not stored, so that the path could not go through them.
    pub steps_missing: u64,
    /// Time may have moved between the parts by this much at each crossing between clocks.
    pub clock_error_ns: u64,
}

/// The time that the path spent on one rank, or on the link from it to `peer`.
#[derive(Debug, Serialize)]
pub struct Stay {
    pub rank: u32,
    pub peer: Option<u32>,
    pub length_ns: u64,
    pub parts_ns: BTreeMap<Part, u64>,
}

impl Breakdown {
    pub(super) fn new(
        operation: &TracedOperation,
        row: &Row,
        segments: &[Segment],
        clock_error_ns: u64,
    ) -> Self {
        let mut parts_ns: BTreeMap<Part, u64> =
            Part::of(row.cell.engine).iter().map(|&part| (part, 0)).collect();
        let mut by_subject = BTreeMap::<RankOrLink, BTreeMap<Part, u64>>::new();
        for segment in segments {
            *parts_ns.entry(segment.part).or_default() += segment.length_ns;
            *by_subject.entry(segment.subject).or_default().entry(segment.part).or_default() +=
                segment.length_ns;
        }
        let stay = |(RankOrLink { rank, peer }, parts_ns): (_, BTreeMap<Part, u64>)| Stay {
            rank,
            peer,
            length_ns: parts_ns.values().sum(),
            parts_ns,
        };
        let mut stays: Vec<Stay> = by_subject.into_iter().map(stay).collect();
        stays.sort_by_key(|stay| std::cmp::Reverse(stay.length_ns));
        let steps = &operation.trace.kernel;
        let start_ns = steps.iter().map(|step| step.start_ns).min().unwrap_or_default();
        let untraced_ns =
            row.timing.map_or(0.0, |timing| timing.median_us * 1e3 * f64::from(row.cell.aggregate)) as u64;
        Self {
            untraced_ns,
            limited_by: limit(&parts_ns, untraced_ns),
            operation: operation.index,
            length_ns: steps.iter().map(|step| step.end_ns() - start_ns).max().unwrap_or_default(),
            parts_ns,
            stays,
            clock_error_ns,
            steps_missing: operation.left_out + operation.trace.dropped,
        }
    }

    /// A time as a percentage of the length.
    pub fn percent(&self, time_ns: u64) -> f64 {
        100.0 * time_ns as f64 / self.length_ns.max(1) as f64
    }
}

impl Stay {
    pub fn name(&self) -> String {
        RankOrLink { rank: self.rank, peer: self.peer }.to_string()
    }
}

/// Cells are timed back to back, which can hide the skew of a single launch. It has if the untraced time is
/// nearer to the rest of the path than to all of it.
fn limit(parts_ns: &BTreeMap<Part, u64>, untraced_ns: u64) -> Part {
    let is_hidden = untraced_ns + parts_ns[&Part::LaunchSkew] / 2 < parts_ns.values().sum();
    let parts_ns = parts_ns.iter().filter(|&(&part, _)| !(is_hidden && part == Part::LaunchSkew));
    parts_ns.max_by_key(|&(_, time_ns)| time_ns).map_or(Part::Unseen, |(&part, _)| part)
}
