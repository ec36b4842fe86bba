//! NVLS, in which NVSwitches reduce and multicast: its heads and speeds, and its cost as NCCL 2.30 has it.
//!
//! A head is a GPU that pulls a share of the data through the switches, and sends that share between nodes.

use collbench_core::collective::Collective;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::graph::{MAX_SEARCHED, TopoGraph};
use super::machine::LinkKind;
use super::paths::{PathType, Paths};
use super::search::speeds;

const LATENCY_US: f32 = 25.0;
const TREE_HOP_US: f32 = 20.9;
/// Blackwell's speeds between nodes that NCCL 2.26 lacks.
const FAST_NETWORK_GB_S: [f32; 3] = [96.0, 86.0, 80.0];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Nvls {
    pub heads: usize,
    /// Each head's bandwidth through the switches, and to the network.
    pub intra_gb_s: f32,
    pub inter_gb_s: f32,
}

impl Nvls {
    /// There is none unless NVSwitches join more than two GPUs of Hopper or later, and two can be heads.
    pub fn search(paths: &Paths, given: Option<&TopoGraph>) -> Option<Self> {
        let machine = paths.machine;
        let switch = machine.nvswitch.filter(|_| machine.lowest_sm() >= 90 && machine.gpus.len() > 2)?;
        if paths.gpu_pairs().any(|(from, to)| paths.get(from, to).kind != PathType::Nvl) {
            return None;
        } else if let Some(TopoGraph { channels, intra_gb_s, inter_gb_s, .. }) = given {
            let nvls = Self { heads: channels.len(), intra_gb_s: *intra_gb_s, inter_gb_s: *inter_gb_s };
            return (nvls.heads > 1).then_some(nvls);
        }
        let widths = machine.gpus.iter().map(|gpu| machine.link(gpu.vertex, switch, LinkKind::NvLink));
        let switch_gb_s =
            widths.map(|link| link.map_or(0.0, |link| machine.links[link].gb_s)).reduce(f32::min)?;
        let network_gb_s = head_networks_gb_s(paths);
        let heads = network_gb_s.len().min(MAX_SEARCHED);
        let slowest_gb_s = network_gb_s[..heads].last().filter(|_| heads > 1)?;

        let is_fast = machine.lowest_sm() >= 100 && !machine.nets.is_empty();
        let speeds = FAST_NETWORK_GB_S.iter().filter(|_| is_fast).chain(speeds(machine));
        let mut speeds = speeds.copied().filter(|speed| speed <= slowest_gb_s);
        // Every GPU serves every head, and a head also carries its own share a second time.
        let intra_gb_s = speeds.clone().find(|speed| speed * (heads + 1) as f32 <= switch_gb_s)?;
        let doubled = speeds.clone().rfind(|&speed| speed >= 2.0 * intra_gb_s);
        Some(Self { heads, intra_gb_s, inter_gb_s: doubled.or(speeds.next())? })
    }

    /// What two nodes can both do.
    pub fn agree(self, other: Self) -> Self {
        Self {
            heads: self.heads.min(other.heads),
            intra_gb_s: self.intra_gb_s.min(other.intra_gb_s),
            inter_gb_s: self.inter_gb_s.min(other.inter_gb_s),
        }
    }

    /// What the switches give all heads together, with `local_ranks` in a node. For an all-reduce it is bus bandwidth.
    pub fn switch_gb_s(&self, collective: Collective, sm: u32, local_ranks: f32) -> f32 {
        let efficiency = if sm >= 100 { 0.74 } else { 0.85 };
        // An all-reduce's two halves overlap.
        let share = if collective == Collective::AllReduce { 2.0 } else { (local_ranks - 1.0) / local_ranks };
        (self.heads - 1) as f32 * self.intra_gb_s * efficiency * share
    }

    /// The limit that NCCL sets on all heads together, apart from the switches.
    pub fn limit_gb_s(&self, sm: u32, nodes: u32) -> f32 {
        let each_gb_s = match (nodes, sm) {
            (1, _) => self.inter_gb_s,
            (2, ..100) => (2.0 * self.inter_gb_s).min(57.7),
            (2, 100..) => (2.0 * self.inter_gb_s).min(96.0),
            (_, ..100) => self.inter_gb_s.min(45.5),
            (_, 100..) => self.inter_gb_s.min(80.0),
        };
        self.heads as f32 * each_gb_s
    }
}

/// The switches, and then up and down a tree of the nodes.
pub fn latency_us(nodes: u32, net_latency_us: f32) -> f32 {
    LATENCY_US + 2.0 * nodes.ilog2() as f32 * (TREE_HOP_US + 2.0 * net_latency_us)
}

/// How many channels NVLS runs on, whatever the rings have.
pub fn channels(sm: u32) -> u32 {
    if sm >= 100 { 32 } else { 16 }
}

/// Each head's bandwidth to the network, fastest first. On a lone node every GPU is a head, and has no such limit.
fn head_networks_gb_s(paths: &Paths) -> Vec<f32> {
    let machine = paths.machine;
    if machine.nets.is_empty() {
        return vec![f32::INFINITY; machine.gpus.len()];
    }
    let owned = machine.nets.iter().filter_map(|net| {
        let owner = paths.owner(net)?;
        Some((owner, net.port, paths.get(owner, net.vertex).gb_s))
    });
    let fastest_first = owned.sorted_by(|first, second| second.2.total_cmp(&first.2));
    fastest_first
        .unique_by(|&(owner, ..)| owner)
        .unique_by(|&(_, port, _)| port)
        .map(|(.., gb_s)| gb_s)
        .collect()
}
