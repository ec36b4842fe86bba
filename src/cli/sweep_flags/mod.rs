//! The flags of `sweep`, which are also the keys of its configuration file. Each group turns into a part of the request.

mod axes;
mod config;
mod machine;
mod method;
mod outputs;

use clap::{Arg, Args, Parser};
use collbench_analysis::tune;
use collbench_core::Result;
use collbench_core::settings::Settings;
pub use outputs::Outputs;

use super::join::JoinFlags;
use crate::sweep::Request;

pub const EXAMPLES: &str = "Axes take comma-separated lists. Names ignore case, `_` and `-`. `-h` shows the common flags, and `--help` all.

Examples:
  collbench sweep --config configs/quick.toml
  collbench sweep --collectives allreduce,allgather --sizes 1K..64M:x4 --algorithms ring,tree --channels 2,4,8
  collbench sweep --engine nccl --algorithms auto,ring,tree --channels 4..32
  collbench sweep --engine nccl --split node,rail,pairs --sizes 1G
  collbench sweep --msccl my-allreduce.xml --listen 127.0.0.1:9464";

/// The flags that `-h` shows.
const COMMON_FLAGS: [&str; 12] = [
    "config",
    "engine",
    "collectives",
    "sizes",
    "algorithms",
    "channels",
    "split",
    "msccl",
    "ranks",
    "tune",
    "out",
    "dry-run",
];

fn hide_unless_common(flag: Arg) -> Arg {
    let is_common = flag.get_long().is_some_and(|name| COMMON_FLAGS.contains(&name));
    flag.hide_short_help(!is_common)
}

/// A sweep's command line. Only the flags for joining are read at once, so that a process can tell the others in its job
/// of a mistake in the rest.
#[derive(Args)]
#[command(mut_args = hide_unless_common)]
pub struct SweepArguments {
    /// A TOML file whose keys are these flags' names. Flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<std::path::PathBuf>,
    #[command(flatten)]
    given: config::GivenFlags,
    #[command(flatten)]
    pub join: JoinFlags,
}

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct SweepFlags {
    #[command(flatten, next_help_heading = "Axes")]
    grid: axes::GridFlags,
    #[command(flatten)]
    sources: axes::AxisSourceFlags,
    #[command(flatten, next_help_heading = "Ranks")]
    machine: machine::MachineFlags,
    #[command(flatten, next_help_heading = "Topology and auto")]
    topology: machine::TopologyFlags,
    #[command(flatten, next_help_heading = "Measuring")]
    method: method::MethodFlags,
    #[command(flatten, next_help_heading = "Planted faults")]
    planted: method::FaultFlags,
    #[command(flatten, next_help_heading = "Tuning")]
    tuning: outputs::TuningFlags,
    #[command(flatten, next_help_heading = "Output")]
    outputs: outputs::OutputFlags,
}

/// Everything that `sweep` was told.
pub struct Invocation {
    pub request: Request,
    /// `None` measures the whole grid.
    pub tuning: Option<tune::Options>,
    pub outputs: Outputs,
}

impl SweepArguments {
    /// Checks the flags and the configuration file, and opens the files that they name.
    pub fn read(self, settings: &Settings) -> Result<Invocation> {
        let flags = self.given.parse_with(self.config.as_deref())?;
        let settings = flags.topology.apply_to(settings.clone());
        let (grid, algorithm_set) = flags.grid.read(&settings)?;
        let has_grid = !grid.collective.is_empty() || !grid.bytes.is_empty();
        let (tuning, workload) = flags.tuning.read(has_grid)?;
        let request = Request {
            workload: workload.map(Into::into),
            job_calls: Default::default(),
            concurrent_calls: Default::default(),
            files: flags.sources.msccl_files()?,
            nccl_libraries: flags.sources.nccl_libraries(&grid.engine, flags.outputs.dry_run)?,
            machine: flags.machine.read(&grid.split)?,
            method: flags.method.read(tuning.is_some())?,
            planted: flags.planted.read()?,
            variables: flags.sources.variables()?,
            grid,
            algorithm_set,
            settings,
            tune: false,
            tries_buffers: false,
        };
        let outputs = flags.outputs.read(&request.grid.split, tuning.is_some())?;
        Ok(Invocation { request, tuning, outputs })
    }
}
