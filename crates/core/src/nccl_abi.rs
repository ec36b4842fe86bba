//! The types and numbers of `nccl.h` that the NCCL engine and our own libnccl use.

#![allow(missing_docs, reason = "`nccl.h` describes them")]

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::collective::{DataType, ReduceOp};
use crate::settings::version::{Feature, Version};

pub const SUCCESS: c_int = 0;
pub const SYSTEM_ERROR: c_int = 2;
pub const INTERNAL_ERROR: c_int = 3;
pub const INVALID_ARGUMENT: c_int = 4;
pub const INVALID_USAGE: c_int = 5;
pub const IN_PROGRESS: c_int = 7;
pub const SCALAR_ON_HOST: c_int = 1;
pub const WINDOW_SYMMETRIC: c_int = 1;
/// What an integer of the configuration holds when NCCL is to choose.
pub const UNSET: c_int = c_int::MIN;
const MAGIC: c_uint = 0xcafe_beef;

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as of 2.28. Later releases fill in their own fields, and earlier ones ignore ours.
#[repr(C)]
pub struct Config {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    pub cga_cluster_size: c_int,
    pub min_ctas: c_int,
    pub max_ctas: c_int,
    pub net_name: *const c_char,
    pub split_share: c_int,
    pub traffic_class: c_int,
    pub comm_name: *const c_char,
    pub collnet_enable: c_int,
    pub cta_policy: c_int,
    pub shrink_share: c_int,
    pub nvls_ctas: c_int,
    pub channels_per_net_peer: c_int,
    pub nvlink_centric_sched: c_int,
}

impl Config {
    /// Leaves every choice to NCCL.
    pub fn new(library: Version) -> Self {
        Self {
            size: size_of::<Self>(),
            magic: MAGIC,
            version: library.min(Version::new(2, 28, 0)).code(),
            blocking: UNSET,
            cga_cluster_size: UNSET,
            min_ctas: UNSET,
            max_ctas: UNSET,
            net_name: std::ptr::null(),
            split_share: UNSET,
            traffic_class: UNSET,
            comm_name: std::ptr::null(),
            collnet_enable: UNSET,
            cta_policy: UNSET,
            shrink_share: UNSET,
            nvls_ctas: UNSET,
            channels_per_net_peer: UNSET,
            nvlink_centric_sched: UNSET,
        }
    }
}

/// `ncclCollConfig_t` as of 2.31, which overrides the communicator's configuration for one call.
#[repr(C)]
pub struct CallConfig {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub extensions: *const c_void,
    pub min_ctas: c_int,
    pub max_ctas: c_int,
    pub nvls_ctas: c_int,
    pub cga_cluster_size: c_int,
    pub algorithms: *const c_char,
    pub forces_algorithms: c_int,
    pub cta_policy: c_int,
    pub profiler_tag: u64,
}

impl CallConfig {
    /// Lets a call use as few channels as suit its size, and changes nothing else.
    pub const ANY_CHANNELS: Self = Self {
        size: size_of::<Self>(),
        magic: MAGIC,
        version: Feature::CALL_BOUNDS.since.code(),
        extensions: std::ptr::null(),
        min_ctas: 1,
        max_ctas: UNSET,
        nvls_ctas: UNSET,
        cga_cluster_size: UNSET,
        algorithms: std::ptr::null(),
        forces_algorithms: 1,
        cta_policy: UNSET,
        profiler_tag: 0,
    };
}

/// `ncclDataType_t`.
pub const fn data_type(dtype: DataType) -> c_int {
    match dtype {
        DataType::I8 => 0,
        DataType::U8 => 1,
        DataType::I32 => 2,
        DataType::U32 => 3,
        DataType::I64 => 4,
        DataType::U64 => 5,
        DataType::F16 => 6,
        DataType::F32 => 7,
        DataType::F64 => 8,
        DataType::Bf16 => 9,
        DataType::F8E4M3 => 10,
        DataType::F8E5M2 => 11,
    }
}

/// `ncclRedOp_t`. A sum with a scalar has no fixed number, since each communicator makes its own.
pub const fn reduce_op(op: ReduceOp) -> Option<c_int> {
    match op {
        ReduceOp::Sum => Some(0),
        ReduceOp::Prod => Some(1),
        ReduceOp::Max => Some(2),
        ReduceOp::Min => Some(3),
        ReduceOp::Avg => Some(4),
        ReduceOp::PreMulSum => None,
    }
}
