//! Folders of logs, with what else people leave in them.

use std::io::Write;

use super::*;

fn on(first: &str, second: &str) -> String {
    RECENT.replace("7a9e1", first).replace("node2", second)
}

fn folder(files: &[(&str, &[u8])]) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (name, contents) in files {
        let path = dir.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }
    dir
}

/// The run of two healthy logs and these files.
fn beside_logs(files: &[(&str, &[u8])]) -> Run {
    let logs = [on("a", "b"), on("c", "d")];
    let logs = [("pair-1.log", logs[0].as_bytes()), ("pair-2.log", logs[1].as_bytes())];
    Run::open(folder(&[&logs, files].concat()).path()).unwrap()
}

#[test]
fn hosts_make_the_groups_at_any_depth_and_each_file_counts_once() {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(on("c", "d").replace("H100 80GB HBM3", "H200").as_bytes()).unwrap();
    let dead = on("a", "c");
    let dir = folder(&[
        ("1/x.log", on("a", "b").as_bytes()),
        ("1/y/z.log.gz", &gzip.finish().unwrap()),
        ("2/again", on("b", "a").as_bytes()),
        ("2/dead.log", &dead.as_bytes()[..dead.find("#\n#      ").unwrap()]),
        (".snapshot/x.log", on("e", "f").as_bytes()),
    ]);
    std::os::unix::fs::symlink("2", dir.path().join("latest")).unwrap();
    std::os::unix::fs::symlink("..", dir.path().join("2/up")).unwrap();
    let run = Run::open(dir.path()).unwrap();
    let place = |row: &Row| {
        format!("{} {} {} {}", row.cell.split, row.cell.group, row.location.nodes.concat(), row.status)
    };
    assert_eq!(
        Vec::from_iter(run.rows.iter().step_by(4).map(place)),
        ["pairs 0 ab ok", "pairs 1 cd ok", "pairs 0 ab ok", "pairs 2 ac failed"]
    );
    assert!(run.rows.iter().map(|row| row.cell.number).eq(0..13));
    assert!(
        matches!(&run.missing[..], [only] if only.contains("2/dead.log, line 1: all_reduce_perf on a, c failed"))
    );
    assert!(run.warnings[0].contains("4 rows are taken as repeats"), "{:?}", run.warnings);
    let devices = run.info.devices.iter().map(|it| format!("{}{} {}", it.host, it.node, &it.name[7..11]));
    assert_eq!(Vec::from_iter(devices.step_by(2)), ["a0 H100", "b1 H100", "c2 H200", "d3 H200"]);
    assert!(run.owns(&dir.path().join("2/again")) && !run.owns(&dir.path().join("report.html")));
}

#[test]
fn a_dead_test_has_the_type_of_all_others() {
    let doubles =
        RECENT.replace("250     float", "125     double").replace("250000     float", "125000     double");
    let dead = &RECENT[..RECENT.find("#\n#      ").unwrap()];
    let dtype = |text: String| open(&(text + dead)).rows.pop().unwrap().cell.dtype.name();
    assert_eq!([dtype(doubles.clone()), dtype(doubles + RECENT)], ["f64", "f32"]);
}

#[test]
fn other_files_are_named_and_make_up_no_test() {
    let script = b"#!/bin/sh\nmpirun all_reduce_perf || echo Segmentation fault\n";
    for (name, contents) in [
        ("README", RECENT.as_bytes()),
        ("notes.md", RECENT.as_bytes()),
        ("submit", script),
        ("all_reduce_perf", b"\x7fELF\n# nThread %d nGpus %d\n"),
        ("nvidia-smi.log", b"Driver Version: 570.1\n"),
        ("results.csv", b"collective,ranks,bytes,time_us\nallreduce,8,64,1.5\n"),
        ("run.json", b"{\"note\":\n\"a: Test NCCL failure\"}"),
    ] {
        let run = beside_logs(&[(name, contents), ("pair-1.err", b""), ("done", b"")]);
        assert_eq!((run.rows.len(), &run.missing), (8, &vec![]), "{name}");
        let ending = format!("not taken for logs of nccl-tests: {name}");
        assert!(matches!(&run.warnings[..], [only] if only.ends_with(&ending)), "{:?}", run.warnings);
    }
    let run = beside_logs(&[("sweep/run.json", b"{}"), ("sweep/results.csv", b""), ("sweep/out.log", b"")]);
    assert!(run.missing.is_empty() && run.warnings[0].ends_with(": sweep"), "{:?}", run.warnings);
}

#[test]
fn a_file_that_may_hold_a_test_is_missing() {
    for (name, contents, cause) in [
        ("other.log", &b""[..], "it is empty"),
        ("pair-3.log", b"Connection closed by remote host\n", "it is named like the logs"),
        ("job.err", b"srun: error: gpu7: task 1: Killed\n", "failed before its first result: gpu7"),
        ("old.tar.gz", b"\x1f\x8b", "must be unpacked"),
        ("pair-3.log.zst", b"", "must be unpacked"),
        ("pair-3.log.gz", b"\x1f\x8b\x08", "This file is left out"),
        ("cube.txt", RECENT.replace("all_reduce", "hypercube").as_bytes(), "no collective like"),
    ] {
        let run = beside_logs(&[(name, contents)]);
        assert_eq!(run.rows.len(), 8);
        assert!(
            matches!(&run.missing[..], [it] if it.contains(name) && it.contains(cause)),
            "{:?}",
            run.missing
        );
    }
}

#[test]
fn a_folder_without_logs_is_its_table_or_no_run() {
    let table = b"collective,ranks,bytes,time_us\nallreduce,8,64,1.5\n";
    assert_eq!(
        times(&Run::open(folder(&[("results.csv", table), ("job.out", b"Killed\n")]).path()).unwrap()),
        [1.5]
    );
    let refusal = Run::open(folder(&[("notes.txt", b"hello")]).path()).unwrap_err().to_string();
    assert!(refusal.ends_with("and no log of nccl-tests"), "{refusal}");
}
