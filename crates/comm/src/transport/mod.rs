//! Connections: one-way FIFOs between two ranks, made on demand, in shared memory or through proxies.
//!
//! Each end allocates what it polls. A receiver holds the slots and the tail, and a sender the head. Toward a
//! proxy, an end has a whole FIFO of its own in host memory, and the proxy plays the peer. A connection that
//! carries zero-copy transfers has no slots, and belongs to the one operation in whose buffers they lie.

pub mod fabric;
mod fifo;
mod history;
mod places;
mod proxy;
mod tcp;

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use serde::{Deserialize, Serialize};

pub use fifo::End;
use fifo::{Half, HalfSpec};
pub use history::Recording;
pub use places::MessageBuffers;
pub use proxy::{Network, Proxy, ProxyId};
pub use tcp::Tcp;

use collbench_core::collective::{Protocol, Transport};
use collbench_core::event::Direction;
use collbench_core::{Error, Result};
use collbench_schedule::Slowdown;
use collbench_schedule::flat::Wire;
use collbench_schedule::lower::Link;

use crate::device::{Device, Memory, MemoryHandle};

/// One rank's connections.
pub struct Connections {
    rank: u32,
    device: Device,
    /// The way to each rank.
    routes: Vec<Route>,
    proxy: Option<Arc<Proxy>>,
    ends: HashMap<EndKey, Arc<End>>,
    made: u64,
    pub slowdown: Slowdown,
    adapters: Adapters,
}

/// The position of each channel's adapter among the proxy's. Further channels start again, and none means the first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Adapters {
    pub sending: Vec<usize>,
    pub receiving: Vec<usize>,
}

#[derive(Clone, Copy)]
pub struct Route {
    pub transport: Transport,
    /// Whether the peer is in another process.
    pub is_apart: bool,
}

/// Connections that carry only signals have no wire format, and so serve every protocol.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct EndKey {
    usage: Usage,
    link: Link,
    slots: Option<(Protocol, u64)>,
}

/// Each has connections of its own, because the ranks keep one order only within each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Usage {
    Prepared,
    /// Collectives that are run without being prepared.
    Collectives,
    /// Such transfers between pairs.
    Transfers,
}

/// Names an end of a connection to both ranks.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EndId {
    rank: u32,
    pub peer: u32,
    channel: u32,
    is_sender: bool,
}

/// What one end tells the other about a new connection.
#[derive(Clone, Serialize, Deserialize)]
pub enum Offer {
    Memory {
        handle: MemoryHandle,
        offset: u64,
    },
    Proxy {
        /// Only the network can read it.
        contact: Vec<u8>,
        name: u64,
    },
}

/// The ends that a program needs, of which the new ones have not yet met their peers.
pub struct Offered {
    wire: Wire,
    known: HashMap<Link, Arc<End>>,
    new: Vec<(EndKey, Half, u64)>,
    pub offers: Vec<(EndId, Offer)>,
}

impl Connections {
    pub fn new(
        rank: u32,
        device: Device,
        routes: Vec<Route>,
        proxy: Option<Arc<Proxy>>,
        slowdown: Slowdown,
        adapters: Adapters,
    ) -> Self {
        Self { rank, device, routes, proxy, ends: HashMap::new(), made: 0, slowdown, adapters }
    }

    pub fn transport(&self, peer: u32) -> Transport {
        self.routes[peer as usize].transport
    }

    /// The memory that the remembered FIFOs of prepared operations take on this rank.
    pub fn bytes(&self) -> u64 {
        self.ends.iter().filter(|(key, _)| key.usage == Usage::Prepared).map(|(_, end)| end.own_bytes()).sum()
    }

    /// Forgets those connections, which all ranks must do together. Programs keep those that they use.
    pub fn forget(&mut self) {
        self.ends.retain(|key, _| key.usage != Usage::Prepared);
    }

    /// Allocates this rank's half of each of `links` that is new. A link's flag says whether it needs slots.
    pub fn offer(
        &mut self,
        links: &BTreeMap<Link, bool>,
        zero_copy_transfers: &BTreeMap<Link, Arc<MessageBuffers>>,
        wire: Wire,
        usage: Usage,
    ) -> Result<Offered> {
        let mut known = HashMap::with_capacity(links.len());
        let mut wanted = Vec::new();
        for (&link, &has_slots) in links {
            let key = EndKey { usage, link, slots: has_slots.then_some((wire.protocol, wire.slot_bytes)) };
            match self.ends.get(&key).filter(|_| !zero_copy_transfers.contains_key(&link)) {
                Some(end) => drop(known.insert(link, end.clone())),
                None => wanted.push(key),
            }
        }
        let specs: Vec<HalfSpec> = wanted.iter().map(|key| self.spec(key)).collect();
        let mut offered = Offered { wire, known, new: Vec::new(), offers: Vec::new() };
        for (key, mut half) in wanted.into_iter().zip(Half::allocate(&self.device, &specs)?) {
            half.zero_copy_transfers = zero_copy_transfers.get(&key.link).cloned();
            self.made += 1;
            let name = u64::from(self.rank) << 40 | self.made;
            let offer = match self.proxy.as_ref().filter(|_| half.spec.proxied) {
                Some(proxy) => Offer::Proxy { contact: proxy.offer(&half)?, name },
                None => Offer::Memory { handle: half.memory.handle(), offset: half.offset },
            };
            let Link { direction, peer, channel } = key.link;
            let id = EndId { rank: self.rank, peer, channel, is_sender: direction == Direction::Send };
            offered.offers.push((id, offer));
            offered.new.push((key, half, name));
        }
        Ok(offered)
    }

    fn spec(&self, key: &EndKey) -> HalfSpec {
        let Route { transport, is_apart } = self.routes[key.link.peer as usize];
        let proxied = transport.uses_proxy();
        let Link { direction, channel, .. } = key.link;
        let holds_slots = proxied || direction == Direction::Recv;
        let adapters =
            if direction == Direction::Send { &self.adapters.sending } else { &self.adapters.receiving };
        let is_written_ll = transport == Transport::Fabric && matches!(key.slots, Some((Protocol::Ll, _)));
        HalfSpec {
            direction,
            proxied,
            adapter: (channel as usize).checked_rem(adapters.len()).map_or(0, |at| adapters[at]),
            has_shadows: is_written_ll && direction == Direction::Recv,
            on_host: proxied || transport == Transport::Shm,
            is_exported: is_apart && !proxied,
            has_slots: key.slots.is_some(),
            slot_bytes: key.slots.filter(|_| holds_slots).map_or(0, |(_, bytes)| bytes),
        }
    }

    /// Joins the new halves with those that each peer offered. The ends are remembered only by
    /// [`Connections::keep`], once every rank has succeeded.
    pub fn accept(
        &self,
        offered: &Offered,
        theirs: &HashMap<EndId, Offer>,
    ) -> Result<HashMap<Link, Arc<End>>> {
        let mut ends = offered.known.clone();
        for (EndKey { link, slots, .. }, half, own_name) in &offered.new {
            let (rank, Link { direction, peer, channel }) = (self.rank, *link);
            let is_sender = direction == Direction::Send;
            let offer = theirs.get(&EndId { rank: peer, peer: rank, channel, is_sender: !is_sender });
            let end = match (offer, &self.proxy) {
                (Some(&Offer::Memory { handle, offset }), _) => {
                    let slot_bytes = slots.filter(|_| is_sender).map_or(0, |(_, bytes)| bytes);
                    let memory = Memory::import(handle, &self.device)?;
                    memory.check_holds(offset, HalfSpec { slot_bytes, ..half.spec }.bytes())?;
                    End::joined(half.clone(), memory, offset)
                }
                (Some(Offer::Proxy { contact, name }), Some(proxy)) => {
                    let name = if is_sender { *own_name } else { *name };
                    let extra_percent = self.slowdown.of_link(rank, peer);
                    let history =
                        proxy.add(name, half.clone(), offered.wire, contact, peer, extra_percent)?;
                    End::proxied(half.clone(), history)
                }
                _ => {
                    return Err(Error::Failed(format!(
                        "rank {rank} has a {direction} on channel {channel} that rank {peer} does not match"
                    )));
                }
            };
            ends.insert(*link, Arc::new(end));
        }
        Ok(ends)
    }

    pub fn keep(&mut self, offered: &Offered, ends: &HashMap<Link, Arc<End>>) {
        let shared = offered.new.iter().filter(|(_, half, _)| half.zero_copy_transfers.is_none());
        self.ends.extend(shared.filter_map(|(key, ..)| Some((*key, ends.get(&key.link)?.clone()))));
    }
}
