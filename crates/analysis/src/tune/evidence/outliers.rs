//! Rows that cannot be believed: a lone one that the sizes next to it contradict, and repeats that contradict each
//! other.

use std::collections::{BTreeMap, HashSet};

use collbench_core::collective::size;
use collbench_run::Row;

use super::barred::BarredSettings;
use super::measurements::Measurements;
use super::noise::noise_floor;
use crate::grouped;
use crate::statistics::MOST_NOISE;
use crate::statistics::curve::{Interval, Neighbour, REACH, expected};
use crate::tune::SetAside;
use crate::tune::calls::{Subject, Variant};
use crate::tune::setting::{Candidate, Pair, pair_used};

/// A time is an outlier if it is this many times as long or as short as expected, and beyond the noise.
const LEAST_RATIO: f64 = 1.15;
/// The standard errors allowed to a row, and to each neighbour.
const Z_ROW: f64 = 3.0;
const Z_NEIGHBOUR: f64 = 1.0;
/// Repeats that are further apart than this did not measure the same thing.
pub(super) const MOST_REPEAT_RATIO: f64 = 1.5;
/// Of two rows that contradict each other, one is the worse only if it is this much further off.
const TIE: f64 = 1.2;
const MOST_PASSES: usize = 4;

pub struct Outlier<'a> {
    pub row: &'a Row,
    pub cause: Cause,
    /// Whether another row of its setting and size stands in for it.
    pub is_replaced: bool,
}

#[derive(Clone, Copy)]
pub enum Cause {
    Neighbours { expected: Interval },
    Repeats { ratio: f64 },
}

type BySize<'a> = BTreeMap<u64, Vec<&'a Row>>;
/// The least time at each size.
type Best = BTreeMap<u64, f64>;

/// The rows of one kind of call.
struct Calls<'a> {
    by_candidate: BTreeMap<Candidate, BySize<'a>>,
    by_size: BySize<'a>,
}

/// Like [`find_outliers`], with the noise that the rows themselves show.
pub fn outliers_among<'a>(rows: &[&'a Row]) -> Vec<Outlier<'a>> {
    find_outliers(rows, noise_floor(&Measurements::of(rows, &BarredSettings::default())))
}

/// `noise` is a row's relative standard error.
pub fn find_outliers<'a>(rows: &[&'a Row], noise: f64) -> Vec<Outlier<'a>> {
    let mut outliers = Vec::new();
    // An outlier misleads about those beside it, so they are judged again without it.
    for _ in 0..MOST_PASSES {
        let found = one_pass(&without_outliers(rows, &outliers), noise);
        if found.is_empty() {
            break;
        }
        outliers.extend(found);
    }
    without_losses_of_bent_curves(outliers, rows)
}

/// A curve that loses half of its rows has no line to judge them by. Its slow rows then stand, since they only speak against it.
fn without_losses_of_bent_curves<'a>(mut outliers: Vec<Outlier<'a>>, rows: &[&Row]) -> Vec<Outlier<'a>> {
    let curve = |row: &Row| (Subject::of(row), Variant::of(&row.cell), Candidate::of(&row.cell));
    let mut counts = BTreeMap::<_, [usize; 2]>::new();
    outliers.iter().for_each(|outlier| counts.entry(curve(outlier.row)).or_default()[0] += 1);
    for row in rows.iter().filter(|row| !outliers.is_empty() && time_us(row) > 0.0) {
        counts.entry(curve(row)).and_modify(|[_, all]| *all += 1);
    }
    outliers.retain(|Outlier { row, cause, .. }| {
        let (curve, is_slow) =
            (curve(row), matches!(cause, Cause::Neighbours { expected } if time_us(row) > expected.most_us));
        let [lost, all] = counts[&curve];
        !(is_slow && curve.2 != Candidate::DEFAULTS && lost > 1 && 2 * lost >= all)
    });
    outliers
}

fn one_pass<'a>(rows: &[&'a Row], noise: f64) -> Vec<Outlier<'a>> {
    let timed = rows.iter().copied().filter(|row| time_us(row) > 0.0);
    let kinds = grouped(timed.map(|row| ((Subject::of(row), Variant::of(&row.cell)), row)));
    let (mut outliers, noise) = (Vec::new(), noise.min(MOST_NOISE));
    for rows in kinds.into_values() {
        let (calls, mut found) = (&Calls::of(rows), Vec::new());
        // The defaults come last, since they are also set against the others' sound rows.
        let (baseline, others): (Vec<_>, Vec<_>) =
            calls.by_candidate.iter().partition(|it| *it.0 == Candidate::DEFAULTS);
        others.iter().for_each(|(_, curve)| found.extend(in_curve(curve, calls, &Best::new(), noise)));
        let others = Vec::from_iter(others.iter().flat_map(|it| it.1.values().flatten().copied()));
        let sound = without_outliers(&others, &found);
        baseline.iter().for_each(|(_, curve)| found.extend(in_curve(curve, calls, &best(&sound), noise)));
        outliers.append(&mut found);
    }
    outliers
}

pub fn without_outliers<'a>(rows: &[&'a Row], outliers: &[Outlier]) -> Vec<&'a Row> {
    let outliers: HashSet<*const Row> =
        outliers.iter().map(|outlier| std::ptr::from_ref(outlier.row)).collect();
    rows.iter().copied().filter(|&row| !outliers.contains(&std::ptr::from_ref(row))).collect()
}

fn best(rows: &[&Row]) -> Best {
    let mut best = Best::new();
    for row in rows {
        let least_us = best.entry(row.cell.bytes).or_insert(f64::INFINITY);
        *least_us = time_us(row).min(*least_us);
    }
    best
}

/// Of outliers that are next to each other, it gives only the worst. `best` is empty unless the curve is the defaults'.
fn in_curve<'a>(curve: &BySize<'a>, calls: &Calls, best: &Best, noise: f64) -> Vec<Outlier<'a>> {
    let neighbour = |(&bytes, repeats): (&u64, &Vec<&Row>)| {
        Some(Neighbour { bytes, time: spread(repeats)?.widened((Z_NEIGHBOUR * noise).exp()) })
    };
    let neighbours = Vec::from_iter(curve.iter().filter_map(neighbour));
    let slack = LEAST_RATIO.max((Z_ROW * noise).exp());
    let judge = |(at, (&bytes, repeats)): (usize, (&u64, &Vec<&'a Row>))| {
        let below = Vec::from_iter(neighbours[..at].iter().rev().take(REACH).copied());
        let above = &neighbours[at + 1..];
        let sides = [below.first(), above.first()];
        let end_us = at_an_end(bytes, &below, above, best, slack);
        let expected = expected(bytes, &below, above).map(|Interval { least_us, most_us }| {
            let has_duplicates = !best.is_empty() && calls.duplicates_agree(curve, sides, slack);
            let duplicate_us = calls.duplicate_us(repeats[0]).filter(|_| has_duplicates);
            let bounds_us =
                [end_us, without_a_peak(bytes, &below, above, best), duplicate_us.map(|it| it * slack)];
            let most_us = bounds_us.into_iter().flatten().fold(most_us, f64::min);
            // The defaults are not too fast if they take just what the best setting does, unless they ran a slower one.
            let is_matched = |&best_us: &f64| {
                Interval::at(best_us).excess(time_us(repeats[0])) <= slack.sqrt()
                    && duplicate_us.is_none_or(|it| it <= slack * best_us)
            };
            let matched_us = best.get(&bytes).copied().filter(is_matched).unwrap_or(f64::INFINITY);
            Interval { least_us: least_us.min(most_us).min(matched_us), most_us }
        });
        let excess = |row: &Row| expected.map_or(1.0, |expected| expected.excess(time_us(row)));
        let is_lone = |row: &&Row| {
            let is_past_the_end = end_us.is_some_and(|most_us| time_us(row) > most_us);
            excess(row) > slack && !calls.bear_out(row, sides, is_past_the_end, slack)
        };
        let (lone, sound): (Vec<&Row>, Vec<&Row>) = repeats.iter().copied().partition(is_lone);
        (lone.iter().map(|row| excess(row)).fold(1.0, f64::max), expected, lone, sound)
    };
    let sizes = Vec::from_iter(curve.iter().enumerate().map(judge));
    let mut outliers = Vec::new();
    for (at, (excess, expected, lone, sound)) in sizes.iter().enumerate() {
        let near = &sizes[at.saturating_sub(2)..sizes.len().min(at + 3)];
        if near.iter().any(|(other, ..)| *other > excess * TIE) {
            continue;
        }
        let ratio = spread(sound).map(|times| times.most_us / times.least_us);
        let is_replaced = ratio.is_some_and(|ratio| ratio <= MOST_REPEAT_RATIO);
        let mut add = |rows: &[&'a Row], cause| {
            outliers.extend(rows.iter().map(|row| Outlier { row, cause, is_replaced }))
        };
        expected.inspect(|&expected| add(lone, Cause::Neighbours { expected }));
        ratio.filter(|_| !is_replaced).inspect(|&ratio| add(sound, Cause::Repeats { ratio }));
    }
    outliers
}

/// The most that a size takes unless it alone falls behind: both behind the line through its neighbours, and further
/// behind the `best` than they are. Such a peak in the defaults would pass for a gain, however sparse their sizes.
fn without_a_peak(bytes: u64, below: &[Neighbour], above: &[Neighbour], best: &Best) -> Option<f64> {
    let (line, sides) = match (below, above) {
        ([low, ..], [high, ..]) => (low.between(high, bytes), [low, high]),
        ([], [near, far, ..]) | ([near, far, ..], []) => (near.extended(far, bytes), [near, far]),
        _ => return None,
    };
    let [one, other] = sides.map(|side| Some(side.time.most_us / best.get(&side.bytes)?));
    Some((one?.max(other?) * best.get(&bytes)?).max(line.most_us))
}

/// The most that the first or last size takes if its neighbour keeps up with the `best`. Any more would be a gain that
/// rests on one row, and with sizes on one side only, no line can rule that out.
fn at_an_end(bytes: u64, below: &[Neighbour], above: &[Neighbour], best: &Best, slack: f64) -> Option<f64> {
    let (([near, further @ ..], []) | ([], [near, further @ ..])) = (below, above) else { return None };
    let (near_best_us, best_us) = (best.get(&near.bytes)?, best.get(&bytes)?);
    // Defaults that were ahead may be caught up with, if they stay on their line.
    let caught_up_us = further.first().map_or(0.0, |far| near.extended(far, bytes).most_us.min(*best_us));
    (near.time.middle_us() <= slack * near_best_us)
        .then(|| caught_up_us.max(near.time.most_us / near_best_us * best_us))
}

impl<'a> Calls<'a> {
    fn of(rows: Vec<&'a Row>) -> Self {
        let by_size = |rows: Vec<&'a Row>| grouped(rows.into_iter().map(|row| (row.cell.bytes, row)));
        let by_candidate = grouped(rows.iter().map(|&row| (Candidate::of(&row.cell), row)));
        let by_candidate =
            by_candidate.into_iter().map(|(candidate, rows)| (candidate, by_size(rows))).collect();
        Self { by_candidate, by_size: by_size(rows) }
    }

    /// The longest time of the other settings that reported running the same.
    fn duplicate_us(&self, row: &Row) -> Option<f64> {
        let is_duplicate = |other: &&&Row| {
            ran(row).is_some()
                && ran(other) == ran(row)
                && Candidate::of(&other.cell) != Candidate::of(&row.cell)
        };
        self.by_size[&row.cell.bytes].iter().filter(is_duplicate).map(|other| time_us(other)).reduce(f64::max)
    }

    /// Whether at the sizes on both sides a curve takes as long as the settings that ran the same.
    fn duplicates_agree(&self, curve: &BySize, sides: [Option<&Neighbour>; 2], slack: f64) -> bool {
        let agrees = |side: &Neighbour| {
            self.duplicate_us(curve[&side.bytes][0]).is_some_and(|it| side.time.excess(it) <= slack)
        };
        sides.into_iter().flatten().all(agrees)
    }

    /// Whether another measurement of the same work took about as long. Without a report of what ran, a setting is taken
    /// to run the same if it takes as long at the row's nearest `sides`.
    fn bear_out(&self, row: &Row, sides: [Option<&Neighbour>; 2], is_past_the_end: bool, slack: f64) -> bool {
        // Among many settings some come close by chance, so this gets half the slack.
        let keeps_step = |theirs: &BySize, side: &Neighbour| {
            let mut rows = theirs.get(&side.bytes).into_iter().flatten();
            rows.any(|row| side.time.excess(time_us(row)) <= slack.sqrt())
        };
        let is_within = |other: &Row, ratio: f64| Interval::at(time_us(other)).excess(time_us(row)) <= ratio;
        let is_duplicate = |other: &Row| match Candidate::of(&other.cell) {
            // An exact repeat is one row that was given twice.
            candidate if candidate == Candidate::of(&row.cell) => time_us(other) != time_us(row),
            _ if ran(row).is_some() => ran(other) == ran(row),
            // Past the only neighbour, some setting that has kept step with the defaults comes near by chance.
            candidate
                if is_past_the_end
                    && !(candidate.algorithm.is_auto() && is_within(other, slack.powf(0.25))) =>
            {
                false
            }
            candidate => {
                sides.into_iter().flatten().all(|side| keeps_step(&self.by_candidate[&candidate], side))
            }
        };
        self.by_size[&row.cell.bytes].iter().any(|other| is_within(other, slack) && is_duplicate(other))
    }
}

fn ran(row: &Row) -> Option<(Pair, u32)> {
    pair_used(row).zip(row.used.channels)
}

fn spread(rows: &[&Row]) -> Option<Interval> {
    rows.iter().map(|row| Interval::at(time_us(row))).reduce(Interval::hull)
}

fn time_us(row: &Row) -> f64 {
    row.cost().map_or(0.0, |timing| timing.median_us)
}

impl Outlier<'_> {
    pub fn describe(&self) -> SetAside {
        let cell = &self.row.cell;
        let candidate = Candidate::of(cell);
        let why = match self.cause {
            Cause::Neighbours { expected } if time_us(self.row) > expected.most_us => {
                format!("the sizes next to it give at most {:.1} us", expected.most_us)
            }
            Cause::Neighbours { expected } => {
                format!("the sizes next to it give at least {:.1} us", expected.least_us)
            }
            Cause::Repeats { ratio } => format!("its repeats differ {ratio:.1}-fold"),
        };
        let (collective, bytes) = (cell.collective, size::format(cell.bytes));
        let reason =
            format!("{candidate} took {:.1} us for {collective} of {bytes}, and {why}", time_us(self.row));
        let again = (!self.is_replaced).then(|| {
            let protocol = cell.protocol.map_or(String::new(), |protocol| format!(" --protocols {protocol}"));
            let channels = cell.channels.map_or("auto".into(), |channels| channels.to_string());
            let algorithm = if cell.is_msccl() { "none".into() } else { cell.algorithm.to_string() };
            format!(
                "--collectives {collective} --sizes {} --algorithms {algorithm}{protocol} --channels {channels}",
                cell.bytes
            )
        });
        SetAside { cell: cell.number, collective, bytes: cell.bytes, reason, again }
    }
}

/// The rows that are no outliers, and the noise that they show.
pub fn sound_rows<'a>(rows: &[&'a Row]) -> (Vec<&'a Row>, f64) {
    let noise = noise_floor(&Measurements::of(rows, &BarredSettings::default()));
    (without_outliers(rows, &find_outliers(rows, noise)), noise)
}
