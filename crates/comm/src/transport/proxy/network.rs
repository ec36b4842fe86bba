//! What a proxy needs of a network, be it sockets or RDMA.
//!
//! The proxy does the flow control: it sends a message only when its place at the far end is free. So a network may
//! write straight into that place, and never has to buffer or to hold one connection up for another.

use std::io;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use collbench_core::event::Direction;

use super::Fifos;
use crate::device::Memory;
use crate::transport::fifo::Half;

/// Both proxies know a connection by the name that its sender gives it.
pub type ConnectionId = u64;

/// Message `number` of a connection, counted from 1. Each end knows from the number where it lies.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct MessageHeader {
    pub name: ConnectionId,
    pub number: u64,
    pub bytes: u64,
}

/// What stops a proxy for good.
pub struct NetworkError {
    /// A connection that sends to the peer at fault, if that is known.
    pub sender: Option<ConnectionId>,
    pub cause: io::Error,
}

/// Its methods are never called at the same time. Only `offer` and `join` may block.
pub trait Network: Send {
    /// What the other end must know of this one: an address, and a key if the memory has to be registered.
    fn offer(&mut self, half: &Half) -> io::Result<Vec<u8>>;

    /// Completes this end of a connection with what the other end offered.
    fn join(&mut self, name: ConnectionId, half: &Half, theirs: &[u8]) -> io::Result<()>;

    /// Tries whether an adapter can carry zero-copy transfers in memory like `sample`, which is a GPU's.
    fn try_gpu_memory(&mut self, sample: &Arc<Memory>, adapter: usize) -> io::Result<()>;

    /// Releases an end that has nothing under way.
    fn forget(&mut self, name: ConnectionId, direction: Direction);

    /// Queues a message. Those of one connection must arrive, and be reported as sent, in order.
    fn send(&mut self, message: MessageHeader);

    /// Queues word to a connection's sender that it may send the messages up to `number`.
    fn credit(&mut self, name: ConnectionId, number: u64);

    /// Does what can be done without waiting, tells `fifos` what has finished, and says whether anything moved.
    fn progress(&mut self, fifos: &mut Fifos) -> Result<bool, NetworkError>;

    /// Whether the messages that it has reported as finished would arrive even if it were dropped now.
    fn has_delivered(&self) -> bool {
        true
    }
}

impl From<io::Error> for NetworkError {
    fn from(cause: io::Error) -> Self {
        Self { sender: None, cause }
    }
}
