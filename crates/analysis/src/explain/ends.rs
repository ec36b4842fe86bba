//! The root and the leaf of a tree inside one node, whose steps no other rank runs.
//!
//! Under LL and LL128 a GPU waits for loads and not for stores, so an end should be no slower than the inner ranks,
//! which read as much or more. It also waits for them, for data or for credit, unless it is the slowest of all.

use std::collections::BTreeMap;

use collbench_core::collective::{Algorithm, Backend, Protocol};
use collbench_core::event::{KernelPhase, Operands};
use collbench_run::Row;

use super::index::Index;
use super::pace::{MOST_WAITING, has_waited};
use super::path::RankOrLink;
use super::ratios::{CostRatio, Quartiles};
use crate::statistics::lower_median;

/// One cell can be disturbed.
const MIN_CELLS: usize = 2;

/// The comparisons of each end's sending steps, in the cells where it set the pace, and of those that send nothing.
#[derive(Default)]
pub struct Ends {
    sending: BTreeMap<(u32, u32), Vec<CostRatio>>,
    keeping: BTreeMap<u32, Vec<CostRatio>>,
}

/// An end that is slow in sending to `peer`.
pub struct SlowEnd {
    /// The link, if the rank's other moves clear the rank.
    pub subject: RankOrLink,
    pub peer: u32,
    pub sending: Quartiles,
    /// A root has no other moves.
    pub keeping: Option<Quartiles>,
}

/// The sums of one kind of step on one rank.
#[derive(Default)]
struct Sums {
    steps: u64,
    waits: u64,
    bytes: u64,
    move_ns: u64,
}

impl Sums {
    fn ns_per_byte(&self) -> f64 {
        self.move_ns as f64 / self.bytes as f64
    }
}

impl Ends {
    pub fn add_cell(&mut self, row: &Row, indexes: &[Index]) {
        if row.cell.backend == Backend::Cpu
            || row.cell.nodes > 1
            || row.used.algorithm != Some(Algorithm::Tree.into())
            || !matches!(row.used.protocol, Some(Protocol::Ll | Protocol::Ll128))
        {
            return;
        }
        let kinds = sums(indexes);
        for (&(rank, operands, peer), own) in &kinds {
            let others = || kinds.iter().filter(|((other, ..), _)| *other != rank);
            let reads_as_much =
                |other: &Operands| other.reads.iter().zip(operands.reads).all(|(&its, own)| its >= own);
            // Of those, the nearest are the ones that read least.
            let alike = || others().filter(|((_, other, peer), _)| reads_as_much(other) && peer.is_some());
            let least = alike().map(|((_, other, _), _)| other.reads).min();
            let nearest = alike().filter(|((_, other, _), _)| Some(other.reads) == least);
            let usual =
                lower_median(nearest.map(|(_, sums)| sums.ns_per_byte())).filter(|&usual| usual > 0.0);
            let is_end = others().all(|((_, other, _), _)| *other != operands);
            let Some(usual) = usual.filter(|_| is_end) else { continue };
            let comparison = CostRatio {
                ratio: own.ns_per_byte() / usual,
                samples: own.steps,
                time_ns: own.move_ns as f64,
            };
            match peer {
                None => self.keeping.entry(rank).or_default().push(comparison),
                Some(peer) if (own.waits as f64) < MOST_WAITING * own.steps as f64 => {
                    self.sending.entry((rank, peer)).or_default().push(comparison);
                }
                Some(_) => {}
            }
        }
    }

    pub fn slow(&self) -> impl Iterator<Item = SlowEnd> {
        self.sending.iter().filter_map(|(&(rank, peer), comparisons)| {
            let sending =
                Quartiles::of(comparisons).filter(|it| it.comparisons >= MIN_CELLS && !it.is_normal())?;
            let keeping = self.keeping.get(&rank).and_then(Quartiles::of);
            // These moves do less than those that they are held against, so any clear excess is the rank's.
            let is_link = keeping.is_some_and(|it| it.is_normal());
            let subject = RankOrLink { rank, peer: is_link.then_some(peer) };
            // A leaf that is held back by those above it may show no wait, so a link needs the full ratio.
            (!is_link || sending.is_slow()).then_some(SlowEnd { subject, peer, sending, keeping })
        })
    }
}

/// By rank, operands and the peer written to. A lane's first step is left out, since it waits for the launch.
fn sums(indexes: &[Index]) -> BTreeMap<(u32, Operands, Option<u32>), Sums> {
    let mut kinds = BTreeMap::<_, Sums>::new();
    let steps = indexes.iter().flat_map(|index| &index.trace.kernel);
    for step in steps.filter(|step| step.bytes > 0 && step.index > 0) {
        let sums = kinds.entry((step.rank, step.operands, step.sent.map(|sent| sent.peer))).or_default();
        sums.steps += 1;
        sums.waits += u64::from(has_waited(step));
        sums.bytes += step.bytes;
        sums.move_ns += step.phase_ns[KernelPhase::Move as usize];
    }
    kinds
}
