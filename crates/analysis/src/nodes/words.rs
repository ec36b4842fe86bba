//! The evidence of each kind of finding, and what a run's groups cannot show.

use std::collections::BTreeSet;

use collbench_core::collective::names::counted;
use collbench_core::collective::size;
use collbench_run::{Location, Row, Status};

use super::grade::Scope;
use super::node_list::NodeList;
use super::scores::{Score, Table};
use super::{Finding, Kind};
use crate::grouped;
use crate::statistics::upper_median;
use crate::wording::{listed, size_range};

/// Such as ` in alltoall at 4 MiB`.
pub fn scope(Scope { collective, bytes }: Scope) -> String {
    format!(" in {collective}{}", bytes.map_or(String::new(), |bytes| format!(" at {}", size::format(bytes))))
}

/// The typical speed of the bad ones among `groups`, over the median. A fault counts as 0.
pub fn share(groups: &[&Score]) -> f64 {
    let bad = groups.iter().filter(|group| group.is_bad());
    upper_median(bad.map(|group| group.speed())).unwrap_or(1.0)
}

/// Such as `52% of the median`, or how the first of them went wrong.
fn state(groups: &[&Score]) -> String {
    if let Some(status) = groups.iter().find_map(|group| group.fault) {
        return fault(status).into();
    }
    let only_in = groups.iter().find(|group| group.is_bad()).and_then(|group| group.only_in);
    format!("{:.0}% of the median{}", 100.0 * share(groups), only_in.map_or(String::new(), scope))
}

fn fault(status: Status) -> &'static str {
    match status {
        Status::Wrong => "wrong results",
        Status::Timeout => "time-outs",
        _ => "failures",
    }
}

pub fn of_end(pairs: &[&Score]) -> String {
    let (bad, all) = (pairs.iter().filter(|pair| pair.is_bad()).count(), pairs.len());
    let how = if pairs.iter().any(|pair| pair.fault.is_some()) { "bad" } else { "slow" };
    let which = if bad == all { "each".into() } else { bad.to_string() };
    format!("{}, {how} with {which} of {all} partners", state(pairs))
}

pub fn of_rails(pairs: &[&Score], rails: usize) -> String {
    format!("{} on {}, with several partners", state(pairs), counted(rails, "rail"))
}

pub fn of_inside(group: &Score) -> String {
    format!("{} among its own ranks", state(&[group]))
}

pub fn of_unplaced_rails(rails: &[u32]) -> Option<String> {
    let numbers = Vec::from_iter(rails.iter().map(u32::to_string)).join(", ");
    (!rails.is_empty())
        .then(|| format!("rails {numbers} are as slow, and --split rail-pairs tells whose they are"))
}

/// For a node that is bad on few rails, with no NIC to blame.
pub fn of_few_rails(rails: &[u32], may_be_nic: bool) -> Option<String> {
    let numbers = Vec::from_iter(rails.iter().map(u32::to_string)).join(", ");
    let noun = if rails.len() == 1 { "rail" } else { "rails" };
    let cause = match may_be_nic {
        true => "that GPU or its network, which a normal time under --split node would tell apart",
        false => "that rank",
    };
    (!rails.is_empty()).then(|| format!("it shows on {noun} {numbers}, so suspect {cause}"))
}

pub fn of_size(node: &str, node_list: &NodeList) -> Option<String> {
    let (&own, usual) = (node_list.sizes.get(node)?, node_list.usual_size?);
    (own != usual).then(|| format!("it has {}, and most nodes have {usual}", counted(own, "rank")))
}

pub fn of_round(pairs: &[&Score]) -> String {
    let bad = pairs.iter().filter(|pair| pair.is_bad()).count();
    let how = if pairs.iter().any(|pair| pair.fault.is_some()) { "bad" } else { "slow" };
    format!(
        "the whole round was {how}, with {} for {bad} of {} pairs whose nodes are normal in other rounds. Suspect other \
         traffic or a shared switch, and sweep again",
        state(pairs),
        pairs.len()
    )
}

/// The name and the evidence. `rails` are those that show it, if only some do.
pub fn of_sets(members: &[Vec<&str>], between: &[&Score], rails: &[u32]) -> (String, String) {
    let sizes = Vec::from_iter(members.iter().map(|set| set.len().to_string()));
    let sizes = match &sizes[..] {
        [first, .., last] if first == last => format!("{first} each"),
        [first @ .., last] if first.len() < 8 => format!("{} and {last}", first.join(", ")),
        _ => format!("{} to {}", sizes[sizes.len() - 1], sizes[0]),
    };
    let numbers = Vec::from_iter(rails.iter().map(u32::to_string)).join(", ");
    let rails = match rails.len() {
        0 => String::new(),
        1 => format!(" on rail {numbers}"),
        _ => format!(" on rails {numbers}"),
    };
    let evidence = format!(
        "{}{rails}, only between the sets: in {} of their {} pairs. Within each set the pairs are normal, so suspect a \
         switch or an uplink",
        usual_state(between),
        between.iter().filter(|pair| pair.is_bad()).count(),
        between.len()
    );
    (format!("{} sets of nodes, of {sizes}", members.len()), evidence)
}

pub fn of_scattered(pairs: &[&Score]) -> String {
    format!(
        "{}, between nodes that are normal with other partners. Suspect the switches or other traffic. `--rounds all` \
         shows whether the nodes form sets",
        usual_state(pairs)
    )
}

/// As `state`, where a few of many groups may have gone wrong.
fn usual_state(groups: &[&Score]) -> String {
    let (faulty, timed): (Vec<_>, Vec<_>) =
        groups.iter().filter(|it| it.is_bad()).partition(|it| it.fault.is_some());
    state(if faulty.len() > timed.len() { &faulty } else { &timed })
}

pub fn of_slow_pair(pair: &Score) -> String {
    let rail = pair.location.rail.map_or(String::new(), |rail| format!(" on rail {rail}"));
    let best = pair.busbw_gb_s.map_or(String::new(), |gb_s| format!(", and {gb_s:.2} GB/s at best"));
    let speed =
        if pair.is_bad() { state(&[pair]) } else { format!("{:.0}% of the median", 100.0 * pair.speed()) };
    format!("{speed}{rail}{best}")
}

pub fn of_leader(location: &Location, ratio: f64, only_in: Scope) -> String {
    let rail = location.rail.map_or(String::new(), |rail| format!(" on rail {rail}"));
    format!(
        "groups differ {ratio:.1}-fold{}. Most are slower than that of {}{rail}, and too few are as fast to set the standard",
        scope(only_in),
        listed(&location.nodes)
    )
}

/// Who has the faults that most of a table's groups share, and what they are.
pub fn of_shared_faults(table: &Table) -> Option<(String, String)> {
    let rows = &table.faults.shared;
    let describe = |(status, collective)| {
        let own = rows.iter().filter(|row| (row.status, row.cell.collective) == (status, collective));
        let sizes = BTreeSet::from_iter(own.map(|row| row.cell.bytes));
        Some(format!("{} in {collective} at {}", fault(status), size_range(*sizes.first()?, *sizes.last()?)))
    };
    let kinds = BTreeSet::from_iter(rows.iter().map(|row: &&Row| (row.status, row.cell.collective)));
    let what = kinds.into_iter().filter_map(describe).reduce(|all, next| format!("{all}, {next}"))?;
    let nodes = Vec::from_iter(BTreeSet::from_iter(rows.iter().flat_map(|row| &row.location.nodes)));
    let all = BTreeSet::from_iter(table.scores.iter().flat_map(|it| &it.location.nodes)).len();
    let name =
        if nodes.len() == all { "every node".into() } else { format!("{} of {all} nodes", nodes.len()) };
    Some((
        name,
        format!("{what}, on {}. Suspect what they share, such as a setting or a driver", listed(&nodes)),
    ))
}

pub fn of_pair(kind: Kind, pair: &Score) -> String {
    let rail = pair.location.rail.map_or(String::new(), |rail| format!(" on rail {rail}"));
    let verdict = match kind {
        Kind::Link => "though each of them is normal with other partners",
        _ => "and too few other partners tell which of them is the cause. More --rounds may",
    };
    format!("{}{rail}, {verdict}", state(&[pair]))
}

pub fn of_group(group: &Score, has_pairs: bool) -> String {
    let advice = match has_pairs {
        true => "though its nodes are normal in pairs, so suspect the switches between them",
        false => "and --split pairs tells which node is the cause",
    };
    format!("{} on {}, {advice}", state(&[group]), counted(group.location.nodes.len(), "node"))
}

/// It clears only the kinds of parts that were compared, and only if nothing is left open.
pub fn headline(tables: &[Table], findings: &[Finding], has_gaps: bool) -> String {
    let judged = || tables.iter().filter(|table| table.has_judged() || !findings.is_empty());
    let scores = || judged().flat_map(|table| &table.scores);
    let nodes = counted(BTreeSet::from_iter(scores().flat_map(|score| &score.location.nodes)).len(), "node");
    let groups = counted(scores().count(), "group");
    if !findings.is_empty() {
        return format!("Suspects in {groups} on {nodes}, worst first:");
    }
    if has_gaps {
        return format!(
            "The run cannot tell whether its nodes are healthy. It compares {groups} on {nodes}."
        );
    }
    let (parts, rest) = match scores().any(|score| score.location.nodes.len() > 1) {
        true => ("node, NIC or link", ""),
        false => ("node", " The network was not compared."),
    };
    let least = tables.iter().filter_map(|table| table.slow_below).fold(1.0, f64::min);
    format!(
        "No {parts} stands out in {groups} on {nodes}.{rest} A group counts as slow below {:.0}% of the median.",
        100.0 * least
    )
}

pub fn caveats(tables: &[Table], findings: &[Finding], node_list: &NodeList) -> Vec<String> {
    let unjudged = BTreeSet::from_iter(tables.iter().filter(|it| !it.has_judged()).map(|table| table.split));
    let mut caveats = Vec::from_iter(unjudged.iter().map(|split| {
        format!("Under `--split {split}`, no two like groups have times, so none can be compared.")
    }));
    caveats.extend(tables.iter().find(|table| table.split.has_rounds()).and_then(untried_links));
    caveats.extend(odd_nodes(node_list).filter(|_| !tables.is_empty()));
    caveats.extend(mixed_gpus(node_list).filter(|_| !tables.is_empty()));
    if findings.iter().any(|finding| finding.bad_node().is_none()) {
        caveats
            .push("`--bad-hosts` lists the hosts of nodes and NICs, and not those of other suspects.".into());
    }
    caveats
}

fn untried_links(table: &Table) -> Option<String> {
    let pairs = BTreeSet::from_iter(table.scores.iter().map(|score| &score.location.nodes));
    let nodes = BTreeSet::from_iter(pairs.iter().copied().flatten()).len();
    let all = nodes * nodes.saturating_sub(1) / 2;
    (pairs.len() < all).then(|| {
        format!(
            "{} of {all} pairs ran, so a bad link between others would not show. `--rounds all` tries all.",
            pairs.len()
        )
    })
}

fn mixed_gpus(node_list: &NodeList) -> Option<String> {
    let hosts_of = grouped(node_list.models.0.iter().map(|(&host, &model)| (model, host)));
    let models = Vec::from_iter(hosts_of.iter().map(|(model, hosts)| match hosts[..] {
        [only] => format!("{model} on {only}"),
        _ => format!("{model} on {} hosts", hosts.len()),
    }));
    (models.len() > 1)
        .then(|| format!("Only groups with the same GPUs are compared. The run has {}.", listed(&models)))
}

/// Such as a node that has lost a GPU.
fn odd_nodes(node_list: &NodeList) -> Option<String> {
    let usual = node_list.usual_size?;
    let odd = node_list.sizes.iter().filter(|&(_, &ranks)| ranks != usual);
    let odd = Vec::from_iter(odd.map(|(node, ranks)| format!("{node} has {ranks}")));
    (!odd.is_empty()).then(|| {
        format!(
            "Most nodes have {}, but {}. Groups are compared by their bus bandwidth.",
            counted(usual, "rank"),
            listed(&odd)
        )
    })
}
