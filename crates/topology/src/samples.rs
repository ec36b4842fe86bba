//! Made-up channels for tests.

use std::sync::Arc;

use crate::channels::{Channels, Orders};
use crate::count::ChannelSource;
use crate::graph::GraphPattern;
use crate::wiring::Wiring;

impl Channels {
    /// One node, whose ring has this order.
    pub fn of_ring(order: Vec<usize>) -> Self {
        let wiring = Wiring::even(order.len() as u32, 1);
        let orders = Orders::new(vec![order.clone()], vec![order], GraphPattern::BalancedTree);
        let sources = [false, true].map(|second_tree| ChannelSource { searched: 0, second_tree });
        Self::new(wiring, vec![Arc::new(orders)], sources.into(), false).unwrap()
    }

    /// Two searched channels and their copies, in which every order of every node is drawn from `seed`.
    pub fn shuffled(ranks: u32, nodes: u32, seed: u64) -> Self {
        let (wiring, mut random) = (Wiring::even(ranks, nodes), fastrand::Rng::with_seed(seed));
        let draw = |ranks: &Vec<u32>| {
            let tree_pattern = GraphPattern::ALL[random.usize(..3)];
            let mut order = || {
                let mut order = Vec::from_iter(0..ranks.len());
                random.shuffle(&mut order);
                order
            };
            let [rings, trees, collnet_chains, mut collnet_heads] = [0; 4].map(|_| vec![order(), order()]);
            collnet_heads.dedup_by_key(|order| order[0]);
            Arc::new(Orders { rings, trees, tree_pattern, collnet_chains, collnet_heads })
        };
        let orders = wiring.nodes().iter().map(draw).collect();
        let sources =
            (0..4).map(|channel| ChannelSource { searched: channel % 2, second_tree: channel >= 2 });
        Self::new(wiring, orders, sources.collect(), seed % 2 == 1).unwrap()
    }
}
