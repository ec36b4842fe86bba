//! The part of the page that gives `tune`'s recommendation.

use collbench_core::Result;
use serde::Serialize;

use super::html::{escape, list, paragraph, sentence, table};
use crate::tune::{CurvePoint, Gain, MscclAdvice, MscclWin, Recommendation, Rule, ShapeAdvice};
use crate::wording::{phrase, size_range};

/// Time against the channel limit, for the page's chart.
#[derive(Serialize)]
pub struct Limits {
    curve: Vec<CurvePoint>,
    chosen: Option<u32>,
    /// Whether a workload weighted the sizes.
    is_weighted: bool,
}

impl Limits {
    pub fn of(advice: &Recommendation) -> Self {
        Self {
            curve: advice.curve.clone(),
            chosen: advice.max_nchannels,
            is_weighted: advice.basis.workload.is_some(),
        }
    }
}

pub fn section(advice: &Result<Recommendation>, runs: usize) -> String {
    let advice = match advice {
        Ok(advice) => advice,
        Err(reason) => {
            return paragraph("headline", "No recommendation.") + &paragraph("", &reason.to_string());
        }
    };
    let mut top = paragraph("headline", &advice.headline());
    top.extend(advice.basis.caveat.as_ref().map(|caveat| paragraph("caveat", caveat)));
    top.extend(advice.gain_sentences().iter().map(|text| paragraph("", text)));
    top.extend(
        (runs > 1).then(|| paragraph("hint", "The rows of all runs count together, as in `collbench tune`.")),
    );
    let chart = match advice.curve.len() {
        0 | 1 => String::new(),
        _ => format!(
            r#"<div class="scripted"><h3>{} against the channel limit</h3><div id="limits" class="chart short"></div></div>"#,
            advice.measure()
        ),
    };
    let warnings = list(&advice.all_warnings());
    format!(
        r#"<div class="advice"><div>{top}{}{}{}</div><div>{}{chart}</div></div>{warnings}<p class="hint">{}</p>"#,
        rules(advice),
        shapes(&advice.shapes),
        msccl(&advice.msccl),
        tiles(advice),
        sentence(match advice.is_for_nccl() {
            true => "`collbench tune RUN --out DIR` writes these settings as files that NCCL reads.",
            false =>
                "These are not NCCL's settings. For those, run `collbench sweep --engine nccl --tune` on GPUs.",
        })
    )
}

fn tiles(advice: &Recommendation) -> String {
    let has_rules = advice.forced_rules().next().is_some();
    let gains = [
        ("Gain, limits alone", advice.gain.limits.filter(|_| advice.has_limits())),
        ("Gain with the rules", advice.gain.rules.filter(|_| has_rules)),
        ("Gain when applied", advice.confirmation.as_ref().and_then(|confirmation| confirmation.gain)),
    ];
    let tile = |(name, gain): (&str, Option<Gain>)| {
        let Gain { speedup, low, high } = gain?;
        Some(format!(
            r#"<div><span>{}</span><b>{speedup:.2}×</b><span>{low:.2} to {high:.2}</span></div>"#,
            escape(name)
        ))
    };
    match gains.into_iter().filter_map(tile).collect::<String>() {
        tiles if tiles.is_empty() => tiles,
        tiles => format!(r#"<div class="tiles">{tiles}</div>"#),
    }
}

fn rules(advice: &Recommendation) -> String {
    if advice.forced_rules().next().is_none() {
        return String::new();
    }
    let has_shapes = advice.rules.iter().any(|rule| rule.shape != advice.rules[0].shape);
    let line = |rule: &Rule| {
        let what = if has_shapes {
            format!("{}, {}", rule.collective, rule.shape)
        } else {
            rule.collective.to_string()
        };
        let choice = if rule.is_forced() {
            format!("{} {}", rule.algorithm, rule.protocol)
        } else {
            "the engine's own".into()
        };
        let channels = if rule.channels == 0 { "auto".into() } else { rule.channels.to_string() };
        let gain = rule.confirmed.or(rule.gain.rules).map_or("unknown".into(), |gain| gain.to_string());
        vec![what, rule.sizes(), choice, channels, gain]
    };
    table("", &["Collective", "Sizes", "Choice", ">Channels", ">Gain"], advice.rules.iter().map(line))
}

/// With one shape, its limits are the job's.
fn shapes(shapes: &[ShapeAdvice]) -> String {
    let limit = |channels: Option<u32>| channels.map_or("auto".into(), |channels| channels.to_string());
    let line = |each: &ShapeAdvice| {
        vec![each.shape.to_string(), limit(each.min_nchannels), limit(each.max_nchannels)]
    };
    let lines = shapes.iter().filter(|_| shapes.len() > 1).map(line);
    table("Channel limits for each communicator", &["Shape", ">Least", ">Most"], lines)
}

fn msccl(files: &[MscclAdvice]) -> String {
    let line = |(file, win): (&MscclAdvice, &MscclWin)| {
        vec![
            format!("{}, {}", file.name, phrase([("placement", file.placement.name())])),
            size_range(win.min_bytes, win.max_bytes),
            format!("{} on {}", win.protocol, win.channels),
            format!("{:.2}x", win.over_native),
            win.over_nccl.map_or("unknown".into(), |gain| format!("{gain:.2}x")),
        ]
    };
    let wins = files.iter().flat_map(|file| file.wins.iter().map(move |win| (file, win)));
    table(
        "Where MSCCL files win",
        &["File", "Sizes", "Protocol and channels", ">Over built-in", ">Over NCCL"],
        wins.map(line),
    )
}
