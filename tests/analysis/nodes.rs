//! `explain` on clusters that invite a wrong all-clear or a wrong suspect.

use std::fs;

use serde_json::{Value, json};

use super::{collbench, faults};

fn text(run: &str) -> String {
    collbench(&faults(), &format!("explain {run}")).expect(0)
}

/// Each suspect's kind, name and evidence.
fn suspects(run: &str) -> Vec<String> {
    let document: Value = serde_json::from_str(&text(&format!("{run} --json"))).unwrap();
    let line = |it: &Value| ["kind", "name", "evidence"].map(|key| it[key].as_str().unwrap()).join(" | ");
    document["suspects"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn bad_hosts_are_listed_and_only_a_whole_list_exits_with_0() {
    for (run, code, hosts, cause) in [
        ("nodes-one-collective.csv", 0, "gpu03\n", ""),
        ("short-node-a.csv", 0, "gpu3\n", ""),
        ("merged-slow-a.log", 0, "birch03\n", ""),
        ("merged-slow-a-before.log", 0, "\n", ""),
        (
            "nodes-3-of-8.csv",
            1,
            "gpu00,gpu01,gpu02\n",
            "gpu06 under `--split pairs`: only in groups that were bad",
        ),
        ("nodes-all-wrong.csv", 1, "", "every node: wrong results in allreduce at 1 GiB"),
        ("slow-round-a.csv", 1, "", "the whole round was slow"),
        ("interrupted-run", 1, "", "only 4 of 10 planned cells ran, and none of --split pairs"),
        ("merged-crash-a.log", 1, "", "fern3 and fern4: failures"),
        ("gate-old.log", 2, "", "no groups to compare"),
    ] {
        let outcome = collbench(&faults(), &format!("explain {run} --bad-hosts"));
        assert_eq!((outcome.code, &outcome.stdout[..]), (code, hosts), "{run}: {}", outcome.stderr);
        assert!(outcome.stderr.contains(cause), "{run}: {}", outcome.stderr);
        let is_cleared = text(run).contains("stands out");
        assert_eq!(is_cleared, hosts == "\n", "{run}");
    }
}

#[test]
fn each_finding_says_what_was_slow_or_wrong() {
    assert_eq!(
        suspects("nodes-one-collective.csv"),
        ["node | gpu03 | 10% of the median in alltoall among its own ranks"]
    );
    assert_eq!(
        suspects("short-node-a.csv"),
        [
            "node | gpu3 | 50% of the median, slow with each of 3 partners; 49% of the median among its own ranks; \
          it has 7 ranks, and most nodes have 8"
        ]
    );
    assert_eq!(
        suspects("nodes-all-wrong.csv"),
        ["shared | every node | wrong results in allreduce at 1 GiB, on gpu00, gpu01, gpu02, gpu03. \
          Suspect what they share, such as a setting or a driver"]
    );
    let [round] = &suspects("slow-round-a.csv")[..] else { panic!("{}", text("slow-round-a.csv")) };
    assert!(
        round.starts_with("round | round 1 of --split pairs | the whole round was slow, with 50%"),
        "{round}"
    );
}

#[test]
fn the_report_gives_no_all_clear_to_an_interrupted_run() {
    let dir = tempfile::tempdir().unwrap();
    collbench(dir.path(), &format!("report {}", faults().join("interrupted-run").display())).expect(0);
    let page = fs::read_to_string(dir.path().join("report.html")).unwrap();
    assert!(
        page.contains("cannot tell whether its nodes are healthy") && !page.contains("link stands out in")
    );
}

#[test]
fn a_sweep_of_over_12000_rows_names_its_bad_node_on_its_page() {
    let dir = tempfile::tempdir().unwrap();
    let groups = "--backend cpu --ranks 8 --virtual-nodes 4 --split node --plant-fault flipped-byte";
    let cells =
        "--sizes 8..24008:+8 --algorithms ring --protocols simple --channels 1 --cell-time 1us --batch 1";
    let printed =
        collbench(dir.path(), &format!("sweep {groups} {cells} --trace off --json --out run")).expect(1);
    let first = &serde_json::from_str::<Value>(&printed).unwrap()["suspects"][0];
    assert_eq!(json!([first["kind"], first["rank"]]), json!(["node", 6]));
    assert_eq!(fs::read_to_string(dir.path().join("run/results.csv")).unwrap().lines().count(), 12_005);
    let page = fs::read_to_string(dir.path().join("run/report.html")).unwrap();
    assert!(
        page.contains("/3</td><td>wrong results among its own ranks") && page.contains("sbatch --exclude=")
    );
}

#[test]
fn a_run_that_compares_groups_lists_its_sizes_on_request() {
    let (short, long) = (text("pairs-a"), text("pairs-a --sizes 0.."));
    assert!(short.contains("add `--sizes 0..`") && !short.contains("time (us)"), "{short}");
    assert!(long.contains("time (us)") && long.lines().next() == short.lines().next(), "{long}");
    assert!(text("gate-old.log").contains("time (us)"));
}

#[test]
fn a_dead_test_is_named_under_the_verdict_or_else_in_a_warning() {
    const DEATH: &str = "on fern3, fern4 failed before its first result";
    let times_named = |flags: &str| {
        let outcome = collbench(&faults(), &format!("explain merged-crash-a.log {flags}"));
        [outcome.stdout, outcome.stderr].map(|text| text.matches(DEATH).count())
    };
    assert_eq!(["", "--bad-hosts", "--format csv"].map(times_named), [[1, 0], [0, 1], [0, 1]]);
}
