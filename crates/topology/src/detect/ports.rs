//! The network ports that a job would use: RDMA ones if there are any, and otherwise IP interfaces.

use std::path::{Path, PathBuf};

use collbench_core::Result;
use collbench_core::settings::{self, NameFilter, Settings};

use super::host::{Host, last_name, line, names_in};
use crate::warnings::Warnings;
use crate::xml::hexadecimal;

const MAX_INTERFACES: usize = 16;
const DEFAULT_MBIT_S: u32 = 10_000;
/// Any of these shows a kernel module that lets a NIC address a GPU's memory.
const PEER_MEMORY_FILES: [&str; 3] = [
    "sys/module/nvidia_peermem/version",
    "sys/kernel/mm/memory_peers/nv_mem/version",
    "sys/kernel/mm/memory_peers/nv_mem_nc/version",
];

/// Whose network is meant.
#[derive(Clone, Copy)]
pub enum NetworkKind<'a> {
    /// NCCL's, which prefers RDMA.
    Fastest,
    /// The native engine's, over TCP.
    Sockets,
    /// The native engine's, over a fabric.
    Adapters(&'a [Adapter]),
}

/// What a fabric says of one of its adapters.
pub struct Adapter {
    pub name: String,
    pub bus_id: Option<String>,
    pub mbit_s: Option<u32>,
}

pub struct NetPort {
    pub name: String,
    /// Its card, if that is on PCI.
    pub bus_id: Option<String>,
    /// Those of its `<net>`, apart from `name` and `dev`.
    pub attributes: Vec<(&'static str, String)>,
}

pub fn find(
    host: &Host,
    network: NetworkKind,
    settings: &Settings,
    warnings: &mut Warnings,
) -> Result<Vec<NetPort>> {
    let filter = |name| settings.parsed(name, |text| Ok(NameFilter::parse(text)));
    if let NetworkKind::Adapters(adapters) = network {
        let port = |(dev, each)| adapter(host, each, dev, warnings);
        return Ok(adapters.iter().enumerate().map(port).collect());
    } else if matches!(network, NetworkKind::Fastest) && !settings.is_on(settings::IB_DISABLE)? {
        let ports = rdma_ports(host, &filter(settings::IB_HCA)?.unwrap_or(NameFilter::parse("")), warnings);
        if !ports.is_empty() {
            return Ok(ports);
        } else if settings.get(settings::IB_HCA).is_some() {
            warnings.add(
                settings.blame(settings::IB_HCA, "it admits no active port, so sockets are used").to_string(),
            );
        }
    }
    let filters = filter(settings::SOCKET_IFNAME)?
        .map_or_else(|| NameFilter::DEFAULT_INTERFACES.map(NameFilter::parse).into(), |given| vec![given]);
    let admitted =
        |filter: &NameFilter| Vec::from_iter(host.interfaces.iter().filter(|name| filter.admits(name, None)));
    let names = filters.iter().map(admitted).find(|names| !names.is_empty()).unwrap_or_default();
    if names.is_empty() {
        warnings.add("no network interface is up, or NCCL_SOCKET_IFNAME admits none");
    }
    let port = |(dev, name): (_, &String)| interface(host, name, dev, warnings);
    Ok(names.into_iter().take(MAX_INTERFACES).enumerate().map(port).collect())
}

/// Sysfs knows more than a fabric does, but lists only InfiniBand, RoCE and IP.
fn adapter(host: &Host, adapter: &Adapter, dev: usize, warnings: &mut Warnings) -> NetPort {
    let Adapter { name, bus_id, mbit_s } = adapter;
    let listed = rdma_ports(host, &NameFilter::parse(&format!("={name}")), warnings).into_iter().next();
    listed.unwrap_or_else(|| match mbit_s {
        Some(mbit_s) => NetPort {
            name: name.clone(),
            bus_id: bus_id.clone(),
            attributes: attributes(*mbit_s, 1, dev as u64, false),
        },
        None => {
            let port = interface(host, name, dev, warnings);
            NetPort { bus_id: bus_id.clone().or(port.bus_id), ..port }
        }
    })
}

fn interface(host: &Host, name: &str, dev: usize, warnings: &mut Warnings) -> NetPort {
    let folder = host.path("sys/class/net").join(name);
    let mbit_s = line(folder.join("speed")).and_then(|text| text.parse().ok()).filter(|&speed| speed > 0);
    if mbit_s.is_none() {
        warnings.add(format!("{name} states no speed; {DEFAULT_MBIT_S} Mbit/s is assumed"));
    }
    let mut attributes = attributes(mbit_s.unwrap_or(DEFAULT_MBIT_S), 0, dev as u64, false);
    attributes.push(("maxconn", "65536".into()));
    NetPort {
        name: name.into(),
        bus_id: card(&folder).as_deref().and_then(last_name).map(Into::into),
        attributes,
    }
}

fn rdma_ports(host: &Host, filter: &NameFilter, warnings: &mut Warnings) -> Vec<NetPort> {
    let has_gdr = PEER_MEMORY_FILES.iter().any(|file| host.path(file).exists())
        || host.gpus.iter().any(|gpu| gpu.cuda.as_ref().is_some_and(|cuda| cuda.has_dma_buf));
    let mut ports: Vec<NetPort> = Vec::new();
    for name in names_in(host.path("sys/class/infiniband")) {
        let folder = host.path("sys/class/infiniband").join(&name);
        // The functions of one card share its link, so all count as function 0.
        let bus_id =
            card(&folder).and_then(|card| Some(format!("{}.0", last_name(&card)?.rsplit_once('.')?.0)));
        let guid = line(folder.join("sys_image_guid")).and_then(|text| hexadecimal(&text.replace(':', "")));
        let numbers = names_in(folder.join("ports")).into_iter().filter_map(|number| number.parse().ok());
        for number in numbers.filter(|&number| filter.admits(&name, Some(number))) {
            let read = |file| line(folder.join(format!("ports/{number}/{file}"))).unwrap_or_default();
            if !["InfiniBand", "Ethernet"].contains(&read("link_layer").as_str()) {
                continue;
            } else if !read("state").starts_with("4:") {
                warnings.add(format!("port {number} of {name} is left out: its state is {}", read("state")));
                continue;
            }
            let gbit_s: f32 =
                read("rate").split(' ').next().and_then(|rate| rate.parse().ok()).unwrap_or(0.0);
            let earlier = ports.iter().filter(|port| port.bus_id.is_some() && port.bus_id == bus_id).count();
            // NCCL prints the id as it lies in memory, in the network's byte order.
            let guid = guid.map_or(ports.len() as u64, u64::to_be);
            let attributes = attributes((gbit_s * 1000.0) as u32, number + earlier as u32, guid, has_gdr);
            ports.push(NetPort { name: name.clone(), bus_id: bus_id.clone(), attributes });
        }
    }
    ports
}

fn attributes(mbit_s: u32, port: u32, guid: u64, has_gdr: bool) -> Vec<(&'static str, String)> {
    vec![
        ("latency", "0".into()),
        ("speed", mbit_s.to_string()),
        ("port", port.to_string()),
        ("guid", format!("{guid:#x}")),
        ("gdr", u8::from(has_gdr).to_string()),
    ]
}

/// The folder of the PCI device behind an interface, unless that is virtual or on another bus.
fn card(interface: &Path) -> Option<PathBuf> {
    let device = interface.join("device").canonicalize().ok()?;
    (last_name(&device.join("subsystem").canonicalize().ok()?)? == "pci").then_some(device)
}
