//! `collbench compare`: the real differences between two runs, and a gate for CI.

use std::path::PathBuf;

use collbench_analysis::compare::{Change, Comparison, Difference, Event, Options, Span, compare};
use collbench_analysis::wording::size_range;
use collbench_core::Result;
use collbench_core::collective::names::counted;

use super::{Verdict, open_run, print};

pub const EXAMPLES: &str = "Examples:
  collbench compare results/before results/after --fail-above 10
  collbench compare old-all_reduce.log new-all_reduce.log
  collbench compare results/both    # from sweep --nccl-lib OLD,NEW";

/// Lines in each list, without `--all`.
const LINES_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct CompareFlags {
    /// The baseline: a run folder, a results.csv or an nccl-tests log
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
    let first = open_run(&flags.first)?;
    let second = flags.second.as_deref().map(open_run).transpose()?;
    let options = Options { versions: flags.versions, fail_above_percent: flags.fail_above };
    let comparison = compare(&first, second.as_ref(), &options)?;
    if as_json {
        super::print_json(&comparison)?;
    } else {
        let most_lines = if flags.all { usize::MAX } else { LINES_SHOWN };
        print(text(&comparison, flags.fail_above, most_lines))?;
    }
    Ok(if comparison.failures.is_empty() { Verdict::Sound } else { Verdict::Fault })
}

fn text(comparison: &Comparison, limit_percent: Option<f64>, most_lines: usize) -> String {
    let lists = [
        ("Slower", Vec::from_iter(comparison.slower.iter().map(change))),
        ("Faster", comparison.faster.iter().map(change).collect()),
        ("Slower in some repeats", comparison.slower_repeats.iter().map(event).collect()),
        ("Lost", comparison.lost.iter().map(event).collect()),
        ("Wrong, with no good result in the first run", comparison.faults.iter().map(event).collect()),
        ("Left out", comparison.left_out.iter().map(|text| vec![text.clone()]).collect()),
        ("Ran differently", comparison.used_changes.iter().map(event).collect()),
        ("Circumstances", comparison.differences.iter().map(difference).collect()),
    ];
    let [old, new] =
        comparison.versions.clone().map(|both| both.map(|each| format!(", NCCL {each}"))).unwrap_or_default();
    let mut parts = vec![format!("First:  {}{old}\nSecond: {}{new}", comparison.first, comparison.second)];
    parts.extend(
        lists
            .iter()
            .filter(|(_, lines)| !lines.is_empty())
            .map(|(title, lines)| list(title, lines, most_lines)),
    );
    parts
        .push([comparison.summary()].iter().chain(&comparison.notes).cloned().collect::<Vec<_>>().join("\n"));
    parts.extend(limit_percent.map(|limit| match &comparison.failures[..] {
        [] => format!("Passed: no cell is lost, and none is shown to be slower by {limit}% or more."),
        failures => format!("FAILED: {}.", failures.join("; ")),
    }));
    parts.join("\n\n")
}

fn place(span: &Span) -> Vec<String> {
    vec![span.what.clone(), size_range(span.min_bytes, span.max_bytes), counted(span.cells, "cell")]
}

fn change(Change { span, first_us, second_us, change_percent, .. }: &Change) -> Vec<String> {
    [place(span), vec![format!("{change_percent:+.1}%"), format!("{first_us:.2} -> {second_us:.2} us")]]
        .concat()
}

fn event(Event { span, outcome, note }: &Event) -> Vec<String> {
    [place(span), vec![if note.is_empty() { outcome.clone() } else { format!("{outcome}: {note}") }]].concat()
}

fn difference(Difference { what, first, second }: &Difference) -> Vec<String> {
    vec![what.clone(), format!("{first} -> {second}")]
}

fn list(title: &str, lines: &[Vec<String>], most_lines: usize) -> String {
    let (shown, hidden) = lines.split_at(lines.len().min(most_lines));
    let width = |column: usize| shown.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..lines[0].len()).map(width).collect();
    let mut text = title.to_owned();
    for line in shown {
        let padded: String =
            line.iter().zip(&widths).map(|(field, width)| format!("  {field:width$}")).collect();
        text += &format!("\n{}", padded.trim_end());
    }
    text.extend(hidden.first().map(|_| format!("\n  and {} more, which --all prints", hidden.len())));
    text
}
