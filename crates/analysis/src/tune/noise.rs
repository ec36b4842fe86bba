//! How far a row's time strays by chance. Intervals cover only the noise within a cell, so the rows are asked too.

use std::collections::BTreeMap;
use std::f64::consts::SQRT_2;

use collbench_core::collective::quantile::quantile;

use super::estimate::standard_error;
use super::readings::{AtSize, Reading, Readings};
use super::setting::Setting;

/// Fewer differences than this say too little.
const MIN_DIFFERENCES: usize = 16;
/// For rows that have no intervals, no repeats and no curves.
const ASSUMED: f64 = 0.02;
/// A straight line says nothing about sizes that are further apart than this.
const MAX_SIZE_RATIO: f64 = 4.5;
/// A quantile of a normal variable's magnitude, and its value in standard deviations.
const MEDIAN: (f64, f64) = (0.5, 0.6745);
const LOWER_QUARTILE: (f64, f64) = (0.25, 0.3186);

/// The least relative standard error that any row is taken to have.
pub fn floor(readings: &Readings) -> f64 {
    let candidates =
        || readings.subjects.values().flat_map(BTreeMap::values).flat_map(|at| at.variants.values());
    let stated = quantile(candidates().flatten().filter_map(|each| standard_error(&each.timing)), MEDIAN.0);
    // Real curves have kinks, which the lower quartile passes over.
    let seen = spread(candidates().flat_map(|candidates| between_repeats(candidates)).collect(), MEDIAN)
        .or_else(|| spread(readings.subjects.values().flat_map(roughness).collect(), LOWER_QUARTILE));
    stated.into_iter().chain(seen).reduce(f64::max).unwrap_or(ASSUMED)
}

/// Differences between rows that ran the same thing, scaled to the noise of one.
fn between_repeats(candidates: &[Reading]) -> Vec<f64> {
    let mut last: BTreeMap<Setting, f64> = BTreeMap::new();
    let difference = |reading: &Reading| {
        let log = reading.timing.median_us.ln();
        Some((log - last.insert(reading.setting, log)?) / SQRT_2)
    };
    // An exact repeat is one measurement that was given twice.
    candidates.iter().filter_map(difference).filter(|&difference| difference != 0.0).collect()
}

/// How far times lie from the line through their neighbours. What candidates have in common is no noise between
/// them, so each is set against the next.
fn roughness(sizes: &BTreeMap<u64, AtSize>) -> Vec<f64> {
    let times = |at: &AtSize| -> BTreeMap<_, f64> {
        let candidates = at
            .variants
            .iter()
            .flat_map(|(&variant, candidates)| candidates.iter().map(move |each| (variant, each)));
        candidates
            .map(|(variant, each)| ((variant, each.setting.pair, each.asked), each.timing.median_us))
            .collect()
    };
    let sizes: Vec<_> = sizes.iter().map(|(&bytes, at)| (bytes as f64, times(at))).collect();
    let mut differences = Vec::new();
    for window in sizes.windows(3) {
        let [(low, below), (middle, here), (high, above)] = window else { continue };
        if (middle / low).max(high / middle) > MAX_SIZE_RATIO {
            continue;
        }
        let share = (middle - low) / (high - low);
        let residual = |(key, time): (_, &f64)| {
            let (from_below, from_above) = (below.get(key)? * (1.0 - share), above.get(key)? * share);
            let line = from_below + from_above;
            Some(((time / line).ln(), 1.0 + (from_below.hypot(from_above) / line).powi(2)))
        };
        let residuals: Vec<(f64, f64)> = here.iter().filter_map(residual).collect();
        differences
            .extend(residuals.windows(2).map(|two| (two[0].0 - two[1].0) / (two[0].1 + two[1].1).sqrt()));
    }
    differences
}

/// The standard deviation of differences around 0, from a quantile, so that outliers do not count.
fn spread(differences: Vec<f64>, (share, deviations): (f64, f64)) -> Option<f64> {
    let enough = differences.len() >= MIN_DIFFERENCES;
    quantile(differences.into_iter().map(f64::abs), share).filter(|_| enough).map(|value| value / deviations)
}
