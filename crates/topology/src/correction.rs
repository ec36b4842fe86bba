//! Turns NCCL's estimate, which serves to rank its choices, into a time that a benchmark would measure.
//!
//! The figures are least-squares fits, on the logarithm of time, to published nccl-tests runs on one node: of A100 for
//! Ampere, H200 for Hopper and B200 for Blackwell. The tests in `tests/timings.rs` hold them to that.

/// How the GPUs of one generation differ from NCCL's table.
#[derive(Clone, Copy, Debug)]
pub struct Correction {
    /// Replaces the table's fixed cost.
    pub launch_us: f32,
    /// Multiplies the table's cost of hops.
    pub hop_factor: f32,
    /// Multiplies the cost of filling and draining the pipeline, which the table leaves out.
    pub fill_factor: f32,
}

/// Filling costs less than in proportion to a step's time, as larger steps are cut into more chunks.
const FILL_POWER: f32 = 0.75;

/// NCCL's estimate, in its parts.
pub struct Estimate {
    pub hops_us: f32,
    pub transfer_us: f32,
    /// The part of the transfer that one step of a ring takes, or 0 where the switches do the work.
    pub step_us: f32,
}

impl Correction {
    pub fn of(sm: u32) -> Option<Self> {
        let (launch_us, hop_factor, fill_factor) = match sm {
            80..90 => (8.1, 1.89, 2.8),
            90..100 => (4.5, 1.55, 1.33),
            100..110 => (7.5, 2.3, 1.82),
            _ => return None,
        };
        Some(Self { launch_us, hop_factor, fill_factor })
    }

    pub fn time_us(&self, Estimate { hops_us, transfer_us, step_us }: &Estimate) -> f32 {
        self.launch_us + self.hop_factor * hops_us + transfer_us + self.fill_factor * step_us.powf(FILL_POWER)
    }
}
