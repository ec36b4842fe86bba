//! Why a limit must not be advised. A limit reaches every call of a job, so it must be shown to slow none.

use std::fmt;

use collbench_core::collective::size;

use super::limits::{LimitPlan, overall_ratio};
use super::ranges::Partition;
use super::risks::FAR_OFF;
use crate::statistics::{Estimate, Margin};
use crate::tune::Gain;
use crate::tune::calls::{SATURATING_BYTES, Subject};
use crate::tune::setting::Limit;

/// The standard errors by which some sizes must be slower than the defaults.
const Z_SLOWER: f64 = 3.0;
/// The same for the largest size, which stands for all larger calls and is where a limit hurts first.
const Z_LARGEST: f64 = 2.5;
/// The most that noise may hide of an overall loss, beyond the tolerance.
pub const HIDDEN_LOSS: f64 = 0.05;

#[derive(Clone, Debug)]
pub enum Obstacle {
    /// The workload makes calls, described here, that no row measured.
    UnmeasuredCalls(String),
    /// Without a workload, the job may make larger calls than were measured.
    ShortSweep {
        subject: Subject,
        largest: u64,
    },
    Unmeasured {
        subject: Subject,
        bytes: u64,
    },
    NoBaseline {
        subject: Subject,
        bytes: u64,
    },
    Slower {
        subject: Subject,
        bytes: u64,
        ratio: f64,
    },
    /// It is slower there, unless a row in doubt is right.
    MayBeSlower {
        subject: Subject,
        bytes: u64,
    },
    SlowerOverall {
        ratio: f64,
    },
    TooNoisy,
}

/// `unmeasured` is what the limit would reach besides the plan's series.
pub fn obstacle(plan: &LimitPlan, tolerance: f64, unmeasured: Option<Obstacle>) -> Option<Obstacle> {
    plan.limit?;
    let partitions = || plan.partitions.iter().copied();
    // A workload says which sizes matter, and only its total time counts.
    let open_ended = || partitions().filter(|partition| partition.series.calls.is_none());
    let margin = Margin::new(tolerance, Z_SLOWER).among(plan.partitions.len() as f64);
    let at_largest = Margin::new(tolerance, Z_LARGEST).among(plan.partitions.len() as f64);
    (open_ended().find_map(|partition| slower(partition, margin)))
        .or_else(|| partitions().find_map(gap))
        .or_else(|| overall(plan, tolerance))
        .or(unmeasured)
        .or_else(|| open_ended().find_map(|partition| beyond_the_sweep(partition, plan.limit, at_largest)))
        .or_else(|| partitions().find_map(|partition| in_doubt(partition, plan.limit, margin)))
}

/// The limit must be no slower without any one row, under the rules and beyond the largest size.
fn in_doubt(partition: &Partition, limit: Limit, margin: Margin) -> Option<Obstacle> {
    let (series, baseline) = (partition.series, partition.series.baseline()?);
    let last = series.sizes.len() - 1;
    let beyond = series.own(limit).filter(|_| series.calls.is_none()).map(|own| (last, own.points[last]));
    let (at, _) = series.sent().map(|at| (at, partition.point(at))).chain(beyond).rfind(|&(at, point)| {
        point.zip(baseline.points[at]).is_some_and(|(point, default)| {
            // Defaults that are far off may be as fast as any setting.
            let mut others =
                series.witnesses.iter().filter_map(|it| it.points[at]).filter(|_| default.doubt < -FAR_OFF);
            !margin.is_exceeded_by(point.time.over(default.time))
                && (margin.is_exceeded_by(point.at_worst_over(default))
                    || others
                        .any(|other| margin.is_exceeded_by(point.time.over(other.time.shifted(other.doubt)))))
        })
    })?;
    Some(Obstacle::MayBeSlower { subject: series.subject, bytes: series.sizes[at] })
}

/// Where the defaults were not measured, they may be as fast as anything that was.
fn over_baseline(partition: &Partition, at: usize) -> Option<Estimate> {
    let baseline = partition.series.baseline()?.points[at]?;
    let measured =
        partition.series.curves.iter().filter_map(|curve| curve.points[at]).filter(|it| !it.is_bridged);
    let candidates = measured.filter(|_| baseline.is_bridged).chain([baseline]).map(|point| point.time);
    Some(partition.time(at)?.over(candidates.min_by(Estimate::total_cmp)?))
}

fn slower(partition: &Partition, margin: Margin) -> Option<Obstacle> {
    let series = partition.series;
    let ratios = series.sent().filter_map(|at| Some((series.sizes[at], over_baseline(partition, at)?)));
    let (bytes, worst) = margin.greatest_excess(ratios)?;
    Some(Obstacle::Slower { subject: series.subject, bytes, ratio: worst.value() })
}

fn gap(partition: &Partition) -> Option<Obstacle> {
    let (series, baseline) = (partition.series, partition.series.baseline()?);
    let at = series.sent().rfind(|&at| baseline.time(at).is_some() && partition.time(at).is_none())?;
    Some(Obstacle::Unmeasured { subject: series.subject, bytes: series.sizes[at] })
}

/// Over all sizes, noise is no excuse for a loss, and must not be so large that it could hide one.
fn overall(plan: &LimitPlan, tolerance: f64) -> Option<Obstacle> {
    let times = |which: usize, at| {
        let partition: &Partition = plan.partitions[which];
        partition.time(at).zip(partition.series.baseline()?.time(at))
    };
    let ratio = overall_ratio(plan.partitions.iter().map(|partition| partition.series), times)?;
    if Margin::new(tolerance, 0.0).is_exceeded_by(ratio) {
        return Some(Obstacle::SlowerOverall { ratio: ratio.value() });
    }
    (Gain::from(ratio).high > 1.0 + tolerance + HIDDEN_LOSS).then_some(Obstacle::TooNoisy)
}

/// Rules end at the largest size measured, and the limit does not.
fn beyond_the_sweep(partition: &Partition, limit: Limit, margin: Margin) -> Option<Obstacle> {
    let (series, last) = (partition.series, partition.series.sizes.len() - 1);
    let (subject, largest) = (series.subject, series.sizes[last]);
    let [limited, own] = [limit, None].map(|limit| series.own(limit).and_then(|it| it.points[last]));
    let both = limited.zip(own);
    let adds_channels = both.is_some_and(|(limited, own)| {
        own.channels_used.is_some()
            && limited.channels_used > own.channels_used
            && limited.pair_used == own.pair_used
    });
    if largest < SATURATING_BYTES && !adds_channels {
        return Some(Obstacle::ShortSweep { subject, largest });
    }
    let ratio =
        both.map(|(limited, own)| limited.time.over(own.time)).filter(|&it| margin.is_exceeded_by(it))?;
    Some(Obstacle::Slower { subject, bytes: largest, ratio: ratio.value() })
}

impl Obstacle {
    /// Whether more rows could remove it.
    pub fn needs_rows(&self) -> bool {
        !matches!(self, Self::Slower { .. } | Self::SlowerOverall { .. })
    }
}

/// Completes a sentence about a limit, and says what to run.
impl fmt::Display for Obstacle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = |bytes: &u64| size::format(*bytes);
        formatter.write_str(&match self {
            Self::UnmeasuredCalls(calls) => format!("it would reach calls that were not measured: {calls}. Sweep those too"),
            Self::ShortSweep { subject, largest } => format!(
                "{subject} was measured only to {}, and larger calls may need more channels. Sweep it to {} or \
                 more, or give the job's calls with --workload",
                size(largest),
                size(&SATURATING_BYTES)
            ),
            Self::Unmeasured { subject, bytes } => format!("{subject} was not measured under it at {}. Sweep that with the same --channels", size(bytes)),
            Self::NoBaseline { subject, bytes } => format!("the defaults have no time for {subject} at {}. Sweep `auto` there again", size(bytes)),
            Self::Slower { subject, bytes, ratio } => format!("it makes {subject} {ratio:.2} times slower at {}", size(bytes)),
            Self::MayBeSlower { subject, bytes } => format!("it slows {subject} at {0}, unless a row there that the others do not bear out is right. Sweep {0} again", size(bytes)),
            Self::SlowerOverall { ratio } => format!("it is {ratio:.2} times slower overall"),
            Self::TooNoisy => "the rows are too noisy to rule out a loss. Sweep more sizes, or raise --cell-time".into(),
        })
    }
}
