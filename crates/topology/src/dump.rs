//! Writes a file that a flag or a `_DUMP_FILE` setting asks for.

use std::path::Path;

use collbench_core::settings::{self, Settings};
use collbench_core::{Error, Result};
use collbench_files::save;

use super::warnings::Warnings;

/// Says whether it wrote, which it does unless `path` is an input.
pub fn write(path: &Path, text: &str, settings: &Settings, warnings: &mut Warnings) -> Result<bool> {
    // A shell that has just made a dump still names it, both to read and to write.
    let inputs =
        [settings::TOPO_FILE, settings::GRAPH_FILE].map(|name| settings.path(name)?.canonicalize().ok());
    if path.canonicalize().is_ok_and(|path| inputs.contains(&Some(path))) {
        warnings.add(format!("{} is an input, and is not written over", path.display()));
        return Ok(false);
    }
    save(path, text).map(|()| true).map_err(|cause| Error::invalid(path.display(), cause))
}
