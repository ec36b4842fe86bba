//! Which ranks form each communicator of a split, and which nodes meet in each round of pairs.

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::{Error, Result};

use crate::{Location, RankDevice, Split, node_names};

/// With two bad nodes, each of them still meets two good ones, and no good one meets only bad ones.
pub const DEFAULT_ROUNDS: u32 = 3;

/// In all rounds of a split. A plan cannot have more cells than this.
const MAX_GROUPS: u64 = 1_000_000;

/// One communicator of a split. Users call it a group.
#[derive(Debug)]
pub struct Subcomm {
    pub split: Split,
    pub group: u32,
    /// The run's, in the communicator's order. It has none if too few of its nodes are left to measure it.
    pub ranks: Vec<u32>,
    pub location: Location,
    /// Its shape when the run began, which decides what cells it has.
    pub planned_shape: SubcommShape,
    /// Those of its nodes that a resumed run lacks.
    pub missing: Vec<String>,
}

/// The size of a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SubcommShape {
    pub ranks: u32,
    pub nodes: u32,
}

impl Subcomm {
    pub fn shape(&self) -> SubcommShape {
        SubcommShape { ranks: self.ranks.len() as u32, nodes: self.location.nodes.len() as u32 }
    }

    /// Whether it runs on only some of its nodes.
    pub fn is_reduced(&self) -> bool {
        !self.missing.is_empty() && !self.ranks.is_empty()
    }
}

/// The job's ranks by node.
pub struct Nodes<'a> {
    devices: &'a [RankDevice],
    ranks: Vec<Vec<u32>>,
    names: BTreeMap<u32, String>,
    /// The most ranks on a node.
    rails: u32,
}

impl<'a> Nodes<'a> {
    pub fn of(devices: &'a [RankDevice]) -> Self {
        let names = node_names(devices.iter().map(|device| (device.node, device.host.as_str())));
        let mut ranks = vec![Vec::new(); names.len()];
        devices.iter().for_each(|device| ranks[device.node as usize].push(device.rank));
        let rails = ranks.iter().map(Vec::len).max().unwrap_or(0) as u32;
        Self { devices, ranks, names, rails }
    }

    pub fn name_of_rank(&self, rank: u32) -> &str {
        &self.names[&self.devices[rank as usize].node]
    }

    /// Those of the nodes that have these ranks, each once.
    pub fn names_of(&self, ranks: &[u32]) -> Vec<String> {
        let nodes = BTreeSet::from_iter(ranks.iter().map(|&rank| self.devices[rank as usize].node));
        nodes.iter().map(|node| self.names[node].clone()).collect()
    }

    /// What is left of a sub-communicator in a job that lacks some nodes. One node cannot stand for several.
    pub fn without_missing(&self, mut subcomm: Subcomm, is_present: impl Fn(u32) -> bool) -> Subcomm {
        let (present, missing): (Vec<u32>, Vec<u32>) =
            subcomm.ranks.iter().partition(|&&rank| is_present(rank));
        if !missing.is_empty() {
            subcomm.missing = self.names_of(&missing);
            match self.names_of(&present) {
                left if left.len() >= 2 => (subcomm.ranks, subcomm.location.nodes) = (present, left),
                _ => subcomm.ranks.clear(),
            }
        }
        subcomm
    }

    /// The sub-communicators of each round. Pairs take up to `most_rounds`, and any other split takes one.
    pub fn divide(&self, split: Split, most_rounds: u32) -> Result<Vec<Vec<Subcomm>>> {
        let by = |colour: &dyn Fn(&RankDevice) -> u32| {
            let mut groups: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
            self.devices
                .iter()
                .for_each(|device| groups.entry(colour(device)).or_default().push(device.rank));
            let rail = |group| (split == Split::Rail).then_some(group);
            let subcomm = |(group, ranks)| self.subcomm(split, group, ranks, None, rail(group));
            vec![groups.into_iter().map(subcomm).collect()]
        };
        Ok(match split {
            Split::None => by(&|_| 0),
            Split::Node => by(&|device| device.node),
            Split::Rail => {
                by(&|device| self.ranks[device.node as usize].partition_point(|&it| it < device.rank) as u32)
            }
            Split::Div(ranks) => by(&|device| device.rank / ranks),
            Split::Mod(groups) => by(&|device| device.rank % groups),
            _ if self.ranks.len() < 2 => {
                let cause = "it needs two nodes or more. On one host, --virtual-nodes makes some";
                return Err(Error::invalid(format!("--split {split}"), cause));
            }
            Split::Pairs | Split::RailPairs => {
                self.check_pairs(split, most_rounds)?;
                let subcomms = |(pairs, round): (Vec<[u32; 2]>, u32)| {
                    Vec::from_iter(
                        pairs.into_iter().flat_map(|pair| self.subcomms_of_pair(split, pair, round)),
                    )
                };
                tournament(self.ranks.len() as u32).zip(0..most_rounds).map(subcomms).collect()
            }
        })
    }

    /// Refuses more groups than a plan can hold, or than 32 bits can number, before any is made.
    fn check_pairs(&self, split: Split, most_rounds: u32) -> Result<()> {
        let nodes = self.ranks.len() as u64;
        let in_a_round = nodes / 2 * if split == Split::Pairs { 1 } else { u64::from(self.rails) };
        let groups = in_a_round * (nodes.next_multiple_of(2) - 1).min(most_rounds.into());
        let cause = match groups {
            _ if in_a_round * nodes > u32::MAX.into() => "its nodes differ too much in their ranks".into(),
            ..=MAX_GROUPS => return Ok(()),
            _ => format!("its {groups} groups are over the limit of {MAX_GROUPS}. Lower --rounds"),
        };
        Err(Error::invalid(format!("--split {split}"), cause))
    }

    /// A pair's number depends on nothing but its nodes, so that runs with different rounds can be compared.
    fn subcomms_of_pair(&self, split: Split, [low, high]: [u32; 2], round: u32) -> Vec<Subcomm> {
        let number = high * (high - 1) / 2 + low;
        let [first, second] = [low, high].map(|node| &self.ranks[node as usize]);
        if split == Split::Pairs {
            return vec![self.subcomm(split, number, [&first[..], second].concat(), Some(round), None)];
        }
        let subcomm = |((&one, &other), rail)| {
            self.subcomm(split, number * self.rails + rail, vec![one, other], Some(round), Some(rail))
        };
        first.iter().zip(second).zip(0..).map(subcomm).collect()
    }

    fn subcomm(
        &self,
        split: Split,
        group: u32,
        mut ranks: Vec<u32>,
        round: Option<u32>,
        rail: Option<u32>,
    ) -> Subcomm {
        ranks.sort_unstable();
        let location = Location { round, rail, nodes: self.names_of(&ranks), lost: Vec::new() };
        let planned_shape = SubcommShape { ranks: ranks.len() as u32, nodes: location.nodes.len() as u32 };
        Subcomm { split, group, ranks, location, planned_shape, missing: Vec::new() }
    }
}

/// Rounds in which every two nodes meet once, the lower first. Of an odd number, one sits each round out.
///
/// This is the circle method. Its rounds are taken far apart, so that a node's first partners are not neighbours, who
/// might all be behind one bad switch.
fn tournament(nodes: u32) -> impl Iterator<Item = Vec<[u32; 2]>> {
    let circle = nodes.next_multiple_of(2) - 1;
    let reaches_every_round = |stride: &u32| (1..circle).all(|step| !(step * stride).is_multiple_of(circle));
    // A partner moves by twice the stride, which is then the golden section of the circle.
    let stride = ((circle * 19 / 100).max(1)..).find(reaches_every_round).unwrap_or(1);
    (0..circle).map(move |round| {
        let pivot = round * stride % circle;
        let across = (1..=circle / 2).map(|step| [(pivot + step) % circle, (pivot + circle - step) % circle]);
        let pairs = across.chain((circle < nodes).then_some([pivot, circle]));
        BTreeSet::from_iter(pairs.map(|[a, b]| [a.min(b), a.max(b)])).into_iter().collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ranks of each sub-communicator of each round, for ranks on these nodes.
    fn split_job(nodes: &[u32], split: &str) -> Vec<Vec<Vec<u32>>> {
        let device = |(rank, &node): (u32, &u32)| RankDevice {
            rank,
            node,
            host: format!("n{node}"),
            name: "cpu".into(),
            ordinal: None,
            nic: None,
        };
        let devices = Vec::from_iter((0..).zip(nodes).map(device));
        let rounds = Nodes::of(&devices).divide(split.parse().unwrap(), DEFAULT_ROUNDS).unwrap();
        rounds
            .into_iter()
            .map(|subcomms| subcomms.into_iter().map(|subcomm| subcomm.ranks).collect())
            .collect()
    }

    #[test]
    fn splits_follow_the_nodes_in_any_order_of_ranks() {
        let of = |split| split_job(&[0, 1, 0, 1, 0], split).concat();
        assert_eq!(of("node"), [vec![0, 2, 4], vec![1, 3]]);
        assert_eq!(of("rail"), [vec![0, 1], vec![2, 3], vec![4]]);
        assert_eq!(of("div:3"), [vec![0, 1, 2], vec![3, 4]]);
        assert_eq!(of("mod:3"), [vec![0, 3], vec![1, 4], vec![2]]);
        assert_eq!(of("pairs"), [vec![0, 1, 2, 3, 4]]);
        assert_eq!(of("rail-pairs"), [vec![0, 1], vec![2, 3]]);
    }

    #[test]
    fn every_two_nodes_meet_once_and_nobody_twice_in_a_round() {
        for nodes in (2..40).chain([127, 128]) {
            let mut met = BTreeSet::new();
            for pairs in tournament(nodes) {
                let playing = BTreeSet::from_iter(pairs.concat());
                assert_eq!((playing.len(), pairs.len()), (nodes as usize / 2 * 2, nodes as usize / 2));
                assert!(
                    pairs.into_iter().all(|pair| pair[0] < pair[1] && pair[1] < nodes && met.insert(pair))
                );
            }
            assert_eq!(met.len() as u32, nodes * (nodes - 1) / 2);
        }
    }

    #[test]
    fn the_default_rounds_do_not_grow_and_spread_a_nodes_partners() {
        for nodes in [4, 8, 63, 512, 1024, 2048, 16_384] {
            assert_eq!(split_job(&Vec::from_iter(0..nodes), "pairs").len(), 3);
        }
        let pairs = split_job(&Vec::from_iter(0..512), "pairs").concat();
        for node in 0..512 {
            let partners =
                pairs.iter().filter(|pair| pair.contains(&node)).map(|pair| pair[0] + pair[1] - node);
            let racks = BTreeSet::from_iter(partners.map(|partner| partner / 32));
            assert!(racks.len() >= 2, "{node} meets only {racks:?}");
        }
    }
}
