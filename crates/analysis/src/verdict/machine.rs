//! What a group of ranks ran on, as far as the run tells.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use collbench_core::collective::Backend;
use collbench_core::collective::names::counted;
use collbench_run::{Row, Run, host_of};
use serde::Serialize;

use crate::nodes::hosts;

/// The fabric of nodes that form one NVLink domain.
pub const NVLINK_DOMAIN: &str = "nvlink-multinode";

/// The hardware of one communicator.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Machine {
    /// As [`gpu_model`] spells it. `None` if the run does not tell.
    pub gpu: Option<String>,
    pub ranks: u32,
    pub nodes: u32,
    /// What joins the nodes, such as `efa` or `roce`. `None` for one node, and if it is not known.
    pub fabric: Option<String>,
}

/// The GPU models on each of a run's hosts.
pub struct Inventory<'a> {
    run: &'a Run,
    models: HashMap<&'a str, BTreeSet<String>>,
    fabric: Option<&'a str>,
}

/// A GPU's name without its vendor and its memory: `H100` for `NVIDIA H100 80GB HBM3`. The SXM or OAM part has the bare
/// name, also if air-cooled (`AC`) or in a virtual machine (`VF`). Every other word stays, as in `H100 PCIE`.
pub fn gpu_model(name: &str) -> String {
    let is_memory = |word: &str| word.strip_suffix("GB").is_some_and(|size| size.parse::<u32>().is_ok());
    let tells_models_apart = |word: &&str| {
        !["", "NVIDIA", "TESLA", "AMD", "INSTINCT", "OAM", "AC", "VF"].contains(word)
            && !word.starts_with("SXM")
            && !word.starts_with("HBM")
            && !is_memory(word)
    };
    Vec::from_iter(name.to_uppercase().split([' ', '-']).filter(tells_models_apart)).join(" ")
}

impl Machine {
    /// What all of a GPU's NVLinks carry in one direction.
    pub(super) fn nvlink_gb_s(&self) -> Option<f64> {
        match self.gpu.as_deref()? {
            "V100" => Some(150.0),
            "A100" => Some(300.0),
            "H100" | "H200" => Some(450.0),
            "B200" | "B300" | "GB200" | "GB300" => Some(900.0),
            _ => None,
        }
    }
}

impl<'a> Inventory<'a> {
    /// `fabric` is what the user says joins the nodes.
    pub fn of(run: &'a Run, fabric: Option<&'a str>) -> Self {
        let mut models = HashMap::<_, BTreeSet<_>>::new();
        for device in run.info.devices.iter().chain(run.info.resumed.iter().flat_map(|part| &part.devices)) {
            let model = Some(gpu_model(&device.name)).filter(|model| !model.is_empty());
            models.entry(device.host.as_str()).or_default().extend(model);
        }
        Self { run, models, fabric }
    }

    /// Where a group's timed rows ran. There must be one.
    pub fn machine(&self, rows: &[&Row]) -> Machine {
        let (row, cell) = (rows[0], &rows[0].cell);
        // Without links of their own, these must never pass for the GPUs that they are named after.
        let gpu = match cell.backend {
            Backend::Cpu => Some("CPU".into()),
            _ if row.shared_gpu => Some(format!("shared {}", self.gpu(row).unwrap_or("GPU".into()))),
            _ if row.virtual_nodes => Some(format!("virtual {}", self.gpu(row).unwrap_or("GPU".into()))),
            _ => self.gpu(row),
        };
        let is_one_domain = rows.iter().any(|row| row.used.nccl_nodes == Some(1));
        let fabric = if is_one_domain { Some(NVLINK_DOMAIN) } else { self.fabric };
        let fabric = fabric.filter(|_| cell.nodes > 1).map(String::from);
        Machine { gpu, ranks: cell.ranks, nodes: cell.nodes, fabric }
    }

    /// Several models are joined by `+`.
    fn gpu(&self, row: &Row) -> Option<String> {
        // A log's test that names no host may have run on none of those that other tests name.
        if row.location.nodes.is_empty() && !self.run.is_folder() {
            return None;
        }
        let mut models = BTreeSet::new();
        for node in hosts(self.run, row) {
            let known = self.models.get(host_of(node)).filter(|models| !models.is_empty())?;
            models.extend(known.iter().map(String::as_str));
        }
        (!models.is_empty()).then(|| Vec::from_iter(models).join(" + "))
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let ranks = match &self.gpu {
            Some(gpu) => format!("{} x {gpu}", self.ranks),
            // One node is what is assumed of a log that does not tell.
            None if self.nodes == 1 => return counted(self.ranks, "rank").fmt(formatter),
            None => counted(self.ranks, "rank"),
        };
        let fabric = self.fabric.as_ref().map_or(String::new(), |fabric| format!(", {fabric}"));
        write!(formatter, "{ranks} on {}{fabric}", counted(self.nodes, "node"))
    }
}
