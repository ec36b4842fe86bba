//! Advice from stored runs: which of them count, and what they say besides their rows.

use collbench_core::{Result, settings};
use collbench_run::{Engine, Row, Run, RunInfo};

use super::advice::warnings::about_evidence;
use super::env::{EnvChoice, choose_env};
use super::evidence::{AlikeRuns, Platform, Source, alike_runs, gpu_model};
use super::msccl::advise_on_msccl;
use super::setting::Candidate;
use super::{Lookup, Options, Recommendation, buffer_gains, from_rows};

/// Superchips, whose GPU names say that the CPU is Grace.
const GRACE_GPUS: [&str; 3] = ["GH200", "GB200", "GB300"];

/// The advice that some runs give, and those of them that it is from. The error says why they give none.
pub fn recommend<'a>(
    runs: &'a [Run],
    options: &Options,
    lookup: &dyn Lookup,
) -> Result<(Recommendation, Vec<&'a RunInfo>)> {
    let mut left_out = Vec::new();
    let AlikeRuns { sources, gpu, lacks_settings } = alike_runs(runs, options.engine, &mut left_out)?;
    let rows: Vec<&Row> = sources.iter().flat_map(|source| source.rows.iter().copied()).collect();
    let platform = Platform::choose(&rows, options.engine)?;
    let is_used = |source: &&Source| source.rows.iter().any(|row| Platform::of(row) == platform);
    let used = Vec::from_iter(sources.iter().filter(is_used).map(|source| source.run));

    let (mut options, mut searched_env, mut buffers) = (options.clone(), None, Vec::new());
    options.only_job_calls =
        options.workload.is_some() && used.iter().all(|run| run.info.plan.flags.workload.is_some());
    for run in &used {
        if let Some(earlier) = lookup.confirmed(run)? {
            options.constraints.keep_to(&earlier);
            buffers = earlier.buffers.clone();
            let (env, gain) = (earlier.env.clone(), earlier.env_gain.clone());
            searched_env = Some(EnvChoice { env, gain, passed_over: Vec::new() });
            let withdrawn = earlier.confirmation.iter().flat_map(|confirmation| &confirmation.withdrawn);
            left_out.extend(
                withdrawn.map(|what| format!("Not advised again, since {} withdrew it: {what}.", run.name())),
            );
        }
        // In a log, `NCCL_ALGO` and `NCCL_PROTO` are what was tried, and not what the job has.
        let is_the_jobs = |name: &str| run.is_folder() || name == settings::TUNER_PLUGIN;
        for setting in
            run.info.settings.iter().filter(|it| platform.engine == Engine::Nccl && is_the_jobs(&it.name))
        {
            options.constraints.settings.set(&setting.name, &setting.value, &setting.origin);
        }
    }
    // A search has rows of the environments that it only screened, and has confirmed one.
    let chosen = match searched_env {
        Some(chosen) => chosen,
        None => choose_env(
            &Vec::from_iter(sources.iter().map(|it| platform.select(&it.rows, options.engine).0)),
            &options,
        )?,
    };
    chosen.env.0.iter().for_each(|(name, value)| options.constraints.settings.set(name, value, "--env"));
    let is_chosen = |row: &&Row| row.cell.env == chosen.env || row.cell.engine == Engine::Native;
    let mut advice = from_rows(&Vec::from_iter(rows.iter().copied().filter(is_chosen)), &options)?;
    // A sweep of variables alone has compared all that it set out to.
    if rows.iter().any(|row| !row.cell.env.is_baseline())
        && rows.iter().all(|row| Candidate::of(&row.cell) == Candidate::DEFAULTS)
    {
        advice.inconclusive = None;
    }
    let swept_buffers = |source: &Source| {
        let rows = platform.select(&source.rows, options.engine).0;
        buffer_gains(&Vec::from_iter(rows.into_iter().filter(is_chosen)), &options)
    };
    advice.buffers = sources.iter().map(swept_buffers).find(|gains| !gains.is_empty()).unwrap_or(buffers);
    advice.complete(chosen, &options);
    advice.warnings.splice(..0, left_out);
    if lacks_settings && advice.keeps_defaults() && advice.wrong_defaults.is_none() {
        advice.inconclusive = Some(
            "some settings were left out. Measure all on the same hosts, with the same variables".into(),
        );
    }
    let unfinished = used.iter().find(|run| run.is_folder() && !run.missing.is_empty());
    if let Some(run) = unfinished.filter(|_| advice.keeps_defaults() && advice.wrong_defaults.is_none()) {
        let cure = if run.info.plan.is_search() { "Run it again" } else { "Complete it with --resume" };
        advice.inconclusive = Some(format!("{}. {cure}", run.missing[0]));
    }

    advice.msccl = advise_on_msccl(&rows, lookup, options.tolerance, advice.basis.noise);
    let used = Vec::from_iter(used.iter().map(|run| &run.info));
    advice.basis.gpu = gpu;
    add_circumstances(&mut advice, &used);
    Ok((advice, used))
}

/// Adds what runs say of their machine and their settings.
pub fn add_circumstances(advice: &mut Recommendation, runs: &[&RunInfo]) {
    let gpu = advice.basis.gpu.take().or_else(|| runs.iter().find_map(|run| gpu_model(run)));
    let is_grace = gpu.as_ref().is_some_and(|gpu| GRACE_GPUS.iter().any(|name| gpu.contains(name)));
    let recorded = runs.iter().find_map(|run| run.processor.clone());
    (advice.basis.processor, advice.basis.gpu) = (recorded.or(is_grace.then(|| "aarch64".into())), gpu);
    advice.warnings.extend(about_evidence(advice, runs));
}
