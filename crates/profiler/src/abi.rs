//! The records that NCCL hands a profiler plugin, in versions 1 to 4 of that interface.
//!
//! Each struct is the start of NCCL's, up to the last field that is read.

use std::ffi::{c_char, c_int, c_void};

pub const SUCCESS: c_int = 0;

/// Event types, which are also the bits of the activation mask.
pub const GROUP: u8 = 1;
pub const COLLECTIVE: u8 = 2;
pub const POINT_TO_POINT: u8 = 4;
pub const PROXY_OPERATION: u8 = 8;
pub const PROXY_STEP: u8 = 16;
pub const KERNEL_CHANNEL: u8 = 64;

/// The states that a proxy step enters, in order. A send's last and a receive's second give its size.
pub const SEND_STATES: [c_int; 3] = [8, 20, 9];
pub const RECEIVE_STATES: [c_int; 3] = [10, 11, 12];
pub const KERNEL_STOP: c_int = 22;

/// `ncclProfilerEventDescr_vN_t`, with `Body` for its union.
#[repr(C)]
pub struct Descriptor<Body> {
    pub kind: u8,
    pub parent: *mut c_void,
    pub rank: c_int,
    pub body: Body,
}

#[repr(C)]
pub union Body4 {
    pub collective: Collective4,
    pub point_to_point: PointToPoint,
    pub proxy_operation: ProxyOperation,
    pub kernel_channel: KernelChannel,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Collective4 {
    sequence: u64,
    pub function: *const c_char,
    pub input: *const c_void,
    output: *mut c_void,
    pub count: usize,
    root: c_int,
    pub dtype: *const c_char,
    pub choice: Choice<*const c_char>,
}

#[repr(C)]
pub struct Collective3 {
    communicator: [u64; 2],
    pub rest: Collective4,
}

#[repr(C)]
pub struct Collective2 {
    communicator: [u64; 2],
    sequence: u64,
    function: *const c_char,
    pub input: *const c_void,
    output: *mut c_void,
    count: usize,
    root: c_int,
    dtype: *const c_char,
    traffic_bytes: usize,
    pub choice: Choice<*const c_char>,
}

#[repr(C)]
pub struct Collective1 {
    communicator: [u64; 2],
    sequence: u64,
    function: u8,
    pub input: *const c_void,
    output: *mut c_void,
    count: usize,
    root: c_int,
    dtype: u8,
    op: u32,
    traffic_bytes: usize,
    pub choice: Choice<u8>,
}

/// Version 1 numbers algorithms and protocols, and the later ones name them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Choice<Name> {
    pub channels: u8,
    pub warps: u8,
    pub algorithm: Name,
    pub protocol: Name,
}

/// A channel count follows, which releases after 2.27 leave unset in this version.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PointToPoint {
    pub function: *const c_char,
    buffer: *mut c_void,
    pub dtype: *const c_char,
    pub count: usize,
    pub peer: c_int,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ProxyOperation {
    pub process: c_int,
    pub channel: u8,
    pub peer: c_int,
    steps: c_int,
    chunk_bytes: c_int,
    pub is_send: c_int,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct KernelChannel {
    pub channel: u8,
    pub gpu_ns: u64,
}

pub type Handle = *mut c_void;

/// `ncclProfiler_vN_t`.
#[repr(C)]
pub struct Plugin<Init, Body> {
    pub name: *const c_char,
    pub init: Init,
    pub start_event: unsafe extern "C" fn(Handle, *mut Handle, *const Descriptor<Body>) -> c_int,
    pub stop_event: extern "C" fn(Handle) -> c_int,
    /// The states that are read have one 64-bit argument: a size or a time.
    pub record_state: unsafe extern "C" fn(Handle, c_int, *const u64) -> c_int,
    pub finalize: extern "C" fn(Handle) -> c_int,
}

// SAFETY: it is constant, and its name is a static string.
unsafe impl<Init, Body> Sync for Plugin<Init, Body> {}

pub type Init1 = unsafe extern "C" fn(*mut Handle, *mut c_int) -> c_int;
pub type Init4 = unsafe extern "C" fn(
    *mut Handle,
    *mut c_int,
    *const c_char,
    u64,
    c_int,
    c_int,
    c_int,
    *const c_void,
) -> c_int;
