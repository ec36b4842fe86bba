//! What is set up wrongly.

use collbench_records::Record;
use serde::Serialize;

/// A misconfiguration or an error.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: &'static str,
    pub message: String,
}

/// The most important first.
pub fn find(_records: &[Record]) -> Vec<Finding> {
    Vec::new()
}
