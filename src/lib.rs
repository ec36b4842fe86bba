//! A collective library for CUDA and the CPU, and the benchmark that sweeps it.

mod collective;
mod error;
mod event;
mod export;
mod run;
mod schedule;

pub use collective::{Algorithm, Backend, Collective, DataType, Protocol, ReduceOp};
pub use error::{Error, Result};
