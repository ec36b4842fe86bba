//! What a sweep tells whoever runs it. The sweep itself prints nothing.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use collbench_analysis::tune::{Recommendation, SiteFile};
use collbench_comm::job::Job;
use collbench_core::Result;
use collbench_core::collective::Collective;
use collbench_run::{Row, Run, StoredTopology};

use super::layout::Layout;
use super::plan::Plan;
use crate::verdict::Verdict;

pub trait Observer: Send {
    /// Comes first, in every process. If the job `outlives_losses`, it goes on without any process but process 0.
    fn start(&mut self, processes: &Job, outlives_losses: bool) -> Result<()>;

    /// This process's ranks have ended their work.
    fn stop(&mut self);

    /// Only on process 0, and never while anything is timed.
    fn progress(&mut self, progress: Progress);

    /// Shows the outcome, on process 0. Every process ends with the verdict.
    fn finish(&mut self, outcome: Outcome) -> Result<Verdict>;
}

pub enum Progress<'a> {
    Notice(&'a str),
    Warning(&'a str),
    /// Metrics are served here.
    Serving(SocketAddr),
    /// A cell was wrong, failed or timed out.
    Fault(&'a Row),
    /// The plan's cells that have no rows yet are about to be measured.
    Sweeping {
        expected_time: Duration,
    },
    /// One turn of them has been.
    Swept {
        cells_done: u32,
        cells: u32,
        collective: Collective,
        bytes: u64,
        expected_time: Duration,
    },
    /// The tuner's search begins.
    Searching,
    /// The tuner is about to measure one size.
    Tuning {
        cells_done: usize,
        doing: &'static str,
        collective: Collective,
        bytes: u64,
    },
    Tuned {
        cells_done: usize,
        grid_cells: usize,
        folder: &'a Path,
    },
}

pub enum Outcome<'a> {
    /// Of a dry run.
    Planned(&'a Plan),
    /// Also of a sweep that has failed, with its rows so far.
    Swept {
        plan: &'a Plan,
        layout: &'a Layout,
        topologies: &'a [StoredTopology],
        run: &'a Run,
    },
    Tuned(&'a Tuned),
}

pub struct Tuned {
    pub advice: Recommendation,
    pub site: SiteFile,
    /// Where the advice's files are.
    pub folder: PathBuf,
    /// Whether any cell was wrong, failed or timed out.
    pub has_fault: bool,
}
