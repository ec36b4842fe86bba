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

/// How an operation uses the network. It is the same on every rank, and for all calls of a group.
pub enum NetworkMode {
    /// Nobody asked for registered buffers.
    Plain,
    /// There is no network to register them with.
    Local,
    /// Through FIFOs after all, for this reason.
    Staged(String),
    ZeroCopy(Registered),
}

impl NetworkMode {
    /// `calls` are this rank's. Those that not every rank has are transfers between pairs, which never need slots.
    pub fn choose(
        communicator: &Communicator,
        options: &Options,
        protocol: Protocol,
        is_file: bool,
        mut calls: impl Iterator<Item = ((Algorithm, Collective), Placement)>,
    ) -> Self {
        let network = &communicator.network;
        if !options.registered {
            return Self::Plain;
        } else if network.transport.is_none() {
            return Self::Local;
        }
        let reason = match protocol {
            _ if !options.zero_copy => Some("zero copy is off".into()),
            _ if network.obstacle.is_some() => network.obstacle.clone(),
            Protocol::Ll | Protocol::Ll128 => Some(format!("{protocol} puts flags among the data")),
            _ if is_file => Some("MSCCL files have no zero-copy form there".into()),
            _ => calls.find_map(|((algorithm, collective), placement)| {
                algorithm.needs_slots(collective, placement)
            }),
        };
        let (everywhere, message_bytes) = (communicator.links.is_all_network(), network.message_bytes);
        reason.map_or(Self::ZeroCopy(Registered { everywhere, scales: false, message_bytes }), Self::Staged)
    }

    pub fn terms(&self) -> Option<Registered> {
        if let Self::ZeroCopy(terms) = self { Some(*terms) } else { None }
    }

    pub fn note(&self) -> Option<String> {
        match self {
            Self::Plain => None,
            Self::Local => Some("no link uses the network, so nothing was registered".into()),
            Self::Staged(reason) => Some(format!("staged on the network: {reason}")),
            Self::ZeroCopy(_) => Some("zero copy on the network".into()),
        }
    }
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
