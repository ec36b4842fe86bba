//! Points in a stream whose times are taken on its device.
//!
//! On a GPU a mark is a tiny kernel and not an event. It can stand inside a graph, and it follows the kernel before
//! it as closely as that one's successor would.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::cuda::CudaStream;
use super::{Advance, Device, Memory, Stream, Task};
use crate::error::Result;
use crate::event::now_ns;

/// The times of a fixed number of marks. Each can be passed any number of times, and keeps the last.
#[derive(Clone)]
pub struct Marks(Arc<Memory>);

struct HostMark(Marks, usize);

impl Marks {
    pub fn new(device: &Device, count: usize) -> Result<Self> {
        Memory::shared_with(device, 8 * count as u64).map(Self)
    }

    /// Queues a mark.
    pub fn queue(&self, mark: usize, stream: &mut Stream) -> Result<()> {
        self.keep_for(stream);
        match stream.cuda() {
            // SAFETY: the stream now keeps the marks.
            Ok(cuda) => unsafe { self.launch(mark, cuda) },
            Err(_) => stream.push(Arc::new(HostMark(self.clone(), mark))),
        }
    }

    /// # Safety
    /// The marks must outlive the launch, or every replay of the graph that captures it.
    pub unsafe fn launch(&self, mark: usize, stream: &CudaStream) -> Result<()> {
        let address = self.0.word(8 * mark as u64).as_ptr() as u64;
        // SAFETY: this is the kernel's parameter, and the caller vouches for what it points to.
        unsafe { stream.launch(stream.gpu().support()?.mark, 1, 1, 0, &[&address.to_ne_bytes()]) }
    }

    /// Keeps the marks alive until the stream is next found idle.
    pub fn keep_for(&self, stream: &mut Stream) {
        stream.keep(&self.0);
    }

    /// Takes a mark's time now, from the host's clock.
    pub fn pass(&self, mark: usize) {
        self.0.word(8 * mark as u64).store(now_ns(), Ordering::Relaxed);
    }

    /// The time from one mark to another, once their stream is idle.
    pub fn between(&self, earlier: usize, later: usize) -> Duration {
        let [start_ns, end_ns] =
            [earlier, later].map(|mark| self.0.word(8 * mark as u64).load(Ordering::Relaxed));
        Duration::from_nanos(end_ns.saturating_sub(start_ns))
    }
}

impl Task for HostMark {
    fn advance(&self, _: Option<&mut fastrand::Rng>) -> Advance {
        self.0.pass(self.1);
        Advance::Done
    }
}
