//! Metrics in Prometheus's text format. The lines of cells stay on disk, so that a long sweep takes no more
//! memory than a short one.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use hyper::body::Bytes;

/// A text that no longer changes. Reading consumes it, and a clone is cheap.
#[derive(Clone, Default)]
pub struct Exposition {
    head: Bytes,
    /// Each file, and the range of it that is still to be read.
    files: VecDeque<(Arc<File>, u64, u64)>,
}

/// A nameless file that only grows.
pub struct Spool {
    file: Arc<File>,
    length: u64,
}

impl Spool {
    pub fn create(folder: &Path) -> io::Result<Self> {
        Ok(Self { file: Arc::new(tempfile::tempfile_in(folder)?), length: 0 })
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// After a failure, nothing of `text` is ever read.
    pub fn append(&mut self, text: &str) -> io::Result<()> {
        self.file.write_all_at(text.as_bytes(), self.length)?;
        self.length += text.len() as u64;
        Ok(())
    }
}

impl Exposition {
    /// `head`, and then what the spools hold now.
    pub fn new<'a>(head: String, spools: impl IntoIterator<Item = &'a Spool>) -> Self {
        let spools = spools.into_iter().filter(|spool| !spool.is_empty());
        Self { head: head.into(), files: spools.map(|spool| (spool.file.clone(), 0, spool.length)).collect() }
    }

    pub fn remaining_bytes(&self) -> u64 {
        self.head.len() as u64 + self.files.iter().map(|(_, start, end)| end - start).sum::<u64>()
    }
}

impl Read for Exposition {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.head.is_empty() {
            let piece = self.head.split_to(self.head.len().min(buffer.len()));
            buffer[..piece.len()].copy_from_slice(&piece);
            return Ok(piece.len());
        }
        let Some((file, start, end)) = self.files.front_mut() else { return Ok(0) };
        let length = (*end - *start).min(buffer.len() as u64);
        file.read_exact_at(&mut buffer[..length as usize], *start)?;
        *start += length;
        if start == end {
            self.files.pop_front();
        }
        Ok(length as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_does_not_see_later_lines() {
        let mut spools = [(); 3].map(|()| Spool::create(&std::env::temp_dir()).unwrap());
        spools[0].append("b\n").unwrap();
        spools[2].append("d\n").unwrap();
        let early = Exposition::new("a\n".into(), &spools);
        spools[0].append(&"c\n".repeat(50_000)).unwrap();
        let late = Exposition::new("a\n".into(), &spools);
        assert_eq!((early.remaining_bytes(), late.remaining_bytes()), (6, 100_006));
        assert_eq!(io::read_to_string(early).unwrap(), "a\nb\nd\n");
        assert_eq!(io::read_to_string(late).unwrap(), format!("a\nb\n{}d\n", "c\n".repeat(50_000)));
    }
}
