//! What a launch tells a relocatable program: where its buffers are this time.
//!
//! A program that works on its peers' buffers starts with an exchange. Each block writes its rank's two addresses
//! into a slot at every peer, and waits for theirs. The words carry a tag that counts the exchanges, so they need no
//! fence. They come with a hash of the call, so that ranks which disagree never touch each other's memory.

use bytemuck::{Pod, Zeroable};
use collbench_core::collective::MAX_CHANNELS;
use collbench_schedule::flat::LAUNCH_ADDRESSES;
use collbench_schedule::lower::Address;

pub const MAX_EXCHANGING_RANKS: u32 = 16;
/// The entry of rank 0's input. Its output follows, and then the next rank's two.
pub const FIRST_PEER_ADDRESS: usize = 3;
pub const EXCHANGE_SLOT_BYTES: u64 = 32;
pub const EXCHANGE_TAG_SHIFT: u32 = 48;
/// A rank has a slot for each block and peer.
pub const EXCHANGE_BYTES: u64 = MAX_CHANNELS as u64 * MAX_EXCHANGING_RANKS as u64 * EXCHANGE_SLOT_BYTES;

/// Mirrors `Relocation` in `kernels/program.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Relocation {
    /// Before an exchange, the entry of each rank's input holds the address of that rank's slots.
    pub(super) addresses: [u64; LAUNCH_ADDRESSES],
    pub(super) shape: u64,
    pub(super) rank: u16,
    pub(super) exchanging_ranks: u16,
    count: u16,
    is_unaligned: u16,
}

impl Default for Relocation {
    fn default() -> Self {
        Self { count: 1, ..Self::zeroed() }
    }
}

impl Relocation {
    /// Adds an address, and returns its entry.
    pub fn push(&mut self, address: u64) -> u8 {
        self.addresses[usize::from(self.count)] = address;
        self.is_unaligned |= u16::from(!address.is_multiple_of(16));
        self.count += 1;
        (self.count - 1) as u8
    }

    /// Has the launch exchange its `buffers`, an input and an output, with the ranks whose slots are at `slots`.
    pub fn exchange(
        &mut self,
        rank: u32,
        buffers: [Address; 2],
        slots: impl Iterator<Item = u64>,
        shape: u64,
    ) {
        let buffers = buffers.map(|Address { base, offset }| self.addresses[usize::from(base)] + offset);
        *self =
            Self { shape: shape >> (u64::BITS - EXCHANGE_TAG_SHIFT), rank: rank as u16, ..Self::default() };
        buffers.into_iter().for_each(|address| _ = self.push(address));
        for address in slots {
            [address, 0].into_iter().for_each(|address| _ = self.push(address));
            self.exchanging_ranks += 1;
        }
    }
}
