//! Tells slow groups from normal ones in one comparison, as far as its noise allows.

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::collective::Collective;
use collbench_run::Row;

use crate::statistics::{MOST_NOISE, NoiseQuantile, quantile, robust_deviation, upper_median};

/// Below this share of the healthy groups' speed, a group is slow. It must be further below to be named by that alone.
const SLOW_SHARE: f64 = 0.9;
/// Noise lowers that share by this many times its size, and the share for a severe case by more.
const SLOW_NOISES: f64 = 1.0;
const SEVERE_NOISES: f64 = 3.0;
/// A median below this part of the share for a severe case is never called good, however noisy it is.
const UNSTEADY_PART: f64 = 0.8;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Unknown,
    Normal,
    Slow,
    /// Slow beyond doubt, or faulty.
    Severe,
}

#[derive(Clone, Copy)]
pub struct Speed {
    /// Over the median of the normal groups.
    pub ratio: f64,
    pub health: Health,
    /// Where it was slow, if it was not so throughout.
    pub only_in: Option<Scope>,
    /// Whether its median is far too slow, and only noise keeps it from being called so.
    pub is_unsteady: bool,
}

/// A collective, or one size of it.
#[derive(Clone, Copy)]
pub struct Scope {
    pub collective: Collective,
    pub bytes: Option<u64>,
}

/// A group's bus bandwidth over the fast quartile's.
#[derive(Clone, Copy)]
pub struct RelativeSpeed {
    median: f64,
    /// The higher of that and the ratio of their intervals' fast ends.
    at_best: f64,
    /// As a logarithm: half its interval, or how much its sizes disagree if that is more.
    noise: f64,
}

pub struct Grades {
    pub speeds: Vec<(u32, Speed)>,
    /// The share of the median below which a group is slow beyond doubt.
    pub severe_below: f64,
    /// The fastest group and its speed, if most are far slower and too few are as fast to set the standard.
    pub leader: Option<(u32, f64)>,
}

impl RelativeSpeed {
    pub fn typical(readings: &[Self]) -> Option<Self> {
        let of = |pick: fn(&Self) -> f64| upper_median(readings.iter().map(pick));
        let typical = of(|it| it.median)?;
        let deviations = readings.iter().map(|it| (it.median / typical).ln().abs());
        let spread = (deviations.sum::<f64>() / readings.len() as f64).min(MOST_NOISE);
        Some(Self { median: typical, at_best: of(|it| it.at_best)?, noise: of(|it| it.noise)?.max(spread) })
    }
}

/// Raises each workload's noise to that which shows between workloads, where a group should read the same in each. With
/// few groups and no intervals nothing else shows it, and each further workload would be a chance of a false alarm.
pub fn share_noise(workloads: &mut [BTreeMap<u32, RelativeSpeed>]) {
    let differences = workloads.windows(2).flat_map(|two| {
        two[0].iter().filter_map(|(group, own)| Some((own.median / two[1].get(group)?.median).ln()))
    });
    // Faults make some of the differences, so the lowest third tells.
    let noise = robust_deviation(differences, NoiseQuantile::LOWEST_THIRD_OF_PAIRS).unwrap_or(0.0);
    for reading in workloads.iter_mut().flat_map(BTreeMap::values_mut) {
        reading.noise = reading.noise.max(noise.min(MOST_NOISE));
    }
}

/// Reads the groups' rows of one size. The median would not do, since two bad nodes in eight slow half of all pairs.
pub fn against_fast_quartile(rows: &BTreeMap<u32, &Row>) -> BTreeMap<u32, RelativeSpeed> {
    let costs = Vec::from_iter(rows.iter().filter_map(|(&group, row)| {
        let (timing, factor) = (row.timing?, row.cell.collective.bus_factor(row.cell.ranks));
        let (low_us, high_us) = timing.interval_us().unwrap_or((timing.median_us, timing.median_us));
        Some((group, [low_us, timing.median_us, high_us].map(|time_us| time_us / factor)))
    }));
    let [fast_low, fast_median] = [0, 1].map(|at| {
        let mut all = Vec::from_iter(costs.iter().map(|(_, cost)| cost[at]));
        *all.select_nth_unstable_by(costs.len() / 4, f64::total_cmp).1
    });
    let read = |&(group, [low, middle, high]): &(u32, [f64; 3])| {
        let median = fast_median / middle;
        (group, RelativeSpeed { median, at_best: median.max(fast_low / low), noise: (high / low).ln() / 2.0 })
    };
    costs.iter().map(read).collect()
}

/// Without noise, a group below `severe_share` is slow beyond doubt. `groups` has a row of each.
pub fn grade(
    readings: &BTreeMap<u32, RelativeSpeed>,
    severe_share: f64,
    groups: &BTreeMap<u32, &Row>,
) -> Grades {
    let scatter = scatter(readings.values().map(|reading| reading.median).collect());
    // Slow groups are often the steadiest, so the median may understate what can happen to a healthy one.
    let [noise, high_noise] = [0.5, 0.75]
        .map(|share| quantile(readings.values().map(|it| it.noise), share).unwrap_or(0.0).max(scatter));
    let slow_below = SLOW_SHARE * (-SLOW_NOISES * noise).exp();
    let severe_below = |own_noise: f64| severe_share * (-SEVERE_NOISES * high_noise.max(own_noise)).exp();

    // Where most groups are slow, the quartile is too, and the healthy ones stand out as fast.
    let most_ranks = readings.keys().map(|group| groups[group].cell.ranks).max();
    let leaders = Vec::from_iter(readings.iter().filter_map(|(group, own)| {
        let leads =
            own.median * severe_below(own.noise) > 1.0 && Some(groups[group].cell.ranks) == most_ranks;
        leads.then_some((*group, own.median))
    }));
    let nodes = |of: &mut dyn Iterator<Item = &u32>| {
        BTreeSet::from_iter(of.flat_map(|group| &groups[group].location.nodes)).len()
    };
    let are_enough = leaders.len() > 1
        && 4 * nodes(&mut leaders.iter().map(|(group, _)| group)) >= nodes(&mut readings.keys());
    let standard =
        upper_median(leaders.iter().map(|&(_, speed)| speed)).filter(|_| are_enough).unwrap_or(1.0);

    let health = |own: &RelativeSpeed| match own.at_best / standard {
        speed if speed < severe_below(own.noise) => Health::Severe,
        speed if speed < slow_below => Health::Slow,
        _ => Health::Normal,
    };
    let normal = readings.values().filter(|own| health(own) == Health::Normal);
    let usual = upper_median(normal.map(|own| own.median)).unwrap_or(1.0);
    let speed = |(&group, own): (&u32, &RelativeSpeed)| {
        let (ratio, health) = (own.median / usual, health(own));
        let is_unsteady = health != Health::Severe && ratio < UNSTEADY_PART * severe_share;
        (group, Speed { ratio, health, only_in: None, is_unsteady })
    };
    let fastest = leaders.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).filter(|_| !are_enough);
    Grades {
        speeds: readings.iter().map(speed).collect(),
        severe_below: severe_below(0.0) * standard / usual,
        leader: fastest.map(|(group, speed)| (group, speed / usual)),
    }
}

/// How much healthy groups differ from each other, as a logarithm. It is the range of a fast quarter of them, since the
/// slow may be bad. If the step from healthy to bad lies in that quarter, the slower quarters tell.
fn scatter(mut speeds: Vec<f64>) -> f64 {
    if speeds.len() < 4 {
        return 0.0;
    }
    speeds.sort_by(|a, b| b.total_cmp(a));
    let at = |eighths: usize| speeds[eighths * speeds.len() / 8];
    let [fast, middle, slow] = [1, 3, 5].map(|from| (at(from) / at(from + 2)).ln());
    fast.min(middle.max(slow)).min(MOST_NOISE)
}
