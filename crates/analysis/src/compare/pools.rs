//! The sets of series that are judged together. A loss too slight to show in one series shows in all that share a
//! protocol or a group.

use std::collections::HashSet;

use collbench_run::Axis;

use super::noise::CellChange;
use crate::grouped;

/// Series that agree on these axes are pooled. So are those that also agree on any one other,
const FAMILY: [Axis; 7] = [
    Axis::Engine,
    Axis::Backend,
    Axis::Collective,
    Axis::Ranks,
    Axis::Nodes,
    Axis::Launch,
    Axis::NcclVersion,
];
/// except for these, by which a loss seldom goes.
const NO_POOLS: [Axis; 6] = [Axis::Threads, Axis::Aggregate, Axis::Op, Axis::Root, Axis::Split, Axis::Bytes];

/// The indices of the changes at each size, rising.
pub type Sequence = Vec<Vec<usize>>;

/// The single series, and then each way of pooling them. No set of series comes twice.
pub fn levels(changes: &[CellChange]) -> Vec<Vec<Sequence>> {
    let indices = Vec::from_iter(0..changes.len());
    let series =
        Vec::from_iter(indices.chunk_by(|&a, &b| changes[a].pair.shares_series_with(changes[b].pair)));
    let by_size = |pool: Vec<usize>| {
        let members = pool.iter().flat_map(|&number| series[number]);
        grouped(members.map(|&index| (changes[index].pair.bytes, index))).into_values().collect()
    };
    let others = Axis::ALL.into_iter().filter(|axis| !FAMILY.contains(axis) && !NO_POOLS.contains(axis));
    let families = [None].into_iter().chain(others.map(Some));
    let families = families.map(|extra| Axis::ALL.map(|axis| FAMILY.contains(&axis) || extra == Some(axis)));
    let both_placements = Axis::ALL.map(|axis| axis != Axis::Placement);

    let mut levels = vec![(0..series.len()).map(|number| by_size(vec![number])).collect()];
    let mut seen = HashSet::new();
    for is_shared in families.chain([both_placements]) {
        let key = |members: &[usize]| {
            let values = changes[members[0]].pair.series.iter().zip(is_shared);
            Vec::from_iter(values.filter_map(|(value, is_shared)| is_shared.then_some(value)))
        };
        let pools = grouped(series.iter().map(|members| key(members)).zip(0..));
        let pools = pools.into_values().filter(|pool| pool.len() > 1 && seen.insert(pool.clone()));
        levels.push(pools.map(by_size).collect());
    }
    levels
}
