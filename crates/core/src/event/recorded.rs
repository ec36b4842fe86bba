//! What is recorded of a program's communicator beside its steps. Files store these by their fields' names.

use serde::{Deserialize, Serialize};

use crate::collective::{AlgorithmId, Collective, DataType, Placement, Protocol, ReduceOp, Transport};

/// A rank whose steps are recorded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecordedRank {
    /// A random number that the communicator's ranks share.
    pub communicator: u32,
    pub rank: u32,
    pub ranks: u32,
    pub node: u32,
    pub nodes: u32,
    pub host: String,
    /// The name of its device.
    pub device: String,
    /// The GPU's number on its host. `None` on the CPU.
    pub ordinal: Option<u32>,
    pub shared_gpu: bool,
}

/// What one launch ran on one rank. For a group, the collective and the type are those of its largest call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecordedLaunch {
    pub collective: Collective,
    pub dtype: DataType,
    pub op: Option<ReduceOp>,
    pub root: Option<u32>,
    pub placement: Placement,
    /// Whether its buffers lay in windows.
    pub is_symmetric: bool,
    pub calls: u32,
    /// The sum of its calls' larger buffers. Of sends and receives, the larger of their sums.
    pub bytes: u64,
    pub algorithm: AlgorithmId,
    pub protocol: Protocol,
    pub channels: u32,
    pub threads: Option<u32>,
    pub transport: Transport,
    /// The sender and the receiver of each transfer with another rank. `None` for collectives.
    pub transfers: Option<Vec<[u32; 2]>>,
}
