//! CSV, Markdown and JUnit XML from `explain` and `compare`, and their ranges of sizes.

use std::collections::HashMap;
use std::fs;
use std::process::Command;

use tempfile::TempDir;

use super::verdict::node_log;
use super::{Outcome, collbench, log, two_logs};

/// A host's name that is markup in each of the formats.
const PLANTED: &str = "=a|b<c>&*d*,\"e\"";

/// A folder with `nodes.log`, in which the node with that name is slow.
fn planted() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let nodes = [("one", 480.0), ("two", 480.0), ("three", 480.0), (PLANTED, 200.0)];
    fs::write(dir.path().join("nodes.log"), nodes.map(|(host, gb_s)| node_log(host, gb_s)).concat()).unwrap();
    dir
}

fn rows(text: &str) -> Vec<HashMap<String, String>> {
    csv::Reader::from_reader(text.as_bytes()).deserialize().map(Result::unwrap).collect()
}

fn values<const N: usize>(row: &HashMap<String, String>, columns: [&str; N]) -> String {
    columns.map(|column| row[column].as_str()).join(" ")
}

#[test]
fn explains_csv_has_each_cell_of_the_range_and_no_formula() {
    let rows = rows(&collbench(planted().path(), "explain nodes.log --format csv --sizes 4G..").expect(0));
    assert_eq!(rows.len(), 4 * 2 * 2);
    let columns = ["hosts", "bytes", "root", "busbw_gb_s", "expected_gb_s", "link_bytes"];
    assert_eq!(values(&rows[3], columns), "one 8589934592 -1 479.694 484.000 9663676416");
    assert_eq!(values(&rows[12], columns), format!("'{PLANTED} 4294967296 -1 199.894  "));
}

#[test]
fn compares_csv_has_both_times_of_each_cell() {
    let dir = two_logs();
    let text = collbench(dir.path(), "compare old.log new.log --format csv --sizes 4M..8M --fail-above 10")
        .expect(1);
    let columns = ["bytes", "first_us", "second_us", "result"];
    let lines = Vec::from_iter(rows(&text).iter().map(|row| values(row, columns)));
    assert_eq!(lines, ["4194304 124.860 156.070 slower", "8388608 229.720 229.720 same"].repeat(2));
}

#[test]
fn markdown_keeps_names_as_text() {
    let text = collbench(planted().path(), "explain nodes.log --format markdown").expect(0);
    let name = r#"=a\|b\<c\>\&\*d\*,"e""#;
    assert!(text.starts_with(&format!("**Not healthy: {name} is at fault; ")), "{text}");
    assert!(text.contains(&format!("\n| {name} | 42% of the median among its own ranks |\n")), "{text}");
    assert!(
        text.contains(
            "| allreduce | 8 x H100 on 1 node | 4, from 199.9 to 479.7 | 8 GiB | 479.69 | 484.00 | low in 1 of 4 groups |"
        )
    );

    let text = collbench(two_logs().path(), "compare old.log new.log --format md --fail-above 10").expect(1);
    assert!(text.starts_with("**FAILED: 6 cells slower by 10% or more.**\n\n### Slower\n"), "{text}");
    assert!(text.contains("\n| allreduce | 1 MiB to 4 MiB | 6 cells | +25.0% | "), "{text}");
}

#[test]
fn junit_has_failures_only_where_the_gate_has() {
    let dir = two_logs();
    for (flags, code, failures) in
        [("10", 1, 2), ("30", 0, 0), ("10 --sizes 8M..", 0, 0), ("10 --sizes 2M", 1, 2)]
    {
        let text =
            collbench(dir.path(), &format!("compare old.log new.log --format junit --fail-above {flags}"));
        let report = quick_junit::Report::deserialize_from_str(&text.expect(code)).unwrap();
        assert!(report.failures == failures && report.tests >= 2, "{flags}: {report:?}");
    }
    for flags in ["--sizes 1G..", "--sizes 3M", "--sizes 2M..1M", "--format csv --json"] {
        collbench(dir.path(), &format!("compare old.log new.log --fail-above 10 {flags}")).expect(2);
    }
}

#[test]
fn a_regression_is_one_range_and_ranges_are_in_order_of_size() {
    let dir = two_logs();
    let time_us = |bytes| if bytes == 4096 { 30.0 } else { 20.0 + bytes as f64 / 2e4 };
    fs::write(dir.path().join("new.log"), log("2.30.7", time_us)).unwrap();
    let text = collbench(dir.path(), "compare old.log new.log").expect(0);
    let lines =
        Vec::from_iter(text.split_once("Slower\n").unwrap().1.lines().take_while(|line| !line.is_empty()));
    let [small, large] = lines[..] else { panic!("{text}") };
    assert!(small.contains(" 4 KiB ") && small.contains("+49.3%"), "{text}");
    assert!(large.contains(" KiB to 128 MiB ") && large.contains("% to +9"), "{text}");
}

#[test]
#[ignore = "needs junitparser for Python"]
fn real_junit_parser_reads_names_and_outcomes() {
    const SCRIPT: &str = "import junitparser\n\
        for suite in junitparser.JUnitXml.fromfile('out.xml'):\n  \
          for case in suite: print(case.name, [type(it).__name__ for it in case.result])";
    let dir = planted();
    let xml = collbench(dir.path(), "explain nodes.log --format junit --min-busbw 100").expect(0);
    fs::write(dir.path().join("out.xml"), xml).unwrap();
    let seen = Outcome::of(Command::new("python3").args(["-c", SCRIPT]).current_dir(dir.path())).expect(0);
    let expected = format!(
        "allreduce, 8 x H100 on 1 node ['Failure']\nverdict ['Failure']\n{PLANTED} ['Failure']\n--min-busbw []\n"
    );
    assert_eq!(seen, expected);
}
