//! Points in a stream whose times are taken on its device.
//!
//! On a GPU a mark is a tiny kernel and not an event. It can stand inside a graph, and it follows the kernel before
//! it as closely as that one's successor would.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use collbench_core::Result;
use collbench_core::event::now_ns;

use super::{Advance, Device, Memory, Stream};

/// A host stream that waits for a mark goes on by itself after this, in case the other stream has failed.
const WAIT_LIMIT: Duration = Duration::from_secs(10);

/// The times of a fixed number of marks. Each can be passed any number of times, and keeps the last.
#[derive(Clone)]
pub struct Marks(Arc<Memory>);

impl Marks {
    /// `count` cleared marks. Naming one beyond them panics.
    pub fn new(device: &Device, count: usize) -> Result<Self> {
        Memory::shared_with(device, (count as u64).saturating_mul(8)).map(Self)
    }

    /// Queues a mark.
    pub fn queue(&self, mark: usize, stream: &mut Stream) -> Result<()> {
        self.keep_for(stream);
        if stream.cuda().is_ok() {
            // SAFETY: the stream now keeps the marks.
            return unsafe { self.launch(mark, stream) };
        }
        let marks = self.clone();
        stream.push(Arc::new(move || {
            marks.pass(mark);
            Advance::Done
        }))
    }

    /// Queues a mark behind another library's work, which may be under capture. On the host such work has ended
    /// when its call returns, so the mark is passed at once.
    ///
    /// # Safety
    /// The marks must outlive the launch, or every replay of the graph that captures it.
    pub unsafe fn launch(&self, mark: usize, stream: &Stream) -> Result<()> {
        let Ok(stream) = stream.cuda() else {
            self.pass(mark);
            return Ok(());
        };
        let address = self.word(mark).as_ptr() as u64;
        // SAFETY: this is the kernel's parameter, and the caller vouches for what it points to.
        unsafe { stream.launch(stream.gpu().support()?.mark, 1, 1, 0, &[&address.to_ne_bytes()]) }
    }

    /// Keeps the marks alive until the stream is next found idle.
    pub fn keep_for(&self, stream: &mut Stream) {
        stream.keep(&self.0);
    }

    /// Takes a mark's time now, from the host's clock.
    pub(super) fn pass(&self, mark: usize) {
        self.word(mark).store(now_ns(), Ordering::Relaxed);
    }

    /// The time from one mark to another, once their stream is idle.
    pub fn between(&self, earlier: usize, later: usize) -> Duration {
        Duration::from_nanos(self.time_ns(later).saturating_sub(self.time_ns(earlier)))
    }

    /// When a mark was last passed, once its stream is idle. A cleared one gives 0.
    pub fn time_ns(&self, mark: usize) -> u64 {
        self.word(mark).load(Ordering::Relaxed)
    }

    /// Forgets that a mark was passed.
    pub fn clear(&self, mark: usize) {
        self.word(mark).store(0, Ordering::Relaxed);
    }

    /// Keeps a stream's later work from starting until another has passed a cleared mark.
    pub(super) fn queue_wait(&self, mark: usize, stream: &mut Stream) -> Result<()> {
        self.keep_for(stream);
        if let Ok(cuda) = stream.cuda() {
            // SAFETY: the stream now keeps the marks.
            return unsafe { cuda.hold_until(self.word(mark).as_ptr() as u64, 1) };
        }
        let (marks, since) = (self.clone(), Instant::now());
        let is_over = move || marks.time_ns(mark) > 0 || since.elapsed() > WAIT_LIMIT;
        stream.push(Arc::new(move || if is_over() { Advance::Done } else { Advance::Blocked }))
    }

    fn word(&self, mark: usize) -> &AtomicU64 {
        self.0.word((mark as u64).saturating_mul(8))
    }
}
