//! Flat programs: schedules with every address worked out. Both executors run them as they are.
//!
//! A step is a run of items. An item becomes a word from nothing but the pass number and the count that its
//! port had at launch, so that a launch needs no argument that changes and a CUDA graph can replay it.
//! A relocatable program also takes its buffers' addresses from a table that comes with each launch.
//! `kernels/program.cuh` mirrors the `repr(C)` types.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use collbench_core::collective::{DataType, Protocol, ReduceOp};
use collbench_core::event::Operands;
use smallvec::SmallVec;

use super::FIFO_SLOTS;

/// The steps that a lane may have under way at once.
pub const QUEUE_DEPTH: usize = 8;

/// An address's bits from here up hold a port, and then the tags.
pub const PORT_SHIFT: u32 = 50;
pub const MAX_PORTS: usize = 4096;
/// On an operand, a message with flags. On a post, an LL slot to zero if its flags are due to come round.
pub const TAG_FLAGGED: u64 = 1 << 63;
/// On a source: multiply by the word's value, which is the scalar repeated to fill 8 bytes.
pub const TAG_SCALED: u64 = 1 << 62;

/// The length of a launch's table of addresses. Its first is 0, for the items whose own address is whole.
pub const LAUNCH_ADDRESSES: usize = 64;

/// The port of items that count nothing.
pub const NO_PORT: u16 = 0;
/// The port of the lane's own progress. Its count grows by `LAUNCH_TICKS` with every launch.
pub const OWN_PORT: u16 = 1;
pub const LAUNCH_TICKS: u64 = 1 << 32;

/// The address moves with the pass.
pub const ITEM_PLAIN: u8 = 0;
/// The address moves with the message's slot.
pub const ITEM_SLOT: u8 = 1;
/// Tells a proxy a message's number and size, in the word for its slot.
pub const ITEM_NOTICE: u8 = 2;
pub const ITEM_WAIT_LANE: u8 = 3;
pub const ITEM_WAIT_DATA: u8 = 4;
pub const ITEM_WAIT_CREDIT: u8 = 5;

/// What a step's posts must be ordered after the lane's writes for: nobody, other lanes, or other ranks.
pub const FENCE_NONE: u16 = 0;
pub const FENCE_DEVICE: u16 = 1;
pub const FENCE_SYSTEM: u16 = 2;

/// The forms of a move, for each of which the GPU has code of its own. All but the first have a length and
/// addresses that are multiples of 16. A copy has one source and a pair two, and only the last may be flagged.
pub const FORM_RAGGED: u16 = 0;
pub const FORM_ALIGNED: u16 = 1;
pub const FORM_COPY: u16 = 2;
pub const FORM_COPY_FLAGGED: u16 = 3;
pub const FORM_PAIR: u16 = 4;
pub const FORM_PAIR_FLAGGED: u16 = 5;

/// One rank's launch.
#[derive(Debug)]
pub struct FlatProgram {
    pub lanes: Vec<FlatLane>,
    pub wire: Wire,
    pub ranks: u32,
    /// What `MoveHead::reduction` indexes.
    pub reductions: Vec<Reduction>,
    pub block_per_lane: bool,
}

/// How messages look in a FIFO.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wire {
    pub protocol: Protocol,
    pub slot_bytes: u64,
    /// LL's flags are message numbers under this mask.
    pub flag_mask: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reduction {
    pub dtype: DataType,
    pub op: ReduceOp,
}

#[derive(Debug)]
pub struct FlatLane {
    pub channel: u32,
    pub ports: Vec<Port>,
    pub loops: Vec<FlatLoop>,
}

#[derive(Debug)]
pub struct FlatLoop {
    pub passes: u32,
    pub items: Vec<Item>,
    pub steps: Vec<FlatStep>,
}

/// Where a step's items are, and what a trace says about it.
#[derive(Clone, Debug, Default)]
pub struct FlatStep {
    pub items: Range<usize>,
    pub bytes: u64,
    pub moves: u16,
    pub receives: SmallVec<[Numbered; 3]>,
    pub sends: SmallVec<[Numbered; 3]>,
    pub operands: Operands,
}

/// A message, by its number within the launch.
#[derive(Clone, Copy, Debug)]
pub struct Numbered {
    pub port: u16,
    pub peer: u32,
    pub first: u64,
    pub per_pass: u32,
}

/// A count that outlives the launch, and the counter that is polled against it. Absent addresses are 0.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Port {
    pub count_address: u64,
    pub poll_address: u64,
    /// What the launch adds to the count.
    pub advance: u64,
    /// An [`Awaited`], for a lane to report if it gives up on this port.
    pub stall_code: u64,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Item {
    pub address: u64,
    pub first: u64,
    pub stride: u32,
    pub per_pass: u32,
    /// In a notice, the message's size.
    pub extra: u32,
    pub port: u16,
    pub kind: u8,
    /// The entry of the launch's table that is added to the address.
    pub base: u8,
}

/// An operand, a post or a wait, as of one pass of one launch.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Word {
    pub tagged: u64,
    pub value: u64,
}

/// The first word of a step. Its moves follow, then its posts, then its waits.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct StepHead {
    pub words: u16,
    pub moves: u16,
    pub first_post: u16,
    pub posts: u16,
    /// The step this many back must have moved its data before this one starts. 0 is none.
    pub lag: u32,
    pub fence: u16,
    /// How much longer a planted slowdown makes it take.
    pub extra_percent: u16,
}

/// The first word of a move. Its sources follow, then its destinations.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct MoveHead {
    pub bytes: u32,
    pub sources: u16,
    pub destinations: u16,
    /// One of the `FORM` constants.
    pub form: u16,
    pub divide: u16,
    pub reduction: u32,
}

/// What a lane was polling for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Awaited {
    Data { peer: u32, channel: u32 },
    Credit { peer: u32, channel: u32 },
    Lane { role: u32 },
}

impl Item {
    /// An item that resolves to `head` itself.
    pub fn literal(head: impl Pod) -> Self {
        let Word { tagged, value } = bytemuck::cast(head);
        Self { address: tagged, first: value, ..Self::default() }
    }

    /// The head that [`Item::literal`] stored.
    pub fn head<T: Pod>(&self) -> T {
        bytemuck::cast(Word { tagged: self.address, value: self.first })
    }

    /// The word for `pass`, given the count that the item's port had at launch, and the launch's addresses.
    pub fn resolve(&self, count: u64, pass: u32, addresses: &[u64]) -> Word {
        let number = count.wrapping_add(self.first).wrapping_add(u64::from(pass) * u64::from(self.per_pass));
        let position = if self.kind == ITEM_PLAIN { u64::from(pass) } else { number % FIFO_SLOTS };
        Word {
            tagged: addresses[usize::from(self.base)] + self.address + position * u64::from(self.stride),
            value: if self.kind == ITEM_NOTICE { number << 32 | u64::from(self.extra) } else { number },
        }
    }
}

impl Word {
    pub fn address(&self) -> u64 {
        self.tagged & ((1 << PORT_SHIFT) - 1)
    }

    pub fn port(&self) -> u16 {
        ((self.tagged >> PORT_SHIFT) % MAX_PORTS as u64) as u16
    }

    pub fn flagged(&self) -> bool {
        self.tagged & TAG_FLAGGED != 0
    }

    pub fn scaled(&self) -> bool {
        self.tagged & TAG_SCALED != 0
    }
}

impl Wire {
    /// LL's flag for a message. The top bit keeps it apart from a zeroed slot.
    pub fn ll_flag(&self, number: u64) -> u32 {
        number as u32 & self.flag_mask | 1 << 31
    }

    /// Whether an LL slot must be zeroed after this message. That happens to each slot once in every
    /// period of the flags, so that no flag is ever old enough to match again.
    pub fn cleans_after(&self, number: u64) -> bool {
        self.protocol == Protocol::Ll && number & u64::from(self.flag_mask) < FIFO_SLOTS
    }
}

impl Reduction {
    pub fn divides(self) -> bool {
        self.op == ReduceOp::Avg && self.dtype.is_integer()
    }
}

impl FlatLane {
    /// The steps that one launch runs.
    pub fn step_count(&self) -> u64 {
        self.loops.iter().map(|each| u64::from(each.passes) * each.steps.len() as u64).sum()
    }

    /// Each step that one launch runs, with its pass.
    pub fn steps(&self) -> impl Iterator<Item = (&FlatStep, u32)> {
        self.loops.iter().flat_map(|each| {
            (0..each.passes).flat_map(|pass| each.steps.iter().map(move |step| (step, pass)))
        })
    }
}

impl Awaited {
    /// Never 0, which stands for no report.
    pub fn code(self) -> u64 {
        let (kind, high, low) = match self {
            Self::Data { peer, channel } => (1, channel, peer),
            Self::Credit { peer, channel } => (2, channel, peer),
            Self::Lane { role } => (3, 0, role),
        };
        kind << 56 | u64::from(high) << 32 | u64::from(low)
    }

    pub fn from_code(code: u64) -> Option<Self> {
        let (channel, low) = ((code >> 32) as u32 & 0xff_ffff, code as u32);
        match code >> 56 {
            1 => Some(Self::Data { peer: low, channel }),
            2 => Some(Self::Credit { peer: low, channel }),
            3 => Some(Self::Lane { role: low }),
            _ => None,
        }
    }
}
