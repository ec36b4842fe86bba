//! The words that all of collbench shares. Nothing here does I/O.
//!
//! Start at [`collective`] for collectives, data types and sizes. [`settings`] holds NCCL's variables and tuner rules as
//! values, and [`event`] the records of timed steps. [`table`] reads the text of any table. Every crate returns this
//! crate's [`Error`].

pub mod collective;
mod error;
pub mod event;
pub mod fabric;
pub mod nccl_abi;
pub mod settings;
pub mod table;
pub mod threads;

pub use error::{Error, Result};
