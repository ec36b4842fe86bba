//! Graphs and channels, as lines of text and as JSON.

use collbench_core::collective::names::counted;
use collbench_topology::{Channels, Cluster, TopoGraph};
use serde::Serialize;
use serde_json::{Value, json};

/// A ring in a table is shortened to this many ranks.
const LISTED_RANKS: usize = 24;

/// The result of `topo channels`, which is too large to build as a `Value`.
#[derive(Serialize)]
pub struct Wired<'a, C> {
    channels: Vec<WiredChannel>,
    why: &'a str,
    tree_depth: u32,
    collnet: C,
}

#[derive(Serialize)]
struct WiredChannel {
    ring: Vec<u32>,
    tree: Vec<TreePlace>,
}

#[derive(Serialize)]
struct TreePlace {
    up: i64,
    down: Vec<u32>,
}

pub fn wired<'a, C>(cluster: &'a Cluster, channels: &Channels, collnet: C) -> Wired<'a, C> {
    let place = |channel, rank| {
        let place = channels.tree(channel, rank);
        TreePlace { up: place.up.map_or(-1, i64::from), down: place.down }
    };
    let wired = |channel| WiredChannel {
        ring: channels.ring(channel),
        tree: (0..cluster.ranks).map(|rank| place(channel, rank)).collect(),
    };
    Wired {
        channels: (0..channels.count()).map(wired).collect(),
        why: &cluster.count.why,
        tree_depth: channels.tree_depth(),
        collnet,
    }
}

/// Each channel's ring, and the neighbours of `rank`.
pub fn channel_lines(cluster: &Cluster, channels: &Channels, rank: u32) -> Vec<String> {
    let mut lines = vec![
        format!("{}. {}", shape(cluster), count_line(cluster)),
        format!(
            "\nNeighbours are those of rank {rank}. Trees are about {} hops deep.",
            channels.tree_depth()
        ),
        format!(
            "{:>7} {:>8} {:>6} {:>6}  {:6} {:>6}  {:14} ring",
            "channel", "searched", "prev", "next", "tree", "up", "down"
        ),
    ];
    for (channel, source) in cluster.count.sources.iter().enumerate() {
        let ([previous, next], place) =
            (channels.ring_neighbours(channel, rank), channels.tree(channel, rank));
        lines.push(format!(
            "{channel:>7} {:>8} {previous:>6} {next:>6}  {:6} {:>6}  {:14} {}",
            source.searched,
            if source.second_tree { "second" } else { "first" },
            list(place.up.as_slice()),
            list(&place.down),
            list(&channels.ring(channel))
        ));
    }
    lines
}

/// Goes through text, so that an `f32` of 1.2 does not become 1.2000000476837158.
pub fn plain(value: &impl Serialize) -> Value {
    serde_json::to_string(value)
        .and_then(|text| serde_json::from_str(&text))
        .expect("numbers and names are JSON")
}

pub fn graph_json(graph: &TopoGraph) -> Value {
    let orders = graph.channels.iter().map(|channel| json!({ "gpus": channel.gpus, "nets": channel.nets }));
    json!({
        "channels": graph.channels.len(), "pattern": graph.pattern.number(),
        "bw_intra": plain(&graph.intra_gb_s), "bw_inter": plain(&graph.inter_gb_s),
        "type_intra": graph.intra_type, "type_inter": graph.inter_type,
        "same_channels": graph.same_channels, "cross_nic": graph.cross_nic, "orders": Vec::from_iter(orders),
    })
}

pub fn graph_lines(graph: &TopoGraph) -> Vec<String> {
    let TopoGraph { pattern, intra_gb_s, intra_type, inter_gb_s, inter_type, channels, .. } = graph;
    let mut title = format!(
        "\n{pattern}: {}, each {intra_gb_s} GB/s over {intra_type}",
        counted(channels.len(), "channel")
    );
    if channels.iter().any(|channel| channel.nets.is_some()) {
        title += &format!(" inside the node and {inter_gb_s} GB/s over {inter_type} to the network");
    }
    let lines = channels.iter().enumerate().map(|(number, channel)| {
        let gpus = Vec::from_iter(channel.gpus.iter().map(u32::to_string)).join(" ");
        match channel.nets {
            Some([entry, exit]) => format!("{number:>4}  NET {entry} > GPU {gpus} > NET {exit}"),
            None => format!("{number:>4}  GPU {gpus}"),
        }
    });
    std::iter::once(title).chain(lines).collect()
}

pub fn shape(cluster: &Cluster) -> String {
    format!("{} on {}", counted(cluster.ranks, "rank"), counted(cluster.nodes, "node"))
}

pub fn count_line(cluster: &Cluster) -> String {
    format!("{}: {}", counted(cluster.count.sources.len(), "channel"), cluster.count.why)
}

pub fn list(ranks: &[u32]) -> String {
    let listed = Vec::from_iter(ranks.iter().take(LISTED_RANKS).map(u32::to_string)).join(" ");
    match ranks.len() {
        0 => "-".into(),
        1..=LISTED_RANKS => listed,
        _ => format!("{listed} … {}", ranks[ranks.len() - 1]),
    }
}
