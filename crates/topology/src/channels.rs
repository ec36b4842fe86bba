//! Each final channel's ring and tree over all ranks, from the orders that were found for each node.
//!
//! Nothing is stored for each channel and rank: a rank asks for its own place, at a cost that does not grow
//! with the number of nodes.

use std::sync::Arc;

use collbench_core::{Error, Result};

use super::collnet::CollNetPlace;
use super::count::{ChannelSource, Count};
use super::graph::GraphPattern;
use super::wiring::{TreeNode, Wiring, double_binary_tree};

/// Without a graph for it, CollNet direct takes up to this many of a node's first ranks as heads.
const DEFAULT_HEADS: usize = 8;

/// A node's searched channels. Each is an order of positions in the list of the node's ranks.
pub struct Orders {
    pub rings: Vec<Vec<usize>>,
    pub trees: Vec<Vec<usize>>,
    pub tree_pattern: GraphPattern,
    /// Only a graph file gives these. Each order of the second starts with another head.
    pub collnet_chains: Vec<Vec<usize>>,
    pub collnet_heads: Vec<Vec<usize>>,
}

/// Channels beyond the count copy the first ones in turn.
#[derive(Clone)]
pub struct Channels {
    pub wiring: Wiring,
    /// One for each node.
    orders: Vec<Arc<Orders>>,
    sources: Vec<ChannelSource>,
    /// Whether odd nodes swap each pair of rings, which keeps traffic on one rail.
    swaps_rings: bool,
    /// How many CollNet heads every node has.
    heads: usize,
}

impl Orders {
    pub fn new(rings: Vec<Vec<usize>>, trees: Vec<Vec<usize>>, tree_pattern: GraphPattern) -> Self {
        Self { rings, trees, tree_pattern, collnet_chains: Vec::new(), collnet_heads: Vec::new() }
    }

    fn heads(&self) -> usize {
        if self.collnet_heads.is_empty() {
            self.rings[0].len().min(DEFAULT_HEADS)
        } else {
            self.collnet_heads.len()
        }
    }

    /// The order that starts with CollNet's head number `head`.
    fn headed_by(&self, head: usize) -> Vec<usize> {
        let ranks = self.rings[0].len();
        self.collnet_heads.get(head).cloned().unwrap_or_else(|| (head..ranks).chain(0..head).collect())
    }
}

impl Channels {
    /// Fails unless every ring passes through every rank once.
    pub fn new(
        wiring: Wiring,
        orders: Vec<Arc<Orders>>,
        sources: Vec<ChannelSource>,
        swaps_rings: bool,
    ) -> Result<Self> {
        let channels = Self { heads: fewest_heads(&orders), wiring, orders, sources, swaps_rings };
        let mut originals =
            (0..channels.count()).filter(|&channel| channels.first_with_ring(channel) == channel);
        originals.try_for_each(|channel| channels.check_ring(channel))?;
        Ok(channels)
    }

    /// For ranks without a topology: one ring, and the two trees in turn.
    pub fn in_rank_order(wiring: Wiring) -> Self {
        let in_order = |ranks: &Vec<u32>| {
            let order = vec![Vec::from_iter(0..ranks.len())];
            Arc::new(Orders::new(order.clone(), order, GraphPattern::BalancedTree))
        };
        let orders: Vec<_> = wiring.nodes().iter().map(in_order).collect();
        let sources = [false, true].map(|second_tree| ChannelSource { searched: 0, second_tree });
        Self { heads: fewest_heads(&orders), wiring, orders, sources: sources.into(), swaps_rings: false }
    }

    /// The same, on `nodes` runs of consecutive ranks.
    pub fn even(ranks: u32, nodes: u32) -> Self {
        Self::in_rank_order(Wiring::even(ranks, nodes))
    }

    /// The same searched channels under another count.
    pub fn counted(&self, count: &Count) -> Self {
        Self { sources: count.sources.clone(), ..self.clone() }
    }

    pub fn count(&self) -> usize {
        self.sources.len()
    }

    fn source(&self, channel: usize) -> ChannelSource {
        self.sources[channel % self.sources.len()]
    }

    /// The lowest channel that has the same ring as `channel`.
    pub fn first_with_ring(&self, channel: usize) -> usize {
        let searched = self.source(channel).searched;
        self.sources.iter().position(|source| source.searched == searched).unwrap_or(channel)
    }

    fn nodes(&self) -> u32 {
        self.orders.len() as u32
    }

    fn ring_order(&self, channel: usize, node: u32) -> &[usize] {
        &self.orders[node as usize].rings[self.searched(channel, node)[0]]
    }

    /// Which of a node's searched rings and trees a channel takes.
    pub(super) fn searched(&self, channel: usize, node: u32) -> [usize; 2] {
        let searched = self.source(channel).searched;
        [searched ^ usize::from(self.swaps_rings && node % 2 == 1), searched]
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

    /// A node's ranks form a chain, and one of the double binary trees joins the chains.
    pub fn tree(&self, channel: usize, rank: u32) -> TreeNode {
        let ChannelSource { searched, second_tree } = self.source(channel);
        let order = |node: u32| &self.orders[node as usize].trees[searched];
        let of_node = |node| double_binary_tree(self.nodes(), node, second_tree);
        // The rank of `node` that talks to its first or its second child.
        let link_to_child = |node: u32, child: usize| {
            let position = match self.orders[node as usize].tree_pattern {
                GraphPattern::BalancedTree => 1 - child,
                GraphPattern::SplitTree => 1,
                _ => 0,
            };
            self.rank_at(node, order(node)[position.min(order(node).len() - 1)])
        };
        let node = self.wiring.node_of(rank);
        let (mut place, (parent, children)) = (self.chain(rank, order(node)), of_node(node));
        let above = |parent| link_to_child(parent, usize::from(of_node(parent).1[1] == Some(node)));
        place.up = place.up.or(parent.map(above));
        for (child, below) in children.into_iter().enumerate() {
            if link_to_child(node, child) == rank {
                place.down.extend(below.map(|below| self.rank_at(below, order(below)[0])));
            }
        }
        place
    }

    /// A rank's place in the chain that leads from its node to the CollNet switch.
    pub fn collnet_chain(&self, channel: usize, rank: u32) -> TreeNode {
        self.chain(rank, self.collnet_chain_order(channel, self.wiring.node_of(rank)))
    }

    /// The first rank of each node's chain.
    pub fn collnet_chain_heads(&self, channel: usize) -> Vec<u32> {
        (0..self.nodes()).map(|node| self.rank_at(node, self.collnet_chain_order(channel, node)[0])).collect()
    }

    fn collnet_chain_order(&self, channel: usize, node: u32) -> &[usize] {
        let Orders { trees, collnet_chains, .. } = &*self.orders[node as usize];
        let chains = if collnet_chains.is_empty() { trees } else { collnet_chains };
        &chains[self.source(channel).searched % chains.len()]
    }

    pub fn collnet_direct(&self, rank: u32) -> CollNetPlace {
        let (ranks, local) = self.wiring.neighbours(rank);
        let orders = &self.orders[self.wiring.node_of(rank) as usize];
        CollNetPlace::new(ranks, &Vec::from_iter((0..self.heads).map(|head| orders.headed_by(head))), local)
    }

    /// For each head's number, that head on each node.
    pub fn collnet_direct_heads(&self) -> Vec<Vec<u32>> {
        let head_of = |head, node: u32| self.rank_at(node, self.orders[node as usize].headed_by(head)[0]);
        (0..self.heads).map(|head| (0..self.nodes()).map(|node| head_of(head, node)).collect()).collect()
    }

    /// NCCL's estimate of the hops from a tree's root to its farthest leaf.
    pub fn tree_depth(&self) -> u32 {
        self.wiring.ranks() / self.nodes() - 1 + self.nodes().ilog2()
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
            (0..self.wiring.ranks()).map(|rank| self.ring_neighbours(channel, rank)).collect();
        let mut rank = 0;
        for hops in 1..=self.wiring.ranks() {
            let next = neighbours[rank as usize][1];
            if neighbours[next as usize][0] != rank {
                return broken(format!("rank {rank} sends to rank {next}, which receives from another"));
            } else if (next == 0) != (hops == self.wiring.ranks()) {
                return broken(format!(
                    "it does not pass through all {} ranks and return",
                    self.wiring.ranks()
                ));
            }
            rank = next;
        }
        Ok(())
    }
}

fn fewest_heads(orders: &[Arc<Orders>]) -> usize {
    orders.iter().map(|orders| orders.heads()).min().unwrap_or(0)
}
