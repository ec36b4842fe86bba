//! What the page takes from `tune`'s recommendation.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use collbench_core::settings;
use collbench_run::{Axis, Run};
use serde::Serialize;

use super::data::ChartPoint;
use crate::tune::files::{self, shell_word};
use crate::tune::{CurvePoint, Gain, MscclWin, Recommendation};
use crate::wording::phrase;

/// Time against the channel limit, for the page's chart.
#[derive(Serialize)]
pub struct LimitCurve {
    curve: Vec<CurvePoint>,
    chosen: Option<u32>,
    /// Whether anything is advised, if only to keep the defaults.
    is_advised: bool,
    /// Whether a workload weighted the sizes.
    is_weighted: bool,
}

impl LimitCurve {
    pub fn of(advice: &Recommendation) -> Self {
        Self {
            curve: advice.curve.clone(),
            chosen: advice.max_nchannels,
            is_advised: advice.inconclusive.is_none() && advice.wrong_defaults.is_none(),
            is_weighted: advice.basis.workload.is_some(),
        }
    }
}

/// Of the sources with the advice's engine, version and variables, the one with the most cells.
pub fn source(advice: &Recommendation, points: &[ChartPoint]) -> Option<usize> {
    let advised = (advice.basis.engine, &advice.basis.nccl_version, &advice.env);
    let mut cells = BTreeMap::<usize, usize>::new();
    for ChartPoint { row, source, .. } in points {
        if (row.cell.engine, &row.cell.nccl_version, &row.cell.env) == advised {
            *cells.entry(*source).or_default() += 1;
        }
    }
    cells.into_iter().rev().max_by_key(|&(_, cells)| cells).map(|(source, _)| source)
}

/// The sources with variables that a search tried and did not advise.
pub fn screened_sources(advice: &Recommendation, runs: &[Run], points: &[ChartPoint]) -> BTreeSet<usize> {
    let is_screened = |ChartPoint { run, row, .. }: &&ChartPoint| {
        runs[*run].info.plan.is_search() && !row.cell.env.is_baseline() && row.cell.env != advice.env
    };
    points.iter().filter(is_screened).map(|point| point.source).collect()
}

/// The shell's lines that apply the advice, in the folder where the report was made. Empty if nothing is to change.
pub fn commands(advice: &Recommendation, runs: &[Run]) -> String {
    if advice.keeps_defaults() && advice.env.is_baseline() {
        return String::new();
    }
    let stored = stored_files(advice, runs);
    let mut lines = Vec::from_iter((advice.has_rules() && stored.is_none()).then(|| {
        let runs = Vec::from_iter(runs.iter().map(|run| shell_word(&run.name()))).join(" ");
        format!("collbench tune {runs} --out {}", files::FOLDER)
    }));
    let dir = stored.unwrap_or_else(|| files::FOLDER.into());
    if advice.is_for_nccl() {
        let env = advice.env.0.iter().map(|(name, value)| (name.as_str(), shell_word(value)));
        let limits = advice.limit_variables().into_iter().map(|(name, count)| (name, count.to_string()));
        let plugin = shell_word(&dir.join(files::PLUGIN_FILE).display().to_string());
        let plugin =
            advice.has_rules().then(|| (settings::TUNER_PLUGIN, format!("\"$(realpath -e {plugin})\"")));
        lines.extend(env.chain(limits).chain(plugin).map(|(name, value)| format!("export {name}={value}")));
    } else {
        lines.push(files::native_command(advice, &dir));
    }
    lines.join("\n")
}

/// Where a search left the files of its advice, which the rows alone would not give again.
fn stored_files(advice: &Recommendation, runs: &[Run]) -> Option<PathBuf> {
    let run = runs.first().filter(|_| advice.confirmation.is_some() || advice.basis.workload.is_some())?;
    let is_file = Run::is_data_file(run.path());
    let folder = if is_file { run.path().parent().unwrap_or(Path::new("")) } else { run.path() };
    Some(folder.join(files::FOLDER))
}

/// Those that are known and apply, each with its caption.
pub fn gains(advice: &Recommendation) -> Vec<(&'static str, Gain)> {
    let applied = if advice.env.is_baseline() { "Gain when applied" } else { "Further gain when applied" };
    let gains = [
        (
            "Gain from the variables",
            advice.env_gain.as_ref().map(|gain| gain.mean).filter(|_| !advice.env.is_baseline()),
        ),
        ("Gain, limits alone", advice.gain.limits.filter(|_| advice.has_limits())),
        ("Gain with the rules", advice.gain.rules.filter(|_| advice.has_rules())),
        (applied, advice.confirmation.as_ref().and_then(|confirmation| confirmation.gain)),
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
