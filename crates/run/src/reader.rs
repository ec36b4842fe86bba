//! Opens whatever a command takes as a RUN: a run folder, ended or killed, a bare `results.csv`, a log, a folder of logs,
//! or the steps that were recorded in a job.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use collbench_core::{Error, Result, table};
use collbench_files::{read_data, read_text_up_to};

use super::Axis;
use super::events::{EventFile, Operations};
use super::log::{self, AbsentSizes, Contents, TestSetup};
use super::recording::Recording;
use super::{CLOCKS_FILE, EVENTS_FILE, MANIFEST_FILE, METRICS_FILE, RESULTS_FILE, STEPS_FILE, TUNED_FOLDER};
use super::{Cell, Row, RunInfo, StepTotal, clocks, results, steps};

/// Those of a sweep with the most cells.
const MAX_METRICS_BYTES: u64 = 4 << 30;

const DATA_FILES: [&str; 6] =
    [MANIFEST_FILE, RESULTS_FILE, STEPS_FILE, EVENTS_FILE, CLOCKS_FILE, METRICS_FILE];

/// A stored run. Its rows are in memory; its steps are read on demand.
#[derive(Debug)]
pub struct Run {
    path: PathBuf,
    is_folder: bool,
    recording: Option<Arc<Recording>>,
    /// The files of a folder of logs that hold a test, or those of a recording.
    logs: Vec<PathBuf>,
    /// Logs and tables have an id made from their contents, and only what they tell. The `devices` of logs are those of
    /// every host, from the test that lists the most of its GPUs, so ranks may repeat.
    pub info: RunInfo,
    /// Several may have the same axes, as when a log repeats a test.
    pub rows: Vec<Row>,
    /// What was assumed in reading it, and then all of `absent_sizes` and `missing`.
    pub warnings: Vec<String>,
    /// A sentence for each result that should be among the rows and is not, such as a line that could not be read or
    /// the cells that a killed sweep never reached. Each of them fails a gate.
    pub missing: Vec<String>,
    /// The first or last rows that logs lack, as published ones often do. They fail only a gate that would have judged them.
    pub absent_sizes: Vec<AbsentSizes>,
    /// Of each test, if it is read from logs.
    pub setups: Vec<TestSetup>,
}

impl Run {
    /// Opens a run folder, a bare `results.csv`, the output of nccl-tests or rccl-tests, or a folder of such output.
    pub fn open(path: &Path) -> Result<Self> {
        if !path.is_dir() {
            return Self::open_file(path);
        }
        let (manifest, results) = (path.join(MANIFEST_FILE), path.join(RESULTS_FILE));
        if !manifest.exists() || !results.exists() {
            if let Some((recording, contents)) = Recording::open(path)? {
                return Ok(Self { recording: Some(recording.into()), ..Self::new(path, true, contents) });
            }
            match log::read_folder(path)? {
                Some(logs) if !logs.rows.is_empty() || !results.exists() => {
                    return Ok(Self::without_manifest(path, "logs", logs));
                }
                _ if results.exists() => return Self::open_file(&results),
                // Reading it says what it lacks.
                _ if manifest.exists() => {}
                _ => {
                    let cause = format!(
                        "it is not a run folder: it has neither {MANIFEST_FILE} nor {RESULTS_FILE}, and no log of \
                         nccl-tests"
                    );
                    return Err(Error::invalid(path.display(), cause));
                }
            }
        }
        let info = RunInfo::read(&manifest)?;
        let table = read_table(&results, &read_text_up_to(&results, info.max_results_bytes())?)?;
        let mut log = Contents { info, ..table };
        log.missing.extend(unreached(path, &log).map(|cause| format!("{}: {cause}", path.display())));
        Ok(Self::new(path, true, log))
    }

    fn open_file(path: &Path) -> Result<Self> {
        let text = read_data(path)?;
        let (kind, log) = if table::has_header(&text, &results::KEY_COLUMNS) {
            let mut table = read_table(path, &text)?;
            // Tables that were joined number their groups alike.
            log::separate_hosts(&mut table.rows);
            ("csv", table)
        } else if text.trim().is_empty() {
            ("log", Contents { missing: vec![log::died_silently(path)], ..Contents::default() })
        } else {
            let cause = format!(
                "it is neither a table with the columns {}, nor what nccl-tests prints",
                results::KEY_COLUMNS.join(", ")
            );
            ("log", log::read(path, &text)?.ok_or_else(|| Error::invalid(path.display(), cause))?)
        };
        if log.rows.is_empty() && log.missing.is_empty() {
            return Err(Error::invalid(path.display(), "it holds no rows of results"));
        }
        Ok(Self::without_manifest(path, kind, Contents { checksum: crc32fast::hash(text.as_bytes()), ..log }))
    }

    fn without_manifest(path: &Path, kind: &str, mut log: Contents) -> Self {
        let Contents { info, rows, checksum, .. } = &mut log;
        info.id = format!("{kind}-{checksum:08x}");
        info.cells = rows.len() as u32;
        info.shared_gpu = rows.iter().any(|row| row.shared_gpu);
        info.virtual_nodes = rows.iter().any(|row| row.virtual_nodes);
        Self::new(path, false, log)
    }

    fn new(path: &Path, is_folder: bool, contents: Contents) -> Self {
        let Contents { info, rows, mut warnings, missing, absent_sizes, setups, logs, .. } = contents;
        warnings.extend(absent_sizes.iter().map(|it| &it.message).chain(&missing).cloned());
        Self {
            path: path.to_owned(),
            is_folder,
            recording: None,
            logs,
            info,
            rows,
            warnings,
            missing,
            absent_sizes,
            setups,
        }
    }

    /// All that fails a gate on every size: `missing` and `absent_sizes`.
    pub fn left_out(&self) -> impl Iterator<Item = &String> {
        self.missing.iter().chain(self.absent_sizes.iter().map(|it| &it.message))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The path as it was given.
    pub fn name(&self) -> String {
        self.path.display().to_string()
    }

    /// Whether it is a run folder, which has more than the rows. A folder of logs is none.
    pub fn is_folder(&self) -> bool {
        self.is_folder
    }

    /// Whether it holds the calls of a job, which ran among that job's computation.
    pub fn is_recording(&self) -> bool {
        self.recording.is_some()
    }

    /// Whether its sweep was killed, or is still running.
    pub fn is_unfinished(&self) -> bool {
        self.is_folder && !self.is_recording() && !self.path.join(METRICS_FILE).exists()
    }

    /// Whether writing to `path` would destroy a part of this run.
    pub fn owns(&self, path: &Path) -> bool {
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let own = DATA_FILES.map(|name| self.path.join(name));
        let mut own = own.iter().chain(&self.logs).chain([&self.path]);
        identity(path).is_some_and(|file| own.any(|own| identity(own) == Some(file)))
    }

    /// Whether `path` is one of the files in which any run folder keeps its measurements.
    pub fn is_data_file(path: &Path) -> bool {
        let path = path.canonicalize().unwrap_or_default();
        DATA_FILES.iter().any(|name| path.ends_with(name)) && path.with_file_name(MANIFEST_FILE).exists()
    }

    /// Hands each line of `steps.csv` to `visit`.
    pub fn for_each_step_total(&self, visit: impl FnMut(StepTotal)) -> Result<()> {
        match &self.recording {
            Some(recording) => recording.for_each_step_total(visit),
            None => steps::read(&self.step_file(STEPS_FILE)?, visit),
        }
    }

    /// By cell, the most by which the steps of two ranks may be off against each other.
    pub fn clock_errors_ns(&self) -> Result<std::collections::HashMap<u32, u64>> {
        self.recording
            .as_ref()
            .map_or_else(|| clocks::read_errors_ns(&self.path), |it| Ok(it.clock_errors_ns()))
    }

    /// The step by which the clocks of its GPUs moved, if that is known.
    pub fn clock_tick_ns(&self) -> Result<Option<u64>> {
        self.recording.as_ref().map_or_else(|| clocks::read_tick_ns(&self.path), |it| Ok(it.clock_tick_ns()))
    }

    /// The traced operations, in the order in which they were recorded.
    pub fn operations(&self) -> Result<Operations> {
        match &self.recording {
            Some(recording) => Ok(recording.clone().operations()),
            None => Ok(Box::new(EventFile::open(&self.step_file(EVENTS_FILE)?)?)),
        }
    }

    /// The text of `metrics.prom`. `None` for a bare file, and for a sweep that has not ended.
    pub fn final_metrics(&self) -> Result<Option<String>> {
        if !self.is_folder {
            return Ok(None);
        }
        let path = self.path.join(METRICS_FILE);
        path.exists().then(|| read_text_up_to(&path, MAX_METRICS_BYTES)).transpose()
    }

    fn step_file(&self, name: &str) -> Result<PathBuf> {
        if !self.is_folder {
            return Err(Error::invalid(
                self.name(),
                "a log or a bare results file has no steps. Only a run folder does",
            ));
        }
        Ok(self.path.join(name))
    }
}

/// A table of results, without a last line that a cut may have changed.
fn read_table(path: &Path, text: &str) -> Result<Contents> {
    let (mut log, mut whole) = (Contents::default(), text);
    if let Some(last) = table::unended_line(text, &results::KEY_COLUMNS) {
        let doubt =
            format!("{}, line {}: the last line has no line end and may be cut", path.display(), last.number);
        // A word that is cut is refused, and a number that keeps a part of its fraction hardly changes.
        let may_have_changed =
            last.end.is_none_or(|table::LastField { column, value, length_above }| match column.as_str() {
                "hosts" => value.len() < length_above,
                "time_us" => !value.trim_end_matches(['.', ',']).contains(['.', ',']) || value.len() < 4,
                column => Cell::AXES.contains(&column) && !value.contains(char::is_alphabetic),
            });
        if may_have_changed {
            log.missing.push(format!("{doubt}, so it is left out. If it is whole, end it"));
            whole = &text[..last.offset];
        } else {
            log.warnings.push(doubt);
        }
    }
    log.rows = results::read(path, whole, &mut log.warnings)?;
    Ok(log)
}

/// What a folder's sweep planned and has no row for.
fn unreached(folder: &Path, Contents { info, rows, .. }: &Contents) -> Option<String> {
    let ran = HashSet::<u32>::from_iter(rows.iter().map(|row| row.cell.number)).len();
    if info.plan.is_search() {
        // A search measures only a part of its grid.
        let has_ended = [METRICS_FILE, TUNED_FOLDER].iter().all(|name| folder.join(name).exists());
        return (!has_ended).then(|| format!("its search stopped after {ran} cells"));
    }
    let absent = |axis: Axis| {
        let present = HashSet::<String>::from_iter(rows.iter().map(|row| row.cell.value(axis)));
        let absent = Vec::from_iter(info.plan.grid.values(axis).filter(|it| !present.contains(it)));
        let flag = axis.flag().filter(|_| !absent.is_empty());
        flag.map_or(String::new(), |flag| format!(", and none of --{} {}", flag.name, absent.join(",")))
    };
    (ran < info.cells as usize).then(|| {
        format!(
            "only {ran} of {} planned cells ran{}{}",
            info.cells,
            absent(Axis::Split),
            absent(Axis::Collective)
        )
    })
}

#[cfg(any(test, feature = "samples"))]
impl Run {
    /// A run that is in no file.
    pub fn of_rows(rows: Vec<Row>) -> Self {
        Self::new(Path::new("made-up"), false, Contents { rows, ..Contents::default() })
    }
}
