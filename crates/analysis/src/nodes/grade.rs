//! Tells slow groups from normal ones in one comparison, as far as its noise allows.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

use collbench_core::collective::Collective;
use collbench_run::Row;

use crate::statistics::{
    MOST_NOISE, Trusted, critical_value, lower_median, quantile, robust_deviation, upper_median,
};

/// Below this share of the healthy groups' speed, a group is slow. It must be further below to be named by that alone.
const SLOW_SHARE: f64 = 0.9;
/// Noise lowers that share by this many times its size, and the share for a severe case by more.
const SLOW_NOISES: f64 = 1.0;
const SEVERE_NOISES: f64 = 3.0;
/// In standard deviations of normal noise: how far the fast quartile is from the median.
const QUARTILE_DEVIATIONS: f64 = 0.67;
/// A standard deviation is about 1.2 times `scatter`. One that is over this many times comes from faults.
const MOST_SCATTERS: f64 = 2.0;
/// Among fewer groups, chance seldom reaches the shares above, and faults may pass for scatter.
const MANY_GROUPS: usize = 16;
/// The repeats of fewer groups may all be those of bad ones.
const MIN_REPEATED_GROUPS: usize = 3;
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

/// The rows of one cell. The slowest counts, or one good test would clear a bad node.
#[derive(Clone, Copy)]
pub struct Repeats<'a> {
    pub slowest: &'a Row,
    /// Half their range, as a logarithm, if there are several.
    pub spread: Option<f64>,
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
    /// As a logarithm: half its interval, the usual spread of repeats, or how much its sizes disagree, whichever is most.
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
    // Faults make some of the differences, so the smallest tell.
    let noise = robust_deviation(differences, Trusted::TWO_FIFTHS).unwrap_or(0.0) / std::f64::consts::SQRT_2;
    for reading in workloads.iter_mut().flat_map(BTreeMap::values_mut) {
        reading.noise = reading.noise.max(noise.min(MOST_NOISE));
    }
}

/// Reads the groups' rows of one size. The median would not do, since two bad nodes in eight slow half of all pairs.
pub fn against_fast_quartile(rows: &BTreeMap<u32, Repeats>) -> BTreeMap<u32, RelativeSpeed> {
    let spreads = Vec::from_iter(rows.values().filter_map(|it| it.spread));
    let is_enough = spreads.len() >= MIN_REPEATED_GROUPS;
    let spread = lower_median(spreads).filter(|_| is_enough).map_or(0.0, |it| it.min(MOST_NOISE));
    let costs = Vec::from_iter(rows.iter().filter_map(|(&group, Repeats { slowest: row, .. })| {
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
        (
            group,
            RelativeSpeed {
                median,
                at_best: median.max(fast_low / low),
                noise: spread.max((high / low).ln() / 2.0),
            },
        )
    };
    costs.iter().map(read).collect()
}

/// Without noise, a group below `severe_share` is slow beyond doubt. `groups` has a row of each.
pub fn grade(
    readings: &BTreeMap<u32, RelativeSpeed>,
    severe_share: f64,
    groups: &BTreeMap<u32, &Row>,
) -> Grades {
    let mut speeds = Vec::from_iter(readings.values().map(|reading| reading.median));
    speeds.sort_unstable_by(|a, b| b.total_cmp(a));
    let scatter = scatter(&speeds);
    // Slow groups are often the steadiest, so the median may understate what can happen to a healthy one.
    let [noise, high_noise] = [0.5, 0.75]
        .map(|share| quantile(readings.values().map(|it| it.noise), share).unwrap_or(0.0).max(scatter));
    let [slow_by_chance, severe_by_chance] = reach_of_chance(&speeds, scatter);
    let slow_below = (SLOW_SHARE * (-SLOW_NOISES * noise).exp()).min(slow_by_chance);
    let severe_below = |own_noise: f64| {
        (severe_share * (-SEVERE_NOISES * high_noise.max(own_noise)).exp()).min(severe_by_chance)
    };

    // Where most groups are slow, the quartile is too, and the healthy ones stand out as fast.
    let most_ranks = LazyCell::new(|| readings.keys().map(|group| groups[group].cell.ranks).max());
    let leaders = Vec::from_iter(readings.iter().filter_map(|(group, own)| {
        let leads =
            own.median * severe_below(own.noise) > 1.0 && Some(groups[group].cell.ranks) == *most_ranks;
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

/// The more groups there are, the slower some are by chance. These are the shares of the fast quartile's speed that all
/// three pairs of some node, and that some single group, fall below in a few healthy runs of a thousand. `speeds` descend.
fn reach_of_chance(speeds: &[f64], scatter: f64) -> [f64; 2] {
    let groups = speeds.len();
    if groups < MANY_GROUPS {
        return [1.0; 2];
    }
    // The fast half holds no fault. The deviation is raised by its own standard error.
    let (fast, median) = (&speeds[..groups / 2], speeds[groups / 2]);
    let variance = fast.iter().map(|speed| (speed / median).ln().powi(2)).sum::<f64>() / fast.len() as f64;
    let deviation = variance.sqrt().min(MOST_SCATTERS * scatter) * (1.0 + (fast.len() as f64).sqrt().recip());
    let tests = [((groups as f64).cbrt() / 5.0).ceil() as usize, 20 * groups];
    tests.map(|tests| (-(QUARTILE_DEVIATIONS + critical_value(tests)) * deviation).exp())
}

/// How much healthy groups differ from each other, as a logarithm. It is the range of a fast quarter of them, since the
/// slow may be bad. If the step from healthy to bad lies in that quarter, the slower quarters tell. `speeds` descend.
fn scatter(speeds: &[f64]) -> f64 {
    if speeds.len() < 4 {
        return 0.0;
    }
    let at = |eighths: usize| speeds[eighths * speeds.len() / 8];
    let [fast, middle, slow] = [1, 3, 5].map(|from| (at(from) / at(from + 2)).ln());
    fast.min(middle.max(slow)).min(MOST_NOISE)
}
