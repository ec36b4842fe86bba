//! Processes that are killed, stopped or interrupted. Waiting for one also shows that it leaves no child behind.

mod coordinator;
mod nodes;

use std::os::unix::process::ExitStatusExt;

use libc::{SIGINT, SIGKILL, SIGSTOP, SIGTERM};

use crate::process::Process;
use crate::stand_in::stand_in_nccl;
use crate::{ENDLESS, Site};

/// Two processes share a node, and the third is reached over TCP.
const THREE: [&str; 3] = ["", "", "NCCL_HOSTID=b"];

/// Strikes one process of a running job, and checks how the others end. Only what was measured is kept.
fn strike(arguments: &str, victim: usize, signal: i32, message: &str) {
    let site = Site::new();
    let mut processes = site.start(&format!("{ENDLESS} {arguments}"), &THREE);
    site.wait_for_rows(3);
    let named_files =
        processes.iter().flat_map(Process::descriptors).filter(|file| file.starts_with("/dev/shm"));
    assert_eq!(Vec::from_iter(named_files.filter(|file| !file.ends_with("(deleted)"))), [""; 0]);
    let struck = processes.remove(victim);
    struck.signal(signal);
    for survivor in processes.into_iter().map(Process::wait) {
        survivor.assert(1, &format!("rank {victim} on "));
        survivor.assert(1, message);
    }
    struck.signal(SIGKILL);
    struck.wait();
    assert_eq!(site.distinct("status"), ["ok"]);
    std::net::TcpListener::bind(&site.address).unwrap();
}

#[test]
fn a_killed_rank_ends_the_others() {
    // Longer than a test waits, so it is not the time-out that ends them.
    (0..3).for_each(|victim| strike("--timeout 1h", victim, SIGKILL, ""));
}

#[test]
fn a_stopped_rank_ends_the_others() {
    std::thread::scope(|scope| {
        for victim in [0, 1] {
            scope.spawn(move || strike("--timeout 9s", victim, SIGSTOP, "it has been silent for 6s"));
        }
    });
}

#[test]
fn a_killed_rank_takes_nccls_workers_with_it() {
    strike(
        &format!("--timeout 1h --protocols simple --engine nccl --nccl-lib {}", stand_in_nccl(23207)),
        1,
        SIGKILL,
        "",
    );
}

#[test]
fn a_signal_to_any_process_keeps_the_finished_rows() {
    for (victim, signal, name) in [(0, SIGINT, "SIGINT"), (2, SIGTERM, "SIGTERM")] {
        let site = Site::new();
        let processes = site.start(ENDLESS, &THREE);
        site.wait_for_rows(3);
        let finished = site.rows();
        processes[victim].signal(signal);
        for (process, ended) in processes.into_iter().map(Process::wait).enumerate() {
            assert!(
                ended.stderr.contains(&format!("interrupted by {name} to process {victim}")),
                "{}",
                ended.stderr
            );
            let expected = if process == victim { (None, Some(signal)) } else { (Some(1), None) };
            assert_eq!((ended.status.code(), ended.status.signal()), expected);
        }
        assert!(site.rows().starts_with(&finished));
        assert_eq!(site.distinct("status"), ["ok"]);
    }
}
