//! One operation's steps, as the page's scripts read them.

use collbench_core::event::{Direction, KernelPhase};
use collbench_run::{Engine, Phase, TracedOperation};
use serde::Serialize;

/// All timelines together stay at about 2 MB.
const STEPS_PER_TIMELINE: usize = 1000;
/// For a cell that was asked for. A browser draws no more in a second or two.
const STEPS_PER_NAMED_TIMELINE: usize = 8000;

/// One traced operation, or as many of its channels as fit.
#[derive(Serialize)]
pub struct TimelineChart {
    length_ns: u64,
    /// How many steps it had, shown or not.
    all_steps: u64,
    steps: Vec<Bar>,
    /// Whether `--cell` asked for it.
    is_named: bool,
    /// Whether it ran in a job, and so has no untraced time.
    pub is_recorded: bool,
}

/// Rank, channel, lane (of a proxy, the message's number), peers (from and to), bytes, start, and each phase's
/// index in `ChartData::phases` with its length. Times are nanoseconds.
#[derive(Serialize)]
struct Bar(u32, u32, u32, [Option<u32>; 2], u64, u64, Vec<(usize, u64)>);

impl TimelineChart {
    /// Keeps the first channels whole. If even one is too long, it keeps that one's start.
    pub fn of(operation: &TracedOperation, engine: Engine, is_named: bool) -> Self {
        let budget = if is_named { STEPS_PER_NAMED_TIMELINE } else { STEPS_PER_TIMELINE };
        let offset = |start_ns: u64| start_ns.saturating_sub(operation.start_ns);
        let kernel = operation.trace.kernel.iter().map(|step| {
            let peers = [step.received, step.sent].map(|message| message.map(|message| message.peer));
            let phases = KernelPhase::ALL.iter().map(|&phase| Phase::of_kernel(phase, engine));
            Bar(
                step.rank,
                step.channel,
                step.lane,
                peers,
                step.bytes,
                offset(step.start_ns),
                stays(phases, &step.phase_ns),
            )
        });
        let proxy = operation.trace.proxy.iter().map(|step| {
            let peers = [Direction::Recv, Direction::Send]
                .map(|end| (step.direction == end).then_some(step.message.peer));
            let stays = stays(
                step.direction.phases().into_iter().map(|phase| Some(Phase::Proxy(phase))),
                &step.phase_ns,
            );
            Bar(step.rank, step.channel, step.message.number, peers, step.bytes, offset(step.start_ns), stays)
        });
        let mut steps: Vec<Bar> = kernel.chain(proxy).collect();
        let all_steps = steps.len() as u64 + operation.left_out + operation.trace.dropped;
        steps.sort_by_key(|&Bar(_, channel, _, _, _, start_ns, _)| (channel, start_ns));
        if let Some(&Bar(_, cut_channel, ..)) = steps.get(budget) {
            let whole = steps.partition_point(|&Bar(_, channel, ..)| channel < cut_channel);
            steps.truncate(if whole > 0 { whole } else { budget });
            steps.shrink_to_fit();
        }
        Self {
            length_ns: operation.end_ns - operation.start_ns,
            all_steps,
            steps,
            is_named,
            is_recorded: false,
        }
    }
}

/// The phases in which a step spent time, as their indices and lengths.
fn stays(phases: impl Iterator<Item = Option<Phase>>, lengths_ns: &[u64]) -> Vec<(usize, u64)> {
    let spent = phases.zip(lengths_ns).filter(|&(_, &length_ns)| length_ns > 0);
    spent.filter_map(|(phase, &length_ns)| Some((phase?.index(), length_ns))).collect()
}
