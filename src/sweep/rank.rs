//! What a rank holds while it is in one sub-communicator, and what becomes of that sub-communicator's failure.

use std::sync::Arc;

use collbench_comm::job::Job;
use collbench_comm::{Config, GpuSharing, SplitContext};
use collbench_core::{Error, Result, settings};
use collbench_run::{StoredLinks, StoredTopology, Subcomm};
use collbench_schedule::Slowdown;

use super::layout::Layout;
use super::plan::Plan;
use super::runner::Runner;
use super::runners::Runners;
use super::worker::{WorkerJob, WorkerRank, Workers};
use super::workload::Fault;
use super::workload::PatternCache;
use crate::engine::Native;

pub struct RankState {
    pub subcomm: Arc<Subcomm>,
    pub runners: Runners,
    /// Why the sub-communicator can measure no more, if it cannot.
    pub failure: Option<Error>,
    /// Whether the sweep goes on after that.
    fails_alone: bool,
    /// The rank's position in this process.
    local_rank: usize,
    patterns: Arc<PatternCache>,
}

impl RankState {
    /// One for each of this process's `jobs`, unless that rank sits the round out. `serial` must be new, and the same in
    /// every process.
    pub fn for_round(
        plan: &Plan,
        layout: &Layout,
        jobs: &[Arc<Job>],
        round: usize,
        serial: u64,
    ) -> Vec<Option<Self>> {
        let (mut states, fails_alone) = (Vec::from_iter(jobs.iter().map(|_| None)), plan.request.is_split());
        for subcomm in &plan.rounds[round] {
            let job_ranks = Vec::from_iter(subcomm.ranks.iter().filter_map(|&rank| layout.job_rank(rank)));
            let join = |(local_rank, job): (usize, &Arc<Job>)| match fails_alone {
                true => Some((local_rank, Arc::new(job.part((serial, subcomm.group), &job_ranks)?))),
                false => Some((local_rank, job.clone())),
            };
            let members = Vec::from_iter(jobs.iter().enumerate().filter_map(join));
            if members.is_empty() {
                continue;
            }
            let (workers, patterns) =
                (workers(plan, layout, subcomm, &members), Arc::<PatternCache>::default());
            for (local_rank, job) in members {
                let device = layout.devices[local_rank].clone();
                states[local_rank] = Some(Self {
                    subcomm: subcomm.clone(),
                    runners: Runners::new(plan, workers.clone(), job, device, layout.sharing[local_rank]),
                    failure: None,
                    fails_alone,
                    local_rank,
                    patterns: patterns.clone(),
                });
            }
        }
        states
    }

    /// Connects the native engine, if the plan needs it. All ranks of the sub-communicator must call this.
    pub fn connect(&mut self, plan: &Plan, layout: &Layout, config: &Config) -> Result<()> {
        if plan.totals.needs_native() {
            let is_part = self.fails_alone || self.subcomm.is_reduced();
            let config = if is_part { self.part_of(config, layout) } else { config.clone() };
            match self.native_runner(plan, &config) {
                Ok(runner) => self.runners.native = Some(runner),
                Err(error) => self.fail(error),
            }
        }
        self.check_sweep_goes_on()
    }

    /// On the sub-communicator's first rank, what each engine finds of its machines. All its ranks must call this.
    pub fn survey(&mut self, plan: &Plan) -> Result<Option<Result<Vec<StoredTopology>>>> {
        let found = self.topologies(plan).inspect_err(|error| self.fail(error.clone()));
        self.check_sweep_goes_on()?;
        Ok((self.runners.job.rank() == 0).then_some(found))
    }

    /// Does a step of getting NCCL's workers ready. All ranks of the sub-communicator must call this.
    pub fn ready_workers(&mut self, step: fn(&mut Runners) -> Result<()>) -> Result<()> {
        if let Some(Err(error)) = self.failure.is_none().then(|| step(&mut self.runners)) {
            self.fail(error);
        }
        self.check_sweep_goes_on()
    }

    /// The native engine's links to the other ranks.
    pub fn links(&self) -> Vec<StoredLinks> {
        let Runners { native, job, .. } = &self.runners;
        native.iter().flat_map(|runner| StoredLinks::of(job.rank(), runner.engine.transports())).collect()
    }

    /// Ends the sub-communicator's work in this round.
    pub fn fail(&mut self, error: Error) {
        // This ends its other ranks' waits. The whole job must instead stay usable until the rows are recorded.
        if self.fails_alone {
            self.runners.job.abort_flag().fail(error.clone());
        }
        self.failure.get_or_insert(error);
    }

    pub fn check_sweep_goes_on(&self) -> Result<()> {
        self.failure.clone().filter(|_| !self.fails_alone).map_or(Ok(()), Err)
    }

    fn native_runner(&self, plan: &Plan, config: &Config) -> Result<Runner<Native>> {
        let Runners { job, device, .. } = &self.runners;
        let engine = Native::new(job, device, config, plan.totals.arena_bytes)?;
        let fault = fault_in(&self.subcomm, plan).filter(|_| job.rank() + 1 == job.ranks());
        Ok(Runner::new(engine, job.rank(), self.patterns.clone(), plan.request.files.clone(), fault))
    }

    fn topologies(&self, plan: &Plan) -> Result<Vec<StoredTopology>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let Runners { native, job, device, .. } = &self.runners;
        let outline = native.as_ref().map(|runner| runner.engine.outline()).transpose()?;
        let of_nccl = (job.ranks() > 1).then(|| plan.nccl_topology(job, device)).transpose()?;
        let found = outline.map(|outline| plan.native_topology(outline)).into_iter().chain(of_nccl.flatten());
        Ok(found.map(|topology| StoredTopology { split: self.subcomm.split, ..topology }).collect())
    }

    /// The job's configuration as it applies to this part of the run.
    fn part_of(&self, whole: &Config, layout: &Layout) -> Config {
        let (ranks, ordinal) = (&self.subcomm.ranks, self.runners.device.ordinal());
        let of_this_process =
            layout.devices.iter().filter(|device| device.ordinal() == ordinal).count() as u32;
        let split = SplitContext {
            nodes: Some(ranks.iter().map(|&rank| layout.ranks[rank as usize].node).collect()),
            gpu_sharing: GpuSharing { all: layout.sharing[self.local_rank], of_this_process },
        };
        let own = |rank: u32| ranks.iter().position(|&own| own == rank).map(|position| position as u32);
        let Slowdown { rank, link, extra_percent } = whole.slowdown;
        let link = link.and_then(|(sender, receiver)| own(sender).zip(own(receiver)));
        let slowdown = Slowdown { rank: rank.and_then(own), link, extra_percent };
        let mut config = Config { virtual_nodes: 1, split, slowdown, ..whole.clone() };
        // Otherwise every sub-communicator would write the same files.
        for name in [settings::TOPO_DUMP_FILE, settings::GRAPH_DUMP_FILE].iter().filter(|_| ranks[0] > 0) {
            config.settings.set(name, "", "--split");
        }
        config
    }
}

/// The workers of a sub-communicator's `members` in this process, each of which is a position here and an end of the
/// sub-communicator's job. That job's abort flag kills them, and no other sub-communicator's workers.
fn workers(plan: &Plan, layout: &Layout, subcomm: &Subcomm, members: &[(usize, Arc<Job>)]) -> Arc<Workers> {
    let (request, (_, job)) = (&plan.request, &members[0]);
    let worker_rank = |(local_rank, job): &(usize, Arc<Job>)| WorkerRank {
        rank: job.rank(),
        gpu: layout.devices[*local_rank].ordinal(),
        virtual_node: (request.machine.virtual_nodes > 1)
            .then(|| layout.ranks[subcomm.ranks[job.rank() as usize] as usize].node),
    };
    let common = WorkerJob {
        ranks: job.ranks(),
        arena_bytes: plan.totals.arena_bytes,
        fault: fault_in(subcomm, plan),
    };
    let workers =
        Arc::new(Workers::new(common, members.iter().map(worker_rank).collect(), request.method.timeout));
    let watched = Arc::downgrade(&workers);
    // On a thread of its own, since killing may have to wait for a worker that is being started.
    job.on_abort(move || drop(std::thread::spawn(move || watched.upgrade().map(|it| it.kill_all()))));
    workers
}

/// Only the job's last rank commits a planted fault.
fn fault_in(subcomm: &Subcomm, plan: &Plan) -> Option<Fault> {
    plan.request.planted.fault.filter(|_| subcomm.ranks.last() == Some(&(plan.ranks - 1)))
}
