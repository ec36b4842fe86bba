//! How each group of a split did against the others.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use collbench_core::collective::Transport;
use collbench_run::{Engine, Location, Row, Run, Split, Status};

use super::faults::GroupFaults;
use super::grade::{Health, Scope};
use super::node_list::{NodeList, is_far_narrower};
use super::speeds::Speeds;
use crate::grouped;

/// The groups of one split under one engine.
pub struct Table<'a> {
    pub engine: Engine,
    pub split: Split,
    pub scores: Vec<Score<'a>>,
    pub(super) faults: GroupFaults<'a>,
    /// Where a group ran that most others are far slower than, and its speed over theirs.
    pub(super) leader: Option<(&'a Location, f64, Scope)>,
    /// The share of the median below which a group is slow beyond doubt. `None` if no times were compared.
    pub slow_below: Option<f64>,
    /// Whether its data went through each GPU's own NIC, as far as the rows tell.
    pub uses_nics: bool,
}

pub struct Score<'a> {
    pub group: u32,
    pub location: &'a Location,
    /// Its speed over the median of the groups that are not slow. `None` without a time, or without a like group.
    pub ratio: Option<f64>,
    /// Where it had that speed, if it was not slow throughout.
    pub(super) only_in: Option<Scope>,
    /// A large size that it has no time for, although others do.
    pub(super) lacks: Option<Scope>,
    is_unsteady: bool,
    /// Whether it joins a wide node with a narrow one. All such groups may be slow alike.
    pub(super) is_uneven: bool,
    /// The highest of its cells, or of those of the only collective in which it was slow.
    pub busbw_gb_s: Option<f64>,
    /// How a cell went wrong that did not for most groups.
    pub fault: Option<Status>,
    pub health: Health,
}

/// A table for each engine and split. Groups of one rank are left out, since they do not communicate.
pub fn tables(run: &Run) -> Vec<Table<'_>> {
    let is_group =
        |row: &&Row| row.cell.split != Split::None && row.cell.ranks > 1 && !row.location.nodes.is_empty();
    let by_split =
        grouped(run.rows.iter().filter(is_group).map(|row| ((row.cell.engine, row.cell.split), row)));
    let node_list = NodeList::of(run);
    by_split.into_iter().map(|((engine, split), rows)| Table::new(engine, split, &rows, &node_list)).collect()
}

impl<'a> Table<'a> {
    fn new(engine: Engine, split: Split, rows: &[&'a Row], node_list: &NodeList) -> Self {
        let by_group = grouped(rows.iter().map(|&row| (row.cell.group, row)));
        let widest = |(&group, rows): (&u32, &Vec<&'a Row>)| {
            Some((group, *rows.iter().max_by_key(|row| row.cell.ranks)?))
        };
        let groups = BTreeMap::from_iter(by_group.iter().filter_map(widest));
        let (mut speeds, faults) = (Speeds::default(), GroupFaults::of(rows));
        let narrow = narrow_nodes(node_list);
        let kinds =
            |row: &Row| BTreeSet::from_iter(row.location.nodes.iter().map(|node| narrow.get(node.as_str())));
        // Groups on other GPUs, or on other kinds of node, are no reference.
        let alike = groups.iter().filter_map(|(&group, &row)| {
            Some(((node_list.models.of_all(&row.location.nodes)?, kinds(row)), (group, row)))
        });
        for groups in grouped(alike).into_values() {
            let rows = Vec::from_iter(groups.iter().flat_map(|(group, _)| by_group[group].iter().copied()));
            speeds.add(&rows, &BTreeMap::from_iter(groups));
        }
        let score = |(group, rows): (u32, Vec<&'a Row>)| {
            let (speed, fault) = (speeds.by_group.get(&group), faults.own.get(&group).copied());
            let only_in = speed.and_then(|speed| speed.only_in);
            let telling =
                rows.iter().filter(|row| only_in.is_none_or(|it| it.collective == row.cell.collective));
            Score {
                group,
                // Only the rows after a loss name it.
                location: &rows.iter().find(|row| !row.location.lost.is_empty()).unwrap_or(&rows[0]).location,
                ratio: speed.map(|speed| speed.ratio),
                only_in,
                lacks: speeds.lacking.get(&group).copied(),
                is_unsteady: speed.is_some_and(|speed| speed.is_unsteady),
                is_uneven: split.has_rounds() && kinds(rows[0]).len() > 1,
                busbw_gb_s: telling.filter_map(|row| Some(row.bus_bandwidth()? / 1e9)).reduce(f64::max),
                fault,
                health: fault.map_or(speed.map_or(Health::Unknown, |it| it.health), |_| Health::Severe),
            }
        };
        let scores = by_group.into_iter().map(score).collect();
        let leader = speeds.leader.map(|(group, ratio, scope)| (&groups[&group].location, ratio, scope));
        let uses_nics =
            rows.iter().all(|row| row.used.transport != Some(Transport::Tcp) && !row.virtual_nodes);
        Self { engine, split, scores, faults, leader, slow_below: speeds.slow_below, uses_nics }
    }

    pub fn has_judged(&self) -> bool {
        self.scores.iter().any(|score| score.health != Health::Unknown)
    }
}

/// For the nodes that are a kind of their own, their number of GPUs. A node that is only a little narrower than the widest, or
/// the only one of its size, may have lost GPUs, and is compared with the widest.
fn narrow_nodes<'a>(node_list: &'a NodeList) -> HashMap<&'a str, usize> {
    let most = node_list.sizes.values().copied().max().unwrap_or(0);
    let mut kinds = grouped(node_list.sizes.iter().map(|(node, &size)| (size, (node.as_str(), size))));
    kinds.retain(|&size, nodes| is_far_narrower(size, most) && nodes.len() > 1);
    kinds.into_values().flatten().collect()
}

impl Score<'_> {
    /// Its ratio, or 0 if it has none or went wrong.
    pub(super) fn speed(&self) -> f64 {
        self.ratio.filter(|_| self.fault.is_none()).unwrap_or(0.0)
    }

    pub fn is_bad(&self) -> bool {
        self.health >= Health::Slow
    }

    /// Whether it was measured like the others, and is as fast as far as noise lets one tell.
    pub fn is_good(&self) -> bool {
        matches!(self.health, Health::Normal | Health::Slow) && self.lacks.is_none() && !self.is_unsteady
    }
}
