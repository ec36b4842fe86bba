//! The sweep's side: it starts a worker when a cell first needs it, and replaces one that hangs or dies.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use collbench_comm::job::Job;
use collbench_core::threads::lock;
use collbench_core::{Error, Result};
use serde::de::DeserializeOwned;

use super::process::{WorkerSet, WorkerSpec};
use super::protocol::{WorkerJob, WorkerRank, WorkerRequest};
use crate::engine::nccl::{CommConfig, NcclOptions};
use crate::sweep::runner::{Command, Reply};
use crate::sweep::workload::CellWorkload;

/// The least time allowed for starting and connecting, which take long on a large cluster.
const SETUP_TIME: Duration = Duration::from_secs(120);
/// A communicator that NCCL has failed to make this often is not tried again.
const MAX_FAILED_CONNECTS: u32 = 2;

/// How long an answer may take. It is never less than a cell's time-out.
#[derive(Clone, Copy)]
pub enum Patience {
    Command,
    /// NCCL may connect inside it.
    FirstCall,
    Setup,
}

/// The workers of a sub-communicator's ranks in this process.
pub struct Workers {
    job: WorkerJob,
    ranks: Vec<WorkerRank>,
    timeout: Duration,
    running: Mutex<HashMap<WorkerSpec, Arc<Running>>>,
    failed_connects: Mutex<FailedConnects>,
}

struct Running {
    workers: WorkerSet,
    /// The communicators that each rank has made there.
    connected: Mutex<HashSet<(u32, CommConfig)>>,
}

/// For each rank, how often a communicator could not be made, and the last reason.
type FailedConnects = HashMap<(u32, WorkerSpec, CommConfig), (u32, Error)>;

impl Workers {
    pub fn new(job: WorkerJob, ranks: Vec<WorkerRank>, timeout: Duration) -> Self {
        Self { job, ranks, timeout, running: Mutex::default(), failed_connects: Mutex::default() }
    }

    /// Starts a worker without waiting for it.
    pub fn start_early(&self, spec: &WorkerSpec) {
        // A failure shows when it is to connect.
        let _ = self.start(spec);
    }

    /// Makes sure that there is a worker with such a communicator. All ranks must call this, and all get the same outcome.
    pub fn connect(&self, job: &Job, spec: &WorkerSpec, comm_config: CommConfig) -> Result<()> {
        if self.find(spec).is_ok_and(|running| lock(&running.connected).contains(&(job.rank(), comm_config)))
        {
            return Ok(());
        }
        let key = (job.rank(), spec.clone(), comm_config);
        if let Some((MAX_FAILED_CONNECTS.., cause)) = lock(&self.failed_connects).get(&key) {
            return Err(Error::Unsupported(format!("this communicator has failed twice: {cause}")));
        }
        self.finish_connecting(job, spec, comm_config, self.begin_connecting(job, spec, comm_config))
    }

    /// The first half of [`Workers::connect`]. Other workers may begin before the second, but this one must do nothing else.
    pub fn begin_connecting(&self, job: &Job, spec: &WorkerSpec, comm_config: CommConfig) -> Result<()> {
        let (rank, timeout) = (job.rank(), self.timeout.max(SETUP_TIME));
        let workers = &job.all_ok(self.start(spec))?.workers;
        let unique_id =
            job.broadcast(|| workers.ask::<Vec<u8>>(rank, &WorkerRequest::UniqueId, timeout))??;
        job.all_ok(workers.request(rank, &WorkerRequest::Connect { comm_config, unique_id }, timeout))
    }

    /// `begun` is the first half's outcome.
    pub fn finish_connecting(
        &self,
        job: &Job,
        spec: &WorkerSpec,
        comm_config: CommConfig,
        begun: Result<()>,
    ) -> Result<()> {
        begun.and_then(|()| self.await_connection(job, spec, comm_config)).inspect_err(|error| {
            let (mut failures, key) = (lock(&self.failed_connects), (job.rank(), spec.clone(), comm_config));
            let before = failures.get(&key).map_or(0, |(count, _)| *count);
            failures.insert(key, (before + 1, error.clone()));
        })
    }

    fn await_connection(&self, job: &Job, spec: &WorkerSpec, comm_config: CommConfig) -> Result<()> {
        let (rank, Running { workers, connected }) = (job.rank(), &*self.find(spec)?);
        let own = workers.answer::<()>(rank, self.timeout.max(SETUP_TIME));
        // The others would wait for this rank. The first to give up has the cause, and the rest only its effect.
        let own = own.map_err(|error| (!matches!(error, Error::Unsupported(_)) && workers.kill(), error));
        let first =
            job.reduce(&own.err(), |all| all.into_iter().flatten().min_by_key(|(is_first, _)| !is_first))?;
        if let Some((_, cause)) = first {
            return Err(cause);
        }
        lock(connected).insert((rank, comm_config));
        // Now as well as before a kill, since a worker that crashes takes its list with it.
        if rank == self.ranks[0].rank {
            workers.note_shm_files();
        }
        Ok(())
    }

    pub fn prepare(
        &self,
        rank: u32,
        spec: &WorkerSpec,
        cell: u32,
        workload: &CellWorkload,
        options: NcclOptions,
    ) -> Result<()> {
        self.ask(
            rank,
            spec,
            &WorkerRequest::Prepare { cell, workload: workload.clone(), options },
            Patience::Setup,
        )
    }

    pub fn ask<T: DeserializeOwned>(
        &self,
        rank: u32,
        spec: &WorkerSpec,
        request: &WorkerRequest,
        patience: Patience,
    ) -> Result<T> {
        let least = match patience {
            Patience::Command => Duration::ZERO,
            // It follows a short time-out down, since a call that hangs cannot be told from one that connects.
            Patience::FirstCall => self.timeout.saturating_mul(4).min(SETUP_TIME),
            Patience::Setup => SETUP_TIME,
        };
        self.find(spec)?.workers.ask(rank, request, self.timeout.max(least))
    }

    /// NCCL shows no progress, so the time-out covers the whole command.
    pub fn execute(
        &self,
        rank: u32,
        spec: &WorkerSpec,
        cell: u32,
        command: Command,
        may_connect: bool,
    ) -> Result<Reply> {
        let patience = if may_connect { Patience::FirstCall } else { Patience::Command };
        self.ask(rank, spec, &WorkerRequest::Execute { cell, command }, patience)
    }

    /// Ends the waits of this process's other ranks. Says whether it was the first to do so.
    ///
    /// NCCL's own abort is not tried, since it can hang too.
    pub fn kill(&self, spec: &WorkerSpec) -> bool {
        self.find(spec).is_ok_and(|running| running.workers.kill())
    }

    pub fn kill_all(&self) {
        lock(&self.running).values().for_each(|running| _ = running.workers.kill());
    }

    /// Discards a worker, so that the next cell gets a fresh one. All ranks must call this.
    pub fn discard(&self, job: &Job, spec: &WorkerSpec) -> Result<()> {
        let running = lock(&self.running).remove(spec);
        drop(running);
        job.all_ok(Ok(()))
    }

    fn find(&self, spec: &WorkerSpec) -> Result<Arc<Running>> {
        lock(&self.running)
            .get(spec)
            .cloned()
            .ok_or_else(|| Error::Failed("NCCL's worker is not running".into()))
    }

    fn start(&self, spec: &WorkerSpec) -> Result<Arc<Running>> {
        let mut running = lock(&self.running);
        if !running.contains_key(spec) {
            let workers = WorkerSet::start(spec, self.job, &self.ranks)?;
            running.insert(spec.clone(), Arc::new(Running { workers, connected: Mutex::default() }));
        }
        Ok(running[spec].clone())
    }
}

impl Drop for Workers {
    /// Kills them all first, so that they free their memory at the same time.
    fn drop(&mut self) {
        self.kill_all();
    }
}
