//! What the sweep and a worker say to each other.

use std::io::{Read, Write};
use std::os::fd::RawFd;
use std::path::PathBuf;

use collbench_run::Split;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::engine::nccl::{Allocator, CommConfig, NcclOptions};
use crate::sweep::runner::Command;
use crate::sweep::workload::{CellWorkload, Fault};

/// The hidden command that makes this binary a worker.
pub const COMMAND: &str = "nccl-worker";

/// What a worker reads from its standard input.
#[derive(Serialize, Deserialize)]
pub struct WorkerConfig {
    pub library: PathBuf,
    pub allocator: Allocator,
    pub job: WorkerJob,
    /// Each of its ranks, with the socket that it has inherited for it.
    pub ranks: Vec<(WorkerRank, RawFd)>,
}

/// What all workers of a sub-communicator have in common.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct WorkerJob {
    pub ranks: u32,
    pub arena_bytes: u64,
    /// The last rank commits it.
    pub fault: Option<Fault>,
}

/// A rank of this process.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct WorkerRank {
    pub rank: u32,
    /// `None` is the host.
    pub gpu: Option<u32>,
    /// Each virtual node gets workers of its own.
    pub virtual_node: Option<u32>,
}

/// A rank's place in a second group, whose calls run at once with a cell's.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SecondGroup {
    pub split: Split,
    pub rank: u32,
    pub ranks: u32,
    pub arena_bytes: u64,
}

/// Each gets one answer.
#[derive(Serialize, Deserialize)]
pub enum WorkerRequest {
    UniqueId,
    IsConnected(CommConfig),
    Connect {
        comm_config: CommConfig,
        unique_id: Vec<u8>,
    },
    Prepare {
        cell: u32,
        workload: CellWorkload,
        options: NcclOptions,
    },
    Execute {
        cell: u32,
        command: Command,
    },
    /// For the rank's runner in that group, which is made when first asked.
    In(SecondGroup, Box<WorkerRequest>),
    /// Times a cell beside what that group's runner has queued.
    TimeBeside {
        group: SecondGroup,
        cell: u32,
        salt: u64,
    },
}

pub fn send(to: &mut impl Write, value: &impl Serialize) -> std::io::Result<()> {
    let mut frame = postcard::to_extend(value, vec![0; 8]).map_err(std::io::Error::other)?;
    let length = frame.len() as u64 - 8;
    frame[..8].copy_from_slice(&length.to_le_bytes());
    to.write_all(&frame)
}

pub fn receive<T: DeserializeOwned>(from: &mut impl Read) -> std::io::Result<T> {
    let (mut length, mut frame) = ([0; 8], Vec::new());
    from.read_exact(&mut length)?;
    from.take(u64::from_le_bytes(length)).read_to_end(&mut frame)?;
    postcard::from_bytes(&frame).map_err(std::io::Error::other)
}
