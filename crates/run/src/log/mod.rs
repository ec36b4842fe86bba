//! The output of nccl-tests and rccl-tests, read as a run. `docs/logs.md` says what is taken from it.

mod columns;
mod deaths;
mod groups;
mod identify;
mod line;
mod rows;
mod scan;
mod sizes;

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use collbench_core::collective::distinct;
use collbench_core::{Error, Result};

use super::manifest::{RankDevice, StoredSetting};
use super::{Row, RunInfo, redact_text};
pub use groups::separate_hosts;
use scan::LoggedTest;

/// What a log or a table of results says.
#[derive(Default)]
pub struct Contents {
    pub info: RunInfo,
    pub rows: Vec<Row>,
    /// What was assumed.
    pub warnings: Vec<String>,
    /// What should be among the rows and is not.
    pub missing: Vec<String>,
}

/// `None` if the text has no trace of nccl-tests.
pub fn read(path: &Path, text: &str) -> Result<Option<Contents>> {
    let tests = scan::tests(text).map_err(|cause| Error::invalid(path.display(), cause))?;
    if tests.is_empty() {
        return Ok(None);
    }
    let (mut log, mut refusals) = (Contents { info: describe(&tests), ..Contents::default() }, Vec::new());
    for test in &tests {
        // One test that cannot be read must not cost the others in a job's output.
        if let Err(refusal) = rows::add_test(path, test, &mut log) {
            log.missing.push(format!("{refusal}. This test is left out"));
            refusals.push(refusal);
        }
    }
    if refusals.len() == tests.len() {
        return Err(refusals.swap_remove(0));
    }
    for (row, number) in log.rows.iter_mut().zip(0..) {
        row.cell.number = number;
    }
    separate_hosts(&mut log.rows);
    // These quote the log, and reach pages that people pass on.
    let notes = log.rows.iter_mut().map(|row| &mut row.note);
    notes.chain(&mut log.missing).for_each(|text| *text = redact_text(text));
    let timed = Vec::from_iter(log.rows.iter().filter(|row| row.timing.is_some()).map(|row| row.cell.axes()));
    let repeats = timed.len() - HashSet::<_>::from_iter(&timed).len();
    if tests.len() > 1 && repeats > 0 {
        log.warnings.push(format!(
            "{}: {repeats} rows are taken as repeats of earlier ones. Tests with different settings need a file \
             each, or NCCL_DEBUG=INFO, which prints the algorithm, protocol and channel limits",
            path.display()
        ));
    }
    Ok(Some(log))
}

fn describe(tests: &[LoggedTest]) -> RunInfo {
    let hosts = distinct(tests.iter().flat_map(|test| &test.ranks).map(|rank| rank.host.clone()));
    let mut info = RunInfo { hosts, ..RunInfo::default() };

    let largest = tests.iter().rev().max_by_key(|test| test.ranks.len());
    let device = |rank: &line::RankLine| RankDevice {
        rank: rank.rank,
        node: info.hosts.iter().position(|host| *host == rank.host).unwrap_or_default() as u32,
        host: rank.host.clone(),
        name: rank.model.clone(),
        ordinal: Some(rank.ordinal),
        nic: None,
    };
    info.devices = largest.iter().flat_map(|test| &test.ranks).map(device).collect();

    let versions: BTreeSet<_> = tests.iter().flat_map(|test| &test.versions).collect();
    for (name, version) in versions {
        let listed = info.versions.entry((*name).to_owned()).or_default();
        *listed = if listed.is_empty() { version.clone() } else { format!("{listed}, {version}") };
    }
    let settings: BTreeSet<_> = tests.iter().flat_map(|test| &test.settings).collect();
    let setting = |(name, value): (&String, &String)| StoredSetting {
        name: name.clone(),
        value: value.clone(),
        origin: "NCCL's debug output".into(),
    };
    info.settings = settings.into_iter().map(setting).collect();
    info.redacted()
}

#[cfg(test)]
mod tests;
