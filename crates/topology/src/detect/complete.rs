//! Adds a host's devices to topology XML. What the XML already says wins, and detection fills the gaps.

use std::path::Path;

use itertools::Itertools;

use super::host::{Host, HostGpu, is_bus_id, last_name, line, names_in};
use super::pcie;
use super::ports::NetPort;
use crate::warnings::Warnings;
use crate::xml::Element;

const ID_FILES: [&str; 4] = ["vendor", "device", "subsystem_vendor", "subsystem_device"];
const BROADCOM: &str = "0x1000";
const NVSWITCH_CLASS: &str = "0x068000";

/// The child to take at each level, from the root down.
type Position = Vec<usize>;

pub struct Completer<'a> {
    pub host: &'a Host,
    pub system: Element,
    pub warnings: &'a mut Warnings,
}

impl Completer<'_> {
    pub fn add_gpu(&mut self, gpu: &HostGpu, rank: u32) {
        let (host, report) = (self.host, &gpu.report);
        let position = self.add_pci(&report.bus_id, "0x03");
        let element = self.at(&position).child("gpu");
        element.fill("dev", report.index);
        element.fill("sm", report.architecture);
        element.set("rank", rank);
        gpu.cuda.iter().for_each(|cuda| element.fill("gdr", u8::from(cuda.has_gdr)));
        if element.named("nvlink").next().is_none() {
            for target in report.nvlinks.iter().unique() {
                let count = report.nvlinks.iter().filter(|other| *other == target).count();
                element.children.push(Element::new("nvlink").with("target", target).with("count", count));
            }
        }
        for link in element.children.iter_mut().filter(|child| child.name == "nvlink") {
            // A target that sysfs lacks is a switch that the hypervisor hides.
            let class = link.get("target").and_then(|target| line(host.pci_folder(target)?.join("class")));
            link.fill("tclass", class.as_deref().unwrap_or(NVSWITCH_CLASS));
        }
        if let Some(mb_s) = report.c2c_mb_s.last() {
            element.child("c2c").fill("bw", mb_s);
            element.child("c2c").fill("count", report.c2c_mb_s.len());
        }
    }

    /// `dev` is its number among the ports in use.
    pub fn add_port(&mut self, port: &NetPort, dev: usize) {
        // The ports of an older card share one name, and each needs an element of its own.
        let is_free =
            |net: &Element| net.name == "net" && net.get("name") == Some(&port.name) && !net.is_marked;
        let position = find(&self.system, &is_free).unwrap_or_else(|| {
            let mut position = match &port.bus_id {
                Some(bus_id) => self.add_pci(bus_id, "0x02"),
                None => find(&self.system, &|cpu| cpu.name == "cpu").unwrap_or_else(|| self.add_cpu("0")),
            };
            position.push(self.at(&position).child_index("nic"));
            let nic = self.at(&position);
            nic.children.push(Element::new("net").with("name", &port.name));
            [position, vec![nic.children.len() - 1]].concat()
        });
        self.fill_down_to(&position);
        let net = self.at(&position);
        net.is_marked = true;
        net.set("dev", dev);
        port.attributes.iter().for_each(|(name, value)| net.fill(name, value));
    }

    fn at(&mut self, position: &[usize]) -> &mut Element {
        position.iter().fold(&mut self.system, |element, &child| &mut element.children[child])
    }

    /// A device that is in use, with the switches above it. `class` stands if sysfs has none.
    fn add_pci(&mut self, bus_id: &str, class: &str) -> Position {
        let position = self.place(bus_id);
        self.at(&position).is_marked = true;
        self.at(&position).fill("class", class);
        self.fill_down_to(&position);
        position
    }

    /// Where the XML has a device, or else where sysfs puts it.
    fn place(&mut self, bus_id: &str) -> Position {
        if let Some(position) = find_pci(&self.system, bus_id) {
            return position;
        }
        let folder = self.host.pci_folder(bus_id);
        let mut position = match folder.as_deref().and_then(switch_above) {
            Some(switch) => self.place(switch),
            None => {
                if folder.is_none() {
                    self.warnings.add(format!("sysfs lacks {bus_id}, so its switch and its CPU are unknown"));
                }
                self.add_cpu(
                    folder.and_then(|folder| line(folder.join("numa_node"))).as_deref().unwrap_or("-1"),
                )
            }
        };
        let siblings = &mut self.at(&position).children;
        let is_later = |sibling: &Element| sibling.get("busid").is_some_and(|other| other > bus_id);
        let index = siblings.iter().position(is_later).unwrap_or(siblings.len());
        siblings.insert(index, Element::new("pci").with("busid", bus_id));
        position.push(index);
        position
    }

    fn add_cpu(&mut self, numa: &str) -> Position {
        find(&self.system, &|cpu| cpu.name == "cpu" && cpu.get("numaid") == Some(numa)).unwrap_or_else(|| {
            self.system.children.push(Element::new("cpu").with("numaid", numa));
            vec![self.system.children.len() - 1]
        })
    }

    /// Fills in the CPU and each PCI device on the way to `position`.
    fn fill_down_to(&mut self, position: &[usize]) {
        let mut element = &mut self.system;
        for &child in position {
            element = &mut element.children[child];
            match element.name.as_str() {
                "cpu" => fill_cpu(self.host, element),
                "pci" => fill_pci(self.host, element, self.warnings),
                _ => {}
            }
        }
    }
}

pub fn find_pci(system: &Element, bus_id: &str) -> Option<Position> {
    find(system, &|pci| pci.name == "pci" && pci.get("busid") == Some(bus_id))
}

fn find(parent: &Element, is_wanted: &dyn Fn(&Element) -> bool) -> Option<Position> {
    parent.children.iter().enumerate().find_map(|(index, child)| {
        let below = if is_wanted(child) { Vec::new() } else { find(child, is_wanted)? };
        Some([vec![index], below].concat())
    })
}

/// A switch shows in sysfs as two bridges, of which the upper one stands for it. A root port alone is the CPU's.
fn switch_above(folder: &Path) -> Option<&str> {
    let mut bridges = folder.ancestors().skip(1).map_while(last_name).take_while(|name| is_bus_id(name));
    bridges.nth(1)
}

fn fill_cpu(host: &Host, cpu: &mut Element) {
    let node = format!("sys/devices/system/node/node{}/cpumap", cpu.get("numaid").unwrap_or_default());
    line(host.path(node)).iter().for_each(|affinity| cpu.fill("affinity", affinity));
    host.cpu.iter().for_each(|(name, value)| cpu.fill(name, value));
}

fn fill_pci(host: &Host, pci: &mut Element, warnings: &mut Warnings) {
    let bus_id = pci.get("busid").unwrap_or_default().to_string();
    let gpu = host.gpus.iter().map(|gpu| &gpu.report).find(|report| report.bus_id == bus_id);
    let folder = host.pci_folder(&bus_id);
    let read = |file| line(folder.as_ref()?.join(file));
    read("class").iter().for_each(|class| pci.set("class", class));
    for (index, name) in ID_FILES.into_iter().enumerate() {
        let reported = || Some(format!("{:#x}", gpu?.pci_ids?[index]));
        read(name).or_else(reported).iter().for_each(|id| pci.fill(name, id));
    }
    pcie::attributes(folder.as_deref(), gpu).iter().for_each(|(name, value)| pci.fill(name, value));
    if let Some(shortfall) = pcie::shortfall(folder.as_deref(), gpu) {
        let device = gpu.map_or(bus_id.clone(), |gpu| format!("GPU {} ({bus_id})", gpu.index));
        warnings.add(format!("the PCIe link of {device} {shortfall}"));
    }
    if pci.get("vendor") == Some(BROADCOM) && folder.is_some() {
        for target in names_in(host.path("sys/kernel/pci_switch_link/virtual_switch_links").join(&bus_id)) {
            if host.pci_folder(&target).is_some()
                && pci.named("pcilink").all(|link| link.get("target") != Some(&target))
            {
                pci.children.push(Element::new("pcilink").with("target", target));
            }
        }
    }
}
