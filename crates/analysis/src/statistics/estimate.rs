//! Times with their noise, and the test of whether one is really longer than another.
//!
//! Times are held as logarithms, so that a difference is a ratio and noise is the same at every size.

use std::cmp::Ordering;

use collbench_run::Timing;

use super::noise::standard_error;

/// The logarithm of a time in microseconds, or of a ratio of times.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    pub log: f64,
    pub variance: f64,
}

/// How much longer a time must be for that to count.
#[derive(Clone, Copy, Debug)]
pub struct Margin {
    /// As a logarithm.
    tolerance: f64,
    /// Standard errors.
    z: f64,
}

impl Estimate {
    /// A row's time. Its standard error comes from its interval, and is at least `noise`.
    pub fn of(timing: &Timing, noise: f64) -> Self {
        let own = standard_error(timing).unwrap_or(0.0);
        Self { log: timing.median_us.ln(), variance: own.max(noise).powi(2) }
    }

    /// The weighted mean of independent estimates. `None` if they weigh nothing.
    pub fn weighted(parts: impl IntoIterator<Item = (f64, Self)>) -> Option<Self> {
        let (mut total, mut sum) = (0.0, Self::default());
        for (weight, part) in parts {
            total += weight;
            sum.log += weight * part.log;
            sum.variance += weight * weight * part.variance;
        }
        (total > 0.0).then(|| Self { log: sum.log / total, variance: sum.variance / (total * total) })
    }

    pub fn mean(parts: impl IntoIterator<Item = Self>) -> Option<Self> {
        Self::weighted(parts.into_iter().map(|part| (1.0, part)))
    }

    /// One ratio to the defaults for calls that a setting cannot tell apart. It is their mean, unless that would hide
    /// a loss of more than the tolerance in one.
    pub fn of_variants(ratios: impl Iterator<Item = Self> + Clone, tolerance: f64) -> Option<Self> {
        let worst = ratios.clone().max_by(Self::total_cmp)?;
        if worst.log > tolerance.ln_1p() { Some(worst) } else { Self::mean(ratios) }
    }

    /// The reciprocal of a ratio.
    pub fn inverse(self) -> Self {
        Self { log: -self.log, ..self }
    }

    /// This time over another. A measurement does not differ from itself, however noisy it is.
    pub fn over(self, other: Self) -> Self {
        if self == other {
            return Self::default();
        }
        Self { log: self.log - other.log, variance: self.variance + other.variance }
    }

    /// One list of times over another, from each pair's weight and two times. If the weights are calls, it is the
    /// ratio of the totals, and otherwise the weighted geometric mean.
    pub fn ratio(pairs: Vec<(f64, Self, Self)>, are_calls: bool) -> Option<Self> {
        let weigh = |&(weight, first, second): &(f64, Self, Self)| {
            (if are_calls { weight * second.value() } else { weight }, first.over(second))
        };
        let mean = Self::weighted(pairs.iter().map(weigh))?;
        let first_total: f64 = pairs.iter().map(|(calls, first, _)| calls * first.value()).sum();
        let second_total: f64 = pairs.iter().map(|(calls, _, second)| calls * second.value()).sum();
        Some(if are_calls { Self { log: (first_total / second_total).ln(), ..mean } } else { mean })
    }

    pub fn total_cmp(&self, other: &Self) -> Ordering {
        self.log.total_cmp(&other.log)
    }

    pub fn value(self) -> f64 {
        self.log.exp()
    }

    pub fn deviation(self) -> f64 {
        self.variance.sqrt()
    }

    /// With this added to the logarithm.
    pub fn shifted(self, log: f64) -> Self {
        Self { log: self.log + log, ..self }
    }
}

impl Margin {
    /// `tolerance` is a fraction.
    pub fn new(tolerance: f64, z: f64) -> Self {
        // Rounding must not decide between times that are equal, or exactly the tolerance apart.
        Self { tolerance: tolerance.ln_1p() + 1e-9, z }
    }

    /// The margin that noise crosses about as rarely in `tries` tries as it crosses this one in one.
    pub fn among(self, tries: f64) -> Self {
        Self { z: (self.z * self.z + 2.0 * tries.max(1.0).ln()).sqrt(), ..self }
    }

    /// Whether a ratio is above the tolerance and beyond the noise.
    pub fn is_exceeded_by(self, ratio: Estimate) -> bool {
        ratio.log > self.tolerance && ratio.log * ratio.log > self.z * self.z * ratio.variance
    }

    /// Whether ratios at successive sizes exceed the margin: at one size, or together over several.
    pub fn is_exceeded_along(self, ratios: impl IntoIterator<Item = Estimate>) -> bool {
        let sums = Sums::new(ratios.into_iter().map(Some));
        window_lengths(sums.len()).any(|length| {
            let margin = self.among(sums.len() as f64 / length as f64);
            let mut means = (0..=sums.len() - length).filter_map(|first| sums.mean(first, length));
            means.any(|mean| margin.is_exceeded_by(mean))
        })
    }

    /// The greatest of the ratios at some sizes, with its size, if they exceed the margin along those sizes.
    pub fn greatest_excess(
        self,
        ratios: impl IntoIterator<Item = (u64, Estimate)>,
    ) -> Option<(u64, Estimate)> {
        let mut ratios = Vec::from_iter(ratios);
        ratios.sort_by_key(|&(bytes, _)| bytes);
        let greatest = ratios.iter().copied().max_by(|a, b| a.1.total_cmp(&b.1));
        greatest.filter(|_| self.is_exceeded_along(ratios.iter().map(|&(_, ratio)| ratio)))
    }
}

/// The lengths of the runs of sizes that are tested: 1, 2, 4 and so on, and all of them.
pub fn window_lengths(sizes: usize) -> impl Iterator<Item = usize> {
    let doubling = std::iter::successors(Some(1), |length| Some(length * 2));
    doubling.take_while(move |&length| length < sizes).chain((sizes > 0).then_some(sizes))
}

/// Running sums, which give the mean of any run of sizes at once.
pub struct Sums(Vec<(Estimate, usize)>);

impl Sums {
    pub fn new(values: impl IntoIterator<Item = Option<Estimate>>) -> Self {
        let (mut sum, mut present) = (Estimate::default(), 0);
        let mut sums = vec![(sum, present)];
        for value in values {
            if let Some(value) = value {
                sum = Estimate { log: sum.log + value.log, variance: sum.variance + value.variance };
                present += 1;
            }
            sums.push((sum, present));
        }
        Self(sums)
    }

    fn len(&self) -> usize {
        self.0.len() - 1
    }

    /// `None` if a value is missing.
    pub fn mean(&self, first: usize, length: usize) -> Option<Estimate> {
        let ((before, present_before), (after, present_after)) = (self.0[first], self.0[first + length]);
        let count = length as f64;
        (present_after - present_before == length).then(|| Estimate {
            log: (after.log - before.log) / count,
            variance: (after.variance - before.variance) / (count * count),
        })
    }
}
