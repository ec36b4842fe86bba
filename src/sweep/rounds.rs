//! Connects this process's ranks, and runs turns on a thread for each.
//!
//! A plan is a list of rounds, and the sub-communicators of a round run at once. A job that is not split has one round
//! with one sub-communicator, whose failure ends the sweep. In a split job each fails alone, and the others go on even
//! without a process, as long as that is not process 0.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use collbench_comm::Config;
use collbench_comm::job::Job;
use collbench_core::event::Trace;
use collbench_core::threads::{lock, on_threads};
use collbench_core::{Error, Result};
use collbench_run::{InputFiles, Journal, Measured, Nodes, StoredLinks, StoredTopology, Subcomm, TraceMode};

use super::backup::BackupKeeper;
use super::history::History;
use super::inputs;
use super::layout::Layout;
use super::measure::{Lockstep, Measurer, abandoned};
use super::missing::listed;
use super::plan::{Plan, Turn};
use super::rank::RankState;
use super::runners::Runners;
use super::setup;
use super::timeline::Timeline;

/// A plan, and this process's share of the ranks that will measure it.
pub struct Sweep {
    pub plan: Arc<Plan>,
    pub layout: Layout,
    pub config: Config,
    /// The native engine's links between all ranks. Only process 0 has them, and only if the job is not split.
    pub links: Vec<StoredLinks>,
    pub topologies: Vec<StoredTopology>,
    /// Only process 0 has them.
    pub input_files: InputFiles,
    pub backup: Option<Arc<BackupKeeper>>,
    connected: Mutex<ConnectedRound>,
    /// For each rank here, the job of all ranks. If it is split, it outlives lost processes.
    jobs: Vec<Arc<Job>>,
}

#[derive(Default)]
struct ConnectedRound {
    round: Option<usize>,
    /// How often the ranks have been connected.
    serial: u64,
    /// A rank that sits the round out has none.
    ranks: Vec<Option<RankState>>,
}

/// Takes the rows of all sub-communicators of a turn, while nothing is being timed.
pub type Record<'a> = &'a mut (dyn FnMut(&Turn, Vec<Measured>) -> Result<()> + Send);

/// What a rank told rank 0, or how it was lost. Only a sub-communicator's first rank has anything to tell.
type Report<T> = Result<Option<T>>;
/// By the run's ranks. One that the job lacks has none.
type Reports<T> = Vec<Option<Report<T>>>;

impl Sweep {
    /// Does everything that can fail before measuring: it compares the processes' plans, checks memory, compiles
    /// and connects the ranks. Every process calls this, with the job in which each is one rank.
    pub fn new(processes: &Job, plan: Plan, layout: Layout, config: Config) -> Result<Self> {
        let jobs = processes.expand(layout.devices.len() as u32)?;
        processes.compare(&plan.facts())?;
        let input_files = inputs::gather(processes, &plan.request)?;
        setup::prepare_devices(processes, &plan, &layout)?;
        let is_split = plan.request.is_split();
        let jobs =
            jobs.into_iter().map(|job| Arc::new(if is_split { job.fault_tolerant() } else { job })).collect();
        let (links, topologies, backup, connected) = Default::default();
        let mut sweep = Self {
            plan: plan.into(),
            layout,
            config,
            links,
            topologies,
            input_files,
            backup,
            connected,
            jobs,
        };
        sweep.topologies = sweep.survey()?;
        if !is_split {
            let links =
                sweep.on_ranks(0, |job, rank| job.gather(&rank.map_or(Vec::new(), |rank| rank.links())))?;
            sweep.links = links.concat();
        }
        Ok(sweep)
    }

    /// What the first round of each split finds of its machines.
    fn survey(&self) -> Result<Vec<StoredTopology>> {
        let is_first = |(_, subcomms): &(_, &Vec<Arc<Subcomm>>)| subcomms[0].location.round.unwrap_or(0) == 0;
        let mut topologies = Vec::new();
        // Backwards, so that the round which stays connected is the first to be measured.
        for (round, subcomms) in self.plan.rounds.iter().enumerate().filter(is_first).rev() {
            let found = self.on_ranks(round, |job, rank| {
                let own = rank.map(|rank| rank.survey(&self.plan)).transpose()?.flatten();
                let reports = job.gather_each(&own)?;
                job.broadcast(|| merge_surveys(subcomms, self.layout.by_rank(reports)))?
            })?;
            topologies.splice(..0, found);
        }
        Ok(topologies)
    }

    /// Starts the first workers of a round of each sweep, all side by side, and waits for them.
    pub fn ready_workers(sweeps: &[&Self], round: usize) -> Result<()> {
        for step in Runners::READYING {
            for sweep in sweeps.iter().filter(|sweep| !sweep.plan.totals.first_workers.is_empty()) {
                sweep.on_ranks(round, |_, rank| rank.map_or(Ok(()), |rank| rank.ready_workers(step)))?;
            }
        }
        Ok(())
    }

    /// Measures the turns of a round. `record` and `journal` are used on process 0. A turn during which the job
    /// failed is not recorded, since its rows would only describe the failure.
    pub fn measure<Turns: Iterator<Item = Turn>>(
        &self,
        round: usize,
        turns: impl Fn() -> Turns + Sync,
        history: &History,
        journal: Option<&Journal>,
        record: Record,
    ) -> Result<()> {
        if turns().next().is_none() {
            return Ok(());
        }
        Self::ready_workers(&[self], round)?;
        let (plan, record) = (&*self.plan, Mutex::new(record));
        self.on_ranks(round, |job, rank| {
            let journal = journal.filter(|_| job.rank() == 0);
            // A lone sub-communicator has nobody to keep in step with, and so spends no message on it.
            let in_step = plan.request.is_split().then_some(job);
            let mut measurer = rank.map(|rank| {
                let lockstep = in_step.map(|job| Lockstep::of(job, rank.subcomm.group, plan.shared_gpu));
                Measurer::new(plan, rank, lockstep.unwrap_or_default(), history.clone(), journal)
            });
            let mut timeline = if plan.request.method.trace == TraceMode::Steps {
                Timeline::start(job, &self.layout)?
            } else {
                None
            };
            for turn in turns() {
                let own = measurer.as_mut().and_then(|measurer| measurer.measure(&turn));
                in_step.into_iter().for_each(Lockstep::finish);
                let own =
                    measurer.as_mut().zip(own).and_then(|(it, measured)| it.finish(job, &turn, measured));
                let reports = gather_reports(job, own);
                // Only a crash leaves the cell in the journal.
                if reports.is_ok() || job.was_interrupted() {
                    journal.inspect(|journal| journal.note(None));
                }
                let reports = reports?;
                let living =
                    Vec::from_iter((0..reports.len() as u32).filter(|&rank| reports[rank as usize].is_ok()));
                let mut measured = self.assemble(&turn, self.layout.by_rank(reports));
                let traces = measured.iter_mut().flat_map(|each| &mut each.traces);
                timeline.as_mut().map(|timeline| timeline.align(job, traces)).transpose()?;
                job.broadcast(|| lock(&record)(&turn, measured))??;
                self.backup.iter().try_for_each(|backup| backup.update(job, &living))?;
                measurer.iter().try_for_each(|measurer| measurer.rank.check_sweep_goes_on())?;
            }
            Ok(())
        })
    }

    /// Runs `work` on every rank here, connected for a round. Gives the result of the first.
    fn on_ranks<T: Send>(
        &self,
        round: usize,
        work: impl Fn(&Job, Option<&mut RankState>) -> Result<T> + Sync,
    ) -> Result<T> {
        let mut connected = lock(&self.connected);
        if connected.round.replace(round) != Some(round) {
            // The old engines' memory is needed for the new.
            connected.ranks.clear();
            connected.serial += 1;
            connected.ranks =
                RankState::for_round(&self.plan, &self.layout, &self.jobs, round, connected.serial);
            on_rank_threads(&self.jobs, &mut connected.ranks, |job, rank| {
                // Once this returns, every process has freed what it held on a GPU that it shares.
                job.gather_each(&())?;
                rank.map_or(Ok(()), |rank| rank.connect(&self.plan, &self.layout, &self.config))
            })?;
        }
        on_rank_threads(&self.jobs, &mut connected.ranks, work)
    }

    /// On rank 0, all sub-communicators' rows, with the traces' ranks numbered as in the run.
    fn assemble(&self, turn: &Turn, mut reports: Reports<Vec<Measured>>) -> Vec<Measured> {
        let mut all = Vec::new();
        if reports.is_empty() {
            return all;
        }
        let nodes = Nodes::of(&self.layout.ranks);
        for group in turn {
            let Subcomm { ranks, missing, .. } = &*group.subcomm;
            let lost = ranks.iter().filter(|&&rank| matches!(reports[rank as usize], Some(Err(_))));
            let mut lost = BTreeSet::from_iter(lost.map(|&rank| nodes.name_of_rank(rank).to_owned()));
            let mut measured = match ranks.first().and_then(|&first| reports[first as usize].take()) {
                Some(Ok(report)) => report.unwrap_or_default(),
                Some(Err(error)) => abandoned(&self.plan, group, &error),
                None => {
                    lost.extend(missing.iter().cloned());
                    abandoned(&self.plan, group, &Error::Failed(format!("the job lacks {}", listed(missing))))
                }
            };
            for Measured { row, traces, .. } in &mut measured {
                if row.is_fault() {
                    row.location.lost = lost.iter().cloned().collect();
                }
                traces.iter_mut().for_each(|trace| renumber(trace, ranks, self.plan.ranks));
            }
            all.append(&mut measured);
        }
        all
    }
}

/// A rank that fails or panics ends the waits of all the others.
fn on_rank_threads<T: Send>(
    jobs: &[Arc<Job>],
    ranks: &mut [Option<RankState>],
    work: impl Fn(&Job, Option<&mut RankState>) -> Result<T> + Sync,
) -> Result<T> {
    let outcomes = on_threads(jobs.iter().zip(ranks), |(job, rank)| {
        catch_unwind(AssertUnwindSafe(|| work(job, rank.as_mut())))
            .unwrap_or_else(|_| Err(Error::Failed(format!("rank {} has panicked", job.rank()))))
            .inspect_err(|error| job.abort_flag().fail(error.clone()))
    });
    Ok(outcomes.into_iter().collect::<Result<Vec<T>>>()?.swap_remove(0))
}

/// Rank 0's own rows stay out of the messages, since their traces may be large.
fn gather_reports(job: &Job, own: Option<Vec<Measured>>) -> Result<Vec<Report<Vec<Measured>>>> {
    let (kept, sent) = if job.rank() == 0 { (own, None) } else { (None, own) };
    let mut reports = job.gather_each(&sent)?;
    if let Some(first) = reports.first_mut() {
        *first = Ok(kept);
    }
    Ok(reports)
}

/// The findings of the first sub-communicator that has any, with the warnings that only others have. A split of
/// which none can start is refused, since that is a mistake in the settings and no fault of a node.
fn merge_surveys(
    subcomms: &[Arc<Subcomm>],
    mut reports: Reports<Result<Vec<StoredTopology>>>,
) -> Result<Vec<StoredTopology>> {
    let (mut merged, mut refusals): (Option<Vec<StoredTopology>>, _) = (None, Vec::new());
    let subcomms = Vec::from_iter(subcomms.iter().filter(|subcomm| !subcomm.ranks.is_empty()));
    for subcomm in &subcomms {
        match (reports[subcomm.ranks[0] as usize].take().and_then(Result::ok).flatten(), &mut merged) {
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
