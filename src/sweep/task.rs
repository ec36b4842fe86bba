//! The one way to run a sweep, from the request to the verdict.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use collbench_analysis::tune;
use collbench_comm::job::Job;
use collbench_core::{Error, Result};
use collbench_run::{Measured, Run};

use super::backup::BackupKeeper;
use super::manifest::manifest;
use super::observer::{Observer, Outcome, Progress};
use super::plan::Turn;
use super::recorder::{Recorder, RunOutput};
use super::request::Request;
use super::rounds::Sweep;
use super::setup::agree_on_plan;
use super::stages::{Stage, Stages};
use super::tuning::{self, SearchTask};
use crate::verdict::{Verdict, conclude};

pub struct Task {
    pub request: Request,
    /// `None` measures every cell of the plan.
    pub tuning: Option<tune::Options>,
    pub dry_run: bool,
    pub output: RunOutput,
}

/// Every process calls this, with the job in which each is one rank. Process 0 decides what is measured, and records it.
pub fn run(processes: &Job, task: Task, observer: &mut dyn Observer) -> Result<Verdict> {
    let (Task { request, tuning, dry_run, output }, began) = (task, Instant::now());
    // The groups of a split go on without a lost process. A search cannot, since it needs every group's time.
    let survivors = (request.is_split() && tuning.is_none()).then(|| processes.fault_tolerant());
    let (lasting, is_first) = (survivors.as_ref().unwrap_or(processes), processes.rank() == 0);
    observer.start(lasting, survivors.is_some())?;

    let (mut plan, layout, config) =
        agree_on_plan(processes, request, tuning.as_ref(), &output, dry_run, observer)?;
    if dry_run {
        return conclude(processes, || observer.finish(Outcome::Planned(&plan)));
    }
    if plan.totals.cells == 0 {
        return Err(Error::Invalid("the plan has no cells".into()));
    }
    let search = |options| {
        processes.all_ok(plan.prepare_search(&layout)).map(|sizes| SearchTask { options, sizes, began })
    };
    let search = tuning.map(search).transpose()?;

    let mut sweep = Sweep::new(processes, plan, layout, config)?;
    // A search cannot be resumed.
    let keeper = BackupKeeper::new(processes, &output.folder).filter(|_| search.is_none()).map(Arc::new);
    sweep.backup = keeper.clone();
    let open =
        || Recorder::open(manifest(processes, &sweep, output.labels.clone())?, output, &sweep, observer);
    let Some(recorder) = processes.all_ok(is_first.then(open).transpose())? else {
        let followed = Stages::new(lasting, sweep).follow();
        observer.stop();
        keeper.inspect(|keeper| keeper.finish(processes, followed.is_ok(), observer));
        return followed.and(conclude(lasting, || Ok(Verdict::Sound)));
    };
    conclude(lasting, || lead(Stages::new(lasting, sweep), search, recorder, observer))
}

/// Process 0's part.
fn lead(
    mut stages: Stages,
    search: Option<SearchTask>,
    mut recorder: Recorder,
    observer: &mut dyn Observer,
) -> Result<Verdict> {
    let Sweep { plan, layout, topologies, backup, .. } = stages.first()?;
    let (keeper, processes) = (backup.clone(), stages.processes);
    let (plan, layout, topologies) = (&plan.clone(), &layout.clone(), &topologies.clone());
    let warnings = BTreeSet::from_iter(topologies.iter().flat_map(|topology| &topology.warnings));
    warnings.into_iter().for_each(|warning| observer.progress(Progress::Warning(warning)));
    recorder.exporters.listening_on().into_iter().for_each(|it| observer.progress(Progress::Serving(it)));

    let measured = match &search {
        Some(search) => tuning::tune(&mut stages, search, &mut recorder, observer).map(Some),
        None => measure_plan(&mut stages, &mut recorder, observer).map(|()| None),
    };
    let ended = stages.end().and(recorder.end_replacing());
    let measured = measured.and_then(|tuned| ended.map(|()| tuned));
    observer.stop();
    keeper.inspect(|keeper| keeper.finish(processes, measured.is_ok(), observer));

    // The result is shown first, since sending the spans may take a while.
    let run = Run::open(recorder.writer.dir());
    let verdict = match (&measured, &run) {
        (Ok(Some(tuned)), _) => observer.finish(Outcome::Tuned(tuned)),
        (Err(error), _) if search.is_some() => Err(error.clone()),
        (_, Ok(run)) => observer.finish(Outcome::Swept { plan, layout, topologies, run }),
        (_, Err(error)) => Err(error.clone()),
    };
    let finished = recorder.finish(run, observer);
    measured.and(finished)?;
    recorder.linger();
    verdict
}

/// Measures the plan's cells that have no rows yet.
fn measure_plan(stages: &mut Stages, recorder: &mut Recorder, observer: &mut dyn Observer) -> Result<()> {
    let (plan, history) = (stages.first()?.plan.clone(), recorder.history.clone());
    let left = plan.turns().filter(|turn| !history.is_done(turn));
    observer
        .progress(Progress::Sweeping { expected_time: left.map(|turn| plan.expected_time(&turn[0])).sum() });
    let journal = recorder.writer.journal();
    stages.lead(Stage::Plan(history), Some(&journal), &mut |turn: &Turn, mut measured: Vec<Measured>| {
        let cells_done = measured.last().map_or(0, |last| last.row.cell.number + 1);
        recorder.record(&mut measured)?;
        let rows = measured.iter().map(|each| &each.row);
        rows.filter(|row| row.is_fault()).for_each(|row| observer.progress(Progress::Fault(row)));
        observer.progress(Progress::Swept {
            cells_done,
            cells: plan.totals.cells,
            collective: turn[0].workload.collective,
            bytes: turn[0].workload.bytes(),
            expected_time: plan.expected_time(&turn[0]),
        });
        Ok(())
    })
}
