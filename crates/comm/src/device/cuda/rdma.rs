//! What a network adapter needs of the driver in order to write into a GPU's memory. None of it has met an adapter.

use collbench_core::{Error, Result};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::{Gpu, driver};

const OWNER: sys::CUflushGPUDirectRDMAWritesScope =
    sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER;

impl Gpu {
    /// Whether a running kernel may miss an adapter's finished writes until they are flushed. The error says why no
    /// adapter may write here.
    pub(crate) fn needs_rdma_flush(&self) -> Result<bool> {
        let attribute = |which| self.device.attribute(which);
        let refuse = |cause| Err(Error::Unsupported(format!("{} {cause}", self.name)));
        let from_host =
            sys::CUflushGPUDirectRDMAWritesOptions::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST as u32;
        if attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED)? == 0 {
            refuse("has no GPUDirect RDMA")
        } else if attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)? >= OWNER as u32 {
            Ok(false)
        } else if attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)? & from_host
            == 0
        {
            refuse("needs RDMA writes flushed, and the driver cannot do that")
        } else {
            Ok(true)
        }
    }

    /// Makes this the thread's GPU, so that a library can register its memory, and gives its `CUdevice`.
    pub(crate) fn bind_for_rdma(&self) -> Result<u64> {
        self.bind().map(|()| self.device.0 as u64)
    }

    /// Returns when kernels can see the RDMA writes that have arrived. The driver does nothing if they already can.
    pub(crate) fn flush_rdma_writes(&self) -> Result<()> {
        self.bind()?;
        let target =
            sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
        // SAFETY: the context is current, and the arguments are plain values.
        unsafe { driver!(cuFlushGPUDirectRDMAWrites(target, OWNER)) }
    }
}
