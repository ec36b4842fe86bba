//! The table of axes. An axis is a column of `results.csv` that says what was asked for.
//!
//! Each row gives [`Cell`] a field and [`Grid`] a list. Flags, configuration keys, the plan, columns, metric labels, span
//! attributes, `compare`, the report's filters and the dashboards follow from it. The rows are in the columns' order.

mod declare;
mod env;
mod grid;
pub mod parse;
mod values;

use collbench_core::collective::limits::{self, MAX_AGGREGATE};
use collbench_core::collective::names::counted;
use collbench_core::collective::{
    AlgorithmId, Backend, Collective, DataType, Placement, Protocol, ReduceOp, size,
};
pub use declare::{Crossing, Flag, IfMissing, Role};
pub use env::Env;
pub use values::{Buffers, Engine, Launch};

use super::Split;

declare::axes! {
    /// Whose collectives ran.
    Engine => engine: Engine {
        role: Role::Source,
        usual: "native",
        if_missing: IfMissing::Warn,
        crossing: Crossing::Candidates(1),
    } + flag "engine" {
        help: "Whose collectives to measure: native, nccl, both, or auto: native, and nccl too where it can run on the \
               GPUs found; with --tune, nccl alone there [default: auto]",
        default: "",
        parse: parse::engines,
    }

    /// What moved the data.
    Backend => backend: Backend { role: Role::Source, usual: "cuda", if_missing: IfMissing::Warn }

    /// The pattern of communication.
    Collective => collective: Collective {
        role: Role::Workload,
        usual: "allreduce",
        if_missing: IfMissing::Refuse,
        crossing: Crossing::Turns(1),
    } + flag "collectives" {
        help: "allreduce, allgather, reducescatter, broadcast, reduce, alltoall, alltoallv, gather, scatter, sendrecv, \
               or all [default: those of the MSCCL files, else allreduce]",
        default: "allreduce",
        parse: parse::collectives,
    }

    /// `auto`, a built-in algorithm or an MSCCL file.
    Algorithm => algorithm: AlgorithmId {
        role: Role::Setting,
        usual: "auto",
        if_missing: IfMissing::Warn,
        crossing: Crossing::Candidates(3),
    } + flag "algorithms" {
        help: "ring, tree, pat, collnet-direct, collnet-chain, direct; with NCCL also nvls, nvls-tree; or auto, all, \
               none [default: auto,ring]",
        default: "auto,ring",
        parse: parse::algorithms,
    }

    /// `None` is `auto`.
    Protocol => protocol: Option<Protocol> {
        role: Role::Setting,
        usual: "auto",
        words: |value| if value == "auto" { String::new() } else { value.into() },
        crossing: Crossing::Candidates(4),
    } + flag "protocols" {
        help: "ll, ll128, simple; or auto [default: all three]",
        default: "all",
        parse: |text| parse::or_auto(text, |text| parse::names(text, Protocol::ALL)),
    }

    /// `None` is `auto`.
    Channels => channels: Option<u32> {
        role: Role::Setting,
        usual: "auto",
        words: |value| counted(value, "channel"),
        crossing: Crossing::Candidates(5),
    } + flag "channels" {
        help: "1,2,4; 1..32 doubles; or auto [default: 1..32 on separate GPUs, else 1,2,4]",
        default: "1,2,4",
        parse: |text| parse::or_auto(text, |text| parse::counts(text, limits::check_channels)),
    }

    /// Threads in a block. `None` is `auto`.
    Threads => threads: Option<u32> {
        role: Role::Setting,
        usual: "auto",
        words: |value| if value == "auto" { String::new() } else { counted(value, "thread") },
        crossing: Crossing::Candidates(6),
    } + flag "threads" {
        help: "Threads in a GPU block, from 96 to 640; or auto [default: NCCL_NTHREADS, else auto]",
        default: "auto",
        parse: |text| parse::or_auto(text, |text| parse::counts(text, limits::check_threads)),
    }

    /// Operations timed as one group.
    Aggregate => aggregate: u32 {
        role: Role::Workload,
        usual: "1",
        words: |value| format!("groups of {value}"),
        crossing: Crossing::Turns(6),
    } + flag "aggregate" {
        help: "Operations timed as one group [default: 1]",
        default: "1",
        parse: |text| parse::counts(text, |count| parse::within(count, 1, MAX_AGGREGATE)),
    }

    /// The size of the communicator.
    Ranks => ranks: u32 {
        role: Role::Communicator,
        usual: "1",
        if_missing: IfMissing::Refuse,
        words: |value| counted(value, "rank"),
    }

    /// The nodes that its ranks are on.
    Nodes => nodes: u32 {
        role: Role::Communicator,
        usual: "1",
        if_missing: IfMissing::Warn,
        words: |value| counted(value, "node"),
    }

    /// The type of an element.
    Dtype => dtype: DataType {
        role: Role::Workload,
        usual: "f32",
        if_missing: IfMissing::Warn,
        crossing: Crossing::Turns(2),
    } + flag "dtypes" {
        help: "i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16, f8e4m3, f8e5m2; or all [default: f32]",
        default: "f32",
        parse: |text| parse::names(text, DataType::ALL),
    }

    /// `None` if the collective reduces nothing.
    Op => op: Option<ReduceOp> {
        role: Role::Workload,
        usual: "none",
        words: |value| if value == "none" { String::new() } else { value.into() },
        crossing: Crossing::Turns(3),
    } + flag "ops" {
        help: "sum, prod, min, max, avg, premulsum; or all [default: sum]",
        default: "sum",
        parse: |text| Ok(parse::names(text, ReduceOp::ALL)?.into_iter().map(Some).collect()),
    }

    /// `None` if the collective has no root. In a grid, it stands for every rank.
    Root => root: Option<u32> {
        role: Role::Workload,
        usual: "-1",
        words: |value| if value == "-1" { String::new() } else { format!("root {value}") },
        crossing: Crossing::Turns(4),
    } + flag "roots" {
        help: "Ranks, or all [default: 0, or an MSCCL file's root]",
        default: "",
        parse: parse::roots,
    }

    /// Whether the output overlays the input.
    Placement => placement: Placement {
        role: Role::Workload,
        usual: "out",
        if_missing: IfMissing::Warn,
        words: |value| if value == "in" { "in place" } else { "out of place" }.into(),
        crossing: Crossing::Turns(5),
    } + flag "placements" {
        help: "out, in [default: out, or what an MSCCL file supports]",
        default: "",
        parse: |text| parse::names(text, Placement::ALL),
    }

    /// How operations reached the device.
    Launch => launch: Launch {
        role: Role::Source,
        usual: "eager",
        if_missing: IfMissing::Warn,
        crossing: Crossing::Turns(8),
    } + flag "launch" {
        help: "eager (a launch for each operation), or graph (a CUDA graph for each batch) [default: eager]",
        default: "eager",
        parse: parse::one,
    }

    /// What the engine was told about the buffers beforehand.
    Buffers => buffers: Buffers {
        role: Role::Source,
        usual: "plain",
        words: |value| format!("{value} buffers"),
        crossing: Crossing::Candidates(2),
    } + flag "buffers" {
        help: "plain; registered, for zero copy between nodes; with NCCL also symmetric [default: plain]",
        default: "plain",
        parse: |text| parse::names(text, Buffers::ALL),
    }

    /// The version of the libnccl that ran it, such as `2.27.5`, if that is the engine and the version is known.
    NcclVersion => nccl_version: Option<String> { role: Role::Source, usual: "" }

    /// The swept variables that were set. `--env` crosses lists of its own, so it is not made from this row.
    Env => env: Env { role: Role::Source, usual: "", crossing: Crossing::Candidates(2) }

    /// How the job was divided into communicators.
    Split => split: Split {
        role: Role::Communicator,
        usual: "none",
        words: |value| if value == "none" { String::new() } else { format!("split {value}") },
    } + flag "split" {
        help: "Communicators that run at once: none, node, rail, div:N, mod:N; or pairs and rail-pairs, which find bad \
               nodes and NICs [default: none]",
        default: "",
        parse: parse::one,
    }

    /// Which of the split's communicators.
    Group => group: u32 {
        role: Role::Communicator,
        usual: "0",
        words: |value| if value == "slowest" { "the slowest group".into() } else { format!("group {value}") },
    }

    /// The larger buffer.
    Bytes => bytes: u64 {
        role: Role::Size,
        usual: "0",
        if_missing: IfMissing::Refuse,
        crossing: Crossing::Turns(7),
    } + flag "sizes" {
        help: "4096, 64K, 1.5M; 1K..64M doubles; 1K..64M:x4; 1M..8M:+1M [default: 1K up to 4M on the CPU, 64M on a \
               shared GPU, else 1G]",
        default: "",
        parse: size::parse_range,
    }
}
