//! The flags that say which bandwidths to expect, and the table that holds a run against them.

use std::path::{Path, PathBuf};

use clap::ValueHint;
use collbench_analysis::nodes::Checkup;
use collbench_analysis::nodes::floor::{self, Floor, Shortfall};
use collbench_analysis::verdict::{Bandwidth, Figures, HEADINGS, bandwidth_lines};
use collbench_core::Result;
use collbench_files::read_data;
use collbench_run::Run;

use super::{columns, open_run, tell};

#[derive(clap::Args)]
pub struct ReferenceFlags {
    /// Expect the bandwidths of a known-good run, or of your own table of figures, before the published ones. May be repeated
    #[arg(long, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    reference: Vec<PathBuf>,
    /// What joins the nodes, to choose among the figures: efa, roce, tcpx, tcpxo, nvlink-multinode, or a name in your table
    #[arg(long, value_name = "NAME")]
    fabric: Option<String>,
}

impl ReferenceFlags {
    pub fn read(&self) -> Result<Figures> {
        let mut figures = Figures::new(self.fabric.as_deref());
        for path in &self.reference {
            // Whatever is not a table is opened as a run, which says why if it cannot be read.
            match read_data(path).ok().filter(|text| Figures::is_table(text)) {
                Some(text) => figures.add_table(path, &text)?,
                None => figures.add_run(&open_known_good(path)?)?,
            }
        }
        Ok(figures)
    }
}

/// Its median group sets the standard, so its faults may become what is expected.
fn open_known_good(path: &Path) -> Result<Run> {
    let run = open_run(path)?;
    if let Some(finding) = Checkup::of(&run).findings.first() {
        tell(format_args!("warning: --reference {} has a suspect of its own: {finding}", run.name()));
    }
    Ok(run)
}

/// The table of bandwidths, and its notes.
pub fn text(bandwidth: &[Bandwidth], notes: &[String]) -> String {
    let lines = [vec![HEADINGS.map(String::from)], bandwidth_lines(bandwidth)].concat();
    let table = if bandwidth.is_empty() { String::new() } else { columns(&lines) };
    table + &String::from_iter(notes.iter().map(|note| format!("{note}\n")))
}

/// What `--min-busbw` makes of a run.
pub struct Gate {
    /// Why it fails.
    pub below: Vec<Shortfall>,
    /// What `expected-if-known` lets pass unjudged, in a clause.
    pub waiver: Option<String>,
}

impl Gate {
    /// It warns of the waiver.
    pub fn of(floors: &[Floor], run: &Run, figures: &Figures) -> Self {
        let waived = floor::waived(floors, run, figures);
        let waiver =
            (!waived.is_empty()).then(|| format!("has no matching figure for {}", waived.join("; ")));
        if let Some(waiver) = &waiver {
            tell(format_args!(
                "warning: --min-busbw {waiver}, so a fault that all such groups share would pass. Give it a number, \
                 or name a known-good run with --reference"
            ));
        }
        Self { below: floor::judge(floors, run, figures), waiver }
    }
}
