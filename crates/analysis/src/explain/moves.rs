//! How long each rank takes to move data, against ranks that ran the same steps in the same cell.
//!
//! Waits are left out, so a rank that only waits for a slow one looks healthy.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use collbench_core::collective::Backend;
use collbench_core::event::{Direction, KernelPhase, KernelStep, OperandKind, Operands};

use super::index::Index;
use super::ratios::CostRatio;
use crate::statistics::{lower_median, quantile};

/// The least allowance for a step that has to be compared with one that writes to other places.
const UNLIKE_ALLOWANCE: f64 = 4.0 / 3.0;
/// On the host, a FIFO's slots are often out of the cache, so writing to one may take longer than to a buffer.
const HOST_FIFO_ALLOWANCE: f64 = 2.0;
/// On the host, a step's time includes any for which its thread lost the core. On a busy machine that hits most of the
/// longer steps, so only the quickest share shows what the move itself takes.
const HOST_QUANTILE: f64 = 0.1;

/// Where a step's data goes. Inside a node, a slow link shows as slow moves of its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    OwnMemory,
    /// A FIFO that a proxy empties.
    Proxy,
    /// One peer's memory, with no proxy between.
    Peer(u32),
    Several,
}

/// Steps are compared only if they agree in all of this.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Work {
    bytes: u64,
    reads: [u8; 3],
    sent_copies: u32,
    /// The FIFOs read and written that lie in the host's memory, which a GPU reaches far more slowly.
    host_fifos: [u32; 2],
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Mover {
    rank: u32,
    target: Target,
    operands: Operands,
}

/// Compares the steps of one cell's operations.
pub fn compare(indexes: &[Index], backend: Backend) -> Vec<(u32, Target, CostRatio)> {
    let mut times_ns = BTreeMap::<Work, BTreeMap<Mover, Vec<f64>>>::new();
    for index in indexes {
        let proxied = Proxied::new(index);
        for step in index.trace.kernel.iter().filter(|step| step.bytes > 0 && count(step.operands) > 0.0) {
            let (work, mover) = describe(step, &proxied, backend);
            let time_ns = step.phase_ns[KernelPhase::Move as usize] as f64;
            times_ns.entry(work).or_default().entry(mover).or_default().push(time_ns);
        }
    }
    let mut comparisons = Vec::new();
    for movers in times_ns.into_values() {
        let typical = |(mover, times_ns): (Mover, Vec<f64>)| {
            Some((mover, times_ns.len() as u64, typical_ns(times_ns, backend)?))
        };
        let movers: Vec<(Mover, u64, f64)> = movers.into_iter().filter_map(typical).collect();
        for &(mover, samples, time_ns) in &movers {
            if let Some(usual_ns) = usual_time_ns(mover, &movers, backend).filter(|&usual_ns| usual_ns > 0.0)
            {
                let (ratio, time_ns) = (time_ns / usual_ns, time_ns * samples as f64);
                comparisons.push((mover.rank, mover.target, CostRatio { ratio, samples, time_ns }));
            }
        }
    }
    comparisons
}

/// On a GPU, a step that ends late shortens the next, which overlapped it. So only their sum means much.
fn typical_ns(times_ns: Vec<f64>, backend: Backend) -> Option<f64> {
    match backend {
        Backend::Cpu => quantile(times_ns, HOST_QUANTILE),
        Backend::Cuda => Some(times_ns.iter().sum::<f64>() / times_ns.len() as f64),
    }
}

/// What other ranks take for the same step. A tree's root and leaf may have no equal. They are held against
/// steps that write no more, with an allowance for the difference.
fn usual_time_ns(own: Mover, movers: &[(Mover, u64, f64)], backend: Backend) -> Option<f64> {
    let others = || movers.iter().filter(|(other, ..)| other.rank != own.rank);
    let equals = others().filter(|(other, ..)| other.operands == own.operands);
    lower_median(equals.map(|&(.., time_ns)| time_ns)).or_else(|| {
        lower_median(others().filter_map(|&(other, _, time_ns)| {
            let more_work = count(own.operands) / count(other.operands);
            let writes_fifo = |mover: Mover| mover.operands.writes[OperandKind::Message as usize] > 0;
            let is_colder = backend == Backend::Cpu && writes_fifo(own) && !writes_fifo(other);
            let least = if is_colder { HOST_FIFO_ALLOWANCE } else { UNLIKE_ALLOWANCE };
            (more_work >= 1.0).then(|| time_ns * more_work.max(least))
        }))
    })
}

fn count(operands: Operands) -> f64 {
    operands.reads.into_iter().chain(operands.writes).map(f64::from).sum()
}

fn describe(step: &KernelStep, proxied: &Proxied, backend: Backend) -> (Work, Mover) {
    let Operands { reads, writes } = step.operands;
    let sent_copies = u32::from(writes[OperandKind::PeerBuffer as usize])
        + u32::from(writes[OperandKind::Message as usize]);
    let host_fifos = [
        proxied.count(step, Direction::Recv, reads[OperandKind::Message as usize].into()),
        proxied.count(step, Direction::Send, sent_copies),
    ];
    let target = match (sent_copies, step.sent) {
        (0, _) => Target::OwnMemory,
        (1, Some(_)) if host_fifos[1] == 1 => Target::Proxy,
        (1, Some(sent)) => Target::Peer(sent.peer),
        _ => Target::Several,
    };
    let host_fifos = if backend == Backend::Cpu { [0; 2] } else { host_fifos };
    (
        Work { bytes: step.bytes, reads, sent_copies, host_fifos },
        Mover { rank: step.rank, target, operands: step.operands },
    )
}

/// The peers that each rank and channel reaches through a proxy.
struct Proxied(HashMap<(u32, u32, Direction), BTreeSet<u32>>);

impl Proxied {
    fn new(index: &Index) -> Self {
        let mut peers = HashMap::<_, BTreeSet<u32>>::new();
        for step in &index.trace.proxy {
            peers.entry((step.rank, step.channel, step.direction)).or_default().insert(step.message.peer);
        }
        Self(peers)
    }

    /// How many of a step's `messages` go through a proxy. It names only one, so for several this is a bound.
    fn count(&self, step: &KernelStep, direction: Direction, messages: u32) -> u32 {
        let Some(peers) = self.0.get(&(step.rank, step.channel, direction)) else { return 0 };
        match if direction == Direction::Send { step.sent } else { step.received } {
            Some(only) if messages == 1 => peers.contains(&only.peer).into(),
            _ => messages.min(peers.len() as u32),
        }
    }
}
