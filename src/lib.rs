//! A collective library for CUDA and the CPU, and the benchmark that sweeps it.

mod collective;
mod device;
mod error;
mod event;
mod executor;
mod export;
#[cfg(test)]
mod golden;
mod job;
mod run;
mod schedule;
mod threads;
mod topology;
mod transport;

pub use collective::{Algorithm, Backend, Collective, DataType, Protocol, ReduceOp};
pub use error::{Error, Result};
use threads::{lock, on_threads};
