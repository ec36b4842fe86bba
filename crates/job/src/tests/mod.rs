//! Made-up jobs of many layouts, with one fault or none. The seed in a failure's message plays its job again.

mod hangs;
mod made_up;
mod times;

use collbench_analysis::verdict::Figures;
use collbench_records::{Record, Records};
use fastrand::Rng;

use crate::{Diagnosis, SuspectKind};
use made_up::Layout;

const SEEDS: u64 = 150;

fn diagnose(records: Vec<Record>) -> Diagnosis {
    Diagnosis::of(&Records { records, problems: Vec::new() }, &Figures::default())
}

fn suspects(diagnosis: &Diagnosis) -> Vec<(u32, SuspectKind)> {
    diagnosis.suspects.iter().map(|suspect| (suspect.rank, suspect.kind)).collect()
}

/// For each seed, a layout, a rank of it, and the random numbers for the rest.
fn cases() -> impl Iterator<Item = (String, Layout, u32, Rng)> {
    (0..SEEDS).map(|seed| {
        let mut random = Rng::with_seed(seed);
        let layout = Layout::random(&mut random);
        let rank = random.u32(..layout.ranks());
        (format!("seed {seed}, {layout:?}, rank {rank}"), layout, rank, random)
    })
}
