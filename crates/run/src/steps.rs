//! `steps.csv`: a cell's steps, summed by rank, channel, phase and peer.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use collbench_core::event::{KernelPhase, ProxyPhase, Trace};
use collbench_core::{Error, Result};
use collbench_files::read_long_table;

use super::{Cell, Engine};

pub const HEADER: &str = "cell,rank,channel,source,phase,peer,steps,bytes,total_ns,busy_ns,max_ns\n";

/// A phase of either kind of step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Kernel(KernelPhase),
    /// A whole kernel of NCCL on one channel, in which waiting cannot be told from moving.
    Unsplit,
    Proxy(ProxyPhase),
}

/// One step's stay in one phase.
#[derive(Clone, Copy, Debug)]
pub struct PhaseTime {
    pub rank: u32,
    pub channel: u32,
    pub phase: Phase,
    pub peer: Option<u32>,
    pub bytes: u64,
    pub start_ns: u64,
    pub length_ns: u64,
}

/// One line of `steps.csv`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepTotal {
    pub cell: u32,
    pub rank: u32,
    pub channel: u32,
    pub phase: Phase,
    pub peer: Option<u32>,
    pub steps: u64,
    pub bytes: u64,
    pub total_ns: u64,
    /// The time during which at least one of the steps was in the phase.
    pub busy_ns: u64,
    pub max_ns: u64,
}

impl Phase {
    pub const COUNT: usize = KernelPhase::ALL.len() + 1 + ProxyPhase::ALL.len();

    pub fn all() -> impl Iterator<Item = Self> {
        let kernel = KernelPhase::ALL.iter().copied().map(Self::Kernel);
        kernel.chain([Self::Unsplit]).chain(ProxyPhase::ALL.iter().copied().map(Self::Proxy))
    }

    /// Its position in [`Phase::all`].
    pub const fn index(self) -> usize {
        match self {
            Self::Kernel(phase) => phase as usize,
            Self::Unsplit => KernelPhase::ALL.len(),
            Self::Proxy(phase) => KernelPhase::ALL.len() + 1 + phase as usize,
        }
    }

    pub const fn source(self) -> &'static str {
        match self {
            Self::Kernel(_) | Self::Unsplit => "kernel",
            Self::Proxy(_) => "proxy",
        }
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::Kernel(phase) => phase.name(),
            Self::Unsplit => "unsplit",
            Self::Proxy(phase) => phase.name(),
        }
    }

    /// What a kernel step's `phase` is called under `engine`.
    pub const fn of_kernel(phase: KernelPhase, engine: Engine) -> Option<Self> {
        match (engine, phase) {
            (Engine::Native, _) => Some(Self::Kernel(phase)),
            (Engine::Nccl, KernelPhase::Move) => Some(Self::Unsplit),
            (Engine::Nccl, _) => None,
        }
    }
}

/// Visits the phases that each step went through. A kernel step always moves, but a wait for which it
/// had no message and spent no time is passed over, so that zeros do not hide the real waits.
#[inline]
pub fn for_each_phase(trace: &Trace, engine: Engine, mut visit: impl FnMut(PhaseTime)) {
    for step in &trace.kernel {
        let (rank, channel, bytes, mut start_ns) = (step.rank, step.channel, step.bytes, step.start_ns);
        for (&phase, length_ns) in KernelPhase::ALL.iter().zip(step.phase_ns) {
            let peer = match phase {
                KernelPhase::RecvWait => step.received.map(|message| message.peer),
                KernelPhase::SendWait => step.sent.map(|message| message.peer),
                KernelPhase::DepWait | KernelPhase::Move => None,
            };
            let counts = phase == KernelPhase::Move || peer.is_some() || length_ns > 0;
            if let Some(phase) = Phase::of_kernel(phase, engine).filter(|_| counts) {
                visit(PhaseTime { rank, channel, phase, peer, bytes, start_ns, length_ns });
            }
            start_ns += length_ns;
        }
    }
    for step in &trace.proxy {
        let (rank, channel, bytes, mut start_ns) = (step.rank, step.channel, step.bytes, step.start_ns);
        for (phase, length_ns) in step.direction.phases().into_iter().zip(step.phase_ns) {
            let (phase, peer) = (Phase::Proxy(phase), Some(step.message.peer));
            visit(PhaseTime { rank, channel, phase, peer, bytes, start_ns, length_ns });
            start_ns += length_ns;
        }
    }
}

/// A total in the making, with the (start, end) of each stay.
struct PartialTotal {
    total: StepTotal,
    stays_ns: Vec<(u64, u64)>,
}

/// Sums all the steps of a cell's traced operations.
pub fn summarise(cell: &Cell, traces: &[Trace]) -> Vec<StepTotal> {
    let mut channels: BTreeMap<(u32, u32), Vec<PartialTotal>> = BTreeMap::new();
    // Steps come in long runs from one channel, whose sums stay out of the map meanwhile.
    let (mut key, mut sums) = ((0, 0), Vec::new());
    for trace in traces {
        for_each_phase(trace, cell.engine, |time| {
            if (time.rank, time.channel) != key {
                channels.insert(key, std::mem::take(&mut sums));
                key = (time.rank, time.channel);
                sums = channels.remove(&key).unwrap_or_default();
            }
            match sums.iter_mut().find(|sum| sum.total.phase == time.phase && sum.total.peer == time.peer) {
                Some(sum) => sum.add(time),
                None => sums.push(PartialTotal::new(cell.number, time)),
            }
        });
    }
    channels.insert(key, sums);
    let mut totals: Vec<StepTotal> = channels.into_values().flatten().map(PartialTotal::finish).collect();
    totals.sort_by_key(|total| (total.rank, total.channel, total.phase, total.peer));
    totals
}

impl PartialTotal {
    fn new(cell: u32, time: PhaseTime) -> Self {
        let PhaseTime { rank, channel, phase, peer, .. } = time;
        let (steps, bytes, total_ns, busy_ns, max_ns) = Default::default();
        let total = StepTotal { cell, rank, channel, phase, peer, steps, bytes, total_ns, busy_ns, max_ns };
        let mut sum = Self { total, stays_ns: Vec::new() };
        sum.add(time);
        sum
    }

    #[inline]
    fn add(&mut self, time: PhaseTime) {
        self.total.steps += 1;
        self.total.bytes += time.bytes;
        self.total.total_ns += time.length_ns;
        self.total.max_ns = self.total.max_ns.max(time.length_ns);
        self.stays_ns.push((time.start_ns, time.start_ns + time.length_ns));
    }

    fn finish(mut self) -> StepTotal {
        // The stable sort merges the runs that lanes leave in order.
        self.stays_ns.sort_by_key(|&(start_ns, _)| start_ns);
        let mut covered_to_ns = 0;
        for (start_ns, end_ns) in self.stays_ns {
            self.total.busy_ns += end_ns.saturating_sub(start_ns.max(covered_to_ns));
            covered_to_ns = covered_to_ns.max(end_ns);
        }
        self.total
    }
}

/// No field here ever needs quoting.
pub fn write(out: &mut Vec<u8>, totals: &[StepTotal]) -> Result<()> {
    for &StepTotal { cell, rank, channel, phase, peer, steps, bytes, total_ns, busy_ns, max_ns } in totals {
        let (source, phase, peer) = (phase.source(), phase.name(), peer.map_or(-1, i64::from));
        writeln!(
            out,
            "{cell},{rank},{channel},{source},{phase},{peer},{steps},{bytes},{total_ns},{busy_ns},{max_ns}"
        )
        .map_err(|cause| Error::failed("encoding a CSV line", cause))?;
    }
    Ok(())
}

pub fn read(path: &Path, mut visit: impl FnMut(StepTotal)) -> Result<()> {
    read_long_table(path, "cell", |record| {
        let phase = match record.required::<String>("source")?.to_ascii_lowercase().as_str() {
            "kernel" if record.required::<String>("phase")?.eq_ignore_ascii_case(Phase::Unsplit.name()) => {
                Phase::Unsplit
            }
            "kernel" => Phase::Kernel(record.required("phase")?),
            "proxy" => Phase::Proxy(record.required("phase")?),
            other => return Err(record.fault("source", format!("`{other}` is neither `kernel` nor `proxy`"))),
        };
        visit(StepTotal {
            cell: record.required("cell")?,
            rank: record.required("rank")?,
            channel: record.required("channel")?,
            phase,
            peer: record.unless("peer", "-1")?,
            steps: record.required("steps")?,
            bytes: record.required("bytes")?,
            total_ns: record.required("total_ns")?,
            busy_ns: record.required("busy_ns")?,
            max_ns: record.required("max_ns")?,
        });
        Ok(())
    })
}
