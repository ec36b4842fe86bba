use super::find;

const HEALTHY: &str = "cudaDriverVersion 12040
NCCL version 2.27.3+cuda12.9
NET/Plugin: Could not find: libnccl-net.so. Using internal network plugin.
NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [RO]; OOB eth0:10.0.0.1<0>
Using network IB
NVLS multicast support is not available on dev 0
comm 0xa rank RANK nRanks 4 nNodes 2 localRanks 2 localRank 0 MNNVL 0
TUNER/Plugin: Could not find: libnccl-tuner.so libnccl-net.so. Using internal tuner plugin.
ncclCommInitRank comm 0xa rank RANK nranks 4 cudaDev 0 nvmlDev 0 busId 1 commId 0x77 - Init COMPLETE
Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM
Channel 00/0 : 3[1] -> 0[0] [receive] via NET/IB/0/GDRDMA
Channel 00/0 : 1[1] -> 2[0] [send] via NET/IB/0/GDRDMA
Connected all rings, use ring PXN 0 GDR 1";

/// The findings of four ranks on two hosts, whose messages are what `change` makes of the healthy ones. A message that
/// starts with a time is a warning.
fn found(change: impl Fn(u32, &str) -> String) -> Vec<String> {
    let mut log = String::new();
    for rank in 0..4 {
        let process = format!("gpu{}:{}:9 [0]", rank / 2, 100 + rank);
        for message in change(rank, HEALTHY).replace("RANK", &rank.to_string()).lines() {
            log += &match message.split_once(" WARN ") {
                Some((time, text)) => {
                    format!("{rank}: [2027-01-02 {time}] {process} x.cc:1 NCCL WARN {text}\n")
                }
                None => format!("{rank}: {process} NCCL INFO {message}\n"),
            };
        }
    }
    of_text(&log)
}

fn of_text(log: &str) -> Vec<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, log).unwrap();
    let findings = find(&collbench_records::read(&[file.path().into()]).unwrap().records);
    let path = file.path().to_str().unwrap();
    findings.iter().map(|it| format!("{}: {}", it.kind, it.message.replace(path, "LOG"))).collect()
}

/// With these replacements on the second host alone.
fn on_second_host(changes: &[(&str, &str)]) -> Vec<String> {
    found(|rank, text| {
        changes.iter().filter(|_| rank >= 2).fold(text.into(), |text, (old, new)| text.replace(old, new))
    })
}

fn with(more: &str) -> Vec<String> {
    found(|_, text| format!("{more}\n{text}"))
}

#[track_caller]
fn assert_only(findings: Vec<String>, kind: &str, parts: &[&str]) {
    let is_it =
        |it: &String| it.starts_with(&format!("{kind}: ")) && parts.iter().all(|part| it.contains(part));
    assert!(findings.len() == 1 && is_it(&findings[0]), "{findings:#?}");
}

#[test]
fn what_is_harmless_is_not_reported() {
    let none: [&str; 0] = [];
    assert_eq!(with(""), none);
    assert_eq!(
        with("09:00:00 WARN lib wrapper not initialized.\n09:00:00 WARN Something that NCCL got over"),
        none
    );
    assert_eq!(
        with("NCCL_NET_PLUGIN set by environment to none\nNCCL_NVLS_ENABLE set by environment to 0."),
        none
    );
    assert_eq!(with("NET/Plugin: libnccl-net.so: libfabric.so.1: cannot open shared object file"), none);
    assert_eq!(found(|rank, text| format!("NCCL_IB_HCA set by environment to mlx5_{rank}\n{text}")), none);
    assert_eq!(
        found(|_, text| format!(
            "{text}\n09:00:00 WARN NET/IB : mlx5_0:1 Got non-fatal async event: port active(9)"
        )),
        none
    );
    for at_exit in [
        "Cuda failure 'driver shutting down'",
        "[Service thread] Accept failed Resource temporarily unavailable",
    ] {
        assert_eq!(found(|_, text| format!("{text}\n09:00:00 WARN {at_exit}")), none);
    }
    // Only the rank that sends reads this one.
    assert_eq!(on_second_host(&[("Using network IB", "NCCL_IB_TIMEOUT set by environment to 22.")]), none);
    // Without NVLink, NCCL's default is to receive directly and send through the host.
    assert_eq!(
        found(|_, text| text
            .replace("[send] via NET/IB/0/GDRDMA", "[send] via NET/IB/0")
            .replace("GDR 1", "GDR 0")),
        none
    );
    let one_node = |text: &str| {
        text.replace("nNodes 2", "nNodes 1")
            .replace("network IB", "network Socket")
            .replace("via NET/IB", "via P2P")
    };
    assert_eq!(found(|_, text| one_node(text)), none);
}

#[test]
fn sockets_between_nodes_are_reported_with_their_cause() {
    let over_sockets = |why: &'static str| {
        found(move |_, text| {
            let text = text.replace("NET/IB : Using", why).replace("IB/0/GDRDMA", "Socket/0");
            text.replace("network IB", "network Socket").replace("GDR 1", "GDR 0")
        })
    };
    assert_only(
        over_sockets("NET/IB : No device found.\n"),
        "socket-fallback",
        &["ranks 0-3 on gpu0, gpu1", "no active adapter"],
    );
    assert_only(
        over_sockets("NCCL_IB_DISABLE set by environment to 1.\n"),
        "socket-fallback",
        &["NCCL_IB_DISABLE=1 asks"],
    );
    let filtered = "NCCL_IB_HCA set by environment to mlx4\nNET/IB : No device found.\n";
    assert_only(over_sockets(filtered), "socket-fallback", &["matches NCCL_IB_HCA=mlx4"]);
    assert_only(with("NET/OFI Selected provider is tcp, fabric is 10.0.0.0/8"), "socket-fallback", &[]);
    let old = "a:1:1 [0] NCCL INFO Using network Socket\nb:1:1 [0] NCCL INFO Using network Socket\n";
    assert_only(of_text(old), "socket-fallback", &["2 processes on a, b"]);
}

#[test]
fn a_host_without_gpudirect_p2p_nvls_or_an_adapter_is_named() {
    let second = "ranks 2-3 on gpu1";
    let no_module = ("Using network IB", "NET/IB : GPU Direct RDMA Disabled for HCA 0 'mlx5_0'");
    assert_only(
        on_second_host(&[("/GDRDMA", ""), no_module]),
        "no-gpudirect",
        &[second, "load nvidia-peermem"],
    );
    let too_far = ("Using network IB", "GPU Direct RDMA Disabled for GPU 1 / HCA 0 (distance 7 > 4)");
    assert_only(on_second_host(&[("/GDRDMA", ""), too_far]), "no-gpudirect", &[second, "too far"]);
    assert_only(
        found(|_, text| text.replace("via NET", "").replace("GDR 1", "GDR 0")),
        "no-gpudirect",
        &["ranks 0-3"],
    );

    assert_only(
        on_second_host(&[("P2P/CUMEM", "SHM/direct/direct")]),
        "no-p2p",
        &[second, "nvidia-smi topo -m"],
    );
    let disabled = found(|_, text| {
        format!("NCCL_P2P_DISABLE set by environment to 1\n{}", text.replace("P2P/CUMEM", "SHM/direct"))
    });
    assert_only(disabled, "no-p2p", &["NCCL_P2P_DISABLE=1 rules it out"]);

    assert_only(
        on_second_host(&[("is not available", "is available")]),
        "no-nvls",
        &["ranks 0-1 on gpu0", "fabricmanager"],
    );
    assert_only(
        on_second_host(&[(" [1]mlx5_1:1/IB", "")]),
        "missing-adapter",
        &["1 RDMA adapter in ranks 2-3 on gpu1, and 2"],
    );
}

#[test]
fn a_plugin_that_was_asked_for_and_did_not_load_is_reported() {
    for (lines, quoted) in [
        (
            "NCCL_TUNER_PLUGIN set by environment to /x/t.so\nTUNER/Plugin: Could not find: /x/t.so",
            "The tuner plugin",
        ),
        (
            "NCCL_NET_PLUGIN set by environment to ofi\nNET/Plugin: libnccl-net-ofi.so: libfabric.so.1: cannot open",
            "libfabric.so.1",
        ),
        (
            "NET/Plugin : No plugin found (libnccl-net-aws.so), using internal implementation",
            "libnccl-net-aws.so",
        ),
        (
            "NCCL_PROFILER_PLUGIN set by environment to p\nExternal profiler plugin p is unsupported",
            "is unsupported",
        ),
        (
            "NCCL_NET_PLUGIN set by environment to ofi\nNET/Plugin: Loaded net plugin Libfabric (v10)\nFailed to initialize NET plugin Libfabric",
            "initialize NET plugin Libfabric",
        ),
    ] {
        assert_only(with(lines), "plugin-not-loaded", &[quoted]);
    }
    let loaded = |_, text: &str| {
        let text = text.replace(
            "Could not find: libnccl-tuner.so libnccl-net.so. Using internal tuner plugin.",
            "Using mine (v4)",
        );
        format!("NCCL_TUNER_PLUGIN set by environment to mine\n{text}")
    };
    assert!(found(loaded).is_empty());
    let on_one_host = on_second_host(&[(
        "Could not find: libnccl-tuner.so libnccl-net.so. Using internal tuner plugin.",
        "Using mine (v4)",
    )]);
    assert_only(on_one_host, "plugin-not-loaded", &["ranks 0-1 on gpu0"]);
}

#[test]
fn versions_and_settings_that_differ_name_the_few_first() {
    let on_last = |old: &'static str, new: &'static str| {
        found(move |rank, text| if rank == 3 { text.replace(old, new) } else { text.into() })
    };
    assert_only(
        on_last("2.27.3", "2.21.5"),
        "mixed-versions",
        &["2.21.5 in rank 3 on gpu1; 2.27.3 in ranks 0-2"],
    );
    assert_only(on_last("12040", "12080"), "mixed-versions", &["CUDA 12.8 in rank 3 on gpu1; CUDA 12.4"]);
    let banners =
        "NCCL version 2.18.1+cuda12.1\nNCCL version 2.19.3+cuda12.1\na:1:1 [0] NCCL INFO Using network IB\n";
    assert_only(of_text(banners), "mixed-versions", &["2.18.1, 2.19.3 in LOG"]);
    let ring = on_last("Using network IB", "NCCL_ALGO set by environment to Ring");
    assert_only(ring, "mixed-settings", &["NCCL_ALGO differs: Ring in rank 3 on gpu1; unset in ranks 0-2"]);
    let values = found(|rank, text| format!("NCCL_IB_TC set by environment to {}.\n{text}", 100 + rank / 3));
    assert_only(values, "mixed-settings", &["101 in rank 3 on gpu1; 100 in ranks 0-2"]);
}

#[test]
fn no_secret_is_repeated() {
    let findings = found(|rank, text| {
        format!(
            "NCCL_API_TOKEN set by environment to hunter{rank}\nNCCL_TUNER_PLUGIN set by environment to https://me:hunter9@x/t.so\n\
             TUNER/Plugin: Could not find: https://me:hunter9@x/t.so\n{text}\n09:00:00 WARN refused password=hunter8"
        )
    });
    assert!(findings.len() == 3 && !findings.concat().contains("hunter"), "{findings:#?}");
}

#[test]
fn the_first_error_is_the_earliest_that_is_no_mere_consequence() {
    let warnings = [
        "09:00:01 WARN socketProgress: Connection closed by remote peer gpu1<4>",
        "09:00:09 WARN Cuda failure 'an illegal memory access was encountered'",
        "09:00:02 WARN NET/IB: Got completion from peer 10.0.0.1<5> with status=IBV_WC_RETRY_EXC_ERR(12) opcode=0",
        "09:00:02 WARN NET/IB: Got completion from peer 10.0.0.1<5> with status=5 opcode=0 len=0 vendor err 249",
    ];
    let parts = ["in rank 2 on gpu1 at LOG:42", "RETRY_EXC_ERR(12)", "NCCL_IB_TIMEOUT", "3 other processes"];
    assert_only(found(|rank, text| format!("{text}\n{}", warnings[rank as usize])), "error", &parts);
    assert_only(
        found(|_, text| format!("{text}\n09:00:00 WARN Something new")),
        "error",
        &["\"Something new\""],
    );
    let watchdog = "[rank3]:[E102 09:06:27 ProcessGroupNCCL.cpp:616] [Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=31)\n";
    assert_only(of_text(watchdog), "error", &["is at LOG:1: \"[Rank 3] Watchdog", "Flight Recorder"]);
}

#[test]
fn a_peer_that_does_not_answer_is_the_first_error_only_if_it_said_nothing_itself() {
    let refused = "09:00:30 WARN socketStartConnect: Connect to 10.0.0.2<4000> failed : Connection refused";
    let first = |of_all: &str, of_rank_2: &str| {
        found(|rank, text| format!("{text}\n{of_all}\n{}", if rank == 2 { of_rank_2 } else { refused }))
    };
    for own in ["09:00:01 WARN Something new", "09:00:30 WARN Cuda failure 2 'out of memory'"] {
        assert_only(first("", own), "error", &["in rank 2", &own[14..]]);
    }
    for (of_all, own) in [("09:00:01 WARN Something new", ""), ("", "09:10:00 WARN Something new")] {
        assert_only(first(of_all, own), "error", &["in rank 0", "Connection refused"]);
    }
    let untimed = "a:1:1 [0] x.cc:1 NCCL WARN NET/IB : Got completion from peer b with error 12, opcode 0\n";
    for later in ["Something new", "Cuda failure 'unspecified launch failure'"] {
        assert_only(
            of_text(&format!("{untimed}b:2:2 [0] x.cc:1 NCCL WARN {later}\n")),
            "error",
            &["with error 12"],
        );
    }
}

#[test]
fn a_harmless_warning_that_is_cut_off_is_no_error() {
    let cut = |rank, text: &str| {
        format!("{text}\n09:00:00 WARN lib wrapper not initial{}", if rank == 1 { "" } else { "ized" })
    };
    assert!(found(cut).is_empty());
}

#[test]
fn each_of_nccls_warnings_gets_its_own_cure() {
    for (warning, cure) in [
        ("NET/IB : Got completion from peer 10.0.0.1<5> with error 12, opcode 0, len 0", "NCCL_IB_TIMEOUT"),
        ("Cuda failure 101 'invalid device ordinal'", "CUDA_VISIBLE_DEVICES"),
        ("Cuda failure 802 'system not yet initialized'", "Fabric Manager"),
        ("NET/IB: Got completion from peer a with status=IBV_WC_LOC_PROT_ERR(4) opcode=0", "ACS"),
        (
            "NET/IB: Got completion from peer a with status=IBV_WC_RNR_RETRY_EXC_ERR(13) opcode=0",
            "An RDMA transfer failed",
        ),
        ("NET/IB : mlx5_0:1 Got non-fatal async event: port error(10)", "its cable"),
        ("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "ulimit -l"),
        ("Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_0:1", "NCCL_IB_GID_INDEX"),
        ("Bootstrap : no socket interface found", "matches no interface"),
        (
            "socketPollConnect: connect to 172.17.0.1<5> returned No route to host, exceeded error retry count",
            "firewall",
        ),
        ("NET/Socket : peer a message truncated : receiving 8 bytes instead of 4", "differ in a call's size"),
        (
            "Error while creating shared memory segment /dev/shm/nccl-x (size 9), error: No space left on device (28)",
            "--shm-size",
        ),
        ("Cuda failure 2 'out of memory'", "memory is full"),
        ("Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'", "too old"),
        ("Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000", "set_device"),
        (
            "Mismatched NCCL version detected : rank 1 version 22705 rank 0 version 22703",
            "different installations",
        ),
        ("Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2 : CUDA error 1", "fabricmanager"),
        ("No algorithm/protocol available for function Broadcast with datatype ncclInt8.", "Remove them"),
    ] {
        assert_only(with(&format!("09:00:00 WARN {warning}")), "error", &[cure]);
    }
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn corpus_logs_have_no_finding() {
    let corpus = std::path::PathBuf::from(std::env::var_os("COLLBENCH_CORPUS").unwrap());
    let jobs = ["ddp-4", "fsdp-4-late", "mixed-4", "ddp-4-hang", "ddp-3-mismatch"]
        .map(|it| format!("jobs/pytorch/{it}"));
    for path in jobs.into_iter().chain(["logs/versions/nccl-2.9.9-tag-output-debug.log".into()]) {
        let records = collbench_records::read(&[corpus.join(&path)]).unwrap().records;
        assert!(records.iter().any(|record| record.setup.is_some() && record.rank.is_some()), "{path}");
        assert!(find(&records).is_empty(), "{path}: {:?}", find(&records));
    }
}

#[test]
fn runs_that_share_no_communicator_may_differ() {
    let run = |host: &str, id: &str, algorithms: [&str; 2]| {
        String::from_iter(algorithms.iter().enumerate().map(|(rank, algorithm)| {
            let messages = [
                "cudaDriverVersion 12040".into(),
                format!("NCCL_ALGO set by environment to {algorithm}"),
                format!("comm 0xa rank {rank} nranks 2 cudaDev 0 busId {rank} commId {id} - Init COMPLETE"),
            ];
            messages.map(|message: String| format!("{host}:{rank}:9 [0] NCCL INFO {message}\n")).concat()
        }))
    };
    for host in ["a", "b"] {
        assert_eq!(of_text(&(run("a", "0x1", ["Ring"; 2]) + &run(host, "0x2", ["Tree"; 2]))), [""; 0]);
    }
    let findings = of_text(&(run("a", "0x1", ["Ring"; 2]) + &run("a", "0x2", ["Tree", "NVLS"])));
    assert_only(findings, "mixed-settings", &["NVLS in rank 1 on a; Tree in rank 0 on a."]);
}
