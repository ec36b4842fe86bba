//! NCCL's worker processes. It reads its settings and loads its plugins once per process, and may hang or crash
//! where nothing can stop it, so it never runs in the sweep's own.
//!
//! A worker has a thread and a socket for each of its ranks. It ends when its standard input does.

pub mod mps;
mod pool;
mod process;
mod protocol;
mod roster;
mod serve;

pub use pool::{Patience, Workers};
pub use process::WorkerSpec;
pub use protocol::{COMMAND, SecondGroup, WorkerJob, WorkerRank, WorkerRequest};
pub use roster::{ConnectedAlgorithm, MAX_WORKERS, Roster};
pub use serve::serve;
