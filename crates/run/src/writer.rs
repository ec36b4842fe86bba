//! Writes a run folder as the sweep goes, so that a killed sweep keeps what it measured.

mod backup;
mod replace;
mod resume;
mod room;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use collbench_core::event::Trace;
use collbench_core::{Error, Result};
use collbench_files::save_with;
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::budget::EventBudget;
use super::{CLOCKS_FILE, EVENTS_FILE, MANIFEST_FILE, METRICS_FILE, RESULTS_FILE, STEPS_FILE};
use super::{Journal, Row, RunInfo, clocks, events, results, steps, write_failure};

pub use backup::{Backup, BackupSource, BackupUpdate};

/// A write survives the process at once. Making it survive the host takes longer than a small cell, so it
/// is done only this often.
const SYNC_PERIOD: Duration = Duration::from_secs(2);

/// A cell's row, and the steps of each of its traced operations, on all ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measured {
    pub row: Row,
    pub traces: Vec<Trace>,
    /// Only some cells are also timed untraced.
    pub tracing_cost: Option<TracingCost>,
}

/// A cell's operation with and without tracing, and what all such cells of its engine come to so far.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TracingCost {
    pub traced: Duration,
    pub untraced: Duration,
    pub cells: u32,
    /// The median of the extra time as a fraction, between the ends of its 95% interval.
    pub estimates: Option<[f64; 3]>,
}

/// A run folder being written. Dropped before its first row, it removes what it made, so that the same
/// command can be given again. After a crash it does not, so that the crash is remembered.
#[derive(Debug)]
pub struct RunWriter {
    dir: PathBuf,
    info: RunInfo,
    manifest: NewFile,
    results: NewFile,
    steps: NewFile,
    events: NewFile,
    /// Made when there is a line for it.
    clocks: Option<NewFile>,
    journal: Arc<Journal>,
    /// Whether it was resumed with nothing left to do.
    was_complete: bool,
    was_killed: bool,
    unmeasured: BTreeSet<u32>,
    /// By cell, what waits to take the place of an old row, and when it is to be written.
    replacements: BTreeMap<u32, Encoded>,
    next_replacing: Instant,
    budget: EventBudget,
    steps_traced: u64,
    steps_kept: u64,
    synced: Instant,
    /// Last, so that it is dropped after the files.
    _made: NewFolders,
}

/// What cells add to each file.
#[derive(Debug, Default)]
struct Encoded {
    rows: Vec<u8>,
    totals: Vec<u8>,
    frames: Vec<u8>,
    corrections: Vec<u8>,
}

impl RunWriter {
    /// Claims `dir`, which must not hold a run, and writes `run.json` and the headers. The run gets its id here.
    pub fn create(dir: &Path, info: RunInfo) -> Result<Self> {
        let made = NewFolders::create(dir)?;
        let info = info.starting_now();
        room::check(dir, info.cells)?;
        let mut header = Vec::new();
        results::write_header(
            &mut header,
            info.plan.flags.overlap.is_some(),
            !info.plan.grid.split.is_empty(),
        )?;
        Ok(Self {
            // Of two sweeps that race for a folder, only one can create this first file.
            manifest: NewFile::create(dir, MANIFEST_FILE, &json(&info)?)?,
            results: NewFile::create(dir, RESULTS_FILE, &header)?.locked()?,
            steps: NewFile::create(dir, STEPS_FILE, steps::HEADER.as_bytes())?,
            events: NewFile::create(dir, EVENTS_FILE, events::HEADER)?,
            clocks: None,
            journal: Arc::new(Journal::create(dir)?),
            was_complete: false,
            was_killed: false,
            unmeasured: BTreeSet::new(),
            replacements: BTreeMap::new(),
            next_replacing: Instant::now(),
            dir: dir.to_owned(),
            budget: EventBudget::new(info.cells),
            info,
            steps_traced: 0,
            steps_kept: 0,
            synced: Instant::now(),
            _made: made,
        })
    }

    /// Stores the candidates of one size, and gives each traced row its `trace_id`.
    pub fn record(&mut self, candidates: &mut [Measured]) -> Result<()> {
        self.check_still_ours()?;
        let mut encoded = Encoded::default();
        candidates.iter_mut().try_for_each(|measured| self.encode(measured, &mut encoded))?;
        // Rows go last, so that whoever sees a row finds its steps.
        self.events.append(&encoded.frames)?;
        self.steps.append(&encoded.totals)?;
        self.clocks.iter_mut().try_for_each(|clocks| clocks.append(&encoded.corrections))?;
        self.results.append(&encoded.rows)?;
        self.keep();
        if self.synced.elapsed() >= SYNC_PERIOD {
            self.sync()?;
            self.synced = Instant::now();
        }
        Ok(())
    }

    /// Also spends the cell's share of the budget, and makes `clocks.csv` if this is its first line.
    fn encode(&mut self, Measured { row, traces, .. }: &mut Measured, out: &mut Encoded) -> Result<()> {
        let cell = row.cell.number;
        let operations = self.budget.keep(cell, traces);
        row.trace_id = operations.first().map(|first| self.info.trace_id(cell, first.index, 0));
        for operation in &operations {
            events::write(&mut out.frames, operation)?;
            self.steps_kept += operation.trace.steps();
        }
        self.steps_traced += traces.iter().map(Trace::steps).sum::<u64>();
        steps::write(&mut out.totals, &steps::summarise(&row.cell, traces))?;
        clocks::write(&mut out.corrections, cell, traces)?;
        if self.clocks.is_none() && !out.corrections.is_empty() {
            self.clocks = Some(NewFile::create(&self.dir, CLOCKS_FILE, clocks::HEADER.as_bytes())?);
        }
        results::write_row(&mut out.rows, row)
    }

    /// Writes `metrics.prom`, which marks the run as ended, and waits for the disk.
    pub fn write_metrics(&self, text: impl Read) -> Result<()> {
        if !self.manifest.keep {
            // There is no row, so the other files are about to go.
            return Ok(());
        }
        self.check_still_ours()?;
        self.sync()?;
        // A text-file collector may read the folder at any moment, and must not see half a file.
        replace(&self.dir.join(METRICS_FILE), text)
    }

    /// Whoever measures notes there which cell is at work.
    pub fn journal(&self) -> Arc<Journal> {
        self.journal.clone()
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn info(&self) -> &RunInfo {
        &self.info
    }

    /// The steps recorded so far, all of which count in `steps.csv`.
    pub fn steps_traced(&self) -> u64 {
        self.steps_traced
    }

    /// How many of those the budget kept out of `events.bin`.
    pub fn steps_left_out(&self) -> u64 {
        self.steps_traced - self.steps_kept
    }

    /// A sweep that was frozen may wake to find that its run has been resumed without it.
    fn check_still_ours(&self) -> Result<()> {
        match is_replaced(&self.results.file, &self.results.path) {
            true => Err(Error::failed(self.dir.display(), "another sweep has taken the run over")),
            false => Ok(()),
        }
    }

    fn keep(&mut self) {
        let always = [&mut self.manifest, &mut self.results, &mut self.steps, &mut self.events];
        always.into_iter().chain(&mut self.clocks).for_each(|file| file.keep = true);
    }

    fn sync(&self) -> Result<()> {
        [&self.manifest, &self.events, &self.steps]
            .into_iter()
            .chain(&self.clocks)
            .chain([&self.results])
            .try_for_each(|new| new.file.sync_data().map_err(|cause| new.failure(cause)))
    }
}

impl Drop for RunWriter {
    fn drop(&mut self) {
        if self.journal.names_a_cell() {
            self.keep();
        }
    }
}

fn json(info: &RunInfo) -> Result<Vec<u8>> {
    let text = serde_json::to_string_pretty(info).map_err(|cause| Error::failed(MANIFEST_FILE, cause))?;
    Ok((text + "\n").into_bytes())
}

/// Replaces a file so that a reader, or a crash, finds either the old one or the new one.
fn replace(path: &Path, mut text: impl Read) -> Result<()> {
    save_with(path, |file| std::io::copy(&mut text, file).map(drop))
        .map_err(|cause| write_failure(path, cause))
}

/// Whether another file now has the path at which `file` was opened.
fn is_replaced(file: &File, path: &Path) -> bool {
    file.metadata().ok().zip(path.metadata().ok()).is_some_and(|(own, now)| own.ino() != now.ino())
}

/// A file that did not exist before, and is removed again unless `keep` is set.
#[derive(Debug)]
struct NewFile {
    path: PathBuf,
    file: File,
    length: u64,
    keep: bool,
}

impl NewFile {
    fn create(dir: &Path, name: &str, start: &[u8]) -> Result<Self> {
        let path = dir.join(name);
        let file = File::options().append(true).create_new(true).open(&path).map_err(|cause| {
            if cause.kind() == ErrorKind::AlreadyExists {
                Error::invalid(
                    dir.display(),
                    format!(
                        "it already holds a run ({name}). Choose another --out, or complete it with --resume"
                    ),
                )
            } else {
                Error::invalid(path.display(), cause)
            }
        })?;
        let mut new = Self { path, file, length: 0, keep: false };
        new.append(start)?;
        Ok(new)
    }

    /// Keeps other sweeps out for as long as this process has it open. Some network file systems have no locks.
    fn locked(self) -> Result<Self> {
        if !self.try_lock() {
            return Err(Error::invalid(self.path.display(), "another sweep is writing it"));
        }
        Ok(self)
    }

    fn try_lock(&self) -> bool {
        flock(&self.file, FlockOperation::NonBlockingLockExclusive) != Err(Errno::WOULDBLOCK)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        if let Err(cause) = self.file.write_all(bytes) {
            // On a full disk, half a line would make the earlier ones unreadable. The write's error is
            // the one to report, whether or not this works.
            let _ = self.file.set_len(self.length);
            return Err(self.failure(cause));
        }
        self.length += bytes.len() as u64;
        Ok(())
    }

    fn failure(&self, cause: std::io::Error) -> Error {
        write_failure(&self.path, cause)
    }
}

impl Drop for NewFile {
    fn drop(&mut self) {
        if !self.keep && !is_replaced(&self.file, &self.path) {
            // If this fails, the next sweep is told that the folder is taken.
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

/// Folders that did not exist before, deepest first. Those that end up empty are removed again.
#[derive(Debug)]
struct NewFolders(Vec<PathBuf>);

impl NewFolders {
    fn create(dir: &Path) -> Result<Self> {
        if dir.as_os_str().is_empty() {
            return Err(Error::invalid("--out", "it is empty"));
        }
        let new = Self(dir.ancestors().take_while(|folder| !folder.exists()).map(Path::to_owned).collect());
        std::fs::create_dir_all(dir)
            .map_err(|cause| Error::invalid(dir.display(), format!("cannot make the run folder: {cause}")))?;
        Ok(new)
    }
}

impl Drop for NewFolders {
    fn drop(&mut self) {
        for folder in &self.0 {
            // It fails, as it should, on a folder that holds anything.
            let _ = std::fs::remove_dir(folder);
        }
    }
}
