//! Lowers one lane: its ports, and its loops with their slices, message numbers and overlaps.

use std::collections::{BTreeMap, HashMap};

use collbench_core::event::Direction;
use collbench_core::{Error, Result};

use super::step::{Draft, Slice};
use super::{EndAddresses, Link, Lowering};
use crate::flat::{
    Awaited, FlatLane, FlatLoop, FlatStep, ITEM_WAIT_CREDIT, ITEM_WAIT_LANE, Item, LAUNCH_TICKS, MAX_PORTS,
    Numbered, OWN_PORT, Port, QUEUE_DEPTH,
};
use crate::{After, Lane};

pub(super) struct LaneLowering<'a> {
    pub lowering: &'a Lowering<'a>,
    pub lane: &'a Lane,
    index: usize,
    /// A connection's `advance` counts its messages in the loops so far.
    ports: Vec<Port>,
    port_of: HashMap<Awaited, u16>,
    /// Each port's messages in the pass so far.
    in_pass: Vec<u32>,
    /// Whether the lane has done anything since its last system fence that a signal must order.
    pub unfenced: bool,
    /// The ends that carry zero-copy transfers, by port.
    pub zero_copy_ends: BTreeMap<u16, (Direction, EndAddresses)>,
}

impl Lowering<'_> {
    pub(super) fn lane(&self, index: usize) -> Result<FlatLane> {
        let lane = &self.lanes[index];
        let own = Port { count_address: self.lane_state(index).0, advance: LAUNCH_TICKS, ..Port::default() };
        let mut lowering = LaneLowering {
            lowering: self,
            lane,
            index,
            ports: vec![Port::default(), own],
            port_of: HashMap::new(),
            in_pass: vec![0; 2],
            unfenced: false,
            zero_copy_ends: BTreeMap::new(),
        };
        let mut loops =
            (0..lane.loops.len()).map(|at| lowering.lower_loop(at)).collect::<Result<Vec<_>>>()?;
        loops.retain(|each| each.passes > 0 && !each.steps.is_empty());
        loops.splice(..0, lowering.zero_copy_loop(Direction::Recv)?);
        loops.extend(lowering.zero_copy_loop(Direction::Send)?);
        let flat = FlatLane { channel: lane.channel, ports: lowering.ports, loops };
        if flat.step_count().max(steps_before(lane, lane.loops.len())) >= 1 << 31 {
            return Err(too_many_steps());
        }
        Ok(flat)
    }
}

impl LaneLowering<'_> {
    fn lower_loop(&mut self, at: usize) -> Result<FlatLoop> {
        let each = &self.lane.loops[at];
        let passes = u32::try_from(each.passes).map_err(|_| too_many_steps())?;
        self.unfenced |= passes > 1;
        let mut drafts = Vec::new();
        for step in 0..each.steps.len() as u32 {
            let slice_bytes =
                each.slice_bytes(&each.steps[step as usize], self.lowering.bindings.wire.protocol);
            for number in 0..each.slices {
                let slice = Slice { each, at, step, number, most_bytes: slice_bytes };
                drafts.extend(self.lower_step(&slice)?);
            }
        }

        let mut flat = FlatLoop { passes, items: Vec::new(), steps: Vec::new() };
        for (position, draft) in drafts.iter().enumerate() {
            let first = flat.items.len();
            draft.write(lag(draft, &drafts[..position]), &mut flat.items)?;
            let numbered = |message: &Numbered| Numbered {
                per_pass: self.in_pass[usize::from(message.port)],
                ..*message
            };
            flat.steps.push(FlatStep {
                items: first..flat.items.len(),
                bytes: draft.bytes,
                moves: draft.moves,
                receives: draft.receives.iter().map(numbered).collect(),
                sends: draft.sends.iter().map(numbered).collect(),
                operands: draft.operands,
            });
        }
        // Only now is it known how many messages a pass has. Lane counters have their own rate already.
        for item in &mut flat.items {
            item.per_pass += self.in_pass[usize::from(item.port)];
        }
        for (port, in_pass) in self.ports.iter_mut().zip(&mut self.in_pass) {
            port.advance += u64::from(std::mem::take(in_pass)) * each.passes;
        }
        Ok(flat)
    }

    /// The step in which the lane says that it is ready for a launch's zero-copy transfers, or waits until its own
    /// have been sent.
    fn zero_copy_loop(&self, direction: Direction) -> Result<Option<FlatLoop>> {
        let mut draft = Draft::default();
        for (&port, (_, end)) in self.zero_copy_ends.iter().filter(|(_, (own, _))| *own == direction) {
            let last = Item { first: self.ports[usize::from(port)].advance, port, ..Item::default() };
            match direction {
                Direction::Recv => draft.posts.push(Item { address: end.clear_to_send, ..last }),
                Direction::Send => {
                    draft.waits.push(Item { address: end.head, kind: ITEM_WAIT_CREDIT, ..last })
                }
            }
        }
        if draft.posts.is_empty() && draft.waits.is_empty() {
            return Ok(None);
        }
        let mut items = Vec::new();
        draft.write(0, &mut items)?;
        let steps = vec![FlatStep { items: 0..items.len(), ..FlatStep::default() }];
        Ok(Some(FlatLoop { passes: 1, items, steps }))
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
        let paired = |&&index: &&usize| {
            lowering.lanes[index].loops.get(slice.at).is_some_and(|other| {
                (other.passes, other.slices) == (slice.each.passes, slice.each.slices)
                    && (after.step as usize) < other.steps.len()
            })
        };
        let &other =
            lowering.index_of.get(&(self.lane.copy, after.role)).filter(paired).ok_or_else(|| {
                Error::Failed(format!(
                    "lane {} waits for a step that lane {} lacks",
                    self.lane.role, after.role
                ))
            })?;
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

/// How many steps back lies the latest one that `draft` must not overlap. Older ones have left the queue.
fn lag(draft: &Draft, earlier: &[Draft]) -> u32 {
    let recent = earlier.iter().rev().take(QUEUE_DEPTH - 1);
    match recent.into_iter().position(|other| draft.conflicts_with(other)) {
        Some(back) => back as u32 + 1,
        // The pass or the loop before this one used the same scratch.
        None if draft.reuses_scratch && earlier.len() < QUEUE_DEPTH - 1 => earlier.len() as u32 + 1,
        None => 0,
    }
}

/// The value of a lane's progress counter once a slice of a step has ended.
fn progress_item(lane: &Lane, at: usize, step: u32, slice: u32) -> Item {
    let each = &lane.loops[at];
    let first = steps_before(lane, at) + u64::from(step * each.slices + slice) + 1;
    Item { first, per_pass: each.steps.len() as u32 * each.slices, ..Item::default() }
}

fn steps_before(lane: &Lane, at: usize) -> u64 {
    lane.loops[..at].iter().map(|each| each.passes * each.steps.len() as u64 * u64::from(each.slices)).sum()
}

fn too_many_steps() -> Error {
    Error::Unsupported("a lane has more than 2^31 steps: use larger FIFO slots or more channels".into())
}
