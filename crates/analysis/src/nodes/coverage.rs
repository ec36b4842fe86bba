//! What a run leaves open: whatever was neither named as bad, nor measured and found good.

use std::collections::BTreeSet;

use collbench_core::collective::names::counted;
use collbench_run::{Run, host_of};

use super::Finding;
use super::faults::FaultyCell;
use super::grade::Health;
use super::node_list::{NodeList, is_far_narrower};
use super::scores::{Score, Table};
use super::words;
use crate::grouped;
use crate::wording::listed;

/// Times that would not show a group at this share of the median clear nothing.
const MIN_VISIBLE_SHARE: f64 = 0.25;

/// A sentence for each gap.
pub fn gaps(
    run: &Run,
    tables: &[Table],
    findings: &[Finding],
    faults: &[FaultyCell],
    node_list: &NodeList,
) -> Vec<String> {
    let mut gaps = run.missing.clone();
    let named = BTreeSet::from_iter(findings.iter().filter_map(Finding::bad_node));
    let nodes =
        BTreeSet::from_iter(node_list.nodes.iter().map(String::as_str).filter(|it| !named.contains(it)));
    // The only group of its kind has no like in any run, so its nodes are judged by their other groups.
    let is_alone = |table: &&Table| matches!(&table.scores[..], [only] if only.busbw_gb_s.is_some());
    gaps.extend(
        tables.iter().filter(|table| !is_alone(table)).flat_map(|table| unjudged_nodes(table, &nodes)),
    );
    gaps.extend(tables.iter().filter_map(too_noisy));
    gaps.extend(short_nodes(node_list, &nodes).into_iter().filter(|_| !tables.is_empty()));

    let accounted =
        BTreeSet::from_iter(tables.iter().flat_map(|it| &it.faults.shared).map(|row| row.cell.number));
    let is_open = |it: &&FaultyCell| {
        !accounted.contains(&it.cell) && it.hosts.iter().all(|node| !named.contains(node.as_str()))
    };
    let open = faults.iter().filter(is_open).count();
    if open > 0 && !tables.is_empty() {
        gaps.push(format!("No node is known to be the cause of {} that went wrong", counted(open, "cell")));
    }
    gaps
}

/// Those of `nodes` that ran on fewer GPUs than others with their model did. The rest may be lost, and were not measured.
fn short_nodes(node_list: &NodeList, nodes: &BTreeSet<&str>) -> Vec<String> {
    let with_gpus = node_list
        .sizes
        .iter()
        .filter_map(|(node, &ranks)| Some((node_list.models.0.get(host_of(node))?, (node, ranks))));
    let mut sentences = Vec::new();
    for alike in grouped(with_gpus).into_values() {
        let most = alike.iter().map(|&(_, ranks)| ranks).max().unwrap_or(0);
        let are_few = 2 * alike.iter().filter(|&&(_, ranks)| ranks < most).count() < alike.len();
        let nodes_of = grouped(alike.iter().map(|&(node, ranks)| (ranks, node)));
        for (node, ranks) in alike.into_iter().filter(|(node, _)| nodes.contains(node.as_str())) {
            let tested = node_list.tested_sizes.range((node.clone(), 0)..(node.clone(), most)).map(|it| it.1);
            let near = tested.chain([ranks]).find(|&it| it < most && !is_far_narrower(it, most));
            sentences.extend(
                near.or((ranks < most && (are_few || nodes_of[&ranks].len() == 1)).then_some(ranks)).map(
                    |ranks| {
                        format!(
                            "{node} ran {}, and others {most}: it may have lost a GPU",
                            counted(ranks, "rank")
                        )
                    },
                ),
            );
        }
    }
    sentences
}

fn too_noisy(table: &Table) -> Option<String> {
    let percent = 100.0 * table.slow_below.filter(|&share| share < MIN_VISIBLE_SHARE)?;
    Some(format!(
        "every node under `--split {}`: the times are so unsteady that only a group below {percent:.0}% of the median \
         would show. Measure again, with a longer --cell-time",
        table.split
    ))
}

/// Those of `nodes` that are in no good group of the table, by cause.
fn unjudged_nodes(table: &Table, nodes: &BTreeSet<&str>) -> Vec<String> {
    let members =
        table.scores.iter().flat_map(|it| it.location.nodes.iter().map(move |node| (node.as_str(), it)));
    let groups_of = grouped(members);
    let by_cause = grouped(nodes.iter().filter_map(|&node| {
        let groups = groups_of.get(node).map_or(&[][..], Vec::as_slice);
        (!groups.iter().any(|group| group.is_good() && !group.is_uneven) || is_always_bad(groups))
            .then(|| (cause(groups), node))
    }));
    let sentence = |(cause, nodes): (String, Vec<&str>)| {
        format!("{} under `--split {}`: {cause}", listed(&nodes), table.split)
    };
    by_cause.into_iter().map(sentence).collect()
}

/// One group may be a little slow by chance, but not each of several.
fn is_always_bad(groups: &[&Score]) -> bool {
    groups.len() > 1 && groups.iter().all(|group| group.is_bad())
}

/// Why none of a node's groups clears it.
fn cause(groups: &[&Score]) -> String {
    let Some(mildest) =
        groups.iter().min_by_key(|it| (it.health == Health::Severe, it.health == Health::Unknown))
    else {
        return "never in a group".into();
    };
    match (mildest.health, mildest.lacks) {
        _ if groups.iter().any(|it| it.is_good()) && !is_always_bad(groups) => "normal only beside nodes with another number of GPUs".into(),
        _ if mildest.health == Health::Severe || is_always_bad(groups) => "only in groups that were bad, perhaps through other nodes".into(),
        (_, Some(scope)) => format!("no time{}", words::scope(scope)),
        (Health::Unknown, None) => "no time that a like group has too".into(),
        _ => "far slower than the others, but too unsteady to be sure. Measure again, with a longer --cell-time".into(),
    }
}
