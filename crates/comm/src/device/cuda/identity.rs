//! What the driver says of each GPU, without making a context on it.

use std::ffi::{CStr, c_char, c_int};

use collbench_core::Result;
use collbench_topology::CudaIdentity;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::{Gpu, PeerAccess, driver, query};

/// Names a GPU in every process, whatever `CUDA_VISIBLE_DEVICES` says.
pub type Uuid = [u8; 16];

/// A valid `CUdevice`.
#[derive(Clone, Copy)]
pub(super) struct CuDevice(pub sys::CUdevice);

/// Where each GPU sits, by CUDA's ordinal.
pub fn identities() -> Result<Vec<CudaIdentity>> {
    each_device(|device| {
        Ok(CudaIdentity {
            bus_id: device.bus_id()?,
            architecture: device.architecture()?,
            has_gdr: device.attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED)? != 0,
            // Drivers from before DMA-BUF refuse the question.
            has_dma_buf: device.attribute(Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED).unwrap_or(0) != 0,
        })
    })
}

impl Gpu {
    /// Each GPU that this process can see, by ordinal.
    pub fn uuids() -> Result<Vec<Uuid>> {
        each_device(CuDevice::uuid)
    }

    /// The same, with each one's name.
    pub fn models() -> Result<Vec<(Uuid, String)>> {
        each_device(|device| Ok((device.uuid()?, device.name()?)))
    }

    pub(crate) fn uuid(&self) -> Result<Uuid> {
        self.device.uuid()
    }

    /// The kind of link to another process's GPU, which this one is known to reach.
    pub(crate) fn link_to(&self, peer: Uuid) -> Result<PeerAccess> {
        match Self::uuids()?.iter().position(|&uuid| uuid == peer) {
            Some(ordinal) => self.device.link_to(CuDevice::get(ordinal as u32)?),
            None => Ok(PeerAccess::Unseen),
        }
    }
}

impl CuDevice {
    /// [`Gpu::count`] must have loaded the driver.
    pub fn get(ordinal: u32) -> Result<Self> {
        // SAFETY: the driver checks the ordinal, and the other argument is an out-pointer.
        query(|out| unsafe { driver!(cuDeviceGet(out, ordinal as i32)) }).map(Self)
    }

    pub fn attribute(self, which: Attribute) -> Result<u32> {
        // SAFETY: the device is valid, and the other argument is an out-pointer.
        Ok(query(|out| unsafe { driver!(cuDeviceGetAttribute(out, which, self.0)) })? as u32)
    }

    pub fn architecture(self) -> Result<u32> {
        let major = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok(10 * major + self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }

    pub fn name(self) -> Result<String> {
        // SAFETY: the device is valid, and the length is the buffer's.
        text(|out, length| unsafe { driver!(cuDeviceGetName(out, length, self.0)) })
    }

    /// In sysfs's spelling.
    pub fn bus_id(self) -> Result<String> {
        // SAFETY: the device is valid, and the length is the buffer's.
        Ok(text(|out, length| unsafe { driver!(cuDeviceGetPCIBusId(out, length, self.0)) })?
            .to_ascii_lowercase())
    }

    /// This version of the call tells the instances of a partitioned GPU apart.
    fn uuid(self) -> Result<Uuid> {
        // SAFETY: the device is valid, and the other argument is an out-pointer.
        Ok(bytemuck::cast(query(|out| unsafe { driver!(cuDeviceGetUuid_v2(out, self.0)) })?.bytes))
    }

    /// The driver does not name the link, so native atomics are taken as the sign of NVLink.
    pub fn link_to(self, peer: Self) -> Result<PeerAccess> {
        let atomics = sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
        // SAFETY: both devices are valid, and the other arguments are an out-pointer and a flag.
        let linked = query(|out| unsafe { driver!(cuDeviceGetP2PAttribute(out, atomics, self.0, peer.0)) })?;
        Ok(if linked == 0 { PeerAccess::Pcie } else { PeerAccess::NvLink })
    }
}

fn each_device<T>(describe: impl Fn(CuDevice) -> Result<T>) -> Result<Vec<T>> {
    (0..Gpu::count()?).map(|ordinal| describe(CuDevice::get(ordinal)?)).collect()
}

/// Has the driver write a C string into a buffer of the given length.
fn text(call: impl FnOnce(*mut c_char, c_int) -> Result<()>) -> Result<String> {
    let mut buffer = [0u8; 256];
    call(buffer.as_mut_ptr().cast(), buffer.len() as c_int - 1)?;
    Ok(CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned())
}
