//! What only a fabric has: its absence, its record in the run, and its adapters.

use serde_json::json;

use crate::network::Network;
use crate::process::Process;
use crate::{ENDLESS, SMALL, Site, all_succeed, binary, config, run};

const ON_TWO_NODES: &str = "--ranks 2 --virtual-nodes 2";

#[test]
fn a_missing_fabric_is_an_error() {
    for (flag, message) in
        [("--transport fabric", "--transport fabric: "), ("--require rdma", "--require rdma: ")]
    {
        let site = Site::new();
        run(&format!("env FI_PROVIDER=nothing {} {ON_TWO_NODES} {flag}", site.sweep(SMALL)))
            .assert(2, message);
        assert!(!site.out().exists());
    }
}

#[test]
#[ignore = "needs libfabric"]
fn real_provider_on_sockets_is_recorded_and_is_no_rdma() {
    let site = Site::new();
    let sweep = |flags| run(&format!("env FI_PROVIDER=tcp {} --transport fabric {flags}", site.sweep(SMALL)));
    sweep("--require rdma").assert(2, "is not RDMA");
    sweep("--ranks 4 --virtual-nodes 2").assert(0, "is not RDMA");
    let info = site.info();
    let fabric = &info["topologies"][0]["fabric"];
    assert_eq!((&info["transports"], &fabric["rdma"]), (&json!(["shm", "fabric"]), &json!(false)));
    assert_eq!(fabric["adapters"][3], json!({"send": ["lo"], "receive": ["lo"]}));
    let doctor = run(&format!("env FI_PROVIDER=tcp {} doctor", binary())).stdout;
    assert!(doctor.contains(fabric["provider"].as_str().unwrap()), "{doctor}");
}

#[test]
#[ignore = "needs libfabric, and its headers"]
fn real_library_as_efa_is_rdma_only_if_the_adapter_writes() {
    let folder = tempfile::tempdir().unwrap();
    let (installed, folder) = (run("cc -print-file-name=libfabric.so.1").stdout, folder.path().display());
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/peers/stand_in_efa.c");
    let mut compiler = std::process::Command::new("cc");
    compiler.args(["-shared", "-fPIC", &format!("-DREAL={:?}", installed.trim()), source, "-ldl", "-o"]);
    assert!(compiler.arg(format!("{folder}/libfabric.so.1")).status().unwrap().success());
    let sweep = |setting, flag| {
        let site = Site::new();
        (
            run(&format!(
                "env LD_LIBRARY_PATH={folder} {setting} {} {ON_TWO_NODES} {flag}",
                site.sweep(SMALL)
            )),
            site,
        )
    };
    let is_rdma = |site: Site| site.info()["topologies"][0]["fabric"]["rdma"].clone();

    let (ended, site) = sweep("", "--require rdma");
    ended.assert(0, "");
    assert_eq!(is_rdma(site), json!(true));
    sweep("FI_EFA_USE_DEVICE_RDMA=0", "--require rdma").0.assert(2, "efa only emulates RDMA writes");
    let (ended, site) = sweep("FI_EFA_USE_DEVICE_RDMA=0", "--transport fabric");
    ended.assert(0, "efa only emulates RDMA writes");
    assert_eq!(is_rdma(site), json!(false));
}

#[test]
#[ignore = "needs libfabric"]
fn real_library_leaves_signals_to_the_sweep() {
    let site = Site::new();
    let mut processes =
        site.start(&format!("{ENDLESS} {ON_TWO_NODES} --transport fabric"), &["FI_PROVIDER=tcp"]);
    site.wait_for_rows(3);
    processes[0].signal(libc::SIGINT);
    let ended = processes.remove(0).wait();
    assert!(ended.stderr.contains("interrupted by SIGINT"), "{}", ended.stderr);
}

#[test]
#[ignore = "needs libfabric, and root for network namespaces"]
fn real_channels_use_the_adapters_of_the_topology() {
    // The hosts have the file's four nets, each on a rail of its own.
    let (network, site) = (Network::new(2), Site::new());
    for (rail, host) in (0..4).flat_map(|rail| [(rail, 1), (rail, 2)]) {
        network.plug(
            host,
            &format!("mlx5_{rail}"),
            &format!("10.78.{rail}.{host}/24"),
            &format!("rail{rail}-{host}"),
        );
    }
    let topology = config("topology-8gpu-4nic.xml");
    let axes = "--sizes 1M --algorithms ring --protocols simple --channels 2 --cell-time 1ms --trace off";
    let flags =
        format!("--backend cpu --ranks 1 --transport fabric --topology {} {axes}", topology.display());
    let processes = network.start(&site, "FI_PROVIDER=tcp NCCL_SOCKET_IFNAME=mlx5", &flags);
    all_succeed(&Vec::from_iter(processes.into_iter().map(Process::wait)));
    assert_eq!(site.distinct("status transport"), ["ok fabric"]);

    let adapters = &site.info()["topologies"][0]["fabric"]["adapters"];
    let carried = |rail| {
        let counter = format!("cat /sys/class/net/mlx5_{rail}/statistics/tx_bytes");
        Process::start(network.on(1, &counter)).wait().stdout.trim().parse::<u64>().unwrap() > 1 << 20
    };
    // Without the file, the second channel would take the second adapter.
    assert_eq!(
        (&adapters[0]["send"], [0, 1, 2, 3].map(carried)),
        (&json!(["mlx5_0"]), [true, false, false, false])
    );
}
