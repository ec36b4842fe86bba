//! Finds sets of nodes that are normal among themselves and bad with each other, as behind different switches.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use super::grade::Health;
use super::scores::Score;
use crate::grouped;

/// Two sets of two nodes have this many pairs between them.
const MIN_BAD_PAIRS: usize = 4;
/// So many tell even if none is bad beyond doubt.
const MIN_MILD_PAIRS: usize = 20;
/// Sides that follow from few rounds must be borne out by this many further pairs, and by all but this share of them.
const MIN_CHECKS: usize = 6;
const MOST_CONFLICTS: f64 = 0.1;

pub struct Sets<'a> {
    /// The largest first.
    pub members: Vec<Vec<&'a str>>,
    /// The pairs of two different sets.
    pub between: Vec<&'a Score<'a>>,
    /// The groups that are bad because of the sets, or may be, and so speak against no node.
    pub explained: BTreeSet<u32>,
}

/// Each node's pairs, with its partners' numbers.
type Partners<'a> = Vec<Vec<(usize, &'a Score<'a>)>>;

/// Nodes that are mostly good with each other.
struct Cluster {
    label: usize,
    nodes: Vec<usize>,
    /// The other cluster in each of its bad pairs.
    bad_with: Vec<usize>,
}

/// The number of each cluster's set, by its label.
type SetOf = HashMap<usize, usize>;

/// `pairs` are those of one rail, or of whole nodes.
pub fn find<'a>(pairs: &[([&'a str; 2], &'a Score<'a>)]) -> Option<Sets<'a>> {
    if pairs.iter().filter(|(_, pair)| pair.is_bad()).count() < MIN_BAD_PAIRS {
        return None;
    }
    let names = Vec::from_iter(BTreeSet::from_iter(pairs.iter().flat_map(|&(ends, _)| ends)));
    let number = |name| names.partition_point(|&other| other < name);
    let pairs = Vec::from_iter(pairs.iter().map(|&(ends, pair)| (ends.map(number), pair)));
    let mut partners: Partners = vec![Vec::new(); names.len()];
    for &([a, b], pair) in &pairs {
        partners[a].push((b, pair));
        partners[b].push((a, pair));
    }
    let clusters = with_bad_partners(&clusters(&partners), &partners);
    // A node that is good with no other is in no set.
    let joined = || clusters.iter().filter(|cluster| cluster.nodes.len() > 1);
    let placed =
        |sets: &SetOf| joined().filter(|it| sets.contains_key(&it.label)).map(|it| it.nodes.len()).sum();
    let sets = two_sides(&clusters).into_iter().chain([all_apart(&clusters)]).max_by_key(placed)?;
    if !is_most(placed(&sets), joined().map(|cluster| cluster.nodes.len()).sum()) {
        return None;
    }
    let mut labels = vec![None; names.len()];
    for cluster in joined() {
        cluster.nodes.iter().for_each(|&node| labels[node] = sets.get(&cluster.label).copied());
    }

    let of_sets = pairs.iter().filter_map(|&([a, b], pair)| Some((labels[a]? != labels[b]?, pair)));
    let (between, within): (Vec<_>, Vec<_>) = of_sets.partition(|&(is_between, _)| is_between);
    let between = Vec::from_iter(between.into_iter().map(|(_, pair)| pair));
    let bad_within = within.iter().filter(|(_, pair)| pair.is_bad()).count();
    // A round with no good pair may have been slow as a whole.
    let rounds =
        BTreeSet::from_iter(pairs.iter().filter(|(_, it)| !it.is_bad()).map(|(_, it)| it.location.round));
    if !are_convincing(&between, bad_within, &rounds) {
        return None;
    }
    let members = grouped(labels.iter().zip(&names).filter_map(|(&label, &name)| Some((label?, name))));
    let mut members = Vec::from_iter(members.into_values());
    members.sort_by_key(|set| (Reverse(set.len()), set[0]));
    // A node that is in no set is bad only if it has met every set. Otherwise it may belong to one that it has not.
    let may_belong = |&node: &usize| {
        let met = BTreeSet::from_iter(partners[node].iter().filter_map(|&(partner, _)| labels[partner]));
        labels[node].is_none() && met.len() < members.len()
    };
    let undecided =
        (0..names.len()).filter(may_belong).flat_map(|node| &partners[node]).map(|&(_, pair)| pair);
    let explained = between.iter().copied().chain(undecided).filter(|pair| pair.is_bad());
    Some(Sets { explained: explained.map(|pair| pair.group).collect(), members, between })
}

/// Most pairs between the sets are bad, and they are most of the bad pairs. Only `rounds` count towards their number.
fn are_convincing(between: &[&Score], bad_within: usize, rounds: &BTreeSet<Option<u32>>) -> bool {
    let bad = between.iter().filter(|pair| pair.is_bad()).count();
    let telling = |least: Health| {
        between.iter().filter(|pair| pair.health >= least && rounds.contains(&pair.location.round)).count()
    };
    is_most(bad, between.len())
        && is_most(bad, bad + bad_within)
        && (telling(Health::Severe) >= MIN_BAD_PAIRS || telling(Health::Slow) >= MIN_MILD_PAIRS)
}

fn is_most(part: usize, whole: usize) -> bool {
    4 * part >= 3 * whole
}

/// Correlation clustering: nodes move and clusters merge for as long as that puts more good pairs than bad ones inside
/// clusters. Gives each node's cluster.
fn clusters(partners: &Partners) -> Vec<usize> {
    let mut labels = Vec::from_iter(0..partners.len());
    // By how many the good pairs of some nodes outnumber their bad ones, for each cluster of their partners.
    let balances = |nodes: &[usize], labels: &[usize]| {
        let mut balances = BTreeMap::<usize, i32>::new();
        for &(partner, pair) in nodes.iter().flat_map(|&node| &partners[node]) {
            *balances.entry(labels[partner]).or_default() += if pair.is_bad() { -1 } else { 1 };
        }
        balances
    };
    let (mut unused_label, mut has_changed) = (labels.len(), true);
    while std::mem::take(&mut has_changed) {
        for node in 0..labels.len() {
            let mut balances = balances(&[node], &labels);
            balances.insert(unused_label, 0);
            let own = balances.get(&labels[node]).copied().unwrap_or(0);
            if let Some((label, _)) = balances.into_iter().filter(|it| it.1 > own).max_by_key(|it| it.1) {
                (labels[node], unused_label, has_changed) = (label, unused_label + 1, true);
            }
        }
        let mut grown = BTreeSet::new();
        for (own, nodes) in grouped(labels.iter().copied().zip(0..)) {
            let others =
                balances(&nodes, &labels).into_iter().filter(|&(label, sum)| label != own && sum > 0);
            if let Some((label, _)) = others.max_by_key(|it| it.1).filter(|_| !grown.contains(&own)) {
                nodes.iter().for_each(|&node| labels[node] = label);
                grown.insert(label);
                has_changed = true;
            }
        }
    }
    labels
}

/// The largest first.
fn with_bad_partners(labels: &[usize], partners: &Partners) -> Vec<Cluster> {
    let cluster = |(label, nodes): (usize, Vec<usize>)| {
        let bad = nodes.iter().flat_map(|&node| &partners[node]).filter(|(_, pair)| pair.is_bad());
        let bad_with = bad.map(|&(partner, _)| labels[partner]).filter(|&other| other != label).collect();
        Cluster { label, nodes, bad_with }
    };
    let mut clusters = Vec::from_iter(grouped(labels.iter().copied().zip(0..)).into_iter().map(cluster));
    clusters.sort_by_key(|cluster| Reverse(cluster.nodes.len()));
    clusters
}

/// The clusters of which each is bad with every other. One that has not met a larger one may be a part of it.
fn all_apart(clusters: &[Cluster]) -> SetOf {
    let mut apart = SetOf::new();
    for cluster in clusters.iter().filter(|cluster| cluster.nodes.len() > 1) {
        let met = BTreeSet::from_iter(&cluster.bad_with);
        if apart.keys().all(|label| met.contains(label)) {
            apart.insert(cluster.label, cluster.label);
        }
    }
    apart
}

/// After few rounds, a set is many clusters that never met. If there are two sets, each bad pair still joins opposite ones.
fn two_sides(clusters: &[Cluster]) -> Option<SetOf> {
    let by_label = HashMap::<_, _>::from_iter(clusters.iter().map(|cluster| (cluster.label, cluster)));
    let (mut sides, mut queue) = (SetOf::new(), VecDeque::from([(clusters.first()?, 0)]));
    let (mut pairs, mut conflicts) = (0, 0);
    while let Some((cluster, side)) = queue.pop_front() {
        if sides.contains_key(&cluster.label) {
            continue;
        }
        sides.insert(cluster.label, side);
        for label in &cluster.bad_with {
            match (sides.get(label), by_label[label]) {
                (Some(&other), _) => (pairs, conflicts) = (pairs + 1, conflicts + usize::from(other == side)),
                // A single node may be bad with both sides, so it decides only what nothing else does.
                (None, next) if next.nodes.len() == 1 => queue.push_back((next, 1 - side)),
                (None, next) => queue.push_front((next, 1 - side)),
            }
        }
    }
    // One pair for each cluster only chose its side.
    let checks = pairs + 1 - sides.len();
    (checks >= MIN_CHECKS && conflicts as f64 <= MOST_CONFLICTS * checks as f64).then_some(sides)
}
