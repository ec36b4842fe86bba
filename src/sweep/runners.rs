//! A rank's way to whichever runner runs a cell: its own for the native engine, or a worker's for NCCL.

use std::collections::HashMap;
use std::sync::Arc;

use collbench_comm::device::Device;
use collbench_comm::job::Job;
use collbench_core::{Error, Result};

use super::plan::{CellOverrides, Plan, PlannedCell};
use super::runner::{Command, Reply, Runner};
use super::worker::{ConnectedAlgorithm, Roster, WorkerSpec, Workers};
use super::workload::CellWorkload;
use crate::engine::Native;
use crate::engine::nccl::{CommConfig, NcclOptions};

/// NCCL's default buffers for one connection, under all three protocols.
const CONNECTION_BYTES: u64 = 10 << 20;
/// On each channel, a rank receives from one peer in a ring and three in a tree. PAT and sends add about a logarithm.
const RING_AND_TREE: u32 = 4;

pub struct Runners {
    /// `None` if the plan has no native cell.
    pub native: Option<Runner<Native>>,
    pub workers: Arc<Workers>,
    /// That of the rank's sub-communicator.
    pub job: Arc<Job>,
    pub device: Device,
    roster: Roster,
    /// The ranks that take memory from the device.
    sharing: u32,
    /// What a new worker takes of the device for their buffers.
    worker_bytes: u64,
    /// What must be free before a cell starts, since NCCL allocates as it connects.
    reserve_bytes: u64,
    /// What the first cells need, until their workers are started.
    first_workers: Vec<CellOverrides>,
    /// Those that have yet to connect, and how that began.
    starting: Vec<(CellOverrides, Result<()>)>,
    /// Why some of them failed, until a cell has reported that.
    unreported: HashMap<(Arc<WorkerSpec>, CommConfig), Error>,
}

impl Runners {
    /// `sharing` ranks take memory from the device, and none has its buffers yet.
    pub fn new(plan: &Plan, workers: Arc<Workers>, job: Arc<Job>, device: Device, sharing: u32) -> Self {
        let worker_bytes = plan.totals.arena_bytes * u64::from(sharing);
        let spare_bytes =
            device.free_bytes().unwrap_or(0).saturating_sub(worker_bytes * plan.totals.arenas());
        let (roster, reserve_bytes) = (Roster::new(device.ordinal(), sharing), spare_bytes / 4);
        let (first_workers, starting) = (plan.totals.first_workers.clone(), Vec::new());
        Self {
            native: None,
            workers,
            job,
            device,
            roster,
            sharing,
            worker_bytes,
            reserve_bytes,
            first_workers,
            starting,
            unreported: HashMap::new(),
        }
    }

    /// The steps that get the first cells' workers ready side by side, since each takes a second to reach its GPU and
    /// another to load NCCL's kernels. All ranks must take them in this order.
    pub const READYING: [fn(&mut Self) -> Result<()>; 3] =
        [Self::start_workers, Self::connect_workers, Self::await_workers];

    /// As many as fit in half of the free memory.
    fn start_workers(&mut self) -> Result<()> {
        if self.first_workers.is_empty() {
            return Ok(());
        }
        let mut left_bytes = self.device.free_bytes().map_or(u64::MAX, |free| free / 2);
        let fitting = self.first_workers.iter().take(self.roster.max_workers).take_while(|first| {
            let left = left_bytes.checked_sub(self.worker_bytes + self.connections_bytes(first.options));
            left.inspect(|&left| left_bytes = left).is_some()
        });
        let count = self.job.reduce(&fitting.count(), |all| all.into_iter().min().unwrap_or(0))?;
        for first in std::mem::take(&mut self.first_workers).into_iter().take(count) {
            self.roster.add(&first.spec, &[first.options.comm_config]);
            self.workers.start_early(&first.spec);
            self.starting.push((first, Ok(())));
        }
        Ok(())
    }

    fn connect_workers(&mut self) -> Result<()> {
        for (first, begun) in &mut self.starting {
            *begun = self.workers.begin_connecting(&self.job, &first.spec, first.options.comm_config);
        }
        Ok(())
    }

    /// So that none starts while a cell is timed. A failure is left for the first cell that it concerns.
    fn await_workers(&mut self) -> Result<()> {
        for (CellOverrides { spec, options }, begun) in std::mem::take(&mut self.starting) {
            if let Err(error) = self.workers.finish_connecting(&self.job, &spec, options.comm_config, begun) {
                self.retire(&spec)?;
                self.unreported.insert((spec, options.comm_config), error);
            }
        }
        Ok(())
    }

    /// Whether a cell needs no new communicator.
    pub fn is_connected(&self, planned: &PlannedCell) -> bool {
        let overrides = planned.overrides.as_ref();
        overrides.is_none_or(|it| self.roster.missing(&it.spec, &it.options.communicators()) == 0)
    }

    /// Retires idle workers until a cell fits beside those admitted since [`Runners::release_all`], and says whether it
    /// does. The first always does. All ranks must call this, and all get the same answer.
    pub fn admit(&mut self, planned: &PlannedCell) -> Result<bool> {
        let Some(overrides) = &planned.overrides else { return Ok(true) };
        let spec = &overrides.spec;
        while !self.roster.is_empty() && !self.has_room(planned, spec, overrides.options)? {
            let Some(idle) = self.roster.next_to_retire(spec) else { return Ok(false) };
            self.retire(&idle)?;
        }
        self.roster.add(spec, &overrides.options.communicators());
        Ok(true)
    }

    /// Lets the workers of the cells so far be retired.
    pub fn release_all(&mut self) {
        self.roster.release_all();
    }

    /// Whether every rank has room for a cell, in its roster and on its device.
    fn has_room(&self, planned: &PlannedCell, spec: &WorkerSpec, options: NcclOptions) -> Result<bool> {
        let communicators = options.communicators();
        // Where ranks share a GPU, a communicator connects its algorithms as it is made.
        let connecting = match self.sharing == 1 && !self.roster.has_run(spec, algorithm(planned, options)) {
            true => communicators.len(),
            false => self.roster.missing(spec, &communicators),
        };
        let needed = self.reserve_bytes.max(self.connections_bytes(options) * connecting as u64)
            + if self.roster.has_worker(spec) { 0 } else { self.worker_bytes };
        let has_enough = self.roster.has_room(spec, &communicators)
            && self.device.free_bytes().is_none_or(|free| free >= needed);
        self.job.reduce(&has_enough, |all| !all.contains(&false))
    }

    /// What one communicator may take of the device.
    fn connections_bytes(&self, options: NcclOptions) -> u64 {
        let channels = options.comm_config.most_channels.filter(|_| self.device.gpu().is_some()).unwrap_or(0);
        CONNECTION_BYTES * u64::from(channels * self.sharing * (RING_AND_TREE + self.job.ranks().ilog2()))
    }

    fn retire(&mut self, spec: &WorkerSpec) -> Result<()> {
        self.roster.remove(spec);
        self.workers.discard(&self.job, spec)
    }

    /// Makes the communicators that a cell needs, if they are not there. All ranks get the same outcome.
    pub fn connect(&mut self, planned: &PlannedCell) -> Result<()> {
        let Some(overrides) = &planned.overrides else { return Ok(()) };
        let connect = |comm_config| match self.unreported.remove(&(overrides.spec.clone(), comm_config)) {
            Some(error) => Err(error),
            None => self.workers.connect(&self.job, &overrides.spec, comm_config),
        };
        overrides.options.communicators().into_iter().try_for_each(connect)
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

    /// Whether NCCL may connect inside a cell's first calls. Its own choice may be a new algorithm at any size.
    pub fn may_connect(&self, planned: &PlannedCell) -> bool {
        planned.overrides.as_ref().is_some_and(|it| {
            it.options.forced.is_none() || !self.roster.has_run(&it.spec, algorithm(planned, it.options))
        })
    }

    /// Says that a cell has run on each of its communicators.
    pub fn note_run(&mut self, planned: &PlannedCell) {
        if let Some(overrides) = &planned.overrides {
            self.roster.note_run(&overrides.spec, algorithm(planned, overrides.options));
        }
    }

    /// A command that `may_connect` gets longer than the cell's time-out.
    pub fn execute(&mut self, planned: &PlannedCell, command: Command, may_connect: bool) -> Result<Reply> {
        match &planned.overrides {
            Some(overrides) => self.workers.execute(
                self.job.rank(),
                &overrides.spec,
                planned.cell.number,
                command,
                may_connect,
            ),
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
            Some(overrides) => self.retire(&overrides.spec),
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

fn algorithm(planned: &PlannedCell, options: NcclOptions) -> ConnectedAlgorithm {
    (options.comm_config, planned.cell.collective, options.forced.map(|forced| forced.algorithm))
}
