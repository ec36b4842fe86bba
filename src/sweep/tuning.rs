//! Process 0's part of `sweep --tune`: it measures what the search asks for, and writes the advice.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use collbench_analysis::tune::files::{self, Files};
use collbench_analysis::tune::search::{
    Bench, Budget, Phase, Probe, Search, search_variables, usual_variables,
};
use collbench_analysis::tune::{
    BufferGain, EnvChoice, Options, Recommendation, Shape, SiteFile, add_circumstances, buffer_gains,
    never_read, unread_variables,
};
use collbench_core::collective::Collective;
use collbench_core::{Error, Result};
use collbench_run::{Buffers, Engine, Env, Row, RunWriter, Split, Status, slowest_and_faulty};

use super::manifest::manifest;
use super::observer::{Observer, Progress, Tuned};
use super::plan::Plan;
use super::recorder::Recorder;
use super::request::Request;
use super::stages::{Stage, Stages};

/// The folders of a round of confirming, in the order of its sweeps.
const SIDES: [&str; 2] = ["defaults", "files"];

/// In a round's folder, the files that it tries. Only what has held goes to `tuned/`.
const CANDIDATE: &str = "candidate";

/// The folder of the sweep over kinds of buffer.
const BUFFERS: &str = "buffers";

pub struct SearchTask {
    pub options: Options,
    /// Those of the grid that it takes.
    pub sizes: Vec<u64>,
    /// When the budget began.
    pub began: Instant,
}

/// Measures for the search.
struct Tuning<'a, 'job> {
    stages: &'a mut Stages<'job>,
    recorder: &'a mut Recorder,
    observer: &'a mut dyn Observer,
    /// One for each sweep, once the search's own has ended.
    writers: Vec<RunWriter>,
    rounds: u32,
    /// The run folder's absolute path.
    out: PathBuf,
    site: SiteFile,
    /// Those that were not skipped.
    cells_done: usize,
    has_fault: bool,
    budget: Budget,
    began: Instant,
    /// When the engine was last started, until its first probe has ended.
    starting: Option<Instant>,
    /// Of each split's groups, once NCCL has said how many nodes they span.
    shapes: BTreeMap<Split, Shape>,
}

/// Searches the grid of the first sweep, and confirms the advice.
pub fn tune(
    stages: &mut Stages,
    SearchTask { options, sizes, began }: &SearchTask,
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
    let mut tuning = Tuning {
        out: std::path::absolute(recorder.writer.dir()).unwrap_or(recorder.writer.dir().into()),
        budget: Budget::new(
            options.budget,
            default_probes(&plan.request, sizes).len() as u32,
            plan.rounds.len() as u32,
        ),
        stages,
        recorder,
        observer,
        writers: Vec::new(),
        rounds: 0,
        site,
        cells_done: 0,
        has_fault: false,
        began: *began,
        starting: Some(Instant::now()),
        shapes: BTreeMap::new(),
    };
    let chosen = tuning.search_variables(&plan, sizes, &options)?;
    chosen.env.0.iter().for_each(|(name, value)| options.constraints.settings.set(name, value, "--env"));
    let plan = tuning.stages.first()?.plan.clone();
    let cells = plan.cells().filter(|each| each.skip.is_none()).map(|each| each.cell);
    let mut advice = Search::new(cells, sizes, &options).run(&mut tuning)?;
    if plan.request.tries_buffers && advice.wrong_defaults.is_none() {
        advice.buffers = tuning.try_buffers(&plan.request, sizes, &options)?;
    }
    advice.complete(chosen, &options);
    let Tuning { out, site, cells_done, has_fault, budget, .. } = tuning;
    advice.end_search(&budget.unfinished());
    observer.progress(Progress::Tuned { cells_done, grid_cells, folder: recorder.writer.dir() });

    add_circumstances(&mut advice, &[recorder.writer.info()]);
    let folder = out.join(files::FOLDER);
    crate::advice::write(&Files::of(&advice, &site)?, &folder)?;
    Ok(Tuned { advice, site, folder, has_fault })
}

/// The engine's own choice at those of `sizes` that each split and collective is measured at.
fn default_probes(request: &Request, sizes: &[u64]) -> Vec<Probe> {
    let mut probes = Vec::new();
    for &split in &request.grid.split {
        for &collective in &request.grid.collective {
            let measured = sizes.iter().filter(|&&size| request.measures(split, collective, size));
            probes.extend(measured.map(|&size| Probe::of_defaults(collective, split, size)));
        }
    }
    probes
}

impl Tuning<'_, '_> {
    /// Finds the variables to advise, and leaves the sweep running under them.
    fn search_variables(&mut self, plan: &Plan, sizes: &[u64], options: &Options) -> Result<EnvChoice> {
        let request = &plan.request;
        let is_set = |name: &str| request.settings.get(name).is_some() || std::env::var_os(name).is_some();
        let variables = match request.grid.engine == [Engine::Nccl] && options.searches_variables {
            true if request.variables.is_empty() => usual_variables(is_set, plan.nodes),
            _ => request.variables.candidates(),
        };
        let (mut has_restarted, mut unread) = (false, None);
        let mut measure = |phase: Phase, envs: &[Env], sizes: &[u64]| {
            if !self.may_go_on(phase) {
                return Ok(Vec::new());
            }
            has_restarted = true;
            self.restart(Stage::Restart { envs: envs.into(), only_own_choice: true })?;
            let rows = self.pass(default_probes(request, sizes), phase)?;
            // The first pass has all variables.
            unread.get_or_insert_with(|| Vec::from_iter(unread_variables(&rows).into_iter().map(never_read)));
            Ok(rows)
        };
        let mut chosen = search_variables(variables, sizes, options, &mut measure)?;
        chosen.passed_over.extend(unread.filter(|_| !request.variables.is_empty()).into_iter().flatten());
        if has_restarted {
            self.restart(Stage::Restart { envs: vec![chosen.env.clone()], only_own_choice: false })?;
        }
        Ok(chosen)
    }

    /// Of a grid, every other size is enough.
    fn try_buffers(
        &mut self,
        request: &Request,
        sizes: &[u64],
        options: &Options,
    ) -> Result<Vec<BufferGain>> {
        if !self.may_go_on(Phase::Buffers) {
            return Ok(Vec::new());
        }
        let stride = if options.only_job_calls || sizes.len() < 8 { 1 } else { 2 };
        let sizes = Vec::from_iter(sizes.iter().copied().rev().step_by(stride).rev());
        self.restart(Stage::Buffers { collectives: request.grid.collective.clone(), sizes: sizes.clone() })?;
        self.open_writers(&self.out.clone(), &[BUFFERS])?;
        let rows = self.pass(default_probes(request, &sizes), Phase::Buffers)?;
        Ok(buffer_gains(&Vec::from_iter(&rows), options))
    }

    fn may_go_on(&mut self, phase: Phase) -> bool {
        self.budget.allows(phase, self.began.elapsed())
    }

    fn restart(&mut self, stage: Stage) -> Result<()> {
        self.starting = Some(Instant::now());
        self.stages.lead(stage, None, &mut |_, _| Ok(()))
    }

    /// From now on, each sweep's rows go to a run folder of its own.
    fn open_writers(&mut self, parent: &Path, names: &[&str]) -> Result<()> {
        let describe =
            |sweep| manifest(self.stages.processes, sweep, self.recorder.writer.info().labels.clone());
        let create = |(sweep, name)| RunWriter::create(&parent.join(name), describe(sweep)?);
        self.writers = self.stages.sweeps().zip(names).map(create).collect::<Result<_>>()?;
        Ok(())
    }

    /// The rows of all the probes, or none if the time runs out. A part could hide a loss at the sizes that it lacks.
    fn pass(&mut self, probes: Vec<Probe>, phase: Phase) -> Result<Vec<Row>> {
        // Once its workers have started, a pass of screening may use the finalists' time.
        let phase = phase.max(Phase::Finalists);
        let rows = probes.iter().map(|probe| self.probe(probe, 0, phase)).collect::<Result<Vec<_>>>()?;
        Ok(if self.budget.has_cut(phase) { Vec::new() } else { rows.concat() })
    }

    /// Measures on the sweep at a position.
    fn probe(&mut self, probe: &Probe, sweep: usize, phase: Phase) -> Result<Vec<Row>> {
        if !self.may_go_on(phase) {
            return Ok(Vec::new());
        }
        self.observer.progress(Progress::Tuning {
            cells_done: self.cells_done,
            doing: if phase == Phase::Confirming { "confirming" } else { "searching" },
            collective: probe.collective,
            bytes: probe.size,
        });
        let (mut writer, mut rows, began) = (self.writers.get_mut(sweep), Vec::new(), Instant::now());
        let stage =
            Stage::Probe { sweep, probe: probe.clone(), time_left: self.budget.left(self.began.elapsed()) };
        self.stages.lead(stage, None, &mut |_, mut measured| {
            match &mut writer {
                Some(writer) => writer.record(&mut measured)?,
                None => self.recorder.record(&mut measured)?,
            }
            rows.extend(measured.into_iter().map(|each| each.row));
            Ok(())
        })?;
        match self.starting.take() {
            Some(start) => self.budget.note_start(start.elapsed()),
            None if phase == Phase::Searching => {
                self.budget.note_probe(began.elapsed(), probe.candidates.len() as u32);
            }
            None => {}
        }
        self.cells_done += rows.iter().filter(|row| row.status != Status::Skipped).count();
        for row in rows.iter().filter(|row| row.is_fault()) {
            // A variable or a kind of buffer that hangs or fails is only passed over.
            let is_tried_out = match phase {
                Phase::Screening | Phase::Finalists => !row.cell.env.is_baseline(),
                Phase::Buffers => row.cell.buffers != Buffers::Plain,
                Phase::Searching | Phase::Confirming => false,
            };
            self.has_fault |= !is_tried_out || row.status == Status::Wrong;
            self.observer.progress(Progress::Fault(row));
        }
        self.check_shapes(&rows)?;
        Ok(slowest_and_faulty(&rows).into_iter().cloned().collect())
    }

    /// Only NCCL knows whether hosts are one NVLink domain, so groups unlike the job's cannot be refused before they run.
    fn check_shapes(&mut self, rows: &[Row]) -> Result<()> {
        let counted = rows.iter().filter(|row| row.used.nccl_nodes.is_some());
        self.shapes.extend(counted.map(|row| (row.cell.split, Shape::of(row))));
        let request = &self.stages.first()?.plan.request;
        let job = request.workload.as_ref().filter(|_| self.shapes.len() == request.grid.split.len());
        job.map_or(Ok(()), |job| job.check_shapes(&Vec::from_iter(self.shapes.values().copied())))
    }
}

impl Bench for Tuning<'_, '_> {
    fn measure(&mut self, probe: &Probe) -> Result<Vec<Row>> {
        self.probe(probe, 0, Phase::Searching)
    }

    fn apply(&mut self, advice: &Recommendation, collectives: &[Collective], sizes: &[u64]) -> Result<()> {
        if !self.may_go_on(Phase::Confirming) {
            return Ok(());
        }
        self.rounds += 1;
        let round = self.out.join(format!("confirm-{}", self.rounds));
        let (dir, files) = (round.join(CANDIDATE), Files::of(advice, &self.site)?);
        let variables = files::environment(advice, &self.site, &dir);
        let (collectives, sizes) = (collectives.into(), sizes.into());
        self.restart(Stage::Apply { dir, files, variables, collectives, sizes })?;
        self.open_writers(&round, &SIDES)
    }

    fn confirm(&mut self, probe: &Probe, with_files: bool) -> Result<Vec<Row>> {
        self.probe(probe, with_files.into(), Phase::Confirming)
    }

    fn has_cut(&self, phase: Phase) -> bool {
        self.budget.has_cut(phase)
    }
}
