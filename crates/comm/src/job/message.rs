//! What a process and the coordinator tell each other.

use std::io::{Read, Write};
use std::sync::Arc;
use std::time::Duration;

use collbench_core::{Error, Result};
use flate2::Compression;
use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::process_map::PackedMap;

/// Several times a rank's largest trace.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;

/// Names a set of ranks that hold rounds together.
pub type GroupId = u64;

/// A part of what a rank contributes to a round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ControlMessage {
    /// `None` is every rank.
    pub to: Option<u32>,
    pub bytes: Arc<[u8]>,
}

/// A control message as it arrives.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delivery {
    pub to: Option<u32>,
    pub from: u32,
    pub bytes: Arc<[u8]>,
}

/// The address of the error that the coordinator sends to rank 0 on behalf of a lost rank.
pub const ABSENT: Option<u32> = Some(u32::MAX);

/// Calls that some ranks must make alike, and in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Sequence {
    /// All ranks' collectives.
    Collectives,
    /// One rank's sends to another, and that one's receives.
    Transfers { from: u32, to: u32 },
    /// The launches of prepared operations in which two ranks exchange messages.
    Launches { lower: u32, higher: u32 },
}

/// A call that a rank has made. Calls match if their descriptions are equal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoggedCall {
    pub rank: u32,
    pub sequence: Sequence,
    pub description: Arc<str>,
}

/// Whose message to whom. Those with the same address arrive in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MessageAddress {
    pub from: u32,
    pub to: u32,
    pub tag: u8,
}

/// Ends every group of every process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub error: Error,
    /// Whether the user asked for it.
    pub is_wanted: bool,
}

/// From a process to the coordinator.
#[derive(Debug, Serialize, Deserialize)]
pub enum Up {
    /// Comes before anything else that the process says of the group.
    Open {
        group: GroupId,
        process_map: PackedMap,
    },
    Contribute {
        group: GroupId,
        rank: u32,
        messages: Vec<ControlMessage>,
    },
    /// A rank has run out of patience. Only the coordinator knows whom it waits for.
    Overdue {
        group: GroupId,
        rank: u32,
        round: u64,
        waited: Duration,
    },
    Left {
        group: GroupId,
        rank: u32,
    },
    Abort {
        group: GroupId,
    },
    /// Ends a group's rounds, and raises its abort flag.
    Fail {
        group: GroupId,
        error: Error,
    },
    End(Ending),
    /// Asks for the coordinator's clock.
    Time,
    Goodbye,
    /// From now on, the group's rounds go on without the ranks of a lost process.
    Outlive {
        group: GroupId,
    },
    /// The process stops before its work is done, and is to be taken for lost.
    Leave(Error),
    /// A message for one rank, outside any round.
    Send {
        group: GroupId,
        address: MessageAddress,
        bytes: Arc<[u8]>,
    },
    Calls {
        group: GroupId,
        calls: Vec<LoggedCall>,
    },
    /// The rank makes no further call until it hears that all of its calls have been matched.
    AwaitMatch {
        group: GroupId,
        rank: u32,
        ticket: u64,
    },
    /// It has run out of patience.
    MatchOverdue {
        group: GroupId,
        rank: u32,
    },
}

/// From the coordinator to a process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Down {
    /// The round's control messages to this process, in the order of their addresses and then their senders.
    Finished {
        group: GroupId,
        deliveries: Vec<Delivery>,
    },
    Broken {
        group: GroupId,
        error: Error,
    },
    Abort {
        group: GroupId,
    },
    End(Ending),
    Time {
        now_ns: u64,
    },
    /// Another message, compressed.
    Deflated(Vec<u8>),
    /// Why the abort flag is about to be raised.
    Cause {
        group: GroupId,
        error: Error,
    },
    Send {
        group: GroupId,
        address: MessageAddress,
        bytes: Arc<[u8]>,
    },
    Matched {
        group: GroupId,
        rank: u32,
        ticket: u64,
    },
}

impl Down {
    /// The same message in fewer bytes, from its `encoded` form.
    pub fn deflated(encoded: &[u8]) -> Option<Self> {
        let mut encoder = DeflateEncoder::new(Vec::new(), Compression::new(2));
        encoder.write_all(encoded).and_then(|()| encoder.finish()).ok().map(Self::Deflated)
    }

    pub fn inflate(deflated: &[u8]) -> Result<Self> {
        let mut encoded = Vec::new();
        let read = DeflateDecoder::new(deflated).take(MAX_MESSAGE_BYTES as u64).read_to_end(&mut encoded);
        let inner =
            read.ok().and_then(|_| decode(&encoded).ok()).filter(|it| !matches!(it, Self::Deflated(_)));
        inner.ok_or_else(|| Error::Failed("process 0 sent a malformed message".into()))
    }
}

pub fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|cause| Error::failed("encoding a control message", cause))
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| Error::failed("the ranks are in different calls", cause))
}
