//! Every NCCL setting that collbench follows, and which of its parts follows it.

/// Who takes a setting into account. The real NCCL gets every setting, declared or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Follower {
    /// The native engine alone.
    Engine,
    /// The `topo` commands alone.
    Topo,
    Both,
    /// Neither, but the NCCL engine may change it for a cell.
    Nccl,
    /// The `perf` command alone.
    Perf,
}

impl Follower {
    pub fn follows(self, name: &str) -> bool {
        declared(name).is_some_and(|follower| follower == self || follower == Self::Both)
    }
}

macro_rules! declare {
    ($($(#[$doc:meta])* $constant:ident = $name:literal, $follower:ident;)+) => {
        $($(#[$doc])* pub const $constant: &str = $name;)+

        /// Who follows the setting `name`, if anyone does.
        pub fn declared(name: &str) -> Option<Follower> {
            match name {
                $($constant => Some(Follower::$follower),)+
                _ => None,
            }
        }
    };
}

declare! {
    /// A file of further settings, read instead of `~/.nccl.conf`.
    CONF_FILE = "NCCL_CONF_FILE", Both;

    /// The sizes of a connection's FIFO under each protocol, in bytes.
    SIMPLE_FIFO_BYTES = "NCCL_BUFFSIZE", Engine;
    LL_FIFO_BYTES = "NCCL_LL_BUFFSIZE", Engine;
    LL128_FIFO_BYTES = "NCCL_LL128_BUFFSIZE", Engine;
    /// The threads of a block, unless `--threads` is given.
    THREADS = "NCCL_NTHREADS", Engine;

    /// Topology and graph XML, to read and to write.
    TOPO_FILE = "NCCL_TOPO_FILE", Both;
    TOPO_DUMP_FILE = "NCCL_TOPO_DUMP_FILE", Both;
    GRAPH_FILE = "NCCL_GRAPH_FILE", Both;
    GRAPH_DUMP_FILE = "NCCL_GRAPH_DUMP_FILE", Both;
    /// Stands for the host's name, so that one host can count as several.
    HOSTID = "NCCL_HOSTID", Engine;
    /// The network interfaces to use.
    SOCKET_IFNAME = "NCCL_SOCKET_IFNAME", Both;
    SOCKET_FAMILY = "NCCL_SOCKET_FAMILY", Engine;
    /// The RDMA ports to use, and a switch that leaves only sockets.
    IB_HCA = "NCCL_IB_HCA", Both;
    IB_DISABLE = "NCCL_IB_DISABLE", Topo;

    /// The worst path over which two GPUs talk directly, and a switch that allows none.
    P2P_LEVEL = "NCCL_P2P_LEVEL", Topo;
    P2P_DISABLE = "NCCL_P2P_DISABLE", Topo;
    /// The worst path over which a NIC reaches a GPU's memory.
    NET_GDR_LEVEL = "NCCL_NET_GDR_LEVEL", Topo;
    /// Keeps a GPU from reaching a NIC through another GPU.
    PXN_DISABLE = "NCCL_PXN_DISABLE", Topo;
    /// Keeps GPUs of one host from talking through the network.
    NET_DISABLE_INTRA = "NCCL_NET_DISABLE_INTRA", Topo;
    /// Whether a channel may leave a node by another NIC than it entered by: 0 no, 1 yes, 2 if that is faster.
    CROSS_NIC = "NCCL_CROSS_NIC", Both;
    /// Reduction in the network's switches, and in NVSwitches.
    COLLNET_ENABLE = "NCCL_COLLNET_ENABLE", Both;
    NVLS_ENABLE = "NCCL_NVLS_ENABLE", Topo;

    /// Bounds on the channel count. The `NCHANNELS` forms replace the older `NRINGS` ones; `CTAS` apply as well.
    MIN_NCHANNELS = "NCCL_MIN_NCHANNELS", Both;
    MAX_NCHANNELS = "NCCL_MAX_NCHANNELS", Both;
    MIN_NRINGS = "NCCL_MIN_NRINGS", Both;
    MAX_NRINGS = "NCCL_MAX_NRINGS", Both;
    MIN_CTAS = "NCCL_MIN_CTAS", Both;
    MAX_CTAS = "NCCL_MAX_CTAS", Both;

    /// The algorithms and protocols that `auto` may choose from.
    ALGO = "NCCL_ALGO", Both;
    PROTO = "NCCL_PROTO", Both;
    /// Rules by collective, shape and size, which come before the cost model.
    TUNER_CONFIG_FILE = "NCCL_TUNER_CONFIG_FILE", Engine;
    /// The rule that NCCL had before its cost model: the most bytes under LL, in all and for each thread.
    LL_THRESHOLD = "NCCL_LL_THRESHOLD", Engine;
    THREAD_THRESHOLD = "NCCL_THREAD_THRESHOLD", Engine;

    /// Bounds on the channels of sends and receives, of NVLS and of symmetric kernels.
    MIN_P2P_NCHANNELS = "NCCL_MIN_P2P_NCHANNELS", Nccl;
    MAX_P2P_NCHANNELS = "NCCL_MAX_P2P_NCHANNELS", Nccl;
    NVLS_NCHANNELS = "NCCL_NVLS_NCHANNELS", Nccl;
    SYM_CTAS = "NCCL_SYM_CTAS", Nccl;
    /// The threads of a block under LL128.
    LL128_NTHREADS = "NCCL_LL128_NTHREADS", Nccl;
    /// The plugins that observe and tune NCCL, and the network that it uses.
    PROFILER_PLUGIN = "NCCL_PROFILER_PLUGIN", Nccl;
    TUNER_PLUGIN = "NCCL_TUNER_PLUGIN", Nccl;
    NET = "NCCL_NET", Nccl;
    /// Whether ranks may share a GPU, connect only when they first need to, and use NVLink between hosts.
    MULTI_RANK_GPU_ENABLE = "NCCL_MULTI_RANK_GPU_ENABLE", Nccl;
    RUNTIME_CONNECT = "NCCL_RUNTIME_CONNECT", Nccl;
    MNNVL_ENABLE = "NCCL_MNNVL_ENABLE", Nccl;

    /// Those of nccl-tests: how to split the job, the first GPU, the least bandwidth, and all-to-all-v's sizes.
    TESTS_SPLIT = "NCCL_TESTS_SPLIT", Perf;
    TESTS_SPLIT_MASK = "NCCL_TESTS_SPLIT_MASK", Perf;
    TESTS_DEVICE = "NCCL_TESTS_DEVICE", Perf;
    TESTS_MIN_BW = "NCCL_TESTS_MIN_BW", Perf;
    TESTS_ALLTOALLV_SPREAD = "NCCL_TESTS_ALLTOALLV_SPREAD", Perf;
    TESTS_ALLTOALLV_MATRIX_FILE = "NCCL_TESTS_ALLTOALLV_MATRIX_FILE", Perf;
    TESTS_ALLTOALLV_MATRIX_SCALE = "NCCL_TESTS_ALLTOALLV_MATRIX_SCALE", Perf;
    TESTS_ALLTOALLV_PRINT_SUMMARY = "NCCL_TESTS_ALLTOALLV_PRINT_SUMMARY", Perf;
}

/// Settings that name a host's own devices and files, or only govern logging.
const PER_HOST_NAMES: [&str; 10] = [
    HOSTID,
    SOCKET_IFNAME,
    "NCCL_OOB_NET_IFNAME",
    IB_HCA,
    "NCCL_IB_GID_INDEX",
    "NCCL_IB_ADDR_RANGE",
    "NCCL_MNNVL_CLIQUE_ID",
    "NCCL_MNNVL_UUID",
    "NCCL_RAS_ADDR",
    "NCCL_DEBUG",
];
const PER_HOST_ENDINGS: [&str; 4] = ["_FILE", "_DIR", "_PATH", "_HOME"];

/// Whether the processes of a job may differ in it.
pub fn is_per_host(setting: &str) -> bool {
    PER_HOST_NAMES.contains(&setting)
        || setting.starts_with("NCCL_DEBUG_")
        || PER_HOST_ENDINGS.iter().any(|ending| setting.ends_with(ending))
}
