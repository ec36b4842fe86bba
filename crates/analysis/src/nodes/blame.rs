//! Tells a bad end of a pair from its partner, and both from a bad link between them.

use std::collections::{BTreeMap, BTreeSet};

use super::grade::Health;
use super::scores::Score;
use super::sets::{self, Sets};
use crate::grouped;
use crate::statistics::chance_of_at_least;

/// An end is not named if pairs as bad as its own are so common that some end would have them more often than this.
const FALSE_ALARM_RATE: f64 = 0.002;
/// A bad pair that is faster by less than this factor is as bad.
const AS_BAD_FACTOR: f64 = 1.1;
/// Bad pairs are one finding if there are this many, half as many are links, and they are this share of all.
const MIN_SCATTERED_PAIRS: usize = 8;
const MIN_SCATTERED_SHARE: f64 = 0.1;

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
    /// The bad pairs, in place of those two lists, if too many lie between sound ends for single links to be the cause.
    pub scattered: Vec<&'a Score<'a>>,
    /// Of whole nodes, or of each rail.
    pub sets: Vec<Sets<'a>>,
    /// The rounds that were bad as a whole, with their pairs. Those speak against no end and no link.
    pub rounds: BTreeMap<u32, Vec<&'a Score<'a>>>,
}

pub fn assign<'a>(scores: &'a [Score<'a>]) -> Blame<'a> {
    let judged = scores.iter().filter(|score| score.health != Health::Unknown);
    let mut pairs = Vec::from_iter(judged.filter_map(|score| Some((ends(score)?, score))));
    let by_rail = grouped(pairs.iter().map(|&([(a, rail), (b, _)], score)| (rail, ([a, b], score))));
    let sets = Vec::from_iter(by_rail.values().filter_map(|pairs| sets::find(pairs)));
    pairs.retain(|(_, score)| sets.iter().all(|it| !it.explained.contains(&score.group)));
    let cleared =
        BTreeSet::from_iter(pairs.iter().filter(|(_, it)| !it.is_bad()).flat_map(|&(ends, _)| ends));
    let mut blame = Blame { rounds: bad_rounds(&pairs, &cleared), sets, ..Blame::default() };
    // A round with no good pair may have been slow as a whole, even if too few of its nodes are cleared to show it.
    let mut rounds = grouped(pairs.iter().map(|&(_, it)| (it.location.round, it)));
    rounds.retain(|round, pairs| round.is_some() && pairs.len() > 1 && pairs.iter().all(|it| it.is_bad()));
    let background = Background::of(&pairs, &cleared, &rounds);
    let is_reference =
        |end: &End<'a>, pair: &Score| cleared.contains(end) && !rounds.contains_key(&pair.location.round);
    pairs.retain(|(_, it)| {
        !it.is_bad() || it.location.round.is_none_or(|round| !blame.rounds.contains_key(&round))
    });

    let partners_of = grouped(pairs.iter().flat_map(|&([a, b], score)| [(a, (b, score)), (b, (a, score))]));
    for (&end, partners) in partners_of.iter().filter(|(_, partners)| is_at_fault(partners, is_reference)) {
        if background.chance_of(partners) * partners_of.len() as f64 <= FALSE_ALARM_RATE {
            blame.ends.insert(end, partners.iter().map(|&(_, score)| score).collect());
        }
    }
    let all = pairs.len();
    for (ends, score) in pairs.into_iter().filter(|(_, score)| score.health == Health::Severe) {
        if ends.iter().all(|end| !blame.ends.contains_key(end)) {
            let is_link = ends.iter().all(|end| is_reference(end, score));
            if is_link { &mut blame.links } else { &mut blame.undecided }.push(score);
        }
    }
    let least = MIN_SCATTERED_PAIRS.max((MIN_SCATTERED_SHARE * all as f64) as usize);
    if blame.links.len() + blame.undecided.len() >= least && 2 * blame.links.len() >= least {
        blame.scattered = blame.links.drain(..).chain(blame.undecided.drain(..)).collect();
    }
    blame
}

/// How pairs do whose ends have both done well at some time. The larger a cluster, the likelier it is that chance puts
/// several of their bad pairs on one end.
struct Background {
    /// Those of the bad ones, ascending.
    speeds: Vec<f64>,
    groups: BTreeSet<u32>,
}

impl Background {
    fn of(pairs: &[Pair], cleared: &BTreeSet<End>, slow_rounds: &BTreeMap<Option<u32>, Vec<&Score>>) -> Self {
        let counts = |(ends, score): &&Pair| {
            ends.iter().all(|end| cleared.contains(end)) && !slow_rounds.contains_key(&score.location.round)
        };
        let scores = Vec::from_iter(pairs.iter().filter(counts).map(|&(_, score)| score));
        let mut speeds = Vec::from_iter(scores.iter().filter(|it| it.is_bad()).map(|it| it.speed()));
        speeds.sort_by(f64::total_cmp);
        Self { speeds, groups: scores.iter().map(|score| score.group).collect() }
    }

    /// That a sound end has as many bad pairs, and as bad ones. One other bad link never counts.
    fn chance_of(&self, partners: &Partners) -> f64 {
        let bad = Vec::from_iter(partners.iter().map(|&(_, score)| score).filter(|score| score.is_bad()));
        let mildest = bad.iter().map(|score| score.speed()).fold(0.0, f64::max);
        let own = bad.iter().filter(|score| self.groups.contains(&score.group)).count();
        let as_bad =
            self.speeds.partition_point(|&speed| speed <= AS_BAD_FACTOR * mildest).saturating_sub(own + 1);
        chance_of_at_least(bad.len(), partners.len(), as_bad as f64 / self.groups.len().max(1) as f64)
    }
}

/// The rounds in which most pairs of ends that did well at some time are bad, and two of them beyond doubt.
fn bad_rounds<'a>(pairs: &[Pair<'a>], cleared: &BTreeSet<End>) -> BTreeMap<u32, Vec<&'a Score<'a>>> {
    let of_cleared = pairs.iter().filter(|(ends, _)| ends.iter().all(|end| cleared.contains(end)));
    let mut rounds =
        grouped(of_cleared.clone().filter_map(|&(_, score)| Some((score.location.round?, score))));
    rounds.retain(|_, pairs| {
        let [bad, severe] =
            [Health::Slow, Health::Severe].map(|least| pairs.iter().filter(|it| it.health >= least).count());
        2 * bad > pairs.len() && severe >= 2
    });
    // If the other rounds are not much better, time is not the cause.
    let others =
        of_cleared.filter(|(_, it)| it.location.round.is_none_or(|round| !rounds.contains_key(&round)));
    let (bad, good): (Vec<&Pair>, Vec<_>) = others.partition(|(_, score)| score.is_bad());
    if good.is_empty() || bad.len() >= MIN_SCATTERED_PAIRS.max(good.len() / 4) {
        rounds.clear();
    }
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
