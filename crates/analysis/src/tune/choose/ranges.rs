//! Cuts a series' sizes into the fewest ranges that one setting each can serve.
//!
//! A setting *holds* over a range unless a candidate beats it, by more than the tolerance and beyond the noise, at
//! one size or on average over a run of sizes. Runs matter because they show what noise hides at any one size.

use std::collections::VecDeque;
use std::ops::Range;

use super::risks::may_lose;
use crate::statistics::{Estimate, Margin, Sums, window_lengths};
use crate::tune::evidence::{Curve, Point, Series};
use crate::tune::setting::Limit;

/// The standard errors by which a candidate must win: to end a range, to overrule the engine, and to earn more
/// channels. The second is higher because a rule is the best of many, and so has been lucky.
pub const Z_RANGE: f64 = 2.2;
pub const Z_RULE: f64 = 2.75;
const Z_CHANNELS: f64 = 2.0;
/// Those by which a rule may seem to lose at an end of its range, or without a row that is in doubt.
pub const Z_IN_DOUBT: f64 = 1.0;
/// A rule is sure if it would still be made with this many more.
const Z_SURE: f64 = 3.0;

/// A setting, and the positions of the sizes that it serves.
#[derive(Clone)]
pub struct SizeRange<'a> {
    pub curve: &'a Curve,
    pub sizes: Range<usize>,
}

/// The best way to run a series under one limit. Sizes that nothing was measured at are in no range.
pub struct Partition<'a> {
    pub series: &'a Series,
    pub ranges: Vec<SizeRange<'a>>,
    /// For each size, the curve of its range.
    pub curves: Vec<Option<&'a Curve>>,
    pub rules: usize,
}

/// A curve that may be chosen.
struct Eligible<'a> {
    curve: &'a Curve,
    /// For each size, the earliest start of a range that ends there and over which it holds.
    holds_from: Vec<usize>,
    /// Running sums of its weighted times.
    costs: Vec<f64>,
}

impl<'a> Partition<'a> {
    pub fn new(series: &'a Series, limit: Limit, tolerance: f64) -> Self {
        Self::with_extra_margin(series, limit, tolerance, 0.0)
    }

    /// With only the rules that are far beyond the noise.
    pub fn with_sure_rules(series: &'a Series, limit: Limit, tolerance: f64) -> Self {
        Self::with_extra_margin(series, limit, tolerance, Z_SURE)
    }

    fn with_extra_margin(series: &'a Series, limit: Limit, tolerance: f64, extra_z: f64) -> Self {
        let ranges = ranges(series, limit, tolerance, extra_z);
        let mut curves = vec![None; series.sizes.len()];
        ranges.iter().for_each(|range| curves[range.sizes.clone()].fill(Some(range.curve)));
        let rules = rules_that_matter(series, &ranges, tolerance);
        Self { series, ranges, curves, rules }
    }

    /// How many of its rules are far beyond the noise.
    pub fn sure_rules(&self, limit: Limit, tolerance: f64) -> usize {
        Self::with_sure_rules(self.series, limit, tolerance).rules.min(self.rules)
    }

    pub fn has_rules(&self) -> bool {
        self.ranges.iter().any(|range| range.curve.setting.pair.is_some())
    }

    pub fn time(&self, at: usize) -> Option<Estimate> {
        self.curves[at]?.time(at)
    }

    pub fn point(&self, at: usize) -> Option<Point> {
        self.curves[at]?.points[at]
    }
}

/// `extra_z` is added to the standard errors by which a candidate must win.
fn ranges(series: &Series, limit: Limit, tolerance: f64, extra_z: f64) -> Vec<SizeRange<'_>> {
    let candidates = candidates(series, limit, tolerance, Z_RANGE + extra_z);
    let mut ranges: Vec<SizeRange> = Vec::new();
    for (fastest, sizes) in fewest_ranges(&candidates, series.sizes.len()) {
        let own = own_choice(&candidates, fastest, &sizes, Margin::new(0.0, Z_RULE + extra_z));
        let curve = own.unwrap_or_else(|| leanest(&candidates, fastest, &sizes, tolerance)).curve;
        for range in without_losing_ends(SizeRange { curve, sizes }, series.own(limit), tolerance) {
            match ranges.last_mut() {
                Some(last)
                    if last.curve.setting == range.curve.setting && last.sizes.end == range.sizes.start =>
                {
                    last.sizes.end = range.sizes.end;
                }
                _ => ranges.push(range),
            }
        }
    }
    ranges
}

/// Leaves to the engine the sizes at a range's ends that measured slower. There a loss is no noise, but the far side of
/// a crossover.
fn without_losing_ends<'a>(
    range: SizeRange<'a>,
    own: Option<&'a Curve>,
    tolerance: f64,
) -> Vec<SizeRange<'a>> {
    let (SizeRange { curve, sizes }, Some(own)) = (range.clone(), own) else { return vec![range] };
    let keeps_up = |&at: &usize| {
        let ratio = curve.points[at].zip(own.points[at]).map(|(point, own)| point.at_worst_over(own));
        !ratio.is_some_and(|ratio| Margin::new(tolerance, Z_IN_DOUBT).is_exceeded_by(ratio))
    };
    let start = sizes.clone().find(keeps_up).unwrap_or(sizes.end);
    let end = sizes.clone().rfind(keeps_up).map_or(start, |last| last + 1);
    let parts = [(own, sizes.start..start), (curve, start..end), (own, end..sizes.end)];
    parts
        .into_iter()
        .filter(|(_, sizes)| !sizes.is_empty())
        .map(|(curve, sizes)| SizeRange { curve, sizes })
        .collect()
}

/// Under a workload, a rule matters only if the job spends more than the tolerance of its time there.
fn rules_that_matter(series: &Series, ranges: &[SizeRange], tolerance: f64) -> usize {
    let rules = ranges.iter().filter(|range| range.curve.setting.pair.is_some());
    let Some(calls) = &series.calls else { return rules.count() };
    let spent = |range: &SizeRange| -> f64 {
        range.sizes.clone().filter_map(|at| Some(calls[at] * range.curve.time(at)?.value())).sum()
    };
    let total: f64 = ranges.iter().map(spent).sum();
    rules.filter(|range| spent(range) > tolerance * total).count()
}

fn candidates<'a>(series: &'a Series, limit: Limit, tolerance: f64, z: f64) -> Vec<Eligible<'a>> {
    let curves = Vec::from_iter(series.curves.iter().filter(|curve| series.allows(curve.setting, limit)));
    let (count, margin) = (series.sizes.len(), Margin::new(tolerance, z));
    let time = |curve: &Curve, at| curve.time(at).filter(|_| !may_lose(series, curve, limit, at, tolerance));
    let emphasis = emphasis(series, &curves);
    let candidate = |curve: &'a Curve| {
        let mut costs = vec![0.0];
        (0..count).for_each(|at| {
            costs.push(costs[at] + curve.time(at).map_or(0.0, |time| time.log * emphasis[at]))
        });
        let holds_from = (0..count).map(|at| if time(curve, at).is_some() { 0 } else { at + 1 }).collect();
        Eligible { curve, holds_from, costs }
    };
    let mut candidates: Vec<Eligible> = curves.iter().copied().map(candidate).collect();
    let sums: Vec<Sums> =
        curves.iter().map(|curve| Sums::new((0..count).map(|at| time(curve, at)))).collect();
    let mut means = Vec::new();
    for length in window_lengths(count) {
        let margin = margin.among(count as f64 / length as f64);
        for first in 0..=count - length {
            means.clear();
            means.extend(
                sums.iter().enumerate().filter_map(|(which, sums)| Some((which, sums.mean(first, length)?))),
            );
            let Some(&(_, best)) = means.iter().min_by(|a, b| a.1.total_cmp(&b.1)) else { continue };
            for &(which, _) in means.iter().filter(|(_, mean)| margin.is_exceeded_by(mean.over(best))) {
                let from = &mut candidates[which].holds_from[first + length - 1];
                *from = (first + 1).max(*from);
            }
        }
    }
    for candidate in &mut candidates {
        (1..count).for_each(|at| {
            candidate.holds_from[at] = candidate.holds_from[at].max(candidate.holds_from[at - 1])
        });
    }
    candidates
}

/// What each size counts for in a choice between settings that all hold: its span, and its share of the
/// workload's time.
fn emphasis(series: &Series, curves: &[&Curve]) -> Vec<f64> {
    let spent = |at: usize| {
        let time_us = curves.iter().filter_map(|curve| curve.time(at)).map(Estimate::value).reduce(f64::min);
        series.calls.as_ref().map_or(0.0, |calls| calls[at] * time_us.unwrap_or(0.0))
    };
    let total = (0..series.sizes.len()).map(spent).sum::<f64>().max(f64::MIN_POSITIVE);
    series.spans.iter().enumerate().map(|(at, span)| span + spent(at) / total).collect()
}

/// The fewest ranges, and of those the fastest, by dynamic programming.
fn fewest_ranges<'a, 'b>(
    candidates: &'b [Eligible<'a>],
    count: usize,
) -> Vec<(&'b Eligible<'a>, Range<usize>)> {
    /// The number of ranges, and then their cost.
    type Score = (usize, f64);
    let mut scores: Vec<Score> = vec![(0, 0.0)];
    let mut last_ranges = Vec::new();
    // For each candidate, the starts that can still be the best for some end, best first.
    let mut starts: Vec<VecDeque<(usize, Score)>> = vec![VecDeque::new(); candidates.len()];
    for at in 0..count {
        let mut best: Option<(Score, &Eligible, usize)> = None;
        for (candidate, starts) in candidates.iter().zip(&mut starts) {
            let opening = (scores[at].0 + 1, scores[at].1 - candidate.costs[at]);
            while starts.back().is_some_and(|&(_, score)| score > opening) {
                starts.pop_back();
            }
            starts.push_back((at, opening));
            while starts.front().is_some_and(|&(start, _)| start < candidate.holds_from[at]) {
                starts.pop_front();
            }
            if let Some(&(start, (ranges, cost))) = starts.front() {
                let score = (ranges, cost + candidate.costs[at + 1]);
                if best.is_none_or(|(best, ..)| score < best) {
                    best = Some((score, candidate, start));
                }
            }
        }
        scores.push(best.map_or(scores[at], |(score, ..)| score));
        last_ranges.push(best.map(|(_, candidate, start)| (candidate, start..at + 1)));
    }
    let (mut ranges, mut end) = (Vec::new(), count);
    while end > 0 {
        let last = last_ranges[end - 1].take();
        end = last.as_ref().map_or(end - 1, |(_, sizes)| sizes.start);
        ranges.extend(last);
    }
    ranges.reverse();
    ranges
}

/// The engine's own choice, if it holds over a range or only noise sets it apart from the fastest.
fn own_choice<'a, 'b>(
    candidates: &'b [Eligible<'a>],
    fastest: &Eligible,
    sizes: &Range<usize>,
    noise: Margin,
) -> Option<&'b Eligible<'a>> {
    let own = candidates.iter().find(|candidate| candidate.curve.setting.pair.is_none());
    own.filter(|own| own.holds_over(sizes) || own.keeps_up_with(fastest, sizes, noise))
}

/// Of the settings that will do for a range, the one with the fewest channels.
fn leanest<'a, 'b>(
    candidates: &'b [Eligible<'a>],
    fastest: &'b Eligible<'a>,
    sizes: &Range<usize>,
    tolerance: f64,
) -> &'b Eligible<'a> {
    let margin = Margin::new(tolerance, Z_CHANNELS);
    let channels = |candidate: &Eligible| candidate.curve.setting.channels.unwrap_or(u32::MAX);
    let will_do =
        candidates.iter().filter(|each| each.holds_over(sizes) && each.keeps_up_with(fastest, sizes, margin));
    will_do
        .min_by(|a, b| channels(a).cmp(&channels(b)).then(a.cost(sizes).total_cmp(&b.cost(sizes))))
        .unwrap_or(fastest)
}

impl Eligible<'_> {
    fn keeps_up_with(&self, other: &Eligible, sizes: &Range<usize>, margin: Margin) -> bool {
        let ratios = sizes.clone().map(|at| Some(self.curve.time(at)?.over(other.curve.time(at)?)));
        ratios.collect::<Option<Vec<_>>>().is_some_and(|ratios| !margin.is_exceeded_along(ratios))
    }

    fn holds_over(&self, sizes: &Range<usize>) -> bool {
        self.holds_from[sizes.end - 1] <= sizes.start
    }

    fn cost(&self, sizes: &Range<usize>) -> f64 {
        self.costs[sizes.end] - self.costs[sizes.start]
    }
}
