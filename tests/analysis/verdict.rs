//! The verdict that `explain` and the report open with.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{collbench, faults};

/// An all-reduce on the 8 H100s of `host`, which levels off at `busbw_gb_s`.
pub fn node_log(host: &str, busbw_gb_s: f64) -> String {
    group_log(&[host; 8], busbw_gb_s)
}

/// The same with a rank on each of `hosts`.
fn group_log(hosts: &[&str], busbw_gb_s: f64) -> String {
    let bus_factor = 2.0 - 2.0 / hosts.len() as f64;
    let mut text = "# Collective test starting: all_reduce_perf\n".to_owned();
    for (rank, host) in hosts.iter().enumerate() {
        let device = hosts[..rank].iter().filter(|it| *it == host).count();
        text += &format!(
            "#  Rank {rank} Group 0 Pid 1 on {host} device {device} [0000:1{device}:00] NVIDIA H100 80GB HBM3\n"
        );
    }
    text += "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n";
    for bytes in (20..34).map(|power| 1u64 << power) {
        let time_us = 20.0 + bus_factor * bytes as f64 / busbw_gb_s / 1e3;
        let rate = bytes as f64 / time_us / 1e3;
        let half = format!("{time_us:.2} {rate:.2} {:.2} 0", bus_factor * rate);
        text += &format!("{bytes} {} float sum -1 {half} {half}\n", bytes / 4);
    }
    text + "# Out of bounds values : 0 OK\n"
}

/// A folder with a log of that name for each list of bandwidths, with a node for each.
fn logs(logs: &[(&str, &[f64])]) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (name, rates) in logs {
        let tests = rates.iter().enumerate().map(|(node, &gb_s)| node_log(&format!("gpu{node}"), gb_s));
        fs::write(dir.path().join(name), String::from_iter(tests)).unwrap();
    }
    dir
}

fn first_line(text: &str) -> &str {
    text.lines().next().unwrap()
}

#[test]
fn explain_and_the_page_open_with_the_same_verdict() {
    let dir = logs(&[
        ("good", &[480.0]),
        ("all-good", &[480.0; 4]),
        ("one-bad", &[480.0, 480.0, 200.0, 480.0]),
        ("no-nvls", &[365.0; 4]),
        ("two-faults", &[480.0, 150.0, 365.0, 480.0, 480.0, 480.0]),
    ]);
    for (run, code, verdict) in [
        ("good", 0, "Healthy: allreduce is as expected. The network was not measured."),
        (
            "all-good",
            0,
            "Healthy: allreduce is as expected, and no node is at fault. The network was not measured.",
        ),
        ("one-bad", 1, "Not healthy: gpu2 is at fault; allreduce is slower than expected on gpu2."),
        ("no-nvls", 1, "Not healthy: allreduce is slower than expected, probably because NVLS is off."),
        (
            "two-faults",
            1,
            "Not healthy: gpu1, gpu2 are at fault; allreduce is slower than expected on gpu1, gpu2, on gpu2 probably \
             because NVLS is off.",
        ),
    ] {
        assert_eq!(first_line(&collbench(dir.path(), &format!("explain {run}")).expect(0)), verdict);
        collbench(dir.path(), &format!("explain {run} --min-busbw expected")).expect(code);
        collbench(dir.path(), &format!("report {run}")).expect(0);
        let page = fs::read_to_string(dir.path().join("report.html")).unwrap();
        assert!(page.contains(&format!(">{verdict}</p>")) && page.contains(">484.00</td>"), "{run}");
    }
    let gated = collbench(dir.path(), "explain good --min-busbw 500").expect(1);
    assert_eq!(first_line(&gated), "Not healthy: --min-busbw is not met.");
}

#[test]
fn a_gate_that_could_not_judge_says_so_in_every_form() {
    let dir = logs(&[("good", &[480.0])]);
    for floor in ["400@3M", "expected@1M"] {
        let text = collbench(dir.path(), &format!("explain good --min-busbw {floor}")).expect(1);
        assert!(text.starts_with("Cannot tell: --min-busbw lacks a result or a figure."), "{text}");
    }
    for flags in ["expected-if-known@1M", "node=expected-if-known --sizes ..1M"] {
        let outcome = collbench(dir.path(), &format!("explain good --format junit --min-busbw {flags}"));
        let waiver = "has no matching figure for 8 x H100 on 1 node in allreduce";
        assert!(outcome.stderr.contains(waiver), "{}", outcome.stderr);
        let skipped = format!("<skipped message=\"finding: Nothing fails it, but it {waiver}");
        assert!(outcome.expect(0).contains(&skipped), "{flags}");
    }
}

#[test]
fn what_a_reference_would_hide_gets_a_warning() {
    let dir = logs(&[("no-nvls", &[365.0; 4]), ("one-bad", &[480.0, 480.0, 200.0, 480.0])]);
    let warning = |command| collbench(dir.path(), command).stderr;
    assert_eq!(warning("explain one-bad --bad-hosts"), "");
    assert!(warning("explain no-nvls --reference one-bad").contains("has a suspect of its own: gpu2"));
    assert_eq!(warning("explain one-bad --reference no-nvls"), "");
}

/// The reasons for which `--bad-hosts` clears no node of a log.
fn refusal_of(log: &str) -> String {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("log"), log).unwrap();
    let outcome = collbench(dir.path(), "explain log --bad-hosts");
    let reasons = outcome.stderr.clone();
    assert_eq!(outcome.expect(1), "");
    reasons
}

#[test]
fn nodes_that_are_all_below_their_figure_are_not_cleared() {
    for gb_s in [100.0, 365.0] {
        let reasons =
            refusal_of(&String::from_iter((0..4).map(|node| node_log(&format!("gpu{node}"), gb_s))));
        assert!(reasons.contains("allreduce is slower than expected"), "{reasons}");
    }
}

#[test]
fn a_collapse_that_all_nodes_share_is_a_fault_without_a_figure() {
    let log = |largest_gb_s: f64| {
        String::from_iter((0..4).map(|node| {
            let [good, slow] = [480.0, largest_gb_s].map(|gb_s| node_log(&format!("gpu{node}"), gb_s));
            let lines = good.lines().zip(slow.lines());
            let lines = lines.map(|(good, slow)| if good.starts_with("8589934592") { slow } else { good });
            Vec::from_iter(lines).join("\n").replace("H100", "X1") + "\n"
        }))
    };
    let fall = "allreduce falls from 479.39 to 48.00 GB/s at 8 GiB";
    assert!(refusal_of(&log(48.0)).contains(fall), "{}", refusal_of(&log(48.0)));
    let (good, slow) = (log(480.0), log(48.0));
    let in_place_only = good.lines().zip(slow.lines()).map(|(good, slow)| {
        let words = good.split(' ').take(9).chain(slow.split(' ').skip(9));
        Vec::from_iter(words).join(" ") + "\n"
    });
    assert!(refusal_of(&String::from_iter(in_place_only)).contains(fall));
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("collapse"), log(48.0)).unwrap();
    fs::write(dir.path().join("bend"), log(240.0)).unwrap();
    let text = collbench(dir.path(), "explain collapse").expect(0);
    assert_eq!(first_line(&text), format!("Not healthy: {fall}."));
    assert_eq!(collbench(dir.path(), "explain bend --bad-hosts").expect(0), "\n");
}

/// Nodes with so many GPUs of a model that has no figure, and their bandwidths.
fn nodes_log(nodes: &[(usize, f64)]) -> String {
    let log =
        |(&(gpus, gb_s), node): (&(usize, f64), u32)| group_log(&vec![&*format!("gpu{node}"); gpus], gb_s);
    String::from_iter(nodes.iter().zip(0..).map(log)).replace("H100", "X1")
}

/// Every pair of nodes with so many GPUs. Each GPU of the narrower node adds 45 GB/s, or a tenth of that beside `slow`.
fn pairs_log(gpus: &[usize], slow: Option<usize>) -> String {
    let names = Vec::from_iter((0..gpus.len()).map(|node| format!("gpu{node}")));
    let log = |pair: [usize; 2]| {
        let rate = if slow.is_some_and(|node| pair.contains(&node)) { 4.5 } else { 45.0 };
        let hosts = pair.map(|node| vec![&*names[node]; gpus[node]]).concat();
        group_log(&hosts, rate * gpus[pair[0]].min(gpus[pair[1]]) as f64)
    };
    (0..gpus.len()).flat_map(|high| (0..high).map(move |low| [low, high])).map(log).collect()
}

#[test]
fn a_pair_is_compared_only_with_pairs_of_like_nodes() {
    let dir = tempfile::tempdir().unwrap();
    let outcome = |gpus: &[usize], slow, flags: &str| {
        fs::write(dir.path().join("log"), pairs_log(gpus, slow)).unwrap();
        collbench(dir.path(), &format!("explain log {flags}")).expect(0)
    };
    let fleet = [8, 8, 8, 8, 4, 4, 4, 4];
    assert_eq!(
        [None, Some(0), Some(7)].map(|slow| outcome(&fleet, slow, "--bad-hosts")),
        ["\n", "gpu0\n", "gpu7\n"]
    );
    let reasons = refusal_of(&pairs_log(&[8, 4, 4, 4, 4, 4], Some(0)));
    assert!(
        reasons.contains("gpu0 under `--split pairs`: normal only beside nodes with another number"),
        "{reasons}"
    );
    for gpus in [[8, 8, 8, 8, 8, 8, 4, 4], [8, 8, 8, 6, 6, 6, 6, 6], [8, 8, 8, 8, 6, 6, 4, 4]] {
        let text = outcome(&gpus, None, "");
        assert!(first_line(&text).ends_with("No fault was found."), "{text}");
    }
}

#[test]
fn a_node_that_ran_on_fewer_gpus_is_not_cleared() {
    let (whole, short) = ((8, 480.0), (7, 480.0));
    let later = nodes_log(&[whole; 4]) + &nodes_log(&[whole, short, whole, whole]);
    for log in [nodes_log(&[whole, short, whole]), nodes_log(&[whole, short, short, short]), later] {
        let reasons = refusal_of(&log);
        assert!(reasons.contains("gpu1 ran 7 ranks, and others 8: it may have lost a GPU"), "{reasons}");
    }
    let reasons = refusal_of(&nodes_log(&[whole, (4, 480.0), whole]));
    assert!(reasons.contains("gpu1 ran 4 ranks, and others 8"), "{reasons}");
}

#[test]
fn nodes_with_half_as_many_gpus_are_compared_with_each_other() {
    let (dir, whole, half) = (tempfile::tempdir().unwrap(), (8, 480.0), (4, 370.0));
    for (last, bad) in [(half, "\n"), ((4, 180.0), "gpu7\n")] {
        fs::write(dir.path().join("log"), nodes_log(&[whole, whole, whole, whole, half, half, half, last]))
            .unwrap();
        assert_eq!(collbench(dir.path(), "explain log --bad-hosts").expect(0), bad);
    }
}

#[test]
fn json_gives_the_reference_only_where_a_figure_matches() {
    let dir = logs(&[("good", &[480.0])]);
    let document = |flags: &str| -> Value {
        serde_json::from_str(&collbench(dir.path(), &format!("explain good --json {flags}")).expect(0))
            .unwrap()
    };
    let whole = document("");
    let [reference] = &whole["reference"].as_array().unwrap()[..] else { panic!("{whole}") };
    assert_eq!(json!([reference["collective"], reference["expected_gb_s"]]), json!(["allreduce", 484.0]));
    assert!((reference["busbw_gb_s"].as_f64().unwrap() - 479.69).abs() < 0.01, "{reference}");
    assert!(reference["source"].as_str().unwrap().starts_with("https://github.com/NVIDIA/nccl/"));
    assert_eq!(
        json!([whole["verdict"]["status"], whole["cells"][27]["traffic"]["bytes"]]),
        json!(["healthy", 9u64 << 30])
    );

    let small = document("--sizes ..4M");
    assert_eq!(json!([small["verdict"]["status"], small["reference"]]), json!(["unknown", []]));
}

#[test]
fn a_known_good_run_or_a_table_sets_the_standard() {
    let dir = logs(&[("good", &[400.0]), ("same", &[395.0]), ("slow", &[300.0])]);
    fs::write(dir.path().join("own.csv"), "gpus_per_node,nodes,collective,busbw_gb_s\n8,1,allreduce,400\n")
        .unwrap();
    for reference in ["good", "own.csv"] {
        let gate = |run| {
            collbench(dir.path(), &format!("explain {run} --reference {reference} --min-busbw expected"))
        };
        assert!(gate("same").expect(0).contains(&format!("Figures from {reference}\n")));
        gate("slow").expect(1);
    }
    collbench(dir.path(), "explain same --reference absent").expect(2);
}

#[test]
fn faults_and_gaps_get_no_all_clear() {
    for (run, verdict) in [
        ("floor-wrong-a.log", "Not healthy: 2 cells gave wrong results."),
        ("floor-died-a.log", "Not healthy: a test died on vale1 + vale2."),
        ("interrupted-run", "Cannot tell: some results are missing, and "),
        (
            "gate-old.log",
            "Cannot tell: there is no matching figure to judge the bandwidth by. No fault was found.",
        ),
        ("../../explain/recorded/h200-ring-rank-3", "Not healthy: rank 3 on "),
    ] {
        let text = collbench(&faults(), &format!("explain {run}")).expect(0);
        assert!(text.starts_with(verdict), "{text}");
    }
}

#[test]
fn a_range_of_sizes_hides_no_fault_and_no_node() {
    collbench(&faults(), "explain floor-wrong-a.log --sizes 8M.. --min-busbw 1").expect(1);
    let dir = logs(&[("good", &[480.0; 3])]);
    let cut = Vec::from_iter(
        node_log("short", 480.0).lines().filter(|line| !line.starts_with("8589")).map(String::from),
    );
    let whole = fs::read_to_string(dir.path().join("good")).unwrap();
    fs::write(dir.path().join("cut"), whole + &cut.join("\n") + "\n").unwrap();
    collbench(dir.path(), "explain good --sizes 8G --min-busbw 400").expect(0);
    let outcome = collbench(dir.path(), "explain cut --sizes 8G --min-busbw 400");
    assert!(
        outcome.code == 1 && outcome.stderr.contains("allreduce on short ran no size that is 8 GiB"),
        "{}",
        outcome.stderr
    );
    let outcome = collbench(dir.path(), "explain good --sizes 16G.. --min-busbw 1");
    assert!(
        outcome.code == 2 && outcome.stderr.contains("no size in good is 16 GiB or more"),
        "{}",
        outcome.stderr
    );
}

#[test]
fn a_sweep_gates_on_its_reference_and_says_what_to_do_next() {
    let dir = tempfile::tempdir().unwrap();
    let table = "engine,gpus_per_node,nodes,collective,size_bytes,busbw_gb_s\nnative,2,1,allreduce,4K,9000\n";
    fs::write(dir.path().join("own.csv"), table).unwrap();
    let sweep = "sweep --backend cpu --ranks 2 --sizes 4K,4100 --algorithms auto --channels auto --cell-time 1ms \
                 --trace off --min-busbw expected-if-known";
    let unknown = collbench(dir.path(), &format!("{sweep} --out it's"));
    assert!(unknown.stderr.contains("no matching figure for 2 x CPU on 1 node"), "{}", unknown.stderr);
    let closing = "Report: it's/report.html\nNext:   collbench explain 'it'\\''s'\n";
    assert!(unknown.expect(0).ends_with(closing));
    let text = collbench(dir.path(), "explain it's").expect(0);
    assert!(text.contains("4100 B (unaligned)") && !text.contains("4 KiB (unaligned)"), "{text}");

    let text = collbench(dir.path(), &format!("{sweep} --reference own.csv --out low")).expect(1);
    assert!(text.contains("9000.00  low, at 0%"), "{text}");
    let page = fs::read_to_string(dir.path().join("low/report.html")).unwrap();
    assert!(page.contains("Not healthy: allreduce is slower than expected."));
}

fn corpus_logs() -> PathBuf {
    PathBuf::from(std::env::var_os("COLLBENCH_CORPUS").expect("COLLBENCH_CORPUS is not set")).join("logs")
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn healthy_machines_of_the_corpus_are_as_expected() {
    let text = collbench(&corpus_logs(), "explain healthy-nodes --min-busbw expected").expect(0);
    assert!(
        text.starts_with("Healthy: all 5 collectives are as expected, and no node is at fault."),
        "{text}"
    );
    for log in ["2021-allreduce", "gb300-4ranks", "rccl-tests-allreduce", "rccl-tests-alltoall"] {
        let text =
            collbench(&corpus_logs(), &format!("explain versions/{log}.log --min-busbw expected")).expect(0);
        assert!(text.starts_with("Healthy: "), "{text}");
    }
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn the_pairs_of_the_corpus_blame_a_switch_and_no_node() {
    let verdict = "Not healthy: no node is bad, but 2 sets of nodes, of 9 and 8, are slow only between each \
                   other, so suspect a switch or an uplink; tests died on 5 pairs.";
    assert_eq!(first_line(&collbench(&corpus_logs(), "explain pairs-8gpu").expect(0)), verdict);
    let ticket = collbench(&corpus_logs(), "explain pairs-8gpu --format markdown").expect(0);
    assert!(
        ticket.contains("set 2: cnode2-005, cnode2-007,") && ticket.contains("### The slowest pairs"),
        "{ticket}"
    );
}
