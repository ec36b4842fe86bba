//! The host's side of the exchange of addresses that [`Relocation`] describes. A launch acts as one block.

use std::sync::atomic::Ordering;

use super::counter;
use crate::executor::relocation::{EXCHANGE_SLOT_BYTES, EXCHANGE_TAG_SHIFT, FIRST_PEER_ADDRESS, Relocation};

const ADDRESS_MASK: u64 = (1 << EXCHANGE_TAG_SHIFT) - 1;

impl Relocation {
    /// Gives this rank's buffers to all ranks, and returns the exchange's tag.
    pub(super) fn give_addresses(&self) -> u64 {
        let tag = (self.load(self.rank, 0) | ADDRESS_MASK).wrapping_add(1);
        for peer in 0..self.exchanging_ranks {
            for (word, value) in (0..).zip([self.shape, self.addresses[1], self.addresses[2]]) {
                // SAFETY: the launch keeps every rank's slots alive, and they are only used atomically.
                unsafe { counter(self.word(peer, self.rank, word)) }.store(tag | value, Ordering::Release);
            }
        }
        tag
    }

    /// Fills in every rank's buffers, or returns a rank that has yet to give them.
    pub(super) fn take_addresses(&self, tag: u64, addresses: &mut [u64]) -> Result<(), u16> {
        for peer in 0..self.exchanging_ranks {
            let [shape, input, output] = [0, 1, 2].map(|word| self.load(peer, word) ^ tag);
            if shape != self.shape || input | output > ADDRESS_MASK {
                return Err(peer);
            }
            addresses[FIRST_PEER_ADDRESS + 2 * usize::from(peer)..][..2].copy_from_slice(&[input, output]);
        }
        Ok(())
    }

    fn load(&self, from: u16, word: u64) -> u64 {
        // SAFETY: as in `give_addresses`.
        unsafe { counter(self.word(self.rank, from, word)) }.load(Ordering::Acquire)
    }

    fn word(&self, to: u16, from: u16, word: u64) -> u64 {
        self.addresses[FIRST_PEER_ADDRESS + 2 * usize::from(to)]
            + u64::from(from) * EXCHANGE_SLOT_BYTES
            + 8 * word
    }
}
