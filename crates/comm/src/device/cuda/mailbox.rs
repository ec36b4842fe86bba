//! How a stream hands data to the host: a kernel copies it, posts a ticket, and waits until a thread has taken it.
//!
//! Neither a copy engine nor `cuLaunchHostFunc` will do. Both may put one stream's turn behind another's, which would deadlock
//! if that one is waiting for the first in a collective.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytemuck::bytes_of;
use collbench_core::{Error, Result};

use super::pool::PinnedWords;
use super::{CallerStream, Gpu};
use crate::device::Memory;

const POLL_INTERVAL: Duration = Duration::from_micros(20);

/// It holds one ticket, or 0 for none.
pub struct Mailbox {
    gpu: &'static Gpu,
    word: Arc<PinnedWords<1>>,
}

impl Mailbox {
    /// A thread gives each ticket to `take` until the mailbox is dropped. `take` must return, and must not call the driver.
    pub fn open(gpu: &'static Gpu, take: impl Fn(u64) + Send + 'static) -> Result<Self> {
        let word = Arc::new(PinnedWords::new(gpu)?);
        let shared = Arc::downgrade(&word);
        let poll = move || {
            while let Some(word) = shared.upgrade() {
                let [word] = word.get();
                match word.load(Ordering::Acquire) {
                    0 => std::thread::sleep(POLL_INTERVAL),
                    ticket => {
                        take(ticket);
                        word.store(0, Ordering::Release);
                    }
                }
            }
        };
        let started = std::thread::Builder::new().name("collbench-steps".into()).spawn(poll);
        started.map(|_| Self { gpu, word }).map_err(|cause| Error::failed("starting a thread", cause))
    }

    /// Has `stream` copy `from` into `to`, post `ticket`, which is not 0, and wait until that has been taken.
    ///
    /// # Safety
    /// Both must be whole packs of 16 bytes that the GPU can address, and as many. They and the mailbox must outlive the
    /// stream's work, in every replay of a graph too. Two posts must not run at once.
    pub unsafe fn post(&self, stream: &CallerStream, from: &Memory, to: &Memory, ticket: u64) -> Result<()> {
        let post = [to.address(), from.address(), from.bytes() / 16, self.word.address, ticket];
        // SAFETY: that is the kernel's parameter, and the caller vouches for what it points to.
        unsafe { stream.launch(self.gpu.support()?.post, 1, 512, 0, &[bytes_of(&post)]) }
    }
}
