//! One collective on one shape, as a table of times: a curve for each setting, over the sizes measured.

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::settings::{Restriction, is_tunable};

use super::barred::BarredSettings;
use super::curves::{Conflict, Curve, CurveBuilder, log_size};
use super::measurements::Measurements;
use crate::statistics::{Estimate, Margin};
use crate::tune::Options;
use crate::tune::calls::Subject;
use crate::tune::setting::{Family, JobSetting, Limit, is_allowed};

pub struct Series {
    pub subject: Subject,
    /// They start and end with a size that has a time.
    pub sizes: Vec<u64>,
    /// Whether a smaller size ran, and has no time that can be used.
    pub lacks_smallest: bool,
    /// The same for a larger one.
    pub lacks_largest: bool,
    /// Each size's share of the logarithmic axis, so that measuring finely somewhere does not weigh it more.
    pub spans: Vec<f64>,
    /// With a workload, how often the job makes each call.
    pub calls: Option<Vec<f64>>,
    /// Those of its calls that lie between two sizes: their bytes, and how many count for the position on either side.
    pub calls_between: Vec<(u64, [(usize, f64); 2])>,
    /// The most channels that the engine was seen to use when nothing limited it.
    pub own_channels: BTreeMap<Family, u32>,
    /// Where the rows do not say how many channels rings and trees have by default, the most that a rule may name.
    assumed_channels: u32,
    /// What the job's `NCCL_ALGO` and `NCCL_PROTO` leave to a rule.
    restriction: Restriction,
    pub curves: Vec<Curve>,
    /// The same with what is barred, which still shows how fast the engine's own choice may be.
    pub witnesses: Vec<Curve>,
    pub conflicts: Vec<Conflict>,
}

impl Series {
    /// `None` if no time can be used.
    pub fn new(
        subject: Subject,
        all: &Measurements,
        noise: f64,
        barred: &BarredSettings,
        options: &Options,
    ) -> Option<Self> {
        let measurements = &all.subjects[&subject];
        let measured = measurements.values().flat_map(|at| at.variants.values().flatten());
        let settings: BTreeSet<JobSetting> = measured.map(|measurement| measurement.setting).collect();
        let settings = Vec::from_iter(settings);
        let (tolerance, has_baseline) = (options.tolerance, all.has_baseline);
        let (mut witnesses, mut conflicts) =
            CurveBuilder { measurements, settings, noise, tolerance, has_baseline }.build();
        conflicts.retain(|conflict| !barred.bars(conflict.setting));
        let mut curves =
            Vec::from_iter(witnesses.iter().filter(|it| !barred.bars(it.setting)).map(Curve::untainted));

        let is_timed = |at: &usize| curves.iter().any(|curve| curve.points[*at].is_some());
        let timed = (0..measurements.len()).find(is_timed)?..(0..measurements.len()).rfind(is_timed)? + 1;
        let sizes = Vec::from_iter(measurements.keys().copied())[timed.clone()].to_vec();
        for curve in curves.iter_mut().chain(&mut witnesses) {
            curve.points = curve.points[timed.clone()].to_vec();
            for (point, &bytes) in curve.points.iter_mut().zip(&sizes) {
                point.take_if(|_| {
                    curve.setting.pair.is_some() && options.constraints.forbids_rule(subject, bytes)
                });
            }
        }
        Some(Self {
            subject,
            spans: spans(&sizes),
            lacks_smallest: timed.start > 0,
            lacks_largest: timed.end < measurements.len(),
            calls: None,
            calls_between: Vec::new(),
            own_channels: all.own_channels.get(&subject.shape).cloned().unwrap_or_default(),
            assumed_channels: assumed_channels(&curves, sizes.len() - 1, tolerance),
            restriction: Restriction::read(&options.constraints.settings, subject.collective)
                .unwrap_or_default(),
            sizes,
            curves,
            witnesses,
            conflicts,
        })
    }

    /// The curve of the engine's own choice under a limit.
    pub fn own(&self, limit: Limit) -> Option<&Curve> {
        self.curves.iter().find(|curve| curve.setting == JobSetting::own(limit))
    }

    /// The defaults' curve.
    pub fn baseline(&self) -> Option<&Curve> {
        self.own(None)
    }

    pub fn has_time(&self, at: usize) -> bool {
        self.curves.iter().any(|curve| curve.points[at].is_some())
    }

    /// Whether a job can run a setting under a limit.
    pub fn allows(&self, setting: JobSetting, limit: Limit) -> bool {
        let has_channels = match (setting.family(), setting.channels) {
            (Some(family), Some(channels)) => {
                let assumed = (family == Family::Ring).then_some(self.assumed_channels);
                limit
                    .or(self.own_channels.get(&family).copied())
                    .or(assumed)
                    .is_some_and(|most| channels <= most)
            }
            (_, channels) => channels == limit,
        };
        has_channels && !self.is_ruled_out(setting)
    }

    /// Whether a rule without a limit would name channels that the defaults were not seen to have.
    pub fn assumes_channels(&self, setting: JobSetting) -> bool {
        setting.channels.is_some() && setting.family().is_some_and(|it| !self.own_channels.contains_key(&it))
    }

    /// A tuner cannot bring back what the job's environment has ruled out.
    pub fn is_ruled_out(&self, setting: JobSetting) -> bool {
        setting.pair.is_some_and(|pair| !is_allowed(&self.restriction, pair))
    }

    /// Whether NCCL makes the collective from sends and receives.
    pub fn is_p2p(&self) -> bool {
        !is_tunable(self.subject.collective)
    }

    /// False if there is a workload, and it makes no such call.
    pub fn is_sent(&self) -> bool {
        self.weights().iter().any(|&weight| weight > 0.0)
    }

    /// What a size counts for: the calls made, or its span.
    pub fn weights(&self) -> &[f64] {
        self.calls.as_ref().unwrap_or(&self.spans)
    }

    /// The positions of the sizes that count for something.
    pub fn sent(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.sizes.len()).filter(|&at| self.weights()[at] > 0.0)
    }
}

/// A count may be more than the engine builds if at the largest size it beats the engine's own count, or the defaults
/// take just as long as the same pair does on fewer. A limit that slows the defaults is not such a count.
fn assumed_channels(curves: &[Curve], largest: usize, tolerance: f64) -> u32 {
    let time = |setting| curves.iter().find(|curve| curve.setting == setting)?.time(largest);
    let is_slower = |one: Option<Estimate>, other: Option<Estimate>| {
        one.zip(other).is_some_and(|(one, other)| Margin::new(tolerance, 2.0).is_exceeded_by(one.over(other)))
    };
    let baseline = time(JobSetting::DEFAULTS);
    let beats_own = |&&Curve { setting, .. }: &&Curve| {
        let fewer = curves.iter().filter(|it| it.setting.pair == setting.pair && it.setting < setting);
        let is_like_baseline =
            |&it: &Option<Estimate>| it.is_some() && !is_slower(it, baseline) && !is_slower(baseline, it);
        let has_match = fewer
            .filter(|curve| !is_slower(time(JobSetting::own(curve.setting.channels)), baseline))
            .any(|curve| is_like_baseline(&curve.time(largest)));
        is_slower(time(JobSetting { channels: None, ..setting }), time(setting))
            || has_match && is_slower(baseline, time(setting))
    };
    curves
        .iter()
        .filter(beats_own)
        .filter_map(|curve| curve.setting.channels)
        .min()
        .map_or(u32::MAX, |it| it - 1)
}

pub fn spans(sizes: &[u64]) -> Vec<f64> {
    let steps: Vec<f64> = sizes.windows(2).map(|two| log_size(two[1]) - log_size(two[0])).collect();
    let span = |at: usize| {
        let (below, above) = (at.checked_sub(1).map(|at| steps[at]), steps.get(at).copied());
        below.or(above).unwrap_or(1.0) + above.or(below).unwrap_or(1.0)
    };
    let total: f64 = (0..sizes.len()).map(span).sum();
    (0..sizes.len()).map(|at| span(at) / total).collect()
}
