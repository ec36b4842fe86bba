//! Rows from different sets of hosts become the groups of a split, so that they are never taken for repeats.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::num::NonZeroU32;

use crate::{Row, Split};

/// Numbers the groups anew, in the order in which they come, if any is on several sets of hosts. Rows without a split
/// get one, unless their set is the only one of its size.
pub fn separate_hosts(rows: &mut [Row]) {
    let key =
        |row: &Row| (row.cell.split, row.cell.group, BTreeSet::from_iter(row.location.nodes.iter().cloned()));
    let mut numbers = HashMap::new();
    for row in rows.iter().filter(|row| !row.location.nodes.is_empty()) {
        let next = numbers.len() as u32;
        numbers.entry(key(row)).or_insert(next);
    }
    if HashSet::<_>::from_iter(numbers.keys().map(|(split, group, _)| (split, group))).len() == numbers.len()
    {
        return;
    }
    let mut sets_of_size: HashMap<(Split, usize), u32> = HashMap::new();
    numbers.keys().for_each(|(split, _, hosts)| *sets_of_size.entry((*split, hosts.len())).or_default() += 1);
    for row in rows.iter_mut().filter(|row| !row.location.nodes.is_empty()) {
        let key = key(row);
        row.cell.group = numbers[&key];
        if key.0 == Split::None && sets_of_size[&(key.0, key.2.len())] > 1 {
            row.cell.split = row.split_by_hosts();
        }
    }
}

impl Row {
    /// The split that has groups on as many hosts as this row's.
    pub fn split_by_hosts(&self) -> Split {
        match BTreeSet::from_iter(&self.location.nodes).len() {
            1 => Split::Node,
            2 => Split::Pairs,
            _ => NonZeroU32::new(self.cell.ranks).map_or(Split::None, Split::Div),
        }
    }
}
