//! The variables that a process needs in order to run a cell with NCCL, which reads most of them only once.

use std::collections::BTreeMap;

use collbench_core::settings::{self, Settings};

use super::{Feature, Version};

/// Settings that can give NCCL more channels than its communicator's limit.
pub const LEAST_CHANNELS: [&str; 5] = [
    settings::MIN_NCHANNELS,
    settings::MIN_NRINGS,
    settings::MIN_CTAS,
    settings::MAX_CTAS,
    settings::MIN_P2P_NCHANNELS,
];
/// The others that would override that limit.
const MOST_CHANNELS: [&str; 5] = [
    settings::MAX_NCHANNELS,
    settings::MAX_NRINGS,
    settings::MAX_P2P_NCHANNELS,
    settings::NVLS_NCHANNELS,
    settings::SYM_CTAS,
];
/// Makes NCCL look for a plugin among the running program's symbols.
const OWN_PLUGIN: &str = "STATIC_PLUGIN";

/// Changes to the user's environment. `None` removes a variable.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Environment(pub BTreeMap<String, Option<String>>);

impl Environment {
    /// Adds only the settings that flags gave, and our profiler, which stays off while anything is timed.
    pub fn new(user: &Settings, version: Version) -> Self {
        let mut environment = Self::default();
        for (name, setting) in user.iter().filter(|(_, setting)| setting.origin.starts_with("--")) {
            environment.set(name, &setting.value);
        }
        if version.has(Feature::PROFILER) {
            environment.set(settings::PROFILER_PLUGIN, OWN_PLUGIN);
        }
        environment
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.0.insert(name.into(), Some(value.into()));
    }

    /// Lets the communicator's own limits decide the channels.
    pub fn lift_channel_limits(&mut self, user: &Settings) {
        // An empty value keeps NCCL from taking one from its configuration files, and means the default.
        for name in LEAST_CHANNELS.into_iter().chain(MOST_CHANNELS).filter(|name| is_set(user, name)) {
            self.set(name, "");
        }
    }

    /// Loads our tuner in place of any other, and lets it choose from every algorithm.
    pub fn load_tuner(&mut self, user: &Settings, version: Version) {
        self.set(settings::TUNER_PLUGIN, OWN_PLUGIN);
        if is_set(user, settings::ALGO) {
            self.0.insert(settings::ALGO.into(), version.has(Feature::SETTING_LISTS).then(String::new));
        }
    }

    pub fn set_threads(&mut self, threads: u32) {
        self.set(settings::THREADS, &threads.to_string());
        self.set(settings::LL128_NTHREADS, &threads.to_string());
    }

    pub fn share_gpu(&mut self) {
        self.set(settings::MULTI_RANK_GPU_ENABLE, "1");
        // Connecting allocates, which could wait for the kernel of a rank that has gone ahead.
        self.set(settings::RUNTIME_CONNECT, "0");
        self.set(settings::NVLS_ENABLE, "0");
    }

    /// Keeps NCCL's sockets off the network, unless the user has chosen an interface.
    pub fn stay_on_loopback(&mut self, user: &Settings) {
        if !is_set(user, settings::SOCKET_IFNAME) {
            self.set(settings::SOCKET_IFNAME, "lo");
        }
    }

    /// Makes NCCL take the process for a host of its own, which others reach over sockets.
    pub fn act_as_node(&mut self, node: u32) {
        self.set(settings::HOSTID, &format!("collbench-node-{node}"));
        self.set(settings::NET, "Socket");
        self.set(settings::MNNVL_ENABLE, "0");
    }
}

fn is_set(settings: &Settings, name: &str) -> bool {
    settings.get(name).is_some()
}
