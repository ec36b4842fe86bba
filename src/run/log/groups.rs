//! Tests on different sets of hosts become the groups of a split, so that they are never taken for repeats.

use std::collections::HashMap;
use std::num::NonZeroU32;

use crate::run::{Row, Split};

/// Numbers the sets of hosts in the order in which they first come. The only set of its size is not a split.
pub fn assign(rows: &mut [Row]) {
    let mut groups: HashMap<Vec<String>, u32> = HashMap::new();
    for row in rows.iter_mut() {
        let next = groups.len() as u32;
        row.cell.group = *groups.entry(row.venue.nodes.clone()).or_insert(next);
    }
    let mut sets_of_size: HashMap<usize, u32> = HashMap::new();
    groups.keys().for_each(|hosts| *sets_of_size.entry(hosts.len()).or_default() += 1);
    for row in rows {
        row.cell.split = match row.venue.nodes.len() {
            hosts if sets_of_size[&hosts] == 1 => Split::None,
            1 => Split::Node,
            2 => Split::Pairs,
            _ => NonZeroU32::new(row.cell.ranks).map_or(Split::None, Split::Div),
        };
    }
}
