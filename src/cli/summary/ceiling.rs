//! Sets a sweep's best bandwidth against the ceiling of its searched rings.

use collbench_core::collective::{Collective, size};
use collbench_core::settings::is_tunable;
use collbench_run::{Cell, Engine, Row, Split, StoredTopology};
use serde::Serialize;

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

/// One for each engine and split that has a ceiling. Only the collectives that a ring can run are bound by it.
pub fn shares<'a>(rows: impl Iterator<Item = &'a Row> + Clone, topologies: &[StoredTopology]) -> Vec<Share> {
    let share = |&StoredTopology { engine, split, ceiling_gb_s, .. }: &StoredTopology| {
        let is_bound =
            |cell: &Cell| (cell.engine, cell.split) == (engine, split) && is_tunable(cell.collective);
        let rates = rows.clone().filter(|row| is_bound(&row.cell));
        let rates = rates.filter_map(|row| Some((&row.cell, row.bus_bandwidth()? / 1e9)));
        let (&Cell { collective, bytes, .. }, busbw_gb_s) = rates.max_by(|a, b| a.1.total_cmp(&b.1))?;
        let ceiling_gb_s = ceiling_gb_s?;
        let share = busbw_gb_s / f64::from(ceiling_gb_s);
        Some(Share { engine, split, collective, bytes, busbw_gb_s, ceiling_gb_s, share })
    };
    topologies.iter().filter_map(share).collect()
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
    use collbench_run::Run;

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
        let shares =
            shares(run.rows.iter(), &[topology(Engine::Native, Some(360.0)), topology(Engine::Nccl, None)]);
        let expected = "native: the best bus bandwidth, 187.9 GB/s for allreduce at 1 GiB, is 52% of the modelled \
            ceiling of the rings, 360.0 GB/s.";
        assert_eq!(Vec::from_iter(shares.iter().map(Share::to_string)), [expected]);
    }
}
