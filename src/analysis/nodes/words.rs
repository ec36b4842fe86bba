//! The evidence of each kind of finding, and what a run's groups cannot show.

use std::collections::{BTreeMap, BTreeSet};

use super::roster::Roster;
use super::standings::{Health, Standing, Table, median};
use super::{Finding, Kind};
use crate::collective::names::counted;
use crate::run::Status;

/// A caveat lists this many nodes.
const LISTED_NODES: usize = 8;

/// The typical speed of the bad ones among `groups`, over the median. A fault counts as 0.
pub fn share(groups: &[&Standing]) -> f64 {
    let bad = groups.iter().filter(|group| group.is_bad());
    median(bad.map(|group| group.ratio.filter(|_| group.fault.is_none()).unwrap_or(0.0)).collect())
        .unwrap_or(1.0)
}

/// Such as `52% of the median`, or how the first of them went wrong.
fn state(groups: &[&Standing]) -> String {
    match groups.iter().find_map(|group| group.fault) {
        Some(Status::Wrong) => "wrong results".into(),
        Some(Status::Timeout) => "time-outs".into(),
        Some(_) => "failures".into(),
        None => format!("{:.0}% of the median", 100.0 * share(groups)),
    }
}

pub fn of_end(pairs: &[&Standing]) -> String {
    let (bad, all) = (pairs.iter().filter(|pair| pair.is_bad()).count(), pairs.len());
    let how = if pairs.iter().any(|pair| pair.fault.is_some()) { "bad" } else { "slow" };
    let which = if bad == all { "each".into() } else { bad.to_string() };
    format!("{}, {how} with {which} of {all} partners", state(pairs))
}

pub fn of_rails(pairs: &[&Standing], rails: usize) -> String {
    format!("{} on {}, with several partners", state(pairs), counted(rails, "rail"))
}

pub fn of_inside(group: &Standing) -> String {
    format!("{} among its own ranks", state(&[group]))
}

pub fn of_unplaced_rails(rails: &[u32]) -> Option<String> {
    let numbers = Vec::from_iter(rails.iter().map(u32::to_string)).join(", ");
    (!rails.is_empty())
        .then(|| format!("rails {numbers} are as slow, and --split rail-pairs tells whose NICs they are"))
}

pub fn of_pair(kind: Kind, pair: &Standing) -> String {
    let rail = pair.venue.rail.map_or(String::new(), |rail| format!(" on rail {rail}"));
    let verdict = match kind {
        Kind::Link => "though each of them is normal with other partners",
        _ => "and too few other partners tell which of them is the cause. More --rounds may",
    };
    format!("{}{rail}, {verdict}", state(&[pair]))
}

pub fn of_group(group: &Standing, has_pairs: bool) -> String {
    let advice = match has_pairs {
        true => "though its nodes are normal in pairs, so suspect the switches between them",
        false => "and --split pairs tells which node is the cause",
    };
    format!("{} on {}, {advice}", state(&[group]), counted(group.venue.nodes.len(), "node"))
}

pub fn headline(tables: &[Table], findings: usize) -> String {
    let standings = || tables.iter().flat_map(|table| &table.standings);
    let nodes =
        counted(BTreeSet::from_iter(standings().flat_map(|standing| &standing.venue.nodes)).len(), "node");
    let groups = counted(standings().count(), "group");
    if findings > 0 {
        return format!("Suspects in {groups} on {nodes}, worst first:");
    }
    let least = tables.iter().map(|table| table.slow_below).fold(1.0, f64::min);
    format!(
        "No node, NIC or link stands out in {groups} on {nodes}. A group counts as slow below {:.0}% of the median.",
        100.0 * least
    )
}

pub fn caveats(tables: &[Table], findings: &[Finding], roster: &Roster) -> Vec<String> {
    let lacks_peers =
        |table: &&Table| table.standings.iter().all(|standing| standing.health == Health::Unknown);
    let unjudged = BTreeSet::from_iter(tables.iter().filter(lacks_peers).map(|table| table.split));
    let mut caveats = Vec::from_iter(unjudged.iter().map(|split| {
        format!("Under `--split {split}`, no two like groups have times, so none can be compared.")
    }));
    caveats.extend(tables.iter().find(|table| table.split.has_rounds()).and_then(untried_links));
    caveats.extend(odd_nodes(roster).filter(|_| !tables.is_empty()));
    if findings.iter().any(|finding| matches!(finding.kind, Kind::Link | Kind::Pair | Kind::Group)) {
        caveats.push(
            "`--bad-hosts` lists the hosts of nodes and NICs, and not those of links, pairs or groups."
                .into(),
        );
    }
    caveats
}

fn untried_links(table: &Table) -> Option<String> {
    let pairs = BTreeSet::from_iter(table.standings.iter().map(|standing| &standing.venue.nodes));
    let nodes = BTreeSet::from_iter(pairs.iter().copied().flatten()).len();
    let all = nodes * nodes.saturating_sub(1) / 2;
    (pairs.len() < all).then(|| {
        format!(
            "{} of {all} pairs ran, so a bad link between others would not show. `--rounds all` tries all.",
            pairs.len()
        )
    })
}

/// A node that has lost a GPU makes groups of a shape that no other has.
fn odd_nodes(roster: &Roster) -> Option<String> {
    let mut by_size: BTreeMap<usize, BTreeSet<&str>> = BTreeMap::new();
    roster.sizes().for_each(|(node, ranks)| _ = by_size.entry(ranks).or_default().insert(node));
    let (&usual, _) = by_size.iter().max_by_key(|(_, nodes)| nodes.len())?;
    let odd = by_size.iter().filter(|&(&ranks, _)| ranks != usual);
    let mut odd = Vec::from_iter(
        odd.flat_map(|(ranks, nodes)| nodes.iter().map(move |node| format!("{node} has {ranks}"))),
    );
    if odd.len() > LISTED_NODES {
        odd.splice(LISTED_NODES.., ["and more".into()]);
    }
    (!odd.is_empty()).then(|| {
        format!(
            "Most nodes have {}, but {}. Only groups of one shape are compared.",
            counted(usual, "rank"),
            odd.join(", ")
        )
    })
}
