//! Builds a machine from topology XML, and warns wherever NCCL would fall back in silence.

use std::collections::HashMap;

use collbench_core::Result;
use itertools::{Itertools, iproduct};

use super::hardware::{self, DEFAULT_PCI_GB_S};
use super::left_out::{is_gpu_class, undescribed, warn_of_unread};
use super::machine::{Cpu, Dialect, Gpu, Kind, LinkKind, Machine, Make, Net, UNLIMITED_GB_S};
use super::siblings;
use super::warnings::Warnings;
use super::xml::{Document, Element, amount, hexadecimal};

/// Limits that keep the search short. They hold a rack of GB200.
const MAX_GPUS: usize = 72;
const MAX_NETS: usize = 192;
const MAX_VERTICES: usize = 1024;
const DEFAULT_NET_MBIT_S: i32 = 10_000;
/// RCCL treats every GPU as this compute capability.
const AMD_SM: u32 = 60;

pub fn load(document: &Document, warnings: &mut Warnings) -> Result<Machine> {
    let dialect = match document.version("system", warnings)? {
        1 => Dialect::Nccl,
        2 => Dialect::Rccl,
        other => {
            return Err(document.root.error(format!("version {other} is neither NCCL's 1 nor RCCL's 2")));
        }
    };
    let machine = Machine { dialect, ..Machine::default() };
    let (by_bus_id, linked, read) = Default::default();
    let mut loader = Loader { warnings, machine, host: Host::default(), by_bus_id, linked, read };
    loader.warn_of_strangers(&document.root, &["cpu"]);
    let hosts = cpus_by_host(&document.root)?;
    for (number, cpus) in hosts.iter().enumerate() {
        loader.host = Host::after(&loader.machine, number, hosts.len());
        cpus.iter().try_for_each(|cpu| loader.cpu(cpu))?;
    }
    if loader.machine.cpus.is_empty() {
        return Err(document.root.error("there is no <cpu> in it"));
    }
    warn_of_unread(document, &loader.read, loader.warnings);
    loader.side_links()?;
    let mut machine = loader.machine;
    let cpus = machine.cpus.clone();
    for (from, to) in
        iproduct!(&cpus, &cpus).filter(|(from, to)| from.vertex != to.vertex && from.host == to.host)
    {
        machine.connect(from.vertex, to.vertex, LinkKind::BetweenCpus, from.gb_s);
    }
    machine.sort_links();
    siblings::compare(&machine, warnings);
    Ok(machine)
}

/// The hosts of an NVLink domain differ in `host_hash`. A CPU without one is on the first.
fn cpus_by_host(system: &Element) -> Result<Vec<Vec<&Element>>> {
    let hashed =
        system.named("cpu").map(|cpu| Ok((cpu.optional("host_hash", "hexadecimal", hexadecimal)?, cpu)));
    let cpus: Vec<(Option<u64>, &Element)> = hashed.collect::<Result<_>>()?;
    let first = cpus.iter().find_map(|(hash, _)| *hash);
    let mut hosts = cpus.iter().map(|&(hash, cpu)| (hash.or(first), cpu)).into_group_map();
    Ok(cpus.iter().filter_map(|(hash, _)| hosts.remove(&hash.or(first))).collect())
}

/// The host that is being read. Bus ids and indexes repeat between hosts.
#[derive(Default)]
struct Host {
    number: usize,
    /// What follows its devices' names: nothing, unless there are other hosts.
    suffix: String,
    /// What is added to the `dev` of its GPUs and of its nets.
    first_gpu: u32,
    first_net: u32,
}

impl Host {
    fn after(earlier: &Machine, number: usize, hosts: usize) -> Self {
        Self {
            number,
            suffix: if hosts > 1 { format!(" of host {number}") } else { String::new() },
            first_gpu: earlier.gpus.iter().map(|gpu| gpu.dev.saturating_add(1)).max().unwrap_or(0),
            first_net: earlier.nets.iter().map(|net| net.dev.saturating_add(1)).max().unwrap_or(0),
        }
    }
}

struct Loader<'a> {
    warnings: &'a mut Warnings,
    machine: Machine,
    host: Host,
    /// By host and bus id.
    by_bus_id: HashMap<(usize, u64), usize>,
    /// GPUs and switches, whose other links can be made only once every device is known.
    linked: Vec<(usize, &'a Element)>,
    /// The slots, GPUs and nets that were either added or warned of.
    read: Vec<&'a Element>,
}

fn bus_id(text: &str) -> Option<u64> {
    hexadecimal(&text.replace([':', '.'], ""))
}

impl<'a> Loader<'a> {
    fn warn(&mut self, element: &Element, message: impl Into<String>) {
        element.warn(self.warnings, message);
    }

    /// An integer whose absence changes results, and so draws a warning.
    fn integer_or(&mut self, element: &Element, name: &str, default: i32) -> Result<i32> {
        let found = element.integer(name)?;
        if found.is_none() {
            self.warn(element, format!("<{}> has no `{name}`; {default} is assumed", element.name));
        }
        Ok(found.unwrap_or(default))
    }

    /// Call it before adding a vertex for `element`.
    fn check_room(&self, element: &Element) -> Result<()> {
        match self.machine.vertices.len() {
            ..MAX_VERTICES => Ok(()),
            _ => Err(element.error(format!("there are more than {MAX_VERTICES} devices"))),
        }
    }

    /// NCCL skips elements that it does not know, so a misspelt one loses a device.
    fn warn_of_strangers(&mut self, element: &Element, known: &[&str]) {
        for child in element.children.iter().filter(|child| !known.contains(&child.name.as_str())) {
            self.warn(child, format!("<{}> inside <{}> is ignored", child.name, element.name));
        }
    }

    fn cpu(&mut self, element: &'a Element) -> Result<()> {
        self.check_room(element)?;
        self.warn_of_strangers(element, &["pci", "nic"]);
        let numa = self.integer_or(element, "numaid", -1)?;
        let [arch, vendor] = ["arch", "vendor"].map(|name| element.get(name).unwrap_or_default());
        let (family, model) = match arch.starts_with("x86_64") {
            true => (self.integer_or(element, "familyid", 0)?, self.integer_or(element, "modelid", 0)?),
            false => (0, 0),
        };
        let (make, gb_s) = hardware::cpu(arch, vendor, family, model).unwrap_or_else(|| {
            let cpu = format!("arch={arch:.40?} vendor={vendor:.40?}");
            self.warn(element, format!("{cpu} is no known CPU; links between CPUs are taken as unlimited"));
            (Make::Other, UNLIMITED_GB_S)
        });
        let mut detail = format!("{arch} {vendor}").trim().to_string();
        if let Some(hash) = element.get("host_hash").filter(|_| !self.host.suffix.is_empty()) {
            detail += &format!(", host_hash {hash}");
        }
        let vertex = self.machine.add(Kind::Cpu, format!("CPU {numa}{}", self.host.suffix), detail, None);
        self.machine.cpus.push(Cpu { vertex, host: self.host.number, make, gb_s });
        let mut virtual_nic = None;
        for child in &element.children {
            if child.name == "pci" {
                self.pci(child, vertex)?;
            } else if child.name == "nic" {
                let nic = *virtual_nic.get_or_insert_with(|| {
                    let nic = self.machine.add(Kind::Nic, "NIC".into(), "not on PCI".into(), Some(vertex));
                    self.machine.connect_both(vertex, nic, LinkKind::Pci, UNLIMITED_GB_S);
                    nic
                });
                self.nets(child, nic)?;
            }
        }
        Ok(())
    }

    fn pci(&mut self, element: &'a Element, parent: usize) -> Result<()> {
        self.check_room(element)?;
        self.warn_of_strangers(element, &["pci", "gpu", "nic", "pcilink"]);
        let id = (self.host.number, element.required("busid", "a bus id", bus_id)?);
        let bus = element.get("busid").unwrap_or_default().to_string();
        let (gpu, nic) = (element.named("gpu").next(), element.named("nic").next());
        self.read.extend([element].into_iter().chain(gpu));
        if let Some(gpu) = gpu {
            if gpu.get("rank").is_none() {
                self.warn(gpu, "a <gpu> without `rank` is left out");
                self.machine.add(Kind::Unused, "GPU".into(), format!("{bus}, no rank"), Some(parent));
                return Ok(());
            }
            if self.by_bus_id.contains_key(&id) {
                return Err(element.error(format!("the bus id {bus} is used twice")));
            }
            let vertex = self.gpu(gpu, &bus, parent)?;
            self.plug_in(element, id, vertex, parent)?;
        }
        if let Some(nic) = nic {
            let same_card = |&known: &usize| self.machine.vertices[known].kind == Kind::Nic;
            if let Some(known) = self.by_bus_id.get(&id).copied().filter(same_card) {
                return self.nets(nic, known);
            }
            let vertex = self.machine.add(Kind::Nic, "NIC".into(), bus, Some(parent));
            self.nets(nic, vertex)?;
            self.plug_in(element, id, vertex, parent)
        } else if gpu.is_some() {
            Ok(())
        } else if let Some(what) = undescribed(element) {
            self.warn(
                element,
                "a device without a <gpu> or <nic> is left out; NCCL would detect it on the machine",
            );
            self.machine.add(Kind::Unused, what.into(), format!("{bus}, not described"), Some(parent));
            Ok(())
        } else {
            let vertex = self.switch(element, bus, parent)?;
            self.plug_in(element, id, vertex, parent)
        }
    }

    /// Of two devices with one bus id, links lead to the first.
    fn plug_in(&mut self, slot: &Element, id: (usize, u64), vertex: usize, parent: usize) -> Result<()> {
        self.by_bus_id.entry(id).or_insert(vertex);
        let gb_s = self.pci_gb_s(slot)?;
        self.machine.connect_both(vertex, parent, LinkKind::Pci, gb_s);
        Ok(())
    }

    fn switch(&mut self, element: &'a Element, bus: String, parent: usize) -> Result<usize> {
        let vertex = self.machine.add(Kind::Switch, "PCI switch".into(), bus, Some(parent));
        self.linked.push((vertex, element));
        for child in element.named("pci") {
            if hardware::is_one_switch(Self::pci_ids(element)?, Self::pci_ids(child)?) {
                child.named("pci").try_for_each(|grandchild| self.pci(grandchild, vertex))?;
            } else {
                self.pci(child, vertex)?;
            }
        }
        Ok(vertex)
    }

    fn pci_ids(element: &Element) -> Result<[i32; 4]> {
        let id = |name| element.integer(name).map(Option::unwrap_or_default);
        Ok([id("vendor")?, id("device")?, id("subsystem_vendor")?, id("subsystem_device")?])
    }

    fn pci_gb_s(&mut self, element: &Element) -> Result<f32> {
        let speed = element.get("link_speed");
        let full_gb_s = speed.and_then(hardware::pci_gb_s).unwrap_or_else(|| {
            let fault = speed.map_or("<pci> has no `link_speed`".into(), |speed| {
                format!("link_speed={speed:.40?} is not a spelling that NCCL knows")
            });
            self.warn(element, format!("{fault}; {DEFAULT_PCI_GB_S} GB/s for 16 lanes is assumed"));
            DEFAULT_PCI_GB_S
        });
        let lanes = match self.integer_or(element, "link_width", 16)? {
            ..0 => return Err(element.error("`link_width` is negative")),
            0 => {
                self.warn(element, "`link_width` is 0; 16 is assumed");
                16
            }
            lanes => lanes,
        };
        Ok(full_gb_s * lanes as f32 / 16.0)
    }

    fn gpu(&mut self, element: &'a Element, bus: &str, parent: usize) -> Result<usize> {
        let count = |name| element.count(name);
        let (index, rank) = (count("dev")?, count("rank")?);
        let dev = index.saturating_add(self.host.first_gpu);
        let (sm, chip) = match self.machine.dialect {
            Dialect::Nccl => count("sm").map(|sm| (sm, format!("sm {sm}")))?,
            Dialect::Rccl => (AMD_SM, element.required("gcn", "text", |gcn| Some(format!("gcn {gcn}")))?),
        };
        if self.machine.gpus.iter().any(|other| other.dev == dev || other.rank == rank) {
            return Err(element.error(format!("another GPU has dev {index} or rank {rank}")));
        } else if self.machine.gpus.len() == MAX_GPUS {
            return Err(element.error(format!("there are more than {MAX_GPUS} GPUs")));
        }
        let gdr = self.integer_or(element, "gdr", 0)? != 0;
        let detail = format!("{bus}, rank {rank}, {chip}");
        let vertex =
            self.machine.add(Kind::Gpu, format!("GPU {index}{}", self.host.suffix), detail, Some(parent));
        self.machine.gpus.push(Gpu { vertex, dev, rank, sm, links: 0, gdr });
        self.linked.push((vertex, element));
        Ok(vertex)
    }

    fn nets(&mut self, nic_element: &'a Element, nic: usize) -> Result<()> {
        self.warn_of_strangers(nic_element, &["net"]);
        if nic_element.named("net").next().is_none() {
            self.warn(nic_element, "a <nic> without a <net> is left out");
        }
        for element in nic_element.named("net") {
            self.read.push(element);
            if element.get("dev").is_none() {
                self.warn(element, "a <net> without `dev` is left out");
                continue;
            } else if self.machine.nets.len() == MAX_NETS {
                return Err(element.error(format!("there are more than {MAX_NETS} nets")));
            }
            let index = element.count("dev")?;
            let dev = index.saturating_add(self.host.first_net);
            let mbit_s = element.integer("speed")?.filter(|&speed| speed > 0).unwrap_or_else(|| {
                self.warn(
                    element,
                    format!("<net> has no `speed` above 0; {DEFAULT_NET_MBIT_S} Mbit/s is assumed"),
                );
                DEFAULT_NET_MBIT_S
            });
            let guid = element.optional("guid", "hexadecimal", hexadecimal)?.unwrap_or(dev.into());
            let port = (guid, element.integer("port")?.unwrap_or(0));
            let latency_us = element.optional("latency", "a time in µs", amount)?.unwrap_or(0.0);
            let gdr = self.integer_or(element, "gdr", 0)? != 0;
            let name = element.get("name").unwrap_or("unnamed");
            let detail = format!("{name}, {}GPUDirect", if gdr { "" } else { "no " });
            let vertex =
                self.machine.add(Kind::Net, format!("NET {index}{}", self.host.suffix), detail, Some(nic));
            let gb_s = mbit_s as f32 / 8000.0;
            // NCCL counts a repeated net, but files every path under the first.
            if self.machine.nets.iter().any(|other| other.dev == dev) {
                self.warn(element, format!("net {index} is listed again; only its first place is used"));
            } else {
                self.machine.connect_both(nic, vertex, LinkKind::Port, gb_s);
            }
            self.machine.nets.push(Net { vertex, name: name.into(), dev, port, gb_s, latency_us, gdr });
        }
        Ok(())
    }

    /// NVLink, xGMI, C2C, and direct links between switches.
    fn side_links(&mut self) -> Result<()> {
        let gpu_link = if self.machine.dialect == Dialect::Nccl { "nvlink" } else { "xgmi" };
        let linked = std::mem::take(&mut self.linked);
        for &(vertex, element) in &linked {
            if element.name == "gpu" {
                self.warn_of_strangers(element, &[gpu_link, "c2c"]);
                element.named(gpu_link).try_for_each(|link| self.gpu_link(vertex, element, link))?;
            }
            for link in element.named("c2c") {
                let mb_s = link.count("bw")? as f32 * link.count("count")? as f32;
                self.machine.connect_both(
                    vertex,
                    self.machine.cpu_above(vertex),
                    LinkKind::C2c,
                    mb_s / 1000.0,
                );
            }
            for link in element.named("pcilink") {
                match self.target(vertex, link, Kind::Switch)? {
                    Some(other) => self.machine.connect(vertex, other, LinkKind::Pci, UNLIMITED_GB_S),
                    None => self.warn(link, "a <pcilink> to a switch that is not in the file is ignored"),
                }
            }
        }
        for (vertex, element) in linked {
            let one_way = self.machine.links_of(vertex).find(|link| {
                self.machine.vertices[link.to].kind != Kind::Cpu
                    && self.machine.link(link.to, vertex, link.kind).is_none()
            });
            if let Some(link) = one_way {
                let other = &self.machine.vertices[link.to];
                let cause = format!("it links to {} ({}), which has no link back", other.name, other.detail);
                return Err(element.error(cause));
            }
        }
        Ok(())
    }

    fn gpu_link(&mut self, vertex: usize, gpu: &Element, link: &Element) -> Result<()> {
        let each_gb_s = match self.machine.dialect {
            Dialect::Nccl => hardware::nvlink_gb_s(gpu.count("sm")?),
            Dialect::Rccl => hardware::xgmi_gb_s(gpu.get("gcn").unwrap_or_default()),
        };
        let count = link.count("count")?;
        let gb_s = count as f32 * each_gb_s;
        let own = self.machine.gpus.iter_mut().find(|gpu| gpu.vertex == vertex).expect("it has been added");
        own.links = own.links.saturating_add(count);
        let class = link.required("tclass", "text", |class| Some(class.to_string()))?;
        if is_gpu_class(&class) {
            match self.target(vertex, link, Kind::Gpu)? {
                Some(other) => {
                    if other == vertex {
                        self.warn(link, format!("an <{}> that names its own GPU leads nowhere", link.name));
                    }
                    self.machine.connect(vertex, other, LinkKind::NvLink, gb_s);
                }
                None => {
                    self.warn(link, format!("an <{}> to a GPU that is not in the file is ignored", link.name))
                }
            }
            return Ok(());
        }
        let other = if class.starts_with("0x068001") {
            self.machine.cpu_above(vertex)
        } else {
            if !class.starts_with("0x068000") {
                self.warn(link, format!("tclass={class:.40?} is unknown; an NVSwitch is assumed"));
            }
            let known = self.machine.nvswitch;
            let nvswitch = known
                .unwrap_or_else(|| self.machine.add(Kind::NvSwitch, "NVSwitch".into(), String::new(), None));
            *self.machine.nvswitch.insert(nvswitch)
        };
        self.machine.connect_both(vertex, other, LinkKind::NvLink, gb_s);
        Ok(())
    }

    /// The device that a link from `vertex` names, on the same host.
    fn target(&self, vertex: usize, link: &Element, kind: Kind) -> Result<Option<usize>> {
        let id = (self.machine.host_of(vertex), link.required("target", "a bus id", bus_id)?);
        Ok(self.by_bus_id.get(&id).copied().filter(|&vertex| self.machine.vertices[vertex].kind == kind))
    }
}
