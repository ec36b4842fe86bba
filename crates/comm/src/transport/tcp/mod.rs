//! The network of TCP sockets. All connections from one proxy to another share a socket.
//!
//! A socket starts with a [`MessageHeader`] that holds the listener's secret and the caller's id. Then each message is its
//! header and its bytes. A header that comes back alone is a credit.

mod inbound;
mod outbound;
mod socket;

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use collbench_core::event::Direction;
use collbench_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::fifo::Half;
use super::proxy::{ConnectionId, Fifos, MessageHeader, Network, NetworkError};
use crate::device::Memory;
use crate::job::{listen, random};
use inbound::Listener;
use outbound::Outbound;
use socket::Poller;

/// Where a proxy listens, and the secret that a peer must present.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Contact {
    address: SocketAddr,
    secret: [u64; 2],
    /// Tells its peers which of their sockets leads to it.
    id: u64,
}

pub struct Tcp {
    contact: Contact,
    /// A link that answers nothing for this long is cut.
    silence_limit: Duration,
    listener: Listener,
    outbound: Vec<Outbound>,
    /// Each sender's place in `outbound`.
    routes: BTreeMap<ConnectionId, usize>,
    poller: Poller,
}

impl Tcp {
    pub fn listen(address: IpAddr, silence_limit: Duration) -> Result<Self> {
        let failure = |cause| Error::failed(format!("listening on {address}"), cause);
        let listener = listen((address, 0).into()).map_err(failure)?;
        listener.set_nonblocking(true).map_err(failure)?;
        let contact =
            Contact { address: listener.local_addr().map_err(failure)?, secret: random()?, id: random()? };
        let (outbound, routes, poller) = Default::default();
        Ok(Self {
            contact,
            silence_limit,
            listener: Listener::new(listener, contact.secret),
            outbound,
            routes,
            poller,
        })
    }
}

impl Network for Tcp {
    fn offer(&mut self, _: &Half) -> io::Result<Vec<u8>> {
        postcard::to_stdvec(&self.contact).map_err(io::Error::other)
    }

    fn join(&mut self, name: ConnectionId, half: &Half, theirs: &[u8]) -> io::Result<()> {
        let peer: Contact = postcard::from_bytes(theirs).map_err(io::Error::other)?;
        if half.spec.direction == Direction::Recv {
            self.listener.expect(name, peer.id);
            return Ok(());
        }
        let known = self.outbound.iter().position(|outbound| outbound.peer == peer);
        let at = known.unwrap_or(self.outbound.len());
        let connect = || Outbound::connect(peer, self.contact.id, self.silence_limit);
        self.outbound.extend(known.is_none().then(connect).transpose()?);
        self.outbound[at].senders.push(name);
        self.routes.insert(name, at);
        Ok(())
    }

    fn try_gpu_memory(&mut self, _: &Arc<Memory>, _: usize) -> io::Result<()> {
        Err(io::Error::other("TCP reaches only host memory"))
    }

    fn forget(&mut self, name: ConnectionId, direction: Direction) {
        if direction == Direction::Recv {
            self.listener.forget(name);
        } else if let Some(at) = self.routes.remove(&name) {
            self.outbound[at].senders.retain(|&other| other != name);
        }
    }

    fn send(&mut self, message: MessageHeader) {
        self.outbound[self.routes[&message.name]].queue.push_back(message);
    }

    fn credit(&mut self, name: ConnectionId, number: u64) {
        self.listener.credit(MessageHeader { name, number, bytes: 0 });
    }

    fn progress(&mut self, fifos: &mut Fifos) -> Result<bool, NetworkError> {
        self.poller
            .poll(self.outbound.iter().map(Outbound::descriptor).chain(self.listener.descriptors()))?;
        let (mut readable, mut moved) = (self.poller.readable(), false);
        for outbound in &mut self.outbound {
            let advanced = outbound.advance(readable.next() == Some(true), fifos);
            moved |= advanced
                .map_err(|cause| NetworkError { sender: outbound.senders.first().copied(), cause })?;
        }
        Ok(self.listener.advance(readable, fifos)? || moved)
    }

    fn has_delivered(&self) -> bool {
        self.outbound.iter().all(Outbound::is_acknowledged)
    }
}
