//! The flags of `sweep`, which are also the keys of its configuration file, and what they come to.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use serde::Serialize;

use super::join::JoinFlags;
use super::values::Values;
use crate::analysis::nodes::floor::Floor;
use crate::analysis::tune::{self, Workload};
use crate::collective::names::{self, fold};
use crate::collective::{
    Algorithm, Collective, DataType, Placement, ProductShape, Protocol, ReduceOp, Transport, size,
};
use crate::comm::{Config, MAX_RANKS, Options};
use crate::engine::nccl::{self, Library};
use crate::error::{Error, Result};
use crate::export;
use crate::run::{Buffers, Engine, Split};
use crate::schedule::Slowdown;
use crate::schedule::msccl::MscclFile;
use crate::settings::{self, Settings};
use crate::sweep::{Contender, Matrix, Request};

pub const EXAMPLES: &str = "Axes take comma-separated lists. Names ignore case, `_` and `-`.

Examples:
  collbench sweep --config configs/quick.toml
  collbench sweep --collectives allreduce,allgather --sizes 1K..64M:x4 --algorithms ring,tree --channels 2,4,8
  collbench sweep --engine nccl --algorithms auto,ring,tree --channels 4..32
  collbench sweep --engine nccl --split node,rail,pairs --sizes 1G
  collbench sweep --msccl my-allreduce.xml --placements in --listen 127.0.0.1:9464";

const MAX_AGGREGATE: u64 = 1024;

/// Values stay text here, so that a flag and a key of the configuration file are read by the same code.
#[derive(Args, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct SweepFlags {
    /// A TOML file whose keys are these flags' names. Flags override it
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,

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
    /// Whose collectives to measure: native, nccl, or both [default: native]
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
    /// steps, or off [default: steps]
    #[arg(long, value_name = "MODE", help_heading = "Measuring")]
    trace: Option<String>,
    /// on, or off to send everything through FIFOs [default: on]
    #[arg(long, value_name = "on|off", help_heading = "Measuring")]
    zero_copy: Option<String>,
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
    #[arg(long, value_name = "FAULT", help_heading = "Measuring")]
    plant_fault: Option<String>,
    /// Make this rank move data more slowly, for `explain` to find
    #[arg(long, value_name = "RANK", help_heading = "Measuring")]
    slow_rank: Option<String>,
    /// Make the link from one rank to another slower, for `explain` to find
    #[arg(long, value_name = "FROM:TO", help_heading = "Measuring")]
    slow_link: Option<String>,
    /// How many times as slow, from 1.01 to 100 [default: 2]
    #[arg(long, value_name = "FACTOR", help_heading = "Measuring")]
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
    /// Serve Prometheus metrics here while the sweep runs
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

/// Everything that `sweep` was told.
pub struct Invocation {
    pub request: Request,
    pub config: Config,
    pub out: Option<PathBuf>,
    pub labels: BTreeMap<String, String>,
    pub export: export::Options,
    pub dry_run: bool,
    /// `None` measures the whole grid.
    pub tuning: Option<tune::Options>,
    pub resume: bool,
    pub floors: Vec<Floor>,
}

impl SweepFlags {
    pub fn read(self, settings: &Settings) -> Result<Invocation> {
        let values = Values::new(&self, self.config.as_deref())?;
        let mut request = request(&values, &with_files(&values, settings.clone())?)?;
        crate::sweep::rdma::insist(&mut request);
        let tuning = tuning(&values, &mut request)?;
        let config = Config {
            virtual_nodes: request.virtual_nodes,
            timeout: request.timeout,
            slowdown: request.slowdown,
            transport: request.transport,
            ..Config::following(&request.settings)?
        };
        let text = |key| values.one(key, |text| Ok(text.to_string()));
        let linger = values.one("linger", duration)?.unwrap_or_default();
        let resume = values.one("resume", switch)?.unwrap_or(false);
        if resume && text("out")?.is_none() {
            return Err(Error::invalid("--resume", "it needs --out, to say which run"));
        }
        Ok(Invocation {
            resume,
            floors: floors(&values, &request)?,
            request,
            config,
            out: text("out")?.map(PathBuf::from),
            labels: values.each("label", label)?.into_iter().collect(),
            export: export::Options {
                listen: text("listen")?,
                push: text("push")?,
                otlp: text("otlp")?,
                linger,
            },
            tuning,
            dry_run: values.one("dry-run", switch)?.unwrap_or(false),
        })
    }
}

/// Applies the flags that stand for settings.
fn with_files(values: &Values, mut settings: Settings) -> Result<Settings> {
    for (key, name) in [
        ("topology", settings::TOPO_FILE),
        ("graph", settings::GRAPH_FILE),
        ("dump-topology", settings::TOPO_DUMP_FILE),
        ("dump-graph", settings::GRAPH_DUMP_FILE),
        ("tuner", settings::TUNER_CONFIG_FILE),
    ] {
        match &values.paths(key, |path| Ok(path.display().to_string()))?[..] {
            [] => {}
            [path] => settings.set(name, path, &format!("--{key}")),
            _ => return Err(Error::invalid(format!("--{key}"), "it takes one file")),
        }
    }
    Ok(settings)
}

fn request(values: &Values, settings: &Settings) -> Result<Request> {
    let defaults = Request::default();
    let real_collectives: Vec<Collective> =
        Collective::ALL.iter().copied().filter(|&each| each != Collective::Custom).collect();
    let engines = values.list("engine", |text| {
        if fold(text) == "both" { Ok(Engine::ALL.to_vec()) } else { names(text, Engine::ALL) }
    })?;
    let algorithms = values.list("algorithms", |text| Ok(vec![contenders(text, &engines)?]))?;
    let mut threads =
        values.list("threads", |text| or_auto(text, |text| counts(text, Options::check_threads)))?;
    if threads.is_empty() {
        threads.push(settings.number(settings::THREADS, Options::check_threads)?);
    }
    let count = |key, least, most| values.one(key, |text| within(size::parse(text)?, least, most));
    let timeout = values.one("timeout", |text| duration(text).and_then(not_zero))?;
    let splits: Vec<Split> = values.list("split", |text| Ok(vec![text.parse()?]))?;
    Ok(Request {
        rounds: rounds(values, &splits)?.unwrap_or(defaults.rounds),
        splits,
        collectives: values.list("collectives", |text| names(text, &real_collectives))?,
        sizes: values.list("sizes", size::parse_range)?,
        algorithms: (!algorithms.is_empty()).then(|| distinct_contenders(algorithms.concat())),
        files: values.paths("msccl", MscclFile::load_all)?.concat(),
        protocols: values.list("protocols", |text| or_auto(text, |text| names(text, Protocol::ALL)))?,
        channels: values
            .list("channels", |text| or_auto(text, |text| counts(text, Options::check_channels)))?,
        threads,
        aggregates: values.list("aggregate", |text| counts(text, |count| within(count, 1, MAX_AGGREGATE)))?,
        dtypes: values.list("dtypes", |text| names(text, DataType::ALL))?,
        ops: values.list("ops", |text| names(text, ReduceOp::ALL))?,
        placements: values.list("placements", |text| names(text, Placement::ALL))?,
        roots: values.list("roots", roots)?,
        launches: values.list("launch", |text| Ok(vec![text.parse()?]))?,
        buffers: values.list("buffers", |text| names(text, Buffers::ALL))?,
        nccl_libraries: nccl_libraries(values, engines.contains(&Engine::Nccl))?,
        engines,
        settings: settings.clone(),
        backend: values
            .one("backend", |text| or_auto(text, |text| Ok(vec![text.parse()?])))?
            .and_then(|each| each[0]),
        requirements: values.list("require", |text| Ok(vec![text.parse()?]))?,
        ranks: count("ranks", 1, MAX_RANKS.into())?,
        virtual_nodes: count("virtual-nodes", 1, MAX_RANKS.into())?.unwrap_or(defaults.virtual_nodes),
        transport: values.one("transport", transport)?.flatten(),
        matrix: matrix(values)?,
        zero_copy: values.one("zero-copy", switch)?.unwrap_or(defaults.zero_copy),
        unalign: count("unalign", 0, 1 << 20)?.map_or(defaults.unalign, u64::from),
        cell_time: values.one("cell-time", duration)?.unwrap_or(defaults.cell_time),
        timeout: timeout.unwrap_or(defaults.timeout),
        trace: values.one("trace", str::parse)?.unwrap_or(defaults.trace),
        shuffle: values.one("shuffle", size::parse)?,
        fault: values.one("plant-fault", str::parse)?,
        slowdown: slowdown(values)?,
        overlap: values.one("overlap", overlap)?.flatten(),
        tune: false,
    })
}

fn tuning(values: &Values, request: &mut Request) -> Result<Option<tune::Options>> {
    let defaults = tune::Options::default();
    let tolerance = values.one("tolerance", super::tune::tolerance)?;
    let max_channels = values.one("max-channels", |text| within(size::parse(text)?, 1, u32::MAX.into()))?;
    let workload = values.paths("workload", Workload::read)?.pop();
    let given = [
        ("--tolerance", tolerance.is_some()),
        ("--max-channels", max_channels.is_some()),
        ("--workload", workload.is_some()),
    ];
    match (values.one("tune", switch)?, given.iter().find(|(_, is_given)| *is_given)) {
        (None, Some((flag, _))) => Err(Error::invalid(flag, "it needs --tune")),
        (None | Some(false), _) => Ok(None),
        (Some(true), _) if values.one("resume", switch)? == Some(true) => Err(Error::invalid(
            "--tune",
            "a search cannot be resumed. `collbench tune` takes the rows that it left",
        )),
        (Some(true), _) => {
            request.prepare_for_tuning(max_channels)?;
            let tolerance = tolerance.unwrap_or(defaults.tolerance);
            Ok(Some(tune::Options { tolerance, max_channels, workload, ..defaults }))
        }
    }
}

fn floors(values: &Values, request: &Request) -> Result<Vec<Floor>> {
    let floors = values.list("min-busbw", |text| Ok(vec![text.parse()?]))?;
    if request.tune && !floors.is_empty() {
        return Err(Error::invalid(
            "--min-busbw",
            "it cannot go with --tune. Give it to `explain` afterwards",
        ));
    }
    Floor::check_all(&floors, if request.splits.is_empty() { &[Split::None] } else { &request.splits })?;
    Ok(floors)
}

fn rounds(values: &Values, splits: &[Split]) -> Result<Option<u32>> {
    let count = |text: &str| match fold(text).as_str() {
        "all" => Ok(u32::MAX),
        _ => within(size::parse(text)?, 1, u32::MAX.into()),
    };
    match values.one("rounds", count)? {
        Some(_) if !splits.iter().any(|split| split.has_rounds()) => {
            Err(Error::invalid("--rounds", "it needs --split pairs or rail-pairs"))
        }
        rounds => Ok(rounds),
    }
}

fn slowdown(values: &Values) -> Result<Slowdown> {
    let rank = |text: &str| within(size::parse(text)?, 0, MAX_RANKS.into());
    let link = |text: &str| match text.split_once(':') {
        Some((from, to)) => Ok((rank(from)?, rank(to)?)),
        None => Err(Error::Invalid(format!("`{text}` is not two ranks, such as 3:4"))),
    };
    let factor = |text: &str| {
        let factor = text.trim().parse::<f64>().ok().filter(|factor| (1.01..=100.0).contains(factor));
        factor.ok_or_else(|| Error::Invalid(format!("`{text}` is not a number from 1.01 to 100")))
    };
    let (rank, link, factor) =
        (values.one("slow-rank", rank)?, values.one("slow-link", link)?, values.one("slow-by", factor)?);
    if factor.is_some() && rank.is_none() && link.is_none() {
        return Err(Error::invalid("--slow-by", "it needs --slow-rank or --slow-link"));
    }
    Ok(Slowdown {
        rank,
        link,
        extra_percent: factor.map_or(100, |factor| ((factor - 1.0) * 100.0).round() as u16),
    })
}

fn transport(text: &str) -> Result<Option<Transport>> {
    use Transport::{Fabric, Ipc, Peer, Shm, Tcp};
    let choices: [(_, &[&str]); 6] = [
        (None, &["auto"]),
        (Some(Peer), &["peer"]),
        (Some(Ipc), &["ipc"]),
        (Some(Shm), &["shm"]),
        (Some(Tcp), &["tcp"]),
        (Some(Fabric), &["fabric"]),
    ];
    crate::collective::names::find("transport", text, &choices)
}

fn overlap(text: &str) -> Result<Option<Option<ProductShape>>> {
    if text.contains(':') {
        return Ok(Some(Some(text.parse()?)));
    }
    names::find("kind of work", text, &[(Some(None), &["gemm"]), (None, &["none"])])
}

fn matrix(values: &Values) -> Result<Matrix> {
    let fraction = |text: &str| {
        let fraction = text.trim().parse().ok().filter(|fraction| (0.0..=1.0).contains(fraction));
        fraction.ok_or_else(|| Error::Invalid(format!("`{text}` is not a number from 0 to 1")))
    };
    let (skew, seed) = (values.one("alltoallv-skew", fraction)?, values.one("alltoallv-seed", size::parse)?);
    match values.paths("alltoallv-matrix", Matrix::read)?.pop() {
        Some(_) if skew.is_some() || seed.is_some() => {
            Err(Error::Invalid("an all-to-all-v takes a matrix or a skew, not both".into()))
        }
        Some(matrix) => Ok(matrix),
        None => Ok(Matrix::Skewed { skew: skew.unwrap_or(Matrix::DEFAULT_SKEW), seed: seed.unwrap_or(0) }),
    }
}

fn names<T: Clone + std::str::FromStr<Err = Error>>(text: &str, all: &[T]) -> Result<Vec<T>> {
    if fold(text) == "all" { Ok(all.to_vec()) } else { Ok(vec![text.parse()?]) }
}

fn or_auto<T>(text: &str, parse: impl Fn(&str) -> Result<Vec<T>>) -> Result<Vec<Option<T>>> {
    if fold(text) == "auto" { Ok(vec![None]) } else { Ok(parse(text)?.into_iter().map(Some).collect()) }
}

fn contenders(text: &str, engines: &[Engine]) -> Result<Vec<Contender>> {
    let built_in = Algorithm::ALL.iter().copied().map(Contender::BuiltIn);
    let nccl_only = [nccl::Algorithm::Nvls, nccl::Algorithm::NvlsTree].map(Contender::NcclOnly);
    match fold(text).as_str() {
        "none" => Ok(Vec::new()),
        "all" => {
            Ok(built_in.chain(nccl_only.into_iter().filter(|_| engines.contains(&Engine::Nccl))).collect())
        }
        _ => {
            let known: Vec<Contender> = built_in.chain(nccl_only).chain([Contender::Auto]).collect();
            let names: Vec<String> = known.iter().map(Contender::name).collect();
            let names: Vec<[&str; 1]> = names.iter().map(|name| [name.as_str()]).collect();
            let spellings: Vec<_> = known.iter().zip(&names).map(|(each, name)| (each, &name[..])).collect();
            Ok(vec![names::find("algorithm", text, &spellings)?.clone()])
        }
    }
}

fn nccl_libraries(values: &Values, is_swept: bool) -> Result<Vec<Library>> {
    let refuse = |cause: String| Err(Error::invalid("--nccl-lib", cause));
    let given = values.paths("nccl-lib", Library::at)?;
    if let Some((_, twice)) = given
        .iter()
        .enumerate()
        .find(|(at, library)| given[..*at].iter().any(|other| other.version == library.version))
    {
        return refuse(format!("two are NCCL {}, so their rows could not be told apart", twice.version));
    }
    match (is_swept, given.is_empty()) {
        (true, true) => Ok(vec![Library::find()?]),
        (false, false) => refuse("it needs --engine nccl".into()),
        _ => Ok(given),
    }
}

fn distinct_contenders(mut contenders: Vec<Contender>) -> Vec<Contender> {
    let mut seen = std::collections::HashSet::new();
    contenders.retain(|contender| seen.insert(contender.name()));
    contenders
}

fn counts(text: &str, check: impl Fn(u64) -> Result<u32>) -> Result<Vec<u32>> {
    size::parse_range(text)?.into_iter().map(check).collect()
}

fn roots(text: &str) -> Result<Vec<Option<u32>>> {
    if fold(text) == "all" || text.trim() == "-1" {
        return Ok(vec![None]);
    }
    Ok(vec![Some(within(size::parse(text)?, 0, MAX_RANKS.into())?)])
}

fn within(value: u64, least: u64, most: u64) -> Result<u32> {
    let inside = (least..=most).contains(&value).then_some(value as u32);
    inside.ok_or_else(|| Error::Invalid(format!("{value} is outside the limits of {least} to {most}")))
}

pub(super) fn duration(text: &str) -> Result<Duration> {
    const YEAR: Duration = Duration::from_secs(365 * 86_400);
    let time = humantime::parse_duration(text.trim()).ok().filter(|&time| time <= YEAR);
    time.ok_or_else(|| {
        Error::Invalid(format!("`{text}` is not a time of up to a year, such as 50ms, 30s or 2m"))
    })
}

fn not_zero(time: Duration) -> Result<Duration> {
    Some(time).filter(|time| !time.is_zero()).ok_or_else(|| Error::Invalid("it must be longer than 0".into()))
}

fn switch(text: &str) -> Result<bool> {
    crate::collective::names::find(
        "value",
        text,
        &[(true, &["on", "true", "yes", "1"]), (false, &["off", "false", "no", "0"])],
    )
}

fn label(text: &str) -> Result<(String, String)> {
    let pair = text.split_once('=').filter(|(key, _)| !key.trim().is_empty());
    pair.map(|(key, value)| (key.trim().into(), value.into()))
        .ok_or_else(|| Error::Invalid(format!("`{text}` is not KEY=VALUE")))
}
