//! A job on copies of one host: its nodes, the graphs that they agree on, and its channel count.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::channels::{Channels, Orders};
use super::collnet::CollNetPlace;
use super::count::{Count, Growth, Limits};
use super::graph::{self, Graph, GraphFile, graphs_to_xml};
use super::machine::{Dialect, Machine};
use super::paths::{PathType, Paths, Rules};
use super::search::Search;
use super::wiring::Wiring;
use super::xml::Warnings;
use crate::error::{Error, Result};
use crate::settings::{self, Settings};

/// Beyond this, a listing of every rank's place in every channel outgrows memory.
const MAX_WIRED_RANKS: u32 = 1 << 16;

/// What is asked about.
pub struct Job<'a> {
    pub machine: &'a Machine,
    /// How many GPUs each host uses: those of lowest rank.
    pub gpus_per_host: Vec<usize>,
    pub settings: &'a Settings,
    pub graph_file: Option<&'a GraphFile>,
    /// RCCL's `nc`, if it is not the default.
    pub multiplier: Option<usize>,
}

/// One kind of node, and its own graphs.
pub struct Node {
    pub machine: Machine,
    /// The positions of its ranks among those of its host.
    places: Vec<u32>,
    pub ring: Graph,
    pub tree: Graph,
    collnet_chain: Option<Graph>,
    collnet_direct: Option<Graph>,
}

pub struct Cluster {
    gpus_per_host: Vec<usize>,
    /// The nodes of a host with so many GPUs. There are several if its GPUs prefer the network to each other.
    kinds: BTreeMap<usize, Vec<Node>>,
    pub ranks: u32,
    pub nodes: u32,
    /// The lowest speeds and worst types of any node, with as many channels as all have, in the first's orders.
    pub ring: Graph,
    pub tree: Graph,
    pub count: Count,
    /// Whether NCCL could reduce inside NVSwitches, which is not modelled.
    pub(super) has_nvls: bool,
}

impl Cluster {
    pub fn new(job: Job, warnings: &mut Warnings) -> Result<Self> {
        let mut kinds = BTreeMap::new();
        for &gpus in &job.gpus_per_host {
            if let std::collections::btree_map::Entry::Vacant(kind) = kinds.entry(gpus) {
                kind.insert(job.nodes_of_host(gpus, warnings)?);
            }
        }
        let all: Vec<&Node> = kinds.values().flatten().collect();
        let first = &kinds[&job.gpus_per_host[0]][0];
        let ranks = job.gpus_per_host.iter().sum::<usize>() as u32;
        let nodes = job.gpus_per_host.iter().map(|gpus| kinds[gpus].len() as u32).sum();
        let mut ring = all.iter().fold(first.ring.clone(), |agreed, node| agree(agreed, &node.ring));
        let mut tree = all.iter().fold(first.tree.clone(), |agreed, node| agree(agreed, &node.tree));
        let searched = ring.channels.len().min(tree.channels.len());
        let is_from_file = job.graph_file.is_some_and(|file| file.usable(graph::RING).is_some());
        let mut how =
            format!("{} {}", if is_from_file { "read" } else { "searched" }, first.ring.channels.len());
        if searched < first.ring.channels.len() {
            let lesser = if searched < ring.channels.len() { "the trees" } else { "another node" };
            how += &format!(", cut to {searched} to match {lesser}");
        }
        ring.channels.truncate(searched);
        tree.channels.truncate(searched);

        let dialect = job.machine.dialect;
        let collnet = first.collnet_chain.as_ref().or(first.collnet_direct.as_ref());
        if collnet.is_none() && nodes > 1 && job.settings.is_on(settings::COLLNET_ENABLE)? {
            warnings.add("CollNet is left out: its graphs are not searched, and no graph file gives them");
        }
        let growth = Growth {
            collnet: ranks > nodes && collnet.is_some_and(|graph| graph.intra_gb_s > graph.inter_gb_s),
            fast_rings: nodes > 1
                && ring.intra_gb_s > 45.0
                && all.iter().all(|node| node.machine.lowest_sm() >= 90),
            multiplier: match (dialect, job.multiplier) {
                (Dialect::Nccl, Some(_)) => {
                    return Err(Error::invalid("--nc", "only RCCL has this multiplier"));
                }
                (Dialect::Rccl, given) if searched <= 16 => given.unwrap_or(2),
                _ => 1,
            },
        };
        let count = Count::new(searched, how, growth, &Limits::new(job.settings, dialect, warnings)?);
        let suits_nvls = |machine: &Machine| {
            machine.nvswitch.is_some() && machine.lowest_sm() >= 90 && machine.gpus.len() > 2
        };
        let has_nvls = job.settings.integer(settings::NVLS_ENABLE, 0..=2)? != Some(0)
            && all.iter().all(|node| suits_nvls(&node.machine));
        let nvls_channels = if first.machine.lowest_sm() >= 100 { 32 } else { 16 };
        if has_nvls && count.sources.len() < nvls_channels {
            warnings.add(format!(
                "NVLS is not modelled; with it, NCCL may set up as many as {nvls_channels} channels"
            ));
        }
        Ok(Self { gpus_per_host: job.gpus_per_host, kinds, ranks, nodes, ring, tree, count, has_nvls })
    }

    /// The node of rank 0.
    pub fn first(&self) -> &Node {
        &self.kinds[&self.gpus_per_host[0]][0]
    }

    pub(super) fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.kinds.values().flatten().map(|node| &node.machine)
    }

    /// Every node in turn, with its ranks.
    fn each_node(&self) -> impl Iterator<Item = (&Node, Vec<u32>)> {
        let starts = self
            .gpus_per_host
            .iter()
            .scan(0, |next, &gpus| Some(std::mem::replace(next, *next + gpus as u32)));
        self.gpus_per_host.iter().zip(starts).flat_map(|(gpus, start)| {
            self.kinds[gpus]
                .iter()
                .map(move |node| (node, node.places.iter().map(|place| start + place).collect()))
        })
    }

    pub fn wire(&self) -> Result<Channels> {
        if self.ranks > MAX_WIRED_RANKS {
            return Err(Error::Unsupported(format!(
                "{} ranks are too many to list: the limit is {MAX_WIRED_RANKS}",
                self.ranks
            )));
        }
        let mut shared: BTreeMap<&[u32], Arc<Orders>> = BTreeMap::new();
        let (mut orders, mut ranks) = (Vec::new(), Vec::new());
        for (node, its_ranks) in self.each_node() {
            let new = || Orders {
                rings: node.orders(&node.ring),
                trees: node.orders(&node.tree),
                tree_pattern: node.tree.pattern,
            };
            orders.push(shared.entry(&node.places).or_insert_with(|| Arc::new(new())).clone());
            ranks.push(its_ranks);
        }
        let swaps_rings = self.ring.cross_nic == 2 && self.ring.channels.len().is_multiple_of(2);
        Channels::new(Wiring::of_nodes(ranks), orders, self.count.sources.clone(), swaps_rings)
    }

    /// Every rank's place in CollNet direct, by rank. It is empty unless that is on.
    pub fn collnet(&self) -> Result<Vec<CollNetPlace>> {
        let mut places = BTreeMap::new();
        for (node, ranks) in self.each_node() {
            let Some(graph) = &node.collnet_direct else { return Ok(Vec::new()) };
            let orders = node.orders(graph);
            for (local, &rank) in ranks.iter().enumerate() {
                places.insert(rank, CollNetPlace::new(&ranks, &orders, local)?);
            }
        }
        Ok(places.into_values().collect())
    }

    /// The graphs of rank 0's node as a graph file. Those of `file` that are not searched here are kept.
    pub fn graphs_xml(&self, file: Option<&GraphFile>) -> String {
        let others = file.iter().flat_map(|file| &file.graphs).filter(|other| other.id > graph::TREE);
        graphs_to_xml([&self.first().ring, &self.first().tree].into_iter().chain(others))
    }
}

fn agree(mut agreed: Graph, other: &Graph) -> Graph {
    agreed.channels.truncate(other.channels.len());
    Graph {
        intra_gb_s: agreed.intra_gb_s.min(other.intra_gb_s),
        inter_gb_s: agreed.inter_gb_s.min(other.inter_gb_s),
        intra_type: agreed.intra_type.max(other.intra_type),
        inter_type: agreed.inter_type.max(other.inter_type),
        same_channels: agreed.same_channels && other.same_channels,
        cross_nic: agreed.cross_nic.max(other.cross_nic),
        ..agreed
    }
}

impl Job<'_> {
    fn nodes_of_host(&self, gpus: usize, warnings: &mut Warnings) -> Result<Vec<Node>> {
        let devs: Vec<u32> = self.machine.ranked_gpus().iter().take(gpus).map(|gpu| gpu.dev).collect();
        let rules = Rules::new(self.settings)?;
        let groups = Paths::new(&self.machine.trimmed(&devs, true), rules).groups(PathType::Sys);
        if groups.len() > 1 {
            warnings.add(format!(
                "a host counts as {} nodes, with the GPUs {groups:?}, because the network is faster than the links between them",
                groups.len()
            ));
        }
        let has_peers = groups.len() > 1 || self.gpus_per_host.len() > 1;
        if has_peers && self.machine.nets.is_empty() {
            return Err(Error::Invalid("the topology has no <net>, so its nodes cannot be joined".into()));
        }
        let node = |group: &Vec<u32>| {
            let places = devs.iter().zip(0..).filter(|(dev, _)| group.contains(dev)).map(|(_, place)| place);
            self.node(self.machine.trimmed(group, has_peers), places.collect(), rules, warnings)
        };
        groups.iter().map(node).collect()
    }

    fn node(
        &self,
        machine: Machine,
        places: Vec<u32>,
        rules: Rules,
        warnings: &mut Warnings,
    ) -> Result<Node> {
        let mut read = |id| self.graph_file.map_or(Ok(None), |file| file.graph(id, &machine, warnings));
        let (ring, tree) = (read(graph::RING)?, read(graph::TREE)?);
        let (collnet_chain, collnet_direct) =
            match self.settings.is_on(settings::COLLNET_ENABLE)? && !machine.nets.is_empty() {
                true => (read(graph::COLLNET_CHAIN)?, read(graph::COLLNET_DIRECT)?),
                false => (None, None),
            };
        if machine.dialect == Dialect::Rccl && (ring.is_none() || tree.is_none()) {
            warnings
                .add("these graphs come from NCCL's search; RCCL has stored layouts and may choose others");
        }
        let paths = Paths::new(&machine, rules);
        let search =
            Search::new(&paths, self.settings.integer(settings::CROSS_NIC, 0..=2)?.unwrap_or(2) as u32);
        let ring = ring.unwrap_or_else(|| search.rings(warnings));
        let tree = tree.unwrap_or_else(|| search.trees(ring.channels.len(), warnings));
        Ok(Node { machine, places, ring, tree, collnet_chain, collnet_direct })
    }
}

impl Node {
    /// A graph's channels, with each GPU named by its position among the node's ranks.
    pub fn orders(&self, graph: &Graph) -> Vec<Vec<usize>> {
        let gpus = self.machine.ranked_gpus();
        let local = |dev: &u32| gpus.iter().position(|gpu| gpu.dev == *dev).expect("graphs fit their node");
        graph.channels.iter().map(|channel| channel.gpus.iter().map(local).collect()).collect()
    }
}
