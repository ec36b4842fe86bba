//! Tells a bad end of a pair from its partner, and both from a bad link between them.

use std::collections::{BTreeMap, BTreeSet};

use super::scores::{Health, Score};

/// A node, or one rail of it.
pub type End<'a> = (&'a str, Option<u32>);

/// A pair's ends, and how it did.
type Pair<'a> = ([End<'a>; 2], &'a Score<'a>);

/// The pairs that an end was in, each with its partner.
type Record<'a> = Vec<(End<'a>, &'a Score<'a>)>;

#[derive(Default)]
pub struct Blame<'a> {
    /// Each bad end, with all of its pairs.
    pub ends: BTreeMap<End<'a>, Vec<&'a Score<'a>>>,
    /// Bad pairs whose ends both did well with others.
    pub links: Vec<&'a Score<'a>>,
    /// Bad pairs in which either end or the link may be at fault.
    pub undecided: Vec<&'a Score<'a>>,
    /// The rounds that were bad as a whole, with their pairs. Those speak against no end and no link.
    pub rounds: BTreeMap<u32, Vec<&'a Score<'a>>>,
}

pub fn assign<'a>(scores: &'a [Score<'a>]) -> Blame<'a> {
    let judged = scores.iter().filter(|score| score.health != Health::Unknown);
    let mut pairs = Vec::from_iter(judged.filter_map(|score| Some((ends(score)?, score))));
    let cleared =
        BTreeSet::from_iter(pairs.iter().filter(|(_, it)| !it.is_bad()).flat_map(|&(ends, _)| ends));
    let mut blame = Blame { rounds: bad_rounds(&pairs, &cleared), ..Blame::default() };
    // A round with no good pair may have been slow as a whole, even if too few of its nodes are cleared to show it.
    let mut rounds = BTreeMap::<Option<u32>, Vec<&Score>>::new();
    pairs.iter().for_each(|&(_, it)| rounds.entry(it.location.round).or_default().push(it));
    rounds.retain(|round, pairs| round.is_some() && pairs.len() > 1 && pairs.iter().all(|it| it.is_bad()));
    let is_witness =
        |end: &End<'a>, pair: &Score| cleared.contains(end) && !rounds.contains_key(&pair.location.round);
    pairs.retain(|(_, it)| {
        !it.is_bad() || it.location.round.is_none_or(|round| !blame.rounds.contains_key(&round))
    });

    let mut records: BTreeMap<End, Record> = BTreeMap::new();
    for &([first, second], score) in &pairs {
        records.entry(first).or_default().push((second, score));
        records.entry(second).or_default().push((first, score));
    }
    for (&end, record) in records.iter().filter(|(_, record)| is_guilty(record, is_witness)) {
        blame.ends.insert(end, record.iter().map(|&(_, score)| score).collect());
    }
    for (ends, score) in pairs.into_iter().filter(|(_, score)| score.health == Health::Grave) {
        if ends.iter().all(|end| !blame.ends.contains_key(end)) {
            let is_link = ends.iter().all(|end| is_witness(end, score));
            if is_link { &mut blame.links } else { &mut blame.undecided }.push(score);
        }
    }
    blame
}

/// The rounds in which most pairs of ends that did well at some time are bad, and two of them beyond doubt.
fn bad_rounds<'a>(pairs: &[Pair<'a>], cleared: &BTreeSet<End>) -> BTreeMap<u32, Vec<&'a Score<'a>>> {
    let mut rounds = BTreeMap::<u32, Vec<&Score>>::new();
    for &(_, score) in pairs.iter().filter(|(ends, _)| ends.iter().all(|end| cleared.contains(end))) {
        score.location.round.into_iter().for_each(|round| rounds.entry(round).or_default().push(score));
    }
    rounds.retain(|_, pairs| {
        let [bad, grave] =
            [Health::Slow, Health::Grave].map(|least| pairs.iter().filter(|it| it.health >= least).count());
        2 * bad > pairs.len() && grave >= 2
    });
    rounds
}

/// Only a partner that has done well with someone is a witness. An end is guilty if it is bad with all of its two or more
/// partners and one is a witness. Otherwise it must be bad with most witnesses: three of them, or two beyond doubt.
fn is_guilty<'a>(record: &Record<'a>, is_witness: impl Fn(&End<'a>, &Score) -> bool) -> bool {
    let witnessed = || record.iter().filter(|(partner, pair)| is_witness(partner, pair));
    let [bad, grave] =
        [Health::Slow, Health::Grave].map(|least| witnessed().filter(|(_, it)| it.health >= least).count());
    match record.iter().all(|(_, score)| score.is_bad()) {
        true => record.len() >= 2 && bad >= 1,
        false => (bad >= 3 || grave >= 2) && 2 * bad > witnessed().count(),
    }
}

fn ends<'a>(score: &Score<'a>) -> Option<[End<'a>; 2]> {
    let [first, second] = &score.location.nodes[..] else { return None };
    Some([first, second].map(|node| (node.as_str(), score.location.rail)))
}
