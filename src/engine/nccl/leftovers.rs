//! NCCL's files in `/dev/shm`. It removes them only when a communicator is destroyed, and ours never are.

use std::collections::BTreeSet;
use std::path::PathBuf;

const PREFIX: &str = "/dev/shm/nccl-";

/// Files that a process has been seen to use. They are removed when this is dropped.
#[derive(Default)]
pub struct Leftovers(BTreeSet<PathBuf>);

impl Leftovers {
    /// Removes those of this process, which is about to end.
    pub fn remove_own() {
        Self::default().add_those_of(std::process::id());
    }

    /// Adds the files that a process has mapped now. One that has ended has none.
    pub fn add_those_of(&mut self, process_id: u32) {
        let maps = std::fs::read(format!("/proc/{process_id}/maps")).unwrap_or_default();
        let maps = String::from_utf8_lossy(&maps);
        // A file that is gone already has a remark after its name.
        let names =
            maps.lines().filter_map(|line| line.rsplit(' ').next()).filter(|name| name.starts_with(PREFIX));
        self.0.extend(names.map(PathBuf::from));
    }
}

impl Drop for Leftovers {
    fn drop(&mut self) {
        for file in &self.0 {
            // A peer that had it mapped too may have been first.
            let _ = std::fs::remove_file(file);
        }
    }
}
