//! What the other rows make of each time, so that no advice depends on a single row.
//!
//! An outlier is so far off that it is dropped. A row that is only somewhat off may be a real bend, so it stays, with a
//! *doubt*: the logarithm of the time that the other rows give it, over its own. Advice must hold either way.

use super::curves::{Grid, Point};
use super::outliers::MOST_REPEAT_RATIO;
use crate::statistics::curve::{Interval, Neighbour, REACH, in_line};
use crate::statistics::{Estimate, lower_median};
use crate::tune::setting::JobSetting;

/// Real curves are this uneven.
pub const LEAST_DOUBT: f64 = 0.04;
/// The standard errors allowed to a row, to each row that it is judged by, and between two that took the same time.
const Z_ROW: f64 = 2.0;
const Z_NEIGHBOUR: f64 = 1.0;
const Z_SAME: f64 = 2.5;
/// Those by which a lead must change. It is set against the best of several.
const Z_LEAD: f64 = 3.5;
/// Another curve bends likewise if it does so by this share as much.
const SHARED_BEND: f64 = 0.5;
/// A disturbance can outlast a cell, but the engine's own choice is really slow if it is so at more sizes in a row.
pub const MOST_DISTURBED: usize = 2;
/// The defaults' channels are of use where a limit takes this many times as long.
const CLEAR_LEAD: f64 = 1.15;

/// One setting's measured points in one variant, each with the position of its size.
struct MeasuredCurve<'a> {
    sizes: &'a [u64],
    points: Vec<(usize, Point)>,
    /// Whether it is the engine's own choice, against which gains are measured.
    is_own: bool,
    /// By size, the times of forced settings that ran the same.
    duplicates: Vec<Option<Interval>>,
}

/// One of the points at a size.
#[derive(Clone, Copy)]
struct Entry {
    variant: usize,
    which: usize,
    point: Point,
}

/// Each of `grids` is a variant's, with a curve for each of `settings`, and without bridged points.
pub fn add_doubts(grids: &mut [Grid], settings: &[JobSetting], sizes: &[u64]) {
    let mut by_size = vec![Vec::new(); sizes.len()];
    for (variant, grid) in grids.iter().enumerate() {
        for which in 0..settings.len() {
            let curve = MeasuredCurve::of(grid, settings, which, sizes);
            for (index, (&(at, point), doubt)) in curve.points.iter().zip(curve.doubts()).enumerate() {
                let lone_bend = curve.bend(index).unwrap_or(0.0);
                by_size[at].push(Entry { variant, which, point: Point { doubt, lone_bend, ..point } });
            }
        }
    }
    for (at, entries) in by_size.iter().enumerate() {
        for &entry @ Entry { variant, which, point } in entries {
            let counts = |doubt: f64| {
                Some(doubt.clamp(-point.most_doubt, point.most_doubt)).filter(|it| it.abs() > LEAST_DOUBT)
            };
            let if_lone = |of: fn(&Point) -> f64| {
                counts(of(&point)).filter(|_| !is_borne_out(entry, of, entries, at, grids, settings))
            };
            let (by_sizes, lone_bend) = (if_lone(|it| it.doubt), if_lone(|it| it.lone_bend).unwrap_or(0.0));
            let by_channels = match settings[which] {
                JobSetting::DEFAULTS => of_lost_lead(&grids[variant], settings, at),
                JobSetting { pair: Some(_), .. } => of_lone_lead(&grids[variant], settings, which, at),
                _ => None,
            };
            let doubts = by_sizes.into_iter().chain(by_channels.and_then(counts));
            let doubt = doubts.max_by(|a, b| a.abs().total_cmp(&b.abs()));
            let doubt = doubt.or(grids[variant][which][at].map(|it| it.doubt)).unwrap_or(0.0);
            let is_lone = point.is_lone && !entries.iter().any(|other| is_duplicate(entry, other, settings));
            grids[variant][which][at] = Some(Point { doubt, lone_bend, is_lone, ..point });
        }
    }
}

/// Whether another setting took as long, and ran the same as far as the rows tell.
fn is_duplicate(entry: Entry, other: &Entry, settings: &[JobSetting]) -> bool {
    let ratio = entry.point.time.over(other.point.time);
    let is_alike = match entry.point.ran() {
        Some(ran) => other.point.ran() == Some(ran),
        None => settings[other.which].pair == settings[entry.which].pair,
    };
    is_alike && other.which != entry.which && ratio.log.abs() <= LEAST_DOUBT.max(Z_SAME * ratio.deviation())
}

/// The doubt of the defaults' time, if they fall back against the highest limit: from a clear lead at the sizes just below, at
/// one size or an end alone, or although both may have run the same. Where the engine changes its choice, no line through its
/// times shows a stray.
fn of_lost_lead(grid: &Grid, settings: &[JobSetting], at: usize) -> Option<f64> {
    let owns = &grid[..settings.partition_point(|setting| setting.pair.is_none())];
    let (defaults, limits) = owns.split_first()?;
    let limited = limits.iter().rfind(|points| points[at].is_some())?;
    let ran = |at: usize| [defaults, limited].map(|points| points[at].as_ref().and_then(Point::ran));
    let ran_the_same = |at: usize| matches!(ran(at), [Some(one), Some(other)] if one == other);
    let ratio = |at: usize| Some(defaults[at]?.time.over(limited[at]?.time));
    let [below, above] =
        around(at, defaults.len(), |other| ratio(other).filter(|_| !ran_the_same(at) || ran_the_same(other)));
    let is_far_behind = |at: &usize| ratio(*at).is_some_and(|it| it.value() > MOST_REPEAT_RATIO);
    let timed = (0..defaults.len()).filter(|&at| ratio(at).is_some());
    let is_among = |end: Vec<usize>| end.len() <= MOST_DISTURBED && end.contains(&at);
    let is_lone_start = is_among(timed.clone().take_while(is_far_behind).collect());
    let is_lone_end = is_among(timed.rev().take_while(is_far_behind).collect());
    let keep_up = |side: &[Estimate]| side.first().is_some_and(|it| it.log <= LEAST_DOUBT);
    let is_lone_peak = ratio(at)?.value() > CLEAR_LEAD && keep_up(&below) && keep_up(&above);
    let usual = match ran(at) {
        _ if is_lone_peak && !ran_the_same(at) => std::cmp::min_by(below[0], above[0], Estimate::total_cmp),
        _ if ran_the_same(at) => below.into_iter().chain(above).min_by(Estimate::total_cmp)?,
        _ if is_lone_start || is_lone_end => below.into_iter().chain(above).min_by(Estimate::total_cmp)?,
        [None, None] => below.into_iter().min_by(Estimate::total_cmp)?,
        _ => below.into_iter().min_by(Estimate::total_cmp).filter(|it| it.value() * CLEAR_LEAD < 1.0)?,
    };
    beyond_noise(ratio(at)?.over(usual)).map(|lost| -lost)
}

/// The doubt of a forced setting's time, if it leads the same pair on the next count by more than at the sizes around.
fn of_lone_lead(grid: &Grid, settings: &[JobSetting], which: usize, at: usize) -> Option<f64> {
    let own = grid[which][at]?.time;
    let is_other_row = |&other: &usize| grid[other][at].is_some_and(|point| point.time != own);
    let has_pair = |&other: &usize| settings[other].pair == settings[which].pair;
    let fewer = (0..which).rev().take_while(has_pair).find(is_other_row);
    let more = (which + 1..settings.len()).take_while(has_pair).find(is_other_row);
    let further_lead = |other: usize| {
        let ratio = |at: usize| Some(grid[which][at]?.time.over(grid[other][at]?.time));
        let sides =
            around(at, grid[which].len(), ratio).map(|side| side.into_iter().max_by(Estimate::total_cmp));
        Some(sides.into_iter().flatten().min_by(Estimate::total_cmp)?.over(ratio(at)?))
    };
    beyond_noise(more.into_iter().chain(fewer).find_map(further_lead)?)
}

/// The nearest ratios below a size and above it. One on each side is beyond a disturbance at that size.
fn around(at: usize, sizes: usize, ratio: impl Fn(usize) -> Option<Estimate>) -> [Vec<Estimate>; 2] {
    let below = (0..at).rev().filter_map(&ratio).take(MOST_DISTURBED);
    [below.collect(), (at + 1..sizes).filter_map(&ratio).take(MOST_DISTURBED).collect()]
}

fn beyond_noise(ratio: Estimate) -> Option<f64> {
    (ratio.log > Z_LEAD * ratio.deviation()).then_some(ratio.log)
}

/// A real bend shows in the same algorithm and protocol on other channels or in another variant, or else in half of all settings.
fn is_borne_out(
    entry: Entry,
    bend: fn(&Point) -> f64,
    all: &[Entry],
    at: usize,
    grids: &[Grid],
    settings: &[JobSetting],
) -> bool {
    let curve = |entry: &Entry| &grids[entry.variant][entry.which];
    let own = curve(&entry);
    let is_timed = |at: &usize| own[*at].is_some();
    let nearby = [(0..at).rfind(is_timed), Some(at), (at + 1..own.len()).find(is_timed)];
    let keeps_step = |other: &Entry| {
        let ratio = |at: usize| Some(own[at]?.time.over(curve(other)[at]?.time));
        nearby.iter().flatten().all(|&at| ratio(at).is_some_and(|it| it.log.abs() <= Z_SAME * it.deviation()))
    };
    // Forced settings share a row where the size does not fill their channels.
    let is_same_row = |other: &Entry| match settings[entry.which].pair {
        Some(_) => other.point.time == entry.point.time,
        None => (other.variant, other.which) == (entry.variant, entry.which),
    };
    let others = Vec::from_iter(all.iter().filter(|other| !is_same_row(other)));
    let mut related = others.clone();
    related.retain(|other| settings[other.which].pair == settings[entry.which].pair);
    let half_bend = |entries: &[&Entry]| {
        let bending =
            entries.iter().filter(|other| bend(&other.point) / bend(&entry.point) > SHARED_BEND).count();
        2 * bending >= entries.len().max(1)
    };
    related.iter().any(|other| keeps_step(other)) || half_bend(&related) || half_bend(&others)
}

/// The doubt of a `time` that bridges a gap in the defaults, which may change their choice anywhere in it.
pub fn of_gap(points: &[Option<Point>], sizes: &[u64], at: usize, time: Estimate, noise: f64) -> Option<f64> {
    let neighbour =
        |at: usize| Some(Neighbour { bytes: sizes[at], time: Interval::at(points[at]?.supported_us()) });
    let below = Vec::from_iter((0..at).rev().filter_map(neighbour).take(REACH));
    let above = Vec::from_iter((at + 1..sizes.len()).filter_map(neighbour).take(REACH));
    let doubt = in_line(sizes[at], &below, &above)?.least_us.ln() - time.log;
    (-doubt > LEAST_DOUBT.max(Z_ROW * noise)).then_some(doubt)
}

impl<'a> MeasuredCurve<'a> {
    fn of(grid: &Grid, settings: &[JobSetting], which: usize, sizes: &'a [u64]) -> Self {
        let points = Vec::from_iter((0..sizes.len()).filter_map(|at| Some((at, grid[which][at]?))));
        let forced = &grid[settings.partition_point(|setting| setting.pair.is_none())..];
        let is_own = settings[which].pair.is_none();
        let same_as_own = |at: usize| {
            let own = grid[which][at].filter(|_| is_own)?.ran()?;
            let same = forced.iter().filter_map(|points| points[at]).filter(|other| other.ran() == Some(own));
            same.map(|other| Interval::at(other.time.value())).reduce(Interval::hull)
        };
        let mut duplicates = Vec::from_iter((0..sizes.len()).map(same_as_own));
        // A report leaves out some of what ran, so they count only if they usually agree.
        let distance = |&(at, point): &(usize, Point)| Some(duplicates[at]?.excess(point.time.value()).ln());
        if lower_median(points.iter().filter_map(distance)) > Some(LEAST_DOUBT) {
            duplicates.fill(None);
        }
        Self { sizes, points, is_own, duplicates }
    }

    /// The logarithm of the straight line through a point's neighbours over its time, if that favours a rule.
    fn bend(&self, index: usize) -> Option<f64> {
        let (at, point) = self.points[index];
        let neighbour = |index: Option<usize>| {
            let (at, point) = self.points.get(index?)?;
            Some(Neighbour { bytes: self.sizes[*at], time: Interval::at(point.time.value()) })
        };
        let below = neighbour(index.checked_sub(1))?;
        let line = match neighbour(Some(index + 1)) {
            Some(above) => below.between(&above, self.sizes[at]),
            None => below.extended(&neighbour(index.checked_sub(2))?, self.sizes[at]),
        };
        let bend = line.middle_us().ln() - point.time.log;
        let favour = if self.is_own { -bend } else { bend };
        (self.duplicates[at].is_none() && favour > Z_ROW * point.time.deviation()).then_some(bend)
    }

    /// That of each point.
    fn doubts(&self) -> Vec<f64> {
        let count = self.points.len();
        let mut doubts = Vec::from_iter((0..count).map(|index| self.doubt(index, [index; 2])));
        // Two strays in a row bear each other out. What would pass for a gain is a slow engine, or a fast setting.
        for (first, last) in (0..).zip(MOST_DISTURBED - 1..count) {
            let together = Vec::from_iter((first..=last).map(|index| self.doubt(index, [first, last])));
            // Between the ends, the engine's choice is often slow at two sizes, and its curve is seen to come back.
            let is_stray = |&doubt: &f64| match self.is_own {
                true => doubt < -LEAST_DOUBT && (first == 0 || last == count - 1),
                false => doubt > LEAST_DOUBT,
            };
            if together.iter().all(is_stray) {
                doubts[first..=last].copy_from_slice(&together);
            }
        }
        if self.is_own {
            let slow_runs = doubts.chunk_by_mut(|a, b| a.max(*b) < -LEAST_DOUBT);
            slow_runs.filter(|run| run.len() > MOST_DISTURBED).for_each(|run| run.fill(0.0));
        }
        doubts
    }

    /// That of the point at `index`, if those from the first to the last of `without` are disbelieved.
    fn doubt(&self, index: usize, without: [usize; 2]) -> f64 {
        let time = self.points[index].1.time;
        let is_off = |expected: Interval| expected.excess(time.value()).ln() > Z_ROW * time.deviation();
        if !self.expected(index, without, Z_NEIGHBOUR).is_some_and(is_off) {
            return 0.0;
        }
        self.expected(index, without, 0.0).map_or(0.0, |Interval { least_us, most_us }| {
            // Too slow a time of the engine's own makes everything else look good, so the least stands in for it.
            let supported_us = if time.value() > most_us && !self.is_own { most_us } else { least_us };
            supported_us.ln() - time.log
        })
    }

    /// With room for `z` standard errors in the rows that it goes by.
    fn expected(&self, index: usize, [first, last]: [usize; 2], z: f64) -> Option<Interval> {
        let (at, point) = self.points[index];
        let room = |point: Point| (z * point.time.deviation()).exp();
        if let Some(duplicates) = self.duplicates[at] {
            return Some(duplicates.widened(room(point)));
        }
        let neighbour = |&(at, point): &(usize, Point)| Neighbour {
            bytes: self.sizes[at],
            time: Interval::at(point.time.value()).widened(room(point)),
        };
        let below = Vec::from_iter(self.points[..first].iter().rev().take(REACH).map(neighbour));
        let above = Vec::from_iter(self.points[last + 1..].iter().take(REACH).map(neighbour));
        let expected = in_line(self.sizes[at], &below, &above);
        match (&below[..], &above[..]) {
            // The engine has left behind whatever it ran at the sizes further in.
            ([], [near, far, ..]) | ([near, far, ..], []) if self.is_own => {
                let line = near.extended(far, self.sizes[at]);
                Some(Interval { most_us: line.most_us, ..expected.or((first < last).then_some(line))? })
            }
            _ => expected,
        }
    }
}
