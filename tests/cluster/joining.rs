//! Joining by hand, transports, what is compared before measuring, and strangers.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;

use crate::process::{ESTABLISHED, LISTENING, Process};
use crate::stand_in::stand_in_nccl;
use crate::{ENDLESS, SMALL, Site, all_succeed, command, config, run, wait_until};

const EVERYTHING: &str =
    "--collectives all --algorithms all --protocols ll,simple --sizes 40K --channels 2 --cell-time 1ms";

#[test]
fn uneven_processes_on_two_nodes_run_everything_exactly() {
    let site = Site::new();
    // The FIFOs are small, so that they come round.
    let own = ["--ranks 2", "NCCL_HOSTID=b", ""].map(|own| format!("NCCL_BUFFSIZE=8192 {own}"));
    let ended = site.run(&format!("--backend cpu {EVERYTHING}"), &own.each_ref().map(String::as_str));
    all_succeed(&ended);
    assert!(ended[0].stdout.contains("4 ranks on the CPU; 2 virtual nodes"), "{}", ended[0].stdout);
    assert!(ended[1..].iter().all(|other| other.stdout.is_empty() && other.stderr.is_empty()));
    assert_eq!(site.distinct("status ranks nodes virtual_nodes"), ["ok 4 2 1", "skipped 4 2 1"]);
    let info = site.info();
    let nodes =
        Vec::from_iter(info["devices"].as_array().unwrap().iter().map(|device| device["node"].clone()));
    assert_eq!(nodes, [0, 0, 1, 0]);
    let link = |rank, peer, transport| json!({"rank": rank, "first_peer": peer, "last_peer": peer, "transport": transport});
    let links = [(0, 1, "shm"), (0, 2, "tcp"), (0, 3, "shm"), (1, 2, "tcp"), (1, 3, "shm"), (2, 3, "tcp")];
    assert_eq!(info["links"], json!(links.map(|(rank, peer, transport)| link(rank, peer, transport))));
    assert_eq!((&info["job"]["processes"], &info["transports"]), (&json!(3), &json!(["shm", "tcp"])));
    assert_eq!(
        std::collections::BTreeSet::from_iter(site.table("steps.csv").iter().map(|row| row["rank"].clone()))
            .len(),
        4
    );
}

#[test]
fn a_transport_is_forced_or_refused() {
    for (flag, used) in [("auto", "ok shm 1"), ("shm", "ok shm 1"), ("tcp", "ok tcp 1")] {
        let site = Site::new();
        all_succeed(&site.run(&format!("{SMALL} --transport {flag}"), &["", "--ranks 2"]));
        assert_eq!(site.distinct("status transport nodes"), [used]);
    }
    for ended in Site::new().run(&format!("{SMALL} --transport ipc"), &["", ""]) {
        ended.assert(2, "--transport ipc: ranks 0 and 1 are joined by shm");
    }
}

#[test]
fn both_engines_run_in_a_job() {
    let (site, library) = (Site::new(), stand_in_nccl(23207));
    all_succeed(&site.run(
        &format!("{SMALL} --protocols simple --engine native,nccl --nccl-lib {}", library),
        &["--ranks 2", ""],
    ));
    assert_eq!(site.distinct("engine status ranks"), ["native ok 3", "nccl ok 3"]);
}

#[test]
fn sixty_four_processes_join_with_a_connection_each() {
    let site = Site::new();
    // Every process stays for as long as the endpoint lingers.
    let sweep = "--backend cpu --sizes 4K --algorithms tree --protocols simple --channels 1 --cell-time 1ms \
                 --trace off --timeout 2m --listen 127.0.0.1:0 --linger 10m";
    let processes = site.start(sweep, &[""; 64]);
    wait_until("the sweep ends", || site.out().join("metrics.prom").exists());
    assert_eq!(site.distinct("status ranks"), ["ok 64"]);
    let ends: usize = processes.iter().map(|process| process.sockets(ESTABLISHED).len()).sum();
    assert_eq!(ends, 2 * 63);
}

#[test]
fn a_difference_stops_the_run_and_is_named() {
    let site = Site::new();
    let original = config("allreduce-allpairs-4n.xml");
    let changed = site.scratch.path().join("allreduce-allpairs-4n.xml");
    std::fs::write(&changed, std::fs::read_to_string(&original).unwrap().replace("Simple", "LL") + "\n")
        .unwrap();
    let [original, changed] = [original, changed].map(|file| format!("--msccl {}", file.display()));
    let [old, new] =
        [22703, 23207].map(|version| format!("--engine nccl --nccl-lib {}", stand_in_nccl(version)));
    for (usual, odd, message) in [
        ("", "--dtypes f16", "--dtypes is `f16` for rank 2 on "),
        ("", "--tune", "--tune is `true` for process 2 on "),
        ("", "NCCL_BUFFSIZE=65536", "NCCL_BUFFSIZE is `65536` for rank 2 on "),
        (&original, &changed, "the checksum of the MSCCL file allreduce-allpairs-4n is "),
        (&new, &old, "NCCL's version is `2.27.3` for rank 2 on "),
        ("", "--msccl /nowhere.xml", "/nowhere.xml"),
    ] {
        site.run(SMALL, &[usual, usual, odd, usual]).iter().for_each(|ended| ended.assert(2, message));
        assert!(!site.out().exists());
    }
    all_succeed(&site.run(SMALL, &["NCCL_DEBUG=WARN", "NCCL_IB_HCA=mlx5_1 --label own=1"]));
}

#[test]
fn a_run_that_would_use_sockets_is_stopped() {
    let nccl = format!("--engine nccl --nccl-lib {}", stand_in_nccl(23207));
    for (engine, odd, message) in [
        ("--transport tcp", "", "--require rdma: with --transport tcp, the native engine"),
        (&nccl, "NCCL_NET=Socket", "--require rdma: NCCL_NET chooses sockets"),
        (&nccl, "NCCL_IB_DISABLE=1", "--require rdma: NCCL_IB_DISABLE is set"),
    ] {
        let ended = Site::new().run(&format!("{SMALL} {engine} --require rdma"), &["NCCL_NET=Plugin", odd]);
        ended.iter().for_each(|ended| ended.assert(2, message));
    }
}

#[test]
fn told_of_two_processes_it_never_runs_alone() {
    let site = Site::new();
    for variables in [
        "RANK=0 WORLD_SIZE=2",
        "PMI_RANK=1 PMI_SIZE=2",
        "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2",
    ] {
        run(&format!("env {variables} {}", site.sweep(SMALL)))
            .assert(2, "2 processes, but nothing says where they meet");
    }
    let lonely = site.start_one(SMALL, "--join-timeout 200ms", 0, 2);
    lonely.wait().assert(1, "process 1 did not join within 200ms");
    assert!(!site.out().exists());
    run(&format!("env RANK=1 WORLD_SIZE=2 {} --world 1", site.sweep(SMALL))).assert(0, "");
}

#[test]
fn torchruns_variables_are_enough_without_its_store() {
    let site = Site::new();
    let (host, port) = site.address.split_once(':').unwrap();
    let start = |rank| {
        let variables = format!("RANK={rank} WORLD_SIZE=2 MASTER_ADDR={host} MASTER_PORT={port}");
        Process::start(command(&format!("env {variables} {}", site.sweep(SMALL))))
    };
    all_succeed(&[0, 1].map(start).map(Process::wait));
    assert_eq!(
        (site.distinct("status ranks"), &site.info()["job"]["launcher"]),
        (vec!["ok 2".into()], &json!("torchrun"))
    );
}

#[test]
fn another_jobs_rank_is_turned_away() {
    let site = Site::new();
    let first = site.start_one(SMALL, "COLLBENCH_TOKEN=ours", 0, 3);
    for stranger in ["", "COLLBENCH_TOKEN=theirs"] {
        site.start_one(SMALL, stranger, 1, 3)
            .wait()
            .assert(2, "it belongs to another job, or COLLBENCH_TOKEN differs");
    }
    let _silent = TcpStream::connect(&site.address).unwrap();
    let second = site.start_one(SMALL, "COLLBENCH_TOKEN=ours", 1, 3);
    let third = site.start_one(SMALL, "COLLBENCH_TOKEN=ours", 2, 3);
    all_succeed(&[first, second, third].map(Process::wait));
    assert_eq!(site.distinct("status ranks"), ["ok 3"]);
    assert!(!site.info().to_string().contains("ours"));
}

#[test]
fn a_lone_process_listens_on_loopback_and_ignores_strangers() {
    let site = Site::new();
    let sweep = Process::start(command(&site.sweep(&format!("{ENDLESS} --virtual-nodes 2"))));
    site.wait_for_rows(1);
    let listeners = sweep.sockets(LISTENING);
    assert!(
        listeners.len() >= 2 && listeners.iter().all(|address| address.ip().is_loopback()),
        "{listeners:?}"
    );
    let mut silent = Vec::new();
    for address in listeners {
        silent.extend((0..300).map(|_| TcpStream::connect(address).unwrap()));
        drop(TcpStream::connect(address).unwrap());
        // It may be closed at any point.
        let _ = TcpStream::connect(address).unwrap().write_all(&[0xff; 4096]);
    }
    site.wait_for_rows(site.rows().len() + 12);
    assert_eq!(site.distinct("status"), ["ok"]);
}

#[test]
#[ignore = "needs a GPU"]
fn two_processes_on_a_gpu_are_exact_over_every_transport() {
    for (flag, used) in [("auto", "ipc"), ("shm", "shm"), ("tcp", "tcp")] {
        let site = Site::new();
        let sweep = "--backend cuda --engine native --sizes 24,1M --algorithms ring,direct --protocols ll,simple --channels 2 --cell-time 1ms";
        all_succeed(&site.run(&format!("{sweep} --transport {flag}"), &["--ranks 1"; 2]));
        assert_eq!(site.distinct("status transport"), [format!("ok {used}")]);
    }
}
