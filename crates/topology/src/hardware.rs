//! The bandwidths that NCCL and RCCL assume for each kind of hardware, in GB/s a direction.

use super::machine::Make;

/// What a link of 16 lanes gets when its speed is not recognised.
pub const DEFAULT_PCI_GB_S: f32 = 12.0;

/// Sixteen lanes, by how `link_speed` starts. Kernels have spelled it in two ways.
pub fn pci_gb_s(link_speed: &str) -> Option<f32> {
    const SPEEDS: [(&str, f32); 10] = [
        ("2.5 GT/s", 3.0),
        ("5 GT/s", 6.0),
        ("8 GT/s", 12.0),
        ("16 GT/s", 24.0),
        ("32 GT/s", 48.0),
        ("5.0 GT/s PCIe", 6.0),
        ("8.0 GT/s PCIe", 12.0),
        ("16.0 GT/s PCIe", 24.0),
        ("32.0 GT/s PCIe", 48.0),
        ("64.0 GT/s PCIe", 96.0),
    ];
    SPEEDS.iter().find(|(start, _)| link_speed.starts_with(start)).map(|&(_, gb_s)| gb_s)
}

pub fn nvlink_gb_s(sm: u32) -> f32 {
    match sm {
        100.. => 40.0,
        90.. => 20.6,
        86 => 12.0,
        60..70 => 18.0,
        _ => 20.0,
    }
}

/// `gcn` is a number such as `910`, or a name such as `gfx942`.
pub fn xgmi_gb_s(gcn: &str) -> f32 {
    match gcn.trim_start_matches("gfx") {
        chip if chip.starts_with("910") || chip.starts_with("90a") => 36.0,
        chip if chip.starts_with("94") => 48.0,
        _ => 24.0,
    }
}

/// A CPU's make and the bandwidth to each other CPU, if it is known.
pub fn cpu(arch: &str, vendor: &str, family: i32, model: i32) -> Option<(Make, f32)> {
    let is_x86 = |name: &str| arch.starts_with("x86_64") && vendor.contains(name);
    Some(if arch.starts_with("ppc64") {
        (Make::Power, 32.0)
    } else if arch.starts_with("arm64") {
        (Make::Other, 6.0)
    } else if is_x86("GenuineIntel") {
        let gb_s = match (family, model) {
            (6, 207..) => 40.0,
            (6, 143..) => 22.0,
            (6, 85..) => 10.0,
            _ => 6.0,
        };
        (Make::Intel, gb_s)
    } else if is_x86("AuthenticAMD") {
        (Make::Amd, 16.0)
    } else if is_x86("CentaurHauls") || is_x86("Shanghai") {
        (Make::Other, if (family, model) == (7, 91) { 9.0 } else { 6.0 })
    } else {
        return None;
    })
}

/// Whether two nested switches are one Broadcom chip. Each is given by its vendor, device, subsystem vendor
/// and subsystem device.
pub fn is_one_switch(upper: [i32; 4], lower: [i32; 4]) -> bool {
    let class = |[vendor, device, sub_vendor, sub_device]: [i32; 4]| {
        (vendor == 0x1000 && sub_vendor == 0x1000).then_some((device, sub_device >> 12))
    };
    matches!(
        (class(upper), class(lower)),
        (Some((0xc010, 0xa)), Some((0xc010, 0xa))) | (Some((0xc030, 0)), Some((0xc030, 1)))
    )
}
