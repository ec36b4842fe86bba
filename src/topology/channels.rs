//! Each final channel's ring and tree over all ranks, from the orders that were found for each node.
//!
//! Nothing is stored for each channel and rank: a rank asks for its own place, at a cost that does not grow
//! with the number of nodes.

use std::sync::Arc;

use super::count::Source;
use super::graph::Pattern;
use super::wiring::{TreeNode, Wiring};
use crate::error::{Error, Result};

/// A node's searched channels. Each is an order of positions in the list of the node's ranks.
pub struct Orders {
    pub rings: Vec<Vec<usize>>,
    pub trees: Vec<Vec<usize>>,
    pub tree_pattern: Pattern,
}

pub struct Channels {
    wiring: Wiring,
    /// One for each node.
    orders: Vec<Arc<Orders>>,
    sources: Vec<Source>,
    /// Whether odd nodes swap each pair of rings, which keeps traffic on one rail.
    swaps_rings: bool,
}

impl Channels {
    /// Fails unless every ring passes through every rank once.
    pub fn new(
        wiring: Wiring,
        orders: Vec<Arc<Orders>>,
        sources: Vec<Source>,
        swaps_rings: bool,
    ) -> Result<Self> {
        let channels = Self { wiring, orders, sources, swaps_rings };
        (0..channels.count()).try_for_each(|channel| channels.check_ring(channel))?;
        Ok(channels)
    }

    pub fn count(&self) -> usize {
        self.sources.len()
    }

    pub fn ranks(&self) -> u32 {
        self.wiring.ring().len() as u32
    }

    fn nodes(&self) -> u32 {
        self.orders.len() as u32
    }

    fn ring_order(&self, channel: usize, node: u32) -> &[usize] {
        let swap = usize::from(self.swaps_rings && node % 2 == 1);
        &self.orders[node as usize].rings[self.sources[channel].searched ^ swap]
    }

    fn rank_at(&self, node: u32, local: usize) -> u32 {
        self.wiring.nodes()[node as usize][local]
    }

    /// All ranks in ring order: the last of each node feeds the first of the next.
    pub fn ring(&self, channel: usize) -> Vec<u32> {
        let of_node =
            |node| self.ring_order(channel, node).iter().map(move |&local| self.rank_at(node, local));
        (0..self.nodes()).flat_map(of_node).collect()
    }

    /// The ranks before and after `rank` in a ring.
    pub fn ring_neighbours(&self, channel: usize, rank: u32) -> [u32; 2] {
        let node = self.wiring.node_of(rank);
        let inside = self.chain(rank, self.ring_order(channel, node));
        let (before, after) = ((node + self.nodes() - 1) % self.nodes(), (node + 1) % self.nodes());
        let (exits, entries) = (self.ring_order(channel, before), self.ring_order(channel, after));
        [
            inside.up.unwrap_or(self.rank_at(before, exits[exits.len() - 1])),
            inside.down.first().copied().unwrap_or(self.rank_at(after, entries[0])),
        ]
    }

    pub fn tree(&self, channel: usize, rank: u32) -> TreeNode {
        let Source { searched, second_tree } = self.sources[channel];
        let order = |node: u32| &self.orders[node as usize].trees[searched];
        self.wiring.join(
            rank,
            self.chain(rank, order(self.wiring.node_of(rank))),
            second_tree,
            |node| self.orders[node as usize].tree_pattern,
            |node, position| self.rank_at(node, order(node)[position]),
        )
    }

    /// NCCL's estimate of the hops from a tree's root to its farthest leaf.
    pub fn tree_depth(&self) -> u32 {
        self.ranks() / self.nodes() - 1 + self.nodes().ilog2()
    }

    /// The ranks before and after `rank` in an order of its node.
    fn chain(&self, rank: u32, order: &[usize]) -> TreeNode {
        let (ranks, local) = self.wiring.neighbours(rank);
        let pairs = || order.windows(2);
        TreeNode {
            up: pairs().find(|pair| pair[1] == local).map(|pair| ranks[pair[0]]),
            down: pairs().filter(|pair| pair[0] == local).map(|pair| ranks[pair[1]]).collect(),
        }
    }

    /// Follows the links that the ranks themselves would use.
    fn check_ring(&self, channel: usize) -> Result<()> {
        let broken = |cause: String| Err(Error::failed(format_args!("ring {channel}"), cause));
        let neighbours: Vec<[u32; 2]> =
            (0..self.ranks()).map(|rank| self.ring_neighbours(channel, rank)).collect();
        let mut rank = 0;
        for hops in 1..=self.ranks() {
            let next = neighbours[rank as usize][1];
            if neighbours[next as usize][0] != rank {
                return broken(format!("rank {rank} sends to rank {next}, which receives from another"));
            } else if (next == 0) != (hops == self.ranks()) {
                return broken(format!("it does not pass through all {} ranks and return", self.ranks()));
            }
            rank = next;
        }
        Ok(())
    }
}
