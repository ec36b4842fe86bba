//! `collbench sweep --tune`: records the search and the confirming runs, and prints the advice.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use indicatif::ProgressBar;

use super::interrupt::Guard;
use super::join::conclude;
use super::sweep::{announce, manifest};
use super::{Verdict, summary, tell, tune};
use crate::analysis::tune::files::{self, Files};
use crate::analysis::tune::search::{Bench, Probe, Search};
use crate::analysis::tune::{Options, Recommendation, SiteFile, add_circumstances};
use crate::collective::{Collective, size};
use crate::error::{Error, Result};
use crate::export::{self, Exporters};
use crate::job::Job;
use crate::run::{Engine, Manifest, Measured, Row, Run, RunWriter, Status, slowest_and_faulty};
use crate::sweep::Sweep;
use crate::sweep::stages::{Stage, Stages};

/// The folders of a round of confirming, in the order of its sweeps.
const SIDES: [&str; 2] = ["defaults", "files"];

/// In a round's folder, the files that it tries. Only what has held goes to `tuned/`.
const CANDIDATE: &str = "candidate";

/// What `sweep` was told about where the results go.
pub struct Outputs {
    pub out: PathBuf,
    pub labels: BTreeMap<String, String>,
    pub export: export::Options,
    pub json: bool,
}

/// Process 0's part.
struct Tuning<'a> {
    stages: Stages<'a>,
    describe: &'a dyn Fn(&Sweep) -> Result<Manifest>,
    search: &'a mut RunWriter,
    exporters: &'a mut Exporters,
    /// One for each of `SIDES`, once confirming has begun.
    confirming: Vec<RunWriter>,
    rounds: u32,
    /// The run folder's absolute path.
    out: &'a Path,
    site: &'a SiteFile,
    progress: ProgressBar,
    cells: usize,
    verdict: Verdict,
}

/// Every process runs this. Process 0 decides what to measure, and the others follow.
pub fn run(
    processes: &Job,
    guard: Guard,
    stages: Stages,
    options: &Options,
    outputs: Outputs,
) -> Result<Verdict> {
    let Outputs { out, labels, export, json } = outputs;
    let describe = |sweep: &Sweep| manifest(processes, sweep, labels.clone());
    let open = || {
        let writer = RunWriter::create(&out, describe(stages.first()?)?)?;
        Ok((Exporters::start(export, &writer)?, writer))
    };
    let opened = processes.all_ok((processes.rank() == 0).then(open).transpose())?;
    let Some((mut exporters, mut writer)) = opened else {
        let followed = stages.follow();
        drop(guard);
        return followed.and(conclude(processes, || Ok(Verdict::Sound)));
    };
    conclude(processes, || {
        announce(stages.first()?, &exporters);
        let out = std::path::absolute(&out).unwrap_or(out);
        let site = SiteFile::read(&[writer.info()])?;
        let tuning = Tuning {
            stages,
            describe: &describe,
            search: &mut writer,
            exporters: &mut exporters,
            confirming: Vec::new(),
            rounds: 0,
            out: &out,
            site: &site,
            progress: ProgressBar::new_spinner(),
            cells: 0,
            verdict: Verdict::Sound,
        };
        let tuned = tuning.run(options);
        drop(guard);
        let shown = tuned.and_then(|(advice, verdict)| {
            let shown = tune::show(&advice, &site, Some(&out.join(files::FOLDER)), json)?;
            Ok(if verdict == Verdict::Sound { shown } else { verdict })
        });
        exporters.finish(&writer)?.iter().for_each(|warning| tell(format_args!("warning: {warning}")));
        super::report::add_to_folder(&out, Run::open(&out));
        shown.inspect(|_| exporters.linger())
    })
}

impl Tuning<'_> {
    fn run(mut self, options: &Options) -> Result<(Recommendation, Verdict)> {
        let advice = self.advise(options);
        self.progress.finish_and_clear();
        let finished = self.stages.finish();
        let mut advice = advice?;
        add_circumstances(&mut advice, &[self.search.info()]);
        Files::of(&advice, self.site)?.write(&self.out.join(files::FOLDER))?;
        finished.map(|()| (advice, self.verdict))
    }

    fn advise(&mut self, options: &Options) -> Result<Recommendation> {
        let plan = &self.stages.first()?.plan;
        let cells = || plan.cells().filter(|each| each.skip.is_none()).map(|each| each.cell);
        let grid_cells = cells().count();
        if grid_cells == 0 {
            let reason = plan.cells().find_map(|each| each.skip).unwrap_or_default();
            return Err(Error::Unsupported(format!("no cell could run: {reason}")));
        }
        let (searched, asked) = (self.stages.sizes.len(), plan.request.sizes.len());
        if searched < asked {
            tell(format_args!(
                "notice: to bound its memory, the search takes {searched} of the {asked} sizes, and measures between \
                 them at crossovers. For all, sweep without --tune and give that run to `tune`"
            ));
        }
        let mut options = options.clone();
        if plan.request.engines == [Engine::Nccl] {
            options.constraints.settings = plan.request.settings.clone();
        }
        let search = Search::new(cells(), &self.stages.sizes, &options);
        let advice = search.run(self)?;
        let folder = self.search.dir().display();
        self.progress.suspend(|| {
            tell(format_args!("measured {} cells for a grid of {grid_cells}, into {folder}", self.cells))
        });
        Ok(advice)
    }

    /// Runs a stage that measures. Its rows go to one side of the confirming round, or else to the search's folder.
    fn measure_stage(&mut self, stage: &Stage, side: Option<usize>) -> Result<Vec<Row>> {
        let writer = side.and_then(|side| self.confirming.get_mut(side)).unwrap_or(self.search);
        let (exporters, mut rows) = (&mut *self.exporters, Vec::new());
        self.stages.lead(stage, |mut rivals: Vec<Measured>| {
            writer.record(&mut rivals)?;
            if side.is_none() {
                exporters.record(&rivals);
            }
            rows.extend(rivals.into_iter().map(|each| each.row));
            Ok(())
        })?;
        for row in rows.iter().filter(|row| row.status != Status::Skipped) {
            self.cells += 1;
            if row.status != Status::Ok {
                self.verdict = Verdict::Fault;
                self.progress.suspend(|| tell(summary::fault(row)));
            }
        }
        Ok(slowest_and_faulty(&rows).into_iter().cloned().collect())
    }

    fn show_progress(&self, doing: &str, collective: Collective, bytes: u64) {
        self.progress.set_message(format!(
            "{} cells; {doing} {collective} at {}",
            self.cells,
            size::format(bytes)
        ));
    }
}

impl Bench for Tuning<'_> {
    fn measure(&mut self, probe: &Probe) -> Result<Vec<Row>> {
        self.show_progress("searching", probe.collective, probe.size);
        self.measure_stage(&Stage::Search(probe.clone()), None)
    }

    fn apply(&mut self, advice: &Recommendation, collectives: &[Collective], sizes: &[u64]) -> Result<()> {
        self.rounds += 1;
        let round = self.out.join(format!("confirm-{}", self.rounds));
        let (dir, files) = (round.join(CANDIDATE), Files::of(advice, self.site)?);
        let variables = files::environment(advice, self.site, &dir);
        let stage =
            Stage::Apply { dir, files, variables, collectives: collectives.into(), sizes: sizes.into() };
        self.stages.lead(&stage, |_| Ok(()))?;
        let create = |(sweep, side)| RunWriter::create(&round.join(side), (self.describe)(sweep)?);
        self.confirming = self.stages.sweeps().zip(SIDES).map(create).collect::<Result<_>>()?;
        Ok(())
    }

    fn confirm(&mut self, collective: Collective, size: u64, with_files: bool) -> Result<Vec<Row>> {
        self.show_progress("confirming", collective, size);
        self.measure_stage(&Stage::Confirm { collective, size, with_files }, Some(with_files.into()))
    }
}
