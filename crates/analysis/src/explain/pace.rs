//! Which rank sets the pace: it finds its data ready, while the others wait.
//!
//! On a GPU such a rank's steps overlap, and each is charged only from the end of the one before. So its moves look
//! quicker than they are.

use std::collections::BTreeMap;

use collbench_core::event::{KernelPhase, KernelStep};

use super::index::Index;
use crate::statistics::lower_median;

/// In healthy rings and trees, no rank waited in under a third as many of its steps as the middle rank did.
pub const MOST_WAITING: f64 = 1.0 / 8.0;

/// Each rank's steps that moved data, and those of them that began with a wait.
#[derive(Default)]
pub struct Pace(BTreeMap<u32, (u64, u64)>);

impl Pace {
    pub fn add(&mut self, index: &Index) {
        for step in index.trace.kernel.iter().filter(|step| step.bytes > 0) {
            let (steps, waits) = self.0.entry(step.rank).or_default();
            *steps += 1;
            *waits += u64::from(has_waited(step));
        }
    }

    /// If the rank sets the pace, the share of its steps that waited, and that of the middle rank.
    pub fn set_by(&self, rank: u32) -> Option<(f64, f64)> {
        let share = |&(steps, waits): &(u64, u64)| waits as f64 / steps as f64;
        let (own, usual) = (share(self.0.get(&rank)?), lower_median(self.0.values().map(share))?);
        (own < MOST_WAITING * usual).then_some((own, usual))
    }
}

pub fn has_waited(step: &KernelStep) -> bool {
    step.phase_ns.iter().sum::<u64>() > step.phase_ns[KernelPhase::Move as usize]
}
