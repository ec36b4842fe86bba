//! Sweeps a job that is split into sub-communicators. The sub-communicators of a round run at once, and each fails alone: the job goes on even
//! without a process, as long as that is not process 0.

mod planning;
mod rank_state;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use collbench_comm::Config;
use collbench_comm::job::Job;
use collbench_core::event::Trace;
use collbench_core::threads::lock;
use collbench_core::{Error, Result};
use collbench_run::{Measured, Nodes, StoredTopology, Subcomm};
pub use planning::Slot;

use super::lockstep::Lockstep;
use super::measure::{Measurer, abandoned};
use super::runners::Runners;
use super::{Group, History, Layout, Plan, Sweep, on_ranks};
use rank_state::RankState;

/// This process's ranks of a split job.
pub struct SplitJob {
    connected: Mutex<ConnectedRound>,
    /// Of all ranks that are not lost.
    jobs: Vec<Job>,
    config: Config,
}

/// The ranks' places in the round that is connected.
#[derive(Default)]
struct ConnectedRound {
    round: Option<usize>,
    /// How often the ranks have been connected.
    serial: u64,
    rank_states: Vec<Mutex<Option<RankState>>>,
}

/// What each rank told rank 0, or how it was lost. Only a sub-communicator's first rank has anything to tell.
type Reports<T> = Vec<Result<Option<T>>>;

impl SplitJob {
    pub fn new(jobs: &[Job], config: &Config) -> Self {
        let jobs = jobs.iter().map(Job::of_survivors).collect();
        Self { connected: Mutex::default(), jobs, config: config.clone() }
    }

    /// Connects the first round of each split, and gives what its sub-communicators find. A split of which no sub-communicator can start is
    /// refused, since that is a mistake in the settings and no fault of a node.
    pub fn survey(&self, plan: &Plan, layout: &Layout) -> Result<Vec<StoredTopology>> {
        let (mut connected, mut topologies) = (lock(&self.connected), Vec::new());
        let firsts = plan
            .rounds
            .iter()
            .enumerate()
            .filter(|(_, subcomms)| subcomms[0].location.round.unwrap_or(0) == 0);
        // Backwards, so that the round which stays connected is the first to be measured.
        for (round, subcomms) in firsts.rev() {
            self.connect_round(&mut connected, plan, layout, round)?;
            let survey = |at: usize, job: &Job| {
                let mut rank_state = lock(&connected.rank_states[at]);
                let own = rank_state.as_mut().and_then(|rank_state| {
                    let found =
                        rank_state.survey(plan, layout).inspect_err(|error| rank_state.fail(error.clone()));
                    (rank_state.job.rank() == 0).then_some(found)
                });
                let reports = job.gather_each(&own)?;
                job.broadcast(|| merge_surveys(subcomms, reports))?
            };
            topologies.splice(..0, on_ranks(&self.jobs, survey)?.swap_remove(0));
        }
        Ok(topologies)
    }

    /// As [`Sweep::run`]. `record` gets the candidates of all sub-communicators of a turn together.
    pub fn run(
        &self,
        sweep: &Sweep,
        record: &(impl Fn(&Group, Vec<Measured>) -> Result<()> + Sync),
    ) -> Result<()> {
        let (plan, mut connected) = (&sweep.plan, lock(&self.connected));
        for round in plan.round_numbers().filter(|&round| sweep.turns_left(round).next().is_some()) {
            self.connect_round(&mut connected, plan, &sweep.layout, round)?;
            on_ranks(&self.jobs, |at, job| {
                run_round(sweep, job, lock(&connected.rank_states[at]).as_mut(), round, record)
            })?;
        }
        Ok(())
    }

    /// Gives every rank its rank state in a round, unless it has that already.
    fn connect_round(
        &self,
        connected: &mut ConnectedRound,
        plan: &Plan,
        layout: &Layout,
        round: usize,
    ) -> Result<()> {
        if connected.round.replace(round) == Some(round) {
            return Ok(());
        }
        // The old engines' memory is needed for the new.
        connected.rank_states.clear();
        connected.serial += 1;
        let rank_states = RankState::for_round(plan, layout, &self.jobs, round, connected.serial);
        connected.rank_states.extend(rank_states.into_iter().map(Mutex::new));
        let connect = |at: usize, job: &Job| {
            // Once this round ends, every process has freed what it held on a GPU that it shares.
            job.roll_call(&())?;
            lock(&connected.rank_states[at])
                .iter_mut()
                .for_each(|rank_state| rank_state.connect(plan, layout, &self.config));
            Ok(())
        };
        on_ranks(&self.jobs, connect).map(drop)
    }
}

/// The findings of the first sub-communicator that has any, with the warnings that only other sub-communicators have.
fn merge_surveys(
    subcomms: &[Arc<Subcomm>],
    mut reports: Reports<Result<Vec<StoredTopology>>>,
) -> Result<Vec<StoredTopology>> {
    let (mut merged, mut refusals): (Option<Vec<StoredTopology>>, _) = (None, Vec::new());
    for subcomm in subcomms {
        let report = std::mem::replace(&mut reports[subcomm.ranks[0] as usize], Ok(None));
        match (report.ok().flatten(), &mut merged) {
            (Some(Ok(found)), None) => merged = Some(found),
            (Some(Ok(found)), Some(merged)) => {
                for (kept, own) in merged.iter_mut().zip(found) {
                    let new =
                        Vec::from_iter(own.warnings.into_iter().filter(|it| !kept.warnings.contains(it)));
                    let place = format!("group {} of --split {}", subcomm.group, subcomm.split);
                    kept.warnings.extend(new.iter().map(|warning| format!("in {place}, {warning}")));
                }
            }
            (Some(Err(error @ (Error::Invalid(_) | Error::Unsupported(_)))), _) => refusals.push(error),
            _ => {}
        }
    }
    match refusals.first().filter(|_| refusals.len() == subcomms.len()) {
        Some(cause) => Err(Error::invalid(format!("--split {}", subcomms[0].split), cause)),
        None => Ok(merged.unwrap_or_default()),
    }
}

/// One rank's part in the turns of a round. Without a rank state it only keeps step.
fn run_round(
    sweep: &Sweep,
    job: &Job,
    rank_state: Option<&mut RankState>,
    round: usize,
    record: &impl Fn(&Group, Vec<Measured>) -> Result<()>,
) -> Result<()> {
    let (plan, at_cell) = (&sweep.plan, |cell| sweep.note(job, Some(cell)));
    let mut player = rank_state.map(|rank_state| Player::new(sweep, job, rank_state, &at_cell));
    let mut timeline = sweep.start_timeline(job)?;
    for turn in sweep.turns_left(round) {
        let turn = &turn[..];
        let report = player.as_mut().and_then(|player| player.play(plan, turn));
        Lockstep::finish(job);
        let mut reports = sweep.survive(job, job.gather_each(&report))?;
        let mut measured =
            if job.rank() == 0 { assemble(plan, &sweep.layout, turn, &mut reports) } else { Vec::new() };
        let traces = measured.iter_mut().flat_map(|each| &mut each.traces);
        timeline.as_mut().map(|timeline| timeline.align(job, traces)).transpose()?;
        job.broadcast(|| record(&turn[0], measured))??;
    }
    Ok(())
}

/// A rank at work in its sub-communicator.
struct Player<'a> {
    measurer: Measurer<'a>,
    history: History,
    /// As in [`RankState`].
    position: usize,
    job: &'a Job,
    failure: &'a mut Option<Error>,
}

impl<'a> Player<'a> {
    fn new(
        sweep: &'a Sweep,
        whole: &'a Job,
        rank_state: &'a mut RankState,
        at_cell: &'a dyn Fn(u32),
    ) -> Self {
        let (plan, job, position) = (&sweep.plan, &rank_state.job, rank_state.position);
        let (native, gpu) = (rank_state.native.as_mut(), sweep.layout.devices[rank_state.at].ordinal());
        let runners = Runners { plan, job, native, workers: &rank_state.workers, gpu, at_cell };
        let measurer = Measurer::new(runners, Lockstep::of(whole, position as u32, plan.shared_gpu));
        Self { measurer, history: sweep.history.clone(), position, job, failure: &mut rank_state.failure }
    }

    /// Measures the sub-communicator's part of a turn, if it has one. The sub-communicator's first rank gets the rows.
    fn play(&mut self, plan: &Plan, turn: &[Group]) -> Option<Vec<Measured>> {
        let group =
            turn.iter().find(|group| group.slot.as_ref().is_some_and(|it| it.subcomm == self.position))?;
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

/// All sub-communicators' rows, with the traces' ranks numbered as in the job.
fn assemble(
    plan: &Plan,
    layout: &Layout,
    turn: &[Group],
    reports: &mut Reports<Vec<Measured>>,
) -> Vec<Measured> {
    let (nodes, mut all) = (Nodes::of(&layout.ranks), Vec::new());
    for (group, subcomm) in turn.iter().filter_map(|group| Some((group, plan.subcomm_of(group)?))) {
        let lost = subcomm.ranks.iter().filter(|&&rank| reports[rank as usize].is_err());
        let lost = BTreeSet::from_iter(lost.map(|&rank| nodes.name_of_rank(rank).to_owned()));
        let mut measured = match &mut reports[subcomm.ranks[0] as usize] {
            Ok(report) => report.take().unwrap_or_default(),
            Err(error) => abandoned(plan, group, error),
        };
        for Measured { row, traces, .. } in &mut measured {
            if row.is_fault() {
                row.location.lost = lost.iter().cloned().collect();
            }
            traces.iter_mut().for_each(|trace| renumber(trace, &subcomm.ranks, plan.ranks));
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
