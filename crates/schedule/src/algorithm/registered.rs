//! What changes with registered buffers: which operations go between nodes without a copy, and how a ring cuts them.
//!
//! The ring's chunks and slices are NCCL's, so its messages have the addresses and sizes that NCCL's proxy gives them.

use std::ops::Range;
use std::sync::Arc;

use collbench_core::collective::Collective;

use super::{Builder, woven_loop};
use crate::zero_copy::ZeroCopyRewriter;
use crate::{ChunkLayout, Loop, Schedule, Slicing, Step, Stretch};

/// A full slice is one of our slots, which must then be this many of NCCL's.
pub const NCCL_SLOTS_PER_SLICE: u64 = 2;
const SLICES_PER_CHUNK: u32 = 2;

/// The terms on which proxies use the users' buffers.
#[derive(Clone, Copy)]
pub struct Registered {
    /// Whether proxies serve the links inside a node too.
    pub everywhere: bool,
    /// Whether the operation has a scalar.
    pub scales: bool,
    /// The longest message that the network takes.
    pub message_bytes: u64,
}

impl Builder<'_> {
    /// The longest message to or from `peer`, if that link uses zero copy.
    pub(super) fn zero_copy_bytes(&self, peer: u32) -> Option<u64> {
        let (rank, wiring) = (self.shape.rank, &self.channels.wiring);
        let is_remote = |terms: &Registered| terms.everywhere || wiring.node_of(peer) != wiring.node_of(rank);
        self.registered.filter(is_remote).map(|terms| terms.message_bytes)
    }

    pub(super) fn with_zero_copy(&self, schedule: Schedule) -> Schedule {
        let Some(Registered { scales, .. }) = self.registered else { return schedule };
        let is_remote = &|peer| self.zero_copy_bytes(peer).is_some();
        ZeroCopyRewriter { rank: self.shape.rank, is_remote, scales }.rewrite(schedule)
    }

    /// The loops of a ring over one channel's `part`.
    pub(super) fn registered_ring_loops(&self, part: Range<u64>, steps: &Arc<[Step]>) -> Vec<Loop> {
        let (ranks, slice_bytes) = (u64::from(self.shape.ranks), self.shape.slot_bytes);
        let chunk_bytes = slice_bytes * u64::from(SLICES_PER_CHUNK);
        let cut = Some(Slicing { grain_bytes: 16 * self.shape.element_bytes, least_bytes: slice_bytes / 32 });
        let sliced = |each: Loop| Loop {
            layout: ChunkLayout { cut, ..each.layout },
            slices: SLICES_PER_CHUNK,
            ..each
        };
        let woven = |stretch: Stretch| {
            woven_loop(stretch, stretch.length.div_ceil(ranks).next_multiple_of(16), steps)
        };
        match self.shape.collective {
            Collective::AllReduce => {
                Stretch::cover(part, ranks * chunk_bytes).into_iter().map(woven).map(sliced).collect()
            }
            Collective::AllGather => {
                self.loops(&Stretch::cover(part, chunk_bytes), steps).into_iter().map(sliced).collect()
            }
            _ => self.loops(&Stretch::cover(part, slice_bytes / NCCL_SLOTS_PER_SLICE), steps),
        }
    }
}
