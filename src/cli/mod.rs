//! The command line: flags, progress, tables and exit codes.

mod compare;
mod doctor;
mod explain;
mod export;
mod flags;
mod interrupt;
mod join;
mod msccl;
mod perf;
mod report;
mod resume;
mod summary;
mod sweep;
mod topo;
mod tune;
mod tuning;
mod values;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::error::{Error, Result};
use crate::run::Run;
use crate::sweep::worker;

/// Finds the fastest algorithm, protocol and channel count for each collective and size, and shows why.
#[derive(Parser)]
#[command(name = "collbench", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print the result as one JSON document
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Measure cells and write a run folder
    #[command(after_help = flags::EXAMPLES)]
    Sweep(Box<flags::SweepFlags>),
    /// Take nccl-tests' flags and print its table
    Perf(Box<perf::PerfFlags>),
    /// Recommend channel limits and rules, and write the files that apply them
    #[command(after_help = tune::EXAMPLES)]
    Tune(tune::TuneFlags),
    /// Show the real differences between two runs, or fail on a regression
    #[command(after_help = compare::EXAMPLES)]
    Compare(compare::CompareFlags),
    /// Write one HTML page with the recommendation, curves and timelines
    #[command(after_help = report::EXAMPLES)]
    Report(report::ReportFlags),
    /// Say where the time went, and which rank or link held the others up
    #[command(after_help = explain::EXAMPLES)]
    Explain(explain::ExplainFlags),
    /// Check, write and draw MSCCL XML files
    #[command(subcommand)]
    Msccl(msccl::Command),
    /// Show NCCL's view of a machine: its paths, rings, trees, channel count and expected times
    #[command(subcommand)]
    Topo(topo::Command),
    /// Send a stored run to Prometheus, a trace collector or Perfetto
    Export(export::ExportFlags),
    /// Show what each node has, odd ones first, and how to mend what is missing
    #[command(after_help = doctor::EXAMPLES)]
    Doctor(doctor::DoctorFlags),
    #[command(name = worker::COMMAND, hide = true)]
    Worker,
}

/// What a command that ran found.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Sound,
    /// A wrong, failed or timed-out cell, or an invalid file.
    Fault,
}

/// Runs the `collbench` command. It is public only for the binary's sake.
pub fn main() -> ExitCode {
    let arguments = perf::arguments();
    let Arguments { command, json } = match Arguments::try_parse_from(&arguments) {
        Ok(parsed) => parsed,
        Err(refusal) => {
            let _ = refusal.print();
            return if refusal.use_stderr() { perf::usage_code(&arguments).unwrap_or(2) } else { 0 }.into();
        }
    };
    let outcome = match command {
        Command::Sweep(flags) => sweep::run(*flags, json),
        Command::Perf(flags) => perf::run(*flags),
        Command::Tune(flags) => tune::run(flags, json),
        Command::Explain(flags) => explain::run(flags, json),
        Command::Compare(flags) => compare::run(flags, json),
        Command::Report(flags) => report::run(flags, json),
        Command::Msccl(command) => msccl::run(command, json),
        Command::Topo(command) => topo::run(command, json),
        Command::Export(flags) => export::run(flags, json),
        Command::Doctor(flags) => doctor::run(flags, json),
        Command::Worker => Err(worker::serve()),
    };
    ExitCode::from(match outcome {
        Ok(Verdict::Sound) => 0,
        Ok(Verdict::Fault) => 1,
        Err(error) => {
            tell(format_args!("error: {error}"));
            if matches!(error, Error::Invalid(_) | Error::Unsupported(_)) { 2 } else { 1 }
        }
    })
}

/// Opens a RUN, and says what was left out or assumed.
fn open_run(path: &Path) -> Result<Run> {
    let run = Run::open(path)?;
    run.warnings.iter().for_each(|warning| tell(format_args!("warning: {warning}")));
    Ok(run)
}

/// Writes a message to standard error.
fn tell(message: impl std::fmt::Display) {
    // In one write, so that the lines of a job's processes do not mix. With standard error gone, there is nobody to tell.
    let _ = std::io::stderr().write_all(format!("{message}\n").as_bytes());
}

/// Writes a result to standard output. A reader that has seen enough, such as `head`, is no error.
fn print(result: impl std::fmt::Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{result}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::failed("standard output", error))
        }
        _ => Ok(()),
    }
}
