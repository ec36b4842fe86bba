//! The collective library, for CUDA and the CPU. It never prints, and knows nothing of sweeps.
//!
//! Start at [`Communicator`]. It joins ranks through a [`job`], picks a schedule and prepares it. An executor then runs
//! the schedule on a [`device`], and transports carry its messages. Each module uses only those listed before it here:
//! `job`, `device`, `transport`, `executor`, `communicator`.
//!
//! The `collbench` crate re-exports what programs need. The rest of this interface is for its benchmarks.
//!
//! Safe code cannot race on a buffer: launches, reads and writes reserve their ranges first. What reserves nothing is
//! `unsafe`: [`Communicator::join`], [`device::Buffer::from_raw`], [`device::Pattern`]'s functions and
//! [`device::cuda::CudaGraph::replay`].

#![warn(missing_docs, unnameable_types)]

mod communicator;
pub mod device;
mod executor;
pub mod job;
mod transport;

/// What libfabric offers on this host.
pub mod fabric {
    pub use crate::transport::fabric::{PROVIDER_VARIABLE, Provider, version};
}

#[cfg(feature = "test-hooks")]
pub use communicator::TestHooks;
pub use communicator::{
    AbortHandle, Call, Choice, Communicator, Config, GpuSharing, Graph, Options, Outline, Pairing, Prepared,
    Signature, SplitContext, StepRecorder, StepSink, StreamCalls, Used, Window, nodes_of, survey, this_host,
};
pub use executor::cuda::precompile;
