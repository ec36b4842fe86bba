//! `collbench tune`: prints the recommendation, and writes the files that apply it.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use collbench_analysis::tune::{
    AdvisedRule, CurvePoint, Gain, MscclAdvice, Options, Recommendation, SiteFile, files,
};
use collbench_core::collective::{Placement, size};
use collbench_core::{Error, Result};
use collbench_files::read_config;
use collbench_run::Engine;

use super::{Verdict, columns, open_run, print, tell};
use crate::advice;

pub const EXAMPLES: &str = "Examples:
  collbench tune results/h100 --out tuned
  collbench tune results/2-nodes results/16-nodes --max-channels 16 --workload job.log --out tuned";

#[derive(clap::Args)]
pub struct TuneFlags {
    /// Run folders, results.csv files, nccl-tests logs or folders of logs
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// Write nccl.conf, the tuner's rules and the tuner plugin here
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// How much slower than the best a setting may be, in percent [default: 3]
    #[arg(long, value_name = "PERCENT", value_parser = tolerance)]
    tolerance: Option<f64>,
    /// Recommend no more channels than this
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_channels: Option<u32>,
    /// What the job sends: its records, as `job` reads them, or a CSV of collective, ranks, bytes and calls
    #[arg(long, value_name = "PATH")]
    workload: Option<PathBuf>,
    /// Whose rows to use: nccl or native [default: nccl, if it has any]
    #[arg(long, value_name = "ENGINE")]
    engine: Option<Engine>,
    /// The MSCCL files, or folders of them, if they have moved since the sweep
    #[arg(long, value_name = "PATH")]
    msccl: Vec<PathBuf>,
}

pub fn run(flags: TuneFlags, json: bool) -> Result<Verdict> {
    let TuneFlags { runs, out, tolerance, max_channels, workload, engine, msccl } = flags;
    if let Some(missing) = msccl.iter().find(|path| !path.exists()) {
        return Err(Error::invalid("--msccl", format!("{} does not exist", missing.display())));
    }
    let workload = workload.as_deref().map(super::read_workload).transpose()?;
    let runs = runs.iter().map(|path| open_run(path)).collect::<Result<Vec<_>>>()?;
    let is_plain = tolerance.is_none() && max_channels.is_none() && workload.is_none();
    let confirmed = match &runs[..] {
        [run] if is_plain => {
            advice::confirmed(run)?.filter(|it| engine.is_none_or(|engine| engine == it.basis.engine))
        }
        _ => None,
    };
    let defaults = Options::default();
    let tolerance = tolerance.unwrap_or(defaults.tolerance);
    let (advice, used) = match confirmed {
        Some(advice) => (advice, vec![&runs[0].info]),
        None => advice::recommend(
            &runs,
            &Options { tolerance, max_channels, workload, engine, ..defaults },
            &msccl,
        )?,
    };
    let site =
        if advice.is_for_nccl() && out.is_some() { advice::site_file(&used)? } else { SiteFile::default() };
    out.as_deref().map(|dir| advice::write(&files::Files::of(&advice, &site)?, dir)).transpose()?;
    if let Some(dir) = out.as_deref().filter(|_| advice.is_for_nccl()) {
        let conf = dir.join(files::CONF_FILE);
        let conflicts = site.conflicts(&advice, &read_config(&conf)?);
        conflicts.iter().for_each(|conflict| tell(format_args!("warning: {} {conflict}", conf.display())));
    }
    show(&advice, &site, out.as_deref(), None, json)
}

/// A percentage, with or without its sign, as a fraction.
pub fn tolerance(text: &str) -> Result<f64> {
    let percent = text.trim().trim_end_matches('%').trim().parse::<f64>().ok();
    let fraction = percent.filter(|percent| (0.0..=100.0).contains(percent)).map(|percent| percent / 100.0);
    fraction.ok_or_else(|| Error::Invalid(format!("`{text}` is not a percentage from 0 to 100")))
}

/// Prints the advice, whose files are in `dir` if they were written.
pub fn show(
    advice: &Recommendation,
    site: &SiteFile,
    dir: Option<&Path>,
    report: Option<&Path>,
    json: bool,
) -> Result<Verdict> {
    let verdict = if advice.wrong_defaults.is_some() { Verdict::Fault } else { Verdict::Sound };
    if json {
        let mut document =
            serde_json::to_value(advice).map_err(|cause| Error::failed("encoding the advice", cause))?;
        document["warnings"] = advice.all_warnings().into();
        document["largest_gains"] = advice.largest_gains().into();
        document["headline"] = advice.headline().into();
        return print(format_args!("{document:#}")).map(|()| verdict);
    }
    let largest = advice.largest_gains().into_iter().map(|line| format!("  {line}"));
    let opening = [advice.headline()]
        .into_iter()
        .chain(largest)
        .chain(advice.gain_sentences())
        .chain(advice.basis.caveat.clone());
    let mut sections = vec![opening.map(|sentence| sentence + "\n").collect()];
    let by_subject = advice.rules.chunk_by(AdvisedRule::shares_calls_with);
    if advice.wrong_defaults.is_none() {
        let tables = by_subject.filter(|_| advice.inconclusive.is_none());
        sections.extend(tables.map(|rules| rule_table(rules, advice.confirmation.is_some())));
        sections.extend(curves(advice));
    }
    sections.extend(advice.msccl.iter().map(msccl_section));
    sections.push(advice.own_warnings().iter().map(|warning| format!("Warning: {warning}\n")).collect());
    let notes = advice.notes().into_iter().map(|note| format!("Note: {note}\n"));
    sections.push(how_to_apply(advice, site, dir) + &String::from_iter(notes));
    sections.extend(
        advice.buffer_recipe().map(|(sentence, lines)| format!("{sentence}\n  {}\n", lines.join("\n  "))),
    );
    sections.extend(report.map(|report| format!("Report: {}\n", report.display())));
    sections.extend(advice.saving_sentence());
    sections.retain(|section: &String| !section.is_empty());
    print(sections.join("\n").trim_end()).map(|()| verdict)
}

fn rule_table(rules: &[AdvisedRule], is_confirmed: bool) -> String {
    let speedup = |gain: Option<Gain>| gain.map_or("unknown".into(), |gain| format!("{:.2}x", gain.speedup));
    let line = |rule: &AdvisedRule| {
        [
            rule.sizes(),
            rule.names()[0].into(),
            rule.names()[1].into(),
            count_or_auto(Some(rule.channels).filter(|&channels| channels > 0)),
            speedup(rule.gain.limits),
            speedup(rule.gain.rules),
            rule.confirmed.map_or(String::new(), |gain| gain.to_string()),
        ]
    };
    let confirmed = if is_confirmed { "confirmed" } else { "" };
    let header = ["sizes", "algorithm", "protocol", "channels", "limits alone", "with rules", confirmed];
    let lines: Vec<_> = [header.map(String::from)].into_iter().chain(rules.iter().map(line)).collect();
    format!("{}, {}\n{}", rules[0].collective, rules[0].shape, columns(&lines))
}

fn curves(advice: &Recommendation) -> Vec<String> {
    let measure =
        if advice.basis.workload.is_some() { "the workload's total" } else { "the mean over sizes" };
    let title = format!("{} against channels, as {measure}", advice.measure());
    let is_advised = advice.inconclusive.is_none();
    let mut sections =
        vec![curve_table(&title, &advice.curve, |it| is_advised && it == advice.max_nchannels)];
    for shape in advice.shapes.iter().filter(|_| is_advised && advice.shapes.len() > 1) {
        let title = match shape.max_nchannels {
            Some(limit) if !advice.is_for_nccl() => {
                format!("For {} alone, use {limit} channels", shape.shape)
            }
            Some(limit) => format!(
                "For {} alone, set maxCTAs to {limit}, and minCTAs too if NCCL builds fewer",
                shape.shape
            ),
            None => format!("For {} alone, keep the default limits", shape.shape),
        };
        sections.push(curve_table(&title, &shape.curve, |it| it == shape.max_nchannels));
    }
    sections
}

fn curve_table(title: &str, curve: &[CurvePoint], is_chosen: impl Fn(Option<u32>) -> bool) -> String {
    let best_us = curve.iter().filter_map(|point| point.rules_time_us).fold(f64::INFINITY, f64::min);
    let time = |time_us: Option<f64>| time_us.map_or("-".into(), |time_us| format!("{time_us:.1}"));
    let line = |point: &CurvePoint| {
        [
            count_or_auto(point.channels),
            time(point.limits_time_us),
            time(point.rules_time_us),
            point
                .rules_time_us
                .map_or("-".into(), |time_us| format!("+{:.1}%", 100.0 * (time_us / best_us - 1.0))),
            point.rules.to_string(),
            if is_chosen(point.channels) { "chosen" } else { "" }.into(),
        ]
    };
    let header = ["channels", "limits alone (us)", "with rules (us)", "over the best", "rules", ""];
    // A search leaves a count that is too slow without a time at most sizes.
    let timed = curve.iter().filter(|point| point.limits_time_us.or(point.rules_time_us).is_some());
    let lines: Vec<_> = [header.map(String::from)].into_iter().chain(timed.map(line)).collect();
    format!("{title}\n{}", columns(&lines))
}

fn msccl_section(file: &MscclAdvice) -> String {
    let placement = if file.placement == Placement::In { "in place" } else { "out of place" };
    let mut text = format!("MSCCL file {}: {}, {}, {placement}\n", file.name, file.collective, file.shape);
    let sizes = |first, last| format!("{} to {}", size::format(first), size::format(last));
    let header = ["wins at", "protocol", "channels", "gain on built-in algorithms", "gain on NCCL"];
    let mut lines = vec![header.map(String::from)];
    lines.extend(file.wins.iter().map(|win| {
        [
            sizes(win.min_bytes, win.max_bytes),
            win.protocol.to_string(),
            win.channels.to_string(),
            format!("{:.2}x", win.over_native),
            win.over_nccl.map_or("unknown".into(), |ratio| format!("{ratio:.2}x")),
        ]
    }));
    text += &match (file.compared, file.wins.is_empty()) {
        (false, _) => format!(
            "  It has no sound row beside a built-in algorithm's. Sweep both with --placements {}.\n",
            file.placement
        ),
        (true, true) => "  It beats the built-in algorithms at no size.\n".into(),
        (true, false) => columns(&lines),
    };
    for load in &file.loads {
        let _ =
            writeln!(text, "  For MSCCL: {} under {}.", sizes(load.min_bytes, load.max_bytes), load.protocol);
    }
    text + &String::from_iter(file.notes.iter().map(|note| format!("  Note: {note}.\n")))
}

fn how_to_apply(advice: &Recommendation, site: &SiteFile, dir: Option<&Path>) -> String {
    let has_rules = advice.has_rules();
    let has_loads = advice.msccl.iter().any(|file| !file.loads.is_empty());
    let Some(dir) = dir.map(|dir| std::path::absolute(dir).unwrap_or(dir.into())) else {
        let has_files = !advice.env.is_baseline()
            || has_rules
            || has_loads
            || advice.has_limits() && advice.is_for_nccl();
        return if has_files {
            "Add --out DIR to write the files that apply this.\n".into()
        } else {
            String::new()
        };
    };
    let path = |file| files::shell_word(&dir.join(file).display().to_string());
    let mut text = match files::foreign_processor(advice) {
        _ if advice.keeps_defaults() && advice.env.is_baseline() => String::new(),
        _ if !advice.is_for_nccl() => {
            format!("To run the native engine with this:\n  {}\n", files::native_command(advice, &dir))
        }
        Some(processor) if has_rules => format!(
            "No plugin was written: the measured hosts are {processor}, where one from this {} build would not load. \
             Run this command on one of them.\n",
            std::env::consts::ARCH
        ),
        _ => {
            let export =
                |(name, value): (String, String)| format!("  export {name}={}\n", files::shell_word(&value));
            format!(
                "To apply this, on every node:\n{}",
                String::from_iter(files::environment(advice, site, &dir).into_iter().map(export))
            )
        }
    };
    text.extend(
        has_loads
            .then(|| format!("For MSCCL's runtime:\n  export MSCCL_CONFIG={}\n", path(files::MSCCL_FILE))),
    );
    text
}

fn count_or_auto(channels: Option<u32>) -> String {
    channels.map_or("auto".into(), |channels| channels.to_string())
}
