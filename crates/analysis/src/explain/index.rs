//! An operation's steps, arranged so that each can find the one that it waited for.

use std::collections::{BTreeMap, HashMap};

use collbench_core::event::{Direction, KernelStep, Message, ProxyStep, Trace};

/// One message of an operation.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MessageKey {
    pub channel: u32,
    pub sender: u32,
    pub receiver: u32,
    pub number: u32,
}

/// Steps are named by their position in the trace, which lists them lane by lane.
pub struct Index<'a> {
    pub trace: &'a Trace,
    senders: HashMap<MessageKey, usize>,
    receivers: HashMap<MessageKey, usize>,
    proxies: HashMap<(MessageKey, Direction), &'a ProxyStep>,
    /// Each rank's (end, step), in order.
    ends_ns: BTreeMap<u32, Vec<(u64, usize)>>,
}

impl MessageKey {
    /// The message that `rank` has as its end of a connection.
    pub fn new(rank: u32, channel: u32, direction: Direction, Message { peer, number }: Message) -> Self {
        let (sender, receiver) = if direction == Direction::Send { (rank, peer) } else { (peer, rank) };
        Self { channel, sender, receiver, number }
    }

    pub fn of(step: &ProxyStep) -> Self {
        Self::new(step.rank, step.channel, step.direction, step.message)
    }
}

impl<'a> Index<'a> {
    pub fn new(trace: &'a Trace) -> Self {
        let proxies = trace.proxy.iter().map(|step| ((MessageKey::of(step), step.direction), step)).collect();
        let (senders, receivers, ends_ns) = Default::default();
        let mut index = Self { trace, senders, receivers, proxies, ends_ns };
        let mut positions = HashMap::new();
        for (at, step) in trace.kernel.iter().enumerate() {
            let entry =
                |direction, message| (MessageKey::new(step.rank, step.channel, direction, message), at);
            index.senders.extend(step.sent.map(|sent| entry(Direction::Send, sent)));
            index.receivers.extend(step.received.map(|received| entry(Direction::Recv, received)));
            index.ends_ns.entry(step.rank).or_default().push((step.end_ns(), at));
            if !trace.further_sends.is_empty() {
                positions.insert((step.rank, step.lane, step.index), at);
            }
        }
        for sent in &trace.further_sends {
            let key = MessageKey::new(sent.rank, sent.channel, Direction::Send, sent.message);
            index.senders.extend(positions.get(&(sent.rank, sent.lane, sent.index)).map(|&at| (key, at)));
        }
        index.ends_ns.values_mut().for_each(|ends_ns| ends_ns.sort_unstable());
        index
    }

    pub fn step(&self, at: usize) -> &'a KernelStep {
        &self.trace.kernel[at]
    }

    /// The step before this one in its lane.
    pub fn previous(&self, at: usize) -> Option<usize> {
        let lane = |at| (self.step(at).rank, self.step(at).lane);
        at.checked_sub(1).filter(|&previous| lane(previous) == lane(at))
    }

    pub fn sender(&self, key: MessageKey) -> Option<usize> {
        self.senders.get(&key).copied()
    }

    /// A step that took several messages is found only by the one that came last.
    pub fn receiver(&self, key: MessageKey) -> Option<usize> {
        self.receivers.get(&key).copied()
    }

    pub fn proxy(&self, key: MessageKey, direction: Direction) -> Option<&'a ProxyStep> {
        self.proxies.get(&(key, direction)).copied()
    }

    /// The last of a rank's fitting steps to end after `since_ns`, and no later than `until_ns`.
    pub fn last_to_end(
        &self,
        rank: u32,
        (since_ns, until_ns): (u64, u64),
        fits: impl Fn(&KernelStep) -> bool,
    ) -> Option<usize> {
        let ends_ns = self.ends_ns.get(&rank)?;
        let earlier = &ends_ns[..ends_ns.partition_point(|&(end_ns, _)| end_ns <= until_ns)];
        let recent = earlier.iter().rev().take_while(|&&(end_ns, _)| end_ns > since_ns);
        recent.map(|&(_, at)| at).find(|&at| fits(self.step(at)))
    }

    /// When a send's message had all reached the receiver's proxy.
    pub fn arrival_ns(&self, send: &ProxyStep) -> Option<u64> {
        self.proxy(MessageKey::of(send), Direction::Recv)
            .map(|receive| receive.start_ns + receive.phase_ns[0])
    }

    pub fn proxy_sends(&self) -> impl Iterator<Item = &'a ProxyStep> + use<'a> {
        self.trace.proxy.iter().filter(|step| step.direction == Direction::Send)
    }

    /// The ranks that have steps.
    pub fn ranks(&self) -> impl ExactSizeIterator<Item = u32> {
        self.ends_ns.keys().copied()
    }
}

/// When a send's message was handed to the network.
pub fn departure_ns(send: &ProxyStep) -> u64 {
    send.end_ns() - send.phase_ns[2]
}
