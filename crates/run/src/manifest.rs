//! `run.json`: what was run, where and with which settings.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use collbench_core::collective::Transport;
use collbench_core::fabric::FabricOutline;
use collbench_core::{Error, Result};
use collbench_files::read_text_up_to;
use serde::{Deserialize, Serialize};

use super::redact::{redact_argument, redact_command, redact_setting, redact_text};
use super::{FORMAT, StoredPlan};

/// The plan may hold a matrix for 1,024 ranks.
const MAX_FILE_BYTES: u64 = 64 << 20;

/// The contents of `run.json`. The types from here down are the stored format: fields may be added,
/// with a default, but never renamed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunInfo {
    pub format: u32,
    /// The `run` label of its metrics, and the seed of its trace ids.
    pub id: String,
    /// RFC 3339, in UTC.
    pub started: String,
    pub command: Vec<String>,
    pub labels: BTreeMap<String, String>,
    /// By component: `collbench`, `cuda_driver`, `nvrtc`.
    pub versions: BTreeMap<String, String>,
    /// The number of cells in the plan.
    pub cells: u32,
    pub shared_gpu: bool,
    pub virtual_nodes: bool,
    pub hosts: Vec<String>,
    /// The architecture of process 0's CPU, such as `x86_64` or `aarch64`.
    #[serde(default)]
    pub processor: Option<String>,
    pub transports: Vec<String>,
    #[serde(default)]
    pub links: Vec<StoredLinks>,
    /// `None` for a single process.
    #[serde(default)]
    pub job: Option<StoredJob>,
    #[serde(default)]
    pub topologies: Vec<StoredTopology>,
    pub devices: Vec<RankDevice>,
    pub settings: Vec<StoredSetting>,
    pub plan: StoredPlan,
    #[serde(default)]
    pub resumed: Vec<StoredResumption>,
}

/// A later part of a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredResumption {
    pub started: String,
    pub first_cell: u32,
    /// The cell in which the part before it crashed, if it did.
    pub crashed_cell: Option<u32>,
    /// Empty if they were those of the first part.
    pub devices: Vec<RankDevice>,
}

/// Where a rank ran.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankDevice {
    pub rank: u32,
    pub node: u32,
    pub host: String,
    pub name: String,
    /// The GPU's number on its host. `None` on the CPU.
    pub ordinal: Option<u32>,
    /// The ports nearest to its GPU. They are looked up only for a job that is split.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nic: Option<String>,
}

/// A setting in effect, and where its value came from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredSetting {
    pub name: String,
    pub value: String,
    pub origin: String,
}

/// One rank's links to a run of consecutive peers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredLinks {
    pub rank: u32,
    pub first_peer: u32,
    pub last_peer: u32,
    pub transport: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredJob {
    pub launcher: String,
    pub processes: u32,
    /// Where they met, and how they proved that they belong.
    pub met: String,
    /// Each node's `NCCL_HOSTID`, if any has one. It tells apart the nodes of one host.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub host_ids: Vec<String>,
}

/// What one engine's ranks found of their machine. It also travels in control messages, which can skip no field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredTopology {
    pub engine: super::Engine,
    /// Of a split's groups, it describes the first.
    #[serde(default)]
    pub split: super::Split,
    /// The most channels that the native engine's `auto` uses, and why.
    pub channels: Option<u32>,
    pub why: Option<String>,
    /// The modelled bus bandwidth of all searched rings, if the ranks had a GPU each and real nodes.
    pub ceiling_gb_s: Option<f32>,
    pub warnings: Vec<String>,
    #[serde(default)]
    pub fabric: Option<FabricOutline>,
}

impl StoredLinks {
    /// Those to the peers above `rank`, since a link is the same both ways.
    pub fn of(rank: u32, peers: impl Iterator<Item = (u32, Transport)>) -> Vec<Self> {
        let above = Vec::from_iter(peers.filter(|&(peer, _)| peer > rank));
        let describe = |run: &[(u32, Transport)]| Self {
            rank,
            first_peer: run[0].0,
            last_peer: run[run.len() - 1].0,
            transport: run[0].1.to_string(),
        };
        above.chunk_by(|a, b| a.1 == b.1).map(describe).collect()
    }
}

impl RunInfo {
    /// Names a run that starts now, and removes the secrets from what its sweep says about itself.
    pub(super) fn starting_now(self) -> Self {
        let started = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let id = format!("{}-{:08x}", started.replace(['-', ':'], ""), fastrand::u32(..));
        let processor = Some(std::env::consts::ARCH.into());
        Self { format: FORMAT, id, started, processor, ..self }.redacted()
    }

    /// Every description passes through here, whether it is new or was read from a file.
    pub(super) fn redacted(mut self) -> Self {
        self.command = redact_command(&self.command);
        self.plan.paths_mut().for_each(|path| *path = redact_argument(path));
        let settings = self.settings.iter_mut().map(|setting| (&setting.name, &mut setting.value));
        for (name, value) in settings.chain(&mut self.labels) {
            *value = redact_setting(name, value);
        }
        for warning in self.topologies.iter_mut().flat_map(|topology| &mut topology.warnings) {
            *warning = redact_text(warning);
        }
        self
    }

    pub(super) fn read(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let text = read_text_up_to(path, MAX_FILE_BYTES)?;
        let malformed = |cause| Error::invalid(path.display(), cause);
        // The version comes first: a later format may differ in any other field.
        let Version { format } = serde_json::from_str(&text).map_err(malformed)?;
        if format != FORMAT {
            let cause = format!("its format is {format}, and this release of collbench reads {FORMAT}");
            return Err(Error::invalid(path.display(), cause));
        }
        serde_json::from_str(&text).map(Self::redacted).map_err(malformed)
    }

    /// The id of a traced operation's trace. `part` counts from 0 when an operation takes several traces.
    ///
    /// `results.csv` stores these ids, so the arithmetic is part of the format.
    pub fn trace_id(&self, cell: u32, operation: u16, part: u16) -> u128 {
        let fnv = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let run = self.id.bytes().fold(0xcbf2_9ce4_8422_2325, fnv) | 1 << 63;
        // Samplers expect random low bits. Each of these steps is reversible, so ids stay distinct.
        let place = u64::from(cell) << 32 | u64::from(operation) << 16 | u64::from(part);
        let low = (0..3).fold(place ^ run, |bits, _| (bits ^ bits >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        u128::from(run) << 64 | u128::from(low)
    }
}
