//! The built-in algorithms. Each is a function from a call and the wiring to one rank's schedule.

mod collnet;
mod direct;
mod pat;
mod point_to_point;
mod registered;
#[cfg(test)]
mod registered_tests;
mod ring;
mod tree;

use std::ops::Range;
use std::sync::Arc;

pub use direct::is_one_shot;
pub use point_to_point::{Transfer, Transfers};
pub use registered::{NCCL_SLOTS_PER_SLICE, Registered};

use collbench_core::collective::{Algorithm, Protocol};
use collbench_core::{Error, Result};
use collbench_topology::Channels;

use super::{BufferKind, ChunkLayout, Grid, Lane, Loop, Move, Place, Schedule, Shape, Source, Step, Stretch};

/// A channel is dropped unless it gets this much of each chunk.
const MIN_CHUNK_BYTES: u64 = 2 << 10;
/// From this size, writing into a peer's output saves more than the handshake before it costs.
pub const MIN_BYPASS_BYTES: u64 = 64 << 10;
/// The length of a pass that no FIFO limits. It sets how finely a trace sees the operation.
const FREE_PASS_BYTES: u64 = 256 << 10;

/// Builds the schedule of `shape.rank`. Rank `shape.ranks` is the CollNet switch.
pub struct Builder<'a> {
    pub shape: Shape,
    /// Each channel's ring and tree.
    pub channels: &'a Channels,
    /// Whether the ranks of a node may read and write each other's buffers.
    pub zero_copy: bool,
    /// Sends the messages between nodes without copies. It is for calls that do not [need
    /// slots](Algorithm::needs_slots).
    pub registered: Option<Registered>,
    /// The call's channels are `shape.channels` of these, from the `first_channel`-th on and round again.
    pub channel_pool: Range<u32>,
    pub first_channel: u32,
}

impl<'a> Builder<'a> {
    /// A builder for a call that has the channels to itself.
    pub fn new(shape: Shape, channels: &'a Channels, zero_copy: bool) -> Self {
        Self {
            shape,
            channels,
            zero_copy,
            registered: None,
            channel_pool: 0..shape.channels,
            first_channel: 0,
        }
    }

    /// The schedule of any collective but the point-to-point ones, which take [`Builder::transfers`].
    pub fn build(&self, algorithm: Algorithm) -> Result<Schedule> {
        let Shape { collective, protocol, ranks, .. } = self.shape;
        if let Some(reason) =
            algorithm.refusal(collective, Some(protocol), self.channels.wiring.nodes().len() as u32)
        {
            return Err(Error::Unsupported(reason));
        }
        let schedule = match algorithm {
            _ if ranks == 1 => self.alone(),
            Algorithm::Ring => self.ring(),
            Algorithm::Tree => self.tree(),
            Algorithm::Pat => self.pat(),
            Algorithm::CollNetDirect => self.collnet_direct(),
            Algorithm::CollNetChain => self.collnet_chain(),
            Algorithm::Direct => self.direct(),
            Algorithm::Nvls | Algorithm::NvlsTree => unreachable!("{algorithm} has been refused"),
        };
        Ok(self.with_zero_copy(schedule?))
    }

    /// With one rank, every collective is a copy, scaled if the operation scales.
    fn alone(&self) -> Result<Schedule> {
        let steps =
            Arc::from([Step::of(vec![reduce([self.input(0).scaled()], [self.output(0)]).dividing()])]);
        self.by_channel(MIN_CHUNK_BYTES, |_, part| {
            Ok(vec![self.loops(&Stretch::cover(part, FREE_PASS_BYTES), &steps)])
        })
    }

    /// Gives each channel a part of the block, and asks `lanes` for that channel's lanes, in role order.
    fn by_channel(
        &self,
        least_bytes: u64,
        mut lanes: impl FnMut(u32, Range<u64>) -> Result<Vec<Vec<Loop>>>,
    ) -> Result<Schedule> {
        let mut schedule = Schedule::default();
        for part in Shape::parts(self.shape.block_bytes, self.shape.channels, least_bytes) {
            let channel = self.channel(schedule.channels);
            schedule.add_channel(channel, lanes(channel, part)?);
            schedule.channels += 1;
        }
        Ok(schedule)
    }

    fn channel(&self, index: u32) -> u32 {
        self.channel_pool.start + (self.first_channel + index) % self.channel_pool.len() as u32
    }

    /// Whether this rank and `peer` bypass the FIFO. Flags cannot be written into a user's buffer.
    fn addresses(&self, peer: u32) -> bool {
        let node = |rank| (rank < self.shape.ranks).then(|| self.channels.wiring.node_of(rank));
        self.zero_copy && self.shape.protocol == Protocol::Simple && node(peer) == node(self.shape.rank)
    }

    /// Loops in which chunk `k` is a stretch of block `k`.
    fn loops(&self, stretches: &[Stretch], steps: &Arc<[Step]>) -> Vec<Loop> {
        let of = |stretch: &Stretch| {
            let grid = Grid::even(stretch.offset, self.shape.block_bytes, stretch.length);
            stretch.looped(ChunkLayout::uniform(grid, stretch.length), steps)
        };
        stretches.iter().map(of).collect()
    }

    /// Loops whose every pass cuts the next bytes of `part` into `chunks` chunks of at most `most_bytes`.
    /// The last pass shares out what is left, so its last chunks may be short or empty.
    fn woven_loops(&self, part: Range<u64>, chunks: u32, most_bytes: u64, steps: &Arc<[Step]>) -> Vec<Loop> {
        let chunks = u64::from(chunks);
        let of = |stretch: Stretch| {
            let share = stretch.length.div_ceil(chunks);
            let share = share.next_multiple_of(if share > 1024 { 128 } else { 16 });
            woven_loop(stretch, share.min(most_bytes), steps)
        };
        Stretch::cover(part, chunks * most_bytes).into_iter().map(of).collect()
    }

    /// Woven loops whose chunks travel as messages, of which the steps need two in flight.
    fn sliced_woven_loops(&self, part: Range<u64>, chunks: u32, steps: &Arc<[Step]>) -> Result<Vec<Loop>> {
        let mut loops = self.woven_loops(part, chunks, self.shape.pass_bytes(1, 2)?, steps);
        for each in &mut loops {
            each.slices = self.shape.slices(each.layout.length, 1, 2)?;
        }
        Ok(loops)
    }

    /// Stretches for data that flows down `hops` links, short enough that the links work at the same time.
    fn pipelined(&self, part: Range<u64>, hops: u32) -> Result<Vec<Stretch>> {
        const MIN_MESSAGE_BYTES: u64 = 32 << 10;
        let most_bytes = self.shape.piece_bytes(1)?;
        let wanted = match self.shape.protocol {
            Protocol::Simple => ((part.end - part.start) / u64::from(hops.max(1))).max(MIN_MESSAGE_BYTES),
            // Flagged lines move on as they arrive, whatever the message's length.
            _ => most_bytes,
        };
        Ok(Stretch::cover(part, wanted.next_multiple_of(512).min(most_bytes)))
    }

    fn input(&self, index: u32) -> Place {
        Place::Chunk { rank: self.shape.rank, buffer: BufferKind::Input, index }
    }

    fn output(&self, index: u32) -> Place {
        Place::Chunk { rank: self.shape.rank, buffer: BufferKind::Output, index }
    }

    /// A step that spreads a finished chunk: from `from`, or else reduced from `sources`, into the output and
    /// on to `to`. Over a link for which `bypass` holds, the chunk lands in the output and a signal follows.
    fn spread(&self, index: u32, origin: ChunkOrigin, to: &[u32], bypass: impl Fn(u32) -> bool) -> Step {
        let (sources, written_by) = match origin {
            ChunkOrigin::Peer(peer) if bypass(peer) => (vec![self.output(index).plain()], Some(peer)),
            ChunkOrigin::Peer(peer) => (vec![piece(peer).plain()], None),
            ChunkOrigin::Local(sources) => (sources, None),
        };
        let target = |&peer: &u32| match bypass(peer) {
            true => Place::Chunk { rank: peer, buffer: BufferKind::Output, index },
            false => piece(peer),
        };
        let destinations = to.iter().map(target).chain(written_by.is_none().then(|| self.output(index)));
        let divide = sources.len() > 1;
        let mut step = Step::of(vec![Move { divide, ..reduce(sources, destinations).of_extent(index) }]);
        step.moves.retain(|each| !each.destinations.is_empty());
        step.receives.extend(written_by);
        step.sends = to.to_vec();
        step
    }
}

/// Where a finished chunk comes from.
enum ChunkOrigin {
    Peer(u32),
    Local(Vec<Source>),
}

/// The only piece of a message to or from `peer`.
fn piece(peer: u32) -> Place {
    Place::Piece { peer, index: 0 }
}

fn reduce(sources: impl IntoIterator<Item = Source>, destinations: impl IntoIterator<Item = Place>) -> Move {
    let (sources, destinations) = (sources.into_iter().collect(), destinations.into_iter().collect());
    Move { sources, destinations, extent: 0, divide: false }
}

impl Schedule {
    /// Adds a lane for each of a channel's roles that has any loop.
    fn add_channel(&mut self, channel: u32, roles: impl IntoIterator<Item = Vec<Loop>>) {
        let roles = roles.into_iter().zip(0..).filter(|(loops, _)| !loops.is_empty());
        self.lanes.extend(roles.map(|(loops, role)| Lane { channel, copy: channel, role, loops }));
    }
}

/// A loop that cuts each pass of `stretch` into consecutive chunks, of which the last may be short or empty.
fn woven_loop(stretch: Stretch, chunk_bytes: u64, steps: &Arc<[Step]>) -> Loop {
    let layout = ChunkLayout::uniform(Grid::even(stretch.offset, chunk_bytes, stretch.length), chunk_bytes);
    stretch.looped(ChunkLayout { end: Some(stretch.length), ..layout }, steps)
}

/// Signals `sends`, and then waits for a signal from each of `receives`.
pub fn handshake(sends: Vec<u32>, receives: Vec<u32>) -> Loop {
    let steps = Arc::from([Step { sends, ..Step::default() }, Step { receives, ..Step::default() }]);
    Loop { call: 0, layout: ChunkLayout::uniform(Grid::even(0, 0, 0), 0), passes: 1, slices: 1, steps }
}

impl Move {
    fn of_extent(self, extent: u32) -> Self {
        Self { extent, ..self }
    }

    fn dividing(self) -> Self {
        Self { divide: true, ..self }
    }
}
