//! Sweeps on a topology's rings and trees, and under NCCL's settings for channels and selection.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::*;

const BRIEF: &str = "--backend cpu --cell-time 0s";
const SAMPLE: &str = include_str!("../../configs/topology-8gpu-4nic.xml");

/// A folder of input files.
struct Inputs(TempDir);

impl Inputs {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    fn write(&self, name: &str, text: &str) -> String {
        std::fs::write(self.path(name), text).unwrap();
        self.path(name)
    }

    /// A graph file whose rings, trees and CollNet graphs all have these orders of 4 GPUs.
    fn graphs(&self, orders: &[[u32; 4]]) -> String {
        let channel = |order: &[u32; 4]| {
            format!("<channel>{}</channel>", order.map(|dev| format!(r#"<gpu dev="{dev}"/>"#)).concat())
        };
        let (count, channels) = (orders.len(), String::from_iter(orders.iter().map(channel)));
        let rest = r#"crossnic="0" speedintra="20" speedinter="20" typeintra="NVL" typeinter="PIX" samechannels="0""#;
        let graph = |(id, pattern)| {
            format!(r#"<graph id="{id}" pattern="{pattern}" nchannels="{count}" {rest}>{channels}</graph>"#)
        };
        self.write(
            "graph.xml",
            &format!(
                r#"<graphs version="1">{}</graphs>"#,
                [(0, 4), (1, 1), (2, 3), (4, 6)].map(graph).concat()
            ),
        )
    }
}

fn run_json(run: &Sweep) -> Value {
    serde_json::from_slice(&std::fs::read(run.folder().join("run.json")).unwrap()).unwrap()
}

/// The peers that rank 0's kernel waited for or sent to on a channel of a cell.
fn peers(run: &Sweep, cell: &str, channel: &str, phase: &str) -> String {
    let is_wanted = |step: &Row| {
        [&step["cell"], &step["rank"], &step["channel"], &step["phase"]] == [cell, "0", channel, phase]
    };
    let peers: BTreeSet<String> =
        run.table("steps.csv").into_iter().filter(is_wanted).map(|step| step["peer"].clone()).collect();
    Vec::from_iter(peers).join(" ").trim().into()
}

#[test]
fn each_channel_runs_on_its_own_ring_and_tree() {
    let inputs = Inputs::new();
    let graph = inputs.graphs(&[[0, 2, 1, 3], [1, 0, 3, 2]]);
    let run = sweep(&format!(
        "{BRIEF} --graph {graph} --sizes 256K --algorithms ring,tree --protocols ll --channels 3"
    ));
    assert_eq!(columns(&run.rows(0), "algorithm_used channels_used"), ["ring 3", "tree 3"]);
    let received = |cell| ["0", "1", "2"].map(|channel| peers(&run, cell, channel, "recv_wait"));
    assert_eq!([received("0"), received("1")], [["3", "1", "3"], ["2", "1 3", "2"]]);
    assert_eq!(run_json(&run)["topologies"][0]["why"], "read 2, doubled to 4");
}

#[test]
fn every_algorithm_is_exact_on_shuffled_orders_across_nodes() {
    let inputs = Inputs::new();
    let (host, graph) =
        (inputs.write("host.xml", SAMPLE), inputs.graphs(&[[2, 0, 3, 1], [3, 1, 0, 2], [2, 3, 0, 1]]));
    let axes = "--collectives allreduce,allgather,reducescatter,broadcast,reduce --roots 5 --algorithms all --protocols simple";
    let flags = format!("{BRIEF} {axes} --ranks 8 --virtual-nodes 2 --sizes 600K --channels 7 --trace off");
    let run =
        sweep_with(&format!("{flags} --topology {host} --graph {graph}"), &[("NCCL_COLLNET_ENABLE", "1")]);
    let statuses = columns(&run.rows(0), "status");
    assert_eq!(statuses.iter().filter(|status| *status == "ok").count(), 13, "{statuses:?}");
}

#[test]
fn nodes_of_different_sizes_are_searched_and_dumped() {
    let inputs = Inputs::new();
    let (host, dump) = (inputs.write("host.xml", SAMPLE), inputs.path("dump.xml"));
    let flags = format!(
        "{BRIEF} --ranks 7 --virtual-nodes 2 --sizes 1M --algorithms ring,tree --protocols simple --channels auto"
    );
    let run = sweep_with(&format!("{flags} --trace off --dump-graph {dump}"), &[("NCCL_TOPO_FILE", &host)]);
    let (rows, found) = (run.rows(0), &run_json(&run)["topologies"][0]);
    assert!(
        found["why"].as_str().unwrap().starts_with("searched ") && found["ceiling_gb_s"].is_null(),
        "{found}"
    );
    assert_eq!(columns(&rows, "status channels_used"), [0, 1].map(|_| format!("ok {}", found["channels"])));
    assert!(std::fs::read_to_string(dump).unwrap().contains("<net dev="));
    assert!(run.stderr.contains("but not their links") && !run.stdout.contains("ceiling"), "{}", run.stderr);
}

#[test]
fn limits_bind_auto_and_an_axis_overrides_them_with_a_warning() {
    let inputs = Inputs::new();
    let conf = inputs
        .write("site.conf", "NCCL_MAX_NCHANNELS=4\nNCCL_MIN_NCHANNELS=2\nNCCL_PROTO=^LL\nNCCL_ALGO=Tree\n");
    let flags = format!("{BRIEF} --sizes 1M --algorithms auto,ring --protocols ll --channels 8 --trace off");
    let run = sweep_with(&flags, &[("NCCL_CONF_FILE", &conf), ("NCCL_MIN_NCHANNELS", "16")]);
    let rows = run.rows(0);
    let expected = ["auto auto tree simple 16", "auto 8 tree simple 8", "ring 8 ring ll 8"];
    assert_eq!(columns(&rows, "algorithm channels algorithm_used protocol_used channels_used"), expected);
    assert_eq!(
        rows[0]["note"],
        "up to 16 channels: 1 on the CPU, raised to 16 by NCCL_MIN_NCHANNELS, which beats NCCL_MAX_NCHANNELS"
    );
    for warning in [
        "NCCL_MIN_NCHANNELS (16) is above NCCL_MAX_NCHANNELS (4), and the minimum wins".into(),
        "NCCL_MIN_NCHANNELS=16 (environment) conflicts with --channels 8".into(),
        format!("NCCL_MAX_NCHANNELS=4 ({conf}:1) conflicts with --channels 8"),
        format!("NCCL_PROTO=^LL ({conf}:3) conflicts with --protocols ll"),
        format!("NCCL_ALGO=Tree ({conf}:4) conflicts with --algorithms ring"),
    ] {
        assert!(run.stderr.contains(&warning), "{warning}: {}", run.stderr);
    }
    let stored = json!({ "name": "NCCL_MAX_NCHANNELS", "value": "4", "origin": format!("{conf}:1") });
    assert!(run_json(&run)["settings"].as_array().unwrap().contains(&stored));

    let agreeing = sweep_with(&format!("{flags} --dry-run"), &[("NCCL_MAX_CTAS", "8"), ("NCCL_PROTO", "LL")]);
    assert!(agreeing.code == 0 && !agreeing.stderr.contains("conflicts"), "{}", agreeing.stderr);
}

#[test]
fn auto_follows_a_tuner_and_then_the_thresholds() {
    let inputs = Inputs::new();
    let tuner = inputs.write("tuner.conf", "# by size\nallreduce,65536,65536,tree,ll128,3,1,4\n");
    let flags =
        format!("{BRIEF} --sizes 8K,64K,128K --algorithms auto --channels auto --trace off --tuner {tuner}");
    let rows = sweep_with(&flags, &[("NCCL_LL_THRESHOLD", "100000"), ("NCCL_MIN_CTAS", "4")]).rows(0);
    let used = columns(&rows, "algorithm_used protocol_used channels_used");
    assert_eq!(used, ["ring ll 1", "tree ll128 3", "ring simple 4"]);
    assert!(rows[1]["note"].starts_with(&format!("chosen by {tuner}:2")), "{}", rows[1]["note"]);
}

#[test]
fn a_graph_that_does_not_fit_is_traced_to_its_setting() {
    let inputs = Inputs::new();
    let conf = inputs.write("site.conf", &format!("\nNCCL_GRAPH_FILE={}\n", inputs.graphs(&[[0, 1, 2, 3]])));
    let run = sweep_with(&format!("{BRIEF} --ranks 2"), &[("NCCL_CONF_FILE", &conf)]);
    let place = format!("{conf}:2: NCCL_GRAPH_FILE: {}: graph 0, channel 0", inputs.path("graph.xml"));
    assert!(
        run.code == 2 && run.stderr.contains(&place) && run.stderr.contains("the node has [0, 1]"),
        "{}",
        run.stderr
    );
    assert!(!run.folder().exists());
}

/// Each element of a topology file with the attributes that the search reads, in a fixed order.
fn essentials(path: &str) -> Vec<String> {
    const UNREAD: [&str; 5] = ["host_hash", "affinity", "maxconn", "mlopart", "net"];
    let essential = |line: &str| {
        let (name, attributes) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
        let pairs = attributes
            .trim_end_matches(['/', '>', '"'])
            .split("\" ")
            .filter_map(|pair| pair.split_once("=\""));
        let plain = |(key, value)| (key, if value == "0x0" { "0" } else { value });
        format!("{name} {:?}", BTreeSet::from_iter(pairs.filter(|(key, _)| !UNREAD.contains(key)).map(plain)))
    };
    std::fs::read_to_string(path).unwrap().lines().map(essential).collect()
}

#[test]
#[ignore = "needs a GPU and NCCL"]
fn detection_agrees_with_nccls_dump_on_a_gpu() {
    let (inputs, library) =
        (Inputs::new(), std::env::var("COLLBENCH_NCCL").expect("COLLBENCH_NCCL is not set"));
    let dump = |engine: &str, flags: &str| {
        let (path, cell) =
            (inputs.path(engine), "--ranks 1 --sizes 1K --algorithms auto --channels auto --trace off");
        let flags = format!("--backend cuda --engine {engine} {flags} {cell} --dump-topology {path}");
        sweep_with(&flags, &[("NCCL_IB_DISABLE", "1"), ("NCCL_SOCKET_IFNAME", "lo")]).rows(0);
        essentials(&path)
    };
    let (ours, nccls) = (dump("native", ""), dump("nccl", &format!("--nccl-lib {library}")));
    assert!(ours.iter().any(|element| element.starts_with("<gpu") && element.contains("sm")), "{ours:?}");
    assert_eq!(ours, nccls);
}
