//! Sets a sweep's best bandwidth against the ceiling of its searched rings.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::collective::{Collective, size};
use crate::run::{Cell, Engine, Row, Split, StoredTopology};
use crate::settings::is_tunable;

#[derive(Serialize)]
pub struct Share {
    engine: Engine,
    split: Split,
    collective: Collective,
    bytes: u64,
    busbw_gb_s: f64,
    ceiling_gb_s: f32,
    share: f64,
}

/// For each engine and split, the cell with the highest bus bandwidth, and that in GB/s.
#[derive(Default)]
pub struct Leaders(BTreeMap<(Engine, Split), (Cell, f64)>);

impl Leaders {
    /// Only the collectives that a ring can run are bound by its ceiling.
    pub fn add(&mut self, row: Row) {
        let Some(rate) = row.bus_bandwidth().filter(|_| is_tunable(row.cell.collective)) else { return };
        let (key, gb_s) = ((row.cell.engine, row.cell.split), rate / 1e9);
        if self.0.get(&key).is_none_or(|&(_, best_gb_s)| gb_s >= best_gb_s) {
            self.0.insert(key, (row.cell, gb_s));
        }
    }

    /// One for each engine and split that has a ceiling.
    pub fn shares(&self, topologies: &[StoredTopology]) -> Vec<Share> {
        let share = |&StoredTopology { engine, split, ceiling_gb_s, .. }: &StoredTopology| {
            let (&(Cell { collective, bytes, .. }, busbw_gb_s), ceiling_gb_s) =
                self.0.get(&(engine, split)).zip(ceiling_gb_s)?;
            let share = busbw_gb_s / f64::from(ceiling_gb_s);
            Some(Share { engine, split, collective, bytes, busbw_gb_s, ceiling_gb_s, share })
        };
        topologies.iter().filter_map(share).collect()
    }
}

impl std::fmt::Display for Share {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { engine, split, collective, busbw_gb_s, ceiling_gb_s, .. } = self;
        let split = if *split == Split::None { String::new() } else { format!(", split {split}") };
        let (size, percent) = (size::format(self.bytes), 100.0 * self.share);
        write!(
            formatter,
            "{engine}{split}: the best bus bandwidth, {busbw_gb_s:.1} GB/s for {collective} at {size}, is {percent:.0}% of the \
             modelled ceiling of the rings, {ceiling_gb_s:.1} GB/s."
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run::Run;

    #[test]
    fn the_best_ring_collective_of_each_engine_is_set_against_its_own_ceiling() {
        let folder = tempfile::tempdir().unwrap();
        let table = "engine,backend,collective,algorithm,ranks,bytes,status,time_us\n\
            native,cuda,allreduce,ring,8,1048576,ok,100\nnative,cuda,allreduce,ring,8,1073741824,ok,10000\n\
            native,cuda,alltoall,direct,8,1073741824,ok,1000\nnccl,cuda,allreduce,ring,8,1073741824,ok,5000\n";
        std::fs::write(folder.path().join("results.csv"), table).unwrap();
        let run = Run::open(&folder.path().join("results.csv")).unwrap();
        let topology = |engine, ceiling_gb_s| StoredTopology {
            engine,
            split: Split::None,
            channels: None,
            why: None,
            ceiling_gb_s,
            warnings: Vec::new(),
            fabric: None,
        };
        let mut leaders = Leaders::default();
        run.rows.into_iter().for_each(|row| leaders.add(row));
        let shares = leaders.shares(&[topology(Engine::Native, Some(360.0)), topology(Engine::Nccl, None)]);
        let expected = "native: the best bus bandwidth, 187.9 GB/s for allreduce at 1 GiB, is 52% of the modelled \
            ceiling of the rings, 360.0 GB/s.";
        assert_eq!(Vec::from_iter(shares.iter().map(Share::to_string)), [expected]);
    }
}
