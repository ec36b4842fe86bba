//! Allocation and registration. Only a symmetric window changes how calls run.

use std::ffi::{c_int, c_void};

use collbench_comm::Window;
use collbench_comm::device::Buffer;
use collbench_comm::device::cuda::CallerContext;
use collbench_core::Error;
use collbench_core::nccl_abi::WINDOW_SYMMETRIC;
use collbench_core::threads::lock;

use crate::communicators::{Handle, device, find};
use crate::errors::{answer, debug, give};
use crate::group;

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

/// Where the ranks cannot share one, the window is null, as NCCL's is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommWindowRegister(
    handle: Handle,
    buffer: *mut c_void,
    bytes: usize,
    out: *mut u64,
    flags: c_int,
) -> c_int {
    answer("ncclCommWindowRegister", || {
        let rank = find(handle)?;
        // SAFETY: the caller gives an out-pointer.
        unsafe { give(out, 0) }?;
        if flags & WINDOW_SYMMETRIC == 0 {
            return Ok(());
        }
        let (address, out) = (buffer as u64, out as usize);
        group::add_task(Box::new(move || {
            let _context = CallerContext::save()?;
            // SAFETY: NCCL asks the same of a window, and that the out-pointer lasts until the group has ended.
            unsafe {
                let buffer = Buffer::from_raw(&rank.device, address, bytes as u64)?;
                match lock(&rank.communicator).register_window(&buffer) {
                    Err(Error::Unsupported(cause)) => debug(&cause),
                    window => give(out as *mut u64, window?.0)?,
                }
            }
            Ok(())
        }))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommWindowDeregister(handle: Handle, window: u64) -> c_int {
    answer("ncclCommWindowDeregister", || {
        let (rank, _context) = (find(handle)?, CallerContext::save()?);
        if window == 0 { Ok(()) } else { lock(&rank.communicator).deregister_window(Window(window)) }
    })
}
