//! Ranks and links that are not slow at every step, but now and then stop while everyone waits for them.

use std::collections::BTreeMap;

use collbench_core::event::KernelPhase;

use super::index::{Index, departure_ns};
use super::path::{Part, RankOrLink, Segment};
use crate::statistics::{chance_of_at_least, lower_median};

/// A stall is a segment of the critical path that lasts this long, and this many times what such work usually takes.
pub const MIN_STALL_NS: u64 = 1_000_000;
const MIN_STALL_FACTOR: f64 = 10.0;
/// A suspect's stalls are at least this share of everyone's, and this share of all traced time.
const MIN_SHARE_OF_STALLS: f64 = 0.6;
const MIN_SHARE_OF_TIME: f64 = 0.25;
/// A busy host stalls everyone. This is the chance allowed that one of them comes out worst so often by luck.
const MAX_CHANCE: f64 = 1e-3;

#[derive(Default)]
pub struct Stalls {
    /// For each operation that had any, each subject's stalled time.
    operations: Vec<BTreeMap<RankOrLink, u64>>,
    traced_ns: u64,
    ranks: usize,
}

/// The evidence against the one that stalled most.
pub struct Staller {
    pub subject: RankOrLink,
    pub stalled_ns: u64,
    pub traced_ns: u64,
    pub others_ns: u64,
    /// The operations in which it stalled longest, of those in which anyone stalled.
    pub worst_in: (usize, usize),
}

impl Stalls {
    pub fn add(&mut self, index: &Index, segments: &[Segment]) {
        self.traced_ns += segments.iter().map(|segment| segment.length_ns).sum::<u64>();
        self.ranks = self.ranks.max(index.ranks().len());
        let moves = index.trace.kernel.iter().map(|step| step.phase_ns[KernelPhase::Move as usize] as f64);
        let usual_move_ns = lower_median(moves).unwrap_or(0.0);
        let trips = index.proxy_sends().map(|send| {
            index.arrival_ns(send).unwrap_or(0).max(send.end_ns()).saturating_sub(departure_ns(send)) as f64
        });
        let usual_trip_ns = lower_median(trips).unwrap_or(0.0);
        // An outline's segments are sums, apart from the late start.
        let is_outline = segments.iter().any(|segment| segment.part == Part::Unseen);

        let mut stalled_ns = BTreeMap::new();
        for segment in segments.iter().filter(|segment| !is_outline || segment.part == Part::LaunchSkew) {
            let usual_ns = match segment.part {
                _ if segment.subject.peer.is_some() => usual_trip_ns,
                Part::Moving => usual_move_ns,
                _ => 0.0,
            };
            if segment.length_ns >= MIN_STALL_NS.max((MIN_STALL_FACTOR * usual_ns) as u64) {
                *stalled_ns.entry(segment.subject).or_default() += segment.length_ns;
            }
        }
        self.operations.extend((!stalled_ns.is_empty()).then_some(stalled_ns));
    }

    /// A stopped process also stops its proxy, and so its links. A link is blamed alone only if neither of its
    /// ranks stalls much by itself.
    pub fn staller(&self) -> Option<Staller> {
        let mut totals_ns = BTreeMap::<RankOrLink, u64>::new();
        for (&subject, stalled_ns) in self.operations.iter().flatten() {
            *totals_ns.entry(subject).or_default() += stalled_ns;
        }
        let judge = |(&subject, &own_ns): (&RankOrLink, &u64)| {
            let staller = self.judge(subject)?;
            (own_ns >= staller.stalled_ns / 5).then_some(staller)
        };
        totals_ns
            .iter()
            .filter_map(judge)
            .max_by_key(|staller| (staller.subject.peer.is_none(), staller.stalled_ns))
    }

    fn judge(&self, subject: RankOrLink) -> Option<Staller> {
        let is_its = |other: &RankOrLink| {
            *other == subject
                || subject.peer.is_none() && [Some(other.rank), other.peer].contains(&Some(subject.rank))
        };
        let (mut stalled_ns, mut others_ns, mut worst) = (0, 0, 0);
        for operation in &self.operations {
            let own_ns: u64 = operation.iter().filter(|(other, _)| is_its(other)).map(|(_, ns)| ns).sum();
            let others = operation.iter().filter(|(other, _)| !is_its(other)).map(|(_, &ns)| ns);
            worst += usize::from(others.clone().all(|other_ns| own_ns > other_ns));
            (stalled_ns, others_ns) = (stalled_ns + own_ns, others_ns + others.sum::<u64>());
        }
        let (operations, traced_ns) = (self.operations.len(), self.traced_ns);
        let is_suspect = stalled_ns as f64 >= MIN_SHARE_OF_STALLS * (stalled_ns + others_ns) as f64
            && stalled_ns as f64 >= MIN_SHARE_OF_TIME * traced_ns as f64
            && chance_of_at_least(worst, operations, self.luck()) * self.ranks as f64 <= MAX_CHANCE;
        is_suspect.then_some(Staller {
            subject,
            stalled_ns,
            traced_ns,
            others_ns,
            worst_in: (worst, operations),
        })
    }

    /// The chance that a healthy rank stalls longest in an operation. The path favours some, such as a tree's root.
    fn luck(&self) -> f64 {
        (2.0 / self.ranks as f64).min(0.5)
    }
}
