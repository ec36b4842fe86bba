//! The receiving side: a message lands in its place, is published to the kernel, and is credited once consumed.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use collbench_core::collective::Protocol;
use collbench_schedule::FIFO_SLOTS;
use collbench_schedule::flat::Wire;

use super::first_credit;
use super::network::{ConnectionId, MessageHeader, Network};
use crate::transport::fifo::Half;
use crate::transport::history::{History, PhaseTimer};

/// Credits go back in batches. The sender's own FIFO more than makes up for those held back.
const SLOTS_PER_CREDIT: u64 = FIFO_SLOTS / 2;

pub struct Receiving {
    half: Half,
    wire: Wire,
    timer: PhaseTimer,
    /// The last message that has reached each state.
    published: u64,
    consumed: u64,
    /// The last that the sender has been told it may send.
    credited: u64,
}

/// The free place of a message that a connection expects.
pub struct Incoming<'a> {
    connection: &'a mut Receiving,
    message: MessageHeader,
    start: *mut u8,
}

impl Receiving {
    pub(super) fn new(half: Half, wire: Wire, history: Arc<History>) -> Self {
        let (timer, credited) = (PhaseTimer::new(history), first_credit(&half));
        Self { half, wire, timer, published: 0, consumed: 0, credited }
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.timer.is_abandoned()
    }

    pub(super) fn uses_zero_copy(&self) -> bool {
        self.half.zero_copy_transfers.is_some()
    }

    /// Whether its kernel can change anything before the next message comes.
    pub(super) fn is_active(&self) -> bool {
        self.consumed < self.published || self.uses_zero_copy()
    }

    /// Whether a kernel is ready for a zero-copy transfer that has not arrived.
    pub fn awaits_transfer(&self) -> bool {
        self.uses_zero_copy() && self.credited > self.published
    }

    /// `None` unless `message` is the next, and its place is free and suits its size.
    pub(super) fn incoming(&mut self, message: MessageHeader) -> Option<Incoming<'_>> {
        let is_due = message.number == self.published + 1 && message.number <= self.credited;
        let start = self.half.place(message.number, message.bytes).filter(|_| is_due)?;
        Some(Incoming { connection: self, message, start })
    }

    pub(super) fn notice_consumed(&mut self, name: ConnectionId, network: &mut dyn Network) -> bool {
        let (before, clear_to_send) = ((self.consumed, self.credited), self.half.clear_to_send());
        let head = self.half.head().load(Ordering::Acquire);
        while self.consumed < head.min(self.published) {
            self.consumed += 1;
            self.timer.end_phase(self.consumed, 2);
        }
        let room = clear_to_send.min(self.consumed + FIFO_SLOTS);
        if room >= self.credited + SLOTS_PER_CREDIT || room == clear_to_send && room > self.credited {
            self.credited = room;
            network.credit(name, room);
        }
        (self.consumed, self.credited) != before
    }
}

impl Incoming<'_> {
    /// Whether the kernel polls flags inside the slot, so that each word must appear there whole.
    pub fn needs_whole_words(&self) -> bool {
        self.connection.wire.protocol == Protocol::Ll
    }

    /// For a network that reaches only host memory.
    pub fn place(&mut self) -> &mut [u8] {
        assert!(!self.needs_whole_words());
        // SAFETY: the message fits its place, which the kernel has released and will not read until the tail moves.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.message.bytes as usize) }
    }

    /// Hands the message to the kernel. Its words are in `staged` if they are not yet in the slot.
    pub fn publish(mut self, staged: Option<&[u64]>) {
        self.note_arrival();
        self.hand_over(staged);
    }

    /// Hands the kernel a message that an adapter has written into the half's [places](Half::places).
    pub fn publish_written(mut self) -> io::Result<()> {
        self.note_arrival();
        let (half, MessageHeader { number, bytes, .. }) = (&self.connection.half, self.message);
        if let Some(gpu) = half.gpu_of(number) {
            gpu.flush_rdma_writes().map_err(io::Error::other)?;
        }
        // SAFETY: a shadow is aligned and as long as its slot, and is not written again before the next credit.
        let words = || unsafe { std::slice::from_raw_parts(half.shadow(number).cast(), bytes as usize / 8) };
        let staged = half.spec.has_shadows.then(words);
        self.hand_over(staged);
        Ok(())
    }

    fn note_arrival(&mut self) {
        self.connection.timer.set_bytes(self.message.number, self.message.bytes);
        self.connection.timer.end_phase(self.message.number, 0);
    }

    fn hand_over(self, staged: Option<&[u64]>) {
        let (connection, MessageHeader { number, bytes, .. }) = (self.connection, self.message);
        if let Some(staged) = staged {
            // SAFETY: the words are aligned and inside the slot, and the kernel only reads them.
            let words =
                unsafe { std::slice::from_raw_parts(self.start.cast::<AtomicU64>(), bytes as usize / 8) };
            words.iter().zip(staged).for_each(|(word, &line)| word.store(line, Ordering::Release));
        }
        connection.published = number;
        connection.half.tail().store(number, Ordering::Release);
        connection.timer.end_phase(number, 1);
    }
}
