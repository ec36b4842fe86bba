//! Sorts rows into readings: the times of each setting, by collective, shape, size and kind of call.

use std::collections::{BTreeMap, BTreeSet};

use super::Shape;
use super::faults::Faults;
use super::setting::{Limit, Pair, Setting, pair_used};
use crate::collective::{Collective, DataType, Placement, ReduceOp};
use crate::run::{Buffers, Cell, Engine, Launch, Row, Status, Timing};
use crate::settings::is_tunable;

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
}

#[derive(Clone, Copy, Debug)]
pub struct Reading {
    /// For a pair, the channels are those that ran.
    pub setting: Setting,
    /// The highest ceiling under which the same would have run.
    pub asked: Limit,
    pub pair_used: Option<Pair>,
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
    pub own_channels: BTreeMap<Shape, u32>,
    /// The limits that were measured and are not barred.
    pub limits: BTreeSet<Limit>,
    /// Timed rows that no setting of a job would repeat.
    pub unusable: usize,
}

impl Readings {
    pub fn of(rows: &[&Row], faults: &Faults) -> Self {
        let mut readings = Self { own_channels: own_channels(rows), ..Self::default() };
        let filled = filled_limits(rows);
        for row in rows.iter().filter(|row| !row.cell.algorithm.starts_with("msccl:")) {
            let subject = Subject::of(&row.cell);
            let asked = Setting::of(row).filter(|asked| {
                row.cell.aggregate == 1 && (asked.pair.is_none() || subject.takes_rules(row.cell.engine))
            });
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
                (None, Some(_)) => readings.unusable += 1,
                (_, None) => {}
            }
        }
        for sizes in readings.subjects.values_mut() {
            sizes.retain(|_, at| !at.variants.is_empty());
        }
        readings.subjects.retain(|_, sizes| !sizes.is_empty());
        readings
    }

    fn at(&mut self, subject: Subject, bytes: u64) -> &mut AtSize {
        self.subjects.entry(subject).or_default().entry(bytes).or_default()
    }

    fn reading(&self, row: &Row, asked: Setting, timing: Timing) -> Reading {
        let pair_used = pair_used(row);
        if asked.pair.is_none() {
            return Reading { setting: asked, asked: asked.channels, pair_used, timing };
        }
        let channels = row.used.channels.or(asked.channels);
        let own =
            || self.own_channels.get(&Subject::of(&row.cell).shape).copied().filter(|_| channels.is_some());
        let ceiling = row.cell.channels.or_else(own).max(channels);
        Reading { setting: Setting { channels, ..asked }, asked: ceiling, pair_used, timing }
    }
}

fn own_channels(rows: &[&Row]) -> BTreeMap<Shape, u32> {
    let mut most = BTreeMap::new();
    for row in rows.iter().filter(|row| row.cell.channels.is_none() && row.status == Status::Ok) {
        if let Some(used) = row.used.channels {
            let most = most.entry(Subject::of(&row.cell).shape).or_default();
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
    pub fn of(cell: &Cell) -> Self {
        Self {
            shape: Shape { ranks: cell.ranks, nodes: cell.nodes },
            collective: cell.collective,
            symmetric: cell.buffers == Buffers::Symmetric,
        }
    }

    fn takes_rules(self, engine: Engine) -> bool {
        !self.symmetric && (engine == Engine::Native || is_tunable(self.collective))
    }
}

impl Variant {
    pub fn of(cell: &Cell) -> Self {
        let &Cell { dtype, op, root, placement, launch, buffers, threads, .. } = cell;
        Self { dtype, op, root, placement, launch, buffers, threads }
    }
}
