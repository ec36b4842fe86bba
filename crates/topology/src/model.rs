//! NCCL 2.26's cost model: a latency and a bandwidth for each algorithm and protocol, and its choice for a size.
//!
//! It also costs NVLS, and the native engine's `direct` in the same terms. Arrays of three hold the figures for LL,
//! LL128 and Simple.

use collbench_core::collective::{Algorithm, Collective, Protocol};
use collbench_core::settings::{self, Restriction, Settings};
use collbench_core::{Error, Result};

use super::cluster::Cluster;
use super::correction::{Correction, Estimate};
use super::graph::{GraphPattern, TopoGraph};
use super::machine::{Dialect, Make};
use super::nvls::{self, Nvls};
use super::paths::PathType;
use super::warnings::Warnings;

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
    pub max_channels: u32,
    /// NCCL's own estimate, by which it chooses.
    pub nccl_time_us: f32,
    /// What a benchmark would measure, if the model [is corrected](Model::is_corrected), and otherwise NCCL's estimate.
    pub time_us: f32,
    pub algbw_gb_s: f32,
    pub busbw_gb_s: f32,
}

pub struct Model<'a> {
    cluster: &'a Cluster,
    collective: Collective,
    sm: u32,
    make: Make,
    /// Only NCCL has it.
    nvls: Option<Nvls>,
    pub(super) correction: Option<Correction>,
    /// The choices that are open, in the order that settles ties.
    pub costs: Vec<Cost>,
}

impl<'a> Model<'a> {
    /// NCCL's choices, as far as the settings allow them.
    pub fn new(
        cluster: &'a Cluster,
        collective: Collective,
        settings: &Settings,
        warnings: &mut Warnings,
    ) -> Result<Self> {
        let unsupported = |cause: &str| Err(Error::Unsupported(cause.into()));
        if cluster.first().dialect == Dialect::Rccl {
            return unsupported("the cost model is NCCL's, and does not hold for RCCL's topologies");
        } else if cluster.ranks == 1 {
            return unsupported("a single rank sends nothing, so there is nothing to predict");
        }
        let algorithms: &[Algorithm] = match collective {
            Collective::AllReduce => {
                &[Algorithm::Tree, Algorithm::Ring, Algorithm::Nvls, Algorithm::NvlsTree]
            }
            Collective::AllGather | Collective::ReduceScatter => {
                &[Algorithm::Ring, Algorithm::Nvls, Algorithm::Pat]
            }
            Collective::Broadcast | Collective::Reduce => &[Algorithm::Ring],
            _ => return unsupported(&format!("NCCL has no cost model for {collective}")),
        };
        let (open, mut model) = (Restriction::read(settings, collective)?, Self::bare(cluster, collective));
        model.nvls = cluster.nvls(settings)?;
        // No other kind of job has been measured.
        let is_measured =
            cluster.nodes == 1 && cluster.ring.intra_type == PathType::Nvl && !model.is_rooted();
        model.correction = Correction::of(model.sm).filter(|_| is_measured);
        for &algorithm in algorithms.iter().filter(|&&algorithm| open.allows_algorithm(algorithm)) {
            for &protocol in Protocol::ALL {
                let is_safe = protocol != Protocol::Ll128 || model.has_nccl_ll128(algorithm);
                if open.on_protocol(protocol).unwrap_or(is_safe)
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
            return unsupported(&format!(
                "NCCL_ALGO and NCCL_PROTO leave no modelled way to run {collective} here"
            ));
        }
        if cluster.nodes > 1 && settings.is_on(settings::COLLNET_ENABLE)? {
            warnings.add("CollNet is not modelled, and NCCL may choose it and beat these figures");
        }
        Ok(model)
    }

    /// A model with no choices of its own, which costs those that it is asked about.
    pub fn bare(cluster: &'a Cluster, collective: Collective) -> Self {
        let sm = cluster.kinds().iter().map(|node| node.sm[0]).min().unwrap_or(0);
        Self {
            cluster,
            collective,
            sm,
            make: cluster.first().make,
            nvls: None,
            correction: None,
            costs: Vec::new(),
        }
    }

    /// Whether its predictions are fitted to measurements, and not merely NCCL's estimates.
    pub fn is_corrected(&self) -> bool {
        self.correction.is_some()
    }

    /// `bytes` is the larger buffer.
    pub fn predict(&self, bytes: u64) -> Prediction {
        let timed = self.costs.iter().map(|cost| (cost, self.time_us(cost, bytes)));
        let (cost, nccl_time_us) =
            timed.min_by(|first, second| first.1.total_cmp(&second.1)).expect("a choice is open");
        let time_us = self.correction.map_or(nccl_time_us, |fit| fit.time_us(&self.estimate(cost, bytes)));
        let max_channels = match cost.algorithm {
            Algorithm::Nvls | Algorithm::NvlsTree => nvls::channels(self.sm),
            _ => self.channels(cost, bytes, self.cluster.count.sources.len() as u32),
        };
        let algbw_gb_s = bytes as f32 / (1000.0 * time_us);
        Prediction {
            bytes,
            algorithm: cost.algorithm,
            protocol: cost.protocol,
            max_channels,
            nccl_time_us,
            time_us,
            algbw_gb_s,
            busbw_gb_s: algbw_gb_s * self.ring_steps() / self.cluster.ranks as f32,
        }
    }

    fn estimate(&self, cost: &Cost, bytes: u64) -> Estimate {
        if let Some(nvls) = self.nvls.filter(|_| cost.algorithm == Algorithm::Nvls) {
            // NCCL's table also bounds a lone node by a speed between nodes, which nothing there crosses.
            let transfer_us = bytes as f32 / (1000.0 * self.nvls_gb_s(nvls, f32::INFINITY));
            return Estimate { hops_us: cost.latency_us, transfer_us, step_us: 0.0 };
        }
        let table = if cost.algorithm == Algorithm::Ring { &RING_US } else { &TREE_US };
        let transfer_us = self.time_us(cost, bytes) - cost.latency_us;
        let hops_us = cost.latency_us - table.base[cost.protocol as usize];
        Estimate { hops_us, transfer_us, step_us: transfer_us / self.ring_steps() }
    }

    /// How many of `count` channels a size is worth.
    pub fn channels(&self, cost: &Cost, bytes: u64, count: u32) -> u32 {
        (bytes / self.channel_bytes(cost)).clamp(1, count.into()) as u32
    }

    pub fn time_us(&self, cost: &Cost, bytes: u64) -> f32 {
        let Cost { algorithm, protocol, mut latency_us, mut algbw_gb_s } = *cost;
        let Cluster { ranks, nodes, count, .. } = self.cluster;
        let is_x86_blackwell = self.sm >= 100 && matches!(self.make, Make::Intel | Make::Amd);
        if (algorithm == Algorithm::Tree || algorithm == Algorithm::NvlsTree && is_x86_blackwell)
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

    pub fn is_ll128_safe(&self, algorithm: Algorithm) -> bool {
        [70, 80, 90, 100, 120].contains(&self.sm) && self.has_paths_for_ll128(algorithm)
    }

    /// The NCCL that runs on B300 is later than 2.26, and trusts it too.
    fn has_nccl_ll128(&self, algorithm: Algorithm) -> bool {
        self.is_ll128_safe(algorithm) || self.sm == 103 && self.has_paths_for_ll128(algorithm)
    }

    fn has_paths_for_ll128(&self, algorithm: Algorithm) -> bool {
        let graph = if algorithm == Algorithm::Ring { &self.cluster.ring } else { &self.cluster.tree };
        self.cluster.kinds().iter().all(|node| node.sm[1] == self.sm)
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

    fn inside_us(&self, algorithm: Algorithm, graph: &TopoGraph) -> [f32; 3] {
        match (algorithm, graph.intra_type) {
            (Algorithm::Ring, PathType::Nvl) => RING_US.nvlink,
            (Algorithm::Ring, _) => RING_US.pci,
            (_, PathType::Nvl) => TREE_US.nvlink,
            _ if self.make == Make::Power => POWER_TREE_PCI_US,
            _ => TREE_US.pci,
        }
    }

    /// There is none for CollNet, or for PAT and NVLS where NCCL would not run them.
    pub fn cost(&self, algorithm: Algorithm, protocol: Protocol) -> Option<Cost> {
        let Cluster { ranks, nodes, tree, .. } = self.cluster;
        let (latency_us, algbw_gb_s) = match algorithm {
            Algorithm::Ring => (self.ring_latency_us(protocol), self.ring_gb_s(protocol)),
            Algorithm::Tree => {
                let (inside_us, network_us) = self.hops_us(algorithm, protocol);
                let one_way_us = (ranks / nodes - 1) as f32 * inside_us + nodes.ilog2() as f32 * network_us;
                (TREE_US.base[protocol as usize] + 2.0 * one_way_us, self.tree_gb_s(protocol))
            }
            Algorithm::Direct => self.direct(protocol),
            Algorithm::Pat if ranks == nodes && protocol == Protocol::Simple => {
                let network_us = self.hops_us(algorithm, protocol).1;
                (
                    8.0 + nodes.ilog2() as f32 * network_us / 3.5 + 2.8 * *ranks as f32,
                    0.75 * self.cluster.total_gb_s(tree),
                )
            }
            // Without CollNet, NVLS serves one node and its tree serves several.
            Algorithm::Nvls | Algorithm::NvlsTree
                if protocol == Protocol::Simple && (algorithm == Algorithm::Nvls) == (*nodes == 1) =>
            {
                let nvls = self.nvls?;
                (
                    nvls::latency_us(*nodes, tree.net_latency_us),
                    self.nvls_gb_s(nvls, nvls.limit_gb_s(self.sm, *nodes)),
                )
            }
            _ => return None,
        };
        Some(Cost { algorithm, protocol, latency_us, algbw_gb_s })
    }

    /// The latency and bandwidth of all pairs, which NCCL lacks, from the figures for its rings. Each of a ring's
    /// laps is one hop here, but the pairs share whatever link is busiest, and a node's ranks share its network.
    fn direct(&self, protocol: Protocol) -> (f32, f32) {
        let Cluster { ranks, nodes, .. } = self.cluster;
        let (inside_us, network_us) = self.hops_us(Algorithm::Ring, protocol);
        let hop_us = if *nodes > 1 { network_us } else { inside_us };
        let all_pairs_gb_s =
            self.cluster.kinds().iter().map(|node| node.all_pairs_gb_s).fold(f32::MAX, f32::min);
        let mut share = (all_pairs_gb_s / self.cluster.ring_ceiling_gb_s()).min(1.0);
        if *nodes > 1 {
            let local = (ranks / nodes) as f32;
            share = share.min((ranks - 1) as f32 / (local * (*ranks as f32 - local)));
        }
        (RING_US.base[protocol as usize] + self.laps() * hop_us, share * self.ring_gb_s(protocol))
    }

    fn nvls_gb_s(&self, nvls: Nvls, limit_gb_s: f32) -> f32 {
        let (ranks, nodes) = (self.cluster.ranks as f32, self.cluster.nodes as f32);
        let gb_s = nvls.switch_gb_s(self.collective, self.sm, ranks / nodes).min(limit_gb_s);
        if self.collective == Collective::AllReduce { gb_s * ranks / self.ring_steps() } else { gb_s }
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
        let total = self.cluster.total_gb_s(ring);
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
        let total = (0.92 * self.cluster.total_gb_s(tree)).min(channels * caps.tree);
        let ll128_share = if self.cluster.nodes == 1 { 7.0 / 9.0 } else { 15.0 / 16.0 };
        let bus = [caps.ll.min(total / 3.8), (total * ll128_share).min(channels * caps.tree_ll128), total];
        bus[protocol as usize] * 0.5 * if tree.pattern == GraphPattern::Tree { 0.85 } else { 1.0 }
    }
}
