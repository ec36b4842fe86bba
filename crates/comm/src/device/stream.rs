//! Streams: queues of work that runs in order, and the one wait for it, which has a deadline.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use collbench_core::{Error, Result};
use foldhash::HashMap;

use super::cuda::{CudaGraph, CudaStream};
use super::{Access, Buffer, Device, Kind, Reservation, Task, cpu};

/// How often a wait looks for signs of life.
const WATCH_INTERVAL: Duration = Duration::from_millis(10);
/// The deadline for work that waits for nobody, and for work to end once it has been told to.
const GRACE: Duration = Duration::from_secs(60);

/// A queue of operations on one device. They run in order, while the host goes on.
///
/// A stream can move to another thread, but two threads cannot use it at once.
pub struct Stream {
    device: Device,
    queue: Queue,
    /// What queued work refers to, by address.
    kept: HashMap<usize, Arc<dyn Any + Send + Sync>>,
    watches: Vec<(usize, Box<dyn Watch>)>,
}

enum Queue {
    Cpu(cpu::Queue),
    Cuda(CudaStream),
}

/// Looks after queued work that can get stuck. It is dropped once the stream is idle.
pub trait Watch: Send {
    /// The longest time without progress.
    fn timeout(&self) -> Duration;
    /// The stream gets no more work until it is idle.
    fn begin_wait(&self);
    /// A number that changes as long as the work progresses.
    fn heartbeat(&self) -> u64;
    /// Makes the work give up.
    fn abort(&self);
    /// How the work ended.
    fn outcome(&self) -> Result<()>;
}

impl Stream {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let queue = match &device.0 {
            Kind::Cpu(workers, local_rank) => Queue::Cpu(workers.queue(*local_rank)?),
            Kind::Cuda(gpu) => Queue::Cuda(CudaStream::new(gpu)?),
        };
        Ok(Self { device: device.clone(), queue, kept: HashMap::default(), watches: Vec::new() })
    }

    /// The device that runs it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The `CUstream`, for ordering other GPU work with this stream's. A host stream has none.
    pub fn cuda_handle(&self) -> Option<*mut std::ffi::c_void> {
        self.cuda().ok().map(CudaStream::handle)
    }

    /// Waits until everything queued has ended.
    ///
    /// If an operation makes no progress for its communicator's time-out, that communicator is aborted on
    /// all ranks, and the error says what this rank was waiting for. It is also an error if the other ranks' calls
    /// do not match those that were [run](crate::Communicator::run) here.
    pub fn synchronize(&mut self) -> Result<()> {
        self.release()?;
        self.watches.iter().for_each(|(_, watch)| watch.begin_wait());
        let mut timeout = self.watches.iter().map(|(_, watch)| watch.timeout()).min().unwrap_or(GRACE);
        let (mut beat, mut since, mut aborted) = (0, Instant::now(), false);
        while !self.is_idle(WATCH_INTERVAL)? {
            let now = self.watches.iter().fold(0u64, |sum, (_, watch)| sum.wrapping_add(watch.heartbeat()));
            if now != beat && !aborted {
                (beat, since) = (now, Instant::now());
            } else if since.elapsed() > timeout {
                if aborted || self.watches.is_empty() {
                    return Err(Error::Failed(format!("{:?} does not respond", self.device)));
                }
                self.watches.iter().for_each(|(_, watch)| watch.abort());
                (timeout, since, aborted) = (GRACE, Instant::now(), true);
            }
        }
        self.kept.clear();
        if let Queue::Cuda(stream) = &mut self.queue {
            stream.settle();
        }
        self.watches.drain(..).try_for_each(|(_, watch)| watch.outcome())
    }

    /// Waits for the stream, and then copies `data` to the start of `buffer`. It is an error if that range is
    /// [in use](Buffer) elsewhere.
    pub fn write(&mut self, buffer: &Buffer, data: &[u8]) -> Result<()> {
        let range = buffer.slice(0, data.len() as u64)?;
        self.synchronize()?;
        let mut reservation = Reservation::default();
        reservation.add(&range, Access::Write)?;
        let (memory, offset) = range.memory();
        memory.write(offset, data)
    }

    /// Waits for the stream, and then returns what `buffer` holds. It is an error if the buffer is
    /// [being written](Buffer) elsewhere.
    pub fn read(&mut self, buffer: &Buffer) -> Result<Vec<u8>> {
        self.synchronize()?;
        let mut reservation = Reservation::default();
        reservation.add(buffer, Access::Read)?;
        let mut data = vec![0; buffer.bytes() as usize];
        let (memory, offset) = buffer.memory();
        memory.read(offset, &mut data)?;
        Ok(data)
    }

    /// Makes the stream's GPU the thread's, and gives the `CUstream` to another library. On the host it is null.
    pub fn begin_external_work(&self) -> Result<*mut std::ffi::c_void> {
        let Queue::Cuda(stream) = &self.queue else { return Ok(std::ptr::null_mut()) };
        stream.begin_work().map(|()| stream.handle())
    }

    /// Whether all queued work has ended, or does within `patience`.
    pub fn is_idle(&self, patience: Duration) -> Result<bool> {
        match &self.queue {
            Queue::Cpu(queue) => Ok(queue.is_idle(patience)),
            Queue::Cuda(stream) => stream.is_idle(patience),
        }
    }

    /// Keeps `value` alive until the stream is next found idle.
    pub(crate) fn keep<T: Any + Send + Sync>(&mut self, value: &Arc<T>) {
        self.kept.entry(Arc::as_ptr(value) as usize).or_insert_with(|| value.clone());
    }

    /// How many things are being kept.
    pub(crate) fn kept(&self) -> usize {
        self.kept.len()
    }

    /// How many owners have work that is being watched.
    pub(crate) fn watched(&self) -> usize {
        self.watches.len()
    }

    /// Has queued work of `owner` watched, unless it already is.
    pub(crate) fn watch(
        &mut self,
        owner: usize,
        make: impl FnOnce() -> Result<Box<dyn Watch>>,
    ) -> Result<()> {
        if self.watches.iter().all(|(other, _)| *other != owner) {
            self.watches.push((owner, make()?));
        }
        Ok(())
    }

    pub(crate) fn push(&mut self, task: Arc<dyn Task>) -> Result<()> {
        match &mut self.queue {
            Queue::Cpu(queue) => queue.push(task),
            Queue::Cuda(_) => Err(Error::Invalid("host work cannot run on a GPU's stream".into())),
        }
    }

    pub(crate) fn cuda(&self) -> Result<&CudaStream> {
        match &self.queue {
            Queue::Cuda(stream) => Ok(stream),
            Queue::Cpu(_) => Err(Error::Invalid("GPU work cannot run on a host stream".into())),
        }
    }

    /// Keeps later work from starting until [`Stream::release`], so that queueing it costs it no time.
    pub fn hold(&mut self) -> Result<()> {
        match &mut self.queue {
            Queue::Cpu(queue) => queue.hold(),
            Queue::Cuda(stream) => stream.hold()?,
        }
        Ok(())
    }

    /// Lets held work start. [`Stream::synchronize`] does so too.
    pub fn release(&mut self) -> Result<()> {
        match &mut self.queue {
            Queue::Cpu(queue) => queue.release()?,
            Queue::Cuda(stream) => stream.release(),
        }
        Ok(())
    }
}

impl CudaGraph {
    /// Records what `launches` has another library queue on a GPU's stream, instead of running it.
    pub fn capture(stream: &Stream, launches: impl FnOnce() -> Result<()>) -> Result<Self> {
        stream.cuda()?.capture(launches)
    }

    /// Queues what was recorded.
    ///
    /// # Safety
    /// The graph, and everything that its kernels use, must outlive the replay. Nothing else may use what they
    /// write meanwhile.
    pub unsafe fn replay(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { stream.cuda()?.replay(self) }
    }

    /// Makes each graph that is captured on `stream` from now on pay for its upload in its first replay.
    pub fn defer_uploads(stream: &Stream) {
        stream.cuda().into_iter().for_each(CudaStream::defer_uploads);
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.synchronize().is_err() && !self.kept.is_empty() {
            // The device may still be using these.
            self.watches.iter().for_each(|(_, watch)| watch.abort());
            std::mem::forget(std::mem::take(&mut self.kept));
        }
    }
}
