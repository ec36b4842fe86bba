//! The recommendation in words, for the terminal and the report alike.

use super::advice::{Confirmation, Recommendation};
use super::warnings::side_effects;
use crate::collective::names::counted;
use crate::settings;
use crate::settings::version::{Feature, Version};

impl Recommendation {
    /// What to do, in one sentence.
    pub fn headline(&self) -> String {
        let rules = self.forced_rules().count();
        let limits = self.variables().into_iter().map(|(name, value)| format!("{name}={value}"));
        match (self.has_limits(), rules) {
            (false, 0) => "Keep the defaults.".into(),
            (false, _) => format!("Keep the default channel limits, and apply {}.", counted(rules, "rule")),
            (true, 0) => format!("Set {}. No rule is needed.", limits.collect::<Vec<_>>().join(" ")),
            (true, _) => {
                format!("Set {}, and apply {}.", limits.collect::<Vec<_>>().join(" "), counted(rules, "rule"))
            }
        }
    }

    /// The variables that set the limits.
    pub fn variables(&self) -> Vec<(&'static str, u32)> {
        let as_ctas = |limit: Option<u32>| limit.filter(|_| self.needs_ctas);
        // As a floor, `NCCL_MIN_CTAS` would give small calls and rules more channels than were measured.
        let version = self.basis.nccl_version.as_deref().and_then(Version::parse);
        let is_floor = version.is_some_and(|version| version.has(Feature::CALL_BOUNDS));
        let least = as_ctas(self.min_nchannels);
        let variables = [
            (settings::MIN_NCHANNELS, self.min_nchannels),
            (settings::MAX_NCHANNELS, self.max_nchannels),
            (settings::MIN_CTAS, least.filter(|_| !is_floor)),
            (settings::MAX_CTAS, as_ctas(self.max_nchannels)),
            (settings::NVLS_NCHANNELS, least.filter(|_| is_floor)),
            (settings::SYM_CTAS, least.filter(|_| is_floor)),
            (settings::MIN_P2P_NCHANNELS, self.p2p_nchannels),
            (settings::MAX_P2P_NCHANNELS, self.p2p_nchannels),
        ];
        variables.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    /// What it gains, and how that is known.
    pub fn gain_sentences(&self) -> Vec<String> {
        // The prediction was for all that was then advised.
        let still_holds = self.confirmation.as_ref().is_none_or(|each| each.withdrawn.is_empty());
        let mut sentences = Vec::from_iter(still_holds.then(|| self.prediction()));
        sentences.extend(self.confirmation.iter().flat_map(Confirmation::sentences));
        sentences.extend(self.basis.overlap.map(|shape| {
            format!("Times and gains are for a call and the product {shape}, from their start until both have finished.")
        }));
        sentences
    }

    fn prediction(&self) -> String {
        let percent = (self.basis.tolerance * 1e4).round() / 1e2;
        let over = match &self.basis.workload {
            Some(name) => format!("on the calls of {name}"),
            None => "on average over the sizes".into(),
        };
        let has_rules = self.forced_rules().next().is_some();
        match (self.gain.limits.filter(|_| self.has_limits()), self.gain.rules) {
            _ if self.keeps_defaults() && self.curve.len() == 1 => {
                "No limit and no rule that was measured is faster. Sweep `--channels` to try more.".into()
            }
            _ if self.keeps_defaults() => {
                format!(
                    "Nothing measured is over {percent}% faster beyond the noise, or as fast on fewer channels."
                )
            }
            (_, None) => {
                "The gain is unknown: the engine's own choice was not measured. Sweep `auto` too.".into()
            }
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
        }
    }

    /// What its curve shows against channels.
    pub fn measure(&self) -> &'static str {
        if self.basis.overlap.is_some() { "Time for both" } else { "Time" }
    }

    /// The side effects of following it, and then the warnings about its evidence.
    pub fn all_warnings(&self) -> Vec<String> {
        side_effects(self).into_iter().chain(self.warnings.iter().cloned()).collect()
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
