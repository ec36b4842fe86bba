//! Deviations from intervals, from repeats, and from differences among which some are not noise.

use collbench_core::collective::quantile::quantile;
use collbench_run::Timing;

use super::significance::Z_95;

/// More noise than this is more likely to come from faults than from chance.
pub const MOST_NOISE: f64 = 0.1;

/// The smallest share of some differences, which can be trusted to be noise.
#[derive(Clone, Copy)]
pub struct Trusted {
    share: f64,
    /// The mean square of that share of a standard normal variable.
    mean_square: f64,
}

impl Trusted {
    /// Between measurements of the same thing, where faults are few.
    pub const FOUR_FIFTHS: Self = Self { share: 0.8, mean_square: 0.4377 };
    pub const HALF: Self = Self { share: 0.5, mean_square: 0.1426 };
    /// Where real bends or faults may make most of the differences.
    pub const TWO_FIFTHS: Self = Self { share: 0.4, mean_square: 0.0883 };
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

/// The standard deviation of differences around 0, from the smallest of them.
pub fn robust_deviation(differences: impl IntoIterator<Item = f64>, trusted: Trusted) -> Option<f64> {
    let mut squares = Vec::from_iter(differences.into_iter().map(|difference| difference * difference));
    squares.sort_by(f64::total_cmp);
    squares.truncate(((squares.len() as f64 * trusted.share) as usize).max(1));
    (!squares.is_empty())
        .then(|| (squares.iter().sum::<f64>() / squares.len() as f64 / trusted.mean_square).sqrt())
}

/// Between two values it takes the higher. For speeds, that is the lower median of their times.
pub fn upper_median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quantile(values.into_iter().map(|value| -value), 0.5).map(|value| -value)
}
