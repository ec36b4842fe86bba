//! One regression as one range. The search reports sizes apart where their changes differ, as they do all along a loss
//! of bandwidth, and people want to read that as one line.

use std::collections::{BTreeMap, HashMap};

use collbench_run::Axis;

use super::matching::{Matched, Pair};
use super::noise::CellChange;
use super::percent;
use super::ranges::ChangedRange;
use super::span::Span;

/// Neighbouring sizes that changed in the same direction.
#[derive(Debug)]
pub struct JoinedChange {
    pub span: Span,
    /// The change of the part that changed least.
    pub least_percent: f64,
    /// The change and the times of the part that changed most.
    pub most_percent: f64,
    pub first_us: f64,
    pub second_us: f64,
    pub fails_gate: bool,
}

/// A range that was found, and the largest size that a range may start at to continue it.
struct Part<'a> {
    range: &'a ChangedRange,
    min_bytes: u64,
    reach_bytes: u64,
}

/// The slower ranges and the faster ones, each in order of size. `threshold` is the least change that is reported.
pub fn join(
    ranges: &[ChangedRange],
    cells: &[CellChange],
    matched: &Matched,
    threshold: f64,
) -> (Vec<JoinedChange>, Vec<JoinedChange>) {
    let span = |members: &mut dyn Iterator<Item = &usize>| {
        Span::of(&Vec::<&Pair>::from_iter(members.map(|&index| cells[index].pair)), matched)
    };
    let mut alike = BTreeMap::<_, Vec<Part>>::new();
    let mut next_steady = HashMap::new();
    for range in ranges {
        let Span { mut axes, min_bytes, .. } = span(&mut range.members.iter());
        axes.remove(Axis::Placement.name());
        let is_slower = range.log_ratio > 0.0;
        let reach = next_steady.entry(is_slower).or_insert_with(|| reaches(cells, is_slower, threshold));
        let reach_bytes = range.members.iter().map(|&index| reach[index]).max().unwrap_or(0);
        alike.entry((axes, is_slower)).or_default().push(Part { range, min_bytes, reach_bytes });
    }
    let mut joined = Vec::new();
    for mut parts in alike.into_values() {
        parts.sort_by_key(|part| part.min_bytes);
        let mut reach_bytes = 0;
        let continues = |last: &Part, next: &Part| {
            reach_bytes = reach_bytes.max(last.reach_bytes);
            next.min_bytes <= reach_bytes
        };
        for parts in parts.chunk_by(continues) {
            let mut ranges = Vec::from_iter(parts.iter().map(|part| part.range));
            ranges.sort_by(|a, b| a.log_ratio.abs().total_cmp(&b.log_ratio.abs()));
            let (least, most) = (ranges[0], ranges[ranges.len() - 1]);
            joined.push(JoinedChange {
                span: span(&mut ranges.iter().flat_map(|range| &range.members)),
                least_percent: percent(least.log_ratio),
                most_percent: percent(most.log_ratio),
                first_us: most.first_us,
                second_us: most.first_us * most.log_ratio.exp(),
                fails_gate: ranges.iter().any(|range| range.is_over_limit),
            });
        }
    }
    joined.sort_by_key(|change| change.span.min_bytes);
    joined.into_iter().partition(|change| change.most_percent > 0.0)
}

/// For each cell, the first larger size of its series that did not change this way. Sizes in between changed as well,
/// if only within the noise, and so do not part a range.
fn reaches(cells: &[CellChange], is_slower: bool, threshold: f64) -> Vec<u64> {
    let has_changed =
        |cell: &CellChange| (cell.log_ratio > 0.0) == is_slower && cell.log_ratio.exp_m1().abs() >= threshold;
    let mut reaches = vec![u64::MAX; cells.len()];
    for at in (1..cells.len()).rev().filter(|&at| cells[at].pair.shares_series_with(cells[at - 1].pair)) {
        reaches[at - 1] = if has_changed(&cells[at]) { reaches[at] } else { cells[at].pair.bytes };
    }
    reaches
}

impl JoinedChange {
    /// Such as `+25.0%`, or `+12.0% to +98.5%`.
    pub fn percents(&self) -> String {
        let [least, most] = [self.least_percent, self.most_percent].map(|percent| format!("{percent:+.1}%"));
        if least == most { most } else { format!("{least} to {most}") }
    }
}
