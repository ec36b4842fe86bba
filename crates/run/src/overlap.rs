//! What a collective and a GEMM cost each other, and the columns that hold it.

use collbench_core::Result;
use collbench_core::collective::GemmShape;
use collbench_core::table::Record;
use serde::{Deserialize, Serialize};

use super::Timing;
use super::timing::decimal;

/// They end the lines of a sweep with `--overlap`, and of no other.
pub const COLUMNS: [&str; 13] = [
    "overlap",
    "both_samples",
    "both_us",
    "both_low_us",
    "both_high_us",
    "both_min_us",
    "both_max_us",
    "product_alone_us",
    "product_beside_us",
    "product_slowdown",
    "collective_alone_us",
    "collective_beside_us",
    "collective_slowdown",
];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Overlap {
    pub shape: GemmShape,
    /// Only `ok` rows have them.
    pub times: Option<OverlapTimes>,
}

/// Those of one GEMM and one operation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OverlapTimes {
    /// From their common start until both have finished.
    pub both: Timing,
    pub product: Slowed,
    pub collective: Slowed,
}

/// The median times of one of the two, without the other and with it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slowed {
    pub alone_us: f64,
    pub beside_us: f64,
}

impl OverlapTimes {
    /// The medians, named as their columns are.
    pub fn parts_us(&self) -> [(&'static str, f64); 5] {
        [
            ("both", self.both.median_us),
            ("product_alone", self.product.alone_us),
            ("product_beside", self.product.beside_us),
            ("collective_alone", self.collective.alone_us),
            ("collective_beside", self.collective.beside_us),
        ]
    }
}

impl Slowed {
    pub fn slowdown(self) -> f64 {
        self.beside_us / self.alone_us
    }

    fn read(record: &Record, part: &str) -> Result<Self> {
        let time = |when| Ok(record.optional(&format!("{part}_{when}_us"))?.unwrap_or(f64::NAN));
        Ok(Self { alone_us: time("alone")?, beside_us: time("beside")? })
    }
}

impl Overlap {
    /// The value of each of `COLUMNS`.
    pub(super) fn fields(&self) -> [String; COLUMNS.len()] {
        let figure = |pick: fn(OverlapTimes) -> f64| decimal(self.times.map(pick));
        [
            self.shape.to_string(),
            figure(|times| times.both.samples.into()),
            figure(|times| times.both.median_us),
            figure(|times| times.both.low_us),
            figure(|times| times.both.high_us),
            figure(|times| times.both.min_us),
            figure(|times| times.both.max_us),
            figure(|times| times.product.alone_us),
            figure(|times| times.product.beside_us),
            figure(|times| times.product.slowdown()),
            figure(|times| times.collective.alone_us),
            figure(|times| times.collective.beside_us),
            figure(|times| times.collective.slowdown()),
        ]
    }

    pub(super) fn read(record: &Record, is_ok: bool) -> Result<Option<Self>> {
        let Some(shape) = record.unless("overlap", "none")? else { return Ok(None) };
        let times = || {
            Ok(OverlapTimes {
                both: Timing::read(record, "both_samples", "both")?,
                product: Slowed::read(record, "product")?,
                collective: Slowed::read(record, "collective")?,
            })
        };
        Ok(Some(Self { shape, times: is_ok.then(times).transpose()? }))
    }
}
