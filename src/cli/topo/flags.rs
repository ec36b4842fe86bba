//! The commands and flags of `topo`.

use std::path::PathBuf;

use collbench_core::collective::Collective;
use collbench_core::{Error, Result};

pub const EXAMPLES: &str = "Examples:
  collbench topo show    # this machine
  collbench topo show --topology configs/topology-8gpu-4nic.xml --svg machine.svg
  collbench topo graph --topology configs/topology-8gpu-4nic.xml --nodes 2 --dump-graph graph.xml
  collbench topo channels --topology configs/topology-8gpu-4nic.xml --ranks-per-node 8,8,4
  collbench topo predict --topology configs/topology-8gpu-4nic.xml --nodes 16 --sizes 1M..1G";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the tree of devices, and the path between each GPU and each GPU or NIC
    #[command(after_help = EXAMPLES)]
    Show {
        #[command(flatten)]
        host: HostArgs,
        /// Also draw the machine, to this file or else to standard output in place of the text
        #[arg(long, value_name = "FILE")]
        svg: Option<Option<PathBuf>>,
    },
    /// Search a node's rings and trees as NCCL does
    #[command(after_help = EXAMPLES)]
    Graph(JobArgs),
    /// Show the final channels over all nodes, and why there are so many
    #[command(after_help = EXAMPLES)]
    Channels {
        #[command(flatten)]
        job: JobArgs,
        /// The rank whose neighbours the table gives
        #[arg(long, default_value_t = 0)]
        rank: u32,
    },
    /// Give NCCL's choice and the expected time for each size
    #[command(after_help = EXAMPLES)]
    Predict {
        #[command(flatten)]
        job: JobArgs,
        /// allreduce, allgather, reducescatter, broadcast or reduce
        #[arg(long, default_value_t = Collective::AllReduce)]
        collective: Collective,
        /// Sizes of the larger buffer, such as 4096, 64K or 1K..64M:x4
        #[arg(long, value_delimiter = ',', default_value = "1K..4G:x4")]
        sizes: Vec<String>,
    },
}

#[derive(clap::Args)]
pub struct HostArgs {
    /// The topology XML of one host or NVLink domain, as NCCL_TOPO_DUMP_FILE writes it, or a vendor's partial file to complete
    /// [default: NCCL_TOPO_FILE, else this machine]
    #[arg(long, value_name = "FILE")]
    pub topology: Option<String>,
    /// Write the topology, in a layout that NCCL reads [default: NCCL_TOPO_DUMP_FILE]
    #[arg(long, value_name = "FILE")]
    pub dump_topology: Option<String>,
}

#[derive(clap::Args)]
pub struct JobArgs {
    #[command(flatten)]
    pub host: HostArgs,
    /// How many such hosts the job has [default: 1, or the length of --ranks-per-node]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    nodes: Option<u32>,
    /// The GPUs in use: one count for all hosts, or one for each, such as 8,8,4 [default: all]
    #[arg(long, value_delimiter = ',', value_name = "COUNTS")]
    ranks_per_node: Vec<usize>,
    /// Graph XML that replaces the search [default: NCCL_GRAPH_FILE]
    #[arg(long, value_name = "FILE")]
    pub graph: Option<String>,
    /// Write the graphs as XML [default: NCCL_GRAPH_DUMP_FILE]
    #[arg(long, value_name = "FILE")]
    pub dump_graph: Option<String>,
    /// RCCL's multiplier of the searched channels [default: 2]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=32))]
    pub nc: Option<u8>,
}

impl JobArgs {
    pub fn gpus_per_host(&self, gpus: usize) -> Result<Vec<usize>> {
        let bad = |cause: String| Err(Error::invalid("--ranks-per-node", cause));
        if let Some(count) = self.ranks_per_node.iter().find(|count| !(1..=gpus).contains(count)) {
            return bad(format!("{count} is not from 1 to the topology's {gpus} GPUs"));
        }
        match (&self.ranks_per_node[..], self.nodes.map(|nodes| nodes as usize)) {
            (counts @ ([] | [_]), nodes) => {
                Ok(vec![counts.first().copied().unwrap_or(gpus); nodes.unwrap_or(1)])
            }
            (counts, Some(nodes)) if nodes != counts.len() => {
                bad(format!("it has {} counts for {nodes} nodes", counts.len()))
            }
            (counts, _) => Ok(counts.into()),
        }
    }
}
