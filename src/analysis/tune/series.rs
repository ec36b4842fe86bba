//! One collective on one shape, as a table of times: a curve for each setting, over the sizes measured.

use std::collections::{BTreeMap, BTreeSet};

use super::estimate::Estimate;
use super::faults::Faults;
use super::readings::{AtSize, Reading, Subject};
use super::setting::{Limit, Pair, Setting};
use crate::settings::is_tunable;

/// A gap in a curve is bridged if the sizes on either side are no further apart than this.
const MAX_BRIDGED_RATIO: f64 = 17.0;

pub struct Series {
    pub subject: Subject,
    pub sizes: Vec<u64>,
    /// Each size's share of the logarithmic axis, so that measuring finely somewhere does not weigh it more.
    pub spans: Vec<f64>,
    /// With a workload, how often the job makes each call.
    pub calls: Option<Vec<f64>>,
    /// The most channels that the engine uses when nothing limits it.
    pub own_channels: Option<u32>,
    pub curves: Vec<Curve>,
}

pub struct Curve {
    pub setting: Setting,
    pub points: Vec<Option<Point>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub time: Estimate,
    /// False where it was bridged from its neighbours.
    pub is_measured: bool,
    pub pair_used: Option<Pair>,
}

impl Series {
    pub fn new(
        subject: Subject,
        readings: &BTreeMap<u64, AtSize>,
        own_channels: Option<u32>,
        noise: f64,
        faults: &Faults,
    ) -> Self {
        let all = readings.values().flat_map(|at| at.variants.values().flatten());
        let settings: BTreeSet<Setting> = all.map(|reading| reading.setting).collect();
        let usable = settings.into_iter().filter(|&setting| !faults.bars(setting));
        let mut curves: Vec<Curve> = usable.map(|setting| Curve { setting, points: Vec::new() }).collect();
        for at in readings.values() {
            let variants = telling_variants(at);
            for curve in &mut curves {
                curve.points.push(point(&variants, curve.setting, noise));
            }
        }
        let sizes: Vec<u64> = readings.keys().copied().collect();
        let mut series = Self { subject, spans: spans(&sizes), sizes, calls: None, own_channels, curves };
        series.bridge_gaps(&Vec::from_iter(readings.values().map(|at| &at.refused)));
        series
    }

    pub fn curve(&self, setting: Setting) -> Option<&Curve> {
        self.curves.iter().find(|curve| curve.setting == setting)
    }

    /// Whether a job can run a setting under a limit.
    pub fn allows(&self, setting: Setting, limit: Limit) -> bool {
        match setting {
            Setting { pair: Some(_), channels: Some(channels) } => {
                limit.or(self.own_channels).is_some_and(|most| channels <= most)
            }
            Setting { channels, .. } => channels == limit,
        }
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

    /// Sizes that only some rivals ran at must not cut the others' ranges in two. A setting is taken to be as
    /// far behind the best there as it is on either side, so it can never win by not being measured.
    fn bridge_gaps(&mut self, refused: &[&BTreeSet<Pair>]) {
        let best_at = |at: usize| {
            self.curves.iter().filter_map(|curve| Some(curve.time(at)?.log)).fold(f64::INFINITY, f64::min)
        };
        let best: Vec<f64> = (0..self.sizes.len()).map(best_at).collect();
        let places: Vec<f64> = self.sizes.iter().map(|&bytes| place(bytes)).collect();
        for curve in &mut self.curves {
            let known: Vec<_> = (0..best.len()).filter_map(|at| Some((at, curve.time(at)?))).collect();
            for (&(low, below), &(high, above)) in known.iter().zip(known.iter().skip(1)) {
                let width = places[high] - places[low];
                for at in
                    (low + 1..high).filter(|&at| width <= MAX_BRIDGED_RATIO.ln() && best[at].is_finite())
                {
                    let share = (places[at] - places[low]) / width;
                    let behind = (below.log - best[low]) * (1.0 - share) + (above.log - best[high]) * share;
                    let time = Estimate { log: best[at] + behind, variance: below.variance + above.variance };
                    let can_run = curve.setting.pair.is_none_or(|pair| !refused[at].contains(&pair));
                    curve.points[at] = can_run.then_some(Point { time, is_measured: false, pair_used: None });
                }
            }
        }
    }
}

impl Curve {
    pub fn time(&self, at: usize) -> Option<Estimate> {
        Some(self.points[at]?.time)
    }

    pub fn measured(&self, at: usize) -> Option<Estimate> {
        Some(self.points[at].filter(|point| point.is_measured)?.time)
    }
}

/// A rule serves every variant, so a setting needs a time in each. One with few rivals would only veto the rest.
fn telling_variants(at: &AtSize) -> Vec<Vec<Reading>> {
    let by_setting = |rivals: &Vec<Reading>| {
        let mut sorted = rivals.clone();
        sorted.sort_by_key(|reading| reading.setting);
        (sorted.chunk_by(|a, b| a.setting == b.setting).count(), sorted)
    };
    let variants: Vec<_> = at.variants.values().map(by_setting).collect();
    let most = variants.iter().map(|(settings, _)| *settings).max().unwrap_or(0);
    variants.into_iter().filter(|(settings, _)| 2 * settings > most).map(|(_, rivals)| rivals).collect()
}

/// The readings of each variant must be in order of setting.
fn point(variants: &[Vec<Reading>], setting: Setting, noise: f64) -> Option<Point> {
    let mut pair_used = None;
    let mut time_in = |rivals: &Vec<Reading>| {
        let repeats = repeats_of(rivals, setting)?;
        pair_used = pair_used.or(repeats[0].pair_used);
        Estimate::mean(repeats.iter().map(|reading| Estimate::of(&reading.timing, noise)))
    };
    let times = variants.iter().map(&mut time_in).collect::<Option<Vec<_>>>()?;
    Some(Point { time: Estimate::mean(times)?, is_measured: true, pair_used })
}

/// The readings of what a setting runs. A size too small to fill a ceiling runs the same under any higher one.
fn repeats_of(rivals: &[Reading], setting: Setting) -> Option<&[Reading]> {
    let up_to = &rivals[..rivals.partition_point(|reading| reading.setting <= setting)];
    let nearest = up_to.last()?.setting;
    let repeats = &up_to[up_to.partition_point(|reading| reading.setting < nearest)..];
    let is_same =
        nearest.pair == setting.pair && repeats.iter().any(|reading| reading.asked >= setting.channels);
    is_same.then_some(repeats)
}

/// A size's place on the logarithmic axis.
fn place(bytes: u64) -> f64 {
    (bytes as f64).max(0.5).ln()
}

pub fn spans(sizes: &[u64]) -> Vec<f64> {
    let steps: Vec<f64> = sizes.windows(2).map(|two| place(two[1]) - place(two[0])).collect();
    let span = |at: usize| {
        let (below, above) = (at.checked_sub(1).map(|at| steps[at]), steps.get(at).copied());
        below.or(above).unwrap_or(1.0) + above.or(below).unwrap_or(1.0)
    };
    let total: f64 = (0..sizes.len()).map(span).sum();
    (0..sizes.len()).map(|at| span(at) / total).collect()
}
