//! The network of libfabric, which drives InfiniBand, RoCE, EFA and Slingshot.
//!
//! A message is an RDMA write into its place at the receiver, and then a short control message that says so. Credits
//! are control messages too. That needs no data in remote completions, which some providers lack. Where a control
//! message could overtake a write, it waits until the write is confirmed.

mod abi;
mod connection;
mod endpoint;
#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod header_tests;
mod library;
mod port;
mod provider;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use collbench_core::Result;
use collbench_core::event::Direction;
use collbench_schedule::AddressTable;

use connection::{Receiver, RemoteEnd, Sender};
use endpoint::{Local, Remote};
pub use provider::{PROVIDER_VARIABLE, Provider, ProviderQuery};
use serde::{Deserialize, Serialize};

use super::fifo::Half;
use super::proxy::{ConnectionId, Fifos, MessageHeader, Network, NetworkError};
use crate::device::{Memory, MemoryHandle};
use crate::job::random;
use port::{Completion, Notification, Port, WorkRequest};

const ACCESS: u64 = abi::FI_WRITE | abi::FI_REMOTE_WRITE;

pub struct Fabric {
    /// By adapter. Each is opened when a connection first uses it.
    ports: BTreeMap<usize, Port>,
    provider: Arc<Provider>,
    /// Control messages that lack it are ignored.
    secret: [u64; 2],
    senders: BTreeMap<ConnectionId, Sender>,
    receivers: BTreeMap<ConnectionId, Receiver>,
    /// The senders with messages under way.
    active: BTreeSet<ConnectionId>,
    unsent_credits: BTreeMap<ConnectionId, u64>,
    events: Vec<Completion>,
    /// A provider that cannot reach a peer may ask for ever to be tried again. It is given this long.
    silence_limit: Duration,
    refused_since: Option<Instant>,
}

#[derive(Serialize, Deserialize)]
struct Contact {
    address: Vec<u8>,
    secret: [u64; 2],
    /// Only a receiver has any.
    targets: AddressTable<Remote>,
}

/// That of libfabric. The error says why there is none.
pub fn version() -> Result<String> {
    library::Library::get().map(|library| library.version())
}

impl Fabric {
    pub fn new(provider: Arc<Provider>, silence_limit: Duration) -> Result<Self> {
        let (ports, senders, receivers, active, unsent_credits, events, refused_since) = Default::default();
        let secret = random()?;
        Ok(Self {
            provider,
            ports,
            secret,
            senders,
            receivers,
            active,
            unsent_credits,
            events,
            silence_limit,
            refused_since,
        })
    }

    fn port(&mut self, adapter: usize) -> io::Result<&mut Port> {
        let Provider { entries, adapters, has_gpu_memory, .. } = &*self.provider;
        let name_adapter = |cause| io::Error::other(format!("opening {}: {cause}", adapters[adapter].name));
        Ok(match self.ports.entry(adapter) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(closed) => {
                closed.insert(Port::open(&entries[adapter], *has_gpu_memory).map_err(name_adapter)?)
            }
        })
    }

    /// Registers the memory of an end's messages, and names their places with one of the two forms of that.
    fn places<B: Copy>(
        &mut self,
        half: &Half,
        form: fn((Local, Remote)) -> B,
    ) -> io::Result<AddressTable<B>> {
        let (places, endpoint) = (half.places(), &mut self.port(half.spec.adapter)?.endpoint);
        let registered = places.memories.iter().map(|memory| endpoint.register(memory, ACCESS).map(form));
        let registered = registered.collect::<io::Result<Vec<B>>>()?;
        places.address_table.relocated(|buffer, _| Ok((registered[buffer], 0)))
    }

    /// Registering is slow, so memory stays registered until the ports are all that keep it alive.
    fn release_unused(&mut self) {
        let mut other_holders: BTreeMap<MemoryHandle, usize> = BTreeMap::new();
        for memory in self.ports.values().flat_map(|port| port.endpoint.registered()) {
            let holders = other_holders.entry(memory.handle()).or_insert(Arc::strong_count(memory));
            *holders -= 1;
        }
        for (handle, _) in other_holders.into_iter().filter(|&(_, holders)| holders == 0) {
            self.ports.values_mut().for_each(|port| port.endpoint.release(handle));
        }
    }

    /// Posts what is due. If the provider refuses something that is waited for, gives the [`NetworkError::sender`] of that.
    fn post(&mut self, fifos: &Fifos) -> Result<Option<Option<ConnectionId>>, NetworkError> {
        let (mut refused, mut failure) = (None, None);
        self.unsent_credits.retain(|&name, &mut number| {
            let path = self.receivers[&name].path;
            let port = self.ports.get_mut(&path.adapter).expect("its offer opened it");
            let sent = path.send(port, true, MessageHeader { name, number, bytes: 0 });
            let must_retry = matches!(sent, Ok(false));
            if fifos.is_awaited(name) {
                refused = refused.or(must_retry.then_some(None));
                failure = failure.take().or(sent.err());
            }
            must_retry
        });
        failure.map_or(Ok(()), Err)?;
        for &name in &self.active {
            let sender = self.senders.get_mut(&name).expect("a sender stays until it is drained");
            let port = self.ports.get_mut(&sender.path.adapter).expect("its offer opened it");
            let posted = sender.post(port, self.provider.is_ordered, extra_percent(name, fifos) > 0);
            if !posted.map_err(|cause| NetworkError { sender: Some(name), cause })? {
                refused = Some(Some(name));
            }
        }
        Ok(refused)
    }

    fn handle(&mut self, event: Completion, fifos: &mut Fifos) -> Result<(), NetworkError> {
        match event {
            Completion::Received(control) => return Ok(self.read(control, fifos)?),
            Completion::Ended(task @ (WorkRequest::Write(message) | WorkRequest::Notice(message))) => {
                let MessageHeader { name, number, .. } = message;
                let sender = self.senders.get_mut(&name).expect("a sender stays until it is drained");
                match task {
                    WorkRequest::Write(_) => sender.end_write(number, extra_percent(name, fifos)),
                    _ => sender.end_notice(number),
                }
                sender.finish(name, fifos);
                if sender.is_drained() {
                    self.active.remove(&name);
                }
            }
            Completion::Failed(Some(WorkRequest::Write(message) | WorkRequest::Notice(message)), cause) => {
                return Err(NetworkError { sender: Some(message.name), cause });
            }
            Completion::Failed(Some(WorkRequest::Credit(name)), cause) if fifos.is_awaited(name) => {
                return Err(cause.into());
            }
            Completion::Failed(None, cause) if !self.active.is_empty() => return Err(cause.into()),
            // A peer that has shut down has no use for credits, and a control message that was lost fails at its
            // sender.
            Completion::Failed(..) | Completion::Ended(_) => {}
        }
        Ok(())
    }

    fn read(
        &mut self,
        Notification { secret, is_credit, message }: Notification,
        fifos: &mut Fifos,
    ) -> io::Result<()> {
        if (secret[0] ^ self.secret[0]) | (secret[1] ^ self.secret[1]) != 0 {
            return Ok(());
        } else if is_credit != 0 {
            fifos.credit(message);
            return Ok(());
        }
        let unknown = || io::Error::other("a message came for a connection that has ended");
        self.receivers.get_mut(&message.name).ok_or_else(unknown)?.notice(message, fifos)
    }
}

impl Network for Fabric {
    fn offer(&mut self, half: &Half) -> io::Result<Vec<u8>> {
        self.release_unused();
        let targets = match half.spec.direction {
            Direction::Recv => self.places(half, |(_, remote)| remote)?,
            Direction::Send => AddressTable::default(),
        };
        let address = self.port(half.spec.adapter)?.endpoint.address.clone();
        postcard::to_stdvec(&Contact { address, secret: self.secret, targets }).map_err(io::Error::other)
    }

    fn join(&mut self, name: ConnectionId, half: &Half, theirs: &[u8]) -> io::Result<()> {
        let Contact { address, secret, targets } = postcard::from_bytes(theirs).map_err(io::Error::other)?;
        let adapter = half.spec.adapter;
        let path = RemoteEnd { adapter, peer: self.port(adapter)?.endpoint.peer(&address)?, secret };
        if half.spec.direction == Direction::Recv {
            self.receivers.insert(name, Receiver::new(path));
        } else {
            let sources = self.places(half, |(local, _)| local)?;
            self.senders.insert(name, Sender::new(path, sources, targets));
        }
        Ok(())
    }

    fn try_gpu_memory(&mut self, sample: &Arc<Memory>, adapter: usize) -> io::Result<()> {
        if !self.provider.has_gpu_memory {
            return Err(io::Error::other(format!("{} cannot address GPU memory here", self.provider.name)));
        }
        let endpoint = &mut self.port(adapter)?.endpoint;
        endpoint.gpu_obstacle.clone().map_or(Ok(()), |obstacle| Err(io::Error::other(obstacle)))?;
        endpoint.register(sample, ACCESS).map(|_| endpoint.release(sample.handle()))
    }

    fn forget(&mut self, name: ConnectionId, direction: Direction) {
        if direction == Direction::Recv {
            self.receivers.remove(&name);
            self.unsent_credits.remove(&name);
        } else {
            self.senders.remove(&name);
        }
    }

    fn send(&mut self, message: MessageHeader) {
        self.senders.get_mut(&message.name).expect("it has been joined").queue(message);
        self.active.insert(message.name);
    }

    fn credit(&mut self, name: ConnectionId, number: u64) {
        self.unsent_credits.insert(name, number);
    }

    fn progress(&mut self, fifos: &mut Fifos) -> Result<bool, NetworkError> {
        let refused = self.post(fifos)?;
        let mut events = std::mem::take(&mut self.events);
        self.ports.values_mut().try_for_each(|port| port.poll(&mut events))?;
        let moved = events.iter().any(|event| !matches!(event, Completion::Failed(..)));
        events.drain(..).try_for_each(|event| self.handle(event, fifos))?;
        self.events = events;

        self.refused_since =
            refused.filter(|_| !moved).map(|_| self.refused_since.unwrap_or_else(Instant::now));
        if self.refused_since.is_some_and(|since| since.elapsed() > self.silence_limit) {
            let limit = humantime::format_duration(self.silence_limit);
            let cause = format!("{} has not reached a peer for {limit}", self.provider.name);
            return Err(NetworkError { sender: refused.flatten(), cause: io::Error::other(cause) });
        }
        Ok(moved)
    }
}

fn extra_percent(name: ConnectionId, fifos: &Fifos) -> u16 {
    fifos.sender(name).map_or(0, |sender| sender.extra_percent)
}
