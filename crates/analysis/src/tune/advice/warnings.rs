//! What else the advice would change, and what it cannot know.

use collbench_core::collective::names::counted;
use collbench_core::collective::{Collective, size};
use collbench_core::settings::conf_file_of;
use collbench_run::RunInfo;

use super::{Barred, Recommendation, SetAside};
use crate::tune::Saving;
use crate::tune::calls::SATURATING_BYTES;
use crate::tune::setting::is_limit;

/// No more outliers than this are named in words.
const MOST_SET_ASIDE: usize = 8;

/// What holds for all advice of this kind, whatever was measured.
pub fn notes(advice: &Recommendation) -> Vec<String> {
    let mut notes = Vec::new();
    if !advice.env.is_baseline() {
        notes.push(
            "The variables reach every communicator and collective of the job, measured or not.".into(),
        );
    }
    if advice.has_limits() && advice.is_for_nccl() {
        notes.push(
            "Limits in the environment or in nccl.conf reach every communicator of the job, measured or not, and \
             override a framework's own minCTAs and maxCTAs."
                .into(),
        );
        notes.extend(own_limit_of_sends(advice).map(|own| {
            format!("The limits also cap all-to-all, so nccl.conf gives sends and receives their own: {own}.")
        }));
    }
    // A search has run in the job's environment, and has seen whether that has a tuner.
    if advice.has_rules()
        && advice.is_for_nccl()
        && advice.basis.tuner.is_none()
        && advice.confirmation.is_none()
    {
        notes.push(
            "NCCL loads one tuner, so this plugin displaces a vendor's, even one that comes inside a network plugin. \
             Tune in the job's own environment."
                .into(),
        );
    }
    notes
}

/// The side effects of this advice as it stands. They change when a rule is withdrawn, so they are not stored
/// with the warnings about the measurements.
pub fn side_effects(advice: &Recommendation) -> Vec<String> {
    let mut effects = Vec::from_iter(all_to_all(advice).filter(|_| advice.is_for_nccl()));
    effects.extend(short_sweep(advice).filter(|_| advice.has_limits() && advice.basis.workload.is_none()));
    if let Some(tuner) = advice.basis.tuner.as_ref().filter(|_| advice.has_rules() && advice.is_for_nccl()) {
        effects.push(format!(
            "NCCL loads one tuner, so this plugin displaces {tuner}. It repeats that tuner's choices for the \
             collectives and shapes that were measured, and the others get NCCL's own."
        ));
    }
    effects
}

fn own_limit_of_sends(advice: &Recommendation) -> Option<u32> {
    let limit = advice.max_nchannels?;
    advice.p2p_nchannels.filter(|&own| own != limit)
}

fn all_to_all(advice: &Recommendation) -> Option<String> {
    let is_measured = advice.rules.iter().any(|rule| rule.collective == Collective::AllToAll)
        || advice.confirmation.as_ref().is_some_and(|confirmation| confirmation.alltoall.is_some());
    (advice.max_nchannels.is_some() && own_limit_of_sends(advice).is_none() && !is_measured).then(|| {
        "The limits also cap all-to-all, which was not measured. If the job uses it, sweep `alltoall` too.".into()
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
    let never = |Barred { setting, reason }: &Barred| format!("Never recommended: {setting} ({reason}).");
    let mut warnings = Vec::from_iter(advice.barred.iter().map(never));
    let named = |SetAside { cell, reason, again, .. }: &SetAside| {
        let cure = again
            .as_ref()
            .map(|flags| format!(" To measure it again, sweep with `{flags}` and give `tune` both runs."));
        format!("Set aside cell {cell}: {reason}.{}", cure.unwrap_or_default())
    };
    warnings.extend(advice.set_aside.iter().take(MOST_SET_ASIDE).map(named));
    let more = advice.set_aside.len().saturating_sub(MOST_SET_ASIDE);
    warnings
        .extend((more > 0).then(|| format!("Set aside {} more, which --json lists.", counted(more, "row"))));
    let has_withdrawn = advice.confirmation.as_ref().is_some_and(|it| !it.withdrawn.is_empty());
    warnings.extend(hidden_by_noise(advice).filter(|_| advice.passed_over.is_empty() && !has_withdrawn));
    warnings.extend(advice.saving.filter(|saving| saving.stall_ms > 0.0).map(|Saving { stall_ms, .. }| {
        format!(
            "The variables leave the job's own threads no spare core. The saving allows {stall_ms:.1} ms a step for that, \
             which more cores would win back."
        )
    }));
    let elsewhere = advice.saving.filter(Saving::is_from_elsewhere).and_then(|saving| saving.job_over_sweep);
    warnings.extend(elsewhere.map(|ratio| {
        format!(
            "The job's calls took {ratio:.2} times as long as here, so the saving may not hold for it. Tune on its \
             nodes, with its settings, and give the traces of all ranks."
        )
    }));
    warnings.extend(inherited_limits(runs).filter(|_| advice.has_limits() && advice.is_for_nccl()));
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

fn inherited_limits(runs: &[&RunInfo]) -> Option<String> {
    // In a log, limits are what was tried.
    let settings = runs.iter().filter(|run| run.format > 0).flat_map(|run| &run.settings);
    // The new file takes the place of an old one.
    let mut inherited: Vec<String> = (settings
        .filter(|setting| is_limit(&setting.name) && conf_file_of(&setting.origin).is_none()))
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
