//! The NCCL engine, against a stand-in for libnccl that calls both plugins as NCCL does.

use std::collections::BTreeSet;

use crate::stand_in::stand_in_nccl;
use crate::{Row, Sweep, columns, sweep, sweep_with};

const NEWEST: u32 = 23207;
const USED: &str = "algorithm_used protocol_used channels_used";

fn on(versions: &[u32], flags: &str, environment: &[(&str, &str)]) -> Sweep {
    let libraries: Vec<String> = versions.iter().map(|&version| stand_in_nccl(version)).collect();
    let engine = if flags.contains("--engine") { "" } else { "--engine nccl" };
    let flags = format!("--backend cpu {engine} --nccl-lib {} --cell-time 1ms {flags}", libraries.join(","));
    sweep_with(&flags, environment)
}

#[test]
fn both_engines_pass_the_same_checks_for_every_collective() {
    let flags =
        "--engine native,nccl --ranks 3 --collectives all --algorithms auto --channels auto --sizes 10000";
    let rows =
        on(&[NEWEST], &format!("{flags} --placements out,in --roots 1 --ops sum,max,premulsum"), &[]).rows(0);
    let skipped: Vec<_> = rows.iter().filter(|row| row["status"] != "ok").cloned().collect();
    assert_eq!(
        columns(&skipped, "engine collective placement").join(","),
        "nccl alltoall in,native alltoallv in,nccl alltoallv in,native sendrecv in,nccl sendrecv in"
    );
    assert_eq!(rows.len(), 2 * 2 * (3 * 3 + 7));
    assert!(rows.chunks(2).all(|pair| columns(pair, "engine nccl_version") == ["native ", "nccl 2.32.7"]));
}

#[test]
fn without_rotation_a_batch_is_whole_and_stays_on_its_buffers() {
    let cell = "--ranks 2 --algorithms auto --channels auto --sizes 1200000 --trace off";
    for (flags, sets, note) in [
        ("--rotate off --placements out", 1, true),
        ("--rotate off --placements in", 2, true),
        ("--rotate on --placements out --aggregate 2", 2 * 4, false),
    ] {
        let log = tempfile::NamedTempFile::new().unwrap();
        let environment = [("STAND_IN_LOG", log.path().to_str().unwrap())];
        let row = on(&[NEWEST], &format!("{cell} {flags}"), &environment).rows(0).remove(0);
        assert_eq!(row["note"].contains("without rotating"), note, "{row:?}");
        let log = std::fs::read_to_string(log).unwrap();
        let outputs = Vec::from_iter(log.lines().filter_map(|line| line.strip_prefix("300000 ")));
        assert_eq!(BTreeSet::from_iter(&outputs).len(), sets, "{flags}");
        assert!(outputs.len() >= 4 * row["samples"].parse::<usize>().unwrap(), "{flags}: {}", outputs.len());
    }
}

#[test]
fn a_batch_has_the_length_that_was_asked_for() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let flags = "--ranks 2 --algorithms auto --channels auto --sizes 1200000 --trace off --batch 23";
    let row = on(&[NEWEST], flags, &[("STAND_IN_LOG", log.path().to_str().unwrap())]).rows(0).remove(0);
    let log = std::fs::read_to_string(log).unwrap();
    // Each batch follows a line-up of one element, and begins with an untimed operation.
    let counts = Vec::from_iter(log.lines().map(|line| line.split(' ').next().unwrap()));
    let batches = counts.split(|&count| count == "1").filter(|batch| batch.len() == 1 + 23).count();
    assert_eq!(batches, 1 + row["samples"].parse::<usize>().unwrap(), "{log}");
}

#[test]
fn forced_cells_say_what_ran_and_what_nccl_rules_out() {
    let flags =
        "--ranks 2 --algorithms auto,tree,pat,direct --protocols ll128,simple --channels 8 --sizes 12K";
    let run = on(&[NEWEST], flags, &[("NCCL_DEBUG", "VERSION")]);
    assert_eq!(
        columns(&run.rows(0), &format!("algorithm protocol channels status {USED} note")),
        [
            "auto auto auto ok ring ll 3 ",
            "auto auto 8 ok ring ll 3 auto takes 3 of the 8 channels that it may",
            "tree ll128 8 skipped    NCCL rules out tree with ll128 for this allreduce",
            "tree simple 8 ok tree simple 3 this size fills 3 of 8 channels",
            "pat ll128 8 skipped    NCCL rules out pat with ll128 for this allreduce",
            "pat simple 8 skipped    NCCL rules out pat with simple for this allreduce",
            "direct ll128 8 skipped    NCCL has no algorithm direct: use auto",
            "direct simple 8 skipped    NCCL has no algorithm direct: use auto",
        ]
    );
    // One worker for the `auto` cells and one for the forced ones, and their logs stay off standard output.
    assert_eq!(run.stderr.matches("NCCL version").count(), 2, "{}", run.stderr);
    assert!(
        !run.stdout.contains("NCCL version") && run.stdout.contains("NCCL 2.32.7: allreduce"),
        "{}",
        run.stdout
    );
}

#[test]
fn a_count_lets_small_calls_use_fewer_channels_in_every_release() {
    let flags = "--ranks 2 --algorithms ring --protocols ll --channels 8 --sizes 12K --trace off";
    let collectives = "--collectives allreduce,allgather,reducescatter,broadcast,reduce --roots 1 --ops max";
    let rows = on(&[23007, 23102, NEWEST], &format!("{flags} {collectives}"), &[]).rows(0);
    assert_eq!(columns(&rows, "status channels_used"), ["ok 3"; 5 * 3]);
    // A group stays fused, and symmetric kernels keep their blocks.
    for other in ["--aggregate 2", "--buffers symmetric"] {
        let flags = format!("--ranks 2 --algorithms auto --channels 8 --sizes 12K --trace off {other}");
        assert_eq!(on(&[NEWEST], &flags, &[]).rows(0).pop().unwrap()["channels_used"], "8", "{other}");
    }
}

#[test]
fn only_the_baseline_keeps_the_limits_of_the_environment_and_of_files() {
    let conf = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&conf, "NCCL_MAX_NCHANNELS=2\nNCCL_MAX_CTAS=2\nNCCL_ALGO=Tree\n").unwrap();
    let environment = [("NCCL_CONF_FILE", conf.path().to_str().unwrap()), ("NCCL_MIN_NCHANNELS", "5")];
    let flags = "--ranks 2 --algorithms auto,ring --protocols ll --channels 3 --sizes 64K";
    assert_eq!(
        columns(&on(&[NEWEST], flags, &environment).rows(0), &format!("algorithm channels {USED}")),
        ["auto auto tree simple 5", "auto 3 tree simple 3", "ring 3 ring ll 3"]
    );
}

#[test]
fn a_sites_protocols_are_kept_to_except_for_simple() {
    let flags = "--ranks 2 --algorithms ring --protocols ll,simple --channels 1 --sizes 64K --trace off";
    for (list, expected) in [
        ("simple", ["skipped NCCL_PROTO: it rules out ll, which is not safe on every network", "ok "]),
        ("^LL", ["skipped NCCL_PROTO: it rules out ll, which is not safe on every network", "ok "]),
        ("LL", ["ok ", "ok "]),
    ] {
        assert_eq!(columns(&on(&[NEWEST], flags, &[("NCCL_PROTO", list)]).rows(0), "status note"), expected);
    }
}

#[test]
fn rows_have_the_nodes_that_nccl_counts() {
    let flags =
        "--ranks 2 --virtual-nodes 2 --algorithms auto,ring --protocols ll --channels auto --sizes 1K";
    let nodes =
        |version, environment| columns(&on(&[version], flags, environment).rows(0), "nodes nccl_nodes");
    assert_eq!(nodes(NEWEST, &[]), ["2 2"; 2]);
    assert_eq!(nodes(NEWEST, &[("STAND_IN_ONE_DOMAIN", "1")]), ["2 1"; 2]);
    // Before 2.27, only a tuner is told.
    assert_eq!(nodes(22602, &[("STAND_IN_ONE_DOMAIN", "1")]), ["2 ", "2 1"]);
}

#[test]
fn a_call_on_sharp_keeps_its_algorithm_and_has_its_kernels_counted() {
    let flags = "--ranks 2 --algorithms auto --channels auto --sizes 12K";
    assert_eq!(
        columns(&on(&[NEWEST], flags, &[("STAND_IN_SHARP", "1")]).rows(0), USED),
        ["collnet-direct ll 3"]
    );
}

#[test]
fn a_row_that_the_smaller_sizes_contradict_is_measured_again() {
    // The hiccup lasts for the check, the call that connects, the warm-up and the first 6 samples.
    let flags = "--ranks 2 --algorithms auto --channels auto --sizes 1K..8K --trace off --batch 1";
    let rows = on(&[NEWEST], flags, &[("STAND_IN_DELAYS", "none"), ("STAND_IN_HICCUP", "8192")]).rows(0);
    assert_eq!(columns(&rows, "status samples"), ["ok 6"; 4]);
    assert!(rows[3]["time_us"].parse::<f64>().unwrap() < 200_000.0, "{rows:?}");
}

#[test]
fn each_release_gives_what_it_has() {
    let flags = "--ranks 2 --algorithms tree --protocols simple --channels 2 --sizes 64K";
    let run = on(&[21903, 22203, 22304, 22403, 22602, 22703], flags, &[]);
    assert_eq!(
        columns(&run.rows(0), &format!("nccl_version status {USED} threads_used")),
        [
            "2.19.3 skipped    ",
            "2.22.3 ok    ",
            "2.23.4 ok tree simple 2 512",
            "2.24.3 ok tree simple 2 512",
            "2.26.2 ok tree simple 2 512",
            "2.27.3 ok tree simple 2 512",
        ]
    );
    assert_eq!(BTreeSet::from_iter(columns(&run.table("steps.csv"), "cell")), BTreeSet::from(["5".into()]));
    assert!(run.stderr.contains("NCCL 2.22.3 is too old for reporting what ran, which came in 2.23"));

    let oldest =
        on(&[21903], "--ranks 2 --algorithms auto --channels 2 --sizes 1K --buffers plain,symmetric", &[]);
    assert_eq!(columns(&oldest.rows(0), "status"), ["ok", "ok", "skipped", "skipped"]);
}

#[test]
fn a_release_that_is_too_old_is_named_once_with_the_cure_and_measures_nothing_in_vain() {
    let flags = "--ranks 2 --algorithms auto --channels auto --sizes 1K,2K --dtypes f8e4m3";
    let lack = "NCCL 2.23.4 is too old for fp8, which came in 2.24. To use a newer one, run `pip install";
    let partly = on(&[22304], &format!("{flags},f32"), &[]);
    assert_eq!(columns(&partly.rows(0), "status"), ["skipped", "skipped", "ok", "ok"]);
    assert_eq!(
        partly.stderr.matches(&format!("warning: skipping 2 cells: {lack}")).count(),
        1,
        "{}",
        partly.stderr
    );

    let refused = on(&[22304], flags, &[]);
    assert_eq!((refused.code, &*refused.stdout, refused.folder().join("run.json").exists()), (2, "", false));
    assert!(refused.stderr.contains(lack), "{}", refused.stderr);
}

#[test]
fn buffers_threads_and_sends_are_reported_as_nccl_ran_them() {
    let flags = "--ranks 2 --algorithms auto --channels 3 --sizes 64K --collectives allreduce,sendrecv";
    let rows = on(&[NEWEST], &format!("{flags} --buffers registered,symmetric --threads 256"), &[]).rows(0);
    let limited: Vec<_> = rows.into_iter().filter(|row| row["channels"] == "3").collect();
    assert_eq!(
        columns(&limited, &format!("buffers {USED} threads_used note")),
        [
            "registered ring simple 3 256 ",
            "symmetric symmetric:RSxLD_AGxST  3 256 ",
            "registered   4  the engine raised 3 channels to 4",
            "symmetric   4  the engine raised 3 channels to 4",
        ]
    );
}

#[test]
fn virtual_nodes_give_proxy_steps() {
    let flags = "--ranks 3 --virtual-nodes 2 --algorithms ring --protocols simple --channels 2 --sizes 8K";
    let run = on(&[NEWEST], flags, &[]);
    assert_eq!(columns(&run.rows(0), "status nodes"), ["ok 2"]);
    let steps = run.table("steps.csv");
    let of_phase = |phase: &str| Vec::from_iter(steps.iter().filter(|row| row["phase"] == phase).cloned());
    assert_eq!(columns(&of_phase("unsplit"), "rank channel"), ["0 0", "0 1", "1 0", "1 1", "2 0", "2 1"]);
    for phase in ["send_wire", "recv_flush"] {
        let links = of_phase(phase);
        assert_eq!(links.len(), 4, "{links:?}");
        for link in links {
            let [steps, bytes] = ["steps", "bytes"].map(|column| link[column].parse::<u64>().unwrap());
            assert_eq!((bytes, &link["steps"]), (8192 * steps, &of_phase("unsplit")[0]["steps"]));
        }
    }
}

/// How many rows were sampled in each part of their size.
fn parts(rows: &[Row]) -> [usize; 2] {
    [1, 2].map(|part| rows.iter().filter(|row| row["note"].contains(&format!("in part {part} "))).count())
}

#[test]
fn workers_are_retired_before_communicators_run_out() {
    let environment = [("STAND_IN_MOST_COMMUNICATORS", "44"), ("NCCL_DEBUG", "VERSION")];
    let run = |counts: u32, trace: &str| {
        let channels = Vec::from_iter((1..=counts).map(|count| count.to_string())).join(",");
        let flags = "--ranks 2 --algorithms auto,ring --protocols ll --sizes 1K,2K --batch 1";
        on(&[NEWEST], &format!("{flags} --channels {channels} --trace {trace}"), &environment)
    };
    // As many counts as `configs/tune.toml` has at most: no worker starts twice.
    let fitting = run(10, "steps");
    assert_eq!((parts(&fitting.rows(0)), fitting.stderr.matches("NCCL version").count()), ([0, 0], 2));
    let rows = run(12, "steps").rows(0);
    assert_eq!(columns(&rows, "status"), ["ok"; 2 * 25]);
    assert_eq!(parts(&rows[..25]), [22, 3]);
    // Untraced, a count needs only one communicator.
    assert_eq!(parts(&run(21, "off").rows(0)), [0, 0]);
}

#[test]
fn many_environments_take_turns_and_live_workers_are_used_first() {
    // Each thread count is an environment.
    let threads = Vec::from_iter((3..13).map(|warps| (32 * warps).to_string())).join(",");
    let flags = "--ranks 2 --algorithms auto --channels auto --sizes 1K,2K --trace off --batch 1";
    let environment = [("STAND_IN_MOST_COMMUNICATORS", "16"), ("NCCL_DEBUG", "VERSION")];
    let run = on(&[NEWEST], &format!("{flags} --threads {threads}"), &environment);
    let rows = run.rows(0);
    assert_eq!(columns(&rows, "threads_used"), columns(&rows, "threads"));
    assert_eq!((parts(&rows), run.stderr.matches("NCCL version").count()), ([2 * 8, 2 * 2], 10 + 2));
}

#[test]
fn connecting_is_outside_the_time_out_and_the_estimate() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let flags = "--ranks 2 --algorithms tree --protocols ll --channels 1 --sizes 1K,2K --trace off --batch 2";
    let environment = [("STAND_IN_CONNECT_MS", "3500"), ("STAND_IN_LOG", log.path().to_str().unwrap())];
    let rows = on(&[NEWEST], &format!("{flags} --timeout 3s"), &environment).rows(0);
    assert_eq!(columns(&rows, "status"), ["ok"; 2]);
    // Between line-ups, only the first size has a lone operation more than that of its estimate.
    let log = std::fs::read_to_string(log).unwrap();
    let counts = Vec::from_iter(log.lines().map(|line| line.split(' ').next().unwrap()));
    let lone = Vec::from_iter(counts.split(|&count| count == "1").skip(1).filter(|batch| batch.len() == 1));
    assert_eq!(lone, [["256"], ["256"], ["512"]]);

    let flags = "--ranks 2 --algorithms auto --channels auto --sizes 1K --timeout 1s";
    let rows = on(&[NEWEST], flags, &[("STAND_IN_FAULT", "hang"), ("STAND_IN_FAULT_BYTES", "1024")]).rows(1);
    assert!(rows[0]["note"].contains("waited 4s for NCCL"), "{rows:?}");
}

#[test]
fn a_worker_has_the_hardware_queues_that_a_job_would() {
    let flags = "--ranks 8 --algorithms auto --channels auto --sizes 1K --trace off";
    let (variable, debug) = ("CUDA_DEVICE_MAX_CONNECTIONS", ("NCCL_DEBUG", "VERSION"));
    let inherited = std::env::var(variable).unwrap_or("default".into());
    for (environment, queues) in [(&[debug][..], inherited.as_str()), (&[debug, (variable, "1")], "1")] {
        let run = on(&[NEWEST], flags, environment);
        assert!(run.stderr.contains(&format!("queues: {queues}\n")), "{}", run.stderr);
    }
}

#[test]
fn a_fault_in_nccl_costs_one_row() {
    for (fault, status, note) in [
        ("hang", "timeout", "waited 3s for NCCL"),
        ("crash", "failed", "crashed (signal: 9"),
        (
            "error",
            "failed",
            "rank 1: NCCL failed to launch: unhandled system error: the stand-in lost its network",
        ),
        ("wrong", "wrong", "1 output elements are wrong, first on rank 1"),
        ("deaf", "failed", "NCCL did not call the tuner plugin"),
    ] {
        let flags = "--ranks 2 --algorithms ring --protocols ll --channels 1 --sizes 1K,2K,4K --timeout 3s";
        let rows =
            on(&[NEWEST], flags, &[("STAND_IN_FAULT", fault), ("STAND_IN_FAULT_BYTES", "2048")]).rows(1);
        assert_eq!(columns(&rows, "status"), ["ok", status, "ok"], "{rows:?}");
        assert!(rows[1]["note"].contains(note), "{}", rows[1]["note"]);
    }
}

#[test]
fn no_shared_file_outlives_its_worker() {
    let file = format!("/dev/shm/nccl-test{}", std::process::id());
    for fault in ["none", "crash"] {
        let environment = [
            ("STAND_IN_SHARED_FILE", file.as_str()),
            ("STAND_IN_FAULT", fault),
            ("STAND_IN_FAULT_BYTES", "1024"),
        ];
        let run = on(&[NEWEST], "--ranks 2 --algorithms auto --channels auto --sizes 1K", &environment);
        assert!(
            run.stderr.contains("mapped a shared file") && !std::path::Path::new(&file).exists(),
            "{fault}"
        );
    }
}

#[test]
fn a_communicator_that_cannot_be_made_is_given_up() {
    let flags = "--ranks 2 --algorithms auto --channels auto --sizes 1K..4K";
    let rows = on(&[NEWEST], flags, &[("STAND_IN_NO_COMMUNICATOR", "1")]).rows(1);
    assert_eq!(columns(&rows, "status"), ["failed", "failed", "skipped"]);
    assert!(
        rows.iter().all(|row| row["note"].contains("the stand-in refuses this communicator")),
        "{rows:?}"
    );
}

#[test]
fn a_library_is_found_by_the_loader_or_among_python_packages() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("lib/python3.11/site-packages/nvidia/nccl/lib");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::copy(stand_in_nccl(22703), folder.join("libnccl.so.2")).unwrap();
    for (variable, value) in [("LD_LIBRARY_PATH", folder.as_path()), ("VIRTUAL_ENV", root.path())] {
        let flags = "--backend cpu --engine nccl --ranks 2 --algorithms auto --channels auto --sizes 1K";
        let run = sweep_with(flags, &[(variable, value.to_str().unwrap())]);
        // A machine's own NCCL comes before a wheel's, and needs a GPU.
        if variable == "LD_LIBRARY_PATH" || !run.stderr.contains("NCCL needs an NVIDIA GPU") {
            assert_eq!(columns(&run.rows(0), "nccl_version"), ["2.27.3"]);
        }
    }
}

#[test]
fn a_dry_run_needs_neither_a_gpu_nor_nccl() {
    let hidden = [("CUDA_VISIBLE_DEVICES", "")];
    for (flags, job, ranks) in [
        ("--config configs/tune.toml", "8 GPUs on 1 node.", " on 8 ranks"),
        ("--config configs/acceptance.toml --virtual-nodes 4", "32 GPUs on 4 nodes.", " on 32 ranks"),
        ("--require cuda,rdma --ranks 4", "4 GPUs on 1 node.", " on 4 ranks"),
    ] {
        let run = sweep_with(&format!("--engine nccl --dry-run {flags}"), &hidden);
        assert!(run.code == 0 && run.stderr.contains(job), "{flags}: {}", run.stderr);
        assert!(run.stdout.lines().last().unwrap().contains(ranks) && !run.folder().exists(), "{flags}");
    }
    assert_eq!(sweep_with("--engine nccl --config configs/tune.toml", &hidden).code, 2);
}

#[test]
fn what_cannot_be_nccl_is_refused() {
    let newest = stand_in_nccl(NEWEST);
    for (flags, message) in [
        ("--engine nccl --nccl-lib /no/libnccl.so".into(), "/no/libnccl.so: No such file"),
        ("--engine nccl --nccl-lib Cargo.toml".into(), "invalid ELF header"),
        (
            format!("--engine nccl --nccl-lib {}", stand_in_nccl(21805)),
            "is NCCL 2.18.5; 2.19.0 or later is needed",
        ),
        (format!("--engine nccl --nccl-lib {newest},{newest}"), "two are NCCL 2.32.7"),
        (format!("--nccl-lib {newest}"), "it needs --engine nccl"),
        ("--buffers symmetric --sizes 1K".into(), "the native engine has no symmetric buffers"),
        ("--algorithms nvls --sizes 1K".into(), "only NCCL has nvls"),
    ] {
        let run = sweep(&format!("--backend cpu {flags}"));
        assert!(run.code == 2 && run.stderr.contains(message), "{flags}: {}", run.stderr);
    }
    // With no NCCL it says how to get one, and with one it says that the CPU will not do.
    let run = sweep("--backend cpu --engine nccl");
    let advice = ["pip install nvidia-nccl", "needs an NVIDIA GPU"];
    assert!(run.code == 2 && advice.iter().any(|advice| run.stderr.contains(advice)), "{}", run.stderr);
}
