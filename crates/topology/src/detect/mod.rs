//! Finds a machine as NCCL does: each rank completes the topology file with its own GPU and the ports, trims what
//! it does not use, and the ranks of a node fuse what they saw.

mod complete;
mod host;
#[cfg(any(test, feature = "samples"))]
pub mod made_up;
mod nvml;
mod pcie;
mod ports;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use collbench_core::Result;
use collbench_core::settings::{self, Settings};

use complete::{Completer, find_pci};
pub use host::{CudaIdentity, Host, HostGpu};
use itertools::Itertools;
pub use nvml::NvLinkDomain;
pub use ports::{Adapter, NetworkKind};
use serde::{Deserialize, Serialize};

use super::load::load;
use super::machine::Machine;
use super::warnings::Warnings;
use super::xml::{Document, Element};

/// Where NVIDIA's daemon describes a virtual machine.
const DAEMON_FILE: &str = "var/run/nvidia-topologyd/virtualTopology.xml";

/// What one rank sees, or several together.
#[derive(Clone, Serialize, Deserialize)]
pub struct Detection {
    pub document: Document,
    /// The pairs of GPUs, by bus id, between which the driver refuses P2P.
    without_p2p: Vec<(String, String)>,
}

pub struct Detector<'a> {
    host: &'a Host,
    file: Option<&'a Document>,
    ports: Vec<ports::NetPort>,
}

/// The file that detection starts from, if there is one.
pub fn topology_file(host_root: &std::path::Path, settings: &Settings) -> Result<Option<Document>> {
    match settings.file(settings::TOPO_FILE, Document::read)? {
        None => Some(host_root.join(DAEMON_FILE))
            .filter(|path| path.exists())
            .map(|path| Document::read(&path))
            .transpose(),
        given => Ok(given),
    }
}

impl<'a> Detector<'a> {
    pub fn new(
        host: &'a Host,
        file: Option<&'a Document>,
        network: NetworkKind,
        settings: &Settings,
        warnings: &mut Warnings,
    ) -> Result<Self> {
        if let Some(file) = file
            && file.version("system", warnings)? != 1
        {
            return Err(file.root.error("only NCCL's version 1 can be completed on a machine"));
        }
        host.warnings.iter().for_each(|warning| warnings.add(warning));
        Ok(Self { host, file, ports: ports::find(host, network, settings, warnings)? })
    }

    /// What a job with a rank on every GPU sees.
    pub fn whole_host(&self, warnings: &mut Warnings) -> Detection {
        let each = self.host.gpus.iter().zip(0..).map(|(gpu, rank)| self.detect(Some((gpu, rank)), warnings));
        each.reduce(Detection::fuse).unwrap_or_else(|| self.detect(None, warnings))
    }

    /// What a rank sees: the ports, and its GPU if it has one.
    pub fn detect(&self, own: Option<(&HostGpu, u32)>, warnings: &mut Warnings) -> Detection {
        let empty = || Element::new("system").with("version", 1);
        let mut system = self.file.map_or_else(empty, |file| file.root.clone());
        // A file that was dumped elsewhere names that host.
        system.children.iter_mut().for_each(|cpu| cpu.attributes.retain(|(name, _)| name != "host_hash"));
        let mut completer = Completer { host: self.host, system, warnings };
        let mut without_p2p = Vec::new();
        if let Some((gpu, rank)) = own {
            let report = &gpu.report;
            if let Some(file) = self.file.filter(|file| find_pci(&file.root, &report.bus_id).is_none()) {
                let (name, index, bus_id) = (&file.name, report.index, &report.bus_id);
                let warning = format!("{name} does not place GPU {index} ({bus_id}), so sysfs does");
                completer.warnings.add(warning);
            }
            completer.add_gpu(gpu, rank);
            without_p2p.extend(report.without_p2p.iter().map(|other| (report.bus_id.clone(), other.clone())));
        }
        self.ports.iter().enumerate().for_each(|(dev, port)| completer.add_port(port, dev));
        trim(&mut completer.system);
        let name = self.file.map_or("this machine", |file| &file.name);
        Detection { document: Document::of(name, completer.system), without_p2p }
    }
}

impl Detection {
    /// Adds what a later rank saw.
    pub fn fuse(mut self, later: Self) -> Self {
        fuse(&mut self.document.root, later.document.root);
        self.without_p2p.extend(later.without_p2p);
        // A process that is confined to some of the GPUs counts its own from 0.
        let devs = self.devs();
        if !devs.values().all_unique() {
            renumber(&mut self.document.root, &Vec::from_iter(devs.into_keys()));
        }
        self
    }

    pub fn machine(&self, warnings: &mut Warnings) -> Result<Machine> {
        let devs = self.devs();
        let refused =
            self.without_p2p.iter().filter_map(|(from, to)| Some((*devs.get(from)?, *devs.get(to)?)));
        Ok(Machine { without_p2p: refused.collect(), ..load(&self.document, warnings)? })
    }

    /// Each GPU's index, by its bus id.
    fn devs(&self) -> BTreeMap<String, u32> {
        let gpus = self.document.root.descendants().into_iter().filter(|(_, child)| child.name == "gpu");
        gpus.filter_map(|(slot, gpu)| Some((slot.get("busid")?.into(), gpu.count("dev").ok()?))).collect()
    }
}

/// Gives each GPU its position among `bus_ids` as its index.
fn renumber(element: &mut Element, bus_ids: &[String]) {
    let dev = bus_ids.iter().position(|bus_id| element.get("busid") == Some(bus_id));
    for child in &mut element.children {
        match dev.filter(|_| child.name == "gpu") {
            Some(dev) => child.set("dev", dev),
            None => renumber(child, bus_ids),
        }
    }
}

/// Drops the devices that hold nothing in use, and says whether `element` does.
fn trim(element: &mut Element) -> bool {
    let mut is_used = element.is_marked;
    element.children.retain_mut(|child| {
        let holds_used = trim(child);
        is_used |= holds_used;
        holds_used || !["cpu", "pci", "nic", "net"].contains(&child.name.as_str())
    });
    is_used
}

/// Children are the same element if their names and all their attributes agree.
fn fuse(kept: &mut Element, later: Element) {
    for child in later.children {
        let is_same = |known: &&mut Element| {
            known.name == child.name
                && known.attributes.len() == child.attributes.len()
                && child.attributes.iter().all(|attribute| known.attributes.contains(attribute))
        };
        match kept.children.iter_mut().find(is_same) {
            Some(known) => fuse(known, child),
            None => kept.children.push(child),
        }
    }
}
