//! The ranks and NICs of each node, by which findings are named.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use collbench_run::{RankDevice, Row, Run, RunInfo, Split, host_of, node_names};

use super::{Finding, Kind};
use crate::grouped;

pub struct NodeList<'a> {
    /// It is empty for a bare table.
    devices: HashMap<String, Vec<&'a RankDevice>>,
    /// Those that have rows, and those of the job, which should.
    pub nodes: BTreeSet<String>,
    /// Each node's number of ranks, as far as it is known.
    pub sizes: BTreeMap<String, usize>,
    /// Each node's ranks in any of its own tests.
    pub tested_sizes: BTreeSet<(String, usize)>,
    /// The number that most nodes have.
    pub usual_size: Option<usize>,
    pub models: Models<'a>,
    /// Each test in a log numbers its ranks anew, so there a rank names no node.
    is_one_job: bool,
}

/// The model of each host's first GPU, as far as the run tells.
pub struct Models<'a>(pub HashMap<&'a str, &'a str>);

/// Whether a node with so many ranks is another kind of machine than one with the `most`, rather than one that lost a GPU.
pub fn is_far_narrower(ranks: usize, most: usize) -> bool {
    4 * ranks <= 3 * most
}

impl<'a> Models<'a> {
    pub fn of(info: &'a RunInfo) -> Self {
        let devices = info.devices.iter().chain(info.resumed.iter().flat_map(|part| &part.devices));
        let gpus = devices.rev().filter(|device| device.ordinal.is_some());
        Self(gpus.map(|device| (device.host.as_str(), device.name.as_str())).collect())
    }

    /// `None` if they differ.
    pub fn of_all(&self, nodes: &[String]) -> Option<&'a str> {
        let mut models = nodes.iter().map(|node| self.0.get(host_of(node)).copied().unwrap_or_default());
        let first = models.next()?;
        models.all(|model| model == first).then_some(first)
    }
}

impl<'a> NodeList<'a> {
    /// A resumed run may have moved to other hosts, which are all known here.
    pub fn of(run: &'a Run) -> Self {
        let (mut devices, mut nodes) = (HashMap::new(), BTreeSet::new());
        let parts = [&run.info.devices].into_iter().chain(run.info.resumed.iter().map(|part| &part.devices));
        for part in parts.filter(|part| !part.is_empty()) {
            let names = node_names(part.iter().map(|device| (device.node, device.host.as_str())));
            let by_node = grouped(part.iter().map(|device| (device.node, device)));
            devices.extend(by_node.into_iter().map(|(node, devices)| (names[&node].clone(), devices)));
            nodes = names.into_values().collect();
        }
        let place = |row: &Row| (row.cell.split, row.cell.ranks);
        let tests = || {
            run.rows
                .chunk_by(|a, b| place(a) == place(b) && a.location.nodes == b.location.nodes)
                .map(|rows| &rows[0])
        };
        nodes.extend(BTreeSet::from_iter(tests().flat_map(|row| &row.location.nodes)).into_iter().cloned());
        let mut sizes = BTreeMap::from_iter(devices.iter().map(|(node, own)| (node.clone(), own.len())));
        let mut tested_sizes = BTreeSet::new();
        for row in tests().filter(|row| row.cell.split == Split::Node) {
            for node in &row.location.nodes {
                tested_sizes.insert((node.clone(), row.cell.ranks as usize));
                let size = sizes.entry(node.clone()).or_default();
                *size = (*size).max(row.cell.ranks as usize);
            }
        }
        let nodes_of_size = grouped(sizes.values().map(|&size| (size, ())));
        let usual_size = nodes_of_size.into_iter().max_by_key(|(_, nodes)| nodes.len()).map(|(size, _)| size);
        let is_one_job = run.is_folder() || run.info.hosts.is_empty();
        Self { devices, nodes, sizes, tested_sizes, usual_size, models: Models::of(&run.info), is_one_job }
    }

    /// A finding about one node or two.
    pub fn finding(
        &self,
        kind: Kind,
        nodes: &[impl AsRef<str>],
        rail: Option<u32>,
        share_of_median: f64,
        evidence: String,
    ) -> Finding {
        let nodes = Vec::from_iter(nodes.iter().map(|node| node.as_ref().to_owned()));
        let device = |end: usize| self.devices.get(nodes.get(end)?)?.get(rail.unwrap_or(0) as usize);
        let host = |end: usize| nodes.get(end).map(|node| host_of(node).to_owned());
        let nic = device(0).and_then(|device| device.nic.clone()).filter(|_| kind == Kind::Nic);
        let name = match (kind, rail) {
            (Kind::Link, _) => format!("the link between {}", nodes.join(" and ")),
            (Kind::Nic, Some(rail)) => {
                format!("{}, {}", nodes[0], nic.clone().unwrap_or(format!("rail {rail}")))
            }
            _ => nodes.join(" and "),
        };
        let ([rank, peer], [host, peer_host]) =
            ([0, 1].map(|end| Some(device(end).filter(|_| self.is_one_job)?.rank)), [0, 1].map(host));
        Finding {
            kind,
            name,
            host,
            rank,
            rail,
            nic,
            peer_host,
            peer,
            share_of_median,
            evidence,
            sets: Vec::new(),
            nodes,
        }
    }
}
