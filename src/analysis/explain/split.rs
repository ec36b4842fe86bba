//! A critical path's legs, summed by part and by rank or link.

use std::collections::BTreeMap;

use serde::Serialize;

use super::path::{Leg, Part, Subject};
use crate::run::{Engine, Operation};

/// The parts of one traced operation's time.
#[derive(Debug, Serialize)]
pub struct Split {
    /// Its position among the cell's traced operations.
    pub operation: u16,
    /// From the first kernel step's start to the last one's end.
    pub length_ns: u64,
    /// The parts that the engine shows. They add up to the length.
    pub parts_ns: BTreeMap<Part, u64>,
    /// So do these. Longest first.
    pub stays: Vec<Stay>,
    /// Steps of the operation that were not stored, so that the path could not go through them.
    pub steps_missing: u64,
}

/// The time that the path spent on one rank, or on the link from it to `peer`.
#[derive(Debug, Serialize)]
pub struct Stay {
    pub rank: u32,
    pub peer: Option<u32>,
    pub length_ns: u64,
    pub parts_ns: BTreeMap<Part, u64>,
}

impl Split {
    pub(super) fn new(operation: &Operation, engine: Engine, legs: &[Leg]) -> Self {
        let mut parts_ns: BTreeMap<Part, u64> = Part::of(engine).iter().map(|&part| (part, 0)).collect();
        let mut by_subject = BTreeMap::<Subject, BTreeMap<Part, u64>>::new();
        for leg in legs {
            *parts_ns.entry(leg.part).or_default() += leg.length_ns;
            *by_subject.entry(leg.subject).or_default().entry(leg.part).or_default() += leg.length_ns;
        }
        let stay = |(Subject { rank, peer }, parts_ns): (_, BTreeMap<Part, u64>)| Stay {
            rank,
            peer,
            length_ns: parts_ns.values().sum(),
            parts_ns,
        };
        let mut stays: Vec<Stay> = by_subject.into_iter().map(stay).collect();
        stays.sort_by_key(|stay| std::cmp::Reverse(stay.length_ns));
        let steps = &operation.trace.kernel;
        let start_ns = steps.iter().map(|step| step.start_ns).min().unwrap_or_default();
        Self {
            operation: operation.index,
            length_ns: steps.iter().map(|step| step.end_ns() - start_ns).max().unwrap_or_default(),
            parts_ns,
            stays,
            steps_missing: operation.left_out + operation.trace.dropped,
        }
    }

    /// A time as a percentage of the length.
    pub fn percent(&self, time_ns: u64) -> f64 {
        100.0 * time_ns as f64 / self.length_ns.max(1) as f64
    }

    pub fn largest_part(&self) -> Part {
        self.parts_ns.iter().max_by_key(|&(_, time_ns)| time_ns).map_or(Part::Unseen, |(&part, _)| part)
    }
}

impl Stay {
    pub fn name(&self) -> String {
        Subject { rank: self.rank, peer: self.peer }.to_string()
    }
}
