//! Zero copy between nodes: messages that a proxy takes from one user's buffer and puts into another's.
//!
//! A parcel is never sent before its receiver's lane has begun, and its sender's lane does not end before it has
//! gone. In between it may be read at any time, so only data that depends on it may overwrite its source.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::itinerary::{Itinerary, Stop};
use super::lower::Link;
use super::{BufferKind, Loop, Move, Place, Schedule, Step};
use crate::collective::Protocol;
use crate::event::Direction;

/// No message between nodes is longer, as in NCCL. InfiniBand ports commonly allow no more.
pub const MAX_MESSAGE_BYTES: u64 = 1 << 30;

/// Says that a step's message to or from `peer` is a chunk of this rank's, and takes no slot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Parcel {
    pub direction: Direction,
    pub peer: u32,
    pub buffer: BufferKind,
    pub index: u32,
    /// As in [`Move::extent`].
    pub extent: u32,
}

/// Turns one rank's messages into parcels.
pub struct Packer<'a> {
    pub rank: u32,
    /// Whether a proxy serves the link to a peer.
    pub is_remote: &'a dyn Fn(u32) -> bool,
    /// Whether the operation has a scalar, which keeps inputs from being sent as they are.
    pub scales: bool,
}

impl Packer<'_> {
    /// Each message between nodes lands in the output chunk whose index is its move's extent, and a sum that is sent
    /// on is formed there. So the schedule's messages must have one piece each, and must find that chunk free.
    pub fn pack(&self, mut schedule: Schedule) -> Schedule {
        // The originals are kept, so that no address stands for two of them.
        let mut packed: HashMap<*const Step, [Arc<[Step]>; 2]> = HashMap::new();
        for each in schedule.lanes.iter_mut().flat_map(|lane| &mut lane.loops) {
            let [_, steps] = packed.entry(each.steps.as_ptr()).or_insert_with(|| {
                [each.steps.clone(), each.steps.iter().flat_map(|step| self.pack_step(step)).collect()]
            });
            each.steps = steps.clone();
        }
        schedule
    }

    fn pack_step(&self, step: &Step) -> Vec<Step> {
        let mut parcels = Vec::new();
        let moves = Vec::from_iter(step.moves.iter().filter_map(|each| self.pack_move(each, &mut parcels)));
        let packed = Step { moves, parcels, ..step.clone() };
        let sends_input = |parcel: &Parcel| parcel.buffer == BufferKind::Input;
        if packed.moves.is_empty() || packed.parcels.is_empty() || !packed.parcels.iter().all(sends_input) {
            return vec![packed];
        }
        // The network need not wait for the rank to copy its own input.
        let (remote, nearby) = step.sends.iter().partition(|&&peer| (self.is_remote)(peer));
        let first = Step { sends: remote, parcels: packed.parcels, ..Step::default() };
        vec![first, Step { sends: nearby, parcels: Vec::new(), ..packed }]
    }

    /// What is left for the kernel to do, if anything is.
    fn pack_move(&self, original: &Move, parcels: &mut Vec<Parcel>) -> Option<Move> {
        let (mut each, extent) = (original.clone(), original.extent);
        let home = Place::Chunk { rank: self.rank, buffer: BufferKind::Output, index: extent };
        let remote_peer = |place: Place| match place {
            Place::Piece { peer, .. } if (self.is_remote)(peer) => Some(peer),
            _ => None,
        };
        let parcel = |direction, peer, (buffer, index)| Parcel { direction, peer, buffer, index, extent };
        for source in &mut each.sources {
            if let Some(peer) = remote_peer(source.place) {
                parcels.push(parcel(Direction::Recv, peer, (BufferKind::Output, extent)));
                source.place = home;
            }
        }
        let copied = match each.sources[..] {
            [only] if !(only.scale && self.scales || each.divide) => Some(only.place),
            _ => None,
        };
        let origin = match copied {
            Some(Place::Chunk { buffer, index, .. }) => (buffer, index),
            _ => (BufferKind::Output, extent),
        };
        let peers = Vec::from_iter(each.destinations.iter().filter_map(|&place| remote_peer(place)));
        parcels.extend(peers.iter().map(|&peer| parcel(Direction::Send, peer, origin)));
        each.destinations.retain(|&place| remote_peer(place).is_none());
        if !peers.is_empty() && origin.0 == BufferKind::Output && !each.destinations.contains(&home) {
            each.destinations.push(home);
        }
        each.destinations.retain(|&place| Some(place) != copied);
        (!each.destinations.is_empty()).then_some(each)
    }
}

impl Step {
    pub fn parcel(&self, direction: Direction, peer: u32) -> Option<&Parcel> {
        self.parcels.iter().find(|parcel| (parcel.direction, parcel.peer) == (direction, peer))
    }
}

impl Schedule {
    /// Where the messages of a launch lie, for each connection end that carries parcels. It carries nothing else.
    pub fn itineraries(&self) -> BTreeMap<Link, Itinerary<(usize, BufferKind)>> {
        let mut itineraries: BTreeMap<Link, Itinerary<_>> = BTreeMap::new();
        for lane in &self.lanes {
            for each in &lane.loops {
                for (link, stops) in each.stops(lane.channel) {
                    itineraries.entry(link).or_default().push(stops, each.passes);
                }
            }
        }
        itineraries
    }
}

impl Loop {
    /// The parcels of the first pass. Both ends leave out the empty ones.
    fn stops(&self, channel: u32) -> BTreeMap<Link, Vec<Stop<(usize, BufferKind)>>> {
        let mut stops: BTreeMap<Link, Vec<_>> = BTreeMap::new();
        for step in self.steps.iter() {
            let slice_bytes = self.slice_bytes(step, Protocol::Simple);
            for &Parcel { direction, peer, buffer, index, extent } in &step.parcels {
                let (grid, bytes) = (self.layout.grid(buffer), self.layout.move_bytes(extent));
                let stop = |offset: u64| Stop {
                    buffer: (self.call, buffer),
                    offset: grid.offset(index) + offset,
                    bytes: slice_bytes.min(bytes - offset),
                    pass_stride: grid.pass_stride,
                };
                let offsets = (0..self.slices).map(|slice| u64::from(slice) * slice_bytes);
                let link = Link { direction, peer, channel };
                stops.entry(link).or_default().extend(offsets.filter(|&offset| offset < bytes).map(stop));
            }
        }
        stops
    }
}
