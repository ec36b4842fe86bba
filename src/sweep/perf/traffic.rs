//! What each rank sends to each other in nccl-tests' all-to-all-v.

use std::path::Path;
use std::sync::Arc;

use collbench_core::collective::DataType;
use collbench_core::{Error, Result, settings};
use collbench_run::{Matrix, largest_total};

/// Every pair's size is rounded down to a multiple of this.
const GRAIN_BYTES: u64 = 16;

#[derive(Clone)]
pub enum Traffic {
    /// At 0 every pair gets the same. At 1 a pair's share grows with the distance from sender to receiver.
    Spread(f64),
    /// Bytes, with a row for each sender. A smaller job uses the top left corner.
    File(Vec<Vec<u64>>),
}

impl Traffic {
    pub fn read(path: &Path, scale: f64) -> Result<Self> {
        let Matrix::Bytes(rows) = Matrix::read(path)? else { return Ok(Self::Spread(0.0)) };
        let scaled = |row: Vec<u64>| row.into_iter().map(|bytes| (bytes as f64 * scale) as u64).collect();
        Ok(Self::File(rows.into_iter().map(scaled).collect()))
    }

    pub fn is_from_file(&self) -> bool {
        matches!(self, Self::File(_))
    }

    /// A file must cover the ranks, and its traffic must fit the one size that is asked for.
    pub fn check(&self, ranks: u32, min_bytes: u64, max_bytes: u64) -> Result<()> {
        let Self::File(rows) = self else { return Ok(()) };
        let refuse = |cause| Err(Error::invalid(settings::TESTS_ALLTOALLV_MATRIX_FILE, cause));
        if rows.len() < ranks as usize {
            return refuse(format!("it has {} rows, and there are {ranks} ranks", rows.len()));
        }
        let needed = largest_total(&self.counts(ranks, 0, DataType::U8), ranks as usize);
        if min_bytes != max_bytes || max_bytes < needed {
            return refuse(format!("-b and -e must be equal, and at least {needed}"));
        }
        Ok(())
    }

    /// Element counts, row by row. `count` is a pair's mean.
    pub fn counts(&self, ranks: u32, count: u64, dtype: DataType) -> Arc<[u64]> {
        let mean_bytes = (count * dtype.bytes()) as f64;
        let bytes = |from: u32, to: u32| match self {
            Self::File(rows) => rows[from as usize][to as usize],
            Self::Spread(_) if ranks == 1 => mean_bytes as u64,
            Self::Spread(spread) => {
                let weighted =
                    mean_bytes * f64::from(2 * ((to + ranks - from) % ranks)) / f64::from(ranks - 1);
                ((1.0 - spread) * mean_bytes + spread * weighted) as u64
            }
        };
        let pairs = (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to)));
        pairs.map(|(from, to)| bytes(from, to) / GRAIN_BYTES * GRAIN_BYTES / dtype.bytes()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distant_ranks_get_more_as_the_spread_grows() {
        let second_row = |spread| Traffic::Spread(spread).counts(4, 100, DataType::F32)[4..8].to_vec();
        assert_eq!(second_row(0.0), [100; 4]);
        assert_eq!(second_row(1.0), [200, 0, 64, 132]);
    }
}
