//! A rank's way to whichever runner runs a cell: its own for the native engine, or a worker's for NCCL.

use collbench_comm::job::Job;
use collbench_core::{Error, Result};

use super::Plan;
use super::plan::Planned;
use super::runner::{Order, Reply, Runner};
use super::worker::Workers;
use super::workload::Workload;
use crate::engine::Native;

pub struct Runners<'a> {
    pub plan: &'a Plan,
    pub job: &'a Job,
    /// `None` if the plan has no native cell.
    pub native: Option<&'a mut Runner<Native>>,
    pub workers: &'a Workers,
    /// The ordinal of the rank's GPU. The host has none.
    pub gpu: Option<u32>,
    /// Is told which cell is about to do something.
    pub at_cell: &'a dyn Fn(u32),
}

impl Runners<'_> {
    /// Makes the communicators that a cell needs, if they are not there. All ranks get the same outcome.
    pub fn connect(&mut self, planned: &Planned) -> Result<()> {
        (self.at_cell)(planned.cell.number);
        let Some(overrides) = &planned.overrides else { return Ok(()) };
        let (profile, shape) = (&overrides.profile, overrides.options.shape);
        self.workers.connect(self.job, profile, shape)?;
        self.workers.connect(self.job, profile, shape.profiled(profile.library.version))
    }

    pub fn prepare(&mut self, planned: &Planned, workload: &Workload) -> Result<()> {
        let (plan, cell) = (self.plan, planned.cell.number);
        match &planned.overrides {
            Some(overrides) => {
                self.workers.prepare(self.job.rank(), &overrides.profile, cell, workload, overrides.options)
            }
            None => self.native()?.prepare(cell, workload, plan.options(planned)),
        }
    }

    pub fn obey(&mut self, planned: &Planned, order: Order) -> Result<Reply> {
        (self.at_cell)(planned.cell.number);
        match &planned.overrides {
            Some(overrides) => {
                self.workers.obey(self.job.rank(), &overrides.profile, planned.cell.number, order)
            }
            None => self.native()?.obey(planned.cell.number, order),
        }
    }

    /// Ends the other ranks' waits after `error`. Gives whether this rank was the first to do so, and the best
    /// account of what happened to it.
    pub fn abort(&mut self, planned: &Planned, error: Error) -> (bool, Error) {
        match (&planned.overrides, self.native.as_deref_mut()) {
            (Some(overrides), _) => (self.workers.kill(&overrides.profile), error),
            (None, Some(Runner { engine, .. })) => {
                let is_first = engine.abort();
                // A launch that was refused after an abort has earlier ones behind it, which know more.
                (is_first, engine.stream.synchronize().err().filter(|_| !is_first).unwrap_or(error))
            }
            (None, None) => (true, error),
        }
    }

    /// Replaces whatever a cell's failure has left unusable. All ranks must call this.
    pub fn recover(&mut self, planned: &Planned) -> Result<()> {
        let job = self.job;
        match &planned.overrides {
            Some(overrides) => self.workers.dismiss(job, &overrides.profile),
            None => {
                let runner = self.native()?;
                runner.clear();
                runner.engine.connect(job)
            }
        }
    }

    fn native(&mut self) -> Result<&mut Runner<Native>> {
        self.native
            .as_deref_mut()
            .ok_or_else(|| Error::Failed("the native engine has not been started".into()))
    }
}
