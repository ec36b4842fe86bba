//! Every NCCL setting that collbench follows, and which of its parts follows it.

/// The sizes of a connection's FIFO under each protocol, in bytes.
pub const SIMPLE_FIFO_BYTES: &str = "NCCL_BUFFSIZE";
pub const LL_FIFO_BYTES: &str = "NCCL_LL_BUFFSIZE";
pub const LL128_FIFO_BYTES: &str = "NCCL_LL128_BUFFSIZE";
/// The threads of a block, unless `--threads` is given.
pub const THREADS: &str = "NCCL_NTHREADS";

pub(super) const OF_ENGINE: [&str; 4] = [SIMPLE_FIFO_BYTES, LL_FIFO_BYTES, LL128_FIFO_BYTES, THREADS];

/// A file of further settings, read instead of `~/.nccl.conf`.
pub const CONF_FILE: &str = "NCCL_CONF_FILE";
/// Topology and graph XML, to read and to write.
pub const TOPO_FILE: &str = "NCCL_TOPO_FILE";
pub const TOPO_DUMP_FILE: &str = "NCCL_TOPO_DUMP_FILE";
pub const GRAPH_FILE: &str = "NCCL_GRAPH_FILE";
pub const GRAPH_DUMP_FILE: &str = "NCCL_GRAPH_DUMP_FILE";
/// The worst path over which two GPUs talk directly, and a switch that allows none.
pub const P2P_LEVEL: &str = "NCCL_P2P_LEVEL";
pub const P2P_DISABLE: &str = "NCCL_P2P_DISABLE";
/// The worst path over which a NIC reaches a GPU's memory.
pub const NET_GDR_LEVEL: &str = "NCCL_NET_GDR_LEVEL";
/// Keeps a GPU from reaching a NIC through another GPU.
pub const PXN_DISABLE: &str = "NCCL_PXN_DISABLE";
/// Keeps GPUs of one host from talking through the network.
pub const NET_DISABLE_INTRA: &str = "NCCL_NET_DISABLE_INTRA";
/// Whether a channel may leave a node by another NIC than it entered by: 0 no, 1 yes, 2 if that is faster.
pub const CROSS_NIC: &str = "NCCL_CROSS_NIC";
/// Reduction in the network's switches, and in NVSwitches.
pub const COLLNET_ENABLE: &str = "NCCL_COLLNET_ENABLE";
pub const NVLS_ENABLE: &str = "NCCL_NVLS_ENABLE";
/// Bounds on the channel count. The `NCHANNELS` forms replace the older `NRINGS` ones; `CTAS` apply as well.
pub const MIN_NCHANNELS: &str = "NCCL_MIN_NCHANNELS";
pub const MAX_NCHANNELS: &str = "NCCL_MAX_NCHANNELS";
pub const MIN_NRINGS: &str = "NCCL_MIN_NRINGS";
pub const MAX_NRINGS: &str = "NCCL_MAX_NRINGS";
pub const MIN_CTAS: &str = "NCCL_MIN_CTAS";
pub const MAX_CTAS: &str = "NCCL_MAX_CTAS";
/// The algorithms and protocols that the cost model may choose from.
pub const ALGO: &str = "NCCL_ALGO";
pub const PROTO: &str = "NCCL_PROTO";

pub(super) const OF_TOPOLOGY: [&str; 21] = [
    CONF_FILE,
    TOPO_FILE,
    TOPO_DUMP_FILE,
    GRAPH_FILE,
    GRAPH_DUMP_FILE,
    P2P_LEVEL,
    P2P_DISABLE,
    NET_GDR_LEVEL,
    PXN_DISABLE,
    NET_DISABLE_INTRA,
    CROSS_NIC,
    COLLNET_ENABLE,
    NVLS_ENABLE,
    MIN_NCHANNELS,
    MAX_NCHANNELS,
    MIN_NRINGS,
    MAX_NRINGS,
    MIN_CTAS,
    MAX_CTAS,
    ALGO,
    PROTO,
];
