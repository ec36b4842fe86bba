//! The flags that say where the ranks run, and how they are joined.

use clap::{Args, ValueHint};
use collbench_core::collective::limits::MAX_RANKS;
use collbench_core::collective::names::{find, fold};
use collbench_core::collective::{Backend, Transport};
use collbench_core::settings::{self, Settings};
use collbench_core::{Error, Result};
use collbench_run::Split;
use collbench_run::axes::parse::or_auto;

use crate::cli::values::{List, OrAuto, count, list};
use crate::sweep::{MachineRequest, Requirement};

#[derive(Args)]
pub struct MachineFlags {
    /// cuda, cpu, or auto: CUDA if present, else the CPU with a notice [default: auto]
    #[arg(long, value_name = "NAME", value_parser = backend)]
    backend: Option<OrAuto<Backend>>,
    /// Refuse to run without: cuda, rdma, separate-gpus
    #[arg(long, value_name = "LIST", value_parser = list::<Requirement>)]
    require: Vec<List<Requirement>>,
    /// Ranks in this process [default: in a job, its share of the node's GPUs, or 1. Alone, the MSCCL files' count,
    /// else the GPUs if there are several, else 4]
    #[arg(long, value_name = "N", value_parser = count(1, MAX_RANKS))]
    ranks: Option<u32>,
    /// Split each host's ranks into nodes that talk through proxies and loopback sockets [default: 1]
    #[arg(long, value_name = "N", value_parser = count(1, MAX_RANKS))]
    virtual_nodes: Option<u32>,
    /// The native engine's links inside a node: peer, ipc, shm, tcp, or auto for the best of each. Between nodes they
    /// are tcp, or RDMA with fabric [default: auto]
    #[arg(long, value_name = "NAME", value_parser = transport)]
    transport: Option<OrAuto<Transport>>,
    /// How many partners each node meets under --split pairs; all is every other node [default: 3]
    #[arg(long, value_name = "N", value_parser = rounds)]
    rounds: Option<u32>,
}

impl MachineFlags {
    pub fn read(self, splits: &[Split]) -> Result<MachineRequest> {
        if self.rounds.is_some() && !splits.iter().any(|split| split.has_rounds()) {
            return Err(Error::invalid("--rounds", "it needs --split pairs or rail-pairs"));
        }
        let defaults = MachineRequest::default();
        Ok(MachineRequest {
            backend: self.backend.flatten(),
            requirements: self.require.concat(),
            ranks: self.ranks,
            virtual_nodes: self.virtual_nodes.unwrap_or(defaults.virtual_nodes),
            transport: self.transport.flatten(),
            rounds: self.rounds.unwrap_or(defaults.rounds),
        })
    }
}

/// Each stands for one of NCCL's settings.
#[derive(Args)]
pub struct TopologyFlags {
    /// Topology XML: a vendor's partial file, or a host whose GPUs the ranks stand in for [default: NCCL_TOPO_FILE]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::AnyPath)]
    topology: Option<String>,
    /// Graph XML whose rings and trees replace the search [default: NCCL_GRAPH_FILE]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::AnyPath)]
    graph: Option<String>,
    /// Write the topology of rank 0's node [default: NCCL_TOPO_DUMP_FILE]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::AnyPath)]
    dump_topology: Option<String>,
    /// Write its graphs [default: NCCL_GRAPH_DUMP_FILE]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::AnyPath)]
    dump_graph: Option<String>,
    /// Rules for the native engine's auto, as tune writes them [default: NCCL_TUNER_CONFIG_FILE]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::AnyPath)]
    tuner: Option<String>,
}

impl TopologyFlags {
    pub fn apply_to(&self, mut settings: Settings) -> Settings {
        let files = [
            ("--topology", settings::TOPO_FILE, &self.topology),
            ("--graph", settings::GRAPH_FILE, &self.graph),
            ("--dump-topology", settings::TOPO_DUMP_FILE, &self.dump_topology),
            ("--dump-graph", settings::GRAPH_DUMP_FILE, &self.dump_graph),
            ("--tuner", settings::TUNER_CONFIG_FILE, &self.tuner),
        ];
        for (flag, name, path) in files {
            path.iter().for_each(|path| settings.set(name, path, flag));
        }
        settings
    }
}

fn backend(text: &str) -> Result<OrAuto<Backend>> {
    Ok(or_auto(text, |text| Ok(vec![text.parse()?]))?[0])
}

fn transport(text: &str) -> Result<OrAuto<Transport>> {
    use Transport::{Fabric, Ipc, Peer, Shm, Tcp};
    let choices: [(_, &[&str]); 6] = [
        (None, &["auto"]),
        (Some(Peer), &["peer"]),
        (Some(Ipc), &["ipc"]),
        (Some(Shm), &["shm"]),
        (Some(Tcp), &["tcp"]),
        (Some(Fabric), &["fabric"]),
    ];
    find("transport", text, &choices)
}

fn rounds(text: &str) -> Result<u32> {
    if fold(text) == "all" { Ok(u32::MAX) } else { count(1, u32::MAX)(text) }
}
