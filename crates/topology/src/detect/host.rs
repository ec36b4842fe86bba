//! The seam between detection and a machine: a folder that stands for `/`, and what the drivers say.

use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::nvml::{self, GpuReport};

#[derive(Clone, Debug, Default)]
pub struct Host {
    /// Holds `sys/`.
    pub root: PathBuf,
    /// The attributes of a `<cpu>` that all sockets share.
    pub cpu: Vec<(&'static str, String)>,
    /// In the order in which a job would give them ranks.
    pub gpus: Vec<HostGpu>,
    /// The network interfaces that have an address.
    pub interfaces: Vec<String>,
    /// What could not be asked.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct HostGpu {
    pub report: GpuReport,
    /// What CUDA adds, if it is there.
    pub cuda: Option<CudaIdentity>,
}

/// What CUDA says of a GPU.
#[derive(Clone, Debug)]
pub struct CudaIdentity {
    /// In sysfs's spelling, such as `0000:3b:00.0`.
    pub bus_id: String,
    pub architecture: u32,
    /// Whether a NIC may address its memory, and whether it can offer that memory as a DMA-BUF.
    pub has_gdr: bool,
    pub has_dma_buf: bool,
}

impl Host {
    /// The machine that this process runs on. Its GPUs are CUDA's, by ordinal, or without CUDA those of NVML.
    pub fn detect(cuda_gpus: Option<Vec<CudaIdentity>>) -> Self {
        let mut warnings = Vec::new();
        let gpus = gpus(cuda_gpus, &mut warnings);
        Self { root: "/".into(), cpu: cpu(), gpus, interfaces: interfaces(), warnings }
    }

    /// `path` has no leading slash.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path)
    }

    /// The real folder of a PCI device, whose path names the bridges above it.
    pub fn pci_folder(&self, bus_id: &str) -> Option<PathBuf> {
        let bus = bus_id.get(..7).filter(|_| is_bus_id(bus_id))?;
        self.path(format!("sys/class/pci_bus/{bus}/../../{bus_id}")).canonicalize().ok()
    }

    /// The cores of a PCI device's NUMA node. There are none if sysfs does not say.
    pub fn cores_near(&self, bus_id: &str) -> Vec<usize> {
        let node = self.pci_folder(bus_id).and_then(|folder| line(folder.join("numa_node")));
        let mask =
            node.and_then(|node| line(self.path(format!("sys/devices/system/node/node{node}/cpumap"))));
        let digits = mask.iter().flat_map(|mask| mask.chars().rev()).filter_map(|digit| digit.to_digit(16));
        digits.flat_map(|digit| (0..4).map(move |bit| digit >> bit & 1)).positions(|bit| bit == 1).collect()
    }
}

/// The one line of a sysfs file, unless it is missing or empty.
pub fn line(path: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_string()).filter(|text| !text.is_empty())
}

/// The names in a folder, with `mlx5_2` before `mlx5_10`.
pub fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.map(|entry| entry.file_name().to_string_lossy().into_owned()));
    names.sort_by_key(|name| (name.len(), name.clone()));
    names
}

pub fn last_name(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()
}

/// Whether `text` has the form `0000:3b:00.0`.
pub fn is_bus_id(text: &str) -> bool {
    const FORM: &[u8] = b"0000:00:00.0";
    let fits = |(byte, &form): (u8, &u8)| if form == b'0' { byte.is_ascii_hexdigit() } else { byte == form };
    text.len() == FORM.len() && text.bytes().zip(FORM).all(fits)
}

fn gpus(cuda_gpus: Option<Vec<CudaIdentity>>, warnings: &mut Vec<String>) -> Vec<HostGpu> {
    let reports = nvml::reports();
    let Some(identities) = cuda_gpus else {
        return reports.into_iter().flatten().map(|report| HostGpu { report, cuda: None }).collect();
    };
    let join = |(identity, ordinal): (CudaIdentity, u32)| {
        let CudaIdentity { bus_id, architecture, .. } = identity.clone();
        let report = reports.iter().flatten().find(|report| report.bus_id == bus_id).cloned();
        let report = report.unwrap_or_else(|| {
            let cause = reports.as_ref().err().map_or("NVML does not list it".into(), ToString::to_string);
            warnings.push(format!("{cause}, so the NVLinks of GPU {ordinal} are unknown"));
            GpuReport { index: ordinal, bus_id, architecture, ..GpuReport::default() }
        });
        HostGpu { report, cuda: Some(identity) }
    };
    identities.into_iter().zip(0..).map(join).collect()
}

fn interfaces() -> Vec<String> {
    let all = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    all.filter(|interface| interface.is_oper_up()).map(|interface| interface.name).unique().collect()
}

#[cfg(target_arch = "x86_64")]
fn cpu() -> Vec<(&'static str, String)> {
    #[allow(unused_unsafe, reason = "older compilers need it")]
    // SAFETY: every x86-64 processor has the instruction and these two leaves.
    let [maker, version] = [0, 1].map(|leaf| unsafe { std::arch::x86_64::__cpuid(leaf) });
    let vendor = [maker.ebx, maker.edx, maker.ecx].map(u32::to_le_bytes).concat();
    let bits = |first: u32, count: u32| version.eax >> first & ((1 << count) - 1);
    // NCCL shifts the extended family as it does the extended model, so that Zen 3 reads 175 and not 25.
    vec![
        ("arch", "x86_64".into()),
        ("vendor", String::from_utf8_lossy(&vendor).into()),
        ("familyid", (bits(8, 4) + 16 * bits(20, 8)).to_string()),
        ("modelid", (bits(4, 4) + 16 * bits(16, 4)).to_string()),
    ]
}

#[cfg(not(target_arch = "x86_64"))]
fn cpu() -> Vec<(&'static str, String)> {
    let arch = match std::env::consts::ARCH {
        "aarch64" => "arm64",
        "powerpc64" => "ppc64",
        other => other,
    };
    vec![("arch", arch.into())]
}
