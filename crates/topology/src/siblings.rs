//! Finds the GPU or NIC that differs from the others, which is how a bad slot or cable shows in a file.

use collbench_core::collective::names::counted;
use itertools::Itertools;

use super::machine::{Dialect, Machine, UNLIMITED_GB_S};
use super::warnings::Warnings;

pub fn compare(machine: &Machine, warnings: &mut Warnings) {
    lacking_links(machine, warnings);
    let gb_s = |value: f32| format!("{value:.1} GB/s");
    let yes_or_no = |yes: bool| if yes { "on" } else { "off" }.to_string();
    let pci = |vertex: usize| machine.uplink_gb_s(vertex).unwrap_or(0.0);
    let mut check =
        |property: &str, values: Vec<(usize, String)>| odd_ones(machine, property, &values, warnings);

    let gpus = || machine.gpus.iter();
    check("compute capability", gpus().map(|gpu| (gpu.vertex, gpu.sm.to_string())).collect());
    check("PCIe link", gpus().map(|gpu| (gpu.vertex, gb_s(pci(gpu.vertex)))).collect());
    check("GPUDirect", gpus().map(|gpu| (gpu.vertex, yes_or_no(gpu.gdr))).collect());

    // An interface that is not on PCI is no sibling of the cards.
    let card = |vertex: usize| machine.vertices[vertex].parent.map_or(UNLIMITED_GB_S, pci);
    let nets = || machine.nets.iter().filter(|net| card(net.vertex) < UNLIMITED_GB_S);
    check("port speed", nets().map(|net| (net.vertex, gb_s(net.gb_s))).collect());
    check("PCIe link", nets().map(|net| (net.vertex, gb_s(card(net.vertex)))).collect());
    check("GPUDirect", nets().map(|net| (net.vertex, yes_or_no(net.gdr))).collect());
}

/// Warns of each GPU with fewer links than another. Links fail and are never gained, so the most is right.
fn lacking_links(machine: &Machine, warnings: &mut Warnings) {
    let best = machine.gpus.iter().max_set_by_key(|gpu| gpu.links);
    let Some(most) = best.first().map(|gpu| gpu.links) else { return };
    let link = if machine.dialect == Dialect::Nccl { "NVLink" } else { "xGMI link" };
    for gpu in machine.gpus.iter().filter(|gpu| gpu.links < most) {
        let own = if gpu.links == 0 { format!("no {link}") } else { counted(gpu.links, link) };
        warnings.add(format!(
            "rank {} ({}) has {own}, against {most} on {} of the {} GPUs",
            gpu.rank,
            machine.vertices[gpu.vertex].name,
            best.len(),
            machine.gpus.len()
        ));
    }
}

/// Warns of each vertex whose value is not the commonest. In a tie, the first value counts as usual.
fn odd_ones(machine: &Machine, property: &str, values: &[(usize, String)], warnings: &mut Warnings) {
    let holders = |value: &String| values.iter().filter(|(_, other)| other == value).count();
    let Some((_, usual)) = values.iter().rev().max_by_key(|(_, value)| holders(value)) else { return };
    for (vertex, value) in values.iter().filter(|(_, value)| value != usual) {
        warnings.add(format!(
            "{} differs from its siblings: its {property} is {value}, against {usual} for {} of {}",
            machine.vertices[*vertex].name,
            holders(usual),
            values.len()
        ));
    }
}
