//! One HTML page that works offline. The templates in `page/` hold its text and tables, which read without scripts, and
//! escape all that they are given. The scripts there draw the charts from the data that the page carries.

mod advice;
mod data;
mod differences;
mod nodes;
mod runs;
mod steps;
mod timeline;

use std::io::{self, Write};

use askama::Template;
use collbench_core::Result;
use collbench_core::collective::names::counted;
use collbench_run::Run;

use crate::explain::{Suspect, explain};
use crate::nodes::Checkup;
use crate::tune::Recommendation;
use crate::verdict::{self, Assessment, Figures};
use crate::wording::size_range;
use data::ChartData;
use differences::Differences;

/// plotly.js, gzipped and in base64 by `build.rs`.
const PLOTLY: &str = include_str!(concat!(env!("OUT_DIR"), "/plotly.js.gz.base64"));
/// The look of all pages.
pub const STYLE: &str = include_str!("page/style.css");
const SCRIPT: &str = concat!(
    include_str!("page/model.js"),
    include_str!("page/view.js"),
    include_str!("page/save.js"),
    include_str!("page/plot.js"),
    include_str!("page/curves.js"),
    include_str!("page/choices.js"),
    include_str!("page/steps.js"),
    include_str!("page/nodes.js"),
    include_str!("page/main.js"),
);
/// Rows of a table that show before it is cut short.
const MOST_ROWS: usize = 200;

/// The report on some runs, ready to be written.
#[derive(Template)]
#[template(path = "page.html")]
pub struct Page<'a> {
    runs: &'a [Run],
    names: Vec<String>,
    checkups: Vec<Checkup<'a>>,
    /// The ranks and links that each run's steps show.
    suspects: Vec<Vec<Suspect>>,
    assessments: Vec<Assessment<'a>>,
    recommendation: Result<Recommendation>,
    differences: Vec<Differences>,
    data: ChartData<'a>,
    /// What had to be left out.
    pub warnings: Vec<String>,
}

impl<'a> Page<'a> {
    /// The timelines of `cells` are given in full. `advise` gives the recommendation to show.
    pub fn new(
        runs: &'a [Run],
        cells: &[u32],
        figures: &'a Figures,
        advise: fn(&[Run]) -> Result<Recommendation>,
    ) -> Result<Self> {
        let names = runs::short_names(runs);
        let (recommendation, explained, mut data) = std::thread::scope(|scope| {
            let advice = scope.spawn(|| advise(runs));
            let explained = scope.spawn(|| Vec::from_iter(runs.iter().map(findings)));
            let data = ChartData::of(runs, &names);
            (joined(advice), joined(explained), data)
        });
        let mut warnings = steps::add(&mut data, runs, cells)?;
        let (mut checkups, mut suspects, mut assessments) = (Vec::new(), Vec::new(), Vec::new());
        for (run, explained) in runs.iter().zip(explained) {
            let (checkup, found) = explained.unwrap_or_else(|error| {
                warnings.push(format!("no rank or link of {} is judged: {error}", run.name()));
                (Checkup::of(run), Vec::new())
            });
            assessments.push(Assessment::of(run, &checkup, &found, figures));
            checkups.push(checkup);
            suspects.push(found);
        }
        if let Ok(advice) = &recommendation {
            data.limits = Some(advice::LimitCurve::of(advice));
            data.advised_source = advice::source(advice, &data.points);
            data.screened_sources = advice::screened_sources(advice, runs, &data.points);
        }
        data.matrices = nodes::matrices(&checkups, &names);
        let differences = Differences::all(runs, &names);
        Ok(Self { runs, names, checkups, suspects, assessments, recommendation, differences, data, warnings })
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        self.write_into(out)
    }

    fn faulty_cells(&self) -> usize {
        self.runs.iter().flat_map(|run| &run.rows).filter(|row| row.is_fault()).count()
    }

    fn all_warnings(&self) -> Vec<&String> {
        self.runs.iter().flat_map(|run| &run.warnings).chain(&self.warnings).collect()
    }

    fn tells_of_nodes(&self) -> bool {
        self.checkups.iter().any(|checkup| {
            let has_unjudged = !checkup.tables.is_empty() && !checkup.not_judged.is_empty();
            checkup.has_evidence() || has_unjudged || !checkup.caveats.is_empty()
        })
    }
}

/// Whom `explain` names.
fn findings(run: &Run) -> Result<(Checkup<'_>, Vec<Suspect>)> {
    // Asking for one cell spares the sentences about all the others.
    explain(run, run.rows.first().map(|row| row.cell.number)).map(|it| (it.nodes, it.suspects))
}

fn joined<T>(thread: std::thread::ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
