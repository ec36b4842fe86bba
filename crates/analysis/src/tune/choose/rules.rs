//! Turns ranges of measured sizes into rules, with bounds in bytes and with their gains.

use std::ops::Range;

use super::limits::overall_ratio;
use super::ranges::{Partition, SizeRange};
use crate::statistics::Estimate;
use crate::tune::calls::{LATENCY_BYTES, SATURATING_BYTES};
use crate::tune::evidence::{Curve, Point, Series};
use crate::tune::setting::{JobSetting, Limit};
use crate::tune::{AdvisedRule, Gain, Gains};

/// A partition's rules. They end at the largest size measured, since a crossover may lie just beyond it.
pub fn rules_of(partition: &Partition, limit: Limit) -> Vec<AdvisedRule> {
    let (series, ranges) = (partition.series, &partition.ranges);
    let mut rules: Vec<AdvisedRule> = Vec::new();
    for (position, range) in ranges.iter().enumerate() {
        let gain = Gains {
            limits: gain_over(series, &range.sizes, series.own(limit)),
            rules: gain_over(series, &range.sizes, Some(range.curve)),
        };
        let mut rule = AdvisedRule { gain, ..bare_rule(series, range.curve.setting, &range.sizes) };
        let before = ranges[..position].last().filter(|before| before.sizes.end == range.sizes.start);
        if let Some((before, last)) = before.zip(rules.last_mut()) {
            (last.max_bytes, rule.min_bytes) = boundary(series, before, range);
        }
        rules.push(rule);
    }
    rules
}

/// The pairs that the engine chose under a limit. Each reaches down to the size measured before it.
pub fn own_choices(series: &Series, limit: Limit) -> Vec<AdvisedRule> {
    let mut rules = choices(series, limit, false);
    (1..rules.len()).for_each(|at| rules[at].min_bytes = rules[at - 1].max_bytes + 1);
    rules
}

/// What a site's tuner chose under a limit, with its channels. It may change its choice anywhere between two sizes, so
/// there both are given.
pub fn site_choices(series: &Series, limit: Limit) -> Vec<AdvisedRule> {
    let measured = choices(series, limit, true);
    let widened = |(at, rule): (usize, &AdvisedRule)| {
        let min_bytes = measured[..at].last().map_or(rule.min_bytes, |before| before.max_bytes + 1);
        // Once the links are full, it is taken to keep its last choice.
        let last = if rule.max_bytes < SATURATING_BYTES { rule.max_bytes } else { u64::MAX };
        let max_bytes = measured.get(at + 1).map_or(last, |next| next.min_bytes - 1);
        AdvisedRule { min_bytes, max_bytes, ..rule.clone() }
    };
    measured.iter().enumerate().map(widened).collect()
}

/// The ranges of measured sizes over which the engine reported running the same.
fn choices(series: &Series, limit: Limit, with_channels: bool) -> Vec<AdvisedRule> {
    let ran = |at: usize| {
        let point = series.own(limit)?.points[at]?;
        Some((at, JobSetting::forced(point.pair_used?, point.channels_used.filter(|_| with_channels))))
    };
    let chosen = Vec::from_iter((0..series.sizes.len()).filter_map(ran));
    let rule =
        |run: &[(usize, JobSetting)]| bare_rule(series, run[0].1, &(run[0].0..run[run.len() - 1].0 + 1));
    chosen.chunk_by(|a, b| a.1 == b.1).map(rule).collect()
}

/// The gains over all series, each under its limit.
pub fn overall_gains(chosen: &[(&Partition, Limit)]) -> Gains {
    let own = |limit_of: fn(Limit) -> Limit| -> Vec<_> {
        chosen.iter().map(|(partition, limit)| partition.series.own(limit_of(*limit))).collect()
    };
    let (defaults, limited) = (own(|_| None), own(|limit| limit));
    let gain = |advised: &dyn Fn(usize, usize) -> Option<Point>| {
        stated_gain(|advised_time| {
            let times = |which: usize, at| match defaults[which]?.points[at] {
                Some(default) => Some(advised_time(default, advised(which, at)?)),
                // No rule reaches such a size.
                None => Some(Default::default()),
            };
            overall_ratio(chosen.iter().map(|(partition, _)| partition.series), times)
        })
    };
    let of_rules = |at_worst: bool| {
        let factors =
            |&(partition, limit): &(&Partition, Limit)| slowdowns_between_sizes(partition, limit, at_worst);
        let factors = Vec::from_iter(chosen.iter().map(factors));
        gain(&|which, at| Some(chosen[which].0.point(at)?.scaled(factors[which][at])))
    };
    let rules = of_rules(false)
        .zip(of_rules(true))
        .map(|(gain, worst)| Gain { low: gain.low.min(worst.low), ..gain });
    Gains { limits: gain(&|which, at| limited[which]?.points[at]), rules }
}

/// For each size, how many times as long its calls take because those beside it run what reaches them, and not its own
/// setting. `at_worst` leaves to the engine those between sizes for which it chose differently, as its choice may be as good.
fn slowdowns_between_sizes(partition: &Partition, limit: Limit, at_worst: bool) -> Vec<f64> {
    let (series, rules) = (partition.series, rules_of(partition, limit));
    let (own, mut factors) = (series.own(limit), vec![1.0; series.sizes.len()]);
    for &(bytes, parts) in &series.calls_between {
        let [one, other] = parts.map(|(at, _)| own?.points[at]?.pair_used);
        let reaching = rules.iter().zip(&partition.ranges).find(|(rule, _)| rule.covers(bytes));
        let curve = reaching.filter(|_| !at_worst || one == other).map(|(_, range)| range.curve);
        for (at, calls) in parts.into_iter().filter(|&(_, calls)| calls > 0.0) {
            let time = curve.into_iter().chain(own).find_map(|curve| curve.time(at));
            let ratio = time.zip(partition.time(at)).map_or(1.0, |(time, chosen)| time.over(chosen).value());
            factors[at] += (ratio - 1.0) * calls / series.weights()[at];
        }
    }
    factors
}

/// Gives the times that count for the defaults' point and the advised one.
type Times = fn(Point, Point) -> (Estimate, Estimate);

/// A gain leaves out what rests on rows in doubt, and its interval reaches up to what they would add.
fn stated_gain(ratio: impl Fn(Times) -> Option<Estimate>) -> Option<Gain> {
    let least =
        ratio(|default, advised| (default.time, advised.time.shifted(advised.doubt_against(default))))?;
    let most =
        ratio(|default, advised| (default.time.shifted(default.doubt_against(advised)), advised.time))?;
    Some(Gain { high: Gain::from(most).high, ..Gain::from(least) })
}

fn bare_rule(series: &Series, setting: JobSetting, sizes: &Range<usize>) -> AdvisedRule {
    let first = series.sizes[sizes.start];
    AdvisedRule {
        collective: series.subject.collective,
        shape: series.subject.shape,
        min_bytes: if sizes.start == 0 && first <= LATENCY_BYTES && !series.lacks_smallest {
            0
        } else {
            first
        },
        max_bytes: series.sizes[sizes.end - 1],
        pair: setting.pair,
        channels: setting.channels.unwrap_or(0),
        gain: Gains::default(),
        confirmed: None,
    }
}

fn gain_over(series: &Series, sizes: &Range<usize>, advised: Option<&Curve>) -> Option<Gain> {
    let (default, advised) = (series.baseline()?, advised?);
    stated_gain(|times| {
        Estimate::weighted(sizes.clone().filter_map(|at| {
            let (default, advised) = times(default.points[at]?, advised.points[at]?);
            Some((series.spans[at], default.over(advised)))
        }))
    })
}

/// The last size of the lower range and the first of the upper. A rule reaches toward a size only if it has a time there.
fn boundary(series: &Series, lower: &SizeRange, upper: &SizeRange) -> (u64, u64) {
    let (below, above) = (upper.sizes.start - 1, upper.sizes.start);
    let is_untimed =
        |range: &SizeRange, at| range.curve.setting.pair.is_some() && range.curve.time(at).is_none();
    let (low, high) = (series.sizes[below], series.sizes[above]);
    let last = match (is_untimed(lower, above), is_untimed(upper, below)) {
        (true, true) => return (low, high),
        (true, false) => low,
        (false, true) => high - 1,
        (false, false) => crossover(series, lower, upper),
    };
    (last, last + 1)
}

/// The last size of the lower range: where the two settings' times cross, taking each as a straight line.
fn crossover(series: &Series, lower: &SizeRange, upper: &SizeRange) -> u64 {
    let (below, above) = (upper.sizes.start - 1, upper.sizes.start);
    // A row in doubt never widens a rule.
    let time_us = |range: &SizeRange, at: usize| {
        let point = range.curve.points[at]?;
        let warier = if range.curve.setting.pair.is_some() { f64::max } else { f64::min };
        Some(warier(point.supported_us(), point.time.value()))
    };
    let lead_us = |at: usize| Some(time_us(upper, at)? - time_us(lower, at)?);
    let (low, high) = (series.sizes[below], series.sizes[above]);
    let crossing = match (lead_us(below), lead_us(above)) {
        (Some(before), Some(after)) if before > after => {
            low as f64 + (high - low) as f64 * (before / (before - after)).clamp(0.0, 1.0)
        }
        _ => (low as f64 * high as f64).sqrt(),
    };
    // More digits would claim a precision that was not measured.
    let unit = 1u64 << (low / 16).max((high - low) / 8).min(high - low).max(1).ilog2();
    let rounded = (crossing / unit as f64).round() as u64 * unit;
    if rounded >= high { rounded - unit } else { rounded }.clamp(low, high - 1)
}
