//! `collbench sweep`: plans, measures with a progress bar, records, and prints the best choices.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use collbench_analysis::nodes::Checkup;
use collbench_analysis::nodes::floor::{self, Floor};
use collbench_core::collective::size;
use collbench_core::{Error, Result};
use collbench_export::Exporters;
use collbench_files::load_settings;
use collbench_run::{Run, RunWriter};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::explain::nodes;
use super::interrupt::{self, Guard};
use super::join::conclude;
use super::summary::{self, Summary};
use super::sweep_flags::{Invocation, Outputs, SweepArguments};
use super::{Verdict, print, resume, tell, tuning};
use crate::sweep::stages::Stages;
use crate::sweep::{History, Recorder, Setup, Sweep, manifest};

/// Every process of a job runs this. Process 0 writes the run folder and speaks for all.
pub fn run(flags: SweepArguments, json: bool) -> Result<Verdict> {
    let outcome = take_part(flags, json);
    interrupt::die_if_signalled(outcome.as_ref().err());
    outcome
}

fn take_part(flags: SweepArguments, json: bool) -> Result<Verdict> {
    let join = flags.join.clone();
    let read = load_settings().and_then(|(settings, warnings)| Ok((flags.read(&settings)?, warnings)));
    let (invocation, warnings) = read.map_err(|error| join.withdraw(error))?;
    let Invocation { request, tuning, outputs } = invocation;
    let Outputs { out, labels, export, dry_run, resume, floors } = outputs;
    let out = out.unwrap_or_else(default_folder);
    let processes = join.join(&request.settings, Some(request.method.timeout))?;
    // The groups of a split go on without a lost process. A search cannot, since it needs every group's time.
    let survivors = (request.is_split() && tuning.is_none()).then(|| processes.of_survivors());
    let lasting = survivors.as_ref().unwrap_or(&processes);
    let guard = Guard::new(lasting, request.method.timeout, survivors.is_some())?;
    let resumes_without_nccl = resume && processes.rank() == 0 && resume::began_without_nccl(&out);
    let setup = Setup::agree(&processes, request, tuning.as_ref(), resumes_without_nccl, dry_run)?;
    if processes.rank() == 0 {
        warnings.iter().chain(&setup.warnings).for_each(|warning| tell(format_args!("warning: {warning}")));
        setup.notices.iter().for_each(|notice| tell(format_args!("notice: {notice}")));
    }
    let Setup { plan, layout, config, .. } = setup;
    if dry_run {
        return conclude(&processes, || summary::dry_run::print(&plan, json).map(|()| Verdict::Sound));
    }
    if plan.totals.cells == 0 {
        return Err(Error::Invalid("the plan has no cells".into()));
    }
    if let Some(options) = tuning {
        let stages = Stages::new(&processes, plan, layout, config)?;
        let outputs = tuning::Outputs { out, labels, export, json };
        return tuning::run(&processes, guard, stages, &options, outputs);
    }

    let mut sweep = Sweep::new(&processes, plan, layout, &config)?;
    let open = || {
        let manifest = manifest(&processes, &sweep, labels)?;
        let writer = if resume {
            resume::open(&out, manifest, &sweep.plan)?
        } else {
            RunWriter::create(&out, manifest)?
        };
        let history = if resume { History::of(&writer)? } else { History::default() };
        Ok((Recorder::start(writer, export, !history.is_empty())?, history))
    };
    let opened = processes.all_ok((processes.rank() == 0).then(open).transpose())?;
    let history = opened.as_ref().map(|(.., history)| history);
    sweep.history = processes.broadcast(|| history.cloned().unwrap_or_default())?;
    match opened {
        Some((recorder, _)) => {
            sweep.journal = Some(recorder.writer.journal());
            conclude(lasting, || lead(sweep, guard, recorder, &floors, json))
        }
        None => {
            let swept = sweep.run(|_, _| Ok(()));
            drop((sweep, guard));
            swept.and(conclude(lasting, || Ok(Verdict::Sound)))
        }
    }
}

/// Process 0's part: it measures as the others do, and records, exports and prints.
fn lead(sweep: Sweep, guard: Guard, mut recorder: Recorder, floors: &[Floor], json: bool) -> Result<Verdict> {
    announce(&sweep, &recorder.exporters);
    let plan = &sweep.plan;
    let left = plan.turns().filter(|turn| !sweep.history.is_done(turn));
    let bar = progress_bar(left.map(|turn| plan.expected_time(&turn[0])).sum());
    let swept = sweep.run(|group, mut candidates| {
        if sweep.history.has_row(&group.candidates[0].cell) {
            recorder.writer.replace(&mut candidates)?;
        } else {
            recorder.record(&mut candidates)?;
        }
        for row in candidates.iter().map(|each| &each.row).filter(|row| row.is_fault()) {
            bar.suspend(|| tell(summary::fault(row)));
        }
        bar.set_message(format!(
            "{} of {} cells, at {} {}",
            candidates.last().map_or(group.candidates[0].cell.number, |last| last.row.cell.number + 1),
            plan.totals.cells,
            group.workload.collective,
            size::format(group.workload.bytes())
        ));
        bar.inc(plan.expected_time(group).as_micros() as u64);
        Ok(())
    });
    let swept = swept.and(recorder.end_replacing());
    let summary = Summary::new(&sweep);
    drop((sweep, guard));
    bar.finish_and_clear();
    // The table comes first, since sending the spans may take a while.
    let run = Run::open(recorder.writer.dir());
    let printed =
        run.as_ref().map_err(Error::clone).and_then(|run| print_result(&summary, run, floors, json));
    let finished = recorder.finish();
    finished.iter().flatten().for_each(|warning| tell(format_args!("warning: {warning}")));
    super::report::add_to_folder(recorder.writer.dir(), run);
    let verdict = swept.and(printed)?;
    finished?;
    recorder.linger();
    verdict
}

/// Prints the best choices and what stands out among the groups of `run`. The inner result is the run's verdict.
fn print_result(summary: &Summary, run: &Run, floors: &[Floor], json: bool) -> Result<Result<Verdict>> {
    let (checkup, below) = (Checkup::of(run), floor::judge(floors, run));
    if json {
        summary.print_json(run, json!(checkup.findings), json!(below))?;
    } else {
        summary.print_tables(run)?;
        let suspects = nodes::suspects(&checkup);
        suspects.iter().try_for_each(|suspects| print(format_args!("\n{}", suspects.trim_end())))?;
    }
    let by_floors = nodes::enforce(&below);
    Ok(summary::verdict(run).map(|verdict| if verdict == Verdict::Sound { by_floors } else { verdict }))
}

/// Says what was found amiss in the machine, and where the metrics are.
pub fn announce(sweep: &Sweep, exporters: &Exporters) {
    let found = BTreeSet::from_iter(sweep.topologies.iter().flat_map(|topology| &topology.warnings));
    found.iter().for_each(|warning| tell(format_args!("warning: {warning}")));
    exporters
        .listening_on()
        .iter()
        .for_each(|address| tell(format_args!("serving metrics at http://{address}/metrics")));
}

fn default_folder() -> PathBuf {
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let name = |copy: u32| {
        PathBuf::from("results")
            .join(now.replace(':', "") + &if copy > 1 { format!("-{copy}") } else { String::new() })
    };
    (1..).map(name).find(|folder| !folder.exists()).unwrap_or_else(|| name(1))
}

/// Its length is the expected time, so that large sizes weigh as much as they take. It shows only on a terminal.
fn progress_bar(expected: Duration) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}%  {eta} left  {msg}");
    ProgressBar::new(expected.as_micros() as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}
