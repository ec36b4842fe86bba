//! What a process and the coordinator tell each other.

use std::sync::Arc;
use std::time::Duration;

use collbench_core::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Names a set of ranks that hold rounds together.
pub type GroupId = u64;

/// The process of each rank of a group.
pub type ProcessMap = Arc<[u32]>;

/// A part of what a rank contributes to a round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ControlMessage {
    /// `None` is every rank.
    pub to: Option<u32>,
    pub bytes: Arc<[u8]>,
}

/// The address of the error that the coordinator sends on behalf of a lost rank.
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
        process_map: ProcessMap,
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
    /// Each rank's control messages to this process.
    Finished {
        group: GroupId,
        contributions: Vec<Vec<ControlMessage>>,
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
}

pub fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|cause| Error::failed("encoding a control message", cause))
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| Error::failed("the ranks are in different calls", cause))
}
