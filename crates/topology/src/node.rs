//! One node's graphs, and the little else that the other nodes need to know of it.

use collbench_core::Result;
use collbench_core::event::Direction;
use collbench_core::settings::{self, Settings};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::channels::Orders;
use super::graph::{self, GraphFile, GraphPattern, TopoGraph};
use super::machine::{Dialect, Machine, Make, UNLIMITED_GB_S};
use super::nvls::Nvls;
use super::paths::{Paths, Rules};
use super::search::Search;
use super::warnings::Warnings;

#[derive(Clone, Serialize, Deserialize)]
pub struct Node {
    /// Its GPUs' indexes, by rank.
    pub devs: Vec<u32>,
    pub ring: TopoGraph,
    pub tree: TopoGraph,
    pub collnet_chain: Option<TopoGraph>,
    pub collnet_direct: Option<TopoGraph>,
    /// Whether its rings come from a graph file.
    pub is_read: bool,
    pub dialect: Dialect,
    pub make: Make,
    /// The lowest and the highest compute capability.
    pub sm: [u32; 2],
    pub(super) nvls: Option<Nvls>,
    /// What each GPU can send in all, while every GPU sends to every other.
    pub all_pairs_gb_s: f32,
    /// Each net's `dev` and name.
    nets: Vec<(u32, String)>,
    /// For each rank, the `dev`s of the nearest nets, which its channels take in turn.
    nearest_nets: Vec<Vec<u32>>,
}

impl Node {
    /// The name of the net that the `local`-th rank uses on `channel`, which has these searched ring and tree.
    /// All algorithms share a connection, so a ring's net comes before a tree's, and that before the nearest.
    pub(super) fn nic(
        &self,
        local: usize,
        direction: Direction,
        channel: usize,
        [ring, tree]: [usize; 2],
    ) -> Option<&str> {
        let of_graph = |graph: &TopoGraph, searched: usize| {
            let found = graph.channels.get(searched)?;
            let [entry, exit] = found.nets?;
            let position = found.gpus.iter().position(|&gpu| gpu == self.devs[local])?;
            match (graph.pattern, direction) {
                (GraphPattern::Ring, Direction::Send) => (position + 1 == found.gpus.len()).then_some(exit),
                (GraphPattern::Ring | GraphPattern::Tree, _) => (position == 0).then_some(entry),
                _ => [entry, exit].get(position).copied(),
            }
        };
        let nearest = &self.nearest_nets[local];
        let in_turn = || Some(nearest[channel.checked_rem(nearest.len())?]);
        let dev = of_graph(&self.ring, ring).or(of_graph(&self.tree, tree)).or_else(in_turn)?;
        self.nets.iter().find(|(other, _)| *other == dev).map(|(_, name)| name.as_str())
    }

    /// Searches for the graphs that `file` does not give.
    pub fn new(
        machine: &Machine,
        rules: Rules,
        file: Option<&GraphFile>,
        settings: &Settings,
        warnings: &mut Warnings,
    ) -> Result<Self> {
        let mut read = |id| {
            let graph = file.map_or(Ok(None), |file| file.graph(id, machine, warnings));
            graph.map_err(|cause| settings.blame(settings::GRAPH_FILE, cause))
        };
        let (ring, tree) = (read(graph::RING)?, read(graph::TREE)?);
        let (collnet_chain, collnet_direct) =
            match settings.is_on(settings::COLLNET_ENABLE)? && !machine.nets.is_empty() {
                true => (read(graph::COLLNET_CHAIN)?, read(graph::COLLNET_DIRECT)?),
                false => (None, None),
            };
        if machine.dialect == Dialect::Rccl && (ring.is_none() || tree.is_none()) {
            warnings
                .add("these graphs come from NCCL's search; RCCL has stored layouts and may choose others");
        }
        let paths = Paths::new(machine, rules);
        let search = Search::new(&paths, settings.integer(settings::CROSS_NIC, 0..=2)?.unwrap_or(2) as u32);
        let is_read = ring.is_some();
        let ring = ring.unwrap_or_else(|| search.rings(warnings));
        let tree = tree.unwrap_or_else(|| search.trees(ring.channels.len(), warnings));
        let sm = [machine.lowest_sm(), machine.gpus.iter().map(|gpu| gpu.sm).max().unwrap_or(0)];
        let nearest = |gpu| paths.local_nets(gpu).into_iter().map(|net| machine.nets[net].dev).collect();
        Ok(Self {
            devs: machine.ranked_gpus().iter().map(|gpu| gpu.dev).collect(),
            ring,
            tree,
            collnet_chain,
            collnet_direct,
            is_read,
            dialect: machine.dialect,
            make: machine.make(),
            sm,
            nvls: Nvls::search(&paths, file.and_then(|file| file.given(graph::NVLS))),
            all_pairs_gb_s: all_pairs_gb_s(&paths),
            nets: machine.nets.iter().map(|net| (net.dev, net.name.clone())).collect(),
            nearest_nets: machine.ranked_gpus().into_iter().map(nearest).collect(),
        })
    }

    /// A graph's channels, with each GPU named by its position among the node's ranks.
    pub fn orders(&self, graph: &TopoGraph) -> Vec<Vec<usize>> {
        let local = |dev: &u32| self.devs.iter().position(|own| own == dev).expect("graphs fit their node");
        graph.channels.iter().map(|channel| channel.gpus.iter().map(local).collect()).collect()
    }

    /// The graphs as a graph file. Those of `file` that are not searched here are kept.
    pub fn graphs_xml(&self, file: Option<&GraphFile>) -> String {
        let others = file.iter().flat_map(|file| &file.graphs).filter(|other| other.id > graph::TREE);
        graph::graphs_to_xml([&self.ring, &self.tree].into_iter().chain(others))
    }

    pub fn all_orders(&self) -> Orders {
        let optional =
            |graph: &Option<TopoGraph>| graph.as_ref().map_or(Vec::new(), |graph| self.orders(graph));
        Orders {
            rings: self.orders(&self.ring),
            trees: self.orders(&self.tree),
            tree_pattern: self.tree.pattern,
            collnet_chains: optional(&self.collnet_chain),
            collnet_heads: optional(&self.collnet_direct).into_iter().unique_by(|order| order[0]).collect(),
        }
    }
}

/// The busiest link sets the pace of every pair.
fn all_pairs_gb_s(paths: &Paths) -> f32 {
    let Machine { links, gpus, .. } = paths.machine;
    let mut pairs = vec![0u32; links.len()];
    paths.gpu_pairs().flat_map(|(from, to)| &paths.get(from, to).links).for_each(|&link| pairs[link] += 1);
    let shares =
        links.iter().zip(pairs).filter(|&(_, pairs)| pairs > 0).map(|(link, pairs)| link.gb_s / pairs as f32);
    shares.fold(UNLIMITED_GB_S, f32::min) * gpus.len().saturating_sub(1).max(1) as f32
}
