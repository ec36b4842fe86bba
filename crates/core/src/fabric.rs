//! What a communicator tells a run about its RDMA fabric.

use serde::{Deserialize, Serialize};

/// The fabric that a communicator found. It is stored in `run.json`, so fields may be added but never renamed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FabricOutline {
    pub libfabric: String,
    pub provider: String,
    pub rdma: bool,
    /// Whether a write and the word of it travel together, without a round trip between them.
    pub ordered: bool,
    pub max_message_bytes: u64,
    /// How registered buffers on GPUs reach the adapters. The host has none.
    pub gpu_memory: Option<String>,
    /// By rank.
    pub adapters: Vec<RankAdapters>,
}

/// The adapters that a rank's channels take in turn.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankAdapters {
    pub send: Vec<String>,
    pub receive: Vec<String>,
}
