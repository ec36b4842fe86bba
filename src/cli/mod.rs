//! The command line: flags, progress, tables and exit codes.

mod compare;
mod doctor;
mod explain;
mod export;
mod formats;
mod install;
mod interrupt;
mod job;
mod join;
mod msccl;
mod output;
mod perf;
mod progress;
mod reference;
mod report;
mod summary;
mod sweep;
mod sweep_flags;
#[cfg(test)]
mod tests;
mod topo;
mod tune;
mod values;
mod watch;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use collbench_analysis::tune::Workload;
use collbench_comm::job::JoinOptions;
use collbench_core::{Error, Result};
use collbench_run::Run;

use crate::sweep::worker;
use crate::verdict::Verdict;
use output::{columns, print, print_json, tell};

const EXAMPLES: &str = "Examples:
  collbench doctor
  collbench examples && collbench sweep --config configs/quick.toml --out results/first
  collbench explain results/first
  srun -N4 -c16 --gpus-per-node 8 collbench sweep --engine nccl --config configs/tune.toml

Exit codes:
  0  success
  1  a wrong or failed cell, an invalid file, a failed gate or a stuck job
  2  bad usage or unreadable input";

/// Sweeps GPU collectives, tunes NCCL, and names the bad nodes of a cluster or the slow rank of a job.
#[derive(Parser)]
#[command(name = "collbench", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print the result, or the error, as one JSON document
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Measure cells and write a run folder
    #[command(after_help = sweep_flags::EXAMPLES)]
    Sweep(Box<sweep_flags::SweepArguments>),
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
    /// Say whether the cluster is healthy, who is at fault, and where the time went
    #[command(after_help = explain::EXAMPLES)]
    Explain(explain::ExplainFlags),
    /// Say from a training job's records why it is stuck or slow, and which rank is at fault
    #[command(after_help = job::EXAMPLES)]
    Job(job::JobFlags),
    /// Run a job on its own NCCL, show its calls as metrics, and name a late or missing rank at once
    #[command(after_help = watch::EXAMPLES)]
    Watch(watch::WatchFlags),
    /// Check, write and draw MSCCL XML files
    #[command(subcommand, after_help = msccl::EXAMPLES)]
    Msccl(msccl::Command),
    /// Show NCCL's view of a machine: its paths, rings, trees, channel count and expected times
    #[command(subcommand, after_help = topo::EXAMPLES)]
    Topo(topo::Command),
    /// Send a stored run to Prometheus, an OTLP collector or Perfetto
    #[command(after_help = export::EXAMPLES)]
    Export(export::ExportFlags),
    /// Show what each node has, odd ones first, and how to mend what is missing
    #[command(after_help = doctor::EXAMPLES)]
    Doctor(doctor::DoctorFlags),
    /// Write the example configurations, Grafana's dashboards and Prometheus's alerts
    Examples(install::ExamplesFlags),
    /// Print a shell's script for completing commands and flags
    Completions(install::CompletionsFlags),
    /// Print the man page, or write one for every command
    Man(install::ManFlags),
}

/// Runs the `collbench` command. It is public only for the binary's sake.
pub fn main() -> ExitCode {
    // It is not among clap's commands, since completions would offer it.
    if std::env::args_os().nth(1).is_some_and(|command| command == worker::COMMAND) {
        return exit_code(Err(worker::serve()));
    }
    let arguments = perf::arguments();
    if owes_document(&arguments) {
        output::owe_document();
    }
    let Arguments { command, json } = match parse(&arguments) {
        Ok(parsed) => parsed,
        Err(refusal) => {
            output::tell_usage(&refusal);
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
        Command::Job(flags) => job::run(flags, json),
        Command::Watch(flags) => match watch::run(flags) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Command::Msccl(command) => msccl::run(command, json),
        Command::Topo(command) => topo::run(command, json),
        Command::Export(flags) => export::run(flags, json),
        Command::Doctor(flags) => doctor::run(flags, json),
        Command::Examples(flags) => install::examples(flags, json),
        Command::Completions(flags) => install::completions(flags, Arguments::command(), json),
        Command::Man(flags) => install::man(flags, Arguments::command(), json),
    };
    exit_code(outcome)
}

fn parse(arguments: &[OsString]) -> Result<Arguments, clap::Error> {
    let matches = with_whole_examples(Arguments::command()).try_get_matches_from(arguments)?;
    Arguments::from_arg_matches(&matches)
}

/// clap would break an example at the window's edge, and half of it would then run when pasted. It leaves a
/// template's own text alone.
fn with_whole_examples(command: clap::Command) -> clap::Command {
    const FLAGS: &str = "{about-with-newline}\n{usage-heading} {usage}\n\n{all-args}";
    let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    command.help_template(format!("{FLAGS}\n\n{examples}")).mut_subcommands(with_whole_examples)
}

/// Whether `--json` is given, and this process is the one of its job that prints. It reads the bare arguments,
/// since clap gives nothing of a command line that it refuses.
fn owes_document(arguments: &[OsString]) -> bool {
    let arguments = arguments.iter().skip(1).filter_map(|argument| argument.to_str());
    let flags = arguments.take_while(|argument| *argument != "--");
    let words = Vec::from_iter(flags.flat_map(|argument| argument.splitn(2, '=')));
    let number = |flag| words.windows(2).find(|pair| pair[0] == flag)?[1].parse().ok();
    let options =
        JoinOptions { process: number("--rank"), processes: number("--world"), ..JoinOptions::default() };
    let command = words.iter().find(|word| **word != "--json");
    let joins_a_job = matches!(command, Some(&("sweep" | "perf" | "doctor")));
    words.contains(&"--json") && (!joins_a_job || options.own_process() == 0)
}

fn exit_code(outcome: Result<Verdict>) -> ExitCode {
    ExitCode::from(match outcome {
        Ok(Verdict::Sound) => 0,
        Ok(Verdict::Fault) => 1,
        Err(error) => {
            output::tell_error(&error);
            install::hint(&Vec::from_iter(std::env::args_os())).into_iter().for_each(tell);
            if matches!(error, Error::Invalid(_) | Error::Unsupported(_)) { 2 } else { 1 }
        }
    })
}

/// Opens a RUN, and says what was left out or assumed.
fn open_run(path: &Path) -> Result<Run> {
    let run = Run::open(path)?;
    warn_of(&run, &[]);
    Ok(run)
}

/// The command's result has the warnings that are `listed`.
fn warn_of(run: &Run, listed: &[String]) {
    let others = run.warnings.iter().filter(|warning| !listed.contains(warning));
    others.for_each(|warning| tell(format_args!("warning: {warning}")));
    let alone = run.rows.iter().filter(|row| row.cell.ranks == 1).count();
    if alone > 0 {
        let part = if alone == run.rows.len() { "" } else { "a part of " };
        tell(format_args!("warning: {part}{} has one rank, so it measures no communication", run.name()));
    }
}

/// A job's records, or a table.
fn read_workload(path: &Path) -> Result<Workload> {
    let table = || Workload::parse(path, collbench_files::read_data(path)?);
    let is_table = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("csv"));
    // A pipe can be read only once.
    if is_table || !path.is_dir() && !path.is_file() {
        return table();
    }
    match collbench_records::read(&[path.into()]) {
        Ok(records) => collbench_job::workload(&path.display().to_string(), &records),
        Err(error) if path.is_dir() => Err(error),
        Err(error) => {
            table().map_err(|cause| Error::Invalid(format!("{cause}. Nor is it a record: {error}")))
        }
    }
}
