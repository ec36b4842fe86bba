//! What the user asked to sweep.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use collbench_analysis::tune::Workload;
use collbench_core::collective::{AlgorithmId, Backend, GemmShape, Transport};
use collbench_core::named_enum;
use collbench_core::settings::Settings;
use collbench_run::{DEFAULT_ROUNDS, Grid, Matrix, TraceMode};
use collbench_schedule::Slowdown;
use collbench_schedule::msccl::MscclFile;

use super::job_calls::{Concurrent, JobCall};
use super::variables::SweptVariables;
use super::workload::Fault;
use crate::engine::nccl;

#[derive(Clone, Default)]
pub struct Request {
    /// An empty axis takes its default. The engine's is `auto`, until [`Request::choose_engines`].
    pub grid: Grid,
    /// Whether the grid's algorithms were given as `all` or `none`.
    pub algorithm_set: Option<AlgorithmSet>,
    /// Each is one more algorithm.
    pub files: Vec<MscclFile>,
    /// Those that the NCCL engine runs. There are none if it is not swept.
    pub nccl_libraries: Vec<nccl::Library>,
    /// The `env` axis has their combinations.
    pub variables: SweptVariables,
    /// The user's NCCL settings.
    pub settings: Settings,
    pub machine: MachineRequest,
    pub method: Method,
    pub planted: PlantedFaults,
    /// The job whose own calls are measured, in place of a grid of collectives and sizes.
    pub workload: Option<Arc<Workload>>,
    /// Those calls, once [`Request::take_job_calls`] has put them on the machine.
    pub job_calls: Arc<BTreeSet<JobCall>>,
    /// Those of them that the job runs at once with others.
    pub concurrent_calls: Arc<BTreeMap<JobCall, Concurrent>>,
    /// Whether only a search's part of the grid is measured.
    pub tune: bool,
    /// Whether that search also tries other buffers than plain ones, as it does unless the user has named them.
    pub tries_buffers: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AlgorithmSet {
    /// With NCCL, it includes those that only NCCL has.
    All,
    /// An empty list is then a choice, and takes no default.
    None,
}

/// Where the ranks are to run.
#[derive(Clone)]
pub struct MachineRequest {
    pub backend: Option<Backend>,
    pub requirements: Vec<Requirement>,
    pub ranks: Option<u32>,
    pub virtual_nodes: u32,
    /// The kind of every link inside a node. `None` takes the best of each.
    pub transport: Option<Transport>,
    /// The most rounds of pairs.
    pub rounds: u32,
}

/// How each cell is measured.
#[derive(Clone)]
pub struct Method {
    pub cell_time: Duration,
    /// Whether advice will rest on the rows, so that noisy cells get more than that.
    pub is_search: bool,
    pub timeout: Duration,
    pub trace: TraceMode,
    pub zero_copy: bool,
    /// Whether timed operations take turns on several sets of buffers.
    pub rotates: bool,
    /// The operations in a sample. `None` suits it to each cell.
    pub batch_length: Option<u64>,
    /// Shifts every buffer by this many elements.
    pub unalign: u64,
    pub matrix: Matrix,
    /// Runs the host's lanes in an order drawn from this seed.
    pub shuffle: Option<u64>,
    /// Whether a matrix product also runs beside each cell. An inner `None` takes the back end's default shape.
    pub overlap: Option<Option<GemmShape>>,
}

/// What is to go wrong on purpose.
#[derive(Clone, Copy, Default)]
pub struct PlantedFaults {
    pub fault: Option<Fault>,
    pub slowdown: Slowdown,
}

named_enum! {
    pub enum Requirement as "requirement" {
        Cuda = "cuda",
        Rdma = "rdma",
        SeparateGpus = "separate-gpus",
    }
}

impl Default for MachineRequest {
    fn default() -> Self {
        Self {
            backend: None,
            requirements: Vec::new(),
            ranks: None,
            virtual_nodes: 1,
            transport: None,
            rounds: DEFAULT_ROUNDS,
        }
    }
}

impl Default for Method {
    fn default() -> Self {
        Self {
            cell_time: Duration::from_millis(25),
            is_search: false,
            timeout: Duration::from_secs(30),
            trace: TraceMode::Steps,
            zero_copy: true,
            rotates: true,
            batch_length: None,
            unalign: 0,
            matrix: Matrix::default(),
            shuffle: None,
            overlap: None,
        }
    }
}

impl Request {
    /// Whether the user left the algorithms to their default.
    pub fn has_default_algorithms(&self) -> bool {
        self.grid.algorithm.is_empty() && self.algorithm_set.is_none()
    }
}

/// The one of `files` that an algorithm stands for.
pub fn file_of<'a>(files: &'a [MscclFile], algorithm: &AlgorithmId) -> Option<&'a MscclFile> {
    let stem = algorithm.msccl()?;
    files.iter().find(|file| file.name() == stem)
}
