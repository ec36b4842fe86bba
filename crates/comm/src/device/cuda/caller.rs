//! Running inside another CUDA program: on its streams, in its graphs, and without changing its thread's state.

use std::ffi::c_void;
use std::ptr::null_mut;

use collbench_core::Result;
use cudarc::driver::sys;

use super::{CudaStream, Gpu, Kernel, KernelOverlap, Raw, driver, query, stream};

/// While this lives, the thread may allocate although a graph is being captured. Afterwards the thread has its GPU
/// and its capture mode back. Without a CUDA driver it does nothing.
pub struct CallerContext(Option<(sys::CUcontext, sys::CUstreamCaptureMode)>);

/// A stream that the library did not make.
pub struct CallerStream {
    raw: sys::CUstream,
    /// The id of the capture that it is part of.
    capture: Option<u64>,
}

/// Keeps one communicator's launches from overlapping, on whichever streams and in whichever graphs they are.
pub struct LaunchOrder {
    pub gpu: &'static Gpu,
    /// Follows each launch, and the last launch of each graph.
    ended: Event,
    /// Follows each launch inside a capture.
    captured: Event,
    /// Joins the streams of one group.
    joined: Event,
    capture: Option<Capture>,
}

struct Capture {
    id: u64,
    /// The stream of its latest launch.
    stream: Raw<sys::CUstream>,
    /// The graph's node that records `ended`, and the kernel that it follows.
    nodes: Raw<[sys::CUgraphNode; 2]>,
}

struct Event(Raw<sys::CUevent>);

impl CallerContext {
    /// Notes the thread's state.
    pub fn save() -> Result<Self> {
        if Gpu::count().is_err() {
            return Ok(Self(None));
        }
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the driver is loaded, and both arguments point to values of this function.
        unsafe {
            let context = query(|out| driver!(cuCtxGetCurrent(out)))?;
            driver!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
            Ok(Self(Some((context, mode))))
        }
    }

    /// The ordinal of the thread's GPU, which is 0 until one is chosen. The error says why there is no GPU.
    pub fn current_gpu() -> Result<u32> {
        Gpu::count()?;
        // SAFETY: the driver is loaded, and the arguments are out-pointers.
        unsafe {
            if query(|out| driver!(cuCtxGetCurrent(out)))?.is_null() {
                return Ok(0);
            }
            Ok(query(|out| driver!(cuCtxGetDevice(out)))? as u32)
        }
    }
}

impl Drop for CallerContext {
    fn drop(&mut self) {
        if let Some((context, mut mode)) = self.0 {
            // SAFETY: both are what the driver gave this thread.
            let _ = unsafe {
                (driver!(cuCtxSetCurrent(context)), driver!(cuThreadExchangeStreamCaptureMode(&mut mode)))
            };
        }
    }
}

impl Gpu {
    /// Memory that the caller manages, and gives back to the driver with [`Gpu::free_for_caller`].
    pub fn allocate_for_caller(&self, bytes: usize) -> Result<u64> {
        self.bind()?;
        // SAFETY: the arguments are an out-pointer and a size.
        query(|out| unsafe { driver!(cuMemAlloc_v2(out, bytes)) })
    }

    /// It waits for the GPU's kernels.
    ///
    /// # Safety
    /// The memory must not be used again.
    pub unsafe fn free_for_caller(&self, address: u64) -> Result<()> {
        // SAFETY: the driver checks the address, and the caller is done with it.
        self.bind().and_then(|()| unsafe { driver!(cuMemFree_v2(address)) })
    }

    /// Where the library's own copies and fills run.
    pub(super) fn copy_stream(&self) -> sys::CUstream {
        self.own_copy_stream.get().into_iter().flatten().next().map_or(null_mut(), |stream| stream.0)
    }

    /// The null stream may hold the caller's work, and cannot be used during a capture.
    pub fn leave_null_stream(&self) -> Result<()> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the arguments are an out-pointer and flags.
        let create =
            || self.bind().and_then(|()| query(|out| unsafe { driver!(cuStreamCreate(out, flags)) }));
        self.own_copy_stream.get_or_init(|| create().map(Raw)).clone().map(drop)
    }
}

impl CudaStream {
    /// Whether its owner is capturing it into a graph.
    pub fn is_capturing(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        Ok(unsafe { CallerStream::new(self.gpu(), self.handle()) }?.is_capturing())
    }
}

impl CallerStream {
    /// Also makes `gpu` the thread's.
    ///
    /// # Safety
    /// `raw` must be a stream of `gpu` that outlives the result.
    pub unsafe fn new(gpu: &Gpu, raw: *mut c_void) -> Result<Self> {
        gpu.bind()?;
        let (raw, mut id) = (raw.cast(), 0);
        // SAFETY: the caller vouches for the stream, and the rest are out-pointers or null.
        let status = query(|out| unsafe {
            driver!(cuStreamGetCaptureInfo_v2(raw, out, &mut id, null_mut(), null_mut(), null_mut()))
        })?;
        Ok(Self {
            raw,
            capture: (status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE).then_some(id),
        })
    }

    pub fn is_capturing(&self) -> bool {
        self.capture.is_some()
    }

    /// # Safety
    /// As for [`CudaStream::launch`].
    pub unsafe fn launch(
        &self,
        kernel: Kernel,
        blocks: u32,
        threads: u32,
        shared_bytes: u32,
        arguments: &[&[u8]],
    ) -> Result<()> {
        let starts_early = kernel.overlap != KernelOverlap::None;
        // SAFETY: the caller's promise is the same, and the stream is alive.
        unsafe { stream::launch(self.raw, kernel, [blocks, threads, shared_bytes], starts_early, arguments) }
    }
}

impl LaunchOrder {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        gpu.bind()?;
        Ok(Self { gpu, ended: Event::new()?, captured: Event::new()?, joined: Event::new()?, capture: None })
    }

    /// Has what `launch` queues on `stream` follow all earlier launches, and precede all later ones. It takes its
    /// place in the `others` streams too.
    pub fn queue(
        &mut self,
        stream: &CallerStream,
        others: &[CallerStream],
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        others.iter().try_for_each(|other| self.join(other, stream))?;
        self.queue_on(stream, launch)?;
        others.iter().try_for_each(|other| self.join(stream, other))
    }

    fn join(&self, earlier: &CallerStream, later: &CallerStream) -> Result<()> {
        self.joined.record(earlier.raw).and_then(|()| self.joined.precede(later.raw, 0))
    }

    fn queue_on(&mut self, stream: &CallerStream, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(id) = stream.capture else {
            self.ended.precede(stream.raw, 0)?;
            return launch().and_then(|()| self.ended.record(stream.raw));
        };
        let known = self.capture.take().filter(|capture| capture.id == id);
        match &known {
            None => self.ended.precede(stream.raw, sys::CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL as u32)?,
            Some(capture) if capture.stream.0 != stream.raw => self.captured.precede(stream.raw, 0)?,
            Some(_) => {}
        }
        launch()?;
        self.captured.record(stream.raw)?;
        let nodes = self.end_graph_here(stream, known.map(|capture| capture.nodes.0))?;
        self.capture = nodes.map(|nodes| Capture { id, stream: Raw(stream.raw), nodes: Raw(nodes) });
        Ok(())
    }

    /// Moves the node that records `ended` behind the latest kernel. One after each kernel would cost 0.6 µs a launch.
    fn end_graph_here(
        &self,
        stream: &CallerStream,
        known: Option<[sys::CUgraphNode; 2]>,
    ) -> Result<Option<[sys::CUgraphNode; 2]>> {
        let (mut graph, mut latest, mut count) = (null_mut(), std::ptr::null(), 0);
        // SAFETY: the stream is capturing, so the graph, its nodes and the list of the latest are alive.
        unsafe {
            query(|out| {
                driver!(cuStreamGetCaptureInfo_v2(
                    stream.raw,
                    out,
                    null_mut(),
                    &mut graph,
                    &mut latest,
                    &mut count
                ))
            })?;
            // Otherwise there was nothing to launch.
            if count != 1 {
                return Ok(known);
            }
            let kernel = *latest;
            let Some([record, earlier]) = known else {
                let record =
                    query(|out| driver!(cuGraphAddEventRecordNode(out, graph, &kernel, 1, self.ended.0.0)))?;
                return Ok(Some([record, kernel]));
            };
            driver!(cuGraphRemoveDependencies(graph, &earlier, &record, 1))?;
            driver!(cuGraphAddDependencies(graph, &kernel, &record, 1))?;
            Ok(Some([record, kernel]))
        }
    }

    /// Makes `stream` wait for every launch so far.
    pub fn precede(&self, stream: &CudaStream) -> Result<()> {
        self.gpu.bind()?;
        self.ended.precede(stream.handle().cast(), 0)
    }

    /// Whether every launch so far has ended.
    pub fn is_idle(&self) -> bool {
        // SAFETY: the event is alive.
        unsafe { sys::cuEventQuery(self.ended.0.0) == sys::CUresult::CUDA_SUCCESS }
    }
}

impl Event {
    fn new() -> Result<Self> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the arguments are an out-pointer and flags.
        query(|out| unsafe { driver!(cuEventCreate(out, flags)) }).map(|raw| Self(Raw(raw)))
    }

    fn record(&self, stream: sys::CUstream) -> Result<()> {
        // SAFETY: the event is alive, and so is every stream that this file is given.
        unsafe { driver!(cuEventRecord(self.0.0, stream)) }
    }

    fn precede(&self, stream: sys::CUstream, flags: u32) -> Result<()> {
        // SAFETY: as in `record`.
        unsafe { driver!(cuStreamWaitEvent(stream, self.0.0, flags)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. The driver lets queued work finish first.
        let _ = unsafe { driver!(cuEventDestroy_v2(self.0.0)) };
    }
}
