//! Tree all-reduce: one lane sums toward the root while another spreads the result from it.

use std::ops::Range;
use std::sync::Arc;

use collbench_core::Result;
use collbench_topology::TreeNode;

use super::{Builder, ChunkOrigin, MIN_CHUNK_BYTES, piece, reduce};
use crate::{Loop, Schedule, Step};

impl Builder<'_> {
    pub(super) fn tree(&self) -> Result<Schedule> {
        self.by_channel(MIN_CHUNK_BYTES, |channel, part| {
            self.tree_lanes(&self.channels.tree(channel as usize, self.shape.rank), part)
        })
    }

    /// The lanes of a rank that has `place` in a tree. The root turns the data round in a single lane.
    pub(super) fn tree_lanes(&self, place: &TreeNode, part: Range<u64>) -> Result<Vec<Vec<Loop>>> {
        let stretches = self.pipelined(part, 2 * self.channels.tree_depth())?;
        let children = place.down.iter().map(|&child| piece(child).plain());
        let sum = [self.input(0).scaled()].into_iter().chain(children).collect();
        // A child has read a chunk of its input by the time that chunk's result comes back.
        let spread = |origin| self.spread(0, origin, &place.down, |peer| self.addresses(peer));
        let steps = match place.up {
            None => vec![spread(ChunkOrigin::Local(sum))],
            Some(parent) => {
                vec![Step::of(vec![reduce(sum, [piece(parent)])]), spread(ChunkOrigin::Peer(parent))]
            }
        };
        Ok(steps.into_iter().map(|step| self.loops(&stretches, &Arc::from([step]))).collect())
    }
}
