//! How far two runs' times lie apart when nothing has changed. Deviations are of the logarithm of a time, so
//! 0.01 is 1%.
//!
//! No figure here that the gate uses grows when a row of the second run becomes slower. Otherwise a loss could pass as its own noise.

use std::collections::HashMap;
use std::f64::consts::SQRT_2;

use collbench_core::collective::Placement;
use collbench_run::{Cell, Timing};

use super::matching::Pair;
use super::side::Side;
use crate::statistics::curve::{ChanceError, chance_error, residual};
use crate::statistics::launches::launch_slack_us;
use crate::statistics::{
    Trusted, downward_error, lower_median, robust_deviation, spread_of_repeats, standard_error,
    student_factor,
};

/// No interval shows how processes differ. That is this much time, as a share of the cell's within these bounds.
const LEAST_DEVIATION_US: f64 = 0.5;
const LEAST_DEVIATION: (f64, f64) = (0.01, 0.03);
/// However noisy a cell is, a change of several times this is real.
const MOST_DEVIATION: f64 = 0.12;
/// A log's time is the mean of a few calls, which one late call moves. These are the deviation of a small size, and
/// how far all small sizes may drift together.
const LOG_DEVIATION: f64 = 0.065;
const LOG_DRIFT: f64 = 0.02;
/// Between these sizes they fall to `LOG_LARGE_SHARE` of that, as bandwidth takes over from latency.
const LOG_SIZES: (f64, f64) = ((2u64 << 20) as f64, (1u64 << 30) as f64);
const LOG_LARGE_SHARE: f64 = 0.2;
/// A test's first size also pays for warming up.
const LOG_FIRST_SIZE_FACTOR: f64 = 1.5;
/// In place, where it runs second, that takes at most this many times as long.
const LOG_MOST_SECOND_WARMING: f64 = 4.0;
/// Healthy logs differ by less than this, but for their first size, plus so many times the first run's roughness.
const LOG_MOST_CHANGE: f64 = 0.2;
const LOG_ROUGHNESSES: f64 = 2.5;
/// Scatter is estimated from at least this many sizes, and in bands of twice as many.
const LEAST_SIZES: usize = 12;
const MOST_BANDS: usize = 6;
/// The first run's curve is fitted to this many sizes on either side, and moves a time by at most so many of its errors.
const FIT_REACH: usize = 8;
const MOST_CHANCE_ERRORS: f64 = 3.0;

/// A cell with a time in both runs.
pub struct CellChange<'a> {
    pub pair: &'a Pair<'a>,
    pub first_us: f64,
    pub log_ratio: f64,
    /// The deviation of a loss that the intervals give, if both runs have them.
    pub stated: Option<f64>,
    /// That of `first_us`, going by the first run's other sizes.
    pub first_error: ChanceError,
    is_first_size: bool,
    /// The most of `log_ratio` that counts.
    most_evidence: f64,
    /// What the intervals give, or else what is usual in a log.
    pub deviation: f64,
    /// The same for a loss, which the upper half of the second run's interval casts no doubt on.
    pub loss_deviation: f64,
    /// A change that it may share with its neighbours, so that averaging does not lessen it.
    pub drift: f64,
    /// The parts of `log_ratio` that launching, and the spread of the first run's repeats, may explain.
    pub launch_slack: f64,
    pub repeat_slack: f64,
}

/// One size of a series, or of a pool of series.
pub struct SizeChange {
    pub bytes: u64,
    pub first_us: f64,
    pub log_ratio: f64,
    /// The part of that which no slack explains.
    pub evidence: f64,
    pub stated: f64,
}

/// The noise that the runs themselves show, in bands of time, since short operations vary more.
pub struct Scatter(Vec<Band>);

struct Band {
    up_to_us: f64,
    deviation: f64,
    /// The deviation that the first run's curves show by themselves.
    roughness: f64,
    /// The deviation of a change from those at the sizes next to it.
    unevenness: f64,
    /// The median of the deviations that the intervals give.
    stated: f64,
    sizes: usize,
}

/// Those of the pairs that have a time in both runs.
pub fn cell_changes<'a>(pairs: &'a [Pair<'a>]) -> Vec<CellChange<'a>> {
    let of_series = |series: &'a [Pair<'a>]| {
        series
            .iter()
            .enumerate()
            .filter_map(|(index, pair)| CellChange::of(pair, index == 0 && series.len() > 1))
    };
    let mut changes = Vec::from_iter(pairs.chunk_by(Pair::shares_series_with).flat_map(of_series));
    changes.chunk_by_mut(|a, b| a.pair.shares_series_with(b.pair)).for_each(fit_first_run);
    discount_warming_up(&mut changes);
    changes
}

/// Half of a change's noise is the first run's, and most of that shows against its own curve.
fn fit_first_run(series: &mut [CellChange]) {
    let sizes = Vec::from_iter(series.iter().map(|change| (change.pair.bytes, change.first_us)));
    let error = |Pair { first, .. }: &Pair| {
        Some((stated_variance(first, standard_error, None)? / first.rows.len() as f64).sqrt())
    };
    let errors = Vec::from_iter(series.iter().map(|change| error(change.pair).unwrap_or(0.0)));
    for (at, change) in series.iter_mut().enumerate() {
        let near = at.saturating_sub(FIT_REACH)..sizes.len().min(at + FIT_REACH + 1);
        let noise = lower_median(errors[near.clone()].iter().copied()).unwrap_or(0.0);
        let most = MOST_CHANCE_ERRORS * errors[at];
        let error = chance_error(&sizes[near.clone()], at - near.start, noise);
        change.first_error = ChanceError { share: error.share.clamp(-most, most), ..error };
    }
}

/// Warming up can slow the first row of a log's small first size by any amount. So it counts only as far as the next size or the other
/// placement is slower too.
fn discount_warming_up(changes: &mut [CellChange]) {
    let cell = |at: usize| &changes[at].pair.second.rows[0].cell;
    let is_exposed =
        |it: &CellChange| it.is_first_size && it.stated.is_none() && log_share(it.pair.bytes) == 1.0;
    let firsts = Vec::from_iter((0..changes.len()).filter(|&at| is_exposed(&changes[at])));
    let by_axes = HashMap::<_, _>::from_iter(firsts.iter().map(|&at| (cell(at).axes(), at)));
    let most_evidence = |&at: &usize| {
        let placement = if cell(at).placement == Placement::In { Placement::Out } else { Placement::In };
        let other = by_axes.get(&Cell { placement, ..cell(at).clone() }.axes()).map(|&other| &changes[other]);
        let next = changes.get(at + 1).filter(|next| next.pair.shares_series_with(changes[at].pair));
        let runs_second = placement == Placement::Out && other.is_some();
        let own =
            Some(&changes[at]).filter(|own| runs_second && own.log_ratio > LOG_MOST_SECOND_WARMING.ln());
        (at, [own, other, next].into_iter().flatten().map(|it| it.log_ratio).fold(0.0, f64::max))
    };
    for (at, most) in Vec::from_iter(firsts.iter().map(most_evidence)) {
        changes[at].most_evidence = most;
    }
}

impl<'a> CellChange<'a> {
    fn of(pair: &'a Pair<'a>, is_first_size: bool) -> Option<Self> {
        let (first_us, second_us) = (pair.first.time_us()?, pair.second.time_us()?);
        let row = pair.second.rows[0];
        let slack_us = launch_slack_us(row);
        let stated = stated_deviation(pair, downward_error);
        let log_share = if stated.is_some() { 0.0 } else { log_share(pair.bytes) };
        let repeats = pair.first.rows.len().min(pair.second.rows.len()) as f64;
        let usual = LOG_DEVIATION * log_share * if is_first_size { LOG_FIRST_SIZE_FACTOR } else { 1.0 };
        // The slack for launches already allows for the time by which processes differ.
        let least = if slack_us > 0.0 { LEAST_DEVIATION.0 } else { between_processes(first_us) };
        let deviation =
            |stated: Option<f64>| (stated.unwrap_or(usual) / repeats.sqrt()).clamp(least, MOST_DEVIATION);
        Some(Self {
            pair,
            first_us,
            log_ratio: (second_us / first_us).ln(),
            stated: stated.map(|stated| stated / repeats.sqrt()),
            first_error: ChanceError::default(),
            is_first_size,
            most_evidence: f64::INFINITY,
            deviation: deviation(stated_deviation(pair, standard_error)),
            loss_deviation: deviation(stated),
            drift: LOG_DRIFT * log_share,
            launch_slack: (slack_us / first_us.min(second_us)).ln_1p(),
            repeat_slack: spread_of_repeats(pair.first.timings().map(|timing| timing.median_us), first_us),
        })
    }

    pub fn slack(&self) -> f64 {
        self.launch_slack + self.repeat_slack
    }

    /// The part of the change that the slack cannot explain.
    pub fn evidence(&self) -> f64 {
        (self.log_ratio - self.log_ratio.clamp(-self.slack(), self.slack())).min(self.most_evidence)
    }
}

type ErrorOf = fn(&Timing) -> Option<f64>;

/// The deviation of one repeat's change, if both runs have intervals.
fn stated_deviation(pair: &Pair, second_error: ErrorOf) -> Option<f64> {
    let first = stated_variance(&pair.first, standard_error, None)?;
    // A sweep's row whose time has been edited beyond its interval is not a log's.
    let second = stated_variance(&pair.second, second_error, Some(0.0))?;
    // Which group's interval a ranked pair has depends on the second run's times.
    Some((first + if pair.is_ranked { first } else { second }).sqrt())
}

/// The mean over the repeats, if all have intervals. `if_edited` is the error of a time outside its interval.
fn stated_variance(side: &Side, error: ErrorOf, if_edited: Option<f64>) -> Option<f64> {
    let error = |timing: Timing| {
        timing.interval_us().and(error(&timing)).or(if_edited.filter(|_| timing.samples > 0))
    };
    let errors = side.timings().map(error).collect::<Option<Vec<f64>>>()?;
    Some(errors.iter().map(|error| error * error).sum::<f64>() / errors.len() as f64)
}

pub fn between_processes(time_us: f64) -> f64 {
    (LEAST_DEVIATION_US / time_us).clamp(LEAST_DEVIATION.0, LEAST_DEVIATION.1)
}

fn log_share(bytes: u64) -> f64 {
    let progress = (bytes as f64 / LOG_SIZES.0).ln() / (LOG_SIZES.1 / LOG_SIZES.0).ln();
    1.0 - (1.0 - LOG_LARGE_SHARE) * progress.clamp(0.0, 1.0)
}

impl Scatter {
    /// Takes sequences by rising size. Noise shows in two ways: the first run's times depart from the line between their
    /// neighbours, and the second run is faster here and there. A change of protocol also does the first, and a real
    /// gain the second, so the lesser counts.
    pub fn of(sequences: &[Vec<SizeChange>]) -> Self {
        let mut sizes =
            Vec::from_iter(sequences.iter().flat_map(|sequence| sequence.windows(3)).map(|three| {
                let first = residual([0, 1, 2].map(|at| (three[at].bytes, three[at].first_us)));
                let second = residual(
                    [0, 1, 2].map(|at| (three[at].bytes, three[at].first_us * three[at].log_ratio.exp())),
                );
                (first, second, &three[1])
            }));
        if sizes.len() < LEAST_SIZES {
            return Self(Vec::new());
        }
        // Banded by its own time, a size that was fast by chance would join others that then all look slower.
        sizes.sort_by(|a, b| a.0.line_us.total_cmp(&b.0.line_us));
        let bands = (sizes.len() / (2 * LEAST_SIZES)).clamp(1, MOST_BANDS);
        let bands = sizes.chunks(sizes.len().div_ceil(bands)).map(|sizes| {
            // A change has the noise of two runs.
            let of_change =
                |noises: Vec<f64>| SQRT_2 * robust_deviation(noises, Trusted::FOUR_FIFTHS).unwrap_or(0.0);
            let roughness = of_change(sizes.iter().map(|(first, ..)| first.noise()).collect());
            let gains =
                sizes.iter().map(|(.., size)| size.evidence.clamp(-3.0 * MOST_DEVIATION, 0.0).powi(2));
            Band {
                up_to_us: sizes[sizes.len() - 1].0.line_us,
                // Half of all noise is a gain.
                deviation: roughness.min((2.0 * gains.sum::<f64>() / sizes.len() as f64).sqrt()),
                roughness,
                unevenness: of_change(
                    sizes.iter().map(|(first, second, _)| second.noise_beside(first)).collect(),
                ),
                stated: lower_median(sizes.iter().map(|(.., size)| size.stated)).unwrap_or(0.0),
                sizes: sizes.len(),
            }
        });
        Self(bands.collect())
    }

    /// `None` if the runs are too small to show it. A slower row can raise it, so the gate must not use it.
    pub fn unevenness(&self, time_us: f64) -> Option<f64> {
        Some(self.band(time_us)?.unevenness)
    }

    /// The deviation at a time, or 0 if the runs are too small to show it.
    pub fn at(&self, time_us: f64) -> f64 {
        self.band(time_us).map_or(0.0, |band| band.deviation.min(MOST_DEVIATION))
    }

    /// The same, widened for having been estimated from few sizes.
    pub fn cautious(&self, time_us: f64, critical: f64) -> f64 {
        let widened = |band: &Band| band.deviation * student_factor(band.sizes, critical);
        self.band(time_us).map_or(0.0, widened).min(MOST_DEVIATION)
    }

    /// The deviation that the intervals usually give at a time. One cell's own may be too small by chance.
    pub fn stated(&self, time_us: f64) -> f64 {
        self.band(time_us).map_or(0.0, |band| band.stated.min(MOST_DEVIATION))
    }

    /// A change that is real whatever is usual in logs, since the first run is too smooth for such noise.
    pub fn surely_real(&self, change: &CellChange) -> f64 {
        let band = self.band(change.first_us).filter(|_| change.stated.is_none() && !change.is_first_size);
        band.map_or(f64::INFINITY, |band| LOG_MOST_CHANGE + LOG_ROUGHNESSES * band.roughness)
    }

    fn band(&self, time_us: f64) -> Option<&Band> {
        self.0.iter().find(|band| time_us <= band.up_to_us).or(self.0.last())
    }
}
