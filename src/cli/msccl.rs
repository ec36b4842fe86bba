//! `collbench msccl`: checks, writes and draws MSCCL files.

use std::path::PathBuf;

use collbench_core::{Error, Result};
use collbench_files::save;
use collbench_schedule::msccl::{self, CheckReport, Export};
use serde_json::json;

use super::{Verdict, print, print_json, tell};

pub const EXAMPLES: &str = "Examples:
  collbench msccl export --collective allreduce --algorithm ring --ranks 8 --out ring.xml
  collbench msccl check ring.xml
  collbench sweep --msccl ring.xml";

const CHECK_EXAMPLES: &str = "Examples:
  collbench msccl check configs/allreduce-allpairs-4n.xml
  collbench msccl check --json my-algorithms/";

const EXPORT_EXAMPLES: &str = "Examples:
  collbench msccl export --collective allreduce --algorithm ring --ranks 8 --channels 2 --out ring.xml
  collbench msccl export --collective allreduce --algorithm tree --ranks 16 --nodes 2 --protocol ll";

const SHOW_EXAMPLES: &str = "Examples:
  collbench msccl show configs/allreduce-allpairs-4n.xml --gpus 0,1 --out allpairs.svg";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Prove files right or list their faults, and warn of what MSCCL or RCCL would do with them
    #[command(after_help = CHECK_EXAMPLES)]
    Check(CheckArgs),
    /// Write a built-in algorithm as an MSCCL file
    #[command(after_help = EXPORT_EXAMPLES)]
    Export(ExportArgs),
    /// Draw a file as an SVG, with its critical path or its first fault marked
    #[command(after_help = SHOW_EXAMPLES)]
    Show(ShowArgs),
}

#[derive(clap::Args)]
pub struct CheckArgs {
    /// XML files, folders of them, or `msccl_algos` configurations
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct ExportArgs {
    #[command(flatten)]
    export: Export,
    /// Write here instead of to standard output
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct ShowArgs {
    /// An XML file
    file: PathBuf,
    /// Draw only these ranks, such as 0,1
    #[arg(long, value_delimiter = ',')]
    gpus: Vec<u32>,
    /// Write here instead of to standard output
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub(super) fn run(command: Command, json: bool) -> Result<Verdict> {
    match command {
        Command::Check(args) => check(&args, json),
        Command::Export(args) => export(args, json),
        Command::Show(args) => show(args, json),
    }
}

/// Files that cannot be read do not keep the others from being checked.
fn check(args: &CheckArgs, json: bool) -> Result<Verdict> {
    let (mut reports, mut unreadable) = (Vec::new(), Vec::new());
    for path in &args.files {
        match CheckReport::all(path) {
            Ok(found) => reports.extend(found),
            Err(error) => unreadable.push(error.to_string()),
        }
    }
    if json && (unreadable.is_empty() || !reports.is_empty()) {
        print_json(&reports)?;
    } else {
        reports.iter().try_for_each(|report| print(report.to_string().trim_end()))?;
    }
    if !unreadable.is_empty() {
        return Err(Error::Invalid(unreadable.join("\n")));
    }
    Ok(if reports.iter().all(|report| report.valid) { Verdict::Sound } else { Verdict::Fault })
}

fn export(args: ExportArgs, json: bool) -> Result<Verdict> {
    let (xml, report) = args.export.write()?;
    emit(&xml, args.out, json)?;
    if json {
        print_json(&json!({ "xml": xml, "check": report }))?;
    } else {
        tell(report.to_string().trim_end());
    }
    Ok(Verdict::Sound)
}

fn show(args: ShowArgs, json: bool) -> Result<Verdict> {
    let drawing = msccl::draw(&args.file, &args.gpus)?;
    let old_out = args.out.as_ref().and_then(|out| out.canonicalize().ok());
    if old_out.is_some() && old_out == args.file.canonicalize().ok() {
        return Err(Error::invalid("--out", "that is the file to draw"));
    }
    drawing.faults.iter().for_each(tell);
    match &drawing.svg {
        Some(svg) => emit(svg, args.out, json)?,
        None => tell("nothing was drawn, because the steps cannot be read"),
    }
    if json {
        print_json(&json!({ "svg": drawing.svg, "faults": drawing.faults }))?;
    }
    Ok(if drawing.faults.is_empty() { Verdict::Sound } else { Verdict::Fault })
}

/// Writes a file's text to `path`, or else prints it unless it goes into a JSON document.
fn emit(text: &str, path: Option<PathBuf>, json: bool) -> Result<()> {
    match path {
        Some(path) => {
            super::output::spare_runs(&path)?;
            save(&path, text).map_err(|cause| Error::invalid(path.display(), cause))
        }
        None if json => Ok(()),
        None => print(text.trim_end()),
    }
}
