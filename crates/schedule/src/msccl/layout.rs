//! Lays a file's steps over the bytes of a call: copies across channels, passes, and the remainder.
//!
//! A block of `count` elements in P chunks has `count / P` elements in each chunk. If r elements are left
//! over, one more loop runs the steps on chunks of one element: the first r chunks of each block are those
//! elements, and the others are padding in scratch. No collective mixes chunks at different positions of a
//! block, so padding never reaches the result.

use std::sync::Arc;

use collbench_core::Result;
use collbench_core::event::Direction;

use super::translate::{LaneSteps, RankSteps};
use crate::algorithm::handshake;
use crate::verify::CellMap;
use crate::{BufferKind, ChunkLayout, Grid, Lane, Loop, Place, Schedule, Shape, Step};

/// A copy with less of each chunk than this costs more in steps than it gains in bandwidth.
const LEAST_COPY_BYTES: u64 = 2 << 10;
/// Scratch chunks start at multiples of this, whatever the chunks of the input do.
pub const SCRATCH_ALIGNMENT_BYTES: u64 = 16;

/// A file's steps under one placement.
#[derive(Debug)]
pub struct FilePlan {
    pub memory: CellMap,
    pub ranks: Vec<RankSteps>,
    /// The channels of one copy.
    pub channels: u32,
    /// The most pieces of a message.
    pub pieces: u32,
    /// The least FIFO depth that completes.
    pub fifo_depth: u32,
}

/// A plan's steps with every plain copy written straight to its receiver.
#[derive(Debug)]
pub struct DirectWrites {
    pub ranks: Vec<RankSteps>,
    /// Whether a lane must first hear that the rank it writes to has begun.
    pub needs_handshake: bool,
}

/// How a block is cut into chunks.
#[derive(Clone, Copy)]
pub struct Chunking {
    pub block_chunks: u32,
    pub block_bytes: u64,
    pub element_bytes: u64,
    pub chunk_bytes: u64,
    /// The elements that follow the last chunk.
    pub remainder: u32,
}

impl Chunking {
    pub fn new(block_chunks: u32, block_bytes: u64, element_bytes: u64) -> Self {
        let (count, chunks) = (block_bytes / element_bytes, u64::from(block_chunks));
        let (chunk_bytes, remainder) = (count / chunks * element_bytes, (count % chunks) as u32);
        Self { block_chunks, block_bytes, element_bytes, chunk_bytes, remainder }
    }

    /// The chunks of input or output, from `offset` bytes into each.
    pub fn main(&self, offset: u64, pass_stride: u64) -> Grid {
        let Self { block_chunks, block_bytes: block_stride, chunk_bytes: chunk_stride, .. } = *self;
        Grid { base: offset, chunk_stride, block_chunks, block_stride, pass_stride }
    }

    /// The elements of the remainder, as chunks.
    pub fn tail(&self) -> Grid {
        let base = self.chunk_bytes * u64::from(self.block_chunks);
        Grid { chunk_stride: self.element_bytes, ..self.main(base, 0) }
    }

    /// Whether a chunk of the tail is an element of the buffer, rather than padding.
    pub fn in_tail(&self, index: u32) -> bool {
        index % self.block_chunks < self.remainder
    }
}

impl FilePlan {
    /// The remainder always takes the FIFO, since its chunks may lie in scratch.
    pub fn schedule(&self, shape: &Shape, direct: Option<&DirectWrites>) -> Result<Schedule> {
        let own = &self.ranks[shape.rank as usize];
        let main = direct.map_or(own, |direct| &direct.ranks[shape.rank as usize]);
        let cut = Chunking::new(self.memory.block_cells, shape.block_bytes, shape.element_bytes);
        let mut parts =
            Shape::parts(cut.chunk_bytes, (shape.channels / self.channels).max(1), LEAST_COPY_BYTES);
        if parts.is_empty() && cut.remainder > 0 {
            parts.push(0..0);
        }
        let scratch_stride = cut.chunk_bytes.next_multiple_of(SCRATCH_ALIGNMENT_BYTES);
        let main_scratch_bytes = scratch_stride * u64::from(own.scratch_chunks);
        let mut lanes = Vec::with_capacity(parts.len() * own.lanes.len());
        for (part, copy) in parts.iter().zip(0..) {
            let stretches = shape.stretches(part.clone(), self.pieces.into(), self.fifo_depth.into())?;
            for lane in &main.lanes {
                let loops = stretches.iter().map(|stretch| {
                    let scratch = Grid::even(stretch.offset, scratch_stride, stretch.length);
                    let user = ChunkLayout::uniform(cut.main(stretch.offset, stretch.length), stretch.length);
                    stretch.looped(ChunkLayout { scratch, ..user }, &lane.steps)
                });
                let channel = copy * self.channels + lane.channel;
                let opening = direct.and_then(|direct| direct.opening(lane));
                let loops = opening.into_iter().chain(loops).collect();
                lanes.push(Lane { channel, copy, role: lane.role, loops });
            }
        }
        let mut scratch_bytes = main_scratch_bytes;
        if cut.remainder > 0 {
            let scratch = Grid::even(main_scratch_bytes, cut.element_bytes, 0);
            // One pass never reuses its scratch, which a stride of 0 would declare private to a lane.
            let scratch = Grid { pass_stride: cut.element_bytes, ..scratch };
            let layout = ChunkLayout { scratch, ..ChunkLayout::uniform(cut.tail(), cut.element_bytes) };
            for (lane, steps) in lanes.iter_mut().zip(&own.lanes) {
                let steps = self.padded(&steps.steps, cut, own.scratch_chunks);
                lane.loops.push(Loop { call: 0, layout, passes: 1, slices: 1, steps });
            }
            let padding_chunks = self.memory.local_cell(shape.rank, BufferKind::Scratch, 0);
            scratch_bytes += u64::from(own.scratch_chunks + padding_chunks) * cut.element_bytes;
        }
        let channels = parts.len().max(1) as u32 * self.channels;
        let note = direct.map(|_| "zero-copy".into());
        Ok(Schedule { lanes, scratch_bytes, block_per_lane: true, channels, note })
    }

    /// `steps` with the chunks beyond the remainder moved to scratch, after the file's own.
    fn padded(&self, steps: &[Step], cut: Chunking, scratch_chunks: u32) -> Arc<[Step]> {
        let mut steps = steps.to_vec();
        for each in steps.iter_mut().flat_map(|step| &mut step.moves) {
            for place in each.sources.iter_mut().map(|source| &mut source.place).chain(&mut each.destinations)
            {
                if let Place::Chunk { rank, buffer, index } = *place
                    && buffer != BufferKind::Scratch
                    && !cut.in_tail(index)
                {
                    let index = scratch_chunks + self.memory.local_cell(rank, buffer, index);
                    *place = Place::Chunk { rank, buffer: BufferKind::Scratch, index };
                }
            }
        }
        steps.into()
    }
}

impl DirectWrites {
    /// The loop with which a lane begins, if it needs a handshake. Every lane gets one, to keep loops level.
    fn opening(&self, lane: &LaneSteps) -> Option<Loop> {
        let signalled = |direction| {
            let signal = |step: &Step| {
                let peer = *step.peers(direction).first()?;
                step.pieces().all(|piece| piece.peer != peer).then_some(peer)
            };
            Vec::from_iter(lane.steps.iter().find_map(signal))
        };
        self.needs_handshake.then(|| handshake(signalled(Direction::Recv), signalled(Direction::Send)))
    }
}
