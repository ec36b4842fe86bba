//! `--split` in one process, whose nodes are virtual.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::stand_in::stand_in_nccl;
use crate::{Row, Sweep, columns, sweep, sweep_with};

const RING: &str = "--algorithms ring --protocols simple --channels 1 --cell-time 1ms";

fn both_engines() -> String {
    format!("--backend cpu --engine native,nccl --nccl-lib {} {RING}", stand_in_nccl(23207))
}

/// The exit code and standard output of another command.
fn after(command: &str, runs: &[&Sweep], flags: &str) -> (i32, String) {
    let mut process = std::process::Command::new(env!("CARGO_BIN_EXE_collbench"));
    process.arg(command).args(runs.iter().map(|run| run.folder())).args(flags.split_whitespace());
    let output = process.output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
}

fn document(command: &str, runs: &[&Sweep]) -> Value {
    serde_json::from_str(&after(command, runs, "--json").1).unwrap()
}

/// The nodes' numbers, since their host's name is this machine's.
fn nodes(row: &Row) -> String {
    row["hosts"].split(' ').map(|name| name.rsplit('/').next().unwrap()).collect()
}

#[test]
fn every_group_of_every_split_has_rows_under_both_engines() {
    let splits = "--split none,node,rail,div:4,mod:2,pairs,rail-pairs --rounds 1";
    let run = sweep(&format!("{} --ranks 6 --virtual-nodes 3 {splits} --sizes 4K --json", both_engines()));
    let rows = run.rows(0);
    assert!(rows.chunks(2).all(|two| columns(two, "engine status") == ["native ok", "nccl ok"]));
    let native = Vec::from_iter(rows.iter().step_by(2).cloned());
    let places = columns(&native, "split group ranks transport").into_iter().zip(&native);
    assert_eq!(
        Vec::from_iter(places.map(|(group, row)| format!("{group} {}", nodes(row)))).join(", "),
        "none 0 6 tcp 012, node 0 2 shm 0, node 1 2 shm 1, node 2 2 shm 2, rail 0 3 tcp 012, rail 1 3 tcp 012, \
         div:4 0 4 tcp 01, div:4 1 2 shm 2, mod:2 0 3 tcp 012, mod:2 1 3 tcp 012, pairs 2 4 tcp 12, \
         rail-pairs 4 2 tcp 12, rail-pairs 5 2 tcp 12"
    );

    // Steps carry the job's ranks.
    let steps = run.table("steps.csv");
    for row in rows.iter().filter(|row| row["split"] == "rail" && row["group"] == "1") {
        let own = steps.iter().filter(|step| step["cell"] == row["cell"]);
        let ranks = BTreeSet::from_iter(own.flat_map(|step| [&step["rank"][..], &step["peer"]]));
        assert_eq!(ranks, ["-1", "1", "3", "5"].into());
    }

    let result: Value = serde_json::from_str(&run.stdout).unwrap();
    let time_us = |row: &&Row| row["time_us"].parse::<f64>().unwrap();
    let slowest =
        native.iter().filter(|row| row["split"] == "node").max_by(|a, b| time_us(a).total_cmp(&time_us(b)));
    let best = result["best"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["split"] == "node" && it["engine"] == "native");
    assert_eq!(Vec::from_iter(best.map(|best| best["cell"].to_string())), [slowest.unwrap()["cell"].clone()]);

    // Splits of one shape are repeats, and `tune` would set aside those that a busy machine slowed.
    let path = run.folder().join("results.csv");
    let mut steady = csv::Writer::from_path(path).unwrap();
    steady.write_record(rows[0].keys()).unwrap();
    for row in &rows {
        let field = |column: &String| if column.ends_with("_us") { "10" } else { &row[column] };
        steady.write_record(rows[0].keys().map(field)).unwrap();
    }
    drop(steady);
    let shapes = document("tune", &[&run])["shapes"].as_array().unwrap().clone();
    let shapes = Vec::from_iter(shapes.iter().map(|shape| json!([shape["ranks"], shape["nodes"]])));
    assert_eq!(json!(shapes), json!([[2, 1], [2, 2], [3, 3], [4, 2], [6, 3]]));
}

#[test]
fn a_wrong_or_hung_group_leaves_the_others_their_rows() {
    for (fault, status) in [("flipped-byte", "wrong"), ("stall --timeout 3s", "timeout")] {
        let run =
            sweep(&format!("--backend cpu {RING} --ranks 6 --split div:2 --sizes 4K --plant-fault {fault}"));
        assert_eq!(columns(&run.rows(1), "status"), ["ok", "ok", status]);
    }
    let flags = format!("{} --ranks 4 --virtual-nodes 4 --split pairs --sizes 4K", both_engines());
    let run = sweep(&format!("{flags} --plant-fault flipped-byte"));
    assert!(run.rows(1).iter().all(|row| (row["status"] == "wrong") == nodes(row).contains('3')));
    let first = &document("explain", &[&run])["suspects"][0];
    assert_eq!((&first["rank"], &first["peer"]), (&json!(3), &Value::Null));
    assert_eq!(first["evidence"], "wrong results, bad with each of 3 partners, under NCCL");
    assert!(run.stdout.contains("/3: wrong results, bad with each of 3 partners"), "{}", run.stdout);
}

#[test]
fn a_crash_of_nccl_takes_only_its_own_groups_worker() {
    let flags = format!("--backend cpu --engine nccl --nccl-lib {} {RING}", stand_in_nccl(23207));
    let run = sweep(&format!("{flags} --ranks 4 --split mod:2 --sizes 4K,8K --plant-fault crash"));
    assert_eq!(columns(&run.rows(1), "group status"), ["0 ok", "1 failed", "0 ok", "1 failed"]);
}

#[test]
fn a_floor_becomes_the_exit_code() {
    let flags =
        format!("--backend cpu {RING} --ranks 4 --virtual-nodes 2 --split node,rail --sizes 4K --trace off");
    let run = sweep(&format!("{flags} --min-busbw 1e-9,rail=1000"));
    assert_eq!(columns(&run.rows(1), "status"), ["ok"; 4]);
    let below = Vec::from_iter(run.stderr.lines().filter(|line| line.ends_with("below 1000")));
    assert!(below.len() == 2 && below.iter().all(|line| line.contains("split rail")), "{}", run.stderr);
    let codes = ["1e-9", "node=1000", "pairs=1"]
        .map(|floor| after("explain", &[&run], &format!("--min-busbw {floor}")).0);
    assert_eq!(codes, [0, 1, 2]);
}

#[test]
fn the_acceptance_test_runs_and_a_search_follows_its_split() {
    let config = concat!(env!("CARGO_MANIFEST_DIR"), "/configs/acceptance.toml");
    let small = "--backend cpu --ranks 4 --virtual-nodes 2 --sizes 4K --cell-time 1ms";
    let rows = sweep(&format!("--config {config} {small}")).rows(0);
    assert_eq!(columns(&rows, "split").join(" "), "node node pairs rail-pairs rail-pairs rail rail");

    let nccl = format!("--backend cpu --engine nccl --nccl-lib {} --cell-time 1ms", stand_in_nccl(23207));
    let grid =
        "--ranks 4 --split div:2 --sizes 2K --algorithms ring --protocols simple --channels 1 --trace off";
    let run = sweep_with(&format!("{nccl} {grid} --tune --json"), &[("STAND_IN_SLOW_RING_LL", "1")]);
    assert_eq!(
        BTreeSet::from_iter(columns(&run.rows(0), "group ranks")),
        ["0 2".into(), "1 2".into()].into()
    );
    let advice: Value = serde_json::from_str(&run.stdout).unwrap();
    let rule = &advice["rules"][0];
    assert_eq!(json!([rule["ranks"], rule["protocol"]]), json!([2, "simple"]), "{advice}");
    let gain = ["low", "speedup", "high"].map(|key| rule["confirmed"][key].as_f64().unwrap());
    assert!(gain[0] > 1.0 && gain.is_sorted(), "{advice}");
}

#[test]
fn splits_that_cannot_be_are_refused() {
    for (flags, message) in [
        ("--split pairs", "--split pairs: it needs two nodes or more"),
        ("--split node --rounds 2", "--rounds: it needs --split pairs"),
        ("--split div:2 --collectives reduce --roots 3", "--split div:2: --roots: 3 is outside 0 to 1"),
        (
            "--split rail --virtual-nodes 2 --transport shm",
            "--split rail: --transport shm: no two ranks share a node",
        ),
        ("--split node,rail --tune", "it takes one --split"),
        ("--split div:3 --tune", "with groups of one shape"),
        ("--min-busbw 37,5", "Decimals take a point"),
    ] {
        let run = sweep(&format!("--backend cpu --ranks 4 --sizes 4K {flags}"));
        assert!(run.code == 2 && run.stderr.contains(message), "{flags}: {}", run.stderr);
        assert!(!run.folder().exists());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_groups_that_share_it_neither_deadlock_nor_go_wrong() {
    let cells = "--sizes 4K,4M --algorithms auto,ring --channels 4,16 --launch eager,graph --cell-time 1ms";
    let rows = sweep(&format!(
        "--backend cuda --engine native --ranks 8 --virtual-nodes 4 --split node,rail,pairs {cells}"
    ))
    .rows(0);
    assert!(rows.iter().all(|row| row["status"] == "ok"));
}
