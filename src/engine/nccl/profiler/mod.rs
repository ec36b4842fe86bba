//! What NCCL's profiler interface reports, as the `_used` columns and as steps.

mod log;
mod plugin;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use collbench_core::event::{KernelStep, Message, Operands, ProxyStep, Trace};
use collbench_profiler::abi;
use collbench_run::Used;

use self::log::{Event, EventKind, ProxyLink, with_log};

/// NCCL's threads report a kernel after it has ended. They are given up on after this much silence.
const LONGEST_SILENCE: Duration = Duration::from_millis(500);
/// Sends, receives and calls on SHARP do not say how many channels to expect, so a silence of this length ends them.
const UNCOUNTED_SILENCE: Duration = Duration::from_millis(5);

/// How much to hear about a call. It is fixed when the call is made, and so stays with a captured graph.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Nothing,
    /// The algorithm, protocol and channels of a collective.
    Choice,
    /// Also the kernels on each channel.
    Kernels,
    Steps,
}

/// What was reported about one rank's last operation.
pub struct Observation {
    events: Vec<Event>,
    dropped: u64,
}

/// Makes a rank of this process known. Collectives that read `ignored_input` are never recorded.
pub fn register_rank(rank: u32, ignored_input: u64) {
    with_log(|log| log.register_rank(rank, ignored_input));
}

/// Sets the detail of the calls that follow, on all ranks of the process.
pub fn listen(detail: Detail) {
    let calls = abi::GROUP | abi::COLLECTIVE | abi::POINT_TO_POINT;
    plugin::activate(match detail {
        Detail::Nothing => 0,
        Detail::Choice => calls,
        Detail::Kernels => calls | abi::KERNEL_CHANNEL,
        Detail::Steps => calls | abi::KERNEL_CHANNEL | abi::PROXY_OPERATION | abi::PROXY_STEP,
    });
}

/// Waits for NCCL to finish reporting a rank's operation, which has ended, and takes the events.
///
/// `has_kernels` says whether NCCL reports the kernels of such an operation.
pub fn collect(rank: u32, has_kernels: bool) -> Observation {
    let (mut seen, mut since) = (0, Instant::now());
    loop {
        let counts = with_log(|log| EventCounts::of(log.events_for(rank).map(|(_, event)| event)));
        if counts.reports != seen {
            (seen, since) = (counts.reports, Instant::now());
        }
        if counts.is_complete(has_kernels, since.elapsed()) || since.elapsed() > LONGEST_SILENCE {
            let (events, dropped) = with_log(|log| log.take(rank));
            return Observation { events, dropped };
        }
        std::thread::sleep(Duration::from_micros(100));
    }
}

#[derive(Default)]
struct EventCounts {
    /// Starts and stops.
    reports: u64,
    open: u64,
    kernels: u64,
    expected_kernels: u64,
    point_to_point: bool,
    on_sharp: bool,
}

impl EventCounts {
    fn of<'a>(events: impl Iterator<Item = &'a Event>) -> Self {
        let mut counts = Self::default();
        for event in events {
            counts.reports += 2 - u64::from(event.is_open);
            counts.open += u64::from(event.is_open);
            match &event.kind {
                EventKind::Collective(Used { channels: Some(channels), .. }) => {
                    counts.expected_kernels += u64::from(*channels);
                }
                EventKind::Collective(used) => counts.on_sharp |= used.algorithm.is_some(),
                EventKind::PointToPoint => counts.point_to_point = true,
                EventKind::Kernel { .. } => counts.kernels += 1,
                EventKind::Link(_) | EventKind::Step { .. } => {}
            }
        }
        counts
    }

    fn is_complete(&self, has_kernels: bool, silence: Duration) -> bool {
        let is_uncounted = has_kernels && (self.point_to_point || self.on_sharp);
        self.open == 0
            && (!has_kernels || self.kernels >= self.expected_kernels)
            && (!is_uncounted || self.kernels > 0 && silence >= UNCOUNTED_SILENCE)
    }
}

impl Observation {
    /// What ran. A column on which the calls of a group differ is left empty.
    pub fn used(&self) -> Used {
        let choices: Vec<&Used> = (self.events.iter())
            .filter_map(|event| if let EventKind::Collective(used) = &event.kind { Some(used) } else { None })
            .filter(|used| used.channels.is_some() || used.algorithm.is_some())
            .collect();
        fn common<T: PartialEq>(mut values: impl Iterator<Item = Option<T>>) -> Option<T> {
            let first = values.next()?;
            values.all(|other| other == first).then_some(first)?
        }
        // A group spreads its calls over the channels, and SHARP reports none, so only the kernels can count those.
        let channels = match choices[..] {
            [only] if only.channels.is_some() => only.channels,
            _ => Some(self.kernel_times().len() as u32).filter(|&channels| channels > 0),
        };
        Used {
            algorithm: common(choices.iter().map(|used| used.algorithm.clone())),
            protocol: common(choices.iter().map(|used| used.protocol)),
            threads: choices.iter().filter_map(|used| used.threads).max(),
            channels,
            ..Used::default()
        }
    }

    /// One kernel step for each channel, and every proxy step. `gpu_offset_ns` turns GPU times into the host's.
    pub fn trace(&self, rank: u32, gpu_offset_ns: u64) -> Trace {
        let kernel_step = |(channel, (start_ns, end_ns)): (u32, (u64, u64))| KernelStep {
            rank,
            channel,
            lane: channel,
            index: 0,
            received: None,
            sent: None,
            bytes: 0,
            start_ns: start_ns.wrapping_add(gpu_offset_ns),
            phase_ns: [0, 0, 0, end_ns.saturating_sub(start_ns)],
            operands: Operands::default(),
        };
        let counts = EventCounts::of(self.events.iter());
        Trace {
            kernel: self.kernel_times().into_iter().map(kernel_step).collect(),
            proxy: self.proxy_steps(),
            dropped: self.dropped + counts.open + counts.expected_kernels.saturating_sub(counts.kernels),
            ..Trace::default()
        }
    }

    /// When each channel began its first call and ended its last.
    fn kernel_times(&self) -> BTreeMap<u32, (u64, u64)> {
        let mut channels = BTreeMap::new();
        for event in &self.events {
            if let EventKind::Kernel { channel, start_ns, end_ns: Some(end_ns) } = event.kind {
                let (first, last) = channels.entry(channel).or_insert((start_ns, end_ns));
                (*first, *last) = (start_ns.min(*first), end_ns.max(*last));
            }
        }
        channels
    }

    fn proxy_steps(&self) -> Vec<ProxyStep> {
        let mut by_link: BTreeMap<ProxyLink, Vec<ProxyStep>> = BTreeMap::new();
        for event in &self.events {
            let EventKind::Step { link, ref times, end_ns: Some(end_ns) } = event.kind else { continue };
            let steps = by_link.entry(link).or_default();
            steps.push(ProxyStep {
                rank: link.rank,
                channel: link.channel,
                direction: link.direction,
                message: Message { peer: link.peer, number: steps.len() as u32 },
                bytes: times.bytes,
                start_ns: times.start_ns(),
                phase_ns: times.phase_ns(end_ns),
            });
        }
        by_link.into_values().flatten().collect()
    }
}
