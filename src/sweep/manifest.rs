//! What `run.json` says about a sweep.

use std::collections::{BTreeMap, BTreeSet};

use collbench_comm::device::cuda::{Cublas, Gpu, Nvrtc};
use collbench_comm::job::Job;
use collbench_core::Result;
use collbench_core::collective::{Backend, Transport};
use collbench_core::settings::{self, Follower};
use collbench_run::{RunInfo, StoredJob, StoredSetting};

use super::rounds::Sweep;

pub fn manifest(processes: &Job, sweep: &Sweep, labels: BTreeMap<String, String>) -> Result<RunInfo> {
    let plan = &sweep.plan;
    let mut versions = BTreeMap::from([("collbench".into(), env!("CARGO_PKG_VERSION").into())]);
    if plan.backend == Backend::Cuda {
        versions.extend([
            ("cuda_driver".into(), Gpu::driver_version()?),
            ("nvrtc".into(), Nvrtc::get()?.version.clone()),
        ]);
        if plan.gemm().is_some() {
            versions.insert("cublas".into(), Cublas::get()?.version.clone());
        }
    }
    let libraries = &plan.request.nccl_libraries;
    versions.extend(plan.nccl_versions().map(|versions| ("nccl".into(), versions)));
    let fabric = sweep.topologies.iter().find_map(|topology| topology.fabric.as_ref());
    versions.extend(fabric.map(|it| ("libfabric".into(), format!("{} with {}", it.libfabric, it.provider))));
    let origin = processes.origin();
    let job = |launcher: &str| StoredJob {
        launcher: launcher.into(),
        processes: processes.ranks(),
        met: origin.description.clone(),
        host_ids: sweep.layout.host_ids.clone(),
    };
    let transports =
        sweep.links.iter().map(|links| links.transport.parse()).collect::<Result<BTreeSet<_>>>()?;
    let setting = |(name, setting): (&str, &settings::Setting)| {
        let unused = if Follower::Engine.follows(name) || !libraries.is_empty() {
            ""
        } else {
            ", not used by the native engine"
        };
        StoredSetting {
            name: name.into(),
            value: setting.value.clone(),
            origin: setting.origin.clone() + unused,
        }
    };
    Ok(RunInfo {
        command: std::env::args_os().map(|argument| argument.to_string_lossy().into()).collect(),
        plan: plan.stored(sweep.input_files.clone()),
        versions,
        devices: sweep.layout.ranks.clone(),
        hosts: sweep.layout.hosts(),
        transports: transports.iter().map(Transport::to_string).collect(),
        links: sweep.links.clone(),
        job: origin.launcher.map(job),
        topologies: sweep.topologies.clone(),
        settings: plan.request.settings.iter().map(setting).collect(),
        labels,
        cells: plan.totals.cells,
        shared_gpu: plan.shared_gpu,
        virtual_nodes: plan.virtual_nodes,
        ..RunInfo::default()
    })
}
