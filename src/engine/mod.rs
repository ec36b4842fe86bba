//! The engines, which prepare, launch and time operations for whoever measures them.

mod native;
pub mod nccl;
mod stopwatch;

use std::time::Duration;

pub use native::Native;
use serde::{Deserialize, Serialize};
pub use stopwatch::Stopwatch;

use collbench_comm::Call;
use collbench_comm::device::Stream;
use collbench_core::Result;
use collbench_core::event::Trace;
use collbench_run::{Launch, Used};

/// One rank of a collective library. All ranks make the same calls in the same order.
pub trait Engine {
    type Options;
    /// A group of calls that can be launched any number of times.
    type Operation: Clone;
    /// Operations that are launched back to back.
    type Batch;

    /// Whether it refuses to receive into memory that it is still sending from.
    const REFUSES_RACES: bool;

    fn stream(&mut self) -> &mut Stream;

    fn prepare(&mut self, calls: &[Call], options: &Self::Options, traced: bool) -> Result<Self::Operation>;

    /// No rank may launch or make another batch until all have returned: on a shared GPU this may wait for
    /// running kernels, and NCCL's plugins serve a whole process.
    fn batch(&mut self, operations: Vec<Self::Operation>, launch: Launch) -> Result<Self::Batch>;

    /// A batch for [`Engine::time`]. It starts with a tiny operation that no rank finishes before all have begun
    /// it. The clock starts after that and the first `untimed` of `operations`.
    fn timed(
        &mut self,
        operations: Vec<Self::Operation>,
        untimed: usize,
        launch: Launch,
    ) -> Result<Self::Batch>;

    /// The cheapest such batch of one, for an estimate or a trace.
    fn single(&mut self, operation: &Self::Operation) -> Result<Self::Batch>;

    /// A batch of one whose launch [`Engine::report`] will follow.
    fn reported(&mut self, operation: &Self::Operation) -> Result<Self::Batch>;

    /// Queues a batch and returns.
    fn launch(&mut self, batch: &Self::Batch) -> Result<()>;

    /// Waits for all that is queued.
    fn wait(&mut self) -> Result<()>;

    /// Runs a timed batch, and returns how long it took this rank.
    ///
    /// Nothing starts until the whole batch is queued, as in a job whose host runs ahead of its GPU. Ranks that
    /// share a process queue behind one lock in the driver, and that would otherwise be all that small sizes show.
    fn time(&mut self, batch: &Self::Batch) -> Result<Duration> {
        self.stream().hold()?;
        self.launch(batch)?;
        self.wait()?;
        Stopwatch::read(Self::stopwatch(batch))
    }

    /// Only a timed batch has one.
    fn stopwatch(batch: &Self::Batch) -> Option<&Stopwatch>;

    /// What an operation ran with, once it has ended.
    fn report(&mut self, operation: &Self::Operation) -> Result<Report>;

    /// This rank's steps of a traced operation that has just ended.
    fn trace(&mut self, operation: &Self::Operation) -> Result<Trace>;

    /// The name of the schedule that an operation will run, if that is known before it does.
    fn schedule_name(_operation: &Self::Operation) -> Option<&str> {
        None
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    pub used: Used,
    /// Which form of the algorithm it was, if there are several.
    pub note: Option<String>,
}
