//! `collbench watch`: runs a command with our profiler plugin. What goes wrong on the machine is a warning, and the
//! command runs all the same.

mod command;
mod notices;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::ValueHint;
use collbench_analysis::tune::files::RULES_FILE;
use collbench_core::settings::PROFILER_PLUGIN;
use collbench_core::{Error, Result};
use collbench_export::Publisher;
use collbench_files::{load_settings, read_rules};
use collbench_watch::{Benchmark, Notice, Options, Watcher};

use super::values::duration;

pub const EXAMPLES: &str = "Examples:
  collbench watch -- torchrun --nproc-per-node 8 train.py
  srun collbench watch --listen 0.0.0.0:9464 --out records -- python train.py
  collbench watch --sweep results/first -- torchrun --nproc-per-node 8 train.py

It exits with the command's code.";

/// The variables by which launchers name a job, and number their tasks on a node.
const JOB_IDS: [&str; 4] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "MASTER_ADDR"];
const LOCAL_IDS: [&str; 4] = ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"];
/// NCCL loads this one unasked.
const DEFAULT_PROFILER: &str = "libnccl-profiler.so";
const SYSTEM_FOLDERS: [&str; 5] =
    ["/usr/local/lib", "/usr/lib", "/usr/lib64", "/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu"];

#[derive(clap::Args)]
pub struct WatchFlags {
    /// Serve Prometheus metrics at PORT (on loopback) or HOST:PORT. A node's further tasks take the next ports
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Send the metrics to this OTLP base URL
    #[arg(long, value_name = "URL")]
    otlp: Option<String>,
    /// Keep each rank's latest calls in this folder, for `job` and --workload
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    out: Option<PathBuf>,
    /// Take the job for stuck once a call has run for this long
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = threshold)]
    hang_after: Duration,
    /// Hold each call against this sweep of the same machine
    #[arg(long, value_name = "RUN", value_hint = ValueHint::AnyPath)]
    sweep: Option<PathBuf>,
    /// Check that calls follow these tuned rules [default: those in the sweep's folder]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    rules: Option<PathBuf>,
    /// The metrics' label `run`, alike on all nodes [default: the launcher's job id]
    #[arg(long)]
    name: Option<String>,
    /// The program and its arguments
    #[arg(last = true, required = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

fn threshold(text: &str) -> Result<Duration> {
    let time = duration(text)?;
    (time >= Duration::from_secs(1))
        .then_some(time)
        .ok_or_else(|| Error::Invalid("it must be at least 1s".into()))
}

pub fn run(flags: WatchFlags) -> Result<ExitCode> {
    let benchmark = benchmark(&flags)?;
    let mut signals =
        command::Signals::catch().map_err(|cause| Error::failed("watching for signals", cause))?;
    let watcher = Watcher::start(options(&flags, benchmark));
    let watcher = watcher.inspect_err(|error| warn(format!("the command runs unwatched: {error}"))).ok();
    if let Some(other) = watcher.as_ref().and_then(|_| other_profiler()) {
        warn(format!("our profiler plugin takes the place of {other}"));
    }
    let environment = watcher.as_ref().map_or(&[][..], |watcher| &watcher.environment);
    let status = match signals.run(&flags.command, environment) {
        Ok(status) => status,
        Err(cause) => {
            watcher.into_iter().for_each(Watcher::cancel);
            super::output::tell_error(&Error::invalid(Path::new(&flags.command[0]).display(), &cause));
            // As a shell has it.
            return Ok(if cause.kind() == ErrorKind::NotFound { 127 } else { 126 }.into());
        }
    };
    if watcher.is_some_and(|watcher| !watcher.finish(status.success())) {
        warn("the last records and metrics could not be written in time".into());
    }
    Ok(command::end_like(status))
}

fn warn(text: String) {
    notices::tell(Notice::Warning(text));
}

fn options(flags: &WatchFlags, benchmark: Option<Benchmark>) -> Options {
    let first_of = |names: &[&str]| names.iter().find_map(|name| std::env::var(name).ok());
    let host = collbench_comm::job::host_name();
    let name = flags.name.clone().or_else(|| first_of(&JOB_IDS)).unwrap_or_else(|| host.clone());
    let task = first_of(&LOCAL_IDS).and_then(|number| number.parse().ok()).unwrap_or(0);
    let listen = flags.listen.as_deref().map(|address| with_port_moved(address, task));
    let start = |listen, otlp| Publisher::start(listen, otlp, &name, &format!("{host}/{task}"));
    // A destination that fails is no reason to give up the other.
    let publisher = start(listen.as_deref(), flags.otlp.as_deref()).or_else(|error| {
        warn(format!("{error}"));
        start(listen.as_deref(), None).or_else(|_| start(None, flags.otlp.as_deref()))
    });
    let (out, hang_after) = (flags.out.clone(), flags.hang_after);
    Options { publisher: publisher.ok(), name, host, out, benchmark, hang_after, tell: notices::tell }
}

/// An address that has no such port is left for the endpoint to refuse.
fn with_port_moved(address: &str, by: u16) -> String {
    let (host, port) = address.split_at(address.rfind(':').map_or(0, |at| at + 1));
    let moved = port.parse::<u16>().ok().filter(|&port| port > 0).and_then(|port| port.checked_add(by));
    moved.map_or(address.into(), |port| format!("{host}{port}"))
}

fn benchmark(flags: &WatchFlags) -> Result<Option<Benchmark>> {
    let run = flags.sweep.as_deref().map(super::open_run).transpose()?;
    let of_sweep = flags.sweep.as_ref().map(|sweep| sweep.join(collbench_run::TUNED_FOLDER).join(RULES_FILE));
    let rules = flags.rules.clone().or(of_sweep.filter(|path| path.is_file()));
    let rules = rules.map(|path| read_rules(&path)).transpose()?;
    if run.is_none() && rules.is_none() {
        return Ok(None);
    }
    let benchmark =
        Benchmark::new(run.map_or(Vec::new(), |it| it.rows), rules.map_or(Vec::new(), |it| it.rules));
    match &flags.sweep {
        Some(sweep) if !benchmark.has_times() => {
            Err(Error::invalid(sweep.display(), "it has no times of NCCL. Sweep with --engine nccl"))
        }
        _ => Ok(Some(benchmark)),
    }
}

/// The profiler plugin that the command's NCCL would have loaded.
fn other_profiler() -> Option<String> {
    match load_settings().ok().and_then(|(settings, _)| settings.get(PROFILER_PLUGIN).cloned()) {
        Some(setting) if setting.value.eq_ignore_ascii_case("none") => None,
        Some(setting) => Some(format!("{} ({PROFILER_PLUGIN}, from {})", setting.value, setting.origin)),
        None => {
            let folders = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
            let folders = std::env::split_paths(&folders).chain(SYSTEM_FOLDERS.map(PathBuf::from));
            let mut paths = folders.map(|folder| folder.join(DEFAULT_PROFILER));
            paths.find(|path| path.is_file()).map(|path| path.display().to_string())
        }
    }
}
