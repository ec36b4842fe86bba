//! The file `running`, which names the cell at work. If it outlives a sweep, the sweep was killed or crashed there.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use collbench_core::threads::lock;
use collbench_core::{Error, Result};
use collbench_files::read_config;

use super::JOURNAL_FILE;

#[derive(Debug)]
pub struct Journal {
    path: PathBuf,
    file: File,
    cell: Mutex<Option<u32>>,
}

impl Journal {
    pub(super) fn create(dir: &Path) -> Result<Self> {
        let path = dir.join(JOURNAL_FILE);
        let file = File::create(&path).map_err(|cause| Error::invalid(path.display(), cause))?;
        Ok(Self { path, file, cell: Mutex::default() })
    }

    /// The cell in which the last sweep in `dir` crashed, if it did.
    pub(super) fn read(dir: &Path) -> Option<u32> {
        read_config(&dir.join(JOURNAL_FILE)).ok()?.trim().parse().ok()
    }

    pub fn note(&self, cell: Option<u32>) {
        if std::mem::replace(&mut *lock(&self.cell), cell) != cell {
            // Always as long, so that one write replaces it whole. A disk that refuses this will refuse the row too.
            let line = format!("{:<10}\n", cell.map(|cell| cell.to_string()).unwrap_or_default());
            let _ = self.file.write_all_at(line.as_bytes(), 0);
        }
    }

    pub(super) fn names_a_cell(&self) -> bool {
        lock(&self.cell).is_some()
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if !self.names_a_cell() {
            // One that stays only has a resumed sweep send its spans again.
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
