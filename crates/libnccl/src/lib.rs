//! collbench's library behind NCCL's C interface, for programs that preload it.
//!
//! It only translates. `communicators` turns handles into `Communicator`s, and `calls` turns arguments into
//! `Call`s, which `group` holds back until the outermost `ncclGroupEnd`. `unsupported` has the rest of NCCL's symbols,
//! so that none is left for NVIDIA's library to answer.
//!
//! # Safety
//! Every function asks of its arguments what `nccl.h` says.

#![allow(non_snake_case, clippy::missing_safety_doc, reason = "`nccl.h` gives the names and the terms")]

mod calls;
mod communicators;
mod errors;
mod group;
mod memory;
mod operations;
mod steps;
mod transfers;
mod unsupported;

use std::ffi::c_int;

use errors::{answer, give};

/// The release of `nccl.h` that the interface follows.
const VERSION: c_int = 23_200;

/// By this name `collbench` tells the library from NVIDIA's.
#[unsafe(no_mangle)]
pub extern "C" fn collbenchLibnccl() {}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGetVersion(version: *mut c_int) -> c_int {
    // SAFETY: the caller gives an out-pointer.
    answer("ncclGetVersion", || unsafe { give(version, VERSION) })
}
