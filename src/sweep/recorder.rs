//! Where process 0 puts what was measured: the run folder, and then the exporters.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use collbench_analysis::report::Page;
use collbench_analysis::verdict::Figures;
use collbench_core::{Error, Result};
use collbench_export::Exporters;
use collbench_files::save_with;
use collbench_run::{Measured, REPORT_FILE, Run, RunInfo, RunWriter};

use super::agreement::check_resumable;
use super::history::History;
use super::observer::{Observer, Progress};
use super::rounds::Sweep;

/// Where the results go.
pub struct RunOutput {
    pub folder: PathBuf,
    /// Whether to complete the run in the folder, if it holds one.
    pub resume: bool,
    pub labels: BTreeMap<String, String>,
    pub export: collbench_export::Destinations,
    /// What the report holds the bandwidth against.
    pub figures: Figures,
}

pub struct Recorder {
    pub writer: RunWriter,
    pub exporters: Exporters,
    /// That of a resumed run's earlier parts.
    pub history: History,
    /// Whether a resumed run has rows that the exporters have not counted.
    has_earlier_rows: bool,
    figures: Figures,
}

impl RunOutput {
    /// The run that is to be completed, if there is one. What is amiss with it is for [`resume`] to say.
    pub(super) fn resumed_run(&self) -> Option<RunInfo> {
        self.resume.then(|| RunWriter::stored_info(&self.folder).ok()).flatten()
    }
}

impl Recorder {
    pub fn open(
        manifest: RunInfo,
        output: RunOutput,
        sweep: &Sweep,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let (writer, history) = if output.resume {
            let writer = resume(&output.folder, manifest, sweep, observer)?;
            let history = History::of(&writer)?;
            (writer, history)
        } else {
            (RunWriter::create(&output.folder, manifest)?, History::default())
        };
        let exporters = Exporters::start(output.export, &writer)?;
        Ok(Self {
            writer,
            exporters,
            has_earlier_rows: !history.is_empty(),
            history,
            figures: output.figures,
        })
    }

    /// Adds a turn's rows, or replaces those that it had before.
    pub fn record(&mut self, candidates: &mut Vec<Measured>) -> Result<()> {
        if candidates.first().is_some_and(|first| self.history.has_row(&first.row.cell)) {
            return self.writer.replace(candidates);
        }
        self.end_replacing()?;
        self.writer.record(candidates)?;
        self.exporters.record(candidates);
        Ok(())
    }

    /// Writes the rows that were measured again. Now that no earlier row can change, the exporters count them.
    pub fn end_replacing(&mut self) -> Result<()> {
        if std::mem::take(&mut self.has_earlier_rows) {
            self.writer.write_replacements()?;
            self.exporters.restore(&Run::open(self.writer.dir())?)?;
        }
        Ok(())
    }

    /// Ends and sends the run, unless an earlier sweep has done so, and adds the report on `run` to the folder.
    pub fn finish(&mut self, run: Result<Run>, observer: &mut dyn Observer) -> Result<()> {
        let mut warn = |warning: &String| observer.progress(Progress::Warning(warning));
        let sent = match (self.writer.was_complete(), self.writer.was_killed()) {
            (false, _) => self.exporters.finish(&self.writer),
            (true, true) => self.exporters.send_stored(&self.writer),
            (true, false) => Ok(Vec::new()),
        };
        sent.iter().flatten().for_each(&mut warn);
        // A search's folder shows only now that it has ended.
        let run = if self.writer.info().plan.is_search() { Run::open(self.writer.dir()) } else { run };
        // The rows are safe by now, so a failure is only a warning.
        let reported = run.and_then(|run| self.write_report(run));
        reported
            .unwrap_or_else(|error| vec![format!("the run has no report: {error}")])
            .iter()
            .for_each(warn);
        sent.map(drop)
    }

    /// Gives the warnings.
    fn write_report(&self, run: Run) -> Result<Vec<String>> {
        // Without a row, the folder is about to be removed.
        if run.rows.is_empty() {
            return Ok(Vec::new());
        }
        let (runs, path) = ([run], self.writer.dir().join(REPORT_FILE));
        let page = Page::new(&runs, &[], &self.figures, crate::advice::for_report)?;
        save_with(&path, |file| page.write(file)).map_err(|cause| Error::invalid(path.display(), cause))?;
        Ok(page.warnings)
    }

    /// Keeps the endpoint up for a last scrape. A signal meanwhile leaves the run marked as sent.
    pub fn linger(self) {
        drop(self.writer);
        self.exporters.linger();
    }
}

/// A job's first attempt has the same command as its later ones, so the folder may hold no run.
fn resume(folder: &Path, manifest: RunInfo, sweep: &Sweep, observer: &mut dyn Observer) -> Result<RunWriter> {
    RunWriter::discard_if_unbegun(folder);
    if !RunWriter::holds_run(folder) {
        let notice = format!("{} holds no run, so this one starts from the beginning", folder.display());
        observer.progress(Progress::Notice(&notice));
        return RunWriter::create(folder, manifest);
    }
    let check = |stored: &RunInfo, new: &RunInfo| check_resumable(stored, new, &sweep.layout);
    if sweep.layout.lacks_nodes() {
        check(&RunWriter::stored_info(folder)?, &manifest)?;
        if RunWriter::take_over(folder)? {
            observer.progress(Progress::Notice(
                "another sweep still had the run open, and can no longer write to it",
            ));
        }
    }
    let ends = sweep.plan.turns().filter_map(|turn| Some(turn.last()?.candidates.last()?.cell.number + 1));
    let (writer, rows) = RunWriter::resume(folder, manifest, ends, check)?;
    let info = writer.info();
    let again = match writer.unmeasured().len() {
        0 => String::new(),
        count => format!(". Of those, {count} are measured again"),
    };
    observer.progress(Progress::Notice(&format!(
        "{rows} of {} cells have their rows already{again}",
        info.cells
    )));
    if !writer.was_complete() && info.resumed.last().is_some_and(|resumed| !resumed.devices.is_empty()) {
        observer.progress(Progress::Warning("the ranks are on other hosts or GPUs than when the run began"));
    }
    Ok(writer)
}
