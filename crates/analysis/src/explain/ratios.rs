//! Comparisons of one rank or link with others that did the same work, and what many of them come to.

use serde::Serialize;

/// Halfway, as ratios go, between healthy and twice as slow.
const SLOW_RATIO: f64 = 1.4;
/// Three quarters of the evidence must show at least this. It is low because a GPU's steps overlap, which
/// hides much of a slow rank under Simple.
const STEADY_RATIO: f64 = 1.05;
const NORMAL_RATIO: f64 = 1.2;
/// Fewer steps or messages than this say nothing either way.
const MIN_SAMPLES: u64 = 12;

/// One kind of work in one cell.
#[derive(Clone, Copy, Debug)]
pub struct CostRatio {
    /// The subject's cost over that of the others.
    pub ratio: f64,
    pub samples: u64,
    /// How long the subject took for all those samples.
    pub time_ns: f64,
}

/// The quartiles of a subject's ratios.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Quartiles {
    pub ratio: f64,
    pub ratio_low: f64,
    pub ratio_high: f64,
    pub samples: u64,
    pub comparisons: usize,
}

impl Quartiles {
    /// `None` without enough samples.
    pub fn of<'a>(comparisons: impl IntoIterator<Item = &'a CostRatio>) -> Option<Self> {
        Self::however_few(comparisons).filter(|quartiles| quartiles.samples >= MIN_SAMPLES)
    }

    /// `None` without any.
    pub fn however_few<'a>(comparisons: impl IntoIterator<Item = &'a CostRatio>) -> Option<Self> {
        let mut sorted: Vec<&CostRatio> = comparisons.into_iter().collect();
        sorted.sort_by(|a, b| a.ratio.total_cmp(&b.ratio));
        let samples = sorted.iter().map(|each| each.samples).sum();
        // Long work counts for more, since a loss of bandwidth hides in short steps. With the square root, a
        // sweep's largest size cannot decide alone. It is the quicker side's time, or a disturbance would add weight.
        let weight = |each: &CostRatio| (each.time_ns / each.ratio.max(1.0)).sqrt();
        let total: f64 = sorted.iter().map(|each| weight(each)).sum();
        let quantile = |share: f64| {
            let mut below = 0.0;
            let reached = sorted.iter().find(|each| {
                below += weight(each);
                below >= share * total
            });
            reached.map(|each| each.ratio)
        };
        let (ratio_low, ratio, ratio_high) = (quantile(0.25)?, quantile(0.5)?, quantile(0.75)?);
        Some(Self { ratio, ratio_low, ratio_high, samples, comparisons: sorted.len() })
    }

    pub fn is_slow(&self) -> bool {
        self.ratio >= SLOW_RATIO && self.ratio_low >= STEADY_RATIO
    }

    pub fn is_somewhat_slow(&self) -> bool {
        !self.is_normal() && self.ratio_low >= STEADY_RATIO
    }

    /// Whether most of its comparisons are slow against most of the other's.
    pub fn is_far_slower_than(&self, other: &Self) -> bool {
        self.ratio_low >= SLOW_RATIO * other.ratio_high
    }

    /// Whether it is nearer to healthy than to twice as slow.
    pub fn is_nearer_normal(&self) -> bool {
        self.ratio < SLOW_RATIO
    }

    pub fn is_normal(&self) -> bool {
        self.ratio < NORMAL_RATIO
    }
}
