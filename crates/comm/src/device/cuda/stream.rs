//! CUDA streams and graphs.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use collbench_core::Result;
use cudarc::driver::sys;

use super::pool::{BUSY_STREAMS, PinnedWords};
use super::{Gpu, Kernel, KernelOverlap, Raw, check, driver, query};

/// A held stream goes on by itself after this, in case the driver makes the host wait for it.
const HOLD_LIMIT_NS: u64 = 1_000_000_000;

pub struct CudaStream {
    gpu: &'static Gpu,
    raw: Raw<sys::CUstream>,
    busy: Cell<bool>,
    /// Whether the last kernel may have let the next start beside it.
    has_handed_over: Cell<bool>,
    /// Whether a graph goes to the GPU when it is captured, rather than in its first replay.
    uploads_graphs: Cell<bool>,
    /// The last hold that has been released.
    gate: PinnedWords<1>,
    holds: u64,
}

/// Recorded work of a GPU. This library's own operations are recorded in a [`Graph`](crate::Graph).
pub struct CudaGraph {
    gpu: &'static Gpu,
    raw: Raw<sys::CUgraphExec>,
}

impl CudaStream {
    pub(in crate::device) fn new(gpu: &'static Gpu) -> Result<Self> {
        // Loaded now, while it cannot wait for a spinning kernel.
        gpu.support()?;
        let gate = PinnedWords::new(gpu)?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: allocating has bound the context, and the arguments are an out-pointer and flags.
        let raw = Raw(query(|out| unsafe { driver!(cuStreamCreate(out, flags)) })?);
        let (busy, has_handed_over, uploads_graphs) = (false.into(), false.into(), true.into());
        Ok(Self { gpu, raw, busy, has_handed_over, uploads_graphs, gate, holds: 0 })
    }

    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    pub(in crate::device) fn handle(&self) -> *mut c_void {
        self.raw.0.cast()
    }

    pub(in crate::device) fn begin_work(&self) -> Result<()> {
        if !self.busy.replace(true) {
            BUSY_STREAMS.begin();
        }
        self.gpu.bind()
    }

    /// Notes that the stream has been found idle.
    pub(in crate::device) fn settle(&mut self) {
        if self.busy.replace(false) {
            BUSY_STREAMS.end();
        }
    }

    /// # Safety
    /// `arguments` must be the bytes of the kernel's parameters, and what they point to must outlive it.
    pub unsafe fn launch(
        &self,
        kernel: Kernel,
        blocks: u32,
        threads: u32,
        shared_bytes: u32,
        arguments: &[&[u8]],
    ) -> Result<()> {
        self.begin_work()?;
        let is_beside_another =
            self.has_handed_over.replace(kernel.overlap == KernelOverlap::StartsAndHandsOver);
        let starts_early = match kernel.overlap {
            KernelOverlap::None => false,
            // Beside another kernel, it could take the multiprocessors that a different rank is waiting for.
            KernelOverlap::Starts => !is_beside_another || blocks * threads == 1,
            KernelOverlap::StartsAndHandsOver => true,
        };
        // SAFETY: the caller's promise is the same.
        unsafe { launch(self.raw.0, kernel, [blocks, threads, shared_bytes], starts_early, arguments) }
    }

    pub(in crate::device) fn is_idle(&self, patience: Duration) -> Result<bool> {
        self.gpu.bind()?;
        let began = Instant::now();
        loop {
            // SAFETY: the stream is alive.
            match unsafe { sys::cuStreamQuery(self.raw.0) } {
                sys::CUresult::CUDA_ERROR_NOT_READY if began.elapsed() >= patience => return Ok(false),
                // Asking takes a lock that other ranks need in order to launch.
                sys::CUresult::CUDA_ERROR_NOT_READY => pause(began),
                code => return check("cuStreamQuery", code).map(|()| true),
            }
        }
    }

    pub(in crate::device) fn hold(&mut self) -> Result<()> {
        self.holds += 1;
        // SAFETY: the gate lives as long as the stream.
        unsafe { self.hold_until(self.gate.address, self.holds) }
    }

    /// Keeps later work from starting until the word at `address` is at least `ticket`.
    ///
    /// # Safety
    /// The word must outlive the wait.
    pub(in crate::device) unsafe fn hold_until(&self, address: u64, ticket: u64) -> Result<()> {
        let [address, ticket, limit] = [address, ticket, HOLD_LIMIT_NS].map(u64::to_ne_bytes);
        // SAFETY: these are the kernel's parameters, and the caller vouches for the word.
        unsafe { self.launch(self.gpu.support()?.hold, 1, 1, 0, &[&address, &ticket, &limit]) }
    }

    pub(in crate::device) fn release(&mut self) {
        self.gate.get()[0].store(self.holds, Ordering::Release);
    }

    /// Makes each later graph's first replay pay for its upload.
    pub fn defer_uploads(&self) {
        self.uploads_graphs.set(false);
    }

    /// Records what `launches` queues, instead of running it.
    pub fn capture(&self, launches: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
        self.begin_work()?;
        // SAFETY: the stream is alive, capture is always ended, and the graph is destroyed after its one use.
        unsafe {
            driver!(cuStreamBeginCapture_v2(
                self.raw.0,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED
            ))?;
            let launched = launches();
            let graph = query(|out| driver!(cuStreamEndCapture(self.raw.0, out)))?;
            let ready =
                launched.and_then(|()| query(|out| driver!(cuGraphInstantiateWithFlags(out, graph, 0))));
            driver!(cuGraphDestroy(graph))?;
            let ready = CudaGraph { gpu: self.gpu, raw: Raw(ready?) };
            if self.uploads_graphs.get() {
                driver!(cuGraphUpload(ready.raw.0, self.raw.0))?;
            }
            Ok(ready)
        }
    }

    /// # Safety
    /// The graph, and everything that its kernels use, must outlive the replay.
    pub unsafe fn replay(&self, graph: &CudaGraph) -> Result<()> {
        self.begin_work()?;
        self.has_handed_over.set(true);
        // SAFETY: the caller vouches for the graph.
        unsafe { driver!(cuGraphLaunch(graph.raw.0, self.raw.0)) }
    }
}

/// # Safety
/// As for [`CudaStream::launch`], and `stream` must be alive.
pub(super) unsafe fn launch(
    stream: sys::CUstream,
    kernel: Kernel,
    [blocks, threads, shared_bytes]: [u32; 3],
    starts_early: bool,
    arguments: &[&[u8]],
) -> Result<()> {
    let mut pointers = [std::ptr::null_mut(); 4];
    for (pointer, argument) in pointers.iter_mut().zip(arguments) {
        *pointer = argument.as_ptr() as *mut c_void;
    }
    let mut early_start = sys::CUlaunchAttribute {
        id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        pad: Default::default(),
        value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
    };
    let config = sys::CUlaunchConfig {
        gridDimX: blocks,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: shared_bytes,
        hStream: stream,
        attrs: &mut early_start,
        numAttrs: starts_early.into(),
    };
    // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
    unsafe {
        driver!(cuLaunchKernelEx(&config, kernel.function.0, pointers.as_mut_ptr(), std::ptr::null_mut()))
    }
}

/// Waits between two questions to the driver. A sleep overshoots, which only a long wait can afford.
fn pause(waiting_since: Instant) {
    const PAUSE: Duration = Duration::from_micros(20);
    let began = Instant::now();
    if began - waiting_since > 100 * PAUSE {
        return std::thread::sleep(PAUSE);
    }
    while began.elapsed() < PAUSE {
        std::thread::yield_now();
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        self.settle();
        // SAFETY: the handle is not used again. The driver lets queued work finish first.
        let _ = self.gpu.bind().and_then(|()| unsafe { driver!(cuStreamDestroy_v2(self.raw.0)) });
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        let _ = self.gpu.bind().and_then(|()| unsafe { driver!(cuGraphExecDestroy(self.raw.0)) });
    }
}
