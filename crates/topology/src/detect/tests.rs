//! Detection on a made-up host.

use std::fs;
use std::path::Path;

use super::made_up::{GPUS, MadeUp};
use super::nvml::{GpuReport, PcieLink};
use super::*;
use crate::paths::{PathType, Paths, Rules};

impl MadeUp {
    /// The whole host's XML and machine, and the warnings, one a line.
    fn detect(&self, file: Option<&str>, settings: &[(&str, &str)]) -> (String, Machine, String) {
        let (file, mut warnings) =
            (file.map(|text| Document::parse("vendor.xml", text).unwrap()), Warnings::default());
        let detector = Detector::new(
            &self.host,
            file.as_ref(),
            NetworkKind::Fastest,
            &Settings::of(settings),
            &mut warnings,
        );
        let detection = detector.unwrap().whole_host(&mut warnings);
        let machine = detection.machine(&mut warnings).unwrap();
        (detection.document.root.to_xml(), machine, warnings.lines().join("\n"))
    }
}

/// From the first GPU to the others, and then to the nets.
fn path_types(machine: &Machine) -> Vec<PathType> {
    let (paths, gpus) =
        (Paths::new(machine, Rules::new(&Settings::default()).unwrap()), machine.ranked_gpus());
    let others = gpus[1..].iter().map(|gpu| gpu.vertex).chain(machine.nets.iter().map(|net| net.vertex));
    others.map(|to| paths.get(gpus[0].vertex, to).kind).collect()
}

#[test]
fn a_rank_sees_its_own_gpu_and_every_port() {
    let made_up = MadeUp::new(9);
    let mut warnings = Warnings::default();
    let settings = Settings::of(&[(settings::IB_HCA, "=mlx5_0")]);
    let detector =
        Detector::new(&made_up.host, None, NetworkKind::Fastest, &settings, &mut warnings).unwrap();
    let detection = detector.detect(Some((&made_up.host.gpus[1], 5)), &mut warnings);
    let link = r#"vendor="0x10de" link_speed="32.0 GT/s PCIe" link_width="16""#;
    let expected = format!(
        r#"<system version="1">
  <cpu numaid="0" affinity="00ff" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143">
    <pci busid="0000:11:00.0" class="0x060400" {link}>
      <pci busid="0000:14:00.0" class="0x030200" {link}>
        <gpu dev="1" sm="90" rank="5" gdr="1">
          <nvlink target="0000:c0:00.0" count="9" tclass="0x068000"/>
          <nvlink target="0000:c1:00.0" count="9" tclass="0x068000"/>
        </gpu>
      </pci>
      <pci busid="0000:15:00.0" class="0x020700" {link}>
        <nic>
          <net name="mlx5_0" dev="0" latency="0" speed="400000" port="1" guid="0x3d23fb8" gdr="1"/>
        </nic>
      </pci>
    </pci>
  </cpu>
</system>
"#
    );
    assert_eq!((detection.document.root.to_xml(), warnings.lines()), (expected, Vec::new()));
}

#[test]
fn ranks_fuse_into_one_machine() {
    use PathType::*;
    let (xml, machine, warnings) = MadeUp::new(9).detect(None, &[]);
    assert_eq!(["<cpu", "<pci", "<gpu", "<net"].map(|tag| xml.matches(tag).count()), [2, 8, 4, 2], "{xml}");
    assert_eq!((path_types(&machine), warnings), (vec![Nvl, Nvl, Nvl, Pix, Pxn], String::new()));
    assert_eq!(path_types(&MadeUp::new(0).detect(None, &[]).1), [Pix, Net, Net, Pix, Sys]);
}

#[test]
fn gpus_that_all_have_index_0_are_told_apart_by_bus_id() {
    let mut made_up = MadeUp::new(9);
    let healthy = made_up.detect(None, &[]).0;
    made_up.host.gpus.iter_mut().for_each(|gpu| gpu.report.index = 0);
    assert_eq!(made_up.detect(None, &[]).0, healthy);
}

#[test]
fn a_gpus_cores_are_those_of_its_numa_node() {
    let made_up = MadeUp::new(0);
    made_up.write("sys/devices/system/node/node1/cpumap", "5,80000100");
    let cores = [GPUS[1], GPUS[2], "0000:77:00.0"].map(|bus_id| made_up.host.cores_near(bus_id));
    assert_eq!(cores, [Vec::from_iter(0..8), vec![8, 31, 32, 34], Vec::new()]);
}

#[test]
fn the_driver_can_refuse_p2p() {
    let mut made_up = MadeUp::new(0);
    made_up.host.gpus[0].report.without_p2p = vec![GPUS[1].into()];
    assert_eq!(path_types(&made_up.detect(None, &[(settings::IB_DISABLE, "1")]).1)[0], PathType::Phb);
}

#[test]
fn a_vendors_file_wins_and_what_is_unused_is_trimmed() {
    let file = r#"<system version="1">
        <cpu numaid="7"><pci busid="0000:77:00.0"/></cpu>
        <cpu numaid="1" modelid="85">
          <pci busid="ffff:ff:01.0" class="0x060400" link_speed="16 GT/s" link_width="16">
            <pci busid="0000:13:00.0" class="0x03" link_width="8"/><pci busid="0000:95:00.0"/>
            <pci busid="0000:93:00.0"/><pci busid="0000:94:00.0"/><pci busid="0000:66:00.0" class="0x020700"/>
          </pci>
        </cpu></system>"#;
    let (xml, machine, warnings) = MadeUp::new(0).detect(Some(file), &[]);
    assert!(!xml.contains("0000:77") && !xml.contains("0000:66") && !xml.contains("numaid=\"7\""), "{xml}");
    assert!(xml.contains(r#"numaid="1" modelid="85" affinity="ff00" arch="x86_64""#), "{xml}");
    assert!(
        xml.contains(r#""0000:13:00.0" class="0x030200" link_width="8" vendor="0x10de" link_speed="32.0"#),
        "{xml}"
    );
    assert_eq!(path_types(&machine)[..3], [PathType::Net, PathType::Pix, PathType::Pix]);
    assert!(warnings.contains("vendor.xml does not place GPU 1 (0000:14:00.0)"), "{warnings}");
    assert!(warnings.contains("GPU 0 differs from its siblings: its PCIe link is 24.0 GB/s"), "{warnings}");
}

#[test]
fn a_link_that_trained_low_is_reported_and_counts_at_its_maximum() {
    let mut made_up = MadeUp::new(9);
    let healthy = made_up.detect(None, &[]).0;
    made_up.write(made_up.folder(GPUS[2]).join("current_link_width"), "8");
    made_up.write(made_up.folder(GPUS[3]).join("current_link_speed"), "2.5 GT/s PCIe");
    made_up.write(made_up.folder("0000:11:00.0").join("current_link_speed"), "16.0 GT/s PCIe");
    made_up.host.gpus[2..].iter_mut().for_each(|gpu| gpu.report.is_resting = true);
    let (xml, _, warnings) = made_up.detect(None, &[]);
    assert_eq!(xml, healthy);
    let expected = [
        "the PCIe link of 0000:11:00.0 has trained to 16 GT/s x16, below its maximum of 32 GT/s x16",
        "the PCIe link of GPU 2 (0000:93:00.0) has trained to 32 GT/s x8, below its maximum of 32 GT/s x16",
        "the PCIe link of GPU 3 (0000:94:00.0) has trained to 2.5 GT/s x16, below its maximum of 32 GT/s x16; an idle GPU may do that to save power",
    ];
    assert_eq!(warnings, expected.join("\n"));
}

#[test]
fn a_slower_slot_is_a_limit_and_no_fault_of_training() {
    let made_up = MadeUp::new(9);
    for file in ["../max_link_speed", "current_link_speed"] {
        made_up.write(made_up.folder(GPUS[0]).join(file), "16.0 GT/s PCIe");
    }
    let warnings = made_up.detect(None, &[]).2;
    assert_eq!(
        warnings,
        "GPU 0 differs from its siblings: its PCIe link is 24.0 GB/s, against 48.0 GB/s for 3 of 4"
    );
}

#[test]
fn without_sysfs_a_gpu_has_an_unknown_cpu_and_nvmls_link() {
    let mut made_up = MadeUp::new(9);
    fs::remove_dir_all(made_up.host.path("sys")).unwrap();
    made_up.host.gpus.truncate(1);
    let report = &mut made_up.host.gpus[0].report;
    (report.link, report.best_link) =
        (Some(PcieLink { generation: 4, lanes: 4 }), Some(PcieLink { generation: 4, lanes: 16 }));
    report.c2c_mb_s = vec![44_000; 10];
    let (xml, _, warnings) = made_up.detect(None, &[]);
    for part in [
        r#"<cpu numaid="-1" arch"#,
        r#"link_speed="16.0 GT/s PCIe" link_width="16""#,
        r#"<c2c bw="44000" count="10"/>"#,
    ] {
        assert!(xml.contains(part), "{xml}");
    }
    for part in ["sysfs lacks 0000:13:00.0", "trained to 16 GT/s x4", "eth0 states no speed"] {
        assert!(warnings.contains(part), "{warnings}");
    }
}

#[test]
fn ports_follow_their_state_and_the_settings() {
    let made_up = MadeUp::new(9);
    let card = made_up.folder("0000:15:00.0");
    made_up.add_rdma("mlx5_2", &made_up.add_device(card.parent().unwrap(), "0000:15:00.1", "0x020700", 0));
    made_up.write("sys/class/infiniband/mlx5_1/ports/1/state", "1: DOWN");
    let nets = |settings| {
        let (_, machine, warnings) = made_up.detect(None, settings);
        let describe = |net: &crate::machine::Net| {
            let vertex = &machine.vertices[net.vertex];
            format!(
                "{} {} {} {}",
                vertex.detail,
                machine.vertices[vertex.parent.unwrap()].detail,
                net.port.1,
                net.gb_s
            )
        };
        (machine.nets.iter().map(describe).next_back().unwrap(), warnings)
    };
    let (last, warnings) = nets(&[]);
    assert_eq!(last, "mlx5_2, GPUDirect 0000:15:00.0 2 50");
    assert_eq!(warnings, "port 1 of mlx5_1 is left out: its state is 1: DOWN");
    assert_eq!(nets(&[(settings::IB_DISABLE, "1")]).0, "eth0, no GPUDirect not on PCI 0 3.125");
    let (last, warnings) = nets(&[(settings::IB_HCA, "mlx4"), (settings::SOCKET_IFNAME, "lo")]);
    assert!(
        last.starts_with("lo,") && warnings.contains("NCCL_IB_HCA: it admits no active port"),
        "{warnings}"
    );
}

#[test]
fn linked_broadcom_switches_join_the_sockets() {
    let made_up = MadeUp::new(0);
    for (own, other) in [("0000:11:00.0", "0000:91:00.0"), ("0000:91:00.0", "0000:11:00.0")] {
        made_up.write(made_up.folder(own).join("vendor"), "0x1000");
        made_up.write(format!("sys/kernel/pci_switch_link/virtual_switch_links/{own}/{other}"), "");
    }
    assert_eq!(path_types(&made_up.detect(None, &[]).1)[..3], [PathType::Pix, PathType::Pxb, PathType::Pxb]);
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn every_partial_file_of_the_corpus_is_completed() {
    fn gpus_in(element: &Element, found: &mut Vec<String>) {
        let is_gpu = element.get("class").is_none_or(|class| class.starts_with("0x03"));
        found
            .extend(element.get("busid").filter(|_| is_gpu && element.children.is_empty()).map(String::from));
        element.children.iter().for_each(|child| gpus_in(child, found));
    }
    let folder = Path::new(&std::env::var_os("COLLBENCH_CORPUS").unwrap()).join("topology/partial");
    let names = host::names_in(&folder);
    assert!(names.len() >= 8);
    for name in names {
        let (text, mut bus_ids) = (fs::read_to_string(folder.join(&name)).unwrap(), Vec::new());
        gpus_in(&Document::parse(&name, &text).unwrap().root, &mut bus_ids);
        let mut made_up = MadeUp::new(9);
        let model = made_up.host.gpus[0].clone();
        let gpu = |(bus_id, index)| HostGpu {
            report: GpuReport { bus_id, index, ..model.report.clone() },
            ..model.clone()
        };
        made_up.host.gpus = bus_ids.iter().cloned().zip(0..).map(gpu).collect();
        let (_, machine, warnings) = made_up.detect(Some(&text), &[(settings::IB_DISABLE, "1")]);
        assert!(!bus_ids.is_empty() && machine.gpus.len() == bus_ids.len(), "{name}");
        assert!(!warnings.contains("does not place") && !warnings.contains("left out"), "{name}: {warnings}");
    }
}

/// Each line of the input is one file of sysfs.
#[test]
fn fuzz_sysfs() {
    let (made_up, settings) = (MadeUp::new(1), Settings::default());
    let gpu = [
        "class",
        "numa_node",
        "max_link_speed",
        "max_link_width",
        "current_link_speed",
        "current_link_width",
    ];
    let port = ["sys_image_guid", "ports/1/state", "ports/1/rate", "ports/1/link_layer"];
    let mut files = Vec::from(gpu.map(|name| made_up.folder(GPUS[0]).join(name)));
    files.extend(port.map(|name| made_up.host.path("sys/class/infiniband/mlx5_0").join(name)));
    files.extend(
        ["sys/class/net/eth0/speed", "sys/devices/system/node/node0/cpumap"]
            .map(|name| made_up.host.path(name)),
    );
    let seed = Vec::from_iter(files.iter().flat_map(|file| fs::read(file).unwrap()));
    collbench_testing::fuzz::run(&[&seed], |bytes| {
        let lines = bytes.split(|&byte| byte == b'\n').chain(std::iter::repeat(&[][..]));
        files.iter().zip(lines).for_each(|(file, line)| fs::write(file, line).unwrap());
        for network in [NetworkKind::Fastest, NetworkKind::Sockets] {
            let warnings = &mut Warnings::default();
            let detector = Detector::new(&made_up.host, None, network, &settings, warnings).unwrap();
            let machine = detector.whole_host(warnings).machine(warnings);
            assert!(machine.map(|machine| path_types(&machine)).is_ok() || bytes != seed);
        }
    });
}
