//! From rows to settings: channel limits for a job, and rules by collective, shape and size.
//!
//! `docs/tuning-reference.md` explains the method.

mod advice;
mod alike;
mod basis;
mod constraints;
mod curves;
mod evidence;
mod faults;
pub mod files;
mod limits;
mod msccl;
mod noise;
mod passed_over;
mod plugin;
mod ranges;
mod readings;
mod replace;
mod rules;
mod runs;
mod safety;
pub mod search;
mod sentences;
mod series;
mod setting;
mod site;
mod strays;
mod table;
#[cfg(test)]
mod tests;
mod warnings;
mod workload;

use std::collections::HashMap;
use std::path::PathBuf;

use collbench_core::collective::Algorithm;

pub use advice::*;
pub use constraints::Constraints;
use evidence::Evidence;
use limits::Offer;
use passed_over::{PassedOver, Review};
use ranges::Cover;
pub use runs::{add_circumstances, confirmed, for_report, recommend};
use series::Series;
use setting::Limit;
pub use site::SiteFile;
use table::Table;
pub use warnings::is_limit;
use workload::Coverage;
pub use workload::Workload;

use collbench_core::collective::names::counted;
use collbench_core::settings::{self, is_tunable};
use collbench_core::{Error, Result};
use collbench_run::{Buffers, Engine, Row, Status, Used};

/// No more settings than this are named as passed over.
const MOST_PASSED_OVER: usize = 3;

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
    pub constraints: Constraints,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            tolerance: 0.03,
            max_channels: None,
            workload: None,
            engine: None,
            msccl: Vec::new(),
            constraints: Constraints::default(),
        }
    }
}

fn from_rows(rows: &[&Row], options: &Options) -> Result<Recommendation> {
    let mut warnings = Vec::new();
    let (platform, mut rows) = basis::choose(rows, options.engine, &mut warnings)?;
    let completed = with_nccl_nodes(&rows);
    if let Some(completed) = &completed {
        rows = completed.iter().collect();
    }
    let wrong_defaults = faults::wrong_defaults(&rows);
    let mut evidence = Evidence::of(&rows, options);
    match (&wrong_defaults, evidence.series.is_empty()) {
        (Some(wrong), true) => return Err(Error::Failed(wrong.clone())),
        (Some(_), false) => {}
        (None, _) => evidence.check()?,
    }
    let weigh = |workload: &Workload| workload.weigh(&mut evidence.series);
    let coverage = options.workload.as_ref().map(weigh).transpose()?.unwrap_or_default();
    warnings.extend(evidence.warnings().into_iter().chain(coverage.warnings.iter().cloned()));

    // Settings that nothing was measured against may be far slower than the defaults.
    let advises = wrong_defaults.is_none() && (evidence.has_comparisons() || evidence.readings.has_baseline);
    let mut options = options.clone();
    options.constraints.without_limits |= !advises;
    let site_tuner = options.constraints.settings.get(settings::TUNER_PLUGIN).map(|it| it.value.clone());
    let basis = Basis {
        engine: platform.engine,
        backend: platform.backend,
        nccl_version: platform.nccl_version.map(String::from),
        shared_gpu: platform.shared_gpu,
        virtual_nodes: platform.virtual_nodes,
        caveat: platform.caveat(),
        rows: rows.len(),
        tolerance: options.tolerance,
        noise: evidence.noise,
        max_channels: options.max_channels,
        workload: options.workload.as_ref().map(|workload| workload.name.clone()),
        workload_measured: options.workload.as_ref().map(|_| coverage.measured_share),
        gpu: None,
        processor: None,
        tuner: (rows.iter().find_map(|row| row.used.tuner.clone()))
            .or(site_tuner.filter(|name| !name.eq_ignore_ascii_case("none"))),
        overlap: platform.overlap,
    };
    let mut advice = choose(basis, &rows, &evidence, &coverage, &options)?;
    advice.warnings.splice(..0, warnings);
    if !advises {
        advice.drop_rules();
        advice.gain = Gains::default();
        advice.inconclusive = wrong_defaults.is_none().then(|| evidence.doubt()).flatten();
    }
    Ok(Recommendation { wrong_defaults, ..advice })
}

fn choose(
    basis: Basis,
    rows: &[&Row],
    evidence: &Evidence,
    coverage: &Coverage,
    options: &Options,
) -> Result<Recommendation> {
    let Evidence { series, readings, .. } = evidence;
    let table = Table::new(evidence, coverage, options);
    let needs_ctas = basis.engine == Engine::Nccl && rows.iter().any(|row| may_escape_nchannels(row));
    let (limit, p2p_limit) = table.job_limits(basis.engine, needs_ctas)?;
    let limit_of = |series: &Series| if series.is_p2p() { p2p_limit.or(limit) } else { limit };
    let chosen: Vec<(&Cover, Limit)> = (series.iter().enumerate())
        .map(|(which, series)| (table.cover(which, limit_of(series)), limit_of(series)))
        .collect();
    let of_tunable = |rules_of: &dyn Fn(&Cover, Limit) -> Vec<Rule>| {
        let tunable = chosen.iter().filter(|(cover, _)| !cover.series.subject.symmetric);
        Vec::from_iter(tunable.flat_map(|&(cover, limit)| rules_of(cover, limit)))
    };
    let single_calls = rows.iter().filter(|row| row.status == Status::Ok && row.cell.aggregate == 1);
    let asked = single_calls.filter_map(|&row| Some((setting::Setting::of(row)?, row)));
    let barred = asked.filter(|&(setting, row)| evidence.faults.taints(row, setting)).collect();
    let has_wrong_data = rows.iter().any(|row| row.status == Status::Wrong);
    let review = Review { table: &table, readings, options, noise: evidence.noise, barred, has_wrong_data };
    let mut faster = Vec::from_iter(chosen.iter().filter_map(|&(cover, limit)| review.fastest(cover, limit)));
    // Beside other advice, a slight lead is not worth a sentence.
    let advises = limit.is_some() || chosen.iter().any(|(cover, _)| cover.has_rules());
    faster.retain(|it| !advises || it.lead > 1.0 + 3.0 * options.tolerance);
    faster.sort_by(|a, b| b.lead.total_cmp(&a.lead));
    faster.truncate(MOST_PASSED_OVER);

    let mut advice = Recommendation {
        format: FORMAT,
        min_nchannels: limit,
        max_nchannels: limit,
        p2p_nchannels: p2p_limit,
        needs_ctas,
        has_symmetric: series.iter().any(|series| series.subject.symmetric),
        rules: options.constraints.cut(of_tunable(&rules::rules), limit),
        own_choices: of_tunable(&|cover, limit| rules::own_choices(cover.series, limit)),
        site_choices: match basis.tuner {
            Some(_) => of_tunable(&|cover, limit| rules::site_choices(cover.series, limit)),
            None => Vec::new(),
        },
        gain: rules::overall_gains(&chosen),
        curve: table.curve(|series| limit_of(series) == limit, limit),
        shapes: table.shapes(),
        msccl: Vec::new(),
        barred: evidence.faults.list(),
        set_aside: evidence.strays.iter().map(|stray| stray.describe()).collect(),
        passed_over: passed_over(&table, &faster, limit),
        inconclusive: None,
        wrong_defaults: None,
        warnings: about_choice(
            rows,
            &Offer { limit, covers: chosen.iter().map(|&(cover, _)| cover).collect() },
        ),
        confirmation: None,
        basis,
    };
    if advice.keeps_defaults() {
        let unproven =
            "something measured faster than the defaults, and needs more rows before it can be advised";
        advice.inconclusive =
            faster.iter().any(|it| it.needs_rows).then(|| unproven.into()).or_else(|| evidence.doubt());
    }
    Ok(advice)
}

/// The faster settings, and then any limit that would have been chosen if it were safe.
fn passed_over(table: &Table, faster: &[PassedOver], chosen: Limit) -> Vec<String> {
    let is_new = |limit: u32| Some(limit) != chosen && faster.iter().all(|it| it.limit != Some(limit));
    let favourite = table.unsafe_favourite().filter(|&(limit, _)| is_new(limit));
    let favourite = favourite.map(|(limit, obstacle)| passed_over::unsafe_limit(limit, &obstacle));
    faster.iter().map(|it| it.sentence.clone()).chain(favourite).collect()
}

fn about_choice(rows: &[&Row], offer: &Offer) -> Vec<String> {
    let lost = Vec::from_iter(rows.iter().filter(|row| faults::is_lost_baseline(row)));
    let lost = lost.first().map(|first| {
        format!("The defaults gave no time in {} ({}).", counted(lost.len(), "cell"), faults::describe(first))
    });
    let gaps = Some(offer.gaps()).filter(|&gaps| gaps > 0);
    let gaps =
        gaps.map(|gaps| format!("At {}, nothing was measured under these limits.", counted(gaps, "size")));
    let assumed = offer.assumed_channels().filter(|&channels| channels > 1).map(|channels| {
        format!("The rules use {channels} channels. The rows do not say whether the defaults build as many, which `collbench sweep` records.")
    });
    [lost, gaps, assumed].into_iter().flatten().collect()
}

/// Copies of the rows that all have NCCL's count of nodes, if that is not the count of hosts. Rows that did not run
/// lack it, and so do some of older releases.
fn with_nccl_nodes(rows: &[&Row]) -> Option<Vec<Row>> {
    let hosts = |row: &Row| (row.cell.ranks, row.cell.nodes);
    let differing =
        |row: &&Row| Some((hosts(row), row.used.nccl_nodes.filter(|&nodes| nodes != row.cell.nodes)?));
    let counts: HashMap<_, _> = rows.iter().filter_map(differing).collect();
    let complete = |&row: &&Row| {
        let nccl_nodes = row.used.nccl_nodes.or(counts.get(&hosts(row)).copied());
        Row { used: Used { nccl_nodes, ..row.used.clone() }, ..row.clone() }
    };
    (!counts.is_empty()).then(|| rows.iter().map(complete).collect())
}

/// Whether NCCL ran, or may have run, a kernel that `NCCL_MAX_NCHANNELS` does not govern.
fn may_escape_nchannels(row: &Row) -> bool {
    let algorithm = row.used.algorithm.as_ref().unwrap_or(&row.cell.algorithm);
    row.status == Status::Ok
        && is_tunable(row.cell.collective)
        && (row.cell.buffers == Buffers::Symmetric
            || algorithm.built_in().is_some_and(|it| Algorithm::NCCL_ONLY.contains(&it))
            || algorithm.is_auto())
}
