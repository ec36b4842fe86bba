//! The ports of a lane that is being lowered: the numbers of its messages, and its waits for other lanes.

use std::collections::BTreeMap;

use collbench_core::event::Direction;
use collbench_core::{Error, Result};
use foldhash::{HashMap, HashMapExt};
use smallvec::{SmallVec, smallvec};

use super::{EndAddresses, Link, Lowering, Slice};
use crate::flat::{Awaited, ITEM_WAIT_LANE, Item, LAUNCH_TICKS, MAX_PORTS, Numbered, OWN_PORT, Port};
use crate::{After, Lane};

/// Enough for all pairs of 8 ranks.
const USUAL_PORTS: usize = 16;

pub(super) struct LaneLowering<'a> {
    pub lowering: &'a Lowering<'a>,
    pub lane: &'a Lane,
    index: usize,
    /// A connection's `advance` counts its messages in the loops so far.
    pub ports: SmallVec<[Port; USUAL_PORTS]>,
    port_of: HashMap<Awaited, u16>,
    /// Each port's messages in the pass so far.
    pub in_pass: SmallVec<[u32; USUAL_PORTS]>,
    /// Whether the lane has done anything since its last system fence that a signal must order.
    pub unfenced: bool,
    /// The ends that carry zero-copy transfers, by port.
    pub zero_copy_ends: BTreeMap<u16, (Direction, EndAddresses)>,
}

impl<'a> LaneLowering<'a> {
    pub(super) fn new(lowering: &'a Lowering, index: usize) -> Self {
        let own =
            Port { count_address: lowering.lane_state(index).0, advance: LAUNCH_TICKS, ..Port::default() };
        Self {
            lowering,
            lane: &lowering.lanes[index],
            index,
            ports: smallvec![Port::default(), own],
            port_of: HashMap::with_capacity(USUAL_PORTS),
            in_pass: smallvec![0; 2],
            unfenced: false,
            zero_copy_ends: BTreeMap::new(),
        }
    }

    /// Takes the next number on the connection with `peer`.
    pub(super) fn next_message(
        &mut self,
        direction: Direction,
        peer: u32,
    ) -> Result<(Numbered, EndAddresses)> {
        let channel = self.lane.channel;
        let end = *self.lowering.bindings.ends.get(&Link { direction, peer, channel }).ok_or_else(|| {
            Error::Failed(format!("no connection to {direction} with rank {peer} on channel {channel}"))
        })?;
        let port = match direction {
            Direction::Recv => self.port(Awaited::Data { peer, channel }, end.count, end.tail)?,
            Direction::Send => self.port(Awaited::Credit { peer, channel }, end.count, end.head)?,
        };
        let at = usize::from(port);
        let first = self.ports[at].advance + u64::from(self.in_pass[at]);
        self.in_pass[at] += 1;
        Ok((Numbered { port, peer, first, per_pass: 0 }, end))
    }

    /// The wait for another lane's step, in the same slice.
    pub(super) fn wait_for_lane(&mut self, after: After, slice: &Slice) -> Result<Item> {
        let lowering = self.lowering;
        let is_paired = |&&index: &&usize| {
            lowering.lanes[index]
                .loops
                .get(slice.at)
                .is_some_and(|other| slice.each.can_await(other, after.step))
        };
        let Some(&other) = lowering.index_of.get(&(self.lane.copy, after.role)).filter(is_paired) else {
            let (own, other) = (self.lane.role, after.role);
            return Err(Error::Failed(format!("lane {own} waits for a step that lane {other} lacks")));
        };
        // All lanes have had the same number of launches, so this lane's own count serves as the other's.
        let (count, progress) = (lowering.lane_state(self.index).0, lowering.lane_state(other).1);
        let port = self.port(Awaited::Lane { role: after.role }, count, progress)?;
        let reached = progress_item(&lowering.lanes[other], slice.at, after.step, slice.number);
        Ok(Item { address: progress, port, kind: ITEM_WAIT_LANE, ..reached })
    }

    /// The post of this lane's progress, if another lane waits for this step.
    pub(super) fn progress_post(&self, slice: &Slice) -> Option<Item> {
        self.lowering.awaited.contains(&(self.lane.copy, self.lane.role, slice.at, slice.step)).then(|| {
            Item {
                address: self.lowering.lane_state(self.index).1,
                port: OWN_PORT,
                ..progress_item(self.lane, slice.at, slice.step, slice.number)
            }
        })
    }

    fn port(&mut self, awaited: Awaited, count_address: u64, poll_address: u64) -> Result<u16> {
        if self.ports.len() == MAX_PORTS {
            return Err(Error::Unsupported(format!("a lane has more than {MAX_PORTS} connections")));
        }
        Ok(*self.port_of.entry(awaited).or_insert_with(|| {
            self.ports.push(Port { count_address, poll_address, advance: 0, stall_code: awaited.code() });
            self.in_pass.push(0);
            self.ports.len() as u16 - 1
        }))
    }
}

/// The value of a lane's progress counter once a slice of a step has ended.
fn progress_item(lane: &Lane, at: usize, step: u32, slice: u32) -> Item {
    let each = &lane.loops[at];
    let first = lane.turns_before(at) + u64::from(step * each.slices + slice) + 1;
    Item { first, per_pass: each.steps.len() as u32 * each.slices, ..Item::default() }
}
