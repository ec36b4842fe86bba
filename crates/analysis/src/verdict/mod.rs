//! Whether a run's cluster is healthy: its bandwidth against expected figures, and who is at fault.
//! `docs/expected-bandwidth.md` gives the method.

mod bandwidth;
mod collapse;
mod figures;
mod machine;
pub(crate) mod reading;
#[cfg(test)]
mod tests;
mod traffic;
mod words;

use collbench_core::named_enum;
use collbench_run::Run;
use serde::Serialize;

pub use bandwidth::Bandwidth;
pub use figures::{Figure, Figures};
pub use machine::{Machine, gpu_model};
pub use reading::Standing;
pub use traffic::Traffic;
pub use words::{HEADINGS, bandwidth_lines, bandwidth_notes, slow_without_a_culprit, suspect_name};

use crate::explain::Suspect;
use crate::nodes::Checkup;
use crate::nodes::floor::Shortfall;

/// What `explain` and the report open with.
#[derive(Serialize)]
pub struct Assessment<'a> {
    pub status: Status,
    /// The status and its reasons, in a sentence.
    pub headline: String,
    pub bandwidth: Vec<Bandwidth<'a>>,
    /// Causes, sources, and what would give a missing figure, in sentences.
    pub notes: Vec<String>,
}

named_enum! {
    pub enum Status as "verdict" {
        /// The run is whole, has no fault or suspect, and every test in it is as expected.
        Healthy = "healthy",
        Unhealthy = "unhealthy",
        /// No fault was found, but something was not judged.
        Unknown = "unknown",
    }
}

impl<'a> Assessment<'a> {
    /// `suspects` are the ranks and links that the run's steps show.
    pub fn of(run: &'a Run, checkup: &Checkup, suspects: &[Suspect], figures: &'a Figures) -> Self {
        let bandwidth = Bandwidth::all(run, figures);
        let faults = words::faults(&bandwidth, checkup, suspects);
        let gaps = words::gaps(&bandwidth, checkup, run);
        let (status, headline) = if !faults.is_empty() {
            (Status::Unhealthy, format!("Not healthy: {}.", faults.join("; ")))
        } else if !gaps.is_empty() {
            (Status::Unknown, format!("Cannot tell: {}. No fault was found.", gaps.join(", and ")))
        } else {
            (Status::Healthy, words::all_clear(&bandwidth, checkup))
        };
        Self { status, headline, notes: bandwidth_notes(&bandwidth, figures), bandwidth }
    }

    /// A group below a floor of the user's own is a fault too, and a gate that fails for lack of a result leaves no all-clear.
    pub fn under_gate(self, below: &[Shortfall]) -> Self {
        let is_slow = below.iter().any(|it| matches!(it, Shortfall::Slow(best) if best.busbw_gb_s > 0.0));
        let (status, headline) = match self.status {
            Status::Healthy | Status::Unknown if is_slow => {
                (Status::Unhealthy, "Not healthy: --min-busbw is not met.")
            }
            Status::Healthy if !below.is_empty() => {
                (Status::Unknown, "Cannot tell: --min-busbw lacks a result or a figure. No fault was found.")
            }
            _ => return self,
        };
        Self { status, headline: headline.into(), ..self }
    }

    /// The tests that were held against a figure.
    pub fn reference(&self) -> Vec<&Bandwidth<'a>> {
        self.bandwidth.iter().filter(|it| it.expected_gb_s.is_some()).collect()
    }
}
