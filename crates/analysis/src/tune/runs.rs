//! Advice from stored runs: which of them count, and what they say besides their rows.

use std::path::{Path, PathBuf};

use collbench_core::{Result, settings};
use collbench_run::{Engine, Row, Run, RunInfo};

use super::alike::{self, Source, gpu_model};
use super::basis::Platform;
use super::{Options, Recommendation, files, from_rows, msccl, warnings};

/// Superchips, whose GPU names say that the CPU is Grace.
const GRACE_GPUS: [&str; 3] = ["GH200", "GB200", "GB300"];

/// The advice that some runs give, and those of them that it is from. The error says why they give none.
pub fn recommend<'a>(runs: &'a [Run], options: &Options) -> Result<(Recommendation, Vec<&'a RunInfo>)> {
    let mut left_out = Vec::new();
    let sources = alike::choose(runs, options.engine, &mut left_out)?;
    let rows: Vec<&Row> = sources.iter().flat_map(|source| source.rows.iter().copied()).collect();
    let (platform, _) = super::basis::choose(&rows, options.engine, &mut Vec::new())?;
    let is_used = |source: &&Source| source.rows.iter().any(|row| Platform::of(row) == platform);
    let used = Vec::from_iter(sources.iter().filter(is_used).map(|source| source.run));

    let mut options = options.clone();
    for run in &used {
        if let Some(earlier) = confirmed(run)? {
            options.constraints.keep_to(&earlier);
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
    let mut advice = from_rows(&rows, &options)?;
    advice.warnings.splice(..0, left_out);
    let unfinished = used.iter().find(|run| run.is_folder() && !run.missing.is_empty());
    if let Some(run) = unfinished.filter(|_| advice.keeps_defaults() && advice.wrong_defaults.is_none()) {
        let cure = if run.info.plan.is_search() { "Run it again" } else { "Complete it with --resume" };
        advice.inconclusive = Some(format!("{}. {cure}", run.missing[0]));
    }

    let swept = runs.iter().flat_map(|run| &run.info.plan.msccl_paths);
    options.msccl.extend(swept.map(PathBuf::from));
    advice.msccl = msccl::advise(&rows, &options.msccl, options.tolerance, advice.basis.noise);
    let used = Vec::from_iter(used.iter().map(|run| &run.info));
    add_circumstances(&mut advice, &used);
    Ok((advice, used))
}

/// Adds what runs say of their machine and their settings.
pub fn add_circumstances(advice: &mut Recommendation, runs: &[&RunInfo]) {
    let gpu = runs.iter().find_map(|run| gpu_model(run));
    let is_grace = gpu.as_ref().is_some_and(|gpu| GRACE_GPUS.iter().any(|name| gpu.contains(name)));
    let recorded = runs.iter().find_map(|run| run.processor.clone());
    (advice.basis.processor, advice.basis.gpu) = (recorded.or(is_grace.then(|| "aarch64".into())), gpu);
    advice.warnings.extend(warnings::about_evidence(advice, runs));
}

/// What `sweep --tune` ended with, if it wrote the run or the folder that the run's file is in.
pub fn confirmed(run: &Run) -> Result<Option<Recommendation>> {
    let path = PathBuf::from(run.name());
    let folder = if Run::is_data_file(&path) { path.parent().unwrap_or(Path::new("")) } else { &path };
    let stored = folder.join(files::FOLDER).join(files::ADVICE_FILE);
    let advice = stored.exists().then(|| files::read(&stored)).transpose()?;
    Ok(advice.filter(|advice| advice.confirmation.is_some()))
}

/// The advice to show for some runs: what `sweep --tune` confirmed, or else what their rows give.
pub fn for_report(runs: &[Run]) -> Result<Recommendation> {
    let stored = if let [run] = runs { confirmed(run)? } else { None };
    stored.map_or_else(|| Ok(recommend(runs, &Options::default())?.0), Ok)
}
