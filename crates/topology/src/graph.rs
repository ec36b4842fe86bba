//! What a search finds for one node, and the graph files that hold it.

use std::path::Path;

use collbench_core::{Error, Result, named_enum};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::machine::Machine;
use super::paths::PathType;
use super::warnings::Warnings;
use super::xml::{Document, Element, amount, hexadecimal};

/// The most channels of one graph.
pub const MAX_SEARCHED: usize = 32;

/// The `id`s of graph files.
pub const RING: u32 = 0;
pub const TREE: u32 = 1;
pub const COLLNET_CHAIN: u32 = 2;
pub const NVLS: u32 = 3;
pub const COLLNET_DIRECT: u32 = 4;

named_enum! {
    /// Which GPUs of a channel talk to the network. Graph files number these from 1.
    pub enum GraphPattern as "pattern" {
        BalancedTree = "balanced tree" | "balanced_tree",
        SplitTree = "split tree" | "split_tree",
        Tree = "plain tree" | "tree",
        Ring = "ring",
        Nvls = "nvls",
        CollNetDirect = "collnet-direct",
    }
}

impl GraphPattern {
    pub fn number(self) -> u32 {
        self as u32 + 1
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TopoGraph {
    pub id: u32,
    pub pattern: GraphPattern,
    /// 0: a channel leaves by the port that it entered by. 1: by any. 2: channels swap ports in pairs.
    pub cross_nic: u32,
    /// Each channel's bandwidth inside the node and to the network.
    pub intra_gb_s: f32,
    pub inter_gb_s: f32,
    pub net_latency_us: f32,
    pub intra_type: PathType,
    pub inter_type: PathType,
    /// Whether all channels had to have one order.
    pub same_channels: bool,
    pub channels: Vec<Channel>,
}

/// GPUs and nets by their `dev`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Channel {
    pub gpus: Vec<u32>,
    /// The entry and the exit.
    pub nets: Option<[u32; 2]>,
}

/// The graphs of one file.
pub struct GraphFile {
    pub name: String,
    pub graphs: Vec<TopoGraph>,
}

impl GraphFile {
    pub fn read(path: &Path, warnings: &mut Warnings) -> Result<Self> {
        Self::load(&Document::read(path)?, warnings)
    }

    pub fn load(document: &Document, warnings: &mut Warnings) -> Result<Self> {
        if document.version("graphs", warnings)? != 1 {
            return Err(document.root.error("the version should be 1"));
        }
        let mut graphs: Vec<TopoGraph> = Vec::new();
        for element in document.root.named("graph") {
            let graph = TopoGraph::load(element)?;
            if graphs.iter().any(|other| other.id == graph.id) {
                return Err(element.error(format!("there is already a graph with id {}", graph.id)));
            }
            graphs.push(graph);
        }
        Ok(Self { name: document.name.clone(), graphs })
    }

    /// A graph without channels is searched as usual.
    pub(super) fn given(&self, id: u32) -> Option<&TopoGraph> {
        self.graphs.iter().find(|graph| graph.id == id && !graph.channels.is_empty())
    }

    /// The graph `id` if the file has channels for it. They must fit `machine`.
    pub fn graph(&self, id: u32, machine: &Machine, warnings: &mut Warnings) -> Result<Option<TopoGraph>> {
        machine.suits_graph_files()?;
        let Some(graph) = self.given(id) else { return Ok(None) };
        let devs = machine.gpus.iter().map(|gpu| gpu.dev).sorted().collect_vec();
        for (number, channel) in graph.channels.iter().enumerate() {
            let bad =
                |cause| Error::invalid(format_args!("{}: graph {id}, channel {number}", self.name), cause);
            if channel.gpus.iter().sorted().ne(&devs) {
                return Err(bad(format!("it lists the GPUs {:?}, and the node has {devs:?}", channel.gpus)));
            }
            if machine.nets.is_empty() {
                continue;
            }
            let is_missing = |dev: &u32| machine.nets.iter().all(|net| net.dev != *dev);
            match channel.nets.map(|nets| nets.into_iter().find(is_missing)) {
                Some(Some(dev)) => return Err(bad(format!("the node has no net {dev}"))),
                Some(None) => {}
                None => warnings
                    .add(format!("{}: it names no nets, so its speeds are those of a lone node", self.name)),
            }
        }
        Ok(Some(graph.clone()))
    }
}

/// A graph file, laid out as NCCL writes it.
pub fn graphs_to_xml<'a>(graphs: impl IntoIterator<Item = &'a TopoGraph>) -> String {
    Element::new("graphs").with("version", 1).holding(graphs.into_iter().map(TopoGraph::to_element)).to_xml()
}

impl TopoGraph {
    fn load(element: &Element) -> Result<Self> {
        let count = |name| element.count(name);
        let speed = |name| element.required(name, "a bandwidth in GB/s", amount);
        let path_type = |name| element.required(name, "a path type", |text| text.parse().ok());
        let (id, number, stated) = (count("id")?, count("pattern")?, count("nchannels")? as usize);
        let fits = |pattern: &GraphPattern| match id {
            RING => *pattern == GraphPattern::Ring,
            TREE => *pattern <= GraphPattern::Tree,
            _ => true,
        };
        let pattern =
            GraphPattern::ALL.iter().copied().filter(fits).find(|pattern| pattern.number() == number);
        let pattern =
            pattern.ok_or_else(|| element.error(format!("graph {id} cannot have pattern {number}")))?;
        let listed = element.named("channel").count();
        if stated > MAX_SEARCHED {
            return Err(element.error(format!("`nchannels` is over the limit of {MAX_SEARCHED}")));
        } else if stated != 0 && stated != listed {
            return Err(element.error(format!("`nchannels` is {stated}, but {listed} are listed")));
        }
        let channels = element.named("channel").take(stated).map(Channel::load);
        let graph = Self {
            id,
            pattern,
            cross_nic: count("crossnic")?,
            intra_gb_s: speed("speedintra")?,
            inter_gb_s: speed("speedinter")?,
            net_latency_us: element.optional("latencyinter", "a time in µs", amount)?.unwrap_or(0.0),
            intra_type: path_type("typeintra")?,
            inter_type: path_type("typeinter")?,
            same_channels: count("samechannels")? != 0,
            channels: channels.collect::<Result<_>>()?,
        };
        if stated != 0 && graph.intra_gb_s.min(graph.inter_gb_s) == 0.0 {
            return Err(element.error("it has channels, but a speed of 0"));
        }
        Ok(graph)
    }

    fn to_element(&self) -> Element {
        Element::new("graph")
            .with("id", self.id)
            .with("pattern", self.pattern.number())
            .with("crossnic", self.cross_nic)
            .with("nchannels", self.channels.len())
            .with("speedintra", self.intra_gb_s)
            .with("speedinter", self.inter_gb_s)
            .with("latencyinter", self.net_latency_us)
            .with("typeintra", self.intra_type)
            .with("typeinter", self.inter_type)
            .with("samechannels", u8::from(self.same_channels))
            .holding(self.channels.iter().map(Channel::to_element))
    }
}

impl Channel {
    fn load(element: &Element) -> Result<Self> {
        let dev = |device: &Element| {
            device.required("dev", "a hexadecimal index", |text| hexadecimal(text)?.try_into().ok())
        };
        let devs = |name| element.named(name).map(dev).collect::<Result<Vec<u32>>>();
        let nets = match devs("net")?[..] {
            [] => None,
            [entry, exit] => Some([entry, exit]),
            _ => {
                return Err(element.error("it should have two <net>s, an entry and an exit, or none"));
            }
        };
        Ok(Self { gpus: devs("gpu")?, nets })
    }

    fn to_element(&self) -> Element {
        let device = |name, dev: u32| {
            Element::new(name).with("dev", if dev == 0 { "0".into() } else { format!("{dev:#x}") })
        };
        let net = |end: usize| self.nets.map(|nets| device("net", nets[end]));
        let gpus = self.gpus.iter().map(|&dev| device("gpu", dev));
        Element::new("channel").holding(net(0).into_iter().chain(gpus).chain(net(1)))
    }
}
