//! How fast each group of a split ran against the others, at the sizes that show bandwidth.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::analysis::explain::quantile;
use crate::collective::Transport;
use crate::run::{Cell, Engine, Row, Split, Status, Timing, Venue};

/// A workload is judged at the sizes from this share of its largest. Smaller ones show latency and its noise.
const JUDGED_SIZE_DIVISOR: u64 = 4;
/// Below this share of the healthy groups' speed, a group is slow. It must be further below to be named by that alone.
const SLOW_SHARE: f64 = 0.9;
const GRAVE_SHARE: f64 = 0.85;
/// Noise lowers the first share by this many times its size, and the second by more.
const SLOW_NOISES: f64 = 1.0;
const GRAVE_NOISES: f64 = 3.0;
/// A wider scatter is more likely to come from many bad nodes than from noise.
const MAX_SCATTER: f64 = 0.1;

/// The groups of one split under one engine.
pub struct Table<'a> {
    pub engine: Engine,
    pub split: Split,
    pub standings: Vec<Standing<'a>>,
    /// The share of the median below which a group is slow.
    pub slow_below: f64,
    /// Whether its data went through each GPU's own NIC, as far as the rows tell.
    pub uses_nics: bool,
}

pub struct Standing<'a> {
    pub group: u32,
    pub venue: &'a Venue,
    /// Its speed over the median of the groups that are not slow. `None` without a time, or without a like group.
    pub ratio: Option<f64>,
    /// The highest of any of its cells.
    pub busbw_gb_s: Option<f64>,
    /// How a cell went wrong that did not for most groups.
    pub fault: Option<Status>,
    pub health: Health,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Unknown,
    Normal,
    Slow,
    /// Slow beyond doubt, or faulty.
    Grave,
}

/// A group's speed over the fast quartile's: by their medians, and by the kinder of those and their intervals' fast ends.
struct Reading {
    median: f64,
    at_best: f64,
    /// As a logarithm.
    half_interval: f64,
}

/// A table for each engine and split. Groups of one rank are left out, since they do not communicate.
pub fn tables(rows: &[Row]) -> Vec<Table<'_>> {
    let mut by_split: BTreeMap<(Engine, Split), Vec<&Row>> = BTreeMap::new();
    let is_group =
        |row: &&Row| row.cell.split != Split::None && row.cell.ranks > 1 && !row.venue.nodes.is_empty();
    for row in rows.iter().filter(is_group) {
        by_split.entry((row.cell.engine, row.cell.split)).or_default().push(row);
    }
    by_split.into_iter().map(|((engine, split), rows)| Table::new(engine, split, &rows)).collect()
}

impl<'a> Table<'a> {
    fn new(engine: Engine, split: Split, rows: &[&'a Row]) -> Self {
        let readings = readings(rows);
        let half_intervals = || readings.values().map(|reading| reading.half_interval);
        let scatter = scatter(readings.values().map(|reading| reading.median).collect());
        // Slow groups are often the steadiest, so the median may understate what can happen to a healthy one.
        let [noise, high_noise] =
            [0.5, 0.75].map(|share| quantile(half_intervals(), share).unwrap_or(0.0).max(scatter));
        let slow_below = SLOW_SHARE * (-SLOW_NOISES * noise).exp();
        let grave_below =
            |own: &Reading| GRAVE_SHARE * (-GRAVE_NOISES * high_noise.max(own.half_interval)).exp();
        let faults = faults(rows);
        let mut by_group: BTreeMap<u32, Vec<&Row>> = BTreeMap::new();
        rows.iter().for_each(|row| by_group.entry(row.cell.group).or_default().push(row));
        let standing = |(group, rows): (u32, Vec<&'a Row>)| {
            let (reading, fault) = (readings.get(&group), faults.get(&group).copied());
            let health = match reading {
                _ if fault.is_some() => Health::Grave,
                None => Health::Unknown,
                Some(own) if own.at_best < grave_below(own) => Health::Grave,
                Some(own) if own.at_best < slow_below => Health::Slow,
                Some(_) => Health::Normal,
            };
            let ratio = reading.map(|reading| reading.median);
            let busbw_gb_s = rows.iter().filter_map(|row| Some(row.bus_bandwidth()? / 1e9)).reduce(f64::max);
            // Only the rows after a loss name it.
            Standing {
                group,
                venue: &rows.iter().find(|row| !row.venue.lost.is_empty()).unwrap_or(&rows[0]).venue,
                ratio,
                busbw_gb_s,
                fault,
                health,
            }
        };
        let mut standings: Vec<Standing> = by_group.into_iter().map(standing).collect();
        let normal =
            standings.iter().filter(|each| each.health == Health::Normal).filter_map(|each| each.ratio);
        let usual = median(normal.collect()).unwrap_or(1.0);
        standings.iter_mut().flat_map(|each| &mut each.ratio).for_each(|ratio| *ratio /= usual);
        let uses_nics = rows.iter().all(|row| row.used.transport != Some(Transport::Tcp));
        Self { engine, split, standings, slow_below: slow_below / usual, uses_nics }
    }
}

impl Standing<'_> {
    pub fn is_bad(&self) -> bool {
        self.health >= Health::Slow
    }
}

/// Between two speeds it takes the higher, since noise only adds time.
pub fn median(speeds: Vec<f64>) -> Option<f64> {
    quantile(speeds.into_iter().map(|speed| -speed), 0.5).map(|speed| -speed)
}

/// Each group's typical reading.
///
/// The yardstick is the fast quartile, since two bad nodes in eight already slow half of all pairs.
fn readings(rows: &[&Row]) -> HashMap<u32, Reading> {
    let mut readings = HashMap::<u32, Vec<Reading>>::new();
    for sizes in best_times(rows).into_values() {
        let largest = sizes.last_key_value().map_or(0, |(&bytes, _)| bytes);
        for (_, groups) in sizes.range(largest / JUDGED_SIZE_DIVISOR..).filter(|(_, groups)| groups.len() > 1)
        {
            at_one_size(groups).for_each(|(group, reading)| readings.entry(group).or_default().push(reading));
        }
    }
    let typical = |(group, own): (u32, Vec<Reading>)| {
        let of = |pick: fn(&Reading) -> f64| median(own.iter().map(pick).collect());
        let (at_best, half_interval) = (of(|it| it.at_best)?, of(|it| it.half_interval)?);
        Some((group, Reading { median: of(|it| it.median)?, at_best, half_interval }))
    };
    readings.into_iter().filter_map(typical).collect()
}

fn at_one_size(groups: &BTreeMap<u32, Timing>) -> impl Iterator<Item = (u32, Reading)> {
    let interval_us = |timing: &Timing| timing.interval_us().unwrap_or((timing.median_us, timing.median_us));
    let fast = |pick: &dyn Fn(&Timing) -> f64| {
        let mut times_us = Vec::from_iter(groups.values().map(pick));
        *times_us.select_nth_unstable_by(groups.len() / 4, f64::total_cmp).1
    };
    let (fast_median_us, fast_low_us) = (fast(&|it| it.median_us), fast(&|it| interval_us(it).0));
    groups.iter().map(move |(&group, timing)| {
        let ((low_us, high_us), median) = (interval_us(timing), fast_median_us / timing.median_us);
        let half_interval = (high_us / low_us).ln() / 2.0;
        (group, Reading { median, at_best: median.max(fast_low_us / low_us), half_interval })
    })
}

/// How much healthy groups differ from each other, as a logarithm. It is taken from the fast ones, since the slow may be
/// bad.
fn scatter(mut speeds: Vec<f64>) -> f64 {
    if speeds.len() < 8 {
        return 0.0;
    }
    speeds.sort_by(|a, b| b.total_cmp(a));
    (speeds[speeds.len() / 8] / speeds[3 * speeds.len() / 8]).ln().min(MAX_SCATTER)
}

/// By workload, size and group, the time of the fastest rival.
fn best_times(rows: &[&Row]) -> HashMap<Vec<String>, BTreeMap<u64, BTreeMap<u32, Timing>>> {
    let mut times: HashMap<_, BTreeMap<_, BTreeMap<_, Timing>>> = HashMap::new();
    for (cell, timing) in
        rows.iter().filter_map(|row| Some((&row.cell, row.timing.filter(|it| it.median_us > 0.0)?)))
    {
        let workload = Cell {
            algorithm: String::new(),
            protocol: None,
            channels: None,
            threads: None,
            bytes: 0,
            ..cell.clone()
        };
        let groups = times.entry(workload.axes_of_slowest()).or_default().entry(cell.bytes).or_default();
        let best = groups.entry(cell.group).or_insert(timing);
        *best = if timing.median_us < best.median_us { timing } else { *best };
    }
    times
}

/// Each group's first fault. One that more than three quarters of the groups share lies in the setting, and one that
/// came from a lost process says nothing of the group's other nodes.
fn faults(rows: &[&Row]) -> HashMap<u32, Status> {
    let mut by_cell: BTreeMap<_, Vec<&Row>> = BTreeMap::new();
    for row in rows.iter().filter(|row| row.venue.lost.is_empty() && row.status != Status::Skipped) {
        by_cell.entry(Cell { bytes: 0, ..row.cell.clone() }.axes_of_slowest()).or_default().push(row);
    }
    let mut faults = HashMap::new();
    for rows in by_cell.into_values() {
        let (mut all, mut faulty) = (HashSet::new(), HashMap::new());
        for row in rows {
            all.insert(row.cell.group);
            if row.is_fault() {
                faulty.entry(row.cell.group).or_insert(row.status);
            }
        }
        if 4 * faulty.len() <= 3 * all.len() {
            faulty.into_iter().for_each(|(group, status)| _ = faults.entry(group).or_insert(status));
        }
    }
    faults
}
