//! A GPU's allocator. Freeing waits for every running kernel, there and on the GPUs with peer access, even one that is
//! spinning for a launch that the freeing thread has yet to make. So released memory is kept for reuse, and freed only
//! while all of the process's GPUs are idle.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;

use collbench_core::threads::{lock, on_cores};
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
}

/// Counts the streams that have been given work since they were last found idle.
pub(super) struct BusyStreams(Mutex<u32>);

/// Those of all GPUs.
pub(super) static BUSY_STREAMS: BusyStreams = BusyStreams(Mutex::new(0));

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
    /// The address of `bytes` zeroed bytes.
    pub(in crate::device) fn allocate(&self, residence: Residence, bytes: u64) -> Result<u64> {
        let failure =
            |cause| Error::failed(format!("allocating {bytes} bytes for GPU {}", self.ordinal), cause);
        let class = size_class(bytes).ok_or_else(|| failure("it is too much".into()))?;
        self.bind()?;
        let address = self.take(residence, class).map_err(|cause| failure(cause.to_string()))?;
        // SAFETY: the range was just allocated, and nobody else has its address.
        unsafe {
            match residence {
                Residence::Pinned => std::ptr::write_bytes(address as *mut u8, 0, bytes as usize),
                Residence::Device => {
                    driver!(cuMemsetD8Async(address, 0, bytes.max(1) as usize, self.copy_stream()))?;
                    driver!(cuStreamSynchronize(self.copy_stream()))?;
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
            pool.free_if_idle(&BUSY_STREAMS)?;
        }
        drop(pool);
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the arguments are an out-pointer, a size and flags.
        let fresh = || unsafe {
            match residence {
                Residence::Device => query(|out| driver!(cuMemAlloc_v2(out, class as usize))),
                Residence::Pinned => on_cores(&self.cores, || {
                    query(|out| driver!(cuMemHostAlloc(out, class as usize, flags))).map(|host| host as u64)
                }),
            }
        };
        fresh().or_else(|_| lock(&self.pool).free_if_idle(&BUSY_STREAMS).and_then(|()| fresh()))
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

    /// Binds the GPU, and does its chores if all are idle.
    pub(super) fn tidy(&self) -> Result<()> {
        self.bind()?;
        let mut pool = lock(&self.pool);
        BUSY_STREAMS.if_none(|| pool.cleanups.drain(..).try_for_each(|cleanup| cleanup()))
    }

    pub(in crate::device) fn free_bytes(&self) -> Result<u64> {
        self.bind()?;
        lock(&self.pool).free_if_idle(&BUSY_STREAMS)?;
        // SAFETY: both arguments are out-pointers.
        Ok(query(|out| unsafe { driver!(cuMemGetInfo_v2(out, &mut 0)) })? as u64)
    }
}

impl BusyStreams {
    pub fn begin(&self) {
        *lock(&self.0) += 1;
    }

    pub fn end(&self) {
        *lock(&self.0) -= 1;
    }

    /// Does `work` if no stream is busy, and keeps any from becoming so meanwhile.
    fn if_none(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let count = lock(&self.0);
        if *count == 0 { work() } else { Ok(()) }
    }
}

impl Pool {
    fn free_if_idle(&mut self, busy_streams: &BusyStreams) -> Result<()> {
        busy_streams.if_none(|| self.free())
    }

    fn free(&mut self) -> Result<()> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_gpu_frees_while_a_stream_of_any_is_busy() {
        let busy_streams = BusyStreams(Mutex::new(0));
        let mut pools = [1, 2].map(|released_bytes| Pool { released_bytes, ..Pool::default() });
        let mut kept_bytes =
            || pools.each_mut().map(|pool| pool.free_if_idle(&busy_streams).map(|()| pool.released_bytes));
        busy_streams.begin();
        busy_streams.begin();
        busy_streams.end();
        assert_eq!(kept_bytes(), [Ok(1), Ok(2)]);
        busy_streams.end();
        assert_eq!(kept_bytes(), [Ok(0), Ok(0)]);
    }
}
