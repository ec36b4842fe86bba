//! Which GPU and which group each rank of a test gets, by nccl-tests' rules.

use std::collections::BTreeMap;

use collbench_comm::device::Device;
use collbench_comm::job::Job;
use collbench_core::collective::limits::{MAX_MATRIX_RANKS, MAX_NATIVE_RANKS, MAX_RANKS};
use collbench_core::collective::{Backend, Collective};
use collbench_core::{Error, Result};

use super::test::PerfTest;
use crate::engine::nccl::resident_channels;
use crate::sweep::devices::{self, DeviceInfo};

const GIB: u64 = 1 << 30;

#[derive(Clone)]
pub struct PerfLayout {
    /// Those of this process's ranks.
    pub devices: Vec<Device>,
    /// Every rank's device, and its group.
    pub ranks: Vec<DeviceInfo>,
    pub groups: Vec<u64>,
    /// The limit that lets NCCL's ranks share a GPU, if some do.
    pub most_channels: Option<u32>,
    /// The largest size whose buffers fit every rank.
    pub max_bytes: u64,
}

impl PerfLayout {
    /// Every process calls this. Without `first_gpu`, a host's processes take its GPUs in turn. With `may_share`,
    /// ranks beyond the last GPU start again at the first.
    pub fn agree(
        processes: &Job,
        test: &PerfTest,
        backend: Backend,
        first_gpu: Option<u32>,
        may_share: bool,
    ) -> Result<Self> {
        let own_ranks = u64::from(test.threads) * u64::from(test.gpus_per_thread);
        let total = own_ranks * u64::from(processes.ranks());
        let (most, whose) = match (&test.library, test.collective) {
            (None, _) => (MAX_NATIVE_RANKS, " for the native engine"),
            (_, Collective::AllToAllV) => (MAX_MATRIX_RANKS, " for alltoallv"),
            _ => (MAX_RANKS, ""),
        };
        if total > most.into() {
            return Err(Error::Unsupported(format!("{total} ranks are over the limit of {most}{whose}")));
        }
        let ordinals = match backend {
            Backend::Cpu => Ok(vec![None; own_ranks as usize]),
            Backend::Cuda => ordinals(processes, own_ranks as u32, first_gpu, may_share),
        };
        let (devices, ranks) = devices::open(processes, ordinals, &Device::cpu(), test.library.is_none())?;
        let group = test.split.map_or(0, |split| split.group(processes.rank()));
        let groups = processes.all_gather(&vec![group; devices.len()])?.concat();

        let channels = |rank: &DeviceInfo| resident_channels(rank.multiprocessors?, rank.sharing);
        // Two buffers for each call of a group, and nccl-tests' allowance for the driver and for NCCL.
        let room = |rank: &DeviceInfo| {
            let free = rank.free_bytes?;
            let reserve = (free.div_ceil(16 * GIB).min(4) + 1) * GIB;
            let calls = u64::from(rank.sharing) * u64::from(test.aggregate);
            Some(free.saturating_sub(reserve).max(free / 4) / (if test.checks > 0 { 3 } else { 2 } * calls))
        };
        // A device's first rank speaks for it.
        let by_device = BTreeMap::from_iter(ranks.iter().rev().map(|rank| (rank.id, rank)));
        let most_channels = by_device.values().copied().filter_map(channels).min();
        let max_bytes = by_device.into_values().filter_map(room).min().unwrap_or(u64::MAX);
        Ok(Self { devices, ranks, groups, most_channels, max_bytes })
    }

    /// The ranks of each group.
    pub fn group_sizes(&self) -> Vec<u32> {
        let mut sizes = BTreeMap::new();
        self.groups.iter().for_each(|group| *sizes.entry(group).or_default() += 1);
        sizes.into_values().collect()
    }

    pub fn smallest_group(&self) -> u32 {
        self.group_sizes().into_iter().min().unwrap_or(0)
    }
}

/// The GPUs of this process's `count` ranks.
fn ordinals(
    processes: &Job,
    count: u32,
    first_gpu: Option<u32>,
    may_share: bool,
) -> Result<Vec<Option<u32>>> {
    let (own, found) = (processes.member(processes.rank()), Device::cuda_count()?);
    let earlier =
        processes.members().filter(|other| other.machine == own.machine && other.process < own.process);
    let first = first_gpu.unwrap_or(earlier.count() as u32 * count);
    if first + count > found && !may_share {
        return Err(Error::Unsupported(format!(
            "{} GPUs are needed, and there are {found}. Check the processes on this host and the GPUs of each, set \
             NCCL_TESTS_DEVICE=0 if each sees only its own, or let them share with NCCL_MULTI_RANK_GPU_ENABLE=1",
            first + count
        )));
    }
    Ok((first..first + count).map(|ordinal| Some(ordinal % found)).collect())
}
