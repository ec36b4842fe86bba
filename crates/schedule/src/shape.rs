//! What an algorithm is told about a call, and the rules that cut its bytes into channels and passes.

use std::ops::Range;
use std::sync::Arc;

use collbench_core::collective::{Collective, Placement, Protocol};
use collbench_core::{Error, Result};

use super::{ChunkLayout, FIFO_SLOTS, Loop, Step};

/// A slice shorter than this spends more on its handshake than overlapping gains.
const MIN_SLICE_BYTES: u64 = 32 << 10;
const MAX_SLICES: u64 = 4;

/// One call as one rank sees it. Only `rank` differs between ranks.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub collective: Collective,
    pub rank: u32,
    pub ranks: u32,
    pub root: u32,
    /// The API's element count, in bytes.
    pub block_bytes: u64,
    pub element_bytes: u64,
    /// `In` if the call is in place on any rank.
    pub placement: Placement,
    pub protocol: Protocol,
    /// The most channels to use.
    pub channels: u32,
    /// The size of a FIFO slot, flags included.
    pub slot_bytes: u64,
}

/// Equal passes over consecutive bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stretch {
    pub offset: u64,
    pub length: u64,
    pub passes: u64,
    pub slices: u32,
}

impl Shape {
    /// Cuts `0..bytes` into nearly equal parts: `most` of them, or fewer so that each has `least_bytes`.
    /// No part is empty, and each starts at a multiple of 16 bytes.
    pub fn parts(bytes: u64, most: u32, least_bytes: u64) -> Vec<Range<u64>> {
        let grain = if bytes >= 4096 * u64::from(most) { 128 } else { 16 };
        let grains = bytes.div_ceil(grain);
        let parts = (bytes / least_bytes.max(1)).clamp(1, u64::from(most)).min(grains);
        let edge = |part: u64| (grains * part / parts * grain).min(bytes);
        (0..parts).map(|part| edge(part)..edge(part + 1)).collect()
    }

    /// The longest piece of which `pieces` fit in one message.
    pub fn piece_bytes(&self, pieces: u64) -> Result<u64> {
        let (payload, wire) = self.protocol.frame();
        let frames = self.slot_bytes / wire / pieces.max(1);
        // Eight frames are a whole number of cache lines under every protocol.
        match if frames >= 8 { frames / 8 * 8 } else { frames } {
            0 => Err(Error::Unsupported(format!(
                "a message of {pieces} pieces does not fit a FIFO slot of {} bytes",
                self.slot_bytes
            ))),
            frames => Ok(frames * payload),
        }
    }

    /// Covers `part` with passes whose messages fit: full ones, and then a shorter one for the rest.
    ///
    /// `pieces` is the most that a message has, and `slots_needed` the least FIFO depth at which the steps
    /// complete. Passes are sliced as far as the remaining depth allows.
    pub fn stretches(&self, part: Range<u64>, pieces: u64, slots_needed: u64) -> Result<Vec<Stretch>> {
        let sliced = |stretch: Stretch| {
            Ok(Stretch { slices: self.slices(stretch.length, pieces, slots_needed)?, ..stretch })
        };
        Stretch::cover(part, self.pass_bytes(pieces, slots_needed)?).into_iter().map(sliced).collect()
    }

    /// The most of each chunk that one sliced pass can handle.
    pub fn pass_bytes(&self, pieces: u64, slots_needed: u64) -> Result<u64> {
        Ok(self.piece_bytes(pieces)? * most_slices(slots_needed))
    }

    /// How many slices suit a pass of `length`.
    pub fn slices(&self, length: u64, pieces: u64, slots_needed: u64) -> Result<u32> {
        // The flagged protocols pipeline line by line, so they gain nothing from extra slices.
        let wanted = if self.protocol == Protocol::Simple { length / MIN_SLICE_BYTES } else { 1 };
        Ok(wanted.min(most_slices(slots_needed)).max(length.div_ceil(self.piece_bytes(pieces)?)) as u32)
    }
}

fn most_slices(slots_needed: u64) -> u64 {
    (FIFO_SLOTS / slots_needed.max(1)).clamp(1, MAX_SLICES)
}

impl Stretch {
    /// The loop that runs `steps` in these passes, for a group's first call.
    pub fn looped(&self, layout: ChunkLayout, steps: &Arc<[Step]>) -> Loop {
        Loop { call: 0, layout, passes: self.passes, slices: self.slices, steps: steps.clone() }
    }

    /// Covers `part` with unsliced passes of `length`, and a shorter one for the rest.
    pub fn cover(part: Range<u64>, length: u64) -> Vec<Self> {
        let (passes, rest) = ((part.end - part.start) / length, (part.end - part.start) % length);
        let full = Self { offset: part.start, length, passes, slices: 1 };
        let last = Self { offset: part.end - rest, length: rest, passes: 1, slices: 1 };
        [full, last].into_iter().filter(|stretch| stretch.length * stretch.passes > 0).collect()
    }
}
