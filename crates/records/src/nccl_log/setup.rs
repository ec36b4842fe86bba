//! What a process's log says of its settings, transports, plugins and troubles.

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::named_enum;

use super::line::Text;

/// Of one process. The first are the ones that matter.
const MOST_WARNINGS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Setup {
    pub pid: Option<u32>,
    /// As CUDA numbers it, such as 12040.
    pub driver: Option<u32>,
    /// Those that NCCL read, as they were logged. They may hold secrets.
    pub variables: BTreeMap<String, String>,
    /// The RDMA adapters that NCCL's own transport found, if it looked.
    pub adapters: Option<u32>,
    pub facts: BTreeSet<Fact>,
    /// The last that each kind of plugin said about not being loaded.
    pub plugin_failures: BTreeMap<Plugin, String>,
    /// Each text once.
    pub warnings: Vec<Warning>,
    /// The versions in the file's banners that name no process, if they differ.
    pub other_versions: BTreeSet<String>,
    /// The numbers of the file's lines that are about a call and could not be read.
    pub garbled: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fact {
    /// A communicator was made.
    Initialised,
    /// The network is TCP: NCCL's own, or a plugin's provider.
    Sockets,
    /// A connection over NCCL's own sockets.
    SocketLink,
    /// One over any other network.
    Network {
        is_receiver: bool,
        is_direct: bool,
    },
    /// Some ring sends through host memory.
    RingWithoutGpuDirect,
    AdapterWithGpuDirect(bool),
    GpuFarFromAdapter,
    SharedMemory,
    PeerAccessDisabled,
    Multicast(bool),
    PluginLoaded(Plugin),
    /// NCCL looked for another library than its default.
    PluginNamed(Plugin),
    /// PyTorch's watchdog gave up on a call.
    TimedOut,
}

named_enum! {
    pub enum Plugin as "plugin" {
        Net = "net",
        Tuner = "tuner",
        Profiler = "profiler",
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Warning {
    pub line: u64,
    /// On the host's own clock, such as `2027-01-02 09:06:27`.
    pub time: Option<String>,
    pub text: String,
    /// False for a line of PyTorch's, which may be that of any process in the file.
    pub is_own: bool,
    /// Whether the process went on to complete a communicator.
    pub was_survived: bool,
}

impl Setup {
    pub fn has(&self, fact: Fact) -> bool {
        self.facts.contains(&fact)
    }

    pub(super) fn warn(&mut self, warning: Warning) {
        if self.warnings.len() < MOST_WARNINGS && self.warnings.iter().all(|it| it.text != warning.text) {
            self.warnings.push(warning);
        }
    }

    pub(super) fn note_initialised(&mut self) {
        self.facts.insert(Fact::Initialised);
        self.warnings.iter_mut().for_each(|warning| warning.was_survived = true);
    }

    /// Takes in a message that is neither a call nor about a communicator.
    pub(super) fn note(&mut self, text: Text) {
        if let Some((name, value)) = text.around(" set by environment to ") {
            let name = name.written.rsplit(' ').next().unwrap_or_default().to_ascii_uppercase();
            let number = value.written.strip_suffix('.').filter(|it| it.parse::<i64>().is_ok());
            self.variables.insert(name, number.unwrap_or(value.written).into());
        } else if let Some(list) = text.after("net/ib : using ") {
            let devices = list.lower.split(" oob ").next().unwrap_or_default();
            self.adapters =
                Some(devices.split('[').filter(|it| it.starts_with(|it: char| it.is_ascii_digit())).count()
                    as u32);
        } else if text.has("net/ib : no device found") {
            self.adapters = Some(0);
        } else if let Some(driver) = text.value("cudadriverversion") {
            self.driver = Some(driver);
        } else if let Some(fact) = transport_fact(text) {
            self.facts.insert(fact);
        } else if let Some(plugin) = plugin_of(text) {
            self.note_plugin(plugin, text);
        }
    }

    fn note_plugin(&mut self, plugin: Plugin, text: Text) {
        const NOT_FOUND: [&str; 4] = ["could not find", "no plugin found", "was not found", "plugin load"];
        const LOADED: [&str; 4] =
            ["loaded ", "tuner/plugin: using ", "using tuner plugin", "using network plugin"];
        let has_any = |phrases: &[&str]| phrases.iter().any(|words| text.has(words));
        let libraries = text.lower.split([' ', '(', ')', ':']).filter(|word| word.contains(".so"));
        let is_default = |word: &str| {
            ["net", "tuner", "profiler", "net-none"]
                .iter()
                .any(|it| word.starts_with(&format!("libnccl-{it}.so")))
        };
        let is_not_found = has_any(&NOT_FOUND);
        if is_not_found && libraries.clone().any(|word| !is_default(word)) {
            self.facts.insert(Fact::PluginNamed(plugin));
        }
        let has_not_started = match text.after("failed to initialize net plugin ") {
            // These two are built in.
            Some(name) => !["ib", "socket"].contains(&name.lower),
            None => has_any(&["initialization failed", "profiler init failed"]),
        };
        let is_loader_error = text.has("/plugin: ")
            && text.lower.split(' ').nth(1).is_some_and(|it| it.ends_with(':') && it.contains(".so"));
        if has_not_started {
            self.facts.remove(&Fact::PluginLoaded(plugin));
        }
        if has_not_started || is_loader_error || has_any(&["is unsupported", "using internal tuner instead"])
        {
            self.plugin_failures.insert(plugin, text.written.into());
        } else if is_not_found {
            // NCCL goes on to other names, whose absence says less than a library's own error.
            self.plugin_failures.entry(plugin).or_insert_with(|| text.written.into());
        } else if has_any(&LOADED) && !text.has("internal") {
            self.facts.insert(Fact::PluginLoaded(plugin));
        }
    }
}

fn transport_fact(text: Text) -> Option<Fact> {
    let provider = text.after("selected provider is ").and_then(|it| it.lower.split([' ', ',', ';']).next());
    Some(match text.after(" via net/") {
        Some(network) if network.lower.starts_with("socket/") => Fact::SocketLink,
        Some(network) => {
            Fact::Network { is_receiver: text.has("[receive]"), is_direct: network.has("/gdrdma") }
        }
        None if text.lower == "using network socket" || matches!(provider, Some("tcp" | "sockets")) => {
            Fact::Sockets
        }
        None if text.has(" via shm") || text.has(" via direct shared memory") => Fact::SharedMemory,
        None if text.has("p2p is disabled between") => Fact::PeerAccessDisabled,
        None if text.has("use ring pxn") && text.word_after("gdr") == Some("0") => Fact::RingWithoutGpuDirect,
        None if text.has("gpu direct rdma disabled for gpu") => Fact::GpuFarFromAdapter,
        None if text.has("gpu direct rdma") && text.has("for hca") => {
            Fact::AdapterWithGpuDirect(text.has("enabled"))
        }
        None => Fact::Multicast(!text.after("nvls multicast support is ")?.lower.starts_with("not")),
    })
}

fn plugin_of(text: Text) -> Option<Plugin> {
    let names: [(Plugin, &[&str]); 3] = [
        (Plugin::Tuner, &["tuner/plugin", "tuner plugin"]),
        (Plugin::Profiler, &["profiler/plugin", "profiler plugin", "profiler init"]),
        (Plugin::Net, &["net/plugin", "network plugin", "net plugin", "net/ofi"]),
    ];
    names.into_iter().find(|(_, names)| names.iter().any(|name| text.has(name))).map(|(plugin, _)| plugin)
}
