//! Takes every process of a job from a request to the same plan, and readies its devices for that plan.

use collbench_analysis::tune;
use collbench_comm::device::cuda::Cublas;
use collbench_comm::job::Job;
use collbench_comm::{Config, precompile};
use collbench_core::collective::{Protocol, size};
use collbench_core::{Error, Result};
use collbench_run::{Buffers, TraceMode};
use collbench_schedule::flat::Reduction;

use super::backup;
use super::engines::Intent;
use super::layout::Layout;
use super::observer::{Observer, Progress};
use super::plan::COPYING;
use super::plan::Plan;
use super::rdma;
use super::recorder::RunOutput;
use super::request::Request;
use crate::engine::nccl::Library;

/// Every process calls this, and process 0 tells the observer what the user should hear.
pub fn agree_on_plan(
    processes: &Job,
    mut request: Request,
    tuning: Option<&tune::Options>,
    output: &RunOutput,
    dry_run: bool,
    observer: &mut dyn Observer,
) -> Result<(Plan, Layout, Config)> {
    // What the processes say to each other next depends on these.
    let facts = [
        ("collbench's version", env!("CARGO_PKG_VERSION").to_string()),
        ("--virtual-nodes", request.machine.virtual_nodes.to_string()),
        ("--dry-run", dry_run.to_string()),
        ("--tune", tuning.is_some().to_string()),
    ];
    processes.compare(&facts.into_iter().map(|(item, value)| (item.into(), value)).collect())?;
    let assumed = dry_run.then(|| Layout::assumed(processes, &request)).flatten().transpose()?;
    let is_real = assumed.is_none();
    let mut layout = assumed.map_or_else(|| Layout::agree(processes, &request), Ok)?;
    if let Some(library) = request.nccl_libraries.iter().find(|&library| *library == Library::assumed()) {
        layout.notices.push(format!("NCCL was not found, so this plan is for NCCL {}", library.version));
    }
    backup::restore(processes, &output.folder, output.resume && !dry_run, observer)?;
    let resumed = (processes.rank() == 0).then(|| output.resumed_run()).flatten();
    layout.add_missing_nodes(processes, resumed.as_ref())?;
    let resumes_without_nccl =
        processes.broadcast(|| resumed.is_some_and(|run| !run.versions.contains_key("nccl")))?;
    let intent = Intent { tunes: tuning.is_some(), resumes_without_nccl };
    let plan = || {
        let mut left_out = Vec::from_iter(request.choose_engines(processes, &layout, intent)?);
        left_out.extend(request.take_job_calls(&layout)?);
        is_real.then(|| rdma::insist(&mut request)).transpose()?;
        tuning.map(|options| request.prepare_for_tuning(options.max_channels)).transpose()?;
        Ok((Plan::new(request, &layout)?, left_out))
    };
    let blame = |error| processes.blame(error);
    let (plan, left_out) = processes.all_ok(plan().map_err(blame))?;
    let conflicts = processes.all_ok(plan.request.conflicts().map_err(blame))?;
    let too_old = processes.all_ok(plan.check_nccl_versions().map_err(blame))?;
    let config = processes.all_ok(config(&plan.request).map_err(blame))?;
    if processes.rank() == 0 {
        let notices = layout.notices.iter().chain(&left_out).chain(&plan.notices);
        notices.for_each(|notice| observer.progress(Progress::Notice(notice)));
        // They come last, where they are seen.
        let warnings = conflicts.iter().chain(&layout.warnings).chain(&too_old);
        warnings.for_each(|it| observer.progress(Progress::Warning(it)));
    }
    Ok((plan, layout, config))
}

fn config(request: &Request) -> Result<Config> {
    Ok(Config {
        virtual_nodes: request.machine.virtual_nodes,
        timeout: request.method.timeout,
        slowdown: request.planted.slowdown,
        transport: request.machine.transport,
        registers_gpu_memory: request.grid.buffers.contains(&Buffers::Registered),
        ..Config::following(&request.settings)?
    })
}

/// Checks the memory, compiles the kernels and loads cuBLAS. Every process calls this.
pub fn prepare_devices(processes: &Job, plan: &Plan, layout: &Layout) -> Result<()> {
    let agree = |outcome: Result<()>| processes.all_ok(outcome.map_err(|error| processes.blame(error)));
    agree(check_memory(plan, layout))?;
    let gpu = layout.devices[0].gpu();
    let compiles_for = gpu.filter(|_| plan.totals.needs_native());
    agree(compiles_for.map_or(Ok(()), |gpu| precompile(&kernels(plan), gpu.architecture)))?;
    agree(gpu.and(plan.gemm()).map_or(Ok(()), |_| Cublas::get().map(drop)))
}

fn check_memory(plan: &Plan, layout: &Layout) -> Result<()> {
    let gemm_bytes: u64 = plan.gemm().iter().flat_map(|shape| shape.matrix_bytes()).sum();
    for (device, &sharing) in layout.devices.iter().zip(&layout.sharing) {
        let needed =
            (plan.totals.arena_bytes + gemm_bytes / u64::from(sharing)).saturating_mul(plan.totals.arenas());
        if let Some(free) = device.free_bytes().filter(|&free| needed.saturating_mul(sharing.into()) > free) {
            let [needed, free] = [needed, free].map(|bytes| size::format(bytes >> 20 << 20));
            let beside = plan.gemm().map_or(String::new(), |shape| format!(", with --overlap {shape},"));
            let advice =
                if plan.request.grid.engine.len() > 1 { ". One --engine alone needs less" } else { "" };
            return Err(Error::Invalid(format!(
                "the largest size{beside} needs {needed} for each of {sharing} ranks on {device:?}, which has {free} free{advice}"
            )));
        }
    }
    Ok(())
}

/// The kernels that the cells may need, as protocol, reduction and whether traced.
fn kernels(plan: &Plan) -> Vec<(Protocol, Reduction, bool)> {
    let tracings: &[bool] =
        if plan.request.method.trace == TraceMode::Off { &[false] } else { &[false, true] };
    let each = |&(protocol, reduction)| tracings.iter().map(move |&traced| (protocol, reduction, traced));
    [(Protocol::Ll, COPYING, false)].into_iter().chain(plan.totals.kernels.iter().flat_map(each)).collect()
}
