//! On a shared GPU, each process adds a cost of its own to every eager launch, whatever the size.

use collbench_core::collective::quantile::median;
use collbench_run::{Engine, Launch, Row};

/// By how much that cost may differ between processes, for each rank.
pub const LAUNCH_SLACK_US: f64 = 0.5;
pub const NCCL_LAUNCH_SLACK_US: f64 = 1.0;
/// Calls longer than this vary by more than the cost of a launch.
const SHORT_US: f64 = 100.0;
/// The sizes that must show an offset.
const LEAST_OFFSETS: usize = 2;

/// The most that it may change a row's time. It is 0 for other launches and on separate GPUs.
pub fn launch_slack_us(row: &Row) -> f64 {
    let each_us = if row.cell.engine == Engine::Nccl { NCCL_LAUNCH_SLACK_US } else { LAUNCH_SLACK_US };
    if row.shared_gpu && row.cell.launch == Launch::Eager { each_us * f64::from(row.cell.ranks) } else { 0.0 }
}

/// How much longer a launch takes in a second process than in a first, from the times of the same calls in both.
pub fn launch_offset_us(times_us: impl Iterator<Item = (f64, f64)>) -> f64 {
    let offsets_us =
        Vec::from_iter(times_us.filter(|it| it.0 < SHORT_US).map(|(first, second)| second - first));
    median(offsets_us.iter().copied()).filter(|_| offsets_us.len() >= LEAST_OFFSETS).unwrap_or(0.0)
}

/// A time of the second process, as the first would have had it. No more than `slack_us` is put down to launches.
pub fn without_offset_us(time_us: f64, offset_us: f64, slack_us: f64) -> f64 {
    time_us - offset_us.clamp(-slack_us, slack_us.min(time_us / 2.0))
}
