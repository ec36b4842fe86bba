//! The native engine: one rank's communicator and stream, and ways to launch so that times can be compared.
//!
//! It reaches the collectives only through the library's public interface.

use std::time::Duration;

use super::{Engine, Report};
use crate::collective::{Algorithm, DataType, Protocol, ReduceOp, Transport};
use crate::comm::{Call, Choice, Communicator, Config, Graph, Options, Outline, Prepared};
use crate::device::{Device, Stream};
use crate::error::{Error, Result};
use crate::event::Trace;
use crate::job::Job;
use crate::run::{Launch, Used};

/// Up to this many ranks are lined up by an all-pairs exchange, from which they leave most evenly.
const MAX_ALL_PAIRS_RANKS: u32 = 16;

pub struct Native {
    pub stream: Stream,
    config: Config,
    /// The communicator, and a tiny operation that no rank finishes before all have begun it.
    connected: Option<(Communicator, Prepared)>,
}

/// Operations that are launched back to back.
pub enum Batch {
    Eager(Vec<Prepared>),
    Graph(Graph),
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
        let mut communicator = Communicator::join(job, self.stream.device(), &self.config)?;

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

    /// Ends the other ranks' waits, when this one cannot go on. Says whether it was the first to do so.
    pub fn abort(&self) -> bool {
        self.connected.as_ref().is_some_and(|(communicator, _)| communicator.abort())
    }
}

impl Engine for Native {
    type Options = Options;
    type Operation = Prepared;
    type Batch = Batch;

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
        Ok(match launch {
            Launch::Eager => Batch::Eager(operations),
            Launch::Graph => Batch::Graph(Graph::capture(&operations, &mut self.stream)?),
        })
    }

    fn single(&mut self, operation: &Prepared, _reported: bool) -> Result<Batch> {
        Ok(Batch::Eager(vec![operation.clone()]))
    }

    fn launch(&mut self, batch: &Batch) -> Result<()> {
        match batch {
            Batch::Eager(operations) => {
                operations.iter().try_for_each(|operation| operation.launch(&mut self.stream))
            }
            Batch::Graph(graph) => graph.launch(&mut self.stream),
        }
    }

    fn wait(&mut self) -> Result<()> {
        self.stream.synchronize()
    }

    fn time(&mut self, batch: &Batch) -> Result<Duration> {
        let (_, line_up) = self.connected.as_ref().ok_or_else(not_connected)?;
        self.stream.hold()?;
        line_up.launch(&mut self.stream)?;
        let start = self.stream.mark()?;
        self.launch(batch)?;
        let end = self.stream.mark()?;
        self.wait()?;
        end.since(&start)
    }

    fn report(&mut self, operation: &Prepared) -> Result<Report> {
        let used = operation.used();
        Ok(Report {
            used: Used {
                algorithm: Some(used.algorithm.clone()),
                protocol: Some(used.protocol),
                channels: Some(used.channels),
                threads: used.threads,
                transport: Some(used.transport),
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
