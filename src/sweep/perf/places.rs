//! Which GPU and which group each rank of a test gets, by nccl-tests' rules.

use std::collections::BTreeMap;

use collbench_comm::device::{Device, cuda, ipc};
use collbench_comm::job::Job;
use collbench_core::collective::Backend;
use collbench_core::collective::limits::MAX_RANKS;
use collbench_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::Test;
use crate::engine::nccl::resident_channels;

const GIB: u64 = 1 << 30;

#[derive(Clone)]
pub struct Places {
    /// Those of this process's ranks.
    pub devices: Vec<Device>,
    /// Every rank of the job.
    pub ranks: Vec<RankPlace>,
    /// The limit that lets NCCL's ranks share a GPU, if some do.
    pub most_channels: Option<u32>,
    /// The largest size whose buffers fit every rank.
    pub max_bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RankPlace {
    pub group: u64,
    pub process_id: u32,
    pub host: String,
    machine: u32,
    pub ordinal: u32,
    /// The PCI domain, bus and device.
    pub bus: String,
    pub model: String,
    multiprocessors: Option<u32>,
    free_bytes: Option<u64>,
}

impl Places {
    /// Every process calls this. Without `first_gpu`, a host's processes take its GPUs in turn. With `may_share`,
    /// ranks beyond the last GPU start again at the first.
    pub fn agree(
        processes: &Job,
        test: &Test,
        backend: Backend,
        first_gpu: Option<u32>,
        may_share: bool,
    ) -> Result<Self> {
        let own_ranks = u64::from(test.threads) * u64::from(test.gpus_per_thread);
        let total = own_ranks * u64::from(processes.ranks());
        if total > MAX_RANKS.into() {
            return Err(Error::Unsupported(format!("{total} ranks are over the limit of {MAX_RANKS}")));
        }
        let own =
            open(processes, test, backend, first_gpu, may_share).map_err(|error| processes.blame(error));
        let (devices, own): (Vec<Device>, Vec<RankPlace>) = processes.all_ok(own)?.into_iter().unzip();
        let ranks = processes.all_gather(&own)?.concat();

        let mut sharers: BTreeMap<_, (u32, &RankPlace)> = BTreeMap::new();
        ranks.iter().for_each(|rank| sharers.entry((rank.machine, &rank.bus)).or_insert((0, rank)).0 += 1);
        let channels = |&(count, rank): &(u32, &RankPlace)| resident_channels(rank.multiprocessors?, count);
        // Two buffers for each call of a group, and nccl-tests' allowance for the driver and for NCCL.
        let room = |&(count, rank): &(u32, &RankPlace)| {
            let free = rank.free_bytes?;
            let reserve = (free.div_ceil(16 * GIB).min(4) + 1) * GIB;
            let buffers = if test.checks > 0 { 3 } else { 2 } * u64::from(count) * u64::from(test.aggregate);
            Some(free.saturating_sub(reserve).max(free / 4) / buffers)
        };
        let most_channels = sharers.values().filter_map(channels).min();
        let max_bytes = sharers.values().filter_map(room).min().unwrap_or(u64::MAX);
        Ok(Self { devices, ranks, most_channels, max_bytes })
    }

    /// The ranks of each group.
    pub fn group_sizes(&self) -> Vec<u32> {
        let mut sizes = BTreeMap::new();
        self.ranks.iter().for_each(|rank| *sizes.entry(rank.group).or_default() += 1);
        sizes.into_values().collect()
    }

    pub fn smallest_group(&self) -> u32 {
        self.group_sizes().into_iter().min().unwrap_or(0)
    }
}

fn open(
    processes: &Job,
    test: &Test,
    backend: Backend,
    first_gpu: Option<u32>,
    may_share: bool,
) -> Result<Vec<(Device, RankPlace)>> {
    let (own, count) = (processes.member(processes.rank()), test.threads * test.gpus_per_thread);
    let neighbours =
        || processes.members().filter(|other| other.machine == own.machine && other.process != own.process);
    if test.library.is_none() && neighbours().next().is_some() {
        ipc::start()?;
    }
    let place = |device: Device, ordinal, bus: &str| {
        let place = RankPlace {
            group: test.split.map_or(0, |split| split.group(own.process)),
            process_id: std::process::id(),
            host: own.host.clone(),
            machine: own.machine,
            ordinal,
            bus: bus.into(),
            model: device.name(),
            multiprocessors: device.gpu().map(|gpu| gpu.multiprocessors),
            free_bytes: device.free_bytes(),
        };
        (device, place)
    };
    if backend == Backend::Cpu {
        let host = Device::cpu();
        return Ok((0..count as usize).map(|at| place(host.for_local_rank(at), 0, "0000:00:00")).collect());
    }
    let gpus = cuda::identities()?;
    let found = gpus.len() as u32;
    let earlier = neighbours().filter(|other| other.process < own.process).count() as u32;
    let first = first_gpu.unwrap_or(earlier * count);
    if first + count > found && !may_share {
        return Err(Error::Unsupported(format!(
            "{} GPUs are needed, and there are {found}. Check the processes on this host and the GPUs of each, set \
             NCCL_TESTS_DEVICE=0 if each sees only its own, or let them share with NCCL_MULTI_RANK_GPU_ENABLE=1",
            first + count
        )));
    }
    let on_gpu = |ordinal: u32| {
        let bus = gpus[ordinal as usize].bus_id.split('.').next().unwrap_or_default();
        Ok(place(Device::cuda(ordinal)?, ordinal, bus))
    };
    (first..first + count).map(|ordinal| on_gpu(ordinal % found)).collect()
}
