//! The engines, which prepare, launch and time operations for whoever measures them.

mod batch;
mod native;
pub mod nccl;

pub use batch::Batch;
use collbench_comm::Call;
use collbench_comm::device::{Buffer, Stream};
use collbench_core::Result;
use collbench_core::event::Trace;
use collbench_run::Used;
pub use native::Native;
use serde::{Deserialize, Serialize};

/// One rank of a collective library. All ranks make the same calls in the same order.
pub trait EngineRank: Sized {
    type Options;
    /// A group of calls that can be launched any number of times.
    type Operation: Clone;
    /// A batch that has been captured.
    type Graph;

    /// Whether it refuses to receive into memory that it is still sending from.
    const REFUSES_RACES: bool;

    fn stream(&mut self) -> &mut Stream;

    /// The memory in which all calls' buffers lie.
    fn arena(&self) -> &Buffer;

    fn prepare(&mut self, calls: &[Call], options: &Self::Options, traced: bool) -> Result<Self::Operation>;

    /// A tiny operation that no rank finishes before all have begun it, to go before `next`.
    fn barrier(&self, next: &Self::Operation) -> Result<Self::Operation>;

    fn capture(&mut self, batch: &Batch<Self>) -> Result<Self::Graph>;

    /// The cheapest timed batch of one, for an estimate or a trace.
    fn single(&mut self, operation: &Self::Operation) -> Result<Batch<Self>>;

    /// A batch of one whose launch [`EngineRank::report`] will follow.
    fn reported(&mut self, operation: &Self::Operation) -> Result<Batch<Self>>;

    /// Queues a batch and returns.
    fn launch(&mut self, batch: &Batch<Self>) -> Result<()>;

    /// Waits for all that is queued.
    fn wait(&mut self) -> Result<()>;

    /// What an operation ran with, once it has ended.
    fn report(&mut self, operation: &Self::Operation) -> Result<LaunchReport>;

    /// This rank's steps of a traced operation that has just ended.
    fn trace(&mut self, operation: &Self::Operation) -> Result<Trace>;

    /// The name of the schedule that an operation will run, if that is known before it does.
    fn schedule_name(_operation: &Self::Operation) -> Option<&str> {
        None
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct LaunchReport {
    pub used: Used,
    /// Which form of the algorithm it was, if there are several.
    pub note: Option<String>,
}
