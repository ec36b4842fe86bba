//! Whether an operation's messages between nodes bypass the FIFOs, and where in its buffers they then lie.

use std::collections::BTreeMap;
use std::sync::Arc;

use collbench_core::collective::{Algorithm, Collective, Placement, Protocol};
use collbench_core::{Error, Result};
use collbench_schedule::algorithm::Registered;
use collbench_schedule::lower::Link;
use collbench_schedule::{BufferKind, Schedule};

use super::request::CheckedCall;
use super::{Communicator, Options};
use crate::device::{Device, Memory};
use crate::transport::MessageBuffers;

/// The terms of an operation's zero-copy transfers, if it has any, and what to tell a user who asked for them. Both are
/// the same on every rank, and for all calls of a group.
///
/// `calls` are this rank's. Those that not every rank has are transfers between pairs, which never need slots.
pub fn choose(
    communicator: &Communicator,
    options: &Options,
    protocol: Protocol,
    is_file: bool,
    mut calls: impl Iterator<Item = ((Algorithm, Collective), Placement)>,
) -> (Option<Registered>, Option<String>) {
    let network = &communicator.network;
    if !options.registered {
        return (None, None);
    } else if network.transport.is_none() {
        return (None, Some("no link uses the network, so nothing was registered".into()));
    }
    let obstacle = match protocol {
        _ if !options.zero_copy => Some("zero copy is off".into()),
        _ if network.obstacle.is_some() => network.obstacle.clone(),
        Protocol::Ll | Protocol::Ll128 => Some(format!("{protocol} puts flags among the data")),
        _ if is_file => Some("MSCCL files have no zero-copy form there".into()),
        _ => calls
            .find_map(|((algorithm, collective), placement)| algorithm.needs_slots(collective, placement)),
    };
    if let Some(obstacle) = obstacle {
        return (None, Some(format!("staged on the network: {obstacle}")));
    }
    let (everywhere, message_bytes) = (communicator.links.is_all_network(), network.message_bytes);
    (Some(Registered { everywhere, scales: false, message_bytes }), Some("zero copy on the network".into()))
}

/// Finds the schedule's zero-copy transfers in the buffers of this rank's `calls`.
pub fn places(
    schedule: &Schedule,
    calls: &[CheckedCall],
    device: &Device,
) -> Result<BTreeMap<Link, Arc<MessageBuffers>>> {
    let locate = |(call, buffer): (usize, BufferKind)| {
        let span = if buffer == BufferKind::Input { calls[call].input } else { calls[call].output };
        let span =
            span.ok_or_else(|| Error::Failed(format!("call {call} has no buffer for a zero-copy transfer")))?;
        Ok((Memory::import(span.handle, device)?, span.offset))
    };
    let address_tables = schedule.address_tables().into_iter();
    address_tables
        .map(|(link, address_table)| Ok((link, Arc::new(MessageBuffers::new(&address_table, locate)?))))
        .collect()
}
