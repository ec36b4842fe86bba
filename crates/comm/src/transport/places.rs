//! The memory in which a connection's messages lie: a FIFO's slots, or the users' own buffers.

use std::sync::Arc;

use collbench_core::Result;
use collbench_schedule::AddressTable;

use crate::device::Memory;

pub struct MessageBuffers {
    pub memories: Vec<Arc<Memory>>,
    /// Its buffers are positions in `memories`, and each of its entries lies inside its own.
    pub address_table: AddressTable<usize>,
}

impl MessageBuffers {
    /// `locate` gives each buffer's allocation, and its offset there.
    pub fn new<B: Copy>(
        address_table: &AddressTable<B>,
        locate: impl Fn(B) -> Result<(Arc<Memory>, u64)>,
    ) -> Result<Self> {
        let mut memories: Vec<Arc<Memory>> = Vec::new();
        let address_table = address_table.relocated(|buffer, bytes| {
            let (memory, offset) = locate(buffer)?;
            memory.check_holds(offset, bytes)?;
            let known = memories.iter().position(|known| Arc::ptr_eq(known, &memory));
            memories.extend(known.is_none().then_some(memory));
            Result::<_>::Ok((known.unwrap_or(memories.len() - 1), offset))
        })?;
        Ok(Self { memories, address_table })
    }
}
