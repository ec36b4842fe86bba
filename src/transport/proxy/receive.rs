//! The receiving side: a message lands in its slot, is published to the kernel, and is credited once consumed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::history::{History, Stopwatch};
use super::network::{Message, Name, Network};
use crate::collective::Protocol;
use crate::schedule::FIFO_SLOTS;
use crate::schedule::flat::Wire;
use crate::transport::fifo::Half;

/// Credits go back in batches. The sender's own FIFO more than makes up for those held back.
const SLOTS_PER_CREDIT: u64 = FIFO_SLOTS / 2;

pub struct Receiving {
    half: Half,
    wire: Wire,
    stopwatch: Stopwatch,
    /// The last message that has reached each state.
    published: u64,
    consumed: u64,
    credited: u64,
}

/// The free slot of a message that a connection expects.
pub struct Landing<'a> {
    connection: &'a mut Receiving,
    message: Message,
}

impl Receiving {
    pub(super) fn new(half: Half, wire: Wire, history: Arc<History>) -> Self {
        Self { half, wire, stopwatch: Stopwatch::new(history), published: 0, consumed: 0, credited: 0 }
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.stopwatch.is_abandoned()
    }

    /// `None` unless `message` is the next, and its slot is free and large enough.
    pub(super) fn landing(&mut self, message: Message) -> Option<Landing<'_>> {
        let fits = message.number == self.published + 1
            && message.number <= self.consumed + FIFO_SLOTS
            && message.bytes <= self.half.site.slot_bytes;
        fits.then_some(Landing { connection: self, message })
    }

    pub(super) fn notice_consumed(&mut self, name: Name, network: &mut dyn Network) -> bool {
        if self.consumed == self.published {
            return false;
        }
        let (before, head) = (self.consumed, self.half.head().load(Ordering::Acquire));
        while self.consumed < head.min(self.published) {
            self.consumed += 1;
            self.stopwatch.end_phase(self.consumed, 2);
        }
        if self.consumed - self.credited >= SLOTS_PER_CREDIT {
            self.credited = self.consumed;
            network.credit(name, self.credited);
        }
        self.consumed != before
    }
}

impl Landing<'_> {
    /// Whether the kernel polls flags inside the slot, so that each word must appear there whole.
    pub fn needs_whole_words(&self) -> bool {
        self.connection.wire.protocol == Protocol::Ll
    }

    pub fn slot(&mut self) -> &mut [u8] {
        assert!(!self.needs_whole_words());
        // SAFETY: the message fits its slot, which the kernel has released and will not read until the tail moves.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.connection.half.slot(self.message.number),
                self.message.bytes as usize,
            )
        }
    }

    /// Hands the message to the kernel. Its words are in `staged` if they are not yet in the slot.
    pub fn publish(self, staged: Option<&[u64]>) {
        let (connection, Message { number, bytes, .. }) = (self.connection, self.message);
        connection.stopwatch.set_bytes(number, bytes);
        connection.stopwatch.end_phase(number, 0);
        if let Some(staged) = staged {
            // SAFETY: the words are aligned and inside the slot, and the kernel only reads them.
            let words = unsafe {
                std::slice::from_raw_parts(
                    connection.half.slot(number).cast::<AtomicU64>(),
                    bytes as usize / 8,
                )
            };
            words.iter().zip(staged).for_each(|(word, &line)| word.store(line, Ordering::Release));
        }
        connection.published = number;
        connection.half.tail().store(number, Ordering::Release);
        connection.stopwatch.end_phase(number, 1);
    }
}
