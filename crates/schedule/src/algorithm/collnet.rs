//! CollNet all-reduce, direct and chain. The switch that sums across nodes is one more rank.

use std::sync::Arc;

use collbench_core::Result;

use super::{Builder, ChunkOrigin, MIN_CHUNK_BYTES, piece, reduce};
use crate::{Schedule, Step};

impl Builder<'_> {
    /// Each node is a chain, whose first rank has the switch as its parent.
    pub(super) fn collnet_chain(&self) -> Result<Schedule> {
        let switch = self.shape.ranks;
        self.with_note(self.by_channel(MIN_CHUNK_BYTES, |channel, part| {
            if self.shape.rank == switch {
                let stretches = self.pipelined(part, 2 * self.channels.tree_depth())?;
                let steps = switch_steps(0, &self.channels.collnet_chain_heads(channel as usize));
                return Ok(vec![self.loops(&stretches, &steps)]);
            }
            let mut place = self.channels.collnet_chain(channel as usize, self.shape.rank);
            place.up.get_or_insert(switch);
            self.tree_lanes(&place, part)
        }))
    }

    /// Head `h` of each node collects chunk `h`, sums it, swaps it with the switch and spreads the result.
    pub(super) fn collnet_direct(&self) -> Result<Schedule> {
        let all_heads = self.channels.collnet_direct_heads();
        let heads = all_heads.len() as u32;
        let lanes: Vec<Arc<[Step]>> = match self.shape.rank == self.shape.ranks {
            true => all_heads.iter().zip(0..).map(|(ranks, head)| switch_steps(head, ranks)).collect(),
            false => vec![self.collnet_direct_steps()],
        };
        self.with_note(self.by_channel(MIN_CHUNK_BYTES * u64::from(heads), |_, part| {
            lanes.iter().map(|steps| self.sliced_woven_loops(part.clone(), heads, steps)).collect()
        }))
    }

    fn collnet_direct_steps(&self) -> Arc<[Step]> {
        let (place, switch) = (self.channels.collnet_direct(self.shape.rank), self.shape.ranks);
        let scatter = |(head, rank)| reduce([self.input(head).scaled()], [piece(rank)]).of_extent(head);
        let gather = |(head, rank)| reduce([piece(rank).plain()], [self.output(head)]).of_extent(head);

        let mut steps = vec![Step::of(place.other_heads().map(scatter).collect())];
        if let Some(own) = place.head.map(|head| head as u32) {
            let sum = [self.input(own).scaled()]
                .into_iter()
                .chain(place.down.iter().map(|&peer| piece(peer).plain()));
            steps.push(Step::of(vec![reduce(sum, [piece(switch)]).of_extent(own)]));
            steps.push(self.spread(own, ChunkOrigin::Peer(switch), &place.down, |_| false));
        }
        steps.push(Step::of(place.other_heads().map(gather).collect()));
        steps.into()
    }

    fn with_note(&self, schedule: Result<Schedule>) -> Result<Schedule> {
        Ok(Schedule {
            note: Some("the switch is one more rank, which sums in software on the CPU".into()),
            ..schedule?
        })
    }
}

/// The switch sums chunk `head` of `ranks`, one from each node, and returns it to all of them.
fn switch_steps(head: u32, ranks: &[u32]) -> Arc<[Step]> {
    let pieces = || ranks.iter().map(|&rank| piece(rank));
    let sum = reduce(pieces().map(|place| place.plain()), pieces()).of_extent(head).dividing();
    Arc::from([Step::of(vec![sum])])
}
