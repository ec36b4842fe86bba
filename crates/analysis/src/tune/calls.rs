//! How `tune` tells calls apart: by what a rule can match, and by what it cannot see.

use std::fmt;

use collbench_core::collective::Collective;
use collbench_core::collective::names::counted;
use collbench_core::settings::is_tunable;
use collbench_run::{Axis, Buffers, Cell, Engine, Row};
use serde::{Deserialize, Serialize};

/// Up to this size, time is all latency, so what holds there holds below it.
pub const LATENCY_BYTES: u64 = 4 << 10;
/// Below this size, few machines need all the channels that their largest calls do.
pub const SATURATING_BYTES: u64 = 64 << 20;

/// A communicator's size. Advice holds only for the shapes that were measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub ranks: u32,
    /// As NCCL counts them for a tuner: an NVLink domain is one.
    pub nodes: u32,
}

/// What one list of rules is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject {
    pub shape: Shape,
    pub collective: Collective,
    /// Symmetric kernels obey the limits and never ask a tuner.
    pub symmetric: bool,
}

/// What tells calls of one subject and size apart, and a rule cannot see, such as their data type. It includes their
/// hosts, since to a tuner those of an NVLink domain are one node, and their split, since like groups may use other links.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Variant(Cell);

impl Shape {
    pub fn of(row: &Row) -> Self {
        Self { ranks: row.cell.ranks, nodes: row.used.nccl_nodes.unwrap_or(row.cell.nodes) }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{} on {}",
            counted(self.ranks as usize, "rank"),
            counted(self.nodes as usize, "node")
        )
    }
}

impl Subject {
    pub fn of(row: &Row) -> Self {
        let cell = &row.cell;
        Self {
            shape: Shape::of(row),
            collective: cell.collective,
            symmetric: cell.buffers == Buffers::Symmetric,
        }
    }

    pub fn takes_rules(self, engine: Engine) -> bool {
        !self.symmetric && (engine == Engine::Native || is_tunable(self.collective))
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.symmetric { "symmetric " } else { "" };
        write!(formatter, "{kind}{} on {}", self.collective, self.shape)
    }
}

impl Variant {
    pub fn of(cell: &Cell) -> Self {
        use Axis::{
            Algorithm, Backend, Bytes, Channels, Collective, Engine, Group, NcclVersion, Protocol, Ranks,
        };
        Self(cell.only(|axis| {
            let is_advised_on = matches!(axis, Collective | Ranks | Bytes | Algorithm | Protocol | Channels);
            !is_advised_on && !matches!(axis, Engine | Backend | NcclVersion | Group)
        }))
    }

    /// What it has that another has not, such as `bf16, in place`.
    pub fn apart_from(&self, other: &Self) -> String {
        let own = Axis::ALL.into_iter().filter(|&axis| self.0.value(axis) != other.0.value(axis));
        let words = |axis: Axis| axis.words(&self.0.value(axis)).unwrap_or(format!("the default {axis}"));
        Vec::from_iter(own.map(words)).join(", ")
    }
}
