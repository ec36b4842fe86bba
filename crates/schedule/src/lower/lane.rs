//! Lowers one lane: its loops, with their slices and the overlaps of their steps.

use collbench_core::event::Direction;
use collbench_core::{Error, Result};

use super::ports::LaneLowering;
use super::step::StepDraft;
use super::{Lowering, Slice};
use crate::flat::{FlatLane, FlatLoop, FlatStep, ITEM_WAIT_CREDIT, Item, QUEUE_DEPTH};

impl Lowering<'_> {
    pub(super) fn lane(&self, index: usize) -> Result<FlatLane> {
        let lane = &self.lanes[index];
        let mut lowering = LaneLowering::new(self, index);
        let mut loops =
            (0..lane.loops.len()).map(|at| lowering.lower_loop(at)).collect::<Result<Vec<_>>>()?;
        loops.retain(|each| each.passes > 0 && !each.steps.is_empty());
        loops.splice(..0, lowering.zero_copy_loop(Direction::Recv)?);
        loops.extend(lowering.zero_copy_loop(Direction::Send)?);
        let flat = FlatLane { channel: lane.channel, ports: lowering.ports.into_vec(), loops };
        if flat.step_count().max(lane.turns_before(lane.loops.len())) >= 1 << 31 {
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
        let mut drafts = Vec::with_capacity(each.steps.len() * each.slices as usize);
        for step in 0..each.steps.len() as u32 {
            let slice_bytes =
                each.slice_bytes(&each.steps[step as usize], self.lowering.bindings.wire.protocol);
            for number in 0..each.slices {
                let slice = Slice { each, at, step, number, most_bytes: slice_bytes };
                self.lower_step(&slice, &mut drafts)?;
            }
        }

        let items = Vec::with_capacity(drafts.iter().map(StepDraft::words).sum());
        let mut flat = FlatLoop { passes, items, steps: Vec::with_capacity(drafts.len()) };
        for (position, draft) in drafts.iter().enumerate() {
            let first = flat.items.len();
            draft.write(lag(draft, &drafts[..position]), &mut flat.items)?;
            let mut step = FlatStep { items: first..flat.items.len(), ..draft.step.clone() };
            for message in step.receives.iter_mut().chain(&mut step.sends) {
                message.per_pass = self.in_pass[usize::from(message.port)];
            }
            flat.steps.push(step);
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
        let mut draft = StepDraft::default();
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
}

/// How many steps back lies the latest one that `draft` must not overlap. Older ones have left the queue.
fn lag(draft: &StepDraft, earlier: &[StepDraft]) -> u32 {
    let recent = earlier.iter().rev().take(QUEUE_DEPTH - 1);
    match recent.into_iter().position(|other| draft.conflicts_with(other)) {
        Some(back) => back as u32 + 1,
        // The pass or the loop before this one used the same scratch.
        None if draft.reuses_scratch && earlier.len() < QUEUE_DEPTH - 1 => earlier.len() as u32 + 1,
        None => 0,
    }
}

fn too_many_steps() -> Error {
    Error::Unsupported("a lane has more than 2^31 steps: use larger FIFO slots or more channels".into())
}
