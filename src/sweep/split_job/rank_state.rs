//! What a rank holds while it is in one sub-communicator: the sub-communicator's job, and its engines.

use std::sync::Arc;

use collbench_comm::job::Job;
use collbench_comm::{Config, GpuSharing, SplitContext};
use collbench_core::{Error, Result, settings};
use collbench_run::{StoredTopology, Subcomm};
use collbench_schedule::Slowdown;

use crate::engine::Native;
use crate::sweep::runner::Runner;
use crate::sweep::tables::Tables;
use crate::sweep::worker::Workers;
use crate::sweep::{Fault, Layout, Plan, native_runner, workers};

pub struct RankState {
    /// Its sub-communicator's position in the round.
    pub position: usize,
    pub subcomm: Arc<Subcomm>,
    /// `None` before [`RankState::connect`], and if the plan has no native cell.
    pub native: Option<Runner<Native>>,
    /// The sub-communicator's ranks in this process share these, so that killing them touches no other sub-communicator.
    pub workers: Arc<Workers>,
    pub job: Job,
    /// Why the sub-communicator can measure no more, if it cannot.
    pub failure: Option<Error>,
    /// The rank's position in this process.
    pub at: usize,
    tables: Arc<Tables>,
}

impl RankState {
    /// One for each of this process's `jobs`, unless that rank sits the round out. `serial` must be new, and the same in
    /// every process.
    pub fn for_round(
        plan: &Plan,
        layout: &Layout,
        jobs: &[Job],
        round: usize,
        serial: u64,
    ) -> Vec<Option<Self>> {
        let mut rank_states = Vec::from_iter(jobs.iter().map(|_| None));
        for (position, subcomm) in plan.rounds[round].iter().enumerate() {
            let join = |(at, job): (usize, &Job)| Some((at, job.part((serial, position), &subcomm.ranks)?));
            let parts = Vec::from_iter(jobs.iter().enumerate().filter_map(join));
            if parts.is_empty() {
                continue;
            }
            let worker_ranks = Vec::from_iter(parts.iter().map(|(at, part)| (*at, jobs[*at].rank(), part)));
            let (workers, tables) =
                (workers(plan, layout, &worker_ranks, fault_in(subcomm, plan)), Arc::<Tables>::default());
            for (at, job) in parts {
                let (subcomm, workers, tables) = (subcomm.clone(), workers.clone(), tables.clone());
                rank_states[at] =
                    Some(Self { position, subcomm, native: None, workers, job, failure: None, tables, at });
            }
        }
        rank_states
    }

    /// Connects the native engine, if the plan needs it. All ranks of the sub-communicator must call this.
    pub fn connect(&mut self, plan: &Plan, layout: &Layout, config: &Config) {
        if plan.totals.needs_native() {
            let (config, fault) = (self.config(layout, config), fault_in(&self.subcomm, plan));
            match native_runner(plan, &self.job, &layout.devices[self.at], &config, &self.tables, fault) {
                Ok((runner, _)) => self.native = Some(runner),
                Err(error) => self.fail(error),
            }
        }
    }

    /// What each engine finds of the sub-communicator's machines. All ranks of the sub-communicator must call this.
    pub fn survey(&self, plan: &Plan, layout: &Layout) -> Result<Vec<StoredTopology>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let outline = self.native.as_ref().map(|runner| runner.engine.outline()).transpose()?;
        let has_links = self.subcomm.ranks.len() > 1;
        let of_nccl =
            has_links.then(|| plan.nccl_topology(&self.job, &layout.devices[self.at])).transpose()?;
        let found = outline.map(|outline| plan.native_topology(outline)).into_iter().chain(of_nccl.flatten());
        Ok(found.map(|topology| StoredTopology { split: self.subcomm.split, ..topology }).collect())
    }

    /// Ends the sub-communicator's work in this round, and the waits of its other ranks.
    pub fn fail(&mut self, error: Error) {
        self.job.abort_flag().fail(error.clone());
        self.failure.get_or_insert(error);
    }

    fn config(&self, layout: &Layout, whole: &Config) -> Config {
        let (ranks, ordinal) = (&self.subcomm.ranks, layout.devices[self.at].ordinal());
        let of_this_process =
            layout.devices.iter().filter(|device| device.ordinal() == ordinal).count() as u32;
        let split = SplitContext {
            nodes: Some(ranks.iter().map(|&rank| layout.ranks[rank as usize].node).collect()),
            gpu_sharing: GpuSharing { all: layout.sharing[self.at], of_this_process },
        };
        let own = |rank: u32| ranks.binary_search(&rank).ok().map(|position| position as u32);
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

/// Only the job's last rank commits a planted fault.
fn fault_in(subcomm: &Subcomm, plan: &Plan) -> Option<Fault> {
    plan.request.planted.fault.filter(|_| subcomm.ranks.last() == Some(&(plan.ranks - 1)))
}
