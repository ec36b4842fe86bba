//! The files that settings name and that change times. A run is resumed only with the same contents.

use std::path::{Path, PathBuf};

use collbench_comm::job::Job;
use collbench_core::{Result, settings};
use collbench_run::{InputFile, InputFiles};
use collbench_schedule::msccl::MSCCL_VARIABLES;

use super::request::Request;

/// The checksum of what can be read only once, such as a pipe.
pub const UNKNOWN: &str = "unknown";
/// Each flag that names a file, and the setting that it stands for.
pub const FLAGS: [(&str, &str); 3] = [
    ("topology", settings::TOPO_FILE),
    ("graph", settings::GRAPH_FILE),
    ("tuner", settings::TUNER_CONFIG_FILE),
];

/// Every process calls this. Process 0 gets the files of all.
pub fn gather(processes: &Job, request: &Request) -> Result<InputFiles> {
    let mut all = InputFiles::new();
    for (name, file) in processes.gather(&own(request))?.into_iter().flatten() {
        all.entry(name).or_insert(file.clone()).checksums.extend(file.checksums);
    }
    Ok(all)
}

fn own(request: &Request) -> Vec<(String, InputFile)> {
    let sweeps_nccl = !request.nccl_libraries.is_empty();
    let is_input =
        |name: &&str| FLAGS.iter().any(|(_, own)| own == name) || sweeps_nccl && name.ends_with("_PLUGIN");
    let of_settings = request.settings.iter().map(|(name, _)| name).filter(is_input);
    let of_settings = of_settings.filter_map(|name| Some((name, request.settings.path(name)?)));
    let of_msccl = MSCCL_VARIABLES.into_iter().filter(|_| sweeps_nccl).flat_map(|name| {
        Vec::from_iter(
            std::env::split_paths(&std::env::var_os(name).unwrap_or_default()).map(|path| (name, path)),
        )
    });
    let describe = |(name, path): (&str, PathBuf)| {
        let checksums = [checksum(&path)?].into();
        let path = std::path::absolute(&path).unwrap_or(path).to_string_lossy().into();
        Some((name.into(), InputFile { path, checksums }))
    };
    of_settings.chain(of_msccl).filter_map(describe).collect()
}

/// `None` if there is no such file. Whoever needs it will say so.
fn checksum(path: &Path) -> Option<String> {
    use std::io::BufRead;
    if !path.metadata().ok()?.is_file() {
        return Some(UNKNOWN.into());
    }
    let (mut file, mut hasher) =
        (std::io::BufReader::new(std::fs::File::open(path).ok()?), crc32fast::Hasher::new());
    while let piece @ [_, ..] = file.fill_buf().ok()? {
        hasher.update(piece);
        let length = piece.len();
        file.consume(length);
    }
    Some(format!("{:08x}", hasher.finalize()))
}
