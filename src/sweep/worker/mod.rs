//! NCCL's worker processes. It reads its settings and loads its plugins once per process, and may hang or crash
//! where nothing can stop it, so it never runs in the sweep's own.
//!
//! A worker has a thread and a socket for each of its ranks. It ends when its standard input does.

mod serve;
mod supervise;

use std::io::{Read, Write};
use std::os::fd::RawFd;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use serve::serve;
pub use supervise::{Profile, WorkerRank, Workers};

use super::Fault;
use super::runner::Order;
use super::workload::Workload;
use crate::engine::nccl::{Options, Shape, Source};

/// The hidden command that makes this binary a worker.
pub const COMMAND: &str = "nccl-worker";

/// What a worker reads from its standard input.
#[derive(Serialize, Deserialize)]
struct WorkerConfig {
    library: PathBuf,
    ranks: u32,
    arena_bytes: u64,
    source: Source,
    /// Each of its ranks, with the socket that it has inherited for it.
    worker_ranks: Vec<(WorkerRank, RawFd)>,
    /// The last rank commits it.
    fault: Option<Fault>,
}

/// Each gets one answer.
#[derive(Serialize, Deserialize)]
enum Message {
    Invite,
    Connect { shape: Shape, invitation: Vec<u8> },
    Prepare { cell: u32, workload: Workload, options: Options },
    Obey { cell: u32, order: Order },
}

fn send(to: &mut impl Write, value: &impl Serialize) -> std::io::Result<()> {
    let mut frame = postcard::to_extend(value, vec![0; 8]).map_err(std::io::Error::other)?;
    let length = frame.len() as u64 - 8;
    frame[..8].copy_from_slice(&length.to_le_bytes());
    to.write_all(&frame)
}

fn receive<T: DeserializeOwned>(from: &mut impl Read) -> std::io::Result<T> {
    let (mut length, mut frame) = ([0; 8], Vec::new());
    from.read_exact(&mut length)?;
    from.take(u64::from_le_bytes(length)).read_to_end(&mut frame)?;
    postcard::from_bytes(&frame).map_err(std::io::Error::other)
}
