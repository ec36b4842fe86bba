//! The real differences between two runs. `docs/compare.md` gives the method.

mod cells;
mod context;
mod contrast;
mod groups;
mod joined;
mod matching;
mod noise;
mod outcomes;
mod pools;
mod ranges;
mod side;
mod span;

use std::collections::BTreeSet;
use std::ops::Range;

use collbench_core::Result;
use collbench_core::collective::Backend;
use collbench_core::collective::names::counted;
use collbench_run::Run;
use serde::Serialize;

use super::sizes::SizeRange;
use super::statistics::launches;
use super::wording::{hosts, size_range};
pub use cells::CellPair;
pub use context::Difference;
pub use joined::JoinedChange;
use matching::{Matched, Pair};
use noise::CellChange;
pub use outcomes::Event;
use ranges::ChangedRange;
pub use span::Span;

/// Smaller differences are not shown, unless the gate is stricter.
const SHOWN_FROM_PERCENT: f64 = 5.0;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The values of `nccl_version` to take from the first run and from the second.
    pub versions: Option<[String; 2]>,
    pub fail_above_percent: Option<f64>,
    /// Only these sizes are judged.
    pub sizes: SizeRange,
    /// Whether to fill [`Comparison::cells`].
    pub lists_cells: bool,
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub first: String,
    pub second: String,
    /// The NCCL version that was taken from each, if they were chosen.
    pub versions: Option<[String; 2]>,
    /// Cells with a time in both runs.
    pub shared_cells: usize,
    /// Cells with a time in the second run only.
    pub new_cells: usize,
    pub threshold_percent: f64,
    /// The geometric mean of all shared cells' changes, real or not.
    pub overall_percent: Option<f64>,
    /// How much the median cell would have to change to be reported by itself.
    pub resolution_percent: Option<f64>,
    /// How much it would have to slow down to fail the gate.
    pub gate_resolution_percent: Option<f64>,
    /// Cells that changed by more than the threshold, but within the noise.
    pub undecided_cells: usize,
    /// Both with the largest change first.
    pub slower: Vec<Change>,
    pub faster: Vec<Change>,
    /// The same two lists as people read them.
    #[serde(skip)]
    pub joined_slower: Vec<JoinedChange>,
    #[serde(skip)]
    pub joined_faster: Vec<JoinedChange>,
    #[serde(skip)]
    pub cells: Vec<CellPair>,
    /// Cells whose slowest or fastest repeat is far slower than before.
    pub slower_repeats: Vec<Event>,
    /// Cells that were `ok` and no longer are.
    pub lost: Vec<Event>,
    /// Cells that went wrong in the second run, and were not `ok` in the first.
    pub faults: Vec<Event>,
    /// What should be among the rows of either run and is not, and rows that cannot be compared.
    pub left_out: Vec<String>,
    pub used_changes: Vec<Event>,
    /// In hosts, devices, versions and settings.
    pub differences: Vec<Difference>,
    /// What the comparison cannot see.
    pub notes: Vec<String>,
    /// Why the gate fails. Empty if it passes, or if there is none.
    pub failures: Vec<String>,
}

/// Cells whose time changed together. Times are geometric means.
#[derive(Debug, Serialize)]
pub struct Change {
    #[serde(flatten)]
    pub span: Span,
    pub first_us: f64,
    pub second_us: f64,
    pub change_percent: f64,
    pub fails_gate: bool,
}

/// Without a second run, the two NCCL versions of the first are compared.
pub fn compare(first: &Run, second: Option<&Run>, options: &Options) -> Result<Comparison> {
    let matched = matching::match_cells(first, second, options.versions.as_ref(), options.sizes)?;
    if options.sizes != SizeRange::ALL && matched.wanted().next().is_none() {
        return Err(options.sizes.refusal("either run"));
    }
    let threshold_percent = options.fail_above_percent.unwrap_or(f64::INFINITY).min(SHOWN_FROM_PERCENT);
    // The other sizes still tell a curve's noise, and which size came first.
    let mut cells = noise::cell_changes(&matched.pairs);
    cells.retain(|cell| matched.is_wanted(cell.pair));
    let limit = options.fail_above_percent.map(|percent| percent / 100.0);
    let ranges = ranges::find(&cells, threshold_percent / 100.0, limit);
    let mut changes: Vec<Change> =
        ranges.changed.iter().map(|found| change_of(found, &cells, &matched)).collect();
    changes.sort_by(|a, b| b.change_percent.abs().total_cmp(&a.change_percent.abs()));
    let (slower, faster) = changes.into_iter().partition(|change| change.change_percent > 0.0);
    let total: f64 = cells.iter().map(|cell| cell.log_ratio).sum();
    let new_cells = matched.wanted().filter(|pair| !pair.first.is_ok() && pair.second.is_ok()).count();
    let (joined_slower, joined_faster) =
        joined::join(&ranges.changed, &cells, &matched, threshold_percent / 100.0);
    let mut comparison = Comparison {
        first: first.name(),
        second: second.unwrap_or(first).name(),
        versions: matched.versions.clone(),
        shared_cells: cells.len(),
        new_cells,
        threshold_percent,
        overall_percent: (!cells.is_empty()).then(|| percent(total / cells.len() as f64)),
        resolution_percent: ranges.resolution.map(|least| percent(least).max(threshold_percent)),
        gate_resolution_percent: ranges.gate_resolution.map(percent),
        undecided_cells: ranges.undecided,
        slower,
        faster,
        joined_slower,
        joined_faster,
        cells: if options.lists_cells { cells::list(&ranges.changed, &cells, &matched) } else { Vec::new() },
        slower_repeats: outcomes::slower_repeats(&matched, limit.unwrap_or(threshold_percent / 100.0)),
        lost: outcomes::lost(&matched),
        faults: outcomes::faults(&matched),
        left_out: left_out(first, second, &matched, new_cells),
        used_changes: outcomes::used_changes(&matched),
        differences: second.map(|second| context::differences(first, second)).unwrap_or_default(),
        notes: notes(&matched, &cells),
        failures: Vec::new(),
    };
    if let Some(limit) = options.fail_above_percent {
        comparison.failures = comparison.gate(limit);
        let near =
            comparison.slower.iter().filter(|change| change.change_percent >= limit && !change.fails_gate);
        let near: usize = near.map(|change| change.span.cells).sum();
        let note = format!("{} reached the limit, but by less than the noise.", counted(near, "cell"));
        comparison.notes.extend((near > 0).then_some(note));
    }
    Ok(comparison)
}

impl Comparison {
    /// The whole in a few sentences, with what the noise leaves open.
    pub fn summary(&self) -> String {
        let (Some(overall), Some(resolution)) = (self.overall_percent, self.resolution_percent) else {
            return "No cell has a time in both runs.".into();
        };
        let cells = |changes: &[Change]| changes.iter().map(|change| change.span.cells).sum::<usize>();
        let gate = self
            .gate_resolution_percent
            .map_or(String::new(), |least| format!(", and by {least:.0}% to fail the gate"));
        let mut text = format!(
            "Of {} in both runs, {} slower and {} faster by {}% or more and beyond the noise. The mean time \
             changed by {overall:+.1}%. A typical cell must change by {resolution:.0}% to show by itself{gate}.",
            counted(self.shared_cells, "cell"),
            cells(&self.slower),
            cells(&self.faster),
            self.threshold_percent
        );
        if self.undecided_cells > 0 {
            text += &format!(" {} more changed, but within the noise.", self.undecided_cells);
        }
        if self.new_cells > 0 {
            text += &format!(" The second run adds {}.", counted(self.new_cells, "cell"));
        }
        text
    }

    fn gate(&self, limit_percent: f64) -> Vec<String> {
        let too_slow = self.slower.iter().filter(|change| change.fails_gate);
        let too_slow: usize = too_slow.map(|change| change.span.cells).sum();
        let [lost, faults]: [usize; 2] =
            [&self.lost, &self.faults].map(|events| events.iter().map(|event| event.span.cells).sum());
        let reasons = [
            (too_slow > 0)
                .then(|| format!("{} slower by {limit_percent}% or more", counted(too_slow, "cell"))),
            (too_slow == 0 && !self.slower_repeats.is_empty()).then(|| "some repeats are far slower".into()),
            (lost > 0).then(|| format!("{} lost", counted(lost, "cell"))),
            (faults > 0).then(|| format!("{} went wrong", counted(faults, "cell"))),
            (!self.left_out.is_empty()).then(|| "some results are left out".into()),
            (self.shared_cells == 0).then(|| "no cell has a time in both runs".into()),
        ];
        reasons.into_iter().flatten().collect()
    }
}

fn change_of(found: &ChangedRange, changes: &[CellChange], matched: &Matched) -> Change {
    let pairs: Vec<&Pair> = found.members.iter().map(|&index| changes[index].pair).collect();
    Change {
        span: Span::of(&pairs, matched),
        first_us: found.first_us,
        second_us: found.first_us * found.log_ratio.exp(),
        change_percent: percent(found.log_ratio),
        fails_gate: found.is_over_limit,
    }
}

/// What the first run lacks matters only if it leaves cells of the second with nothing to stand against.
fn left_out(first: &Run, second: Option<&Run>, matched: &Matched, new_cells: usize) -> Vec<String> {
    let runs = [Some(first).filter(|_| second.is_none() || new_cells > 0), second];
    // Sizes that both runs lack leave nothing unjudged.
    let sizes = BTreeSet::from_iter(
        [Some(first), second].into_iter().flatten().flat_map(|run| &run.rows).map(|row| row.cell.bytes),
    );
    let is_measured = |bytes: &Range<u64>| sizes.range(bytes.clone()).next().is_some();
    let missing = runs.into_iter().flatten().flat_map(|run| {
        let absent =
            run.absent_sizes.iter().filter(|it| matched.sizes.overlaps(&it.bytes) && is_measured(&it.bytes));
        run.missing.iter().chain(absent.map(|it| &it.message)).cloned()
    });
    let untimed = outcomes::untimed(matched).into_iter().map(|Event { span, outcome, .. }| {
        format!("{}, {}: {outcome}", span.what, size_range(span.min_bytes, span.max_bytes))
    });
    let added = outcomes::unjudged_hosts(matched);
    let added = (!added.is_empty()).then(|| {
        format!("{}: only in the second run, and the first has no like test to judge by", hosts(&added))
    });
    missing.chain(untimed).chain(added).collect()
}

fn percent(log_ratio: f64) -> f64 {
    (log_ratio.exp_m1() * 1e5).round() / 1e3
}

fn notes(matched: &Matched, changes: &[CellChange]) -> Vec<String> {
    let number = |test: fn(&CellChange) -> bool| changes.iter().filter(|change| test(change)).count();
    let about = |number, remark: &str| (number > 0).then(|| format!("{} {remark}", counted(number, "cell")));
    let notes = [
        about(
            number(|change| change.stated.is_none()),
            "came without an interval, so the noise is taken to be at least what is usual in logs.",
        ),
        about(
            number(|change| change.launch_slack > 0.0),
            &format!(
                "used eager launches on a shared GPU, whose cost differs from process to process. Up to {} us for \
                 each rank, or {} us with NCCL, is put down to that. Use --launch graph to see less.",
                launches::LAUNCH_SLACK_US,
                launches::NCCL_LAUNCH_SLACK_US
            ),
        ),
        about(
            number(|change| change.pair.second.rows[0].cell.backend == Backend::Cpu),
            "ran on the CPU, where other load on the host during one run looks like a real change.",
        ),
        about(
            number(|change| change.pair.second.rows.iter().all(|row| row.wrong.is_none())),
            "had no check of the result in the second run.",
        ),
        about(
            number(|change| change.pair.is_ranked),
            "ran on other hosts than before. Their groups are ranked by time, and the slowest stands against the slowest.",
        ),
        matched
            .disjoint_axes
            .first()
            .map(|_| format!("The runs have no value in common for: {}.", matched.disjoint_axes.join("; "))),
    ];
    notes.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests;
