//! A rank's way to whichever runner runs a cell: its own for the native engine, or a worker's for NCCL.

use std::sync::Arc;

use collbench_comm::device::Device;
use collbench_comm::job::Job;
use collbench_core::{Error, Result};

use super::plan::Plan;
use super::plan::PlannedCell;
use super::runner::{Command, Reply, Runner};
use super::worker::Workers;
use super::workload::CellWorkload;
use crate::engine::Native;

pub struct Runners {
    /// `None` if the plan has no native cell.
    pub native: Option<Runner<Native>>,
    pub workers: Arc<Workers>,
    /// That of the rank's sub-communicator.
    pub job: Arc<Job>,
    pub device: Device,
}

impl Runners {
    /// Makes the communicators that a cell needs, if they are not there. All ranks get the same outcome.
    pub fn connect(&mut self, planned: &PlannedCell) -> Result<()> {
        let Some(overrides) = &planned.overrides else { return Ok(()) };
        let (spec, comm_config) = (&overrides.spec, overrides.options.comm_config);
        self.workers.connect(&self.job, spec, comm_config)?;
        self.workers.connect(&self.job, spec, comm_config.profiled(spec.library.version))
    }

    pub fn prepare(&mut self, plan: &Plan, planned: &PlannedCell, workload: &CellWorkload) -> Result<()> {
        let cell = planned.cell.number;
        match &planned.overrides {
            Some(overrides) => {
                self.workers.prepare(self.job.rank(), &overrides.spec, cell, workload, overrides.options)
            }
            None => self.native()?.prepare(cell, workload, plan.options(planned)),
        }
    }

    pub fn execute(&mut self, planned: &PlannedCell, command: Command) -> Result<Reply> {
        match &planned.overrides {
            Some(overrides) => {
                self.workers.execute(self.job.rank(), &overrides.spec, planned.cell.number, command)
            }
            None => self.native()?.execute(planned.cell.number, command),
        }
    }

    /// Ends the other ranks' waits after `error`. Gives whether this rank was the first to do so, and the best
    /// account of what happened to it.
    pub fn abort(&mut self, planned: &PlannedCell, error: Error) -> (bool, Error) {
        match (&planned.overrides, &mut self.native) {
            (Some(overrides), _) => (self.workers.kill(&overrides.spec), error),
            (None, Some(Runner { engine, .. })) => {
                let is_first = engine.abort();
                // A launch that was refused after an abort has earlier ones behind it, which know more.
                (is_first, engine.stream.synchronize().err().filter(|_| !is_first).unwrap_or(error))
            }
            (None, None) => (true, error),
        }
    }

    /// Replaces whatever a cell's failure has left unusable. All ranks must call this.
    pub fn recover(&mut self, planned: &PlannedCell) -> Result<()> {
        let job = &self.job.clone();
        match &planned.overrides {
            Some(overrides) => self.workers.discard(job, &overrides.spec),
            None => {
                let runner = self.native()?;
                runner.clear();
                runner.engine.reconnect(job)
            }
        }
    }

    fn native(&mut self) -> Result<&mut Runner<Native>> {
        self.native.as_mut().ok_or_else(|| Error::Failed("the native engine has not been started".into()))
    }
}
