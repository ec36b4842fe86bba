//! Bandwidth that falls far below what smaller sizes reached. The curve itself shows that, with no figure or other group.

use collbench_core::collective::{Backend, Placement};
use collbench_run::Row;
use serde::Serialize;

use super::reading::{DIP_FROM_BYTES, rates_by_size};
use crate::sizes::is_aligned;

/// A change of algorithm can halve the bandwidth, but does not leave this share of it.
const SHARE: f64 = 0.25;

#[derive(Clone, Copy, Serialize)]
pub struct Collapse {
    pub bytes: u64,
    pub busbw_gb_s: f64,
    /// The best at a smaller size.
    pub from_gb_s: f64,
}

impl Collapse {
    /// The median group's, if over three quarters have one. Fewer stand out from the others.
    pub(super) fn shared_by(groups: &[Vec<&Row>]) -> Option<Self> {
        // In one group, one placement alone may have had a late call.
        let placements =
            if groups.len() > 1 { &[Some(Placement::Out), Some(Placement::In)][..] } else { &[None] };
        placements.iter().find_map(|&placement| Self::shared_in(groups, placement))
    }

    fn shared_in(groups: &[Vec<&Row>], placement: Option<Placement>) -> Option<Self> {
        let mut all = Vec::from_iter(groups.iter().filter_map(|rows| Self::of(rows, placement)));
        all.sort_by(|a, b| a.share().total_cmp(&b.share()));
        all.get(all.len() / 2).copied().filter(|_| 4 * all.len() > 3 * groups.len())
    }

    fn of(rows: &[&Row], placement: Option<Placement>) -> Option<Self> {
        // Without a link to wait for, small sizes run at a cache's speed.
        let uses_links =
            |row: &&Row| row.cell.backend != Backend::Cpu && !row.shared_gpu && !row.virtual_nodes;
        let counts =
            |row: &&Row| is_aligned(&row.cell) && placement.is_none_or(|it| it == row.cell.placement);
        let rows = Vec::from_iter(rows.iter().copied().filter(uses_links).filter(counts));
        let falls = rates_by_size(&rows).into_iter().scan(0.0, |best: &mut f64, rate| {
            *best = best.max(rate.gb_s);
            Some(Self { bytes: rate.row.cell.bytes, busbw_gb_s: rate.gb_s, from_gb_s: *best })
        });
        falls
            .filter(|it| it.bytes >= DIP_FROM_BYTES && it.share() < SHARE)
            .min_by(|a, b| a.share().total_cmp(&b.share()))
    }

    fn share(&self) -> f64 {
        self.busbw_gb_s / self.from_gb_s
    }
}
