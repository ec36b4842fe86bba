//! The receiving side: a message is read into its slot, published to the kernel, and credited once consumed.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};

use super::history::{History, Stopwatch};
use super::socket::{self, Header, HeaderReader, unless_blocked};
use crate::collective::Protocol;
use crate::schedule::FIFO_SLOTS;
use crate::schedule::flat::Wire;
use crate::transport::fifo::Half;

/// Credits go back in batches. The sender's own FIFO more than makes up for those held back.
const SLOTS_PER_CREDIT: u64 = FIFO_SLOTS / 2;
/// The most sockets that may stay open without having presented the secret.
const MAX_STRANGERS: usize = 256;

/// The listener, the sockets that it has accepted, and the connections that receive from them.
pub struct Receivers {
    listener: TcpListener,
    secret: [u64; 2],
    sockets: Vec<Inbound>,
    connections: Connections,
}

struct Connections {
    by_name: BTreeMap<u64, Receiving>,
    inbox: Receiver<Receiving>,
}

struct Inbound {
    socket: TcpStream,
    trusted: bool,
    closed: bool,
    headers: HeaderReader,
    /// The message being read, and how much of it has come.
    message: Option<Header>,
    filled: usize,
    /// LL lines wait here, because a socket may write a flag before the data beside it.
    lines: Vec<u64>,
    unsent_credits: Vec<u8>,
}

pub struct Receiving {
    name: u64,
    half: Half,
    wire: Wire,
    stopwatch: Stopwatch,
    /// The socket on which its messages come.
    source: RawFd,
    /// The last message that has reached each state.
    published: u64,
    consumed: u64,
    credited: u64,
}

impl Receivers {
    pub fn new(listener: TcpListener, secret: [u64; 2]) -> (Self, Sender<Receiving>) {
        let (sender, inbox) = channel();
        (
            Self {
                listener,
                secret,
                sockets: Vec::new(),
                connections: Connections { by_name: BTreeMap::new(), inbox },
            },
            sender,
        )
    }

    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.sockets.iter().map(|inbound| inbound.socket.as_raw_fd()).chain([self.listener.as_raw_fd()])
    }

    /// `readable` follows the order of [`Receivers::descriptors`].
    pub fn advance(&mut self, mut readable: impl Iterator<Item = bool>) -> io::Result<bool> {
        let mut moved = false;
        for inbound in &mut self.sockets {
            if readable.next() == Some(true) {
                inbound.read(self.secret, &mut self.connections)?;
                moved |= inbound.trusted;
            }
        }
        self.sockets.retain(|inbound| !inbound.closed);
        if readable.next() == Some(true) {
            self.accept()?;
        }
        self.connections.admit();
        for connection in self.connections.by_name.values_mut() {
            moved |= connection.notice_consumed(&mut self.sockets);
        }
        for inbound in self.sockets.iter_mut().filter(|inbound| !inbound.unsent_credits.is_empty()) {
            match unless_blocked(inbound.socket.write(&inbound.unsent_credits)) {
                Ok(written) => drop(inbound.unsent_credits.drain(..written.unwrap_or(0))),
                // The sender has shut down, and has no use for them.
                Err(_) => inbound.unsent_credits.clear(),
            }
        }
        Ok(moved)
    }

    fn accept(&mut self) -> io::Result<()> {
        let Some((socket, _)) = unless_blocked(self.listener.accept())? else { return Ok(()) };
        socket::configure(&socket)?;
        if self.sockets.iter().filter(|inbound| !inbound.trusted).count() >= MAX_STRANGERS {
            self.sockets
                .iter()
                .position(|inbound| !inbound.trusted)
                .map(|oldest| self.sockets.remove(oldest));
        }
        let (headers, lines, unsent_credits) = Default::default();
        self.sockets.push(Inbound {
            socket,
            trusted: false,
            closed: false,
            headers,
            message: None,
            filled: 0,
            lines,
            unsent_credits,
        });
        Ok(())
    }
}

impl Connections {
    fn admit(&mut self) {
        for new in self.inbox.try_iter() {
            self.by_name.retain(|_, old| !old.stopwatch.is_abandoned());
            self.by_name.insert(new.name, new);
        }
    }

    /// The connection that `header` is for, if it has room for that message.
    fn expecting(&mut self, header: Header) -> io::Result<&mut Receiving> {
        self.admit();
        let fits = |connection: &&mut Receiving| {
            header.number == connection.published + 1
                && header.number <= connection.consumed + FIFO_SLOTS
                && header.bytes <= connection.half.site.slot_bytes
        };
        let unexpected = || {
            io::Error::other(format!("message {} of {} bytes was not expected", header.number, header.bytes))
        };
        self.by_name.get_mut(&header.name).filter(fits).ok_or_else(unexpected)
    }
}

impl Inbound {
    /// Reads a few messages at most, so that a busy socket does not keep credits from going back.
    fn read(&mut self, secret: [u64; 2], connections: &mut Connections) -> io::Result<()> {
        for _ in 0..FIFO_SLOTS {
            let header = match self.message {
                Some(header) => header,
                None => match self.headers.read(&mut self.socket) {
                    Ok(Some(header)) if self.trusted => *self.message.insert(header),
                    Ok(Some(header)) if [header.name, header.number] == secret => {
                        self.trusted = true;
                        continue;
                    }
                    Ok(None) => break,
                    // A stranger, or a peer that has shut down between messages.
                    Ok(Some(_)) | Err(_) => {
                        self.closed = true;
                        break;
                    }
                },
            };
            if !self.read_payload(header, connections.expecting(header)?)? {
                break;
            }
            self.message = None;
        }
        Ok(())
    }

    fn read_payload(&mut self, header: Header, connection: &mut Receiving) -> io::Result<bool> {
        let (slot, bytes) = (connection.half.slot(header.number), header.bytes as usize);
        let has_lines = connection.wire.protocol == Protocol::Ll;
        let target = if has_lines {
            self.lines.resize(self.lines.len().max(bytes.div_ceil(8)), 0);
            &mut bytemuck::cast_slice_mut(&mut self.lines)[..bytes]
        } else {
            // SAFETY: the message fits its slot, which the kernel has released and will not read until the tail moves.
            unsafe { std::slice::from_raw_parts_mut(slot, bytes) }
        };
        if !socket::fill(&mut self.socket, target, &mut self.filled)? {
            return Ok(false);
        }
        connection.stopwatch.set_bytes(header.number, header.bytes);
        connection.stopwatch.end_phase(header.number, 0);
        if has_lines {
            // SAFETY: the words are aligned and inside the slot, and the kernel only reads them.
            let words = unsafe { std::slice::from_raw_parts(slot.cast::<AtomicU64>(), bytes / 8) };
            words.iter().zip(&self.lines).for_each(|(word, &line)| word.store(line, Ordering::Release));
        }
        connection.source = self.socket.as_raw_fd();
        connection.published = header.number;
        connection.half.tail().store(header.number, Ordering::Release);
        connection.stopwatch.end_phase(header.number, 1);
        Ok(true)
    }
}

impl Receiving {
    pub(in crate::transport) fn new(name: u64, half: Half, wire: Wire, history: Arc<History>) -> Self {
        Self {
            name,
            half,
            wire,
            stopwatch: Stopwatch::new(history),
            source: -1,
            published: 0,
            consumed: 0,
            credited: 0,
        }
    }

    fn notice_consumed(&mut self, sockets: &mut [Inbound]) -> bool {
        if self.consumed == self.published {
            return false;
        }
        let (before, head) = (self.consumed, self.half.head().load(Ordering::Acquire));
        while self.consumed < head.min(self.published) {
            self.consumed += 1;
            self.stopwatch.end_phase(self.consumed, 2);
        }
        if self.consumed - self.credited >= SLOTS_PER_CREDIT
            && let Some(inbound) =
                sockets.iter_mut().find(|inbound| inbound.socket.as_raw_fd() == self.source)
        {
            self.credited = self.consumed;
            inbound.unsent_credits.extend(bytemuck::bytes_of(&Header {
                name: self.name,
                number: self.credited,
                bytes: 0,
            }));
        }
        self.consumed != before
    }
}
