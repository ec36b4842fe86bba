//! Hosts in network namespaces, joined by a bridge, and the faults of the network between them.

use std::process::Command;

use crate::process::Process;
use crate::{ENDLESS, SMALL, Site, all_succeed, run};

/// Host `i`, from 1, is `n{i}` at `10.77.0.{i}` on `eth0`.
pub struct Network {
    /// Namespace 0 holds the bridge.
    prefix: String,
    hosts: usize,
    hosts_file: tempfile::NamedTempFile,
}

impl Network {
    pub fn new(hosts: usize) -> Self {
        let prefix = format!("collbench-{:08x}-", fastrand::u32(..));
        let network = Self { prefix, hosts, hosts_file: tempfile::NamedTempFile::new().unwrap() };
        let names: String = (1..=hosts).map(|host| format!("10.77.0.{host} n{host}\n")).collect();
        std::fs::write(&network.hosts_file, format!("127.0.0.1 localhost\n{names}")).unwrap();
        (0..=hosts).for_each(|host| run(&format!("ip netns add {}{host}", network.prefix)).assert(0, ""));
        network.ip(0, "link add bridge0 up type bridge");
        for host in 1..=hosts {
            network.plug(host, "eth0", &format!("10.77.0.{host}/24"), &format!("port{host}"));
            network.ip(host, "link set lo up");
        }
        network
    }

    /// Gives a host an interface, whose cable ends in `port` of the bridge.
    pub fn plug(&self, host: usize, interface: &str, address: &str, port: &str) {
        let pair = format!("type veth peer {interface} netns {}{host}", self.prefix);
        self.ip(0, &format!("link add {port} up master bridge0 {pair}"));
        self.ip(host, &format!("address add {address} dev {interface}"));
        self.ip(host, &format!("link set {interface} up"));
    }

    pub fn ip(&self, host: usize, arguments: &str) {
        run(&format!("ip -n {}{host} {arguments}", self.prefix)).assert(0, "");
    }

    pub fn tc(&self, host: usize, arguments: &str) {
        run(&format!("tc -n {}{host} {arguments}", self.prefix)).assert(0, "");
    }

    /// A shell command on a host, with that host's name and a `/dev/shm` of its own.
    pub fn on(&self, host: usize, script: &str) -> Command {
        let hosts_file = self.hosts_file.path().display();
        let set_up =
            format!("hostname n{host}; mount --bind {hosts_file} /etc/hosts; mount -t tmpfs tmpfs /dev/shm");
        let mut command =
            crate::command(&format!("ip netns exec {}{host} unshare --uts sh -ec", self.prefix));
        command.arg(format!("{set_up}; {script}"));
        command
    }

    /// Starts a process of a sweep on each host.
    pub fn start(&self, site: &Site, variables: &str, arguments: &str) -> Vec<Process> {
        let start = |process: usize| {
            let joining = format!("--rendezvous n1:19001 --rank {process} --world {}", self.hosts);
            Process::start(
                self.on(process + 1, &format!("{variables} exec {} {joining}", site.sweep(arguments))),
            )
        };
        (0..self.hosts).map(start).collect()
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for host in 0..=self.hosts {
            let _ = crate::command(&format!("ip netns delete {}{host}", self.prefix)).status();
        }
    }
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn real_cut_cable_ends_both_sides() {
    let (network, site) = (Network::new(3), Site::new());
    let processes = network.start(&site, "", &format!("{ENDLESS} --timeout 9s"));
    site.wait_for_rows(3);
    network.ip(0, "link set port3 down");
    let ended = Vec::from_iter(processes.into_iter().map(Process::wait));
    ended[..2].iter().for_each(|ended| ended.assert(1, "rank 2 on n3"));
    ended[2].assert(1, "rank 0 on n1");
    assert_eq!(site.distinct("status transport nodes virtual_nodes"), ["ok tcp 3 0"]);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn real_cut_between_two_hosts_that_both_reach_rank_0_is_named() {
    let (network, site) = (Network::new(3), Site::new());
    let processes = network.start(&site, "", &format!("{ENDLESS} --timeout 9s"));
    site.wait_for_rows(3);
    // Isolated ports reach all others, but not each other.
    [2, 3]
        .iter()
        .for_each(|host| network.ip(0, &format!("link set port{host} type bridge_slave isolated on")));
    for ended in processes.into_iter().map(Process::wait) {
        ["the link from", "rank 1 on n2", "rank 2 on n3"].iter().for_each(|part| ended.assert(1, part));
    }
    assert_eq!(site.distinct("status"), ["ok"]);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn real_interfaces_follow_nccl_socket_ifname() {
    let (network, site) = (Network::new(2), Site::new());
    // An interface of this name is preferred, and these lead nowhere.
    for host in 1..=2 {
        network.ip(host, "link add ib0 up type veth peer stub0");
        network.ip(host, "link set stub0 up");
        network.ip(host, &format!("address add 10.78.{host}.1/24 dev ib0"));
    }
    let sweep =
        |variables| Vec::from_iter(network.start(&site, variables, SMALL).into_iter().map(Process::wait));
    sweep("").iter().for_each(|ended| ended.assert(1, "NCCL_SOCKET_IFNAME chooses the interface"));
    sweep("NCCL_SOCKET_IFNAME=bond").iter().for_each(|ended| ended.assert(2, "`bond` matches no interface"));
    all_succeed(&sweep("NCCL_SOCKET_IFNAME=^ib,lo"));
    assert_eq!(site.distinct("status transport"), ["ok tcp"]);
}
