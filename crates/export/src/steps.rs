//! Both kinds of step as one list, in which each receive can find its send.

use std::collections::HashMap;

use collbench_core::event::{Direction, KernelPhase, KernelStep, Message, ProxyStep, Trace};
use collbench_run::{Engine, Phase};

/// A step of either kind.
#[derive(Clone, Copy)]
pub enum AnyStep<'a> {
    Kernel(&'a KernelStep),
    Proxy(&'a ProxyStep),
}

impl<'a> AnyStep<'a> {
    /// A trace's steps, by channel, rank and time.
    pub fn all(trace: &'a Trace) -> Vec<Self> {
        let mut steps: Vec<_> =
            trace.kernel.iter().map(Self::Kernel).chain(trace.proxy.iter().map(Self::Proxy)).collect();
        steps.sort_by_key(|step| (step.channel(), step.rank(), step.start_ns()));
        steps
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Kernel(_) => "kernel.step",
            Self::Proxy(_) => "proxy.step",
        }
    }

    pub fn rank(self) -> u32 {
        match self {
            Self::Kernel(step) => step.rank,
            Self::Proxy(step) => step.rank,
        }
    }

    pub fn channel(self) -> u32 {
        match self {
            Self::Kernel(step) => step.channel,
            Self::Proxy(step) => step.channel,
        }
    }

    pub fn bytes(self) -> u64 {
        match self {
            Self::Kernel(step) => step.bytes,
            Self::Proxy(step) => step.bytes,
        }
    }

    pub fn start_ns(self) -> u64 {
        match self {
            Self::Kernel(step) => step.start_ns,
            Self::Proxy(step) => step.start_ns,
        }
    }

    pub fn end_ns(self) -> u64 {
        match self {
            Self::Kernel(step) => step.end_ns(),
            Self::Proxy(step) => step.end_ns(),
        }
    }

    pub fn sent(self) -> Option<Message> {
        match self {
            Self::Kernel(step) => step.sent,
            Self::Proxy(step) => (step.direction == Direction::Send).then_some(step.message),
        }
    }

    pub fn received(self) -> Option<Message> {
        match self {
            Self::Kernel(step) => step.received,
            Self::Proxy(step) => (step.direction == Direction::Recv).then_some(step.message),
        }
    }

    /// When it began to move or transmit, which is its last phase.
    pub fn sends_at_ns(self) -> u64 {
        match self {
            Self::Kernel(step) => step.end_ns() - step.phase_ns[KernelPhase::Move as usize],
            Self::Proxy(step) => step.end_ns() - step.phase_ns[2],
        }
    }

    /// When its `recv_wait` ended.
    pub fn received_at_ns(self) -> u64 {
        match self {
            Self::Kernel(step) => {
                step.start_ns + step.phase_ns[..=KernelPhase::RecvWait as usize].iter().sum::<u64>()
            }
            Self::Proxy(step) => step.start_ns + step.phase_ns[0],
        }
    }

    /// The name and length of each phase, in order.
    pub fn phases_ns(self, engine: Engine) -> Vec<(&'static str, u64)> {
        match self {
            Self::Kernel(step) => {
                let named = |(&phase, length_ns)| Some((Phase::of_kernel(phase, engine)?.name(), length_ns));
                KernelPhase::ALL.iter().zip(step.phase_ns).filter_map(named).collect()
            }
            Self::Proxy(step) => {
                step.direction.phases().iter().map(|phase| phase.name()).zip(step.phase_ns).collect()
            }
        }
    }
}

/// For each of a trace's `steps`, the position of the step of the same kind that sent what it received.
pub fn senders(trace: &Trace, steps: &[AnyStep]) -> Vec<Option<usize>> {
    let key = |step: &AnyStep, from: u32, to: u32, number: u32| {
        (matches!(step, AnyStep::Kernel(_)), step.channel(), from, to, number)
    };
    let mut sends: HashMap<_, usize> = (steps.iter().zip(0..))
        .filter_map(|(step, at)| step.sent().map(|sent| (key(step, step.rank(), sent.peer, sent.number), at)))
        .collect();
    let lane_step = |(step, at): (&AnyStep, usize)| match step {
        AnyStep::Kernel(step) => Some(((step.rank, step.lane, step.index), at)),
        AnyStep::Proxy(_) => None,
    };
    let positions: HashMap<_, usize> = steps.iter().zip(0..).filter_map(lane_step).collect();
    for sent in &trace.further_sends {
        if let Some(&at) = positions.get(&(sent.rank, sent.lane, sent.index)) {
            sends.insert(key(&steps[at], sent.rank, sent.message.peer, sent.message.number), at);
        }
    }
    let sender = |step: &AnyStep| {
        let received = step.received()?;
        sends.get(&key(step, received.peer, step.rank(), received.number)).copied()
    };
    steps.iter().map(sender).collect()
}
