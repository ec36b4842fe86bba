//! When a cell has enough samples, their median, and an interval for it that assumes nothing about their distribution.

use std::time::Duration;

use collbench_core::collective::quantile::median;
use collbench_run::Timing;

use crate::sweep::runner::Reply;

/// The fewest samples whose extremes enclose the median with 95% confidence.
pub const MIN_SAMPLES: usize = 6;
/// Sampling may stop once both ends of the interval are this close to the median.
const PRECISION: f64 = 0.02;
pub const MAX_SAMPLES: usize = 200;

/// A search cannot choose between cells whose intervals are wider than this, so it gives those more time.
const NOISY: f64 = 0.05;
/// They get this many samples, in up to so many times the cell time.
const NOISY_SAMPLES: usize = 36;
const NOISY_CELL_TIMES: u32 = 16;
/// The fewest samples whose interval leaves out both extremes.
const GROUPS: usize = 9;

#[derive(Default)]
pub struct Samples {
    /// Of one operation.
    times_us: Vec<f64>,
    /// For each rank, in each sample that tells.
    busy_cores: Vec<f64>,
    spent: Duration,
    is_noisy: bool,
}

impl Samples {
    pub fn add(&mut self, elapsed: Duration, operations: u64) {
        self.spent += elapsed;
        self.times_us.push(elapsed.as_secs_f64() * 1e6 / operations as f64);
    }

    pub fn add_reply(&mut self, reply: &Reply, operations: u64) {
        self.add(reply.elapsed.max(Duration::from_nanos(1)), operations);
        self.busy_cores.extend(reply.busy_cores);
    }

    pub fn count(&self) -> usize {
        self.times_us.len()
    }

    /// Of so many cores for each rank, those that stayed idle, to a hundredth.
    pub fn spare_cores(&self, cores: Option<f64>) -> Option<f64> {
        let spare = cores? - median(self.busy_cores.iter().copied())?;
        Some((100.0 * spare.max(0.0)).round() / 100.0)
    }

    /// `None` while it needs more.
    pub fn timing(&mut self, cell_time: Duration, is_search: bool) -> Option<Timing> {
        let (count, spent) = (self.count(), self.spent);
        let timing = (count >= MIN_SAMPLES).then(|| summarise(&self.times_us))?;
        if !self.is_noisy && (is_precise(&timing) || count == MAX_SAMPLES) {
            return Some(timing);
        } else if spent < cell_time {
            return None;
        }
        self.is_noisy |= is_search && count < NOISY_SAMPLES && !is_within(&timing, NOISY);
        if !self.is_noisy {
            return Some(timing);
        }
        // Such samples have a long tail, as when socket threads wait for a core. A job pays for that, and a median hides it.
        let means = self.times_us.chunks_exact((count / GROUPS).max(1));
        let means = Vec::from_iter(means.map(|group| group.iter().sum::<f64>() / group.len() as f64));
        (count == NOISY_SAMPLES || spent >= cell_time.saturating_mul(NOISY_CELL_TIMES))
            .then(|| summarise(&means))
    }
}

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
    is_within(timing, PRECISION)
}

fn is_within(timing: &Timing, share: f64) -> bool {
    (timing.median_us - timing.low_us).max(timing.high_us - timing.median_us) <= share * timing.median_us
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spare_cores_are_those_that_a_typical_sample_left() {
        let mut samples = Samples::default();
        assert_eq!(samples.spare_cores(Some(4.0)), None);
        for busy_cores in [3.437, 1.0, 3.5] {
            samples.add_reply(&Reply { busy_cores: Some(busy_cores), ..Reply::default() }, 1);
        }
        assert_eq!(
            [Some(4.0), Some(2.0), None].map(|cores| samples.spare_cores(cores)),
            [Some(0.56), Some(0.0), None]
        );
    }

    #[test]
    fn intervals_are_those_of_the_sign_test() {
        for (count, low, high) in [(6, 1, 6), (8, 1, 8), (9, 2, 8), (20, 6, 15), (100, 40, 61)] {
            let timing = summarise(&Vec::from_iter((1..=count).rev().map(f64::from)));
            assert_eq!((timing.low_us, timing.high_us), (f64::from(low), f64::from(high)), "{count} samples");
            assert_eq!(timing.median_us, f64::from(count + 1) / 2.0);
        }
    }

    /// How many of these milliseconds, over and over, a cell takes in 25 ms, and the time that it reports.
    fn sampled(times_ms: &[u64], is_search: bool) -> (usize, f64) {
        let mut samples = Samples::default();
        let timing = times_ms.iter().cycle().find_map(|&time_ms| {
            samples.add(Duration::from_millis(time_ms), 1);
            samples.timing(Duration::from_millis(25), is_search)
        });
        (samples.count(), timing.unwrap().median_us / 1e3)
    }

    #[test]
    fn a_search_counts_the_slow_samples_of_a_noisy_cell() {
        assert_eq!(sampled(&[4, 4, 4, 12], false), (6, 4.0));
        assert_eq!(sampled(&[4, 4, 4, 12], true), (36, 6.0));
        // One stall is no tail.
        assert_eq!(sampled(&[&[4, 100][..], &[4; 34]].concat(), true), (36, 4.0));
    }

    #[test]
    fn a_search_spends_no_more_on_steady_or_slow_cells() {
        assert_eq!(sampled(&[30, 31, 29], true), (6, 30.0));
        assert_eq!(sampled(&[100, 100, 200], true), (6, 100.0));
        assert_eq!(sampled(&[30, 50], true), (10, 40.0));
    }

    #[test]
    fn one_outlier_delays_precision_until_it_can_be_left_out() {
        let mut samples = vec![100.0, 101.0, 99.0, 100.5, 99.5, 150.0];
        assert!(!is_precise(&summarise(&samples)));
        samples.extend([100.0; 3]);
        assert!(is_precise(&summarise(&samples)));
    }
}
