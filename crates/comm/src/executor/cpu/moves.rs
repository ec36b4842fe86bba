//! Runs one move on the host, in blocks that stay in the first-level cache.

use std::cell::RefCell;

use collbench_schedule::flat::{FlatProgram, MoveHead, Wire, Word};

use super::protocol;
use super::reduce::Arithmetic;

/// A whole number of frames under every protocol.
const BLOCK_BYTES: usize = 7680;

#[repr(align(64))]
struct Block([u8; BLOCK_BYTES]);

thread_local! {
    /// The sum so far, and the source being added to it.
    static BLOCKS: RefCell<[Block; 2]> = const { RefCell::new([Block([0; BLOCK_BYTES]), Block([0; BLOCK_BYTES])]) };
}

pub struct Mover {
    wire: Wire,
    ranks: u32,
    arithmetic: Vec<Arithmetic>,
}

impl Mover {
    pub fn new(program: &FlatProgram) -> Self {
        Self {
            wire: program.wire,
            ranks: program.ranks,
            arithmetic: program.reductions.iter().map(|&each| Arithmetic::of(each)).collect(),
        }
    }

    /// # Safety
    /// Every operand must have room for the move, flagged sources must have arrived, and nobody else may be
    /// writing a source or using a destination. A destination may be a source, but not overlap one.
    pub unsafe fn run(&self, head: MoveHead, operands: &[Word]) {
        let (sources, destinations) = operands.split_at(usize::from(head.sources));
        let bytes = head.bytes as usize;
        let is_plain = |operand: &Word| !operand.flagged() && !operand.scaled();
        let one_copy =
            operands.len() == 2 && sources.len() == 1 && head.divide == 0 && operands.iter().all(is_plain);
        // A plain copy needs no block of ours, so the C library may have all of it at once.
        let stride = if one_copy { bytes } else { BLOCK_BYTES };
        BLOCKS.with_borrow_mut(|blocks| {
            for offset in (0..bytes).step_by(stride) {
                // SAFETY: the range lies inside the move, and fits a block wherever one is used.
                unsafe {
                    self.run_block(head, sources, destinations, offset, stride.min(bytes - offset), blocks)
                };
            }
        });
    }

    /// # Safety
    /// As for [`Mover::run`], over `offset..offset + bytes`.
    unsafe fn run_block(
        &self,
        head: MoveHead,
        sources: &[Word],
        destinations: &[Word],
        offset: usize,
        bytes: usize,
        blocks: &mut [Block; 2],
    ) {
        let arithmetic = &self.arithmetic[head.reduction as usize];
        let [sum_block, source_block] = blocks.each_mut().map(|block| block.0.as_mut_ptr());
        let at = |operand: &Word| (operand.address() as usize + offset) as *mut u8;
        // SAFETY: every pointer is an operand at `offset` or one of our blocks, and has room for `bytes`.
        unsafe {
            // Where a source's values are, after decoding or scaling into `block` if they need it.
            let fetch = |source: &Word, block: *mut u8| {
                if source.flagged() {
                    protocol::decode(self.wire, source, offset, std::slice::from_raw_parts_mut(block, bytes));
                } else if source.scaled() {
                    (arithmetic.scale)(block, at(source), source.value, bytes);
                } else {
                    return at(source);
                }
                block
            };
            let last_target =
                destinations.iter().find(|destination| !destination.flagged()).map_or(sum_block, at);
            let mut sum = fetch(&sources[0], sum_block);
            for (position, source) in sources.iter().enumerate().skip(1) {
                let target = if position + 1 == sources.len() { last_target } else { sum_block };
                (arithmetic.combine)(target, sum, fetch(source, source_block), bytes);
                sum = target;
            }
            if head.divide != 0 {
                (arithmetic.divide)(last_target, sum, u64::from(self.ranks), bytes);
                sum = last_target;
            }
            for destination in destinations {
                if destination.flagged() {
                    protocol::encode(self.wire, destination, offset, std::slice::from_raw_parts(sum, bytes));
                } else if at(destination) != sum {
                    at(destination).copy_from_nonoverlapping(sum, bytes);
                }
            }
        }
    }
}
