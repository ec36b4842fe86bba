//! Tests against the programs that users have. `.ci/run` installs them, and runs every test named `real_…`.

use std::fs::File;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::peers::{Prometheus, Pushgateway, Running, eventually, free_address, get, script};
use crate::stand_in::stand_in_nccl;
use crate::sweep::{Folder, SMALL, expect};

pub const PHASES: [(&str, &[&str]); 2] = [
    ("kernel", &["recv_wait", "send_wait", "move"]),
    ("proxy", &["send_gpu_wait", "send_peer_wait", "send_wire", "recv_wait", "recv_flush", "recv_gpu_wait"]),
];

pub const DASHBOARDS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/dashboards/json");

/// What each panel would show. The arguments are dashboards' files, and variables as `NAME=VALUE`.
pub fn panels(prometheus: &Prometheus, arguments: impl IntoIterator<Item = String>) -> Value {
    let mut check = script("node", "grafana_check.js");
    check.arg(format!("http://{}", prometheus.address)).args(arguments);
    serde_json::from_str(&expect(0, &mut check).0).unwrap()
}

fn assert_close(found: f64, expected: f64) {
    assert!((found - expected).abs() <= expected * 1e-6, "{found} is not {expected}");
}

/// Prometheus has the numbers of the run's folder.
pub fn assert_scraped(prometheus: &Prometheus, folder: &Folder) {
    let run = format!("run=\"{}\"", folder.id());
    prometheus.value(&format!("collbench_running{{{run}}} == 0"));
    for (source, phases) in PHASES {
        for phase in phases {
            let sum = |metric: &str, more: &str| {
                prometheus.value(&format!("sum(collbench_{metric}{{{run}, phase=\"{phase}\", {more}}})"))
            };
            let (steps, seconds) =
                (folder.sum("steps", source, phase), folder.sum("total_ns", source, phase) as f64 / 1e9);
            assert_eq!(sum(&format!("{source}_step_seconds_bucket"), "le=\"+Inf\""), steps as f64);
            assert_close(sum(&format!("{source}_step_seconds_sum"), ""), seconds);
            assert_close(sum("rank_step_seconds_total", &format!("source=\"{source}\"")), seconds);
        }
    }
    for row in folder.table("results.csv") {
        let axes =
            ["algorithm", "protocol", "channels", "bytes"].map(|axis| format!("{axis}=\"{}\"", row[axis]));
        let value = |metric| prometheus.value(&format!("collbench_{metric}{{{run}, {}}}", axes.join(", ")));
        assert_close(value("operation_seconds") * 1e6, row["time_us"].parse().unwrap());
        assert_close(value("bus_bandwidth_bytes_per_second") / 1e9, row["busbw_gb_s"].parse().unwrap());
    }
}

#[test]
#[ignore = "needs Prometheus"]
fn real_prometheus_scrapes_a_live_sweep() {
    let (folder, address) = (Folder::new(), free_address());
    let prometheus = Prometheus::scraping(&[&address]);
    let mut sweep = folder.sweep(&format!("{SMALL} --listen {address} --linger 10m"));
    let _sweep = Running::start(sweep.stdout(Stdio::null()));
    assert_eq!(prometheus.value("collbench_cells_planned"), 16.0);
    assert_scraped(&prometheus, &folder);
}

#[test]
#[ignore = "needs Prometheus and its Pushgateway"]
fn real_pushgateway_keeps_runs_apart() {
    let gateway = Pushgateway::start();
    let (prometheus, push) =
        (Prometheus::scraping(&[&gateway.address]), format!("--push http://{}", gateway.address));
    let (first, second) = (Folder::swept(&format!("{SMALL} {push} --label job=7")), Folder::swept(SMALL));
    expect(0, &mut second.export(&push));
    assert_scraped(&prometheus, &first);
    assert_scraped(&prometheus, &second);
    assert_eq!(prometheus.value("collbench_run_info{label_job=\"7\"}"), 1.0);
}

#[test]
#[ignore = "needs Prometheus's Pushgateway"]
fn real_pushgateway_lists_runs_as_expected_and_deletes_only_the_one_asked_for() {
    let gateway = Pushgateway::start();
    let push = format!("--push http://{}", gateway.address);
    let runs = [(); 2].map(|()| Folder::swept(&format!("--sizes 4K --algorithms ring --channels 1 {push}")));
    let is_held = |run: &Folder| {
        let line = format!("\npush_time_seconds{{instance=\"\",job=\"collbench\",run=\"{}\"}} ", run.id());
        get(&gateway.address, "/metrics").unwrap().contains(&line)
    };
    assert_eq!(runs.each_ref().map(is_held), [true, true]);
    let (result, _) = expect(0, &mut runs[0].export(&format!("{push} --delete --json")));
    assert_eq!(
        result.parse::<Value>().unwrap(),
        json!({"deleted": true, "failures": [], "run": runs[0].id()})
    );
    eventually("the deletion", || (!is_held(&runs[0])).then_some(()));
    assert!(is_held(&runs[1]));
}

#[test]
#[ignore = "needs promtool"]
fn real_promtool_accepts_the_metrics() {
    let folder = Folder::swept(&format!("{SMALL} --label fabric-kind=\"ib\\"));
    let metrics = File::open(folder.file("metrics.prom")).unwrap();
    let label = r#"fabric_kind="\"ib\\""#;
    assert_eq!(std::fs::read_to_string(folder.file("metrics.prom")).unwrap().matches(label).count(), 1);
    expect(0, Command::new("promtool").args(["check", "metrics"]).stdin(metrics));
}

#[test]
#[ignore = "needs Perfetto's trace processor"]
fn real_perfetto_loads_a_trace_with_nothing_dropped() {
    let folder = Folder::swept(&SMALL.replace("64K", "1M"));
    expect(0, &mut folder.export("--perfetto trace.json"));
    let arrows = std::fs::read_to_string(folder.file("trace.json")).unwrap().matches(r#""ph":"f""#).count();
    let queries = [
        "select name from stats where value > 0 and (severity != 'info' or name glob 'flow*')",
        "select count(*) as n from slice where name glob '*.step' and depth = 0 group by name order by name",
        "select sum(dur) as ns from slice where name = 'move' and depth = 1",
        "select count(*) as n from flow",
        "select count(*) as n from process where name glob 'rank *'",
    ];
    let (tables, _) =
        expect(0, script("python3", "perfetto_query.py").arg(folder.file("trace.json")).args(queries));
    let ((kernel, proxy), moving_ns) = (folder.steps(), folder.sum("total_ns", "kernel", "move"));
    assert!(arrows as u64 > proxy / 2);
    assert_eq!(
        serde_json::from_str::<Value>(&tables).unwrap(),
        json!([[], [[kernel], [proxy]], [[moving_ns]], [[arrows]], [[4]]])
    );
}

#[test]
#[ignore = "needs Prometheus and Grafana's packages for Node.js"]
fn real_prometheus_and_grafana_fill_every_panel() {
    let flags = "--sizes 512,4K,64K --algorithms auto,ring --protocols ll,simple --channels 1,2";
    let (runs, addresses) = ([Folder::new(), Folder::new()], [free_address(), free_address()]);
    let prometheus = Prometheus::scraping(&[&addresses[0], &addresses[1]]);
    let _sweeps = [0, 1].map(|turn| {
        let mut sweep = runs[turn].sweep(&format!("{flags} --listen {} --linger 10m", addresses[turn]));
        let sweep = Running::start(sweep.stdout(Stdio::null()));
        prometheus.value(&format!("count(collbench_running == 0) > {turn}"));
        sweep
    });
    let files = std::fs::read_dir(DASHBOARDS).unwrap().map(|file| file.unwrap().path().display().to_string());
    // The pairs and the live jobs have tests of their own.
    let shown = panels(
        &prometheus,
        files.filter(|file| !file.ends_with("nodes.json") && !file.ends_with("live.json")),
    );

    assert_eq!(shown["collbench-sweep/Progress"]["Value"], json!([1]));
    assert_eq!(shown["collbench-sweep/Latency by size"]["bytes\\series"], json!([512, 4096, 65536]));
    assert_eq!(shown["collbench-steps/Waiting for data"]["rank\\peer"], json!(["0", "1", "2", "3"]));
    // The check picks the run with the lowest id.
    let rows = runs.iter().min_by_key(|run| run.id()).unwrap().table("results.csv");
    let cells = &shown["collbench-sweep/Cells"];
    assert_eq!(cells["links"].as_array().unwrap().len(), rows.len());
    for (cell, link) in cells["cell"].as_array().unwrap().iter().zip(cells["links"].as_array().unwrap()) {
        let id = &rows.iter().find(|row| *cell == row["cell"]).unwrap()["trace_id"];
        assert!(
            link.as_str().unwrap().starts_with(&format!("/d/collbench-trace?var-trace_id={id}&")),
            "{link}"
        );
    }
    let time = |row: &&std::collections::BTreeMap<String, String>| row["time_us"].parse::<f64>().unwrap();
    for (position, bytes) in ["512", "4096", "65536"].into_iter().enumerate() {
        let candidates = || rows.iter().filter(|row| row["bytes"] == bytes);
        let best_us = candidates().map(|row| time(&row)).fold(f64::MAX, f64::min);
        let default =
            candidates().find(|row| row["algorithm"] == "auto" && row["channels"] == "auto").unwrap();
        let number = |panel: &str, field: &str| shown[panel][field][position].as_f64().unwrap();
        assert_close(number("collbench-tuning/Best choice by size", "Value") * 1e6, best_us);
        assert_close(number("collbench-tuning/Loss of the default", "auto") + 1.0, time(&default) / best_us);
    }
}

#[test]
#[ignore = "needs Prometheus, its Pushgateway and Grafana's packages for Node.js"]
fn real_history_tells_nccl_versions_apart_and_compares_them() {
    let gateway = Pushgateway::start();
    let prometheus = Prometheus::scraping(&[&gateway.address]);
    let [old, new] = [22703, 23207].map(|version| {
        let nccl = format!("--engine nccl --nccl-lib {} --label fabric=ib", stand_in_nccl(version));
        let cells = "--sizes 4K,64K --algorithms auto,ring --protocols simple --channels 1";
        Folder::swept(&format!("{nccl} {cells} --push http://{}", gateway.address))
    });
    prometheus.value("count(collbench_running) == 2");
    let files = ["history", "sweep", "tuning"].map(|name| format!("{DASHBOARDS}/{name}.json"));
    let variables = ["label=fabric".into(), format!("run={}", new.id()), format!("baseline={}", old.id())];
    let shown = panels(&prometheus, files.into_iter().chain(variables));

    let ring_us = |run: &Folder| {
        let mut rows = run.table("results.csv").into_iter();
        rows.find(|row| row["algorithm"] == "ring").unwrap()["time_us"].parse::<f64>().unwrap()
    };
    let curves = shown["collbench-history/Best latency over time"].as_object().unwrap();
    assert_eq!(
        Vec::from_iter(std::collections::BTreeSet::from_iter(curves.keys())),
        ["ib 2.27.3", "ib 2.32.7", "started\\series"]
    );
    let change = shown["collbench-history/Run against baseline, cell by cell"]["ring simple 1"][0].as_f64();
    assert_close(change.unwrap() + 1.0, ring_us(&new) / ring_us(&old));
    let latency = shown["collbench-sweep/Latency by size"]["ring simple 1 2.32.7"][0].as_f64();
    assert_close(latency.unwrap() * 1e6, ring_us(&new));
}

#[test]
#[ignore = "needs Prometheus, its Pushgateway and Grafana's packages for Node.js"]
fn real_dashboards_tell_swept_variables_apart() {
    let gateway = Pushgateway::start();
    let prometheus = Prometheus::scraping(&[&gateway.address]);
    let nccl = format!("--engine nccl --nccl-lib {} --env NCCL_FAST=default,1", stand_in_nccl(23207));
    let cells = "--sizes 4K --algorithms auto,ring --protocols simple --channels auto,1 --batch 1";
    let run = Folder::new();
    let mut sweep = run.sweep(&format!("{nccl} {cells} --push http://{}", gateway.address));
    expect(0, sweep.env("STAND_IN_SLOW_UNLESS", "NCCL_FAST"));
    prometheus.value("collbench_running");
    let shown = panels(&prometheus, ["sweep", "tuning"].map(|name| format!("{DASHBOARDS}/{name}.json")));

    let rows = run.table("results.csv");
    for (env, curve) in [("", "ring simple 1 2.32.7"), ("NCCL_FAST=1", "ring simple 1 2.32.7 NCCL_FAST=1")] {
        let mut rings = rows.iter().filter(|row| row["algorithm"] == "ring" && row["channels"] == "1");
        let time_us = rings.find(|row| row["env"] == env).unwrap()["time_us"].parse().unwrap();
        assert_close(shown["collbench-sweep/Latency by size"][curve][0].as_f64().unwrap() * 1e6, time_us);
    }
    assert_eq!(shown["collbench-tuning/Best choice by size"]["env"], json!(["NCCL_FAST=1"]));
}

#[test]
#[ignore = "needs Prometheus, its Pushgateway and Grafana's packages for Node.js"]
fn real_dashboard_shows_each_pair_on_both_sides_of_the_diagonal() {
    let gateway = Pushgateway::start();
    let prometheus = Prometheus::scraping(&[&gateway.address]);
    let cells = "--split pairs --sizes 4K --algorithms ring --protocols simple --channels 1 --trace off";
    let run = Folder::swept(&format!("{cells} --push http://{}", gateway.address));
    prometheus.value("collbench_running");
    let shown = panels(&prometheus, [format!("{DASHBOARDS}/nodes.json")]);

    let row = run.table("results.csv").remove(0);
    let (matrix, hosts) = (&shown["collbench-nodes/Node by node"], Vec::from_iter(row["hosts"].split(' ')));
    assert_eq!(matrix["host\\peer"], json!(hosts));
    for (host, peer) in [(0, 1), (1, 0)] {
        assert_close(matrix[hosts[peer]][host].as_f64().unwrap() / 1e9, row["busbw_gb_s"].parse().unwrap());
    }
    assert_eq!(shown["collbench-nodes/Slowest nodes"]["Value"], json!([1, 1]));
}
