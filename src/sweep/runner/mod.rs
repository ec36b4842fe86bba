//! One rank's buffers and operations on one engine, and the commands that the sweep gives it.
//!
//! A runner never talks to the other ranks' runners, so it works the same in the sweep's own process and in a
//! worker's.

mod overlap;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use collbench_comm::device::{Gemm, Pattern, TALLIES};
use collbench_core::collective::GemmShape;
use collbench_core::event::Trace;
use collbench_core::{Error, Result};
use collbench_run::Launch;
use collbench_schedule::msccl::MscclFile;
use serde::{Deserialize, Serialize};

use super::request::file_of;
use super::workload::{CallBuffers, CellWorkload, Checker, Expectation, Fault, PatternCache};
use crate::engine::{Batch, EngineRank, LaunchReport};
pub use overlap::{OverlapParts, OverlapRun};

/// What to do with a prepared cell. A salt gives its first set of buffers inputs that they have not had before.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Command {
    /// Run it once and compare, and report what ran.
    Check {
        salt: u64,
    },
    /// From now on, time one operation.
    LoadSingle,
    /// From now on, time this many operations on rotating buffers.
    LoadBatch {
        length: u64,
        launch: Launch,
        traced: bool,
    },
    /// From now on, time one traced operation.
    LoadTraced,
    Time {
        salt: Option<u64>,
    },
    /// Queue the batch, and hold it back until another runner times its own beside it.
    Queue {
        salt: u64,
    },
    /// Compare the buffers with what the last salt should have given.
    Verify,
    /// Hand over the steps of the operation just timed.
    Trace,
    /// From now on, this rank has such a GEMM, or none. No kernel may be waiting meanwhile.
    LoadGemm {
        shape: Option<GemmShape>,
    },
    /// Time the single operation, the GEMM, or both together.
    TimeOverlap {
        salt: u64,
        parts: OverlapParts,
    },
}

/// A command fills in the parts that it speaks of.
#[derive(Default, Serialize, Deserialize)]
pub struct Reply {
    pub elapsed: Duration,
    /// The cores for each rank that its worker kept busy.
    pub busy_cores: Option<f64>,
    /// Differences, by [`super::workload::FINDINGS`].
    pub tallies: [Tally; TALLIES],
    pub report: LaunchReport,
    pub trace: Trace,
    pub overlap_run: OverlapRun,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Tally {
    pub count: u64,
    /// Where the first is.
    pub first: Option<String>,
}

pub struct Runner<E: EngineRank> {
    /// Declared first, so that the operations end before their engine.
    cells: HashMap<u32, PreparedCell<E>>,
    /// What is timed in place of a cell's batch, from `LoadTraced` until another is loaded or prepared. While it
    /// exists, proxies time every message on its connections.
    traced: Option<(E::Operation, Batch<E>)>,
    pub engine: E,
    rank: u32,
    patterns: Arc<PatternCache>,
    files: Vec<MscclFile>,
    fault: Option<Fault>,
    /// The work that the cells share, and the buffers of each of its sets.
    work: Option<(CellWorkload, Vec<Vec<CallBuffers>>)>,
    /// Whether the sets that are only timed have been given inputs.
    is_filled: bool,
    /// A run has only one shape, so it is kept from cell to cell.
    gemm: Option<Gemm>,
}

struct PreparedCell<E: EngineRank> {
    options: E::Options,
    checker: Checker,
    /// On the first set of buffers.
    operation: E::Operation,
    /// At first it is the checked launch.
    batch: Batch<E>,
    expectation: Expectation,
}

impl<E: EngineRank> Runner<E> {
    /// `fault` is one that this rank is to commit.
    pub fn new(
        engine: E,
        rank: u32,
        patterns: Arc<PatternCache>,
        files: Vec<MscclFile>,
        fault: Option<Fault>,
    ) -> Self {
        let (cells, traced, work, gemm) = Default::default();
        Self { cells, traced, engine, rank, patterns, files, fault, work, is_filled: false, gemm }
    }

    /// Drops every prepared cell.
    pub fn clear(&mut self) {
        self.cells.clear();
        self.traced = None;
        (self.work, self.is_filled) = (None, false);
    }

    /// Gets a cell ready for commands. Cells of any other workload are dropped.
    pub fn prepare(&mut self, cell: u32, workload: &CellWorkload, options: E::Options) -> Result<()> {
        self.traced = None;
        self.work.take_if(|(other, _)| other != workload).inspect(|_| self.clear());
        let rank = self.rank;
        let (_, sets) = match &self.work {
            Some(work) => work,
            None => {
                let sets =
                    (0..workload.sets()).map(|set| workload.call_buffers(self.engine.arena(), rank, set));
                self.work.insert((workload.clone(), sets.collect::<Result<_>>()?))
            }
        };
        let engine = &mut self.engine;
        let operation = engine.prepare(&workload.calls(&sets[0], rank), &options, false)?;
        let file = E::schedule_name(&operation).and_then(|name| file_of(&self.files, &name.into()));
        let prepared = PreparedCell {
            checker: workload.checker(rank, file, &self.patterns, engine.stream())?,
            batch: engine.reported(&operation)?,
            expectation: Expectation::new(),
            options,
            operation,
        };
        self.cells.insert(cell, prepared);
        Ok(())
    }

    pub fn execute(&mut self, cell: u32, command: Command) -> Result<Reply> {
        let (Some(prepared), Some((workload, sets))) = (self.cells.get_mut(&cell), &self.work) else {
            return Err(Error::Failed(format!("cell {cell} has not been prepared")));
        };
        let (rank, fault) = (self.rank, self.fault);
        let (engine, mut reply) = (&mut self.engine, Reply::default());
        if matches!(command, Command::LoadSingle | Command::LoadBatch { .. } | Command::LoadTraced) {
            self.traced = None;
        }
        match command {
            Command::Check { salt } => {
                // The other sets are only timed, but not on zeros or on whatever the last size left.
                if !std::mem::replace(&mut self.is_filled, true) {
                    sets[1..].iter().try_for_each(|set| {
                        prepared.checker.initialize(set, salt, engine.stream()).map(drop)
                    })?;
                }
                prepared.initialize(engine, &sets[0], salt, fault)?;
                // An engine may have queued the operation before it found that it must refuse the cell.
                let launched =
                    if fault == Some(Fault::Stall) { Ok(()) } else { engine.launch(&prepared.batch) };
                if matches!(launched, Ok(()) | Err(Error::Unsupported(_))) {
                    engine.wait()?;
                }
                let report = engine.report(&prepared.operation);
                reply.report = launched.and(report)?;
                reply.tallies = prepared.compare(engine, workload, &sets[0], false, fault)?;
            }
            Command::LoadSingle => prepared.batch = engine.single(&prepared.operation)?,
            Command::LoadBatch { length, launch, traced } => {
                let mut prepare = |set: &Vec<CallBuffers>| {
                    engine.prepare(&workload.calls(set, rank), &prepared.options, traced)
                };
                let others = sets[1..]
                    .iter()
                    .take(length as usize - 1)
                    .map(&mut prepare)
                    .collect::<Result<Vec<_>>>()?;
                let last = if traced { prepare(&sets[0])? } else { prepared.operation.clone() };
                // Ranks leave the barrier unevenly. Among quick operations that matters, so one more goes first.
                let untimed = usize::from(length > workload.rotation());
                let earlier = if others.is_empty() { std::slice::from_ref(&last) } else { &others };
                let operations = earlier.iter().cycle().take(untimed + length as usize - 1).chain([&last]);
                prepared.batch = Batch::timed(engine, operations.cloned().collect(), untimed, launch)?;
            }
            Command::LoadTraced => {
                let operation = engine.prepare(&workload.calls(&sets[0], rank), &prepared.options, true)?;
                let batch = engine.single(&operation)?;
                self.traced = Some((operation, batch));
            }
            Command::Time { salt } => {
                salt.map(|salt| prepared.initialize(engine, &sets[0], salt, fault)).transpose()?;
                reply.elapsed =
                    self.traced.as_ref().map_or(&prepared.batch, |(_, batch)| batch).time(engine)?;
            }
            Command::Queue { salt } => {
                prepared.initialize(engine, &sets[0], salt, fault)?;
                prepared.batch.queue(engine)?;
            }
            Command::Verify => reply.tallies = prepared.compare(engine, workload, &sets[0], true, fault)?,
            Command::LoadGemm { shape: None } => self.gemm = None,
            Command::LoadGemm { shape: Some(shape) } if self.gemm.is_none() => {
                self.gemm = Some(Gemm::new(engine.stream().device(), shape)?);
            }
            Command::LoadGemm { .. } => {}
            Command::TimeOverlap { salt, parts } => {
                // Writing the inputs would run beside a GEMM alone, and slow it.
                if parts != OverlapParts::Gemm {
                    prepared.initialize(engine, &sets[0], salt, fault)?;
                }
                reply.overlap_run = overlap::time(engine, &prepared.batch, self.gemm.as_mut(), parts)?;
            }
            Command::Trace => {
                reply.trace =
                    engine.trace(self.traced.as_ref().map_or(&prepared.operation, |(traced, _)| traced))?;
                let gpu = engine.stream().device().gpu();
                reply.trace.corrections.extend(gpu.and_then(|gpu| gpu.clock_correction(rank)));
            }
        }
        Ok(reply)
    }

    /// Times a cell's batch while the one that `other` has queued runs too.
    pub fn time_beside(&mut self, cell: u32, salt: u64, other: &mut Self) -> Result<Reply> {
        self.execute(cell, Command::Queue { salt })?;
        other.engine.stream().release()?;
        self.engine.wait()?;
        other.engine.wait()?;
        Ok(Reply { elapsed: self.cells[&cell].batch.elapsed()?, ..Reply::default() })
    }
}

impl<E: EngineRank> PreparedCell<E> {
    fn initialize(
        &mut self,
        engine: &mut E,
        set: &[CallBuffers],
        salt: u64,
        fault: Option<Fault>,
    ) -> Result<()> {
        self.expectation = self.checker.initialize(set, salt, engine.stream())?;
        fault.map_or(Ok(()), |fault| fault.before_launch(&set[0], engine.stream()))
    }

    fn compare(
        &self,
        engine: &mut E,
        workload: &CellWorkload,
        set: &[CallBuffers],
        timed: bool,
        fault: Option<Fault>,
    ) -> Result<[Tally; TALLIES]> {
        fault.map(|fault| fault.after_launch(&set[0], timed, engine.stream())).transpose()?;
        // SAFETY: the expectation is what `Checker::initialize` filled on this stream.
        let counts = unsafe { Pattern::compare(engine.stream(), &self.expectation)? };
        let mut tallies = counts.map(|count| Tally { count, first: None });
        for (at, tally) in tallies.iter_mut().enumerate().filter(|(_, tally)| tally.count > 0) {
            let own = Vec::from_iter(self.expectation.iter().filter(|(.., own)| *own == at).cloned());
            // SAFETY: as above.
            let address = unsafe { Pattern::first_difference(engine.stream(), &own)? };
            tally.first = address.and_then(|address| workload.place(set, at, address));
        }
        Ok(tallies)
    }
}
