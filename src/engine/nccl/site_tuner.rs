//! Finds a tuner plugin other than ours in this process. A network plugin may bring one that no setting names.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY};

use super::shm_files::mapped_files;

/// The versions of NCCL's tuner interface, with room for later ones.
const VERSIONS: std::ops::RangeInclusive<u32> = 1..=12;

/// Its file name. NCCL loads plugins with its first communicator, which must have been made.
pub fn name() -> Option<String> {
    static NAME: OnceLock<Option<String>> = OnceLock::new();
    let find = || {
        let is_library = |path: &PathBuf| path.to_string_lossy().contains(".so");
        let libraries = BTreeSet::from_iter(mapped_files(std::process::id()).into_iter().filter(is_library));
        let tuner = libraries.iter().find(|path| has_tuner(path))?;
        Some(tuner.file_name()?.to_string_lossy().into_owned())
    };
    NAME.get_or_init(find).clone()
}

fn has_tuner(path: &Path) -> bool {
    // SAFETY: with `RTLD_NOLOAD` no code of the library runs, and its symbols are only looked up.
    unsafe {
        Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD).is_ok_and(|library| {
            let mut symbols = VERSIONS.map(|version| format!("ncclTunerPlugin_v{version}"));
            symbols.any(|symbol| library.get::<*const u8>(symbol.as_bytes()).is_ok())
        })
    }
}
