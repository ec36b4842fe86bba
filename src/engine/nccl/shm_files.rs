//! NCCL's files in `/dev/shm`. It removes them only when a communicator is destroyed, and ours never are.

use std::collections::BTreeSet;
use std::path::PathBuf;

const PREFIX: &str = "/dev/shm/nccl-";

/// Files that a process has been seen to use. They are removed when this is dropped.
#[derive(Default)]
pub struct ShmFiles(BTreeSet<PathBuf>);

impl ShmFiles {
    /// Removes those of this process, which is about to end.
    pub fn remove_own() {
        Self::default().add_those_of(std::process::id());
    }

    /// Adds the files that a process has mapped now. One that has ended has none.
    pub fn add_those_of(&mut self, process_id: u32) {
        let is_shared = |path: &PathBuf| path.to_string_lossy().starts_with(PREFIX);
        self.0.extend(mapped_files(process_id).into_iter().filter(is_shared));
    }
}

/// The files that a process has mapped, and that still exist.
pub fn mapped_files(process_id: u32) -> Vec<PathBuf> {
    let maps = std::fs::read(format!("/proc/{process_id}/maps")).unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let names = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    names.filter(|name| !name.ends_with(" (deleted)")).map(PathBuf::from).collect()
}

impl Drop for ShmFiles {
    fn drop(&mut self) {
        for file in &self.0 {
            // A peer that had it mapped too may have been first.
            let _ = std::fs::remove_file(file);
        }
    }
}
