//! Lowers one slice of one step: what each protocol waits for, where its pieces lie, and what it posts.

use std::ops::Range;

use collbench_core::collective::Protocol;
use collbench_core::event::{Direction, OperandKind};
use collbench_core::{Error, Result};
use smallvec::SmallVec;

use super::ports::LaneLowering;
use super::{Address, Slice};
use crate::flat::{
    FENCE_DEVICE, FENCE_NONE, FENCE_SYSTEM, FORM_ALIGNED, FORM_COPY, FORM_COPY_FLAGGED, FORM_PAIR,
    FORM_PAIR_FLAGGED, FORM_RAGGED, FlatStep, ITEM_NOTICE, ITEM_SLOT, ITEM_WAIT_CREDIT, ITEM_WAIT_DATA, Item,
    MoveHead, NO_PORT, PORT_SHIFT, StepHead, TAG_FLAGGED, TAG_SCALED,
};
use crate::{BufferKind, FIFO_SLOTS, Move, Place};

/// A step with more words of moves than this is split, to keep the executor's queue small.
const MOVE_WORDS_PER_STEP: usize = 64;
/// A move this long is worth splitting into an aligned body and a ragged tail.
const LONG_MOVE_BYTES: u64 = 4096;

/// A flat step whose lag and place among the items are not yet known.
#[derive(Default)]
pub(super) struct StepDraft {
    pub step: FlatStep,
    pub waits: Few<Item>,
    move_items: Few<Item>,
    pub posts: Few<Item>,
    fence: u16,
    reads: Few<Range<u64>>,
    writes: Few<Range<u64>>,
    pub reuses_scratch: bool,
}

/// A call of a new size waits for its lowering, and most of that time would go to allocating these.
type Few<T> = SmallVec<[T; 8]>;

/// A piece of a message. A step's pieces are sorted by their keys.
struct Piece {
    /// Its direction, peer and index.
    key: (Direction, u32, u32),
    bytes: u64,
    /// Known once its message has been lowered.
    operand: Option<Item>,
}

impl Slice<'_> {
    fn offset(&self) -> u64 {
        u64::from(self.number) * self.most_bytes
    }

    fn bytes(&self, extent: u32) -> u64 {
        self.each.layout.move_bytes(extent).saturating_sub(self.offset()).min(self.most_bytes)
    }
}

impl LaneLowering<'_> {
    /// Adds the flat steps for one slice: none if it is empty, and several if it has many moves.
    pub(super) fn lower_step(&mut self, slice: &Slice, drafts: &mut Vec<StepDraft>) -> Result<()> {
        let step = &slice.each.steps[slice.step as usize];
        let mut draft = StepDraft::default();
        for &after in &step.after {
            draft.waits.push(self.wait_for_lane(after, slice)?);
        }
        self.unfenced |= !(step.moves.is_empty() && step.receives.is_empty() && step.after.is_empty());
        let mut pieces = Few::from_iter(step.pieces().map(|piece| Piece {
            key: (piece.direction, piece.peer, piece.index),
            bytes: slice.bytes(piece.extent),
            operand: None,
        }));
        pieces.sort_by_key(|piece| piece.key);
        pieces.dedup_by_key(|piece| piece.key);
        for (direction, peer) in step.messages() {
            let start = pieces.partition_point(|piece| piece.key < (direction, peer, 0));
            let end = pieces.partition_point(|piece| piece.key <= (direction, peer, u32::MAX));
            let own = &mut pieces[start..end];
            let zero_copy_bytes =
                step.zero_copy_transfer(direction, peer).map(|transfer| slice.bytes(transfer.extent));
            // Both ends leave out an empty zero-copy transfer, and a message whose pieces are all empty.
            if zero_copy_bytes != Some(0) && (own.is_empty() || own.iter().any(|piece| piece.bytes > 0)) {
                self.lower_message(direction, peer, own, zero_copy_bytes, &mut draft)?;
            }
        }
        self.unfenced &= draft.fence != FENCE_SYSTEM;
        if let Some(post) = self.progress_post(slice) {
            draft.posts.push(post);
            draft.fence = draft.fence.max(FENCE_DEVICE);
        }

        for each in step.moves.iter().filter(|each| slice.bytes(each.extent) > 0) {
            let words = draft.move_items.len() + each.sources.len() + each.destinations.len();
            if draft.step.moves > 0 && words >= MOVE_WORDS_PER_STEP {
                let rest = draft.split_off_end();
                drafts.push(std::mem::replace(&mut draft, rest));
            }
            self.lower_move(slice, each, &pieces, &mut draft)?;
        }
        if draft.step.moves > 0 || !draft.waits.is_empty() || !draft.posts.is_empty() {
            drafts.push(draft);
        }
        Ok(())
    }

    fn lower_message(
        &mut self,
        direction: Direction,
        peer: u32,
        pieces: &mut [Piece],
        zero_copy_bytes: Option<u64>,
        draft: &mut StepDraft,
    ) -> Result<()> {
        let wire = self.lowering.bindings.wire;
        let (message, end) = self.next_message(direction, peer)?;
        self.zero_copy_ends.extend(zero_copy_bytes.map(|_| (message.port, (direction, end))));
        // Numbers start at 1, so that counters and slots can start zeroed.
        let counter =
            |address| Item { address, first: message.first + 1, port: message.port, ..Item::default() };
        let tags = if wire.protocol == Protocol::Simple {
            0
        } else {
            TAG_FLAGGED | u64::from(message.port) << PORT_SHIFT
        };
        let slot =
            |address| Item { stride: wire.slot_bytes as u32, kind: ITEM_SLOT, ..counter(address | tags) };

        let mut wire_bytes = 0;
        for piece in &mut *pieces {
            piece.operand = Some(slot(end.slots.unwrap_or_default() + wire_bytes));
            wire_bytes += wire.protocol.wire_bytes(piece.bytes);
        }
        if wire_bytes > end.slots.map_or(0, |_| wire.slot_bytes) {
            return Err(Error::Failed(format!(
                "a message of {wire_bytes} bytes for rank {peer} overflows its slot"
            )));
        }

        // No path through a proxy keeps a 128-byte store whole, so there LL128 waits for the counter too.
        let counted = pieces.is_empty()
            || wire.protocol == Protocol::Simple
            || end.proxied && wire.protocol == Protocol::Ll128;
        let takes_slot = end.slots.is_some() || end.proxied;
        match direction {
            Direction::Recv => {
                if counted {
                    draft.waits.push(Item { kind: ITEM_WAIT_DATA, ..counter(end.tail) });
                }
                if let (Some(slots), Protocol::Ll) = (end.slots, wire.protocol) {
                    // First, so that it precedes the release however many posts there are.
                    draft.posts.insert(0, slot(slots));
                }
                if takes_slot {
                    draft.posts.push(counter(end.head));
                }
                draft.step.receives.push(message);
            }
            Direction::Send => {
                if takes_slot {
                    let first = (message.first + 1).wrapping_sub(FIFO_SLOTS);
                    draft.waits.push(Item { first, kind: ITEM_WAIT_CREDIT, ..counter(end.head) });
                }
                if end.proxied {
                    draft.posts.push(Item {
                        stride: 8,
                        extra: zero_copy_bytes.unwrap_or(wire_bytes) as u32,
                        kind: ITEM_NOTICE,
                        ..counter(end.tail)
                    });
                } else if counted {
                    draft.posts.push(counter(end.tail));
                }
                draft.fence =
                    draft.fence.max(if counted && self.unfenced { FENCE_SYSTEM } else { FENCE_NONE });
                draft.step.sends.push(message);
            }
        }
        Ok(())
    }

    fn lower_move(&self, slice: &Slice, each: &Move, pieces: &[Piece], draft: &mut StepDraft) -> Result<()> {
        let call = &self.lowering.bindings.calls[slice.each.call];
        let mut operands = Few::with_capacity(each.sources.len() + each.destinations.len());
        let mut counts = draft.step.operands;
        for source in &each.sources {
            let mut item = self.operand(slice, Direction::Recv, source.place, pieces, draft)?;
            if let Place::Chunk { rank, .. } = source.place
                && let Some(&scalar) = call.scalars.get(rank as usize).filter(|_| source.scale)
            {
                item = Item { address: item.address | TAG_SCALED, first: scalar, ..item };
            }
            operands.push(item);
            counts.add_read(self.operand_kind(source.place));
        }
        let divide = each.divide && call.reduction.is_some_and(|reduction| reduction.divides());
        let sources = operands.len();
        for &place in &each.destinations {
            let item = self.operand(slice, Direction::Send, place, pieces, draft)?;
            // In place, a rank's own block is already where it belongs.
            if sources > 1 || divide || item.port != NO_PORT || location(&item) != location(&operands[0]) {
                operands.push(item);
                counts.add_write(self.operand_kind(place));
            }
        }
        if operands.len() == sources && operands.iter().all(|item| item.port == NO_PORT) {
            return Ok(());
        }

        draft.step.operands = counts;
        let bytes = slice.bytes(each.extent);
        for (position, item) in operands.iter().enumerate().filter(|(_, item)| item.port == NO_PORT) {
            let start = location(item) & !TAG_SCALED;
            if position < sources { &mut draft.reads } else { &mut draft.writes }.push(start..start + bytes);
        }
        let reduction = self.lowering.reductions.iter().position(|&each| Some(each) == call.reduction);
        let head = MoveHead {
            bytes: 0,
            sources: sources as u16,
            destinations: (operands.len() - sources) as u16,
            form: FORM_RAGGED,
            divide: divide.into(),
            reduction: reduction.unwrap_or(0) as u32,
        };
        draft.push_move(head, &operands, bytes, slice.each.passes, self.lowering.bindings.wire.protocol)
    }

    fn operand_kind(&self, place: Place) -> OperandKind {
        match place {
            Place::Piece { .. } => OperandKind::Message,
            Place::Chunk { rank, .. } if rank == self.lowering.bindings.rank => OperandKind::OwnBuffer,
            Place::Chunk { .. } => OperandKind::PeerBuffer,
        }
    }

    fn operand(
        &self,
        slice: &Slice,
        direction: Direction,
        place: Place,
        pieces: &[Piece],
        draft: &mut StepDraft,
    ) -> Result<Item> {
        let bindings = self.lowering.bindings;
        let absent = || Error::Failed(format!("rank {} cannot reach {place:?}", bindings.rank));
        let (rank, buffer, index) = match place {
            Place::Piece { peer, index } => {
                let found = pieces.binary_search_by_key(&(direction, peer, index), |piece| piece.key);
                return found.ok().and_then(|at| pieces[at].operand).ok_or_else(absent);
            }
            Place::Chunk { rank, buffer, index } => (rank, buffer, index),
        };
        let call = &bindings.calls[slice.each.call];
        let start = match buffer {
            BufferKind::Input => call.inputs.get(rank as usize).copied().flatten(),
            BufferKind::Output => call.outputs.get(rank as usize).copied().flatten(),
            BufferKind::Scratch => {
                (rank == bindings.rank).then_some(Address { base: 0, offset: bindings.scratch })
            }
        };
        let grid = slice.each.layout.grid(buffer);
        draft.reuses_scratch |= buffer == BufferKind::Scratch && grid.pass_stride == 0;
        let Address { base, offset } = start.ok_or_else(absent)?;
        let address = offset + grid.offset(index) + slice.offset();
        let stride = if slice.each.passes > 1 { narrow(grid.pass_stride, "a pass")? } else { 0 };
        Ok(Item { address, base, stride, ..Item::default() })
    }
}

impl StepDraft {
    /// The draft that takes the step's further moves. What follows the last move goes with it.
    fn split_off_end(&mut self) -> Self {
        let (receives, sends) = (self.step.receives.clone(), std::mem::take(&mut self.step.sends));
        Self {
            step: FlatStep { receives, sends, ..FlatStep::default() },
            posts: std::mem::take(&mut self.posts),
            fence: std::mem::take(&mut self.fence),
            ..Self::default()
        }
    }

    pub fn words(&self) -> usize {
        1 + self.move_items.len() + self.posts.len() + self.waits.len()
    }

    fn push_move(
        &mut self,
        head: MoveHead,
        operands: &[Item],
        bytes: u64,
        passes: u64,
        protocol: Protocol,
    ) -> Result<()> {
        let strides = |item: &Item| if passes > 1 { u64::from(item.stride) } else { 0 };
        let address_bits = operands.iter().fold(0, |bits, item| bits | item.address | strides(item));
        let flagged = |source: &Item| source.address & TAG_FLAGGED != 0;
        let aligned_form = match &operands[..usize::from(head.sources)] {
            [only] if flagged(only) => FORM_COPY_FLAGGED,
            [_] => FORM_COPY,
            [first, _] if flagged(first) => FORM_ALIGNED,
            [_, last] if flagged(last) => FORM_PAIR_FLAGGED,
            [_, _] => FORM_PAIR,
            _ => FORM_ALIGNED,
        };
        let splits = address_bits.is_multiple_of(16) && !bytes.is_multiple_of(16) && bytes > LONG_MOVE_BYTES;
        let body = if splits { bytes - bytes % protocol.frame().0 } else { bytes };
        for (offset, bytes) in [(0, body), (body, bytes - body)].into_iter().filter(|&(_, bytes)| bytes > 0) {
            let form = if (address_bits | bytes).is_multiple_of(16) { aligned_form } else { FORM_RAGGED };
            self.move_items.push(Item::literal(MoveHead { bytes: narrow(bytes, "a move")?, form, ..head }));
            self.move_items.extend(operands.iter().map(|item| {
                let offset = if item.port == NO_PORT { offset } else { protocol.wire_bytes(offset) };
                Item { address: item.address + offset, ..*item }
            }));
            self.step.moves += 1;
        }
        self.step.bytes += bytes;
        Ok(())
    }

    pub fn conflicts_with(&self, other: &Self) -> bool {
        let meet = |these: &[Range<u64>], those: &[Range<u64>]| {
            these.iter().any(|this| those.iter().any(|that| this.start < that.end && that.start < this.end))
        };
        meet(&self.writes, &other.writes)
            || meet(&self.writes, &other.reads)
            || meet(&self.reads, &other.writes)
    }

    pub fn write(&self, lag: u32, items: &mut Vec<Item>) -> Result<()> {
        let first_post = 1 + self.move_items.len();
        let words = u16::try_from(self.words())
            .map_err(|_| Error::Unsupported("a step has too many peers".into()))?;
        let (first_post, posts) = (first_post as u16, self.posts.len() as u16);
        let (moves, fence) = (self.step.moves, self.fence);
        items.push(Item::literal(StepHead { words, moves, first_post, posts, lag, fence, extra_percent: 0 }));
        items.extend(self.move_items.iter().chain(&self.posts).chain(&self.waits));
        Ok(())
    }
}

/// Where an operand without a port lies, in a space in which each entry of the launch's table has its own part.
fn location(item: &Item) -> u64 {
    u64::from(item.base) << PORT_SHIFT | item.address
}

fn narrow(bytes: u64, what: &str) -> Result<u32> {
    u32::try_from(bytes)
        .ok()
        .filter(|&bytes| bytes <= 1 << 31)
        .ok_or_else(|| Error::Unsupported(format!("{what} spans more than 2 GiB")))
}
