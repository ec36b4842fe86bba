//! The embedded kernel sources, and the cache on disk of what they compile to.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use collbench_core::Result;

use super::Nvrtc;
use crate::device::libraries::variable;

macro_rules! sources {
    ($($name:literal),+) => { &[$(($name, include_str!(concat!("../../../kernels/", $name)))),+] };
}

const SOURCES: &[(&str, &str)] = sources![
    "executor.cu",
    "lane.cuh",
    "polling.cuh",
    "prefetch.cuh",
    "program.cuh",
    "protocol.cuh",
    "ptx.cuh",
    "reduce.cuh",
    "relocation.cuh",
    "signal.cuh",
    "support.cu",
    "worker.cuh"
];

/// A file of `kernels/`, with the definitions that specialise it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelVariant {
    pub file: &'static str,
    pub defines: Vec<(&'static str, String)>,
}

impl KernelVariant {
    pub fn support() -> Self {
        Self { file: "support.cu", defines: Vec::new() }
    }

    /// The cubin for a compute capability, from the cache if it is there and whole.
    pub fn compile(&self, architecture: u32) -> Result<Vec<u8>> {
        let nvrtc = Nvrtc::get()?;
        let (source, options) = self.inputs(architecture);
        let name = format!("{:016x}.cubin", digest(&(&nvrtc.version, SOURCES, &source, &options)));
        let path = cache_folder().map(|folder| folder.join(name));
        if let Some(cubin) = path.as_deref().and_then(read_entry) {
            return Ok(cubin);
        }
        let cubin = nvrtc.compile(&source, SOURCES, &options)?;
        // A cache that cannot be written costs only time.
        let _ = path.map(|path| write_entry(&path, &cubin));
        Ok(cubin)
    }

    #[cfg(test)]
    pub fn compile_without_spills(&self, architecture: u32) -> Result<Vec<u8>> {
        let (source, mut options) = self.inputs(architecture);
        options.extend(
            ["--ptxas-options=--warn-on-spills", "--ptxas-options=--warning-as-error"].map(Into::into),
        );
        Nvrtc::get()?.compile(&source, SOURCES, &options)
    }

    /// The source and the options.
    fn inputs(&self, architecture: u32) -> (String, Vec<String>) {
        let mut source: String =
            self.defines.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect();
        source += &format!("#include \"{}\"\n", self.file);
        (source, vec![format!("-arch=sm_{architecture}"), "-std=c++17".into(), "-default-device".into()])
    }
}

fn cache_folder() -> Option<PathBuf> {
    let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    variable("COLLBENCH_CACHE").or_else(|| Some(caches()?.join("collbench")))
}

fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// An entry is a cubin and then its digest, since the driver trusts the sizes inside a cubin.
fn read_entry(path: &Path) -> Option<Vec<u8>> {
    let entry = std::fs::read(path).ok()?;
    let (cubin, stored) = entry.split_last_chunk()?;
    (digest(&cubin) == u64::from_le_bytes(*stored)).then(|| cubin.to_vec())
}

fn write_entry(path: &Path, cubin: &[u8]) -> std::io::Result<()> {
    path.parent().map(std::fs::create_dir_all).transpose()?;
    collbench_files::save(path, [cubin, &digest(&cubin).to_le_bytes()].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_cache_entry_is_not_used() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/entry.cubin");
        write_entry(&path, b"machine code").unwrap();
        assert_eq!(read_entry(&path).unwrap(), b"machine code");
        let whole = std::fs::read(&path).unwrap();
        for damaged in [&whole[..whole.len() - 1], &whole[1..], &[]] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(read_entry(&path), None);
        }
    }
}
