//! Tells a bad end of a pair from its partner, and both from a bad link between them.

use std::collections::{BTreeMap, BTreeSet};

use super::grade::Health;
use super::scores::Score;
use crate::grouped;

/// A node, or one rail of it.
pub type End<'a> = (&'a str, Option<u32>);

/// A pair's ends, and how it did.
type Pair<'a> = ([End<'a>; 2], &'a Score<'a>);

/// The pairs that an end was in, each with its partner.
type Partners<'a> = Vec<(End<'a>, &'a Score<'a>)>;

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
    let mut rounds = grouped(pairs.iter().map(|&(_, it)| (it.location.round, it)));
    rounds.retain(|round, pairs| round.is_some() && pairs.len() > 1 && pairs.iter().all(|it| it.is_bad()));
    let is_reference =
        |end: &End<'a>, pair: &Score| cleared.contains(end) && !rounds.contains_key(&pair.location.round);
    pairs.retain(|(_, it)| {
        !it.is_bad() || it.location.round.is_none_or(|round| !blame.rounds.contains_key(&round))
    });

    let partners_of = grouped(pairs.iter().flat_map(|&([a, b], score)| [(a, (b, score)), (b, (a, score))]));
    for (&end, partners) in partners_of.iter().filter(|(_, partners)| is_at_fault(partners, is_reference)) {
        blame.ends.insert(end, partners.iter().map(|&(_, score)| score).collect());
    }
    for (ends, score) in pairs.into_iter().filter(|(_, score)| score.health == Health::Severe) {
        if ends.iter().all(|end| !blame.ends.contains_key(end)) {
            let is_link = ends.iter().all(|end| is_reference(end, score));
            if is_link { &mut blame.links } else { &mut blame.undecided }.push(score);
        }
    }
    blame
}

/// The rounds in which most pairs of ends that did well at some time are bad, and two of them beyond doubt.
fn bad_rounds<'a>(pairs: &[Pair<'a>], cleared: &BTreeSet<End>) -> BTreeMap<u32, Vec<&'a Score<'a>>> {
    let of_cleared = pairs.iter().filter(|(ends, _)| ends.iter().all(|end| cleared.contains(end)));
    let mut rounds = grouped(of_cleared.filter_map(|&(_, score)| Some((score.location.round?, score))));
    rounds.retain(|_, pairs| {
        let [bad, severe] =
            [Health::Slow, Health::Severe].map(|least| pairs.iter().filter(|it| it.health >= least).count());
        2 * bad > pairs.len() && severe >= 2
    });
    rounds
}

/// Only a partner that has done well with someone is a reference. An end is at fault if it is bad with all of its two
/// or more partners and one is a reference. Otherwise it must be bad with most references: three, or two beyond doubt.
fn is_at_fault<'a>(partners: &Partners<'a>, is_reference: impl Fn(&End<'a>, &Score) -> bool) -> bool {
    let with_references = || partners.iter().filter(|(partner, pair)| is_reference(partner, pair));
    let [bad, severe] = [Health::Slow, Health::Severe]
        .map(|least| with_references().filter(|(_, it)| it.health >= least).count());
    match partners.iter().all(|(_, score)| score.is_bad()) {
        true => partners.len() >= 2 && bad >= 1,
        false => (bad >= 3 || severe >= 2) && 2 * bad > with_references().count(),
    }
}

fn ends<'a>(score: &Score<'a>) -> Option<[End<'a>; 2]> {
    let [first, second] = &score.location.nodes[..] else { return None };
    Some([first, second].map(|node| (node.as_str(), score.location.rail)))
}
