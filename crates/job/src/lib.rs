//! Why a training job is stuck or slow, from its [`Records`]. Start at [`Diagnosis::of`]. Nothing here opens a file.

mod findings;
mod suspect;
mod traffic;
mod workload;

use collbench_records::Records;
use serde::Serialize;

pub use findings::Finding;
pub use suspect::{Suspect, SuspectKind};
pub use traffic::{GroupCalls, GroupShape, Parallelism, Traffic};
pub use workload::workload;

/// All answers about one job. It is what `--json` prints.
#[derive(Debug, Default, Serialize)]
pub struct Diagnosis {
    pub ranks: u32,
    /// The steps that the counted calls span.
    pub steps: Option<u32>,
    /// The median step.
    pub step_us: Option<f64>,
    pub traffic: Vec<Traffic>,
    pub groups: Vec<GroupShape>,
    /// The worst first.
    pub suspects: Vec<Suspect>,
    pub findings: Vec<Finding>,
}

impl Diagnosis {
    pub fn of(records: &Records) -> Self {
        Self { findings: findings::find(&records.records), ..Self::default() }
    }
}
