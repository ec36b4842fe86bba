//! Where each of CUDA's GPUs sits, found without making a context on it.

use std::ffi::{CStr, c_char};

use collbench_core::Result;
use collbench_topology::CudaIdentity;
use cudarc::driver::sys::CUdevice_attribute as Attribute;

use super::{Gpu, driver, query};

/// By CUDA's ordinal.
pub fn identities() -> Result<Vec<CudaIdentity>> {
    (0..Gpu::count()?).map(identity).collect()
}

fn identity(ordinal: u32) -> Result<CudaIdentity> {
    // SAFETY: the driver is loaded, the ordinal exists, and the other arguments are out-pointers. The id's
    // buffer is one byte longer than the driver is told, so it ends in a zero.
    unsafe {
        let device = query(|out| driver!(cuDeviceGet(out, ordinal as i32)))?;
        let attribute = |which| query(|out| driver!(cuDeviceGetAttribute(out, which, device)));
        let bus_id: [c_char; 32] =
            query(|out: *mut [_; 32]| driver!(cuDeviceGetPCIBusId(out.cast(), 31, device)))?;
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(CudaIdentity {
            bus_id: CStr::from_ptr(bus_id.as_ptr()).to_string_lossy().to_ascii_lowercase(),
            architecture: (10 * major + minor) as u32,
            has_gdr: attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED)? != 0,
            // Drivers from before DMA-BUF refuse the question.
            has_dma_buf: attribute(Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)
                .is_ok_and(|has| has != 0),
        })
    }
}
