//! Sweeps a job that is split into teams. The teams of a round run at once, and each fails alone: the job goes on even
//! without a process, as long as that is not process 0.

mod berth;
mod planning;
mod teams;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use berth::Berth;
pub use planning::Slot;
pub use teams::{DEFAULT_ROUNDS, Nodes, Team};

use super::company::Company;
use super::measure::{Measurer, abandoned};
use super::stations::Stations;
use super::{Group, History, Layout, Plan, Sweep, on_ranks};
use crate::comm::Config;
use crate::error::{Error, Result};
use crate::event::Trace;
use crate::job::Job;
use crate::lock;
use crate::run::{Measured, StoredTopology};

/// This process's ranks of a split job.
pub struct Divided {
    seating: Mutex<Seating>,
    /// Of all ranks that are not lost.
    jobs: Vec<Job>,
    config: Config,
}

/// The ranks' places in the round that is connected.
#[derive(Default)]
struct Seating {
    round: Option<usize>,
    /// How often the ranks have been seated.
    serial: u64,
    berths: Vec<Mutex<Option<Berth>>>,
}

/// What each rank told rank 0, or how it was lost. Only a team's first rank has anything to tell.
type Reports<T> = Vec<Result<Option<T>>>;

impl Divided {
    pub fn new(jobs: &[Job], config: &Config) -> Self {
        let jobs = jobs.iter().map(Job::of_survivors).collect();
        Self { seating: Mutex::default(), jobs, config: config.clone() }
    }

    /// Connects the first round of each split, and gives what its teams find. A split of which no team can start is
    /// refused, since that is a mistake in the settings and no fault of a node.
    pub fn survey(&self, plan: &Plan, layout: &Layout) -> Result<Vec<StoredTopology>> {
        let (mut seating, mut topologies) = (lock(&self.seating), Vec::new());
        let firsts =
            plan.rounds.iter().enumerate().filter(|(_, teams)| teams[0].venue.round.unwrap_or(0) == 0);
        // Backwards, so that the round which stays connected is the first to be measured.
        for (round, teams) in firsts.rev() {
            self.seat(&mut seating, plan, layout, round)?;
            let survey = |at: usize, job: &Job| {
                let mut berth = lock(&seating.berths[at]);
                let own = berth.as_mut().and_then(|berth| {
                    let found = berth.survey(plan, layout).inspect_err(|error| berth.fail(error.clone()));
                    (berth.job.rank() == 0).then_some(found)
                });
                let reports = job.gather_each(&own)?;
                job.broadcast(|| merge_surveys(teams, reports))?
            };
            topologies.splice(..0, on_ranks(&self.jobs, survey)?.swap_remove(0));
        }
        Ok(topologies)
    }

    /// As [`Sweep::run`]. `record` gets the rivals of all teams of a turn together.
    pub fn run(
        &self,
        sweep: &Sweep,
        record: &(impl Fn(&Group, Vec<Measured>) -> Result<()> + Sync),
    ) -> Result<()> {
        let (plan, mut seating) = (&sweep.plan, lock(&self.seating));
        for round in plan.round_numbers().filter(|&round| sweep.turns_left(round).next().is_some()) {
            self.seat(&mut seating, plan, &sweep.layout, round)?;
            on_ranks(&self.jobs, |at, job| {
                run_round(sweep, job, lock(&seating.berths[at]).as_mut(), round, record)
            })?;
        }
        Ok(())
    }

    /// Gives every rank its berth in a round, unless it has that already.
    fn seat(&self, seating: &mut Seating, plan: &Plan, layout: &Layout, round: usize) -> Result<()> {
        if seating.round.replace(round) == Some(round) {
            return Ok(());
        }
        // The old engines' memory is needed for the new.
        seating.berths.clear();
        seating.serial += 1;
        let berths = Berth::for_round(plan, layout, &self.jobs, round, seating.serial);
        seating.berths.extend(berths.into_iter().map(Mutex::new));
        let connect = |at: usize, job: &Job| {
            // Once this round ends, every process has freed what it held on a GPU that it shares.
            job.roll_call(&())?;
            lock(&seating.berths[at]).iter_mut().for_each(|berth| berth.connect(plan, layout, &self.config));
            Ok(())
        };
        on_ranks(&self.jobs, connect).map(drop)
    }
}

/// The findings of the first team that has any, with the warnings that only other teams have.
fn merge_surveys(
    teams: &[Arc<Team>],
    mut reports: Reports<Result<Vec<StoredTopology>>>,
) -> Result<Vec<StoredTopology>> {
    let (mut merged, mut refusals): (Option<Vec<StoredTopology>>, _) = (None, Vec::new());
    for team in teams {
        let report = std::mem::replace(&mut reports[team.ranks[0] as usize], Ok(None));
        match (report.ok().flatten(), &mut merged) {
            (Some(Ok(found)), None) => merged = Some(found),
            (Some(Ok(found)), Some(merged)) => {
                for (kept, own) in merged.iter_mut().zip(found) {
                    let new =
                        Vec::from_iter(own.warnings.into_iter().filter(|it| !kept.warnings.contains(it)));
                    let place = format!("group {} of --split {}", team.group, team.split);
                    kept.warnings.extend(new.iter().map(|warning| format!("in {place}, {warning}")));
                }
            }
            (Some(Err(error @ (Error::Invalid(_) | Error::Unsupported(_)))), _) => refusals.push(error),
            _ => {}
        }
    }
    match refusals.first().filter(|_| refusals.len() == teams.len()) {
        Some(cause) => Err(Error::invalid(format!("--split {}", teams[0].split), cause)),
        None => Ok(merged.unwrap_or_default()),
    }
}

/// One rank's part in the turns of a round. Without a berth it only keeps step.
fn run_round(
    sweep: &Sweep,
    job: &Job,
    berth: Option<&mut Berth>,
    round: usize,
    record: &impl Fn(&Group, Vec<Measured>) -> Result<()>,
) -> Result<()> {
    let (plan, at_cell) = (&sweep.plan, |cell| sweep.note(job, Some(cell)));
    let mut player = berth.map(|berth| Player::new(sweep, job, berth, &at_cell));
    let mut timeline = sweep.start_timeline(job)?;
    for turn in sweep.turns_left(round) {
        let turn = &turn[..];
        let report = player.as_mut().and_then(|player| player.play(plan, turn));
        Company::finish(job);
        let mut reports = sweep.survive(job, job.gather_each(&report))?;
        let mut measured =
            if job.rank() == 0 { assemble(plan, &sweep.layout, turn, &mut reports) } else { Vec::new() };
        let traces = measured.iter_mut().flat_map(|each| &mut each.traces);
        timeline.as_mut().map(|timeline| timeline.align(job, traces)).transpose()?;
        job.broadcast(|| record(&turn[0], measured))??;
    }
    Ok(())
}

/// A rank at work in its team.
struct Player<'a> {
    measurer: Measurer<'a>,
    history: History,
    /// As in [`Berth`].
    position: usize,
    job: &'a Job,
    failure: &'a mut Option<Error>,
}

impl<'a> Player<'a> {
    fn new(sweep: &'a Sweep, whole: &'a Job, berth: &'a mut Berth, at_cell: &'a dyn Fn(u32)) -> Self {
        let (plan, job, position) = (&sweep.plan, &berth.job, berth.position);
        let (native, gpu) = (berth.native.as_mut(), sweep.layout.devices[berth.at].ordinal());
        let stations = Stations { plan, job, native, workers: &berth.workers, gpu, at_cell };
        let measurer = Measurer::new(stations, Company::of(whole, position as u32, plan.shared_gpu));
        Self { measurer, history: sweep.history.clone(), position, job, failure: &mut berth.failure }
    }

    /// Measures the team's part of a turn, if it has one. The team's first rank gets the rows.
    fn play(&mut self, plan: &Plan, turn: &[Group]) -> Option<Vec<Measured>> {
        let group =
            turn.iter().find(|group| group.slot.as_ref().is_some_and(|it| it.team == self.position))?;
        let (mut measured, usable) = match &self.failure {
            Some(error) => (abandoned(plan, group, error), Ok(())),
            None => self.measurer.measure(group, |cell| self.history.objection(cell)),
        };
        if let Err(error) = usable {
            self.job.abort_flag().fail(error.clone());
            *self.failure = Some(error);
        }
        measured.iter_mut().for_each(|each| self.history.settle(&mut each.row));
        (self.job.rank() == 0).then_some(measured)
    }
}

/// All teams' rows, with the traces' ranks numbered as in the job.
fn assemble(
    plan: &Plan,
    layout: &Layout,
    turn: &[Group],
    reports: &mut Reports<Vec<Measured>>,
) -> Vec<Measured> {
    let (nodes, mut all) = (Nodes::of(&layout.ranks), Vec::new());
    for (group, team) in turn.iter().filter_map(|group| Some((group, plan.team_of(group)?))) {
        let lost = team.ranks.iter().filter(|&&rank| reports[rank as usize].is_err());
        let lost = BTreeSet::from_iter(lost.map(|&rank| nodes.name_of_rank(rank).to_owned()));
        let mut measured = match &mut reports[team.ranks[0] as usize] {
            Ok(report) => report.take().unwrap_or_default(),
            Err(error) => abandoned(plan, group, error),
        };
        for Measured { row, traces, .. } in &mut measured {
            if row.is_fault() {
                row.venue.lost = lost.iter().cloned().collect();
            }
            traces.iter_mut().for_each(|trace| renumber(trace, &team.ranks, plan.ranks));
        }
        all.append(&mut measured);
    }
    all
}

/// The CollNet switch stays the rank after the last.
fn renumber(trace: &mut Trace, ranks: &[u32], job_ranks: u32) {
    let map = |rank: &mut u32| *rank = ranks.get(*rank as usize).copied().unwrap_or(job_ranks);
    for step in &mut trace.kernel {
        map(&mut step.rank);
        step.received.iter_mut().chain(&mut step.sent).for_each(|message| map(&mut message.peer));
    }
    let proxied = trace.proxy.iter_mut().flat_map(|step| [&mut step.rank, &mut step.message.peer]);
    let further = trace.further_sends.iter_mut().flat_map(|sent| [&mut sent.rank, &mut sent.message.peer]);
    proxied.chain(further).chain(trace.corrections.iter_mut().map(|it| &mut it.rank)).for_each(map);
}
