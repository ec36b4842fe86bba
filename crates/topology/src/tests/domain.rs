//! NVLink domains of several hosts.

use collbench_core::collective::{Algorithm, Collective};

use super::super::nvls::Nvls;
use super::super::paths::{PathType, Paths, Rules};
use super::*;

/// Two hosts of 4 GPUs, in which rank 6 has no NVLink.
const FAULTY: &str = include_str!("../../../../tests/data/faults/nvl-domain-a.xml");

/// Hosts of 4 Blackwell GPUs, each beside a NIC, whose ranks have `links` NVLinks.
fn rack(hosts: u32, links: impl Fn(u32) -> u32) -> String {
    let slot = r#"link_speed="32.0 GT/s PCIe" link_width="16""#;
    let cpu = |rank: u32| {
        let (host, dev) = (rank / 4, rank % 4);
        let nvlink = match links(rank) {
            0 => String::new(),
            count => format!(r#"<nvlink target="ffff:ff:ff.0" count="{count}" tclass="0x068000"/>"#),
        };
        format!(
            r#"<cpu host_hash="{host:#x}" numaid="{dev}" arch="arm64"><pci busid="000{dev}:00:00.0" class="0x060400" {slot}>
            <pci busid="000{dev}:01:00.0" {slot}><gpu dev="{dev}" sm="100" rank="{rank}" gdr="1">{nvlink}</gpu></pci>
            <pci busid="000{dev}:02:00.0" {slot}><nic><net dev="{dev}" speed="400000" gdr="1"/></nic></pci></pci></cpu>"#
        )
    };
    format!(r#"<system version="1">{}</system>"#, String::from_iter((0..4 * hosts).map(cpu)))
}

fn peak(cluster: &Cluster) -> (Algorithm, f32) {
    let model =
        Model::new(cluster, Collective::AllReduce, &Settings::default(), &mut Warnings::default()).unwrap();
    let prediction = model.predict(8 << 30);
    (prediction.algorithm, prediction.busbw_gb_s)
}

#[test]
fn a_gpu_that_lacks_links_is_named_with_its_host() {
    let (machine, warnings) = parse(FAULTY).unwrap();
    assert_eq!((machine.gpus.len(), machine.nets.len(), machine.hosts()), (8, 8, 2));
    assert_eq!(warnings, "rank 6 (GPU 2 of host 1) has no NVLink, against 18 on 7 of the 8 GPUs");
    // The faulty ones are named even where they are the majority.
    let warnings = parse(&rack(1, |rank| if rank == 2 { 18 } else { 12 })).unwrap().1;
    assert_eq!(warnings.lines().count(), 3);
    assert!(
        warnings.starts_with("rank 0 (GPU 0) has 12 NVLinks, against 18 on 1 of the 4 GPUs"),
        "{warnings}"
    );
}

#[test]
fn only_nvlink_joins_hosts() {
    let machine = parse(FAULTY).unwrap().0;
    let paths = Paths::new(&machine, Rules::new(&Settings::default()).unwrap());
    let from_gpu = |rank: usize, to| paths.get(machine.gpus[rank].vertex, to).kind;
    assert_eq!([4, 6].map(|rank| from_gpu(0, machine.gpus[rank].vertex)), [PathType::Nvl, PathType::Dis]);
    assert_eq!(from_gpu(0, machine.nets[4].vertex), PathType::Dis);

    // Every ring passes through rank 6 between two GPUs of its own host, and there is no NVLS.
    let cluster = cluster(&machine, &[8], &[]);
    assert_eq!((cluster.nodes, cluster.first().nvls), (1, None));
    let channels = cluster.wire().unwrap();
    for channel in 0..channels.count() {
        assert!(channels.ring_neighbours(channel, 6).iter().all(|rank| (4..8).contains(rank)));
    }
    assert!(peak(&cluster).1 < 100.0);
}

#[test]
fn a_rack_is_one_node_and_racks_are_joined_by_the_network() {
    let (machine, warnings) = parse(&rack(18, |_| 18)).unwrap();
    assert_eq!(warnings, "host.xml:65: NCCL refuses a file with over 256 elements");
    let one = cluster(&machine, &[72], &[]);
    assert_eq!((one.ranks, one.nodes, one.ring_ceiling_gb_s()), (72, 1, 720.0));
    assert_eq!(one.first().nvls, Some(Nvls { heads: 32, intra_gb_s: 20.0, inter_gb_s: 40.0 }));
    // 31 × 20 × 0.74 × 2 is 918, before the latency.
    let (algorithm, gb_s) = peak(&one);
    assert!(algorithm == Algorithm::Nvls && (910.0..918.0).contains(&gb_s), "{algorithm} {gb_s}");

    let two = cluster(&parse(&rack(2, |_| 18)).unwrap().0, &[8, 8], &[]);
    assert_eq!((two.ranks, two.nodes), (16, 2));
    assert_eq!(two.first().nvls, Some(Nvls { heads: 8, intra_gb_s: 48.0, inter_gb_s: 48.0 }));
}

#[test]
fn what_a_domain_cannot_have_is_refused() {
    let error = parse(&rack(19, |_| 18)).unwrap_err().to_string();
    assert!(error.contains("more than 72 GPUs"), "{error}");
    let error = parse(&FAULTY.replace("rank=\"4\"", "rank=\"0\"")).unwrap_err().to_string();
    assert!(error.contains("another GPU has dev 0 or rank 0"), "{error}");
    let graphs = GraphFile { name: "graph.xml".into(), graphs: Vec::new() };
    let error = graphs.graph(graph::RING, &parse(FAULTY).unwrap().0, &mut Warnings::default()).unwrap_err();
    assert!(error.to_string().contains("graph files are for one host"), "{error}");
}
