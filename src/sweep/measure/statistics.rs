//! The median of a cell's samples, and an interval for it that assumes nothing about their distribution.

use collbench_core::collective::quantile::median;
use collbench_run::Timing;

/// The fewest samples whose extremes enclose the median with 95% confidence.
pub const MIN_SAMPLES: usize = 6;
/// Sampling may stop once both ends of the interval are this close to the median.
const PRECISION: f64 = 0.02;

/// There must be at least `MIN_SAMPLES`, and under 1,000.
pub fn summarise(samples_us: &[f64]) -> Timing {
    let mut sorted = samples_us.to_vec();
    sorted.sort_by(f64::total_cmp);
    let count = sorted.len();
    // Each sample is below the true median with probability one half. Leave out as many from each end as
    // keeps the chance of missing it on that side within 2.5%.
    let mut exactly = 0.5f64.powi(count as i32);
    let (mut at_most, mut left_out) = (exactly, 0);
    loop {
        exactly *= (count - left_out) as f64 / (left_out + 1) as f64;
        at_most += exactly;
        if at_most > 0.025 {
            break;
        }
        left_out += 1;
    }
    Timing {
        samples: count as u32,
        median_us: median(sorted.iter().copied()).expect("there are samples"),
        low_us: sorted[left_out],
        high_us: sorted[count - 1 - left_out],
        min_us: sorted[0],
        max_us: sorted[count - 1],
    }
}

pub fn is_precise(timing: &Timing) -> bool {
    (timing.median_us - timing.low_us).max(timing.high_us - timing.median_us) <= PRECISION * timing.median_us
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_are_those_of_the_sign_test() {
        for (count, low, high) in [(6, 1, 6), (8, 1, 8), (9, 2, 8), (20, 6, 15), (100, 40, 61)] {
            let timing = summarise(&Vec::from_iter((1..=count).rev().map(f64::from)));
            assert_eq!((timing.low_us, timing.high_us), (f64::from(low), f64::from(high)), "{count} samples");
            assert_eq!(timing.median_us, f64::from(count + 1) / 2.0);
        }
    }

    #[test]
    fn one_outlier_delays_precision_until_it_can_be_left_out() {
        let mut samples = vec![100.0, 101.0, 99.0, 100.5, 99.5, 150.0];
        assert!(!is_precise(&summarise(&samples)));
        samples.extend([100.0; 3]);
        assert!(is_precise(&summarise(&samples)));
    }
}
