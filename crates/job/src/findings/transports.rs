//! Faster paths and plugins that a job went without.

use std::collections::{BTreeMap, BTreeSet};

use collbench_records::{Fact, Plugin, Record};
use collbench_run::redact_text;

use super::{Logged, who};

/// Boards of this many GPUs of these models have the NVSwitches that NVLS needs.
const NVLS_GPUS: u32 = 8;
const NVLS_MODELS: [&str; 6] = ["H100", "H200", "H800", "H20", "B200", "B300"];

/// A message for each cause that some processes have.
fn by_cause<'a>(
    logs: &[Logged<'a>],
    what: &str,
    cause: impl Fn(&Logged<'a>) -> Option<String>,
) -> Vec<String> {
    let mut affected = BTreeMap::<String, Vec<&Record>>::new();
    for log in logs {
        cause(log).into_iter().for_each(|cause| affected.entry(cause).or_default().push(log.record));
    }
    affected.into_iter().map(|(cause, records)| format!("{what} in {}. {cause}", who(records))).collect()
}

/// Whether a process has peers on other nodes. Old releases do not say, and then it goes by the job's hosts.
fn spans_nodes(logs: &[Logged]) -> impl Fn(&Logged) -> bool + use<> {
    let has_hosts = BTreeSet::from_iter(logs.iter().filter_map(|log| log.record.host.as_ref())).len() > 1;
    move |log| most_nodes(log).map_or(has_hosts || log.setup.has(Fact::SocketLink), |nodes| nodes > 1)
}

fn most_nodes(log: &Logged) -> Option<u32> {
    log.record.groups.iter().filter_map(|group| group.nodes).max()
}

fn uses_sockets(log: &Logged) -> bool {
    log.setup.has(Fact::Sockets) || log.setup.has(Fact::SocketLink)
}

/// Whether it has a connection over RDMA of which `is_wanted(is_receiver, is_direct)` holds.
fn has_link(log: &Logged, is_wanted: impl Fn(bool, bool) -> bool) -> bool {
    let mut facts = log.setup.facts.iter();
    facts.any(
        |fact| matches!(*fact, Fact::Network { is_receiver, is_direct } if is_wanted(is_receiver, is_direct)),
    )
}

pub fn sockets(logs: &[Logged]) -> Vec<String> {
    let spans_nodes = spans_nodes(logs);
    by_cause(logs, "Traffic between nodes goes over TCP sockets, and not RDMA,", |log| {
        let asks_for_sockets =
            log.variable("NCCL_NET").is_some_and(|name| name.eq_ignore_ascii_case("socket"));
        let asked = log.shown("NCCL_IB_DISABLE").filter(|_| log.is_on("NCCL_IB_DISABLE"));
        let asked = asked.or(log.shown("NCCL_NET").filter(|_| asks_for_sockets));
        let cause = match (asked, log.setup.adapters, log.shown("NCCL_IB_HCA")) {
            (Some(setting), ..) => format!("{setting} asks for that: remove it."),
            (_, Some(0), Some(setting)) => format!("NCCL found no active adapter that matches {setting}: compare it with ibstat."),
            (_, Some(0), None) => "NCCL found no active adapter: run ibstat, and give a container /dev/infiniband. EFA and Slingshot need their network plugin.".into(),
            _ => "Install libibverbs and give a container /dev/infiniband, or install the network's plugin. `collbench doctor` shows what a node lacks.".into(),
        };
        (uses_sockets(log) && spans_nodes(log)).then(|| {
            cause + " Without an RDMA network, `collbench sweep --tune` finds faster settings for sockets."
        })
    })
}

pub fn no_gpudirect(logs: &[Logged]) -> Vec<String> {
    let spans_nodes = spans_nodes(logs);
    let hosts_with = |is_wanted: fn(bool, bool) -> bool| {
        BTreeSet::from_iter(logs.iter().filter(|log| has_link(log, is_wanted)).map(|log| &log.record.host))
    };
    let (with_direct, with_any) = (hosts_with(|_, is_direct| is_direct), hosts_with(|_, _| true));
    by_cause(logs, "RDMA goes through host memory, without GPUDirect,", |log| {
        let has = |fact| log.setup.has(fact);
        let lacks_support = has(Fact::AdapterWithGpuDirect(false)) && !has(Fact::AdapterWithGpuDirect(true));
        // Without NVLink, NCCL sends through the host by design, and only receives directly.
        let is_staged = has_link(log, |is_receiver, is_direct| {
            !is_direct && (is_receiver || !with_direct.contains(&log.record.host))
        });
        let seems_staged =
            with_any.is_empty() && (has(Fact::RingWithoutGpuDirect) || lacks_support && spans_nodes(log));
        let cause = match log.shown("NCCL_NET_GDR_LEVEL") {
            _ if lacks_support => "The adapters' driver lacks it: load nvidia-peermem, or use the open GPU driver with DMA-BUF.".into(),
            Some(setting) => format!("{setting} limits it: remove that, or raise it."),
            None if has(Fact::GpuFarFromAdapter) => "The GPUs are too far from the adapters on PCIe: in a virtual machine give NCCL_TOPO_FILE, or else try NCCL_NET_GDR_LEVEL=SYS.".into(),
            None => "Check that nvidia-peermem is loaded, and that `collbench topo show` puts an adapter near each GPU.".into(),
        };
        ((is_staged || seems_staged) && !uses_sockets(log)).then_some(cause)
    })
}

pub fn no_p2p(logs: &[Logged]) -> Vec<String> {
    by_cause(logs, "GPUs of one node exchange data through the host, and not peer to peer,", |log| {
        let has = |fact| log.setup.has(fact);
        let loops_back = most_nodes(log) == Some(1) && (has(Fact::SocketLink) || has_link(log, |_, _| true));
        let disabled = log.shown("NCCL_P2P_DISABLE").filter(|_| log.is_on("NCCL_P2P_DISABLE"));
        let cause = match disabled.or(log.shown("NCCL_P2P_LEVEL")) {
            Some(setting) => format!("{setting} rules it out: remove that."),
            None if has(Fact::PeerAccessDisabled) => "The driver has disabled it: check `nvidia-smi topo -p2p r`, and the IOMMU and ACS.".into(),
            None => "That is normal only for PCIe GPUs under different CPUs. Check `nvidia-smi topo -m`, and let every process see all of the node's GPUs.".into(),
        };
        (has(Fact::SharedMemory) || has(Fact::PeerAccessDisabled) || loops_back).then_some(cause)
    })
}

/// Most machines have no NVLS, so its absence counts only where something says that it should be there.
pub fn no_nvls(records: &[Record], logs: &[Logged]) -> Vec<String> {
    let others_have_it = logs.iter().any(|log| log.setup.has(Fact::Multicast(true)));
    let has_switches = |gpu: &str| {
        let is_card = gpu.contains("PCIe") || gpu.contains("NVL");
        NVLS_MODELS.iter().any(|model| gpu.contains(model)) && !is_card
    };
    let is_capable = records.iter().filter_map(|record| record.gpu.as_deref()).any(has_switches);
    by_cause(logs, "NVLink SHARP (NVLS) is not used", |log| {
        let mut groups = log.record.groups.iter();
        let fills_board =
            groups.any(|group| group.nodes.is_some_and(|nodes| group.size / nodes.max(1) >= NVLS_GPUS));
        let is_expected = others_have_it || is_capable && fills_board;
        match log.variable("NCCL_NVLS_ENABLE") {
            Some("0") => is_expected.then(|| "NCCL_NVLS_ENABLE=0 turns it off: remove that, unless it avoids a fault.".into()),
            asked => (log.setup.has(Fact::Multicast(false)) && (is_expected || asked.is_some())).then(|| {
                "The driver offers no multicast: check that nvidia-fabricmanager runs, in the driver's version.".into()
            }),
        }
    })
}

/// NCCL looks for each kind of plugin unasked, and containers ship some for other clouds.
pub fn plugins(logs: &[Logged]) -> Vec<String> {
    let of_kind = |&plugin: &Plugin| {
        let variable = format!("NCCL_{}_PLUGIN", plugin.name().to_ascii_uppercase());
        let others_have_it = logs.iter().any(|log| log.setup.has(Fact::PluginLoaded(plugin)));
        by_cause(logs, &format!("The {plugin} plugin was not loaded"), |log| {
            let (failure, value) = (log.setup.plugin_failures.get(&plugin)?, log.variable(&variable));
            let is_off = value.is_some_and(|value| value.eq_ignore_ascii_case("none"));
            let is_asked_for = value.is_some() || log.setup.has(Fact::PluginNamed(plugin));
            // One of a list of network plugins is enough, while a tuner may only have fallen back to the network's.
            let is_loaded =
                log.setup.has(Fact::PluginLoaded(plugin)) && (plugin == Plugin::Net || !is_asked_for);
            let asked = log.shown(&variable).map_or(String::new(), |setting| format!(" with {setting}"));
            (!is_off && !is_loaded && (is_asked_for || others_have_it)).then(|| {
                format!(
                    "NCCL said \"{}\"{asked}. Check its path and LD_LIBRARY_PATH on those nodes, run ldd on it, and use a build for this NCCL.",
                    redact_text(failure)
                )
            })
        })
    };
    Plugin::ALL.iter().flat_map(of_kind).collect()
}
