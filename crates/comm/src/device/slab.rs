//! Small pieces of a device's memory, cut from larger blocks. A piece costs no call to the driver or the system.

use collbench_core::Result;

use super::{Buffer, Device, Memory};

/// A GPU also holds the programs themselves. The host holds only their counters, and may have hundreds of ranks.
const GPU_BLOCK_BYTES: u64 = 1 << 20;
const HOST_BLOCK_BYTES: u64 = 64 << 10;
/// A piece gets an allocation of its own unless so many would fit in a block.
const LEAST_PIECES: u64 = 4;
const ALIGNMENT: u64 = 256;

/// No range is handed out twice. A block is released with the last of its pieces.
pub struct Slab {
    pub device: Device,
    /// What is left of the newest block.
    rest: Option<Buffer>,
}

impl Slab {
    pub fn new(device: Device) -> Self {
        Self { device, rest: None }
    }

    /// Zeroed memory, aligned as an allocation is.
    pub fn take(&mut self, bytes: u64) -> Result<Buffer> {
        let allocate = |bytes| Memory::on(&self.device, bytes).map(Buffer::whole);
        let block_bytes = if self.device.gpu().is_some() { GPU_BLOCK_BYTES } else { HOST_BLOCK_BYTES };
        if bytes > block_bytes / LEAST_PIECES {
            return allocate(bytes);
        }
        let taken = bytes.next_multiple_of(ALIGNMENT);
        let block = self.rest.take().filter(|rest| rest.bytes() >= taken);
        let block = block.map_or_else(|| allocate(block_bytes), Ok)?;
        self.rest = Some(block.slice(taken, block.bytes() - taken)?);
        block.slice(0, bytes)
    }

    /// A piece with `data` in it.
    pub fn holding(&mut self, data: &[u8]) -> Result<Buffer> {
        let piece = self.take(data.len() as u64)?;
        let (memory, offset) = piece.memory();
        memory.write(offset, data)?;
        Ok(piece)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    const MAX_PIECE_BYTES: u64 = HOST_BLOCK_BYTES / LEAST_PIECES;

    fn contents(piece: &Buffer) -> Vec<u8> {
        let ((memory, offset), mut data) = (piece.memory(), vec![1; piece.bytes() as usize]);
        memory.read(offset, &mut data).unwrap();
        data
    }

    #[test]
    fn pieces_are_zeroed_aligned_and_apart() {
        let mut slab = Slab::new(Device::cpu());
        let lengths = [0, 1, 256, 257, 10_000, MAX_PIECE_BYTES, MAX_PIECE_BYTES + 1].repeat(5);
        let filled = |at: usize| vec![at as u8 + 1; lengths[at] as usize];
        let both = |at| (slab.holding(&filled(at)).unwrap(), slab.take(lengths[at]).unwrap());
        for (at, (holding, zeroed)) in Vec::from_iter((0..lengths.len()).map(both)).iter().enumerate() {
            assert_eq!([holding, zeroed].map(|piece| piece.address() % ALIGNMENT), [0, 0]);
            assert!(contents(holding) == filled(at) && contents(zeroed) == vec![0; lengths[at] as usize]);
        }
    }

    #[test]
    fn a_block_is_shared_and_goes_with_its_last_piece() {
        let mut slab = Slab::new(Device::cpu());
        let mut pieces = Vec::from_iter((0..5).map(|_| slab.take(MAX_PIECE_BYTES).unwrap()));
        let first = Arc::downgrade(pieces[0].memory().0);
        assert_eq!(first.strong_count(), 4);
        pieces.drain(..4);
        assert_eq!(first.strong_count(), 0);
    }
}
