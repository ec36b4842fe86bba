//! The node-by-node matrices of a split run.

use std::collections::{BTreeMap, BTreeSet};

use collbench_run::{Split, Status};
use serde::Serialize;

use crate::nodes::{Checkup, Finding, Health, Score, SlowPair, Table};

/// The pairs of one split under one engine, with each node alone on the diagonal.
#[derive(Serialize)]
pub struct PairMatrix {
    name: String,
    nodes: Vec<String>,
    /// Those that are named as bad, or one of whose NICs is.
    bad: Vec<bool>,
    squares: Vec<Square>,
}

/// Its two nodes' indices, its slowest rail if it has rails, the share of the median, the best GB/s, what went
/// wrong, and whether it counts as slow. `page/nodes.js` has the same order.
#[derive(Serialize)]
struct Square(usize, usize, Option<u32>, Option<f32>, Option<f32>, Option<Status>, bool);

/// Those that the findings only count, or else the slowest of all that have a time.
pub fn slowest_pairs(checkup: &Checkup) -> Vec<SlowPair> {
    if !checkup.slowest_pairs.is_empty() {
        return checkup.slowest_pairs.clone();
    }
    let tables = || checkup.tables.iter().filter(|table| table.split.has_rounds());
    // NCCL's, if it ran, as for the findings.
    let engine = tables().map(|table| table.engine).max();
    let scores = tables().filter(|table| Some(table.engine) == engine).flat_map(|table| &table.scores);
    SlowPair::worst_of(scores.filter(|it| it.ratio.is_some() && it.fault.is_none()).collect())
}

pub fn matrices(checkups: &[Checkup], names: &[String]) -> Vec<PairMatrix> {
    let mut matrices = Vec::new();
    for (checkup, name) in checkups.iter().zip(names) {
        let bad = BTreeSet::from_iter(checkup.findings.iter().filter_map(Finding::bad_node));
        let is_bad = |node: &String| bad.contains(node.as_str());
        let sets =
            checkup.findings.iter().map(|it| &it.sets[..]).find(|sets| !sets.is_empty()).unwrap_or_default();
        // Without a finding, a pair that may be slow is taken for noise.
        let slow_from = if checkup.findings.is_empty() { Health::Severe } else { Health::Slow };
        for pairs in checkup.tables.iter().filter(|table| table.split.has_rounds()) {
            let alone =
                checkup.tables.iter().filter(|it| (it.engine, it.split) == (pairs.engine, Split::Node));
            let (nodes, squares) = squares(alone.chain([pairs]), sets, slow_from);
            // Groups of unlike machines have no median to be drawn against.
            if squares.iter().all(|Square(_, _, _, share, _, fault, _)| share.is_none() && fault.is_none()) {
                continue;
            }
            let run = if names.len() > 1 { format!("{name}: ") } else { String::new() };
            let name = format!("{run}{}, {}", pairs.engine, pairs.split);
            matrices.push(PairMatrix { name, bad: nodes.iter().map(is_bad).collect(), nodes, squares });
        }
    }
    matrices
}

fn squares<'a>(
    tables: impl Iterator<Item = &'a Table<'a>>,
    sets: &[Vec<String>],
    slow_from: Health,
) -> (Vec<String>, Vec<Square>) {
    let scores = Vec::from_iter(tables.flat_map(|table| &table.scores));
    let set_of = BTreeMap::from_iter(
        sets.iter().zip(0..).flat_map(|(set, at)| set.iter().map(move |node| (node, at))),
    );
    // Set by set, and gpu9 before gpu10.
    let order =
        |node: &'a String| (set_of.get(node).copied().unwrap_or(sets.len()), node.len(), node.as_str());
    let nodes =
        Vec::from_iter(BTreeSet::from_iter(scores.iter().flat_map(|it| &it.location.nodes).map(order)));
    let index = |node: &'a String| nodes.partition_point(|&other| other < order(node));
    let speed = |it: &Score| if it.fault.is_some() { -1.0 } else { it.ratio.unwrap_or(f64::INFINITY) };
    let mut worst: BTreeMap<[usize; 2], &Score> = BTreeMap::new();
    for score in scores {
        let ends =
            [score.location.nodes.first(), score.location.nodes.last()].map(|node| node.map_or(0, index));
        let kept = worst.entry(ends).or_insert(score);
        *kept = if speed(score) < speed(kept) { score } else { kept };
    }
    let square = |([first, second], it): ([usize; 2], &Score)| {
        let is_lost = it.health == Health::Unknown && !it.location.lost.is_empty();
        let [ratio, busbw_gb_s] = [it.ratio, it.busbw_gb_s].map(|value| value.map(|value| value as f32));
        Square(
            first,
            second,
            it.location.rail,
            ratio,
            busbw_gb_s,
            it.fault.or(is_lost.then_some(Status::Failed)),
            it.health >= slow_from,
        )
    };
    (nodes.iter().map(|&(.., node)| node.into()).collect(), worst.into_iter().map(square).collect())
}
