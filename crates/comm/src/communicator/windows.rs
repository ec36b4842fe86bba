//! Windows: buffers that all ranks register together, so that collectives inside them need no FIFO.

use std::collections::BTreeMap;
use std::sync::Arc;

use collbench_core::collective::ReduceOp;
use collbench_core::{Error, Result};
use collbench_schedule::lower::Address;

use super::launches::CallShape;
use super::request::{BufferRange, CheckedCall};
use super::{Communicator, Pairing};
use crate::device::{Buffer, Memory};

/// Names a registered window. Its number is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Window(pub u64);

/// Where a buffer of a call lies on every rank. In place, it is that of the larger buffer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place {
    pub window: Window,
    pub offset: u64,
}

#[derive(Default)]
pub struct Windows {
    live: BTreeMap<Window, Parts>,
    made: u64,
}

struct Parts {
    /// Each rank's memory, and the address of its part.
    by_rank: Vec<(Arc<Memory>, u64)>,
    /// The length of the shortest.
    bytes: u64,
}

impl Communicator {
    /// Lets the ranks work directly on each other's `buffer`. All ranks must call this.
    ///
    /// That serves all-reduce, all-gather, reduce-scatter and all-to-all, where both buffers lie in windows. It is
    /// [`Error::Unsupported`] unless the ranks are on one node and can map each other's memory.
    ///
    /// # Safety
    /// Such a call must have its buffers at the same offsets on every rank. Otherwise, and after an abort, the
    /// peers may use any part of the window until they have synchronized.
    pub unsafe fn register_window(&mut self, buffer: &Buffer) -> Result<Window> {
        let refuse = |cause: &dyn std::fmt::Display| {
            Error::Unsupported(format!("the ranks cannot share a window: {cause}"))
        };
        if !self.links.can_all_address_each_other() {
            return Err(refuse(&"some of them cannot address each other"));
        }
        let (memory, offset) = buffer.memory();
        // Peers in this process cannot reach other kinds of GPU memory either.
        let exported = memory.gpu().map(|gpu| gpu.export(buffer.address())).transpose();
        let own = exported.map(|_| (memory.handle(), offset, buffer.bytes())).map_err(|cause| refuse(&cause));
        let all = self.job.agree(own)?;
        let import = |&(handle, offset, bytes)| {
            let memory = Memory::import(handle, self.device())?;
            let address = memory.check_holds(offset, bytes).map(|()| memory.address() + offset)?;
            Ok((memory, address))
        };
        let by_rank =
            self.job.all_ok(all.iter().map(import).collect::<Result<_>>().map_err(|cause| refuse(&cause)))?;
        self.windows.made += 1;
        let (window, bytes) = (Window(self.windows.made), all.iter().map(|part| part.2).min().unwrap_or(0));
        self.windows.live.insert(window, Parts { by_rank, bytes });
        Ok(window)
    }

    /// Waits for what [`Communicator::run_on`] has queued, and forgets the window.
    pub fn deregister_window(&mut self, window: Window) -> Result<()> {
        let parts = self.windows.live.remove(&window);
        parts.ok_or_else(|| Error::Invalid("the window is not one of this communicator's".into()))?;
        self.synchronize().map(|()| self.programs.forget(window))
    }
}

impl Windows {
    /// Gives the shapes their places, if all of the launch's `calls` can run in windows.
    pub fn locate<'a>(
        &self,
        calls: impl Iterator<Item = &'a CheckedCall>,
        shapes: &mut [CallShape],
        rank: u32,
    ) {
        let find = |span: BufferRange| {
            self.live.iter().find_map(|(&window, Parts { by_rank, bytes })| {
                let offset = span.address.checked_sub(by_rank[rank as usize].1)?;
                (offset + span.bytes <= *bytes).then_some(Place { window, offset })
            })
        };
        let places = |call: &CheckedCall| {
            let signature = call.signature;
            // A rank does not know its peers' scalars, and only a root has both buffers.
            let is_served = call.pairing == Pairing::None
                && !signature.collective.has_root()
                && signature.op != Some(ReduceOp::PreMulSum)
                && signature.count > 0;
            let (input, output) = call.input.zip(call.output).filter(|_| is_served)?;
            match call.in_place {
                true => find(std::cmp::max_by_key(input, output, |span| span.bytes)).map(|place| [place; 2]),
                false => Some([find(input)?, find(output)?]),
            }
        };
        if let Some(all) = calls.map(places).collect::<Option<Vec<_>>>() {
            shapes.iter_mut().zip(all).for_each(|(shape, places)| shape.places = Some(places));
        }
    }

    /// Every rank's address of the input, for a `side` of 0, or of the output.
    pub fn addresses(&self, shape: &CallShape, side: usize) -> Option<Vec<Option<Address>>> {
        let Place { window, offset } = shape.places?[side];
        let address = |(rank, (_, start)): (u32, &(_, u64))| {
            let blocks: [u64; 2] = shape.signature.collective.in_place_blocks(rank).into();
            let inside = if shape.is_in_place() { blocks[side] * shape.signature.block_bytes() } else { 0 };
            Some(Address { base: 0, offset: start + offset + inside })
        };
        Some((0..).zip(&self.live[&window].by_rank).map(address).collect())
    }

    /// The memory that the shapes' places lie in.
    pub fn memory(&self, shapes: &[CallShape]) -> Vec<Arc<Memory>> {
        let places = shapes.iter().filter_map(|shape| shape.places).flatten();
        places.flat_map(|place| &self.live[&place.window].by_rank).map(|(memory, _)| memory.clone()).collect()
    }
}
