//! Plain records of timed steps. All times are nanoseconds since the Unix epoch, on the host's clock.

mod clock;
mod recorded;

use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

pub use clock::{Clock, ClockSample, Correction, Offset};
pub use recorded::{RecordedLaunch, RecordedRank};
use serde::{Deserialize, Serialize};

use crate::named_enum;

/// The messages that a connection holds before its sender must wait.
pub const FIFO_SLOTS: u64 = 8;

/// The steps of one operation, on one rank or on all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    /// Lane by lane, in order.
    pub kernel: Vec<KernelStep>,
    /// Connection by connection, in order.
    pub proxy: Vec<ProxyStep>,
    /// Steps that ran but found no room in the recording buffers.
    pub dropped: u64,
    /// The other messages of steps that sent more than one.
    pub further_sends: Vec<FurtherSend>,
    /// What has been added to the times to put them on one clock.
    pub corrections: Vec<Correction>,
}

/// One step of one lane. Its phases follow each other, and a lane's steps never overlap.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct KernelStep {
    /// The rank that ran it.
    pub rank: u32,
    /// The channel of its connections.
    pub channel: u32,
    /// The lane's index on its rank.
    pub lane: u32,
    /// The step's position in its lane.
    pub index: u32,
    /// The message that it received; of several, the one that it waited for longest.
    pub received: Option<Message>,
    /// The message that it sent; of several, the first.
    pub sent: Option<Message>,
    /// The length of its moves.
    pub bytes: u64,
    /// When its first phase began, since the Unix epoch.
    pub start_ns: u64,
    /// The time spent waiting for another lane, for a message and for credit, and then moving data.
    pub phase_ns: [u64; 4],
    /// Where its moves read and write.
    pub operands: Operands,
}

/// How many sources and destinations a step's moves have in each kind of [`OperandKind`]. Steps that agree in this
/// and in their length do the same work. All are 0 if that is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Operands {
    pub reads: [u8; 3],
    pub writes: [u8; 3],
}

/// Where an operand lies.
#[derive(Clone, Copy)]
pub enum OperandKind {
    OwnBuffer,
    PeerBuffer,
    Message,
}

/// A message that a step sent beside [`KernelStep::sent`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FurtherSend {
    pub rank: u32,
    pub channel: u32,
    pub lane: u32,
    pub index: u32,
    pub message: Message,
}

/// A message on the connection that a step's rank and channel share with `peer`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// The rank at the other end.
    pub peer: u32,
    /// Counts from 0 in each operation, and is the same at both ends and in their proxies.
    pub number: u32,
}

/// One message's way through a proxy. Its phases follow each other, but steps overlap.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProxyStep {
    /// The rank that ran it.
    pub rank: u32,
    /// The channel of its connections.
    pub channel: u32,
    /// Whether the proxy sent or received.
    pub direction: Direction,
    /// Which message it was.
    pub message: Message,
    /// The bytes on the wire, flags included.
    pub bytes: u64,
    /// When its first phase began, since the Unix epoch.
    pub start_ns: u64,
    /// The time spent on the kernel, the peer and the wire by a send; on the peer, the flush and the kernel
    /// by a receive.
    pub phase_ns: [u64; 3],
}

named_enum! {
    /// Which end of a connection something is.
    pub enum Direction as "direction" {
        /// The sender's.
        Send = "send",
        /// The receiver's.
        Recv = "recv",
    }
}

named_enum! {
    /// What a lane does during a step, in order.
    pub enum KernelPhase as "kernel phase" {
        /// Waits for another lane of its own rank.
        DepWait = "dep_wait",
        /// Waits for a peer's message.
        RecvWait = "recv_wait",
        /// Waits for a free slot at a peer.
        SendWait = "send_wait",
        /// Reduces, copies and posts.
        Move = "move",
    }
}

named_enum! {
    /// The state of a message in a proxy.
    pub enum ProxyPhase as "proxy phase" {
        /// The slot is free, and the kernel has not filled it.
        SendGpuWait = "send_gpu_wait",
        /// The data is ready, and the receiver has no free slot.
        SendPeerWait = "send_peer_wait",
        /// The network is taking the data.
        SendWire = "send_wire",
        /// The slot is free, and the data has not all arrived.
        RecvWait = "recv_wait",
        /// The data is being made visible to the kernel.
        RecvFlush = "recv_flush",
        /// The kernel has not yet consumed the data.
        RecvGpuWait = "recv_gpu_wait",
    }
}

impl Direction {
    /// The phases that a proxy step on this end goes through, in order.
    pub const fn phases(self) -> [ProxyPhase; 3] {
        match self {
            Self::Send => [ProxyPhase::SendGpuWait, ProxyPhase::SendPeerWait, ProxyPhase::SendWire],
            Self::Recv => [ProxyPhase::RecvWait, ProxyPhase::RecvFlush, ProxyPhase::RecvGpuWait],
        }
    }
}

impl Operands {
    pub fn add_read(&mut self, kind: OperandKind) {
        self.reads[kind as usize] = self.reads[kind as usize].saturating_add(1);
    }

    pub fn add_write(&mut self, kind: OperandKind) {
        self.writes[kind as usize] = self.writes[kind as usize].saturating_add(1);
    }
}

impl KernelStep {
    /// When its last phase ended.
    pub fn end_ns(&self) -> u64 {
        self.start_ns + self.phase_ns.iter().sum::<u64>()
    }
}

impl ProxyStep {
    /// When its last phase ended.
    pub fn end_ns(&self) -> u64 {
        self.start_ns + self.phase_ns.iter().sum::<u64>()
    }
}

impl Trace {
    /// The number of recorded steps, of both kinds.
    pub fn steps(&self) -> u64 {
        (self.kernel.len() + self.proxy.len()) as u64
    }

    /// From the first step's start to the last one's end. `None` without steps.
    pub fn extent_ns(&self) -> Option<(u64, u64)> {
        let kernel = self.kernel.iter().map(|step| (step.start_ns, step.end_ns()));
        let proxy = self.proxy.iter().map(|step| (step.start_ns, step.end_ns()));
        kernel.chain(proxy).reduce(|all, step| (all.0.min(step.0), all.1.max(step.1)))
    }

    /// Whether a clock that moves by `tick_ns` is too coarse for it: a tenth of its kernels' time is in phases of one tick.
    pub fn is_blurred_by(&self, tick_ns: u64) -> bool {
        let phases = || self.kernel.iter().flat_map(|step| step.phase_ns).map(u128::from);
        let short_ns: u128 = phases().filter(|&phase_ns| phase_ns <= tick_ns.into()).sum();
        10 * short_ns > phases().sum()
    }

    /// Adds another rank's steps of the same operation.
    pub fn append(&mut self, mut other: Self) {
        self.kernel.append(&mut other.kernel);
        self.proxy.append(&mut other.proxy);
        self.further_sends.append(&mut other.further_sends);
        self.corrections.append(&mut other.corrections);
        self.dropped += other.dropped;
    }
}

/// The host's clock. It is read from the wall clock once and is monotonic from then on.
pub fn now_ns() -> u64 {
    static START: LazyLock<(Instant, u64)> = LazyLock::new(|| {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        (Instant::now(), since_epoch.as_nanos() as u64)
    });
    START.1 + START.0.elapsed().as_nanos() as u64
}
