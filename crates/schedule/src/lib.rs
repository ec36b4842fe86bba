//! Schedules: what one rank does in one launch. Every algorithm and every MSCCL file becomes one.
//! Nothing here touches a device.
//!
//! Start at [`Schedule`]. [`algorithm::Builder`] makes one for a built-in algorithm, and [`msccl::MscclFile`] for a
//! file. [`verify`] proves that all ranks' schedules together are right. [`Schedule::lower`] then fills in the
//! addresses, and gives the [`flat::FlatProgram`] that an executor runs.
//!
//! What a schedule may rely on:
//! - A lane's steps take effect in order. The moves of one step run at once, so they must not conflict.
//! - The k-th message that a rank sends to a peer on a channel is the k-th that the peer receives there,
//!   with the same pieces. Each end of such a connection belongs to one lane.
//! - A message with pieces orders only the data that it carries, because the flagged protocols have no
//!   fence. A message without pieces is a signal: it orders everything that its lane did before.
//!   Two lanes of a rank that touch the same bytes need an [`After`], unless the value that one writes
//!   was computed from the value that the other read.
//! - Different passes, loops and slices touch different bytes, except in scratch whose pass stride is 0,
//!   which is private to a lane.
//! - A message that is a [`ZeroCopyTransfer`] is a signal too, and has the further rules of that module.

mod address_table;
pub mod algorithm;
pub mod flat;
mod group;
pub mod lower;
pub mod msccl;
mod shape;
mod slowdown;
pub mod verify;
mod zero_copy;

use std::sync::Arc;

pub use address_table::{AddressEntry, AddressTable};
pub use shape::{Shape, Stretch};
pub use slowdown::Slowdown;
pub use zero_copy::{MAX_MESSAGE_BYTES, ZeroCopyTransfer};

use collbench_core::collective::Protocol;
use collbench_core::event::Direction;

pub use collbench_core::event::FIFO_SLOTS;
use itertools::Itertools;

/// One rank's part in an operation, or in a group of them.
#[derive(Clone, Debug, Default)]
pub struct Schedule {
    pub lanes: Vec<Lane>,
    pub scratch_bytes: u64,
    /// Whether each lane wants a thread block of its own. Otherwise a channel's lanes share one.
    pub block_per_lane: bool,
    /// The channels that the operation uses. Only transfers between pairs differ from rank to rank.
    pub channels: u32,
    /// What a reader of the timing should know about how it ran, the same on every rank.
    pub note: Option<String>,
}

/// Loops that run one after another, at the same time as the other lanes.
#[derive(Clone, Debug)]
pub struct Lane {
    /// The channel of its connections.
    pub channel: u32,
    /// Lanes with the same copy number work on the same bytes, and may wait for each other.
    pub copy: u32,
    /// Tells apart the lanes of a copy.
    pub role: u32,
    pub loops: Vec<Loop>,
}

/// Steps that are repeated over successive bytes of every chunk.
#[derive(Clone, Debug)]
pub struct Loop {
    /// Which call of a group supplies the buffers and the reduction.
    pub call: usize,
    pub layout: ChunkLayout,
    pub passes: u64,
    /// Each step is cut into this many, which take turns, so that one travels while the next is moved.
    /// It multiplies the messages in flight.
    pub slices: u32,
    pub steps: Arc<[Step]>,
}

/// Where a loop's chunks lie, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct ChunkLayout {
    pub input: Grid,
    pub output: Grid,
    pub scratch: Grid,
    /// The bytes of each chunk that one pass handles.
    pub length: u64,
    /// Clips a ragged pass: laid end to end, the extents of the moves stop after this many bytes.
    pub end: Option<u64>,
    /// Slices each step by its own length, so a step's moves and zero-copy transfers must have one extent. Without
    /// it, all steps are sliced as a full one is.
    pub cut: Option<Slicing>,
}

/// Slices are equal shares that are rounded up to the grain, and no shorter than the least.
#[derive(Clone, Copy, Debug)]
pub struct Slicing {
    pub grain_bytes: u64,
    pub least_bytes: u64,
}

/// The chunks of one buffer. They come in blocks, such as one for each rank.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub base: u64,
    pub chunk_stride: u64,
    pub block_chunks: u32,
    pub block_stride: u64,
    pub pass_stride: u64,
}

/// Waits once, runs its moves, and posts at most one message to each peer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    pub after: Vec<After>,
    /// The peers from which it takes a message.
    pub receives: Vec<u32>,
    /// The peers to which it posts one.
    pub sends: Vec<u32>,
    pub moves: Vec<Move>,
    /// Those of its messages that bypass the FIFO between nodes.
    pub zero_copy_transfers: Vec<ZeroCopyTransfer>,
}

/// A step of another lane of the same copy that must have ended, in the loop of the same index and in the
/// same pass. The two loops have the same passes and slices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct After {
    pub role: u32,
    pub step: u32,
}

/// Reduces its sources, in order, into each of its destinations. One source makes it a copy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Move {
    pub sources: Vec<Source>,
    pub destinations: Vec<Place>,
    /// Its position in a ragged pass, which decides its length. See [`ChunkLayout::end`].
    pub extent: u32,
    /// The result is final, so an integer average is divided here.
    pub divide: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    pub place: Place,
    /// This is untouched input that enters a reduction, so its owner's scalar applies.
    pub scale: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// A chunk of this rank's buffer, or of a peer's input or output if the peer can be addressed.
    Chunk { rank: u32, buffer: BufferKind, index: u32 },
    /// A piece of the message that the step receives from `peer` (as a source) or sends to it.
    Piece { peer: u32, index: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum BufferKind {
    Input,
    Output,
    Scratch,
}

/// A piece that a move takes from a message or puts into one.
struct PieceUse {
    direction: Direction,
    peer: u32,
    index: u32,
    /// That of the move.
    extent: u32,
}

impl BufferKind {
    const ALL: [Self; 3] = [Self::Input, Self::Output, Self::Scratch];
}

impl Lane {
    /// How many slices of steps run before the loop with this index.
    fn turns_before(&self, index: usize) -> u64 {
        let turns = |each: &Loop| each.passes * each.steps.len() as u64 * u64::from(each.slices);
        self.loops[..index].iter().map(turns).sum()
    }
}

impl Loop {
    /// Whether a step of this loop may wait for `step` of `other`. See [`After`].
    fn can_await(&self, other: &Self, step: u32) -> bool {
        (self.passes, self.slices) == (other.passes, other.slices) && (step as usize) < other.steps.len()
    }

    /// The length of a step's slices, of which the last ones may be short or empty.
    fn slice_bytes(&self, step: &Step, protocol: Protocol) -> u64 {
        let share = |bytes: u64| bytes.div_ceil(u64::from(self.slices));
        if let Some(Slicing { grain_bytes, least_bytes }) = self.layout.cut {
            let extent = step.zero_copy_transfers.first().map(|transfer| transfer.extent);
            let extent = extent.or(step.moves.first().map(|each| each.extent)).unwrap_or(0);
            return share(self.layout.move_bytes(extent)).next_multiple_of(grain_bytes).max(least_bytes);
        }
        // Whole frames, and whole cache lines where they are long enough.
        let ((frame, _), share) = (protocol.frame(), share(self.layout.length));
        share.next_multiple_of(if share >= 8 * frame { 8 * frame } else { frame })
    }
}

impl ChunkLayout {
    /// A layout in which all three buffers have the same grid, and nothing is clipped.
    pub fn uniform(grid: Grid, length: u64) -> Self {
        Self { input: grid, output: grid, scratch: grid, length, end: None, cut: None }
    }

    pub fn grid(&self, buffer: BufferKind) -> &Grid {
        match buffer {
            BufferKind::Input => &self.input,
            BufferKind::Output => &self.output,
            BufferKind::Scratch => &self.scratch,
        }
    }

    /// The length of a move with this extent.
    pub fn move_bytes(&self, extent: u32) -> u64 {
        self.end
            .map_or(self.length, |end| end.saturating_sub(u64::from(extent) * self.length).min(self.length))
    }
}

impl Grid {
    /// Evenly spaced chunks.
    pub fn even(base: u64, chunk_stride: u64, pass_stride: u64) -> Self {
        Self { base, chunk_stride, block_chunks: u32::MAX, block_stride: 0, pass_stride }
    }

    /// Where a chunk starts in the first pass.
    pub fn offset(&self, index: u32) -> u64 {
        let (block, chunk) = (index / self.block_chunks, index % self.block_chunks);
        self.base + u64::from(block) * self.block_stride + u64::from(chunk) * self.chunk_stride
    }
}

impl Step {
    /// A step that receives and sends exactly the messages that its moves name.
    pub fn of(moves: Vec<Move>) -> Self {
        let step = Self { moves, ..Self::default() };
        let [receives, sends] = [Direction::Recv, Direction::Send].map(|direction| {
            let pieces = step.pieces().filter(|piece| piece.direction == direction);
            pieces.map(|piece| piece.peer).unique().collect()
        });
        Self { receives, sends, ..step }
    }

    fn peers(&self, direction: Direction) -> &[u32] {
        if direction == Direction::Recv { &self.receives } else { &self.sends }
    }

    /// The direction and the peer of each message, receives first.
    fn messages(&self) -> impl Iterator<Item = (Direction, u32)> {
        let toward = |direction| self.peers(direction).iter().map(move |&peer| (direction, peer));
        toward(Direction::Recv).chain(toward(Direction::Send))
    }

    /// The pieces that its moves name.
    fn pieces(&self) -> impl Iterator<Item = PieceUse> {
        self.moves.iter().flat_map(|each| {
            let sources = each.sources.iter().map(|source| (Direction::Recv, source.place));
            let places = sources.chain(each.destinations.iter().map(|&place| (Direction::Send, place)));
            places.filter_map(|(direction, place)| match place {
                Place::Piece { peer, index } => {
                    Some(PieceUse { direction, peer, index, extent: each.extent })
                }
                Place::Chunk { .. } => None,
            })
        })
    }
}

impl Place {
    /// This place as a source that is read as it is.
    pub fn plain(self) -> Source {
        Source { place: self, scale: false }
    }

    /// This place as a source to which the scalar applies, if the operation has one.
    pub fn scaled(self) -> Source {
        Source { place: self, scale: true }
    }
}
