//! `explain --min-busbw` on runs that invite a wrong verdict.

use std::fs;

use serde_json::Value;

use super::{collbench, faults, log};

/// Why the gate fails, as standard error lists it.
fn reasons(dir: &std::path::Path, run: &str, floor: &str) -> Vec<String> {
    let outcome = collbench(dir, &format!("explain {run} --min-busbw {floor} --json"));
    let listed = outcome.stderr.split_once("--min-busbw is not met:\n").map_or("", |(_, list)| list);
    let reasons = Vec::from_iter(listed.lines().map(|line| line.trim().to_owned()));
    let document: Value = serde_json::from_str(&outcome.expect(i32::from(!reasons.is_empty()))).unwrap();
    assert_eq!(document["below_floor"].as_array().unwrap().len(), reasons.len());
    reasons
}

#[test]
fn slow_crashed_cut_and_wrong_tests_fail_by_name() {
    let cases: [(&str, &str, &[&str]); 12] = [
        ("merged-slow-a.log", "400", &["(birch03): at most 188.3"]),
        (
            "merged-crash-a.log",
            "150",
            &[
                "on fern3, fern4 failed before its first result",
                "(fern3, fern4): no cell has a time",
                "failed: allreduce, f32, sum, at 1 MiB, out of place, on fern3, fern4",
            ],
        ),
        ("floor-wrong-a.log", "150", &["at 4 MiB, out of place, on", "at 4 MiB, in place, on"]),
        (
            "floor-died-a.log",
            "300",
            &[
                "the sizes from 8 GiB to 16 GiB never ran",
                "at 4 GiB, out of place, on vale1, vale2: vale2: Test NCCL",
            ],
        ),
        (
            "wrong-at-1g.log",
            "50",
            &[
                "wrong: allreduce, f32, sum, at 1 GiB, out of place, on gpu00, gpu01, with 4096 wrong elements",
                "wrong: allreduce, f32, sum, at 1 GiB, in place, on gpu00, gpu01, with 4096 wrong elements",
            ],
        ),
        ("asterisk-a.log", "1", &["at 16 MiB, out of place"]),
        ("footer-failed-a.log", "1", &["FAILED"]),
        (
            "footer-failed-a-before.log",
            "1@4M",
            &["on yew1 announced sizes from 1 MiB, and its rows start at 1 GiB", "4 MiB"],
        ),
        ("old-footer-a.log", "1", &["4 MiB, out of", "4 MiB, in", "16 MiB, out of", "16 MiB, in"]),
        ("nodes-all-wrong.csv", "100", &["on gpu00", "on gpu01", "on gpu02", "on gpu03"]),
        ("interrupted-run", "0.3", &["only 4 of 10 planned cells ran, and none of --split pairs"]),
        ("interrupted-run", "pairs=0.3", &["only 4 of 10", "no cell ran under --split pairs"]),
    ];
    for (run, floor, expected) in cases {
        let found = reasons(&faults(), run, floor);
        let agrees = found.iter().zip(expected).all(|(line, words)| line.contains(words));
        assert!(agrees && found.len() == expected.len(), "{run}: {found:#?}");
    }
}

#[test]
fn good_runs_pass() {
    for (run, floor) in [
        ("merged-slow-a-before.log", "400"),
        ("merged-slow-a.log", "188"),
        ("merged-crash-a-before.log", "150"),
        ("footer-failed-a-before.log", "1"),
        ("no-ranks-a.log", "300"),
        ("old-footer-a-before.log", "1"),
        ("cut-row-a.log", "1"),
        ("short-node-a.csv", "node=200,pairs=180"),
        ("run-h100", "1"),
    ] {
        assert_eq!(reasons(&faults(), run, floor), [""; 0], "{run}");
    }
}

#[test]
fn the_text_names_wrong_cells_without_a_floor_too() {
    let text = collbench(&faults(), "explain floor-wrong-a.log").expect(0);
    let lines = Vec::from_iter(text.split_once("2 cells went wrong:\n").unwrap().1.lines());
    assert!(lines[0].contains("4 MiB, out of place") && lines[0].contains("2048 wrong elements"), "{text}");
    assert!(lines[1].contains("4 MiB, in place") && lines[1].contains("1536 wrong elements"), "{text}");
}

#[test]
fn a_good_test_does_not_hide_a_slow_one_on_the_same_hosts() {
    let dir = tempfile::tempdir().unwrap();
    let [good, slow] =
        [4e4, 1e4].map(|bytes_per_us| log("2.27.5", |bytes| 20.0 + bytes as f64 / bytes_per_us));
    for (tests, failures) in [([&good, &good], 0), ([&good, &slow], 1), ([&slow, &good], 1)] {
        fs::write(dir.path().join("both.log"), tests.map(String::as_str).concat()).unwrap();
        assert_eq!(reasons(dir.path(), "both.log", "30").len(), failures);
    }
}

#[test]
fn a_node_whose_rows_are_absent_or_skipped_fails() {
    let dir = tempfile::tempdir().unwrap();
    let table = fs::read_to_string(faults().join("nodes-one-collective.csv")).unwrap();
    let slow = table.lines().find(|line| line.contains("42594.2")).unwrap();
    for (instead, reason) in [
        (String::new(), "alltoall ran on most nodes, but not on gpu03"),
        (
            slow.replace("ok,42594.2", "skipped,") + "\n",
            "nccl alltoall, split node, group 3 (gpu03): no cell has a time, so nothing reached 100 GB/s",
        ),
    ] {
        fs::write(dir.path().join("rows.csv"), table.replace(&format!("{slow}\n"), &instead)).unwrap();
        assert_eq!(reasons(dir.path(), "rows.csv", "100"), [reason]);
    }
}

#[test]
fn a_logs_only_test_of_its_size_takes_the_floor_of_that_split() {
    let dir = tempfile::tempdir().unwrap();
    let [node, pair] =
        [4e4, 1e4].map(|bytes_per_us| log("2.27.5", |bytes| 20.0 + bytes as f64 / bytes_per_us));
    fs::write(dir.path().join("both.log"), node.replace("two device  0", "one device  1") + &pair).unwrap();
    assert_eq!(reasons(dir.path(), "both.log", "node=30,pairs=9"), [""; 0]);
    for (floors, hosts) in [("node=30,pairs=11", "(one, two)"), ("node=41,pairs=9", "(one)")] {
        let found = reasons(dir.path(), "both.log", floors);
        assert!(found.len() == 1 && found[0].contains(hosts), "{found:?}");
    }
}

#[test]
fn a_collapse_at_one_size_fails_if_both_placements_show_it() {
    let dir = tempfile::tempdir().unwrap();
    for (slow, expected) in [(&["out"][..], 0), (&["out", "in"], 1)] {
        let mut text = "collective,ranks,bytes,placement,time_us\n".to_owned();
        for (shift, placement) in (20..33).flat_map(|shift| [(shift, "out"), (shift, "in")]) {
            let (bytes, factor) =
                (1u64 << shift, if shift == 30 && slow.contains(&placement) { 10.0 } else { 1.0 });
            text += &format!("allreduce,2,{bytes},{placement},{:.2}\n", factor * (30.0 + bytes as f64 / 4e5));
        }
        fs::write(dir.path().join("run.csv"), text).unwrap();
        let reasons = reasons(dir.path(), "run.csv", "330");
        assert_eq!(reasons.len(), expected, "{reasons:?}");
        assert!(reasons.iter().all(|reason| reason.contains("ranks, at 1 GiB: at most 39.5")), "{reasons:?}");
    }
}

#[test]
fn a_log_that_shows_neither_its_end_nor_where_that_should_be_fails() {
    let (dir, whole) = (tempfile::tempdir().unwrap(), log("2.27.3", |bytes| 20.0 + bytes as f64 / 1e5));
    fs::write(dir.path().join("whole.log"), &whole).unwrap();
    fs::write(dir.path().join("cut.log"), whole.split("# Out of bounds").next().unwrap()).unwrap();
    assert!(reasons(dir.path(), "whole.log", "50").is_empty());
    assert!(
        matches!(&reasons(dir.path(), "cut.log", "50")[..], [only] if only.contains("may have ended early"))
    );
}
