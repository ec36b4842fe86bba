//! The native engine: one rank's communicator, stream and buffers.
//!
//! It reaches the collectives only through the library's public interface.

use collbench_comm::device::{Buffer, Device, Stream};
use collbench_comm::job::Job;
use collbench_comm::{Call, Choice, Communicator, Config, Graph, Options, Outline, Prepared};
use collbench_core::collective::{Algorithm, DataType, Protocol, ReduceOp, Transport};
use collbench_core::event::Trace;
use collbench_core::{Error, Result};
use collbench_run::{Launch, Used};

use super::{Batch, EngineRank, LaunchReport};

/// Up to this many ranks, the barrier is an all-pairs exchange, from which they leave most evenly.
const MAX_ALL_PAIRS_RANKS: u32 = 16;

pub struct Native {
    pub stream: Stream,
    config: Config,
    /// The communicator, and its [`EngineRank::barrier`].
    connected: Option<(Communicator, Prepared)>,
    arena: Buffer,
}

impl Native {
    /// All ranks must call this.
    pub fn new(job: &Job, device: &Device, config: &Config, arena_bytes: u64) -> Result<Self> {
        let blame = |error| job.blame(error);
        let stream = job.all_ok(device.stream().map_err(blame))?;
        let connected = Some(connect(job, device, config)?);
        let arena = job.all_ok(device.alloc(arena_bytes).map_err(blame))?;
        Ok(Self { stream, config: config.clone(), connected, arena })
    }

    /// Replaces the communicator, which an error may have left unusable. All ranks must call this.
    pub fn reconnect(&mut self, job: &Job) -> Result<()> {
        self.abort();
        // The stream can only report the error that led here.
        let _ = self.stream.synchronize();
        self.connected = None;
        self.connected = Some(connect(job, self.stream.device(), &self.config)?);
        Ok(())
    }

    /// The kind of link to each other rank.
    pub fn transports(&self) -> impl Iterator<Item = (u32, Transport)> {
        self.connected.iter().flat_map(|(communicator, _)| communicator.transports())
    }

    pub fn outline(&self) -> Result<Outline> {
        Ok(self.connected.as_ref().ok_or_else(not_connected)?.0.outline().clone())
    }

    /// Ends the other ranks' waits, when this one cannot go on. Says whether it was the first to do so.
    pub fn abort(&self) -> bool {
        self.connected.as_ref().is_some_and(|(communicator, _)| communicator.abort())
    }
}

impl EngineRank for Native {
    type Options = Options;
    type Operation = Prepared;
    type Graph = Graph;

    const REFUSES_RACES: bool = true;

    fn stream(&mut self) -> &mut Stream {
        &mut self.stream
    }

    fn arena(&self) -> &Buffer {
        &self.arena
    }

    fn prepare(&mut self, calls: &[Call], options: &Options, traced: bool) -> Result<Prepared> {
        self.connected
            .as_mut()
            .ok_or_else(not_connected)?
            .0
            .prepare(calls, &Options { traced, ..options.clone() })
    }

    fn barrier(&self, _: &Prepared) -> Result<Prepared> {
        Ok(self.connected.as_ref().ok_or_else(not_connected)?.1.clone())
    }

    fn capture(&mut self, batch: &Batch<Self>) -> Result<Graph> {
        Graph::capture_marked(&batch.operations, &mut self.stream, |position| batch.mark_after(position))
    }

    fn single(&mut self, operation: &Prepared) -> Result<Batch<Self>> {
        Batch::timed(self, vec![operation.clone()], 0, Launch::Eager)
    }

    fn reported(&mut self, operation: &Prepared) -> Result<Batch<Self>> {
        Batch::new(self, vec![operation.clone()], Launch::Eager)
    }

    fn launch(&mut self, batch: &Batch<Self>) -> Result<()> {
        if let Some(graph) = &batch.graph {
            return graph.launch(&mut self.stream);
        }
        for (position, operation) in batch.operations.iter().enumerate() {
            operation.launch(&mut self.stream)?;
            if let Some((marks, mark)) = batch.mark_after(position) {
                marks.queue(mark, &mut self.stream)?;
            }
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        self.stream.synchronize()
    }

    fn report(&mut self, operation: &Prepared) -> Result<LaunchReport> {
        let used = operation.used();
        Ok(LaunchReport {
            used: Used {
                algorithm: Some(used.algorithm.as_str().into()),
                protocol: Some(used.protocol),
                channels: Some(used.channels),
                threads: used.threads,
                fifo_bytes: Some(used.fifo_bytes),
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

/// A communicator and its barrier. All ranks must call this.
fn connect(job: &Job, device: &Device, config: &Config) -> Result<(Communicator, Prepared)> {
    // SAFETY: the processes have agreed on the configuration, and every rank of an `EngineRank` makes the same calls in
    // the same order, on buffers that only its own stream uses. After an abort, each rank synchronizes and drops
    // its communicator first, and `join` returns only once all have come here.
    let mut communicator = unsafe { Communicator::join(job, device, config)? };

    let count = 4 * u64::from(job.ranks());
    let buffer = job.all_ok(device.alloc(count * DataType::F32.bytes()))?;
    let algorithm = if job.ranks() <= MAX_ALL_PAIRS_RANKS { Algorithm::Direct } else { Algorithm::Ring };
    let options = Options {
        algorithm: Choice::BuiltIn(algorithm),
        protocol: Some(Protocol::Ll),
        channels: Some(1),
        ..Options::default()
    };
    let barrier = communicator
        .prepare(&[Call::all_reduce(&buffer, &buffer, count, DataType::F32, ReduceOp::Sum)], &options)?;
    Ok((communicator, barrier))
}

fn not_connected() -> Error {
    Error::Failed("the rank has no communicator".into())
}
