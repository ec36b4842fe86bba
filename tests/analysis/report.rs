//! The report's file, and what a real browser shows of it.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{collbench, tests_folder, two_logs};

/// Markup that a name might hold, with no space in it.
const PLANTED: &str = "</script><b/id=planted>&amp;{{data}}";

/// A folder with a traced sweep on two virtual nodes, in `run`.
fn swept() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let axes = "--collectives allreduce,broadcast --sizes 4K,64K --algorithms auto,ring,tree --protocols ll,simple --channels 1,2";
    let rest = format!("--backend cpu --virtual-nodes 2 --cell-time 1ms --label note={PLANTED} --out run");
    collbench(dir.path(), &format!("sweep {axes} {rest}")).expect(0);
    dir
}

fn data(page: &str) -> Value {
    let (_, rest) = page.split_once(r#"type="application/json">"#).unwrap();
    serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
}

/// What `tests/peers/report_check.js` saw, once it is known that no script failed and nothing was fetched.
fn browse(page: &Path) -> Value {
    let output =
        Command::new("node").arg(tests_folder().join("peers/report_check.js")).arg(page).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let seen: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((&seen["faults"], &seen["planted_elements"]), (&json!([]), &json!(0)));
    assert_ne!(seen["backgrounds"][0], seen["backgrounds"][1]);
    seen
}

#[test]
fn a_sweep_leaves_a_report_that_starts_with_the_recommendation() {
    let dir = swept();
    let page = fs::read_to_string(dir.path().join("run/report.html")).unwrap();
    let headline = page.split_once(r#"class="headline">"#).unwrap().1.split_once('<').unwrap().0;
    assert!(collbench(dir.path(), "tune run").expect(0).contains(headline), "{headline}");
    assert!(page.find(headline) < page.find("Time and bandwidth"));
    assert!(page.contains("<title>run · collbench</title>") && page.contains("<h1>run</h1>"));
    assert!(page.contains("Ran on the CPU") && page.contains("<td>skipped</td>") && !page.contains("<b/id"));

    let rows = fs::read_to_string(dir.path().join("run/results.csv")).unwrap();
    let timed = rows.matches(",ok,").count();
    let data = data(&page);
    assert_eq!(
        (data["points"].as_array().unwrap().len(), data["phase_ns"].as_object().unwrap().len()),
        (timed, timed)
    );
    assert!((4..=8).contains(&data["timelines"].as_object().unwrap().len()));
}

#[test]
fn damage_costs_only_its_part_and_a_run_is_never_overwritten() {
    let dir = swept();
    let report = |arguments: &str| collbench(dir.path(), &format!("report run {arguments}"));
    let page = || fs::read_to_string(dir.path().join("report.html")).unwrap();
    report("--cell 3").expect(0);
    assert_eq!(page().matches(r#""is_named":true"#).count(), 1);
    for (arguments, cause) in [
        ("--out run/results.csv", "part of the run"),
        ("--cell 999", "--cell 999"),
        ("--out no/x.html", "no/x.html"),
    ] {
        let outcome = report(arguments);
        assert!(outcome.code == 2 && outcome.stderr.contains(cause), "{}", outcome.stderr);
    }
    fs::write(dir.path().join("run/events.bin"), "damaged").unwrap();
    fs::remove_file(dir.path().join("run/metrics.prom")).unwrap();
    let outcome = report("");
    assert!(outcome.code == 0 && outcome.stderr.contains("events.bin"), "{}", outcome.stderr);
    assert!(page().contains("The sweep did not finish") && data(&page())["timelines"] == json!({}));
}

#[test]
#[ignore = "needs Chromium and playwright-core"]
fn real_browser_draws_every_part_of_a_sweep() {
    let dir = swept();
    collbench(dir.path(), "report run").expect(0);
    let seen = browse(&dir.path().join("report.html"));
    let (first, charts) = (&seen["first"], &seen["first"]["charts"]);
    for chart in ["latency", "bandwidth", "map", "kernel", "proxy", "timeline"] {
        assert!(charts[chart][0].is_object(), "{chart} was not drawn");
    }
    assert_eq!(
        first["legend"],
        json!(["defaults", "auto, under a limit", "ring ll", "ring simple", "tree ll", "tree simple"])
    );
    assert_eq!(seen["last_protocol"]["legend"], json!(["ring simple", "tree simple"]));
    assert_eq!(seen["last_collective_by_setting"]["legend"].as_array().unwrap().len(), 7);
    assert!(seen["hover"].as_str().unwrap().contains("95% interval"), "{}", seen["hover"]);
    assert!(seen["text"].as_str().unwrap().contains(PLANTED));

    // The line `ring ll` at 64 KiB is the faster of its two channel counts in the file.
    let mut table = csv::Reader::from_path(dir.path().join("run/results.csv")).unwrap();
    let rows = table.deserialize::<std::collections::HashMap<String, String>>().map(Result::unwrap);
    let wanted = [("collective", "allreduce"), ("algorithm", "ring"), ("protocol", "ll"), ("bytes", "65536")];
    let candidates = rows.filter(|row| wanted.iter().all(|(column, value)| row[*column] == *value));
    let fastest =
        candidates.map(|row| ["time_us", "busbw_gb_s"].map(|column| row[column].parse::<f64>().unwrap()));
    let fastest = fastest.min_by(|a, b| a[0].total_cmp(&b[0])).unwrap();
    for (chart, expected) in ["latency", "bandwidth"].into_iter().zip(fastest) {
        assert!((charts[chart][2]["y"][1].as_f64().unwrap() / expected - 1.0).abs() < 1e-5, "{chart}");
    }
}

#[test]
#[ignore = "needs Chromium and playwright-core"]
fn real_browser_overlays_logs() {
    let dir = two_logs();
    collbench(dir.path(), "report old.log new.log --out both.html").expect(0);
    let seen = browse(&dir.path().join("both.html"));
    assert_eq!(seen["first"]["legend"], json!(["old.log: defaults", "new.log: defaults"]));
    assert!(
        seen["first"]["charts"]["timeline"].is_null()
            && seen["hover"].as_str().unwrap().contains("No interval")
    );
    let text = seen["text"].as_str().unwrap();
    assert!(text.contains("From old.log to new.log") && text.contains("+25.0%"), "{text}");
}

#[test]
#[ignore = "needs Chromium and playwright-core"]
fn real_browser_copes_with_10000_cells_and_odd_names() {
    let mut table =
        "collective,algorithm,protocol,channels,ranks,bytes,time_us,time_low_us,time_high_us\n".to_owned();
    let algorithms = ["ring", "tree", "direct", "pat", &format!("msccl:{PLANTED}")];
    for index in 0..10_080 {
        let (protocol, algorithm, channels) = (index % 3, index / 3 % 5, index / 15 % 32 + 1);
        let bytes = 1024u64 << (index / 480);
        let time_us = (5 * (1 + protocol) + algorithm) as f64
            + bytes as f64 / (2e3 * ((1 + protocol) * channels) as f64);
        let setting = format!("{},{},{channels}", algorithms[algorithm], ["ll", "ll128", "simple"][protocol]);
        table += &format!("allreduce,{setting},8,{bytes},{time_us},{},{}\n", time_us * 0.99, time_us * 1.01);
    }
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("large.csv"), table).unwrap();
    collbench(dir.path(), "report large.csv").expect(0);
    let seen = browse(&dir.path().join("report.html"));
    assert_eq!(seen["first"]["legend"][1], format!("msccl:{PLANTED}"));
    assert_eq!(
        (
            seen["first"]["best"].as_array().unwrap().len(),
            seen["first"]["charts"]["map"][0]["z"].as_array().unwrap().len()
        ),
        (21, 32)
    );
    assert_eq!(seen["last_collective_by_setting"]["legend"].as_array().unwrap().len(), 60);
}

#[test]
#[ignore = "needs Chromium and playwright-core"]
fn real_browser_draws_the_node_by_node_matrix() {
    let mut table = "collective,ranks,nodes,split,group,bytes,time_us,hosts\n".to_owned();
    let hosts = ["n9", "n10", "n11", &PLANTED.replace('/', "")];
    let pairs = (0..4).flat_map(|high| (0..high).map(move |low| (low, high)));
    for (group, (low, high)) in pairs.enumerate() {
        let time_us = if low == 1 || high == 1 { 200 } else { 100 };
        table += &format!("allreduce,16,2,pairs,{group},1048576,{time_us},{} {}\n", hosts[low], hosts[high]);
    }
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("pairs.csv"), table).unwrap();
    collbench(dir.path(), "report pairs.csv").expect(0);
    let seen = browse(&dir.path().join("report.html"));
    let shares = json!([[null, 0.5, 1, 1], [0.5, null, 0.5, 0.5], [1, 0.5, null, 1], [1, 0.5, 1, null]]);
    assert_eq!(seen["first"]["charts"]["matrix"][0]["z"], shares);
    assert_eq!(seen["first"]["charts"]["latency"][0]["y"], json!([200]));
    let text = seen["text"].as_str().unwrap();
    assert!(text.contains("slow with each of 3 partners") && text.contains("--exclude=n10\n"), "{text}");
}
