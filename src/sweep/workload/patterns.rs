//! Tables of inputs and results, which repeat along a buffer.
//!
//! A device can fill and check any size from a short table, knowing nothing of types. The period is a prime
//! that divides no block, so a piece that lands in the wrong place does not match. Starting the table at
//! another element makes fresh inputs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use collbench_comm::device::{Buffer, Device, Pattern};
use collbench_core::Result;
use collbench_core::collective::DataType;
use collbench_core::threads::lock;
use fastrand::Rng;

use super::expected::{self, Purpose};

/// Short buffers get short tables, which are quicker to make. The second of each pair is for blocks that the first divides.
const PERIODS: [[u64; 2]; 3] = [[251, 241], [4093, 4091], [65521, 65519]];
/// In the rows of all ranks together. It leaves 1,024 ranks the longest period, and 16,384 the one before.
const MAX_ELEMENTS: u64 = 1 << 26;
const MAX_CACHED: usize = 8;

/// The tables last used by this process's ranks.
#[derive(Default)]
pub struct PatternCache(Mutex<ByKeyAndGpu>);

type ByKeyAndGpu = HashMap<(PatternKey, Option<u32>), Arc<PatternTable>>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PatternKey {
    pub dtype: DataType,
    pub purpose: Purpose,
    pub ranks: u32,
    pub period: u64,
}

/// A row of elements for each rank's input, and then one for their reduction.
pub struct PatternTable {
    key: PatternKey,
    /// A copy of the rows on the host, if sums are to be made of them.
    bits: Vec<u64>,
    rows: Buffer,
}

/// The period for buffers of up to `elements`, in blocks of `count`, on `ranks` ranks.
pub fn period(elements: u64, count: u64, ranks: u32) -> u64 {
    let longest = PERIODS.into_iter().rfind(|[period, _]| period * u64::from(ranks) <= MAX_ELEMENTS);
    let longest = longest.unwrap_or(PERIODS[0]);
    let whole = PERIODS
        .into_iter()
        .map(|[period, _]| period)
        .find(|&period| elements < period && period <= longest[0]);
    whole.or(longest.into_iter().find(|&period| !count.is_multiple_of(period))).unwrap_or(longest[0])
}

impl PatternCache {
    pub fn get(&self, key: PatternKey, device: &Device) -> Result<Arc<PatternTable>> {
        let mut patterns = lock(&self.0);
        if let Some(table) = patterns.get(&(key, device.ordinal())) {
            return Ok(table.clone());
        }
        if patterns.keys().filter(|(_, ordinal)| *ordinal == device.ordinal()).count() >= MAX_CACHED {
            patterns.clear();
        }
        let (period, mut rng) = (key.period as usize, Rng::with_seed(key.period));
        let (mut bits, mut column) =
            (vec![0; period * (key.ranks as usize + 1)], vec![0; key.ranks as usize]);
        for element in 0..period {
            let result = expected::draw(key.dtype, key.purpose, &mut rng, &mut column);
            for (row, &value) in column.iter().chain([&result]).enumerate() {
                bits[row * period + element] = value;
            }
        }
        let rows = upload(&bits, key.dtype, device)?;
        let bits = if matches!(key.purpose, Purpose::AnySum(_)) { bits } else { Vec::new() };
        let table = Arc::new(PatternTable { key, bits, rows });
        Ok(patterns.entry((key, device.ordinal())).or_insert(table).clone())
    }
}

impl PatternTable {
    /// Rank `rank`'s input from its element `first` on. The rank after the last is the reduction.
    pub fn pattern(&self, rank: u32, first: u64) -> Result<Pattern> {
        let element_bytes = self.key.dtype.bytes();
        let row_bytes = self.key.period * element_bytes;
        Ok(Pattern {
            table: self.rows.slice(u64::from(rank) * row_bytes, row_bytes)?,
            element_bytes,
            phase: first,
            inverted: false,
        })
    }

    /// The sum of inputs, each given as a rank and its first element.
    pub fn sum(&self, terms: &[(u32, u64)], device: &Device) -> Result<Pattern> {
        let PatternKey { dtype, period, .. } = self.key;
        let at = |element: u64| {
            terms.iter().map(move |&(rank, first)| {
                self.bits[(u64::from(rank) * period + (first + element) % period) as usize]
            })
        };
        let bits: Vec<u64> = (0..period).map(|element| expected::sum(dtype, at(element))).collect();
        Ok(Pattern {
            table: upload(&bits, dtype, device)?,
            element_bytes: dtype.bytes(),
            phase: 0,
            inverted: false,
        })
    }

    /// Bytes for a guard, which no element is likely to equal all along.
    pub fn guard(&self) -> Result<Pattern> {
        Ok(Pattern { element_bytes: 1, inverted: true, ..self.pattern(0, 1)? })
    }
}

fn upload(bits: &[u64], dtype: DataType, device: &Device) -> Result<Buffer> {
    let bytes: Vec<u8> =
        bits.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.bytes() as usize)).collect();
    device.upload(&bytes)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_large_job_gets_shorter_rows_that_still_divide_no_block() {
        let cases = [
            (250, 250, 8),
            (251, 251, 8),
            (1 << 20, 64, 1024),
            (1 << 20, 65521, 8),
            (5000, 8, 1025),
            (1 << 30, 4093, 16_384),
        ];
        assert_eq!(
            cases.map(|(elements, count, ranks)| super::period(elements, count, ranks)),
            [251, 4093, 65521, 65519, 4093, 4091]
        );
    }
}
