//! What lets GPUs of different processes reach the same memory: CUDA IPC, and pinned shared pages.

use bytemuck::{Pod, Zeroable};
use collbench_core::{Error, Result};
use cudarc::driver::sys;

use super::pool::Cleanup;
use super::{Gpu, driver, query};

/// CUDA's name for an allocation.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct IpcName([u64; 8]);

/// A range that the driver has mapped for a GPU. Unmapping may wait for running kernels, as freeing does, so it
/// is put off until the GPU is idle.
pub struct Attached {
    pub gpu: &'static Gpu,
    pub address: u64,
    detach: Option<Cleanup>,
}

impl Gpu {
    /// The name of the allocation that holds `address`, and how far into it that lies.
    pub(crate) fn export(&self, address: u64) -> Result<(IpcName, u64)> {
        self.bind()?;
        // SAFETY: the driver only looks the address up, and the other arguments are out-pointers.
        unsafe {
            let start = query(|out| driver!(cuMemGetAddressRange_v2(out, &mut 0, address)))?;
            Ok((
                bytemuck::cast(query(|out| driver!(cuIpcGetMemHandle(out, start)))?.reserved),
                address - start,
            ))
        }
    }

    /// Maps another process's allocation. `connection` is dropped once it is unmapped again.
    pub(in crate::device) fn import(
        &'static self,
        name: IpcName,
        connection: impl Send + Sync + 'static,
    ) -> Result<Attached> {
        self.tidy()?;
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(name) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the driver checks the handle, and the other arguments are an out-pointer and flags.
        let address = query(|out| unsafe { driver!(cuIpcOpenMemHandle_v2(out, handle, flags)) })?;
        // SAFETY: the address was opened above, and its last user has let go of it by then.
        let detach = move || unsafe { driver!(cuIpcCloseMemHandle(address)) }.map(|()| drop(connection));
        Ok(Attached { gpu: self, address, detach: Some(Box::new(detach)) })
    }

    /// Lets every GPU address pages of the host.
    ///
    /// # Safety
    /// The range must be mapped for as long as `pages` lives.
    pub(in crate::device) unsafe fn pin(
        &'static self,
        address: u64,
        bytes: u64,
        pages: impl Send + Sync + 'static,
    ) -> Result<Attached> {
        self.tidy()?;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller vouches for the range, which stays mapped until it has been unregistered.
        unsafe {
            driver!(cuMemHostRegister_v2(address as *mut _, bytes as usize, flags))?;
            let detach = move || driver!(cuMemHostUnregister(address as *mut _)).map(|()| drop(pages));
            let attached = Attached { gpu: self, address, detach: Some(Box::new(detach)) };
            if query(|out| driver!(cuMemHostGetDevicePointer_v2(out, address as *mut _, 0)))? != address {
                return Err(Error::Unsupported(format!(
                    "GPU {} cannot use the host's addresses",
                    self.ordinal
                )));
            }
            Ok(attached)
        }
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        if let Some(detach) = self.detach.take() {
            self.gpu.when_idle(detach);
        }
    }
}
