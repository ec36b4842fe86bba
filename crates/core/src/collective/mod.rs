//! Names and arithmetic: collectives, data types, operations, sizes and bus bandwidth.

mod algorithm;
mod geometry;
pub mod limits;
pub mod names;
mod product;
pub mod quantile;
mod scalar;
pub mod size;

pub use algorithm::{Algorithm, AlgorithmId};
pub use product::GemmShape;

use crate::named_enum;

/// NCCL's limit, which is the native engine's too.
pub const MAX_CHANNELS: u32 = 64;

/// Drops repeats, and keeps the order.
pub fn distinct<T: Ord + Clone>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = std::collections::BTreeSet::new();
    values.into_iter().filter(|value| seen.insert(value.clone())).collect()
}

named_enum! {
    /// A pattern of communication among all ranks.
    pub enum Collective as "collective" {
        /// Every rank gets the reduction of all inputs.
        AllReduce = "allreduce",
        /// Every rank gets all inputs, in rank order.
        AllGather = "allgather",
        /// Rank `r` gets block `r` of the reduction of all inputs.
        ReduceScatter = "reducescatter",
        /// Every rank gets the root's input.
        Broadcast = "broadcast" | "bcast",
        /// The root gets the reduction of all inputs.
        Reduce = "reduce",
        /// Block `q` of rank `r`'s input becomes block `r` of rank `q`'s output.
        AllToAll = "alltoall",
        /// All-to-all with a size for each pair of ranks.
        AllToAllV = "alltoallv",
        /// The root gets all inputs, in rank order.
        Gather = "gather",
        /// Rank `r` gets block `r` of the root's input.
        Scatter = "scatter",
        /// Messages between pairs of ranks. In a sweep, each rank sends to the next.
        SendRecv = "sendrecv",
        /// Whatever an MSCCL file that states no result does.
        Custom = "custom",
    }
}

named_enum! {
    /// The type of an element.
    pub enum DataType as "data type" {
        /// Signed 8-bit integer.
        I8 = "i8" | "int8" | "char",
        /// Unsigned 8-bit integer.
        U8 = "u8" | "uint8",
        /// Signed 32-bit integer.
        I32 = "i32" | "int32" | "int",
        /// Unsigned 32-bit integer.
        U32 = "u32" | "uint32",
        /// Signed 64-bit integer.
        I64 = "i64" | "int64",
        /// Unsigned 64-bit integer.
        U64 = "u64" | "uint64",
        /// IEEE half precision.
        F16 = "f16" | "half" | "float16" | "fp16",
        /// IEEE single precision.
        F32 = "f32" | "float" | "float32" | "fp32",
        /// IEEE double precision.
        F64 = "f64" | "double" | "float64" | "fp64",
        /// The upper half of an `f32`.
        Bf16 = "bf16" | "bfloat16",
        /// 8-bit float with 4 exponent bits and no infinity. Results saturate.
        F8E4M3 = "f8e4m3" | "fp8e4m3" | "float8e4m3",
        /// 8-bit float with 5 exponent bits. Results saturate.
        F8E5M2 = "f8e5m2" | "fp8e5m2" | "float8e5m2",
    }
}

named_enum! {
    /// How elements of different ranks are combined.
    pub enum ReduceOp as "operation" {
        /// The sum. Integers wrap.
        Sum = "sum",
        /// The product. Integers wrap.
        Prod = "prod",
        /// The least value.
        Min = "min",
        /// The greatest value.
        Max = "max",
        /// Floats are scaled by `1/ranks`, rounded to their type, and summed. Integers are summed,
        /// and then divided toward zero.
        Avg = "avg",
        /// Each rank's input is multiplied by that rank's scalar, and then summed.
        PreMulSum = "premulsum" | "mulsum",
    }
}

named_enum! {
    /// How a receiver learns that data has arrived.
    pub enum Protocol as "protocol" {
        /// A flag beside every 4 bytes: no fence, and half the bandwidth.
        Ll = "ll",
        /// A flag in every 128-byte line.
        Ll128 = "ll128",
        /// Plain data, then a fence and a counter.
        Simple = "simple",
    }
}

named_enum! {
    /// Whether the output overlays the input.
    pub enum Placement as "placement" {
        /// Separate buffers.
        Out = "out" | "outofplace",
        /// The smaller buffer is the rank's own block of the larger one.
        In = "in" | "inplace",
    }
}

named_enum! {
    /// What moves the data.
    pub enum Backend as "back end" {
        /// NVIDIA GPUs.
        Cuda = "cuda" | "gpu",
        /// Host threads.
        Cpu = "cpu",
    }
}

named_enum! {
    /// A kind of link between two ranks, from the fastest to the slowest.
    pub enum Transport as "transport" {
        /// No link was used.
        None = "none",
        /// The memory of a GPU that both ranks share.
        Device = "device",
        /// Peer access between two GPUs.
        Peer = "peer",
        /// GPU memory of another process, which CUDA IPC has mapped.
        Ipc = "ipc",
        /// Host memory that both ranks can address.
        Shm = "shm",
        /// A proxy thread at each end, and libfabric between them.
        Fabric = "fabric",
        /// A proxy thread at each end, and a socket between them.
        Tcp = "tcp",
    }
}

impl Collective {
    /// Whether the collective is a set of transfers between pairs of ranks.
    pub fn is_point_to_point(self) -> bool {
        matches!(self, Self::AllToAllV | Self::Gather | Self::Scatter | Self::SendRecv)
    }
}

impl Transport {
    /// Whether kernels talk to a proxy, and not to each other.
    pub fn uses_proxy(self) -> bool {
        matches!(self, Self::Fabric | Self::Tcp)
    }
}

impl DataType {
    /// The size of one element.
    pub const fn bytes(self) -> u64 {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    pub const fn is_integer(self) -> bool {
        matches!(self, Self::I8 | Self::U8 | Self::I32 | Self::U32 | Self::I64 | Self::U64)
    }

    pub const fn is_signed_integer(self) -> bool {
        matches!(self, Self::I8 | Self::I32 | Self::I64)
    }
}

impl Protocol {
    /// The unit in which a message is laid out, as (payload bytes, bytes in a FIFO slot).
    pub const fn frame(self) -> (u64, u64) {
        match self {
            Self::Ll => (128, 256),
            Self::Ll128 => (240, 256),
            Self::Simple => (16, 16),
        }
    }

    /// The room that `payload_bytes` take in a FIFO slot.
    pub const fn wire_bytes(self, payload_bytes: u64) -> u64 {
        let (payload, wire) = self.frame();
        payload_bytes.div_ceil(payload) * wire
    }
}
