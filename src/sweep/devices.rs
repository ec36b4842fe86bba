//! Opens the devices of this process's ranks, and tells every process about those of all. Sweeps and `perf` differ only
//! in which ordinals they ask for.

use std::collections::BTreeMap;

use collbench_comm::device::cuda::{self, Gpu, Uuid};
use collbench_comm::device::{Device, ipc};
use collbench_comm::job::Job;
use collbench_core::Result;
use serde::{Deserialize, Serialize};

/// A rank's device, as any process sees it.
#[derive(Clone, Serialize, Deserialize)]
pub struct DeviceInfo {
    pub process: u32,
    pub process_id: u32,
    pub host: String,
    pub id: DeviceId,
    /// The host has none.
    pub ordinal: Option<u32>,
    /// The PCI domain, bus and device, which are zeros for the host.
    pub bus: String,
    pub model: String,
    pub multiprocessors: Option<u32>,
    /// The compute capability, as 10 × major + minor.
    pub architecture: Option<u32>,
    pub free_bytes: Option<u64>,
    /// How many ranks of any process take memory from it.
    pub sharing: u32,
}

/// Ranks with the same one take memory from the same device.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum DeviceId {
    Gpu(Uuid),
    Machine(u32),
}

/// This process's devices, and a description of every rank's. Every process calls this.
///
/// Each of `ordinals` is a rank, which `None` puts on `host`. If `may_export`, the node's other processes can address
/// the buffers that are allocated from now on.
pub fn open(
    processes: &Job,
    ordinals: Result<Vec<Option<u32>>>,
    host: &Device,
    may_export: bool,
) -> Result<(Vec<Device>, Vec<DeviceInfo>)> {
    let own = processes.member(processes.rank());
    let open_one = |(local_rank, ordinal): (usize, Option<u32>)| {
        let device = ordinal.map_or(Ok(host.for_local_rank(local_rank)), Device::cuda)?;
        let (id, bus) =
            ordinal.map_or(Ok((DeviceId::Machine(own.machine), "0000:00:00".into())), identify)?;
        let info = DeviceInfo {
            process: own.process,
            process_id: std::process::id(),
            host: own.host.clone(),
            id,
            ordinal,
            bus,
            model: device.name(),
            multiprocessors: device.gpu().map(|gpu| gpu.multiprocessors),
            architecture: device.gpu().map(|gpu| gpu.architecture),
            free_bytes: device.free_bytes(),
            sharing: 1,
        };
        Ok((device, info))
    };
    let opened = ordinals.and_then(|ordinals| {
        if may_export
            && processes.members().any(|other| other.node == own.node && other.process != own.process)
        {
            ipc::start()?;
        }
        ordinals.into_iter().enumerate().map(open_one).collect()
    });
    let (devices, infos): (Vec<_>, Vec<_>) =
        processes.all_ok(opened.map_err(|error| processes.blame(error)))?;
    let (mut all, mut sharing) = (processes.all_gather(&infos)?.concat(), BTreeMap::new());
    all.iter().for_each(|device| *sharing.entry(device.id).or_default() += 1);
    all.iter_mut().for_each(|device| device.sharing = sharing[&device.id]);
    Ok((devices, all))
}

/// The id and the bus of a GPU that has been opened.
fn identify(ordinal: u32) -> Result<(DeviceId, String)> {
    let bus_id = cuda::identities()?.swap_remove(ordinal as usize).bus_id;
    Ok((DeviceId::Gpu(Gpu::uuids()?[ordinal as usize]), bus_id.split('.').next().unwrap_or_default().into()))
}
