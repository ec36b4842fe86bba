//! The engines, which prepare, launch and abort operations for whoever measures them.

mod native;

pub use native::{Batch, Factory, Native};
