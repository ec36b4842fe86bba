//! How one environment did against another, by the engine's own choice under each.

use std::collections::BTreeMap;

use collbench_core::collective::quantile::median;
use collbench_core::collective::size;
use collbench_run::{Axis, Cell, Row, Status, Timing};

use crate::grouped;
use crate::statistics::{Estimate, MOST_NOISE, Margin, downward_error};
use crate::tune::advice::env_gain::BETWEEN_PROCESSES;
use crate::tune::evidence::sound_rows;
use crate::tune::setting::Candidate;
use crate::tune::spare_cores::takes_spare_cores;
use crate::tune::{Call, EnvGain, Options, Shape, SizeGain, Workload};

/// Without a workload, slower sizes may lose this share of the time that the faster ones save, with a call of each size.
const MOST_LOSS: f64 = 0.05;
/// The standard errors by which an environment must win or lose.
pub(super) const Z: f64 = 3.0;
const NO_SPARE_CORE: &str = "it leaves the job's own threads no spare core, which would cost about as much. Give the job and this sweep more cores";

/// How one environment did against another.
pub struct EnvComparison<'a> {
    /// For each shape, collective, data type and so on.
    curves: Vec<(Cell, Vec<SizeRatio>)>,
    /// Whether it lacks a time that the other has.
    is_partial: bool,
    /// Why it cannot be advised, however fast it is.
    pub obstacle: Option<String>,
    margin: Margin,
    least_sizes: usize,
    workload: Option<&'a Workload>,
}

struct SizeRatio {
    shape: Shape,
    bytes: u64,
    other_us: f64,
    /// Its time over the other's.
    ratio: Estimate,
    takes_spare_cores: bool,
}

/// What the engine's own choice takes at one size.
struct DefaultTime {
    time: Estimate,
    spare_cores: Option<f64>,
}

impl<'a> EnvComparison<'a> {
    /// Each list has the rows of one environment.
    pub fn of(rows: &[&Row], other_rows: &[&Row], options: &'a Options) -> Self {
        // A slow stray among the other's rows would pass for a gain. One among its own may be a real loss, so it counts.
        let ((_, noise), (sound, other_noise)) = (sound_rows(rows), sound_rows(other_rows));
        let (own, other) = (default_times(rows, noise, options), default_times(&sound, other_noise, options));
        let ratios = other.iter().filter_map(|(key @ (curve, shape, bytes), other)| {
            let own = own.get(key)?;
            Some((
                curve.clone(),
                SizeRatio {
                    shape: *shape,
                    bytes: *bytes,
                    other_us: other.time.value(),
                    ratio: own.time.over(other.time),
                    takes_spare_cores: takes_spare_cores(own.spare_cores, other.spare_cores),
                },
            ))
        });
        let curves = Vec::from_iter(grouped(ratios));
        Self {
            is_partial: other.keys().any(|key| !own.contains_key(key)),
            margin: Margin::new(BETWEEN_PROCESSES.max(options.tolerance), Z).among(curves.len() as f64),
            least_sizes: if options.only_job_calls { 1 } else { 2 },
            obstacle: obstacle(rows),
            workload: options.workload.as_ref(),
            curves,
        }
    }

    fn ratios(&self) -> impl Iterator<Item = Estimate> {
        self.curves.iter().flat_map(|(_, sizes)| sizes.iter().map(|size| size.ratio))
    }

    fn mean(&self) -> Estimate {
        Estimate::mean(self.ratios()).unwrap_or_default()
    }

    pub(super) fn best(&self) -> Estimate {
        self.ratios().min_by(Estimate::total_cmp).unwrap_or_default()
    }

    /// Its time over the other's: for the workload's calls, or else as the mean over the sizes.
    fn overall(&self) -> Estimate {
        self.workload.map_or_else(|| self.mean(), |workload| ratio_of_totals(self.weighted(workload)))
    }

    /// The other's time for each kind of call in a step, and the ratio there.
    fn weighted(&self, workload: &Workload) -> Vec<(f64, Estimate)> {
        let weighted = workload.calls().filter_map(|(call, calls)| {
            let size = self.nearest(call)?;
            Some((calls * size.other_us * call.size_over(size.bytes).min(1.0), size.ratio))
        });
        weighted.collect()
    }

    /// What a job would lose for want of spare cores, as a share of its calls' time under the other.
    fn stall_share(&self) -> f64 {
        let Some(workload) = self.workload else { return 0.0 };
        let stall_us =
            workload.stall_us(|call| self.nearest(call).is_some_and(|size| size.takes_spare_cores));
        if stall_us > 0.0 {
            stall_us / self.weighted(workload).iter().map(|it| it.0).sum::<f64>()
        } else {
            0.0
        }
    }

    /// `best_overall` with those stalls.
    pub(super) fn in_job(&self) -> Estimate {
        let measured = self.best_overall();
        Estimate { log: (measured.value() + self.stall_share()).ln(), ..measured }
    }

    pub(super) fn lack_of_cores(&self) -> Option<String> {
        (self.stall_share() > 0.0 && self.gains() && !self.matters(self.in_job().inverse()))
            .then(|| NO_SPARE_CORE.into())
    }

    /// Without a workload, also the time of one call of each size. The mean alone depends on how many tiny sizes were swept.
    fn overall_ratios(&self) -> impl Iterator<Item = Estimate> {
        let sizes = self.curves.iter().flat_map(|(_, sizes)| sizes).map(|size| (size.other_us, size.ratio));
        self.workload.is_none().then(|| ratio_of_totals(sizes.collect())).into_iter().chain([self.overall()])
    }

    /// Its time over the other's, by the one of those that favours it.
    pub fn best_overall(&self) -> Estimate {
        self.overall_ratios().min_by(Estimate::total_cmp).unwrap_or_default()
    }

    /// The measured size that stands for a call. Of several data types and so on, it is the one that gains least.
    fn nearest(&self, call: Call) -> Option<&SizeRatio> {
        let distance = |size: &SizeRatio| (size.bytes.max(1) as f64 / call.bytes.max(1) as f64).ln().abs();
        let alike = self
            .curves
            .iter()
            .filter(|(curve, _)| (curve.collective, curve.ranks) == (call.collective, call.ranks));
        let is_elsewhere = |size: &SizeRatio| !call.is_of(call.collective, size.shape);
        alike.flat_map(|(_, sizes)| sizes).min_by(|a, b| {
            let by_shape = is_elsewhere(a).cmp(&is_elsewhere(b));
            by_shape.then(distance(a).total_cmp(&distance(b))).then(b.ratio.total_cmp(&a.ratio))
        })
    }

    /// Whether it is faster overall, and clearly so somewhere.
    pub fn gains(&self) -> bool {
        self.wins_somewhere() && self.matters(self.best_overall().inverse())
    }

    /// The same for the other.
    pub fn loses(&self) -> bool {
        self.exceeds_margin(|ratio| ratio) && self.overall_ratios().any(|ratio| self.matters(ratio))
    }

    pub fn wins_somewhere(&self) -> bool {
        self.exceeds_margin(Estimate::inverse)
    }

    /// A mean over all sizes waters down a change at some. A workload's total is what the job would see.
    fn matters(&self, overall: Estimate) -> bool {
        overall.log > if self.workload.is_some() { BETWEEN_PROCESSES.ln_1p() } else { 0.0 }
    }

    /// At two sizes of one curve, since one alone could be a stray. Of a job's own calls one is enough: there may be no
    /// second, and a search measures it again in fresh processes.
    fn exceeds_margin(&self, directed: fn(Estimate) -> Estimate) -> bool {
        let exceeds = |size: &&SizeRatio| self.margin.is_exceeded_by(directed(size.ratio));
        self.curves.iter().any(|(_, sizes)| sizes.iter().filter(exceeds).count() >= self.least_sizes)
    }

    /// Where it is slower than its gains make up for, or might be. A variable cannot be set for some sizes alone, so
    /// microseconds at small ones may buy milliseconds at large ones.
    pub fn loss(&self) -> Option<String> {
        let unmeasured =
            self.workload.iter().flat_map(|it| it.calls()).find(|&(call, _)| self.nearest(call).is_none());
        let loss_in = |(curve, sizes): &(Cell, Vec<SizeRatio>)| {
            let sum = |time_us: fn(&SizeRatio) -> f64| sizes.iter().map(time_us).sum::<f64>();
            let lost_us = sum(|size| size.other_us * (size.ratio.value() - 1.0).max(0.0));
            let saved_us = sum(|size| size.other_us * (1.0 - size.ratio.value()).max(0.0));
            let is_clear = self.margin.is_exceeded_along(sizes.iter().map(|size| size.ratio));
            let is_too_much = match self.workload {
                Some(_) => is_clear && unmeasured.is_some(),
                None => {
                    is_clear && lost_us > MOST_LOSS * saved_us
                        || lost_us - saved_us > MOST_LOSS * sum(|size| size.other_us)
                }
            };
            let worst = sizes.iter().max_by(|a, b| a.ratio.total_cmp(&b.ratio)).filter(|_| is_too_much)?;
            Some(format!(
                "{} of {} takes {:.2}x as long",
                curve.collective,
                size::format(worst.bytes),
                worst.ratio.value()
            ))
        };
        self.curves
            .iter()
            .find_map(loss_in)
            .or_else(|| self.is_partial.then(|| "it has no time at some sizes".into()))
    }

    pub fn gain(&self) -> EnvGain {
        let by_size = self.curves.iter().flat_map(|(curve, sizes)| {
            sizes.iter().map(|size| ((size.shape, curve.collective, size.bytes), size))
        });
        let least_gain = |((shape, collective, bytes), sizes): (_, Vec<&SizeRatio>)| {
            let least = sizes.iter().max_by(|a, b| a.ratio.total_cmp(&b.ratio))?;
            let gain = SizeGain::new(collective, shape, bytes, least.other_us, least.ratio.inverse());
            Some(SizeGain { takes_spare_cores: sizes.iter().any(|size| size.takes_spare_cores), ..gain })
        };
        EnvGain {
            mean: self.overall().inverse().into(),
            sizes: grouped(by_size).into_iter().filter_map(least_gain).collect(),
        }
    }
}

/// Each ratio comes with the time that it is over.
fn ratio_of_totals(parts: Vec<(f64, Estimate)>) -> Estimate {
    let total =
        |ratio: fn(&Estimate) -> f64| parts.iter().map(|(time_us, it)| time_us * ratio(it)).sum::<f64>();
    let log = (total(|ratio| ratio.value()) / total(|_| 1.0)).ln();
    Estimate::weighted(parts).map_or_else(Estimate::default, |mean| Estimate { log, ..mean })
}

/// What a cell asks for, but for its size, its setting and its environment.
pub(super) fn curve_of(row: &Row) -> Cell {
    use Axis::{Algorithm, Bytes, Channels, Group, Protocol};
    row.cell.only(|axis| !matches!(axis, Axis::Env | Bytes | Group | Algorithm | Protocol | Channels))
}

/// The times of the engine's own choice, by curve and size.
fn default_times(rows: &[&Row], noise: f64, options: &Options) -> BTreeMap<(Cell, Shape, u64), DefaultTime> {
    let own = rows.iter().filter(|row| Candidate::of(&row.cell) == Candidate::DEFAULTS);
    let estimate = |timing: &Timing| match downward_error(timing).filter(|_| options.only_job_calls) {
        // A job's long calls get few samples, and no other size makes up for one slow sample that widens the interval.
        Some(error) => {
            Estimate { log: timing.median_us.ln(), variance: error.max(noise.min(MOST_NOISE)).powi(2) }
        }
        None => Estimate::of(timing, noise),
    };
    let time = |row: &&Row| {
        let timing = row.cost().filter(|it| it.median_us > 0.0)?;
        Some(((curve_of(row), Shape::of(row), row.cell.bytes), (estimate(&timing), row.spare_cores)))
    };
    let pooled = |repeats: Vec<(Estimate, Option<f64>)>| {
        let spare_cores = median(repeats.iter().filter_map(|it| it.1));
        Some(DefaultTime { time: Estimate::mean(repeats.iter().map(|it| it.0))?, spare_cores })
    };
    grouped(own.filter_map(time))
        .into_iter()
        .filter_map(|(key, repeats)| Some((key, pooled(repeats)?)))
        .collect()
}

pub(super) fn is_fault_of_defaults(row: &&Row) -> bool {
    row.is_fault() && Candidate::of(&row.cell) == Candidate::DEFAULTS
}

fn obstacle(rows: &[&Row]) -> Option<String> {
    if let Some(row) = rows.iter().find(|row| row.status == Status::Wrong || is_fault_of_defaults(row)) {
        Some(format!("cell {} ended as `{}`", row.cell.number, row.status))
    } else if let Some(name) = unread_variables(rows.iter().copied()).first() {
        Some(format!("NCCL never read {name}"))
    } else {
        rows.first()?.cell.env.has_secret().then(|| "its value was not recorded".into())
    }
}

/// The variables that some of these rows ran with, and that none of those was seen to read.
pub fn unread_variables<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Vec<&'a str> {
    let timed = rows.into_iter().filter(|row| row.timing.is_some());
    let uses = timed
        .flat_map(|row| row.cell.env.0.keys().map(|name| (name.as_str(), row.used.unread.contains(name))));
    grouped(uses).into_iter().filter(|(_, unread)| !unread.contains(&false)).map(|(name, _)| name).collect()
}
