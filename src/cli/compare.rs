//! `collbench compare`: the real differences between two runs, and a gate for CI.

use std::path::PathBuf;

use collbench_analysis::compare::{
    CellPair, Comparison, Difference, Event, JoinedChange, Options, Span, compare,
};
use collbench_analysis::wording::size_range;
use collbench_core::Result;
use collbench_core::collective::names::counted;
use collbench_run::Axis;

use super::formats::{Document, Format, FormatFlags, Outcome, Table};
use super::{Verdict, open_run, print};

pub const EXAMPLES: &str = "Examples:
  collbench compare results/before results/after --fail-above 10
  collbench compare old-all_reduce.log new-all_reduce.log
  collbench compare old/ new/ --sizes 1M.. --fail-above 10 --format junit > upgrade.xml
  collbench compare results/both    # from sweep --nccl-lib OLD,NEW";

/// Lines in each list, without `--all`.
const LINES_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct CompareFlags {
    /// The baseline: a run folder, a results.csv, an nccl-tests log or a folder of logs
    #[arg(value_name = "RUN")]
    first: PathBuf,
    /// The run to judge. Without it, the first run's newer NCCL version is judged against its older one
    #[arg(value_name = "RUN")]
    second: Option<PathBuf>,
    /// Exit with 1 if the second run is this much slower anywhere, or if a cell is lost, wrong or left out
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    fail_above: Option<f64>,
    /// The NCCL version to take from each run, where one has several
    #[arg(long, value_name = "OLD,NEW", value_parser = versions)]
    versions: Option<[String; 2]>,
    /// Print every line of long lists
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    output: FormatFlags,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let value = text.trim().trim_end_matches('%').parse::<f64>().ok();
    value.filter(|value| value.is_finite() && *value >= 0.0).ok_or("it is not a percentage such as 10")
}

fn versions(text: &str) -> Result<[String; 2], &'static str> {
    let versions = Vec::from_iter(text.split(',').map(|version| version.trim().to_owned()));
    versions.try_into().map_err(|_| "it is not two versions such as 2.27.5,2.30.7")
}

pub fn run(flags: CompareFlags, as_json: bool) -> Result<Verdict> {
    let format = flags.output.format(as_json)?;
    let first = open_run(&flags.first)?;
    let second = flags.second.as_deref().map(open_run).transpose()?;
    let options = Options {
        versions: flags.versions,
        fail_above_percent: flags.fail_above,
        sizes: flags.output.sizes.unwrap_or_default(),
        lists_cells: format == Some(Format::Csv),
    };
    let comparison = compare(&first, second.as_ref(), &options)?;
    match format {
        Some(Format::Csv) => cells(&comparison).print_csv()?,
        Some(Format::Markdown) => document(&comparison, flags.fail_above).print_markdown()?,
        Some(Format::Junit) => document(&comparison, flags.fail_above).print_junit()?,
        None if as_json => super::print_json(&comparison)?,
        None => print(text(&comparison, flags.fail_above, if flags.all { usize::MAX } else { LINES_SHOWN }))?,
    }
    Ok(if comparison.failures.is_empty() { Verdict::Sound } else { Verdict::Fault })
}

/// Each list, and the number of fields that name its lines. Under a gate, a line fails only if it fails the gate.
fn lists(comparison: &Comparison, has_gate: bool) -> Vec<(Table, usize)> {
    const CHANGE: [&str; 5] = ["what", "sizes", "cells", "change", "time where it changed most"];
    const EVENT: [&str; 4] = ["what", "sizes", "cells", "outcome"];
    let (passed, failed) = (Some(Outcome::Passed), Some(Outcome::Failed));
    let slower = |it: &JoinedChange| (if has_gate && !it.fails_gate { passed } else { failed }, change(it));
    let events = |title, events: &[Event], outcome| {
        (Table::new(title, &EVENT, events.iter().map(|it| (outcome, event(it)))), 2)
    };
    let left_out = comparison.left_out.iter().map(|text| (failed, [text.clone()]));
    let differences = comparison.differences.iter().map(|it| (None, difference(it)));
    vec![
        (Table::new("Slower", &CHANGE, comparison.joined_slower.iter().map(slower)), 2),
        (Table::new("Faster", &CHANGE, comparison.joined_faster.iter().map(|it| (passed, change(it)))), 2),
        events("Slower in some repeats", &comparison.slower_repeats, failed),
        events("Lost", &comparison.lost, failed),
        events("Wrong, with no good result in the first run", &comparison.faults, failed),
        (Table::new("Left out", &["what"], left_out), 1),
        events("Ran differently", &comparison.used_changes, None),
        (Table::new("Circumstances", &["what", "change"], differences), 1),
    ]
}

fn runs(comparison: &Comparison) -> [String; 2] {
    let [old, new] =
        comparison.versions.clone().map(|both| both.map(|each| format!(", NCCL {each}"))).unwrap_or_default();
    [format!("First:  {}{old}", comparison.first), format!("Second: {}{new}", comparison.second)]
}

fn gate(comparison: &Comparison, limit_percent: f64) -> String {
    match &comparison.failures[..] {
        [] => format!("Passed: no cell is lost, and none is shown to be slower by {limit_percent}% or more."),
        failures => format!("FAILED: {}.", failures.join("; ")),
    }
}

fn text(comparison: &Comparison, limit_percent: Option<f64>, most_lines: usize) -> String {
    let mut parts = vec![runs(comparison).join("\n")];
    let lists = lists(comparison, limit_percent.is_some()).into_iter().map(|(table, _)| table);
    parts.extend(lists.filter(|table| !table.lines.is_empty()).map(|table| list(&table, most_lines)));
    parts.push([&[comparison.summary()][..], &comparison.notes].concat().join("\n"));
    parts.extend(limit_percent.map(|limit| gate(comparison, limit)));
    parts.join("\n\n")
}

fn document(comparison: &Comparison, limit_percent: Option<f64>) -> Document {
    let outcome = |has_passed| Some(if has_passed { Outcome::Passed } else { Outcome::Failed });
    let mut checks =
        vec![(outcome(comparison.shared_cells > 0), ["cells in both runs".into(), comparison.summary()])];
    let gate = limit_percent.map(|limit| gate(comparison, limit));
    checks.extend(
        gate.clone().map(|gate| (outcome(comparison.failures.is_empty()), ["--fail-above".into(), gate])),
    );
    let mut tables = lists(comparison, gate.is_some());
    tables.push((Table::new("Checks", &["check", "finding"], checks), 1));
    let notes = [&runs(comparison)[..], &comparison.notes].concat();
    Document { command: "compare", headline: gate.unwrap_or_else(|| comparison.summary()), tables, notes }
}

/// A line for each cell of either run.
fn cells(comparison: &Comparison) -> Table {
    let axes = Vec::from_iter(Axis::ALL.into_iter().filter(|&axis| axis != Axis::Bytes).map(Axis::name));
    let decimal = |value: Option<f64>| value.map_or(String::new(), |value| format!("{value:.3}"));
    let line = |CellPair { span, first_us, second_us, result }: &CellPair| {
        let values = axes.iter().map(|axis| span.axes.get(axis).cloned().unwrap_or_default());
        let change = first_us.zip(*second_us).map(|(first, second)| 100.0 * (second / first - 1.0));
        let figures = [*first_us, *second_us, change].map(decimal);
        let fields = [span.what.clone()].into_iter().chain(values).chain([span.min_bytes.to_string()]);
        (None, Vec::from_iter(fields.chain(figures).chain([result.to_string()])))
    };
    let headings =
        [&["what"], &axes[..], &["bytes", "first_us", "second_us", "change_percent", "result"]].concat();
    Table::new("Cells", &headings, comparison.cells.iter().map(line))
}

fn place(span: &Span) -> Vec<String> {
    vec![span.what.clone(), size_range(span.min_bytes, span.max_bytes), counted(span.cells, "cell")]
}

fn change(change: &JoinedChange) -> Vec<String> {
    let times = format!("{:.2} -> {:.2} us", change.first_us, change.second_us);
    [place(&change.span), vec![change.percents(), times]].concat()
}

fn event(Event { span, outcome, note }: &Event) -> Vec<String> {
    [place(span), vec![if note.is_empty() { outcome.clone() } else { format!("{outcome}: {note}") }]].concat()
}

fn difference(Difference { what, first, second }: &Difference) -> Vec<String> {
    vec![what.clone(), format!("{first} -> {second}")]
}

fn list(Table { title, lines, .. }: &Table, most_lines: usize) -> String {
    let lines = Vec::from_iter(lines.iter().map(|line| &line.fields));
    let (shown, hidden) = lines.split_at(lines.len().min(most_lines));
    let width = |column: usize| shown.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..lines[0].len()).map(width).collect();
    let mut text = title.clone();
    for line in shown {
        let padded: String =
            line.iter().zip(&widths).map(|(field, width)| format!("  {field:width$}")).collect();
        text += &format!("\n{}", padded.trim_end());
    }
    text.extend(hidden.first().map(|_| format!("\n  and {} more, which --all prints", hidden.len())));
    text
}
