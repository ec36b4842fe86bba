//! The search where rows are as noisy as those of NCCL over sockets.

use collbench_core::Result;
use collbench_core::collective::{Collective, Protocol};
use collbench_run::Row;
use fastrand::Rng;

use super::machine::{add_noise, row, sizes};
use crate::tune::search::{Bench, Phase, Probe, Search};
use crate::tune::{Options, Recommendation};

const NOISE: f64 = 0.07;
const LARGEST: u64 = 1 << 30;

/// The defaults are a ring on 2 channels. From 128 MiB, a tree on 4 is `gain` times as fast.
struct Sockets {
    gain: f64,
    rng: Rng,
    applied: Option<Recommendation>,
}

impl Sockets {
    fn row(&mut self, bytes: u64, algorithm: Option<&str>, channels: Option<u32>) -> Row {
        let is_faster = algorithm == Some("tree") && channels == Some(4) && bytes >= LARGEST / 8;
        let time_us = (50.0 + bytes as f64 / 5e3) / if is_faster { self.gain } else { 1.0 };
        let mut rows = [row(bytes, algorithm.map(|name| (name, Protocol::Simple)), channels, time_us)];
        rows[0].used.channels = channels.or(Some(2));
        add_noise(&mut rows, NOISE, NOISE / 2.0, &mut self.rng);
        rows[0].clone()
    }

    fn search(gain: f64, seed: u64) -> Recommendation {
        let mut bench = Self { gain, rng: Rng::with_seed(seed), applied: None };
        let mut cells = Vec::new();
        for bytes in sizes() {
            cells.push(bench.row(bytes, None, None).cell);
            for algorithm in [None, Some("ring"), Some("tree")] {
                cells.extend([2, 4].map(|channels| bench.row(bytes, algorithm, Some(channels)).cell));
            }
        }
        Search::new(cells.into_iter(), &Vec::from_iter(sizes()), &Options::default()).run(&mut bench).unwrap()
    }
}

impl Bench for Sockets {
    fn measure(&mut self, probe: &Probe) -> Result<Vec<Row>> {
        let each = probe.candidates.iter();
        Ok(each
            .map(|it| self.row(probe.size, it.algorithm.built_in().map(|it| it.name()), it.channels))
            .collect())
    }

    fn apply(&mut self, advice: &Recommendation, _: &[Collective], _: &[u64]) -> Result<()> {
        self.applied = Some(advice.clone());
        Ok(())
    }

    fn confirm(&mut self, probe: &Probe, with_files: bool) -> Result<Vec<Row>> {
        let advice = self.applied.as_ref().filter(|_| with_files);
        let rule = advice.and_then(|advice| advice.forced_rules().find(|rule| rule.covers(probe.size)));
        let channels = rule.map(|rule| rule.channels).or(advice.and_then(|advice| advice.max_nchannels));
        let mut row = self.row(probe.size, rule.and_then(|rule| Some(rule.pair?.0.name())), channels);
        row.cell.collective = probe.collective;
        Ok(vec![row])
    }

    fn has_cut(&self, _: Phase) -> bool {
        false
    }
}

#[test]
fn repeats_find_a_gain_that_noise_hides_and_invent_none() {
    let has_tree = |advice: &Recommendation| {
        advice
            .forced_rules()
            .any(|rule| rule.covers(LARGEST / 2) && rule.names()[0] == "tree" && rule.channels == 4)
    };
    let found = (0..100).filter(|&seed| has_tree(&Sockets::search(1.25, seed))).count();
    let invented = (0..100).filter(|&seed| Sockets::search(1.0, seed).has_rules()).count();
    println!("{found} found and {invented} invented, of 100 each");
    assert!(found >= 70 && invented <= 3);
}
