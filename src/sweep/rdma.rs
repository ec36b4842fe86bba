//! Whether the engines can use RDMA on this host, and how `--require rdma` keeps them from taking sockets instead.

use std::path::{Path, PathBuf};

use collbench_comm::fabric::Provider;
use collbench_core::collective::Transport;
use collbench_core::{Error, Result, settings};
use collbench_run::Engine;

use super::request::Request;
use super::request::Requirement;

const NET: &str = settings::NET;
/// NCCL's name for its own transport over InfiniBand and RoCE.
const VERBS_NET: &str = "IB";

pub struct Port {
    /// Such as `active` or `down`.
    pub state: String,
    /// Such as `400 Gb/sec`.
    pub rate: String,
}

pub fn ports() -> Vec<Port> {
    let inside =
        |folder: &Path| std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let describe = |port: PathBuf| {
        let read = |name| std::fs::read_to_string(port.join(name)).unwrap_or_default();
        Port {
            state: read("state").rsplit(':').next().unwrap_or_default().trim().to_lowercase(),
            rate: read("rate").split('(').next().unwrap_or_default().trim().into(),
        }
    };
    inside(Path::new("/sys/class/infiniband"))
        .flat_map(|card| inside(&card.join("ports")))
        .map(describe)
        .collect()
}

/// Why NCCL's own RDMA transport would not start here, if it would not.
pub fn obstacle() -> Option<String> {
    // SAFETY: loading the library runs only its own initialisers.
    let has_verbs = || unsafe { libloading::Library::new("libibverbs.so.1") }.is_ok();
    let cause = if ports().iter().all(|port| port.state != "active") {
        "no RDMA port is active"
    } else if !Path::new("/dev/infiniband").exists() {
        "/dev/infiniband is missing, as it is in a container that was not given it"
    } else if !has_verbs() {
        "libibverbs.so.1 was not found (the package libibverbs1 or rdma-core)"
    } else {
        return None;
    };
    Some(format!("{cause}, so NCCL would use sockets"))
}

/// Refuses engines that would use sockets, if RDMA is required. Told which network to use, NCCL fails where it would
/// otherwise fall back. A user's choice, such as a plugin, stays.
pub fn insist(request: &mut Request) -> Result<()> {
    if !is_required(request) {
        return Ok(());
    }
    if let Some(cause) = request.grid.engine.iter().find_map(|&engine| unmet_by(engine, request)) {
        return Err(Error::invalid("--require rdma", cause));
    }
    if request.grid.engine.contains(&Engine::Nccl) && request.settings.get(NET).is_none() {
        request.settings.set(NET, VERBS_NET, "--require rdma");
    }
    if request.grid.engine.contains(&Engine::Native) {
        request.machine.transport = Some(Transport::Fabric);
    }
    Ok(())
}

fn is_required(request: &Request) -> bool {
    request.machine.requirements.contains(&Requirement::Rdma)
}

/// Whether the request's transport says no more than `--require rdma` does.
pub fn implies_transport(request: &Request) -> bool {
    is_required(request) && request.machine.transport == Some(Transport::Fabric)
}

/// Why an engine would use sockets although RDMA is required, if it would.
pub fn unmet_by(engine: Engine, request: &Request) -> Option<String> {
    match engine {
        _ if !is_required(request) => None,
        Engine::Native => unmet_by_native(request),
        Engine::Nccl => unmet_by_nccl(request),
    }
}

fn unmet_by_native(request: &Request) -> Option<String> {
    if let Some(other) = request.machine.transport.filter(|&transport| transport != Transport::Fabric) {
        return Some(format!("with --transport {other}, the native engine's links between nodes use TCP"));
    }
    match Provider::detect(&request.settings) {
        Ok(provider) => provider.rdma_obstacle,
        Err(cause) => Some(cause.to_string()),
    }
}

fn unmet_by_nccl(request: &Request) -> Option<String> {
    let setting = |name| request.settings.get(name).map(|setting| setting.value.trim().to_lowercase());
    let net = setting(NET).unwrap_or(VERBS_NET.into());
    if request.machine.virtual_nodes > 1 {
        Some("NCCL's virtual nodes use TCP".into())
    } else if net == "socket" {
        Some(format!("{NET} chooses sockets"))
    } else if !net.eq_ignore_ascii_case(VERBS_NET) {
        None
    } else if setting(settings::IB_DISABLE).is_some_and(|value| value != "0") {
        Some(format!("{} is set", settings::IB_DISABLE))
    } else {
        obstacle().map(|cause| format!("{cause}. If a plugin serves this network, name it in {NET}"))
    }
}
