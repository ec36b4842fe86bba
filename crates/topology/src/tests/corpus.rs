//! The results of NCCL's and RCCL's own code, for real machines and for synthetic shapes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use collbench_core::collective::{Algorithm, Collective, Protocol};
use collbench_core::settings;
use collbench_testing::golden::{self, GoldenRow};

use super::super::channels::{Channels, Orders};
use super::super::count::{ChannelSource, Count, Growth, Limits};
use super::super::graph::{GraphPattern, graphs_to_xml};
use super::super::machine::Dialect;
use super::super::paths::{Paths, Rules};
use super::*;

pub(super) fn path(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("COLLBENCH_CORPUS").expect("COLLBENCH_CORPUS is not set"))
        .join("topology")
        .join(name)
}

fn files(folder: &str) -> Vec<PathBuf> {
    std::fs::read_dir(path(folder)).unwrap().map(|entry| entry.unwrap().path()).collect()
}

pub(super) fn machine(name: &str) -> Machine {
    load(&Document::read(&path(name)).unwrap(), &mut Warnings::default()).unwrap()
}

fn words(numbers: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(numbers.into_iter().map(|number| number.to_string())).join(" ")
}

fn orders(text: &str) -> Vec<Vec<usize>> {
    text.split('|').map(|order| order.split(' ').map(|local| local.parse().unwrap()).collect()).collect()
}

fn histogram(paths: &Paths, pairs: impl Iterator<Item = (usize, usize)>) -> String {
    let mut counts = BTreeMap::new();
    pairs.for_each(|(from, to)| *counts.entry(paths.get(from, to).kind).or_insert(0) += 1);
    words(counts.iter().map(|(kind, count)| format!("{kind}:{count}")))
}

/// Every column of `expected.csv` that is a result, as it is written there.
fn results(machine: &Machine, cluster: &Cluster, algorithm: Algorithm) -> Vec<(String, String)> {
    let (node, defaults) = (cluster.first(), Settings::default());
    let graph = if algorithm == Algorithm::Ring { &node.ring } else { &node.tree };
    let machine = machine.trimmed(&node.devs, cluster.nodes > 1);
    let paths = Paths::new(&machine, Rules::new(&defaults).unwrap());
    let orders =
        node.orders(graph).into_iter().zip(&graph.channels).map(|(order, channel)| match channel.nets {
            Some([entry, exit]) => format!("n{entry} {} n{exit}", words(order)),
            None => words(order),
        });
    let mut results = Vec::from(
        [
            ("gpu_paths", histogram(&paths, paths.gpu_pairs())),
            ("net_paths", histogram(&paths, paths.net_pairs())),
            ("pattern_id", graph.pattern.number().to_string()),
            ("channels", graph.channels.len().to_string()),
            ("bw_intra", graph.intra_gb_s.to_string()),
            ("bw_inter", graph.inter_gb_s.to_string()),
            ("type_intra", graph.intra_type.to_string()),
            ("type_inter", graph.inter_type.to_string()),
            ("same_channels", u8::from(graph.same_channels).to_string()),
            ("cross_nic", graph.cross_nic.to_string()),
            ("comm_channels", cluster.wire().unwrap().count().to_string()),
            ("orders", Vec::from_iter(orders).join("|")),
        ]
        .map(|(column, value)| (column.to_string(), value)),
    );
    let model = Model::new(cluster, Collective::AllReduce, &defaults, &mut Warnings::default());
    let costs = model.map_or(Vec::new(), |model| model.costs);
    for &protocol in Protocol::ALL {
        let cost = costs.iter().find(|cost| (cost.algorithm, cost.protocol) == (algorithm, protocol));
        let text = |value: f32| ((f64::from(value) * 1000.0).round() / 1000.0).to_string();
        results.push((format!("{protocol}_lat"), cost.map_or(String::new(), |cost| text(cost.latency_us))));
        results.push((format!("{protocol}_bw"), cost.map_or(String::new(), |cost| text(cost.algbw_gb_s))));
    }
    results
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn paths_graphs_and_costs_match_the_corpus() {
    let (mut searched, mut faults) = (0, Vec::new());
    for row in golden::rows("../topology/expected.csv") {
        let machine = machine(row.text("file"));
        let nets = std::collections::BTreeSet::from_iter(machine.nets.iter().map(|net| net.dev));
        assert_eq!(
            [machine.gpus.len() as i64, nets.len() as i64],
            [row.number("gpus"), row.number("nets")],
            "{row:?}"
        );
        if machine.dialect == Dialect::Rccl {
            let links =
                machine.links.iter().filter(|link| link.kind == super::super::machine::LinkKind::NvLink);
            let each_gb_s = links.map(|link| link.gb_s).sum::<f32>() / row.number("gpu_links").max(1) as f32;
            assert!([24.0, 36.0, 48.0].contains(&each_gb_s) || row.number("gpu_links") == 0, "{row:?}");
            assert!(cluster(&machine, &[machine.gpus.len(); 2], &[]).wire().unwrap().count() >= 2);
            continue;
        }
        let cluster = cluster(&machine, &vec![machine.gpus.len(); row.number("nodes") as usize], &[]);
        for (column, found) in results(&machine, &cluster, row.text("pattern").parse().unwrap()) {
            if found != row.text(&column) {
                let case = words(["file", "nodes", "pattern"].map(|column| row.text(column)));
                faults.push(format!("{case}: {column} is {found}, not {}", row.text(&column)));
            }
        }
        searched += 1;
    }
    assert!(searched >= 68 && faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn partial_files_of_the_corpus_load_and_all_files_are_written_back() {
    let mut seen = 0;
    for folder in ["nvidia", "amd", "partial", "modelled"] {
        for file in files(folder) {
            let text = Document::read(&file).unwrap().root.to_xml();
            let ((first, _), (second, warnings)) =
                (parse(&std::fs::read_to_string(&file).unwrap()).unwrap(), parse(&text).unwrap());
            assert_eq!(format!("{first:?}"), format!("{second:?}"), "{file:?}");
            assert_eq!(first.gpus.is_empty(), folder == "partial", "{file:?}");
            assert!(!warnings.contains("NCCL refuses"), "{file:?}: {warnings}");
            assert_eq!(
                warnings.contains("NCCL would detect it"),
                folder == "partial",
                "{file:?}: {warnings}"
            );
            seen += 1;
        }
    }
    assert!(seen >= 32);
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn graph_files_of_the_corpus_round_trip_and_are_found_again() {
    let read = |text: &str| {
        GraphFile::load(&Document::parse("graph.xml", text).unwrap(), &mut Warnings::default())
            .unwrap()
            .graphs
    };
    let text = |name: &str| std::fs::read_to_string(path(&format!("graphs/{name}.graph.xml"))).unwrap();
    for name in ["a100-4x-mesh", "h200-8x-socket", "b200-8x-socket", "azure-ncv4", "rtx3090-8x-pcie"] {
        let graphs = read(&text(name));
        assert_eq!(read(&graphs_to_xml(&graphs)), graphs, "{name}");
    }
    for name in ["a100-4x-mesh", "h200-8x-socket", "b200-8x-socket"] {
        let (dumped, machine) = (read(&text(name)), machine(&format!("nvidia/{name}.xml")));
        assert_eq!(graphs_to_xml(&dumped), text(name));
        assert_eq!(
            read(&cluster(&machine, &[machine.gpus.len()], &[]).first().graphs_xml(None)),
            dumped[..2],
            "{name}"
        );
    }
    for name in ["h200-8x-socket", "b200-8x-socket"] {
        let dumped = read(&text(name)).into_iter().find(|graph| graph.id == graph::NVLS).unwrap();
        let found = cluster(&machine(&format!("nvidia/{name}.xml")), &[8], &[]).first().nvls.unwrap();
        assert_eq!(
            (found.heads, found.intra_gb_s, found.inter_gb_s),
            (dumped.channels.len(), dumped.intra_gb_s, dumped.inter_gb_s),
            "{name}"
        );
    }
    let without_p2p =
        cluster(&machine("nvidia/rtx3090-8x-pcie.xml"), &[8, 8], &[(settings::P2P_DISABLE, "1")]);
    assert_eq!(read(&without_p2p.first().graphs_xml(None)), read(&text("rtx3090-8x-pcie"))[..2]);
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn choices_change_at_the_known_sizes_for_the_h100_of_the_corpus() {
    let machine = machine("modelled/dgx-h100.xml");
    let changes = |hosts: &[usize], nvls| {
        let (cluster, settings) =
            (cluster(&machine, hosts, &[]), Settings::of(&[(settings::NVLS_ENABLE, nvls)]));
        let model = Model::new(&cluster, Collective::AllReduce, &settings, &mut Warnings::default()).unwrap();
        let mut rows = Vec::from_iter((3..34).map(|power| model.predict(1 << power)));
        rows.dedup_by_key(|row| (row.algorithm, row.protocol));
        words(rows.iter().map(|row| format!("{}:{}/{}", row.bytes >> 10, row.algorithm, row.protocol)))
    };
    assert_eq!(changes(&[8], "0"), "0:ring/ll 4096:ring/ll128 65536:ring/simple");
    assert_eq!(changes(&[8, 8], "0"), "0:tree/ll 256:tree/ll128 16384:ring/ll128 131072:ring/simple");
    assert_eq!(changes(&[8], "2"), "0:ring/ll 2048:nvls/simple");
    assert_eq!(changes(&[8, 8], "2"), "0:tree/ll 256:tree/ll128 2048:nvls-tree/simple");
}

fn rccl_count(row: &GoldenRow, collnet: bool, columns: &[&str]) -> Count {
    let mut settings = Settings::default();
    for column in columns {
        settings.set(&format!("NCCL_{}", column.to_uppercase()), row.text(column), "environment");
    }
    let limits = Limits::new(&settings, Dialect::Rccl, &mut Warnings::default()).unwrap();
    let growth = Growth { collnet, fast_rings: false, multiplier: row.number("nc") as usize };
    Count::new(row.number("searched") as usize, String::new(), growth, &limits)
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn channel_counts_match_the_corpus() {
    let rows = golden::rows("channel_counts.csv");
    assert!(rows.len() > 1000);
    for row in rows {
        let count = rccl_count(
            &row,
            row.number("collnet_extra") == 1,
            &["min_nchannels", "max_nchannels", "min_nrings", "max_nrings"],
        );
        assert_eq!(count.sources.len() as i64, row.number("channels"), "{row:?}");
    }
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn rings_and_trees_match_the_corpus() {
    let mut cases = BTreeMap::new();
    for case in golden::rows("postset_cases.csv") {
        let (nodes, ranks) = (case.number("nodes") as u32, case.number("ranks_per_node") as u32);
        let [rings, trees] = ["ring_orders", "tree_orders"].map(|column| orders(case.text(column)));
        let orders = Arc::new(Orders::new(rings, trees, case.text("pattern").parse().unwrap()));
        let orders = vec![orders; nodes as usize];
        let count = rccl_count(&case, false, &["min_nchannels", "max_nchannels"]);
        let channels =
            Channels::new(Wiring::even(nodes * ranks, nodes), orders, count.sources, false).unwrap();
        assert_eq!(channels.count() as i64, case.number("channels"), "{case:?}");
        cases.insert(case.number("case"), channels);
    }
    let rows = golden::rows("postset.csv");
    assert!(rows.len() > 1000);
    for row in rows {
        let (channels, channel, rank) =
            (&cases[&row.number("case")], row.number("channel") as usize, row.number("rank") as u32);
        let peer = |column| u32::try_from(row.number(column)).ok();
        assert_eq!(
            channels.ring_neighbours(channel, rank).map(Some),
            ["ring_prev", "ring_next"].map(peer),
            "{row:?}"
        );
        let down = ["tree_down0", "tree_down1", "tree_down2"].into_iter().filter_map(peer).collect();
        assert_eq!(channels.tree(channel, rank), TreeNode { up: peer("tree_up"), down }, "{row:?}");
        assert_eq!(Some(channels.tree_depth()), peer("tree_depth"), "{row:?}");
    }
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn collnet_heads_match_the_corpus() {
    let rows = golden::rows("collnet_direct.csv");
    assert!(rows.len() > 90);
    for row in rows {
        let nodes = row.number("nodes") as u32;
        let (ranks, heads) = (nodes * row.number("ranks_per_node") as u32, orders(row.text("head_orders")));
        let others = Orders::new(heads.clone(), heads.clone(), GraphPattern::Tree);
        let orders = Arc::new(Orders { collnet_heads: heads, ..others });
        let orders = vec![orders; nodes as usize];
        let sources = vec![ChannelSource { searched: 0, second_tree: false }];
        let channels = Channels::new(Wiring::even(ranks, nodes), orders, sources, false).unwrap();
        let place = channels.collnet_direct(row.number("rank") as u32);
        let found = [
            place.heads as i64,
            place.head.map_or(-1, |head| head as i64),
            place.shift as i64,
            place.depth.into(),
        ];
        assert_eq!(
            found,
            ["n_heads", "head_rank", "shift", "depth"].map(|column| row.number(column)),
            "{row:?}"
        );
        assert_eq!(place.head.is_some(), row.number("out") == i64::from(ranks), "{row:?}");
        assert_eq!(
            [words(place.up), words(place.down)],
            ["up", "down"].map(|column| row.text(column)),
            "{row:?}"
        );
    }
}
