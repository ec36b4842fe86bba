//! The critical path: from the step that ended last, back through whatever each step waited for last.
//!
//! A wait is not on the path while its cause is still at work: that work is. So what counts as waiting is the
//! hand-over, from the end of the cause until the waiter goes on.

use std::collections::{BTreeMap, HashSet};

use collbench_core::event::{Direction, FIFO_SLOTS, KernelPhase, KernelStep, ProxyStep};
use collbench_core::named_enum;
use collbench_run::Engine;

use super::index::{Index, MessageKey, departure_ns};

/// A proxy spends less than this in `send_peer_wait` when it has credit.
const MIN_CREDIT_WAIT_NS: u64 = 2_000;

named_enum! {
    /// What the time on a critical path is spent on.
    pub enum Part as "part" {
        LaunchSkew = "launch_skew",
        PeerWait = "peer_wait",
        CreditWait = "credit_wait",
        LaneWait = "lane_wait",
        Moving = "moving",
        Network = "network",
        /// Inside NCCL's kernel, which reports no steps.
        Unseen = "unseen",
    }
}

/// A rank, or the link from a rank to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RankOrLink {
    pub rank: u32,
    pub peer: Option<u32>,
}

/// A stretch of the path, and whose turn it was to act.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Segment {
    pub part: Part,
    pub subject: RankOrLink,
    pub length_ns: u64,
}

impl Part {
    /// The parts that an engine's steps can show.
    pub const fn of(engine: Engine) -> &'static [Self] {
        match engine {
            Engine::Native => &[
                Self::LaunchSkew,
                Self::PeerWait,
                Self::CreditWait,
                Self::LaneWait,
                Self::Moving,
                Self::Network,
            ],
            Engine::Nccl => &[Self::LaunchSkew, Self::Network, Self::Unseen],
        }
    }
}

impl RankOrLink {
    pub const fn rank(rank: u32) -> Self {
        Self { rank, peer: None }
    }

    pub const fn link(sender: u32, receiver: u32) -> Self {
        Self { rank: sender, peer: Some(receiver) }
    }
}

/// The segments of an operation that has kernel steps, from its end backwards. They add up to the time from its
/// first kernel step's start to its last one's end, even if clocks disagree or steps are missing.
pub fn follow<'a>(index: &'a Index<'a>) -> Vec<Segment> {
    let (mut walk, mut at) = Walk::from_the_end(index);
    // Clocks that disagree could send the walk round in a circle.
    let mut left_by_a_wait = HashSet::new();
    loop {
        let step = index.step(at);
        let [dependency, receive, credit, moving] = phase_starts_ns(step);
        walk.spend(Part::Moving, RankOrLink::rank(step.rank), moving);
        let waits = [(Part::CreditWait, credit), (Part::PeerWait, receive), (Part::LaneWait, dependency)];
        let may_leave = left_by_a_wait.insert(at);
        let cause = waits.into_iter().find_map(|(part, since_ns)| {
            let cause =
                (may_leave && since_ns < walk.now_ns).then(|| walk.cause(step, part, since_ns)).flatten();
            if cause.is_none() {
                walk.spend(part, RankOrLink::rank(step.rank), since_ns);
            }
            cause
        });
        match cause.or_else(|| index.previous(at)) {
            Some(next) => at = next,
            None => {
                walk.spend(Part::LaunchSkew, RankOrLink::rank(step.rank), walk.start_ns);
                return walk.segments;
            }
        }
    }
}

/// All that can be said of an operation whose kernels report only their start and end: the last rank's late
/// start, the time for which the busiest link was sending after that, and the rest.
pub fn outline<'a>(index: &'a Index<'a>) -> Vec<Segment> {
    let (mut walk, last) = Walk::from_the_end(index);
    let mut starts_ns = BTreeMap::new();
    for step in &index.trace.kernel {
        let start_ns = starts_ns.entry(step.rank).or_insert(step.start_ns);
        *start_ns = step.start_ns.min(*start_ns);
    }
    let (late_rank, launched_ns) =
        starts_ns.into_iter().max_by_key(|&(_, start_ns)| start_ns).unwrap_or_default();

    let mut sends: Vec<&ProxyStep> = index.proxy_sends().collect();
    sends.sort_by_key(|send| departure_ns(send));
    let mut links = BTreeMap::new();
    for send in sends {
        let link = RankOrLink::link(send.rank, send.message.peer);
        let (busy_ns, until_ns) = links.entry(link).or_insert((0, launched_ns));
        let end_ns = send.end_ns().min(walk.now_ns);
        *busy_ns += end_ns.saturating_sub(departure_ns(send).max(*until_ns));
        *until_ns = end_ns.max(*until_ns);
    }
    if let Some((link, (busy_ns, _))) = links.into_iter().max_by_key(|&(_, (busy_ns, _))| busy_ns) {
        walk.spend(Part::Network, link, walk.now_ns - busy_ns);
    }
    walk.spend(Part::Unseen, RankOrLink::rank(index.step(last).rank), launched_ns);
    walk.spend(Part::LaunchSkew, RankOrLink::rank(late_rank), walk.start_ns);
    walk.segments
}

fn phase_starts_ns(step: &KernelStep) -> [u64; KernelPhase::ALL.len()] {
    std::array::from_fn(|phase| step.start_ns + step.phase_ns[..phase].iter().sum::<u64>())
}

/// Goes back in time, and charges every nanosecond once.
struct Walk<'a> {
    index: &'a Index<'a>,
    start_ns: u64,
    now_ns: u64,
    segments: Vec<Segment>,
}

impl<'a> Walk<'a> {
    /// Also returns the step that ended last.
    fn from_the_end(index: &'a Index<'a>) -> (Self, usize) {
        let steps = &index.trace.kernel;
        let last = (0..steps.len()).max_by_key(|&at| steps[at].end_ns()).unwrap_or_default();
        let start_ns = steps.iter().map(|step| step.start_ns).min().unwrap_or_default();
        (Self { index, start_ns, now_ns: steps[last].end_ns(), segments: Vec::new() }, last)
    }

    /// Charges the time back to `since_ns`, if that is earlier than now.
    fn spend(&mut self, part: Part, subject: RankOrLink, since_ns: u64) {
        if let length_ns @ 1.. = self.now_ns.saturating_sub(since_ns.max(self.start_ns)) {
            self.segments.push(Segment { part, subject, length_ns });
            self.now_ns -= length_ns;
        }
    }

    /// Goes back to the step that ended a wait which began at `since_ns`. `None` if that step is not stored, or
    /// had ended before the wait began.
    fn cause(&mut self, step: &KernelStep, part: Part, since_ns: u64) -> Option<usize> {
        let (index, waiter) = (self.index, RankOrLink::rank(step.rank));
        let cause = match part {
            Part::PeerWait => {
                let key = MessageKey::new(step.rank, step.channel, Direction::Recv, step.received?);
                if let Some(receive) = index.proxy(key, Direction::Recv) {
                    return self.cross_network(
                        key,
                        part,
                        waiter,
                        receive.end_ns() - receive.phase_ns[2],
                        since_ns,
                    );
                }
                index.sender(key)
            }
            Part::CreditWait => {
                let sent = MessageKey::new(step.rank, step.channel, Direction::Send, step.sent?);
                // The message that had the slot before.
                let key = MessageKey { number: sent.number.checked_sub(FIFO_SLOTS as u32)?, ..sent };
                if let Some(send) = index.proxy(key, Direction::Send) {
                    return self.cross_network(key, part, waiter, send.end_ns(), since_ns);
                }
                index.receiver(key).or_else(|| self.last_receive(key, since_ns))
            }
            // Steps do not record which lane they waited for.
            _ => index.last_to_end(step.rank, (since_ns, self.now_ns), |other| other.lane != step.lane),
        };
        let cause = cause.filter(|&cause| index.step(cause).end_ns() > since_ns)?;
        self.spend(part, waiter, index.step(cause).end_ns());
        Some(cause)
    }

    /// Follows a message back from `done_ns`, when a proxy ended the wait, through the network and the sender's
    /// proxy.
    fn cross_network(
        &mut self,
        key: MessageKey,
        part: Part,
        waiter: RankOrLink,
        done_ns: u64,
        since_ns: u64,
    ) -> Option<usize> {
        let (index, link) = (self.index, RankOrLink::link(key.sender, key.receiver));
        self.spend(part, waiter, done_ns.max(since_ns));
        let Some((send, sender)) = index.proxy(key, Direction::Send).zip(index.sender(key)) else {
            self.spend(Part::Network, link, since_ns);
            return None;
        };
        if done_ns <= since_ns {
            return None;
        }
        self.spend(Part::Network, link, departure_ns(send));
        let ready_ns = send.start_ns + send.phase_ns[0];
        if let Some(receiver) =
            self.last_receive(key, ready_ns).filter(|_| send.phase_ns[1] > MIN_CREDIT_WAIT_NS)
        {
            self.spend(Part::CreditWait, link, index.step(receiver).end_ns());
            return Some(receiver);
        }
        self.spend(Part::CreditWait, link, ready_ns);
        self.spend(Part::Network, RankOrLink::rank(key.sender), index.step(sender).end_ns());
        Some(sender)
    }

    /// The step that last freed a slot on the connection of `key`, since `since_ns`.
    fn last_receive(&self, key: MessageKey, since_ns: u64) -> Option<usize> {
        self.index.last_to_end(key.receiver, (since_ns, self.now_ns), |step| {
            step.channel == key.channel && step.received.is_some()
        })
    }
}
