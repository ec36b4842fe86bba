//! Rows from different sets of hosts become the groups of a split, so that they are never taken for repeats.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::num::NonZeroU32;

use crate::{Row, Split};

/// Numbers the groups anew, in the order in which they come, if any is on several sets of hosts. Rows without a split
/// get one, unless their set is the only one of its size.
pub fn separate_hosts(rows: &mut [Row]) {
    let place = |row: &Row| (row.cell.split, row.cell.group);
    let key = |row: &Row| (place(row), BTreeSet::from_iter(row.location.nodes.iter().cloned()));
    let tests = rows.chunk_by_mut(|a, b| place(a) == place(b) && a.location.nodes == b.location.nodes);
    let tests = Vec::from_iter(tests.filter(|rows| !rows[0].location.nodes.is_empty()));
    let mut numbers = HashMap::new();
    for rows in &tests {
        let next = numbers.len() as u32;
        numbers.entry(key(&rows[0])).or_insert(next);
    }
    if HashSet::<_>::from_iter(numbers.keys().map(|(place, _)| place)).len() == numbers.len() {
        return;
    }
    let mut sets_of_size: HashMap<(Split, usize), u32> = HashMap::new();
    numbers
        .keys()
        .for_each(|((split, _), hosts)| *sets_of_size.entry((*split, hosts.len())).or_default() += 1);
    for rows in tests {
        let key @ ((split, _), _) = &key(&rows[0]);
        let (number, gets_split) =
            (numbers[key], *split == Split::None && sets_of_size[&(*split, key.1.len())] > 1);
        for row in rows {
            row.cell.group = number;
            if gets_split {
                row.cell.split = row.split_by_hosts();
            }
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
