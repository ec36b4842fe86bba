//! Sorts rows into measurements: the times of each setting, by collective, shape, size and kind of call.

use std::collections::{BTreeMap, BTreeSet};

use collbench_run::{Row, Status, Timing};

use super::barred::BarredSettings;
use super::groups::SingleCalls;
use crate::tune::calls::{Shape, Subject, Variant};
use crate::tune::setting::{Family, JobSetting, Limit, Pair, pair_used};

#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    /// For a pair, the channels are those that ran.
    pub setting: JobSetting,
    /// The highest ceiling under which the same would have run.
    pub asked: Limit,
    pub pair_used: Option<Pair>,
    pub channels_used: Option<u32>,
    pub timing: Timing,
    /// Whether it asked for a barred setting, or ran one.
    pub is_tainted: bool,
}

/// The measurements at one size.
#[derive(Default)]
pub struct AtSize {
    pub variants: BTreeMap<Variant, Vec<Measurement>>,
    /// The pairs that the engine refused.
    pub refused: BTreeSet<Pair>,
}

#[derive(Default)]
pub struct Measurements<'a> {
    pub subjects: BTreeMap<Subject, BTreeMap<u64, AtSize>>,
    /// The most channels that each shape used when nothing limited it.
    pub own_channels: BTreeMap<Shape, BTreeMap<Family, u32>>,
    /// Whether any row asked for the defaults, with whatever result.
    pub has_baseline: bool,
    /// Timed rows that forced an algorithm or a protocol, but not both, with no report of what ran.
    pub partial: Vec<&'a Row>,
    /// The limits that were measured and are not barred.
    pub limits: BTreeSet<Limit>,
    /// Timed rows that no setting of a job would repeat, by what they did.
    pub unusable: BTreeMap<&'static str, usize>,
}

impl<'a> Measurements<'a> {
    pub fn of(rows: &[&'a Row], barred: &BarredSettings) -> Self {
        let mut measurements = Self { own_channels: own_channels(rows), ..Self::default() };
        let (filled, single_calls) = (filled_limits(rows), SingleCalls::of(rows));
        for row in rows.iter().filter(|row| !row.cell.is_msccl()) {
            let subject = Subject::of(row);
            let asked = JobSetting::of(row).filter(|asked| {
                single_calls.admit(row) && (asked.pair.is_none() || subject.takes_rules(row.cell.engine))
            });
            measurements.has_baseline |= asked == Some(JobSetting::DEFAULTS) && row.status != Status::Skipped;
            match (asked, row.cost().filter(|timing| timing.median_us > 0.0)) {
                (Some(asked), Some(timing)) => {
                    let limit = asked.channels.map(|asked| filled[&asked]);
                    let is_tainted = barred.taints(row, asked);
                    let measurement = measurements.measurement(
                        row,
                        JobSetting { channels: limit, ..asked },
                        timing,
                        is_tainted,
                    );
                    let is_barred = is_tainted || barred.bars(JobSetting::own(limit));
                    measurements.limits.extend((!is_barred).then_some(limit));
                    let variants = &mut measurements.at(subject, row.cell.bytes).variants;
                    variants.entry(Variant::of(&row.cell)).or_default().push(measurement);
                }
                (Some(JobSetting { pair: Some(pair), .. }), None) if row.status == Status::Skipped => {
                    measurements.at(subject, row.cell.bytes).refused.insert(pair);
                }
                (None, Some(_)) => {
                    let what = if !single_calls.admit(row) {
                        "ran in groups, with no single call of their total size"
                    } else if JobSetting::of(row).is_some() {
                        "forced what no tuner can"
                    } else {
                        measurements.partial.push(row);
                        "forced an algorithm or a protocol alone, with no report of what ran"
                    };
                    *measurements.unusable.entry(what).or_default() += 1;
                }
                (_, None) => {}
            }
        }
        for sizes in measurements.subjects.values_mut() {
            sizes.retain(|_, at| at.variants.values().flatten().any(|measurement| !measurement.is_tainted));
        }
        measurements.subjects.retain(|_, sizes| !sizes.is_empty());
        measurements
    }

    /// Whether anything but the defaults has a measurement.
    pub fn has_candidates(&self) -> bool {
        let mut all =
            self.subjects.values().flat_map(BTreeMap::values).flat_map(|at| at.variants.values().flatten());
        all.any(|measurement| measurement.setting != JobSetting::DEFAULTS && !measurement.is_tainted)
    }

    /// A time of the defaults for one call.
    pub fn baseline(&self, subject: Subject, variant: &Variant, bytes: u64) -> Option<Timing> {
        let candidates = self.subjects.get(&subject)?.get(&bytes)?.variants.get(variant)?;
        Some(candidates.iter().find(|measurement| measurement.setting == JobSetting::DEFAULTS)?.timing)
    }

    fn at(&mut self, subject: Subject, bytes: u64) -> &mut AtSize {
        self.subjects.entry(subject).or_default().entry(bytes).or_default()
    }

    fn measurement(&self, row: &Row, asked: JobSetting, timing: Timing, is_tainted: bool) -> Measurement {
        let (pair_used, channels_used) = (pair_used(row), row.used.channels);
        let Some(family) = asked.family() else {
            return Measurement {
                setting: asked,
                asked: asked.channels,
                pair_used,
                channels_used,
                timing,
                is_tainted,
            };
        };
        let channels = channels_used.or(asked.channels);
        let own =
            || self.own_channels.get(&Shape::of(row))?.get(&family).copied().filter(|_| channels.is_some());
        let ceiling = row.cell.channels.or_else(own).max(channels);
        Measurement {
            setting: JobSetting { channels, ..asked },
            asked: ceiling,
            pair_used,
            channels_used,
            timing,
            is_tainted,
        }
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
