//! The output of nccl-tests and rccl-tests, read as a run. `docs/logs.md` says what is taken from it.
//!
//! `scan` finds the tests in a log, and `json` those in a JSON file. `rows` turns each test into rows, and `folder` joins
//! many files.

mod columns;
mod deaths;
mod folder;
mod groups;
mod identify;
mod json;
mod line;
mod rows;
mod scan;
mod shape;
mod sizes;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};

use collbench_core::collective::distinct;
use collbench_core::{Error, Result};
use rayon::slice::ParallelSliceMut;

use super::manifest::{RankDevice, StoredSetting};
use super::{Axis, Row, RunInfo, redact_setting, redact_text};
pub use folder::read_folder;
pub use groups::separate_hosts;
use scan::LoggedTest;

/// What logs or a table of results say.
#[derive(Default)]
pub struct Contents {
    pub info: RunInfo,
    pub rows: Vec<Row>,
    /// What was assumed.
    pub warnings: Vec<String>,
    /// What should be among the rows and is not.
    pub missing: Vec<String>,
    pub absent_sizes: Vec<AbsentSizes>,
    pub setups: Vec<TestSetup>,
    /// The files of a folder that hold a test.
    pub logs: Vec<PathBuf>,
    /// Of the text that was read.
    pub checksum: u32,
}

/// What one test of some logs ran on and with. The run's own `info` has that of all its tests together.
#[derive(Debug)]
pub struct TestSetup {
    /// Its file and line.
    pub place: String,
    /// The numbers of its cells.
    pub cells: Range<u32>,
    pub gpu_models: BTreeSet<String>,
    pub network: Option<String>,
    pub settings: BTreeMap<String, String>,
}

/// The sizes that a test announced before its first row, or those after its last if it announced none and has no footer.
#[derive(Debug)]
pub struct AbsentSizes {
    pub bytes: Range<u64>,
    pub message: String,
}

/// The tests of some files, and the rows that they gave.
#[derive(Default)]
struct Logs {
    tests: Vec<LoggedTest>,
    /// The indices of the rows of tests that died before they printed a data type.
    untyped_rows: Vec<usize>,
    contents: Contents,
}

/// `None` if the text has no trace of nccl-tests.
pub fn read(path: &Path, text: &str) -> Result<Option<Contents>> {
    Ok(Logs::of_file(path, text)?.map(|logs| logs.finish(path)))
}

/// What an empty log means.
pub fn died_silently(path: &Path) -> String {
    format!("{}: it is empty, as if its job died before it printed anything", path.display())
}

impl TestSetup {
    fn of(path: &Path, test: &LoggedTest, cells: Range<u32>) -> Self {
        let models = test.ranks.iter().map(|rank| &rank.model).filter(|model| !model.is_empty());
        Self {
            place: format!("{}, line {}", path.display(), test.first_line),
            cells,
            gpu_models: models.cloned().collect(),
            network: test.network.clone(),
            settings: test
                .settings
                .iter()
                .map(|(name, value)| (name.clone(), redact_setting(name, value)))
                .collect(),
        }
    }
}

impl Logs {
    fn of_file(path: &Path, text: &str) -> Result<Option<Self>> {
        let tests = json::tests(text).unwrap_or_else(|| scan::tests(text));
        let mut tests = tests.map_err(|cause| Error::invalid(path.display(), cause))?;
        if tests.is_empty() {
            return Ok(None);
        }
        join_mixed_lines(&mut tests);
        let (mut contents, mut refusals) = (Contents::default(), Vec::new());
        let mut untyped_rows = Vec::new();
        for test in &mut tests {
            let first_row = contents.rows.len();
            // One test that cannot be read must not cost the others in a job's output.
            if let Err(refusal) = rows::add_test(path, test, &mut contents) {
                contents.missing.push(format!("{refusal}. This test is left out"));
                refusals.push(refusal);
            }
            contents.setups.push(TestSetup::of(path, test, first_row as u32..contents.rows.len() as u32));
            if std::mem::take(&mut test.rows).is_empty() {
                untyped_rows.extend(first_row..contents.rows.len());
            }
        }
        if refusals.len() == tests.len() {
            return Err(refusals.swap_remove(0));
        }
        contents.warnings.dedup();
        // These quote the log, and reach pages that people pass on.
        let notes = contents.rows.iter_mut().map(|row| &mut row.note).filter(|note| !note.is_empty());
        notes.chain(&mut contents.missing).for_each(|text| *text = redact_text(text));
        Ok(Some(Self { tests, untyped_rows, contents }))
    }

    fn append(&mut self, Self { tests, untyped_rows, contents }: Self) {
        self.untyped_rows.extend(untyped_rows.iter().map(|index| self.contents.rows.len() + index));
        let shift = |number: u32| self.contents.rows.len() as u32 + number;
        let shifted =
            |setup: TestSetup| TestSetup { cells: shift(setup.cells.start)..shift(setup.cells.end), ..setup };
        self.contents.setups.extend(contents.setups.into_iter().map(shifted));
        self.tests.extend(tests);
        self.contents.rows.extend(contents.rows);
        self.contents.warnings.extend(contents.warnings);
        self.contents.missing.extend(contents.missing);
        self.contents.absent_sizes.extend(contents.absent_sizes);
    }

    /// Adds what shows only among all tests.
    fn finish(self, path: &Path) -> Contents {
        let (mut log, path) = (Contents { info: describe(&self.tests), ..self.contents }, path.display());
        for (row, number) in log.rows.iter_mut().zip(0..) {
            row.cell.number = number;
        }
        complete_dead_tests(&mut log.rows, &self.untyped_rows);
        separate_hosts(&mut log.rows);
        let repeats = repeats(&log.rows);
        if let Some(processes) = ran_alone(&log.rows) {
            let message = format!(
                "{path}: {processes} processes each ran alone, as rank 0 of 1, so nothing was sent. To form one job, \
                 they need a test built with MPI=1, and a launcher of the same MPI, such as `srun --mpi=pmix`"
            );
            log.missing.insert(0, message);
        } else if self.tests.len() > 1 && repeats > 0 {
            log.warnings.push(format!(
                "{path}: {repeats} rows are taken as repeats of earlier ones. Tests with different settings need a \
                 run each, or NCCL_DEBUG=INFO, which prints the algorithm, protocol and channel limits"
            ));
        }
        log
    }
}

/// Processes that ran alone mix their lines, and each line that comes twice looks like the start of a test.
fn join_mixed_lines(tests: &mut Vec<LoggedTest>) {
    let has_timed = tests.iter().any(|test| !test.rows.is_empty());
    let is_alone = |test: &LoggedTest| test.ranks.len() <= 1 && test.ranks.iter().all(|it| it.rank == 0);
    if has_timed && tests.iter().all(is_alone) && tests.iter().flat_map(|test| &test.ranks).count() > 1 {
        let mut program = None;
        for test in tests.iter_mut() {
            program = test.program.take().or(program);
            test.program.clone_from(&program);
        }
        tests.retain(|test| !test.rows.is_empty() || test.failure.is_some());
    }
}

/// A script starts all its tests alike. So where every other test of a collective has the same type, operation and root,
/// a dead one has those and not the defaults.
fn complete_dead_tests(rows: &mut [Row], untyped_rows: &[usize]) {
    let timed = rows.iter().filter(|row| row.timing.is_some() && !untyped_rows.is_empty());
    let kinds =
        BTreeSet::from_iter(timed.map(|Row { cell, .. }| (cell.collective, cell.dtype, cell.op, cell.root)));
    for &index in untyped_rows {
        let cell = &mut rows[index].cell;
        if let [&(_, dtype, op, root)] = Vec::from_iter(kinds.iter().filter(|it| it.0 == cell.collective))[..]
        {
            let count = cell.bytes / dtype.bytes() / cell.collective.most_blocks(cell.ranks);
            (cell.dtype, cell.op, cell.root, cell.count) = (dtype, op, root, count);
        }
    }
}

/// The timed rows that have the axes of an earlier one.
fn repeats(rows: &[Row]) -> usize {
    let mut timed = Vec::from_iter(rows.iter().filter(|row| row.timing.is_some()).map(|row| &row.cell));
    timed.par_sort_by(|a, b| a.group.cmp(&b.group).then_with(|| a.cmp_axes(b)));
    timed.windows(2).filter(|two| two[0].cmp_axes(two[1]).is_eq()).count()
}

/// How many processes ran the same test with one rank each, if several did.
fn ran_alone(rows: &[Row]) -> Option<usize> {
    let mut processes = HashMap::<_, usize>::new();
    // The smallest sizes may be rounded to the same.
    for row in rows.iter().filter(|row| row.cell.ranks == 1 && row.timing.is_some()) {
        *processes.entry(row.cell.only(|axis| axis != Axis::Group)).or_default() += 1;
    }
    let (_, count) = processes.into_iter().max_by_key(|(cell, count)| (cell.bytes, *count))?;
    (count > 1).then_some(count)
}

fn describe(tests: &[LoggedTest]) -> RunInfo {
    let mut info = RunInfo::default();
    // For each host: its number, and the most of its ranks that a test lists, that test's size and its index.
    let mut hosts = HashMap::<&str, (u32, (usize, usize), usize)>::new();
    for (index, test) in tests.iter().enumerate() {
        let mut listed = HashMap::<&str, usize>::new();
        test.ranks.iter().for_each(|rank| *listed.entry(&rank.host).or_default() += 1);
        for host in distinct(test.ranks.iter().map(|rank| rank.host.as_str())) {
            let (node, size) = (hosts.len() as u32, (listed[host], test.ranks.len()));
            let known = hosts.entry(host).or_insert((node, size, index));
            if known.0 == node {
                info.hosts.push(host.to_owned());
            } else if size > known.1 {
                *known = (known.0, size, index);
            }
        }
    }
    for (index, test) in tests.iter().enumerate() {
        let device = |rank: &line::RankLine| {
            let (node, _, chosen) = hosts[rank.host.as_str()];
            (chosen == index).then(|| RankDevice {
                rank: rank.rank,
                node,
                host: rank.host.clone(),
                name: rank.model.clone(),
                ordinal: Some(rank.ordinal),
                nic: None,
            })
        };
        info.devices.extend(test.ranks.iter().filter_map(device));
    }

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
