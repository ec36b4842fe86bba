//! What is measured next. Process 0 announces each stage, and every process runs it.
//!
//! A plain sweep is one stage. `sweep --tune` is many, each of a few cells.

use std::path::PathBuf;
use std::time::Duration;

use collbench_analysis::tune::files::Files;
use collbench_analysis::tune::search::{Candidate, Probe};
use collbench_comm::Config;
use collbench_comm::job::Job;
use collbench_core::collective::Collective;
use collbench_core::{Error, Result};
use collbench_run::{Buffers, Env, Journal};
use serde::{Deserialize, Serialize};

use super::history::History;
use super::plan::{Plan, Turn, numbered};
use super::rounds::{Record, Sweep};
use super::search_space::with_variables;

#[derive(Serialize, Deserialize)]
pub enum Stage {
    /// Every cell of the plan that has no row yet.
    Plan(History),
    /// Some candidates at one size, on the sweep at this position.
    Probe { sweep: usize, probe: Probe, time_left: Option<Duration> },
    /// Starts the first sweep afresh, with these values of the `env` axis. It may be for the engine's own choice alone.
    Restart { envs: Vec<Env>, only_own_choice: bool },
    /// Ends the sweeps so far, and starts one without the tuner's files and one with them.
    Apply {
        dir: PathBuf,
        files: Files,
        /// What a job that follows the advice has in its environment.
        variables: Vec<(String, String)>,
        collectives: Vec<Collective>,
        sizes: Vec<u64>,
    },
    /// Ends the sweeps so far, and starts one of the engine's own choice with every kind of buffer.
    Buffers { collectives: Vec<Collective>, sizes: Vec<u64> },
}

pub struct Stages<'a> {
    pub processes: &'a Job,
    /// At first, that of the request. Each has the number of its next probed cell.
    sweeps: Vec<(Sweep, u32)>,
}

impl<'a> Stages<'a> {
    pub fn new(processes: &'a Job, sweep: Sweep) -> Self {
        Self { processes, sweeps: vec![(sweep, 0)] }
    }

    pub fn first(&self) -> Result<&Sweep> {
        self.sweeps().next().ok_or_else(out_of_turn)
    }

    pub fn sweeps(&self) -> impl Iterator<Item = &Sweep> {
        self.sweeps.iter().map(|(sweep, _)| sweep)
    }

    /// On process 0, has all processes run a stage.
    pub fn lead(&mut self, stage: Stage, journal: Option<&Journal>, record: Record) -> Result<()> {
        let announced = self.processes.announce(|| Some(stage))?;
        announced.map_or(Ok(()), |stage| self.run(stage, journal, record))
    }

    /// On process 0, lets the others go.
    pub fn end(self) -> Result<()> {
        self.processes.announce(|| None::<Stage>).map(drop)
    }

    /// On the other processes, runs stages until there are no more. The error is the first.
    pub fn follow(mut self) -> Result<()> {
        let mut outcome = Ok(());
        loop {
            match self.processes.announce(|| None::<Stage>) {
                Ok(Some(stage)) => outcome = outcome.and(self.run(stage, None, &mut |_, _| Ok(()))),
                ended => return outcome.and(ended.map(drop)),
            }
        }
    }

    fn run(&mut self, stage: Stage, journal: Option<&Journal>, record: Record) -> Result<()> {
        match stage {
            Stage::Plan(history) => {
                let sweep = self.first()?;
                sweep.plan.round_numbers().try_for_each(|round| {
                    let left = || sweep.plan.turns_of(round).filter(|turn| !history.is_done(turn));
                    sweep.measure(round, left, &history, journal, record)
                })
            }
            Stage::Probe { sweep, probe, time_left } => {
                let history = History::within(time_left);
                // A split that can be searched has one round.
                let round =
                    self.first()?.plan.rounds.iter().position(|subcomms| subcomms[0].split == probe.split);
                let round = round.ok_or_else(out_of_turn)?;
                Sweep::ready_workers(&Vec::from_iter(self.sweeps()), round)?;
                let (sweep, number) = self.sweeps.get_mut(sweep).ok_or_else(out_of_turn)?;
                let turns = probed_turns(sweep, round, &probe, number)?;
                sweep.measure(round, || turns.iter().cloned(), &history, journal, record)
            }
            Stage::Restart { envs, only_own_choice } => {
                let Sweep { plan, layout, config, .. } = self.first()?;
                let mut request = plan.request.clone();
                request.variables = request.variables.with_chosen(envs);
                let (mut restarted, layout) =
                    (self.processes.all_ok(Plan::new(request, layout))?, layout.clone());
                restarted.totals.arena_bytes = plan.totals.arena_bytes;
                if only_own_choice {
                    let request = &restarted.request;
                    let own =
                        Plan::new(request.own_choice(&request.grid.collective, &request.grid.bytes), &layout);
                    restarted.totals.first_workers = self.processes.all_ok(own)?.totals.first_workers;
                }
                let (config, number) = (config.clone(), self.sweeps[0].1);
                // This ends NCCL's workers, and frees their memory for the new ones.
                self.sweeps.clear();
                self.sweeps.push((Sweep::new(self.processes, restarted, layout, config)?, number));
                Ok(())
            }
            Stage::Apply { dir, files, variables, collectives, sizes } => {
                let Sweep { plan, layout, config, .. } = self.first()?;
                let defaults = plan.request.own_choice(&collectives, &sizes);
                let (processes, layout, config) = (self.processes, layout.clone(), config.clone());
                // This ends NCCL's workers, and frees their memory for the new ones.
                self.sweeps.clear();
                // A host that does not share the run folder gets a copy of the files at the same path.
                let applied =
                    crate::advice::write(&files, &dir).and_then(|()| with_variables(&defaults, &variables));
                let applied = processes.all_ok(applied.map_err(|error| processes.blame(error)))?;
                for request in [defaults, applied] {
                    let config = Config { settings: request.settings.clone(), ..config.clone() };
                    let plan = processes.all_ok(Plan::new(request, &layout))?;
                    self.sweeps.push((Sweep::new(processes, plan, layout.clone(), config)?, 0));
                }
                Ok(())
            }
            Stage::Buffers { collectives, sizes } => {
                let Sweep { plan, layout, config, .. } = self.first()?;
                let mut request = plan.request.own_choice(&collectives, &sizes);
                request.grid.buffers = Buffers::ALL.into();
                let (plan, layout) = (self.processes.all_ok(Plan::new(request, layout))?, layout.clone());
                let config = config.clone();
                self.sweeps.clear();
                self.sweeps.push((Sweep::new(self.processes, plan, layout, config)?, 0));
                Ok(())
            }
        }
    }
}

/// The probe's cells, numbered from `number` on.
fn probed_turns(sweep: &Sweep, round: usize, probe: &Probe, number: &mut u32) -> Result<Vec<Turn>> {
    let mut request = sweep.plan.request.clone();
    (request.grid.collective, request.grid.bytes) = (vec![probe.collective], vec![probe.size]);
    let narrow = |mut turn: Turn| {
        for group in &mut turn {
            group.candidates.retain(|planned| probe.candidates.contains(&Candidate::of(&planned.cell)));
        }
        numbered(turn, number)
    };
    Ok(Plan::new(request, &sweep.layout)?.turns_of(round).map(narrow).collect())
}

fn out_of_turn() -> Error {
    Error::Failed("a stage came out of turn".into())
}
