//! Split jobs in which nodes are slowed, cut off or stopped from outside, for `explain` to name.

use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;

use libc::{SIGKILL, SIGSTOP, SIGTERM};
use serde_json::Value;

use crate::network::Network;
use crate::process::{Ended, Process};
use crate::stand_in::stand_in_nccl;
use crate::{Site, all_succeed, binary, run};

const PAIRS: &str =
    "--backend cpu --split pairs --algorithms ring --protocols simple --channels 1 --cell-time 1ms";
const FOUR_NODES: [&str; 4] = ["NCCL_HOSTID=a", "NCCL_HOSTID=b", "NCCL_HOSTID=c", "NCCL_HOSTID=d"];
/// Enough turns that a sweep is still in its first rounds when a test strikes.
const SIZES: &str = "--sizes 4096..4400:+16";
const TURNS: usize = 20;
const HOSTS: usize = 8;

fn explain(site: &Site, flags: &str) -> String {
    let ended = run(&format!("{} explain {} {flags}", binary(), site.out().display()));
    ended.assert(0, "");
    ended.stdout.trim().into()
}

fn suspects(site: &Site) -> Vec<Value> {
    let explanation: Value = serde_json::from_str(&explain(site, "--json")).unwrap();
    explanation["suspects"].as_array().unwrap().clone()
}

/// Of any kind, and whether the groups or the steps show them.
fn named(site: &Site) -> BTreeSet<String> {
    suspects(site)
        .iter()
        .map(|suspect| suspect["name"].as_str().map_or(suspect.to_string(), String::from))
        .collect()
}

fn wait_for_all(processes: Vec<Process>) -> Vec<Ended> {
    processes.into_iter().map(Process::wait).collect()
}

/// Strikes a process once the sweep is under way, and checks that only the pairs of its `node` pay for it.
fn strike(site: &Site, mut processes: Vec<Process>, victim: usize, signal: i32, node: &str) {
    let nodes = processes.len();
    site.wait_for_rows(1);
    let struck = processes.remove(victim);
    struck.signal(signal);
    wait_for_all(processes).iter().for_each(|ended| ended.assert(1, ""));
    struck.signal(SIGKILL);
    struck.wait();

    let rows = site.rows();
    assert_eq!(rows.len(), 3 * nodes / 2 * TURNS);
    for row in &rows {
        let is_hit = row["status"] == "failed" && row["lost_hosts"].ends_with(node);
        let has_node = row["hosts"].split(' ').any(|name| name.ends_with(node));
        assert!(if is_hit { has_node } else { row["status"] == "ok" }, "{row:?}");
    }
    let first = suspects(site).remove(0);
    assert_eq!((&first["rank"], first["kind"].as_str()), (&victim.into(), Some("node")), "{first}");
    assert_eq!(first["evidence"], "a process on it died or fell silent");
}

#[test]
fn a_stopped_node_costs_only_its_own_pairs() {
    let site = Site::new();
    strike(&site, site.start(&format!("{PAIRS} {SIZES} --timeout 9s"), &FOUR_NODES), 1, SIGSTOP, "/1");
}

#[test]
fn a_killed_node_costs_only_its_own_pairs_under_nccl() {
    // Longer than a test waits, so it is not the time-out that frees its partner.
    let nccl = format!("--engine nccl --nccl-lib {} --timeout 1h", stand_in_nccl(23207));
    let site = Site::new();
    strike(&site, site.start(&format!("{PAIRS} {SIZES} {nccl}"), &FOUR_NODES), 3, SIGKILL, "/3");
}

#[test]
fn a_signal_to_one_process_leaves_the_other_groups_at_work() {
    // It takes minutes, so it stays in its first round.
    let site = Site::new();
    let mut processes = site.start(&format!("{PAIRS} --sizes 4096..400000:+16 --timeout 1h"), &FOUR_NODES);
    site.wait_for_rows(1);
    let struck = processes.remove(2);
    struck.signal(SIGTERM);
    assert_eq!(struck.wait().status.signal(), Some(SIGTERM));
    let before = site.rows().len();
    site.wait_for_rows(before + 12);
    let later = &site.rows()[before + 4..before + 12];
    let (lost, others): (Vec<_>, Vec<_>) = later.iter().partition(|row| row["hosts"].contains("/2"));
    assert_eq!(Vec::from_iter(others.iter().map(|row| &row["status"])), ["ok"; 4]);
    for row in lost {
        assert!(row["status"] == "failed" && row["lost_hosts"].ends_with("/2"), "{row:?}");
    }
}

#[test]
fn the_rows_that_a_lost_process_cost_are_measured_again_and_the_others_are_kept() {
    let (site, flags) = (Site::new(), format!("{PAIRS} {SIZES} --timeout 1h --resume"));
    strike(&site, site.start(&flags, &FOUR_NODES), 2, SIGKILL, "/2");
    let before = site.rows();
    let failed = before.iter().filter(|row| row["status"] == "failed").count();
    let ended = site.run(&flags, &FOUR_NODES);
    all_succeed(&ended);
    ended[0].assert(0, &format!("Of those, {failed} are measured again"));

    let rows = site.rows();
    assert_eq!(site.distinct("status lost_hosts"), ["ok "]);
    assert!(rows.iter().map(|row| row["cell"].parse::<usize>().unwrap()).eq(0..6 * TURNS));
    assert!(before.iter().zip(&rows).all(|(old, new)| old == new || old["status"] == "failed"));
    let mut traced =
        Vec::from_iter(site.table("steps.csv").iter().map(|line| line["cell"].parse::<usize>().unwrap()));
    traced.dedup();
    assert_eq!(traced, Vec::from_iter(0..6 * TURNS));
    assert!(
        suspects(&site).iter().all(|suspect| suspect["evidence"] != "a process on it died or fell silent")
    );
    let metrics = std::fs::read_to_string(site.out().join("metrics.prom")).unwrap();
    let count = |status: &str| {
        let is_it = |line: &&str| {
            line.starts_with("collbench_cells") && line.contains(&format!("status=\"{status}\""))
        };
        metrics.lines().find(is_it).map_or("0", |line| line.rsplit(' ').next().unwrap())
    };
    assert_eq!(["ok", "failed"].map(count), ["120", "0"]);
}

#[test]
fn an_interrupted_split_is_completed() {
    let (site, sweep) = (Site::new(), format!("{PAIRS} {SIZES} --resume"));
    let processes = site.start(&sweep, &FOUR_NODES[..3]);
    site.wait_for_rows(2);
    // As a scheduler does, which may reach process 0 last.
    processes.iter().rev().for_each(|process| process.signal(SIGTERM));
    assert!(wait_for_all(processes)[0].stderr.contains("interrupted by SIGTERM to process 0"));
    let kept = site.rows();
    all_succeed(&site.run(&sweep, &FOUR_NODES[..3]));

    let rows = site.rows();
    assert!(kept.len() < rows.len() && rows.starts_with(&kept));
    assert!(rows.iter().map(|row| row["cell"].parse::<usize>().unwrap()).eq(0..3 * TURNS));
    assert_eq!(site.distinct("round status"), ["0 ok", "1 ok", "2 ok"]);
    let metrics = std::fs::read_to_string(site.out().join("metrics.prom")).unwrap();
    let series = |name: &str| metrics.lines().filter(|line| line.starts_with(name)).count();
    assert_eq!(["collbench_operation_seconds{", "collbench_pair_bus"].map(series), [TURNS, 3]);
}

/// Eight hosts whose cables have these rates in Mbit/s, or are as fast as the cores make them.
fn cluster(rate_of: impl Fn(usize) -> Option<u32>) -> Network {
    let network = Network::new(HOSTS);
    for (host, rate) in (1..=HOSTS).filter_map(|host| Some((host, rate_of(host)?))) {
        network.tc(host, &format!("qdisc add dev eth0 root tbf rate {rate}mbit burst 8k latency 1s"));
    }
    network
}

/// Sweeps eight hosts of which those in `slowed` have the second rate. The error says what was named instead of them.
fn trial(slowed: &[usize], rates: [Option<u32>; 2], sizes: &str) -> Result<(), String> {
    let (network, site) = (cluster(|host| rates[usize::from(slowed.contains(&host))]), Site::new());
    all_succeed(&wait_for_all(network.start(&site, "", &format!("{PAIRS} --sizes {sizes}"))));
    let expected = BTreeSet::from_iter(slowed.iter().map(|host| format!("n{host}")));
    let listed = Vec::from_iter(expected.iter().cloned()).join(",");
    let is_right = named(&site) == expected && explain(&site, "--bad-hosts") == listed;
    is_right.then_some(()).ok_or_else(|| format!("with {expected:?} slowed:\n{}", explain(&site, "")))
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn real_two_slow_nodes_of_eight_are_named_and_no_other() {
    // These two also meet each other. The cables are slow enough for a busy machine to make little difference.
    trial(&[1, 8], [Some(4), Some(2)], "16K").unwrap_or_else(|found| panic!("{found}"));
}

/// `scripts/node-trials` runs this.
#[test]
#[ignore = "needs root, for network namespaces, and takes minutes"]
fn ten_trials_of_each_kind() {
    // At higher rates, two cores are the limit and not the cables.
    let kinds = [
        ("two nodes at half the rate of the others", 2, [Some(20), Some(10)]),
        ("two nodes limited, the others not", 2, [None, Some(20)]),
        ("healthy, all limited", 0, [Some(20); 2]),
        ("healthy, none limited", 0, [None; 2]),
    ];
    let tally = |(kind, slow_nodes, rates)| {
        let outcomes =
            (0..10).map(|_| trial(&fastrand::choose_multiple(1..=HOSTS, slow_nodes), rates, "64K"));
        let right = outcomes
            .filter(|outcome| outcome.as_ref().inspect_err(|found| println!("{found}")).is_ok())
            .count();
        println!("{kind}: right in {right} of 10");
        right
    };
    let right = kinds.map(tally);
    for _ in 0..10 {
        let (network, site, victim) = (cluster(|_| None), Site::new(), fastrand::usize(1..HOSTS));
        let (processes, host) =
            (network.start(&site, "", &format!("{PAIRS} {SIZES} --timeout 9s")), victim + 1);
        strike(&site, processes, victim, SIGSTOP, &format!("n{host}"));
        assert_eq!(explain(&site, "--bad-hosts"), format!("n{host}"), "{}", explain(&site, ""));
    }
    println!("one node stopped: right in 10 of 10");
    assert!(right.iter().all(|&right| right >= 9));
}
