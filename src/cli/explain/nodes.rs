//! What `sweep` and `explain` print of a split run's nodes, and of `--min-busbw`.

use collbench_analysis::nodes::floor::Shortfall;
use collbench_analysis::nodes::{Checkup, Finding};
use collbench_analysis::verdict::{Bandwidth, Figures, slow_without_a_culprit};
use collbench_core::collective::names::counted;
use collbench_core::{Error, Result};
use collbench_run::Run;
use serde_json::json;

use crate::cli::{Verdict, print, tell};

/// A list has this many lines at most. JSON has them all.
const MOST_LINES: usize = 200;

/// `None` if the run has no groups to compare, and lacks nothing.
pub fn suspects(checkup: &Checkup) -> Option<String> {
    let with_sets = |it: &Finding| [vec![it.to_string()], it.set_lines()].concat().join("\n    ");
    let findings = Vec::from_iter(checkup.findings.iter().map(with_sets));
    let (pairs, open) = (&checkup.slowest_pairs, &checkup.not_judged);
    let parts = [
        checkup.headline().map(|headline| format!("{headline}\n{}", lines(&findings))),
        (!pairs.is_empty()).then(|| format!("The slowest pairs:\n{}", lines(pairs))),
        (!open.is_empty()).then(|| format!("Not judged:\n{}", lines(open))),
    ];
    parts.into_iter().flatten().reduce(|all, part| all + &part)
}

/// `None` if there are none.
pub fn faulty_cells(checkup: &Checkup) -> Option<String> {
    let cells = &checkup.faulty_cells;
    (!cells.is_empty()).then(|| format!("{} went wrong:\n{}", counted(cells.len(), "cell"), lines(cells)))
}

/// An empty line says that every node was found good. So it is printed only then, and whatever the list does not
/// account for goes to standard error.
pub(in crate::cli) fn print_bad_hosts(run: &Run, figures: &Figures, as_json: bool) -> Result<Verdict> {
    let checkup = Checkup::of(run);
    if !checkup.has_evidence() && checkup.not_judged.is_empty() {
        return Err(Error::invalid(run.name(), "the run has no groups to compare. Sweep with --split pairs"));
    }
    let slow = slow_without_a_culprit(&Bandwidth::all(run, figures), &checkup);
    let (hosts, is_complete) = (checkup.bad_hosts(), checkup.has_judged_all() && slow.is_empty());
    if as_json {
        print(json!(hosts))?;
    } else if is_complete || !hosts.is_empty() {
        print(hosts.join(","))?;
    }
    let others = checkup.findings.iter().filter(|it| it.bad_node().is_none()).map(ToString::to_string);
    let rest = Vec::from_iter(others.chain(checkup.not_judged.iter().cloned()).chain(slow));
    if !rest.is_empty() {
        let heading =
            if is_complete { "warning: no host is listed for" } else { "not every node could be judged" };
        tell(format_args!("{heading}:\n{}", lines(&rest).trim_end()));
    }
    Ok(if is_complete { Verdict::Sound } else { Verdict::Fault })
}

/// Says on standard error why the gate fails, so that a script's result stays as it is.
pub(in crate::cli) fn enforce(below: &[Shortfall]) -> Verdict {
    if below.is_empty() {
        return Verdict::Sound;
    }
    tell(format_args!("--min-busbw is not met:\n{}", lines(below).trim_end()));
    Verdict::Fault
}

fn lines(items: &[impl std::fmt::Display]) -> String {
    let more = (items.len() > MOST_LINES).then(|| format!("  and {} more\n", items.len() - MOST_LINES));
    items.iter().take(MOST_LINES).map(|item| format!("  {item}\n")).chain(more).collect()
}
