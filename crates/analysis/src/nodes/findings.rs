//! Combines what one engine's nodes, rails and pairs show into findings.

use std::collections::{BTreeMap, BTreeSet};

use collbench_run::Split;

use super::blame::{self, Blame};
use super::grade::Health;
use super::node_list::NodeList;
use super::scores::{Score, Table};
use super::sets::Sets;
use super::words::{self, share};
use super::{Finding, Kind};
use crate::grouped;
use crate::wording::listed;

/// A rail accounts for a node's slow pairs if it is at most this much faster than they are.
const RAIL_ALLOWANCE: f64 = 1.15;

pub struct Diagnosis<'a> {
    tables: &'a [&'a Table<'a>],
    node_list: &'a NodeList<'a>,
    pairs: Blame<'a>,
    rail_pairs: Blame<'a>,
    /// The nodes that are bad by themselves, with the worst group that shows it.
    inside: BTreeMap<&'a str, &'a Score<'a>>,
    rails: usize,
}

impl<'a> Diagnosis<'a> {
    pub fn new(tables: &'a [&'a Table<'a>], node_list: &'a NodeList<'a>) -> Self {
        let blame = |split| {
            let table = tables.iter().find(|table| table.split == split);
            table.map(|table| blame::assign(&table.scores)).unwrap_or_default()
        };
        let mut severe = Vec::from_iter(tables.iter().flat_map(|table| &table.scores));
        severe.retain(|score| score.health == Health::Severe && score.location.nodes.len() == 1);
        severe.sort_by(|a, b| share(&[b]).total_cmp(&share(&[a])));
        let inside = severe.into_iter().map(|score| (score.location.nodes[0].as_str(), score)).collect();
        let rails =
            tables.iter().flat_map(|table| &table.scores).filter_map(|score| score.location.rail).max();
        let rails = rails.map_or(0, |last| last as usize + 1);
        Self {
            tables,
            node_list,
            rails,
            pairs: blame(Split::Pairs),
            rail_pairs: blame(Split::RailPairs),
            inside,
        }
    }

    pub fn conclude(&self) -> Vec<Finding> {
        let ends = self.pairs.ends.keys().chain(self.rail_pairs.ends.keys()).map(|&(node, _)| node);
        let named = BTreeSet::from_iter(ends.chain(self.inside.keys().copied()));
        let mut findings = Vec::from_iter(named.iter().flat_map(|node| self.about_node(node, named.len())));
        let is_unexplained =
            |score: &Score| score.location.nodes.iter().all(|it| !named.contains(it.as_str()));

        // Of a pair and its rails, the pair speaks first.
        let mut seen = BTreeSet::new();
        let blames = [&self.pairs, &self.rail_pairs];
        let links = blames.iter().flat_map(|blame| &blame.links).map(|&pair| (Kind::Link, pair));
        let undecided = blames.iter().flat_map(|blame| &blame.undecided).map(|&pair| (Kind::Pair, pair));
        for (kind, pair) in links.chain(undecided).filter(|(_, pair)| is_unexplained(pair)) {
            if seen.insert(&pair.location.nodes) {
                let (rail, evidence) = (pair.location.rail, words::of_pair(kind, pair));
                findings.push(self.node_list.finding(
                    kind,
                    &pair.location.nodes,
                    rail,
                    share(&[pair]),
                    evidence,
                ));
            }
        }

        for table in self.tables.iter().filter(|table| !table.split.has_rounds()) {
            for group in table.scores.iter().filter(|it| it.health == Health::Severe && is_unexplained(it)) {
                if !seen.iter().any(|pair| pair.iter().all(|node| group.location.nodes.contains(node))) {
                    findings.push(self.about_group(table.split, group));
                }
            }
        }
        for (blame, split) in blames.into_iter().zip([Split::Pairs, Split::RailPairs]) {
            findings.extend(blame.rounds.iter().map(|(round, pairs)| {
                let name = format!("round {round} of --split {split}");
                self.without_nodes(Kind::Round, name, share(pairs), words::of_round(pairs))
            }));
            if let Some(table) = self.table(split).filter(|_| !blame.scattered.is_empty()) {
                let name =
                    format!("{} of {} groups of --split {split}", blame.scattered.len(), table.scores.len());
                let evidence = words::of_scattered(&blame.scattered);
                findings.push(self.without_nodes(Kind::Shared, name, share(&blame.scattered), evidence));
            }
        }
        findings.extend(self.tables.iter().flat_map(|table| self.shared(table)));
        findings.extend(self.about_sets());
        findings
    }

    /// One finding for the same sets, whether whole nodes show them or rails.
    fn about_sets(&self) -> Vec<Finding> {
        let all = self.pairs.sets.iter().chain(&self.rail_pairs.sets);
        let finding = |(members, alike): (&Vec<Vec<&str>>, Vec<&Sets>)| {
            let rails = Vec::from_iter(alike.iter().filter_map(|it| it.between[0].location.rail));
            let between = &alike[0].between;
            let (name, evidence) =
                words::of_sets(members, between, if rails.len() < self.rails { &rails } else { &[] });
            let sets =
                Vec::from_iter(members.iter().map(|set| Vec::from_iter(set.iter().map(|&it| it.to_owned()))));
            Finding {
                nodes: sets.concat(),
                sets,
                ..self.without_nodes(Kind::Sets, name, share(between), evidence)
            }
        };
        grouped(all.map(|sets| (&sets.members, sets))).into_iter().map(finding).collect()
    }

    /// The slow pairs that no finding names one by one.
    pub fn unnamed_pairs(&self) -> impl Iterator<Item = &'a Score<'a>> {
        let between = [&self.pairs, &self.rail_pairs]
            .into_iter()
            .flat_map(|blame| blame.sets.iter().flat_map(|sets| &sets.between).chain(&blame.scattered));
        between.copied().filter(|pair| pair.is_bad() && pair.fault.is_none())
    }

    /// The node itself if the fault is inside it or on most of its rails, and otherwise each NIC that is known to be bad.
    fn about_node(&self, node: &'a str, named_nodes: usize) -> Vec<Finding> {
        let (inside, pairs) = (self.inside.get(node), self.pairs.ends.get(&(node, None)));
        let own_rails = self.rail_pairs.ends.range((node, Some(0))..=(node, Some(u32::MAX)));
        let mut rails = Vec::from_iter(own_rails.filter_map(|(&(_, rail), pairs)| Some((rail?, pairs))));
        let mut hint = None;
        if let Some(pairs) = pairs.filter(|_| inside.is_none() && self.table(Split::RailPairs).is_none()) {
            let slow = self.rails_as_slow_as(pairs);
            // With several of each, nothing says which rail belongs to which node.
            match slow.len() == 1 || named_nodes == 1 {
                true => rails.extend(slow.iter().map(|&rail| (rail, pairs))),
                false => hint = words::of_unplaced_rails(&slow),
            }
        }
        let is_on_few_rails = !rails.is_empty() && 2 * rails.len() <= self.rails;
        if is_on_few_rails && rails.iter().all(|(_, pairs)| self.clears_gpus(node, share(pairs))) {
            let nic = |(rail, pairs): (u32, &Vec<_>)| {
                self.node_list.finding(Kind::Nic, &[node], Some(rail), share(pairs), words::of_end(pairs))
            };
            return rails.into_iter().map(nic).collect();
        }
        let numbers = Vec::from_iter(rails.iter().map(|&(rail, _)| rail).filter(|_| is_on_few_rails));
        let hint = hint.or(words::of_few_rails(&numbers, inside.is_none() && self.uses_nics()));
        let on_rails = Vec::from_iter(rails.iter().flat_map(|(_, pairs)| pairs.iter().copied()));
        let across = pairs.map(|pairs| (share(pairs), words::of_end(pairs)));
        let across = across
            .or((!rails.is_empty()).then(|| (share(&on_rails), words::of_rails(&on_rails, rails.len()))));
        let inside = inside.map(|&group| (share(&[group]), words::of_inside(group)));
        let (shares, mut clauses): (Vec<f64>, Vec<String>) = across.into_iter().chain(inside).unzip();
        clauses.extend(hint.into_iter().chain(words::of_size(node, self.node_list)));
        let least = shares.into_iter().fold(f64::INFINITY, f64::min);
        let rail = if let [only] = numbers[..] { Some(only) } else { None };
        vec![self.node_list.finding(Kind::Node, &[node], rail, least, clauses.join("; "))]
    }

    /// A slow GPU slows its rail just as its NIC would. Only the node's own group, which uses every GPU and no NIC, tells
    /// them apart: it must be normal, and nearer to the median than to the rail's share of it.
    fn clears_gpus(&self, node: &str, rail_share: f64) -> bool {
        let mut alone = self.table(Split::Node).into_iter().flat_map(|table| &table.scores);
        let is_clear = |it: &Score| it.is_good() && !it.is_bad() && it.ratio > Some(rail_share.sqrt());
        self.uses_nics()
            && !self.inside.contains_key(node)
            && alone.any(|it| it.location.nodes == [node] && is_clear(it))
    }

    fn uses_nics(&self) -> bool {
        self.tables.iter().all(|table| table.uses_nics)
    }

    /// What most of a table's groups have in common.
    fn shared(&self, table: &Table) -> Vec<Finding> {
        let faults = words::of_shared_faults(table).map(|(name, evidence)| (name, 0.0, evidence));
        let speed = table.leader.map(|(location, ratio, scope)| {
            (
                format!("most groups of --split {}", table.split),
                1.0 / ratio,
                words::of_leader(location, ratio, scope),
            )
        });
        let finding = |(name, share, evidence)| self.without_nodes(Kind::Shared, name, share, evidence);
        faults.into_iter().chain(speed).map(finding).collect()
    }

    fn without_nodes(&self, kind: Kind, name: String, share_of_median: f64, evidence: String) -> Finding {
        Finding { name, ..self.node_list.finding(kind, &[""; 0], None, share_of_median, evidence) }
    }

    /// A fault on all of a node's NICs would slow every rail alike, so a rail that stands out points to one GPU or NIC.
    fn rails_as_slow_as(&self, pairs: &[&Score]) -> Vec<u32> {
        let rails = self.table(Split::Rail).into_iter().flat_map(|table| &table.scores);
        let slow = rails.filter(|&rail| rail.is_bad() && share(&[rail]) <= RAIL_ALLOWANCE * share(pairs));
        slow.filter_map(|rail| rail.location.rail).collect()
    }

    fn about_group(&self, split: Split, group: &Score) -> Finding {
        let rail = group.location.rail;
        let evidence = words::of_group(group, self.tables.iter().any(|table| table.split.has_rounds()));
        let name = match rail {
            Some(rail) => format!("rail {rail}"),
            None => {
                format!("group {} of --split {split} ({})", group.group, listed(&group.location.nodes))
            }
        };
        Finding { rail, ..self.without_nodes(Kind::Group, name, share(&[group]), evidence) }
    }

    fn table(&self, split: Split) -> Option<&'a Table<'a>> {
        self.tables.iter().copied().find(|table| table.split == split)
    }
}
