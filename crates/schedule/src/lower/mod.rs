//! The one lowering, from a schedule and the addresses of its buffers and connections to a flat program.

mod lane;
mod ports;
mod step;

use std::collections::BTreeMap;

use collbench_core::Result;
use collbench_core::collective::{DataType, ReduceOp};
use collbench_core::event::Direction;
use foldhash::{HashMap, HashSet};
use itertools::Itertools;

use super::flat::{FlatProgram, Reduction, Wire};
use super::{Lane, Loop, Schedule};

/// The room that each lane needs for its launch count and its progress counter.
pub const LANE_STATE_BYTES: u64 = 256;

/// One end of a connection, as its rank names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Link {
    pub direction: Direction,
    pub peer: u32,
    pub channel: u32,
}

/// Where the executor finds one end of a connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct EndAddresses {
    /// `None` if the connection carries only signals.
    pub slots: Option<u64>,
    /// The messages that this end has been launched for.
    pub count: u64,
    /// The last message published. Toward a proxy, a notice for each slot instead.
    pub tail: u64,
    /// The last message released.
    pub head: u64,
    /// The last zero-copy transfer that a proxy may put into the receiver's buffers.
    pub clear_to_send: u64,
    pub proxied: bool,
}

/// Where a buffer starts: `offset` bytes after an entry of the launch's table. Entry 0 is always 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub base: u8,
    pub offset: u64,
}

/// The buffers and the arithmetic of one call. Lists are indexed by rank.
#[derive(Clone, Debug, Default)]
pub struct CallAddresses {
    pub inputs: Vec<Option<Address>>,
    pub outputs: Vec<Option<Address>>,
    /// Each rank's scalar, repeated to fill 8 bytes. Empty if the operation scales nothing.
    pub scalars: Vec<u64>,
    pub reduction: Option<Reduction>,
}

/// Everything that a schedule leaves open.
pub struct Bindings<'a> {
    pub rank: u32,
    pub ranks: u32,
    pub wire: Wire,
    pub calls: &'a [CallAddresses],
    pub ends: &'a HashMap<Link, EndAddresses>,
    pub scratch: u64,
    /// Zeroed memory of this program's own, `LANE_STATE_BYTES` for each lane.
    pub lane_state: u64,
}

impl Schedule {
    /// The connection ends that it uses, each with whether any of its messages has pieces.
    pub fn links(&self) -> BTreeMap<Link, bool> {
        let mut links = BTreeMap::new();
        for lane in &self.lanes {
            let link = |direction, peer| Link { direction, peer, channel: lane.channel };
            for step in lane.loops.iter().flat_map(|each| each.steps.iter()) {
                for (direction, peer) in step.messages() {
                    links.entry(link(direction, peer)).or_insert(false);
                }
                links.extend(step.pieces().map(|piece| (link(piece.direction, piece.peer), true)));
            }
        }
        links
    }

    pub fn lower(&self, bindings: &Bindings) -> Result<FlatProgram> {
        let reductions = reductions_of(bindings.calls);
        let lowering = Lowering::new(&self.lanes, bindings, &reductions);
        let mut lanes =
            (0..self.lanes.len()).map(|index| lowering.lane(index)).collect::<Result<Vec<_>>>()?;
        lanes.retain(|lane| !lane.loops.is_empty());
        let (wire, ranks) = (bindings.wire, bindings.ranks);
        Ok(FlatProgram { lanes, wire, ranks, reductions, block_per_lane: self.block_per_lane })
    }
}

/// The reductions that a kernel for these calls must have.
pub fn reductions_of(calls: &[CallAddresses]) -> Vec<Reduction> {
    let reductions = calls.iter().filter_map(|call| call.reduction).unique().collect_vec();
    // Copies never combine, so they can share the commonest kernel.
    if reductions.is_empty() {
        vec![Reduction { dtype: DataType::F32, op: ReduceOp::Sum }]
    } else {
        reductions
    }
}

/// What the lanes of one schedule need to know about each other.
struct Lowering<'a> {
    lanes: &'a [Lane],
    bindings: &'a Bindings<'a>,
    reductions: &'a [Reduction],
    /// A lane's index, by copy and role.
    index_of: HashMap<(u32, u32), usize>,
    /// The steps that another lane waits for, by copy, role, loop and step.
    awaited: HashSet<(u32, u32, usize, u32)>,
}

/// One slice of one step.
struct Slice<'a> {
    each: &'a Loop,
    /// The loop's index in its lane.
    at: usize,
    step: u32,
    number: u32,
    most_bytes: u64,
}

impl<'a> Lowering<'a> {
    fn new(lanes: &'a [Lane], bindings: &'a Bindings, reductions: &'a [Reduction]) -> Self {
        let index_of =
            lanes.iter().enumerate().map(|(index, lane)| ((lane.copy, lane.role), index)).collect();
        let mut awaited = HashSet::default();
        for lane in lanes {
            for (index, each) in lane.loops.iter().enumerate() {
                let afters = each.steps.iter().flat_map(|step| &step.after);
                awaited.extend(afters.map(|after| (lane.copy, after.role, index, after.step)));
            }
        }
        Self { lanes, bindings, reductions, index_of, awaited }
    }

    /// The addresses of a lane's launch count and progress counter.
    fn lane_state(&self, index: usize) -> (u64, u64) {
        let count = self.bindings.lane_state + index as u64 * LANE_STATE_BYTES;
        (count, count + LANE_STATE_BYTES / 2)
    }
}
