//! What all processes of a job, and all parts of a resumed run, must have in common.

use collbench_comm::job::{Facts, contrast};
use collbench_core::settings::{self, is_per_host};
use collbench_core::{Error, Result};
use collbench_run::{Axis, Env, RunInfo, StoredPlan, redact_setting};

use super::inputs;
use super::layout::Layout;
use super::plan::Plan;

/// Hosts may differ in these, but on the same host a change picks another network.
const NETWORK_SETTINGS: [&str; 4] =
    [settings::SOCKET_IFNAME, settings::IB_HCA, "NCCL_IB_GID_INDEX", "NCCL_IB_ADDR_RANGE"];
const MATRIX_ITEM: &str = "the effect of --alltoallv-matrix, --alltoallv-skew and --alltoallv-seed";

/// The facts of a plan, with the NCCL version and the settings that it runs under.
fn facts<'a>(
    plan: &StoredPlan,
    nccl_version: Option<&str>,
    settings: impl Iterator<Item = (&'a str, &'a str)>,
) -> Facts {
    let mut facts: Facts = settings
        .filter(|(name, _)| !is_per_host(name))
        .map(|(name, value)| (name.into(), redact_setting(name, value.trim())))
        .collect();
    facts.extend(nccl_version.map(|version| ("NCCL's version".into(), version.into())));
    facts.extend(plan.flags.spelt().into_iter().map(|(key, value)| (item(&key), value)));
    facts.extend(plan.alltoallv.as_ref().map(|matrix| (MATRIX_ITEM.into(), matrix.to_string())));
    for (axis, flag) in Axis::with_flags() {
        // A run may have begun before an axis existed.
        let values = plan.grid.values(axis).reduce(|list, value| list + "," + &value);
        facts.insert(item(flag.name), values.unwrap_or_else(|| axis.usual().into()));
    }
    facts.extend((!plan.env.is_empty()).then(|| (item("env"), plan.env.join("; "))));
    // A version or a checksum counts, and not where a host keeps the file.
    for (name, checksum) in &plan.msccl {
        facts.insert(format!("the checksum of the MSCCL file {name}"), checksum.clone());
    }
    for (name, file) in &plan.input_files {
        facts.insert(checksum_item(name), Vec::from_iter(file.checksums.iter().cloned()).join(","));
    }
    facts
}

/// What a message calls a key of the plan.
fn item(key: &str) -> String {
    match key {
        "nodes" => "the number of nodes".into(),
        "workload" => "the checksum of the calls of --workload".into(),
        "planted-slowdown" => "the effect of --slow-rank, --slow-link and --slow-by".into(),
        flag => format!("--{flag}"),
    }
}

fn checksum_item(setting: &str) -> String {
    format!("the checksum of {}", file_name(setting))
}

/// What a message calls the file of a setting.
fn file_name(setting: &str) -> String {
    match inputs::FLAGS.iter().find(|(_, own)| *own == setting) {
        Some((flag, _)) => format!("the file of --{flag} or {setting}"),
        None => format!("the file of {setting}"),
    }
}

/// Refuses to add rows to a `stored` run that could not be compared with those that it has.
pub fn check_resumable(stored: &RunInfo, new: &RunInfo, layout: &Layout) -> Result<()> {
    let mut files = new.plan.input_files.iter();
    if let Some((name, _)) = files.find(|(_, file)| file.checksums.contains(inputs::UNKNOWN)) {
        let cause = format!("{} is not a regular file, so a change could not be seen", file_name(name));
        return Err(Error::invalid("--resume", cause));
    }
    if new.plan.env.iter().any(|env| env.parse::<Env>().is_ok_and(|env| env.has_secret())) {
        return Err(Error::invalid(
            "--resume",
            "a value of --env is a secret, so a change could not be seen",
        ));
    }
    let is_same_host = stored.hosts.first() == new.hosts.first() && layout.job_rank(0) == Some(0);
    let [stored, new] = [stored, new].map(|info| facts_of_run(info, is_same_host, layout.lacks_nodes()));
    let Some(item) = new.keys().chain(stored.keys()).find(|&item| stored.get(item) != new.get(item)) else {
        return Ok(());
    };
    let [is, was] = contrast([&new, &stored].map(|facts| facts.get(item).map(String::as_str)));
    Err(Error::invalid(
        "--resume",
        format!("{item} is {is}, but was {was}. Start a new run with another --out"),
    ))
}

/// The stored settings are those of process 0, which `is_same_host` is about.
fn facts_of_run(info: &RunInfo, is_same_host: bool, lacks_nodes: bool) -> Facts {
    let settings = info.settings.iter().map(|setting| (setting.name.as_str(), setting.value.as_str()));
    let mut facts = facts(&info.plan, info.versions.get("nccl").map(String::as_str), settings.clone());
    // A run may have begun before these were stored.
    facts.entry("--rotate".into()).or_insert("true".into());
    let is_input = |name| inputs::FLAGS.iter().any(|&(_, own)| own == name);
    for (name, _) in settings.clone().filter(|&(name, value)| is_input(name) && !value.trim().is_empty()) {
        facts.entry(checksum_item(name)).or_insert(inputs::UNKNOWN.into());
    }
    let of_network = settings.filter(|(name, _)| is_same_host && NETWORK_SETTINGS.contains(name));
    facts.extend(of_network.map(|(name, value)| (name.into(), value.trim().into())));
    // It changes no time, and may be why the run stopped.
    facts.remove("--timeout");
    let mut models = Vec::from_iter(info.devices.iter().map(|device| device.name.as_str()));
    models.dedup();
    let nodes = Vec::from_iter(info.devices.iter().map(|device| device.node.to_string()));
    facts.extend([("the GPU model".into(), models.join(", ")), ("each rank's node".into(), nodes.join(","))]);
    let processes = info.job.as_ref().map_or(1, |job| job.processes);
    facts.extend((!lacks_nodes).then(|| ("the number of processes".into(), processes.to_string())));
    facts.extend([
        ("the set of transports".into(), info.transports.join(",")),
        ("whether ranks share a GPU".into(), info.shared_gpu.to_string()),
        ("whether nodes are virtual".into(), info.virtual_nodes.to_string()),
    ]);
    let versions = info.versions.iter().filter(|(name, _)| *name != "nccl");
    facts.extend(versions.map(|(name, version)| (format!("{name}'s version"), version.clone())));
    facts
}

impl Plan {
    pub fn facts(&self) -> Facts {
        let settings = self.request.settings.iter().map(|(name, setting)| (name, setting.value.as_str()));
        facts(&self.stored(Default::default()), self.nccl_versions().as_deref(), settings)
    }

    /// Those of the libraries that are swept, if any is.
    pub fn nccl_versions(&self) -> Option<String> {
        let versions =
            Vec::from_iter(self.request.nccl_libraries.iter().map(|library| library.version.to_string()));
        (!versions.is_empty()).then(|| versions.join(","))
    }
}
