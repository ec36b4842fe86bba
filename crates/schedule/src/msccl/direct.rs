//! Lets a file's plain copies skip the FIFO, as the built-in algorithms' do: the sender writes the chunk where
//! the receiver would have put it, and then only signals.
//!
//! That write happens earlier than the file says, which is safe for some files and not for others. So the
//! changed schedule goes through the verifier, and is used only if it is proven too.

use std::collections::HashMap;

use collbench_core::collective::{Collective, Protocol};

use super::layout::{DirectWrites, FilePlan, SCRATCH_ALIGNMENT_BYTES};
use super::translate::{LaneSteps, RankSteps};
use crate::verify::prove_schedules;
use crate::{BufferKind, Move, Place, Shape, Step};

/// Larger files would take too long to prove again.
const MAX_MOVES: usize = 100_000;

impl DirectWrites {
    /// The form of `plan` that the verifier accepts, if there is one.
    pub fn find(plan: &FilePlan, root: u32) -> Option<Self> {
        let steps = plan.ranks.iter().flat_map(|rank| &rank.lanes).flat_map(|lane| lane.steps.iter());
        // A file that states no result gives the verifier nothing to compare a reordering with.
        if plan.memory.collective == Collective::Custom
            || steps.map(|step| step.moves.len()).sum::<usize>() > MAX_MOVES
        {
            return None;
        }
        let mut direct = Self { ranks: rewrite(&plan.ranks)?, needs_handshake: false };
        if !direct.is_proven(plan, root) {
            direct.needs_handshake = true;
            return direct.is_proven(plan, root).then_some(direct);
        }
        Some(direct)
    }

    fn is_proven(&self, plan: &FilePlan, root: u32) -> bool {
        let shape = |rank| Shape {
            collective: plan.memory.collective,
            rank,
            ranks: plan.memory.ranks,
            root,
            block_bytes: u64::from(plan.memory.block_cells) * SCRATCH_ALIGNMENT_BYTES,
            element_bytes: 1,
            placement: plan.memory.placement,
            protocol: Protocol::Simple,
            channels: plan.channels,
            slot_bytes: u64::from(plan.pieces) * SCRATCH_ALIGNMENT_BYTES,
        };
        let schedules: Result<Vec<_>, _> =
            (0..plan.memory.ranks).map(|rank| plan.schedule(&shape(rank), Some(self))).collect();
        schedules.is_ok_and(|schedules| prove_schedules(&schedules, &shape(0), false).is_ok())
    }
}

/// Where a move puts the piece that it receives, if it only copies that into a buffer that a peer can address.
fn target(each: &Move) -> Option<Place> {
    let is_copy =
        matches!(each.sources[..], [only] if matches!(only.place, Place::Piece { .. })) && !each.divide;
    let addressable =
        |place: &Place| matches!(place, Place::Chunk { buffer, .. } if *buffer != BufferKind::Scratch);
    each.destinations.first().copied().filter(|place| is_copy && addressable(place))
}

/// Where each piece of a message is written, if all of them can skip the FIFO.
type Targets = Option<Vec<Place>>;

/// `None` if no message can skip the FIFO.
fn rewrite(ranks: &[RankSteps]) -> Option<Vec<RankSteps>> {
    // For each (sender, receiver, channel), the targets of each message.
    let mut messages: HashMap<(u32, u32, u32), Vec<Targets>> = HashMap::new();
    let targets = |step: &Step| step.moves.iter().map(target).collect::<Option<Vec<Place>>>();
    for (own, rank) in ranks.iter().zip(0..) {
        for (lane, step) in own.lanes.iter().flat_map(|lane| lane.steps.iter().map(move |step| (lane, step)))
        {
            step.receives.iter().for_each(|&peer| {
                messages.entry((peer, rank, lane.channel)).or_default().push(targets(step))
            });
        }
    }
    messages.values().flatten().flatten().next()?;

    let rewrite_lane = |lane: &LaneSteps, rank: u32| {
        let (mut steps, mut sent) = (lane.steps.to_vec(), 0);
        for step in &mut steps {
            let written_here = targets(step);
            if let Some(&peer) = step.sends.first() {
                for place in step.moves.iter_mut().flat_map(|each| &mut each.destinations) {
                    if let (Place::Piece { index, .. }, Some(targets)) =
                        (*place, &messages[&(rank, peer, lane.channel)][sent])
                    {
                        *place = targets[index as usize];
                    }
                }
                sent += 1;
            }
            for each in step.moves.iter_mut().filter(|_| written_here.is_some()) {
                each.sources[0].place = each.destinations.remove(0);
            }
            step.moves.retain(|each| !each.destinations.is_empty());
        }
        LaneSteps { steps: steps.into(), ..*lane }
    };
    let rewrite_rank = |(own, rank): (&RankSteps, u32)| RankSteps {
        lanes: own.lanes.iter().map(|lane| rewrite_lane(lane, rank)).collect(),
        ..*own
    };
    Some(ranks.iter().zip(0..).map(rewrite_rank).collect())
}
