//! The native engine: one rank's communicator and stream, and ways to launch so that times can be compared.
//!
//! It reaches the collectives only through the library's public interface.

use collbench_comm::device::{Device, Stream};
use collbench_comm::job::Job;
use collbench_comm::{Call, Choice, Communicator, Config, Graph, Options, Outline, Prepared};
use collbench_core::collective::{Algorithm, DataType, Protocol, ReduceOp, Transport};
use collbench_core::event::Trace;
use collbench_core::{Error, Result};
use collbench_run::{Launch, Used};

use super::stopwatch::Stopwatch;
use super::{Engine, Report};

/// Up to this many ranks are lined up by an all-pairs exchange, from which they leave most evenly.
const MAX_ALL_PAIRS_RANKS: u32 = 16;

pub struct Native {
    pub stream: Stream,
    config: Config,
    /// The communicator, and a tiny operation that no rank finishes before all have begun it.
    connected: Option<(Communicator, Prepared)>,
}

/// Operations that are launched back to back.
pub struct Batch {
    operations: Vec<Prepared>,
    graph: Option<Graph>,
    stopwatch: Option<Stopwatch>,
}

impl Native {
    /// All ranks must call this.
    pub fn new(job: &Job, device: &Device, config: &Config) -> Result<Self> {
        let stream = job.all_ok(device.stream().map_err(|error| job.blame(error)))?;
        let mut engine = Self { stream, config: config.clone(), connected: None };
        engine.connect(job)?;
        Ok(engine)
    }

    /// Replaces the communicator, which an error may have left unusable. All ranks must call this.
    pub fn connect(&mut self, job: &Job) -> Result<()> {
        self.abort();
        // The stream can only report the error that led here.
        let _ = self.stream.synchronize();
        self.connected = None;
        // SAFETY: the processes have agreed on the configuration, and every rank of an `Engine` makes the same calls in
        // the same order, on buffers that only its own stream uses. After an abort, each rank synchronizes and drops
        // its communicator above, and `join` returns only once all have come here.
        let mut communicator = unsafe { Communicator::join(job, self.stream.device(), &self.config)? };

        let count = 4 * u64::from(job.ranks());
        let buffer = job.all_ok(self.stream.device().alloc(count * DataType::F32.bytes()))?;
        let algorithm = if job.ranks() <= MAX_ALL_PAIRS_RANKS { Algorithm::Direct } else { Algorithm::Ring };
        let options = Options {
            algorithm: Choice::BuiltIn(algorithm),
            protocol: Some(Protocol::Ll),
            channels: Some(1),
            ..Options::default()
        };
        let line_up = communicator
            .prepare(&[Call::all_reduce(&buffer, &buffer, count, DataType::F32, ReduceOp::Sum)], &options)?;
        self.connected = Some((communicator, line_up));
        Ok(())
    }

    /// The kind of link to each other rank.
    pub fn transports(&self) -> impl Iterator<Item = (u32, Transport)> {
        self.connected.iter().flat_map(|(communicator, _)| communicator.transports())
    }

    pub fn outline(&self) -> Result<Outline> {
        Ok(self.connected.as_ref().ok_or_else(not_connected)?.0.outline().clone())
    }

    fn assemble(
        &mut self,
        operations: Vec<Prepared>,
        stopwatch: Option<Stopwatch>,
        launch: Launch,
    ) -> Result<Batch> {
        let mark = |position| stopwatch.as_ref().and_then(|it| Some((&it.marks, it.mark_after(position)?)));
        // On the host, a graph is only a list.
        let is_captured = launch == Launch::Graph && self.stream.device().gpu().is_some();
        let graph =
            is_captured.then(|| Graph::capture_marked(&operations, &mut self.stream, mark)).transpose()?;
        Ok(Batch { operations, graph, stopwatch })
    }

    /// Ends the other ranks' waits, when this one cannot go on. Says whether it was the first to do so.
    pub fn abort(&self) -> bool {
        self.connected.as_ref().is_some_and(|(communicator, _)| communicator.abort())
    }
}

impl Engine for Native {
    type Options = Options;
    type Operation = Prepared;
    type Batch = Batch;

    const REFUSES_RACES: bool = true;

    fn stream(&mut self) -> &mut Stream {
        &mut self.stream
    }

    fn prepare(&mut self, calls: &[Call], options: &Options, traced: bool) -> Result<Prepared> {
        self.connected
            .as_mut()
            .ok_or_else(not_connected)?
            .0
            .prepare(calls, &Options { traced, ..options.clone() })
    }

    fn batch(&mut self, operations: Vec<Prepared>, launch: Launch) -> Result<Batch> {
        self.assemble(operations, None, launch)
    }

    fn timed(&mut self, mut operations: Vec<Prepared>, untimed: usize, launch: Launch) -> Result<Batch> {
        operations.insert(0, self.connected.as_ref().ok_or_else(not_connected)?.1.clone());
        let stopwatch = Stopwatch::new(self.stream.device(), 1 + untimed, operations.len())?;
        self.assemble(operations, Some(stopwatch), launch)
    }

    fn single(&mut self, operation: &Prepared) -> Result<Batch> {
        self.timed(vec![operation.clone()], 0, Launch::Eager)
    }

    fn reported(&mut self, operation: &Prepared) -> Result<Batch> {
        self.batch(vec![operation.clone()], Launch::Eager)
    }

    fn launch(&mut self, batch: &Batch) -> Result<()> {
        let (stream, stopwatch) = (&mut self.stream, batch.stopwatch.as_ref());
        if let Some(graph) = &batch.graph {
            return graph.launch(stream);
        }
        for (position, operation) in batch.operations.iter().enumerate() {
            operation.launch(stream)?;
            stopwatch
                .and_then(|watch| Some(watch.marks.queue(watch.mark_after(position)?, stream)))
                .transpose()?;
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        self.stream.synchronize()
    }

    fn stopwatch(batch: &Batch) -> Option<&Stopwatch> {
        batch.stopwatch.as_ref()
    }

    fn report(&mut self, operation: &Prepared) -> Result<Report> {
        let used = operation.used();
        Ok(Report {
            used: Used {
                algorithm: Some(used.algorithm.as_str().into()),
                protocol: Some(used.protocol),
                channels: Some(used.channels),
                threads: used.threads,
                transport: Some(used.transport),
                ..Used::default()
            },
            note: used.note.clone(),
        })
    }

    fn trace(&mut self, operation: &Prepared) -> Result<Trace> {
        operation.trace()
    }

    fn schedule_name(operation: &Prepared) -> Option<&str> {
        Some(&operation.used().algorithm)
    }
}

fn not_connected() -> Error {
    Error::Failed("the rank has no communicator".into())
}
