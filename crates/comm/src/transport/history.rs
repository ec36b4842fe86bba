//! The times at which a connection's latest messages changed state. Nothing is timed unless someone asks.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use collbench_core::event::now_ns;
use collbench_core::threads::lock;
use collbench_schedule::FIFO_SLOTS;

#[derive(Default)]
pub struct History {
    recordings: AtomicU32,
    /// Never grows in the proxy's hands: the oldest makes way.
    latest: Mutex<VecDeque<MessageTimes>>,
}

/// One message's way through a proxy.
#[derive(Clone, Copy, Default)]
pub struct MessageTimes {
    pub number: u64,
    pub bytes: u64,
    /// When its slot became free, or 0 if that was before recording began; then when each phase ended.
    pub times_ns: [u64; 4],
}

/// Keeps a connection's history going.
pub struct Recording(Arc<History>);

/// The proxy's notes on the messages that are in a FIFO.
pub(super) struct PhaseTimer {
    history: Arc<History>,
    slots: [MessageTimes; FIFO_SLOTS as usize],
}

impl History {
    pub(super) fn record(self: &Arc<Self>, messages: usize) -> Recording {
        let mut latest = lock(&self.latest);
        let held = latest.len();
        latest.reserve(messages.max(1).saturating_sub(held));
        self.recordings.fetch_add(1, Ordering::AcqRel);
        Recording(self.clone())
    }
}

impl Recording {
    /// The messages after `first`, once message `last` has left the proxy. The oldest may be missing.
    pub fn message_times(&self, first: u64, last: u64) -> Option<Vec<MessageTimes>> {
        let latest = lock(&self.0.latest);
        let wanted = latest.iter().filter(|times| (first + 1..=last).contains(&times.number));
        (first == last || latest.back()?.number >= last).then(|| wanted.copied().collect())
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.0.recordings.fetch_sub(1, Ordering::AcqRel);
    }
}

impl PhaseTimer {
    pub fn new(history: Arc<History>) -> Self {
        Self { history, slots: Default::default() }
    }

    /// Whether the rank has let go of the connection.
    pub fn is_abandoned(&self) -> bool {
        Arc::strong_count(&self.history) == 1
    }

    pub fn bytes(&self, number: u64) -> u64 {
        self.slots[(number % FIFO_SLOTS) as usize].bytes
    }

    pub fn set_bytes(&mut self, number: u64, bytes: u64) {
        self.slots[(number % FIFO_SLOTS) as usize].bytes = bytes;
    }

    /// Notes that a message's `phase`, counted from 0, has ended. The last phase frees its slot.
    pub fn end_phase(&mut self, number: u64, phase: usize) {
        if self.history.recordings.load(Ordering::Acquire) == 0 {
            return;
        }
        let (times, now) = (&mut self.slots[(number % FIFO_SLOTS) as usize], now_ns());
        times.times_ns[phase + 1] = now;
        if phase == 2 {
            let mut latest = lock(&self.history.latest);
            if latest.len() == latest.capacity() {
                latest.pop_front();
            }
            latest.push_back(MessageTimes { number, ..*times });
            times.times_ns = [now, 0, 0, 0];
        }
    }
}
