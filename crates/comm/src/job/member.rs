//! Where each process of a job runs.

use collbench_core::settings::{self, Settings};
use serde::{Deserialize, Serialize};

/// A process. Its numbers count from 0, in the order of the processes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    /// Its own number.
    pub process: u32,
    /// Its host's name.
    pub host: String,
    /// Its `NCCL_HOSTID`, which is mostly empty.
    pub host_id: String,
    /// Processes of one machine reach each other over loopback, and can share memory.
    pub machine: u32,
    /// A machine is one node, unless `NCCL_HOSTID` divides it.
    pub node: u32,
    /// Processes with the same number read the same monotonic clock.
    pub clock: u32,
}

/// What a process says of itself.
#[derive(Serialize, Deserialize)]
pub struct HostInfo {
    host: String,
    /// Containers on one kernel share this, and cloned machines share a name, so neither is enough.
    boot: String,
    network: String,
    time: String,
    host_id: String,
}

/// The name that the kernel has for this host.
pub fn host_name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").map_or("unknown".into(), |text| text.trim().into())
}

impl HostInfo {
    pub fn find(settings: &Settings) -> Self {
        let text = |path| std::fs::read_to_string(path).ok().map(|text| text.trim().to_string());
        let link = |path| std::fs::read_link(path).unwrap_or_default().to_string_lossy().into_owned();
        Self {
            host: host_name(),
            boot: text("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            network: link("/proc/self/ns/net"),
            time: link("/proc/self/ns/time"),
            host_id: settings.get(settings::HOSTID).map(|setting| setting.value.clone()).unwrap_or_default(),
        }
    }
}

impl Member {
    pub(crate) fn all(processes: &[HostInfo]) -> Vec<Self> {
        let machines = numbered(processes.iter().map(|it| (&it.host, &it.boot, &it.network)));
        let nodes = numbered(processes.iter().zip(&machines).map(|(it, machine)| (machine, &it.host_id)));
        let clocks = numbered(processes.iter().zip(&machines).map(|(it, machine)| (machine, &it.time)));
        let member = |(process, it): (usize, &HostInfo)| Self {
            process: process as u32,
            host: it.host.clone(),
            host_id: it.host_id.clone(),
            machine: machines[process],
            node: nodes[process],
            clock: clocks[process],
        };
        processes.iter().enumerate().map(member).collect()
    }
}

/// Gives equal keys equal numbers, from 0 in the order in which they first come.
pub fn numbered<K: Ord>(keys: impl IntoIterator<Item = K>) -> Vec<u32> {
    let mut numbers = std::collections::BTreeMap::new();
    let number = |key| {
        let next = numbers.len() as u32;
        *numbers.entry(key).or_insert(next)
    };
    keys.into_iter().map(number).collect()
}
