//! `collbench job`: why a training job is stuck or slow, from what it left behind.

use std::path::{Path, PathBuf};

use clap::ValueHint;
use collbench_core::{Error, Result};
use collbench_files::save_with;
use collbench_job::{Diagnosis, Page, words};

use super::reference::ReferenceFlags;
use super::{Verdict, columns, print, print_json, tell};

pub const EXAMPLES: &str = "Examples:
  collbench job /tmp/nccl_trace_rank_*
  collbench job traces/ logs/ --out job.html

It exits with 1 if it finds a hang or a mismatch.";

/// Items of a list that are printed. `--json` has all.
const MOST_LINES: usize = 12;

#[derive(clap::Args)]
pub struct JobFlags {
    /// Kineto traces, Flight Recorder dumps, NCCL_DEBUG=INFO logs, Inspector's output and watch's --out of one job, or folders of them
    #[arg(value_name = "PATH", required = true, value_hint = ValueHint::AnyPath)]
    paths: Vec<PathBuf>,
    /// Also write an HTML page, with a timeline of one step
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    out: Option<PathBuf>,
    #[command(flatten)]
    reference: ReferenceFlags,
}

pub fn run(flags: JobFlags, as_json: bool) -> Result<Verdict> {
    let figures = flags.reference.read()?;
    let records = collbench_records::read(&flags.paths)?;
    let problems =
        records.problems.iter().map(|problem| format!("warning: {}: {}", problem.file, problem.message));
    first_lines(problems.collect()).into_iter().for_each(tell);
    let diagnosis = Diagnosis::of(&records, &figures);
    if let Some(out) = &flags.out {
        super::output::spare_runs(out)?;
        if out.is_file() && collbench_records::read(std::slice::from_ref(out)).is_ok() {
            return Err(Error::invalid(out.display(), "it is a record of a job"));
        }
        let name = page_name(&flags.paths);
        let page = Page::new(&name, &records, &diagnosis);
        save_with(out, |file| page.write(file)).map_err(|cause| Error::invalid(out.display(), cause))?;
        tell(format_args!("wrote {}", out.display()));
    }
    if as_json { print_json(&diagnosis) } else { print(text(&diagnosis)) }?;
    Ok(if diagnosis.hang.is_some() { Verdict::Fault } else { Verdict::Sound })
}

/// The last part of the only path, or else of the folder that holds them all. A page that is passed on needs no more.
fn page_name(paths: &[PathBuf]) -> String {
    let paths = Vec::from_iter(paths.iter().filter_map(|path| std::path::absolute(path).ok()));
    let mut folders = paths.first().into_iter().flat_map(|first| first.ancestors());
    let common = folders.find(|folder| paths.iter().all(|path| path.starts_with(folder)));
    common.and_then(Path::file_name).map_or("records".into(), |name| name.display().to_string())
}

/// The most important first.
fn text(job: &Diagnosis) -> String {
    let findings = job.findings.iter().map(|finding| format!("  {}: {}", finding.kind, finding.message));
    let section = |heading: &str, lines: Vec<String>| {
        (!lines.is_empty()).then(|| format!("{heading}\n{}", lines.join("\n")))
    };
    let sections = [
        Some(job.facts()),
        Some(verdict(job).join("\n")),
        section("Waiting", waits(job)),
        section("Set-up and errors", findings.collect()),
        section(&job.exposure().unwrap_or("Calls of one rank".into()), call_table(job)),
        section("Notes", first_lines(job.notes.iter().map(|note| format!("  {note}")).collect())),
    ];
    Vec::from_iter(sections.into_iter().flatten()).join("\n\n")
}

/// The headline, and the evidence against each suspect.
pub fn verdict(job: &Diagnosis) -> Vec<String> {
    let suspects = job.suspects.iter().map(|suspect| {
        let frames = first_lines(suspect.stack.iter().map(words::frame).collect());
        let stack = String::from_iter(frames.iter().map(|frame| format!("\n      {frame}")));
        format!("  {}, {}: {}{stack}", suspect.who(), suspect.kind, suspect.evidence)
    });
    [vec![job.headline()], first_lines(suspects.collect())].concat()
}

pub fn waits(job: &Diagnosis) -> Vec<String> {
    first_lines(job.hang.iter().flat_map(|hang| &hang.waits).map(|wait| format!("  {wait}")).collect())
}

fn call_table(job: &Diagnosis) -> Vec<String> {
    let (headings, lines) = job.call_table();
    if lines.is_empty() {
        return Vec::new();
    }
    let table = [vec![headings.into_iter().map(String::from).collect()], lines].concat();
    first_lines(columns(&table).lines().map(String::from).collect())
}

pub fn first_lines(mut lines: Vec<String>) -> Vec<String> {
    if let more @ 2.. = lines.len().saturating_sub(MOST_LINES) {
        lines.splice(MOST_LINES.., [format!("  and {more} more")]);
    }
    lines
}
