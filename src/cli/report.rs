//! `collbench report`: one HTML page for one run or several.

use std::path::{Path, PathBuf};

use collbench_analysis::report::Page;
use collbench_analysis::verdict::Figures;
use collbench_core::{Error, Result};
use collbench_files::save_with;
use collbench_run::{REPORT_FILE, Run};
use serde_json::json;

use super::reference::ReferenceFlags;
use super::{Verdict, open_run, print, tell};

pub const EXAMPLES: &str = "Examples:
  collbench report results/h100 --out h100.html
  collbench report results/before results/after all_reduce.log --out all.html";

#[derive(clap::Args)]
pub struct ReportFlags {
    /// Run folders, results.csv files, nccl-tests logs or folders of logs, which are drawn over each other
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// The page to write
    #[arg(long, value_name = "FILE", default_value = REPORT_FILE)]
    out: PathBuf,
    /// Also give these cells of results.csv a timeline
    #[arg(long, value_name = "N", value_delimiter = ',')]
    cell: Vec<u32>,
    #[command(flatten)]
    reference: ReferenceFlags,
}

pub fn run(flags: ReportFlags, as_json: bool) -> Result<Verdict> {
    let runs: Vec<Run> = flags.runs.iter().map(|path| open_run(path)).collect::<Result<_>>()?;
    super::output::spare_runs(&flags.out)?;
    write(&runs, &flags.cell, &flags.reference.read()?, &flags.out)?;
    let out = flags.out.display().to_string();
    print(if as_json { json!({ "out": out }).to_string() } else { format!("wrote {out}") })?;
    Ok(Verdict::Sound)
}

fn write(runs: &[Run], cells: &[u32], figures: &Figures, out: &Path) -> Result<()> {
    if let Some(run) = runs.iter().find(|run| run.owns(out)) {
        return Err(Error::invalid(out.display(), format!("it is a part of the run {}", run.name())));
    }
    let page = Page::new(runs, cells, figures, crate::advice::for_report)?;
    save_with(out, |file| page.write(file)).map_err(|cause| Error::invalid(out.display(), cause))?;
    page.warnings.iter().for_each(|warning| tell(format_args!("warning: {warning}")));
    Ok(())
}
