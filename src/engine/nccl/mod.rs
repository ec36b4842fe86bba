//! The NCCL engine: one rank of the installed libnccl, overridden by a tuner plugin and observed by a profiler plugin.

mod communicator;
mod environment;
mod getenv;
#[cfg(test)]
mod header_tests;
mod library;
mod profiler;
mod shm_files;
mod site_tuner;
mod tuner;

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub use communicator::CommConfig;
use communicator::NcclComm;
pub use environment::{Environment, LEAST_CHANNELS};
pub use getenv::{WATCHED_VARIABLES, watch_variables, watched_getenv};
pub use library::{Api, Library};
use profiler::Detail;
use serde::{Deserialize, Serialize};
pub use shm_files::ShmFiles;
pub use tuner::{ForcedChoice, covers as is_tunable};

use collbench_comm::Call;
use collbench_comm::device::cuda::CudaGraph;
use collbench_comm::device::{Buffer, Device, Stream};
use collbench_core::collective::{DataType, MAX_CHANNELS, ReduceOp};
use collbench_core::event::Trace;
use collbench_core::{Error, Result};
use collbench_run::{Buffers, Launch, Used};

use super::{Batch, EngineRank, LaunchReport};
use collbench_core::nccl_abi as abi;
pub use collbench_core::settings::version::{Feature, Version};

/// How often a wait asks NCCL whether it has failed.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How often it asks CUDA, which takes a lock that the process's other ranks need in order to launch.
const QUERY_INTERVAL: Duration = Duration::from_micros(20);
/// The size of the all-reduce that serves as a barrier.
pub const BARRIER_BYTES: u64 = 1;

/// The node count that NCCL last gave one of our plugins, or 0.
static NODES: AtomicU32 = AtomicU32::new(0);

pub struct Nccl {
    api: Arc<Api>,
    rank: u32,
    ranks: u32,
    stream: Stream,
    /// It is registered once for each communicator.
    arena: Buffer,
    barrier_buffer: Buffer,
    communicators: HashMap<CommConfig, Rc<NcclComm>>,
    /// As NCCL counts them in those, if it has told.
    nodes: Option<u32>,
    /// The longest wait for the stream. Without one, whoever runs this process must end it.
    pub timeout: Option<Duration>,
}

/// Who allocates the buffers.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Allocator {
    /// As in most jobs. NCCL leaves such memory alone.
    Driver,
    /// `ncclMemAlloc`, which registration needs. NCCL also registers such memory by itself inside a graph.
    Nccl,
}

/// How to run an operation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NcclOptions {
    pub comm_config: CommConfig,
    /// `None` leaves the choice to NCCL.
    pub forced: Option<ForcedChoice>,
    /// Whether the profiler follows the kernels of checked and traced launches, which takes a second communicator.
    pub follows_kernels: bool,
}

impl NcclOptions {
    /// The communicator on which the operation is checked and traced.
    fn checked_on(self) -> CommConfig {
        CommConfig { is_profiled: self.follows_kernels, ..self.comm_config }
    }

    /// All that it needs, beginning with the one on which it is timed.
    pub fn communicators(self) -> Vec<CommConfig> {
        [self.comm_config].into_iter().chain(self.follows_kernels.then(|| self.checked_on())).collect()
    }
}

#[derive(Clone)]
pub struct Operation {
    calls: Rc<[Call]>,
    communicator: Rc<NcclComm>,
    options: NcclOptions,
    detail: Detail,
}

/// The most channels at which the kernels of ranks that share a GPU are all resident. NCCL hangs beyond it.
///
/// It is a power of two, because NCCL rounds the channels of sends and receives up to one.
pub fn resident_channels(multiprocessors: u32, sharing_ranks: u32) -> Option<u32> {
    (sharing_ranks > 1).then(|| 1 << (multiprocessors / sharing_ranks).clamp(1, MAX_CHANNELS).ilog2())
}

fn allocate(api: &Api, device: &Device, bytes: u64) -> Result<Buffer> {
    // A window is a whole number of pages.
    let (mut address, bytes) = (std::ptr::null_mut(), bytes.max(1).next_multiple_of(4096));
    // SAFETY: the arguments are an out-pointer and a size, and the memory is never freed.
    unsafe {
        api.check(&format!("allocate {bytes} bytes"), (api.allocate)(&mut address, bytes as usize))?;
        Buffer::from_raw(device, address as u64, bytes)
    }
}

impl Nccl {
    pub fn new(
        api: Arc<Api>,
        device: &Device,
        rank: u32,
        ranks: u32,
        arena_bytes: u64,
        allocator: Allocator,
    ) -> Result<Self> {
        let engine = Self::unobserved(api, device, rank, ranks, arena_bytes, allocator)?;
        profiler::register_rank(rank, engine.barrier_buffer.address());
        Ok(engine)
    }

    /// A rank of a second group in this process. The profiler knows only those of the first, so it has no reports.
    pub fn unobserved(
        api: Arc<Api>,
        device: &Device,
        rank: u32,
        ranks: u32,
        arena_bytes: u64,
        allocator: Allocator,
    ) -> Result<Self> {
        if api.library.runs_on_host != device.gpu().is_none() {
            return Err(Error::Unsupported(format!("this NCCL cannot run on {device:?}")));
        }
        let (stream, barrier_buffer) = (device.stream()?, device.alloc(BARRIER_BYTES)?);
        stream.begin_external_work()?;
        let arena = match allocator {
            Allocator::Driver => device.alloc(arena_bytes)?,
            Allocator::Nccl => allocate(&api, device, arena_bytes)?,
        };
        Ok(Self {
            api,
            rank,
            ranks,
            stream,
            arena,
            barrier_buffer,
            communicators: HashMap::new(),
            nodes: None,
            timeout: None,
        })
    }

    /// What rank 0 makes, and every rank passes to [`Nccl::connect`].
    pub fn unique_id(&self) -> Result<Vec<u8>> {
        let mut id = abi::UniqueId([0; 128]);
        self.stream.begin_external_work()?;
        // SAFETY: the argument is an out-pointer.
        self.api.check("open its meeting point", unsafe { (self.api.unique_id)(&mut id) })?;
        Ok(id.0.to_vec())
    }

    /// Makes the communicator for operations with this configuration. All ranks must call this.
    pub fn connect(&mut self, comm_config: CommConfig, unique_id: &[u8]) -> Result<()> {
        let id = unique_id.try_into().map_err(|cause| Error::failed("NCCL's unique id", cause))?;
        self.stream.begin_external_work()?;
        let communicator = NcclComm::new(
            self.api.clone(),
            abi::UniqueId(id),
            self.rank,
            self.ranks,
            comm_config,
            &self.arena,
        )?;
        self.communicators.insert(comm_config, Rc::new(communicator));
        self.nodes = Some(NODES.load(Ordering::Relaxed)).filter(|&nodes| nodes > 0);
        Ok(())
    }

    pub fn is_connected(&self, comm_config: CommConfig) -> bool {
        self.communicators.contains_key(&comm_config)
    }

    /// An operation on the communicator that suits its detail.
    fn operation(&self, calls: Rc<[Call]>, mut options: NcclOptions, detail: Detail) -> Result<Operation> {
        if detail != Detail::Nothing {
            options.comm_config = options.checked_on();
        }
        let missing = || Error::Failed("the rank has no such communicator".into());
        let communicator = self.communicators.get(&options.comm_config).ok_or_else(missing)?.clone();
        Ok(Operation { calls, communicator, options, detail })
    }

    /// On a GPU it keeps a core busy meanwhile, as a job that waits in CUDA does. NCCL's threads would otherwise have
    /// cores here that they lack there.
    fn ends_within(&mut self, patience: Duration) -> Result<bool> {
        if self.stream.device().gpu().is_none() {
            return self.stream.is_idle(patience);
        }
        let began = Instant::now();
        while !self.stream.is_idle(Duration::ZERO)? {
            let asked = began.elapsed();
            if asked >= patience {
                return Ok(false);
            }
            while began.elapsed() < asked + QUERY_INTERVAL {
                std::hint::spin_loop();
            }
        }
        Ok(true)
    }

    /// Apart from the barrier, the operations have the same options.
    fn enqueue(&self, batch: &Batch<Self>) -> Result<()> {
        // The plugins serve the whole process, whose ranks all set the same.
        if let Some(last) = batch.operations.last() {
            tuner::set(last.options.forced);
            profiler::listen(last.detail);
        }
        let stream = self.stream.begin_external_work()?;
        for (position, operation) in batch.operations.iter().enumerate() {
            let before = tuner::counts();
            // SAFETY: the stream is the rank's, and the buffers lie in memory that lives as long as the engine.
            unsafe { operation.communicator.enqueue(&operation.calls, stream)? };
            operation.options.forced.map(|forced| forced.confirm(before)).transpose()?;
            if let Some((marks, mark)) = batch.mark_after(position) {
                // SAFETY: the batch holds the marks, and its launch has the stream keep them.
                unsafe { marks.launch(mark, &self.stream)? };
            }
        }
        Ok(())
    }
}

impl EngineRank for Nccl {
    type Options = NcclOptions;
    type Operation = Operation;
    type Graph = CudaGraph;

    const REFUSES_RACES: bool = false;

    fn stream(&mut self) -> &mut Stream {
        &mut self.stream
    }

    fn arena(&self) -> &Buffer {
        &self.arena
    }

    fn prepare(&mut self, calls: &[Call], options: &NcclOptions, traced: bool) -> Result<Operation> {
        self.operation(calls.into(), *options, if traced { Detail::Steps } else { Detail::Nothing })
    }

    fn barrier(&self, next: &Operation) -> Result<Operation> {
        let byte = &self.barrier_buffer;
        let calls = [Call::all_reduce(byte, byte, BARRIER_BYTES, DataType::U8, ReduceOp::Sum)].into();
        Ok(Operation { calls, options: NcclOptions { forced: None, ..next.options }, ..next.clone() })
    }

    fn capture(&mut self, batch: &Batch<Self>) -> Result<CudaGraph> {
        CudaGraph::capture(&self.stream, || self.enqueue(batch))
    }

    fn single(&mut self, operation: &Operation) -> Result<Batch<Self>> {
        let CommConfig { buffers, launch, .. } = operation.options.comm_config;
        // NCCL times its symmetric kernels only outside graphs.
        let is_eager = operation.detail == Detail::Steps && buffers == Buffers::Symmetric;
        Batch::timed(self, vec![operation.clone()], 0, if is_eager { Launch::Eager } else { launch })
    }

    /// It is launched as its cell is, since NCCL may choose differently under capture.
    fn reported(&mut self, operation: &Operation) -> Result<Batch<Self>> {
        let detail = if operation.options.follows_kernels { Detail::Kernels } else { Detail::Choice };
        let reported = self.operation(operation.calls.clone(), operation.options, detail)?;
        Batch::new(self, vec![reported], operation.options.comm_config.launch)
    }

    fn launch(&mut self, batch: &Batch<Self>) -> Result<()> {
        batch.marks.iter().for_each(|marks| marks.keep_for(&mut self.stream));
        match &batch.graph {
            // SAFETY: NCCL keeps what its kernels use until they have ended, the stream keeps the marks, and the
            // buffers live as long as the engine.
            Some(graph) => unsafe { graph.replay(&self.stream) },
            None => self.enqueue(batch),
        }
    }

    fn wait(&mut self) -> Result<()> {
        self.stream.release()?;
        let began = Instant::now();
        while !self.ends_within(POLL_INTERVAL)? {
            self.communicators.values().try_for_each(|communicator| communicator.check_alive())?;
            if let Some(timeout) = self.timeout.filter(|&timeout| began.elapsed() > timeout) {
                let timeout = humantime::format_duration(timeout);
                return Err(Error::Timeout(format!("rank {} waited {timeout} for NCCL", self.rank)));
            }
        }
        self.stream.synchronize()
    }

    fn report(&mut self, operation: &Operation) -> Result<LaunchReport> {
        let CommConfig { buffers, launch, .. } = operation.options.comm_config;
        let has_kernels =
            operation.options.follows_kernels && (buffers, launch) != (Buffers::Symmetric, Launch::Graph);
        let used = Used {
            nccl_nodes: self.nodes,
            tuner: operation.options.forced.is_none().then(site_tuner::name).flatten(),
            unread: getenv::unread_variables(),
            ..profiler::collect(self.rank, has_kernels).used()
        };
        if let Some(forced) = operation.options.forced {
            let other_algorithm =
                used.algorithm.as_ref().is_some_and(|ran| ran.built_in() != Some(forced.algorithm));
            if other_algorithm || forced.protocol.zip(used.protocol).is_some_and(|(asked, ran)| asked != ran)
            {
                let ran =
                    [used.algorithm.map(String::from), used.protocol.map(|protocol| protocol.to_string())];
                let ran = ran.into_iter().flatten().collect::<Vec<_>>().join(" with ");
                return Err(Error::Failed(format!("NCCL ran {ran} although {forced} was forced")));
            }
        }
        Ok(LaunchReport { used, note: None })
    }

    fn trace(&mut self, _: &Operation) -> Result<Trace> {
        let observation = profiler::collect(self.rank, true);
        let gpu = self.stream.device().gpu();
        gpu.map(|gpu| gpu.compare_clocks()).transpose()?;
        Ok(observation.trace(self.rank, gpu.map_or(0, |gpu| gpu.clock_offset_ns())))
    }
}
