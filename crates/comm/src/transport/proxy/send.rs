//! The sending side: a message is announced by the kernel, accepted once the peer has room, and then sent.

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

pub struct Sending {
    /// The rank that receives.
    pub peer: u32,
    /// How much longer a planted slowdown makes its messages take.
    pub extra_percent: u16,
    half: Half,
    wire: Wire,
    timer: PhaseTimer,
    /// The last message that has reached each state.
    ready: u64,
    accepted: u64,
    done: u64,
    /// The last message for which the receiver has room.
    credited: u64,
    /// How many words of the next LL message have been seen to carry its flag.
    flagged_words: usize,
}

impl Sending {
    pub(super) fn new(half: Half, wire: Wire, history: Arc<History>, peer: u32, extra_percent: u16) -> Self {
        let timer = PhaseTimer::new(history);
        Self {
            peer,
            extra_percent,
            credited: first_credit(&half),
            half,
            wire,
            timer,
            ready: 0,
            accepted: 0,
            done: 0,
            flagged_words: 0,
        }
    }

    /// The bytes of a message that the network has been given, and has not yet finished.
    pub fn payload(&self, number: u64) -> &[u8] {
        assert!((self.done + 1..=self.accepted).contains(&number));
        let bytes = self.timer.bytes(number);
        let start = self.half.place(number, bytes).expect("its size was checked when it was announced");
        // SAFETY: the place is host memory that the half keeps alive, and the kernel leaves it alone until it is done.
        unsafe { std::slice::from_raw_parts(start, bytes as usize) }
    }

    /// Takes in a credit.
    pub fn release(&mut self, number: u64) {
        self.credited = self.credited.max(number.min(self.accepted + FIFO_SLOTS));
    }

    pub fn is_drained(&self) -> bool {
        self.done == self.ready && self.announced().is_none()
    }

    pub(super) fn uses_zero_copy(&self) -> bool {
        self.half.zero_copy_transfers.is_some()
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.timer.is_abandoned() && self.is_drained()
    }

    /// The size of the next message, if the kernel has announced it.
    fn announced(&self) -> Option<u64> {
        let notice = self.half.notice(self.ready + 1).load(Ordering::Acquire);
        ((notice >> 32) as u32 == (self.ready + 1) as u32).then_some(u64::from(notice as u32))
    }

    pub(super) fn advance(&mut self, name: ConnectionId, network: &mut dyn Network) -> io::Result<bool> {
        let before = (self.ready, self.accepted);
        while let Some(bytes) = self.announced() {
            if self.half.place(self.ready + 1, bytes).is_none() {
                return Err(io::Error::other(format!(
                    "a kernel announced {bytes} bytes, for which there is no place"
                )));
            }
            if self.wire.protocol == Protocol::Ll && !self.flags_have_arrived(bytes) {
                break;
            }
            self.ready += 1;
            self.timer.set_bytes(self.ready, bytes);
            self.timer.end_phase(self.ready, 0);
        }
        while self.accepted < self.ready.min(self.credited) {
            self.accepted += 1;
            self.timer.end_phase(self.accepted, 1);
            network.send(MessageHeader {
                name,
                number: self.accepted,
                bytes: self.timer.bytes(self.accepted),
            });
        }
        Ok((self.ready, self.accepted) != before)
    }

    /// LL has no fence, so its notice can overtake its data.
    fn flags_have_arrived(&mut self, bytes: u64) -> bool {
        let number = self.ready + 1;
        // SAFETY: the words are aligned and inside the slot, and the kernel writes each of them whole.
        let words = unsafe {
            std::slice::from_raw_parts(self.half.slot(number).cast::<AtomicU64>(), bytes as usize / 8)
        };
        let flagged =
            |word: &&AtomicU64| (word.load(Ordering::Acquire) >> 32) as u32 == self.wire.ll_flag(number);
        self.flagged_words += words[self.flagged_words..].iter().take_while(flagged).count();
        let arrived = self.flagged_words == words.len();
        if arrived {
            self.flagged_words = 0;
        }
        arrived
    }

    /// Hands the oldest message's slot back to the kernel, once the network has no more use for it.
    pub fn finish(&mut self) {
        self.done += 1;
        if self.wire.cleans_after(self.done) {
            // SAFETY: this is the whole slot, and the kernel may not use it until the head moves.
            unsafe { self.half.slot(self.done).write_bytes(0, self.half.spec.slot_bytes as usize) };
        }
        self.timer.end_phase(self.done, 2);
        self.half.head().store(self.done, Ordering::Release);
    }
}
