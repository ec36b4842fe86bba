//! Tells a bad end of a pair from its partner, and both from a bad link between them.

use std::collections::{BTreeMap, BTreeSet};

use super::standings::{Health, Standing};

/// A node, or one rail of it.
pub type End<'a> = (&'a str, Option<u32>);

/// The pairs that an end was in, each with its partner.
type Record<'a> = Vec<(End<'a>, &'a Standing<'a>)>;

#[derive(Default)]
pub struct Blame<'a> {
    /// Each bad end, with all of its pairs.
    pub ends: BTreeMap<End<'a>, Vec<&'a Standing<'a>>>,
    /// Bad pairs whose ends both did well with others.
    pub links: Vec<&'a Standing<'a>>,
    /// Bad pairs in which either end or the link may be at fault.
    pub undecided: Vec<&'a Standing<'a>>,
}

pub fn assign<'a>(standings: &'a [Standing<'a>]) -> Blame<'a> {
    let judged = standings.iter().filter(|standing| standing.health != Health::Unknown);
    let pairs = Vec::from_iter(judged.filter_map(|standing| Some((ends(standing)?, standing))));
    let mut records: BTreeMap<End, Record> = BTreeMap::new();
    for &([first, second], standing) in &pairs {
        records.entry(first).or_default().push((second, standing));
        records.entry(second).or_default().push((first, standing));
    }
    let has_done_well = |record: &Record| record.iter().any(|(_, standing)| !standing.is_bad());
    let cleared =
        BTreeSet::from_iter(records.iter().filter(|(_, record)| has_done_well(record)).map(|(&end, _)| end));

    let mut blame = Blame::default();
    for (&end, record) in records.iter().filter(|(_, record)| is_guilty(record, &cleared)) {
        blame.ends.insert(end, record.iter().map(|&(_, standing)| standing).collect());
    }
    for (ends, standing) in pairs.into_iter().filter(|(_, standing)| standing.health == Health::Grave) {
        if ends.iter().all(|end| !blame.ends.contains_key(end)) {
            let is_link = ends.iter().all(|end| cleared.contains(end));
            if is_link { &mut blame.links } else { &mut blame.undecided }.push(standing);
        }
    }
    blame
}

/// Only a partner that has done well with someone is a witness. An end is guilty if it is bad with all of its two or more
/// partners and one is a witness. Otherwise it must be bad with most witnesses: three of them, or two beyond doubt.
fn is_guilty(record: &Record, cleared: &BTreeSet<End>) -> bool {
    let witnessed = || record.iter().filter(|(partner, _)| cleared.contains(partner));
    let [bad, grave] =
        [Health::Slow, Health::Grave].map(|least| witnessed().filter(|(_, it)| it.health >= least).count());
    match record.iter().all(|(_, standing)| standing.is_bad()) {
        true => record.len() >= 2 && bad >= 1,
        false => (bad >= 3 || grave >= 2) && 2 * bad > witnessed().count(),
    }
}

fn ends<'a>(standing: &Standing<'a>) -> Option<[End<'a>; 2]> {
    let [first, second] = &standing.venue.nodes[..] else { return None };
    Some([first, second].map(|node| (node.as_str(), standing.venue.rail)))
}
