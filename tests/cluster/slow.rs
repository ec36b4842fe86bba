//! Ranks and links that are slowed from outside the program, for `explain` to find.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::network::Network;
use crate::process::Process;
use crate::{Site, all_succeed, binary, run, wait_until};

fn suspects(site: &Site) -> Vec<Value> {
    let ended = run(&format!("{} explain --json {}", binary(), site.out().display()));
    // A sweep that is under way may be in the middle of a row.
    let explanation: Value = serde_json::from_str(&ended.stdout).unwrap_or_default();
    explanation["suspects"].as_array().cloned().unwrap_or_default()
}

#[test]
fn a_process_that_signals_keep_stopping_is_named() {
    /// Ends the signals, also when the test fails.
    struct Relief<'a>(&'a AtomicBool);
    impl Drop for Relief<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let site = Site::new();
    let cells =
        "--backend cpu --sizes 1M..2M:+4K --algorithms ring --protocols ll --channels 1 --cell-time 1ms";
    let (processes, is_over) = (site.start(cells, &[""; 4]), AtomicBool::new(false));
    site.wait_for_rows(1);
    std::thread::scope(|scope| {
        let _relief = Relief(&is_over);
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                for (signal, pause_ms) in [(libc::SIGSTOP, 15), (libc::SIGCONT, 3)] {
                    processes[2].signal(signal);
                    sleep(Duration::from_millis(pause_ms));
                }
            }
        });
        // A busy machine stalls the others too, so it takes more cells there.
        let mut found = Vec::new();
        wait_until("there is a suspect", || {
            site.wait_for_rows(site.rows().len() + 2);
            found = suspects(&site);
            !found.is_empty()
        });
        assert_eq!(json!([found[0]["rank"], found[0]["peer"]]), json!([2, null]), "{found:?}");
        assert!(found[0]["evidence"].as_str().unwrap().contains("It stalls"), "{found:?}");
    });
}

/// The suspects of a ring through four hosts. `shape` gets each host, and a queue that gives host 2 half the others' rate.
fn suspects_in_shaped_ring(shape: impl Fn(&Network, usize, &str)) -> Vec<Value> {
    let (network, site) = (Network::new(4), Site::new());
    for host in 1..=4 {
        shape(
            &network,
            host,
            &format!("tbf rate {}mbit burst 8k latency 1s", if host == 2 { 25 } else { 50 }),
        );
    }
    let cells = "--backend cpu --sizes 256K..352K:+32K --algorithms ring --protocols simple --channels 1 --cell-time 1ms";
    all_succeed(&Vec::from_iter(network.start(&site, "", cells).into_iter().map(Process::wait)));
    suspects(&site)
}

fn ends(link: &Value) -> Value {
    json!([link["rank"], link["host"], link["peer"], link["peer_host"]])
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn real_link_at_half_the_rate_of_the_others_is_named() {
    // Only what goes to the next host is queued. Acknowledgements in that queue would slow the link before it too.
    let found = suspects_in_shaped_ring(|network, host, queue| {
        network.tc(host, "qdisc add dev eth0 root handle 1: htb");
        network.tc(host, "class add dev eth0 parent 1: classid 1:1 htb rate 10gbit quantum 1500");
        network.tc(host, &format!("qdisc add dev eth0 parent 1:1 {queue}"));
        let next = format!("match ip dst 10.77.0.{}", host % 4 + 1);
        network.tc(host, &format!("filter add dev eth0 parent 1: protocol ip u32 {next} flowid 1:1"));
    });
    assert_eq!(found.first().map(ends), Some(json!([1, "n2", 2, "n3"])), "{found:?}");
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn real_cable_at_half_the_rate_of_the_others_is_named_with_both_its_links() {
    let found = suspects_in_shaped_ring(|network, host, queue| {
        network.tc(host, &format!("qdisc add dev eth0 root {queue}"));
        network.tc(0, &format!("qdisc add dev port{host} root {queue}"));
    });
    for link in [json!([0, "n1", 1, "n2"]), json!([1, "n2", 2, "n3"])] {
        let evidence =
            found.iter().take(2).find(|it| ends(it) == link).and_then(|it| it["evidence"].as_str());
        assert!(evidence.is_some_and(|it| it.contains("Every slow link has an end on n2")), "{found:?}");
    }
}
