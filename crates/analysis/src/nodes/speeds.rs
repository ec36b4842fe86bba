//! How fast each group ran against the others: in each workload, and at each size.

use std::collections::{BTreeMap, HashMap};

use collbench_core::collective::{Collective, Placement};
use collbench_run::{Axis, Cell, Role, Row};
use rayon::prelude::*;

use super::grade::{Health, RelativeSpeed, Repeats, Scope, Speed, against_fast_quartile, grade, share_noise};
use crate::grouped;

/// A workload's large sizes start at this share of its largest. Smaller ones show latency and its noise.
const LARGE_SIZE_DIVISOR: u64 = 4;
/// Below this, a size is large only if the run has none that is much larger.
const MIN_LARGE_BYTES: u64 = 1 << 20;
/// From here up, one late call hardly moves a time.
const MIN_MIDDLE_BYTES: u64 = 16 << 20;
/// The shares of the healthy groups' speed below which a group is slow beyond doubt: over a workload's large sizes, at
/// each size of a range, and at one large, middle or small size.
const WORKLOAD_SHARE: f64 = 0.85;
const RANGE_SHARE: f64 = 0.7;
const LARGE_SIZE_SHARE: f64 = 0.6;
const MIDDLE_SIZE_SHARE: f64 = 0.5;
const SMALL_SIZE_SHARE: f64 = 0.25;
/// A range is this many neighbouring sizes, from `MIN_LARGE_BYTES` up.
const RANGE_SIZES: usize = 3;
/// No late calls explain this many slow sizes anywhere: at this share in both placements, or at `SMALL_SIZE_SHARE` in one.
const MANY_SIZES: usize = 4;
const MANY_SIZES_SHARE: f64 = 0.5;
/// A sweep has many forced settings, and each is a chance of a false alarm. So their shares are this much lower.
const FORCED_FACTOR: f64 = 0.5;
/// A size is rounded down to at most this many bytes for each rank.
const ALIGNMENT_BYTES: u64 = 16;

/// What the times of one split's groups show.
#[derive(Default)]
pub struct Speeds {
    /// A group has none without a time at a large size that another group has too.
    pub by_group: HashMap<u32, Speed>,
    /// The first large size that a group has no time for, although others do.
    pub lacking: HashMap<u32, Scope>,
    /// A group that most others are far slower than, and its speed over theirs.
    pub leader: Option<(u32, f64, Scope)>,
    /// The share of the median below which a group is slow beyond doubt in any workload.
    pub slow_below: Option<f64>,
}

/// By size, placement and group, the repeats of the fastest setting.
type WorkloadRows<'a> = BTreeMap<u64, BTreeMap<Placement, BTreeMap<u32, Repeats<'a>>>>;

/// Each group's speeds before the worst is chosen.
#[derive(Default)]
struct GroupSpeeds {
    in_workloads: Vec<(Speed, Scope)>,
    at_sizes: Vec<(Speed, Scope)>,
}

impl Speeds {
    /// Compares some groups with each other. `groups` has each one's row with the most ranks, and `rows` are in their order.
    pub fn add(&mut self, rows: &[&Row], groups: &BTreeMap<u32, &Row>) {
        let rows = repeats(rows);
        let workloads = workloads(&rows, groups);
        let largest = workloads.iter().filter_map(|sizes| sizes.keys().last()).max().copied().unwrap_or(0);
        let mut found = HashMap::<u32, GroupSpeeds>::new();
        let min_large_bytes = MIN_LARGE_BYTES.min(largest / LARGE_SIZE_DIVISOR);
        let slow =
            workloads.par_iter().flat_map_iter(|sizes| slow_sizes(sizes, min_large_bytes, 1.0, groups));
        for (group, speed, scope) in slow.collect::<Vec<_>>() {
            found.entry(group).or_default().at_sizes.push((speed, scope));
        }
        let each = workloads.iter().filter_map(|sizes| self.add_large_sizes(sizes, min_large_bytes, groups));
        let (collectives, mut readings): (Vec<_>, Vec<_>) = each.unzip();
        share_noise(&mut readings);
        for (collective, readings) in collectives.into_iter().zip(&readings) {
            let (grades, scope) =
                (grade(readings, WORKLOAD_SHARE, groups), Scope { collective, bytes: None });
            self.note_leader(grades.leader, scope);
            self.slow_below = Some(self.slow_below.unwrap_or(1.0).min(grades.severe_below));
            for (group, speed) in grades.speeds {
                found.entry(group).or_default().in_workloads.push((speed, scope));
            }
        }
        // A fast setting must not clear a group that is slow in another, least of all in the engine's own choice.
        let setting = |it: &Repeats| it.slowest.cell.only(|axis| axis.role() == Role::Setting);
        let by_setting = grouped(rows.into_iter().map(|it| (setting(&it), it)));
        for (setting, rows) in by_setting.iter().filter(|_| by_setting.len() > 1) {
            let factor = if *setting == Cell::default() { 1.0 } else { FORCED_FACTOR };
            for sizes in self::workloads(rows, groups) {
                let slow = slow_sizes(&sizes, min_large_bytes, factor, groups);
                for (group, speed, scope) in slow.into_iter().filter(|it| it.1.health == Health::Severe) {
                    found.entry(group).or_default().at_sizes.push((speed, scope));
                }
            }
        }
        self.by_group.extend(found.into_iter().filter_map(|(group, own)| Some((group, own.worst()?))));
    }

    /// Gives each group's typical reading at a workload's large sizes, if it has any, and notes those that a group lacks.
    fn add_large_sizes(
        &mut self,
        sizes: &WorkloadRows,
        min_large_bytes: u64,
        groups: &BTreeMap<u32, &Row>,
    ) -> Option<(Collective, BTreeMap<u32, RelativeSpeed>)> {
        let (Cell { collective, nodes, .. }, large_bytes) = largest_cell(sizes, min_large_bytes)?;
        let mut at_large_sizes = BTreeMap::<u32, Vec<RelativeSpeed>>::new();
        for (&bytes, placements) in sizes.range(large_bytes..) {
            let scope = Scope { collective: *collective, bytes: Some(bytes) };
            for timed in placements.values() {
                let readings = against_fast_quartile(timed);
                self.note_leader(grade(&readings, LARGE_SIZE_SHARE, groups).leader, scope);
                readings
                    .into_iter()
                    .for_each(|(group, it)| at_large_sizes.entry(group).or_default().push(it));
                let lacks =
                    |(group, row): &(&u32, &&Row)| row.cell.nodes == *nodes && !timed.contains_key(group);
                groups
                    .iter()
                    .filter(lacks)
                    .for_each(|(&group, _)| _ = self.lacking.entry(group).or_insert(scope));
            }
        }
        let typical =
            at_large_sizes.iter().filter_map(|(&group, own)| Some((group, RelativeSpeed::typical(own)?)));
        (!at_large_sizes.is_empty()).then(|| (*collective, typical.collect()))
    }

    /// A whole workload says more than one of its sizes.
    fn note_leader(&mut self, leader: Option<(u32, f64)>, scope: Scope) {
        let is_first = self.leader.is_none_or(|(.., known)| known.bytes.is_some() && scope.bytes.is_none());
        if let Some((group, ratio)) = leader.filter(|_| is_first) {
            self.leader = Some((group, ratio, scope));
        }
    }
}

impl GroupSpeeds {
    /// Slowness beyond doubt counts wherever it is. Milder slowness must show in most workloads.
    fn worst(mut self) -> Option<Speed> {
        self.in_workloads.sort_by(|a, b| a.0.ratio.total_cmp(&b.0.ratio));
        self.at_sizes.sort_by(|a, b| a.0.ratio.total_cmp(&b.0.ratio));
        let all = || self.in_workloads.iter().chain(&self.at_sizes);
        let Some(&(severe, scope)) = all().find(|(speed, _)| speed.health == Health::Severe) else {
            let (typical, _) = *self.in_workloads.get(self.in_workloads.len() / 2)?;
            return Some(Speed { is_unsteady: all().any(|(speed, _)| speed.is_unsteady), ..typical });
        };
        let is_partial =
            scope.bytes.is_some() || self.in_workloads.iter().any(|it| it.0.health == Health::Normal);
        Some(Speed { only_in: is_partial.then_some(scope), ..severe })
    }
}

/// A cell of the workload's largest size, and where its large sizes start.
fn largest_cell<'a>(sizes: &WorkloadRows<'a>, min_large_bytes: u64) -> Option<(&'a Cell, u64)> {
    let row = sizes.values().flat_map(BTreeMap::values).flat_map(BTreeMap::values).next_back()?.slowest;
    Some((&row.cell, min_large_bytes.max(row.cell.bytes / LARGE_SIZE_DIVISOR)))
}

/// Each group that is unsteady, or slow beyond doubt, at a size or over a range of sizes. `factor` lowers the bars.
fn slow_sizes(
    sizes: &WorkloadRows,
    min_large_bytes: u64,
    factor: f64,
    groups: &BTreeMap<u32, &Row>,
) -> Vec<(u32, Speed, Scope)> {
    let Some((cell, large_bytes)) = largest_cell(sizes, min_large_bytes) else { return Vec::new() };
    let (mut slow, [mut streaks, mut counts]) = (Vec::new(), <[BTreeMap<u32, usize>; 2]>::default());
    for (index, (&bytes, placements)) in sizes.iter().enumerate() {
        let readings = Vec::from_iter(placements.values().map(against_fast_quartile));
        // Each group's speed in its faster placement, or in its slower.
        let graded = |share: f64, in_both: bool| {
            let mut chosen = BTreeMap::<u32, Speed>::new();
            for (group, speed) in readings.iter().flat_map(|it| grade(it, share * factor, groups).speeds) {
                let own = chosen.entry(group).or_insert(speed);
                if (speed.ratio > own.ratio) == in_both {
                    *own = speed;
                }
            }
            chosen
        };
        // A test's first row is often far too slow, and so is a short one with a late call. Both placements must agree,
        // unless the times are medians.
        let are_means = placements
            .values()
            .flat_map(BTreeMap::values)
            .any(|it| it.slowest.timing.is_some_and(|it| it.samples == 0));
        let bars: &[(f64, bool)] = match bytes {
            _ if bytes >= large_bytes => &[(LARGE_SIZE_SHARE, false)],
            MIN_MIDDLE_BYTES.. => &[(MIDDLE_SIZE_SHARE, true), (SMALL_SIZE_SHARE, are_means && index == 0)],
            _ => &[(SMALL_SIZE_SHARE, are_means)],
        };
        let mut own = Vec::from_iter(bars.iter().flat_map(|&(share, in_both)| graded(share, in_both)));
        own.retain(|(_, speed)| speed.health == Health::Severe || speed.is_unsteady);
        if bytes >= MIN_LARGE_BYTES {
            for (group, speed) in graded(RANGE_SHARE, true) {
                let streak = streaks.entry(group).or_default();
                *streak = if speed.health == Health::Severe { *streak + 1 } else { 0 };
                own.extend((*streak >= RANGE_SIZES).then_some((group, speed)));
            }
        }
        let either = graded(SMALL_SIZE_SHARE, false).into_iter().chain(graded(MANY_SIZES_SHARE, true));
        for (group, speed) in BTreeMap::from_iter(either.filter(|(_, speed)| speed.health == Health::Severe))
        {
            let count = counts.entry(group).or_default();
            *count += 1;
            own.extend((*count >= MANY_SIZES).then_some((group, speed)));
        }
        let scope = Scope { collective: cell.collective, bytes: Some(bytes) };
        slow.extend(own.into_iter().map(|(group, speed)| (group, speed, scope)));
    }
    slow
}

/// The cells that have a time. `rows` come group by group.
fn repeats<'a>(rows: &[&'a Row]) -> Vec<Repeats<'a>> {
    let of_group = |own: &[&'a Row]| {
        let timed = own.iter().filter_map(|&row| Some((row.timing?.median_us, row)));
        let mut timed = Vec::from_iter(timed.filter(|&(time_us, _)| time_us > 0.0));
        timed.sort_by(|a, b| a.1.cell.cmp_axes(&b.1.cell).then(b.0.total_cmp(&a.0)));
        Vec::from_iter(timed.chunk_by(|a, b| a.1.cell.cmp_axes(&b.1.cell).is_eq()).map(|repeats| {
            let ((most_us, slowest), (least_us, _)) = (repeats[0], repeats[repeats.len() - 1]);
            Repeats { slowest, spread: (repeats.len() > 1).then(|| (most_us / least_us).ln() / 2.0) }
        }))
    };
    rows.par_chunk_by(|a, b| a.cell.group == b.cell.group).flat_map_iter(of_group).collect()
}

/// The times that two groups or more have. Groups on as many nodes are compared even if one lacks some ranks.
fn workloads<'a>(cells: &[Repeats<'a>], groups: &BTreeMap<u32, &Row>) -> Vec<WorkloadRows<'a>> {
    let mut timed = cells.to_vec();
    timed.sort_by_key(|it| std::cmp::Reverse(it.slowest.cell.ranks));
    let most_ranks = timed.first().map_or(0, |it| it.slowest.cell.ranks);
    let mut workloads = BTreeMap::<Cell, WorkloadRows>::new();
    for repeats in timed {
        let (row, cell) = (repeats.slowest, &repeats.slowest.cell);
        let mut workload = cell.only(|axis| {
            axis.role() != Role::Setting
                && !matches!(axis, Axis::NcclVersion | Axis::Placement | Axis::Bytes | Axis::Group)
        });
        // A log may also have tests on a part of each group.
        workload.ranks = if cell.ranks == groups[&cell.group].cell.ranks { 0 } else { cell.ranks };
        let sizes = workloads.entry(workload).or_default();
        // With fewer ranks, the same size is rounded otherwise.
        let slack = if cell.ranks < most_ranks { ALIGNMENT_BYTES * u64::from(most_ranks) } else { 0 };
        let near = sizes.range(cell.bytes.saturating_sub(slack)..=cell.bytes.saturating_add(slack));
        let bytes = near.map(|(&bytes, _)| bytes).min_by_key(|bytes| bytes.abs_diff(cell.bytes));
        let placements = sizes.entry(bytes.unwrap_or(cell.bytes)).or_default();
        let best = placements.entry(cell.placement).or_default().entry(cell.group).or_insert(repeats);
        if row.timing.map(|it| it.median_us) < best.slowest.timing.map(|it| it.median_us) {
            *best = repeats;
        }
    }
    for sizes in workloads.values_mut() {
        sizes.values_mut().for_each(|placements| placements.retain(|_, timed| timed.len() > 1));
        sizes.retain(|_, placements| !placements.is_empty());
    }
    workloads.into_values().collect()
}
