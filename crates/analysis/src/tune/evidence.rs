//! The rows that the advice may rest on, and what is wrong with the rest.

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::collective::names::counted;
use collbench_core::{Error, Result};
use collbench_run::{Row, Status};

use super::faults::Faults;
use super::readings::{Readings, Subject};
use super::series::Series;
use super::setting::Setting;
use super::strays::{self, Cause, Stray};
use super::{Options, noise};
use crate::statistics::MOST_NOISE;
use crate::wording::size_range;

const SWEEP_MORE: &str =
    "Run `collbench sweep --tune`, or sweep `--algorithms auto,ring,tree` with several `--channels`";
const SWEEP_AGAIN: &str = "Sweep again on idle nodes, and give `tune` only runs of the same hardware";

pub struct Evidence<'a> {
    rows: &'a [&'a Row],
    pub faults: Faults,
    pub strays: Vec<Stray<'a>>,
    /// Without the strays.
    pub readings: Readings,
    pub noise: f64,
    pub series: Vec<Series>,
}

impl<'a> Evidence<'a> {
    /// `rows` are of one platform.
    pub fn of(rows: &'a [&'a Row], options: &Options) -> Self {
        let faults = Faults::of(rows).with(&options.constraints.barred);
        let mut readings = Readings::of(rows, &faults);
        let strays = strays::find(rows, noise::floor(&readings));
        if !strays.is_empty() {
            let sound = Readings::of(&strays::without(rows, &strays), &faults);
            readings = Readings { has_baseline: readings.has_baseline, ..sound };
        }
        let noise = noise::floor(&readings);
        let new = |&subject: &Subject| Series::new(subject, &readings, noise, &faults, options);
        let series = readings.subjects.keys().filter_map(new).collect();
        Self { rows, faults, strays, readings, noise, series }
    }

    /// Refuses rows that give no time to go by, or none that can be set against another.
    pub fn check(&self) -> Result<()> {
        let cause = if self.series.is_empty() {
            match self.repeats_ratio() {
                Some(ratio) => {
                    format!("this run cannot tell: its repeats differ {ratio:.1}-fold. {SWEEP_AGAIN}")
                }
                None if self.readings.has_baseline => {
                    format!("this run cannot tell: the defaults gave no time to compare with. {SWEEP_MORE}")
                }
                None => {
                    let causes = self
                        .readings
                        .unusable
                        .keys()
                        .chain(&["went wrong at some size", "is an MSCCL file's"]);
                    format!(
                        "no row can be made into a setting: each {}",
                        Vec::from_iter(causes.copied()).join(", or ")
                    )
                }
            }
        } else if self.compared().is_empty() && self.readings.has_baseline && self.readings.has_candidates() {
            "no rows can be compared: no other setting has the size, data type, placement and launch mode of a sound \
             `auto` row. Sweep `auto` with the others"
                .into()
        } else {
            return Ok(());
        };
        Err(Error::Invalid(cause))
    }

    /// Why finding nothing faster than the defaults says little, if it does, and what to run.
    pub fn doubt(&self) -> Option<String> {
        let tried =
            self.sizes_of(|row| !is_baseline(row) && row.status != Status::Skipped && !row.cell.is_msccl());
        let compared = self.compared().len();
        if tried.is_empty() {
            Some(format!("it measured only the defaults. {SWEEP_MORE}"))
        } else if 2 * compared < tried.len() {
            let few =
                format!("settings could be compared at only {compared} of {}", counted(tried.len(), "size"));
            Some(match self.repeats_ratio() {
                Some(ratio) => format!("its repeats differ {ratio:.1}-fold, and {few}. {SWEEP_AGAIN}"),
                None => format!("{few}. {SWEEP_MORE}"),
            })
        } else {
            let percent = 100.0 * self.noise;
            (self.noise > MOST_NOISE)
                .then(|| format!("its rows vary by {percent:.0}%. {SWEEP_AGAIN}, or raise --cell-time"))
        }
    }

    /// Whether any setting was measured beside another.
    pub fn has_comparisons(&self) -> bool {
        !self.compared().is_empty()
    }

    pub fn warnings(&self) -> Vec<String> {
        let left_out =
            |(what, &rows): (&&str, &usize)| format!("Left out: {} that {what}.", counted(rows, "row"));
        let mut warnings = Vec::from_iter(self.readings.unusable.iter().map(left_out));
        warnings.extend(self.without_baseline().iter().map(|(subject, sizes)| {
            let (count, range) = (counted(sizes.len(), "size"), size_range(sizes[0], sizes[sizes.len() - 1]));
            format!("The defaults have no time for {subject} at {count} ({range}), so no rule reaches there.")
        }));
        let compared = BTreeSet::from_iter(self.compared().into_iter().map(|(subject, _)| subject));
        let alone =
            self.series.iter().filter(|series| !compared.is_empty() && !compared.contains(&series.subject));
        warnings.extend(alone.map(|series| format!("Only one setting was measured for {}.", series.subject)));
        warnings
    }

    /// A call that only other settings have a time for, and that is larger than some that the defaults have.
    pub fn unbased_call(&self) -> Option<(Subject, u64)> {
        self.without_baseline().into_iter().find_map(|(subject, sizes)| {
            let first =
                self.series.iter().find(|series| series.subject == subject).map(|series| series.sizes[0]);
            sizes.last().filter(|&&bytes| Some(bytes) > first).map(|&bytes| (subject, bytes))
        })
    }

    /// The sizes that ran, and have no time for the defaults.
    fn without_baseline(&self) -> BTreeMap<Subject, Vec<u64>> {
        let timed = self.series.iter().flat_map(|series| {
            (0..series.sizes.len())
                .filter(|&at| series.has_time(at))
                .map(|at| (series.subject, series.sizes[at]))
        });
        let (timed, mut lost) = (BTreeSet::from_iter(timed), BTreeMap::<Subject, Vec<u64>>::new());
        for (subject, sizes) in self.readings.subjects.iter().filter(|_| self.readings.has_baseline) {
            for &bytes in sizes.keys().filter(|&&bytes| !timed.contains(&(*subject, bytes))) {
                lost.entry(*subject).or_default().push(bytes);
            }
        }
        lost
    }

    /// The sizes at which two settings have a time.
    fn compared(&self) -> BTreeSet<(Subject, u64)> {
        let of_series = |series: &Series| {
            let is_compared =
                |&at: &usize| series.curves.iter().filter(|it| it.points[at].is_some()).nth(1).is_some();
            Vec::from_iter(
                (0..series.sizes.len()).filter(is_compared).map(|at| (series.subject, series.sizes[at])),
            )
        };
        self.series.iter().flat_map(of_series).collect()
    }

    fn sizes_of(&self, wanted: impl Fn(&Row) -> bool) -> BTreeSet<(Subject, u64)> {
        self.rows.iter().filter(|row| wanted(row)).map(|row| (Subject::of(row), row.cell.bytes)).collect()
    }

    /// The most by which repeats differ, if any were set aside for that.
    fn repeats_ratio(&self) -> Option<f64> {
        let ratio =
            |stray: &Stray| if let Cause::Repeats { ratio } = stray.cause { Some(ratio) } else { None };
        self.strays.iter().filter_map(ratio).reduce(f64::max)
    }
}

fn is_baseline(row: &Row) -> bool {
    Setting::of(row) == Some(Setting::own(None))
}
