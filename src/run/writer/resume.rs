//! Opens the folder of a run that was stopped, in order to complete it.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::{NewFile, NewFolders, RunWriter, json, replace};
use crate::error::{Error, Result};
use crate::event::{KernelPhase, ProxyPhase};
use crate::run::budget::Budget;
use crate::run::manifest::StoredResumption;
use crate::run::mend::mend;
use crate::run::{CLOCKS_FILE, EVENTS_FILE, MANIFEST_FILE, METRICS_FILE, RESULTS_FILE, STEPS_FILE};
use crate::run::{Journal, Manifest, Phase, RunInfo, steps};

impl RunWriter {
    pub fn holds_run(dir: &Path) -> bool {
        dir.join(MANIFEST_FILE).exists()
    }

    pub fn stored_info(dir: &Path) -> Result<RunInfo> {
        RunInfo::read(&dir.join(MANIFEST_FILE))
    }

    /// Also gives the number of rows that the run has. Nothing is changed unless `check` accepts the stored description and the new.
    ///
    /// `group_ends` gives the number after the last cell of each group of rivals.
    pub fn resume(
        dir: &Path,
        manifest: Manifest,
        group_ends: impl Iterator<Item = u32>,
        check: impl FnOnce(&RunInfo, &RunInfo) -> Result<()>,
    ) -> Result<(Self, u32)> {
        let mut results = NewFile::reopen(dir, RESULTS_FILE)?.locked()?;
        let (mut info, new) = (Self::stored_info(dir)?, RunInfo::new(manifest));
        check(&info, &new)?;
        let mended = mend(dir, group_ends)?;
        results.measure()?;

        let was_complete = mended.cells == info.cells && dir.join(METRICS_FILE).exists();
        if !was_complete {
            let devices = if new.devices == info.devices { Vec::new() } else { new.devices };
            let crashed_cell = Journal::read(dir);
            info.resumed.push(StoredResumption {
                started: new.started,
                first_cell: mended.cells,
                crashed_cell,
                devices,
            });
            replace(&dir.join(MANIFEST_FILE), &json(&info)?[..])?;
            // It would say that the run has ended. If it cannot go, neither can the new one be written.
            let _ = std::fs::remove_file(dir.join(METRICS_FILE));
        }
        let journal = Arc::new(Journal::create(dir)?);
        let mut budget = Budget::new(info.cells);
        budget.spend(mended.cells, mended.steps_kept);
        let writer = Self {
            manifest: NewFile::reopen(dir, MANIFEST_FILE)?,
            steps: NewFile::reopen(dir, STEPS_FILE)?,
            events: NewFile::reopen(dir, EVENTS_FILE)?,
            clocks: dir.join(CLOCKS_FILE).exists().then(|| NewFile::reopen(dir, CLOCKS_FILE)).transpose()?,
            steps_traced: steps_traced(dir)?.max(mended.steps_kept),
            steps_kept: mended.steps_kept,
            dir: dir.to_owned(),
            synced: Instant::now(),
            _made: NewFolders(Vec::new()),
            results,
            journal,
            was_complete,
            info,
            budget,
        };
        Ok((writer, mended.cells))
    }

    /// Whether the run had ended before it was resumed, so that there is nothing to write or to send.
    pub fn was_complete(&self) -> bool {
        self.was_complete
    }
}

/// Every step goes through exactly one of these phases.
fn steps_traced(dir: &Path) -> Result<u64> {
    let (mut steps, proxy) = (0, [ProxyPhase::SendWire, ProxyPhase::RecvWait].map(Phase::Proxy));
    steps::read(&dir.join(STEPS_FILE), |total| {
        if proxy.contains(&total.phase)
            || [Phase::Kernel(KernelPhase::Move), Phase::Unsplit].contains(&total.phase)
        {
            steps += total.steps;
        }
    })?;
    Ok(steps)
}

impl NewFile {
    fn reopen(dir: &Path, name: &str) -> Result<Self> {
        let path = dir.join(name);
        let file = File::options()
            .append(true)
            .open(&path)
            .map_err(|cause| Error::invalid(path.display(), cause))?;
        let mut old = Self { path, file, length: 0, keep: true };
        old.measure().map(|()| old)
    }

    fn measure(&mut self) -> Result<()> {
        self.length = self.file.metadata().map_err(|cause| self.failure(cause))?.len();
        Ok(())
    }
}
