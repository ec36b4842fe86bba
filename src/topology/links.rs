//! The kind of link between each pair of ranks.

use std::collections::BTreeMap;

use super::Wiring;
use crate::collective::Transport;
use crate::device::Device;
use crate::device::cuda::PeerPath;
use crate::error::{Error, Result};

/// The hardware queues that CUDA uses unless it is told otherwise, and the most it can have.
const DEFAULT_QUEUES: u32 = 8;
const MAX_QUEUES: u32 = 32;

pub struct Links {
    /// Each rank's node and GPU.
    places: Vec<(u32, Option<u32>)>,
    between_gpus: BTreeMap<(u32, u32), Path>,
    /// The fewest multiprocessors that any rank has to itself.
    blocks: Option<u32>,
}

#[derive(Clone, Copy)]
pub struct Path {
    pub transport: Transport,
    /// Why LL128 could corrupt data here, if it could.
    pub tears_lines: Option<&'static str>,
}

impl Links {
    /// Looks at the devices, and enables peer access between the GPUs of a node.
    pub fn find(devices: &[Device], wiring: &Wiring) -> Result<Self> {
        if devices.iter().any(|device| device.backend() != devices[0].backend()) {
            return Err(Error::Invalid("the ranks must be all on GPUs or all on the host".into()));
        }
        let places =
            devices.iter().zip(0..).map(|(device, rank)| (wiring.node_of(rank), device.ordinal())).collect();
        let mut links = Self { places, between_gpus: BTreeMap::new(), blocks: None };
        for local in wiring.nodes() {
            let gpus =
                local.iter().filter_map(|&rank| devices[rank as usize].gpu()).map(|gpu| (gpu.ordinal, gpu));
            let gpus: BTreeMap<_, _> = gpus.collect();
            for (first, second) in gpus
                .values()
                .flat_map(|first| gpus.range(..first.ordinal).map(move |(_, second)| (first, second)))
            {
                let (transport, tears_lines) = match first.reach(second)?.min(second.reach(first)?) {
                    PeerPath::None => (Transport::Shm, Some("goes through host memory")),
                    PeerPath::Pcie => (Transport::Peer, Some("is PCIe")),
                    PeerPath::NvLink => (
                        Transport::Peer,
                        (first.architecture != second.architecture).then_some("joins unlike GPUs"),
                    ),
                };
                links.between_gpus.insert((first.ordinal, second.ordinal), Path { transport, tears_lines });
            }
        }
        let share =
            |(device, rank): (&Device, u32)| Some(device.gpu()?.multiprocessors / links.sharing(rank));
        links.blocks = devices.iter().zip(0..).filter_map(share).min();
        links.check_queues()?;
        Ok(links)
    }

    /// Kernels in one hardware queue wait for each other, so ranks that shared one would deadlock.
    fn check_queues(&self) -> Result<()> {
        let set = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok().and_then(|text| text.parse().ok());
        let queues = set.unwrap_or(DEFAULT_QUEUES).min(MAX_QUEUES);
        // The null stream takes one.
        match (0..self.ranks())
            .filter(|&rank| self.places[rank as usize].1.is_some())
            .map(|rank| self.sharing(rank))
            .max()
        {
            Some(sharing) if sharing >= MAX_QUEUES => Err(Error::Unsupported(format!(
                "{sharing} ranks cannot share a GPU: the limit is {}",
                MAX_QUEUES - 1
            ))),
            Some(sharing) if sharing > 1 && sharing >= queues => Err(Error::Unsupported(format!(
                "{sharing} ranks on one GPU need CUDA_DEVICE_MAX_CONNECTIONS={MAX_QUEUES}, and it is {queues}"
            ))),
            _ => Ok(()),
        }
    }

    pub fn ranks(&self) -> u32 {
        self.places.len() as u32
    }

    /// The rank after the last is the CollNet switch, which is a node of its own.
    pub fn between(&self, first: u32, second: u32) -> Path {
        let whole = |transport| Path { transport, tears_lines: None };
        match (self.places.get(first as usize), self.places.get(second as usize)) {
            (Some(&(node, gpu)), Some(&(other_node, other_gpu))) if node == other_node => {
                match gpu.zip(other_gpu) {
                    None => whole(Transport::Shm),
                    Some((gpu, other)) if gpu == other => whole(Transport::Device),
                    Some((gpu, other)) => self.between_gpus[&(gpu.max(other), gpu.min(other))],
                }
            }
            _ => whole(Transport::Tcp),
        }
    }

    /// How many ranks use `rank`'s device.
    pub fn sharing(&self, rank: u32) -> u32 {
        self.places.iter().filter(|(_, gpu)| *gpu == self.places[rank as usize].1).count() as u32
    }

    /// The most blocks that every rank may launch. The host has none.
    pub fn blocks(&self) -> Option<u32> {
        self.blocks
    }

    /// Whether every rank can address the buffers of all ranks of its node.
    pub fn allows_zero_copy(&self) -> bool {
        self.between_gpus.values().all(|path| path.transport == Transport::Peer)
    }

    /// Why LL128 is not safe between some two ranks, if it is not.
    pub fn ll128_hazard(&self) -> Option<String> {
        self.between_gpus.iter().find_map(|((first, second), path)| {
            Some(format!(
                "the path from GPU {second} to GPU {first} {}, which may tear LL128's 128-byte stores",
                path.tears_lines?
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_that_can_tear_lines_rules_out_ll128() {
        let links = |transport, tears_lines| Links {
            places: vec![(0, Some(0)), (0, Some(1)), (1, Some(1))],
            between_gpus: [((1, 0), Path { transport, tears_lines })].into(),
            blocks: None,
        };
        let (nvlink, host) =
            (links(Transport::Peer, None), links(Transport::Shm, Some("goes through host memory")));
        assert!(nvlink.ll128_hazard().is_none() && nvlink.allows_zero_copy());
        assert!(
            host.ll128_hazard().unwrap().contains("GPU 0 to GPU 1 goes through host memory")
                && !host.allows_zero_copy()
        );
        let kinds =
            [(0, 1), (1, 0), (1, 2), (0, 3)].map(|(first, second)| nvlink.between(first, second).transport);
        assert_eq!(kinds, [Transport::Peer, Transport::Peer, Transport::Tcp, Transport::Tcp]);
    }
}
