//! Reads a table that may be too long to hold.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use collbench_core::table::{self, Record};
use collbench_core::{Error, Result};

use super::read_data;

/// Hands each row of a table that collbench wrote to `visit`. One that another program has saved since no longer starts
/// with `first_column`, and is read whole.
pub fn read_long_table(
    path: &Path,
    first_column: &str,
    visit: impl FnMut(&Record) -> Result<()>,
) -> Result<()> {
    let unreadable = |cause| Error::invalid(path.display(), cause);
    let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
    let start = file.fill_buf().map_err(unreadable)?;
    if start.is_empty() || start.starts_with(format!("{first_column},").as_bytes()) {
        table::stream(path, file, visit)
    } else {
        table::read(path, &read_data(path)?, &[first_column], visit)
    }
}
