//! How far a row's time varies by chance. Intervals cover only the noise within a cell, so the rows are asked too.

use std::collections::BTreeMap;
use std::f64::consts::SQRT_2;

use super::measurements::{AtSize, Measurement, Measurements};
use crate::statistics::curve::residual;
use crate::statistics::{Trusted, lower_median, robust_deviation, standard_error};
use crate::tune::setting::JobSetting;

/// Fewer differences than this say too little.
const MIN_DIFFERENCES: usize = 16;
/// For rows that have no intervals, no repeats and no curves.
const ASSUMED: f64 = 0.02;
/// A straight line says nothing about sizes that are further apart than this.
const MAX_SIZE_RATIO: f64 = 4.5;

/// The least relative standard error that any row is taken to have.
pub fn noise_floor(measurements: &Measurements) -> f64 {
    let candidates =
        || measurements.subjects.values().flat_map(BTreeMap::values).flat_map(|at| at.variants.values());
    let stated = lower_median(candidates().flatten().filter_map(|each| standard_error(&each.timing)));
    let spread = |differences: Vec<f64>, trusted| {
        (differences.len() >= MIN_DIFFERENCES).then(|| robust_deviation(differences, trusted))?
    };
    let repeats = spread(candidates().flat_map(|it| between_repeats(it)).collect(), Trusted::FOUR_FIFTHS);
    // Real curves have kinks, which are no noise.
    let bends = || measurements.subjects.values().flat_map(roughness).collect();
    let seen = repeats.or_else(|| spread(bends(), Trusted::TWO_FIFTHS));
    stated.into_iter().chain(seen).reduce(f64::max).unwrap_or(ASSUMED)
}

/// Differences between rows that ran the same thing, scaled to the noise of one.
fn between_repeats(candidates: &[Measurement]) -> Vec<f64> {
    let mut last: BTreeMap<JobSetting, f64> = BTreeMap::new();
    let difference = |measurement: &Measurement| {
        let log = measurement.timing.median_us.ln();
        Some((log - last.insert(measurement.setting, log)?) / SQRT_2)
    };
    // An exact repeat is one measurement that was given twice.
    candidates.iter().filter_map(difference).filter(|&difference| difference != 0.0).collect()
}

/// How far times lie from the line through their neighbours. What candidates have in common is no noise between
/// them, so each is set against the next.
fn roughness(sizes: &BTreeMap<u64, AtSize>) -> Vec<f64> {
    let times = |at: &AtSize| {
        let all = at.variants.iter().flat_map(|(variant, all)| all.iter().map(move |it| (variant, it)));
        BTreeMap::from_iter(
            all.map(|(variant, it)| ((variant.clone(), it.setting.pair, it.asked), it.timing.median_us)),
        )
    };
    let sizes: Vec<_> = sizes.iter().map(|(&bytes, at)| (bytes, times(at))).collect();
    let mut differences = Vec::new();
    for window in sizes.windows(3) {
        let [(low, below), (middle, here), (high, above)] = window else { continue };
        if (*middle as f64 / *low as f64).max(*high as f64 / *middle as f64) > MAX_SIZE_RATIO {
            continue;
        }
        let residuals = Vec::from_iter(here.iter().filter_map(|(key, &time_us)| {
            Some(residual([(*low, *below.get(key)?), (*middle, time_us), (*high, *above.get(key)?)]))
        }));
        differences.extend(residuals.windows(2).map(|two| two[0].noise_beside(&two[1])));
    }
    differences
}
