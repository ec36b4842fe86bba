//! The output of nccl-tests and rccl-tests, read as a run. `docs/logs.md` says what is taken from it.

mod identify;
mod line;
mod rows;
mod scan;
mod table;

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use super::manifest::{StoredDevice, StoredSetting};
use super::{Row, RunInfo, redact_url};
use crate::error::{Error, Result};
use scan::Test;
pub use table::algorithm_name;

/// What a log says.
pub struct Log {
    pub info: RunInfo,
    pub rows: Vec<Row>,
    /// What could not be read.
    pub warnings: Vec<String>,
}

/// `None` if the text has no trace of nccl-tests.
pub fn read(path: &Path, text: &str) -> Result<Option<Log>> {
    let tests = scan::tests(text).map_err(|cause| Error::invalid(path.display(), cause))?;
    if tests.is_empty() {
        return Ok(None);
    }
    let (mut rows, mut warnings, mut first_refusal) = (Vec::new(), Vec::new(), None);
    for test in &tests {
        // One test that failed to start must not cost the others in a job's output.
        match rows::of_test(path, test, &mut warnings) {
            Ok(more) => rows.extend(more),
            Err(refusal) => {
                warnings.push(format!("{refusal}. This test is left out"));
                first_refusal.get_or_insert(refusal);
            }
        }
    }
    if rows.is_empty() {
        return Err(first_refusal.unwrap_or_else(|| Error::invalid(path.display(), "it holds no results")));
    }
    for (row, number) in rows.iter_mut().zip(0..) {
        row.cell.number = number;
    }
    let distinct: HashSet<_> = rows.iter().map(|row| row.cell.axes()).collect();
    if tests.len() > 1 && distinct.len() < rows.len() {
        warnings.push(format!(
            "{}: {} rows are taken as repeats of earlier ones. Tests with different settings need a file \
             each, or NCCL_DEBUG=INFO, which prints the algorithm, protocol and channel limits",
            path.display(),
            rows.len() - distinct.len()
        ));
    }
    Ok(Some(Log { info: describe(&tests), rows, warnings }))
}

fn describe(tests: &[Test]) -> RunInfo {
    let mut info = RunInfo::default();
    let mut known_hosts = HashSet::new();
    let hosts = tests.iter().flat_map(|test| &test.ranks).map(|rank| &rank.host);
    info.hosts = hosts.filter(|host| known_hosts.insert(*host)).cloned().collect();

    let largest = tests.iter().rev().max_by_key(|test| test.ranks.len());
    let device = |rank: &line::Rank| StoredDevice {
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
        value: redact_url(value),
        origin: "NCCL's debug output".into(),
    };
    info.settings = settings.into_iter().map(setting).collect();
    info
}

#[cfg(test)]
mod tests;
