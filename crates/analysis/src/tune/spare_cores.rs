//! What a job loses if NCCL's threads take the cores that its own threads wake on.
//!
//! PyTorch passes the launching between two threads in each step. With no core to spare, the one that wakes lands on the
//! core of one of NCCL's, which then waits until Linux moves it. A sweep launches from one thread, so it does not show this.

use std::collections::BTreeMap;

use collbench_run::Row;

use super::calls::{Subject, Variant};
use super::setting::is_baseline;
use super::{Call, Options, Step, TimedCall, Workload};

/// How long a transfer then stalls. `docs/job-tuning.md` has the measurement.
const STALL_US: f64 = 2500.0;
/// With less than this more kept busy for each rank, two rows differ only by noise.
const LEAST_TAKEN: f64 = 0.5;

/// Whether a row leaves less than one core for each rank, where the other leaves clearly more.
pub fn takes_spare_cores(own: Option<f64>, other: Option<f64>) -> bool {
    own.zip(other).is_some_and(|(own, other)| own < 1.0 && other - own > LEAST_TAKEN)
}

impl TimedCall {
    /// How much longer it takes without spare cores.
    pub(super) fn stall_us(&self) -> f64 {
        STALL_US * f64::from(self.thread_changes)
    }
}

impl Workload {
    /// Their sum in a step, for the calls that have no spare cores.
    pub(super) fn stall_us(&self, lacks_cores: impl Fn(Call) -> bool) -> f64 {
        let calls = self.steps.iter().flat_map(|step| &step.calls);
        let stalled = calls.filter(|timed| timed.thread_changes > 0 && lacks_cores(timed.call));
        stalled.fold(0.0, |sum_us, timed| sum_us + timed.stall_us()) / self.steps.len().max(1) as f64
    }

    /// Whether stalls would make a step longer by more than this share.
    fn needs_spare_cores(&self, tolerance: f64) -> bool {
        let stall_us = self.stall_us(|_| true);
        self.steps.iter().any(|Step { duration_us, .. }| stall_us > tolerance * duration_us)
    }
}

/// All rows but those of limits and rules that take cores which the job needs.
pub fn leaving_spare_cores<'a>(rows: &[&'a Row], options: &Options) -> Vec<&'a Row> {
    if !options.workload.as_ref().is_some_and(|job| job.needs_spare_cores(options.tolerance)) {
        return rows.into();
    }
    let call = |row: &Row| (Subject::of(row), Variant::of(&row.cell), row.cell.bytes);
    let baseline = rows.iter().filter(|row| is_baseline(row));
    let by_default = BTreeMap::from_iter(baseline.filter_map(|row| Some((call(row), row.spare_cores?))));
    let leaves = |row: &&Row| {
        is_baseline(row) || !takes_spare_cores(row.spare_cores, by_default.get(&call(row)).copied())
    };
    rows.iter().copied().filter(leaves).collect()
}
