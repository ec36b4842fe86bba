//! The model of noise that `tune`, `compare` and the search for bad nodes share.
//!
//! Noise is relative: a deviation is that of the logarithm of a time, so 0.01 is 1%. It shows in four ways.
//!
//! | Source | Function | Misses |
//! |---|---|---|
//! | A row's interval | [`standard_error`] | What differs between cells, processes and runs. A log has none |
//! | Repeats of a cell | [`spread_of_repeats`] | Most runs have none |
//! | Scatter about the curve of time against size | [`curve::residual`] | A real bend looks the same |
//! | The same, beside a curve that bends alike | [`curve::Residual::noise_beside`] | What neighbouring sizes share |
//!
//! Faults and real steps are mixed in with noise, so many differences become one deviation only through
//! [`robust_deviation`]. An [`Estimate`] carries the result, and a [`Margin`] tests it.

pub mod curve;
mod estimate;
pub mod launches;
mod noise;
mod significance;

pub use collbench_core::collective::quantile::{lower_median, median, quantile};
pub use estimate::{Estimate, Margin, Sums, window_lengths};
pub use noise::*;
pub use significance::{Z_95, chance_of_at_least, critical_value, student_factor};
