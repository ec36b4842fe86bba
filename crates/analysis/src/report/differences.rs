//! The part of the page that compares two runs, or the two NCCL versions of one.

use collbench_run::Run;

use super::html::{escape, list, paragraph, table};
use crate::compare::{Change, Event, Options, compare};
use crate::wording::size_range;

/// Nothing unless there are two things to compare, with a cell in common.
pub fn section(runs: &[Run], names: &[String]) -> String {
    let comparison = matches!(runs.len(), 1 | 2)
        .then(|| compare(&runs[0], runs.get(1), &Options::default()).ok())
        .flatten();
    let Some(comparison) = comparison.filter(|comparison| comparison.shared_cells > 0) else {
        return String::new();
    };
    let [first, second] = match &comparison.versions {
        Some(versions) => versions.clone(),
        None => [names[0].clone(), names[names.len() - 1].clone()],
    };
    let change = |Change { span, first_us, second_us, change_percent, .. }: &Change| {
        let sizes = size_range(span.min_bytes, span.max_bytes);
        vec![
            span.what.clone(),
            sizes,
            span.cells.to_string(),
            format!("{first_us:.2}"),
            format!("{second_us:.2}"),
            format!("{change_percent:+.1}%"),
        ]
    };
    let event = |Event { span, outcome, .. }: &Event| {
        vec![
            span.what.clone(),
            size_range(span.min_bytes, span.max_bytes),
            span.cells.to_string(),
            outcome.clone(),
        ]
    };
    let changes = ["What", "Sizes", ">Cells", ">Before (µs)", ">After (µs)", ">Change"];
    let circumstances = comparison
        .differences
        .iter()
        .map(|each| vec![each.what.clone(), each.first.clone(), each.second.clone()]);
    let parts = [
        paragraph("", &comparison.summary()),
        table("Slower", &changes, comparison.slower.iter().map(change)),
        table("Faster", &changes, comparison.faster.iter().map(change)),
        table("Lost", &["What", "Sizes", ">Cells", "Now"], comparison.lost.iter().map(event)),
        table(
            "Ran differently",
            &["What", "Sizes", ">Cells", "Change"],
            comparison.used_changes.iter().map(event),
        ),
        table("Circumstances", &["What", "Before", "After"], circumstances),
        list(&comparison.notes),
    ];
    format!(
        r#"<section id="differences"><h2>From {} to {}</h2>{}</section>"#,
        escape(&first),
        escape(&second),
        parts.concat()
    )
}
