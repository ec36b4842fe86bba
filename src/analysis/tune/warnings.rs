//! What else the advice would change, and what it cannot know.

use super::advice::{AUTO, Recommendation};
use super::files::native_only;
use crate::collective::names::counted;
use crate::collective::{Collective, size};
use crate::run::RunInfo;

/// Below this size, few machines need all the channels that their largest calls do.
const SATURATING_BYTES: u64 = 64 << 20;
/// Above this many ranks, NCCL keeps fp8 reductions off the ring, which rounds at every hop.
const MAX_FP8_RING_RANKS: u32 = 8;

/// The side effects of the advice as it stands. They change when a rule is withdrawn, so they are not stored
/// with the warnings about the measurements.
pub fn side_effects(advice: &Recommendation) -> Vec<String> {
    let mut effects = Vec::new();
    if advice.has_limits() {
        effects.push(
            "Limits in the environment or in nccl.conf reach every communicator of the job, measured or not, and \
             override a framework's own minCTAs and maxCTAs."
                .into(),
        );
        effects.push(
            "NCCL_CONF_FILE takes the place of ~/.nccl.conf. If you have one, add the limits to it instead."
                .into(),
        );
        effects.extend(all_to_all(advice));
        effects.extend(short_sweep(advice));
    }
    if advice.forced_rules().next().is_some() {
        effects.push(
            "NCCL loads one tuner, so this plugin displaces a vendor's, even one that comes inside a network \
             plugin. Sizes and shapes without a rule then get NCCL's choice, not the vendor's."
                .into(),
        );
    }
    effects.extend(Some(native_only(advice)).filter(|&count| count > 0).map(|count| {
        format!("NCCL cannot run {}. Its files leave those sizes to its own choice.", counted(count, "rule"))
    }));
    let mut rings =
        advice.forced_rules().filter(|rule| rule.algorithm == "ring" && rule.collective.reduces());
    effects.extend(rings.find(|rule| rule.shape.ranks > MAX_FP8_RING_RANKS).map(|rule| {
        format!(
            "A ring rule for {} on {} ranks defeats NCCL's fp8 precision guard, which avoids rings above \
             {MAX_FP8_RING_RANKS} ranks: a tuner is not told the data type. Do not use it in a job that reduces fp8.",
            rule.collective, rule.shape.ranks
        )
    }));
    effects
}

fn all_to_all(advice: &Recommendation) -> Option<String> {
    let limit = advice.max_nchannels?;
    let is_measured = advice.rules.iter().any(|rule| rule.collective == Collective::AllToAll)
        || advice.confirmation.as_ref().is_some_and(|confirmation| confirmation.alltoall.is_some());
    Some(match advice.p2p_nchannels.filter(|&own| own != limit) {
        Some(own) => format!("The limits also cap all-to-all, so nccl.conf gives sends and receives their own: {own}."),
        None if is_measured => "The limits also cap all-to-all, and every other send and receive.".into(),
        None => "The limits also cap all-to-all, which was not measured. If the job uses it, sweep `alltoall` too.".into(),
    })
}

fn short_sweep(advice: &Recommendation) -> Option<String> {
    let largest = advice.rules.iter().map(|rule| rule.max_bytes).max()?;
    (largest < SATURATING_BYTES).then(|| {
        format!(
            "Nothing above {} was measured. The limits reach larger calls too, and may slow them.",
            size::format(largest)
        )
    })
}

/// What the reader should know about the rows behind the advice.
pub fn about_evidence(advice: &Recommendation, runs: &[&RunInfo]) -> Vec<String> {
    let mut warnings = Vec::new();
    for barred in &advice.barred {
        let channels = barred.channels.map(|channels| counted(channels as usize, "channel"));
        let setting = match (barred.algorithm == AUTO, channels) {
            (true, None) => "The engine's own choice".into(),
            (true, Some(channels)) => format!("A limit of {channels}"),
            (false, None) => format!("{} {}", barred.algorithm, barred.protocol),
            (false, Some(channels)) => format!("{} {} on {channels}", barred.algorithm, barred.protocol),
        };
        warnings.push(format!("{setting} is never recommended ({}).", barred.reason));
    }
    warnings.extend(hidden_by_noise(advice));
    warnings.extend(inherited_limits(runs).filter(|_| advice.has_limits()));
    warnings
}

/// Noise can make a limit pass for as fast as the best when it is not.
fn hidden_by_noise(advice: &Recommendation) -> Option<String> {
    let basis = &advice.basis;
    let affordable = advice.curve.iter().filter(|point| {
        basis.max_channels.is_none() || point.channels.is_some() && point.channels <= basis.max_channels
    });
    let best_us = affordable.filter_map(|point| point.rules_time_us).reduce(f64::min)?;
    let chosen = advice.curve.iter().find(|point| point.channels == advice.max_nchannels)?;
    let behind = chosen.rules_time_us? / best_us - 1.0;
    (behind > basis.tolerance).then(|| {
        format!(
            "The chosen limit measured {:.0}% slower than the best, which rows with {:.0}% noise cannot confirm. \
             Repeat the sweep, or raise --cell-time.",
            100.0 * behind,
            100.0 * basis.noise
        )
    })
}

/// Whether a setting bounds the channels of some kind of kernel.
pub fn is_limit(name: &str) -> bool {
    ["NCHANNELS", "NRINGS", "_CTAS"].iter().any(|end| name.ends_with(end))
}

fn inherited_limits(runs: &[&RunInfo]) -> Option<String> {
    let settings = runs.iter().flat_map(|run| &run.settings);
    let mut inherited: Vec<String> = (settings.filter(|setting| is_limit(&setting.name)))
        .map(|setting| format!("{}={} ({})", setting.name, setting.value, setting.origin))
        .collect();
    inherited.sort();
    inherited.dedup();
    (!inherited.is_empty()).then(|| {
        format!(
            "The defaults were measured with {}. Remove that from the job: a variable in the environment wins over nccl.conf.",
            inherited.join(", ")
        )
    })
}
