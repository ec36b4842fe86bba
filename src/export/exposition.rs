//! Metrics in Prometheus's text format. The lines of cells stay on disk.

use std::collections::VecDeque;
use std::io::{self, Read};

use hyper::body::Bytes;

use crate::run::Spool;

/// A text that no longer changes. Reading consumes it, and a clone is cheap.
#[derive(Clone, Default)]
pub struct Exposition {
    head: Bytes,
    /// Each file, and how much of it has been read.
    files: VecDeque<(Spool, u64)>,
}

impl Exposition {
    /// `head`, and then what the spools hold now.
    pub fn new<'a>(head: String, spools: impl IntoIterator<Item = &'a Spool>) -> Self {
        let spools = spools.into_iter().filter(|spool| spool.length() > 0);
        Self { head: head.into(), files: spools.map(|spool| (spool.clone(), 0)).collect() }
    }

    pub fn remaining_bytes(&self) -> u64 {
        self.head.len() as u64 + self.files.iter().map(|(spool, start)| spool.length() - start).sum::<u64>()
    }
}

impl Read for Exposition {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.head.is_empty() {
            let piece = self.head.split_to(self.head.len().min(buffer.len()));
            buffer[..piece.len()].copy_from_slice(&piece);
            return Ok(piece.len());
        }
        let Some((spool, start)) = self.files.front_mut() else { return Ok(0) };
        let length = (spool.length() - *start).min(buffer.len() as u64);
        spool.read(&mut buffer[..length as usize], *start)?;
        *start += length;
        if *start == spool.length() {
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
        spools[0].append(b"b\n").unwrap();
        spools[2].append(b"d\n").unwrap();
        let early = Exposition::new("a\n".into(), &spools);
        spools[0].append(&b"c\n".repeat(50_000)).unwrap();
        let late = Exposition::new("a\n".into(), &spools);
        assert_eq!((early.remaining_bytes(), late.remaining_bytes()), (6, 100_006));
        assert_eq!(io::read_to_string(early).unwrap(), "a\nb\nd\n");
        assert_eq!(io::read_to_string(late).unwrap(), format!("a\nb\n{}d\n", "c\n".repeat(50_000)));
    }
}
