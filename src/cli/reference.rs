//! The flags that say which bandwidths to expect, and the table that holds a run against them.

use std::path::PathBuf;

use clap::ValueHint;
use collbench_analysis::nodes::floor::{self, Floor, Shortfall};
use collbench_analysis::verdict::{Bandwidth, Figures, HEADINGS, Standing, bandwidth_lines};
use collbench_core::Result;
use collbench_core::collective::distinct;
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
                None => figures.add_run(&open_run(path)?)?,
            }
        }
        Ok(figures)
    }
}

/// The table of bandwidths, and its notes.
pub fn text(bandwidth: &[Bandwidth], notes: &[String]) -> String {
    let lines = [vec![HEADINGS.map(String::from)], bandwidth_lines(bandwidth)].concat();
    let table = if bandwidth.is_empty() { String::new() } else { columns(&lines) };
    table + &String::from_iter(notes.iter().map(|note| format!("{note}\n")))
}

/// Why the run fails `--min-busbw`. It warns of the tests that `expected-if-known` lets pass unjudged.
pub fn gate(floors: &[Floor], run: &Run, figures: &Figures) -> Vec<Shortfall> {
    if floors.iter().any(Floor::passes_unknown) {
        let all = Bandwidth::all(run, figures);
        let open = all.iter().filter(|it| !matches!(it.status, Standing::AsExpected | Standing::Low));
        let open = open.filter(|it| Floor::of(floors, [it.test.split; 2]).is_some_and(Floor::passes_unknown));
        let machines = distinct(open.map(|it| it.test.machine.to_string()));
        if !machines.is_empty() {
            tell(format_args!(
                "warning: --min-busbw has no matching figure for {}, so a fault that all such groups share would \
                 pass. Give it a number, or name a known-good run with --reference",
                machines.join("; ")
            ));
        }
    }
    floor::judge(floors, run, figures)
}
