//! Opens the folder of a run that was stopped, in order to complete it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use collbench_core::event::{KernelPhase, ProxyPhase};
use collbench_core::{Error, Result};
use collbench_files::{is_draft, read_config, read_text_up_to};

use super::{NewFile, NewFolders, RunWriter, json, replace};
use crate::budget::EventBudget;
use crate::manifest::StoredResumption;
use crate::repair::{add_columns, add_result_columns, repair};
use crate::{CLOCKS_FILE, EVENTS_FILE, MANIFEST_FILE, METRICS_FILE, RESULTS_FILE, STEPS_FILE};
use crate::{FORMAT, JOURNAL_FILE, Journal, Phase, REPORT_FILE, RunInfo, clocks, events, results, steps};

impl RunWriter {
    pub fn holds_run(dir: &Path) -> bool {
        dir.join(MANIFEST_FILE).exists()
    }

    /// Removes what a sweep left that was killed while it made its files, since that is no run yet.
    pub fn discard_if_unbegun(dir: &Path) {
        let text = |name| read_config(&dir.join(name)).ok();
        let start = format!("{{\n  \"format\": {FORMAT},");
        let is_ours =
            || text(MANIFEST_FILE).is_some_and(|text| start.starts_with(&text) || text.starts_with(&start));
        let has_no_row = || {
            !dir.join(RESULTS_FILE).exists()
                || text(RESULTS_FILE).is_some_and(|text| text.lines().count() <= 1)
        };
        // It is the last to be made.
        let has_events =
            dir.join(EVENTS_FILE).metadata().is_ok_and(|file| file.len() >= events::HEADER.len() as u64);
        if !has_events && has_no_row() && is_ours() {
            // If one stays, the sweep says that the folder is taken.
            let files = [EVENTS_FILE, STEPS_FILE, RESULTS_FILE, MANIFEST_FILE];
            files.iter().for_each(|name| _ = std::fs::remove_file(dir.join(name)));
        }
    }

    pub fn stored_info(dir: &Path) -> Result<RunInfo> {
        RunInfo::read(&dir.join(MANIFEST_FILE))
    }

    /// Takes the run from a sweep that still has it open, as one on a frozen node does. Each file is replaced by a copy, so
    /// that sweep can spoil nothing if it wakes. Says whether there was one.
    pub fn take_over(dir: &Path) -> Result<bool> {
        if NewFile::reopen(dir, RESULTS_FILE)?.try_lock() {
            return Ok(false);
        }
        // Rows go first, so that each finds its steps in the later copies.
        let paths =
            [RESULTS_FILE, STEPS_FILE, EVENTS_FILE, CLOCKS_FILE, JOURNAL_FILE].map(|name| dir.join(name));
        for path in paths.iter().filter(|path| path.exists()) {
            replace(path, File::open(path).map_err(|cause| Error::invalid(path.display(), cause))?)?;
        }
        Ok(true)
    }

    /// Also gives the number of rows that the run has. Nothing is changed unless `check` accepts the stored description and the new.
    ///
    /// `group_ends` gives the number after the last cell of each group of candidates.
    pub fn resume(
        dir: &Path,
        new: RunInfo,
        group_ends: impl Iterator<Item = u32>,
        check: impl FnOnce(&RunInfo, &RunInfo) -> Result<()>,
    ) -> Result<(Self, u32)> {
        let mut results = NewFile::reopen(dir, RESULTS_FILE)?.locked()?;
        let (mut info, new) = (Self::stored_info(dir)?, new.starting_now());
        check(&info, &new)?;
        let repaired = repair(dir, info.max_results_bytes(), group_ends)?;
        results.measure()?;
        remove_drafts(dir);
        let unmeasured = unmeasured_cells(&results.path, &info)?;

        let was_complete =
            repaired.cells == info.cells && unmeasured.is_empty() && dir.join(METRICS_FILE).exists();
        if !was_complete {
            if add_result_columns(&results.path)? {
                results = NewFile::reopen(dir, RESULTS_FILE)?.locked()?;
            }
            if dir.join(CLOCKS_FILE).exists() {
                add_columns(&dir.join(CLOCKS_FILE), clocks::HEADER)?;
            }
            let devices = if new.devices == info.devices { Vec::new() } else { new.devices };
            let crashed_cell = Journal::read(dir);
            info.resumed.push(StoredResumption {
                started: new.started,
                first_cell: unmeasured.first().copied().unwrap_or(repaired.cells),
                crashed_cell,
                devices,
            });
            replace(&dir.join(MANIFEST_FILE), &json(&info)?[..])?;
            // They would tell of the run as it was. If they cannot go, neither can new ones be written.
            [METRICS_FILE, REPORT_FILE].iter().for_each(|name| _ = std::fs::remove_file(dir.join(name)));
        }
        let was_killed = dir.join(JOURNAL_FILE).exists();
        let journal = Arc::new(Journal::create(dir)?);
        let mut budget = EventBudget::new(info.cells);
        budget.spend(repaired.cells - unmeasured.len() as u32, repaired.steps_kept);
        let writer = Self {
            manifest: NewFile::reopen(dir, MANIFEST_FILE)?,
            steps: NewFile::reopen(dir, STEPS_FILE)?,
            events: NewFile::reopen(dir, EVENTS_FILE)?,
            clocks: dir.join(CLOCKS_FILE).exists().then(|| NewFile::reopen(dir, CLOCKS_FILE)).transpose()?,
            steps_traced: steps_traced(dir)?.max(repaired.steps_kept),
            steps_kept: repaired.steps_kept,
            dir: dir.to_owned(),
            synced: Instant::now(),
            _made: NewFolders(Vec::new()),
            results,
            journal,
            was_complete,
            was_killed,
            unmeasured,
            replacements: BTreeMap::new(),
            next_replacing: Instant::now(),
            info,
            budget,
        };
        Ok((writer, repaired.cells))
    }

    /// Whether the run had ended before it was resumed, so that there is nothing to write.
    pub fn was_complete(&self) -> bool {
        self.was_complete
    }

    /// Whether the sweep before this one was killed, perhaps while it sent its metrics and spans.
    pub fn was_killed(&self) -> bool {
        self.was_killed
    }
}

fn unmeasured_cells(path: &Path, info: &RunInfo) -> Result<BTreeSet<u32>> {
    let rows = results::read(path, &read_text_up_to(path, info.max_results_bytes())?, &mut Vec::new())?;
    Ok(rows.iter().filter(|row| row.is_unmeasured()).map(|row| row.cell.number).collect())
}

/// A sweep that is killed while it replaces a file leaves the draft. One that stays does no harm.
fn remove_drafts(dir: &Path) {
    let paths = dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| is_draft(path)).for_each(|path| _ = std::fs::remove_file(path));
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
    pub(super) fn reopen(dir: &Path, name: &str) -> Result<Self> {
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
