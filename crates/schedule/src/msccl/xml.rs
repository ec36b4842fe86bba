//! The text of MSCCL files, which can be far larger than any other XML.

use std::path::Path;

use collbench_core::Result;
pub use collbench_core::settings::xml::{Element, excerpt, walk};
use collbench_files::read_text_up_to;

/// About seven million steps.
const MAX_FILE_BYTES: u64 = 768 << 20;

pub fn read(path: &Path) -> Result<String> {
    read_text_up_to(path, MAX_FILE_BYTES)
}
