//! A rank's way to whichever station runs a cell: its own for the native engine, or a worker's for NCCL.

use super::Plan;
use super::plan::Planned;
use super::station::{Order, Reply, Station};
use super::worker::Workers;
use super::workload::Workload;
use crate::engine::Native;
use crate::error::{Error, Result};
use crate::job::Job;

pub struct Stations<'a> {
    pub plan: &'a Plan,
    pub job: &'a Job,
    /// `None` if the plan has no native cell.
    pub native: Option<&'a mut Station<Native>>,
    pub workers: &'a Workers,
    /// The ordinal of the rank's GPU. The host has none.
    pub gpu: Option<u32>,
    /// Is told which cell is about to do something.
    pub at_cell: &'a dyn Fn(u32),
}

impl Stations<'_> {
    /// Makes the communicators that a cell needs, if they are not there. All ranks get the same outcome.
    pub fn connect(&mut self, planned: &Planned) -> Result<()> {
        (self.at_cell)(planned.cell.number);
        let Some(steering) = &planned.steering else { return Ok(()) };
        let (profile, shape) = (&steering.profile, steering.options.shape);
        self.workers.connect(self.job, profile, shape)?;
        self.workers.connect(self.job, profile, shape.profiled(profile.library.version))
    }

    pub fn prepare(&mut self, planned: &Planned, workload: &Workload) -> Result<()> {
        let (plan, cell) = (self.plan, planned.cell.number);
        match &planned.steering {
            Some(steering) => {
                self.workers.prepare(self.job.rank(), &steering.profile, cell, workload, steering.options)
            }
            None => self.native()?.prepare(cell, workload, plan.options(planned)),
        }
    }

    pub fn obey(&mut self, planned: &Planned, order: Order) -> Result<Reply> {
        (self.at_cell)(planned.cell.number);
        match &planned.steering {
            Some(steering) => {
                self.workers.obey(self.job.rank(), &steering.profile, planned.cell.number, order)
            }
            None => self.native()?.obey(planned.cell.number, order),
        }
    }

    /// Ends the other ranks' waits after `error`. Gives whether this rank was the first to do so, and the best
    /// account of what happened to it.
    pub fn abort(&mut self, planned: &Planned, error: Error) -> (bool, Error) {
        match (&planned.steering, self.native.as_deref_mut()) {
            (Some(steering), _) => (self.workers.kill(&steering.profile), error),
            (None, Some(Station { engine, .. })) => {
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
        match &planned.steering {
            Some(steering) => self.workers.dismiss(job, &steering.profile),
            None => {
                let station = self.native()?;
                station.clear();
                station.engine.connect(job)
            }
        }
    }

    fn native(&mut self) -> Result<&mut Station<Native>> {
        self.native
            .as_deref_mut()
            .ok_or_else(|| Error::Failed("the native engine has not been started".into()))
    }
}
