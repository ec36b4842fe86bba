//! Chooses a channel limit: of those that keep up with the fastest, the one with the fewest rules and then
//! the fewest channels.

use super::ranges::Partition;
use crate::statistics::{Estimate, Margin};
use crate::tune::CurvePoint;
use crate::tune::evidence::{Curve, Series};
use crate::tune::setting::Limit;

/// The standard errors by which a limit must be behind another to lose to it.
const Z_LIMIT: f64 = 2.2;

/// Some series, each run in the best way under one limit.
pub struct LimitPlan<'a> {
    pub limit: Limit,
    pub partitions: Vec<&'a Partition<'a>>,
}

/// `plans` are for the same series. `None` if none is within the budget.
pub fn choose_limit<'a>(
    plans: &'a [LimitPlan<'a>],
    budget: Option<u32>,
    tolerance: f64,
) -> Option<&'a LimitPlan<'a>> {
    let is_affordable = |plan: &&LimitPlan| plan.is_within(budget);
    // A limit reaches every size, so one that some sizes were not measured under is a last resort.
    let fewest_gaps = plans.iter().filter(is_affordable).map(LimitPlan::gaps).min()?;
    let plans: Vec<&LimitPlan> =
        plans.iter().filter(is_affordable).filter(|plan| plan.gaps() == fewest_gaps).collect();
    let fastest = plans.iter().copied().reduce(|best, next| {
        if next.over(best).is_some_and(|ratio| ratio.log < 0.0) { next } else { best }
    })?;
    let margin = Margin::new(tolerance, Z_LIMIT).among(plans.len() as f64);
    let mut good: Vec<&LimitPlan> =
        plans.iter().copied().filter(|plan| plan.keeps_up_with(fastest, margin)).collect();
    let best: Vec<Best> =
        fastest.partitions.iter().map(|partition| Best::of(partition.series, &plans)).collect();
    if !fastest.has_workload() && good.iter().any(|plan| plan.stays_near(&best, margin)) {
        good.retain(|plan| plan.stays_near(&best, margin));
    }
    // A limit that builds a rule's channels is surer than defaults that may or may not have them.
    if good.len() > 1 {
        good.retain(|plan| plan.assumed_channels().is_none());
    }
    // A rule that luck has added under one limit, or hidden under another, must not cost channels.
    let fewest_rules = good.iter().map(|plan| plan.rules()).min()?;
    good.sort_by_key(|plan| (plan.channels(), plan.rules(), plan.limit));
    good.into_iter().find(|plan| {
        let sure_rules = || {
            plan.partitions.iter().map(|partition| partition.sure_rules(plan.limit, tolerance)).sum::<usize>()
        };
        plan.rules() == fewest_rules || sure_rules() <= fewest_rules
    })
}

/// A series' best time at each size under any plan, and how many settings it is the best of.
struct Best {
    times: Vec<Option<Estimate>>,
    candidates: usize,
}

impl Best {
    fn of(series: &Series, plans: &[&LimitPlan]) -> Self {
        let is_offered = |curve: &&Curve| plans.iter().any(|plan| series.allows(curve.setting, plan.limit));
        let candidates: Vec<&Curve> = series.curves.iter().filter(is_offered).collect();
        let best = |at| candidates.iter().filter_map(|curve| curve.time(at)).min_by(Estimate::total_cmp);
        Self { times: (0..series.sizes.len()).map(best).collect(), candidates: candidates.len() }
    }
}

fn falls_behind(partition: &Partition, other: impl Fn(usize) -> Option<Estimate>, margin: Margin) -> bool {
    margin.is_exceeded_along(
        (0..partition.curves.len()).filter_map(|at| Some(partition.time(at)?.over(other(at)?))),
    )
}

/// One time over another, across series: of the workload's totals, or else the geometric mean over sizes.
/// `times` gives both for a series' position and a size's.
pub fn overall_ratio<'a>(
    series: impl IntoIterator<Item = &'a Series>,
    times: impl Fn(usize, usize) -> Option<(Estimate, Estimate)>,
) -> Option<Estimate> {
    let (mut pairs, mut has_workload) = (Vec::new(), false);
    for (which, series) in series.into_iter().enumerate() {
        has_workload = series.calls.is_some();
        let weights = series.weights().iter().enumerate();
        pairs.extend(weights.filter_map(|(at, &weight)| times(which, at).map(|(a, b)| (weight, a, b))));
    }
    Estimate::ratio(pairs, has_workload)
}

impl LimitPlan<'_> {
    /// The most channels that it takes. For the engine's own count, that may be unknown.
    fn channels(&self) -> Option<u32> {
        self.limit.or_else(|| {
            self.partitions
                .iter()
                .map(|partition| partition.series.own_channels.values().copied().max())
                .max()?
        })
    }

    pub fn is_within(&self, budget: Option<u32>) -> bool {
        budget.is_none_or(|budget| self.channels().is_some_and(|used| used <= budget))
    }

    /// The most channels that its rules name, where the defaults were not seen to have them.
    pub fn assumed_channels(&self) -> Option<u32> {
        let of_cover = |partition: &&Partition| {
            let settings = partition.ranges.iter().map(|range| range.curve.setting);
            settings
                .filter(|&setting| partition.series.assumes_channels(setting))
                .map(|it| it.channels)
                .max()?
        };
        self.partitions.iter().filter(|_| self.limit.is_none()).filter_map(of_cover).max()
    }

    /// The sizes that count and that it has no time for.
    pub fn gaps(&self) -> usize {
        let is_gap = |partition: &Partition, at: usize| {
            partition.curves[at].is_none() && partition.series.has_time(at)
        };
        self.partitions
            .iter()
            .map(|partition| partition.series.sent().filter(|&at| is_gap(partition, at)).count())
            .sum()
    }

    fn rules(&self) -> usize {
        self.partitions.iter().map(|partition| partition.rules).sum()
    }

    fn has_workload(&self) -> bool {
        self.partitions.iter().any(|partition| partition.series.calls.is_some())
    }

    fn over(&self, other: &Self) -> Option<Estimate> {
        let times = |which: usize, at| self.partitions[which].time(at).zip(other.partitions[which].time(at));
        overall_ratio(self.partitions.iter().map(|partition| partition.series), times)
    }

    /// Whether no more than the tolerance and noise set it behind another.
    pub fn will_do_for(&self, other: &Self, tolerance: f64) -> bool {
        self.keeps_up_with(other, Margin::new(tolerance, Z_LIMIT))
    }

    fn keeps_up_with(&self, other: &Self, margin: Margin) -> bool {
        if self.has_workload() {
            return !self.over(other).is_some_and(|ratio| margin.is_exceeded_by(ratio));
        }
        let margin = margin.among(self.partitions.len() as f64);
        let mut both = self.partitions.iter().zip(&other.partitions);
        both.all(|(partition, other)| !falls_behind(partition, |at| other.time(at), margin))
    }

    /// Whether no setting clearly beats it anywhere. The fastest plan may itself be nearly the tolerance behind
    /// the best, so keeping up with that one is not enough.
    fn stays_near(&self, best: &[Best], margin: Margin) -> bool {
        self.partitions.iter().zip(best).all(|(partition, best)| {
            // The best of many is lucky at every size, so here sizes are not taken together.
            let margin = margin.among((best.candidates * best.times.len() * self.partitions.len()) as f64);
            let mut ratios =
                best.times.iter().enumerate().filter_map(|(at, &best)| Some(partition.time(at)?.over(best?)));
            !ratios.any(|ratio| margin.is_exceeded_by(ratio))
        })
    }

    pub fn curve_point(&self) -> CurvePoint {
        let own: Vec<_> = self.partitions.iter().map(|partition| partition.series.own(self.limit)).collect();
        CurvePoint {
            channels: self.limit,
            limits_time_us: self.time_us(|which, at| own[which]?.time(at)),
            rules_time_us: self.time_us(|which, at| self.partitions[which].time(at)),
            rules: self.rules(),
        }
    }

    fn time_us(&self, time: impl Fn(usize, usize) -> Option<Estimate>) -> Option<f64> {
        let mut parts = Vec::new();
        for (which, partition) in self.partitions.iter().enumerate() {
            for at in partition.series.sent().filter(|&at| partition.series.has_time(at)) {
                parts.push((partition.series.weights()[at], time(which, at)?));
            }
        }
        let mean = Estimate::weighted(parts.iter().copied())?;
        let total = || parts.iter().map(|(calls, time)| calls * time.value()).sum();
        Some(if self.has_workload() { total() } else { mean.value() })
    }
}
