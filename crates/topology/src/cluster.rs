//! A job's nodes, the graphs that they agree on, and its channel count.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;

use collbench_core::event::Direction;
use collbench_core::settings::{self, Settings};
use collbench_core::{Error, Result};

use super::channels::{Channels, Orders};
use super::collnet::CollNetPlace;
use super::count::{Count, Growth, Limits};
use super::graph::{GraphFile, TopoGraph};
use super::machine::{Dialect, Machine};
use super::node::Node;
use super::nvls::{self, Nvls};
use super::paths::{PathType, Paths, Rules};
use super::warnings::Warnings;
use super::wiring::Wiring;

/// Beyond this, a listing of every rank's place in every channel outgrows memory.
const MAX_WIRED_RANKS: u32 = 1 << 16;
/// NCCL's limit. The native engine has none.
const MAX_COLLNET_RANKS: usize = 8;

/// A job on copies of one host, or of one NVLink domain.
pub struct ClusterSpec<'a> {
    pub machine: &'a Machine,
    /// How many GPUs each host uses: those of lowest rank.
    pub gpus_per_host: Vec<usize>,
    pub settings: &'a Settings,
    pub graph_file: Option<&'a GraphFile>,
    /// RCCL's `nc`, if it is not the default.
    pub multiplier: Option<usize>,
}

pub struct Cluster {
    /// The different nodes. The first is rank 0's.
    kinds: Vec<Node>,
    /// Each node's kind and ranks.
    members: Vec<(usize, Vec<u32>)>,
    pub ranks: u32,
    pub nodes: u32,
    /// The lowest speeds and worst types of any node, with as many channels as all have, in the first's orders.
    pub ring: TopoGraph,
    pub tree: TopoGraph,
    pub count: Count,
    /// The count if no setting bounded it.
    pub unbounded: Count,
}

impl Cluster {
    pub fn new(job: ClusterSpec, warnings: &mut Warnings) -> Result<Self> {
        let (mut kinds, mut members, mut first_rank) = (Vec::new(), Vec::new(), 0);
        // A host is several nodes if its GPUs prefer the network to each other.
        let mut by_gpus: BTreeMap<usize, Vec<(usize, Vec<u32>)>> = BTreeMap::new();
        for &gpus in &job.gpus_per_host {
            if let Entry::Vacant(host) = by_gpus.entry(gpus) {
                let (nodes, places): (Vec<_>, Vec<_>) =
                    job.nodes_of_host(gpus, warnings)?.into_iter().unzip();
                host.insert((kinds.len()..).zip(places).collect());
                kinds.extend(nodes);
            }
            for (kind, places) in &by_gpus[&gpus] {
                members.push((*kind, places.iter().map(|place| first_rank + place).collect()));
            }
            first_rank += gpus as u32;
        }
        let cluster = Self::agree(kinds, members, job.multiplier, job.settings, warnings)?;
        let nvls_channels = nvls::channels(cluster.first().sm[0]);
        if cluster.nvls(job.settings)?.is_some() && cluster.count.sources.len() < nvls_channels as usize {
            warnings.add(format!(
                "the count is of rings and trees; for NVLS, NCCL may set up as many as {nvls_channels} channels"
            ));
        }
        Ok(cluster)
    }

    /// The nodes of a running job, in the order of `wiring`'s.
    pub fn of_nodes(
        nodes: Vec<Node>,
        wiring: &Wiring,
        settings: &Settings,
        warnings: &mut Warnings,
    ) -> Result<Self> {
        Self::agree(nodes, wiring.nodes().iter().cloned().enumerate().collect(), None, settings, warnings)
    }

    fn agree(
        kinds: Vec<Node>,
        members: Vec<(usize, Vec<u32>)>,
        multiplier: Option<usize>,
        settings: &Settings,
        warnings: &mut Warnings,
    ) -> Result<Self> {
        let (ranks, nodes) =
            (members.iter().map(|(_, ranks)| ranks.len() as u32).sum(), members.len() as u32);
        let first = &kinds[0];
        let mut ring = kinds.iter().fold(first.ring.clone(), |agreed, node| agree(agreed, &node.ring));
        let mut tree = kinds.iter().fold(first.tree.clone(), |agreed, node| agree(agreed, &node.tree));
        let searched = ring.channels.len().min(tree.channels.len());
        let mut how =
            format!("{} {}", if first.is_read { "read" } else { "searched" }, first.ring.channels.len());
        if searched < first.ring.channels.len() {
            let lesser = if searched < ring.channels.len() { "the trees" } else { "another node" };
            how += &format!(", cut to {searched} to match {lesser}");
        }
        ring.channels.truncate(searched);
        tree.channels.truncate(searched);

        let collnet = first.collnet_chain.as_ref().or(first.collnet_direct.as_ref());
        if collnet.is_none() && nodes > 1 && settings.is_on(settings::COLLNET_ENABLE)? {
            warnings.add("CollNet is left out: its graphs are not searched, and no graph file gives them");
        }
        let growth = Growth {
            collnet: ranks > nodes && collnet.is_some_and(|graph| graph.intra_gb_s > graph.inter_gb_s),
            fast_rings: nodes > 1 && ring.intra_gb_s > 45.0 && kinds.iter().all(|node| node.sm[0] >= 90),
            multiplier: match (first.dialect, multiplier) {
                (Dialect::Nccl, Some(_)) => {
                    return Err(Error::invalid("--nc", "only RCCL has this multiplier"));
                }
                (Dialect::Rccl, given) if searched <= 16 => given.unwrap_or(2),
                _ => 1,
            },
        };
        let mut count = |settings| -> Result<Count> {
            Ok(Count::new(searched, how.clone(), growth, &Limits::new(settings, first.dialect, warnings)?))
        };
        let (count, unbounded) = (count(settings)?, count(&Settings::default())?);
        Ok(Self { kinds, members, ranks, nodes, ring, tree, count, unbounded })
    }

    /// The node of rank 0.
    pub fn first(&self) -> &Node {
        &self.kinds[0]
    }

    pub(super) fn kinds(&self) -> &[Node] {
        &self.kinds
    }

    /// How NCCL would reduce inside NVSwitches, if every node can and the settings let it.
    pub(super) fn nvls(&self, settings: &Settings) -> Result<Option<Nvls>> {
        let is_on = settings.integer(settings::NVLS_ENABLE, 0..=2)? != Some(0);
        let each: Option<Vec<Nvls>> = self.kinds.iter().map(|node| node.nvls.filter(|_| is_on)).collect();
        Ok(each.into_iter().flatten().reduce(Nvls::agree))
    }

    /// The bus bandwidth of all searched rings together.
    pub fn ring_ceiling_gb_s(&self) -> f32 {
        self.total_gb_s(&self.ring)
    }

    pub(super) fn total_gb_s(&self, graph: &TopoGraph) -> f32 {
        graph.channels.len() as f32 * if self.nodes <= 2 { graph.intra_gb_s } else { graph.inter_gb_s }
    }

    pub fn wire(&self) -> Result<Channels> {
        if self.ranks > MAX_WIRED_RANKS {
            return Err(Error::Unsupported(format!(
                "{} ranks are too many to list: the limit is {MAX_WIRED_RANKS}",
                self.ranks
            )));
        }
        let shared: Vec<Arc<Orders>> = self.kinds.iter().map(|node| Arc::new(node.all_orders())).collect();
        let (orders, ranks) =
            self.members.iter().map(|(kind, ranks)| (shared[*kind].clone(), ranks.clone())).unzip();
        let swaps_rings = self.ring.cross_nic == 2 && self.ring.channels.len().is_multiple_of(2);
        Channels::new(Wiring::of_nodes(ranks), orders, self.count.sources.clone(), swaps_rings)
    }

    /// The name of the net that `rank` uses on each of `channels`, if its node has nets.
    pub fn nics(&self, channels: &Channels, rank: u32, direction: Direction) -> Option<Vec<String>> {
        let (number, (_, local)) = (channels.wiring.node_of(rank), channels.wiring.neighbours(rank));
        let node = &self.kinds[self.members[number as usize].0];
        let nic = |channel| node.nic(local, direction, channel, channels.searched(channel, number));
        (0..channels.count()).map(|channel| nic(channel).map(String::from)).collect()
    }

    /// Every rank's place in NCCL's CollNet direct, by rank. It is empty unless that is on.
    pub fn collnet(&self, channels: &Channels) -> Result<Vec<CollNetPlace>> {
        let most = self.kinds.iter().map(|node| node.devs.len()).max().unwrap_or(0);
        if self.kinds.iter().any(|node| node.collnet_direct.is_none()) {
            return Ok(Vec::new());
        } else if most > MAX_COLLNET_RANKS {
            return Err(Error::Unsupported(format!(
                "CollNet direct serves at most {MAX_COLLNET_RANKS} ranks a node, and there are {most}"
            )));
        }
        Ok((0..self.ranks).map(|rank| channels.collnet_direct(rank)).collect())
    }
}

fn agree(mut agreed: TopoGraph, other: &TopoGraph) -> TopoGraph {
    agreed.channels.truncate(other.channels.len());
    TopoGraph {
        intra_gb_s: agreed.intra_gb_s.min(other.intra_gb_s),
        inter_gb_s: agreed.inter_gb_s.min(other.inter_gb_s),
        intra_type: agreed.intra_type.max(other.intra_type),
        inter_type: agreed.inter_type.max(other.inter_type),
        same_channels: agreed.same_channels && other.same_channels,
        cross_nic: agreed.cross_nic.max(other.cross_nic),
        ..agreed
    }
}

impl ClusterSpec<'_> {
    /// Each node, and the positions of its ranks among those of the host.
    fn nodes_of_host(&self, gpus: usize, warnings: &mut Warnings) -> Result<Vec<(Node, Vec<u32>)>> {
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
            let machine = self.machine.trimmed(group, has_peers);
            Ok((Node::new(&machine, rules, self.graph_file, self.settings, warnings)?, places.collect()))
        };
        groups.iter().map(node).collect()
    }
}
