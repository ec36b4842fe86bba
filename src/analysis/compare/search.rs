//! Finds the ranges of sizes whose change is beyond the noise. A loss too slight to show in one cell shows in
//! the mean of its neighbours, or of all the series that share a protocol, so those are searched too.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use super::noise::{self, Reading, Scatter};
use crate::run::Cell;

/// Series that agree on these axes are pooled,
const FAMILY: [&str; 7] = ["engine", "backend", "collective", "ranks", "nodes", "launch", "nccl_version"];
/// and so are those that also agree on one of these.
const SUBFAMILIES: [&str; 6] = ["algorithm", "protocol", "channels", "placement", "dtype", "buffers"];
/// A longer range is reported in parts. This keeps the search linear in the number of sizes.
const MOST_SIZES: usize = 40;

pub struct Outcome {
    pub found: Vec<Found>,
    /// Cells outside `found` that changed by more than the threshold.
    pub undecided: usize,
    /// The log ratio at which the median cell would be found by itself.
    pub resolution: Option<f64>,
}

/// Cells that changed together.
pub struct Found {
    /// Indices of readings.
    pub members: Vec<usize>,
    pub first_us: f64,
    pub log_ratio: f64,
}

/// The cells of a series or a pool at one size.
struct Point {
    members: Vec<usize>,
    evidence: f64,
    /// One over the variance.
    weight: f64,
}

struct Search<'a> {
    readings: &'a [Reading<'a>],
    deviations: Vec<f64>,
    critical: f64,
    threshold: f64,
}

/// `threshold` is the least change that matters, as a share of the first time.
pub fn search(readings: &[Reading], threshold: f64) -> Outcome {
    let levels = levels(readings);
    let ranges = |sizes: usize| (1..=sizes).map(|end| end.min(MOST_SIZES)).sum::<usize>();
    let critical =
        noise::critical_value(levels.iter().flatten().map(|sequence| ranges(sequence.len())).sum());
    let changes = |series: &Sequence| {
        Vec::from_iter(series.iter().map(|at| (readings[at[0]].first_us, readings[at[0]].log_ratio)))
    };
    let scatter = Scatter::of(levels[0].iter().map(changes));
    let deviations = readings.iter().map(|reading| reading.deviation(&scatter, critical)).collect();
    let search = Search { readings, deviations, critical, threshold };

    let sequences: Vec<Vec<Point>> = levels.into_iter().flat_map(|level| search.points(level)).collect();
    let mut taken = vec![false; readings.len()];
    let mut found = Vec::new();
    // A range that overlapped a stronger one may still have a part that stands by itself.
    while search.take_ranges(&sequences, &mut taken, &mut found) {}

    let is_undecided = |index: &usize| !taken[*index] && search.matters(readings[*index].log_ratio);
    let mut least: Vec<f64> = readings
        .iter()
        .zip(&search.deviations)
        .map(|(each, deviation)| critical * deviation + each.launch_slack)
        .collect();
    least.sort_by(f64::total_cmp);
    Outcome {
        found,
        undecided: (0..readings.len()).filter(is_undecided).count(),
        resolution: least.get(least.len() / 2).copied(),
    }
}

/// The indices of the readings at each size, rising.
type Sequence = Vec<Vec<usize>>;

/// The single series, and then each way of pooling them. No set of series comes twice.
fn levels(readings: &[Reading]) -> Vec<Vec<Sequence>> {
    let indices = Vec::from_iter(0..readings.len());
    let series = Vec::from_iter(
        indices.chunk_by(|&a, &b| Rc::ptr_eq(&readings[a].pair.series, &readings[b].pair.series)),
    );
    let mut levels =
        vec![series.iter().map(|series| series.iter().map(|&index| vec![index]).collect()).collect()];
    let mut seen = std::collections::HashSet::new();
    for extra in [None].into_iter().chain(SUBFAMILIES.map(Some)) {
        let mut pools: BTreeMap<Vec<&String>, Vec<usize>> = BTreeMap::new();
        for (number, members) in series.iter().enumerate() {
            let axes = Cell::AXES.iter().zip(&readings[members[0]].pair.series[..]);
            let key =
                axes.filter(|(axis, _)| FAMILY.contains(axis) || extra == Some(axis)).map(|(_, value)| value);
            pools.entry(key.collect()).or_default().push(number);
        }
        let by_size = |pool: Vec<usize>| {
            let mut sizes: BTreeMap<u64, Vec<usize>> = BTreeMap::new();
            for &index in pool.iter().flat_map(|&number| series[number]) {
                sizes.entry(readings[index].pair.bytes).or_default().push(index);
            }
            sizes.into_values().collect()
        };
        levels.push(
            pools
                .into_values()
                .filter(|pool| pool.len() > 1 && seen.insert(pool.clone()))
                .map(by_size)
                .collect(),
        );
    }
    levels
}

impl<'a> Search<'a> {
    fn weight(&self, index: usize) -> f64 {
        self.deviations[index].powi(-2)
    }

    fn mean(&self, members: &[usize], value: impl Fn(&Reading<'a>) -> f64) -> f64 {
        let sum: f64 = members.iter().map(|&index| self.weight(index) * value(&self.readings[index])).sum();
        sum / members.iter().map(|&index| self.weight(index)).sum::<f64>()
    }

    fn time_us(&self, members: &[usize]) -> f64 {
        self.mean(members, |reading| reading.first_us.ln()).exp()
    }

    fn matters(&self, log_ratio: f64) -> bool {
        log_ratio.exp_m1().abs() >= self.threshold - 1e-9
    }

    /// Rivals are timed together and share the machine's moods, so a pool's own scatter limits its weight.
    fn points(&self, level: Vec<Sequence>) -> Vec<Vec<Point>> {
        let change =
            |members: &Vec<usize>| (self.time_us(members), self.mean(members, |reading| reading.log_ratio));
        let scatter = Scatter::of(level.iter().map(|sequence| sequence.iter().map(change).collect()));
        let point = |members: Vec<usize>| {
            let own: f64 = members.iter().map(|&index| self.weight(index)).sum();
            let weight = own.min(scatter.at(self.time_us(&members)).powi(-2));
            Point { evidence: self.mean(&members, Reading::evidence), weight, members }
        };
        level.into_iter().map(|sequence| sequence.into_iter().map(point).collect()).collect()
    }

    /// Takes ranges from among the cells that are left, the best supported first. False if there was none.
    fn take_ranges(&self, sequences: &[Vec<Point>], taken: &mut [bool], found: &mut Vec<Found>) -> bool {
        let is_taken = |point: &Point| point.members.iter().any(|&index| taken[index]);
        let stretches = sequences.iter().flat_map(|points| points.split(is_taken));
        let mut candidates = Vec::from_iter(stretches.flat_map(|points| even_ranges(points, self.critical)));
        candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
        let before = found.len();
        for (_, points) in candidates {
            let mut members: Vec<usize> = points.iter().flat_map(|point| &point.members).copied().collect();
            members.sort_unstable();
            let evidence = self.mean(&members, Reading::evidence);
            let is_free = members.iter().all(|&index| !taken[index]);
            if is_free
                && self.matters(evidence)
                && (members.len() == points.len() || self.agree(&members, evidence))
            {
                members.iter().for_each(|&index| taken[index] = true);
                let log_ratio = self.mean(&members, |reading| reading.log_ratio);
                found.push(Found { first_us: self.time_us(&members), log_ratio, members });
            }
        }
        found.len() > before
    }

    /// Whether no cell and no series departs from a pool's mean, which would otherwise hide it.
    fn agree(&self, members: &[usize], evidence: f64) -> bool {
        let series = members
            .chunk_by(|&a, &b| Rc::ptr_eq(&self.readings[a].pair.series, &self.readings[b].pair.series));
        series.chain(members.chunks(1)).all(|part| {
            let weight: f64 = part.iter().map(|&index| self.weight(index)).sum();
            (self.mean(part, Reading::evidence) - evidence).abs() * weight.sqrt() < self.critical
        })
    }
}

/// The best ranges, cut at any point that departs from its range, which would otherwise hide it.
fn even_ranges(points: &[Point], critical: f64) -> Vec<(f64, &[Point])> {
    let mut ranges = Vec::new();
    for (score, range) in best_ranges(points, critical) {
        let points = &points[range];
        let sum: f64 = points.iter().map(|point| point.evidence * point.weight).sum();
        let mean = sum / points.iter().map(|point| point.weight).sum::<f64>();
        match points.iter().position(|point| (point.evidence - mean).abs() * point.weight.sqrt() > critical) {
            Some(at) => {
                let parts = [&points[..at], &points[at..=at], &points[at + 1..]];
                ranges.extend(parts.into_iter().flat_map(|part| even_ranges(part, critical)));
            }
            None => ranges.push((score, points)),
        }
    }
    ranges
}

/// The ranges that best explain the points, each with the square of its mean in deviations. Each range costs
/// the critical value's square, so it must be beyond the noise, and is split only where its parts differ by as much.
fn best_ranges(points: &[Point], critical: f64) -> Vec<(f64, Range<usize>)> {
    // For each prefix: its best total, and the start and score of a range that ends it.
    let mut best: Vec<(f64, Option<(usize, f64)>)> = vec![(0.0, None)];
    for end in 1..=points.len() {
        let (mut choice, mut sum, mut weight) = ((best[end - 1].0, None), 0.0, 0.0);
        for start in (end.saturating_sub(MOST_SIZES)..end).rev() {
            sum += points[start].evidence * points[start].weight;
            weight += points[start].weight;
            let score = sum * sum / weight;
            let total = best[start].0 + score - critical * critical;
            if total > choice.0 {
                choice = (total, Some((start, score)));
            }
        }
        best.push(choice);
    }
    let (mut ranges, mut end) = (Vec::new(), points.len());
    while end > 0 {
        ranges.extend(best[end].1.map(|(start, score)| (score, start..end)));
        end = best[end].1.map_or(end - 1, |(start, _)| start);
    }
    ranges
}
