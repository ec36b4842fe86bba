//! The network of TCP sockets. All connections from one proxy to another share a socket.
//!
//! A socket starts with a [`Message`] that holds the listener's secret. Then each message is its header and its
//! bytes. A header that comes back alone is a credit.

mod inbound;
mod outbound;
mod socket;

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use inbound::Listener;
use outbound::Outbound;
use serde::{Deserialize, Serialize};
use socket::Poller;

use super::fifo::Half;
use super::proxy::{Fault, Fifos, Message, Name, Network};
use crate::error::{Error, Result};
use crate::event::Direction;
use crate::job::{listen, random};

/// Where a proxy listens, and the secret that a peer must present.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Contact {
    address: SocketAddr,
    secret: [u64; 2],
}

pub struct Tcp {
    contact: Contact,
    /// A link that answers nothing for this long is cut.
    silence_limit: Duration,
    listener: Listener,
    outbound: Vec<Outbound>,
    /// Each sender's place in `outbound`.
    routes: BTreeMap<Name, usize>,
    poller: Poller,
}

impl Tcp {
    pub fn listen(address: IpAddr, silence_limit: Duration) -> Result<Self> {
        let failure = |cause| Error::failed(format!("listening on {address}"), cause);
        let listener = listen((address, 0).into()).map_err(failure)?;
        listener.set_nonblocking(true).map_err(failure)?;
        let contact = Contact { address: listener.local_addr().map_err(failure)?, secret: random()? };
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
    fn offer(&mut self, _: &Half, _: u32) -> io::Result<Vec<u8>> {
        postcard::to_stdvec(&self.contact).map_err(io::Error::other)
    }

    fn join(&mut self, name: Name, direction: Direction, theirs: &[u8]) -> io::Result<()> {
        if direction == Direction::Send {
            let peer: Contact = postcard::from_bytes(theirs).map_err(io::Error::other)?;
            let known = self.outbound.iter().position(|outbound| outbound.peer == peer);
            let at = known.unwrap_or(self.outbound.len());
            self.outbound
                .extend(known.is_none().then(|| Outbound::connect(peer, self.silence_limit)).transpose()?);
            self.outbound[at].senders.push(name);
            self.routes.insert(name, at);
        }
        Ok(())
    }

    fn forget(&mut self, name: Name, direction: Direction) {
        if direction == Direction::Recv {
            self.listener.forget(name);
        } else if let Some(at) = self.routes.remove(&name) {
            self.outbound[at].senders.retain(|&other| other != name);
        }
    }

    fn send(&mut self, message: Message) {
        self.outbound[self.routes[&message.name]].queue.push_back(message);
    }

    fn credit(&mut self, name: Name, number: u64) {
        self.listener.credit(Message { name, number, bytes: 0 });
    }

    fn progress(&mut self, fifos: &mut Fifos) -> Result<bool, Fault> {
        self.poller
            .poll(self.outbound.iter().map(Outbound::descriptor).chain(self.listener.descriptors()))?;
        let (mut readable, mut moved) = (self.poller.readable(), false);
        for outbound in &mut self.outbound {
            let advanced = outbound.advance(readable.next() == Some(true), fifos);
            moved |= advanced.map_err(|cause| Fault { sender: outbound.senders.first().copied(), cause })?;
        }
        Ok(self.listener.advance(readable, fifos)? || moved)
    }
}
