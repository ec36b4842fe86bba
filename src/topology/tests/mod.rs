//! Tests of the topology code: on small machines written here, and against upstream's results in the corpus.

mod corpus;
mod rules;
mod wired;

use super::*;
use crate::error::Result;
use crate::settings::Settings;

const SAMPLE: &str = include_str!("../../../configs/topology-8gpu-4nic.xml");

/// A machine and the warnings about it, one a line.
fn parse(text: &str) -> Result<(Machine, String)> {
    let mut warnings = Warnings::default();
    let machine = load(&Document::parse("host.xml", text)?, &mut warnings)?;
    Ok((machine, warnings.lines().join("\n")))
}

fn cluster(machine: &Machine, gpus_per_host: &[usize], settings: &[(&str, &str)]) -> Cluster {
    let settings = &Settings::of(settings);
    let job =
        Job { machine, gpus_per_host: gpus_per_host.into(), settings, graph_file: None, multiplier: None };
    Cluster::new(job, &mut Warnings::default()).unwrap()
}

impl Channels {
    /// Two searched channels and their copies, in which every order of every node is drawn from `seed`.
    pub fn shuffled(ranks: u32, nodes: u32, seed: u64) -> Self {
        let (wiring, mut random) = (Wiring::even(ranks, nodes), fastrand::Rng::with_seed(seed));
        let draw = |ranks: &Vec<u32>| {
            let tree_pattern = graph::Pattern::ALL[random.usize(..3)];
            let mut order = || {
                let mut order = Vec::from_iter(0..ranks.len());
                random.shuffle(&mut order);
                order
            };
            let [rings, trees, collnet_chains, mut collnet_heads] = [0; 4].map(|_| vec![order(), order()]);
            collnet_heads.dedup_by_key(|order| order[0]);
            std::sync::Arc::new(channels::Orders {
                rings,
                trees,
                tree_pattern,
                collnet_chains,
                collnet_heads,
            })
        };
        let orders = wiring.nodes().iter().map(draw).collect();
        let sources =
            (0..4).map(|channel| count::Source { searched: channel % 2, second_tree: channel >= 2 });
        Self::new(wiring, orders, sources.collect(), seed % 2 == 1).unwrap()
    }
}
