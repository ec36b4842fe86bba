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
