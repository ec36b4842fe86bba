//! Allocation and registration. Calls run alike on any buffer, so registering one changes nothing.

use std::ffi::{c_int, c_void};

use collbench_comm::device::cuda::CallerContext;
use collbench_core::Error;

use crate::communicators::{Handle, device, find};
use crate::errors::{answer, give};

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclMemAlloc(out: *mut *mut c_void, bytes: usize) -> c_int {
    answer("ncclMemAlloc", || {
        let _context = CallerContext::save()?;
        let memory = match device(None)?.gpu() {
            Some(gpu) => gpu.allocate_for_caller(bytes.max(1))? as *mut c_void,
            // SAFETY: it takes any size.
            None => unsafe { libc::malloc(bytes.max(1)) },
        };
        if memory.is_null() {
            return Err(Error::Failed(format!("the host has no {bytes} bytes to spare")));
        }
        // SAFETY: the caller gives an out-pointer.
        unsafe { give(out, memory) }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclMemFree(memory: *mut c_void) -> c_int {
    answer("ncclMemFree", || {
        let _context = CallerContext::save()?;
        // SAFETY: the caller gives null or what `ncclMemAlloc` gave, and is done with it.
        unsafe {
            match device(None)?.gpu() {
                Some(gpu) if !memory.is_null() => gpu.free_for_caller(memory as u64)?,
                _ => libc::free(memory),
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommRegister(
    handle: Handle,
    buffer: *mut c_void,
    _bytes: usize,
    out: *mut *mut c_void,
) -> c_int {
    // SAFETY: the caller gives an out-pointer.
    answer("ncclCommRegister", || find(handle).and_then(|_| unsafe { give(out, buffer) }))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommDeregister(handle: Handle, _registration: *mut c_void) -> c_int {
    answer("ncclCommDeregister", || find(handle).map(drop))
}

/// The window is null, as NCCL's is where it has no symmetric memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommWindowRegister(
    handle: Handle,
    _buffer: *mut c_void,
    _bytes: usize,
    out: *mut *mut c_void,
    _flags: c_int,
) -> c_int {
    // SAFETY: the caller gives an out-pointer.
    answer("ncclCommWindowRegister", || find(handle).and_then(|_| unsafe { give(out, std::ptr::null_mut()) }))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommWindowDeregister(handle: Handle, _window: *mut c_void) -> c_int {
    answer("ncclCommWindowDeregister", || find(handle).map(drop))
}
