//! What NVIDIA's management library, which is loaded at run time, says about each GPU's links.

use std::ffi::{c_int, c_uint, c_void};

use collbench_core::{Error, Result};
use libloading::Library;

const NAME: &str = "libnvidia-ml.so.1";

/// Constants of `nvml.h`.
const NVLINK_CAP_P2P: c_uint = 0;
const P2P_READ_AND_WRITE: [c_uint; 2] = [0, 1];
const FIELD_NVLINK_STATE: c_uint = 165;
const FIELD_C2C_LINKS: c_uint = 170;
const FIELD_C2C_STATE: c_uint = 171;
const FIELD_C2C_MB_S: c_uint = 172;
const MAX_LINKS: c_uint = 18;

/// One GPU. What NVML declines to say is `None` or empty.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub index: u32,
    /// In sysfs's spelling, such as `0000:3b:00.0`.
    pub bus_id: String,
    /// Vendor, device, subsystem vendor and subsystem device.
    pub pci_ids: Option<[u32; 4]>,
    /// The compute capability, as 10 × major + minor.
    pub architecture: u32,
    /// The PCIe link now, and the best that the GPU and its slot allow.
    pub link: Option<PcieLink>,
    pub best_link: Option<PcieLink>,
    /// Whether it is in a state in which it may slow its link to save power.
    pub is_resting: bool,
    /// The bus id at the other end of each NVLink that is up.
    pub nvlinks: Vec<String>,
    /// The MB/s of each link to the CPU chip that is up.
    pub c2c_mb_s: Vec<u32>,
    /// The indexes of the GPUs whose memory it may not address.
    pub without_p2p: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PcieLink {
    pub generation: u32,
    pub lanes: u32,
}

type Handle = *mut c_void;

/// `nvmlPciInfo_t`.
#[repr(C)]
#[derive(Default)]
struct PciInfo {
    short_bus_id: [u8; 16],
    address: [c_uint; 3],
    device_and_vendor: c_uint,
    subsystem: c_uint,
    bus_id: [u8; 32],
}

/// `nvmlFieldValue_t`. The fields that are asked for here are unsigned integers.
#[repr(C)]
#[derive(Default)]
struct FieldValue {
    field: c_uint,
    link: c_uint,
    times_us: [i64; 2],
    value_type: c_uint,
    status: c_int,
    value: [c_uint; 2],
}

struct Nvml(Library);

/// Calls a function by name, and says whether it exists and succeeded.
///
/// It must stand in an `unsafe` block, which gives the reason why the argument types are the function's.
macro_rules! call {
    ($nvml:expr, $name:expr $(, $argument:expr => $type:ty)*) => {
        $nvml.0.get::<unsafe extern "C" fn($($type),*) -> c_int>($name).is_ok_and(|function| function($($argument),*) == 0)
    };
}

/// Every GPU that this process may see, whatever `CUDA_VISIBLE_DEVICES` says.
pub fn reports() -> Result<Vec<Report>> {
    let missing = |cause: &str| Error::Unsupported(format!("NVML ({NAME}) {cause}"));
    let mut count = 0;
    // SAFETY: loading NVML runs only its own initialisers, and the signatures are those of nvml.h.
    let nvml = unsafe {
        let nvml = Nvml(Library::new(NAME).map_err(|_| missing("was not found"))?);
        if !(call!(nvml, "nvmlInit_v2") && call!(nvml, "nvmlDeviceGetCount_v2", &mut count => *mut c_uint)) {
            return Err(missing("could not reach the driver"));
        }
        // NVML keeps threads of its own, so it is never unloaded.
        &*Box::leak(Box::new(nvml))
    };
    // A container may be able to count a GPU that it cannot open.
    let handles: Vec<(u32, Handle)> =
        (0..count).filter_map(|index| Some((index, nvml.open(index)?))).collect();
    Ok(handles.iter().filter_map(|&(index, gpu)| nvml.report(index, gpu, &handles)).collect())
}

impl Nvml {
    fn open(&self, index: u32) -> Option<Handle> {
        let mut gpu = std::ptr::null_mut();
        // SAFETY: the signature is that of nvml.h.
        unsafe { call!(self, "nvmlDeviceGetHandleByIndex_v2", index => c_uint, &mut gpu => *mut Handle) }
            .then_some(gpu)
    }

    fn report(&self, index: u32, gpu: Handle, all: &[(u32, Handle)]) -> Option<Report> {
        let (mut pci, mut major, mut minor) = (PciInfo::default(), 0, 0);
        // SAFETY: the handle is NVML's, and the signatures and `PciInfo` are those of nvml.h.
        let is_known = unsafe {
            call!(self, "nvmlDeviceGetPciInfo_v3", gpu => Handle, &mut pci => *mut PciInfo)
                && call!(self, "nvmlDeviceGetCudaComputeCapability", gpu => Handle, &mut major => *mut c_uint, &mut minor => *mut c_uint)
        };
        let (ids, subsystem) = (pci.device_and_vendor, pci.subsystem);
        let architecture = 10 * major + minor;
        let c2c_links = self.field(gpu, FIELD_C2C_LINKS, 0).unwrap_or(0).min(MAX_LINKS);
        let c2c_up = (0..c2c_links).filter(|&link| self.field(gpu, FIELD_C2C_STATE, link) == Some(1));
        let is_denied = |&&(other, peer): &&(u32, Handle)| other != index && !self.allows_p2p(gpu, peer);
        is_known.then(|| Report {
            index,
            bus_id: pci.spelt(),
            pci_ids: Some([ids & 0xffff, ids >> 16, subsystem & 0xffff, subsystem >> 16]),
            architecture,
            link: self.pcie_link(gpu, "Curr"),
            best_link: self.pcie_link(gpu, "Max"),
            is_resting: self.number(gpu, "nvmlDeviceGetPerformanceState") != Some(0),
            nvlinks: (0..MAX_LINKS).filter_map(|link| self.nvlink_target(gpu, link, architecture)).collect(),
            c2c_mb_s: c2c_up.filter_map(|link| self.field(gpu, FIELD_C2C_MB_S, link)).collect(),
            without_p2p: all.iter().filter(is_denied).map(|&(other, _)| other).collect(),
        })
    }

    fn pcie_link(&self, gpu: Handle, which: &str) -> Option<PcieLink> {
        let read = |what| {
            self.number(gpu, &format!("nvmlDeviceGet{which}PcieLink{what}")).filter(|&value| value > 0)
        };
        Some(PcieLink { generation: read("Generation")?, lanes: read("Width")? })
    }

    /// `function` must be one that takes a GPU and writes a 32-bit number.
    fn number(&self, gpu: Handle, function: &str) -> Option<u32> {
        let mut value = 0;
        // SAFETY: the handle is NVML's, and this module names only functions of that signature.
        unsafe { call!(self, function, gpu => Handle, &mut value => *mut c_uint) }.then_some(value)
    }

    fn field(&self, gpu: Handle, field: c_uint, link: c_uint) -> Option<u32> {
        let mut asked = FieldValue { field, link, ..FieldValue::default() };
        // SAFETY: the handle is NVML's, and the signature and `FieldValue` are those of nvml.h.
        let answered = unsafe {
            call!(self, "nvmlDeviceGetFieldValues", gpu => Handle, 1 => c_int, &mut asked => *mut FieldValue)
        };
        (answered && asked.status == 0).then_some(asked.value[0])
    }

    fn nvlink_target(&self, gpu: Handle, link: c_uint, architecture: u32) -> Option<String> {
        let (mut carries_p2p, mut state, mut remote) = (0, 0, PciInfo::default());
        // SAFETY: the handle is NVML's, and the signatures and `PciInfo` are those of nvml.h.
        let is_up = unsafe {
            call!(self, "nvmlDeviceGetNvLinkCapability", gpu => Handle, link => c_uint, NVLINK_CAP_P2P => c_uint, &mut carries_p2p => *mut c_uint)
                && carries_p2p != 0
                && match architecture {
                    90.. => self.field(gpu, FIELD_NVLINK_STATE, link) == Some(1),
                    _ => {
                        call!(self, "nvmlDeviceGetNvLinkState", gpu => Handle, link => c_uint, &mut state => *mut c_uint)
                            && state == 1
                    }
                }
                && call!(self, "nvmlDeviceGetNvLinkRemotePciInfo_v2", gpu => Handle, link => c_uint, &mut remote => *mut PciInfo)
        };
        is_up.then(|| remote.spelt())
    }

    /// A pair about which NVML says nothing is given the benefit of the doubt.
    fn allows_p2p(&self, gpu: Handle, peer: Handle) -> bool {
        P2P_READ_AND_WRITE.into_iter().all(|access| {
            let mut status = 0;
            // SAFETY: the handles are NVML's, and the signature is that of nvml.h.
            let answered = unsafe {
                call!(self, "nvmlDeviceGetP2PStatus", gpu => Handle, peer => Handle, access => c_uint, &mut status => *mut c_uint)
            };
            !answered || status == 0
        })
    }
}

impl PciInfo {
    /// A switch that is hidden from a virtual machine has no usable id, and gets the one that NCCL gives it.
    fn spelt(&self) -> String {
        let text = self.short_bus_id.split(|&byte| byte == 0).next().unwrap_or_default();
        match !text.is_empty() && text.iter().all(|byte| byte.is_ascii_hexdigit() || b":.".contains(byte)) {
            true => String::from_utf8_lossy(text).to_ascii_lowercase(),
            false => "fffffff:ffff:ff".into(),
        }
    }
}
