//! `collbench sweep`: plans, measures with a progress bar, records, and prints the best choices.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use indicatif::{ProgressBar, ProgressStyle};

use super::flags::{Invocation, SweepFlags};
use super::summary::{self, Summary};
use super::{Verdict, print, tell};
use crate::collective::{Backend, size};
use crate::device::Device;
use crate::device::cuda::{Gpu, Nvrtc};
use crate::error::{Error, Result};
use crate::export::Exporters;
use crate::run::{Manifest, RankDevice, RunWriter, Setting, Status};
use crate::settings::{self, Follower, Settings};
use crate::sweep::{Plan, Sweep};
use crate::topology::Wiring;

pub fn run(flags: SweepFlags, json: bool) -> Result<Verdict> {
    let (settings, lost_lines) = Settings::load()?;
    lost_lines.iter().for_each(|warning| tell(format_args!("warning: {warning}")));
    let Invocation { request, config, out, labels, export, dry_run } = flags.read(&settings)?;
    let (devices, fallback) = request.devices()?;
    let plan = Plan::new(request, &devices)?;
    fallback.iter().chain(&plan.notices).for_each(|notice| tell(format_args!("notice: {notice}")));
    if dry_run {
        print(summary::dry_run(&plan, json))?;
        return Ok(Verdict::Sound);
    }
    if plan.groups.is_empty() {
        return Err(Error::Invalid("the plan has no cells".into()));
    }

    let sweep = Sweep::new(plan, devices, config)?;
    let out = out.unwrap_or_else(default_folder);
    let mut writer = RunWriter::create(&out, manifest(&sweep, &settings, labels)?)?;
    let mut exporters = Exporters::start(export, &writer)?;
    exporters
        .listening_on()
        .iter()
        .for_each(|address| tell(format_args!("serving metrics at http://{address}/metrics")));

    let plan = &sweep.plan;
    let bar = progress_bar(plan.groups.iter().map(|group| plan.expected_time(group)).sum());
    let (mut summary, cells) = (Summary::new(plan, &sweep.devices), plan.cells().count());
    let swept = sweep.run(|group, mut rivals| {
        writer.record(&mut rivals)?;
        exporters.record(&rivals);
        for row in rivals
            .iter()
            .map(|each| &each.row)
            .filter(|row| !matches!(row.status, Status::Ok | Status::Skipped))
        {
            bar.suspend(|| {
                tell(format_args!("{}: {}: {}", row.status, summary::describe(&row.cell), row.note))
            });
        }
        summary.add(rivals.into_iter().map(|each| each.row).collect());
        bar.set_message(format!(
            "{} of {cells} cells, at {} {}",
            summary.cells(),
            group.workload.collective,
            size::format(group.workload.bytes())
        ));
        bar.inc(plan.expected_time(group).as_micros() as u64);
        Ok(())
    });
    bar.finish_and_clear();
    // The table comes first, since sending the spans may take a while.
    let printed = print(if json { summary.json(&out) } else { summary.table(&out) });
    exporters.finish(&writer)?.iter().for_each(|warning| tell(format_args!("warning: {warning}")));
    exporters.linger();
    swept.and(printed)?;
    summary.verdict()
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

fn manifest(sweep: &Sweep, settings: &Settings, labels: BTreeMap<String, String>) -> Result<Manifest> {
    let plan = &sweep.plan;
    let mut versions = BTreeMap::from([("collbench".into(), env!("CARGO_PKG_VERSION").into())]);
    if plan.backend == Backend::Cuda {
        versions.extend([
            ("cuda_driver".into(), Gpu::driver_version()?),
            ("nvrtc".into(), Nvrtc::get()?.version.clone()),
        ]);
    }
    let libraries = &plan.request.nccl_libraries;
    if !libraries.is_empty() {
        let each: Vec<String> = libraries.iter().map(|library| library.version.to_string()).collect();
        versions.insert("nccl".into(), each.join(","));
    }
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname")
        .map_or("unknown".into(), |name| name.trim().to_string());
    let wiring = Wiring::even(plan.ranks, plan.request.virtual_nodes);
    let device = |(device, rank): (&Device, u32)| RankDevice {
        rank,
        node: wiring.node_of(rank),
        host: host.clone(),
        name: device.name(),
        ordinal: device.ordinal(),
    };
    let setting = |(name, setting): (&str, &settings::Setting)| {
        let unused = if Follower::Engine.follows(name) || !libraries.is_empty() {
            ""
        } else {
            ", not used by the native engine"
        };
        Setting { name: name.into(), value: setting.value.clone(), origin: setting.origin.clone() + unused }
    };
    Ok(Manifest {
        command: std::env::args_os().map(|argument| argument.to_string_lossy().into()).collect(),
        plan: plan.describe(),
        versions,
        devices: sweep.devices.iter().zip(0..).map(device).collect(),
        hosts: vec![host],
        transports: sweep.factory.iter().flat_map(|factory| factory.transports()).collect(),
        settings: settings.iter().map(setting).collect(),
        labels,
        cells: plan.cells().count() as u32,
        shared_gpu: plan.shared_gpu,
        virtual_nodes: plan.request.virtual_nodes > 1,
    })
}
