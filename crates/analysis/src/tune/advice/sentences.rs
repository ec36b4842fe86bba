//! The recommendation in words, for the terminal and the report alike.

use collbench_core::collective::names::counted;
use collbench_core::settings;
use collbench_core::settings::version::{Feature, Version};
use collbench_run::Buffers;

use super::warnings::{notes, side_effects};
use super::{Confirmation, EnvGain, Recommendation};
use crate::tune::Saving;

/// The variables that `tune` may set.
pub const LIMIT_VARIABLES: [&str; 8] = [
    settings::MIN_NCHANNELS,
    settings::MAX_NCHANNELS,
    settings::MIN_CTAS,
    settings::MAX_CTAS,
    settings::NVLS_NCHANNELS,
    settings::SYM_CTAS,
    settings::MIN_P2P_NCHANNELS,
    settings::MAX_P2P_NCHANNELS,
];

impl Recommendation {
    /// What to do, or why that cannot be said.
    pub fn headline(&self) -> String {
        if self.env.is_baseline() {
            return self.headline_without_env();
        }
        let losing = self.env_gain.iter().flat_map(EnvGain::ranges).filter(|range| range.speedup < 1.0);
        let losing = Vec::from_iter(losing.map(|range| range.calls)).join(" or ");
        let unless = match self.basis.workload.is_none() && !losing.is_empty() {
            true => format!(", unless the job's time goes to {losing}"),
            false => String::new(),
        };
        let rest = if self.keeps_defaults() {
            String::new()
        } else {
            format!(" With that: {}", self.headline_without_env())
        };
        format!("Set {}{unless}.{rest}", self.env)
    }

    fn headline_without_env(&self) -> String {
        if let Some(wrong) = &self.wrong_defaults {
            return format!("{wrong}. Find the cause before running jobs here. Nothing is advised.");
        }
        if let Some(cause) = &self.inconclusive {
            return format!("This run cannot tell: {cause}.");
        }
        let rules = self.forced_rules().count();
        let limits = match self.max_nchannels.filter(|_| !self.is_for_nccl()) {
            Some(limit) => format!("Give the native engine {}", counted(limit, "channel")),
            None => {
                let limits =
                    self.limit_variables().into_iter().map(|(name, value)| format!("{name}={value}"));
                format!("Set {}", Vec::from_iter(limits).join(" "))
            }
        };
        let whose = if self.is_for_nccl() { "" } else { " to the native engine" };
        match (self.has_limits(), rules) {
            (false, 0) => match self.buffers.first() {
                Some(best) => format!("Keep the default settings, and use {} buffers.", best.buffers),
                None => "Keep the defaults.".into(),
            },
            (false, _) => {
                format!("Keep the default channel limits, and apply {}{whose}.", counted(rules, "rule"))
            }
            (true, 0) => format!("{limits}. No rule is needed."),
            (true, _) => format!("{limits}, and apply {}.", counted(rules, "rule")),
        }
    }

    /// The variables that set the limits.
    pub fn limit_variables(&self) -> Vec<(&'static str, u32)> {
        let as_ctas = |limit: Option<u32>| limit.filter(|_| self.needs_ctas);
        // As a floor, `NCCL_MIN_CTAS` would give small calls and rules more channels than were measured.
        let version = self.basis.nccl_version.as_deref().and_then(Version::parse);
        let is_floor = version.is_some_and(|version| version.has(Feature::CALL_BOUNDS));
        let least = as_ctas(self.min_nchannels);
        let values = [
            self.min_nchannels,
            self.max_nchannels,
            least.filter(|_| !is_floor),
            as_ctas(self.max_nchannels),
            least.filter(|_| is_floor),
            least.filter(|_| is_floor && self.has_symmetric),
            self.p2p_nchannels,
            self.p2p_nchannels,
        ];
        LIMIT_VARIABLES.into_iter().zip(values).filter_map(|(name, value)| Some((name, value?))).collect()
    }

    /// What it gains, and how that is known.
    pub fn gain_sentences(&self) -> Vec<String> {
        // The prediction was for all that was then advised.
        let still_holds = self.confirmation.as_ref().is_none_or(|each| each.withdrawn.is_empty());
        let of_env = self.env_gain.as_ref().map(|gain| self.env_sentence(gain));
        let prediction =
            self.prediction().filter(|_| still_holds && (of_env.is_none() || !self.keeps_defaults()));
        let mut sentences = Vec::from_iter(of_env.into_iter().chain(prediction));
        sentences.extend(self.confirmation.iter().flat_map(Confirmation::sentences));
        sentences.extend(self.passed_over.iter().filter(|_| self.wrong_defaults.is_none()).cloned());
        sentences.extend(self.basis.overlap.map(|shape| {
            format!("Times and gains are for a call and the product {shape}, from their start until both have finished.")
        }));
        sentences
    }

    fn env_sentence(&self, gain: &EnvGain) -> String {
        let over = if self.basis.workload.is_some() { "On the workload's calls" } else { "Over all sizes" };
        let rest = if self.keeps_defaults() { "" } else { " The other gains come on top of that." };
        format!("{over}, the variables gain {}.{rest}", gain.mean)
    }

    /// The Python that gives a PyTorch job the best kind of buffer, after a sentence about it.
    pub fn buffer_recipe(&self) -> Option<(String, [String; 7])> {
        let buffers = self.buffers.first().filter(|_| self.wrong_defaults.is_none())?.buffers;
        let option = if buffers == Buffers::Symmetric { ", symm=True" } else { "" };
        // `backend.mem_allocator` gives the same memory, but only on GPUs with NVLink multicast.
        let lines = [
            "import torch.distributed._symmetric_memory as symm_mem".into(),
            "symm_mem.set_backend(\"NCCL\")".into(),
            "dist.init_process_group(\"nccl\", device_id=device)".into(),
            "pool = torch.cuda.MemPool(symm_mem.get_mempool_allocator(device))".into(),
            "with torch.cuda.use_mem_pool(pool):".into(),
            "    tensor = torch.empty(count, dtype=dtype, device=device)".into(),
            format!("dist.group.WORLD._get_backend(device).register_mem_pool(pool{option})"),
        ];
        let sentence = format!(
            "No setting gives a job {buffers} buffers. In PyTorch 2.11, allocate its tensors alike on every rank:"
        );
        Some((sentence, lines))
    }

    fn prediction(&self) -> Option<String> {
        if self.keeps_defaults() {
            let is_best = self.wrong_defaults.is_none()
                && self.inconclusive.is_none()
                && self.passed_over.is_empty()
                && self.buffers.is_empty();
            let is_whole = self.barred.is_empty() && self.set_aside.is_empty();
            let nothing = if is_whole {
                "Nothing measured"
            } else {
                "Apart from rows that went wrong, nothing measured"
            };
            let percent = (self.basis.tolerance * 1e4).round() / 1e2;
            return is_best.then(|| match self.curve.len() {
                1 => "No rule that was measured is faster. Sweep `--channels` to try limits.".into(),
                _ => format!(
                    "{nothing} is over {percent}% faster beyond the noise, or as fast on fewer channels."
                ),
            });
        }
        let over = match (&self.basis.workload, self.basis.workload_measured) {
            (Some(name), Some(share)) if share < 0.999 => {
                format!(
                    "on the calls of {name} that were measured, which move {:.2}% of its bytes",
                    100.0 * share
                )
            }
            (Some(name), _) => format!("on the calls of {name}"),
            (None, _) => "on average over the sizes".into(),
        };
        let has_rules = self.has_rules();
        Some(match (self.gain.limits.filter(|_| self.has_limits()), self.gain.rules) {
            (_, None) => "The gain is unknown, and may be a loss: the engine's own choice was not measured. Sweep `auto` too.".into(),
            (Some(limits), Some(_)) if !has_rules => {
                format!("Expected gain over the defaults, {over}: {limits}.")
            }
            (Some(limits), Some(rules)) => {
                format!(
                    "Expected gain over the defaults, {over}: {limits} with the limits alone, {rules} with the rules."
                )
            }
            (None, Some(rules)) if self.has_limits() => format!(
                "Expected gain over the defaults, {over}: {rules} with the rules. With the limits alone it is unknown."
            ),
            (None, Some(rules)) => format!("Expected gain over the defaults, {over}: {rules}."),
        })
    }

    /// What it does for the job's step, if the workload has steps.
    pub fn saving_sentence(&self) -> Option<String> {
        let saving = self.saving?;
        let digits = (2.0 - saving.step_ms.log10().floor()).clamp(0.0, 3.0) as usize;
        let Saving { saved_ms_per_step: saved, saved_ms_low: low, saved_ms_high: high, .. } = saving;
        let (step, most) = (saving.step_ms, saving.communication_ms);
        Some(if !saving.holds_job_back() {
            format!(
                "Communication is not what holds this job back: calls that took no time would save {most:.digits$} ms of \
                 a {step:.digits$} ms step."
            )
        } else if self.keeps_defaults() && self.env.is_baseline() {
            format!(
                "Communication costs {most:.digits$} ms of a {step:.digits$} ms step, and no setting is advised against it."
            )
        } else if saved <= 0.0 {
            format!(
                "These settings save nothing of a {step:.digits$} ms step ({low:.digits$} to {high:.digits$} ms)."
            )
        } else {
            format!(
                "These settings save about {saved:.digits$} ms of a {step:.digits$} ms step ({low:.digits$} to {high:.digits$} ms)."
            )
        })
    }

    /// What its curve shows against channels.
    pub fn measure(&self) -> &'static str {
        if self.basis.overlap.is_some() { "Time for both" } else { "Time" }
    }

    /// The side effects of following it, and then the warnings about its evidence.
    pub fn own_warnings(&self) -> Vec<String> {
        side_effects(self).into_iter().chain(self.warnings.iter().cloned()).collect()
    }

    /// What holds for all advice of its kind.
    pub fn notes(&self) -> Vec<String> {
        notes(self)
    }

    pub fn all_warnings(&self) -> Vec<String> {
        [self.notes(), self.own_warnings()].concat()
    }
}

impl Confirmation {
    fn sentences(&self) -> Vec<String> {
        let gain = self.gain.map(|gain| {
            let verdict = if gain.low > 1.0 { "Confirmed gain" } else { "No gain is confirmed" };
            format!(
                "{verdict}: {gain} with the written files, at {}, {} of them between those tuned.",
                counted(self.sizes, "size"),
                self.sizes_between
            )
        });
        let in_force = (self.sizes_ruled > 0).then(|| {
            format!(
                "The engine reported running the rule at {} of the {} that have one.",
                self.sizes_in_force,
                counted(self.sizes_ruled, "size")
            )
        });
        let alltoall = self.alltoall.map(|gain| format!("All-to-all under the same files: {gain}."));
        let withdrawn = self.withdrawn.iter().map(|what| format!("Withdrawn: {what}."));
        gain.into_iter().chain(in_force).chain(alltoall).chain(withdrawn).collect()
    }
}
