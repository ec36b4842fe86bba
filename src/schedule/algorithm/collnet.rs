//! CollNet all-reduce, direct and chain. The switch that sums across nodes is one more rank.

use std::sync::Arc;

use super::{Builder, MIN_CHUNK_BYTES, Origin, piece, reduce};
use crate::error::Result;
use crate::schedule::{Schedule, Step};

/// The most ranks of a node that link to the switch.
const MAX_HEADS: usize = 8;

impl Builder<'_> {
    /// Each node is a chain, whose first rank has the switch as its parent.
    pub(super) fn collnet_chain(&self) -> Result<Schedule> {
        let switch = self.shape.ranks;
        self.with_note(self.by_channel(MIN_CHUNK_BYTES, |_, part| {
            if self.shape.rank == switch {
                let stretches = self.pipelined(part, 2 * self.wiring.tree_depth())?;
                return Ok(vec![self.loops(&stretches, &self.switch_steps(0))]);
            }
            let mut place = self.wiring.chain(self.shape.rank);
            place.up.get_or_insert(switch);
            self.tree_lanes(&place, part)
        }))
    }

    /// Head `h` of each node collects chunk `h`, sums it, swaps it with the switch and spreads the result.
    pub(super) fn collnet_direct(&self) -> Result<Schedule> {
        let heads = self.wiring.nodes().iter().map(Vec::len).fold(MAX_HEADS, usize::min) as u32;
        let lanes: Vec<Arc<[Step]>> = match self.shape.rank == self.shape.ranks {
            true => (0..heads).map(|head| self.switch_steps(head)).collect(),
            false => vec![self.collnet_direct_steps(heads)],
        };
        self.with_note(self.by_channel(MIN_CHUNK_BYTES * u64::from(heads), |_, part| {
            lanes.iter().map(|steps| self.sliced_woven_loops(part.clone(), heads, steps)).collect()
        }))
    }

    fn collnet_direct_steps(&self, heads: u32) -> Arc<[Step]> {
        let (rank, switch) = (self.shape.rank, self.shape.ranks);
        let (local, position) = self.wiring.neighbours(rank);
        let own = position as u32;
        // Ranks start at different heads, so that they do not all hit one.
        let other_heads = || (0..heads).map(|turn| (own + turn) % heads).filter(|&head| head != own);
        let scatter =
            |head| reduce([self.input(head).scaled()], [piece(local[head as usize])]).of_extent(head);
        let gather =
            |head| reduce([piece(local[head as usize]).plain()], [self.output(head)]).of_extent(head);

        let mut steps = vec![Step::of(other_heads().map(scatter).collect())];
        if own < heads {
            let others: Vec<u32> = local.iter().copied().filter(|&peer| peer != rank).collect();
            let sum =
                [self.input(own).scaled()].into_iter().chain(others.iter().map(|&peer| piece(peer).plain()));
            steps.push(Step::of(vec![reduce(sum, [piece(switch)]).of_extent(own)]));
            steps.push(self.spread(own, Origin::Peer(switch), &others, |_| false));
        }
        steps.push(Step::of(other_heads().map(gather).collect()));
        steps.into()
    }

    /// The switch sums what head `head` of every node sends, and returns it to all of them.
    fn switch_steps(&self, head: u32) -> Arc<[Step]> {
        let pieces = || self.wiring.nodes().iter().map(|local| piece(local[head as usize]));
        let sum = reduce(pieces().map(|place| place.plain()), pieces()).of_extent(head).dividing();
        Arc::from([Step::of(vec![sum])])
    }

    fn with_note(&self, schedule: Result<Schedule>) -> Result<Schedule> {
        Ok(Schedule {
            note: Some("the switch is one more rank, which sums in software on the CPU".into()),
            ..schedule?
        })
    }
}
