//! Zero copy between nodes: messages that a proxy takes from one user's buffer and puts into another's.
//!
//! A zero-copy transfer is never sent before its receiver's lane has begun, and its sender's lane does not end before
//! it has gone. In between it may be read at any time, so only data that depends on it may overwrite its source.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use collbench_core::collective::Protocol;
use collbench_core::event::Direction;

use super::address_table::{AddressEntry, AddressTable};
use super::lower::Link;
use super::{BufferKind, Loop, Move, Place, Schedule, Step};

/// No message between nodes is longer, as in NCCL. InfiniBand ports commonly allow no more.
pub const MAX_MESSAGE_BYTES: u64 = 1 << 30;

/// Says that a step's message to or from `peer` is a chunk of this rank's, and takes no slot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ZeroCopyTransfer {
    pub direction: Direction,
    pub peer: u32,
    pub buffer: BufferKind,
    pub index: u32,
    /// As in [`Move::extent`].
    pub extent: u32,
}

/// Turns one rank's messages into zero-copy transfers.
pub struct ZeroCopyRewriter<'a> {
    pub rank: u32,
    /// Whether a proxy serves the link to a peer.
    pub is_remote: &'a dyn Fn(u32) -> bool,
    /// Whether the operation has a scalar, which keeps inputs from being sent as they are.
    pub scales: bool,
}

impl ZeroCopyRewriter<'_> {
    /// Each message between nodes lands in the output chunk whose index is its move's extent, and a sum that is sent
    /// on is formed there. So the schedule's messages must have one piece each, and must find that chunk free.
    pub fn rewrite(&self, mut schedule: Schedule) -> Schedule {
        // The originals are kept, so that no address stands for two of them.
        let mut rewritten: HashMap<*const Step, [Arc<[Step]>; 2]> = HashMap::new();
        for each in schedule.lanes.iter_mut().flat_map(|lane| &mut lane.loops) {
            let [_, steps] = rewritten.entry(each.steps.as_ptr()).or_insert_with(|| {
                [each.steps.clone(), each.steps.iter().flat_map(|step| self.rewrite_step(step)).collect()]
            });
            each.steps = steps.clone();
        }
        schedule
    }

    fn rewrite_step(&self, step: &Step) -> Vec<Step> {
        let mut zero_copy_transfers = Vec::new();
        let moves = Vec::from_iter(
            step.moves.iter().filter_map(|each| self.rewrite_move(each, &mut zero_copy_transfers)),
        );
        let rewritten = Step { moves, zero_copy_transfers, ..step.clone() };
        let sends_input = |transfer: &ZeroCopyTransfer| transfer.buffer == BufferKind::Input;
        if rewritten.moves.is_empty()
            || rewritten.zero_copy_transfers.is_empty()
            || !rewritten.zero_copy_transfers.iter().all(sends_input)
        {
            return vec![rewritten];
        }
        // The network need not wait for the rank to copy its own input.
        let (remote, nearby) = step.sends.iter().partition(|&&peer| (self.is_remote)(peer));
        let first =
            Step { sends: remote, zero_copy_transfers: rewritten.zero_copy_transfers, ..Step::default() };
        vec![first, Step { sends: nearby, zero_copy_transfers: Vec::new(), ..rewritten }]
    }

    /// What is left for the kernel to do, if anything is.
    fn rewrite_move(&self, original: &Move, zero_copy_transfers: &mut Vec<ZeroCopyTransfer>) -> Option<Move> {
        let (mut each, extent) = (original.clone(), original.extent);
        let home = Place::Chunk { rank: self.rank, buffer: BufferKind::Output, index: extent };
        let remote_peer = |place: Place| match place {
            Place::Piece { peer, .. } if (self.is_remote)(peer) => Some(peer),
            _ => None,
        };
        let transfer =
            |direction, peer, (buffer, index)| ZeroCopyTransfer { direction, peer, buffer, index, extent };
        for source in &mut each.sources {
            if let Some(peer) = remote_peer(source.place) {
                zero_copy_transfers.push(transfer(Direction::Recv, peer, (BufferKind::Output, extent)));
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
        zero_copy_transfers.extend(peers.iter().map(|&peer| transfer(Direction::Send, peer, origin)));
        each.destinations.retain(|&place| remote_peer(place).is_none());
        if !peers.is_empty() && origin.0 == BufferKind::Output && !each.destinations.contains(&home) {
            each.destinations.push(home);
        }
        each.destinations.retain(|&place| Some(place) != copied);
        (!each.destinations.is_empty()).then_some(each)
    }
}

impl Step {
    pub fn zero_copy_transfer(&self, direction: Direction, peer: u32) -> Option<&ZeroCopyTransfer> {
        self.zero_copy_transfers
            .iter()
            .find(|transfer| (transfer.direction, transfer.peer) == (direction, peer))
    }
}

impl Schedule {
    /// Where the messages of a launch lie, for each connection end that carries zero-copy transfers. It carries
    /// nothing else.
    pub fn address_tables(&self) -> BTreeMap<Link, AddressTable<(usize, BufferKind)>> {
        let mut address_tables: BTreeMap<Link, AddressTable<_>> = BTreeMap::new();
        for lane in &self.lanes {
            for each in &lane.loops {
                for (link, entries) in each.entries(lane.channel) {
                    address_tables.entry(link).or_default().push(entries, each.passes);
                }
            }
        }
        address_tables
    }
}

impl Loop {
    /// The zero-copy transfers of the first pass. Both ends leave out the empty ones.
    fn entries(&self, channel: u32) -> BTreeMap<Link, Vec<AddressEntry<(usize, BufferKind)>>> {
        let mut entries: BTreeMap<Link, Vec<_>> = BTreeMap::new();
        for step in self.steps.iter() {
            let slice_bytes = self.slice_bytes(step, Protocol::Simple);
            for &ZeroCopyTransfer { direction, peer, buffer, index, extent } in &step.zero_copy_transfers {
                let (grid, bytes) = (self.layout.grid(buffer), self.layout.move_bytes(extent));
                let entry = |offset: u64| AddressEntry {
                    buffer: (self.call, buffer),
                    offset: grid.offset(index) + offset,
                    bytes: slice_bytes.min(bytes - offset),
                    pass_stride: grid.pass_stride,
                };
                let offsets = (0..self.slices).map(|slice| u64::from(slice) * slice_bytes);
                let link = Link { direction, peer, channel };
                entries.entry(link).or_default().extend(offsets.filter(|&offset| offset < bytes).map(entry));
            }
        }
        entries
    }
}
