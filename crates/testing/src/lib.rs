//! What the tests of several crates share. It is in no binary.
//!
//! [`fuzz`] runs a fuzz target, and [`golden`] reads the corpus's tables.

pub mod fuzz;
pub mod golden;
