//! Run folders, and readers of what other programs print. Nothing here invents what a file does not say.
//!
//! [`Run::open`] reads a run folder, a bare `results.csv` or nccl-tests' logs into [`Row`]s, and [`RunWriter`] writes a
//! folder as a sweep goes. A row is the outcome of a [`Cell`], whose axes are declared in [`axes`].
//!
//! Each file of a folder has a module: `manifest`, `results`, `steps`, `events`, `clocks` and `journal`.
//! `docs/run-folder.md` describes their formats.

pub mod axes;
mod budget;
mod clocks;
mod events;
mod journal;
mod log;
mod manifest;
mod matrix;
mod overlap;
mod plan;
mod reader;
mod recording;
mod redact;
mod repair;
mod results;
mod row;
mod slowest;
mod split;
mod steps;
mod subcomms;
mod timing;
mod writer;

use std::path::Path;

use collbench_core::Error;

pub use axes::{Axis, Buffers, Cell, Engine, Env, Grid, Launch, Role};
pub use events::{Operations, TracedOperation};
pub use journal::Journal;
pub use log::{AbsentSizes, TestSetup};
pub use manifest::{RankDevice, RunInfo, StoredJob, StoredLinks, StoredSetting, StoredTopology};
pub use matrix::{Matrix, largest_total};
pub use overlap::{Overlap, OverlapTimes, Slowed};
pub use plan::{InputFile, InputFiles, PlanFlags, StoredPlan, TraceMode};
pub use reader::Run;
pub use recording::StepFile;
pub use redact::{is_secret, redact_command, redact_setting, redact_text, redact_url};
pub use results::note as text_field;
pub use row::{Row, Status, Used};
pub use slowest::{slowest, slowest_and_faulty};
pub use split::{Location, Split, host_of, node_names};
pub use steps::{Phase, StepTotal, for_each_phase, summarise};
pub use subcomms::{DEFAULT_ROUNDS, Nodes, Subcomm, SubcommShape};
pub use timing::Timing;
pub use writer::{Backup, BackupSource, BackupUpdate, Measured, RunWriter, TracingCost};

/// The version of the folder's layout and of every file in it.
const FORMAT: u32 = 1;

const MANIFEST_FILE: &str = "run.json";
const RESULTS_FILE: &str = "results.csv";
const STEPS_FILE: &str = "steps.csv";
const EVENTS_FILE: &str = "events.bin";
const CLOCKS_FILE: &str = "clocks.csv";
const JOURNAL_FILE: &str = "running";
const METRICS_FILE: &str = "metrics.prom";
pub const REPORT_FILE: &str = "report.html";
/// Where `sweep --tune` writes its advice.
pub const TUNED_FOLDER: &str = "tuned";

/// A failure to write a part of a run.
fn write_failure(path: &Path, cause: std::io::Error) -> Error {
    use std::io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    let advice = match cause.kind() {
        FileTooLarge => ". Finished rows are kept: raise `ulimit -f`, and complete a sweep with --resume",
        StorageFull | QuotaExceeded => {
            ". Finished rows are kept: make room, and complete a sweep with --resume"
        }
        _ => "",
    };
    Error::Failed(format!("writing {}: {cause}{advice}", path.display()))
}

#[cfg(any(test, feature = "samples"))]
pub mod samples;
#[cfg(test)]
mod saved_tests;
#[cfg(test)]
mod tests;
