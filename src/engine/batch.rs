//! Operations that are launched back to back, and their timing, which is the same for both engines.

use std::ops::Range;
use std::time::Duration;

use collbench_comm::device::{Gemm, Marks};
use collbench_core::{Error, Result};
use collbench_run::Launch;

use super::EngineRank;

const START: usize = 0;
const END: usize = 1;

/// No rank may launch or make another batch until all have made this one: on a shared GPU that may wait for running
/// kernels, and NCCL's plugins serve a whole process.
pub struct Batch<E: EngineRank> {
    pub(super) operations: Vec<E::Operation>,
    /// On the host, a graph is only the list.
    pub(super) graph: Option<E::Graph>,
    /// Where the timed part starts and ends, if there is one.
    pub(super) marks: Option<Marks>,
    /// The operations before that part.
    untimed: usize,
}

impl<E: EngineRank> Batch<E> {
    pub fn new(engine: &mut E, operations: Vec<E::Operation>, launch: Launch) -> Result<Self> {
        Self { operations, graph: None, marks: None, untimed: 0 }.captured(engine, launch)
    }

    /// A batch that starts with a barrier. The clock starts after that and the first `untimed` of `operations`.
    pub fn timed(
        engine: &mut E,
        mut operations: Vec<E::Operation>,
        untimed: usize,
        launch: Launch,
    ) -> Result<Self> {
        operations.insert(0, engine.barrier(&operations[0])?);
        let marks = Some(Marks::new(engine.stream().device(), 2)?);
        Self { operations, graph: None, marks, untimed: 1 + untimed }.captured(engine, launch)
    }

    fn captured(mut self, engine: &mut E, launch: Launch) -> Result<Self> {
        if launch == Launch::Graph && engine.stream().device().gpu().is_some() {
            self.graph = Some(engine.capture(&self)?);
        }
        Ok(self)
    }

    /// Runs a timed batch, and returns how long it took this rank.
    ///
    /// Nothing starts until the whole batch is queued, as in a job whose host runs ahead of its GPU. Ranks that
    /// share a process queue behind one lock in the driver, and that would otherwise be all that small sizes show.
    pub fn time(&self, engine: &mut E) -> Result<Duration> {
        self.queue(engine)?;
        engine.wait()?;
        self.elapsed()
    }

    /// It starts once its stream is released.
    pub fn queue(&self, engine: &mut E) -> Result<()> {
        engine.stream().hold()?;
        engine.launch(self)
    }

    /// Of the timed part of the last launch.
    pub fn elapsed(&self) -> Result<Duration> {
        Ok(self.marks()?.between(START, END))
    }

    /// When the timed part of the last launch started and ended.
    pub fn span_ns(&self) -> Result<Range<u64>> {
        self.marks().map(|marks| marks.time_ns(START)..marks.time_ns(END))
    }

    /// Forgets the last launch, so that a GEMM can wait for the next.
    pub fn reset(&self) -> Result<()> {
        self.marks().map(|marks| marks.clear(START))
    }

    /// Queues a GEMM that starts when the timed part does.
    pub fn start_with(&self, gemm: &mut Gemm) -> Result<()> {
        gemm.queue_after(self.marks()?, START)
    }

    /// The mark that follows the operation at this position, if one does.
    pub(super) fn mark_after(&self, position: usize) -> Option<(&Marks, usize)> {
        let mark = [self.untimed, self.operations.len()].iter().position(|&count| count == position + 1)?;
        Some((self.marks.as_ref()?, [START, END][mark]))
    }

    fn marks(&self) -> Result<&Marks> {
        self.marks.as_ref().ok_or_else(|| Error::Failed("the batch was not made for timing".into()))
    }
}
