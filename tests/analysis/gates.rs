//! `compare --fail-above` passes no bad run, and fails no good one.

use std::fs;

use super::{collbench, faults};

fn assert_gate(first: &str, second: &str, code: i32, parts: &[&str]) {
    let text = collbench(&faults(), &format!("compare {first} {second} --fail-above 10")).expect(code);
    // Lists are padded to their widest line.
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    parts.iter().for_each(|part| assert!(words.contains(part), "no `{part}` in\n{text}"));
}

#[test]
fn a_slow_host_is_no_repeat_of_the_others() {
    let parts = [
        "Slower allreduce, group 2 (birch03)",
        "4 MiB to 4 GiB 12 cells +61.0% to +145.3%",
        "FAILED: 12 cells slower",
    ];
    assert_gate("merged-slow-a-before.log", "merged-slow-a.log", 1, &parts);
    let parts = ["FAILED: 7 cells slower by 10% or more."];
    assert_gate("hosts-old-one-bad.csv", "hosts-new-all-slow.csv", 1, &parts);
}

#[test]
fn a_test_that_died_loses_its_cells() {
    let parts =
        ["(fern3, fern4)", "fern4: Test NCCL failure", "FAILED: 14 cells lost; some results are left out."];
    assert_gate("merged-crash-a-before.log", "merged-crash-a.log", 1, &parts);
    let parts = ["gale3: Test NCCL failure", "FAILED: 14 cells lost;"];
    assert_gate("one-crashed-a-1.log", "one-crashed-a-2.log", 1, &parts);
}

#[test]
fn a_dead_log_is_listed_in_the_report_of_the_others() {
    let dir = tempfile::tempdir().unwrap();
    let logs = [1, 2, 3].map(|number| format!("one-crashed-a-{number}.log"));
    for name in &logs {
        fs::copy(faults().join(name), dir.path().join(name)).unwrap();
    }
    collbench(dir.path(), &format!("report {}", logs.join(" "))).expect(0);
    let page = fs::read_to_string(dir.path().join("report.html")).unwrap();
    assert_eq!(page.matches("· 14 cells").count(), 2);
    let problems = page.split("Faults and gaps").nth(1).unwrap().split("</section>").next().unwrap();
    for part in ["failed", "one-crashed-a-2.log: allreduce", "gale3: Test NCCL failure common.cu:1190"] {
        assert!(problems.contains(part), "{problems}");
    }
}

#[test]
fn wrong_results_fail_wherever_they_show() {
    assert_gate("footer-failed-a-before.log", "footer-failed-a.log", 1, &["its footer says FAILED"]);
    let parts = ["in place 4 MiB to 16 MiB 2 cells wrong", "FAILED: 4 cells lost."];
    assert_gate("old-footer-a-before.log", "old-footer-a.log", 1, &parts);
    assert_gate(
        "asterisk-a.log",
        "asterisk-a.log",
        1,
        &["16 MiB 1 cell wrong again", "FAILED: 1 cell went wrong."],
    );
}

#[test]
fn what_cannot_be_judged_fails_by_name() {
    let parts = ["torn-new.csv, line 2: the last line has no line end and may be cut"];
    assert_gate("torn-old.csv", "torn-new.csv", 1, &parts);
    assert_gate("interrupted-run", "interrupted-run", 1, &["only 4 of 10 planned cells ran"]);
    assert_gate("floor-died-a.log", "floor-died-a.log", 1, &["the sizes from 8 GiB to 16 GiB never ran"]);
    assert_gate("merged-crash-a.log", "merged-crash-a-before.log", 1, &["on fern3, fern4 failed"]);
}

#[test]
fn first_rows_that_a_log_lacks_fail_if_the_baseline_has_them() {
    let whole = fs::read_to_string(faults().join("gate-old.log")).unwrap();
    let first_row = whole.lines().find(|line| line.contains(" float ")).unwrap();
    let cut = tempfile::NamedTempFile::new().unwrap();
    fs::write(&cut, whole.replace(&format!("{first_row}\n"), "")).unwrap();
    assert_gate("gate-old.log", cut.path().to_str().unwrap(), 1, &["announced sizes from"]);
    assert_gate("footer-failed-a-before.log", "footer-failed-a-before.log", 0, &["Passed"]);
}

#[test]
fn a_run_that_mends_wrong_results_passes() {
    assert_gate("footer-failed-a.log", "footer-failed-a-before.log", 0, &["Passed"]);
    assert_gate("old-footer-a.log", "old-footer-a-before.log", 0, &["adds 4 cells", "Passed"]);
}

#[test]
fn scattered_losses_are_not_noise() {
    let parts = ["8 KiB 2 cells", "512 KiB 2 cells", "32 MiB 2 cells", "FAILED: 6 cells slower"];
    assert_gate("gate-old.log", "gate-new-3-sizes-55pct.log", 1, &parts);
    let parts =
        ["2 KiB 1 cell +30.0%", "16 KiB 1 cell +30.0%", "128 KiB 1 cell +30.0%", "FAILED: 3 cells slower"];
    assert_gate("scattered-loss-before.csv", "scattered-loss-a.csv", 1, &parts);
    assert_gate("repeat-outlier-before.csv", "repeat-outlier-a.csv", 1, &["1 MiB 1 cell +50.0%"]);
}

#[test]
fn a_slow_first_row_or_a_cut_row_fails_nothing() {
    assert_gate("first-row-a-1.log", "first-row-a-2.log", 0, &["Passed"]);
    assert_gate(
        "first-row-a-1.log",
        "first-row-a-slow.log",
        1,
        &["1 MiB to 1 GiB 22 cells +15.5% to +18.4%", "FAILED: 22 cells slower"],
    );
    assert_gate("cut-row-a-clean.log", "cut-row-a.log", 0, &["Of 14 cells", "changed by +0.0%"]);
}

/// The gate's exit code in both orders, for a log from 8 B up and the same with each time multiplied by `factor`.
fn codes(factor: impl Fn(u64) -> f64) -> [i32; 2] {
    let (dir, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(3));
    for (name, is_changed) in [("old.log", false), ("new.log", true)] {
        let mut text = "# Collective test starting: all_reduce_perf\n\
                        #  Rank 0 Pid 1 on one device 0 [0x18] H100\n#  Rank 1 Pid 1 on one device 1 [0x2a] H100\n\
                        # size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n"
            .to_owned();
        for bytes in (3..32).map(|power| 1u64 << power) {
            let [out, in_place] = [(); 2].map(|()| {
                let usual_us = (30.0 + bytes as f64 / 2e5) * (0.99 + 0.02 * random.f64());
                let time_us = usual_us * if is_changed { factor(bytes) } else { 1.0 };
                format!("{time_us:.2} {0:.2} {0:.2} 0", bytes as f64 / time_us / 1e3)
            });
            text += &format!("{bytes} {} float sum -1 {out} {in_place}\n", bytes / 4);
        }
        fs::write(dir.path().join(name), text + "# Out of bounds values : 0 OK\n").unwrap();
    }
    ["old.log new.log", "new.log old.log"]
        .map(|runs| collbench(dir.path(), &format!("compare {runs} --fail-above 10")).code)
}

#[test]
fn small_sizes_of_healthy_logs_may_differ_by_more_than_the_limit() {
    let healthy = |bytes| match bytes {
        8 => 1.19,
        4096..=32_768 => 1.107,
        1_048_576 => 1.126,
        _ => 1.0,
    };
    assert_eq!(codes(healthy), [0, 0]);
    assert_eq!(codes(|_| 1.08), [0, 0]);
    for (sizes, factor) in [
        (8..=u64::MAX, 1.12),
        (8..=65_536, 1.15),
        (4096..=32_768, 1.2),
        (1 << 20..=1 << 20, 1.3),
        (8..=8, 1.5),
        (1 << 30..=1 << 30, 1.13),
    ] {
        assert_eq!(codes(|bytes| if sizes.contains(&bytes) { factor } else { 1.0 }), [1, 0], "{sizes:?}");
    }
}

#[test]
fn an_empty_log_is_a_test_that_died() {
    let dir = tempfile::tempdir().unwrap();
    fs::copy(faults().join("one-crashed-a-1.log"), dir.path().join("good.log")).unwrap();
    fs::write(dir.path().join("empty.log"), "").unwrap();
    for (command, code) in [
        ("report good.log empty.log", 0),
        ("tune good.log empty.log", 0),
        ("compare good.log empty.log --fail-above 10", 1),
        ("compare empty.log good.log --fail-above 10", 1),
        ("compare empty.log empty.log --fail-above 10", 1),
        ("explain empty.log --min-busbw 1", 1),
        ("tune empty.log", 2),
    ] {
        let outcome = collbench(dir.path(), command);
        assert!(outcome.stderr.contains("empty.log: it is empty"), "{command}: {}", outcome.stderr);
        assert_eq!(outcome.code, code, "{command}: {}", outcome.stderr);
    }
}

#[test]
fn a_first_size_fails_only_if_the_other_placement_or_the_next_size_agrees() {
    let dir = tempfile::tempdir().unwrap();
    let write = |name: &str, slow: &[(u32, &str)], factor: f64| {
        let mut text = "collective,ranks,bytes,placement,time_us\n".to_owned();
        for (shift, placement) in (3..30).flat_map(|shift| [(shift, "out"), (shift, "in")]) {
            let factor = if slow.contains(&(shift, placement)) { factor } else { 1.0 };
            let time_us = factor * (30.0 + f64::from(1 << shift) / 1e5);
            text += &format!("allreduce,8,{},{placement},{time_us:.2}\n", 1 << shift);
        }
        fs::write(dir.path().join(name), text).unwrap();
    };
    write("old.csv", &[], 1.0);
    for (slow, code) in [
        (&[(3, "out")][..], 0),
        (&[(3, "in")], 0),
        (&[(3, "out"), (3, "in")], 1),
        (&[(3, "out"), (4, "out")], 1),
    ] {
        write("new.csv", slow, 3.0);
        collbench(dir.path(), "compare old.csv new.csv --fail-above 10").expect(code);
    }
    // In place comes second, so most of the warming up is over.
    write("new.csv", &[(3, "in")], 5.0);
    collbench(dir.path(), "compare old.csv new.csv --fail-above 10").expect(1);
}
