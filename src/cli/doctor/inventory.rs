//! What one process finds on its host.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use collbench_comm::device::cuda::{Cublas, Gpu, Nvrtc, Uuid};
use collbench_comm::fabric::{self, Provider};
use collbench_comm::job::Interface;
use collbench_comm::this_host;
use collbench_core::settings::{Settings, is_per_host};
use collbench_core::{Error, Result};
use collbench_files::load_settings;
use collbench_run::redact_setting;
use collbench_topology::{Detector, NetworkKind, Warnings, topology_file};
use serde::{Deserialize, Serialize};

use crate::engine::nccl::Library;
use crate::sweep::cores::{self, Cores};
use crate::sweep::rdma;

const MISSING: &str = "missing";
const GPUS: &str = "GPUs";

#[derive(Default, Serialize, Deserialize)]
pub struct Inventory {
    pub items: Vec<Item>,
    pub advice: BTreeSet<String>,
    /// The model of each GPU, since a node's processes may each see only some.
    gpus: BTreeMap<Uuid, String>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Item {
    pub name: String,
    /// There are several if it stands for several processes or nodes, and they differ.
    pub values: BTreeSet<String>,
    pub must_agree: bool,
}

impl Inventory {
    /// Also gives the settings, as far as they could be read. Nothing that it finds is an error.
    pub fn take(nccl: Option<&Path>) -> (Settings, Self) {
        let mut inventory = Self::default();
        let (settings, warnings) =
            load_settings().unwrap_or_else(|error| (Settings::default(), vec![error.to_string()]));
        inventory.advice.extend(warnings);
        inventory.add("collbench", env!("CARGO_PKG_VERSION"), true);
        inventory.add(
            "kernel",
            std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim(),
            true,
        );
        inventory.add_gpus();
        inventory.add_cuda_libraries();
        let library = nccl.map_or_else(Library::find, Library::at);
        inventory.add_found("NCCL", library.clone().map(|library| library.version.to_string()));
        library.iter().for_each(|library| inventory.add("NCCL's path", library.path.display(), false));
        inventory.add_rdma();
        inventory.add_fabric(&settings);
        inventory.add_topology(&settings);
        for (name, setting) in settings.iter() {
            inventory.add(name, redact_setting(name, setting.value.trim()), !is_per_host(name));
        }
        (settings, inventory)
    }

    pub fn with_interface(mut self, interface: &Result<Interface, Error>) -> Self {
        self.advice.extend(interface.as_ref().err().map(Error::to_string));
        self.add("interface", interface.as_ref().map_or(MISSING, |interface| &interface.name), false);
        self
    }

    /// The `processes` of its machine divide the GPUs.
    pub fn with_cores(mut self, processes: usize) -> Self {
        if let Some(Cores { usable, .. }) = Cores::own().filter(|_| !self.gpus.is_empty()) {
            self.add("cores for a process", usable, false);
            self.advice.extend(cores::shortage(usable, self.gpus.len().div_ceil(processes) as u32));
        }
        self
    }

    fn add(&mut self, name: &str, value: impl ToString, must_agree: bool) {
        self.items.push(Item { name: name.into(), values: [value.to_string()].into(), must_agree });
    }

    /// The error of a finder says what to install.
    fn add_found(&mut self, name: &str, found: Result<String>) {
        self.add(name, found.as_deref().unwrap_or(MISSING), true);
        self.advice.extend(found.err().map(|error| error.to_string()));
    }

    fn add_gpus(&mut self) {
        let advise = |cause| {
            let advice = "In Slurm, ask for GPUs with --gpus-per-node. In a container, pass them in with --gpus or --nv";
            Error::Unsupported(format!("{cause}, so sweeps run on the CPU. {advice}"))
        };
        self.add_found("CUDA driver", Gpu::driver_version().map_err(advise));
        self.gpus = Gpu::models().unwrap_or_default().into_iter().collect();
        self.add(GPUS, counted(self.gpus.values()), true);
    }

    fn add_cuda_libraries(&mut self) {
        self.add_found("NVRTC", Nvrtc::get().map(|nvrtc| nvrtc.version.clone()));
        // Only --overlap uses it, and only on a GPU.
        if !self.gpus.is_empty() {
            self.add_found("cuBLAS", Cublas::get().map(|cublas| cublas.version.clone()));
        }
    }

    fn add_rdma(&mut self) {
        let ports = rdma::ports();
        self.add(
            "RDMA ports",
            counted(ports.iter().map(|port| format!("{}, {}", port.rate, port.state))),
            true,
        );
        if !ports.is_empty() {
            self.advice.extend(rdma::obstacle());
            let limit = locked_memory_limit();
            self.add(
                "locked memory",
                limit.map_or("unlimited".into(), collbench_core::collective::size::format),
                true,
            );
            self.advice
                .extend(limit.map(|_| "RDMA registers memory, which needs `ulimit -l unlimited`".into()));
        }
    }

    /// Its absence draws advice only where there is a sign that it is wanted.
    fn add_fabric(&mut self, settings: &Settings) {
        self.add("libfabric", fabric::version().as_deref().unwrap_or(MISSING), true);
        match Provider::detect(settings) {
            Ok(Provider { name, adapters, .. }) => {
                self.add("fabric", counted(adapters.iter().map(|_| &name)), true);
                let names = Vec::from_iter(adapters.iter().map(|adapter| adapter.name.as_str()));
                self.add("fabric's adapters", names.join(", "), false);
            }
            Err(cause) => {
                self.add("fabric", "none", true);
                let is_wanted =
                    !rdma::ports().is_empty() || std::env::var_os(fabric::PROVIDER_VARIABLE).is_some();
                self.advice.extend(is_wanted.then(|| format!("--transport fabric: {cause}")));
            }
        }
    }

    /// Adds warnings such as that of a PCIe link which has trained below its maximum.
    fn add_topology(&mut self, settings: &Settings) {
        let mut warnings = Warnings::default();
        let mut detect = || {
            let file = topology_file(Path::new("/"), settings)?;
            let detector =
                Detector::new(this_host(), file.as_ref(), NetworkKind::Fastest, settings, &mut warnings)?;
            detector.whole_host(&mut warnings).machine(&mut warnings)
        };
        if !self.gpus.is_empty() {
            self.advice.extend(detect().err().map(|error| error.to_string()));
            self.advice.extend(warnings.lines());
        }
    }

    /// One inventory that stands for several processes of a node, or for several such nodes.
    pub fn merge(all: &[Self]) -> Self {
        let mut merged = Self::default();
        for item in all.iter().flat_map(|inventory| &inventory.items) {
            match merged.items.iter_mut().find(|known| known.name == item.name) {
                Some(known) => known.values.extend(item.values.iter().cloned()),
                None => merged.items.push(item.clone()),
            }
        }
        let gpus: BTreeMap<_, _> = all.iter().flat_map(|inventory| &inventory.gpus).collect();
        for item in &mut merged.items {
            if item.name == GPUS && !gpus.is_empty() {
                item.values = [counted(gpus.values())].into();
            } else if all.iter().any(|inventory| inventory.items.iter().all(|own| own.name != item.name)) {
                item.values.insert("-".into());
            }
        }
        merged.advice = all.iter().flat_map(|inventory| inventory.advice.iter().cloned()).collect();
        merged
    }
}

/// Such as `7 × H100; 1 × A100`.
fn counted(things: impl Iterator<Item = impl ToString>) -> String {
    let mut counts: BTreeMap<String, u32> = BTreeMap::new();
    things.for_each(|thing| *counts.entry(thing.to_string()).or_default() += 1);
    let list = Vec::from_iter(counts.iter().map(|(thing, count)| format!("{count} × {thing}")));
    if list.is_empty() { "none".into() } else { list.join("; ") }
}

fn locked_memory_limit() -> Option<u64> {
    let limits = std::fs::read_to_string("/proc/self/limits").ok()?;
    limits
        .lines()
        .find_map(|line| line.strip_prefix("Max locked memory"))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}
