//! A copy of a run's description and rows, which another node keeps in case process 0's disk is lost with it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use collbench_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::{NewFile, NewFolders, is_replaced, replace};
use crate::{EVENTS_FILE, MANIFEST_FILE, RESULTS_FILE, STEPS_FILE, events, steps, write_failure};

/// Inside the run folder, so that it needs no other writable place, and is in nobody's way on a shared file system.
const FOLDER: &str = "backup-of-rows";

/// What a backup lacks.
#[derive(Serialize, Deserialize)]
pub struct BackupUpdate {
    /// With it, `results` is the whole file. Without it, they are the rows that have been added.
    manifest: Option<Vec<u8>>,
    results: Vec<u8>,
}

/// Follows a run folder as it is written. The default has sent nothing.
#[derive(Default)]
pub struct BackupSource {
    /// Read as far as it has been sent.
    results: Option<File>,
}

/// The place of a run's backup on this node.
pub struct Backup {
    pub dir: PathBuf,
}

impl BackupSource {
    /// What has happened in `dir` since the last call.
    pub fn update(&mut self, dir: &Path) -> Result<BackupUpdate> {
        let path = dir.join(RESULTS_FILE);
        let mut read = || -> io::Result<_> {
            let (manifest, file) = match self.results.take().filter(|file| !is_replaced(file, &path)) {
                Some(file) => (None, file),
                None => (Some(std::fs::read(dir.join(MANIFEST_FILE))?), File::open(&path)?),
            };
            let mut results = Vec::new();
            self.results.insert(file).read_to_end(&mut results)?;
            Ok(BackupUpdate { manifest, results })
        };
        read().map_err(|cause| Error::failed(dir.display(), cause))
    }
}

impl BackupUpdate {
    /// Makes a run without steps in `dir`, which must hold none, from a whole backup.
    pub fn restore(&self, dir: &Path) -> Result<()> {
        let _made = NewFolders::create(dir)?;
        let files = [
            (RESULTS_FILE, &self.results[..]),
            (STEPS_FILE, steps::HEADER.as_bytes()),
            (EVENTS_FILE, events::HEADER),
            (MANIFEST_FILE, self.manifest.as_deref().unwrap_or_default()),
        ];
        let made = Result::<Vec<_>>::from_iter(files.map(|(name, bytes)| NewFile::create(dir, name, bytes)))?;
        made.into_iter().for_each(|mut file| file.keep = true);
        Ok(())
    }
}

impl Backup {
    pub fn of_run(dir: &Path) -> Self {
        Self { dir: dir.join(FOLDER) }
    }

    pub fn write(&self, update: &BackupUpdate) -> Result<()> {
        let path = self.dir.join(RESULTS_FILE);
        let Some(manifest) = &update.manifest else {
            let appended =
                File::options().append(true).open(&path).and_then(|mut file| file.write_all(&update.results));
            return appended.map_err(|cause| write_failure(&path, cause));
        };
        let _made = NewFolders::create(&self.dir)?;
        // Without it there is no backup, so one run's description never stands beside another's rows.
        let _ = std::fs::remove_file(self.dir.join(MANIFEST_FILE));
        replace(&path, &update.results[..])?;
        replace(&self.dir.join(MANIFEST_FILE), &manifest[..])
    }

    /// When it last got rows, if there is one.
    pub fn written(&self) -> Option<SystemTime> {
        let rows =
            self.dir.join(MANIFEST_FILE).metadata().and_then(|_| self.dir.join(RESULTS_FILE).metadata());
        rows.and_then(|file| file.modified()).ok()
    }

    pub fn read(&self) -> Result<BackupUpdate> {
        BackupSource::default().update(&self.dir)
    }

    /// Also removes the run folder, if it held nothing else. What stays does no harm.
    pub fn remove(&self) {
        [MANIFEST_FILE, RESULTS_FILE].iter().for_each(|name| _ = std::fs::remove_file(self.dir.join(name)));
        let _ = self.dir.ancestors().take(2).try_for_each(std::fs::remove_dir);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{manifest, measured};
    use crate::{Run, RunWriter, Status};

    #[test]
    fn a_backup_follows_added_and_replaced_rows_and_becomes_a_run() {
        let folder = tempfile::tempdir().unwrap();
        let [first, other] = ["first", "other"].map(|name| folder.path().join(name));
        let (backup, mut source) = (Backup::of_run(&other), BackupSource::default());
        let mut copy = || {
            let update = source.update(&first).unwrap();
            backup.write(&update).unwrap();
            assert_eq!(backup.read().unwrap().results, std::fs::read(first.join(RESULTS_FILE)).unwrap());
            update.manifest.is_some()
        };
        let mut failed = measured(0, Vec::new());
        (failed.row.status, failed.row.timing) = (Status::Failed, None);
        RunWriter::create(&first, manifest(3)).unwrap().record(&mut [failed]).unwrap();
        let (mut writer, _) = RunWriter::resume(&first, manifest(3), 1..=3, |_, _| Ok(())).unwrap();
        assert!(copy());
        writer.replace(&mut vec![measured(0, Vec::new())]).unwrap();
        assert!(copy());
        writer.record(&mut [measured(1, Vec::new())]).unwrap();
        assert!(!copy());

        backup.read().unwrap().restore(&other).unwrap();
        assert_eq!(Run::open(&other).unwrap().rows, Run::open(&first).unwrap().rows);
        assert!(
            backup.read().unwrap().restore(&first).unwrap_err().to_string().contains("already holds a run")
        );
        assert_eq!(Run::open(&first).unwrap().rows.len(), 2);
    }
}
