//! What the user asked to sweep, and the devices that this comes to on this machine.

use std::time::Duration;

use collbench_core::collective::{
    Algorithm, Backend, Collective, DataType, GemmShape, Placement, Protocol, ReduceOp, Transport,
};
use collbench_core::named_enum;
use collbench_core::settings::Settings;
use collbench_run::{Buffers, DEFAULT_ROUNDS, Engine, Launch, Split};
use collbench_schedule::Slowdown;
use collbench_schedule::msccl::MscclFile;

use super::{Fault, Matrix};
use crate::engine::nccl;

/// An empty axis takes its default. In the axes of `Option`s, `None` is `auto`.
#[derive(Clone)]
pub struct Request {
    pub collectives: Vec<Collective>,
    pub sizes: Vec<u64>,
    /// Without the files, which are always swept. `None` takes the default, since an empty list is a choice.
    pub algorithms: Option<Vec<AlgorithmChoice>>,
    /// Whether `algorithms` was given as `all`, which with NCCL includes those that only it has.
    pub all_algorithms: bool,
    pub files: Vec<MscclFile>,
    pub protocols: Vec<Option<Protocol>>,
    pub channels: Vec<Option<u32>>,
    pub threads: Vec<Option<u32>>,
    pub aggregates: Vec<u32>,
    pub dtypes: Vec<DataType>,
    pub ops: Vec<ReduceOp>,
    pub placements: Vec<Placement>,
    /// `None` is every rank.
    pub roots: Vec<Option<u32>>,
    pub launches: Vec<Launch>,
    /// Empty is `auto`, until [`Request::choose_engines`].
    pub engines: Vec<Engine>,
    pub buffers: Vec<Buffers>,
    pub splits: Vec<Split>,
    /// The most rounds of pairs.
    pub rounds: u32,
    /// Those that the NCCL engine runs. There are none if it is not swept.
    pub nccl_libraries: Vec<nccl::Library>,
    /// The user's NCCL settings.
    pub settings: Settings,
    pub backend: Option<Backend>,
    pub requirements: Vec<Requirement>,
    pub ranks: Option<u32>,
    pub virtual_nodes: u32,
    /// The kind of every link inside a node. `None` takes the best of each.
    pub transport: Option<Transport>,
    pub matrix: Matrix,
    pub zero_copy: bool,
    /// Whether timed operations take turns on several sets of buffers.
    pub rotates: bool,
    /// The operations in a sample. `None` suits it to each cell.
    pub batch_length: Option<u64>,
    /// Shifts every buffer by this many elements.
    pub unalign: u64,
    pub cell_time: Duration,
    pub timeout: Duration,
    pub trace: TraceMode,
    /// Runs the host's lanes in an order drawn from this seed.
    pub shuffle: Option<u64>,
    pub fault: Option<Fault>,
    /// Whether only a search's part of the grid is measured.
    pub tune: bool,
    pub slowdown: Slowdown,
    /// Whether a matrix product also runs beside each cell. An inner `None` takes the back end's default shape.
    pub overlap: Option<Option<GemmShape>>,
}

/// A value of the algorithm axis.
#[derive(Clone)]
pub enum AlgorithmChoice {
    Auto,
    BuiltIn(Algorithm),
    NcclOnly(nccl::Algorithm),
    File(MscclFile),
}

named_enum! {
    pub enum Requirement as "requirement" {
        Cuda = "cuda",
        Rdma = "rdma",
        SeparateGpus = "separate-gpus",
    }
}

named_enum! {
    pub enum TraceMode as "trace mode" {
        Steps = "steps",
        Off = "off",
        /// The timed batches run the kernels that time every step, and no step is kept. It shows what tracing costs.
        Timed = "timed",
    }
}

impl Default for Request {
    fn default() -> Self {
        Self {
            collectives: Vec::new(),
            sizes: Vec::new(),
            algorithms: None,
            all_algorithms: false,
            files: Vec::new(),
            protocols: Vec::new(),
            channels: Vec::new(),
            threads: Vec::new(),
            aggregates: Vec::new(),
            dtypes: Vec::new(),
            ops: Vec::new(),
            placements: Vec::new(),
            roots: Vec::new(),
            launches: Vec::new(),
            engines: Vec::new(),
            buffers: Vec::new(),
            splits: Vec::new(),
            rounds: DEFAULT_ROUNDS,
            nccl_libraries: Vec::new(),
            settings: Settings::default(),
            backend: None,
            requirements: Vec::new(),
            ranks: None,
            virtual_nodes: 1,
            transport: None,
            matrix: Matrix::default(),
            zero_copy: true,
            rotates: true,
            batch_length: None,
            unalign: 0,
            cell_time: Duration::from_millis(25),
            timeout: Duration::from_secs(30),
            trace: TraceMode::Steps,
            shuffle: None,
            fault: None,
            tune: false,
            slowdown: Slowdown::default(),
            overlap: None,
        }
    }
}

impl AlgorithmChoice {
    pub const NCCL_ONLY: [Self; 2] =
        [Self::NcclOnly(nccl::Algorithm::Nvls), Self::NcclOnly(nccl::Algorithm::NvlsTree)];

    /// The file whose algorithm choice has this name.
    pub fn file_named<'a>(files: &'a [MscclFile], name: &str) -> Option<&'a MscclFile> {
        files.iter().find(|file| name.strip_prefix("msccl:") == Some(file.name()))
    }

    pub fn name(&self) -> String {
        match self {
            Self::Auto => "auto".into(),
            Self::BuiltIn(algorithm) => algorithm.to_string(),
            Self::NcclOnly(algorithm) => algorithm.to_string(),
            Self::File(file) => format!("msccl:{}", file.name()),
        }
    }
}
