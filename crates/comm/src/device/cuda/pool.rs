//! A GPU's allocator. Freeing waits for every running kernel, even one that is spinning for a launch that
//! the freeing thread has yet to make. So released memory is kept for reuse, and freed only on an idle GPU.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;

use collbench_core::threads::lock;
use collbench_core::{Error, Result};
use cudarc::driver::sys;

use super::{Gpu, driver, query};

/// Released memory beyond this is freed at the next chance.
const KEPT_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Residence {
    Device,
    /// Host memory that every GPU can address.
    Pinned,
}

/// Something that would wait for running kernels, as freeing does.
pub(super) type Cleanup = Box<dyn FnOnce() -> Result<()> + Send + Sync>;

#[derive(Default)]
pub(super) struct Pool {
    released: HashMap<(Residence, u64), Vec<u64>>,
    released_bytes: u64,
    cleanups: Vec<Cleanup>,
    /// The streams that have been given work since they were last found idle.
    pub busy_streams: u32,
}

/// Words of host memory, zero at first, through which the host and a running kernel talk.
pub(super) struct PinnedWords<const N: usize> {
    gpu: &'static Gpu,
    pub address: u64,
}

/// Sizes are rounded up by at most an eighth, so that similar requests find each other's memory.
fn size_class(bytes: u64) -> Option<u64> {
    let bytes = bytes.max(4096);
    bytes.checked_next_multiple_of(1 << (bytes.ilog2() - 3))
}

impl Gpu {
    /// The address of `bytes` bytes that may hold anything.
    pub(in crate::device) fn reserve(&self, residence: Residence, bytes: u64) -> Result<u64> {
        let failure =
            |cause| Error::failed(format!("allocating {bytes} bytes for GPU {}", self.ordinal), cause);
        let class = size_class(bytes).ok_or_else(|| failure("it is too much".into()))?;
        self.bind()?;
        self.take(residence, class).map_err(|cause| failure(cause.to_string()))
    }

    /// The address of `bytes` zeroed bytes.
    pub(in crate::device) fn allocate(&self, residence: Residence, bytes: u64) -> Result<u64> {
        let address = self.reserve(residence, bytes)?;
        // SAFETY: the range was just allocated, and nobody else has its address.
        unsafe {
            match residence {
                Residence::Pinned => std::ptr::write_bytes(address as *mut u8, 0, bytes as usize),
                Residence::Device => {
                    driver!(cuMemsetD8Async(address, 0, bytes.max(1) as usize, std::ptr::null_mut()))?;
                    driver!(cuStreamSynchronize(std::ptr::null_mut()))?;
                }
            }
        }
        Ok(address)
    }

    fn take(&self, residence: Residence, class: u64) -> Result<u64> {
        let mut pool = lock(&self.pool);
        if let Some(address) = pool.released.get_mut(&(residence, class)).and_then(Vec::pop) {
            pool.released_bytes -= class;
            return Ok(address);
        }
        if pool.released_bytes > KEPT_BYTES {
            pool.free_if_idle()?;
        }
        drop(pool);
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the arguments are an out-pointer, a size and flags.
        let fresh = || unsafe {
            match residence {
                Residence::Device => query(|out| driver!(cuMemAlloc_v2(out, class as usize))),
                Residence::Pinned => {
                    query(|out| driver!(cuMemHostAlloc(out, class as usize, flags))).map(|host| host as u64)
                }
            }
        };
        fresh().or_else(|_| lock(&self.pool).free_if_idle().and_then(|()| fresh()))
    }

    pub(in crate::device) fn release(&self, residence: Residence, address: u64, bytes: u64) {
        let class = size_class(bytes).unwrap_or(bytes);
        let mut pool = lock(&self.pool);
        pool.released.entry((residence, class)).or_default().push(address);
        pool.released_bytes += class;
    }

    pub(super) fn when_idle(&self, cleanup: Cleanup) {
        lock(&self.pool).cleanups.push(cleanup);
    }

    /// Binds the GPU, and does its chores if it is idle.
    pub(super) fn tidy(&self) -> Result<()> {
        self.bind()?;
        let mut pool = lock(&self.pool);
        if pool.busy_streams > 0 { Ok(()) } else { pool.cleanups.drain(..).try_for_each(|cleanup| cleanup()) }
    }

    pub(in crate::device) fn free_bytes(&self) -> Result<u64> {
        self.bind()?;
        lock(&self.pool).free_if_idle()?;
        // SAFETY: both arguments are out-pointers.
        Ok(query(|out| unsafe { driver!(cuMemGetInfo_v2(out, &mut 0)) })? as u64)
    }
}

impl Pool {
    /// The caller's lock keeps any stream from becoming busy meanwhile.
    fn free_if_idle(&mut self) -> Result<()> {
        if self.busy_streams > 0 {
            return Ok(());
        }
        self.released_bytes = 0;
        for ((residence, _), addresses) in self.released.drain() {
            for address in addresses {
                // SAFETY: the address came from the matching allocation call, and its last user has released it.
                unsafe {
                    match residence {
                        Residence::Device => driver!(cuMemFree_v2(address))?,
                        Residence::Pinned => driver!(cuMemFreeHost(address as *mut _))?,
                    }
                }
            }
        }
        Ok(())
    }
}

impl<const N: usize> PinnedWords<N> {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        Ok(Self { gpu, address: gpu.allocate(Residence::Pinned, 8 * N as u64)? })
    }

    pub fn get(&self) -> &[AtomicU64; N] {
        // SAFETY: the allocation is aligned host memory of this size, and lives as long as `self`.
        unsafe { &*(self.address as *const _) }
    }
}

impl<const N: usize> Drop for PinnedWords<N> {
    fn drop(&mut self) {
        self.gpu.release(Residence::Pinned, self.address, 8 * N as u64);
    }
}
