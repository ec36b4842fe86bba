//! A collective library for CUDA and the CPU, and the benchmark that sweeps it.

mod collective;
mod error;
mod event;
mod export;
#[cfg(test)]
mod golden;
mod run;
mod schedule;
mod topology;

pub use collective::{Algorithm, Backend, Collective, DataType, Protocol, ReduceOp};
pub use error::{Error, Result};
