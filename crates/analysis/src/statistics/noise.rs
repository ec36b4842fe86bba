//! Deviations from intervals, from repeats, and from differences among which some are not noise.

use collbench_core::collective::quantile::quantile;
use collbench_run::Timing;

use super::significance::Z_95;

/// More noise than this is more likely to come from faults than from chance.
pub const MOST_NOISE: f64 = 0.1;

/// A quantile of the magnitude of normal noise.
#[derive(Clone, Copy)]
pub struct NoiseQuantile {
    share: f64,
    /// Its value, in standard deviations.
    deviations: f64,
}

impl NoiseQuantile {
    pub const MEDIAN: Self = Self { share: 0.5, deviations: 0.6745 };
    pub const LOWER_QUARTILE: Self = Self { share: 0.25, deviations: 0.3186 };
    /// For differences between two times, in the deviations of one.
    pub const LOWEST_THIRD_OF_PAIRS: Self = Self { share: 1.0 / 3.0, deviations: 0.6 };
}

/// The standard error that a row's interval stands for, if it has one.
pub fn standard_error(timing: &Timing) -> Option<f64> {
    Some((timing.high_us / timing.low_us).ln() / (2.0 * Z_95))
        .filter(|error| error.is_finite() && *error >= 0.0)
}

/// The standard error that the lower half of the interval stands for. A long tail of slow samples makes a time no less
/// surely slow.
pub fn downward_error(timing: &Timing) -> Option<f64> {
    Some((timing.median_us / timing.low_us).ln() / Z_95).filter(|error| error.is_finite() && *error >= 0.0)
}

/// How far repeats lie from their median, but for a few that lie much further than the rest.
pub fn spread_of_repeats(times_us: impl IntoIterator<Item = f64>, median_us: f64) -> f64 {
    upper_median(times_us.into_iter().map(|time_us| (time_us / median_us).ln().abs())).unwrap_or(0.0)
}

/// The standard deviation of differences around 0. Those beyond the quantile do not count.
pub fn robust_deviation(differences: impl IntoIterator<Item = f64>, at: NoiseQuantile) -> Option<f64> {
    Some(quantile(differences.into_iter().map(f64::abs), at.share)? / at.deviations)
}

/// The variance of differences around 0, from the smallest four fifths of their squares. From few differences, it is
/// steadier than a quantile.
pub fn trimmed_variance(mut squares: Vec<f64>) -> f64 {
    /// The mean square of the smallest four fifths of a standard normal variable.
    const KEPT_SHARE: f64 = 0.4377;
    squares.sort_by(f64::total_cmp);
    squares.truncate(squares.len() * 4 / 5);
    squares.iter().sum::<f64>() / squares.len() as f64 / KEPT_SHARE
}

/// Between two values it takes the higher. For speeds, that is the lower median of their times.
pub fn upper_median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quantile(values.into_iter().map(|value| -value), 0.5).map(|value| -value)
}
