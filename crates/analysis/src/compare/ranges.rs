//! Finds the ranges of sizes whose mean change is beyond the noise, in each series and each pool.
//!
//! A range is over the limit or not by its own mean and noise, and if any is, one is reported. A slower row only raises
//! means, so it cannot turn a failed gate into a pass.

use super::contrast::Contrast;
use super::noise::{CellChange, Scatter, SizeChange, between_processes};
use super::pools::{self, Sequence};
use crate::statistics::{critical_value, upper_median};

/// A longer range is reported in parts. This keeps the search linear in the number of sizes.
const MOST_SIZES: usize = 40;
/// Two runs may differ as a whole by this share of the least change that is reported. It is 3% by default.
const RUN_DRIFT_SHARE: f64 = 0.6;
/// A gate should pass a run that is slower everywhere by this share of its limit, however many ranges it has.
const PASSING_SHARE: f64 = 0.6;
/// It fails any change beyond the noise that is this many times its limit.
const FAILING_SHARE: f64 = 2.0;
/// About this share of a range's deviation is left once the first run's chance errors are taken out.
const CORRECTED_SHARE: f64 = 2.0 / 3.0;
/// On a straight curve, they make at least this share of the variance of a few neighbouring sizes.
const FITTED_SHARE: f64 = 0.3;
/// A size that is this many deviations from its range's mean, held within these bounds, is reported by itself.
const EVEN_DEVIATIONS: f64 = 3.0;
const EVEN_DISTANCE: (f64, f64) = (0.04, 0.12);

pub struct Ranges {
    pub changed: Vec<ChangedRange>,
    /// Cells outside `changed` that changed by more than the threshold.
    pub undecided: usize,
    /// The log ratio at which the median cell would be found by itself.
    pub resolution: Option<f64>,
    /// That at which it would fail the gate.
    pub gate_resolution: Option<f64>,
}

/// Cells that changed together.
pub struct ChangedRange {
    /// Indices of changes.
    pub members: Vec<usize>,
    pub first_us: f64,
    pub log_ratio: f64,
    pub is_over_limit: bool,
}

/// The cells of a series or a pool at one size.
struct Point {
    members: Vec<usize>,
    total: Total,
}

/// Sums over cells.
#[derive(Clone, Copy)]
struct Total {
    cells: f64,
    evidence: f64,
    variance: f64,
    loss_variance: f64,
    first_error: f64,
    /// How well the first run's curves are known, with up to 1 for each cell.
    fit_weight: f64,
    /// What the intervals usually give, and what differs between processes.
    usual_variance: f64,
    drift: f64,
    surely_real: f64,
    /// The least and the greatest mean that describes them all fairly.
    fair: (f64, f64),
}

/// Of overlapping ranges, the greatest is reported.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Merit {
    is_over_limit: bool,
    is_even: bool,
    /// The part of the changes' sum of squares that the mean explains.
    explained: f64,
}

/// What a range's mean must reach to fail the gate: one of the first two, and one of the last two.
struct Bars {
    measured: f64,
    /// These two are for the mean without the first run's chance errors, which is less noisy.
    corrected: f64,
    beyond_luck: f64,
    certain: f64,
}

struct Test<'a> {
    changes: &'a [CellChange<'a>],
    critical: f64,
    threshold: f64,
    limit: Option<f64>,
}

/// `threshold` is the least change that is reported, and `limit` is the gate's. Both are shares of the first time.
pub fn find(changes: &[CellChange], threshold: f64, limit: Option<f64>) -> Ranges {
    let levels = pools::levels(changes);
    let ranges = |sizes: usize| (1..=sizes).map(|end| end.min(MOST_SIZES)).sum::<usize>();
    let critical = critical_value(levels.iter().flatten().map(|sequence| ranges(sequence.len())).sum());
    let test = Test { changes, critical, threshold, limit };
    let scatter = test.scatter(&levels[0]);
    let cells = Vec::from_iter(changes.iter().map(|change| Total::of(change, &scatter, critical)));

    let sequences = Vec::from_iter(levels.into_iter().flat_map(|level| test.points(level, &cells)));
    let mut taken = vec![false; changes.len()];
    let mut found = Vec::new();
    // A range that overlapped a better one may still have a part that stands by itself.
    while test.take_ranges(&sequences, &mut taken, &mut found) {}

    let mut least = Vec::from_iter(
        changes.iter().zip(&cells).map(|(change, cell)| test.least_change(cell) + change.slack()),
    );
    let mut first = 0;
    for series in changes.chunk_by(|a, b| a.pair.shares_series_with(b.pair)) {
        let contrast =
            Contrast { changes: series, scatter: &scatter, critical: critical_value(changes.len()) };
        for sizes in contrast.find(|at| !taken[first + at] && test.matters(series[at].log_ratio)) {
            found.push(test.take(sizes.map(|at| first + at).collect(), false, &mut taken));
        }
        for (at, least) in least[first..][..series.len()].iter_mut().enumerate() {
            *least = contrast.least_loss(at).map_or(*least, |loss| loss.min(*least));
        }
        first += series.len();
    }

    let is_undecided = |index: &usize| !taken[*index] && test.matters(changes[*index].log_ratio);
    let failing = |(change, cell): (&CellChange, &Total)| {
        let bars = test.bars(cell)?;
        Some(bars.measured.max(bars.beyond_luck.min(bars.certain)) + change.slack())
    };
    Ranges {
        changed: found,
        undecided: (0..changes.len()).filter(is_undecided).count(),
        resolution: upper_median(least),
        gate_resolution: upper_median(changes.iter().zip(&cells).filter_map(failing)),
    }
}

impl Total {
    const NONE: Self = Self {
        cells: 0.0,
        evidence: 0.0,
        variance: 0.0,
        loss_variance: 0.0,
        first_error: 0.0,
        fit_weight: 0.0,
        usual_variance: 0.0,
        drift: 0.0,
        surely_real: 0.0,
        fair: (f64::NEG_INFINITY, f64::INFINITY),
    };

    /// An interval covers only the noise within a run, so the scatter counts if it is larger.
    fn of(change: &CellChange, scatter: &Scatter, critical: f64) -> Self {
        let least = scatter.cautious(change.first_us, critical);
        let deviation = change.deviation.max(least);
        let cell = Self {
            cells: 1.0,
            evidence: change.evidence(),
            variance: deviation.powi(2),
            loss_variance: change.loss_deviation.max(least).powi(2),
            first_error: change.first_error.share,
            fit_weight: change.first_error.weight,
            usual_variance: scatter.stated(change.first_us).powi(2)
                + between_processes(change.first_us).powi(2),
            drift: change.drift,
            surely_real: scatter.surely_real(change),
            ..Self::NONE
        };
        cell.fair_within(critical * deviation)
    }

    fn plus(self, other: Self) -> Self {
        Self {
            cells: self.cells + other.cells,
            evidence: self.evidence + other.evidence,
            variance: self.variance + other.variance,
            loss_variance: self.loss_variance + other.loss_variance,
            first_error: self.first_error + other.first_error,
            fit_weight: self.fit_weight + other.fit_weight,
            usual_variance: self.usual_variance + other.usual_variance,
            drift: self.drift + other.drift,
            surely_real: self.surely_real + other.surely_real,
            fair: (self.fair.0.max(other.fair.0), self.fair.1.min(other.fair.1)),
        }
    }

    fn fair_within(self, distance: f64) -> Self {
        self.plus(Self { fair: (self.mean() - distance, self.mean() + distance), ..Self::NONE })
    }

    fn mean(&self) -> f64 {
        self.evidence / self.cells
    }

    /// That of the mean.
    fn deviation(&self) -> f64 {
        self.variance.sqrt() / self.cells
    }
}

impl Test<'_> {
    fn sample(&self, members: &[usize]) -> SizeChange {
        let mean = |value: fn(&CellChange) -> f64| {
            members.iter().map(|&index| value(&self.changes[index])).sum::<f64>() / members.len() as f64
        };
        SizeChange {
            bytes: self.changes[members[0]].pair.bytes,
            first_us: mean(|change| change.first_us.ln()).exp(),
            log_ratio: mean(|change| change.log_ratio),
            evidence: mean(|change| change.evidence()),
            stated: mean(|change| change.stated.unwrap_or(0.0)),
        }
    }

    fn scatter(&self, level: &[Sequence]) -> Scatter {
        let samples = |sequence: &Sequence| sequence.iter().map(|members| self.sample(members)).collect();
        Scatter::of(&Vec::from_iter(level.iter().map(samples)))
    }

    /// The least mean that is beyond the noise.
    fn least_change(&self, total: &Total) -> f64 {
        let drift = RUN_DRIFT_SHARE * self.threshold + total.drift / total.cells;
        (drift + self.critical * total.deviation()).min(total.surely_real / total.cells)
    }

    fn matters(&self, log_ratio: f64) -> bool {
        log_ratio.exp_m1().abs() >= self.threshold - 1e-9
    }

    /// Settings that are timed together share some noise, so a pool is trusted no more than its own scatter allows.
    fn points(&self, level: Vec<Sequence>, cells: &[Total]) -> Vec<Vec<Point>> {
        let scatter = self.scatter(&level);
        let point = |members: Vec<usize>| {
            let mut total = members.iter().map(|&index| cells[index]).fold(Total::NONE, Total::plus);
            let least = (total.cells * scatter.at(self.sample(&members).first_us)).powi(2);
            (total.variance, total.loss_variance) =
                (total.variance.max(least), total.loss_variance.max(least));
            Point {
                members,
                total: total.fair_within(
                    (EVEN_DEVIATIONS * total.deviation()).clamp(EVEN_DISTANCE.0, EVEN_DISTANCE.1),
                ),
            }
        };
        level.into_iter().map(|sequence| sequence.into_iter().map(point).collect()).collect()
    }

    /// `None` if the range is not worth reporting.
    fn merit(&self, total: &Total) -> Option<Merit> {
        let (mean, is_over_limit) = (total.mean(), self.is_over_limit(total));
        let is_real = mean.abs() >= self.least_change(total) && self.matters(mean);
        let is_even = (total.fair.0..=total.fair.1).contains(&mean);
        (is_over_limit || is_real && is_even).then_some(Merit {
            is_over_limit,
            is_even,
            explained: mean * total.evidence,
        })
    }

    fn is_over_limit(&self, total: &Total) -> bool {
        let (mean, corrected) = (total.mean(), total.mean() + total.first_error / total.cells);
        // A bend in the first run's curve can pass for chance, so only the allowance for luck may count that against a loss.
        self.limit.is_some_and(|limit| mean >= limit.ln_1p())
            && self.bars(total).is_some_and(|bars| {
                (mean >= bars.measured || corrected >= bars.corrected)
                    && (corrected >= bars.beyond_luck || mean >= bars.certain)
            })
    }

    /// Without margins, the noisiest of many ranges that are under the limit would exceed it.
    fn bars(&self, total: &Total) -> Option<Bars> {
        let limit = self.limit?.ln_1p();
        let beyond_noise = |share: f64| {
            let loss = Total { variance: share * total.loss_variance, ..*total };
            self.least_change(&loss).max(limit + loss.deviation())
        };
        let luck = self.critical * CORRECTED_SHARE * total.usual_variance.sqrt() / total.cells;
        Some(Bars {
            measured: beyond_noise(1.0),
            corrected: beyond_noise(1.0 - FITTED_SHARE * total.fit_weight / total.cells),
            beyond_luck: PASSING_SHARE * limit + luck,
            certain: FAILING_SHARE * limit,
        })
    }

    /// The best of the ranges that start at the first point.
    fn best_range<'p>(&self, points: &'p [Point]) -> Option<(Merit, &'p [Point])> {
        let (mut best, mut total) = (None, Total::NONE);
        for (last, point) in points.iter().enumerate().take(MOST_SIZES) {
            total = total.plus(point.total);
            if let Some(merit) = self.merit(&total).filter(|&merit| best.is_none_or(|(best, _)| merit > best))
            {
                best = Some((merit, &points[..=last]));
            }
        }
        best
    }

    fn take(&self, members: Vec<usize>, is_over_limit: bool, taken: &mut [bool]) -> ChangedRange {
        members.iter().for_each(|&index| taken[index] = true);
        let SizeChange { first_us, log_ratio, .. } = self.sample(&members);
        ChangedRange { members, first_us, log_ratio, is_over_limit }
    }

    /// Takes ranges from among the cells that are left, the best first. False if there was none.
    fn take_ranges(
        &self,
        sequences: &[Vec<Point>],
        taken: &mut [bool],
        found: &mut Vec<ChangedRange>,
    ) -> bool {
        let is_taken = |point: &Point| point.members.iter().any(|&index| taken[index]);
        let stretches = sequences.iter().flat_map(|points| points.split(is_taken));
        let tails = stretches.flat_map(|points| (0..points.len()).map(|start| &points[start..]));
        let mut candidates = Vec::from_iter(tails.filter_map(|points| self.best_range(points)));
        candidates.sort_by(|a, b| b.0.partial_cmp(&a.0).unwrap_or(std::cmp::Ordering::Equal));
        // The lesser kinds wait, since the best range from a point may have hidden another of the best kind.
        let kind = |merit: &Merit| (merit.is_over_limit, merit.is_even);
        for (merit, points) in
            candidates.iter().take_while(|(merit, _)| kind(merit) == kind(&candidates[0].0))
        {
            let members = || points.iter().flat_map(|point| &point.members).copied();
            if members().all(|index| !taken[index]) {
                found.push(self.take(members().collect(), merit.is_over_limit, taken));
            }
        }
        !candidates.is_empty()
    }
}
