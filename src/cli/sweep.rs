//! `collbench sweep`: plans, measures with a progress bar, records, and prints the best choices.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::explain::nodes;
use super::flags::SweepFlags;
use super::interrupt::{self, Guard};
use super::invocation::Invocation;
use super::join::conclude;
use super::summary::{self, Summary};
use super::{Verdict, print, resume, tell, tuning};
use crate::analysis::nodes::Checkup;
use crate::analysis::nodes::floor::{self, Floor};
use crate::analysis::tune;
use crate::collective::{Backend, size};
use crate::comm::Config;
use crate::device::cuda::{Cublas, Gpu, Nvrtc};
use crate::error::{Error, Result};
use crate::export::Exporters;
use crate::files::load_settings;
use crate::job::Job;
use crate::run::{Manifest, Run, RunWriter, Setting, StoredJob};
use crate::settings::{self, Follower, Settings};
use crate::sweep::stages::Stages;
use crate::sweep::{History, Intent, Layout, Plan, Request, Sweep, inputs, rdma};

/// Every process of a job runs this. Process 0 writes the run folder and speaks for all.
pub fn run(flags: SweepFlags, json: bool) -> Result<Verdict> {
    let outcome = take_part(flags, json);
    interrupt::die_if_signalled(outcome.as_ref().err());
    outcome
}

fn take_part(flags: SweepFlags, json: bool) -> Result<Verdict> {
    let join = flags.join.clone();
    let read = load_settings().and_then(|(settings, warnings)| Ok((flags.read(&settings)?, warnings)));
    let (invocation, warnings) = read.map_err(|error| join.withdraw(error))?;
    let Invocation { request, out, labels, export, dry_run, resume, floors, tuning } = invocation;
    let out = out.unwrap_or_else(default_folder);
    let processes = join.join(&request.settings, Some(request.timeout))?;
    // The groups of a split go on without a lost process. A search cannot, since it needs every group's time.
    let survivors = (request.is_split() && tuning.is_none()).then(|| processes.of_survivors());
    let lasting = survivors.as_ref().unwrap_or(&processes);
    let guard = Guard::new(lasting, request.timeout, survivors.is_some())?;
    let resumes_without_nccl = resume && processes.rank() == 0 && resume::began_without_nccl(&out);
    let (plan, layout) =
        plan(&processes, request, tuning.as_ref(), resumes_without_nccl, dry_run, &warnings)?;
    let config = processes.all_ok(config(&plan.request).map_err(|error| processes.blame(error)))?;
    if dry_run {
        return conclude(&processes, || summary::dry_run::print(&plan, json).map(|()| Verdict::Sound));
    }
    if plan.census.cells == 0 {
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
        let exporters = Exporters::start(export, &writer)?;
        Ok((writer, exporters, history))
    };
    let opened = processes.all_ok((processes.rank() == 0).then(open).transpose())?;
    let history = opened.as_ref().map(|(.., history)| history);
    sweep.history = processes.broadcast(|| history.cloned().unwrap_or_default())?;
    match opened {
        Some((writer, exporters, _)) => {
            sweep.journal = Some(writer.journal());
            conclude(lasting, || lead(sweep, guard, writer, exporters, &floors, json))
        }
        None => {
            let swept = sweep.run(|_, _| Ok(()));
            drop((sweep, guard));
            swept.and(conclude(lasting, || Ok(Verdict::Sound)))
        }
    }
}

fn plan(
    processes: &Job,
    mut request: Request,
    tuning: Option<&tune::Options>,
    resumes_without_nccl: bool,
    dry_run: bool,
    warnings: &[String],
) -> Result<(Plan, Layout)> {
    // What the processes say to each other next depends on these.
    let facts = [
        ("collbench's version", env!("CARGO_PKG_VERSION").to_string()),
        ("--virtual-nodes", request.virtual_nodes.to_string()),
        ("--dry-run", dry_run.to_string()),
    ];
    processes.compare(&facts.into_iter().map(|(item, value)| (item.into(), value)).collect())?;
    let layout = Layout::agree(processes, &request)?;
    let resumes_without_nccl = processes.broadcast(|| resumes_without_nccl)?;
    let intent = Intent { tunes: tuning.is_some(), resumes_without_nccl };
    let plan = || {
        let left_out = request.choose_engines(processes, &layout, intent)?;
        rdma::insist(&mut request)?;
        tuning.map(|options| request.prepare_for_tuning(options.max_channels)).transpose()?;
        Ok((Plan::new(request, &layout)?, left_out))
    };
    let (plan, left_out) = processes.all_ok(plan().map_err(|error| processes.blame(error)))?;
    let conflicts = processes.all_ok(plan.request.conflicts().map_err(|error| processes.blame(error)))?;
    if processes.rank() == 0 {
        warnings
            .iter()
            .chain(&conflicts)
            .chain(&layout.warnings)
            .for_each(|warning| tell(format_args!("warning: {warning}")));
        layout
            .notices
            .iter()
            .chain(&left_out)
            .chain(&plan.notices)
            .for_each(|notice| tell(format_args!("notice: {notice}")));
    }
    Ok((plan, layout))
}

fn config(request: &Request) -> Result<Config> {
    Ok(Config {
        virtual_nodes: request.virtual_nodes,
        timeout: request.timeout,
        slowdown: request.slowdown,
        transport: request.transport,
        ..Config::following(&request.settings)?
    })
}

/// Process 0's part: it measures as the others do, and records, exports and prints.
fn lead(
    sweep: Sweep,
    guard: Guard,
    mut writer: RunWriter,
    mut exporters: Exporters,
    floors: &[Floor],
    json: bool,
) -> Result<Verdict> {
    announce(&sweep, &exporters);
    let plan = &sweep.plan;
    let left = plan.turns().filter(|turn| !sweep.history.is_done(turn));
    let bar = progress_bar(left.map(|turn| plan.expected_time(&turn[0])).sum());
    // The exporters count the earlier rows once, when none of them can change any more.
    let mut is_restored = sweep.history.is_empty();
    let mut restore =
        |writer: &mut RunWriter, exporters: &mut Exporters| match std::mem::replace(&mut is_restored, true) {
            true => Ok(()),
            false => writer.write_replacements().and_then(|()| exporters.restore(&Run::open(writer.dir())?)),
        };
    let swept = sweep.run(|group, mut rivals| {
        if sweep.history.has_row(&group.rivals[0].cell) {
            writer.replace(&mut rivals)?;
        } else {
            restore(&mut writer, &mut exporters)?;
            writer.record(&mut rivals)?;
            exporters.record(&rivals);
        }
        for row in rivals.iter().map(|each| &each.row).filter(|row| row.is_fault()) {
            bar.suspend(|| tell(summary::fault(row)));
        }
        bar.set_message(format!(
            "{} of {} cells, at {} {}",
            rivals.last().map_or(group.rivals[0].cell.number, |last| last.row.cell.number + 1),
            plan.census.cells,
            group.workload.collective,
            size::format(group.workload.bytes())
        ));
        bar.inc(plan.expected_time(group).as_micros() as u64);
        Ok(())
    });
    let swept = swept.and(restore(&mut writer, &mut exporters));
    let summary = Summary::new(&sweep);
    drop((sweep, guard));
    bar.finish_and_clear();
    // The table comes first, since sending the spans may take a while.
    let run = Run::open(writer.dir());
    let printed =
        run.as_ref().map_err(Error::clone).and_then(|run| print_result(&summary, run, floors, json));
    let finished = if writer.was_complete() { Ok(Vec::new()) } else { exporters.finish(&writer) };
    finished.iter().flatten().for_each(|warning| tell(format_args!("warning: {warning}")));
    super::report::add_to_folder(writer.dir(), run);
    let verdict = swept.and(printed)?;
    finished?;
    exporters.linger();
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

pub fn manifest(processes: &Job, sweep: &Sweep, labels: BTreeMap<String, String>) -> Result<Manifest> {
    let plan = &sweep.plan;
    let mut versions = BTreeMap::from([("collbench".into(), env!("CARGO_PKG_VERSION").into())]);
    if plan.backend == Backend::Cuda {
        versions.extend([
            ("cuda_driver".into(), Gpu::driver_version()?),
            ("nvrtc".into(), Nvrtc::get()?.version.clone()),
        ]);
        if plan.product().is_some() {
            versions.insert("cublas".into(), Cublas::get()?.version.clone());
        }
    }
    let libraries = &plan.request.nccl_libraries;
    versions.extend(plan.nccl_versions().map(|versions| ("nccl".into(), versions)));
    let fabric = sweep.topologies.iter().find_map(|topology| topology.fabric.as_ref());
    versions.extend(fabric.map(|it| ("libfabric".into(), format!("{} with {}", it.libfabric, it.provider))));
    let origin = processes.origin();
    let job = |launcher: &str| StoredJob {
        launcher: launcher.into(),
        processes: processes.ranks(),
        met: origin.description.clone(),
    };
    let transports =
        sweep.links.iter().map(|links| links.transport.parse()).collect::<Result<BTreeSet<_>>>()?;
    let setting = |(name, setting): (&str, &settings::Setting)| {
        let unused = if Follower::Engine.follows(name) || !libraries.is_empty() {
            ""
        } else {
            ", not used by the native engine"
        };
        Setting { name: name.into(), value: setting.value.clone(), origin: setting.origin.clone() + unused }
    };
    let mut described = plan.describe();
    described[inputs::KEY] = json!(sweep.input_files);
    Ok(Manifest {
        command: std::env::args_os().map(|argument| argument.to_string_lossy().into()).collect(),
        plan: described,
        versions,
        devices: sweep.layout.ranks.clone(),
        hosts: sweep.layout.hosts(),
        transports: transports.into_iter().collect(),
        links: sweep.links.clone(),
        job: origin.launcher.map(job),
        topologies: sweep.topologies.clone(),
        settings: plan.request.settings.iter().map(setting).collect(),
        labels,
        cells: plan.census.cells,
        shared_gpu: plan.shared_gpu,
        virtual_nodes: plan.virtual_nodes,
    })
}
