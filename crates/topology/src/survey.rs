//! How the ranks of a running job find their machine: each detects its own part, a node's first rank fuses and
//! searches, and all join the nodes' graphs. The caller carries each stage's results between the ranks.

use std::collections::BTreeSet;

use collbench_core::settings::{self, Settings};
use collbench_core::{Error, Result};
use itertools::{Itertools, iproduct};
use serde::{Deserialize, Serialize};

use super::cluster::Cluster;
use super::detect::{Detection, Detector, Host, NetworkKind, NvLinkDomain, topology_file};
use super::dump;
use super::graph::GraphFile;
use super::load::load;
use super::machine::{Gpu, Machine};
use super::node::Node;
use super::paths::Rules;
use super::warnings::Warnings;
use super::wiring::Wiring;
use super::xml::{Document, Element};

/// One rank's part in a survey.
pub struct Surveyor<'a> {
    pub rank: u32,
    pub wiring: &'a Wiring,
    /// The rank's host and the ordinal of its GPU, if every rank has a GPU to itself.
    pub own_gpu: Option<(&'a Host, u32)>,
    pub network: NetworkKind<'a>,
    /// The pairs of ranks that have turned out to lack P2P.
    pub without_p2p: &'a [(u32, u32)],
    pub settings: &'a Settings,
}

/// What one rank saw of its node.
#[derive(Clone, Serialize, Deserialize)]
pub struct RankFindings {
    rank: u32,
    bus_id: String,
    nvlink_domain: Option<NvLinkDomain>,
    detection: Detection,
    warnings: Vec<String>,
}

/// What a node's first rank tells all ranks. The other ranks have the default.
#[derive(Default, Serialize, Deserialize)]
pub struct NodeFindings {
    node: Option<Node>,
    nvlink_domains: BTreeSet<NvLinkDomain>,
    warnings: Vec<String>,
}

impl Surveyor<'_> {
    /// The first stage, on every rank that has a GPU to itself.
    pub fn detect(&self) -> Option<Result<RankFindings>> {
        let (host, ordinal) = self.own_gpu?;
        Some(topology_file(&host.root, self.settings).and_then(|file| {
            let gpu = host.gpus.get(ordinal as usize).filter(|gpu| gpu.cuda.is_some());
            let gpu =
                gpu.ok_or_else(|| Error::Failed(format!("CUDA does not say where GPU {ordinal} is")))?;
            let mut warnings = Warnings::default();
            let detector = Detector::new(host, file.as_ref(), self.network, self.settings, &mut warnings)?;
            let detection = detector.detect(Some((gpu, self.rank)), &mut warnings);
            let (bus_id, nvlink_domain) = (gpu.report.bus_id.clone(), gpu.report.nvlink_domain);
            Ok(RankFindings { rank: self.rank, bus_id, nvlink_domain, detection, warnings: warnings.lines() })
        }))
    }

    /// The pairs of a node's ranks between which NCCL would not use P2P, given what they detected. Ranks may share a GPU.
    ///
    /// What is amiss with the machine is left for the search to say.
    pub fn beyond_p2p_level(&self, seen: &[RankFindings]) -> Result<Vec<(u32, u32)>> {
        let rules = Rules::new(self.settings)?;
        let detection = seen.iter().map(|seen| seen.detection.clone()).reduce(Detection::fuse);
        let machine = detection.and_then(|detection| detection.machine(&mut Warnings::default()).ok());
        let bus_id = |gpu: &Gpu| seen.iter().find(|seen| seen.rank == gpu.rank).map(|seen| &seen.bus_id);
        let beyond = machine.iter().flat_map(|machine| rules.beyond_p2p_level(machine));
        let beyond = BTreeSet::from_iter(beyond.filter_map(|(from, to)| bus_id(from).zip(bus_id(to))));
        let is_beyond = |(from, to): &(&RankFindings, &RankFindings)| {
            from.bus_id != to.bus_id && (rules.disables_p2p() || beyond.contains(&(&from.bus_id, &to.bus_id)))
        };
        Ok(iproduct!(seen, seen).filter(is_beyond).map(|(from, to)| (from.rank, to.rank)).collect())
    }

    /// The second stage, on a node's first rank, with what the node's ranks detected.
    ///
    /// Ranks without a GPU of their own stand in for the GPUs of a topology or graph file.
    pub fn search_node(&self, seen: Vec<RankFindings>) -> Result<NodeFindings> {
        let mut warnings = Warnings::default();
        seen.iter().flat_map(|seen| &seen.warnings).for_each(|line| warnings.add(line));
        let nvlink_domains = seen.iter().filter_map(|seen| seen.nvlink_domain).collect();
        let detection = seen.into_iter().map(|seen| seen.detection).reduce(Detection::fuse);
        let node = self.search(detection, &mut warnings)?;
        Ok(NodeFindings { node, nvlink_domains, warnings: warnings.lines() })
    }

    /// The last stage, on every rank, with the findings of all. `shared` are settings on which they agree. Without
    /// GPUs or files there is no cluster.
    pub fn join(
        &self,
        mut findings: Vec<NodeFindings>,
        shared: &Settings,
        warnings: &mut Warnings,
    ) -> Result<Option<Cluster>> {
        let mut nodes = Vec::new();
        for (ranks, number) in self.wiring.nodes().iter().zip(0..) {
            let findings = &mut findings[ranks[0] as usize];
            for warning in &findings.warnings {
                warnings.on_node(number, self.wiring.nodes().len(), warning);
            }
            nodes.push(findings.node.take());
        }
        let domains = findings.iter().flat_map(|findings| &findings.nvlink_domains).counts();
        if let Some(joined) = domains.into_values().max().filter(|&joined| joined > 1) {
            let fact = format!("NVLink joins {joined} of the nodes");
            if matches!(self.network, NetworkKind::Fastest) {
                warnings
                    .add(format!("{fact}, which the search does not cover, so NCCL's ceiling is unknown"));
                return Ok(None);
            }
            warnings.add(format!(
                "{fact}, but the native engine uses the network between them. NCCL uses NVLink"
            ));
        }
        if nodes.iter().any(Option::is_some) && nodes.iter().any(Option::is_none) {
            warnings.add("only some nodes have a topology, so all take their ranks in order");
        }
        let nodes: Option<Vec<Node>> = nodes.into_iter().collect();
        nodes.map(|nodes| Cluster::of_nodes(nodes, self.wiring, shared, warnings)).transpose()
    }

    fn search(&self, detection: Option<Detection>, warnings: &mut Warnings) -> Result<Option<Node>> {
        let (settings, ranks) = (self.settings, self.wiring.neighbours(self.rank).0.len());
        let graph_file = settings.file(settings::GRAPH_FILE, |path| GraphFile::read(path, warnings))?;
        let (document, machine) = match detection {
            Some(detection) => {
                (Some(detection.document.clone()), self.detected(&detection, ranks, warnings)?)
            }
            None => self.stand_in(ranks, graph_file.is_some(), warnings)?,
        };
        let node = |machine: Machine| {
            let devs = Vec::from_iter(machine.ranked_gpus().iter().take(ranks).map(|gpu| gpu.dev));
            let rules = match self.network {
                NetworkKind::Fastest => Rules::new(settings)?,
                // The native engine's links are settled by now, so no setting may change their paths.
                NetworkKind::Sockets | NetworkKind::Adapters(_) => Rules::new(&Settings::default())?,
            };
            let rules = rules.without_network_inside_host();
            let machine = machine.trimmed(&devs, self.wiring.nodes().len() > 1);
            Node::new(&machine, rules, graph_file.as_ref(), settings, warnings)
        };
        let node = machine.map(node).transpose()?;
        if self.rank == 0 {
            let graphs = node.as_ref().map(|node| node.graphs_xml(graph_file.as_ref()));
            let topology = document.map(|document| document.root.to_xml());
            for (name, text) in [(settings::TOPO_DUMP_FILE, topology), (settings::GRAPH_DUMP_FILE, graphs)] {
                match (settings.path(name), text) {
                    (Some(path), Some(text)) => {
                        dump::write(&path, &text, settings, warnings)
                            .map_err(|cause| settings.blame(name, cause))?;
                    }
                    (Some(path), None) => warnings.add(format!(
                        "{} is not written, as the ranks have neither a GPU each nor a topology file",
                        path.display()
                    )),
                    (None, _) => {}
                }
            }
        }
        Ok(node)
    }

    /// A machine that cannot be made sense of can still run, unless a file was meant to describe it.
    fn detected(
        &self,
        detection: &Detection,
        ranks: usize,
        warnings: &mut Warnings,
    ) -> Result<Option<Machine>> {
        let cause = match detection.machine(warnings) {
            Ok(mut machine) if machine.gpus.len() == ranks => {
                let dev = |rank| machine.gpus.iter().find(|gpu| gpu.rank == rank).map(|gpu| gpu.dev);
                let pairs =
                    self.without_p2p.iter().filter_map(|&(first, second)| dev(first).zip(dev(second)));
                let both_ways =
                    Vec::from_iter(pairs.flat_map(|(first, second)| [(first, second), (second, first)]));
                machine.without_p2p.extend(both_ways);
                return Ok(Some(machine));
            }
            Ok(machine) => format!("{ranks} ranks are on {} PCI devices", machine.gpus.len()),
            Err(cause) if self.settings.get(settings::TOPO_FILE).is_some() => {
                return Err(self.settings.blame(settings::TOPO_FILE, cause));
            }
            Err(cause) => cause.to_string(),
        };
        warnings.add(format!("the ranks are taken in order, with no search: {cause}"));
        Ok(None)
    }

    /// The topology file, and the machine whose GPUs a node's `ranks` stand in for.
    fn stand_in(
        &self,
        ranks: usize,
        has_graphs: bool,
        warnings: &mut Warnings,
    ) -> Result<(Option<Document>, Option<Machine>)> {
        let mut read = |path: &_| Document::read(path).and_then(|file| Ok((load(&file, warnings)?, file)));
        let (machine, file) = self.settings.file(settings::TOPO_FILE, &mut read)?.unzip();
        match (machine, &file) {
            (Some(machine), Some(file)) if machine.hosts() > 1 => {
                let cause = format!("it describes {} hosts, and a job takes the file of one", machine.hosts());
                return Err(self.settings.blame(settings::TOPO_FILE, Error::invalid(&file.name, cause)));
            }
            (Some(machine), Some(file)) if machine.gpus.len() >= ranks => {
                warnings.add(format!("the ranks take the rings and trees of the GPUs in {}, but not their links", file.name));
                return Ok((Some(file.clone()), Some(machine)));
            }
            (Some(machine), Some(file)) => warnings.add(format!(
                "{} is not used: it describes {} GPUs for {ranks} ranks, which have none of their own to complete it with",
                file.name,
                machine.gpus.len()
            )),
            _ => {}
        }
        // What is left unsaid about the made-up machine is nobody's mistake.
        let plain = has_graphs.then(|| load(&plain_machine(ranks), &mut Warnings::default()));
        Ok((file, plain.transpose().map_err(|cause| self.settings.blame(settings::GRAPH_FILE, cause))?))
    }
}

/// GPUs numbered from 0 on one CPU, for a graph file to name.
fn plain_machine(gpus: usize) -> Document {
    let gpu = |dev: usize| {
        let gpu = Element::new("gpu").with("dev", dev).with("rank", dev).with("sm", 90);
        Element::new("pci").with("busid", dev).holding([gpu])
    };
    let cpu = Element::new("cpu").holding((0..gpus).map(gpu));
    Document::of("the ranks", Element::new("system").with("version", 1).holding([cpu]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MadeUp;

    fn surveyor<'a>(wiring: &'a Wiring, settings: &'a Settings) -> Surveyor<'a> {
        Surveyor { rank: 0, wiring, own_gpu: None, network: NetworkKind::Sockets, without_p2p: &[], settings }
    }

    fn seen(common: &Surveyor, host: &Host, rank: u32, ordinal: u32) -> RankFindings {
        Surveyor { rank, own_gpu: Some((host, ordinal)), ..*common }.detect().unwrap().unwrap()
    }

    #[test]
    fn p2p_stops_where_nccls_does() {
        let beyond = |nvlinks, ordinals: &[u32], settings: &[(&str, &str)]| {
            let (made_up, settings) = (MadeUp::new(nvlinks), Settings::of(settings));
            let wiring = Wiring::even(ordinals.len() as u32, 1);
            let common = surveyor(&wiring, &settings);
            let each = ordinals.iter().zip(0..).map(|(&gpu, rank)| seen(&common, &made_up.host, rank, gpu));
            let pairs = common.beyond_p2p_level(&Vec::from_iter(each)).unwrap();
            pairs.iter().filter(|(from, to)| from < to).map(|(from, to)| format!("{from}{to}")).join(" ")
        };
        assert_eq!(beyond(0, &[0, 2, 1, 3], &[]), "01 03 12 23");
        assert_eq!(beyond(0, &[0, 2, 1, 3], &[(settings::P2P_LEVEL, "SYS")]), "");
        assert_eq!(beyond(0, &[0, 1], &[(settings::P2P_LEVEL, "NVL")]), "01");
        assert_eq!(beyond(9, &[0, 1, 2, 3], &[(settings::P2P_LEVEL, "NVL")]), "");
        assert_eq!(beyond(9, &[0, 1, 0], &[(settings::P2P_DISABLE, "1")]), "01 12");
        assert_eq!(beyond(0, &[0, 0, 3, 3], &[]), "02 03 12 13");
    }

    #[test]
    fn hosts_of_one_nvlink_domain_are_noticed() {
        let join = |cliques: [u32; 3], network| {
            let (wiring, settings, mut warnings) =
                (Wiring::even(3, 3), Settings::default(), Warnings::default());
            let common = Surveyor { network, ..surveyor(&wiring, &settings) };
            let node = |(clique, rank)| {
                let mut made_up = MadeUp::new(9);
                made_up.host.gpus[0].report.nvlink_domain = Some(([7; 16], clique));
                Surveyor { rank, ..common }.search_node(vec![seen(&common, &made_up.host, rank, 0)]).unwrap()
            };
            let findings = cliques.into_iter().zip(0..).map(node).collect();
            (common.join(findings, &settings, &mut warnings).unwrap().is_some(), warnings.lines().concat())
        };
        assert_eq!(join([1, 2, 3], NetworkKind::Sockets), (true, String::new()));
        let unused = "NVLink joins 2 of the nodes, but the native engine uses the network between them. NCCL uses NVLink";
        assert_eq!(join([1, 2, 1], NetworkKind::Sockets), (true, unused.into()));
        let (has_ceiling, warning) = join([1, 1, 1], NetworkKind::Fastest);
        assert!(!has_ceiling && warning.starts_with("NVLink joins 3 of the nodes, which"), "{warning}");
    }
}
