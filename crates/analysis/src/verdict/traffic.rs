//! The bytes that really cross a link, where bus bandwidth suggests more. It is defined for a flat ring, and other
//! algorithms move less over the slowest links.

use std::fmt;

use collbench_core::collective::{Algorithm, Collective, size};
use collbench_core::named_enum;
use collbench_run::Row;
use serde::Serialize;

use super::machine::{Machine, NVLINK_DOMAIN};

const MIB: u64 = 1 << 20;

/// What one operation sends over one link, in one direction.
#[derive(Debug, PartialEq, Serialize)]
pub struct Traffic {
    pub link: Link,
    pub bytes: u64,
    pub gb_s: f64,
    /// What the link can carry, if that is known.
    pub limit_gb_s: Option<f64>,
}

named_enum! {
    pub enum Link as "link" {
        /// All NVLinks of one GPU, under NVLS.
        Gpu = "gpu-nvlinks",
        /// All NICs of one node. The bytes are the least that any algorithm sends.
        Node = "node-network",
        /// One GPU's way to the other nodes.
        Nic = "gpu-network",
    }
}

impl Traffic {
    /// `None` where bus bandwidth is the link's real rate, or the run does not tell.
    pub fn of(row: &Row, machine: &Machine) -> Option<Self> {
        let (cell, busbw_gb_s) = (&row.cell, row.bus_bandwidth()? / 1e9);
        let (ranks, nodes) = (f64::from(cell.ranks), f64::from(cell.nodes));
        let algorithm = row.used.algorithm.as_ref().unwrap_or(&cell.algorithm).built_in();
        let nvlink_gb_s = machine.nvlink_gb_s();
        let is_nvls =
            algorithm.map_or(nvlink_gb_s.is_some_and(|it| busbw_gb_s > it), |it| it == Algorithm::Nvls);
        let is_one_domain = cell.nodes <= 1 || machine.fabric.as_deref() == Some(NVLINK_DOMAIN);
        // Several hosts may be one NVLink domain, with no network between them.
        let may_be_one_domain =
            machine.gpu.as_ref().is_none_or(|gpu| gpu.starts_with("GB")) && machine.fabric.is_none();
        let (link, sizes) = match cell.collective {
            // A GPU sends its input to the switch, and then its own part of the sum.
            Collective::AllReduce if is_one_domain && is_nvls => (Link::Gpu, 1.0 + 1.0 / ranks),
            _ if is_one_domain || may_be_one_domain || row.virtual_nodes || cell.ranks <= cell.nodes => {
                return None;
            }
            Collective::AllReduce if algorithm != Some(Algorithm::Ring) => {
                (Link::Node, 2.0 * (nodes - 1.0) / nodes)
            }
            Collective::AllToAll => (Link::Nic, (nodes - 1.0) / nodes),
            _ => return None,
        };
        Some(Self {
            link,
            bytes: (sizes * cell.bytes as f64).round() as u64,
            gb_s: sizes * row.algorithm_bandwidth()? / 1e9,
            limit_gb_s: nvlink_gb_s.filter(|_| link == Link::Gpu),
        })
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let bytes = match self.bytes {
            ..MIB => size::format(self.bytes),
            bytes => size::format((bytes + MIB / 2) / MIB * MIB),
        };
        let gb_s = self.gb_s;
        match self.link {
            Link::Gpu => {
                write!(formatter, "with NVLS, each GPU sends {bytes} over its NVLinks, at {gb_s:.1} GB/s")
            }
            Link::Node => {
                write!(formatter, "each node sends at least {bytes} over the network, at {gb_s:.1} GB/s")
            }
            Link::Nic => write!(formatter, "each GPU sends {bytes} over the network, at {gb_s:.1} GB/s"),
        }?;
        self.limit_gb_s.map_or(Ok(()), |limit| write!(formatter, " of their {limit}"))
    }
}
