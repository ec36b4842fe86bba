//! The flags that say how each cell is measured, and which faults are planted.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use collbench_core::collective::limits::MAX_RANKS;
use collbench_core::collective::{GemmShape, names, size};
use collbench_core::{Error, Result};
use collbench_run::{Matrix, TraceMode};
use collbench_schedule::Slowdown;

use crate::cli::values::{OrAuto, count, duration, switch};
use crate::sweep::{Fault, MAX_BATCH, Method, PlantedFaults};

/// `None` is no work beside the cells.
type Overlap = Option<OrAuto<GemmShape>>;

#[derive(Args)]
pub struct MethodFlags {
    /// A cell's sampling budget, beyond its first 6 samples [default: 25ms]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    cell_time: Option<Duration>,
    /// The longest wait without progress [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = timeout)]
    timeout: Option<Duration>,
    /// Also run each cell beside a bf16 matrix product: gemm, gemm:MxNxK, or none [default: none]
    #[arg(long, value_name = "WORK", value_parser = overlap)]
    overlap: Option<Overlap>,
    /// steps, off, or timed to have the native engine's rows include the cost of tracing [default: steps; off with --tune]
    #[arg(long, value_name = "MODE")]
    trace: Option<TraceMode>,
    /// on, or off to send everything through FIFOs [default: on]
    #[arg(long, value_name = "on|off", value_parser = switch)]
    zero_copy: Option<bool>,
    /// on, or off to time every operation on the same buffers, which may then stay in the cache [default: on]
    #[arg(long, value_name = "on|off", value_parser = switch)]
    rotate: Option<bool>,
    /// The back-to-back operations in a sample, up to 64 [default: as many as last 0.5 ms]
    #[arg(long, value_name = "N", value_parser = count(1, MAX_BATCH as u32))]
    batch: Option<u32>,
    /// Shift every buffer by this many elements [default: 0]
    #[arg(long, value_name = "N", value_parser = count(0, 1 << 20))]
    unalign: Option<u32>,
    /// A table of the bytes that each rank sends to each other, scaled to each size
    #[arg(long, value_name = "FILE")]
    alltoallv_matrix: Option<PathBuf>,
    /// Without a matrix, how far a pair's size may stray from the mean, from 0 to 1 [default: 0.5]
    #[arg(long, value_name = "FRACTION", value_parser = |text: &str| number(text, 0.0..=1.0))]
    alltoallv_skew: Option<f64>,
    /// The seed of the skew [default: 0]
    #[arg(long, value_name = "N", value_parser = size::parse)]
    alltoallv_seed: Option<u64>,
    /// Run the CPU's lanes one step at a time, in an order drawn from this seed, to expose races
    #[arg(long, value_name = "SEED", value_parser = size::parse)]
    shuffle: Option<u64>,
}

impl MethodFlags {
    pub fn read(self, tunes: bool) -> Result<Method> {
        let matrix = match (&self.alltoallv_matrix, self.alltoallv_skew, self.alltoallv_seed) {
            (None, skew, seed) => {
                Matrix::Skewed { skew: skew.unwrap_or(Matrix::DEFAULT_SKEW), seed: seed.unwrap_or(0) }
            }
            (Some(path), None, None) => Matrix::read(path)?,
            _ => return Err(Error::Invalid("an all-to-all-v takes a matrix or a skew, not both".into())),
        };
        let defaults = Method::default();
        Ok(Method {
            cell_time: self.cell_time.unwrap_or(defaults.cell_time),
            is_search: tunes,
            timeout: self.timeout.unwrap_or(defaults.timeout),
            trace: self.trace.unwrap_or(if tunes { TraceMode::Off } else { defaults.trace }),
            zero_copy: self.zero_copy.unwrap_or(defaults.zero_copy),
            rotates: self.rotate.unwrap_or(defaults.rotates),
            batch_length: self.batch.map(u64::from),
            unalign: self.unalign.map_or(defaults.unalign, u64::from),
            matrix,
            shuffle: self.shuffle,
            overlap: self.overlap.flatten(),
        })
    }
}

#[derive(Args)]
pub struct FaultFlags {
    /// Have the last rank commit a fault: flipped-byte, late-flipped-byte, dropped-contribution, overrun, stall or crash
    #[arg(long, value_name = "FAULT")]
    plant_fault: Option<Fault>,
    /// Make this rank move data more slowly, for `explain` to find
    #[arg(long, value_name = "RANK", value_parser = count(0, MAX_RANKS))]
    slow_rank: Option<u32>,
    /// Make the link from one rank to another slower, for `explain` to find
    #[arg(long, value_name = "FROM:TO", value_parser = link)]
    slow_link: Option<(u32, u32)>,
    /// How many times as slow, from 1.01 to 100 [default: 2]
    #[arg(long, value_name = "FACTOR", value_parser = |text: &str| number(text, 1.01..=100.0))]
    slow_by: Option<f64>,
}

impl FaultFlags {
    pub fn read(self) -> Result<PlantedFaults> {
        let Self { plant_fault: fault, slow_rank: rank, slow_link: link, slow_by } = self;
        if slow_by.is_some() && rank.is_none() && link.is_none() {
            return Err(Error::invalid("--slow-by", "it needs --slow-rank or --slow-link"));
        }
        let extra_percent = ((slow_by.unwrap_or(2.0) - 1.0) * 100.0).round() as u16;
        Ok(PlantedFaults { fault, slowdown: Slowdown { rank, link, extra_percent } })
    }
}

fn timeout(text: &str) -> Result<Duration> {
    Some(duration(text)?)
        .filter(|time| !time.is_zero())
        .ok_or_else(|| Error::Invalid("it must be longer than 0".into()))
}

fn overlap(text: &str) -> Result<Overlap> {
    if text.contains(':') {
        return Ok(Some(Some(text.parse()?)));
    }
    names::find("kind of work", text, &[(Some(None), &["gemm"]), (None, &["none"])])
}

fn number(text: &str, range: RangeInclusive<f64>) -> Result<f64> {
    let number = text.trim().parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| {
        Error::Invalid(format!("`{text}` is not a number from {} to {}", range.start(), range.end()))
    })
}

fn link(text: &str) -> Result<(u32, u32)> {
    let (ranks, rank) = (text.split_once(':'), count(0, MAX_RANKS));
    let (from, to) =
        ranks.ok_or_else(|| Error::Invalid(format!("`{text}` is not two ranks, such as 3:4")))?;
    Ok((rank(from)?, rank(to)?))
}
