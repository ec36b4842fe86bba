//! The sizes for which upstream selects a file. The two dialects read `maxBytes` differently.

use std::fmt;

use collbench_core::collective::size;

use super::document::Header;

/// MSCCL's `maxBytes` for a file that gives none.
const DEFAULT_MAX_BYTES: u64 = 1 << 27;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub min_bytes: u64,
    pub max: Max,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Max {
    /// As MSCCL reads it.
    Below(u64),
    /// As RCCL reads it.
    UpTo(u64),
    Unlimited,
}

impl Bounds {
    pub fn of(header: &Header) -> Self {
        let max = match header.max_bytes {
            Some(0) if header.is_rccl_dialect() => Max::Unlimited,
            Some(bytes) if header.is_rccl_dialect() => Max::UpTo(bytes),
            bytes => Max::Below(bytes.unwrap_or(DEFAULT_MAX_BYTES)),
        };
        Self { min_bytes: header.min_bytes.unwrap_or(0), max }
    }

    pub fn contains(&self, bytes: u64) -> bool {
        bytes >= self.min_bytes
            && match self.max {
                Max::Below(max) => bytes < max,
                Max::UpTo(max) => bytes <= max,
                Max::Unlimited => true,
            }
    }
}

impl fmt::Display for Bounds {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let min = size::format(self.min_bytes);
        match self.max {
            Max::Below(max) => write!(formatter, "{min} to below {}", size::format(max)),
            Max::UpTo(max) => write!(formatter, "{min} to {}", size::format(max)),
            Max::Unlimited => write!(formatter, "{min} and more"),
        }
    }
}
