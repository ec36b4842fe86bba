//! From rows to settings: channel limits for a job, and rules by collective, shape and size.
//!
//! `docs/tuning.md` explains the method.

mod advice;
mod basis;
mod estimate;
mod faults;
pub mod files;
mod limits;
mod msccl;
mod noise;
mod plugin;
mod ranges;
mod readings;
mod rules;
pub mod search;
mod sentences;
mod series;
mod setting;
mod table;
#[cfg(test)]
mod tests;
mod warnings;
mod workload;

use std::path::PathBuf;

pub use advice::*;
use faults::Faults;
use limits::Offer;
use ranges::Cover;
use readings::Readings;
use series::Series;
use setting::Limit;
use table::Table;
pub use warnings::{about_evidence, is_limit};
pub use workload::Workload;

use crate::collective::names::counted;
use crate::error::{Error, Result};
use crate::run::{Buffers, Engine, Row, Run, Status, slowest_and_faulty};
use crate::settings::is_tunable;

#[derive(Clone, Debug)]
pub struct Options {
    /// How much slower than the best a setting may be, as a fraction.
    pub tolerance: f64,
    pub max_channels: Option<u32>,
    pub workload: Option<Workload>,
    /// `None` takes NCCL's rows if there are any.
    pub engine: Option<Engine>,
    /// MSCCL files and folders of them, for files that are no longer where a run found them.
    pub msccl: Vec<PathBuf>,
}

impl Default for Options {
    fn default() -> Self {
        Self { tolerance: 0.03, max_channels: None, workload: None, engine: None, msccl: Vec::new() }
    }
}

/// The advice that some runs give. The error says why they give none.
pub fn recommend(runs: &[Run], options: &Options) -> Result<Recommendation> {
    // A lost process says nothing against a setting.
    let rows = runs.iter().map(|run| run.rows.iter().filter(|row| row.venue.lost.is_empty()));
    let rows: Vec<&Row> = rows.flat_map(slowest_and_faulty).collect();
    let mut advice = from_rows(&rows, options)?;
    let swept = runs.iter().filter_map(|run| run.info.plan["msccl-paths"].as_array()).flatten();
    let paths = Vec::from_iter(
        options.msccl.iter().cloned().chain(swept.filter_map(|path| path.as_str().map(PathBuf::from))),
    );
    advice.msccl = msccl::advise(&rows, &paths, options.tolerance, advice.basis.noise);
    advice.warnings.extend(about_evidence(&advice, &Vec::from_iter(runs.iter().map(|run| &run.info))));
    Ok(advice)
}

/// The advice to show for some runs: what `sweep --tune` confirmed, or else what their rows give.
pub fn for_report(runs: &[Run]) -> Result<Recommendation> {
    let stored = |run: &Run| PathBuf::from(run.name()).join(files::FOLDER).join(files::ADVICE_FILE);
    match runs {
        [run] if stored(run).exists() => files::read(&stored(run)),
        _ => recommend(runs, &Options::default()),
    }
}

fn from_rows(rows: &[&Row], options: &Options) -> Result<Recommendation> {
    let mut warnings = Vec::new();
    let (platform, rows) = basis::choose(rows, options.engine, &mut warnings)?;
    let faults = Faults::of(&rows);
    let readings = Readings::of(&rows, &faults);
    let noise = noise::floor(&readings);
    let series = all_series(&readings, noise, &faults, options, &mut warnings)?;
    let table = Table::new(&series, &readings.limits, options);

    let needs_ctas = platform.engine == Engine::Nccl && rows.iter().any(|row| may_escape_nchannels(row));
    let (limit, p2p_limit) = table.job_limits(platform.engine, needs_ctas)?;
    let limit_of = |series: &Series| if series.is_p2p() { p2p_limit.or(limit) } else { limit };
    let chosen: Vec<(&Cover, Limit)> = (series.iter().enumerate())
        .map(|(which, series)| (table.cover(which, limit_of(series)), limit_of(series)))
        .collect();
    let gaps = chosen.iter().flat_map(|(cover, _)| &cover.curves).filter(|curve| curve.is_none()).count();
    warnings.extend(
        (gaps > 0).then(|| format!("At {}, nothing was measured under these limits.", counted(gaps, "size"))),
    );
    let tunable = || chosen.iter().filter(|(cover, _)| !cover.series.subject.symmetric);
    Ok(Recommendation {
        format: FORMAT,
        basis: Basis {
            engine: platform.engine,
            backend: platform.backend,
            nccl_version: platform.nccl_version.map(String::from),
            shared_gpu: platform.shared_gpu,
            virtual_nodes: platform.virtual_nodes,
            caveat: platform.caveat(),
            rows: rows.len(),
            tolerance: options.tolerance,
            noise,
            max_channels: options.max_channels,
            workload: options.workload.as_ref().map(|workload| workload.name.clone()),
            overlap: platform.overlap,
        },
        min_nchannels: limit,
        max_nchannels: limit,
        p2p_nchannels: p2p_limit,
        needs_ctas,
        rules: tunable().flat_map(|&(cover, limit)| rules::rules(cover, limit)).collect(),
        own_choices: tunable().flat_map(|&(cover, limit)| rules::own_choices(cover.series, limit)).collect(),
        gain: rules::overall_gains(&chosen),
        curve: table.offers(|series| limit_of(series) == limit).iter().map(Offer::curve_point).collect(),
        shapes: table.shapes(),
        msccl: Vec::new(),
        barred: faults.list(),
        warnings,
        confirmation: None,
    })
}

fn all_series(
    readings: &Readings,
    noise: f64,
    faults: &Faults,
    options: &Options,
    warnings: &mut Vec<String>,
) -> Result<Vec<Series>> {
    let unusable = "ran in groups, or did not report what ran, or forced what no tuner can";
    if readings.limits.is_empty() {
        return Err(Error::Invalid(format!(
            "no row can be made into a setting: each went wrong at some size, or is an MSCCL file's, or {unusable}"
        )));
    }
    warnings.extend(
        (readings.unusable > 0)
            .then(|| format!("Left out: {} that {unusable}.", counted(readings.unusable, "row"))),
    );
    let new = |(&subject, sizes): (&readings::Subject, _)| {
        Series::new(subject, sizes, readings.own_channels.get(&subject.shape).copied(), noise, faults)
    };
    let mut series: Vec<Series> = readings.subjects.iter().map(new).collect();
    if let Some(workload) = &options.workload {
        warnings.extend(workload.weigh(&mut series)?);
    }
    Ok(series)
}

/// Whether NCCL ran, or may have run, a kernel that `NCCL_MAX_NCHANNELS` does not govern.
fn may_escape_nchannels(row: &Row) -> bool {
    let algorithm = row.used.algorithm.as_ref().unwrap_or(&row.cell.algorithm);
    row.status == Status::Ok
        && is_tunable(row.cell.collective)
        && (row.cell.buffers == Buffers::Symmetric || algorithm.starts_with("nvls") || algorithm == AUTO)
}
