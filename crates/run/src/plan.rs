//! The resolved plan in `run.json`. Fields may be added, but never renamed.

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::collective::{Backend, GemmShape, Transport};
use collbench_core::named_enum;
use serde::{Deserialize, Serialize};

use super::{Grid, Matrix};

/// The keys are the names of `sweep`'s flags. What a run does not say is empty, and a log says nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", default)]
pub struct StoredPlan {
    #[serde(flatten)]
    pub flags: PlanFlags,
    #[serde(flatten)]
    pub grid: Grid,
    pub alltoallv: Option<Matrix>,
    /// The values of the `env` axis, if any variable is swept.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<String>,
    pub nccl_lib: Vec<String>,
    /// The checksum of each MSCCL file, by its name.
    pub msccl: BTreeMap<String, String>,
    pub msccl_paths: Vec<String>,
    pub input_files: InputFiles,
}

/// The plan's single values.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", default)]
pub struct PlanFlags {
    pub backend: Option<Backend>,
    pub ranks: Option<u32>,
    pub nodes: Option<u32>,
    pub virtual_nodes: Option<u32>,
    pub transport: Option<Transport>,
    pub rounds: Option<u32>,
    /// A checksum of the job's calls, if only those of the grid are measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workload: Option<String>,
    pub tune: Option<bool>,
    pub zero_copy: Option<bool>,
    pub unalign: Option<u64>,
    pub rotate: Option<bool>,
    pub batch: Option<u64>,
    /// As the flag takes it, such as `25ms`.
    pub cell_time: Option<String>,
    pub timeout: Option<String>,
    pub trace: Option<TraceMode>,
    pub shuffle: Option<u64>,
    pub overlap: Option<GemmShape>,
    pub plant_fault: Option<String>,
    /// In a sentence.
    pub planted_slowdown: Option<String>,
}

/// The files that change times, by the name of the setting that names them.
pub type InputFiles = BTreeMap<String, InputFile>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InputFile {
    /// As the first process that has the file was given it.
    pub path: String,
    /// Hosts may have files of their own.
    pub checksums: BTreeSet<String>,
}

named_enum! {
    pub enum TraceMode as "trace mode" {
        Steps = "steps",
        Off = "off",
        /// The timed batches run the kernels that time every step, and no step is kept. It shows what tracing costs.
        Timed = "timed",
    }
}

impl StoredPlan {
    /// Whether the run is a search, which measures only a part of its grid.
    pub fn is_search(&self) -> bool {
        self.flags.tune == Some(true)
    }

    /// The paths that users gave. A URL among them may hold a secret.
    pub(super) fn paths_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let inputs = self.input_files.values_mut().map(|file| &mut file.path);
        self.nccl_lib.iter_mut().chain(&mut self.msccl_paths).chain(inputs)
    }
}

impl PlanFlags {
    /// Those that the run has, by key, as the flags would give them.
    pub fn spelt(&self) -> BTreeMap<String, String> {
        let Ok(serde_json::Value::Object(flags)) = serde_json::to_value(self) else {
            unreachable!("a struct is an object")
        };
        let spell = |value: serde_json::Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        flags
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key, spell(value)))
            .collect()
    }
}
