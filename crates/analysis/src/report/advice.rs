//! What the page takes from `tune`'s recommendation.

use collbench_run::Axis;
use serde::Serialize;

use crate::tune::{CurvePoint, Gain, MscclWin, Recommendation};
use crate::wording::phrase;

/// Time against the channel limit, for the page's chart.
#[derive(Serialize)]
pub struct LimitCurve {
    curve: Vec<CurvePoint>,
    chosen: Option<u32>,
    /// Whether a workload weighted the sizes.
    is_weighted: bool,
}

impl LimitCurve {
    pub fn of(advice: &Recommendation) -> Self {
        Self {
            curve: advice.curve.clone(),
            chosen: advice.max_nchannels,
            is_weighted: advice.basis.workload.is_some(),
        }
    }
}

/// Those that are known and apply, each with its caption.
pub fn gains(advice: &Recommendation) -> Vec<(&'static str, Gain)> {
    let gains = [
        ("Gain, limits alone", advice.gain.limits.filter(|_| advice.has_limits())),
        ("Gain with the rules", advice.gain.rules.filter(|_| advice.has_rules())),
        ("Gain when applied", advice.confirmation.as_ref().and_then(|confirmation| confirmation.gain)),
    ];
    gains.into_iter().filter_map(|(caption, gain)| Some((caption, gain?))).collect()
}

pub fn has_several_shapes(advice: &Recommendation) -> bool {
    advice.rules.iter().any(|rule| rule.shape != advice.rules[0].shape)
}

/// Each with its file and placement in words.
pub fn msccl_wins(advice: &Recommendation) -> Vec<(String, &MscclWin)> {
    let mut wins = Vec::new();
    for file in &advice.msccl {
        let name = format!("{}, {}", file.name, phrase([(Axis::Placement, file.placement.name())]));
        wins.extend(file.wins.iter().map(|win| (name.clone(), win)));
    }
    wins
}
