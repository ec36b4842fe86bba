//! A made-up host for tests: two sockets, each with a switch that holds two GPUs and an RDMA card.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::nvml::GpuReport;
use super::{CudaIdentity, Host, HostGpu};

const GEN5: &str = "32.0 GT/s PCIe";
pub(super) const GPUS: [&str; 4] = ["0000:13:00.0", "0000:14:00.0", "0000:93:00.0", "0000:94:00.0"];

pub struct MadeUp {
    pub host: Host,
    _root: TempDir,
}

impl MadeUp {
    /// Each GPU has `nvlinks` links to each of two NVSwitches that sysfs does not show.
    pub fn new(nvlinks: usize) -> Self {
        let root = TempDir::new().unwrap();
        let gpu = |(bus_id, index): (&str, u32)| HostGpu {
            report: GpuReport {
                index,
                bus_id: bus_id.into(),
                architecture: 90,
                nvlinks: (0..2 * nvlinks).map(|link| format!("0000:c{}:00.0", link % 2)).collect(),
                ..GpuReport::default()
            },
            cuda: Some(CudaIdentity {
                bus_id: bus_id.into(),
                architecture: 90,
                has_gdr: true,
                has_dma_buf: false,
            }),
        };
        let cpu = [("arch", "x86_64"), ("vendor", "GenuineIntel"), ("familyid", "6"), ("modelid", "143")];
        let host = Host {
            root: root.path().into(),
            cpu: cpu.map(|(name, value)| (name, value.into())).into(),
            gpus: GPUS.into_iter().zip(0..).map(gpu).collect(),
            interfaces: ["lo", "docker0", "eth0"].map(String::from).into(),
            warnings: Vec::new(),
        };
        let made_up = Self { host, _root: root };
        [(0, '1'), (1, '9')].into_iter().for_each(|(numa, bus)| made_up.add_socket(numa, bus));
        made_up.write("sys/module/nvidia_peermem/version", "580");
        made_up.write("sys/class/net/eth0/speed", "25000");
        made_up
    }

    fn add_socket(&self, numa: u32, bus: char) {
        self.write(format!("sys/devices/system/node/node{numa}/cpumap"), ["00ff", "ff00"][numa as usize]);
        let complex = self.host.path(format!("sys/devices/pci0000:{bus}0"));
        let root_port = self.add_device(&complex, &format!("0000:{bus}0:01.0"), "0x060400", numa);
        let switch = self.add_device(&root_port, &format!("0000:{bus}1:00.0"), "0x060400", numa);
        for (slot, class) in [(3, "0x030200"), (4, "0x030200"), (5, "0x020700")] {
            let port = self.add_device(&switch, &format!("0000:{bus}2:0{slot}.0"), "0x060400", numa);
            self.add_device(&port, &format!("0000:{bus}{slot}:00.0"), class, numa);
        }
        self.add_rdma(&format!("mlx5_{numa}"), &self.folder(&format!("0000:{bus}5:00.0")));
    }

    pub(super) fn add_device(&self, parent: &Path, bus_id: &str, class: &str, numa: u32) -> PathBuf {
        let folder = parent.join(bus_id);
        let files = [("class", class), ("vendor", "0x10de"), ("numa_node", &numa.to_string())];
        files.iter().for_each(|(name, text)| self.write(folder.join(name), text));
        for end in ["max", "current"] {
            self.write(folder.join(format!("{end}_link_speed")), GEN5);
            self.write(folder.join(format!("{end}_link_width")), "16");
        }
        self.link(folder.join("subsystem"), self.host.path("sys/bus/pci"));
        self.link(format!("sys/class/pci_bus/{}", &bus_id[..7]), parent.join("pci_bus").join(&bus_id[..7]));
        folder
    }

    pub(super) fn add_rdma(&self, name: &str, card: &Path) {
        let folder = format!("sys/class/infiniband/{name}");
        self.link(format!("{folder}/device"), card.into());
        self.write(format!("{folder}/sys_image_guid"), &format!("b83f:d203:0000:000{}", &name[5..]));
        let port = [("state", "4: ACTIVE"), ("rate", "400 Gb/sec (4X NDR)"), ("link_layer", "InfiniBand")];
        port.iter().for_each(|(file, text)| self.write(format!("{folder}/ports/1/{file}"), text));
    }

    pub(super) fn folder(&self, bus_id: &str) -> PathBuf {
        self.host.pci_folder(bus_id).unwrap()
    }

    pub(super) fn write(&self, path: impl AsRef<Path>, text: &str) {
        let path = self.host.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    pub(super) fn link(&self, path: impl AsRef<Path>, target: PathBuf) {
        let path = self.host.path(path);
        [path.parent().unwrap(), &target].iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
        if !path.exists() {
            symlink(target, path).unwrap();
        }
    }
}
