//! Every series under every limit, from which the job's limits and each shape's are chosen.

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::{Error, Result};
use collbench_run::Engine;

use super::limits::{LimitPlan, choose_limit};
use super::ranges::Partition;
use super::safety::{Obstacle, obstacle};
use crate::tune::calls::{Shape, Subject};
use crate::tune::evidence::{Evidence, Series};
use crate::tune::setting::Limit;
use crate::tune::workload::Coverage;
use crate::tune::{CurvePoint, Options, ShapeAdvice};

pub struct AllPlans<'a> {
    pub evidence: &'a Evidence<'a>,
    pub options: &'a Options,
    partitions: BTreeMap<Limit, Vec<Partition<'a>>>,
    coverage: &'a Coverage,
    /// Without a workload, a call whose time under a limit has nothing to be set against.
    without_baseline: Option<(Subject, u64)>,
}

impl<'a> AllPlans<'a> {
    pub fn new(evidence: &'a Evidence, coverage: &'a Coverage, options: &'a Options) -> Self {
        let (series, limits) = (&evidence.series[..], &evidence.measurements.limits);
        let without_baseline = evidence.call_without_baseline().filter(|_| options.workload.is_none());
        let under =
            |limit| series.iter().map(|series| Partition::new(series, limit, options.tolerance)).collect();
        let partitions = BTreeSet::from_iter(limits.iter().copied().chain([None]));
        let mut partitions = partitions.into_iter().map(|limit| (limit, under(limit))).collect();
        (0..series.len()).for_each(|which| drop_lucky_rules(&mut partitions, which, options.tolerance));
        Self { evidence, options, partitions, coverage, without_baseline }
    }

    pub fn partition(&self, series: usize, limit: Limit) -> &Partition<'a> {
        &self.partitions[&limit][series]
    }

    /// Time against channels, over the series that are `wanted`.
    pub fn curve(&self, wanted: impl Fn(&Series) -> bool, chosen: Limit) -> Vec<CurvePoint> {
        let has_unlimited = self.evidence.measurements.limits.contains(&None);
        let is_shown = |plan: &&LimitPlan| plan.limit.is_some() || has_unlimited || chosen.is_none();
        self.plans(wanted).iter().filter(is_shown).map(LimitPlan::curve_point).collect()
    }

    /// A plan for each limit, over the series that are `wanted`.
    fn plans<'s>(&'s self, wanted: impl Fn(&Series) -> bool) -> Vec<LimitPlan<'s>> {
        let plan = |(&limit, partitions): (_, &'s Vec<Partition>)| LimitPlan {
            limit,
            partitions: partitions.iter().filter(|partition| wanted(partition.series)).collect(),
        };
        self.partitions.iter().map(plan).collect()
    }

    /// The job's limit, and that of its sends and receives if they were measured.
    ///
    /// NCCL lets the two differ, unless the `CTAS` variables are needed, which cap every kernel.
    pub fn job_limits(&self, engine: Engine, needs_ctas: bool) -> Result<(Limit, Limit)> {
        let joint = self.limit_among(self.plans(|_| true), None)?;
        if engine == Engine::Native || !self.sent().any(Series::is_p2p) {
            return Ok((joint, None));
        }
        if needs_ctas || self.sent().all(Series::is_p2p) {
            return Ok((joint, joint));
        }
        let limit = self.limit_among(self.plans(|series| !series.is_p2p()), None)?;
        // Once the job has a limit, sends and receives no longer have their default.
        let is_possible = |plan: &LimitPlan| plan.gaps() == 0 && (plan.limit.is_some() || limit.is_none());
        let plans =
            Vec::from_iter(self.safe(self.plans(Series::is_p2p), None).into_iter().filter(is_possible));
        let Some(p2p_limit) = self.best_of(&plans) else { return Ok((joint, joint)) };
        // They get a limit of their own only if the job's would slow them.
        let plan = |limit| plans.iter().find(|plan| plan.limit == limit);
        let shares_limit = plan(limit).zip(plan(p2p_limit)).is_some_and(|(shared, own)| {
            shared.is_within(self.options.max_channels) && shared.will_do_for(own, self.options.tolerance)
        });
        Ok((limit, if shares_limit { limit } else { p2p_limit }))
    }

    pub fn shapes(&self) -> Vec<ShapeAdvice> {
        let shapes = BTreeSet::from_iter(self.sent().map(|series| series.subject.shape));
        let advise = |shape: Shape| {
            let is_of_shape = |series: &Series| series.subject.shape == shape;
            let limit = self.limit_among(self.plans(is_of_shape), Some(shape.ranks)).ok()?;
            let curve = self.curve(is_of_shape, limit);
            Some(ShapeAdvice { shape, min_nchannels: limit, max_nchannels: limit, curve })
        };
        shapes.into_iter().filter_map(advise).collect()
    }

    /// The lowest limit that allows this many channels, and what keeps the job from having it.
    pub fn obstacle_to(&self, channels: u32) -> Option<(u32, Obstacle)> {
        let plans = self.plans(|_| true);
        let plan = plans.iter().find(|plan| plan.limit >= Some(channels))?;
        let obstacle = self.obstacle(plan, None).filter(|_| !self.accepts_losses(&plans))?;
        Some((plan.limit?, obstacle))
    }

    /// The limit that the measured sizes alone would give, if it is not safe.
    pub fn best_unsafe_limit(&self) -> Option<(u32, Obstacle)> {
        self.obstacle_to(self.best_of(&self.plans(|_| true))??)
    }

    fn sent(&self) -> impl Iterator<Item = &Series> {
        self.evidence.series.iter().filter(|series| series.is_sent())
    }

    /// `ranks` is the size of the one communicator that would get the limit.
    fn limit_among(&self, plans: Vec<LimitPlan>, ranks: Option<u32>) -> Result<Limit> {
        self.best_of(&self.safe(plans, ranks)).ok_or_else(|| {
            let budget = self.options.max_channels.unwrap_or_default();
            Error::invalid("--max-channels", format!("no limit of {budget} or fewer channels was measured"))
        })
    }

    fn best_of(&self, plans: &[LimitPlan]) -> Option<Limit> {
        if self.options.constraints.without_limits {
            return Some(None);
        }
        choose_limit(plans, self.options.max_channels, self.options.tolerance).map(|plan| plan.limit)
    }

    fn safe<'b>(&self, mut plans: Vec<LimitPlan<'b>>, ranks: Option<u32>) -> Vec<LimitPlan<'b>> {
        if !self.accepts_losses(&plans) {
            plans.retain(|plan| self.obstacle(plan, ranks).is_none());
        }
        plans
    }

    fn obstacle(&self, plan: &LimitPlan, ranks: Option<u32>) -> Option<Obstacle> {
        let calls = self.coverage.at_risk(ranks).map(|calls| Obstacle::UnmeasuredCalls(calls.into()));
        let call = self.without_baseline.filter(|(it, _)| ranks.is_none_or(|ranks| ranks == it.shape.ranks));
        let no_baseline = call.map(|(subject, bytes)| Obstacle::NoBaseline { subject, bytes });
        obstacle(plan, self.options.tolerance, calls.or(no_baseline))
    }

    /// A budget that the defaults exceed asks for a limit, whatever that costs.
    fn accepts_losses(&self, plans: &[LimitPlan]) -> bool {
        !plans.iter().any(|plan| plan.limit.is_none() && plan.is_within(self.options.max_channels))
    }
}

/// Rules that are near the noise, and that most limits do without, come from luck.
fn drop_lucky_rules(by_limit: &mut BTreeMap<Limit, Vec<Partition>>, series: usize, tolerance: f64) {
    let timed = by_limit.values().map(|all| &all[series]).filter(|it| !it.ranges.is_empty());
    let (without, with): (Vec<_>, Vec<_>) = timed.partition(|it| !it.has_rules());
    if without.len() > with.len() {
        for (&limit, all) in by_limit.iter_mut().filter(|(_, all)| all[series].has_rules()) {
            let sure = Partition::with_sure_rules(all[series].series, limit, tolerance);
            if !sure.has_rules() {
                all[series] = sure;
            }
        }
    }
}
