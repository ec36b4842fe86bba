//! The recommendation, as `tune --json` prints it and `tune.json` stores it.
//!
//! These types are a stored format: fields may be added, with a default, but never renamed.

pub(super) mod env_gain;
mod largest_gains;
pub(super) mod sentences;
pub(super) mod warnings;

use std::fmt;

use collbench_core::collective::{Backend, Collective, GemmShape, Placement, Protocol, size};
use collbench_run::{Buffers, Engine, Env};
use serde::{Deserialize, Serialize};

use super::calls::Shape;
use super::setting::{JobSetting, Pair, pair_names, stored_pair};
use super::{EnvChoice, Options, Saving};
use crate::statistics::{Estimate, Z_95};
pub use env_gain::{EnvGain, SizeGain};

/// The version of `tune.json`, and of the comments that collbench reads in the other files.
pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recommendation {
    pub format: u32,
    pub basis: Basis,
    /// The swept variables to set. All else here holds under them, and its gains come on top of theirs.
    #[serde(default)]
    pub env: Env,
    #[serde(default)]
    pub env_gain: Option<EnvGain>,
    /// The kinds of buffer that beat plain ones, from the best.
    #[serde(default)]
    pub buffers: Vec<BufferGain>,
    /// The job's limits. `None` leaves them to the engine.
    pub min_nchannels: Option<u32>,
    pub max_nchannels: Option<u32>,
    /// The limit of sends and receives, which carry all-to-all, if they were measured under one.
    pub p2p_nchannels: Option<u32>,
    /// Whether kernels ran that only the `CTAS` variables limit.
    pub needs_ctas: bool,
    /// Whether symmetric kernels were measured.
    #[serde(default)]
    pub has_symmetric: bool,
    /// Every measured range, in order of shape, collective and size. Some may be left to the engine.
    pub rules: Vec<AdvisedRule>,
    /// What the engine itself chose under the limits, for a plugin that cannot leave a size alone.
    pub own_choices: Vec<AdvisedRule>,
    /// What a site's tuner chose, which the plugin repeats since it displaces that tuner. The ranges overlap.
    #[serde(default)]
    pub site_choices: Vec<AdvisedRule>,
    /// Predicted from the rows that the advice was chosen by.
    pub gain: Gains,
    /// With a workload that has steps: what the limits and rules gain at each size, confirmed if the advice is.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub call_gains: Vec<SizeGain>,
    /// And what all of the advice saves in a step.
    #[serde(flatten)]
    pub saving: Option<Saving>,
    /// Time against channels, over all shapes.
    pub curve: Vec<CurvePoint>,
    pub shapes: Vec<ShapeAdvice>,
    pub msccl: Vec<MscclAdvice>,
    /// The settings that went wrong, and so were not considered.
    pub barred: Vec<Barred>,
    /// The rows that were not believed.
    #[serde(default)]
    pub set_aside: Vec<SetAside>,
    /// Sentences about what measured better than the advice, and why it is not advised.
    #[serde(default)]
    pub passed_over: Vec<String>,
    /// Why the rows cannot tell whether the defaults are best, and what to run.
    #[serde(default)]
    pub inconclusive: Option<String>,
    /// The cell in which the engine's own choice gave wrong data. Nothing is then advised.
    #[serde(default)]
    pub wrong_defaults: Option<String>,
    pub warnings: Vec<String>,
    /// Present once fresh processes have run with the written files.
    pub confirmation: Option<Confirmation>,
}

/// What NCCL's own choice gains with a kind of buffer, over its own choice with plain ones.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BufferGain {
    pub buffers: Buffers,
    #[serde(flatten)]
    pub gain: EnvGain,
}

/// What the advice was measured on, and how it was chosen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Basis {
    pub engine: Engine,
    pub backend: Backend,
    pub nccl_version: Option<String>,
    pub shared_gpu: bool,
    pub virtual_nodes: bool,
    /// Why this is not a measurement of NCCL on a cluster, if it is not.
    pub caveat: Option<String>,
    pub rows: usize,
    /// As fractions. The noise is the least standard error that a row is taken to have.
    pub tolerance: f64,
    pub noise: f64,
    pub max_channels: Option<u32>,
    /// The file that weighted the sizes.
    pub workload: Option<String>,
    /// The share of its bytes that is in calls that were measured.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workload_measured: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu: Option<String>,
    /// The architecture of the hosts' CPUs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub processor: Option<String>,
    /// The site's or vendor's tuner that the defaults ran with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tuner: Option<String>,
    /// The matrix product that ran beside each call. Every time is then that until both had finished.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overlap: Option<GemmShape>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdvisedRule {
    pub collective: Collective,
    #[serde(flatten)]
    pub shape: Shape,
    /// Inclusive bounds on the larger buffer.
    pub min_bytes: u64,
    pub max_bytes: u64,
    /// `None` where the engine's own choice is good enough.
    #[serde(flatten, with = "stored_pair")]
    pub pair: Option<Pair>,
    /// The most channels that a call gets. 0 leaves that to the engine.
    pub channels: u32,
    pub gain: Gains,
    /// The gain that fresh processes measured in this range.
    pub confirmed: Option<Gain>,
}

/// Gains over the engine's own choice. They are unknown where `auto` was not measured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gains {
    pub limits: Option<Gain>,
    pub rules: Option<Gain>,
}

/// The time with the defaults over the time with the advice, and its 95% interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gain {
    pub speedup: f64,
    pub low: f64,
    pub high: f64,
}

/// The times under one limit: the workload's total, or without one the geometric mean over sizes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CurvePoint {
    /// `None` is the engine's own count.
    pub channels: Option<u32>,
    /// With the limit alone, and with the best rules under it. `None` unless every size was measured.
    pub limits_time_us: Option<f64>,
    pub rules_time_us: Option<f64>,
    pub rules: usize,
}

/// The limits that would suit one shape, for a framework that sets them for each communicator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShapeAdvice {
    #[serde(flatten)]
    pub shape: Shape,
    pub min_nchannels: Option<u32>,
    pub max_nchannels: Option<u32>,
    pub curve: Vec<CurvePoint>,
}

/// Where one MSCCL file beats the native engine's own algorithms, at one placement.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MscclAdvice {
    /// The file's stem.
    pub name: String,
    pub collective: Collective,
    #[serde(flatten)]
    pub shape: Shape,
    pub placement: Placement,
    /// False if no built-in algorithm ran at this placement.
    pub compared: bool,
    pub wins: Vec<MscclWin>,
    /// The ranges in which it also wins as MSCCL's runtime would run it.
    pub loads: Vec<MscclLoad>,
    /// Why the runtime gets less than `wins`.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MscclWin {
    /// The first and last size measured.
    pub min_bytes: u64,
    pub max_bytes: u64,
    pub protocol: Protocol,
    pub channels: u32,
    /// The best built-in algorithm's time over the file's, and NCCL's best time over the file's.
    pub over_native: f64,
    pub over_nccl: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MscclLoad {
    pub path: String,
    /// Inclusive.
    pub min_bytes: u64,
    pub max_bytes: u64,
    pub protocol: Protocol,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Barred {
    /// A pair without channels stands for every count.
    #[serde(flatten)]
    pub setting: JobSetting,
    /// The first cell that went wrong.
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetAside {
    pub cell: u32,
    pub collective: Collective,
    pub bytes: u64,
    pub reason: String,
    /// The flags of `sweep` that measure it again. `None` if a repeat has taken its place.
    pub again: Option<String>,
}

/// What fresh processes measured with the written files, in turns with the defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Confirmation {
    /// Over the tuned collectives. `None` if no size ran both ways.
    pub gain: Option<Gain>,
    /// For all-to-all, which the limits reach too.
    pub alltoall: Option<Gain>,
    /// The sizes that ran both ways, and those of them that lie between the sizes tuned.
    pub sizes: usize,
    pub sizes_between: usize,
    /// Of the sizes that a rule covers, how many there are and at how many the engine reported running it.
    pub sizes_ruled: usize,
    pub sizes_in_force: usize,
    /// What did not hold, and why.
    pub withdrawn: Vec<String>,
}

impl Recommendation {
    /// The rules that overrule the engine.
    pub fn forced_rules(&self) -> impl Iterator<Item = &AdvisedRule> {
        self.rules.iter().filter(|rule| rule.is_forced())
    }

    pub fn has_rules(&self) -> bool {
        self.forced_rules().next().is_some()
    }

    pub fn has_limits(&self) -> bool {
        self.max_nchannels.or(self.p2p_nchannels).is_some()
    }

    /// Only NCCL's rows say anything of NCCL's settings.
    pub fn is_for_nccl(&self) -> bool {
        self.basis.engine == Engine::Nccl
    }

    /// Leaves every range to the engine.
    pub fn drop_rules(&mut self) {
        let limit = self.max_nchannels;
        self.rules =
            AdvisedRule::merge_own(self.rules.drain(..).map(|rule| rule.left_to_engine(limit)).collect());
    }

    /// Adds the environment under which it was worked out, and what the two together save in the workload's step.
    pub fn complete(&mut self, choice: EnvChoice, options: &Options) {
        (self.env, self.env_gain) = (choice.env, choice.gain);
        self.passed_over.splice(..0, choice.passed_over);
        let is_sound = self.wrong_defaults.is_none();
        self.saving = options.workload.as_ref().filter(|_| is_sound).and_then(|it| Saving::of(it, self));
    }

    /// Makes it the last word of a search, whose budget may have left some subjects `unfinished`.
    pub fn end_search(&mut self, unfinished: &[&str]) {
        let has_found = !self.env.is_baseline() || !self.buffers.is_empty();
        if has_found || !unfinished.is_empty() {
            self.confirmation.get_or_insert_default();
        }
        if unfinished.is_empty() {
            return;
        }
        let cause = format!("ended before the search was through with: {}", unfinished.join("; "));
        if self.keeps_defaults() && self.env.is_baseline() {
            self.inconclusive = Some(format!("its budget {cause}. Give it a longer --budget"));
        } else {
            self.passed_over.push(format!("This is the best so far. The budget {cause}."));
        }
    }

    /// Whether it has neither limits nor rules.
    pub fn keeps_defaults(&self) -> bool {
        !self.has_limits() && !self.has_rules()
    }
}

impl AdvisedRule {
    pub fn is_forced(&self) -> bool {
        self.pair.is_some()
    }

    /// Its algorithm and protocol, as `results.csv` spells them.
    pub fn names(&self) -> [&'static str; 2] {
        pair_names(self.pair)
    }

    pub fn covers(&self, bytes: u64) -> bool {
        (self.min_bytes..=self.max_bytes).contains(&bytes)
    }

    /// Whether both are for the same collective and shape.
    pub fn shares_calls_with(&self, other: &Self) -> bool {
        (self.collective, self.shape) == (other.collective, other.shape)
    }

    /// The part of it that lies in another's range.
    pub fn within(&self, range: &Self) -> Option<Self> {
        let (min_bytes, max_bytes) =
            (self.min_bytes.max(range.min_bytes), self.max_bytes.min(range.max_bytes));
        (self.shares_calls_with(range) && min_bytes <= max_bytes).then(|| Self {
            min_bytes,
            max_bytes,
            ..self.clone()
        })
    }

    pub fn left_to_engine(self, limit: Option<u32>) -> Self {
        if !self.is_forced() {
            return self;
        }
        let gain = Gains { rules: self.gain.limits, ..self.gain };
        Self { pair: None, channels: limit.unwrap_or(0), gain, ..self }
    }

    /// Joins neighbours that are both left to the engine. What was predicted for either does not hold for both.
    pub fn merge_own(mut rules: Vec<Self>) -> Vec<Self> {
        rules.dedup_by(|next, last| {
            let meet = next.shares_calls_with(last) && Some(next.min_bytes) == last.max_bytes.checked_add(1);
            let is_joined = meet && !next.is_forced() && !last.is_forced();
            if is_joined {
                last.max_bytes = next.max_bytes;
                last.gain = if last.channels == 0 { last.gain } else { Gains::default() };
            }
            is_joined
        });
        rules
    }

    /// Its sizes, such as `up to 64 KiB` or `over 64 KiB to 4 MiB`.
    pub fn sizes(&self) -> String {
        let last = match self.max_bytes {
            last if last % 16 == 15 => format!("below {}", size::format(last + 1)),
            last => size::format(last),
        };
        match self.min_bytes {
            0 => format!("up to {last}"),
            first if first == self.max_bytes => last,
            first if first % 2 == 1 => format!("over {} to {last}", size::format(first - 1)),
            first => format!("{} to {last}", size::format(first)),
        }
    }
}

impl From<Estimate> for Gain {
    fn from(ratio: Estimate) -> Self {
        let reach = Z_95 * ratio.variance.sqrt();
        Self { speedup: ratio.value(), low: (ratio.log - reach).exp(), high: (ratio.log + reach).exp() }
    }
}

impl fmt::Display for Gain {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:.2}x ({:.2} to {:.2})", self.speedup, self.low, self.high)
    }
}
