//! What a training job leaves behind, in one model. Start at [`read`], which gives a [`Record`] for each process in
//! each file. A reader fills in what its format says, and leaves the rest `None`.

mod files;
mod flight_recorder;
mod inspector;
mod json_stream;
mod kineto;
mod model;
mod nccl_log;
mod pickle;
mod pytorch;
mod ranks;
mod repeats;
mod runs;
pub mod spans;
mod stale;
#[cfg(test)]
mod tests;
mod unpack;
pub mod watch;

pub use files::{Problem, Records, read};
pub use model::*;
pub use nccl_log::{Fact, Plugin, Setup, Warning};
