//! What a command found, and how all processes of a job come to end with the same.

use collbench_comm::job::Job;
use collbench_core::Result;
use serde::{Deserialize, Serialize};

/// What a command that ran found.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Sound,
    /// A wrong, failed or timed-out cell, or an invalid file.
    Fault,
}

/// Runs `finish` on process 0, and gives every process its outcome. The others wait for it, because a launcher that
/// sees one process fail kills the rest.
pub fn conclude(processes: &Job, finish: impl FnOnce() -> Result<Verdict>) -> Result<Verdict> {
    let own = (processes.rank() == 0).then(finish);
    let announced = processes.announce(|| own.clone());
    match own {
        Some(own) => own,
        None => announced?.unwrap_or(Ok(Verdict::Fault)),
    }
}
