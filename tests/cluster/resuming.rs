//! `--resume`, after signals, crashes and torn files.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;

use libc::{SIGKILL, SIGTERM};

use crate::process::Process;
use crate::stand_in::stand_in_nccl;
use crate::{SMALL, Site, all_succeed, binary, command, config, run};

/// 40 sizes of three candidates.
const LONG: &str =
    "--backend cpu --sizes 4096..4720:+16 --algorithms ring --channels 1 --cell-time 1ms --resume";
const CELLS: usize = 120;

fn numbers(site: &Site, file: &str) -> Vec<usize> {
    site.table(file).iter().map(|row| row["cell"].parse().unwrap()).collect()
}

/// Every cell has one row and one set of steps, and the folder can be read to its end.
fn assert_whole(site: &Site, cells: usize) {
    assert_eq!(
        (numbers(site, "results.csv"), site.distinct("status")),
        ((0..cells).collect(), vec!["ok".into()])
    );
    let steps = site.table("steps.csv");
    let key = |row: &crate::Row| {
        ["cell", "rank", "channel", "source", "phase", "peer"].map(|name| row[name].clone())
    };
    assert_eq!(std::collections::BTreeSet::from_iter(steps.iter().map(key)).len(), steps.len());
    let mut traced = numbers(site, "steps.csv");
    traced.dedup();
    assert_eq!(traced, Vec::from_iter(0..cells));
    let (out, trace) = (site.out().display().to_string(), site.scratch.path().join("trace.json"));
    run(&format!("{} export {out} --perfetto {} --cell {}", binary(), trace.display(), cells - 1))
        .assert(0, "");
    let metrics = std::fs::read_to_string(site.out().join("metrics.prom")).unwrap();
    assert_eq!(
        metrics.lines().filter(|line| line.starts_with("collbench_operation_seconds{")).count(),
        cells
    );
    assert!(!site.out().join("running").exists());
}

#[test]
fn a_job_is_completed_after_a_signal_and_after_kills() {
    let (site, mut kept, mut counts) = (Site::new(), Vec::new(), Vec::new());
    for (victim, signal) in [(1, SIGTERM), (0, SIGKILL), (1, SIGKILL)] {
        let processes = site.start(LONG, &["", ""]);
        site.wait_for_rows(kept.len() + 6);
        processes[victim].signal(signal);
        processes.into_iter().for_each(|process| drop(process.wait()));
        assert!(site.rows().starts_with(&kept));
        kept = site.rows();
        counts.push(serde_json::Value::from(kept.len()));
    }
    assert!(kept.len() < CELLS);
    all_succeed(&site.run(LONG, &["", ""]));
    assert!(site.rows().starts_with(&kept));
    assert_whole(&site, CELLS);
    let resumed = site.info()["resumed"].clone();
    let first_cells =
        Vec::from_iter(resumed.as_array().unwrap().iter().map(|part| part["first_cell"].clone()));
    assert_eq!((first_cells, resumed[0].get("crashed_cell")), (counts, Some(&serde_json::Value::Null)));
}

#[test]
fn torn_files_are_cut_back_to_whole_groups() {
    let site = Site::new();
    let sweep = site.sweep(&format!("{SMALL} --resume"));
    run(&sweep).assert(0, "starts from the beginning");
    let (first, metrics) = (site.rows(), std::fs::read(site.out().join("metrics.prom")).unwrap());
    run(&sweep).assert(0, "6 of 6 cells");
    assert_eq!(
        (site.rows(), std::fs::read(site.out().join("metrics.prom")).unwrap()),
        (first.clone(), metrics)
    );

    for (name, lost_bytes) in [("results.csv", 20), ("steps.csv", 7), ("events.bin", 300)] {
        let mut file = std::fs::File::options().append(true).open(site.out().join(name)).unwrap();
        file.set_len(file.metadata().unwrap().len() - lost_bytes).unwrap();
        // After a power cut, a file may end in zeros.
        file.write_all(&[0; 9]).unwrap();
    }
    run(&sweep).assert(0, "3 of 6 cells");
    assert_eq!(site.rows()[..3], first[..3]);
    assert_whole(&site, 6);
}

#[test]
fn a_run_of_the_first_release_is_completed_with_the_present_columns() {
    let (site, released) = (Site::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/format-1"));
    std::fs::create_dir(site.out()).unwrap();
    for name in ["steps.csv", "events.bin"] {
        std::fs::copy(released.join(name), site.out().join(name)).unwrap();
    }
    let read = |name| std::fs::read_to_string(released.join(name)).unwrap();
    let manifest = read("run.json").replace("0.1.0", env!("CARGO_PKG_VERSION"));
    std::fs::write(site.out().join("run.json"), manifest).unwrap();
    std::fs::write(
        site.out().join("results.csv"),
        String::from_iter(read("results.csv").split_inclusive('\n').take(5)),
    )
    .unwrap();
    let mut kept = site.rows()[..3].to_vec();
    kept.iter_mut().for_each(|row| {
        row.extend(
            ["nccl_nodes", "tuner", "env", "env_unread", "fifo_bytes", "spare_cores"]
                .map(|name| (name.into(), String::new())),
        )
    });

    let flags = "--backend cpu --ranks 2 --virtual-nodes 2 --collectives allreduce,broadcast --sizes 1K,16K \
                 --algorithms auto,tree --protocols ll --channels 1 --cell-time 1ms --resume";
    run(&site.sweep(flags)).assert(0, "3 of 12 cells");
    assert_eq!((numbers(&site, "results.csv"), &site.rows()[..3]), ((0..12).collect(), &kept[..]));
}

#[test]
fn a_cell_that_has_crashed_the_run_twice_is_passed_over() {
    let site = Site::new();
    let sweep = "--backend cpu --sizes 1K --algorithms ring --protocols ll,simple --channels 1 --plant-fault crash --resume";
    for _ in 0..4 {
        site.run(sweep, &["", ""])[0].assert(1, "rank 1 on ");
        assert!(site.rows().is_empty());
    }
    site.run(sweep, &["", ""])[0].assert(1, "the run has crashed twice in this cell");
    assert_eq!(site.distinct("cell status"), ["0 failed", "1 failed"]);
    let crashed = Vec::from_iter(
        site.info()["resumed"].as_array().unwrap().iter().map(|it| it["crashed_cell"].clone()),
    );
    assert_eq!(crashed, [0, 0, 1, 1]);
}

#[test]
fn a_changed_run_is_refused_and_left_alone() {
    let site = Site::new();
    let sweep = |variables: &str, version, flags: &str| {
        let flags =
            format!("{SMALL} --protocols simple --engine nccl --nccl-lib {} {flags}", stand_in_nccl(version));
        run(&format!("env {variables} {}", site.sweep(&flags)))
    };
    sweep("", 23207, "").assert(0, "");
    let rows = site.rows();
    sweep("", 23207, "").assert(2, "--resume");
    sweep("", 23207, "--resume --dtypes f16").assert(2, "--dtypes is `f16`, but was `f32`");
    sweep("", 22703, "--resume").assert(2, "NCCL's version is `2.27.3`, but was `2.32.7`");
    sweep("NCCL_BUFFSIZE=65536", 23207, "--resume").assert(2, "NCCL_BUFFSIZE is `65536`, but was absent");
    sweep("NCCL_DEBUG=WARN", 23207, "--resume --timeout 1m").assert(0, "");
    let mut info = site.info();
    info["devices"]
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .for_each(|device| device["name"] = "NVIDIA H200".into());
    std::fs::write(site.out().join("run.json"), info.to_string()).unwrap();
    sweep("", 23207, "--resume").assert(2, "the GPU model is `cpu`, but was `NVIDIA H200`");
    assert_eq!(site.rows(), rows);
    run(&format!("{} sweep --resume", binary())).assert(2, "--out");
}

#[test]
fn an_input_file_counts_by_its_contents() {
    let topology = std::fs::read_to_string(config("topology-8gpu-4nic.xml")).unwrap();
    let tuner = "allreduce,0,65536,tree,ll,1,-1,-1\n";
    for (flag, variable, text, changed) in [
        ("--tuner", "NCCL_TUNER_CONFIG_FILE", tuner, tuner.replace("tree", "ring")),
        (
            "--topology",
            "NCCL_TOPO_FILE",
            &topology,
            topology.replace("link_width=\"16\"", "link_width=\"8\""),
        ),
    ] {
        let (with, without) = (Site::new(), Site::new());
        let [first, copy] =
            ["first", "copy"].map(|name| with.scratch.path().join(name).display().to_string());
        [&first, &copy].iter().for_each(|path| std::fs::write(path, text).unwrap());
        let sweep = |site: &Site, variables: &str, flags: &str| {
            run(&format!("env {variables} {}", site.sweep(&format!("{SMALL} --resume {flags}"))))
        };
        let refusal = format!("the checksum of the file of {flag} or {variable} is ");
        sweep(&without, "", "").assert(0, "");
        sweep(&without, "", &format!("{flag} {first}")).assert(2, &refusal);
        sweep(&without, &format!("{variable}={first}"), "").assert(2, &refusal);

        sweep(&with, "", &format!("{flag} {first}")).assert(0, "");
        assert_eq!(with.info()["plan"]["input-files"][variable]["path"], first);
        sweep(&with, "", "").assert(2, &format!("{refusal}absent"));
        std::fs::write(&first, changed).unwrap();
        sweep(&with, "", &format!("{flag} {first}")).assert(2, &refusal);
        sweep(&with, &format!("{variable}={copy}"), "").assert(0, "6 of 6 cells");
    }
}

#[test]
fn another_network_or_another_number_of_processes_is_refused() {
    let (site, flags) = (Site::new(), format!("{SMALL} --resume"));
    site.run(&flags, &["--ranks 2"])[0].assert(0, "");
    site.run(&flags, &["NCCL_IB_HCA=mlx5_1 --ranks 2"])[0]
        .assert(2, "NCCL_IB_HCA is `mlx5_1`, but was absent");
    site.run(&flags, &["", ""])[0].assert(2, "the number of processes is `2`, but was `1`");
}

#[test]
fn a_refusal_names_only_real_flags() {
    let site = Site::new();
    let sweep = site.sweep(&format!("{SMALL} --resume"));
    run(&sweep).assert(0, "");
    run(&format!("{sweep} --slow-rank 1")).assert(2, "--slow-rank");
    let (info, help) = (site.info(), run(&format!("{} sweep --help", binary())).stdout);
    let free = ["timeout", "nccl-lib", "msccl-paths", "input-files"];
    let others = serde_json::json!({
        "engine": ["nccl"], "collectives": ["gather"], "algorithms": ["pat"], "protocols": ["ll128"], "channels": [63],
        "threads": [128], "aggregate": [63], "dtypes": ["f64"], "ops": ["max"], "roots": [63], "placements": ["in"],
        "launch": ["graph"], "buffers": ["symmetric"], "split": ["rail"], "sizes": [63], "backend": "cuda", "ranks": 63,
        "nodes": 63, "virtual-nodes": 63, "transport": "ipc", "rounds": 63, "tune": true, "zero-copy": false,
        "unalign": 63, "rotate": false, "batch": 63, "cell-time": "63s", "trace": "timed", "shuffle": 63,
        "overlap": "gemm:1x2x3", "plant-fault": "stall", "planted-slowdown": "another", "msccl": {"ring": "another"},
        "alltoallv": {"bytes": [[63]]},
    });
    for key in info["plan"].as_object().unwrap().keys().filter(|key| !free.contains(&key.as_str())) {
        let (mut changed, other) = (info.clone(), &others[key]);
        changed["plan"][key] = other.clone();
        std::fs::write(site.out().join("run.json"), changed.to_string()).unwrap();
        let ended = run(&sweep);
        let shown = other.get(0).or(other.get("ring")).unwrap_or(other);
        ended.assert(2, &format!("but was `{}`", shown.as_str().map_or(shown.to_string(), String::from)));
        for flag in ended.stderr.split([' ', ',', ':', '\n']).filter(|word| word.starts_with("--")) {
            assert!(help.split_whitespace().any(|word| word == flag), "{}", ended.stderr);
        }
    }
}

#[test]
fn under_any_limit_on_file_size_a_sweep_says_so_and_can_be_completed() {
    for limit in [0].into_iter().chain((0..11).map(|step| 700 << step)) {
        let site = Site::new();
        let mut limited = command(&site.sweep(SMALL));
        // SAFETY: the call may be made between fork and exec.
        unsafe {
            limited.pre_exec(move || {
                libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: limit, rlim_max: limit });
                Ok(())
            })
        };
        // Into pipes, which the limit does not touch.
        let ended = limited.output().unwrap();
        let (stderr, has) = (String::from_utf8_lossy(&ended.stderr), |name| site.out().join(name).exists());
        assert_eq!(ended.status.code(), Some(if has("metrics.prom") { 0 } else { 1 }), "{limit}: {stderr}");
        assert_eq!(stderr.contains("File too large"), !has("report.html"), "{limit}: {stderr}");
        assert_eq!(site.out().exists(), !site.rows().is_empty(), "{limit}: {stderr}");
        let names = site.out().read_dir().into_iter().flatten().map(|entry| entry.unwrap().file_name());
        assert_eq!(Vec::from_iter(names.filter(|name| name.as_encoded_bytes().starts_with(b"."))), [""; 0]);

        let kept = site.rows();
        run(&site.sweep(&format!("{SMALL} --resume"))).assert(0, "");
        assert!(site.rows().starts_with(&kept) && has("report.html"));
        assert_whole(&site, 6);
    }
}

#[test]
fn a_sweep_that_was_killed_while_it_made_its_files_starts_afresh() {
    for (manifest, code) in [("", 0), ("{\n  \"format\": 1,\n  \"id\": \"20", 0), ("{\"mine\": true}", 2)] {
        let site = Site::new();
        std::fs::create_dir(site.out()).unwrap();
        std::fs::write(site.out().join("run.json"), manifest).unwrap();
        run(&site.sweep(&format!("{SMALL} --resume"))).assert(code, "");
        assert_eq!(std::fs::read_to_string(site.out().join("run.json")).unwrap() == manifest, code == 2);
    }
}

#[test]
fn a_run_that_is_being_written_cannot_be_resumed() {
    let site = Site::new();
    let sweep = site.sweep(&format!("{} --resume", crate::ENDLESS));
    let _first = Process::start(command(&sweep));
    site.wait_for_rows(1);
    run(&sweep).assert(2, "another sweep is writing it");
}

#[test]
fn a_sweep_that_was_killed_while_sending_sends_when_it_is_resumed_and_only_then() {
    for flag in ["--otlp", "--push"] {
        let (site, receiver) = (Site::new(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        let flags = format!("{SMALL} --ranks 2 --resume {flag} http://{}", receiver.local_addr().unwrap());
        let process = site.start(&flags, &[""]).remove(0);
        // What comes while the sweep still measures is turned away.
        let _stalled = receiver.incoming().find(|_| site.out().join("metrics.prom").exists());
        process.signal(SIGKILL);
        process.wait();
        let metrics = std::fs::read(site.out().join("metrics.prom")).unwrap();

        // With the receiver gone, each attempt to send shows as a warning.
        drop(receiver);
        let has_tried = || site.run(&flags, &[""])[0].stderr.contains("To send them later");
        assert_eq!([has_tried(), has_tried()], [true, false], "{flag}");
        assert!(std::fs::read(site.out().join("metrics.prom")).unwrap() == metrics);
    }
}

#[test]
fn a_report_of_the_run_as_it_was_does_not_outlast_resuming() {
    let site = Site::new();
    all_succeed(&site.run(&format!("{SMALL} --ranks 2"), &[""]));
    std::fs::remove_file(site.out().join("metrics.prom")).unwrap();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let flags = format!("{SMALL} --ranks 2 --resume --listen {}", taken.local_addr().unwrap());
    assert!(!site.run(&flags, &[""])[0].status.success());
    assert!(!site.out().join("report.html").exists());
}
