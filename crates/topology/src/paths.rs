//! The path from each GPU and net to each other, under NCCL's rules for P2P, PXN and GPUDirect RDMA.

use collbench_core::settings::{self, Settings};
use collbench_core::{Result, named_enum};
use itertools::{Itertools, iproduct};

use super::machine::{Gpu, Kind, LinkKind, Machine, Make, Net, UNLIMITED_GB_S};

named_enum! {
    /// What a path crosses, from best to worst.
    pub enum PathType as "path type" {
        Loc = "LOC",
        Nvl = "NVL",
        Nvb = "NVB",
        C2c = "C2C",
        Pix = "PIX",
        Pxb = "PXB",
        Pxn = "PXN",
        Phb = "PHB",
        Sys = "SYS",
        Net = "NET",
        Dis = "DIS",
    }
}

impl PathType {
    /// The next type, unless that is no path at all.
    pub fn worse(self) -> Option<Self> {
        Self::ALL.get(self as usize + 1).copied().filter(|&next| next != Self::Dis)
    }

    /// A name, or one of the numbers that older versions of NCCL took.
    fn level(text: &str) -> Result<Self> {
        match text.parse::<usize>() {
            Ok(number) => Ok([Self::Loc, Self::Pix, Self::Pxb, Self::Phb, Self::Sys][number.min(4)]),
            Err(_) => text.parse(),
        }
    }
}

/// The settings that shape paths.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    p2p_level: Option<PathType>,
    gdr_level: PathType,
    pxn: bool,
    network_inside_host: bool,
}

impl Rules {
    pub fn new(settings: &Settings) -> Result<Self> {
        let p2p_level = settings.parsed(settings::P2P_LEVEL, PathType::level)?;
        Ok(Self {
            p2p_level: if settings.is_on(settings::P2P_DISABLE)? { Some(PathType::Loc) } else { p2p_level },
            gdr_level: settings.parsed(settings::NET_GDR_LEVEL, PathType::level)?.unwrap_or(PathType::Pxb),
            pxn: !settings.is_on(settings::PXN_DISABLE)?,
            network_inside_host: !settings.is_on(settings::NET_DISABLE_INTRA)?,
        })
    }

    /// The worst path on which two GPUs may use P2P.
    fn p2p_level(self, machine: &Machine) -> PathType {
        let small_amd = machine.make() == Make::Amd && machine.gpus.len() <= 2;
        self.p2p_level.unwrap_or(if small_amd { PathType::Sys } else { PathType::Pxb })
    }

    /// Whether no two GPUs may use P2P, on any machine.
    pub fn disables_p2p(self) -> bool {
        self.p2p_level == Some(PathType::Loc)
    }

    /// The pairs of GPUs that are too far apart for P2P.
    pub fn beyond_p2p_level(self, machine: &Machine) -> impl Iterator<Item = (&Gpu, &Gpu)> {
        machine.gpus.iter().flat_map(move |to| {
            let paths = shortest_paths(machine, to.vertex);
            let is_beyond = move |from: &&Gpu| paths[from.vertex].kind > self.p2p_level(machine);
            machine.gpus.iter().filter(is_beyond).map(move |from| (from, to))
        })
    }

    /// For a job whose nodes are already settled.
    pub fn without_network_inside_host(self) -> Self {
        Self { network_inside_host: false, ..self }
    }
}

#[derive(Clone, Debug)]
pub struct TopoPath {
    pub links: Vec<usize>,
    /// Of the narrowest link.
    pub gb_s: f32,
    pub kind: PathType,
}

pub struct Paths<'a> {
    pub machine: &'a Machine,
    /// By destination and then source. Only CPUs, GPUs and nets are destinations.
    towards: Vec<Vec<TopoPath>>,
}

impl<'a> Paths<'a> {
    pub fn new(machine: &'a Machine, rules: Rules) -> Self {
        let towards = machine.vertices.iter().enumerate().map(|(index, vertex)| match vertex.kind {
            Kind::Cpu | Kind::Gpu | Kind::Net => shortest_paths(machine, index),
            _ => Vec::new(),
        });
        let mut paths = Self { machine, towards: towards.collect() };
        let p2p_level = rules.p2p_level(machine);
        for (from, to) in paths.gpu_pairs() {
            if paths.get(from, to).kind > p2p_level || machine.refuses_p2p(from, to) {
                paths.reroute(from, paths.nearest_cpu(to), to);
            }
        }
        for net in &machine.nets {
            machine.gpus.iter().for_each(|gpu| paths.route_to_net(gpu, net, rules));
        }
        if rules.network_inside_host {
            paths.prefer_network();
        }
        paths
    }

    pub fn get(&self, from: usize, to: usize) -> &TopoPath {
        &self.towards[to][from]
    }

    /// The vertices of every two different GPUs, both ways round.
    pub fn gpu_pairs(&self) -> impl Iterator<Item = (usize, usize)> + use<'a> {
        let gpus = &self.machine.gpus;
        iproduct!(gpus, gpus).map(|(from, to)| (from.vertex, to.vertex)).filter(|(from, to)| from != to)
    }

    /// The vertices of every GPU and net.
    pub fn net_pairs(&self) -> impl Iterator<Item = (usize, usize)> + use<'a> {
        let Machine { gpus, nets, .. } = self.machine;
        iproduct!(gpus, nets).map(|(from, to)| (from.vertex, to.vertex))
    }

    /// The `dev`s of each set of GPUs that paths up to `worst` hold together, by lowest rank.
    pub fn groups(&self, worst: PathType) -> Vec<Vec<u32>> {
        let gpus = self.machine.ranked_gpus();
        // Each GPU in turn merges the groups that it reaches.
        let mut groups: Vec<Vec<usize>> = Vec::new();
        for later in 0..gpus.len() {
            let reaches = |&earlier: &usize| self.get(gpus[later].vertex, gpus[earlier].vertex).kind <= worst;
            let merged = groups.extract_if(.., |group| group.iter().any(reaches)).flatten().chain([later]);
            let merged = merged.sorted().collect();
            groups.push(merged);
        }
        groups.iter().sorted().map(|group| group.iter().map(|&gpu| gpus[gpu].dev).collect()).collect()
    }

    /// The nets that a GPU takes in turn for its channels, as indexes into the machine's nets.
    pub fn local_nets(&self, gpu: &Gpu) -> Vec<usize> {
        let nets = self.best(gpu.vertex, self.machine.nets.iter().map(|net| net.vertex));
        let Some(&first) = nets.first() else { return Vec::new() };
        let candidates = self.best_gpus(&self.machine.nets[first]).len().max(1);
        // Mirrored bits spread neighbouring GPUs over distant nets.
        let start = match nets.len() {
            count @ 2.. if count.is_power_of_two() => gpu.dev.reverse_bits() >> (32 - count.ilog2()),
            _ => gpu.dev,
        };
        (0..nets.len().div_ceil(candidates)).map(|turn| nets[(start as usize + turn) % nets.len()]).collect()
    }

    fn best_gpus(&self, net: &Net) -> Vec<usize> {
        self.best(net.vertex, self.machine.gpus.iter().map(|gpu| gpu.vertex))
    }

    /// The positions of the targets that are reached with the most bandwidth, and then the best type.
    fn best(&self, from: usize, targets: impl Iterator<Item = usize>) -> Vec<usize> {
        let paths: Vec<&TopoPath> = targets.map(|to| self.get(from, to)).collect();
        (0..paths.len()).min_set_by(|&first, &second| {
            let (first, second) = (paths[first], paths[second]);
            second.gb_s.total_cmp(&first.gb_s).then(first.kind.cmp(&second.kind))
        })
    }

    /// The vertex of the first of a net's best GPUs to take it.
    pub fn owner(&self, net: &Net) -> Option<usize> {
        let turn = |gpu: usize| {
            let gpu = &self.machine.gpus[gpu];
            let turn =
                self.local_nets(gpu).iter().position(|&local| self.machine.nets[local].dev == net.dev)?;
            Some((turn, gpu.vertex))
        };
        let (_, vertex) = self.best_gpus(net).into_iter().filter_map(turn).min_by_key(|&(turn, _)| turn)?;
        Some(vertex)
    }

    fn route_to_net(&mut self, gpu: &Gpu, net: &Net, rules: Rules) {
        let mut sender = gpu.vertex;
        if rules.pxn
            && let Some(owner) = self.owner(net).filter(|&owner| owner != gpu.vertex)
        {
            let (own, relayed) = (self.get(gpu.vertex, net.vertex), self.get(owner, net.vertex));
            if relayed.kind <= PathType::Pxb
                && self.get(owner, gpu.vertex).kind <= PathType::Nvl
                && self.machine.host_of(owner) == self.machine.host_of(gpu.vertex)
                && (relayed.gb_s > own.gb_s || own.kind > PathType::Pxb)
            {
                self.reroute(gpu.vertex, owner, net.vertex);
                self.towards[net.vertex][gpu.vertex].kind = PathType::Pxn;
                sender = owner;
            }
        }
        let is_direct = gpu.gdr && net.gdr && self.get(sender, net.vertex).kind <= rules.gdr_level;
        if self.get(gpu.vertex, net.vertex).kind < PathType::Phb && !is_direct {
            let cpu = self.nearest_cpu(gpu.vertex);
            self.reroute(net.vertex, cpu, gpu.vertex);
            self.reroute(gpu.vertex, cpu, net.vertex);
        }
    }

    /// Marks the pairs of GPUs that reach each other faster through the network than inside the host.
    fn prefer_network(&mut self) {
        for (from, to) in self.gpu_pairs() {
            let inside_gb_s = self.get(from, to).gb_s;
            let has_faster_net = |gpu: usize| {
                let mut paths = self.machine.nets.iter().map(|net| self.get(gpu, net.vertex));
                paths.any(|path| path.kind <= PathType::Pxb && path.gb_s > inside_gb_s)
            };
            if has_faster_net(from) && has_faster_net(to) {
                self.towards[to][from].kind = PathType::Net;
            }
        }
    }

    fn nearest_cpu(&self, gpu: usize) -> usize {
        let cpus = self.machine.cpus.iter().filter(|cpu| cpu.host == self.machine.host_of(gpu));
        let vertices = cpus.map(|cpu| cpu.vertex);
        vertices.min_by_key(|&cpu| self.get(gpu, cpu).links.len()).expect("a host has a CPU")
    }

    fn reroute(&mut self, from: usize, through: usize, to: usize) {
        let (first, second) = (self.get(from, through), self.get(through, to));
        self.towards[to][from] = TopoPath {
            links: [&first.links[..], &second.links].concat(),
            gb_s: first.gb_s.min(second.gb_s),
            kind: first.kind.max(second.kind),
        };
    }
}

/// Every vertex's path to `goal`: the fewest hops, then the widest, then the first found.
fn shortest_paths(machine: &Machine, goal: usize) -> Vec<TopoPath> {
    let kind_of = |vertex: usize| machine.vertices[vertex].kind;
    let mut paths =
        vec![TopoPath { links: Vec::new(), gb_s: 0.0, kind: PathType::Dis }; machine.vertices.len()];
    paths[goal] = TopoPath { links: Vec::new(), gb_s: UNLIMITED_GB_S, kind: PathType::Loc };
    let mut frontier = vec![goal];
    while !frontier.is_empty() {
        for near in std::mem::take(&mut frontier) {
            let rest = paths[near].clone();
            let is_relay = near != goal && kind_of(near) == Kind::Gpu;
            for link in machine.links_of(near) {
                let (far, gb_s) = (link.to, rest.gb_s.min(link.gb_s));
                let may_relay =
                    link.kind == LinkKind::NvLink && kind_of(far) == Kind::Gpu && rest.links.len() == 1;
                let known = &paths[far];
                let is_better =
                    (known.gb_s == 0.0 || known.links.len() > rest.links.len()) && known.gb_s < gb_s;
                let Some(back) =
                    machine.link(far, near, link.kind).filter(|_| is_better && (may_relay || !is_relay))
                else {
                    continue;
                };
                let kind = match (link.kind, kind_of(near), kind_of(far)) {
                    (LinkKind::Port, ..) => PathType::Loc,
                    (LinkKind::NvLink, ..) if is_relay && rest.kind == PathType::Nvl => PathType::Nvb,
                    (LinkKind::NvLink, ..) => PathType::Nvl,
                    (LinkKind::C2c, ..) => PathType::C2c,
                    (LinkKind::BetweenCpus, ..) => PathType::Sys,
                    (LinkKind::Pci, Kind::Cpu, _) | (LinkKind::Pci, _, Kind::Cpu) => PathType::Phb,
                    (LinkKind::Pci, Kind::Switch, Kind::Switch) => PathType::Pxb,
                    (LinkKind::Pci, ..) => PathType::Pix,
                };
                paths[far] =
                    TopoPath { links: [&[back], &rest.links[..]].concat(), gb_s, kind: kind.max(rest.kind) };
                if !frontier.contains(&far) {
                    frontier.push(far);
                }
            }
        }
    }
    paths
}
