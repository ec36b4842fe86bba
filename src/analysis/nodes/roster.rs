//! The ranks and NICs of each node, by which findings are named.

use std::collections::{BTreeMap, HashMap};

use super::{Finding, Kind};
use crate::run::{RunInfo, StoredDevice, host_of, node_names};

/// It is empty for a bare table.
pub struct Roster<'a>(HashMap<String, Vec<&'a StoredDevice>>);

impl<'a> Roster<'a> {
    /// A resumed run may have moved to other hosts, which are all known here.
    pub fn of(info: &'a RunInfo) -> Self {
        let mut nodes = HashMap::new();
        for devices in [&info.devices].into_iter().chain(info.resumed.iter().map(|part| &part.devices)) {
            let names = node_names(devices.iter().map(|device| (device.node, device.host.as_str())));
            let mut by_node: BTreeMap<u32, Vec<&StoredDevice>> = BTreeMap::new();
            devices.iter().for_each(|device| by_node.entry(device.node).or_default().push(device));
            nodes.extend(by_node.into_iter().map(|(node, devices)| (names[&node].clone(), devices)));
        }
        Self(nodes)
    }

    /// Each node's name and number of ranks.
    pub fn sizes(&self) -> impl Iterator<Item = (&str, usize)> {
        self.0.iter().map(|(node, devices)| (node.as_str(), devices.len()))
    }

    /// A finding about one node or two. `rail` comes with whether its NIC carried the data.
    pub fn finding(
        &self,
        kind: Kind,
        nodes: &[impl AsRef<str>],
        rail: Option<(u32, bool)>,
        share_of_median: f64,
        evidence: String,
    ) -> Finding {
        let nodes = Vec::from_iter(nodes.iter().map(|node| node.as_ref().to_owned()));
        let device = |end: usize| self.0.get(nodes.get(end)?)?.get(rail.map_or(0, |rail| rail.0 as usize));
        let host = |end: usize| nodes.get(end).map(|node| host_of(node).to_owned());
        let nic = device(0).and_then(|device| device.nic.clone()).filter(|_| rail.is_some_and(|rail| rail.1));
        let name = match (kind, rail) {
            (Kind::Link, _) => format!("the link between {}", nodes.join(" and ")),
            (Kind::Nic, Some((rail, _))) => {
                format!("{}, {}", nodes[0], nic.clone().unwrap_or(format!("rail {rail}")))
            }
            _ => nodes.join(" and "),
        };
        let ([rank, peer], [host, peer_host]) = ([0, 1].map(|end| Some(device(end)?.rank)), [0, 1].map(host));
        let rail = rail.map(|rail| rail.0);
        Finding { kind, name, host, rank, rail, nic, peer_host, peer, share_of_median, evidence, nodes }
    }
}
