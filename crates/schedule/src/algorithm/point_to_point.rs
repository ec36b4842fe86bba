//! Transfers between pairs of ranks: send and receive, gather, scatter and all-to-all-v.

use std::collections::BTreeMap;
use std::sync::Arc;

use collbench_core::Result;

use super::{Builder, FREE_PASS_BYTES, handshake, piece, reduce};
use crate::{BufferKind, ChunkLayout, Grid, Loop, Place, Schedule, Shape, Step, Stretch};

/// A transfer is spread over one more channel for each of these.
const MIN_PART_BYTES: u64 = 16 << 10;

/// One rank's transfers. Those with one peer are in the order in which they were posted.
#[derive(Clone, Debug, Default)]
pub struct Transfers {
    /// A send to the rank itself is a copy, and has no receive.
    pub sends: Vec<Transfer>,
    pub receives: Vec<Transfer>,
}

/// Bytes that go from a sender's input to a receiver's output.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub peer: u32,
    /// The call whose input, and whose output on the receiver, the offsets refer to.
    pub call: usize,
    pub input_offset: u64,
    pub output_offset: u64,
    pub bytes: u64,
}

/// A channel's lanes. A send that filled its FIFO would block the receives if they shared a lane.
#[derive(Default)]
struct Lanes {
    sending: Vec<Loop>,
    receiving: Vec<Loop>,
    /// Writes into outputs that this rank can address, its own included.
    writing: Vec<Loop>,
    written_to: Vec<u32>,
    written_by: Vec<u32>,
}

impl Builder<'_> {
    /// The schedule for `transfers`. Of the shape, only the ranks, the protocol and the channels matter.
    pub fn transfers(&self, transfers: &Transfers) -> Result<Schedule> {
        let (rank, ranks) = (self.shape.rank, self.shape.ranks);
        let sends = transfers.sends.iter().map(|send| ((send.peer + ranks - rank) % ranks, true, send));
        let receives =
            transfers.receives.iter().map(|receive| ((rank + ranks - receive.peer) % ranks, false, receive));
        // Every rank takes the distances in the same order, so a send's receive is never behind another.
        let mut ordered: Vec<_> = sends.chain(receives).collect();
        ordered.sort_by_key(|&(distance, ..)| distance);

        // Where a transfer may take only some of the channels, each distance starts on channels of its own.
        let width = self.shape.channels;
        let stride = if (width as usize) < self.channel_pool.len() { width } else { 1 };
        let mut channels: BTreeMap<u32, Lanes> = BTreeMap::new();
        for (distance, sending, transfer) in ordered {
            for (part, index) in
                Shape::parts(transfer.bytes, self.shape.channels, MIN_PART_BYTES).into_iter().zip(0..)
            {
                let lanes = channels.entry(self.channel(distance * stride + index)).or_default();
                let peer = transfer.peer;
                let bypass = peer == rank || self.addresses(peer);
                let most_bytes = match self.zero_copy_bytes(peer) {
                    _ if bypass => FREE_PASS_BYTES,
                    Some(zero_copy_bytes) => zero_copy_bytes,
                    None => self.shape.piece_bytes(1)?,
                };
                let stretches = Stretch::cover(part, most_bytes);
                let loops = |from: Place, to: Place| transfer.loops(stretches, from, to);
                match (sending, bypass) {
                    (true, true) => {
                        lanes.writing.extend(loops(
                            self.input(0),
                            Place::Chunk { rank: peer, buffer: BufferKind::Output, index: 0 },
                        ));
                        lanes.written_to.extend((peer != rank).then_some(peer));
                    }
                    (false, true) => lanes.written_by.push(peer),
                    (true, false) => lanes.sending.extend(loops(self.input(0), piece(peer))),
                    (false, false) => lanes.receiving.extend(loops(piece(peer), self.output(0))),
                }
            }
        }
        let mut schedule = Schedule { channels: channels.len() as u32, ..Schedule::default() };
        for (channel, lanes) in channels {
            schedule.add_channel(channel, lanes.into_roles());
        }
        Ok(self.with_zero_copy(schedule))
    }
}

impl Transfer {
    fn loops(&self, stretches: Vec<Stretch>, from: Place, to: Place) -> Vec<Loop> {
        let steps: Arc<[Step]> = Arc::from([Step::of(vec![reduce([from.plain()], [to])])]);
        let of = |stretch: Stretch| {
            let grid = |base| Grid::even(base + stretch.offset, 0, stretch.length);
            let layout = ChunkLayout::uniform(grid(self.input_offset), stretch.length);
            let layout = ChunkLayout { output: grid(self.output_offset), ..layout };
            Loop { call: self.call, ..stretch.looped(layout, &steps) }
        };
        stretches.into_iter().map(of).collect()
    }
}

impl Lanes {
    fn into_roles(mut self) -> [Vec<Loop>; 3] {
        self.written_to.dedup();
        self.written_by.dedup();
        if !(self.written_to.is_empty() && self.written_by.is_empty()) {
            // An output may be written once its owner has begun, and is complete once its writers say so.
            self.writing.insert(0, handshake(self.written_by.clone(), self.written_to.clone()));
            self.writing.push(handshake(self.written_to, self.written_by));
        }
        [self.sending, self.receiving, self.writing]
    }
}
