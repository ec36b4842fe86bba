//! Reads a run folder, whether its sweep ended or was killed.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::events::Operations;
use super::{EVENTS_FILE, MANIFEST_FILE, METRICS_FILE, RESULTS_FILE, STEPS_FILE};
use super::{Row, RunInfo, StepTotal, results, steps};
use crate::error::{Error, Result};

/// A stored run. Its rows are in memory; its steps are read on demand.
#[derive(Debug)]
pub struct Run {
    path: PathBuf,
    is_folder: bool,
    /// A bare `results.csv` has only an id, made from its contents, and what its rows tell.
    pub info: RunInfo,
    pub rows: Vec<Row>,
}

impl Run {
    /// Opens a run folder or a bare `results.csv`.
    pub fn open(path: &Path) -> Result<Self> {
        let is_folder = path.is_dir();
        let (info, rows) = if is_folder {
            (RunInfo::read(&path.join(MANIFEST_FILE))?, results::read(&path.join(RESULTS_FILE))?)
        } else {
            let rows = results::read(path)?;
            (describe_bare(path, &rows)?, rows)
        };
        Ok(Self { path: path.to_owned(), is_folder, info, rows })
    }

    /// Whether there is more than the rows.
    pub fn is_folder(&self) -> bool {
        self.is_folder
    }

    /// Whether writing to `path` would destroy a part of this run.
    pub fn owns(&self, path: &Path) -> bool {
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let own = [MANIFEST_FILE, RESULTS_FILE, STEPS_FILE, EVENTS_FILE, METRICS_FILE]
            .map(|name| self.path.join(name));
        own.iter().chain([&self.path]).filter_map(|own| identity(own)).any(|own| Some(own) == identity(path))
    }

    /// Hands each line of `steps.csv` to `visit`.
    pub fn for_each_step_total(&self, visit: impl FnMut(StepTotal)) -> Result<()> {
        steps::read(&self.step_file(STEPS_FILE)?, visit)
    }

    /// The traced operations, in the order in which they were recorded.
    pub fn operations(&self) -> Result<Operations> {
        Operations::open(&self.step_file(EVENTS_FILE)?)
    }

    /// The text of `metrics.prom`. `None` for a bare file, and for a sweep that has not ended.
    pub fn final_metrics(&self) -> Result<Option<String>> {
        if !self.is_folder {
            return Ok(None);
        }
        let path = self.path.join(METRICS_FILE);
        match std::fs::read_to_string(&path) {
            Ok(text) => Ok(Some(text)),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(Error::invalid(path.display(), cause)),
        }
    }

    fn step_file(&self, name: &str) -> Result<PathBuf> {
        if !self.is_folder {
            return Err(Error::invalid(
                self.path.display(),
                "a bare results file has no steps. Name its run folder",
            ));
        }
        Ok(self.path.join(name))
    }
}

fn describe_bare(path: &Path, rows: &[Row]) -> Result<RunInfo> {
    if rows.is_empty() {
        return Err(Error::invalid(path.display(), "it holds no rows of results"));
    }
    let text = std::fs::read(path).map_err(|cause| Error::invalid(path.display(), cause))?;
    Ok(RunInfo {
        id: format!("csv-{:08x}", crc32fast::hash(&text)),
        cells: rows.len() as u32,
        shared_gpu: rows.iter().any(|row| row.shared_gpu),
        virtual_nodes: rows.iter().any(|row| row.virtual_nodes),
        ..RunInfo::default()
    })
}
