//! Which runs the page compares.

use std::collections::BTreeSet;

use collbench_core::Result;
use collbench_run::Run;

use crate::compare::{Comparison, compare};

pub struct Differences {
    pub heading: String,
    /// The error says why there is none.
    pub comparison: Result<Comparison>,
}

impl Differences {
    /// Each later run against the first, or the NCCL versions of a single run.
    pub fn all(runs: &[Run], names: &[String]) -> Vec<Self> {
        match runs {
            [run] => Vec::from_iter(Self::of_versions(run)),
            _ => Vec::from_iter((1..runs.len()).map(|later| Self {
                heading: format!("From {} to {}", names[0], names[later]),
                comparison: compare(&runs[0], Some(&runs[later]), &Default::default()),
            })),
        }
    }

    fn of_versions(run: &Run) -> Option<Self> {
        let versions = BTreeSet::from_iter(run.rows.iter().filter_map(|row| row.cell.nccl_version.as_ref()));
        let comparison = (versions.len() > 1).then(|| compare(run, None, &Default::default()))?;
        let heading = match comparison.as_ref().ok().and_then(|it| it.versions.as_ref()) {
            Some([first, second]) => format!("From {first} to {second}"),
            None => "Between NCCL's versions".into(),
        };
        Some(Self { heading, comparison })
    }
}
