//! The collective library, for CUDA and the CPU. It never prints, and knows nothing of sweeps.
//!
//! Start at [`Communicator`]. It joins ranks through a [`job`], picks a schedule and prepares it. An executor then runs
//! the schedule on a [`device`], and transports carry its messages. Each module uses only those listed before it here:
//! `job`, `device`, `transport`, `executor`, `communicator`.

mod communicator;
pub mod device;
pub mod executor;
pub mod job;
pub mod transport;

pub use communicator::{
    Call, Choice, Communicator, Config, Graph, MAX_RANKS, Options, Outline, Pairing, Prepared, Surroundings,
    Tenants, Used, nodes_of, survey, this_host,
};
