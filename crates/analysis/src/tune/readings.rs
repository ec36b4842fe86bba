//! Sorts rows into readings: the times of each setting, by collective, shape, size and kind of call.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use collbench_core::collective::{Collective, DataType, Placement, ReduceOp};
use collbench_core::settings::is_tunable;
use collbench_run::{Buffers, Cell, Engine, Launch, Row, Status, Timing};

use super::Shape;
use super::faults::Faults;
use super::setting::{Candidate, Family, Limit, Pair, Setting, pair_used};
use crate::wording::phrase;

/// What one list of rules is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject {
    pub shape: Shape,
    pub collective: Collective,
    /// Symmetric kernels obey the limits and never ask a tuner.
    pub symmetric: bool,
}

/// What tells calls apart, and a rule cannot see.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Variant {
    dtype: DataType,
    op: Option<ReduceOp>,
    root: Option<u32>,
    placement: Placement,
    launch: Launch,
    buffers: Buffers,
    threads: Option<u32>,
    /// To a tuner, the hosts of an NVLink domain are one node.
    hosts: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Reading {
    /// For a pair, the channels are those that ran.
    pub setting: Setting,
    /// The highest ceiling under which the same would have run.
    pub asked: Limit,
    pub pair_used: Option<Pair>,
    pub channels_used: Option<u32>,
    pub timing: Timing,
}

/// A time with an algorithm or a protocol forced, but not both, and with no report of what ran.
pub struct Partial {
    pub candidate: Candidate,
    pub variant: Variant,
    pub bytes: u64,
    pub timing: Timing,
}

/// The readings at one size.
#[derive(Default)]
pub struct AtSize {
    pub variants: BTreeMap<Variant, Vec<Reading>>,
    /// The pairs that the engine refused.
    pub refused: BTreeSet<Pair>,
}

#[derive(Default)]
pub struct Readings {
    pub subjects: BTreeMap<Subject, BTreeMap<u64, AtSize>>,
    /// The most channels that each shape used when nothing limited it.
    pub own_channels: BTreeMap<Shape, BTreeMap<Family, u32>>,
    /// Whether any row asked for the defaults, with whatever result.
    pub has_baseline: bool,
    pub partial: BTreeMap<Subject, Vec<Partial>>,
    /// The limits that were measured and are not barred.
    pub limits: BTreeSet<Limit>,
    /// Timed rows that no setting of a job would repeat, by what they did.
    pub unusable: BTreeMap<&'static str, usize>,
}

impl Readings {
    pub fn of(rows: &[&Row], faults: &Faults) -> Self {
        let mut readings = Self { own_channels: own_channels(rows), ..Self::default() };
        let filled = filled_limits(rows);
        for row in rows.iter().filter(|row| !row.cell.is_msccl()) {
            let subject = Subject::of(row);
            let asked = Setting::of(row).filter(|asked| {
                row.cell.aggregate == 1 && (asked.pair.is_none() || subject.takes_rules(row.cell.engine))
            });
            readings.has_baseline |= asked == Some(Setting::own(None)) && row.status != Status::Skipped;
            match (asked, row.cost().filter(|timing| timing.median_us > 0.0)) {
                (Some(asked), Some(_)) if faults.taints(row, asked) => {}
                (Some(asked), Some(timing)) => {
                    let limit = asked.channels.map(|asked| filled[&asked]);
                    let reading = readings.reading(row, Setting { channels: limit, ..asked }, timing);
                    readings.limits.extend((!faults.bars_limit(limit)).then_some(limit));
                    let variants = &mut readings.at(subject, row.cell.bytes).variants;
                    variants.entry(Variant::of(&row.cell)).or_default().push(reading);
                }
                (Some(Setting { pair: Some(pair), .. }), None) if row.status == Status::Skipped => {
                    readings.at(subject, row.cell.bytes).refused.insert(pair);
                }
                (None, Some(timing)) if row.cell.aggregate == 1 && Setting::of(row).is_none() => {
                    let (candidate, variant) = (Candidate::of(&row.cell), Variant::of(&row.cell));
                    let partial = Partial { candidate, variant, bytes: row.cell.bytes, timing };
                    readings.partial.entry(subject).or_default().push(partial);
                    *readings
                        .unusable
                        .entry("forced an algorithm or a protocol alone, with no report of what ran")
                        .or_default() += 1;
                }
                (None, Some(_)) => {
                    let what =
                        if row.cell.aggregate > 1 { "ran in groups" } else { "forced what no tuner can" };
                    *readings.unusable.entry(what).or_default() += 1;
                }
                (_, None) => {}
            }
        }
        for sizes in readings.subjects.values_mut() {
            sizes.retain(|_, at| !at.variants.is_empty());
        }
        readings.subjects.retain(|_, sizes| !sizes.is_empty());
        readings
    }

    /// Whether anything but the defaults has a reading.
    pub fn has_candidates(&self) -> bool {
        let mut all =
            self.subjects.values().flat_map(BTreeMap::values).flat_map(|at| at.variants.values().flatten());
        all.any(|reading| reading.setting != Setting::own(None))
    }

    /// A time of the defaults for one call.
    pub fn baseline(&self, subject: Subject, variant: Variant, bytes: u64) -> Option<Timing> {
        let candidates = self.subjects.get(&subject)?.get(&bytes)?.variants.get(&variant)?;
        Some(candidates.iter().find(|reading| reading.setting == Setting::own(None))?.timing)
    }

    fn at(&mut self, subject: Subject, bytes: u64) -> &mut AtSize {
        self.subjects.entry(subject).or_default().entry(bytes).or_default()
    }

    fn reading(&self, row: &Row, asked: Setting, timing: Timing) -> Reading {
        let (pair_used, channels_used) = (pair_used(row), row.used.channels);
        let Some(family) = asked.family() else {
            return Reading { setting: asked, asked: asked.channels, pair_used, channels_used, timing };
        };
        let channels = channels_used.or(asked.channels);
        let own =
            || self.own_channels.get(&Shape::of(row))?.get(&family).copied().filter(|_| channels.is_some());
        let ceiling = row.cell.channels.or_else(own).max(channels);
        Reading { setting: Setting { channels, ..asked }, asked: ceiling, pair_used, channels_used, timing }
    }
}

fn own_channels(rows: &[&Row]) -> BTreeMap<Shape, BTreeMap<Family, u32>> {
    let mut most: BTreeMap<Shape, BTreeMap<Family, u32>> = BTreeMap::new();
    let is_unlimited =
        |row: &&&Row| row.cell.channels.is_none() && row.status == Status::Ok && !row.cell.is_msccl();
    for (row, used) in rows.iter().filter(is_unlimited).filter_map(|row| Some((row, row.used.channels?))) {
        for family in Family::shown_by(row) {
            let most = most.entry(Shape::of(row)).or_default().entry(family).or_default();
            *most = used.max(*most);
        }
    }
    most
}

/// For each count that was asked for, the most of it that any call used. Beyond that, nothing was measured.
fn filled_limits(rows: &[&Row]) -> BTreeMap<u32, u32> {
    let mut filled = BTreeMap::new();
    for row in rows.iter().filter(|row| row.timing.is_some()) {
        if let Some(asked) = row.cell.channels {
            let most = filled.entry(asked).or_insert(1);
            *most = row.used.channels.unwrap_or(asked).min(asked).max(*most);
        }
    }
    filled
}

impl Subject {
    pub fn of(row: &Row) -> Self {
        let cell = &row.cell;
        Self {
            shape: Shape::of(row),
            collective: cell.collective,
            symmetric: cell.buffers == Buffers::Symmetric,
        }
    }

    fn takes_rules(self, engine: Engine) -> bool {
        !self.symmetric && (engine == Engine::Native || is_tunable(self.collective))
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.symmetric { "symmetric " } else { "" };
        write!(formatter, "{kind}{} on {}", self.collective, self.shape)
    }
}

impl Variant {
    pub fn of(cell: &Cell) -> Self {
        let &Cell { dtype, op, root, placement, launch, buffers, threads, nodes, .. } = cell;
        Self { dtype, op, root, placement, launch, buffers, threads, hosts: nodes }
    }

    /// What it has that another has not, such as `bf16, in place`.
    pub fn apart_from(self, other: Self) -> String {
        let axes = |Self { dtype, op, root, placement, launch, buffers, threads, hosts }| {
            [
                ("dtype", dtype.to_string()),
                ("op", op.map_or(String::new(), |op| op.to_string())),
                ("root", root.map_or(String::new(), |root| root.to_string())),
                ("placement", placement.to_string()),
                ("launch", launch.to_string()),
                ("buffers", buffers.to_string()),
                ("threads", threads.map_or("the default".into(), |threads| threads.to_string())),
                ("nodes", hosts.to_string()),
            ]
        };
        let (own, other) = (axes(self), axes(other));
        phrase(own.iter().filter(|axis| !other.contains(axis)).map(|(axis, value)| (*axis, value.as_str())))
    }
}
