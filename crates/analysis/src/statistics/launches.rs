//! On a shared GPU, each process adds a cost of its own to every eager launch, whatever the size.

use collbench_run::{Engine, Launch, Row};

/// By how much that cost may differ between processes, for each rank.
pub const LAUNCH_SLACK_US: f64 = 0.5;
pub const NCCL_LAUNCH_SLACK_US: f64 = 1.0;

/// The most that it may change a row's time. It is 0 for other launches and on separate GPUs.
pub fn launch_slack_us(row: &Row) -> f64 {
    let each_us = if row.cell.engine == Engine::Nccl { NCCL_LAUNCH_SLACK_US } else { LAUNCH_SLACK_US };
    if row.shared_gpu && row.cell.launch == Launch::Eager { each_us * f64::from(row.cell.ranks) } else { 0.0 }
}
