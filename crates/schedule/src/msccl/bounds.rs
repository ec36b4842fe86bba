//! The sizes for which upstream selects a file. The two dialects read `maxBytes` differently.

use std::fmt;
use std::ops::{Bound, RangeBounds};

use collbench_core::collective::size;

use super::document::Header;

/// MSCCL's `maxBytes` for a file that gives none.
const DEFAULT_MAX_BYTES: u64 = 1 << 27;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub min_bytes: u64,
    /// MSCCL excludes it, and RCCL includes it.
    pub max: Bound<u64>,
}

impl Bounds {
    pub fn of(header: &Header) -> Self {
        let max = match header.max_bytes {
            Some(0) if header.is_rccl_dialect() => Bound::Unbounded,
            Some(bytes) if header.is_rccl_dialect() => Bound::Included(bytes),
            bytes => Bound::Excluded(bytes.unwrap_or(DEFAULT_MAX_BYTES)),
        };
        Self { min_bytes: header.min_bytes.unwrap_or(0), max }
    }

    pub fn contains(&self, bytes: u64) -> bool {
        (Bound::Included(self.min_bytes), self.max).contains(&bytes)
    }
}

impl fmt::Display for Bounds {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let min = size::format(self.min_bytes);
        match self.max {
            Bound::Excluded(max) => write!(formatter, "{min} to below {}", size::format(max)),
            Bound::Included(max) => write!(formatter, "{min} to {}", size::format(max)),
            Bound::Unbounded => write!(formatter, "{min} and more"),
        }
    }
}
