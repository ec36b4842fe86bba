//! The search of `sweep --tune`, answered from full grids that were measured on real NCCL.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use collbench_core::Result;
use collbench_core::collective::{AlgorithmId, Collective};
use collbench_run::{Row, Run, Status};

use super::advise;
use super::machine::scale;
use crate::tune::search::{Bench, Candidate, Phase, Probe, Search};
use crate::tune::{Options, Recommendation};

struct Replay {
    grid: Vec<Row>,
    applied: Option<Recommendation>,
    cells: usize,
    /// What the process with the files adds to every call.
    offset_us: f64,
}

impl Replay {
    fn search(path: &Path, offset_us: f64) -> (Self, Recommendation) {
        let rows = Run::open(path).unwrap().rows;
        let grid = Vec::from_iter(rows.into_iter().filter(|row| row.status == Status::Ok));
        let sizes = Vec::from_iter(BTreeSet::from_iter(grid.iter().map(|row| row.cell.bytes)));
        let search = Search::new(grid.iter().map(|row| row.cell.clone()), &sizes, &Options::default());
        let mut bench = Self { grid, applied: None, cells: 0, offset_us };
        let advice = search.run(&mut bench).unwrap();
        (bench, advice)
    }

    /// Between two sizes of the grid, the time is on the straight line.
    fn row(&self, collective: Collective, bytes: u64, candidate: &Candidate) -> Option<Row> {
        let own = self.grid.iter().filter(|row| row.cell.collective == collective);
        let own = Vec::from_iter(own.filter(|row| Candidate::of(&row.cell) == *candidate));
        let below = own.iter().rfind(|row| row.cell.bytes <= bytes)?;
        let mut row = (*own.iter().find(|row| row.cell.bytes >= bytes)?).clone();
        let share = (row.cell.bytes - bytes) as f64 / (row.cell.bytes - below.cell.bytes).max(1) as f64;
        let factor = 1.0 + share * (time_us(below) / time_us(&row) - 1.0);
        scale(&mut row, factor);
        row.cell.bytes = bytes;
        Some(row)
    }

    /// What a job runs that follows some advice. A rule's channels stand for the lowest count that allows them.
    fn advised(&self, advice: &Recommendation, collective: Collective, bytes: u64) -> Option<Row> {
        let rule = advice.forced_rules().find(|rule| rule.collective == collective && rule.covers(bytes));
        let counts = self.grid.iter().filter_map(|row| row.cell.channels);
        let channels = match rule.map(|rule| rule.channels).filter(|&channels| channels > 0) {
            Some(channels) => counts.filter(|&count| count >= channels).min(),
            None => advice.max_nchannels,
        };
        let pair = rule.and_then(|rule| rule.pair);
        let algorithm = pair.map_or(AlgorithmId::Auto, |pair| pair.0.into());
        let candidate = Candidate { algorithm, protocol: pair.map(|pair| pair.1), channels };
        let mut row = self.row(collective, bytes, &candidate)?;
        // Between two sizes of the grid, a row has the larger one's channels, which a rule may not allow.
        if let Some(rule) = rule.filter(|rule| rule.channels > 0) {
            row.used.channels = row.used.channels.min(Some(rule.channels));
        }
        Some(row)
    }
}

impl Bench for Replay {
    fn measure(&mut self, probe: &Probe) -> Result<Vec<Row>> {
        let rows = Vec::from_iter(
            probe.candidates.iter().filter_map(|it| self.row(probe.collective, probe.size, it)),
        );
        self.cells += rows.len();
        Ok(rows)
    }

    fn apply(&mut self, advice: &Recommendation, _: &[Collective], _: &[u64]) -> Result<()> {
        self.applied = Some(advice.clone());
        Ok(())
    }

    fn confirm(&mut self, probe: &Probe, with_files: bool) -> Result<Vec<Row>> {
        let mut row = match self.applied.as_ref().filter(|_| with_files) {
            Some(advice) => self.advised(advice, probe.collective, probe.size),
            None => self.row(probe.collective, probe.size, &Candidate::DEFAULTS),
        };
        for row in row.iter_mut().filter(|_| with_files) {
            scale(row, 1.0 + self.offset_us / time_us(row));
        }
        Ok(Vec::from_iter(row))
    }

    fn has_cut(&self, _: Phase) -> bool {
        false
    }
}

fn grids() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/grids")
}

fn time_us(row: &Row) -> f64 {
    row.timing.as_ref().unwrap().median_us
}

#[test]
fn at_no_size_is_the_search_5_percent_behind_the_full_grid() {
    let mut worst = Vec::new();
    for path in BTreeSet::from_iter(grids().read_dir().unwrap().map(|entry| entry.unwrap().path())) {
        let (bench, searched) = Replay::search(&path, 0.0);
        let calls = BTreeSet::from_iter(bench.grid.iter().map(|row| (row.cell.collective, row.cell.bytes)));
        let from_grid = advise(&bench.grid);
        let behind = |&(collective, bytes): &(Collective, u64)| {
            let [own, other] =
                [&searched, &from_grid].map(|it| time_us(&bench.advised(it, collective, bytes).unwrap()));
            own / other - 1.0
        };
        let loss = calls.iter().map(behind).fold(0.0, f64::max);
        println!(
            "{}: {} of {} cells, at worst {loss:.3} behind",
            path.display(),
            bench.cells,
            bench.grid.len()
        );
        assert!(bench.cells < bench.grid.len() / 2);
        worst.push(loss);
    }
    assert!(!worst.is_empty() && worst.iter().all(|&loss| loss <= 0.05), "{worst:?}");
}

#[test]
fn what_one_process_adds_to_every_launch_is_neither_a_gain_nor_a_loss() {
    let confirmed = |offset_us| {
        let confirmation =
            Replay::search(&grids().join("h100-allgather-4.csv"), offset_us).1.confirmation.unwrap();
        (confirmation.gain.unwrap().speedup, confirmation.withdrawn)
    };
    let (gain, withdrawn) = confirmed(0.0);
    for (other_gain, other_withdrawn) in [2.0, -2.0].map(confirmed) {
        assert!((other_gain / gain - 1.0).abs() < 0.005, "{other_gain} against {gain}");
        assert_eq!(other_withdrawn, withdrawn);
    }
}
