//! NCCL's profiler interface. Start at [`Listener`], which a plugin implements to get NCCL's events as values.
//!
//! There are two plugins. A sweep's is in the binary. [`watch`] holds the one that runs inside a user's job.

pub mod abi;
mod listener;
mod step;
pub mod watch;

pub use listener::{Communicator, Event, Id, Listener, plugin, plugin_4};
pub use step::StepTimes;
