//! `collbench doctor`, alone and in a job.

use serde_json::json;

use crate::process::{Ended, Process};
use crate::stand_in::stand_in_nccl;
use crate::{Site, binary, command, run};

/// Each process is a node, with its variables and its release of NCCL.
fn doctor(flags: &str, nodes: &[(&str, u32)]) -> Ended {
    let site = Site::new();
    let start = |(process, (variables, version)): (usize, &(&str, u32))| {
        let (library, joining) = (stand_in_nccl(*version), site.joining(process, nodes.len()));
        let line = format!(
            "env NCCL_HOSTID={process} {variables} {} doctor --nccl-lib {library} {flags} {joining}",
            binary()
        );
        Process::start(command(&line))
    };
    let processes = Vec::from_iter(nodes.iter().enumerate().map(start));
    Vec::from_iter(processes.into_iter().map(Process::wait)).swap_remove(0)
}

#[test]
fn odd_nodes_and_their_differences_come_first() {
    let nodes = [("", 23207), ("NCCL_IB_HCA=mlx5_2", 23207), ("NCCL_BUFFSIZE=65536", 22703), ("", 23207)];
    let text = doctor("", &nodes);
    text.assert(1, "");
    let lines =
        Vec::from_iter(text.stdout.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")));
    assert_eq!(lines[3..5], ["! NCCL 2.27.3 2.32.7", "! NCCL_BUFFSIZE 65536 -"], "{}", text.stdout);
    let document: serde_json::Value = serde_json::from_str(&doctor("--json", &nodes).stdout).unwrap();
    assert_eq!(document["differences"], json!(["NCCL", "NCCL_BUFFSIZE"]));
    assert_eq!([0, 1].map(|group| document["groups"][group]["hosts"].as_array().unwrap().len()), [1, 3]);

    let alike = doctor("", &nodes[..2]);
    alike.assert(0, "");
    assert!(alike.stdout.contains("The nodes are alike"), "{}", alike.stdout);
}

#[test]
fn what_is_missing_comes_with_advice() {
    let alone = run(&format!(
        "env COLLBENCH_NVRTC=/nowhere NCCL_SOCKET_IFNAME=nothing {} doctor --nccl-lib /nowhere.so",
        binary()
    ));
    alone.assert(0, "");
    for advice in [
        "- COLLBENCH_NVRTC: /nowhere",
        "- /nowhere.so: ",
        "- NCCL_SOCKET_IFNAME: `nothing` matches no interface",
    ] {
        assert!(alone.stdout.contains(advice), "{}", alone.stdout);
    }
}
