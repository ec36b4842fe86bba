//! Builds each setting's curve of time against size from the measurements of one collective on one shape.
//!
//! A setting is compared with the defaults within each variant, such as a data type. A rule cannot tell variants apart,
//! so the ratios are then combined into one.

use std::collections::{BTreeMap, BTreeSet};

use super::doubt;
use super::measurements::{AtSize, Measurement};
use super::outliers::MOST_REPEAT_RATIO;
use crate::statistics::{Estimate, Margin, lower_median};
use crate::tune::calls::Variant;
use crate::tune::setting::{JobSetting, Pair};

/// A gap in a curve is bridged if the sizes on either side are no further apart than this.
const MAX_BRIDGED_RATIO: f64 = 17.0;
/// The least relative standard error of the defaults' time where it is bridged.
const LEAST_BRIDGED_ERROR: f64 = 0.04;
/// The standard errors by which a variant must be slower for that to count where it cannot be measured.
const Z_VETO: f64 = 3.0;

#[derive(Clone)]
pub struct Curve {
    pub setting: JobSetting,
    pub points: Vec<Option<Point>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub time: Estimate,
    /// The logarithm of the time that the other rows support, over this one. It is 0 if they bear it out.
    pub doubt: f64,
    /// The same for the straight line between the sizes on either side, if only this row shows a bend that favours a rule.
    pub lone_bend: f64,
    /// Whether no repeat, and no other setting that may have run the same, took as long.
    pub is_lone: bool,
    /// How far the time would move without one of its repeats.
    pub(super) most_doubt: f64,
    /// Whether the time comes from the sizes on either side.
    pub is_bridged: bool,
    /// Whether that is for a row of the defaults that is missing.
    pub is_lost: bool,
    /// Whether it ran a barred setting.
    pub(super) is_tainted: bool,
    /// What the engine reported running.
    pub pair_used: Option<Pair>,
    pub channels_used: Option<u32>,
}

/// A setting that at one size is faster than the defaults for one variant, and slower for another.
pub struct Conflict {
    pub setting: JobSetting,
    pub bytes: u64,
    /// Each with its time over that of the defaults.
    pub fast: (Variant, Estimate),
    pub slow: (Variant, Estimate),
}

pub struct CurveBuilder<'a> {
    pub measurements: &'a BTreeMap<u64, AtSize>,
    /// In order.
    pub settings: Vec<JobSetting>,
    pub noise: f64,
    pub tolerance: f64,
    /// Whether the defaults were swept. A time then counts only beside theirs.
    pub has_baseline: bool,
}

/// A variant's points, by setting and size.
pub(super) type Grid = Vec<Vec<Option<Point>>>;

/// The position of a size, and the defaults' time there.
type Side = (usize, Estimate);

impl Curve {
    /// What is left of it to choose from.
    pub(super) fn untainted(&self) -> Self {
        let points = self.points.iter().map(|point| point.filter(|it| !it.is_tainted)).collect();
        Self { setting: self.setting, points }
    }

    pub fn time(&self, at: usize) -> Option<Estimate> {
        Some(self.points[at]?.time)
    }
}

impl Point {
    pub fn ran(&self) -> Option<(Pair, u32)> {
        self.pair_used.zip(self.channels_used)
    }

    pub fn scaled(self, factor: f64) -> Self {
        Self { time: self.time.shifted(factor.ln()), ..self }
    }

    /// From a time over the defaults', the point at another size, where they take `baseline`.
    fn bridging(self, baseline: Estimate) -> Self {
        let time = self.time.shifted(baseline.log);
        Self { time, is_bridged: true, is_lone: false, pair_used: None, channels_used: None, ..self }
    }

    /// The time that the other rows support.
    pub fn supported_us(self) -> f64 {
        self.time.shifted(self.doubt).value()
    }

    /// Its time over another's, without the row in doubt that flatters it more, and so without that row's noise. Nor does a
    /// gap in the other excuse a loss.
    pub fn at_worst_over(self, other: Self) -> Estimate {
        let (ratio, doubt) = (self.time.over(other.time), self.doubt_against(other));
        let variance = 2.0 * self.time.variance.min(other.time.variance);
        if doubt > 0.0 || other.is_bridged { Estimate { variance, ..ratio.shifted(doubt) } } else { ratio }
    }

    /// By how much its time over another's grows, as a logarithm, if the one that flatters it more is disbelieved.
    pub fn doubt_against(self, other: Self) -> f64 {
        if self.time == other.time { 0.0 } else { self.doubt.max(-other.doubt).max(0.0) }
    }
}

impl CurveBuilder<'_> {
    pub fn build(&self) -> (Vec<Curve>, Vec<Conflict>) {
        let variants = BTreeSet::from_iter(self.measurements.values().flat_map(|at| at.variants.keys()));
        let mut grids = Vec::from_iter(variants.iter().map(|variant| self.grid(variant)));
        doubt::add_doubts(&mut grids, &self.settings, &Vec::from_iter(self.measurements.keys().copied()));
        let mut grids = Vec::from_iter(variants.into_iter().zip(grids));
        grids.iter_mut().for_each(|(variant, grid)| self.bridge_gaps(grid, variant));
        let mut conflicts = Vec::new();
        let mut curves =
            Vec::from_iter(self.settings.iter().map(|&setting| Curve { setting, points: Vec::new() }));
        let ever_ran =
            |grid: &Grid| Vec::from_iter(grid.iter().map(|points| points.iter().any(Option::is_some)));
        let ran = Vec::from_iter(grids.iter().map(|(_, grid)| ever_ran(grid)));
        let sides = Vec::from_iter(grids.iter().map(|(_, grid)| self.sides_of_gaps(grid)));
        for (at, (&bytes, measurements)) in self.measurements.iter().enumerate() {
            let baselines = self.baselines(&grids, at);
            let baseline = Estimate::mean(baselines.iter().map(|&(_, time)| time)).unwrap_or_default();
            for (which, curve) in curves.iter_mut().enumerate() {
                let is_refused = curve.setting.pair.is_some_and(|pair| measurements.refused.contains(&pair));
                let counts = |&&(variant, _): &&(usize, Estimate)| {
                    let is_timed = grids[variant].1[which][at].is_some();
                    is_timed || !self.has_baseline || ran[variant][which] && !is_refused
                };
                let ratio = |&(variant, baseline): &(usize, Estimate)| {
                    let (variant, point) = (grids[variant].0, grids[variant].1[which][at]?);
                    Some((variant, Estimate { log: point.time.log - baseline.log, ..point.time }, point))
                };
                let ratios = baselines.iter().filter(counts).map(ratio).collect::<Option<Vec<_>>>();
                let ratios = ratios.unwrap_or_default();
                let tolerance = if self.has_baseline { self.tolerance } else { f64::INFINITY };
                let combined = Estimate::of_variants(ratios.iter().map(|&(_, ratio, _)| ratio), tolerance);
                let point = combined.map(|ratio| Point {
                    time: Estimate { log: baseline.log + ratio.log, ..ratio },
                    doubt: ratios.iter().map(|(.., point)| point.doubt).sum::<f64>() / ratios.len() as f64,
                    lone_bend: ratios.iter().map(|(.., point)| point.lone_bend).sum::<f64>()
                        / ratios.len() as f64,
                    is_lone: matches!(ratios[..], [(.., only)] if only.is_lone),
                    is_tainted: ratios.iter().any(|(.., point)| point.is_tainted),
                    ..ratios[0].2
                });
                // One that ran at other sizes counts with what it shows on both sides.
                let around =
                    Vec::from_iter(grids.iter().zip(&sides).filter_map(|((variant, grid), sides)| {
                        Some((*variant, least_change(&grid[which], sides[at]?)?))
                    }));
                let is_untried =
                    !is_refused && !baselines.is_empty() && !baselines.iter().any(|it| counts(&it));
                let worst = around.iter().map(|(_, side)| *side).max_by(|a, b| a.time.total_cmp(&b.time));
                let bridged = worst.filter(|_| is_untried).map(|side| side.bridging(baseline));
                curve.points.push(point.or(bridged));
                // A variant without a time of the defaults can still show a loss against the others'.
                let unbased = (0..grids.len()).filter(|&variant| baselines.iter().all(|it| it.0 != variant));
                let ratios =
                    ratios.into_iter().chain(unbased.filter_map(|variant| ratio(&(variant, baseline))));
                let around = around.into_iter().map(|(variant, side)| (variant, side.time));
                let ratios = ratios.map(|(variant, ratio, _)| (variant, ratio)).chain(around);
                conflicts.extend(conflict(curve.setting, bytes, &Vec::from_iter(ratios), tolerance));
            }
        }
        conflicts.retain(|conflict| conflict.setting != JobSetting::DEFAULTS);
        conflicts.iter().for_each(|conflict| _ = self.veto(conflict, &grids, &mut curves));
        (curves, conflicts)
    }

    /// For each size at which a variant has no time of the defaults, those on either side, if they are near.
    fn sides_of_gaps(&self, grid: &Grid) -> Vec<Option<[Side; 2]>> {
        let sizes = Vec::from_iter(self.measurements.keys().copied());
        let mut sides = vec![None; sizes.len()];
        let Ok(own) = self.settings.binary_search(&JobSetting::DEFAULTS) else { return sides };
        let known = Vec::from_iter((0..sizes.len()).filter_map(|at| Some((at, grid[own][at]?.time))));
        for two in known.windows(2).filter(|two| may_bridge(sizes[two[0].0], sizes[two[1].0])) {
            sides[two[0].0 + 1..two[1].0].fill(Some([two[0], two[1]]));
        }
        sides
    }

    /// A setting that slows a variant is not used at the sizes around, until that variant can be compared again.
    fn veto(&self, conflict: &Conflict, grids: &[(&Variant, Grid)], curves: &mut [Curve]) -> Option<()> {
        let margin = Margin::new(self.tolerance, Z_VETO);
        let (_, grid) = grids.iter().find(|(variant, _)| **variant == conflict.slow.0)?;
        let baseline = &grid[self.settings.binary_search(&JobSetting::DEFAULTS).ok()?];
        let which = self.settings.binary_search(&conflict.setting).ok()?;
        let points = &mut curves[which].points;
        if margin.is_exceeded_by(conflict.slow.1) && margin.is_exceeded_by(conflict.fast.1.inverse()) {
            let at = self.measurements.range(..conflict.bytes).count();
            let is_unknown = |&at: &usize| baseline[at].and(grid[which][at]).is_none();
            let around =
                (0..at).rev().take_while(is_unknown).chain((at + 1..points.len()).take_while(is_unknown));
            around.chain(Some(at).filter(is_unknown)).for_each(|at| points[at] = None);
        }
        Some(())
    }

    /// The positions of the variants that count at a size, each with the defaults' time.
    fn baselines(&self, grids: &[(&Variant, Grid)], at: usize) -> Vec<(usize, Estimate)> {
        if self.has_baseline {
            let Ok(own) = self.settings.binary_search(&JobSetting::DEFAULTS) else { return Vec::new() };
            let baseline = |(variant, (_, grid)): (usize, &(_, Grid))| Some((variant, grid[own][at]?.time));
            return grids.iter().enumerate().filter_map(baseline).collect();
        }
        // A setting then needs a time in each variant, and one with few settings would only veto the rest.
        let timed = |(_, grid): &(_, Grid)| grid.iter().filter(|points| points[at].is_some()).count();
        let most = grids.iter().map(timed).max().unwrap_or(0);
        (0..grids.len())
            .filter(|&variant| 2 * timed(&grids[variant]) > most)
            .map(|it| (it, Estimate::default()))
            .collect()
    }

    fn grid(&self, variant: &Variant) -> Grid {
        let mut grid: Grid = vec![Vec::new(); self.settings.len()];
        for at in self.measurements.values() {
            let mut candidates = at.variants.get(variant).cloned().unwrap_or_default();
            candidates.sort_by_key(|measurement| measurement.setting);
            for (points, &setting) in grid.iter_mut().zip(&self.settings) {
                points.push(repeats_of(&candidates, setting).and_then(|repeats| point(repeats, self.noise)));
            }
        }
        grid
    }

    /// Sizes that only some settings ran at must not cut the others' ranges in two.
    fn bridge_gaps(&self, grid: &mut Grid, variant: &Variant) {
        let (sizes, measurements): (Vec<u64>, Vec<&AtSize>) = self.measurements.iter().unzip();
        let mut bridges = Vec::new();
        for (which, (points, setting)) in grid.iter().zip(&self.settings).enumerate() {
            let known = Vec::from_iter((0..sizes.len()).filter(|&at| points[at].is_some()));
            let can_run = |&at: &usize| {
                measurements[at].variants.contains_key(variant)
                    && setting.pair.is_none_or(|pair| !measurements[at].refused.contains(&pair))
            };
            for two in known.windows(2).filter(|two| may_bridge(sizes[two[0]], sizes[two[1]])) {
                for at in (two[0] + 1..two[1]).filter(can_run) {
                    let of_sides = two.iter().filter_map(|&side| points[side]).map(|it| it.doubt / 2.0).sum();
                    // A size that few settings ran at only refines a crossover, and the defaults lost no row there.
                    let ran = |at: usize| measurements[at].variants.get(variant).map_or(0, Vec::len);
                    let is_lost =
                        *setting == JobSetting::DEFAULTS && 2 * ran(at) >= ran(two[0]).min(ran(two[1]));
                    let of_gap =
                        |time| doubt::of_gap(points, &sizes, at, time, self.noise).filter(|_| is_lost);
                    let point = |time| Point {
                        time,
                        doubt: of_gap(time).unwrap_or(of_sides),
                        lone_bend: two
                            .iter()
                            .filter_map(|&side| points[side])
                            .map(|it| it.lone_bend / 2.0)
                            .sum(),
                        is_lone: false,
                        is_lost,
                        most_doubt: f64::INFINITY,
                        is_bridged: true,
                        is_tainted: two.iter().filter_map(|&side| points[side]).any(|it| it.is_tainted),
                        pair_used: None,
                        channels_used: None,
                    };
                    bridges.push((
                        which,
                        at,
                        self.bridge(grid, which, &sizes, [two[0], at, two[1]]).map(point),
                    ));
                }
            }
        }
        bridges.into_iter().for_each(|(which, at, point)| grid[which][at] = point);
    }

    /// A setting's time at the middle of three sizes. It is as far behind the best there as it is on either side, among
    /// the settings that ran at all three. Without any, it lies on a straight line.
    fn bridge(&self, grid: &Grid, which: usize, sizes: &[u64], three: [usize; 3]) -> Option<Estimate> {
        let (below, above) = (grid[which][three[0]]?.time, grid[which][three[2]]?.time);
        let [low, middle, high] = three.map(|at| sizes[at]);
        let best_of = |curves: &[Vec<Option<Point>>]| {
            let logs = |points: &Vec<Option<Point>>| {
                Some([points[three[0]]?.time.log, points[three[1]]?.time.log, points[three[2]]?.time.log])
            };
            curves.iter().filter_map(logs).reduce(|a, b| [0, 1, 2].map(|at| a[at].min(b[at])))
        };
        // The engine's own choices come first. They change at much the same sizes under every limit.
        let owns = self.settings.partition_point(|setting| setting.pair.is_none());
        let like_it = best_of(&grid[..owns]).filter(|_| which < owns);
        let variance = below.variance + above.variance;
        let Some(best) = like_it.or_else(|| best_of(grid)) else {
            let share = (middle - low) as f64 / (high - low) as f64;
            return Some(Estimate {
                log: (below.value() * (1.0 - share) + above.value() * share).ln(),
                variance,
            });
        };
        let share = (log_size(middle) - log_size(low)) / (log_size(high) - log_size(low));
        let (before, after) = (below.log - best[0], above.log - best[2]);
        // Every gain rests on the defaults, which may do well or badly anywhere between the two sides.
        let error = if self.settings[which] == JobSetting::DEFAULTS {
            (before.abs().max(after.abs()) / 2.0).max(LEAST_BRIDGED_ERROR)
        } else {
            0.0
        };
        Some(Estimate {
            log: best[1] + before * (1.0 - share) + after * share,
            variance: variance + error * error,
        })
    }
}

fn may_bridge(low: u64, high: u64) -> bool {
    log_size(high) - log_size(low) <= MAX_BRIDGED_RATIO.ln()
}

/// A setting's point, with its time over the defaults', on the side where they differ less. It must gain on both or lose on both.
fn least_change(points: &[Option<Point>], sides: [Side; 2]) -> Option<Point> {
    let [below, above] =
        sides.map(|(at, baseline)| points[at].map(|it| Point { time: it.time.over(baseline), ..it }));
    let (below, above) = below.zip(above).filter(|(below, above)| below.time.log * above.time.log > 0.0)?;
    Some(if below.time.log.abs() < above.time.log.abs() { below } else { above })
}

fn conflict(
    setting: JobSetting,
    bytes: u64,
    ratios: &[(&Variant, Estimate)],
    tolerance: f64,
) -> Option<Conflict> {
    let ratios = || ratios.iter().copied();
    let fast = ratios().min_by(|a, b| a.1.total_cmp(&b.1)).filter(|fast| fast.1.log < 0.0)?;
    let slow = ratios().max_by(|a, b| a.1.total_cmp(&b.1))?;
    (slow.1.log > tolerance.ln_1p()).then(|| Conflict {
        setting,
        bytes,
        fast: (fast.0.clone(), fast.1),
        slow: (slow.0.clone(), slow.1),
    })
}

/// The mean of some repeats. It is no surer than their spread allows.
fn point(repeats: &[Measurement], noise: f64) -> Option<Point> {
    let times = || repeats.iter().map(|measurement| Estimate::of(&measurement.timing, noise));
    let (mean, count) = (Estimate::mean(times())?, repeats.len() as f64);
    let squares: f64 = times().map(|time| (time.log - mean.log).powi(2)).sum();
    let seen = squares / (count * (count - 1.0).max(1.0));
    // Chance alone often spreads a few repeats to twice their noise.
    let variance = if seen > 9.0 * mean.variance { seen } else { mean.variance };
    let Measurement { setting, pair_used, channels_used, .. } = repeats[0];
    // Exact repeats are one row that was given twice.
    let are_distinct = times().any(|time| time.log != mean.log);
    let furthest = times().map(|time| (time.log - mean.log).abs()).fold(0.0, f64::max);
    let most_doubt = if are_distinct { furthest / (count - 1.0) } else { f64::INFINITY };
    let time = Estimate { variance, ..mean };
    // Counts that a size does not fill run the same. If they differ this much, the slowest may be the right one.
    let (least, most) = (times().min_by(Estimate::total_cmp)?, times().max_by(Estimate::total_cmp)?);
    let is_split = setting.pair.is_some() && most.over(least).value() > MOST_REPEAT_RATIO;
    // If they differ beyond their noise, the middle one may be.
    let middle =
        lower_median(times().map(|time| -time.log)).filter(|_| setting.pair.is_some() && variance == seen);
    let above_mean = middle.map(|log| -log - mean.log).filter(|&it| it > doubt::LEAST_DOUBT);
    let doubt = if is_split { most.log - mean.log } else { above_mean.unwrap_or(0.0) };
    let is_tainted = repeats.iter().any(|measurement| measurement.is_tainted);
    Some(Point {
        time,
        doubt,
        lone_bend: 0.0,
        is_lone: !are_distinct,
        most_doubt,
        is_bridged: false,
        is_lost: false,
        is_tainted,
        pair_used,
        channels_used,
    })
}

/// The measurements of what a setting runs. A size too small to fill a ceiling runs the same under any higher one.
///
/// `candidates` must be in order of setting.
fn repeats_of(candidates: &[Measurement], setting: JobSetting) -> Option<&[Measurement]> {
    let up_to = &candidates[..candidates.partition_point(|measurement| measurement.setting <= setting)];
    let nearest = up_to.last()?.setting;
    let repeats = &up_to[up_to.partition_point(|measurement| measurement.setting < nearest)..];
    let is_same = nearest.pair == setting.pair
        && repeats.iter().any(|measurement| measurement.asked >= setting.channels);
    is_same.then_some(repeats)
}

/// A size's place on the logarithmic axis.
pub fn log_size(bytes: u64) -> f64 {
    (bytes as f64).max(0.5).ln()
}
