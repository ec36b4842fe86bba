//! Why a limit must not be advised. A limit reaches every call of a job, so it must be shown to slow none.

use std::fmt;

use collbench_core::collective::size;

use super::advice::Gain;
use super::limits::{Offer, overall_ratio};
use super::ranges::Cover;
use super::readings::Subject;
use super::setting::{Limit, Setting};
use crate::statistics::{Estimate, Margin};

/// Below this size, few machines need all the channels that their largest calls do.
pub const SATURATING_BYTES: u64 = 64 << 20;
/// The standard errors by which some sizes must be slower than the defaults.
const Z_SLOWER: f64 = 3.0;
/// The most that noise may hide of an overall loss, beyond the tolerance.
const HIDDEN_LOSS: f64 = 0.05;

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
    SlowerOverall {
        ratio: f64,
    },
    TooNoisy,
}

/// `unmeasured` is what the limit would reach besides the offer's series.
pub fn obstacle(offer: &Offer, tolerance: f64, unmeasured: Option<Obstacle>) -> Option<Obstacle> {
    offer.limit?;
    let covers = || offer.covers.iter().copied();
    // A workload says which sizes matter, and only its total time counts.
    let open_ended = || covers().filter(|cover| cover.series.calls.is_none());
    let margin = Margin::new(tolerance, Z_SLOWER).among(offer.covers.len() as f64);
    (open_ended().find_map(|cover| slower(cover, margin)))
        .or_else(|| covers().find_map(gap))
        .or_else(|| overall(offer, tolerance))
        .or(unmeasured)
        .or_else(|| open_ended().find_map(|cover| beyond_the_sweep(cover, offer.limit, margin)))
}

/// Where the defaults were not measured, they may be as fast as anything that was.
fn over_baseline(cover: &Cover, at: usize) -> Option<Estimate> {
    let baseline = cover.series.baseline()?.points[at]?;
    let measured =
        cover.series.curves.iter().filter_map(|curve| curve.points[at]).filter(|it| !it.is_bridged);
    let candidates = measured.filter(|_| baseline.is_bridged).chain([baseline]).map(|point| point.time);
    Some(cover.time(at)?.over(candidates.min_by(|a, b| a.log.total_cmp(&b.log))?))
}

fn slower(cover: &Cover, margin: Margin) -> Option<Obstacle> {
    let series = cover.series;
    let ratios = Vec::from_iter(series.sent().filter_map(|at| Some((at, over_baseline(cover, at)?))));
    let &(at, worst) = ratios.iter().max_by(|a, b| a.1.log.total_cmp(&b.1.log))?;
    let obstacle =
        Obstacle::Slower { subject: series.subject, bytes: series.sizes[at], ratio: worst.value() };
    margin.is_exceeded_along(ratios.iter().map(|&(_, ratio)| ratio)).then_some(obstacle)
}

fn gap(cover: &Cover) -> Option<Obstacle> {
    let (series, baseline) = (cover.series, cover.series.baseline()?);
    let at = series.sent().rfind(|&at| baseline.time(at).is_some() && cover.time(at).is_none())?;
    Some(Obstacle::Unmeasured { subject: series.subject, bytes: series.sizes[at] })
}

/// Over all sizes, noise is no excuse for a loss, and must not be so large that it could hide one.
fn overall(offer: &Offer, tolerance: f64) -> Option<Obstacle> {
    let times = |which: usize, at| {
        let cover: &Cover = offer.covers[which];
        cover.time(at).zip(cover.series.baseline()?.time(at))
    };
    let ratio = overall_ratio(offer.covers.iter().map(|cover| cover.series), times)?;
    if Margin::new(tolerance, 0.0).is_exceeded_by(ratio) {
        return Some(Obstacle::SlowerOverall { ratio: ratio.value() });
    }
    (Gain::from(ratio).high > 1.0 + tolerance + HIDDEN_LOSS).then_some(Obstacle::TooNoisy)
}

/// Rules end at the largest size measured, and the limit does not.
fn beyond_the_sweep(cover: &Cover, limit: Limit, margin: Margin) -> Option<Obstacle> {
    let (series, last) = (cover.series, cover.series.sizes.len() - 1);
    let (subject, largest) = (series.subject, series.sizes[last]);
    let [limited, own] =
        [limit, None].map(|limit| series.curve(Setting::own(limit)).and_then(|it| it.points[last]));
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
        match self {
            Self::UnmeasuredCalls(calls) => {
                write!(formatter, "it would reach calls that were not measured: {calls}. Sweep those too")
            }
            Self::ShortSweep { subject, largest } => write!(
                formatter,
                "{subject} was measured only to {}, and larger calls may need more channels. Sweep it to {} or \
                 more, or give the job's calls with --workload",
                size::format(*largest),
                size::format(SATURATING_BYTES)
            ),
            Self::Unmeasured { subject, bytes } => write!(
                formatter,
                "{subject} was not measured under it at {}. Sweep that with the same --channels",
                size::format(*bytes)
            ),
            Self::NoBaseline { subject, bytes } => write!(
                formatter,
                "the defaults have no time for {subject} at {}. Sweep `auto` there again",
                size::format(*bytes)
            ),
            Self::Slower { subject, bytes, ratio } => {
                write!(formatter, "it makes {subject} {ratio:.2} times slower at {}", size::format(*bytes))
            }
            Self::SlowerOverall { ratio } => write!(formatter, "it is {ratio:.2} times slower overall"),
            Self::TooNoisy => {
                write!(
                    formatter,
                    "the rows are too noisy to rule out a loss. Sweep more sizes, or raise --cell-time"
                )
            }
        }
    }
}
