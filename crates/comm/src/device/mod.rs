//! Devices, their memory and their streams. A device is a GPU, or a few worker threads of the host.

mod cpu;
pub mod cuda;
mod free_memory;
mod gemm;
pub mod ipc;
pub mod libraries;
mod mapping;
mod marks;
mod memory;
mod pattern;
mod reservation;
mod slab;
mod stream;

use std::sync::Arc;

use collbench_core::Result;
use collbench_core::collective::Backend;

pub(crate) use cpu::{Advance, Task};
pub use gemm::{Gemm, GemmOutcome};
pub use marks::Marks;
pub use memory::Buffer;
pub(crate) use memory::{Memory, MemoryHandle, Reservation};
pub use pattern::{Pattern, TALLIES};
pub(crate) use reservation::Access;
pub(crate) use slab::Slab;
pub use stream::Stream;
pub(crate) use stream::Watch;

/// Where a rank's buffers lie and its operations run. Clones are the same device.
#[derive(Clone)]
pub struct Device(Kind);

#[derive(Clone)]
enum Kind {
    /// With the local rank that decides its worker, if it has one.
    Cpu(Arc<cpu::WorkerPool>, Option<usize>),
    Cuda(&'static cuda::Gpu),
}

impl Device {
    /// The host. Its streams share as many worker threads as there are cores.
    pub fn cpu() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self(Kind::Cpu(Arc::new(cpu::WorkerPool::new(cores, None)), None))
    }

    /// The host, with one worker that runs single steps in an order drawn from `seed`. It exposes races.
    pub fn cpu_shuffled(seed: u64) -> Self {
        Self(Kind::Cpu(Arc::new(cpu::WorkerPool::new(1, Some(seed))), None))
    }

    /// The GPU with this CUDA ordinal.
    pub fn cuda(ordinal: u32) -> Result<Self> {
        Ok(Self(Kind::Cuda(cuda::Gpu::open(ordinal)?)))
    }

    /// How many GPUs there are. The error says why there is none.
    pub fn cuda_count() -> Result<u32> {
        cuda::Gpu::count()
    }

    /// Whether this is a GPU or the host.
    pub fn backend(&self) -> Backend {
        if self.gpu().is_some() { Backend::Cuda } else { Backend::Cpu }
    }

    /// A zeroed buffer.
    pub fn alloc(&self, bytes: u64) -> Result<Buffer> {
        Ok(Buffer::whole(Memory::for_buffer(self, bytes)?))
    }

    /// A buffer that holds `data`.
    pub fn upload(&self, data: &[u8]) -> Result<Buffer> {
        let memory = Memory::for_buffer(self, data.len() as u64)?;
        memory.write(0, data)?;
        Ok(Buffer::whole(memory))
    }

    /// A new queue of work.
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(self)
    }

    /// The host for the rank at this position in its process. Neighbours get different workers, and the same in every
    /// run. Data that stays on one core moves up to three times as fast, so chance would make ranks look unequal.
    pub fn for_local_rank(&self, local_rank: usize) -> Self {
        match &self.0 {
            Kind::Cpu(workers, _) => Self(Kind::Cpu(workers.clone(), Some(local_rank))),
            Kind::Cuda(_) => self.clone(),
        }
    }

    /// The GPU, unless this is the host.
    pub fn gpu(&self) -> Option<&'static cuda::Gpu> {
        match self.0 {
            Kind::Cuda(gpu) => Some(gpu),
            Kind::Cpu(..) => None,
        }
    }

    /// The GPU's ordinal. The host has none.
    pub fn ordinal(&self) -> Option<u32> {
        self.gpu().map(|gpu| gpu.ordinal)
    }

    /// The GPU's model, or `cpu`.
    pub fn name(&self) -> String {
        self.gpu().map_or_else(|| "cpu".into(), |gpu| gpu.name.clone())
    }

    /// The memory that can still be allocated, if that can be found out.
    pub fn free_bytes(&self) -> Option<u64> {
        self.gpu().map_or_else(free_memory::free_host_bytes, |gpu| gpu.free_bytes().ok())
    }
}

impl std::fmt::Debug for Device {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&place_name(self.ordinal()))
    }
}

/// How messages name the GPU with this ordinal, or the host.
pub(crate) fn place_name(ordinal: Option<u32>) -> String {
    ordinal.map_or_else(|| "the host".into(), |ordinal| format!("GPU {ordinal}"))
}
