//! The three passes over a group of candidates, as one rank runs them: check, time and trace.
//!
//! Every step ends with the ranks sharing what they saw. So they all take the same decisions, and a rank that
//! has failed is never waited for.

mod concurrent;
mod lockstep;
mod overlap;
mod rows;
mod statistics;
mod tracing_cost;
mod trend;

use std::sync::Arc;
use std::time::{Duration, Instant};

use collbench_comm::job::Job;
use collbench_core::event::Trace;
use collbench_core::{Error, Result};
use collbench_run::{Engine, Journal, Launch, Measured, Row, Status, Timing, TraceMode};

use super::history::History;
use super::missing::listed;
use super::plan::{CandidateGroup, Plan, PlannedCell};
use super::rank::RankState;
use super::runner::{Command, Reply};
use super::workload::CellWorkload;
use crate::engine::LaunchReport;
pub use lockstep::Lockstep;
pub use rows::abandoned;
use rows::{blank, combine, end, judge, note_coarse_clock, note_part};
use statistics::{MAX_SAMPLES, MIN_SAMPLES, Samples};
use tracing_cost::{Comparisons, UntracedRun};
use trend::Trends;

/// A batch aims to last this long, so that starting and ending it cost about 1%.
const SAMPLE_TIME: Duration = Duration::from_micros(500);
pub const MAX_BATCH: u64 = 64;
/// The operations traced in a cell, if they are quick. Otherwise there is one.
const TRACED_OPERATIONS: usize = 3;

pub struct Measurer<'a> {
    plan: &'a Plan,
    pub rank: &'a mut RankState,
    /// That of the rank's sub-communicator.
    job: Arc<Job>,
    lockstep: Lockstep<'a>,
    history: History,
    /// Is told which cell is about to do something.
    journal: Option<&'a Journal>,
    /// Counts the times that inputs have been made.
    salt: u64,
    comparisons: Comparisons,
    trends: Trends,
}

/// A cell that has passed its check.
struct SampledCell<'a> {
    planned: &'a PlannedCell,
    batch_length: u64,
    /// Whether several operations fit in the time of a sample.
    is_quick: bool,
    /// Whether its first calls on a communicator may connect.
    may_connect: bool,
    samples: Samples,
    /// Whether its first samples were thrown away.
    is_repeat: bool,
}

/// The error that left the communicator unusable, and the position of the cell that met it.
type CellFailure = (usize, Error);

impl<'a> Measurer<'a> {
    pub fn new(
        plan: &'a Plan,
        rank: &'a mut RankState,
        lockstep: Lockstep<'a>,
        history: History,
        journal: Option<&'a Journal>,
    ) -> Self {
        let (job, comparisons) = (rank.runners.job.clone(), Comparisons::new(plan.totals.cells));
        Self { plan, rank, job, lockstep, history, journal, salt: 0, comparisons, trends: Trends::default() }
    }

    /// Measures the sub-communicator's part of a turn, if it has one.
    pub fn measure(&mut self, turn: &[CandidateGroup]) -> Option<Vec<Measured>> {
        let group = turn.iter().find(|group| group.subcomm.group == self.rank.subcomm.group)?;
        Some(match &self.rank.failure {
            Some(error) => abandoned(self.plan, group, error),
            None => self.measure_group(group),
        })
    }

    /// What is left once every sub-communicator of `whole` has measured its part. The first rank of each gets its rows
    /// and their traces.
    pub fn finish(
        &mut self,
        whole: &Job,
        turn: &[CandidateGroup],
        mut measured: Vec<Measured>,
    ) -> Option<Vec<Measured>> {
        let group = turn.iter().find(|group| group.subcomm.group == self.rank.subcomm.group)?;
        self.time_concurrently(whole, group, &mut measured);
        measured.iter_mut().for_each(|each| self.history.settle(&mut each.row));
        (self.job.rank() == 0).then_some(measured)
    }

    fn measure_group(&mut self, group: &CandidateGroup) -> Vec<Measured> {
        let blank = |this: &Self, planned: &PlannedCell| {
            blank(this.plan, group, planned, this.history.objection(&planned.cell))
        };
        let mut measured: Vec<Measured> =
            group.candidates.iter().map(|planned| blank(self, planned)).collect();
        let is_ok = |measured: &[Measured], at: usize| measured[at].row.status == Status::Ok;
        let mut waiting = Vec::from_iter((0..measured.len()).filter(|&at| is_ok(&measured, at)));
        let mut part = 1;
        self.lockstep.begin();
        while !waiting.is_empty() {
            match self.attempt(group, &waiting, &mut measured) {
                Ok(left) => {
                    if part > 1 || !left.is_empty() {
                        for &at in waiting.iter().filter(|at| !left.contains(at)) {
                            note_part(part, &mut measured[at].row);
                        }
                    }
                    (waiting, part) = (left, part + 1);
                }
                // The survivors start again on a new communicator, so that their samples are still interleaved.
                Err((at, error)) => {
                    end(&mut measured[at], &error);
                    self.lockstep.before_work();
                    let reconnected = self.rank.runners.recover(&group.candidates[at]);
                    waiting.retain(|&at| is_ok(&measured, at));
                    waiting.iter().for_each(|&at| measured[at] = blank(self, &group.candidates[at]));
                    if let Err(error) = reconnected {
                        waiting.iter().for_each(|&at| end(&mut measured[at], &error));
                        self.rank.fail(error);
                        return measured;
                    }
                    // Each of the others could hang for as long.
                    if matches!(error, Error::Timeout(_)) && self.is_out_of_time() {
                        let unmeasured = Error::Unsupported("the budget ended while a call hung".into());
                        waiting.drain(..).for_each(|at| end(&mut measured[at], &unmeasured));
                    }
                }
            }
        }
        measured.iter().for_each(|each| self.trends.add(&each.row));
        measured
    }

    /// All ranks get the first one's answer. A job that has failed says so in its next round.
    fn is_out_of_time(&self) -> bool {
        let has_passed = |deadline| self.job.broadcast(|| Instant::now() >= deadline).unwrap_or(false);
        self.history.deadline.is_some_and(has_passed)
    }

    /// Measures as many of the `waiting` candidates as NCCL's workers have room for, and gives the others.
    fn attempt(
        &mut self,
        group: &CandidateGroup,
        waiting: &[usize],
        measured: &mut [Measured],
    ) -> Result<Vec<usize>, CellFailure> {
        let (mut candidates, mut left, mut order) = (Vec::new(), Vec::new(), waiting.to_vec());
        // Those that are connected go first, so that no worker is retired just before it is needed.
        order.sort_by_key(|&at| !self.rank.runners.is_connected(&group.candidates[at]));
        self.rank.runners.release_all();
        for at in order {
            let planned = &group.candidates[at];
            self.lockstep.before_work();
            if !self.rank.runners.admit(planned).map_err(|error| (at, error))? {
                left.push(at);
                continue;
            }
            match self.check(planned, &group.workload, &mut measured[at].row) {
                Ok(candidate) => candidates.extend(candidate.map(|candidate| (at, candidate))),
                Err(error @ Error::Unsupported(_)) => end(&mut measured[at], &error),
                Err(error) => return Err((at, error)),
            }
        }
        candidates.sort_by_key(|(at, _)| *at);
        let is_timed = |row: &Row| row.timing.is_some();
        self.sample_in_turn(&mut candidates, measured, is_timed, |this, candidate, Measured { row, .. }| {
            if !is_timed(row) {
                return this.sample(candidate, row);
            }
            let salt = this.fresh_salt();
            this.time(candidate.planned, Some(salt)).map(drop)
        })?;
        for (at, candidate) in
            candidates.iter().filter(|(_, candidate)| self.plan.is_traced(candidate.planned))
        {
            if measured[*at].row.status == Status::Ok {
                self.lockstep.before_work();
                self.trace(candidate, &mut measured[*at]).map_err(|error| (*at, error))?;
            }
        }
        let sound = candidates.iter().filter(|(at, _)| measured[*at].row.status == Status::Ok);
        let sound = sound.map(|(at, candidate)| (*at, candidate.planned)).collect();
        self.plan.gemm().map_or(Ok(()), |shape| self.overlap(shape, sound, measured))?;
        Ok(left)
    }

    /// Samples the candidates in turn, until the rows of all sub-communicators are finished. Each candidate comes with its
    /// position in `measured`, by which they ascend.
    ///
    /// A finished one is still sampled while another sub-communicator needs that, to keep the network as busy as before.
    fn sample_in_turn<C>(
        &mut self,
        candidates: &mut [(usize, C)],
        measured: &mut [Measured],
        is_finished: impl Fn(&Row) -> bool,
        sample: impl Fn(&mut Self, &mut C, &mut Measured) -> Result<()>,
    ) -> Result<(), CellFailure> {
        loop {
            let is_unfinished =
                |&at: &usize| measured[at].row.status == Status::Ok && !is_finished(&measured[at].row);
            let unfinished = Vec::from_iter(candidates.iter().map(|(at, _)| *at).filter(is_unfinished));
            let Some(at) = self.lockstep.next_sample(&unfinished) else { return Ok(()) };
            if let Ok(own) = candidates.binary_search_by_key(&at, |(at, _)| *at)
                && measured[at].row.status == Status::Ok
            {
                sample(self, &mut candidates[own].1, &mut measured[at]).map_err(|error| (at, error))?;
            }
        }
    }

    /// The first pass. If the cell is right, it is made ready for timing.
    fn check<'p>(
        &mut self,
        planned: &'p PlannedCell,
        workload: &CellWorkload,
        row: &mut Row,
    ) -> Result<Option<SampledCell<'p>>> {
        row.note = self.circumstances().join("; ");
        self.note_in_journal(planned);
        self.rank.runners.connect(planned)?;
        let prepared = self.rank.runners.prepare(self.plan, planned, workload);
        self.share(planned, prepared.map(|()| Reply::default()))?;
        let salt = self.fresh_salt();
        let may_connect = self.rank.runners.may_connect(planned);
        let all = self.first_command(planned, Command::Check { salt }, may_connect)?;
        self.describe(planned, workload, &all, row);
        if !judge(&all, "", row) {
            return Ok(None);
        }

        self.first_command(planned, Command::LoadSingle, may_connect)?;
        // The timed communicator is not the checked one, and connecting it must not count in the estimate.
        if may_connect {
            self.first_command(planned, Command::Time { salt: None }, true)?;
            self.rank.runners.note_run(planned);
        }
        let single = self.time(planned, None)?;
        let longest = if workload.runs_singly() { 1 } else { MAX_BATCH };
        let fitting = (SAMPLE_TIME.div_duration_f64(single) as u64).clamp(workload.rotation(), longest);
        let (batch_length, is_quick) =
            (self.plan.request.method.batch_length.unwrap_or(fitting), fitting > workload.rotation());
        let traced = self.plan.request.method.trace == TraceMode::Timed;
        self.command(
            planned,
            Command::LoadBatch { length: batch_length, launch: planned.cell.launch, traced },
        )?;
        // The single operation above has warmed up all that a batch of one uses.
        if batch_length > 1 || planned.cell.launch == Launch::Graph || traced {
            self.time(planned, None)?;
        }
        Ok(Some(SampledCell {
            planned,
            batch_length,
            is_quick,
            may_connect,
            samples: Samples::default(),
            is_repeat: false,
        }))
    }

    /// Fills in what ran, and notes where that is not what was asked for.
    fn describe(&self, planned: &PlannedCell, workload: &CellWorkload, all: &Reply, row: &mut Row) {
        let (cell, LaunchReport { used, note }) = (&planned.cell, &all.report);
        row.used = used.clone();

        let mut notes = Vec::from_iter(note.clone());
        if let Some((ran, asked)) = row.used.channels.zip(cell.channels).filter(|(ran, asked)| ran < asked) {
            notes.push(match cell.algorithm.is_auto() {
                true => format!("auto takes {ran} of the {asked} channels that it may"),
                false => format!("this size fills {ran} of {asked} channels"),
            });
        }
        if let Some((ran, asked)) = row.used.channels.zip(cell.channels).filter(|(ran, asked)| ran > asked) {
            notes.push(format!("the engine raised {asked} channels to {ran}"));
        }
        let asked = &self.plan.request.grid.channels;
        if let (Some(file), false) = (self.plan.file(&cell.algorithm), asked.contains(&cell.channels)) {
            let asked = Vec::from_iter(asked.iter().flatten().map(u32::to_string)).join(",");
            notes.push(format!("the file needs {} channels, and {asked} were asked for", file.channels()));
        }
        if cell.engine == Engine::Native && cell.threads.is_some() && used.threads.is_none() {
            notes.push("the CPU has no thread blocks".into());
        }
        let file = used.algorithm.as_ref().and_then(|algorithm| self.plan.file(algorithm));
        if let Some((file, protocol)) = file.zip(used.protocol) {
            notes.extend(file.caveats(protocol, workload.bytes(), workload.dtype.bytes()));
        }
        row.note = [notes, self.circumstances()].concat().join("; ");
    }

    /// What every row notes of how it was measured.
    fn circumstances(&self) -> Vec<String> {
        let request = &self.plan.request;
        let fault = request.planted.fault.map(|fault| format!("{fault} was planted"));
        let tracing = (request.method.trace == TraceMode::Timed).then(|| "timed with tracing on".into());
        let reuse = (!request.method.rotates).then(|| "timed without rotating the buffers".into());
        let subcomm = &self.rank.subcomm;
        let reduced = subcomm.is_reduced().then(|| format!("measured without {}", listed(&subcomm.missing)));
        [fault, request.planted.slowdown.describe(), tracing, reuse, reduced].into_iter().flatten().collect()
    }

    /// One sample of the second pass. If it is the last, its output is checked and the row gets its times.
    fn sample(&mut self, candidate: &mut SampledCell, row: &mut Row) -> Result<()> {
        let planned = candidate.planned;
        // Only a sample that may be the last needs inputs by which its output can be checked.
        let salt = (candidate.samples.count() + 1 >= MIN_SAMPLES).then(|| self.fresh_salt());
        let reply = self.command(planned, Command::Time { salt })?;
        candidate.samples.add_reply(&reply, candidate.batch_length * u64::from(planned.cell.aggregate));
        if let Some(timing) = self.timing_of(&mut candidate.samples)
            && judge(&self.command(planned, Command::Verify)?, " in the last timed operation", row)
        {
            // A time that the smaller sizes contradict is measured once more, and the second one stands.
            if !candidate.is_repeat && self.trends.contradict(&row.cell, timing.median_us) {
                (candidate.samples, candidate.is_repeat) = (Samples::default(), true);
            } else {
                row.timing = Some(timing);
                row.spare_cores = candidate.samples.spare_cores(self.plan.cores_per_rank);
            }
        }
        Ok(())
    }

    /// `None` while the cell needs more samples.
    fn timing_of(&self, samples: &mut Samples) -> Option<Timing> {
        let method = &self.plan.request.method;
        samples.timing(method.cell_time, method.is_search)
    }

    /// The third pass.
    fn trace(&mut self, candidate: &SampledCell, measured: &mut Measured) -> Result<()> {
        let planned = candidate.planned;
        let (warm_ups, operations) = if candidate.is_quick { (1, TRACED_OPERATIONS) } else { (0, 1) };
        let turn = self.comparisons.turn(&planned.cell);
        let mut untraced = Vec::new();
        if turn == Some(UntracedRun::Before) {
            untraced = self.untraced_operations(planned, warm_ups + operations)?;
        }
        // The barrier before a traced operation is new to the checked communicator.
        self.first_command(planned, Command::LoadTraced, candidate.may_connect)?;
        if candidate.may_connect {
            self.first_command(planned, Command::Time { salt: None }, true)?;
            let dropped = self.rank.runners.execute(planned, Command::Trace, false);
            self.share(planned, dropped.map(|_| Reply::default()))?;
        }
        for _ in 0..warm_ups {
            self.traced_operation(planned)?;
        }
        let mut traced = Vec::new();
        for _ in 0..operations {
            let (elapsed, own) = self.traced_operation(planned)?;
            let mut whole = Trace::default();
            self.job.gather(&own)?.into_iter().for_each(|part| whole.append(part));
            measured.traces.push(whole);
            traced.push(elapsed);
        }
        if !judge(&self.command(planned, Command::Verify)?, " in a traced operation", &mut measured.row) {
            measured.traces.clear();
            return Ok(());
        }
        note_coarse_clock(measured);
        if turn == Some(UntracedRun::After) {
            untraced = self.untraced_operations(planned, warm_ups + operations)?;
        }
        if turn.is_some() {
            measured.tracing_cost =
                Some(self.comparisons.add(planned.cell.engine, traced, untraced.split_off(warm_ups)));
        }
        Ok(())
    }

    /// Times single operations as the traced ones are timed.
    fn untraced_operations(&mut self, planned: &PlannedCell, count: usize) -> Result<Vec<Duration>> {
        self.command(planned, Command::LoadSingle)?;
        let time = |_| {
            let salt = self.fresh_salt();
            self.time(planned, Some(salt))
        };
        (0..count).map(time).collect()
    }

    /// Runs the traced operation, and gives its time and this rank's steps.
    fn traced_operation(&mut self, planned: &PlannedCell) -> Result<(Duration, Trace)> {
        let salt = self.fresh_salt();
        let elapsed = self.time(planned, Some(salt))?;
        let mut own = self.rank.runners.execute(planned, Command::Trace, false);
        // Only rank 0 needs the others' steps, so they stay out of the round.
        let trace = own.as_mut().map(|reply| std::mem::take(&mut reply.trace)).unwrap_or_default();
        self.share(planned, own).map(|_| (elapsed, trace))
    }

    fn note_in_journal(&self, planned: &PlannedCell) {
        self.journal.inspect(|journal| journal.note(Some(planned.cell.number)));
    }

    fn fresh_salt(&mut self) -> u64 {
        self.salt += 1;
        self.salt
    }

    /// The slowest rank's time for the cell's batch.
    fn time(&mut self, planned: &PlannedCell, salt: Option<u64>) -> Result<Duration> {
        Ok(self.command(planned, Command::Time { salt })?.elapsed.max(Duration::from_nanos(1)))
    }

    fn command(&mut self, planned: &PlannedCell, command: Command) -> Result<Reply> {
        self.first_command(planned, command, false)
    }

    /// A command inside which NCCL may connect, which the cell's time-out does not cover.
    fn first_command(&mut self, planned: &PlannedCell, command: Command, may_connect: bool) -> Result<Reply> {
        self.note_in_journal(planned);
        let own = self.rank.runners.execute(planned, command, may_connect);
        self.share(planned, own)
    }

    /// All ranks' replies as one, or the error that best explains why there is none.
    fn share(&mut self, planned: &PlannedCell, own: Result<Reply>) -> Result<Reply> {
        let own = own.map_err(|error| match error {
            // A refusal leaves nobody waiting.
            Error::Unsupported(_) => (false, error),
            _ => self.rank.runners.abort(planned, error),
        });
        self.job.reduce(&own, |outcomes| combine(outcomes, self.plan.request.method.timeout))?
    }
}
