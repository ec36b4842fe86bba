//! The kind of link between each pair of ranks, found by asking the driver and by trying.

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::collective::Transport;
use collbench_core::settings::Settings;
use collbench_core::{Error, Result};
use collbench_topology::Wiring;
use serde::{Deserialize, Serialize};

use super::survey::beyond_p2p_level;
use crate::device::cuda::{Gpu, PeerAccess, Uuid};
use crate::device::{Device, Memory, MemoryHandle, ipc};
use crate::job::Job;

/// The hardware queues that CUDA uses unless it is told otherwise, and the most it can have.
const DEFAULT_QUEUES: u32 = 8;
const MAX_QUEUES: u32 = 32;
const THROUGH_HOST: PeerLink =
    PeerLink { transport: Transport::Shm, tears_lines: Some("goes through host memory") };

pub struct Links {
    places: Vec<RankLocation>,
    /// Between the ranks of a node, the higher first, if they are on GPUs and use no proxy.
    between_gpus: BTreeMap<(u32, u32), PeerLink>,
    /// The pairs among those that lack P2P, and why.
    without_p2p: BTreeMap<(u32, u32), &'static str>,
    /// What joins nodes.
    network: Transport,
    /// Whether even the ranks of one node talk through it.
    is_all_network: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PeerLink {
    pub transport: Transport,
    /// Why LL128 could corrupt data here, if it could.
    pub tears_lines: Option<&'static str>,
}

#[derive(Clone, Serialize, Deserialize)]
struct RankLocation {
    node: u32,
    /// The operating system's process. Ranks that join by an id may be several of the job's, and yet share one.
    process: u64,
    gpu: Option<GpuInfo>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct GpuInfo {
    uuid: Uuid,
    /// In its own process.
    ordinal: u32,
    architecture: u32,
    multiprocessors: u32,
    gpu_sharing: GpuSharing,
}

/// How many ranks use a GPU, with those of communicators that run beside this one. 0 counts only this one's.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct GpuSharing {
    /// In all processes.
    pub all: u32,
    /// In this rank's process.
    pub of_this_process: u32,
}

impl Links {
    /// All ranks of `job` call this. It enables peer access between the GPUs of a node. With `forced`, every
    /// link inside a node is of that kind. But a fabric is for the links between nodes, if there are any.
    pub fn agree(
        job: &Job,
        device: &Device,
        wiring: &Wiring,
        gpu_sharing: GpuSharing,
        forced: Option<Transport>,
        settings: &Settings,
    ) -> Result<Self> {
        let (rank, process) = (job.rank(), job.member(job.rank()).process);
        let neighbours = wiring.neighbours(rank).0;
        let network = forced.filter(|kind| kind.uses_proxy()).unwrap_or(Transport::Tcp);
        let forced = forced.filter(|&kind| kind != Transport::Fabric || wiring.nodes().len() == 1);
        let is_all_network = forced == Some(network);
        let exports = !is_all_network && neighbours.iter().any(|&other| job.member(other).process != process);
        let introduce = || {
            exports.then(ipc::start).transpose()?;
            let place = RankLocation {
                node: wiring.node_of(rank),
                process: MemoryHandle::own_process()?,
                gpu: device.gpu().map(|gpu| GpuInfo::of(gpu, gpu_sharing)).transpose()?,
            };
            Ok((place, (exports && device.gpu().is_some()).then(|| Memory::on(device, 8)).transpose()?))
        };
        let own = introduce().map_err(|error| job.blame(error));
        let told = own.clone().map(|(place, sample)| (place, sample.map(|sample| sample.handle())));
        let (places, samples): (Vec<RankLocation>, Vec<Option<MemoryHandle>>) =
            job.agree(told)?.into_iter().unzip();
        if places.iter().any(|place| place.gpu.is_some() != device.gpu().is_some()) {
            return Err(Error::Invalid("the ranks must be all on GPUs or all on the host".into()));
        }

        let (between_gpus, without_p2p) = Default::default();
        let mut links = Self { places, between_gpus, without_p2p, network, is_all_network };
        if let Some(ordinal) = device.ordinal() {
            let barred = match forced.is_none() && pairs(wiring).any(|pair| !links.share_device(pair)) {
                true => beyond_p2p_level(job, wiring, ordinal, settings)?,
                false => Vec::new(),
            };
            let reach = |other: &u32| match barred.contains(other) {
                true => Ok(PeerAccess::Barred),
                false => links.reach(rank, device, *other, samples[*other as usize]),
            };
            let reaches = neighbours.iter().filter(|_| !is_all_network).map(reach).collect();
            let reaches =
                job.agree(links.check_queues(rank).and(reaches).map_err(|error| job.blame(error)))?;
            links.join_gpus(wiring, &reaches, forced == Some(Transport::Shm));
        }
        forced.map(|forced| links.check_forced(wiring, forced)).transpose()?;
        Ok(links)
    }

    /// Containers and control groups can forbid what the hardware allows, so another process's `sample` is opened.
    fn reach(
        &self,
        rank: u32,
        device: &Device,
        other: u32,
        sample: Option<MemoryHandle>,
    ) -> Result<PeerAccess> {
        let (own, theirs) = (&self.places[rank as usize], &self.places[other as usize]);
        let Some((gpu, peer)) = device.gpu().zip(theirs.gpu) else { return Ok(PeerAccess::None) };
        let is_apart = own.process != theirs.process;
        if is_apart && sample.is_none_or(|sample| Memory::import(sample, device).is_err()) {
            let is_hidden = !Gpu::uuids()?.contains(&peer.uuid);
            return Ok(if is_hidden { PeerAccess::Confined } else { PeerAccess::None });
        }
        if gpu.uuid()? == peer.uuid {
            return Ok(PeerAccess::SameGpu);
        }
        if is_apart { gpu.link_to(peer.uuid) } else { gpu.reach(Gpu::open(peer.ordinal)?) }
    }

    /// `reaches` has each rank's reach to each rank of its node.
    fn join_gpus(&mut self, wiring: &Wiring, reaches: &[Vec<PeerAccess>], through_host: bool) {
        let reach = |from: u32, to: u32| reaches[from as usize].get(wiring.neighbours(to).1).copied();
        for (first, second) in pairs(wiring) {
            if let Some(reach) = reach(first, second).min(reach(second, first)) {
                let [first_place, second_place] = [first, second].map(|rank| &self.places[rank as usize]);
                let path =
                    if through_host { THROUGH_HOST } else { PeerLink::of(reach, first_place, second_place) };
                self.between_gpus.insert((first, second), path);
                let obstacle = reach.obstacle().filter(|_| !through_host);
                self.without_p2p.extend(obstacle.map(|cause| ((first, second), cause)));
            }
        }
    }

    fn check_forced(&self, wiring: &Wiring, forced: Transport) -> Result<()> {
        let kinds =
            pairs(wiring).map(|(first, second)| (first, second, self.between(first, second).transport));
        let refusal = |cause| Err(Error::invalid(format!("--transport {forced}"), cause));
        match kinds.clone().find(|&(.., kind)| kind != forced) {
            Some((first, second, kind)) => {
                refusal(format!("ranks {second} and {first} are joined by {kind}, and cannot use it"))
            }
            None if !forced.uses_proxy() && kinds.count() == 0 => refusal("no two ranks share a node".into()),
            None => Ok(()),
        }
    }

    /// Kernels in one hardware queue wait for each other, so ranks that shared one would deadlock.
    fn check_queues(&self, rank: u32) -> Result<()> {
        let set = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok().and_then(|text| text.parse().ok());
        let queues = set.unwrap_or(DEFAULT_QUEUES).min(MAX_QUEUES);
        let process = self.places[rank as usize].process;
        let own = self.on_device_of(rank).filter(|place| place.process == process).count() as u32;
        // The null stream takes one.
        match own.max(self.gpu_sharing(rank).of_this_process) {
            sharing if sharing >= MAX_QUEUES => Err(Error::Unsupported(format!(
                "{sharing} ranks cannot share a GPU: the limit is {}",
                MAX_QUEUES - 1
            ))),
            sharing if sharing > 1 && sharing >= queues => Err(Error::Unsupported(format!(
                "{sharing} ranks on one GPU need CUDA_DEVICE_MAX_CONNECTIONS={MAX_QUEUES}, and it is {queues}"
            ))),
            _ => Ok(()),
        }
    }

    pub fn ranks(&self) -> u32 {
        self.places.len() as u32
    }

    /// The rank after the last is the CollNet switch, which is a node of its own.
    pub fn between(&self, first: u32, second: u32) -> PeerLink {
        let whole = |transport| PeerLink { transport, tears_lines: None };
        match (self.places.get(first as usize), self.places.get(second as usize)) {
            (Some(place), _) if first == second => {
                whole(place.gpu.map_or(Transport::Shm, |_| Transport::Device))
            }
            (Some(place), Some(other)) if place.node == other.node && !self.is_all_network => {
                let between_gpus = self.between_gpus.get(&(first.max(second), first.min(second)));
                between_gpus.copied().unwrap_or(whole(Transport::Shm))
            }
            _ => whole(self.network),
        }
    }

    pub fn is_all_network(&self) -> bool {
        self.is_all_network
    }

    /// Whether two ranks are in different processes. The switch is in rank 0's.
    pub fn are_apart(&self, first: u32, second: u32) -> bool {
        let process = |rank: u32| self.places[(rank % self.ranks()) as usize].process;
        process(first) != process(second)
    }

    /// Whether two ranks are on one GPU, or both on the host.
    fn share_device(&self, (first, second): (u32, u32)) -> bool {
        let uuid = |rank: u32| self.places[rank as usize].gpu.map(|gpu| gpu.uuid);
        uuid(first) == uuid(second)
    }

    /// Whether any two ranks of the job are on one GPU.
    pub fn has_shared_gpu(&self) -> bool {
        let mut seen = BTreeSet::new();
        self.places
            .iter()
            .filter_map(|place| place.gpu)
            .any(|gpu| gpu.gpu_sharing.all > 1 || !seen.insert(gpu.uuid))
    }

    /// The pairs of a node's GPUs that lack P2P, the higher rank first.
    pub fn without_p2p(&self) -> Vec<(u32, u32)> {
        self.without_p2p.keys().copied().collect()
    }

    /// One for each reason why GPUs have had to take shared memory.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let mut by_cause: BTreeMap<_, Vec<_>> = BTreeMap::new();
        self.without_p2p.iter().for_each(|(&pair, &cause)| by_cause.entry(cause).or_default().push(pair));
        by_cause.into_iter().map(|(cause, pairs)| {
            let (higher, lower) = pairs[0];
            let more = if pairs.len() > 1 {
                format!(", as do {} more pairs", pairs.len() - 1)
            } else {
                String::new()
            };
            format!("ranks {lower} and {higher} talk through host memory{more}: {cause}")
        })
    }

    /// How many ranks use `rank`'s device.
    pub fn sharing(&self, rank: u32) -> u32 {
        (self.on_device_of(rank).count() as u32).max(self.gpu_sharing(rank).all)
    }

    /// Whether any two ranks are in one process and on one GPU.
    pub fn has_shared_context(&self) -> bool {
        let mut contexts = BTreeSet::new();
        self.places
            .iter()
            .any(|place| place.gpu.is_some_and(|gpu| !contexts.insert((place.process, gpu.uuid))))
    }

    /// What a sub-communicator must know of the ranks that use `rank`'s GPU.
    pub fn sharing_for_split(&self, rank: u32) -> GpuSharing {
        GpuSharing { all: self.sharing(rank), ..self.gpu_sharing(rank) }
    }

    fn gpu_sharing(&self, rank: u32) -> GpuSharing {
        self.places[rank as usize].gpu.map(|gpu| gpu.gpu_sharing).unwrap_or_default()
    }

    fn on_device_of(&self, rank: u32) -> impl Iterator<Item = &RankLocation> {
        let uuid = |place: &RankLocation| place.gpu.map(|gpu| gpu.uuid);
        let own = uuid(&self.places[rank as usize]);
        self.places.iter().filter(move |place| uuid(place) == own)
    }

    /// The most blocks that every rank may launch. The host has none.
    pub fn blocks(&self) -> Option<u32> {
        let mut shares: BTreeMap<Uuid, (GpuInfo, u32)> = BTreeMap::new();
        for gpu in self.places.iter().filter_map(|place| place.gpu) {
            shares.entry(gpu.uuid).or_insert((gpu, 0)).1 += 1;
        }
        shares.values().map(|&(gpu, ranks)| gpu.multiprocessors / ranks.max(gpu.gpu_sharing.all)).min()
    }

    /// Whether every rank can address the buffers of all ranks of its node.
    pub fn allows_zero_copy(&self) -> bool {
        !self.is_all_network && self.between_gpus.values().all(|path| path.transport != Transport::Shm)
    }

    /// The same, where that node is the whole job.
    pub fn can_all_address_each_other(&self) -> bool {
        self.allows_zero_copy() && (1..self.ranks()).all(|peer| !self.between(0, peer).transport.uses_proxy())
    }

    /// Why LL128 is not safe between some two ranks, if it is not.
    pub fn ll128_hazard(&self) -> Option<String> {
        self.between_gpus.iter().find_map(|((first, second), path)| {
            Some(format!(
                "the path from rank {second} to rank {first} {}, which may tear LL128's 128-byte stores",
                path.tears_lines?
            ))
        })
    }
}

/// Each two ranks of a node, the higher first.
fn pairs(wiring: &Wiring) -> impl Iterator<Item = (u32, u32)> + Clone {
    wiring.nodes().iter().flat_map(|local| {
        (0..local.len()).flat_map(move |at| local[..at].iter().map(move |&lower| (local[at], lower)))
    })
}

impl GpuInfo {
    fn of(gpu: &Gpu, gpu_sharing: GpuSharing) -> Result<Self> {
        let Gpu { ordinal, architecture, multiprocessors, .. } = *gpu;
        Ok(Self { uuid: gpu.uuid()?, ordinal, architecture, multiprocessors, gpu_sharing })
    }
}

impl PeerAccess {
    /// Why there is none, if there is none.
    fn obstacle(self) -> Option<&'static str> {
        Some(match self {
            Self::Barred => {
                "NCCL_P2P_LEVEL, which by default stops at a CPU, or NCCL_P2P_DISABLE rules out P2P"
            }
            Self::Confined => {
                "their processes cannot see each other's GPU. With srun, use --gpus-per-node and not --gpus-per-task"
            }
            Self::TooManyPeers => "a GPU has as many peers as CUDA allows",
            Self::None => "the driver refuses P2P or CUDA IPC between them",
            Self::Unseen | Self::Pcie | Self::NvLink | Self::SameGpu => return None,
        })
    }
}

impl PeerLink {
    fn of(reach: PeerAccess, first: &RankLocation, second: &RankLocation) -> Self {
        let architecture = |place: &RankLocation| place.gpu.map(|gpu| gpu.architecture);
        let tears_lines = match reach {
            PeerAccess::Barred | PeerAccess::Confined | PeerAccess::TooManyPeers | PeerAccess::None => {
                return THROUGH_HOST;
            }
            PeerAccess::Unseen => Some("is unknown, since their processes cannot see each other's GPU"),
            PeerAccess::Pcie => Some("is PCIe"),
            PeerAccess::NvLink => {
                (architecture(first) != architecture(second)).then_some("joins unlike GPUs")
            }
            PeerAccess::SameGpu => None,
        };
        let transport = match reach {
            _ if first.process != second.process => Transport::Ipc,
            PeerAccess::SameGpu => Transport::Device,
            _ => Transport::Peer,
        };
        Self { transport, tears_lines }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ranks 0 and 1 share a process, rank 2 has another on their node, and rank 3 is on a second node.
    fn links(from_last: [PeerAccess; 3], through_host: bool) -> (Links, Wiring) {
        let wiring = Wiring::of_nodes(vec![vec![0, 1, 2], vec![3]]);
        let place = |(process, rank): (u64, u32)| {
            let gpu = GpuInfo {
                uuid: [rank as u8; 16],
                ordinal: rank,
                architecture: 90,
                multiprocessors: 132,
                gpu_sharing: GpuSharing::default(),
            };
            RankLocation { node: wiring.node_of(rank), process, gpu: Some(gpu) }
        };
        let places = [0, 0, 1, 2].into_iter().zip(0..).map(place).collect();
        let (between_gpus, without_p2p) = Default::default();
        let mut links =
            Links { places, between_gpus, without_p2p, network: Transport::Tcp, is_all_network: false };
        let reaches = [
            vec![PeerAccess::NvLink; 3],
            vec![PeerAccess::NvLink; 3],
            from_last.into(),
            vec![PeerAccess::SameGpu],
        ];
        links.join_gpus(&wiring, &reaches, through_host);
        (links, wiring)
    }

    fn kinds(links: &Links) -> [Transport; 5] {
        [(0, 1), (2, 0), (1, 2), (2, 3), (0, 4)].map(|(first, second)| links.between(first, second).transport)
    }

    #[test]
    fn each_link_gets_the_best_transport_that_works_both_ways() {
        use Transport::{Ipc, Peer, Shm, Tcp};
        let (nvlink, _) = links([PeerAccess::NvLink; 3], false);
        assert_eq!(kinds(&nvlink), [Peer, Ipc, Ipc, Tcp, Tcp]);
        assert!(nvlink.ll128_hazard().is_none() && nvlink.allows_zero_copy());
        let (confined, _) = links([PeerAccess::None, PeerAccess::NvLink, PeerAccess::SameGpu], false);
        assert_eq!(kinds(&confined), [Peer, Shm, Ipc, Tcp, Tcp]);
        assert!(!confined.allows_zero_copy());
        assert_eq!(kinds(&links([PeerAccess::NvLink; 3], true).0), [Shm, Shm, Shm, Tcp, Tcp]);
    }

    #[test]
    fn a_fall_back_to_host_memory_is_explained() {
        let warnings = |from_last, through_host| Vec::from_iter(links(from_last, through_host).0.warnings());
        assert!(
            warnings([PeerAccess::Pcie; 3], false).is_empty()
                && warnings([PeerAccess::None; 3], true).is_empty()
        );
        let [confined] = &warnings([PeerAccess::Confined; 3], false)[..] else { panic!() };
        assert!(confined.starts_with("ranks 0 and 2 talk through host memory, as do 1 more pairs: their"));
        assert!(confined.contains("use --gpus-per-node"));
        let crowded = [PeerAccess::Pcie, PeerAccess::TooManyPeers, PeerAccess::SameGpu];
        let expected = "ranks 1 and 2 talk through host memory: a GPU has as many peers as CUDA allows";
        assert_eq!(warnings(crowded, false), [expected]);
        let (links, _) = links(crowded, false);
        assert_eq!((links.between(1, 2).transport, links.without_p2p()), (Transport::Shm, vec![(2, 1)]));
    }

    #[test]
    fn ranks_of_other_communicators_take_their_share_of_a_gpu() {
        let (mut links, _) = links([PeerAccess::NvLink; 3], false);
        assert_eq!((links.sharing(1), links.blocks(), links.has_shared_gpu()), (1, Some(132), false));
        links.places[1].gpu.as_mut().unwrap().gpu_sharing = GpuSharing { all: 40, of_this_process: 32 };
        assert_eq!((links.sharing(0), links.sharing(1), links.blocks()), (1, 40, Some(3)));
        assert!(links.has_shared_gpu());
        assert!(links.check_queues(0).is_ok() && links.check_queues(1).is_err());
    }

    #[test]
    fn a_path_that_can_tear_lines_rules_out_ll128() {
        let hazard = |reach| links([reach; 3], false).0.ll128_hazard().unwrap();
        assert!(hazard(PeerAccess::None).contains("rank 0 to rank 2 goes through host memory"));
        assert!(
            hazard(PeerAccess::Pcie).contains("is PCIe") && hazard(PeerAccess::Unseen).contains("is unknown")
        );
    }

    #[test]
    fn a_forced_transport_that_a_link_lacks_is_refused() {
        let (links, wiring) = links([PeerAccess::None; 3], false);
        assert_eq!(
            links.check_forced(&wiring, Transport::Peer).unwrap_err().to_string(),
            "--transport peer: ranks 0 and 2 are joined by shm, and cannot use it"
        );
    }
}
