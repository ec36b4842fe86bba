//! The memory in which a connection's messages lie: a FIFO's slots, or the users' own buffers.

use std::sync::Arc;

use crate::device::Memory;
use crate::error::Result;
use crate::schedule::{Itinerary, Stop};

pub struct Places {
    pub memories: Vec<Arc<Memory>>,
    /// Its buffers are positions in `memories`, and each of its stops lies inside its own.
    pub itinerary: Itinerary<usize>,
}

/// Where one message lies.
pub struct Place<'a> {
    pub memory: &'a Memory,
    pub address: u64,
    pub bytes: u64,
}

impl Places {
    /// `locate` gives each buffer's allocation, and its offset there.
    pub fn new<B: Copy>(
        itinerary: &Itinerary<B>,
        locate: impl Fn(B) -> Result<(Arc<Memory>, u64)>,
    ) -> Result<Self> {
        let mut memories: Vec<Arc<Memory>> = Vec::new();
        let itinerary = itinerary.relocated(|buffer, bytes| {
            let (memory, offset) = locate(buffer)?;
            memory.check_holds(offset, bytes)?;
            let known = memories.iter().position(|known| Arc::ptr_eq(known, &memory));
            memories.extend(known.is_none().then_some(memory));
            Result::<_>::Ok((known.unwrap_or(memories.len() - 1), offset))
        })?;
        Ok(Self { memories, itinerary })
    }

    pub fn of(&self, number: u64) -> Option<Place<'_>> {
        let Stop { buffer, offset, bytes, .. } = self.itinerary.stop(number)?;
        let memory = &self.memories[buffer];
        Some(Place { memory, address: memory.address() + offset, bytes })
    }
}
