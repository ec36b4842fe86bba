//! What `sweep` and `explain` print of a split run's nodes, and of `--min-busbw`.

use crate::analysis::nodes::Checkup;
use crate::analysis::nodes::floor::Shortfall;
use crate::cli::{Verdict, tell};

/// A list has this many lines at most. JSON has them all.
const MOST_LINES: usize = 50;

/// `None` if the run has no groups to compare.
pub fn suspects(checkup: &Checkup) -> Option<String> {
    Some(format!("{}\n{}", checkup.headline()?, lines(&checkup.findings)))
}

/// Says on standard error which groups are below their floor, so that a script's result stays as it is.
pub(in crate::cli) fn enforce(below: &[Shortfall]) -> Verdict {
    if below.is_empty() {
        return Verdict::Sound;
    }
    tell(format_args!("below --min-busbw:\n{}", lines(below).trim_end()));
    Verdict::Fault
}

fn lines(items: &[impl std::fmt::Display]) -> String {
    let more = (items.len() > MOST_LINES).then(|| format!("  and {} more\n", items.len() - MOST_LINES));
    items.iter().take(MOST_LINES).map(|item| format!("  {item}\n")).chain(more).collect()
}
