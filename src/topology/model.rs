//! NCCL 2.26's cost model: a latency and a bandwidth for each algorithm and protocol, and its choice for a size.
//!
//! Arrays of three hold the figures for LL, LL128 and Simple.

use super::cluster::Cluster;
use super::graph::{Graph, Pattern};
use super::machine::{Dialect, Machine, Make};
use super::paths::PathType;
use super::xml::Warnings;
use crate::collective::{Algorithm, Collective, Protocol};
use crate::error::{Error, Result};
use crate::settings::{self, Settings};

const ALGORITHM_NAMES: [&str; 7] =
    ["Tree", "Ring", "PAT", "CollNetDirect", "CollNetChain", "NVLS", "NVLSTree"];
const PROTOCOL_NAMES: [&str; 3] = ["LL", "LL128", "Simple"];

/// An algorithm's fixed cost and the cost of each kind of hop, in µs.
struct Latencies {
    base: [f32; 3],
    nvlink: [f32; 3],
    pci: [f32; 3],
    network: [f32; 3],
}

const TREE_US: Latencies =
    Latencies { base: [6.8, 14., 8.4], nvlink: [0.6, 1.25, 4.], pci: [1., 1.9, 4.], network: [5., 8.5, 14.] };
const RING_US: Latencies = Latencies {
    base: [6.6, 14., 8.4],
    nvlink: [0.6, 1.9, 3.4],
    pci: [1., 2.5, 5.7],
    network: [2.7, 4., 14.],
};
const POWER_TREE_PCI_US: [f32; 3] = [1., 1.9, 5.7];

/// The share of its bandwidth that a tree reaches, in tenths, for sizes that double from 64 B to 256 MiB.
const TREE_TENTHS: [[u8; 23]; 3] = [
    [10, 10, 10, 10, 9, 8, 7, 7, 7, 7, 6, 5, 4, 4, 5, 6, 7, 8, 9, 10, 10, 10, 10],
    [10, 10, 10, 10, 10, 9, 8, 8, 8, 7, 6, 6, 6, 6, 6, 6, 8, 9, 9, 9, 9, 10, 10],
    [9, 9, 9, 9, 9, 9, 9, 8, 7, 6, 6, 5, 5, 5, 5, 6, 7, 8, 7, 7, 8, 9, 9],
];

/// What a GPU can reach, in GB/s: under LL in all, and otherwise on each channel.
struct Caps {
    ll: f32,
    ring_ll128: f32,
    tree_ll128: f32,
    tree: f32,
}

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Cost {
    pub algorithm: Algorithm,
    pub protocol: Protocol,
    pub latency_us: f32,
    pub algbw_gb_s: f32,
}

#[derive(Debug, serde::Serialize)]
pub struct Prediction {
    pub bytes: u64,
    pub algorithm: Algorithm,
    pub protocol: Protocol,
    /// The scheduler may use fewer still.
    pub max_channels: u64,
    pub time_us: f32,
    pub algbw_gb_s: f32,
    pub busbw_gb_s: f32,
}

pub struct Model<'a> {
    cluster: &'a Cluster,
    collective: Collective,
    sm: u32,
    make: Make,
    /// The choices that are open, in the order that settles ties.
    pub costs: Vec<Cost>,
}

impl<'a> Model<'a> {
    pub fn new(
        cluster: &'a Cluster,
        collective: Collective,
        settings: &Settings,
        warnings: &mut Warnings,
    ) -> Result<Self> {
        let machine = &cluster.first().machine;
        if machine.dialect == Dialect::Rccl {
            return Err(Error::Unsupported(
                "the cost model is NCCL's, and does not hold for RCCL's topologies".into(),
            ));
        } else if cluster.ranks == 1 {
            return Err(Error::Unsupported(
                "a single rank sends nothing, so there is nothing to predict".into(),
            ));
        }
        let algorithms: &[(Algorithm, &str)] = match collective {
            Collective::AllReduce => &[(Algorithm::Tree, "Tree"), (Algorithm::Ring, "Ring")],
            Collective::AllGather | Collective::ReduceScatter => {
                &[(Algorithm::Ring, "Ring"), (Algorithm::Pat, "PAT")]
            }
            Collective::Broadcast | Collective::Reduce => &[(Algorithm::Ring, "Ring")],
            _ => return Err(Error::Unsupported(format!("NCCL has no cost model for {collective}"))),
        };
        let allowed = |name, names: &[&'static str]| {
            settings.parsed(name, |text| settings::allowed(text, collective, names)).map(Option::flatten)
        };
        let open_algorithms = allowed(settings::ALGO, &ALGORITHM_NAMES)?.unwrap_or(ALGORITHM_NAMES.into());
        let open_protocols = allowed(settings::PROTO, &PROTOCOL_NAMES)?;
        let sm = cluster.machines().map(Machine::lowest_sm).min().unwrap_or(0);
        let mut model = Self { cluster, collective, sm, make: machine.make(), costs: Vec::new() };
        for &(algorithm, _) in algorithms.iter().filter(|(_, name)| open_algorithms.contains(name)) {
            for (&protocol, name) in Protocol::ALL.iter().zip(PROTOCOL_NAMES) {
                let is_safe = protocol != Protocol::Ll128 || model.is_ll128_safe(algorithm);
                if open_protocols.as_ref().map_or(is_safe, |open| open.contains(&name))
                    && let Some(cost) = model.cost(algorithm, protocol)
                {
                    if !is_safe {
                        warnings.add("NCCL_PROTO allows LL128, which can corrupt data on this hardware");
                    }
                    model.costs.push(cost);
                }
            }
        }
        if model.costs.is_empty() {
            return Err(Error::Unsupported(format!(
                "NCCL_ALGO and NCCL_PROTO leave no modelled way to run {collective} here"
            )));
        }
        if cluster.has_nvls
            && !model.is_rooted()
            && open_algorithms.iter().any(|name| name.starts_with("NVLS"))
        {
            warnings
                .add("NVLS is not modelled, and on this hardware NCCL may choose it and beat these figures");
        }
        if cluster.nodes > 1 && settings.is_on(settings::COLLNET_ENABLE)? {
            warnings.add("CollNet is not modelled, and NCCL may choose it and beat these figures");
        }
        Ok(model)
    }

    /// The bus bandwidth of all searched rings together.
    pub fn ring_ceiling_gb_s(&self) -> f32 {
        self.total_gb_s(&self.cluster.ring)
    }

    /// `bytes` is the larger buffer.
    pub fn predict(&self, bytes: u64) -> Prediction {
        let timed = self.costs.iter().map(|cost| (cost, self.time_us(cost, bytes)));
        let (cost, time_us) =
            timed.min_by(|first, second| first.1.total_cmp(&second.1)).expect("a choice is open");
        let algbw_gb_s = bytes as f32 / (1000.0 * time_us);
        Prediction {
            bytes,
            algorithm: cost.algorithm,
            protocol: cost.protocol,
            max_channels: (bytes / self.channel_bytes(cost))
                .clamp(1, self.cluster.count.sources.len() as u64),
            time_us,
            algbw_gb_s,
            busbw_gb_s: algbw_gb_s * self.ring_steps() / self.cluster.ranks as f32,
        }
    }

    fn time_us(&self, cost: &Cost, bytes: u64) -> f32 {
        let Cost { algorithm, protocol, mut latency_us, mut algbw_gb_s } = *cost;
        let Cluster { ranks, nodes, count, .. } = self.cluster;
        if algorithm == Algorithm::Tree
            && let Some(&tenths) = (bytes / 64)
                .checked_ilog2()
                .and_then(|size| TREE_TENTHS[protocol as usize].get(size as usize))
        {
            algbw_gb_s *= f32::from(tenths) / 10.0;
        }
        let fills_ring = bytes >= 64 * u64::from(*ranks) * count.sources.len() as u64;
        if (self.collective, algorithm, protocol)
            == (Collective::AllReduce, Algorithm::Ring, Protocol::Simple)
            && *nodes > 1
            && fills_ring
        {
            latency_us *= if self.sm < 80 { 1.9 } else { 1.4 };
        }
        latency_us + bytes as f32 / (1000.0 * algbw_gb_s)
    }

    /// The least that is worth a channel: its threads times a threshold for each.
    fn channel_bytes(&self, cost: &Cost) -> u64 {
        let ring = &self.cluster.ring;
        match (cost.algorithm, cost.protocol) {
            (Algorithm::Ring, Protocol::Ll) => 512 * 8 * u64::from(self.cluster.ranks),
            (_, Protocol::Ll) => 512 * 8,
            (_, Protocol::Ll128) => 640 * 8,
            (Algorithm::Ring, _) if ring.channels.len() as f32 * ring.intra_gb_s <= 12.0 => 256 * 64,
            _ => 512 * 64,
        }
    }

    fn is_ll128_safe(&self, algorithm: Algorithm) -> bool {
        let graph = if algorithm == Algorithm::Ring { &self.cluster.ring } else { &self.cluster.tree };
        self.cluster.machines().flat_map(|machine| &machine.gpus).all(|gpu| gpu.sm == self.sm)
            && [70, 80, 90, 100, 120].contains(&self.sm)
            && graph.intra_type <= PathType::Nvb
            && graph.inter_type <= if self.sm >= 90 { PathType::Pxn } else { PathType::Pxb }
    }

    fn is_rooted(&self) -> bool {
        matches!(self.collective, Collective::Broadcast | Collective::Reduce)
    }

    /// How often a ring passes through all ranks.
    fn laps(&self) -> f32 {
        if self.collective == Collective::AllReduce { 2.0 } else { 1.0 }
    }

    fn ring_steps(&self) -> f32 {
        let ranks = self.cluster.ranks as f32;
        if self.is_rooted() { ranks } else { self.laps() * (ranks - 1.0) }
    }

    fn total_gb_s(&self, graph: &Graph) -> f32 {
        graph.channels.len() as f32
            * if self.cluster.nodes <= 2 { graph.intra_gb_s } else { graph.inter_gb_s }
    }

    fn caps(&self) -> Caps {
        let scale = self.cluster.nodes.min(3) as usize - 1;
        let (lone_ll, ring_ll128, tree_ll128, tree) = match self.sm {
            ..80 => (39.0, 20.0, [20.0; 3], [26.5, 18.5, 10.0]),
            80..90 => (87.7, 20.0, [20.0; 3], [24.0, 23.6, 17.8]),
            90..100 => (141.0, 36.7, [36.7, 36.7, 29.0], [38.7, 41.4, 36.0]),
            100.. => (282.0, 73.4, [73.4, 73.4, 58.0], [77.4, 82.8, 72.0]),
        };
        let ll = if self.make == Make::Amd { [lone_ll, 22.5, 19.0] } else { [lone_ll, 39.0, 20.4] };
        Caps { ll: ll[scale], ring_ll128, tree_ll128: tree_ll128[scale], tree: tree[scale] }
    }

    /// A hop inside a node, and one between nodes.
    fn hops_us(&self, algorithm: Algorithm, protocol: Protocol) -> (f32, f32) {
        let Cluster { ranks, nodes, ring, tree, .. } = self.cluster;
        let (table, graph) = if algorithm == Algorithm::Ring { (&RING_US, ring) } else { (&TREE_US, tree) };
        let network = if ranks == nodes { TREE_US.network } else { table.network };
        // Simple flushes after it receives, which is another trip.
        let trips = if protocol == Protocol::Simple { 2.0 } else { 1.0 };
        (
            self.inside_us(algorithm, graph)[protocol as usize],
            network[protocol as usize] + trips * graph.net_latency_us,
        )
    }

    fn inside_us(&self, algorithm: Algorithm, graph: &Graph) -> [f32; 3] {
        match (algorithm, graph.intra_type) {
            (Algorithm::Ring, PathType::Nvl) => RING_US.nvlink,
            (Algorithm::Ring, _) => RING_US.pci,
            (_, PathType::Nvl) => TREE_US.nvlink,
            _ if self.make == Make::Power => POWER_TREE_PCI_US,
            _ => TREE_US.pci,
        }
    }

    fn cost(&self, algorithm: Algorithm, protocol: Protocol) -> Option<Cost> {
        let Cluster { ranks, nodes, tree, .. } = self.cluster;
        let (latency_us, algbw_gb_s) = match algorithm {
            Algorithm::Ring => (self.ring_latency_us(protocol), self.ring_gb_s(protocol)),
            Algorithm::Tree => {
                let (inside_us, network_us) = self.hops_us(algorithm, protocol);
                let one_way_us = (ranks / nodes - 1) as f32 * inside_us + nodes.ilog2() as f32 * network_us;
                (TREE_US.base[protocol as usize] + 2.0 * one_way_us, self.tree_gb_s(protocol))
            }
            _ if ranks == nodes && protocol == Protocol::Simple => {
                let network_us = self.hops_us(algorithm, protocol).1;
                (
                    8.0 + nodes.ilog2() as f32 * network_us / 3.5 + 2.8 * *ranks as f32,
                    0.75 * self.total_gb_s(tree),
                )
            }
            _ => return None,
        };
        Some(Cost { algorithm, protocol, latency_us, algbw_gb_s })
    }

    fn ring_latency_us(&self, protocol: Protocol) -> f32 {
        let Cluster { nodes, ring, .. } = self.cluster;
        let (index, is_simple) = (protocol as usize, protocol == Protocol::Simple);
        let base_us = RING_US.base[index];
        if self.is_rooted() {
            let (table, like) = if is_simple && !ring.same_channels {
                (&TREE_US, Algorithm::Tree)
            } else {
                (&RING_US, Algorithm::Ring)
            };
            let hop_us = if *nodes > 1 { table.network[index] } else { self.inside_us(like, ring)[index] };
            return base_us + hop_us * if ring.same_channels { 1.0 } else { self.ring_steps() };
        }
        let (mut inside_us, network_us) = self.hops_us(Algorithm::Ring, protocol);
        if *nodes > 1 {
            // The proxy's overhead sets the pace of every step.
            let proxy_us: f32 = if self.make == Make::Amd { 2.0 } else { 1.0 };
            inside_us = inside_us.max(if is_simple { 3.0 * proxy_us } else { proxy_us });
        }
        let crossings = self.laps() * (nodes - 1) as f32;
        base_us + (self.ring_steps() - crossings) * inside_us + crossings * network_us
    }

    fn ring_gb_s(&self, protocol: Protocol) -> f32 {
        let (ring, caps) = (&self.cluster.ring, self.caps());
        let total = self.total_gb_s(ring);
        let bus = [
            caps.ll.min(total / 2.0),
            (0.92 * total).min(ring.channels.len() as f32 * caps.ring_ll128),
            total,
        ];
        bus[protocol as usize] * self.cluster.ranks as f32 / self.ring_steps()
    }

    fn tree_gb_s(&self, protocol: Protocol) -> f32 {
        let (tree, caps) = (&self.cluster.tree, self.caps());
        let channels = tree.channels.len() as f32;
        let total = (0.92 * self.total_gb_s(tree)).min(channels * caps.tree);
        let ll128_share = if self.cluster.nodes == 1 { 7.0 / 9.0 } else { 15.0 / 16.0 };
        let bus = [caps.ll.min(total / 3.8), (total * ll128_share).min(channels * caps.tree_ll128), total];
        bus[protocol as usize] * 0.5 * if tree.pattern == Pattern::Tree { 0.85 } else { 1.0 }
    }
}
