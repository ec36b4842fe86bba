//! The rows that the advice may rest on, and what is wrong with the rest.

mod alike;
mod barred;
mod curves;
mod doubt;
mod groups;
mod hosts;
mod measurements;
mod noise;
mod offset;
mod outliers;
mod platform;
mod series;

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::collective::names::counted;
use collbench_core::{Error, Result};
use collbench_run::{Row, Status};

use super::Options;
use super::calls::Subject;
use super::setting::is_baseline;
use super::spare_cores::leaving_spare_cores;
use crate::grouped;
use crate::statistics::MOST_NOISE;
use crate::wording::size_range;
pub use alike::{AlikeRuns, Source, alike_runs, gpu_model, with_nccl_nodes};
pub use barred::{BarredSettings, describe_fault, is_lost_baseline, wrong_defaults};
pub use curves::{Conflict, Curve, Point};
pub use doubt::MOST_DISTURBED;
pub use groups::with_sizes_of_groups;
use measurements::Measurements;
use noise::noise_floor;
pub use offset::without_launch_offset;
pub use outliers::sound_rows;
use outliers::{Cause, Outlier};
pub use outliers::{find_outliers, outliers_among, without_outliers};
pub use platform::Platform;
pub use series::{Series, spans};

const SWEEP_MORE: &str =
    "Run `collbench sweep --tune`, or sweep `--algorithms auto,ring,tree` with several `--channels`";
const SWEEP_AGAIN: &str = "Sweep again on idle nodes, and give `tune` only runs of the same hardware";

pub struct Evidence<'a> {
    pub rows: &'a [&'a Row],
    pub barred: BarredSettings,
    pub outliers: Vec<Outlier<'a>>,
    /// Without the outliers.
    pub measurements: Measurements<'a>,
    pub noise: f64,
    pub series: Vec<Series>,
}

impl<'a> Evidence<'a> {
    /// `rows` are of one platform.
    pub fn of(rows: &'a [&'a Row], options: &Options) -> Self {
        let barred = BarredSettings::of(rows, &options.constraints.barred);
        let usable = leaving_spare_cores(rows, options);
        let mut measurements = Measurements::of(&usable, &barred);
        let outliers = find_outliers(rows, noise_floor(&measurements));
        if !outliers.is_empty() {
            let sound = Measurements::of(&without_outliers(&usable, &outliers), &barred);
            measurements = Measurements { has_baseline: measurements.has_baseline, ..sound };
        }
        if usable.len() < rows.len() {
            measurements
                .unusable
                .insert("left the job's own threads no spare core", rows.len() - usable.len());
        }
        let noise = noise_floor(&measurements);
        let new = |&subject: &Subject| Series::new(subject, &measurements, noise, &barred, options);
        let series = measurements.subjects.keys().filter_map(new).collect();
        Self { rows, barred, outliers, measurements, noise, series }
    }

    /// Refuses rows that give no time to go by, or none that can be set against another.
    pub fn check(&self) -> Result<()> {
        let has_baseline = self.measurements.has_baseline;
        let cause = match (self.series.is_empty(), self.repeats_ratio()) {
            (true, Some(ratio)) => format!("this run cannot tell: its repeats differ {ratio:.1}-fold. {SWEEP_AGAIN}"),
            (true, None) if has_baseline => {
                format!("this run cannot tell: the defaults gave no time to compare with. {SWEEP_MORE}")
            }
            (true, None) => {
                let mut causes = Vec::from_iter(self.measurements.unusable.keys().copied());
                causes.extend(["went wrong at some size", "is an MSCCL file's"]);
                format!("no row can be made into a setting: each {}", causes.join(", or "))
            }
            _ if !self.has_comparisons() && has_baseline && self.measurements.has_candidates() => {
                "no rows can be compared: no other setting has the size, data type, placement and launch mode of a sound \
                 `auto` row. Sweep `auto` with the others"
                    .into()
            }
            _ => return Ok(()),
        };
        Err(Error::Invalid(cause))
    }

    /// Why finding nothing faster than the defaults says little, if it does, and what to run.
    pub fn why_inconclusive(&self) -> Option<String> {
        let is_try = |row: &&&Row| !is_baseline(row) && row.status != Status::Skipped && !row.cell.is_msccl();
        let mut tried = BTreeSet::from_iter(
            self.rows.iter().filter(is_try).map(|row| (Subject::of(row), row.cell.bytes)),
        );
        let (compared, has_tries) = (self.timed_under(2), !tried.is_empty());
        let subjects = BTreeSet::from_iter(tried.iter().map(|&(subject, _)| subject));
        let is_open =
            |subject: &Subject| subjects.contains(subject) || subject.takes_rules(self.rows[0].cell.engine);
        let timed = self.timed_under(1).into_iter().filter(|(subject, _)| is_open(subject));
        let alone = Vec::from_iter(timed.filter(|call| !compared.contains(call)));
        let has_gap = grouped(alone.iter().copied()).values().any(|sizes| sizes.len() > MOST_DISTURBED);
        // Among the sizes that count, the defaults have no time only where too many are missing to bridge.
        let has_hole = self.series.iter().any(|series| series.sent().any(|at| !series.has_time(at)));
        tried.extend(alone);
        let compared = compared.len();
        if !has_tries {
            Some(format!("it measured only the defaults. {SWEEP_MORE}"))
        } else if has_gap || has_hole || 2 * compared < tried.len() {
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
        !self.timed_under(2).is_empty()
    }

    pub fn warnings(&self) -> Vec<String> {
        let left_out =
            |(what, &rows): (&&str, &usize)| format!("Left out: {} that {what}.", counted(rows, "row"));
        let mut warnings = Vec::from_iter(self.measurements.unusable.iter().map(left_out));
        warnings.extend(self.without_baseline().iter().map(|(subject, sizes)| {
            let (count, range) = (counted(sizes.len(), "size"), size_range(sizes[0], sizes[sizes.len() - 1]));
            format!("The defaults have no time for {subject} at {count} ({range}), so no rule reaches there.")
        }));
        let compared = self.timed_under(2);
        let alone =
            self.timed_under(1).into_iter().filter(|call| !compared.is_empty() && !compared.contains(call));
        warnings.extend(grouped(alone).into_iter().map(|(subject, sizes)| {
            let (count, range) = (counted(sizes.len(), "size"), size_range(sizes[0], sizes[sizes.len() - 1]));
            let is_partly = compared.iter().any(|call| call.0 == subject);
            let place = if is_partly { format!(" at {count} ({range})") } else { String::new() };
            format!("Only one setting was measured for {subject}{place}.")
        }));
        warnings
    }

    /// A call that only other settings have a time for, and that is larger than some that the defaults have.
    pub fn call_without_baseline(&self) -> Option<(Subject, u64)> {
        self.without_baseline().into_iter().find_map(|(subject, sizes)| {
            let first =
                self.series.iter().find(|series| series.subject == subject).map(|series| series.sizes[0]);
            sizes.last().filter(|&&bytes| Some(bytes) > first).map(|&bytes| (subject, bytes))
        })
    }

    /// The sizes that ran, and have no time for the defaults.
    fn without_baseline(&self) -> BTreeMap<Subject, Vec<u64>> {
        let timed = self.timed_under(1);
        let subjects = self.measurements.subjects.iter().filter(|_| self.measurements.has_baseline);
        let ran = subjects.flat_map(|(&subject, sizes)| sizes.keys().map(move |&bytes| (subject, bytes)));
        grouped(ran.filter(|call| !timed.contains(call)))
    }

    /// The sizes at which at least this many settings have a time.
    fn timed_under(&self, settings: usize) -> BTreeSet<(Subject, u64)> {
        let sizes = self.series.iter().flat_map(|series| (0..series.sizes.len()).map(move |at| (series, at)));
        let timed = |series: &Series, at: usize| series.curves.iter().filter_map(|it| it.time(at)).count();
        let sizes = sizes.filter(|&(series, at)| timed(series, at) >= settings);
        sizes.map(|(series, at)| (series.subject, series.sizes[at])).collect()
    }

    /// The most by which repeats differ, if any were set aside for that.
    fn repeats_ratio(&self) -> Option<f64> {
        let ratio =
            |outlier: &Outlier| if let Cause::Repeats { ratio } = outlier.cause { Some(ratio) } else { None };
        self.outliers.iter().filter_map(ratio).reduce(f64::max)
    }
}
