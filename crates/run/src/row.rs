//! The row that measuring a cell gives.

use collbench_core::collective::{Algorithm, AlgorithmId, Protocol, Transport};
use collbench_core::named_enum;
use serde::{Deserialize, Serialize};

use super::{Cell, Location, Overlap, Timing};

/// The outcome of one cell.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub cell: Cell,
    pub location: Location,
    pub shared_gpu: bool,
    pub virtual_nodes: bool,
    pub used: Used,
    pub status: Status,
    pub note: String,
    /// Only `ok` rows have one.
    pub timing: Option<Timing>,
    /// The host's cores for each rank that stayed idle while it was timed. Only NCCL's rows have that.
    pub spare_cores: Option<f64>,
    /// Wrong elements over all ranks. `None` if nothing was checked.
    pub wrong: Option<u64>,
    /// The trace of the cell's first traced operation.
    pub trace_id: Option<u128>,
    /// Every row of a sweep with `--overlap` has one.
    pub overlap: Option<Overlap>,
}

/// What ran. What the engine did not report is `None`, and never a guess.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Used {
    pub algorithm: Option<AlgorithmId>,
    pub protocol: Option<Protocol>,
    pub channels: Option<u32>,
    /// The CPU has no thread blocks.
    pub threads: Option<u32>,
    /// The size of each of the native engine's FIFOs.
    pub fifo_bytes: Option<u64>,
    /// The slowest kind of link.
    pub transport: Option<Transport>,
    /// The node count that NCCL gives a tuner, in which an NVLink domain is one node.
    pub nccl_nodes: Option<u32>,
    /// The file name of a site's or a vendor's tuner plugin that was loaded when NCCL chose.
    pub tuner: Option<String>,
    /// The swept variables that NCCL had not read when the cell ran.
    pub unread: Vec<String>,
}

impl Used {
    /// From what NCCL tells a profiler plugin about a collective.
    pub fn of_nccl(algorithm: &str, protocol: &str, channels: u8, warps: u8) -> Self {
        use Algorithm::{CollNetChain, CollNetDirect, Nvls};
        let known = AlgorithmId::from(algorithm).built_in().filter(|known| known.is_in_nccl());
        // NCCL gives no channels for what runs on SHARP. Otherwise, a record without them is a symmetric kernel's, in
        // which some releases fill in nothing.
        if channels == 0 && !matches!(known, Some(CollNetDirect | CollNetChain | Nvls)) {
            return Self::default();
        }
        let ran = match known {
            Some(known) => known.into(),
            None if protocol.is_empty() => AlgorithmId::Other(format!("symmetric:{algorithm}")),
            None => algorithm.into(),
        };
        Self {
            algorithm: (!algorithm.is_empty()).then_some(ran),
            protocol: protocol.parse().ok(),
            channels: Some(channels.into()).filter(|&channels| channels > 0),
            threads: (warps > 0).then(|| 32 * u32::from(warps)),
            ..Self::default()
        }
    }
}

named_enum! {
    pub enum Status as "status" {
        Ok = "ok",
        Wrong = "wrong",
        Timeout = "timeout",
        Failed = "failed",
        Skipped = "skipped",
    }
}

impl Cell {
    pub fn is_msccl(&self) -> bool {
        self.algorithm.msccl().is_some()
    }
}

impl Row {
    /// The time that tuning lowers: until both have finished if a GEMM overlapped it, and else the operation's.
    pub fn cost(&self) -> Option<Timing> {
        self.overlap.map_or(self.timing, |overlap| Some(overlap.times?.both))
    }

    /// Algorithm bandwidth in bytes a second.
    pub fn algorithm_bandwidth(&self) -> Option<f64> {
        self.timing.map(|timing| self.cell.bytes as f64 / (timing.median_us * 1e-6))
    }

    /// Bus bandwidth in bytes a second.
    pub fn bus_bandwidth(&self) -> Option<f64> {
        Some(self.algorithm_bandwidth()? * self.cell.collective.bus_factor(self.cell.ranks))
    }
}
