//! What a rank holds while it is in one team: the team's job, and its engines.

use std::sync::Arc;

use super::teams::Team;
use crate::comm::{Config, Surroundings};
use crate::engine::Native;
use crate::error::{Error, Result};
use crate::job::Job;
use crate::run::StoredTopology;
use crate::schedule::Slowdown;
use crate::settings;
use crate::sweep::station::Station;
use crate::sweep::tables::Tables;
use crate::sweep::worker::Workers;
use crate::sweep::{Fault, Layout, Plan, native_station, workers};
use crate::topology::Tenants;

pub struct Berth {
    /// Its team's position in the round.
    pub position: usize,
    pub team: Arc<Team>,
    /// `None` before [`Berth::connect`], and if the plan has no native cell.
    pub native: Option<Station<Native>>,
    /// The team's ranks in this process share these, so that killing them touches no other team.
    pub workers: Arc<Workers>,
    pub job: Job,
    /// Why the team can measure no more, if it cannot.
    pub failure: Option<Error>,
    /// The rank's position in this process.
    pub at: usize,
    tables: Arc<Tables>,
}

impl Berth {
    /// One for each of this process's `jobs`, unless that rank sits the round out. `serial` must be new, and the same in
    /// every process.
    pub fn for_round(
        plan: &Plan,
        layout: &Layout,
        jobs: &[Job],
        round: usize,
        serial: u64,
    ) -> Vec<Option<Self>> {
        let mut berths = Vec::from_iter(jobs.iter().map(|_| None));
        for (position, team) in plan.rounds[round].iter().enumerate() {
            let join = |(at, job): (usize, &Job)| Some((at, job.part((serial, position), &team.ranks)?));
            let parts = Vec::from_iter(jobs.iter().enumerate().filter_map(join));
            if parts.is_empty() {
                continue;
            }
            let seats = Vec::from_iter(parts.iter().map(|(at, part)| (*at, jobs[*at].rank(), part)));
            let (workers, tables) =
                (workers(plan, layout, &seats, team.fault(plan)), Arc::<Tables>::default());
            for (at, job) in parts {
                let (team, workers, tables) = (team.clone(), workers.clone(), tables.clone());
                berths[at] =
                    Some(Self { position, team, native: None, workers, job, failure: None, tables, at });
            }
        }
        berths
    }

    /// Connects the native engine, if the plan needs it. All ranks of the team must call this.
    pub fn connect(&mut self, plan: &Plan, layout: &Layout, config: &Config) {
        if plan.census.needs_native() {
            let (config, fault) = (self.config(layout, config), self.team.fault(plan));
            match native_station(plan, &self.job, &layout.devices[self.at], &config, &self.tables, fault) {
                Ok((station, _)) => self.native = Some(station),
                Err(error) => self.fail(error),
            }
        }
    }

    /// What each engine finds of the team's machines. All ranks of the team must call this.
    pub fn survey(&self, plan: &Plan, layout: &Layout) -> Result<Vec<StoredTopology>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let outline = self.native.as_ref().map(|station| station.engine.outline()).transpose()?;
        let has_links = self.team.ranks.len() > 1;
        let of_nccl =
            has_links.then(|| plan.nccl_topology(&self.job, &layout.devices[self.at])).transpose()?;
        let found = outline.map(|outline| plan.native_topology(outline)).into_iter().chain(of_nccl.flatten());
        Ok(found.map(|topology| StoredTopology { split: self.team.split, ..topology }).collect())
    }

    /// Ends the team's work in this round, and the waits of its other ranks.
    pub fn fail(&mut self, error: Error) {
        self.job.abort_flag().fail(error.clone());
        self.failure.get_or_insert(error);
    }

    fn config(&self, layout: &Layout, whole: &Config) -> Config {
        let (ranks, ordinal) = (&self.team.ranks, layout.devices[self.at].ordinal());
        let of_this_process =
            layout.devices.iter().filter(|device| device.ordinal() == ordinal).count() as u32;
        let surroundings = Surroundings {
            nodes: Some(ranks.iter().map(|&rank| layout.ranks[rank as usize].node).collect()),
            tenants: Tenants { all: layout.sharing[self.at], of_this_process },
        };
        let own = |rank: u32| ranks.binary_search(&rank).ok().map(|position| position as u32);
        let Slowdown { rank, link, extra_percent } = whole.slowdown;
        let link = link.and_then(|(sender, receiver)| own(sender).zip(own(receiver)));
        let slowdown = Slowdown { rank: rank.and_then(own), link, extra_percent };
        let mut config = Config { virtual_nodes: 1, surroundings, slowdown, ..whole.clone() };
        // Otherwise every team would write the same files.
        for name in [settings::TOPO_DUMP_FILE, settings::GRAPH_DUMP_FILE].iter().filter(|_| ranks[0] > 0) {
            config.settings.set(name, "", "--split");
        }
        config
    }
}

impl Team {
    /// Only the job's last rank commits a planted fault.
    fn fault(&self, plan: &Plan) -> Option<Fault> {
        plan.request.fault.filter(|_| self.ranks.last() == Some(&(plan.ranks - 1)))
    }
}
