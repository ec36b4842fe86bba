//! One host, or the hosts of one NVLink domain, as a graph of devices and directed links.

use collbench_core::{Error, Result};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// The bandwidth of a link that never limits anything.
pub const UNLIMITED_GB_S: f32 = 5000.0;

/// Whose file it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dialect {
    #[default]
    Nccl,
    Rccl,
}

#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub dialect: Dialect,
    pub vertices: Vec<Vertex>,
    pub links: Vec<TopoLink>,
    /// These three are in the order of the file, which the search depends on.
    pub gpus: Vec<Gpu>,
    pub nets: Vec<Net>,
    pub cpus: Vec<Cpu>,
    /// One vertex stands for all NVSwitches.
    pub nvswitch: Option<usize>,
    /// The pairs of GPUs, by `dev`, between which the driver refuses P2P. A file does not say.
    pub without_p2p: Vec<(u32, u32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Cpu,
    Switch,
    Gpu,
    Nic,
    /// A port of a NIC.
    Net,
    NvSwitch,
    /// A device that the file places but does not describe. It has no links.
    Unused,
}

#[derive(Clone, Debug)]
pub struct Vertex {
    pub kind: Kind,
    /// A short name, such as `GPU 3`, and what else a drawing says.
    pub name: String,
    pub detail: String,
    /// The next device towards the CPU.
    pub parent: Option<usize>,
    /// The outgoing links, widest first.
    pub links: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    /// NVLink or xGMI.
    NvLink,
    C2c,
    Pci,
    BetweenCpus,
    Port,
}

#[derive(Clone, Copy, Debug)]
pub struct TopoLink {
    pub to: usize,
    pub kind: LinkKind,
    pub gb_s: f32,
}

#[derive(Clone, Debug)]
pub struct Gpu {
    pub vertex: usize,
    /// The driver's index, by which graph files name it. In an NVLink domain, each host's follow on from the last's.
    pub dev: u32,
    pub rank: u32,
    /// 90 is compute capability 9.0.
    pub sm: u32,
    /// How many NVLinks or xGMI links it has.
    pub links: u32,
    pub gdr: bool,
}

#[derive(Clone, Debug)]
pub struct Net {
    pub vertex: usize,
    pub name: String,
    pub dev: u32,
    /// The `guid` and `port`. Nets that agree in both share their bandwidth.
    pub port: (u64, i32),
    pub gb_s: f32,
    pub latency_us: f32,
    pub gdr: bool,
}

#[derive(Clone, Debug)]
pub struct Cpu {
    pub vertex: usize,
    /// Hosts are numbered in the order of the file.
    pub host: usize,
    pub make: Make,
    /// To each other CPU of its host.
    pub gb_s: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Make {
    Intel,
    Amd,
    Power,
    Other,
}

impl Machine {
    pub fn add(&mut self, kind: Kind, name: String, detail: String, parent: Option<usize>) -> usize {
        self.vertices.push(Vertex { kind, name, detail, parent, links: Vec::new() });
        self.vertices.len() - 1
    }

    /// Adds a link in one direction. Parallel links of one kind add up.
    pub fn connect(&mut self, from: usize, to: usize, kind: LinkKind, gb_s: f32) {
        match self.link(from, to, kind) {
            Some(link) => self.links[link].gb_s += gb_s,
            None => {
                self.vertices[from].links.push(self.links.len());
                self.links.push(TopoLink { to, kind, gb_s });
            }
        }
    }

    pub fn connect_both(&mut self, first: usize, second: usize, kind: LinkKind, gb_s: f32) {
        self.connect(first, second, kind, gb_s);
        self.connect(second, first, kind, gb_s);
    }

    /// Puts each vertex's links in the order that breaks ties between paths.
    pub fn sort_links(&mut self) {
        for Vertex { links, parent, .. } in &mut self.vertices {
            let upward = |link: &TopoLink| link.kind == LinkKind::Pci && Some(link.to) == *parent;
            links.sort_by(|&first, &second| {
                let (first, second) = (&self.links[first], &self.links[second]);
                upward(first).cmp(&upward(second)).then(second.gb_s.total_cmp(&first.gb_s))
            });
        }
    }

    pub fn link(&self, from: usize, to: usize, kind: LinkKind) -> Option<usize> {
        let matches = |&link: &usize| self.links[link].to == to && self.links[link].kind == kind;
        self.vertices[from].links.iter().copied().find(matches)
    }

    pub fn links_of(&self, vertex: usize) -> impl Iterator<Item = &TopoLink> {
        self.vertices[vertex].links.iter().map(|&link| &self.links[link])
    }

    /// The summed bandwidth of a vertex's links of one kind.
    pub fn width_gb_s(&self, vertex: usize, kind: LinkKind) -> f32 {
        self.links_of(vertex).filter(|link| link.kind == kind).fold(0.0, |sum, link| sum + link.gb_s)
    }

    /// The bandwidth of the link to a vertex's parent, if it has one.
    pub fn uplink_gb_s(&self, vertex: usize) -> Option<f32> {
        let upward = |link: &&TopoLink| {
            Some(link.to) == self.vertices[vertex].parent
                && matches!(link.kind, LinkKind::Pci | LinkKind::Port)
        };
        self.links_of(vertex).find(upward).map(|link| link.gb_s)
    }

    /// The CPU that a device is plugged into.
    pub fn cpu_above(&self, vertex: usize) -> usize {
        self.vertices[vertex].parent.map_or(vertex, |parent| self.cpu_above(parent))
    }

    pub fn host_of(&self, vertex: usize) -> usize {
        let above = self.cpu_above(vertex);
        self.cpus.iter().find(|cpu| cpu.vertex == above).map_or(0, |cpu| cpu.host)
    }

    pub fn hosts(&self) -> usize {
        self.cpus.iter().map(|cpu| cpu.host + 1).max().unwrap_or(1)
    }

    /// NCCL's graph files number an NVLink domain's devices in another way.
    pub fn suits_graph_files(&self) -> Result<()> {
        match self.hosts() {
            1 => Ok(()),
            hosts => {
                Err(Error::Unsupported(format!("graph files are for one host, and the topology has {hosts}")))
            }
        }
    }

    /// The make of the CPU at `vertex`, if there is one there.
    pub fn make_at(&self, vertex: usize) -> Option<Make> {
        self.cpus.iter().find(|cpu| cpu.vertex == vertex).map(|cpu| cpu.make)
    }

    /// NCCL judges a host by its first CPU.
    pub fn make(&self) -> Make {
        self.cpus.first().map_or(Make::Other, |cpu| cpu.make)
    }

    /// Whether the driver refuses P2P between the GPUs at two vertices.
    pub fn refuses_p2p(&self, from: usize, to: usize) -> bool {
        let dev = |vertex| self.gpus.iter().find(|gpu| gpu.vertex == vertex).map(|gpu| gpu.dev);
        dev(from).zip(dev(to)).is_some_and(|pair| self.without_p2p.contains(&pair))
    }

    pub fn lowest_sm(&self) -> u32 {
        self.gpus.iter().map(|gpu| gpu.sm).min().unwrap_or(0)
    }

    /// The GPUs by rank.
    pub fn ranked_gpus(&self) -> Vec<&Gpu> {
        self.gpus.iter().sorted_by_key(|gpu| gpu.rank).collect()
    }

    /// The machine as a job sees it that uses only the GPUs `devs`, and the network or not.
    pub fn trimmed(&self, devs: &[u32], with_network: bool) -> Self {
        let mut machine = self.clone();
        let gpus = machine.gpus.extract_if(.., |gpu| !devs.contains(&gpu.dev)).map(|gpu| gpu.vertex);
        let gone: Vec<usize> =
            gpus.chain(machine.nets.extract_if(.., |_| !with_network).map(|net| net.vertex)).collect();
        for (index, vertex) in machine.vertices.iter_mut().enumerate() {
            vertex.links.retain(|&link| !gone.contains(&index) && !gone.contains(&self.links[link].to));
        }
        machine
    }
}
