//! Whether a folder can take a run, found out before anything is measured.

use std::path::Path;

use collbench_core::{Error, Result};
use collbench_files::MAX_DATA_BYTES;

use crate::{CLOCKS_FILE, JOURNAL_FILE, MANIFEST_FILE, METRICS_FILE, REPORT_FILE, RunInfo, TUNED_FOLDER};

/// Less than any run takes, so that none which would fit is refused. The report is most of the fixed part.
const LEAST_BYTES: u64 = 1 << 20;
const LEAST_BYTES_PER_CELL: u64 = 128;

/// More than a row takes with the longest note, apart from the names of its hosts.
const MOST_BYTES_PER_CELL: u64 = 4096;

impl RunInfo {
    /// The most that the run's own `results.csv` can take. A long sweep's is larger than any other table may be.
    pub(crate) fn max_results_bytes(&self) -> u64 {
        // A row names a node in `hosts` and in `lost_hosts`, with a number if its host has several.
        let names: u64 = self.devices.iter().map(|device| 2 * (device.host.len() as u64 + 6)).sum();
        MAX_DATA_BYTES.max(u64::from(self.cells).saturating_mul(MOST_BYTES_PER_CELL + names))
    }
}

pub fn check(dir: &Path, cells: u32) -> Result<()> {
    let later_files = [CLOCKS_FILE, JOURNAL_FILE, METRICS_FILE, REPORT_FILE];
    let taken = later_files.into_iter().find(|name| dir.join(name).exists());
    // Another run is found when the first file is made, which also settles a race.
    if dir.join(MANIFEST_FILE).exists() {
        return Ok(());
    }
    if let Some(name) = taken {
        let cause = format!("the run would replace its {name}. Choose another --out");
        return Err(Error::invalid(dir.display(), cause));
    }
    // The report would take the advice there for this run's.
    if dir.join(TUNED_FOLDER).exists() {
        let cause = format!("its {TUNED_FOLDER}/ would pass for a part of the run. Choose another --out");
        return Err(Error::invalid(dir.display(), cause));
    }
    check_space(dir, LEAST_BYTES + u64::from(cells) * LEAST_BYTES_PER_CELL)
}

fn check_space(dir: &Path, needed: u64) -> Result<()> {
    match free_bytes(dir) {
        Some(free) if free < needed => Err(Error::invalid(
            dir.display(),
            format!("its disk has {} KiB free, and the run needs over {} KiB", free >> 10, needed >> 10),
        )),
        _ => Ok(()),
    }
}

/// `None` where the file system does not say, as some mounts of object stores do not.
fn free_bytes(dir: &Path) -> Option<u64> {
    let disk = rustix::fs::statvfs(dir).ok().filter(|disk| disk.f_blocks > 0)?;
    Some(disk.f_bavail.saturating_mul(disk.f_frsize))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_too_small_only_if_it_says_its_size() {
        let dir = tempfile::tempdir().unwrap();
        assert_eq!(check_space(dir.path(), 1), Ok(()));
        assert!(check_space(dir.path(), u64::MAX).unwrap_err().to_string().contains("KiB free"));
        assert_eq!(check_space(Path::new("/proc"), u64::MAX), Ok(()));
    }
}
