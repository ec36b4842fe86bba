//! Chooses the limits, and the rules under them, from the evidence.

mod limits;
mod passed_over;
mod plans;
mod ranges;
mod risks;
mod rules;
mod safety;

use collbench_core::Result;
use collbench_core::collective::names::counted;
use collbench_core::collective::{Algorithm, size};
use collbench_core::settings::is_tunable;
use collbench_run::{Buffers, Engine, Row, Status};

use super::evidence::{Evidence, Series, describe_fault, is_lost_baseline};
use super::setting::{Limit, algorithm_run};
use super::workload::Coverage;
use super::{AdvisedRule, Basis, FORMAT, Options, Recommendation};
use limits::LimitPlan;
use passed_over::{PassedOver, fastest_passed_over};
use plans::AllPlans;
use ranges::Partition;
use rules::{overall_gains, own_choices, rules_of, site_choices};
pub use safety::HIDDEN_LOSS;

/// No more settings than this are named as passed over.
const MOST_PASSED_OVER: usize = 3;

pub fn choose(
    basis: Basis,
    evidence: &Evidence,
    coverage: &Coverage,
    options: &Options,
) -> Result<Recommendation> {
    let Evidence { rows, series, .. } = evidence;
    let all_plans = AllPlans::new(evidence, coverage, options);
    let needs_ctas = basis.engine == Engine::Nccl && rows.iter().any(|row| may_escape_nchannels(row));
    let (limit, p2p_limit) = all_plans.job_limits(basis.engine, needs_ctas)?;
    let limit_of = |series: &Series| if series.is_p2p() { p2p_limit.or(limit) } else { limit };
    let chosen: Vec<(&Partition, Limit)> = (series.iter().enumerate())
        .map(|(which, series)| (all_plans.partition(which, limit_of(series)), limit_of(series)))
        .collect();
    let of_tunable = |rules_of: &dyn Fn(&Partition, Limit) -> Vec<AdvisedRule>| {
        let tunable = chosen.iter().filter(|(partition, _)| !partition.series.subject.symmetric);
        Vec::from_iter(tunable.flat_map(|&(partition, limit)| rules_of(partition, limit)))
    };
    let faster = faster_settings(&all_plans, &chosen, limit);
    let plan = LimitPlan { limit, partitions: chosen.iter().map(|&(partition, _)| partition).collect() };
    let mut advice = Recommendation {
        format: FORMAT,
        min_nchannels: limit,
        max_nchannels: limit,
        p2p_nchannels: p2p_limit,
        needs_ctas,
        has_symmetric: series.iter().any(|series| series.subject.symmetric),
        rules: options.constraints.cut(of_tunable(&rules_of), limit),
        own_choices: of_tunable(&|partition, limit| own_choices(partition.series, limit)),
        site_choices: match basis.tuner {
            Some(_) => of_tunable(&|partition, limit| site_choices(partition.series, limit)),
            None => Vec::new(),
        },
        gain: overall_gains(&chosen),
        curve: all_plans.curve(|series| limit_of(series) == limit, limit),
        shapes: all_plans.shapes(),
        msccl: Vec::new(),
        barred: evidence.barred.list(),
        set_aside: evidence.outliers.iter().map(|outlier| outlier.describe()).collect(),
        passed_over: not_advised(&all_plans, &faster, limit),
        inconclusive: None,
        wrong_defaults: None,
        warnings: about_choice(rows, &plan, options.tolerance),
        confirmation: None,
        basis,
        env: Default::default(),
        env_gain: None,
        buffers: Vec::new(),
        call_gains: Vec::new(),
        saving: None,
    };
    if advice.keeps_defaults() {
        let unproven =
            "something measured faster than the defaults, and needs more rows before it can be advised";
        let unproven = faster.iter().any(|it| it.needs_rows).then(|| unproven.into());
        advice.inconclusive = unproven.or_else(|| evidence.why_inconclusive());
    }
    Ok(advice)
}

/// Those with the greatest leads over the advice.
fn faster_settings(all_plans: &AllPlans, chosen: &[(&Partition, Limit)], limit: Limit) -> Vec<PassedOver> {
    let mut faster = Vec::from_iter(
        chosen.iter().filter_map(|&(partition, limit)| fastest_passed_over(all_plans, partition, limit)),
    );
    // Beside other advice, a slight lead is not worth a sentence.
    let advises = limit.is_some() || chosen.iter().any(|(partition, _)| partition.has_rules());
    faster.retain(|it| !advises || it.lead > 1.0 + 3.0 * all_plans.options.tolerance);
    faster.sort_by(|a, b| b.lead.total_cmp(&a.lead));
    faster.truncate(MOST_PASSED_OVER);
    faster
}

/// The faster settings, and then any limit that would have been chosen if it were safe.
fn not_advised(all_plans: &AllPlans, faster: &[PassedOver], chosen: Limit) -> Vec<String> {
    let is_new = |limit: u32| Some(limit) != chosen && faster.iter().all(|it| it.limit != Some(limit));
    let limit = all_plans.best_unsafe_limit().filter(|&(limit, _)| is_new(limit));
    let limit =
        limit.map(|(limit, why)| format!("A limit of {} is not advised: {why}.", counted(limit, "channel")));
    faster.iter().map(|it| it.sentence.clone()).chain(limit).collect()
}

fn about_choice(rows: &[&Row], plan: &LimitPlan, tolerance: f64) -> Vec<String> {
    let lost = Vec::from_iter(rows.iter().filter(|row| is_lost_baseline(row)));
    let lost = lost.first().map(|first| {
        format!("The defaults gave no time in {} ({}).", counted(lost.len(), "cell"), describe_fault(first))
    });
    let gaps = Some(plan.gaps()).filter(|&gaps| gaps > 0);
    let gaps =
        gaps.map(|gaps| format!("At {}, nothing was measured under these limits.", counted(gaps, "size")));
    let assumed = plan.assumed_channels().filter(|&channels| channels > 1).map(|channels| {
        format!("The rules use {channels} channels. The rows do not say whether the defaults build as many, which `collbench sweep` records.")
    });
    let in_doubt = plan.partitions.iter().filter_map(|partition| gain_in_doubt(partition, tolerance));
    [lost, gaps, assumed].into_iter().flatten().chain(in_doubt).collect()
}

/// Names the sizes at which much of a measured gain is left out of the stated one.
fn gain_in_doubt(partition: &Partition, tolerance: f64) -> Option<String> {
    let (series, baseline) = (partition.series, partition.series.baseline()?);
    let left_out = |at: usize| {
        let (advised, default) = (partition.point(at)?, baseline.points[at].filter(|it| !it.is_bridged)?);
        Some(advised.doubt_against(default).min(default.time.over(advised.time).log))
    };
    let sizes = series.sent().filter(|&at| left_out(at) > Some(2.0 * tolerance));
    let sizes = Vec::from_iter(sizes.map(|at| size::format(series.sizes[at]))).join(" and ");
    (!sizes.is_empty()).then(|| {
        format!(
            "The gain for {} at {sizes} is not counted in full, since the other rows do not bear it out. Sweep that \
             again, and give `tune` both runs.",
            series.subject
        )
    })
}

/// Whether NCCL ran, or may have run, a kernel that `NCCL_MAX_NCHANNELS` does not govern.
fn may_escape_nchannels(row: &Row) -> bool {
    let algorithm = algorithm_run(row);
    let may_be_nvls =
        algorithm.is_auto() || algorithm.built_in().is_some_and(|it| Algorithm::NCCL_ONLY.contains(&it));
    row.status == Status::Ok
        && is_tunable(row.cell.collective)
        && (row.cell.buffers == Buffers::Symmetric || may_be_nvls)
}
