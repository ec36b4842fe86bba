//! One process's groups, calls and steps. Every time is on that process's own clock.

use std::path::PathBuf;
use std::sync::Arc;

use collbench_core::collective::{Collective, DataType};
use serde::{Deserialize, Serialize};

use crate::Setup;

/// A kind of record. Where a job left several, its calls are counted from the first in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    Kineto,
    FlightRecorder,
    NcclLog,
    Watch,
    Inspector,
}

/// What one file says of one process.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub source: Source,
    pub path: PathBuf,
    /// Its rank in the whole job.
    pub rank: Option<u32>,
    /// The ranks of the whole job.
    pub world: Option<u32>,
    pub host: Option<String>,
    /// Its process on that host, where Inspector says.
    pub pid: Option<u32>,
    /// Such as `NVIDIA H100 80GB HBM3`.
    pub gpu: Option<String>,
    /// Where its GPU is on its host.
    pub bus_id: Option<String>,
    /// The NCCL that was loaded, such as `2.27.3`.
    pub nccl_version: Option<String>,
    /// A trace's times count from this long after 1970, by its host's clock.
    pub epoch_us: f64,
    pub groups: Vec<Group>,
    /// In the order in which they were issued.
    pub calls: Vec<Call>,
    pub steps: Vec<Step>,
    /// When any kernel other than NCCL's ran, in order. It is exact during NCCL's, and coarser between them.
    pub compute: Vec<Span>,
    /// How long those kernels ran in all.
    pub compute_us: Option<f64>,
    /// The host's calls to CUDA that lasted 50 µs or more, such as those that wait for the GPU, in order.
    pub host_waits: Vec<Span>,
    /// Events that were not valid, and are left out.
    pub bad_events: u64,
    /// Calls that `watch` did not hear of.
    pub lost_calls: u64,
    /// What a log says besides its calls.
    pub setup: Option<Arc<Setup>>,
    /// Whether the file ends early, so that later calls may be lacking.
    pub is_cut_off: bool,
    /// Whether a dump is known to begin with the first call of its process.
    pub has_first_call: bool,
    pub liveness: Liveness,
    /// Processes whose logs show no chain of shared communicators between them have different numbers.
    pub linked_set: u32,
    /// Whether the log is of another run than the one that is judged, such as one before a restart.
    pub is_of_other_run: bool,
}

/// What a dump's times say of its rank at the moment of writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Liveness {
    Unknown,
    /// It had issued or finished a call no longer ago than is usual for it.
    Moving,
    /// It was in a call, for an unknown time, in which it had often waited and then gone on.
    OftenWaits,
    /// A call had timed out, or had waited far longer than any before.
    Stalled,
    /// Its process had ended or stopped long before, so its last calls may be lacking. Only `watch` tells this.
    Silent,
}

/// A communicator, or one of PyTorch's process groups.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Group {
    /// The same in all its members' records of one source.
    pub name: String,
    /// What the job calls it, such as `TENSOR_MODEL_PARALLEL_GROUP`.
    pub description: Option<String>,
    pub size: u32,
    /// Its members' ranks in the whole job, in the group's order. Empty if unknown.
    pub members: Arc<[u32]>,
    /// This process's rank in it, where the members may be unknown.
    pub position: Option<u32>,
    /// The hosts that it spans.
    pub nodes: Option<u32>,
    pub counters: Option<Counters>,
}

/// The last sequence numbers that one rank issued and completed in a group. They count calls that a dump has
/// forgotten too. After a send or a receive they hold that one's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub issued: u64,
    pub completed: u64,
}

/// One rank's part in a collective, or one send or receive.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    /// An index into [`Record::groups`].
    pub group: Option<u32>,
    pub operation: Operation,
    pub dtype: Option<DataType>,
    /// nccl-tests' size: the larger buffer.
    pub bytes: Option<u64>,
    /// The same number on all members for the same collective of a group. Inspector counts each collective apart.
    /// Sends and receives have numbers of their own, which differ between peers.
    pub sequence: Option<u64>,
    pub state: State,
    /// When the host issued it, or launched its kernel.
    pub issued_us: Option<f64>,
    /// Its time on the GPU, which includes waiting for peers.
    pub duration_us: Option<f64>,
    pub kernel: Option<Box<Kernel>>,
    /// Innermost frame first. Kept only where it may be shown.
    pub stack: Option<Arc<Vec<Frame>>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operation {
    /// `SendRecv` stands for a batch of sends and receives.
    Collective(Collective),
    /// To this rank of the whole job.
    Send(Option<u32>),
    /// From this rank of the whole job.
    Recv(Option<u32>),
    Barrier,
    #[default]
    Unknown,
}

/// How far a call had come when the record was written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// The record does not say.
    #[default]
    Unknown,
    /// Issued and unfinished. It may be running, since starts are recorded only on request.
    Scheduled,
    Started,
    Completed,
}

/// What a trace adds to a call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Kernel {
    pub span: Span,
    /// The part of it during which nothing was computed. Time that calls share counts for the one that began first.
    pub exposed_us: f64,
    /// An index into [`Record::steps`].
    pub step: Option<u32>,
    /// The host's thread that launched it.
    pub thread: Option<i64>,
}

/// A training step, as the host saw it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    pub number: u64,
    pub span: Span,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Span {
    pub start_us: f64,
    pub end_us: f64,
}

/// A line of a Python stack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Frame {
    pub function: String,
    pub file: String,
    pub line: u64,
}

impl Record {
    /// A record that says nothing yet.
    pub fn new(source: Source, path: impl Into<PathBuf>) -> Self {
        Self {
            source,
            path: path.into(),
            rank: None,
            world: None,
            host: None,
            pid: None,
            gpu: None,
            bus_id: None,
            nccl_version: None,
            epoch_us: 0.0,
            groups: Vec::new(),
            calls: Vec::new(),
            steps: Vec::new(),
            compute: Vec::new(),
            compute_us: None,
            host_waits: Vec::new(),
            bad_events: 0,
            lost_calls: 0,
            setup: None,
            is_cut_off: false,
            has_first_call: false,
            liveness: Liveness::Unknown,
            linked_set: 0,
            is_of_other_run: false,
        }
    }

    pub fn group_of(&self, call: &Call) -> Option<&Group> {
        self.groups.get(call.group? as usize)
    }
}

impl Operation {
    /// What a sweep measures for it.
    pub fn collective(self) -> Option<Collective> {
        match self {
            Self::Collective(collective) => Some(collective),
            Self::Send(_) | Self::Recv(_) => Some(Collective::SendRecv),
            Self::Barrier => Some(Collective::AllReduce),
            Self::Unknown => None,
        }
    }

    /// Whether only some members of the group take part.
    pub fn is_send_or_recv(self) -> bool {
        self.collective() == Some(Collective::SendRecv)
    }
}

impl State {
    pub fn is_unfinished(self) -> bool {
        matches!(self, Self::Scheduled | Self::Started)
    }
}

impl Span {
    pub fn duration_us(self) -> f64 {
        self.end_us - self.start_us
    }
}
