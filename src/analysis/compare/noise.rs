//! How far two runs' times lie apart when nothing has changed. Deviations are of the logarithm of a time, so
//! 0.01 is 1%.

use super::matching::{Pair, Side};
use crate::run::{Launch, Timing};

/// The chance that noise alone is reported, in either direction, anywhere in a comparison.
const FALSE_ALARM_RATE: f64 = 0.05;
/// No cell is trusted to repeat better than this.
const LEAST_DEVIATION: f64 = 0.01;
/// For a cell with no interval, in runs too small to show their own noise.
const ASSUMED_DEVIATION: f64 = 0.02;
/// Beyond this, neighbouring sizes that disagree are taken to have really changed.
const MOST_DEVIATION: f64 = 0.12;
/// Noise is estimated from at least this many pairs of neighbours, and in bands of twice as many.
const LEAST_NEIGHBOURS: usize = 12;
const MOST_BANDS: usize = 6;
/// By how much the cost of an eager launch on a shared GPU differs between processes, for each rank.
pub const LAUNCH_SLACK_US: f64 = 0.5;

/// A cell with a time in both runs.
pub struct Reading<'a> {
    pub pair: &'a Pair<'a>,
    pub first_us: f64,
    pub log_ratio: f64,
    /// What the intervals or the repeats give.
    pub own_deviation: Option<f64>,
    /// The part of `log_ratio` that launching may explain. All cells share it, so averaging does not lessen it.
    pub launch_slack: f64,
}

/// The noise that the runs themselves show, in bands of time, since short operations vary more.
pub struct Scatter(Vec<Band>);

struct Band {
    up_to_us: f64,
    deviation: f64,
    neighbours: usize,
}

impl<'a> Reading<'a> {
    pub fn of(pair: &'a Pair<'a>) -> Option<Self> {
        let ((first_us, first), (second_us, second)) = (estimate(&pair.first)?, estimate(&pair.second)?);
        let row = pair.second.rows[0];
        let launches_vary = row.shared_gpu && row.cell.launch == Launch::Eager;
        let slack_us = if launches_vary { LAUNCH_SLACK_US * f64::from(row.cell.ranks) } else { 0.0 };
        Some(Self {
            pair,
            first_us,
            log_ratio: (second_us / first_us).ln(),
            own_deviation: first.zip(second).map(|(first, second)| first.hypot(second)),
            launch_slack: (slack_us / first_us.min(second_us)).ln_1p(),
        })
    }

    /// The part of the change that launching cannot explain.
    pub fn evidence(&self) -> f64 {
        self.log_ratio - self.log_ratio.clamp(-self.launch_slack, self.launch_slack)
    }

    /// An interval covers only the noise within a run, so the scatter between the runs counts if it is larger.
    pub fn deviation(&self, scatter: &Scatter, critical: f64) -> f64 {
        let seen = scatter.band(self.first_us).map(|band| band.cautious(critical));
        match (self.own_deviation, seen) {
            (None, None) => ASSUMED_DEVIATION,
            (own, seen) => own.unwrap_or(0.0).max(seen.unwrap_or(0.0)).max(LEAST_DEVIATION),
        }
    }
}

/// A cell's time in one run, and that time's deviation if anything shows it.
fn estimate(side: &Side) -> Option<(f64, Option<f64>)> {
    let timings = side.rows.iter().filter_map(|row| row.timing).filter(|timing| timing.median_us > 0.0);
    let mut timings: Vec<Timing> = timings.collect();
    timings.sort_by(|a, b| a.median_us.total_cmp(&b.median_us));
    let (count, upper) = (timings.len(), timings.get(timings.len() / 2).filter(|_| side.is_ok())?);
    let median_us = f64::midpoint(timings[(count - 1) / 2].median_us, upper.median_us);
    if count == 1 {
        let interval = upper.interval_us().filter(|&(low_us, high_us)| low_us > 0.0 && high_us.is_finite());
        return Some((median_us, interval.map(|(low_us, high_us)| (high_us / low_us).ln() / (2.0 * 1.96))));
    }
    let squares: f64 = timings.iter().map(|timing| (timing.median_us / median_us).ln().powi(2)).sum();
    // A median varies a quarter more than a mean.
    Some((median_us, Some(1.25 * (squares / (count * (count - 1)) as f64).sqrt())))
}

impl Scatter {
    /// Takes sequences of (time, change) by rising size. A real change is much the same at neighbouring sizes and
    /// noise is not, so the steps between neighbours show the noise even if everything has become slower.
    pub fn of(sequences: impl Iterator<Item = Vec<(f64, f64)>>) -> Self {
        let mut steps = Vec::new();
        for sequence in sequences {
            let step = |two: &[(f64, f64)]| (two[0].0.min(two[1].0), (two[1].1 - two[0].1).powi(2) / 2.0);
            steps.extend(sequence.windows(2).map(step));
        }
        if steps.len() < LEAST_NEIGHBOURS {
            return Self(Vec::new());
        }
        steps.sort_by(|a, b| a.0.total_cmp(&b.0));
        let bands = (steps.len() / (2 * LEAST_NEIGHBOURS)).clamp(1, MOST_BANDS);
        Self(steps.chunks(steps.len().div_ceil(bands)).map(Band::of).collect())
    }

    /// The deviation at a time, or 0 if the runs are too small to show it.
    pub fn at(&self, time_us: f64) -> f64 {
        self.band(time_us).map_or(0.0, |band| band.deviation.min(MOST_DEVIATION))
    }

    fn band(&self, time_us: f64) -> Option<&Band> {
        self.0.iter().find(|band| time_us <= band.up_to_us).or(self.0.last())
    }
}

impl Band {
    /// Takes (time, squared step). The largest fifth may be the edges of real changes, and is left out.
    fn of(steps: &[(f64, f64)]) -> Self {
        /// The mean square of the smallest four fifths of a standard normal variable.
        const KEPT_SHARE: f64 = 0.4377;
        let mut squares: Vec<f64> = steps.iter().map(|&(_, square)| square).collect();
        squares.sort_by(f64::total_cmp);
        squares.truncate(steps.len() * 4 / 5);
        let variance = squares.iter().sum::<f64>() / squares.len() as f64 / KEPT_SHARE;
        Self { up_to_us: steps[steps.len() - 1].0, deviation: variance.sqrt(), neighbours: steps.len() }
    }

    /// The deviation, widened as Student's distribution is for an estimate from so few values.
    fn cautious(&self, critical: f64) -> f64 {
        // Trimming, and that each size is in two steps, leave about half the degrees of freedom.
        let freedom = self.neighbours as f64 / 2.0;
        let student =
            (freedom * (critical.powi(2) * (freedom - 1.5) / (freedom - 1.0).powi(2)).exp_m1()).sqrt();
        (self.deviation * student / critical).min(MOST_DEVIATION)
    }
}

/// How many deviations a change must exceed, so that among `tests` all noise stays below (Bonferroni).
pub fn critical_value(tests: usize) -> f64 {
    // Both tails beyond z hold less than 2 φ(z) / z.
    let scale = tests.max(1) as f64 * (2.0 / std::f64::consts::PI).sqrt() / FALSE_ALARM_RATE;
    (0..20).fold(2.0, |z: f64, _| (2.0 * (scale / z).ln()).sqrt())
}
