//! A proxy's use of one adapter: the short control messages that proxies send each other, and the operations under way.

use std::io;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::abi;
use super::endpoint::{Context, Endpoint, Local, Peer, Remote};
use super::library::Entry;
use crate::device::{Device, Memory};
use crate::transport::proxy::{ConnectionId, MessageHeader};

/// With more control messages than this unread, the provider holds them or their senders back.
const MAX_RECEIVES: usize = 256;
const TRANSMITS: usize = 512;
/// Each operation has a cell: its context, and then its control message.
const CELL_BYTES: u64 = 128;
pub const CONTROL_OFFSET: u64 = 64;

pub struct Port {
    pub endpoint: Endpoint,
    cells: Arc<Memory>,
    registration: Local,
    /// What each cell is in use for.
    tasks: Vec<Option<WorkRequest>>,
    free: Vec<usize>,
    /// The cells for incoming control messages that are not posted.
    idle: Vec<usize>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Notification {
    /// The recipient's.
    pub secret: [u64; 2],
    /// If it is 0, this announces that `message` has been written.
    pub is_credit: u64,
    pub message: MessageHeader,
}

#[derive(Clone, Copy)]
pub enum WorkRequest {
    Receive,
    Write(MessageHeader),
    Notice(MessageHeader),
    Credit(ConnectionId),
}

pub enum Completion {
    Received(Notification),
    Ended(WorkRequest),
    /// The provider does not always say of what.
    Failed(Option<WorkRequest>, io::Error),
}

impl Port {
    pub fn open(entry: &Entry, gpu_memory: bool) -> io::Result<Self> {
        let receives = entry.receive_queue_length().clamp(1, MAX_RECEIVES);
        let count = receives + TRANSMITS;
        let cells = Memory::on(&Device::cpu(), count as u64 * CELL_BYTES).map_err(io::Error::other)?;
        let mut endpoint = Endpoint::open(entry, count, gpu_memory)?;
        let (registration, _) = endpoint.register(&cells, abi::FI_SEND | abi::FI_RECV)?;
        let (idle, free) = ((0..receives).collect(), (receives..count).collect());
        let mut port = Self { endpoint, cells, registration, tasks: vec![None; count], free, idle };
        port.post_receives()?;
        Ok(port)
    }

    /// Says false if it must be tried again.
    pub fn send(&mut self, peer: Peer, control: Notification) -> io::Result<bool> {
        let task = if control.is_credit == 0 {
            WorkRequest::Notice(control.message)
        } else {
            WorkRequest::Credit(control.message.name)
        };
        self.transmit(task, |port, cell| {
            let offset = cell as u64 * CELL_BYTES + CONTROL_OFFSET;
            port.cells.write(offset, bytemuck::bytes_of(&control)).map_err(io::Error::other)?;
            // SAFETY: the cell is registered, and is not used again before its completion.
            unsafe {
                port.endpoint.send(
                    port.registration.at(offset),
                    size_of::<Notification>(),
                    peer,
                    port.context(cell),
                )
            }
        })
    }

    /// # Safety
    /// The message must lie in its registration, and be left alone until the write has ended.
    pub unsafe fn write(
        &mut self,
        message: MessageHeader,
        from: Local,
        to: (Peer, Remote),
        is_confirmed: bool,
    ) -> io::Result<bool> {
        // SAFETY: the caller vouches for the bytes, and the cell is not used again before its completion.
        self.transmit(WorkRequest::Write(message), |port, cell| unsafe {
            port.endpoint.write((from, message.bytes as usize), to, is_confirmed, port.context(cell))
        })
    }

    fn transmit(
        &mut self,
        task: WorkRequest,
        post: impl FnOnce(&mut Self, usize) -> io::Result<bool>,
    ) -> io::Result<bool> {
        let Some(&cell) = self.free.last() else { return Ok(false) };
        let was_posted = post(self, cell)?;
        if was_posted {
            self.free.pop();
            self.tasks[cell] = Some(task);
        }
        Ok(was_posted)
    }

    /// Lets the provider make progress, and adds what has happened to `events`.
    pub fn poll(&mut self, events: &mut Vec<Completion>) -> io::Result<()> {
        let Self { endpoint, cells, tasks, free, idle, .. } = self;
        endpoint.poll(|context, outcome| {
            let cell = (context.wrapping_sub(cells.address()) / CELL_BYTES) as usize;
            let task = tasks.get_mut(cell).and_then(Option::take);
            match task {
                Some(WorkRequest::Receive) => idle.push(cell),
                Some(_) => free.push(cell),
                None => {}
            }
            events.extend(match (task, outcome) {
                (_, Err(cause)) => Some(Completion::Failed(task, cause)),
                (Some(WorkRequest::Receive), Ok(())) => Some(take_control_message(cells, cell)),
                (_, Ok(())) => task.map(Completion::Ended),
            });
        })?;
        self.post_receives()
    }

    fn post_receives(&mut self) -> io::Result<()> {
        while let Some(&cell) = self.idle.last() {
            let into = self.registration.at(cell as u64 * CELL_BYTES + CONTROL_OFFSET);
            // SAFETY: the cell is registered, and is not read before its completion.
            if !unsafe { self.endpoint.receive(into, size_of::<Notification>(), self.context(cell))? } {
                break;
            }
            self.idle.pop();
            self.tasks[cell] = Some(WorkRequest::Receive);
        }
        Ok(())
    }

    fn context(&self, cell: usize) -> Context {
        self.cells.address() + cell as u64 * CELL_BYTES
    }
}

/// Wipes the cell, or else a shorter message from an unauthenticated sender would inherit the secret.
fn take_control_message(cells: &Memory, cell: usize) -> Completion {
    let (offset, mut control) = (cell as u64 * CELL_BYTES + CONTROL_OFFSET, Notification::zeroed());
    let read = cells.read(offset, bytemuck::bytes_of_mut(&mut control));
    match read.and_then(|()| cells.write(offset, &[0; size_of::<Notification>()])) {
        Ok(()) => Completion::Received(control),
        Err(cause) => Completion::Failed(None, io::Error::other(cause)),
    }
}
