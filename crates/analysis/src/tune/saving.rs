//! What the advice saves in a job's step. Each recorded step is replayed with its calls shortened by their gains.
//!
//! Three things keep a shorter call from shortening the step: the part of it that computation hid saves nothing, the
//! wait for a late rank stays, and no call starts before the host has launched it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::advice::env_gain::BETWEEN_PROCESSES;
use super::evidence::Series;
use super::setting::JobSetting;
use super::workload::shares;
use super::{AdvisedRule, Call, Gain, Recommendation, Shape, SizeGain, Workload};
use crate::grouped;
use crate::statistics::{Estimate, Z_95};

/// A job's transfers take longer than a sweep's, since they share the GPU, or hold waits that the records do not show.
/// The gain is taken to reach up to this many times the sweep's time: for the interval's low end, its middle and its high end.
const REACH: [f64; 3] = [1.0, 1.5, 3.0];
/// A profiler slows the host. The interval's high end allows for a host that is sooner by this share of a step.
const PROFILER_COST: f64 = 0.15;
/// The stalls for want of spare cores vary. These are their multiples at the interval's low end, middle and high end.
const STALLS: [f64; 3] = [2.0, 1.0, 0.0];
/// Below this share of a step, communication is not what holds a job back.
const HOLDS_BACK: f64 = 0.05;

/// One step of one rank.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    pub duration_us: f64,
    /// In the order in which they ended.
    pub calls: Vec<TimedCall>,
    /// How much sooner the host could have ended it: what it waited for the GPU after its last launch, or was ahead.
    pub final_wait_us: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimedCall {
    pub call: Call,
    /// Its time on the rank that came last.
    pub transfer_us: f64,
    /// The part of that during which this rank did nothing else.
    pub exposed_us: f64,
    /// From the last member's launch to the start of the transfer.
    pub queued_us: f64,
    /// What the host waited for the GPU since it launched the call before.
    pub host_wait_us: f64,
    /// Whether it started as the call before ended.
    pub follows: bool,
    /// How often another of the host's threads took over the launching during it.
    pub thread_changes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Saving {
    pub saved_ms_per_step: f64,
    pub saved_ms_low: f64,
    pub saved_ms_high: f64,
    /// The mean of the recorded steps.
    pub step_ms: f64,
    /// What calls that took no time would save.
    pub communication_ms: f64,
    /// The job's transfers over the same calls in the sweep, both with the defaults.
    pub job_over_sweep: Option<f64>,
    /// What the job's transfers lose because the variables take its spare cores. The saving allows for it.
    #[serde(default)]
    pub stall_ms: f64,
}

/// A call's time in the sweep with the defaults, and its speed-up: at least, most likely and at most.
struct CallGain {
    default_us: f64,
    speedups: [f64; 3],
    takes_spare_cores: bool,
}

/// The same for the variables alone, or for the limits and rules alone.
#[derive(Clone, Copy)]
struct GainAtCall {
    default_us: f64,
    gain: Gain,
    takes_spare_cores: bool,
}

impl Saving {
    /// `None` without steps.
    pub(super) fn of(workload: &Workload, advice: &Recommendation) -> Option<Self> {
        let steps = &workload.steps[..];
        let calls = || steps.iter().flat_map(|step| &step.calls);
        let kinds = grouped(calls().map(|timed| (timed.call, ()))).into_keys();
        let gains = BTreeMap::from_iter(kinds.filter_map(|call| Some((call, CallGain::of(call, advice)?))));
        let [low, likely, high] = [0, 1, 2].map(|case| {
            let shortening_us =
                |timed: &TimedCall| gains.get(&timed.call).map_or(0.0, |it| it.shortening_us(timed, case));
            let lead = [0.0, 0.0, PROFILER_COST][case];
            mean_ms(steps, |step| step.with_host_ahead(lead * step.duration_us).saving_us(shortening_us))
        });
        let measured =
            calls().filter_map(|timed| Some((timed.transfer_us, gains.get(&timed.call)?.default_us)));
        let (job_us, sweep_us) = measured.fold((0.0, 0.0), |sum, each| (sum.0 + each.0, sum.1 + each.1));
        let communication_ms = mean_ms(steps, |step| step.saving_us(|timed| timed.transfer_us))?.0;
        let (low, likely, high) = (low?, likely?.0, high?);
        Some(Self {
            saved_ms_per_step: likely,
            saved_ms_low: (low.0 - low.1).min(likely),
            saved_ms_high: (high.0 + high.1).max(likely),
            step_ms: mean_ms(steps, |step| step.duration_us)?.0,
            communication_ms,
            job_over_sweep: (sweep_us > 0.0).then(|| job_us / sweep_us),
            stall_ms: workload.stall_us(|call| gains.get(&call).is_some_and(|it| it.takes_spare_cores)) / 1e3,
        })
    }

    pub fn holds_job_back(&self) -> bool {
        self.communication_ms >= HOLDS_BACK * self.step_ms
    }

    /// Whether the sweep's times are too unlike the job's for it to have run on the same machine and settings.
    pub fn is_from_elsewhere(&self) -> bool {
        self.job_over_sweep.is_some_and(|ratio| ratio.ln().abs() > REACH[2].ln())
    }
}

/// The mean over the steps, and half of its 95% interval.
fn mean_ms(steps: &[Step], time_us: impl Fn(&Step) -> f64) -> Option<(f64, f64)> {
    let (times_ms, count) =
        (Vec::from_iter(steps.iter().map(|step| time_us(step) / 1e3)), steps.len() as f64);
    let mean_ms = times_ms.iter().sum::<f64>() / count;
    let squares: f64 = times_ms.iter().map(|time_ms| (time_ms - mean_ms).powi(2)).sum();
    (count > 0.0).then(|| (mean_ms, Z_95 * (squares / count / (count - 1.0).max(1.0)).sqrt()))
}

impl Step {
    fn with_host_ahead(&self, lead_us: f64) -> Self {
        let calls =
            self.calls.iter().map(|timed| TimedCall { queued_us: timed.queued_us + lead_us, ..*timed });
        Self { calls: calls.collect(), final_wait_us: self.final_wait_us + lead_us, ..*self }
    }

    /// How much sooner it ends if each call is this much shorter. A longer call costs all that it adds.
    pub fn saving_us(&self, shortening_us: impl Fn(&TimedCall) -> f64) -> f64 {
        // How much earlier than recorded the host and the computation are, and how much earlier still the last call ended.
        let (mut host_us, mut compute_us, mut hidden_us) = (0.0, 0.0_f64, 0.0_f64);
        for timed in &self.calls {
            host_us = compute_us.min(host_us + timed.host_wait_us);
            let launched_us = host_us + timed.queued_us;
            compute_us = compute_us.min(launched_us);
            let inherited_us = if timed.follows { hidden_us.min(launched_us - compute_us) } else { 0.0 };
            let earlier_us = inherited_us + shortening_us(timed);
            compute_us += earlier_us.min(timed.exposed_us);
            hidden_us = (earlier_us - timed.exposed_us).max(0.0);
        }
        compute_us.min(host_us + self.final_wait_us)
    }
}

impl CallGain {
    /// `None` if the call was not measured.
    fn of(call: Call, advice: &Recommendation) -> Option<Self> {
        let of_env = advice.env_gain.as_ref().and_then(|it| at_call(call, &it.sizes));
        // A budget may end the search before it comes to a call, which the variables reach all the same.
        let unchanged = of_env.map(|of_env| GainAtCall { gain: Estimate::default().into(), ..of_env });
        let GainAtCall { mut default_us, gain, .. } = at_call(call, &advice.call_gains).or(unchanged)?;
        // The size beside a call may have a rule that does not reach it.
        let has_rule =
            |rule: &AdvisedRule| call.is_of(rule.collective, rule.shape) && rule.covers(call.bytes);
        let is_changed = advice.has_limits() || advice.forced_rules().any(has_rule);
        let gain = if is_changed { gain } else { Estimate::default().into() };
        let (mut log, mut reach) = (gain.speedup.ln(), (gain.high / gain.speedup).ln());
        if let Some(GainAtCall { default_us: time_us, gain, .. }) = of_env {
            (default_us, log) = (time_us, log + gain.speedup.ln());
            reach = reach.hypot((gain.high / gain.speedup).ln()).hypot(BETWEEN_PROCESSES.ln_1p());
        }
        let takes_spare_cores = of_env.is_some_and(|it| it.takes_spare_cores);
        Some(Self { default_us, speedups: [log - reach, log, log + reach].map(f64::exp), takes_spare_cores })
    }

    fn shortening_us(&self, timed: &TimedCall, case: usize) -> f64 {
        let in_proportion_us =
            timed.transfer_us.min(REACH[case] * self.default_us) * (1.0 - 1.0 / self.speedups[case]);
        // A job that is faster than the sweep with the defaults may get no further than the sweep did.
        let to_sweep_us = (timed.transfer_us - self.default_us / self.speedups[case]).max(0.0);
        let gained_us = if case == 0 { in_proportion_us.min(to_sweep_us) } else { in_proportion_us };
        gained_us - if self.takes_spare_cores { STALLS[case] * timed.stall_us() } else { 0.0 }
    }
}

/// From the sizes on either side of a call. If it may be on several shapes, those that measured its very size come first,
/// and then the least gain.
fn at_call(call: Call, sizes: &[SizeGain]) -> Option<GainAtCall> {
    let on_shape = |size: &SizeGain| {
        let shape = Shape { ranks: size.ranks, nodes: size.nodes? };
        call.is_of(size.collective, shape).then_some((shape, *size))
    };
    let interpolated = |mut sizes: Vec<SizeGain>| {
        sizes.sort_by_key(|size| size.bytes);
        let bytes = Vec::from_iter(sizes.iter().map(|size| size.bytes));
        let shares = shares(&bytes, call.bytes)?;
        let time_us = |speedup: fn(Gain) -> f64| {
            let parts = shares
                .iter()
                .map(|&(at, share)| Some(share * sizes[at].default_us? / speedup(sizes[at].gain)));
            parts.sum::<Option<f64>>()
        };
        let default_us = time_us(|_| 1.0)?;
        let over = |speedup| Some(default_us / time_us(speedup)?);
        let gain =
            Gain { speedup: over(|it| it.speedup)?, low: over(|it| it.low)?, high: over(|it| it.high)? };
        let takes_spare_cores = shares.iter().any(|&(at, _)| sizes[at].takes_spare_cores);
        Some((!bytes.contains(&call.bytes), GainAtCall { default_us, gain, takes_spare_cores }))
    };
    let shapes = grouped(sizes.iter().filter_map(on_shape)).into_values().filter_map(interpolated);
    let best_known = shapes.min_by(|a, b| a.0.cmp(&b.0).then(a.1.gain.speedup.total_cmp(&b.1.gain.speedup)));
    best_known.map(|(_, gain)| gain)
}

/// What the limits and rules gain at each size that the workload weighs.
pub(super) fn predicted_gains(advice: &Recommendation, series: &[Series]) -> Vec<SizeGain> {
    let gain = |series: &Series, at: usize| {
        let (subject, bytes) = (series.subject, series.sizes[at]);
        let mut rules =
            advice.rules.iter().filter(|it| (it.collective, it.shape) == (subject.collective, subject.shape));
        let advised = rules.find(|rule| rule.covers(bytes)).and_then(|rule| {
            let setting = JobSetting { pair: rule.pair, channels: Some(rule.channels).filter(|&it| it > 0) };
            series.curves.iter().find(|curve| curve.setting == setting)?.time(at)
        });
        let default = series.baseline()?.time(at)?;
        let gain = advised.map_or_else(Estimate::default, |advised| default.over(advised));
        Some(SizeGain::new(subject.collective, subject.shape, bytes, default.value(), gain))
    };
    let plain = series.iter().filter(|series| !series.subject.symmetric);
    plain.flat_map(|series| series.sent().filter_map(move |at| gain(series, at))).collect()
}
