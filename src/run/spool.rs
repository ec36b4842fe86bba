//! A nameless file that only grows, for what a long sweep must keep and cannot hold.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

/// A clone reads what was there when it was made, and must not be appended to.
#[derive(Clone)]
pub struct Spool {
    file: Arc<File>,
    length: u64,
}

impl Spool {
    pub fn create(folder: &Path) -> io::Result<Self> {
        Ok(Self { file: Arc::new(tempfile::tempfile_in(folder)?), length: 0 })
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// After a failure, nothing of `bytes` is ever read.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, self.length)?;
        self.length += bytes.len() as u64;
        Ok(())
    }

    pub fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }
}
