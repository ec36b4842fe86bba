//! What NVIDIA's management library, which is loaded at run time, says about each GPU's links.

use collbench_core::{Error, Result};
use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus, PerformanceState};
use nvml_wrapper::enum_wrappers::nv_link::Capability;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{
    NVML_GPU_FABRIC_STATE_COMPLETED, NVML_NVLINK_MAX_LINKS, field_id, nvmlFieldValue_t, nvmlGpuFabricInfo_t,
};

/// What NCCL calls a switch that is hidden from a virtual machine, and so has no usable id.
const HIDDEN_SWITCH: &str = "fffffff:ffff:ff";

/// One GPU. What NVML declines to say is `None` or empty.
#[derive(Clone, Debug, Default)]
pub struct GpuReport {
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
    /// The bus ids of the GPUs whose memory it may not address.
    pub without_p2p: Vec<String>,
    pub nvlink_domain: Option<NvLinkDomain>,
}

/// Names the hosts that NVLink joins, as in a rack of GB200: a cluster's UUID, and a clique in it.
pub type NvLinkDomain = ([u8; 16], u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PcieLink {
    pub generation: u32,
    pub lanes: u32,
}

/// Every GPU that this process may see, whatever `CUDA_VISIBLE_DEVICES` says.
pub fn reports() -> Result<Vec<GpuReport>> {
    let missing = |cause| {
        let is_absent = matches!(cause, NvmlError::LibloadingError(_));
        let cause = if is_absent { "was not found" } else { "could not reach the driver" };
        Error::Unsupported(format!("NVML (libnvidia-ml.so.1) {cause}"))
    };
    // NVML keeps threads of its own, so it is never unloaded.
    let nvml = &*Box::leak(Box::new(Nvml::init().map_err(missing)?));
    // A container may be able to count a GPU that it cannot open.
    let open = |index| Some((index, nvml.device_by_index(index).ok()?));
    let gpus = Vec::from_iter((0..nvml.device_count().map_err(missing)?).filter_map(open));
    Ok(gpus.iter().filter_map(|(index, gpu)| report(*index, gpu, &gpus)).collect())
}

fn report(index: u32, gpu: &Device, all: &[(u32, Device)]) -> Option<GpuReport> {
    let (pci, capability) = (gpu.pci_info().ok()?, gpu.cuda_compute_capability().ok()?);
    let (ids, subsystem) = (pci.pci_device_id, pci.pci_sub_system_id.unwrap_or(0));
    let architecture = (10 * capability.major + capability.minor) as u32;
    let c2c_links = field(gpu, field_id::NVML_FI_DEV_C2C_LINK_COUNT, 0).unwrap_or(0);
    let c2c_mb_s = (0..c2c_links.min(NVML_NVLINK_MAX_LINKS))
        .filter(|&link| field(gpu, field_id::NVML_FI_DEV_C2C_LINK_GET_STATUS, link) == Some(1))
        .filter_map(|link| field(gpu, field_id::NVML_FI_DEV_C2C_LINK_GET_MAX_BW, link));
    let denied = all.iter().filter(|(other, peer)| *other != index && !allows_p2p(gpu, peer));
    Some(GpuReport {
        index,
        bus_id: sysfs_bus_id(&pci.bus_id)?,
        pci_ids: Some([ids & 0xffff, ids >> 16, subsystem & 0xffff, subsystem >> 16]),
        architecture,
        link: pcie_link(gpu.current_pcie_link_gen().ok(), gpu.current_pcie_link_width().ok()),
        best_link: pcie_link(gpu.max_pcie_link_gen().ok(), gpu.max_pcie_link_width().ok()),
        is_resting: !matches!(gpu.performance_state(), Ok(PerformanceState::Zero)),
        nvlinks: (0..NVML_NVLINK_MAX_LINKS)
            .filter_map(|link| nvlink_target(gpu, link, architecture))
            .collect(),
        c2c_mb_s: c2c_mb_s.collect(),
        without_p2p: denied.filter_map(|(_, peer)| sysfs_bus_id(&peer.pci_info().ok()?.bus_id)).collect(),
        nvlink_domain: nvlink_domain(gpu),
    })
}

/// A host whose NVSwitches are its own has a UUID of zeros.
fn nvlink_domain(gpu: &Device) -> Option<NvLinkDomain> {
    let get = gpu.nvml().lib().nvmlDeviceGetGpuFabricInfo.as_ref().ok()?;
    // SAFETY: the record is plain data, the handle is NVML's, and the call fills in that one record.
    let fabric = unsafe {
        let mut fabric: nvmlGpuFabricInfo_t = std::mem::zeroed();
        (get(gpu.handle(), &mut fabric) == 0).then_some(fabric)?
    };
    let is_joined =
        u32::from(fabric.state) == NVML_GPU_FABRIC_STATE_COMPLETED && fabric.clusterUuid != [0; 16];
    is_joined.then_some((fabric.clusterUuid, fabric.cliqueId))
}

fn pcie_link(generation: Option<u32>, lanes: Option<u32>) -> Option<PcieLink> {
    Some(PcieLink { generation: generation?, lanes: lanes? })
        .filter(|link| link.generation > 0 && link.lanes > 0)
}

/// An unsigned field of one link. The wrapper's own call cannot name a link.
fn field(gpu: &Device, field: u32, link: u32) -> Option<u32> {
    let get = gpu.nvml().lib().nvmlDeviceGetFieldValues.as_ref().ok()?;
    // SAFETY: the record is plain data, the handle is NVML's, and the call fills in that one record.
    unsafe {
        let mut asked = nvmlFieldValue_t { fieldId: field, scopeId: link, ..std::mem::zeroed() };
        (get(gpu.handle(), 1, &mut asked) == 0 && asked.nvmlReturn == 0).then_some(asked.value.uiVal)
    }
}

/// The bus id at the other end, if the link is up and carries P2P.
fn nvlink_target(gpu: &Device, link: u32, architecture: u32) -> Option<String> {
    let nvlink = gpu.link_wrapper_for(link);
    let is_up = nvlink.has_capability(Capability::P2p).ok()?
        && match architecture {
            90.. => field(gpu, field_id::NVML_FI_DEV_NVLINK_GET_STATE, link)? == 1,
            _ => nvlink.is_active().ok()?,
        };
    match is_up.then(|| nvlink.remote_pci_info())? {
        Ok(remote) => Some(sysfs_bus_id(&remote.bus_id).unwrap_or(HIDDEN_SWITCH.into())),
        Err(NvmlError::Utf8Error(_)) => Some(HIDDEN_SWITCH.into()),
        Err(_) => None,
    }
}

/// A pair about which NVML says nothing is given the benefit of the doubt.
fn allows_p2p(gpu: &Device, peer: &Device) -> bool {
    let allows = |access| match gpu.p2p_status(peer, access) {
        Ok(status) => status == P2pStatus::Ok,
        // A reason for refusal that is newer than the wrapper. Error codes that it does not know are higher.
        Err(NvmlError::UnexpectedVariant(..=20)) => false,
        Err(_) => true,
    };
    allows(P2pCapabilitiesIndex::Read) && allows(P2pCapabilitiesIndex::Write)
}

/// NVML pads the domain to 8 digits and writes capitals. sysfs pads it to 4.
fn sysfs_bus_id(text: &str) -> Option<String> {
    let (domain, rest) = text.split_once(':')?;
    let is_readable = rest.bytes().all(|byte| byte.is_ascii_hexdigit() || b":.".contains(&byte));
    let domain = u32::from_str_radix(domain, 16).ok().filter(|_| is_readable)?;
    Some(format!("{domain:04x}:{}", rest.to_ascii_lowercase()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn bus_ids_are_spelled_as_in_sysfs() {
        let spelled = ["00000000:3B:00.0", "00010000:01:00.0", "0FFFFFFF:FF:FF.0", "", "0:\x01"]
            .map(super::sysfs_bus_id);
        let wanted = [Some("0000:3b:00.0"), Some("10000:01:00.0"), Some("fffffff:ff:ff.0"), None, None];
        assert_eq!(spelled, wanted.map(|id| id.map(String::from)));
    }
}
