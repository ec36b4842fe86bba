//! Process 0's part of `sweep --tune`: it measures what the search asks for, and writes the advice.

use std::path::PathBuf;

use collbench_analysis::tune::files::{self, Files};
use collbench_analysis::tune::search::{Bench, Probe, Search, search_variables, usual_variables};
use collbench_analysis::tune::{EnvChoice, Options, Recommendation, SiteFile, add_circumstances};
use collbench_core::collective::Collective;
use collbench_core::{Error, Result};
use collbench_run::{Engine, Env, Row, RunWriter, Status, slowest_and_faulty};

use super::manifest::manifest;
use super::observer::{Observer, Progress, Tuned};
use super::plan::Plan;
use super::recorder::Recorder;
use super::stages::{Stage, Stages};

/// The folders of a round of confirming, in the order of its sweeps.
const SIDES: [&str; 2] = ["defaults", "files"];

/// In a round's folder, the files that it tries. Only what has held goes to `tuned/`.
const CANDIDATE: &str = "candidate";

/// Measures for the search.
struct Tuning<'a, 'job> {
    stages: &'a mut Stages<'job>,
    recorder: &'a mut Recorder,
    observer: &'a mut dyn Observer,
    /// One for each of `SIDES`, once confirming has begun.
    confirming: Vec<RunWriter>,
    rounds: u32,
    /// The run folder's absolute path.
    out: PathBuf,
    site: SiteFile,
    /// Those that were not skipped.
    cells_done: usize,
    has_fault: bool,
    /// Whether variables are being tried. A value that hangs or fails is then only passed over.
    is_screening: bool,
}

/// Searches the grid of the first sweep at `sizes`, and confirms the advice.
pub fn tune(
    stages: &mut Stages,
    options: &Options,
    sizes: &[u64],
    recorder: &mut Recorder,
    observer: &mut dyn Observer,
) -> Result<Tuned> {
    let (plan, site) = (stages.first()?.plan.clone(), crate::advice::site_file(&[recorder.writer.info()])?);
    let grid_cells = plan.cells().filter(|each| each.skip.is_none()).count();
    if grid_cells == 0 {
        let reason = plan.cells().find_map(|each| each.skip).unwrap_or_default();
        return Err(Error::Unsupported(format!("no cell could run: {reason}")));
    }
    let (searched, asked) = (sizes.len(), plan.request.grid.bytes.len());
    if searched < asked {
        observer.progress(Progress::Notice(&format!(
            "to bound its memory, the search takes {searched} of the {asked} sizes, and measures between them at \
             crossovers. For all, sweep without --tune and give that run to `tune`"
        )));
    }
    let mut options = options.clone();
    if plan.request.grid.engine == [Engine::Nccl] {
        options.constraints.settings = plan.request.settings.clone();
    }

    observer.progress(Progress::Searching);
    let out = std::path::absolute(recorder.writer.dir()).unwrap_or(recorder.writer.dir().into());
    let confirming = Vec::new();
    let mut tuning = Tuning {
        stages,
        recorder,
        observer,
        confirming,
        rounds: 0,
        out,
        site,
        cells_done: 0,
        has_fault: false,
        is_screening: true,
    };
    let chosen = tuning.search_variables(&plan, sizes, &options)?;
    chosen.env.0.iter().for_each(|(name, value)| options.constraints.settings.set(name, value, "--env"));
    let plan = tuning.stages.first()?.plan.clone();
    let cells = plan.cells().filter(|each| each.skip.is_none()).map(|each| each.cell);
    let mut advice = Search::new(cells, sizes, &options).run(&mut tuning)?;
    advice.complete(chosen, &options);
    let Tuning { out, site, cells_done, has_fault, .. } = tuning;
    observer.progress(Progress::Tuned { cells_done, grid_cells, folder: recorder.writer.dir() });

    add_circumstances(&mut advice, &[recorder.writer.info()]);
    let folder = out.join(files::FOLDER);
    crate::advice::write(&Files::of(&advice, &site)?, &folder)?;
    Ok(Tuned { advice, site, folder, has_fault })
}

impl Tuning<'_, '_> {
    /// Finds the variables to advise, and leaves the sweep running under them.
    fn search_variables(&mut self, plan: &Plan, sizes: &[u64], options: &Options) -> Result<EnvChoice> {
        let request = &plan.request;
        let variables = match request.grid.engine == [Engine::Nccl] && options.searches_variables {
            true if request.variables.is_empty() => usual_variables(&request.settings, plan.nodes),
            _ => request.variables.candidates(),
        };
        let mut has_restarted = false;
        let mut measure = |envs: &[Env], sizes: &[u64]| {
            has_restarted = true;
            self.stages.lead(Stage::Restart(envs.into()), None, &mut |_, _| Ok(()))?;
            let mut rows = Vec::new();
            for &split in &request.grid.split {
                for &collective in &request.grid.collective {
                    for &size in sizes.iter().filter(|&&size| request.measures(split, collective, size)) {
                        rows.extend(self.probe(Probe::of_defaults(collective, split, size), None)?);
                    }
                }
            }
            Ok(rows)
        };
        let chosen = search_variables(variables, sizes, options, &mut measure)?;
        self.is_screening = false;
        if has_restarted {
            self.stages.lead(Stage::Restart(vec![chosen.env.clone()]), None, &mut |_, _| Ok(()))?;
        }
        Ok(chosen)
    }

    /// The rows go to one `side` of the confirming round, or else to the search's folder.
    fn probe(&mut self, probe: Probe, side: Option<usize>) -> Result<Vec<Row>> {
        self.observer.progress(Progress::Tuning {
            cells_done: self.cells_done,
            doing: if side.is_some() { "confirming" } else { "searching" },
            collective: probe.collective,
            bytes: probe.size,
        });
        let (mut confirming, mut rows) = (side.and_then(|side| self.confirming.get_mut(side)), Vec::new());
        self.stages.lead(
            Stage::Probe { sweep: side.unwrap_or(0), probe },
            None,
            &mut |_, mut measured| {
                match &mut confirming {
                    Some(writer) => writer.record(&mut measured)?,
                    None => self.recorder.record(&mut measured)?,
                }
                rows.extend(measured.into_iter().map(|each| each.row));
                Ok(())
            },
        )?;
        self.cells_done += rows.iter().filter(|row| row.status != Status::Skipped).count();
        for row in rows.iter().filter(|row| row.is_fault()) {
            self.has_fault |= !self.is_screening || row.status == Status::Wrong || row.cell.env.is_baseline();
            self.observer.progress(Progress::Fault(row));
        }
        Ok(slowest_and_faulty(&rows).into_iter().cloned().collect())
    }
}

impl Bench for Tuning<'_, '_> {
    fn measure(&mut self, probe: &Probe) -> Result<Vec<Row>> {
        self.probe(probe.clone(), None)
    }

    fn apply(&mut self, advice: &Recommendation, collectives: &[Collective], sizes: &[u64]) -> Result<()> {
        self.rounds += 1;
        let round = self.out.join(format!("confirm-{}", self.rounds));
        let (dir, files) = (round.join(CANDIDATE), Files::of(advice, &self.site)?);
        let variables = files::environment(advice, &self.site, &dir);
        let stage =
            Stage::Apply { dir, files, variables, collectives: collectives.into(), sizes: sizes.into() };
        self.stages.lead(stage, None, &mut |_, _| Ok(()))?;
        let describe =
            |sweep| manifest(self.stages.processes, sweep, self.recorder.writer.info().labels.clone());
        let create = |(sweep, side)| RunWriter::create(&round.join(side), describe(sweep)?);
        self.confirming = self.stages.sweeps().zip(SIDES).map(create).collect::<Result<_>>()?;
        Ok(())
    }

    fn confirm(&mut self, probe: &Probe, with_files: bool) -> Result<Vec<Row>> {
        self.probe(probe.clone(), Some(with_files.into()))
    }
}
