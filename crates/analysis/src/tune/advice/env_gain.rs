//! What the advised variables gain and lose, by range of sizes.

use std::cmp::Ordering;

use collbench_core::collective::Collective;
use serde::{Deserialize, Serialize};

use super::Gain;
use crate::statistics::Estimate;
use crate::tune::Shape;
use crate::wording::size_range;

/// Each environment has processes of its own, and two that are alike can differ by nearly this much.
pub const BETWEEN_PROCESSES: f64 = 0.1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EnvGain {
    /// For the workload, or else the mean over the sizes.
    pub mean: Gain,
    /// In the order of shape, collective and size.
    pub sizes: Vec<SizeGain>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SizeGain {
    pub collective: Collective,
    pub ranks: u32,
    #[serde(default)]
    pub nodes: Option<u32>,
    pub bytes: u64,
    /// The time that the gain is over.
    #[serde(default)]
    pub default_us: Option<f64>,
    /// Of several data types, placements and so on, the least.
    pub gain: Gain,
    /// Whether the gain comes with less than one spare core for each rank.
    #[serde(default)]
    pub takes_spare_cores: bool,
}

/// Neighbouring sizes that all gain or all lose.
pub struct GainRange {
    /// Such as `allreduce of 1 MiB to 64 MiB`.
    pub calls: String,
    pub speedup: f64,
}

impl SizeGain {
    pub fn new(collective: Collective, shape: Shape, bytes: u64, default_us: f64, gain: Estimate) -> Self {
        let (ranks, nodes) = (shape.ranks, Some(shape.nodes));
        Self {
            collective,
            ranks,
            nodes,
            bytes,
            default_us: Some(default_us),
            gain: gain.into(),
            takes_spare_cores: false,
        }
    }
}

impl EnvGain {
    /// The greatest gain comes first, and the losses last.
    pub fn ranges(&self) -> Vec<GainRange> {
        let direction = |size: &SizeGain| match size.gain.speedup.ln() {
            log if log.abs() > BETWEEN_PROCESSES.ln_1p() => log.total_cmp(&0.0),
            _ => Ordering::Equal,
        };
        let kind = |size: &SizeGain| (size.ranks, size.nodes, size.collective, direction(size));
        let alike = self.sizes.chunk_by(|a, b| kind(a) == kind(b));
        let is_clear = |sizes: &&[SizeGain]| {
            direction(&sizes[0]).is_ne()
                && sizes.iter().any(|size| !(size.gain.low..size.gain.high).contains(&1.0))
        };
        let shape = |size: &SizeGain| match size.nodes {
            Some(nodes) if self.sizes.iter().any(|other| other.nodes != size.nodes) => {
                format!(" for {}", Shape { ranks: size.ranks, nodes })
            }
            _ if self.sizes.iter().any(|other| other.ranks != size.ranks) => {
                format!(" on {} ranks", size.ranks)
            }
            _ => String::new(),
        };
        let range = |sizes: &[SizeGain]| GainRange {
            calls: format!(
                "{} of {}{}",
                sizes[0].collective,
                size_range(sizes[0].bytes, sizes[sizes.len() - 1].bytes),
                shape(&sizes[0])
            ),
            speedup: (sizes.iter().map(|size| size.gain.speedup.ln()).sum::<f64>() / sizes.len() as f64)
                .exp(),
        };
        let mut ranges = Vec::from_iter(alike.filter(is_clear).map(range));
        ranges.sort_by(|a, b| b.speedup.total_cmp(&a.speedup));
        ranges
    }
}
