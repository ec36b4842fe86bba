//! The NCCL engine: one rank of the installed libnccl, steered by a tuner plugin and observed by a profiler plugin.

mod abi;
mod communicator;
mod environment;
#[cfg(test)]
mod header_tests;
mod library;
mod profiler;
mod tuner;
mod version;

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use communicator::Communicator;
pub use communicator::Shape;
pub use environment::{Environment, LEAST_CHANNELS};
pub use library::{Api, Library};
use profiler::Detail;
use serde::{Deserialize, Serialize};
pub use tuner::{Algorithm, Rule, covers as is_tunable};
pub use version::{Feature, Version};

use super::{Engine, Report};
use crate::collective::{DataType, ReduceOp};
use crate::comm::Call;
use crate::device::cuda::CudaGraph;
use crate::device::{Buffer, Device, Stream};
use crate::error::{Error, Result};
use crate::event::Trace;
use crate::run::{Buffers, Launch};

/// How often a wait asks NCCL whether it has failed.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_CHANNELS: u32 = 64;
/// The size of the all-reduce that lines the ranks up.
pub const LINE_UP_BYTES: u64 = 1;

pub struct Nccl {
    api: Arc<Api>,
    rank: u32,
    ranks: u32,
    stream: Stream,
    /// The memory in which all calls' buffers must lie, so that it can be registered once.
    arena: Buffer,
    line_up_buffer: Buffer,
    /// Each communicator, with a tiny operation that no rank finishes before all have begun it.
    communicators: HashMap<Shape, (Rc<Communicator>, Rc<Batch>)>,
    /// The longest wait for the stream. Without one, whoever runs this process must end it.
    timeout: Option<Duration>,
}

/// How to run an operation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Options {
    pub shape: Shape,
    /// `None` leaves the choice to NCCL.
    pub rule: Option<Rule>,
}

#[derive(Clone)]
pub struct Operation {
    calls: Rc<[Call]>,
    communicator: Rc<Communicator>,
    options: Options,
    detail: Detail,
}

/// Operations with the same options.
pub struct Batch {
    operations: Vec<Operation>,
    graph: Option<CudaGraph>,
}

/// The most channels at which the kernels of ranks that share a GPU are all resident. NCCL hangs beyond it.
///
/// It is a power of two, because NCCL rounds the channels of sends and receives up to one.
pub fn resident_channels(multiprocessors: u32, sharing_ranks: u32) -> Option<u32> {
    (sharing_ranks > 1).then(|| 1 << (multiprocessors / sharing_ranks).clamp(1, MAX_CHANNELS).ilog2())
}

impl Nccl {
    pub fn new(api: Arc<Api>, device: &Device, rank: u32, ranks: u32, arena_bytes: u64) -> Result<Self> {
        if api.library.runs_on_host != device.gpu().is_none() {
            return Err(Error::Unsupported(format!("this NCCL cannot run on {device:?}")));
        }
        let (stream, line_up_buffer) = (device.stream()?, device.alloc(LINE_UP_BYTES)?);
        // A window is a whole number of pages.
        let (mut address, bytes) = (std::ptr::null_mut(), arena_bytes.max(1).next_multiple_of(4096));
        stream.lend()?;
        // SAFETY: the arguments are an out-pointer and a size, and the memory is never freed.
        let arena = unsafe {
            api.check(&format!("allocate {bytes} bytes"), (api.allocate)(&mut address, bytes as usize))?;
            Buffer::from_raw(device, address as u64, bytes)?
        };
        profiler::enrol(rank, line_up_buffer.address());
        Ok(Self {
            api,
            rank,
            ranks,
            stream,
            arena,
            line_up_buffer,
            communicators: HashMap::new(),
            timeout: None,
        })
    }

    pub fn arena(&self) -> &Buffer {
        &self.arena
    }

    /// What rank 0 makes, and every rank passes to [`Nccl::connect`].
    pub fn invitation(&self) -> Result<Vec<u8>> {
        let mut id = abi::UniqueId([0; 128]);
        self.stream.lend()?;
        // SAFETY: the argument is an out-pointer.
        self.api.check("open its meeting point", unsafe { (self.api.unique_id)(&mut id) })?;
        Ok(id.0.to_vec())
    }

    /// Makes the communicator for operations of this shape. All ranks must call this.
    pub fn connect(&mut self, shape: Shape, invitation: &[u8]) -> Result<()> {
        let id = invitation.try_into().map_err(|cause| Error::failed("NCCL's unique id", cause))?;
        self.stream.lend()?;
        let communicator = Rc::new(Communicator::new(
            self.api.clone(),
            abi::UniqueId(id),
            self.rank,
            self.ranks,
            shape,
            &self.arena,
        )?);
        let buffer = &self.line_up_buffer;
        let line_up = Operation {
            calls: [Call::all_reduce(buffer, buffer, LINE_UP_BYTES, DataType::U8, ReduceOp::Sum)].into(),
            communicator: communicator.clone(),
            options: Options { shape, rule: None },
            detail: if shape.is_profiled { Detail::Choice } else { Detail::Nothing },
        };
        let line_up = self.batch(vec![line_up], shape.launch)?;
        self.communicators.insert(shape, (communicator, Rc::new(line_up)));
        Ok(())
    }

    fn connected(&self, shape: Shape) -> Result<&(Rc<Communicator>, Rc<Batch>)> {
        self.communicators
            .get(&shape)
            .ok_or_else(|| Error::Failed("the rank has no such communicator".into()))
    }

    /// An operation on the communicator that suits its detail.
    fn operation(&self, calls: Rc<[Call]>, mut options: Options, detail: Detail) -> Result<Operation> {
        if detail != Detail::Nothing {
            options.shape = options.shape.profiled(self.api.library.version);
        }
        Ok(Operation { calls, communicator: self.connected(options.shape)?.0.clone(), options, detail })
    }

    /// Sets up both plugins for a batch. They serve the whole process, whose ranks all set the same.
    fn steer(&self, operations: &[Operation]) {
        if let Some(first) = operations.first() {
            tuner::set(first.options.rule);
            profiler::listen(first.detail, self.api.library.version);
        }
    }

    fn enqueue(&self, operations: &[Operation]) -> Result<()> {
        let stream = self.stream.lend()?;
        operations.iter().try_for_each(|operation| {
            let before = tuner::tally();
            // SAFETY: the stream is the rank's, and the buffers lie in memory that lives as long as the engine.
            unsafe { operation.communicator.enqueue(&operation.calls, stream)? };
            operation.options.rule.map_or(Ok(()), |rule| rule.confirm(before))
        })
    }

    fn queue(&self, batch: &Batch) -> Result<()> {
        match &batch.graph {
            // SAFETY: NCCL keeps what a graph's kernels use until they have ended, and the buffers are never freed.
            Some(graph) => unsafe { self.stream.cuda()?.replay(graph) },
            None => self.enqueue(&batch.operations),
        }
    }
}

impl Engine for Nccl {
    type Options = Options;
    type Operation = Operation;
    type Batch = Batch;

    fn stream(&mut self) -> &mut Stream {
        &mut self.stream
    }

    fn prepare(&mut self, calls: &[Call], options: &Options, traced: bool) -> Result<Operation> {
        self.operation(calls.into(), *options, if traced { Detail::Steps } else { Detail::Nothing })
    }

    /// It is launched as its cell is, since NCCL may choose differently under capture.
    fn single(&mut self, operation: &Operation, reported: bool) -> Result<Batch> {
        let detail = if reported { Detail::Choice } else { operation.detail };
        let operation = self.operation(operation.calls.clone(), operation.options, detail)?;
        let shape = operation.options.shape;
        // NCCL times its symmetric kernels only outside graphs.
        let launch = if detail == Detail::Steps && shape.buffers == Buffers::Symmetric {
            Launch::Eager
        } else {
            shape.launch
        };
        self.batch(vec![operation], launch)
    }

    fn batch(&mut self, operations: Vec<Operation>, launch: Launch) -> Result<Batch> {
        self.steer(&operations);
        let capturing = self.stream.cuda().ok().filter(|_| launch == Launch::Graph);
        let graph = capturing.map(|stream| stream.capture(|| self.enqueue(&operations))).transpose()?;
        Ok(Batch { operations, graph })
    }

    fn launch(&mut self, batch: &Batch) -> Result<()> {
        self.steer(&batch.operations);
        self.queue(batch)
    }

    fn wait(&mut self) -> Result<()> {
        self.stream.release()?;
        let began = Instant::now();
        while !self.stream.is_idle(POLL_INTERVAL)? {
            self.communicators.values().try_for_each(|(communicator, _)| communicator.check_alive())?;
            if let Some(timeout) = self.timeout.filter(|&timeout| began.elapsed() > timeout) {
                let timeout = humantime::format_duration(timeout);
                return Err(Error::Timeout(format!("rank {} waited {timeout} for NCCL", self.rank)));
            }
        }
        self.stream.synchronize()
    }

    fn time(&mut self, batch: &Batch) -> Result<Duration> {
        let Some(first) = batch.operations.first() else { return Ok(Duration::ZERO) };
        let line_up = self.connected(first.options.shape)?.1.clone();
        self.steer(&batch.operations);
        if self.api.library.runs_on_host {
            self.queue(&line_up)?;
            let began = Instant::now();
            return self.queue(batch).map(|()| began.elapsed());
        }
        self.stream.hold()?;
        self.queue(&line_up)?;
        let start = self.stream.mark()?;
        self.queue(batch)?;
        let end = self.stream.mark()?;
        self.wait()?;
        end.since(&start)
    }

    fn report(&mut self, operation: &Operation) -> Result<Report> {
        let Shape { buffers, launch, .. } = operation.options.shape;
        let has_kernels = self.api.library.version.has(Feature::STEP_TIMES)
            && (buffers, launch) != (Buffers::Symmetric, Launch::Graph);
        let used = profiler::collect(self.rank, has_kernels).used();
        if let Some(rule) = operation.options.rule {
            let other_algorithm = used.algorithm.as_deref().is_some_and(|name| name != rule.algorithm.name());
            if other_algorithm || rule.protocol.zip(used.protocol).is_some_and(|(asked, ran)| asked != ran) {
                let ran = [used.algorithm.as_deref(), used.protocol.map(|protocol| protocol.name())];
                let ran = ran.into_iter().flatten().collect::<Vec<_>>().join(" with ");
                return Err(Error::Failed(format!("NCCL ran {ran} although {rule} was forced")));
            }
        }
        Ok(Report { used, note: None })
    }

    fn trace(&mut self, _: &Operation) -> Result<Trace> {
        let observation = profiler::collect(self.rank, true);
        let gpu = self.stream.device().gpu();
        gpu.map(|gpu| gpu.compare_clocks()).transpose()?;
        Ok(observation.trace(self.rank, gpu.map_or(0, |gpu| gpu.clock_offset_ns())))
    }
}
