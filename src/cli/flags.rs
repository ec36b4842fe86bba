//! The flags of `sweep`, which are also the keys of its configuration file.

use std::path::PathBuf;

use clap::Args;
use serde::Serialize;

use super::join::JoinFlags;

pub const EXAMPLES: &str = "Axes take comma-separated lists. Names ignore case, `_` and `-`.

Examples:
  collbench sweep --config configs/quick.toml
  collbench sweep --collectives allreduce,allgather --sizes 1K..64M:x4 --algorithms ring,tree --channels 2,4,8
  collbench sweep --engine nccl --algorithms auto,ring,tree --channels 4..32
  collbench sweep --engine nccl --split node,rail,pairs --sizes 1G
  collbench sweep --msccl my-allreduce.xml --placements in --listen 127.0.0.1:9464";

/// Values stay text here, so that a flag and a key of the configuration file are read by the same code.
#[derive(Args, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct SweepFlags {
    /// A TOML file whose keys are these flags' names. Flags override it
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub config: Option<PathBuf>,

    /// allreduce, allgather, reducescatter, broadcast, reduce, alltoall, alltoallv, gather, scatter, sendrecv, or all
    /// [default: those of the MSCCL files, else allreduce]
    #[arg(long, value_name = "LIST", help_heading = "Axes")]
    collectives: Vec<String>,
    /// 4096, 64K, 1.5M; 1K..64M doubles; 1K..64M:x4; 1M..8M:+1M [default: 1K up to 4M on the CPU, 64M on a shared
    /// GPU, else 1G]
    #[arg(long, value_name = "LIST", help_heading = "Axes")]
    sizes: Vec<String>,
    /// ring, tree, pat, collnet-direct, collnet-chain, direct; with NCCL also nvls, nvls-tree; or auto, all,
    /// none [default: auto,ring]
    #[arg(long, value_name = "LIST", help_heading = "Axes")]
    algorithms: Vec<String>,
    /// MSCCL files, folders of them, or msccl_algos files. Each file is one more algorithm
    #[arg(long, value_name = "PATHS", help_heading = "Axes", num_args = 1..)]
    msccl: Vec<String>,
    /// ll, ll128, simple; or auto [default: all three]
    #[arg(long, value_name = "LIST", help_heading = "Axes")]
    protocols: Vec<String>,
    /// 1,2,4; 1..32 doubles; or auto [default: 1..32 on separate GPUs, else 1,2,4]
    #[arg(long, value_name = "LIST", help_heading = "Axes")]
    channels: Vec<String>,
    /// Threads in a GPU block, from 96 to 640; or auto [default: NCCL_NTHREADS, else auto]
    #[arg(long, value_name = "LIST", help_heading = "Axes")]
    threads: Vec<String>,
    /// Operations timed as one group [default: 1]
    #[arg(long, value_name = "LIST", help_heading = "Axes")]
    aggregate: Vec<String>,
    /// i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16, f8e4m3, f8e5m2; or all [default: f32]
    #[arg(long, value_name = "LIST", help_heading = "Axes")]
    dtypes: Vec<String>,
    /// sum, prod, min, max, avg, premulsum; or all [default: sum]
    #[arg(long, value_name = "LIST", help_heading = "Axes")]
    ops: Vec<String>,
    /// out, in [default: out, or what an MSCCL file supports]
    #[arg(long, value_name = "LIST", help_heading = "Axes")]
    placements: Vec<String>,
    /// Ranks, or all [default: 0, or an MSCCL file's root]
    #[arg(long, value_name = "LIST", help_heading = "Axes")]
    roots: Vec<String>,
    /// eager (a launch for each operation), or graph (a CUDA graph for each batch) [default: eager]
    #[arg(long, value_name = "LIST", help_heading = "Axes")]
    launch: Vec<String>,
    /// Whose collectives to measure: native, nccl, both, or auto: native, and nccl too where it can run on the GPUs
    /// found; with --tune, nccl alone there [default: auto]
    #[arg(long, value_name = "LIST", help_heading = "Axes")]
    engine: Vec<String>,
    /// The libnccl files or their folders. Several are compared [default: the one installed]
    #[arg(long, value_name = "PATHS", help_heading = "Axes")]
    nccl_lib: Vec<String>,
    /// plain; registered, for zero copy between nodes; with NCCL also symmetric [default: plain]
    #[arg(long, value_name = "LIST", help_heading = "Axes")]
    buffers: Vec<String>,
    /// Communicators that run at once: none, node, rail, div:N, mod:N; or pairs and rail-pairs, which find bad nodes
    /// and NICs [default: none]
    #[arg(long, value_name = "LIST", help_heading = "Axes")]
    split: Vec<String>,
    /// How many partners each node meets in pairs; all is every other node [default: 3]
    #[arg(long, value_name = "N", help_heading = "Axes")]
    rounds: Option<String>,

    /// cuda, cpu, or auto: CUDA if present, else the CPU with a notice [default: auto]
    #[arg(long, value_name = "NAME", help_heading = "Ranks")]
    backend: Option<String>,
    /// Refuse to run without: cuda, rdma, separate-gpus
    #[arg(long, value_name = "LIST", help_heading = "Ranks")]
    require: Vec<String>,
    /// Ranks in this process [default: in a job, its share of the node's GPUs, or 1. Alone, the MSCCL files' count,
    /// else the GPUs if there are several, else 4]
    #[arg(long, value_name = "N", help_heading = "Ranks")]
    ranks: Option<String>,
    /// Split each host's ranks into nodes that talk through proxies and loopback sockets [default: 1]
    #[arg(long, value_name = "N", help_heading = "Ranks")]
    virtual_nodes: Option<String>,
    /// The native engine's links inside a node: peer, ipc, shm, tcp, or auto for the best of each. Between nodes they
    /// are tcp, or RDMA with fabric [default: auto]
    #[arg(long, value_name = "NAME", help_heading = "Ranks")]
    transport: Option<String>,

    /// Topology XML: a vendor's partial file, or a host whose GPUs the ranks stand in for [default: NCCL_TOPO_FILE]
    #[arg(long, value_name = "FILE", help_heading = "Topology and auto")]
    topology: Option<String>,
    /// Graph XML whose rings and trees replace the search [default: NCCL_GRAPH_FILE]
    #[arg(long, value_name = "FILE", help_heading = "Topology and auto")]
    graph: Option<String>,
    /// Write the topology of rank 0's node [default: NCCL_TOPO_DUMP_FILE]
    #[arg(long, value_name = "FILE", help_heading = "Topology and auto")]
    dump_topology: Option<String>,
    /// Write its graphs [default: NCCL_GRAPH_DUMP_FILE]
    #[arg(long, value_name = "FILE", help_heading = "Topology and auto")]
    dump_graph: Option<String>,
    /// Rules for the native engine's auto, as tune writes them [default: NCCL_TUNER_CONFIG_FILE]
    #[arg(long, value_name = "FILE", help_heading = "Topology and auto")]
    tuner: Option<String>,

    /// A cell's sampling budget, beyond its first 6 samples [default: 25ms]
    #[arg(long, value_name = "TIME", help_heading = "Measuring")]
    cell_time: Option<String>,
    /// The longest wait without progress [default: 30s]
    #[arg(long, value_name = "TIME", help_heading = "Measuring")]
    timeout: Option<String>,
    /// Also run each cell beside a bf16 matrix product: gemm, gemm:MxNxK, or none [default: none]
    #[arg(long, value_name = "WORK", help_heading = "Measuring")]
    overlap: Option<String>,
    /// steps, off, or timed to have the native engine's rows include the cost of tracing [default: steps]
    #[arg(long, value_name = "MODE", help_heading = "Measuring")]
    trace: Option<String>,
    /// on, or off to send everything through FIFOs [default: on]
    #[arg(long, value_name = "on|off", help_heading = "Measuring")]
    zero_copy: Option<String>,
    /// on, or off to time every operation on the same buffers, which may then stay in the cache [default: on]
    #[arg(long, value_name = "on|off", help_heading = "Measuring")]
    rotate: Option<String>,
    /// The back-to-back operations in a sample, up to 64 [default: as many as last 0.5 ms]
    #[arg(long, value_name = "N", help_heading = "Measuring")]
    batch: Option<String>,
    /// Shift every buffer by this many elements [default: 0]
    #[arg(long, value_name = "N", help_heading = "Measuring")]
    unalign: Option<String>,
    /// A table of the bytes that each rank sends to each other, scaled to each size
    #[arg(long, value_name = "FILE", help_heading = "Measuring")]
    alltoallv_matrix: Option<String>,
    /// Without a matrix, how far a pair's size may stray from the mean, from 0 to 1 [default: 0.5]
    #[arg(long, value_name = "FRACTION", help_heading = "Measuring")]
    alltoallv_skew: Option<String>,
    /// The seed of the skew [default: 0]
    #[arg(long, value_name = "N", help_heading = "Measuring")]
    alltoallv_seed: Option<String>,
    /// Run the CPU's lanes one step at a time, in an order drawn from this seed, to expose races
    #[arg(long, value_name = "SEED", help_heading = "Measuring")]
    shuffle: Option<String>,
    /// Have the last rank commit a fault: flipped-byte, late-flipped-byte, dropped-contribution, overrun, stall or crash
    #[arg(long, value_name = "FAULT", help_heading = "Planted faults", hide_short_help = true)]
    plant_fault: Option<String>,
    /// Make this rank move data more slowly, for `explain` to find
    #[arg(long, value_name = "RANK", help_heading = "Planted faults", hide_short_help = true)]
    slow_rank: Option<String>,
    /// Make the link from one rank to another slower, for `explain` to find
    #[arg(long, value_name = "FROM:TO", help_heading = "Planted faults", hide_short_help = true)]
    slow_link: Option<String>,
    /// How many times as slow, from 1.01 to 100 [default: 2]
    #[arg(long, value_name = "FACTOR", help_heading = "Planted faults", hide_short_help = true)]
    slow_by: Option<String>,

    /// Search the grid for the best limits and rules, write their files, and confirm the gain with fresh processes
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on", help_heading = "Tuning")]
    tune: Option<String>,
    /// How much slower than the best a setting may be, in percent [default: 3]
    #[arg(long, value_name = "PERCENT", help_heading = "Tuning")]
    tolerance: Option<String>,
    /// Recommend no more channels than this
    #[arg(long, value_name = "N", help_heading = "Tuning")]
    max_channels: Option<String>,
    /// What the job sends: a CSV of collective, ranks, bytes and calls, or a log with NCCL_DEBUG_SUBSYS=COLL
    #[arg(long, value_name = "FILE", help_heading = "Tuning")]
    workload: Option<String>,

    /// The run folder [default: results/ and the date and time]
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    out: Option<String>,
    /// Complete the run in --out, if it holds one
    #[arg(long, help_heading = "Output")]
    resume: bool,
    /// Exit with 1 if a group's best bus bandwidth is below this many GB/s: 40, or by split, as in node=400,pairs=40
    #[arg(long, value_name = "GB/S", help_heading = "Output")]
    min_busbw: Vec<String>,
    /// Kept with the run and its metrics. May be repeated
    #[arg(long, value_name = "KEY=VALUE", help_heading = "Output")]
    label: Vec<String>,
    /// Serve Prometheus metrics while the sweep runs, at PORT (on loopback) or HOST:PORT
    #[arg(long, value_name = "ADDR", help_heading = "Output")]
    listen: Option<String>,
    /// How long the endpoint outlives the sweep [default: 0s]
    #[arg(long, value_name = "TIME", help_heading = "Output")]
    linger: Option<String>,
    /// Push the metrics to this Pushgateway
    #[arg(long, value_name = "URL", help_heading = "Output")]
    push: Option<String>,
    /// Send traces to this OTLP/HTTP base URL
    #[arg(long, value_name = "URL", help_heading = "Output")]
    otlp: Option<String>,
    /// List the cells, the memory and the expected time, and measure nothing
    #[arg(long, help_heading = "Output")]
    dry_run: bool,

    #[command(flatten)]
    #[serde(skip)]
    pub join: JoinFlags,
}
