//! Turns ranges of measured sizes into rules, with bounds in bytes and with their gains.

use std::ops::Range;

use super::curves::Curve;
use super::limits::overall_ratio;
use super::ranges::{Cover, Stretch};
use super::safety::SATURATING_BYTES;
use super::series::Series;
use super::setting::{Limit, Setting};
use super::{Gain, Gains, Rule};
use crate::statistics::Estimate;

/// Up to this size, time is all latency, so what holds there holds below it.
pub const LATENCY_BYTES: u64 = 4 << 10;

/// A cover's rules. They end at the largest size measured, since a crossover may lie just beyond it.
pub fn rules(cover: &Cover, limit: Limit) -> Vec<Rule> {
    let (series, stretches) = (cover.series, &cover.stretches);
    let mut rules: Vec<Rule> = Vec::new();
    for (position, stretch) in stretches.iter().enumerate() {
        let gain = Gains {
            limits: gain_over(series, &stretch.sizes, series.curve(Setting::own(limit))),
            rules: gain_over(series, &stretch.sizes, Some(stretch.curve)),
        };
        let mut rule = Rule { gain, ..bare_rule(series, stretch.curve.setting, &stretch.sizes) };
        let before = stretches[..position].last().filter(|before| before.sizes.end == stretch.sizes.start);
        if let Some((before, last)) = before.zip(rules.last_mut()) {
            last.max_bytes = crossover(series, before, stretch);
            rule.min_bytes = last.max_bytes + 1;
        }
        rules.push(rule);
    }
    rules
}

/// The pairs that the engine chose under a limit. Each reaches down to the size measured before it.
pub fn own_choices(series: &Series, limit: Limit) -> Vec<Rule> {
    let Some(own) = series.curve(Setting::own(limit)) else { return Vec::new() };
    let chosen: Vec<_> =
        (0..series.sizes.len()).filter_map(|at| Some((at, own.points[at]?.pair_used?))).collect();
    let mut rules: Vec<Rule> = Vec::new();
    for run in chosen.chunk_by(|a, b| a.1 == b.1) {
        let setting = Setting { pair: Some(run[0].1), channels: None };
        let rule = bare_rule(series, setting, &(run[0].0..run[run.len() - 1].0 + 1));
        rules
            .push(Rule { min_bytes: rules.last().map_or(rule.min_bytes, |last| last.max_bytes + 1), ..rule });
    }
    rules
}

/// What a site's tuner chose under a limit, with its channels. It may change its choice anywhere between two sizes, so
/// there both are given.
pub fn site_choices(series: &Series, limit: Limit) -> Vec<Rule> {
    let Some(own) = series.curve(Setting::own(limit)) else { return Vec::new() };
    let ran = |at: usize| {
        let point = own.points[at]?;
        Some((at, Setting { pair: Some(point.pair_used?), channels: point.channels_used }))
    };
    let chosen = Vec::from_iter((0..series.sizes.len()).filter_map(ran));
    let runs = Vec::from_iter(chosen.chunk_by(|a, b| a.1 == b.1));
    let rule = |(position, run): (usize, &&[(usize, Setting)])| {
        let rule = bare_rule(series, run[0].1, &(run[0].0..run[run.len() - 1].0 + 1));
        let before = runs[..position].last().and_then(|run| run.last());
        let min_bytes = before.map_or(rule.min_bytes, |&(at, _)| series.sizes[at] + 1);
        // Once the links are full, it is taken to keep its last choice.
        let last = if rule.max_bytes < SATURATING_BYTES { rule.max_bytes } else { u64::MAX };
        let max_bytes = runs.get(position + 1).map_or(last, |next| series.sizes[next[0].0] - 1);
        Rule { min_bytes, max_bytes, ..rule }
    };
    runs.iter().enumerate().map(rule).collect()
}

/// The gains over all series, each under its limit.
pub fn overall_gains(chosen: &[(&Cover, Limit)]) -> Gains {
    let own = |limit_of: fn(Limit) -> Limit| -> Vec<_> {
        chosen.iter().map(|(cover, limit)| cover.series.curve(Setting::own(limit_of(*limit)))).collect()
    };
    let (defaults, limited) = (own(|_| None), own(|limit| limit));
    let gain = |advised: &dyn Fn(usize, usize) -> Option<Estimate>| {
        let times = |which: usize, at| match defaults[which]?.time(at) {
            Some(default) => Some((default, advised(which, at)?)),
            // No rule reaches such a size.
            None => Some(Default::default()),
        };
        overall_ratio(chosen.iter().map(|(cover, _)| cover.series), times).map(Gain::from)
    };
    Gains {
        limits: gain(&|which, at| limited[which]?.time(at)),
        rules: gain(&|which, at| chosen[which].0.time(at)),
    }
}

fn bare_rule(series: &Series, setting: Setting, sizes: &Range<usize>) -> Rule {
    let (algorithm, protocol) = setting.names();
    let first = series.sizes[sizes.start];
    Rule {
        collective: series.subject.collective,
        shape: series.subject.shape,
        min_bytes: if sizes.start == 0 && first <= LATENCY_BYTES { 0 } else { first },
        max_bytes: series.sizes[sizes.end - 1],
        algorithm,
        protocol,
        channels: setting.channels.unwrap_or(0),
        gain: Gains::default(),
        confirmed: None,
    }
}

fn gain_over(series: &Series, sizes: &Range<usize>, advised: Option<&Curve>) -> Option<Gain> {
    let (default, advised) = (series.baseline()?, advised?);
    let ratios =
        sizes.clone().filter_map(|at| Some((series.spans[at], default.time(at)?.over(advised.time(at)?))));
    Estimate::weighted(ratios).map(Gain::from)
}

/// The last size of the lower stretch: where the two settings' times cross, taking each as a straight line.
fn crossover(series: &Series, lower: &Stretch, upper: &Stretch) -> u64 {
    let (below, above) = (upper.sizes.start - 1, upper.sizes.start);
    let lead_us = |at| Some(upper.curve.time(at)?.value() - lower.curve.time(at)?.value());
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
