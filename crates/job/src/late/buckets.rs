//! Buckets of gradients travel while the backward pass goes on. A rank that waits in one stays ahead, and so waits in the
//! next for the same delay. Without a trace to show what was hidden, only the longest wait in a run of them counts.

use collbench_core::collective::Collective;
use collbench_records::{Call, Operation};
use foldhash::HashMap;

use crate::join::{Job, Process};
use crate::parallelism::{BULK_BYTES, by_description};
use crate::{GroupShape, Parallelism};

pub struct Buckets {
    /// By sequence number, the least time of any peer. It stands in where the last member may have left no record.
    transfers_us: HashMap<Option<u64>, f64>,
}

impl Buckets {
    /// `None` if these calls, by peer, are something else.
    pub fn of(shape: &GroupShape, operation: Operation, calls: &[&[&Call]]) -> Option<Self> {
        let sizes =
            Vec::from_iter(calls[0].iter().map(|call| call.bytes).filter(|it| *it >= Some(BULK_BYTES)));
        // Activations in a group without a description look much the same, but keep their size from call to call.
        let sizes_vary = 4 * sizes.windows(2).filter(|two| two[0] != two[1]).count() > sizes.len();
        let are_buckets =
            matches!(operation.collective(), Some(Collective::AllReduce | Collective::ReduceScatter))
                && shape.parallelism == Some(Parallelism::Data)
                && (sizes_vary || shape.description.as_deref().and_then(by_description).is_some());
        if !are_buckets || calls[0].iter().any(|call| call.kernel.is_some()) {
            return None;
        }
        let mut transfers_us = HashMap::default();
        for call in calls.iter().copied().flatten() {
            let least_us = transfers_us.entry(call.sequence).or_insert(f64::INFINITY);
            *least_us = call.duration_us.map_or(*least_us, |us| us.min(*least_us));
        }
        Some(Self { transfers_us })
    }

    /// A peer's time in its calls of one step.
    pub fn time_us(&self, job: &Job, process: &Process, calls: &[&Call]) -> f64 {
        let transfer_us = |call: &&Call| {
            let ranks = process.group_of(call).map(|group| job.size_of(group) as usize);
            let of_all = job.times(process, call).filter(|times| Some(times.members) == ranks);
            of_all.map_or_else(|| self.transfers_us[&call.sequence], |times| times.least_us)
        };
        let wait_us = |call: &&Call| call.duration_us.unwrap_or(0.0) - transfer_us(call);
        let runs = calls.chunk_by(|one, next| follows(one, next));
        runs.map(|run| run.iter().map(wait_us).fold(0.0, f64::max)).chain(calls.iter().map(transfer_us)).sum()
    }
}

/// Whether both are large, with no call of their group between them.
fn follows(one: &Call, next: &Call) -> bool {
    one.bytes.min(next.bytes) >= Some(BULK_BYTES)
        && one.sequence == next.sequence.and_then(|it| it.checked_sub(1))
}
