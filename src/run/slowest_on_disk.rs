//! The slowest group of each setting, kept on disk. Pairs need this: any later round may be slower, at any size.
//!
//! A row is appended if it is its setting's first or slowest so far. Records whose settings share a bucket are chained
//! from the newest, so the first match is the slowest.

use std::borrow::Borrow;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use bytemuck::{Pod, Zeroable};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Row, Spool};

/// Their heads take 512 KiB, and the largest plan puts about 15 records in each.
const BUCKETS: usize = 1 << 16;
const NO_RECORD: u64 = u64::MAX;

/// Keeps what [`Slowest`](super::Slowest) keeps of a split's rows, in memory that does not grow.
pub struct SlowestOnDisk<R> {
    folder: PathBuf,
    /// Most sweeps have no pairs, so the first row makes it.
    log: Option<Log>,
    rows: PhantomData<R>,
}

struct Log {
    spool: Spool,
    hasher: RandomState,
    /// The offset of each bucket's newest record.
    heads: Vec<u64>,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    /// The offset of the bucket's record before this one.
    older: u64,
    hash: u64,
    row_bytes: u32,
    /// 1 in a setting's first record.
    is_first: u32,
}

const HEADER_BYTES: u64 = size_of::<Header>() as u64;

impl<R: Borrow<Row> + Serialize + DeserializeOwned> SlowestOnDisk<R> {
    /// Its file is made in `folder`.
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), log: None, rows: PhantomData }
    }

    pub fn add(&mut self, row: &R) -> io::Result<()> {
        let log = match &mut self.log {
            Some(log) => log,
            none => none.insert(Log::create(&self.folder)?),
        };
        let setting = row.borrow().cell.axes_of_slowest();
        match log.slowest::<R>(&setting)? {
            Some(known) if !row.borrow().is_slower_than(known.borrow()) => Ok(()),
            known => log.append(&setting, row, known.is_none()),
        }
    }

    /// Takes out the rows, in the order in which each setting first came.
    pub fn drain(&mut self) -> impl Iterator<Item = io::Result<R>> + use<R> {
        let (log, mut offset) = (self.log.take(), 0);
        std::iter::from_fn(move || log.as_ref()?.next_setting(&mut offset).transpose())
    }
}

impl Log {
    fn create(folder: &Path) -> io::Result<Self> {
        Ok(Self {
            spool: Spool::create(folder)?,
            hasher: RandomState::new(),
            heads: vec![NO_RECORD; BUCKETS],
        })
    }

    fn append(&mut self, setting: &[String], row: &impl Serialize, is_first: bool) -> io::Result<()> {
        let (hash, offset) = (self.hasher.hash_one(setting), self.spool.length());
        let (head, row) = (&mut self.heads[hash as usize % BUCKETS], postcard::to_stdvec(row));
        let row = row.map_err(io::Error::other)?;
        let header = Header { older: *head, hash, row_bytes: row.len() as u32, is_first: is_first.into() };
        self.spool.append(&[bytemuck::bytes_of(&header), &row].concat())?;
        *head = offset;
        Ok(())
    }

    fn slowest<R: Borrow<Row> + DeserializeOwned>(&self, setting: &[String]) -> io::Result<Option<R>> {
        let hash = self.hasher.hash_one(setting);
        let mut offset = self.heads[hash as usize % BUCKETS];
        while offset != NO_RECORD {
            let header = self.header(offset)?;
            if header.hash == hash {
                let row: R = self.row(offset, header)?;
                if row.borrow().cell.axes_of_slowest() == setting {
                    return Ok(Some(row));
                }
            }
            offset = header.older;
        }
        Ok(None)
    }

    /// The slowest row of the next setting whose first record is at `offset` or after it.
    fn next_setting<R: Borrow<Row> + DeserializeOwned>(&self, offset: &mut u64) -> io::Result<Option<R>> {
        while *offset < self.spool.length() {
            let (start, header) = (*offset, self.header(*offset)?);
            *offset += HEADER_BYTES + u64::from(header.row_bytes);
            if header.is_first == 1 {
                return self.slowest(&self.row::<R>(start, header)?.borrow().cell.axes_of_slowest());
            }
        }
        Ok(None)
    }

    fn header(&self, offset: u64) -> io::Result<Header> {
        let mut header = Header::zeroed();
        self.spool.read(bytemuck::bytes_of_mut(&mut header), offset).map(|()| header)
    }

    fn row<R: DeserializeOwned>(&self, offset: u64, header: Header) -> io::Result<R> {
        let mut bytes = vec![0; header.row_bytes as usize];
        self.spool.read(&mut bytes, offset + HEADER_BYTES)?;
        postcard::from_bytes(&bytes).map_err(io::Error::other)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run::samples::measured;
    use crate::run::{Cell, Split, Timing, slowest};

    #[test]
    fn it_keeps_the_same_rows_as_are_kept_in_memory_and_starts_afresh() {
        let (sample, mut rng) = (measured(0, Vec::new()).row, fastrand::Rng::with_seed(1));
        // Of 5,000 settings, hundreds share a bucket. Times often tie, and some rows have none.
        let row = |number| Row {
            cell: Cell {
                number,
                split: Split::Pairs,
                group: rng.u32(..9),
                bytes: rng.u64(..5_000),
                ..sample.cell.clone()
            },
            timing: rng
                .u8(..5)
                .checked_sub(1)
                .map(|time_us| Timing { median_us: time_us.into(), ..sample.timing.unwrap() }),
            ..sample.clone()
        };
        let rows = Vec::from_iter((0..20_000).map(row));
        let mut on_disk = SlowestOnDisk::<Row>::new(&std::env::temp_dir());
        for rows in [&rows[..], &rows[..10], &[]] {
            rows.iter().for_each(|row| on_disk.add(row).unwrap());
            let kept: Vec<Row> = on_disk.drain().map(Result::unwrap).collect();
            assert!(kept.iter().eq(slowest(rows)));
        }
    }
}
