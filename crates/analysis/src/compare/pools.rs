//! The sets of series that are judged together. A loss too slight to show in one series shows in all that share a
//! protocol or a group.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use collbench_run::Cell;

use super::noise::CellChange;

/// Series that agree on these axes are pooled,
const FAMILY: [&str; 7] = ["engine", "backend", "collective", "ranks", "nodes", "launch", "nccl_version"];
/// and so are those that also agree on one of these.
const SUBFAMILIES: [&str; 7] =
    ["algorithm", "protocol", "channels", "placement", "dtype", "buffers", "group"];

/// The indices of the changes at each size, rising.
pub type Sequence = Vec<Vec<usize>>;

/// The single series, and then each way of pooling them. No set of series comes twice.
pub fn levels(changes: &[CellChange]) -> Vec<Vec<Sequence>> {
    let indices = Vec::from_iter(0..changes.len());
    let series = Vec::from_iter(
        indices.chunk_by(|&a, &b| Rc::ptr_eq(&changes[a].pair.series, &changes[b].pair.series)),
    );
    let by_size = |pool: Vec<usize>| {
        let mut sizes: BTreeMap<u64, Vec<usize>> = BTreeMap::new();
        for &index in pool.iter().flat_map(|&number| series[number]) {
            sizes.entry(changes[index].pair.bytes).or_default().push(index);
        }
        sizes.into_values().collect()
    };
    let families = [None].into_iter().chain(SUBFAMILIES.map(Some));
    let families = families.map(|extra| Cell::AXES.map(|axis| FAMILY.contains(&axis) || extra == Some(axis)));
    let both_placements = Cell::AXES.map(|axis| axis != "placement");

    let mut levels = vec![(0..series.len()).map(|number| by_size(vec![number])).collect()];
    let mut seen = HashSet::new();
    for is_shared in families.chain([both_placements]) {
        let mut pools: BTreeMap<Vec<&String>, Vec<usize>> = BTreeMap::new();
        for (number, members) in series.iter().enumerate() {
            let values = changes[members[0]].pair.series.iter().zip(is_shared);
            let key = values.filter_map(|(value, is_shared)| is_shared.then_some(value));
            pools.entry(key.collect()).or_default().push(number);
        }
        let pools = pools.into_values().filter(|pool| pool.len() > 1 && seen.insert(pool.clone()));
        levels.push(pools.map(by_size).collect());
    }
    levels
}
