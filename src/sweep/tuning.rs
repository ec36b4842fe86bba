//! Process 0's part of `sweep --tune`: it measures what the search asks for, and writes the advice.

use std::path::Path;

use collbench_analysis::tune::files::{self, Files};
use collbench_analysis::tune::search::{Bench, Probe, Search};
use collbench_analysis::tune::{Options, Recommendation, SiteFile, add_circumstances};
use collbench_core::collective::Collective;
use collbench_core::{Error, Result};
use collbench_run::{Engine, Measured, Row, RunWriter, Status, slowest_and_faulty};

use super::stages::{Stage, Stages};
use super::{Recorder, manifest};

/// The folders of a round of confirming, in the order of its sweeps.
const SIDES: [&str; 2] = ["defaults", "files"];

/// In a round's folder, the files that it tries. Only what has held goes to `tuned/`.
const CANDIDATE: &str = "candidate";

pub enum Progress<'a> {
    /// The search takes only some of the grid's sizes.
    FewerSizes {
        searched: usize,
        asked: usize,
    },
    Measuring {
        doing: &'static str,
        collective: Collective,
        bytes: u64,
    },
    /// A cell that was not skipped has ended.
    Measured(&'a Row),
    Advised {
        grid_cells: usize,
    },
}

pub struct Tuning<'a> {
    stages: Stages<'a>,
    search: &'a mut Recorder,
    /// One for each of `SIDES`, once confirming has begun.
    confirming: Vec<RunWriter>,
    rounds: u32,
    /// The run folder's absolute path.
    out: &'a Path,
    site: &'a SiteFile,
    show: &'a mut dyn FnMut(Progress),
}

impl<'a> Tuning<'a> {
    pub fn new(
        stages: Stages<'a>,
        search: &'a mut Recorder,
        out: &'a Path,
        site: &'a SiteFile,
        show: &'a mut dyn FnMut(Progress),
    ) -> Self {
        Self { stages, search, confirming: Vec::new(), rounds: 0, out, site, show }
    }

    pub fn run(mut self, options: &Options) -> Result<Recommendation> {
        let advice = self.advise(options);
        let finished = self.stages.finish();
        let mut advice = advice?;
        add_circumstances(&mut advice, &[self.search.writer.info()]);
        Files::of(&advice, self.site)?.write(&self.out.join(files::FOLDER))?;
        finished.map(|()| advice)
    }

    fn advise(&mut self, options: &Options) -> Result<Recommendation> {
        let plan = &self.stages.first()?.plan;
        let cells = || plan.cells().filter(|each| each.skip.is_none()).map(|each| each.cell);
        let grid_cells = cells().count();
        if grid_cells == 0 {
            let reason = plan.cells().find_map(|each| each.skip).unwrap_or_default();
            return Err(Error::Unsupported(format!("no cell could run: {reason}")));
        }
        let (searched, asked) = (self.stages.sizes.len(), plan.request.grid.bytes.len());
        if searched < asked {
            (self.show)(Progress::FewerSizes { searched, asked });
        }
        let mut options = options.clone();
        if plan.request.grid.engine == [Engine::Nccl] {
            options.constraints.settings = plan.request.settings.clone();
        }
        let search = Search::new(cells(), &self.stages.sizes, &options);
        let advice = search.run(self)?;
        (self.show)(Progress::Advised { grid_cells });
        Ok(advice)
    }

    /// Runs a stage that measures. Its rows go to one side of the confirming round, or else to the search's folder.
    fn measure_stage(&mut self, stage: &Stage, side: Option<usize>) -> Result<Vec<Row>> {
        let (mut confirming, mut rows) = (side.and_then(|side| self.confirming.get_mut(side)), Vec::new());
        let search = &mut *self.search;
        self.stages.lead(stage, |mut candidates: Vec<Measured>| {
            match &mut confirming {
                Some(writer) => writer.record(&mut candidates)?,
                None => search.record(&mut candidates)?,
            }
            rows.extend(candidates.into_iter().map(|each| each.row));
            Ok(())
        })?;
        for row in rows.iter().filter(|row| row.status != Status::Skipped) {
            (self.show)(Progress::Measured(row));
        }
        Ok(slowest_and_faulty(&rows).into_iter().cloned().collect())
    }
}

impl Bench for Tuning<'_> {
    fn measure(&mut self, probe: &Probe) -> Result<Vec<Row>> {
        (self.show)(Progress::Measuring {
            doing: "searching",
            collective: probe.collective,
            bytes: probe.size,
        });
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
        let describe =
            |sweep| manifest(self.stages.processes, sweep, self.search.writer.info().labels.clone());
        let create = |(sweep, side)| RunWriter::create(&round.join(side), describe(sweep)?);
        self.confirming = self.stages.sweeps().zip(SIDES).map(create).collect::<Result<_>>()?;
        Ok(())
    }

    fn confirm(&mut self, collective: Collective, size: u64, with_files: bool) -> Result<Vec<Row>> {
        (self.show)(Progress::Measuring { doing: "confirming", collective, bytes: size });
        self.measure_stage(&Stage::Confirm { collective, size, with_files }, Some(with_files.into()))
    }
}
