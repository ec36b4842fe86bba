//! The three passes over a group of rivals, as one rank runs them: check, time and trace.
//!
//! Every step ends with the ranks sharing what they saw. So they all take the same decisions, and a rank that
//! has failed is never waited for.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::plan::Planned;
use super::statistics::{self, MIN_SAMPLES};
use super::tables::Tables;
use super::workload::{Checker, Expectation, FINDINGS, Site, Workload};
use super::{Contender, Fault, Group, Plan, TraceMode};
use crate::comm::{Graph, Options, Prepared};
use crate::device::{Buffer, TALLIES};
use crate::engine::{Batch, Native};
use crate::error::{Error, Result};
use crate::event::Trace;
use crate::job::Job;
use crate::run::{Cell, Launch, Measured, Row, Status, Used};

/// A batch aims to last this long, so that starting and ending it cost under 1%.
const SAMPLE_TIME: Duration = Duration::from_millis(1);
const MAX_BATCH: u64 = 64;
const MAX_SAMPLES: usize = 200;
/// The operations traced in a cell, if they are quick. Otherwise there is one.
const TRACED_OPERATIONS: usize = 3;
/// A time-out's note quotes this many ranks.
const QUOTED_RANKS: usize = 8;

pub struct Measurer<'a> {
    plan: &'a Plan,
    job: &'a Job,
    engine: Native,
    arena: Buffer,
    tables: &'a Tables,
    /// Counts the times that inputs have been made.
    salt: u64,
}

/// A cell that has passed its check.
struct Rival<'a> {
    planned: &'a Planned,
    checker: Checker,
    batch: Batch,
    batch_length: u64,
    samples_us: Vec<f64>,
    spent: Duration,
}

/// The error that left the communicator unusable, and the position of the cell that met it.
type Mishap = (usize, Error);

impl<'a> Measurer<'a> {
    pub fn new(plan: &'a Plan, job: &'a Job, engine: Native, arena: Buffer, tables: &'a Tables) -> Self {
        Self { plan, job, engine, arena, tables, salt: 0 }
    }

    /// The group's rows, with their traces on rank 0. The error says why the sweep cannot go on.
    pub fn measure(
        &mut self,
        group: &'a Group,
        given_up: impl Fn(&Cell) -> bool,
    ) -> (Vec<Measured>, Result<()>) {
        let plan = self.plan;
        let blank = |planned: &Planned| {
            let skip = planned
                .skip
                .clone()
                .or(given_up(&planned.cell).then(|| "this setting has timed out twice".into()));
            let row = Row {
                cell: planned.cell.clone(),
                shared_gpu: plan.shared_gpu,
                virtual_nodes: plan.request.virtual_nodes > 1,
                used: Used::default(),
                status: if skip.is_some() { Status::Skipped } else { Status::Ok },
                note: skip.unwrap_or_default(),
                timing: None,
                wrong: None,
                trace_id: None,
            };
            Measured { row, traces: Vec::new() }
        };
        let mut measured: Vec<Measured> = group.rivals.iter().map(blank).collect();
        // The survivors start again on a new communicator, so that their samples are still interleaved.
        while let Err((at, error)) = self.attempt(group, &mut measured) {
            end(&mut measured[at], &error);
            let reconnected = self.engine.connect(self.job);
            for (each, planned) in
                measured.iter_mut().zip(&group.rivals).filter(|(each, _)| each.row.status == Status::Ok)
            {
                *each = blank(planned);
            }
            if let Err(error) = reconnected {
                measured
                    .iter_mut()
                    .filter(|each| each.row.status == Status::Ok)
                    .for_each(|each| end(each, &error));
                return (measured, Err(error));
            }
        }
        (measured, Ok(()))
    }

    fn attempt(&mut self, group: &'a Group, measured: &mut [Measured]) -> Result<(), Mishap> {
        let workload = &group.workload;
        let Some(first) = measured.iter().position(|each| each.row.status == Status::Ok) else {
            return Ok(());
        };
        let sets = (0..workload.sets()).map(|set| workload.sites(&self.arena, self.job.rank(), set));
        let sets = sets.collect::<Result<Vec<_>>>().map_err(|error| (first, error))?;

        let mut rivals = Vec::new();
        for (at, planned) in group.rivals.iter().enumerate() {
            if measured[at].row.status == Status::Ok {
                match self.check(planned, workload, &sets, rivals.is_empty(), &mut measured[at].row) {
                    Ok(rival) => rivals.extend(rival.map(|rival| (at, rival))),
                    Err(error @ Error::Unsupported(_)) => end(&mut measured[at], &error),
                    Err(error) => return Err((at, error)),
                }
            }
        }
        let unfinished = |row: &Row| row.status == Status::Ok && row.timing.is_none();
        while rivals.iter().any(|(at, _)| unfinished(&measured[*at].row)) {
            for (at, rival) in &mut rivals {
                if unfinished(&measured[*at].row) {
                    self.sample(rival, &sets[0], &mut measured[*at].row).map_err(|error| (*at, error))?;
                }
            }
        }
        for (at, rival) in rivals.iter().filter(|_| self.plan.request.trace == TraceMode::Steps) {
            if measured[*at].row.status == Status::Ok {
                self.trace(rival, workload, &sets[0], &mut measured[*at]).map_err(|error| (*at, error))?;
            }
        }
        Ok(())
    }

    /// The first pass. If the cell is right, it is made ready for timing.
    fn check(
        &mut self,
        planned: &'a Planned,
        workload: &Workload,
        sets: &[Vec<Site>],
        first: bool,
        row: &mut Row,
    ) -> Result<Option<Rival<'a>>> {
        let (rank, options) = (self.job.rank(), self.plan.options(planned));
        let checked = self.engine.prepare(&workload.calls(&sets[0], rank), &options)?;
        let used = checked.used().clone();
        let file = self
            .plan
            .request
            .files
            .iter()
            .find(|file| Contender::File((*file).clone()).name() == used.algorithm);
        let checker = self.job.all_ok(workload.checker(rank, file, self.tables, &self.engine.stream))?;
        let fewer = planned
            .cell
            .channels
            .filter(|&asked| used.channels < asked && !matches!(planned.contender, Contender::Auto));
        let notes = used
            .note
            .into_iter()
            .chain(fewer.map(|asked| format!("this size fills {} of {asked} channels", used.channels)));
        let caveats = file
            .into_iter()
            .flat_map(|file| file.caveats(used.protocol, workload.bytes(), workload.dtype.bytes()));
        let no_blocks = (planned.cell.threads.is_some() && used.threads.is_none())
            .then(|| "the CPU has no thread blocks".into());
        let planted = self.plan.request.fault.map(|fault| format!("{fault} was planted"));
        let planted = planted.into_iter().chain(self.plan.request.slowdown.describe());
        row.note = notes.chain(no_blocks).chain(caveats).chain(planted).collect::<Vec<_>>().join("; ");
        row.used = Used {
            algorithm: Some(used.algorithm),
            protocol: Some(used.protocol),
            channels: Some(used.channels),
            threads: used.threads,
            transport: Some(used.transport),
        };

        let expectation = self.arm(&checker, &sets[0]).and_then(|expectation| {
            // The other sets are only timed, but not on zeros or on whatever the last size left.
            sets[1..]
                .iter()
                .filter(|_| first)
                .try_for_each(|sites| checker.arm(sites, self.salt, &mut self.engine.stream).map(drop))?;
            if self.fault() != Some(Fault::Stall) {
                checked.launch(&mut self.engine.stream)?;
            }
            Ok(expectation)
        });
        if !self.verify(expectation, &sets[0], "", row)? {
            return Ok(None);
        }

        let single = self.time(Ok(()), &Batch::Eager(vec![checked.clone()]))?;
        let batch_length =
            (SAMPLE_TIME.div_duration_f64(single) as u64).clamp(workload.rotation(), MAX_BATCH);
        let others = sets[1..]
            .iter()
            .take(batch_length as usize - 1)
            .map(|sites| self.engine.prepare(&workload.calls(sites, rank), &options));
        let others = others.collect::<Result<Vec<Prepared>>>()?;
        let operations: Vec<Prepared> =
            others.iter().cycle().take(batch_length as usize - 1).chain([&checked]).cloned().collect();
        let batch = match planned.cell.launch {
            Launch::Eager => Batch::Eager(operations),
            Launch::Graph => {
                Batch::Graph(self.job.all_ok(Graph::capture(&operations, &mut self.engine.stream))?)
            }
        };
        // The single operation above has warmed up all that a batch of one uses.
        if batch_length > 1 || planned.cell.launch == Launch::Graph {
            self.time(Ok(()), &batch)?;
        }
        Ok(Some(Rival {
            planned,
            checker,
            batch,
            batch_length,
            samples_us: Vec::new(),
            spent: Duration::ZERO,
        }))
    }

    /// One sample of the second pass. If it is the last, its output is checked and the row gets its times.
    fn sample(&mut self, rival: &mut Rival, sites: &[Site], row: &mut Row) -> Result<()> {
        let cell = &rival.planned.cell;
        let expectation = self.arm(&rival.checker, sites);
        let elapsed = self.time(expectation.as_ref().map(drop).map_err(Error::clone), &rival.batch)?;
        rival.spent += elapsed;
        rival
            .samples_us
            .push(elapsed.as_secs_f64() * 1e6 / (rival.batch_length * u64::from(cell.aggregate)) as f64);
        if rival.samples_us.len() >= MIN_SAMPLES {
            let timing = statistics::summarise(&rival.samples_us);
            let enough = statistics::is_precise(&timing)
                || rival.spent >= self.plan.request.cell_time
                || rival.samples_us.len() == MAX_SAMPLES;
            if enough && self.verify(expectation, sites, " in the last timed operation", row)? {
                row.timing = Some(timing);
            }
        }
        Ok(())
    }

    /// The third pass.
    fn trace(
        &mut self,
        rival: &Rival,
        workload: &Workload,
        sites: &[Site],
        measured: &mut Measured,
    ) -> Result<()> {
        let options = Options { traced: true, ..self.plan.options(rival.planned) };
        let traced = self.engine.prepare(&workload.calls(sites, self.job.rank()), &options)?;
        let batch = Batch::Eager(vec![traced.clone()]);
        let is_quick = rival.batch_length > workload.rotation();
        if is_quick {
            self.time(Ok(()), &batch)?;
        }
        let mut expectation = Ok(Expectation::new());
        for _ in 0..if is_quick { TRACED_OPERATIONS } else { 1 } {
            expectation = self.arm(&rival.checker, sites);
            self.time(expectation.as_ref().map(drop).map_err(Error::clone), &batch)?;
            let own = self.job.all_ok(traced.trace())?;
            let mut whole = Trace::default();
            self.job.gather(&own)?.into_iter().for_each(|part| whole.append(part));
            measured.traces.push(whole);
        }
        if !self.verify(expectation, sites, " in a traced operation", &mut measured.row)? {
            measured.traces.clear();
        }
        Ok(())
    }

    fn arm(&mut self, checker: &Checker, sites: &[Site]) -> Result<Expectation> {
        self.salt += 1;
        let expectation = checker.arm(sites, self.salt, &mut self.engine.stream)?;
        self.fault().map(|fault| fault.before_launch(&sites[0], &mut self.engine.stream)).transpose()?;
        Ok(expectation)
    }

    /// Whether all ranks' buffers are as expected. If not, the row becomes `wrong`.
    fn verify(
        &mut self,
        expectation: Result<Expectation>,
        sites: &[Site],
        when: &str,
        row: &mut Row,
    ) -> Result<bool> {
        let own = expectation.and_then(|expectation| {
            self.fault()
                .map(|fault| fault.after_launch(&sites[0], !when.is_empty(), &mut self.engine.stream))
                .transpose()?;
            self.engine.stream.compare(&expectation)
        });
        let tallies: Vec<[u64; TALLIES]> = self.share(own)?;
        let finding = |(tally, what): (usize, &&str)| {
            let first = tallies.iter().position(|rank| rank[tally] > 0)?;
            Some(format!(
                "{} {what}{when}, first on rank {first}",
                tallies.iter().map(|rank| rank[tally]).sum::<u64>()
            ))
        };
        let findings: Vec<String> = FINDINGS.iter().enumerate().filter_map(finding).collect();
        row.wrong = Some(tallies.iter().flatten().sum());
        if !findings.is_empty() {
            (row.status, row.timing, row.note) =
                (Status::Wrong, None, prefixed(findings.join("; "), &row.note));
        }
        Ok(findings.is_empty())
    }

    /// The slowest rank's time for a batch, if this rank is `ready` for it.
    fn time(&mut self, ready: Result<()>, batch: &Batch) -> Result<Duration> {
        let own = ready.and_then(|()| self.engine.time(batch));
        Ok(self.share(own)?.into_iter().fold(Duration::from_nanos(1), Duration::max))
    }

    /// Every rank's outcome. If some were stuck, the error says who waited for whom.
    fn share<T: Serialize + DeserializeOwned>(&mut self, own: Result<T>) -> Result<Vec<T>> {
        let own = own.map_err(|error| {
            let first = self.engine.abort();
            // A launch that was refused after an abort has earlier ones behind it, which know more.
            (first, self.engine.stream.synchronize().err().filter(|_| !first).unwrap_or(error))
        });
        let outcomes = self.job.all_gather(&own)?;
        if let Some((_, cause)) =
            outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).find(|(first, _)| *first)
        {
            return Err(cause.clone());
        }
        let is_stuck = |outcome: &Result<T, (bool, Error)>| matches!(outcome, Err((_, Error::Timeout(_))));
        let mut waits: Vec<String> = outcomes
            .iter()
            .filter(|each| is_stuck(each))
            .filter_map(|each| Some(each.as_ref().err()?.1.to_string()))
            .collect();
        if waits.is_empty() {
            return outcomes.into_iter().map(|outcome| outcome.map_err(|(_, error)| error)).collect();
        }
        if waits.len() > QUOTED_RANKS {
            let more = waits.drain(QUOTED_RANKS..).count();
            waits.push(format!("{more} more ranks waited"));
        }
        let idle = outcomes.iter().enumerate().filter(|(_, each)| !is_stuck(each)).take(QUOTED_RANKS);
        waits.extend(idle.map(|(rank, _)| format!("rank {rank} waited for nobody")));
        Err(Error::Timeout(format!(
            "no progress for {}: {}",
            humantime::format_duration(self.plan.request.timeout),
            waits.join("; ")
        )))
    }

    fn fault(&self) -> Option<Fault> {
        self.plan.request.fault.filter(|_| self.job.rank() == self.job.ranks() - 1)
    }
}

/// Ends a cell with an error.
fn end(measured: &mut Measured, error: &Error) {
    let row = &mut measured.row;
    row.status = match error {
        Error::Unsupported(_) => Status::Skipped,
        Error::Timeout(_) => Status::Timeout,
        _ => Status::Failed,
    };
    if row.status == Status::Skipped {
        row.used = Used::default();
    }
    (row.timing, row.note) = (None, prefixed(error.to_string(), &row.note));
    measured.traces.clear();
}

fn prefixed(first: String, note: &str) -> String {
    if note.is_empty() { first } else { format!("{first}; {note}") }
}
