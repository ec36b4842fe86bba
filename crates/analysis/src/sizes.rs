//! A range of message sizes, to which an analysis is limited.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use collbench_core::collective::size;
use collbench_core::{Error, Result};
use collbench_run::Cell;

use crate::wording::size_range;

/// A collective's blocks are rounded down to a multiple of this, and kernels move it in one instruction.
const ALIGNMENT_BYTES: u64 = 16;

/// `1M..1G`, `1M..`, `..1G` or `1G`. Both ends are included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SizeRange {
    min_bytes: u64,
    max_bytes: u64,
}

impl SizeRange {
    pub const ALL: Self = Self { min_bytes: 0, max_bytes: u64::MAX };

    pub const fn only(bytes: u64) -> Self {
        Self { min_bytes: bytes, max_bytes: bytes }
    }

    pub fn contains(self, cell: &Cell) -> bool {
        cell.bytes <= self.max_bytes && most_asked_bytes(cell) >= self.min_bytes
    }

    pub fn overlaps(self, bytes: &Range<u64>) -> bool {
        bytes.start <= self.max_bytes && bytes.end > self.min_bytes
    }

    /// The error for a range in which `runs` have no row.
    pub fn refusal(self, runs: impl fmt::Display) -> Error {
        Error::invalid("--sizes", format!("no size in {runs} is {self}"))
    }
}

/// The largest size that could have been asked for and rounded down to the cell's.
pub fn most_asked_bytes(cell: &Cell) -> u64 {
    match cell.collective.most_blocks(cell.ranks) {
        1 => cell.bytes,
        blocks => cell.bytes.saturating_add(ALIGNMENT_BYTES * blocks - 1),
    }
}

/// Whether each rank's block is a multiple of 16 bytes. Otherwise kernels fall back to narrow loads and stores.
pub fn is_aligned(cell: &Cell) -> bool {
    cell.bytes.is_multiple_of(ALIGNMENT_BYTES * cell.collective.most_blocks(cell.ranks))
}

impl Default for SizeRange {
    fn default() -> Self {
        Self::ALL
    }
}

impl FromStr for SizeRange {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((min, max)) = text.split_once("..") else { return size::parse(text).map(Self::only) };
        let end = |text: &str, open| if text.trim().is_empty() { Ok(open) } else { size::parse(text) };
        let (min_bytes, max_bytes) = (end(min, 0)?, end(max, u64::MAX)?);
        if min_bytes > max_bytes {
            return Err(Error::Invalid(format!("the range `{}` runs backwards", text.trim())));
        }
        Ok(Self { min_bytes, max_bytes })
    }
}

impl fmt::Display for SizeRange {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match (self.min_bytes, self.max_bytes) {
            (min, u64::MAX) => write!(formatter, "{} or more", size::format(min)),
            (0, max @ 1..) => write!(formatter, "{} or less", size::format(max)),
            (min, max) => size_range(min, max).fmt(formatter),
        }
    }
}
