//! How the ranks of a running job find their machine: each detects its own part, a node's first rank fuses and
//! searches, and all join the nodes' graphs. The caller carries each stage's results between the ranks.

use collbench_core::settings::{self, Settings};
use collbench_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::cluster::Cluster;
use super::detect::{Detection, Detector, Host, NetworkKind, topology_file};
use super::dump;
use super::graph::GraphFile;
use super::load::load;
use super::machine::Machine;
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
    pub settings: &'a Settings,
}

/// What one rank saw of its node.
#[derive(Clone, Serialize, Deserialize)]
pub struct RankFindings {
    detection: Detection,
    warnings: Vec<String>,
}

/// What a node's first rank tells all ranks. The other ranks have the default.
#[derive(Default, Serialize, Deserialize)]
pub struct NodeFindings {
    node: Option<Node>,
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
            Ok(RankFindings { detection, warnings: warnings.lines() })
        }))
    }

    /// The second stage, on a node's first rank, with what the node's ranks detected.
    ///
    /// Ranks without a GPU of their own stand in for the GPUs of a topology or graph file.
    pub fn search_node(&self, seen: Vec<RankFindings>) -> Result<NodeFindings> {
        let mut warnings = Warnings::default();
        seen.iter().flat_map(|seen| &seen.warnings).for_each(|line| warnings.add(line));
        let detection = seen.into_iter().map(|seen| seen.detection).reduce(Detection::fuse);
        Ok(NodeFindings { node: self.search(detection, &mut warnings)?, warnings: warnings.lines() })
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
                // No setting changes the native engine's links, so none may change their paths.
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
            Ok(machine) if machine.gpus.len() == ranks => return Ok(Some(machine)),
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
