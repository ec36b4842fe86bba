//! Names some cells by what they have in common.

use std::collections::{BTreeMap, BTreeSet};

use collbench_run::{Axis, Split};
use serde::Serialize;

use super::matching::{Matched, Pair};
use crate::wording::{hosts, phrase};

/// Cells at neighbouring sizes.
#[derive(Debug, Serialize)]
pub struct Span {
    /// Of `axes`, those that tell these cells from the others.
    pub what: String,
    /// The axes on which the cells agree.
    pub axes: BTreeMap<&'static str, String>,
    pub min_bytes: u64,
    pub max_bytes: u64,
    pub cells: usize,
}

impl Span {
    /// There must be a pair.
    pub(super) fn of(pairs: &[&Pair], matched: &Matched) -> Self {
        let value = |axis: Axis| pairs[0].series[axis as usize].as_str();
        let agree = |&axis: &Axis| pairs.iter().all(|pair| pair.series[axis as usize] == value(axis));
        let common = Axis::ALL.into_iter().filter(agree).map(|axis| (axis, value(axis)));
        let common = Vec::from_iter(common.filter(|(_, value)| !value.is_empty()));
        let sizes = || pairs.iter().map(|pair| pair.bytes);
        let telling = common
            .iter()
            .copied()
            .filter(|(axis, _)| *axis == Axis::Collective || matched.varied.contains(axis));
        let rows = pairs.iter().filter_map(|pair| pair.second.rows.first().or(pair.first.rows.first()));
        let places = BTreeSet::from_iter(rows.map(|row| &row.location.nodes));
        let is_split =
            common.iter().any(|&(axis, value)| axis == Axis::Split && value != Split::None.to_string());
        let place = places.first().filter(|nodes| is_split && places.len() == 1 && !nodes.is_empty());
        let place = place.map_or(String::new(), |nodes| format!(" ({})", hosts(nodes)));
        Self {
            what: phrase(telling) + &place,
            axes: common.into_iter().map(|(axis, value)| (axis.name(), value.to_owned())).collect(),
            min_bytes: sizes().min().unwrap_or_default(),
            max_bytes: sizes().max().unwrap_or_default(),
            cells: pairs.len(),
        }
    }
}
