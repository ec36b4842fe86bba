//! Names the GPUs and NICs that a topology file has and the machine made from it lacks.

use itertools::Itertools;

use super::warnings::Warnings;
use super::xml::{Document, Element};

/// Warns of each device that the loader never came to. `read` are the elements that it did come to.
pub fn warn_of_unread(document: &Document, read: &[&Element], warnings: &mut Warnings) {
    let is_read = |element: &Element| read.iter().any(|other| std::ptr::eq(*other, element));
    let mut sharing = Vec::new();
    let unread = document.root.descendants().into_iter().filter(|(_, element)| !is_read(element));
    for (parent, element) in unread {
        let attribute = |name| element.get(name).unwrap_or("?");
        let device = match element.name.as_str() {
            "gpu" if parent.named("gpu").any(is_read) => {
                sharing.push(element);
                continue;
            }
            "gpu" => format!("GPU {:.20}, of rank {:.20},", attribute("dev"), attribute("rank")),
            "net" => format!("net {:.20}, {:.40},", attribute("dev"), attribute("name")),
            _ if is_bare_device(element) => format!("the device at {:.40}", attribute("busid")),
            _ => continue,
        };
        element.warn(warnings, format!("{device} is left out, since NCCL does not look for one there"));
    }
    if let Some(first) = sharing.first() {
        let ranks = sharing.iter().map(|gpu| gpu.get("rank").unwrap_or("?")).join(", ");
        let subject =
            if sharing.len() == 1 { format!("rank {ranks} is") } else { format!("ranks {ranks} are") };
        let cause = "only the first <gpu> of a slot is modelled, though NCCL may use them all";
        first.warn(warnings, format!("{subject} left out: {cause}"));
    }
}

/// Warns of each device that `file` places, and that detection did not find in use on the machine.
pub fn warn_of_absent(file: &Document, detected: &Document, warnings: &mut Warnings) {
    let found = detected.root.descendants();
    let is_found = |element: &Element, key| {
        found.iter().any(|(_, other)| other.name == element.name && other.get(key) == element.get(key))
    };
    for (_, element) in file.root.descendants() {
        let is_device =
            is_bare_device(element) || element.name == "pci" && element.named("gpu").next().is_some();
        let (what, key) = match element.name.as_str() {
            "net" => ("net", "name"),
            _ if is_device => ("the device at", "busid"),
            _ => continue,
        };
        if !is_found(element, key) {
            let device = format!("{what} {:.40}", element.get(key).unwrap_or("?"));
            element.warn(warnings, format!("{device} is left out: here it is absent, or not in use"));
        }
    }
}

/// A `pci` that stands for a GPU or a NIC, and has no `gpu` or `net` that could be named in its place.
fn is_bare_device(element: &Element) -> bool {
    element.name == "pci"
        && undescribed(element).is_some()
        && element.descendants().iter().all(|(_, below)| !["gpu", "net"].contains(&below.name.as_str()))
}

pub fn is_gpu_class(class: &str) -> bool {
    class.starts_with("0x03") || class.starts_with("0x120000")
}

/// What a `pci` without a `gpu` or `nic` stands for, unless it is a switch.
pub fn undescribed(element: &Element) -> Option<&'static str> {
    let class = element.get("class").unwrap_or_default();
    if is_gpu_class(class) {
        Some("GPU")
    } else if class.starts_with("0x02") {
        Some("NIC")
    } else {
        (class.is_empty() && element.children.is_empty()).then_some("device")
    }
}
