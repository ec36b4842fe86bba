//! Both kinds of step as one list, in which each receive can find its send.

use std::collections::HashMap;

use collbench_core::event::{Direction, KernelPhase, KernelStep, Message, ProxyStep, Trace};
use collbench_run::{Engine, Phase};

/// A step of either kind.
pub struct AnyStep {
    pub kind: StepKind,
    pub rank: u32,
    pub channel: u32,
    pub bytes: u64,
    pub sent: Option<Message>,
    pub received: Option<Message>,
    pub start_ns: u64,
    /// When its `recv_wait` ended.
    pub received_at_ns: u64,
    /// When it began to move or transmit, which is its last phase.
    pub sends_at_ns: u64,
    pub end_ns: u64,
    /// The name and length of each phase, in order.
    pub phases_ns: Vec<(&'static str, u64)>,
}

#[derive(Clone, Copy)]
pub enum StepKind {
    Kernel { lane: u32, index: u32 },
    Proxy { direction: Direction, message: Message },
}

impl AnyStep {
    /// A trace's steps, by channel, rank and time.
    pub fn all(trace: &Trace, engine: Engine) -> Vec<Self> {
        let kernel = trace.kernel.iter().map(|step| Self::of_kernel(step, engine));
        let mut steps = Vec::from_iter(kernel.chain(trace.proxy.iter().map(Self::of_proxy)));
        steps.sort_by_key(|step| (step.channel, step.rank, step.start_ns));
        steps
    }

    fn of_kernel(step: &KernelStep, engine: Engine) -> Self {
        let [dep_wait_ns, recv_wait_ns, _, move_ns] = step.phase_ns;
        let named = |(&phase, length_ns)| Some((Phase::of_kernel(phase, engine)?.name(), length_ns));
        Self {
            kind: StepKind::Kernel { lane: step.lane, index: step.index },
            rank: step.rank,
            channel: step.channel,
            bytes: step.bytes,
            sent: step.sent,
            received: step.received,
            start_ns: step.start_ns,
            received_at_ns: step.start_ns + dep_wait_ns + recv_wait_ns,
            sends_at_ns: step.end_ns() - move_ns,
            end_ns: step.end_ns(),
            phases_ns: KernelPhase::ALL.iter().zip(step.phase_ns).filter_map(named).collect(),
        }
    }

    fn of_proxy(step: &ProxyStep) -> Self {
        let &ProxyStep { rank, channel, direction, message, bytes, start_ns, phase_ns } = step;
        Self {
            kind: StepKind::Proxy { direction, message },
            rank,
            channel,
            bytes,
            sent: (direction == Direction::Send).then_some(message),
            received: (direction == Direction::Recv).then_some(message),
            start_ns,
            received_at_ns: start_ns + phase_ns[0],
            sends_at_ns: step.end_ns() - phase_ns[2],
            end_ns: step.end_ns(),
            phases_ns: direction.phases().iter().map(|phase| phase.name()).zip(phase_ns).collect(),
        }
    }

    pub fn name(&self) -> &'static str {
        match self.kind {
            StepKind::Kernel { .. } => "kernel.step",
            StepKind::Proxy { .. } => "proxy.step",
        }
    }
}

/// For each of a trace's `steps`, the position of the step of the same kind that sent what it received.
pub fn senders(trace: &Trace, steps: &[AnyStep]) -> Vec<Option<usize>> {
    let key = |step: &AnyStep, from: u32, to: u32, number: u32| (step.name(), step.channel, from, to, number);
    let mut sends: HashMap<_, usize> = (steps.iter().zip(0..))
        .filter_map(|(step, at)| step.sent.map(|sent| (key(step, step.rank, sent.peer, sent.number), at)))
        .collect();
    let lane_step = |(step, at): (&AnyStep, usize)| match step.kind {
        StepKind::Kernel { lane, index } => Some(((step.rank, lane, index), at)),
        StepKind::Proxy { .. } => None,
    };
    let positions: HashMap<_, usize> = steps.iter().zip(0..).filter_map(lane_step).collect();
    for sent in &trace.further_sends {
        if let Some(&at) = positions.get(&(sent.rank, sent.lane, sent.index)) {
            sends.insert(key(&steps[at], sent.rank, sent.message.peer, sent.message.number), at);
        }
    }
    let sender = |step: &AnyStep| {
        let received = step.received?;
        sends.get(&key(step, received.peer, step.rank, received.number)).copied()
    };
    steps.iter().map(sender).collect()
}
