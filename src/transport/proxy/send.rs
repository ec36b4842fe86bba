//! The sending side: a slot is filled by the kernel, accepted once the peer has room, and then written.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Write};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::Address;
use super::history::{History, Stopwatch};
use super::socket::{self, Header, HeaderReader, unless_blocked};
use crate::collective::Protocol;
use crate::schedule::flat::Wire;
use crate::schedule::{FIFO_SLOTS, Slowdown};
use crate::transport::fifo::Half;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The socket to one other node, and the connections that send through it.
pub struct Outbound {
    /// `None` once the peer has closed it.
    socket: Option<TcpStream>,
    connections: Vec<Sending>,
    credits: HeaderReader,
    /// Accepted messages, in the order in which they go out.
    queue: VecDeque<Header>,
    /// How much of the first has been written, its header included.
    written: usize,
}

pub struct Sending {
    name: u64,
    half: Half,
    wire: Wire,
    stopwatch: Stopwatch,
    /// The last message that has reached each state.
    ready: u64,
    accepted: u64,
    done: u64,
    /// The last message that the receiver has released.
    released: u64,
    /// How many words of the next LL message have been seen to carry its flag.
    flagged_words: usize,
    /// How much longer a planted slowdown makes its writes take.
    extra_percent: u16,
}

impl Outbound {
    pub fn connect(peer: Address) -> io::Result<Self> {
        let mut socket = TcpStream::connect_timeout(&peer.socket, CONNECT_TIMEOUT)?;
        socket.write_all(bytemuck::bytes_of(&Header {
            name: peer.secret[0],
            number: peer.secret[1],
            bytes: 0,
        }))?;
        socket::configure(&socket)?;
        Ok(Self {
            socket: Some(socket),
            connections: Vec::new(),
            credits: HeaderReader::default(),
            queue: VecDeque::new(),
            written: 0,
        })
    }

    pub fn add(&mut self, sending: Sending) {
        self.connections.retain(|other| !(other.stopwatch.is_abandoned() && other.is_drained()));
        self.connections.push(sending);
        self.queue.reserve(self.connections.len() * FIFO_SLOTS as usize);
    }

    pub fn descriptor(&self) -> RawFd {
        self.socket.as_ref().map_or(-1, AsRawFd::as_raw_fd)
    }

    pub fn is_drained(&self) -> bool {
        self.connections.iter().all(Sending::is_drained)
    }

    pub fn advance(&mut self, readable: bool) -> io::Result<bool> {
        // A peer that shuts down closes the socket. That is an error only if there is more to send.
        if readable && self.read_credits().is_err() {
            self.socket = None;
        }
        let mut moved = false;
        for connection in &mut self.connections {
            moved |= connection.advance(&mut self.queue)?;
        }
        if self.socket.is_none() && !self.is_drained() {
            return Err(io::Error::other("the peer closed its socket"));
        }
        Ok(self.write()? || moved)
    }

    fn read_credits(&mut self) -> io::Result<()> {
        while let Some(credit) =
            self.socket.as_mut().map(|socket| self.credits.read(socket)).transpose()?.flatten()
        {
            if let Some(connection) =
                self.connections.iter_mut().find(|connection| connection.name == credit.name)
            {
                connection.released = credit.number.min(connection.accepted);
            }
        }
        Ok(())
    }

    /// Writes as many waiting messages as the socket takes in one call.
    fn write(&mut self) -> io::Result<bool> {
        const MESSAGES_PER_CALL: usize = 16;
        let Some(socket) = self.socket.as_mut().filter(|_| !self.queue.is_empty()) else { return Ok(false) };
        let index = |connections: &[Sending], name| {
            connections.iter().position(|each| each.name == name).unwrap_or_default()
        };
        let mut slices = [IoSlice::new(&[]); 2 * MESSAGES_PER_CALL];
        let (mut offered_bytes, mut extra_percent_bytes) = (0, 0);
        for (pair, header) in slices.chunks_mut(2).zip(&self.queue) {
            let connection = &self.connections[index(&self.connections, header.name)];
            let slot = connection.half.slot(header.number);
            offered_bytes += header.bytes;
            extra_percent_bytes += header.bytes * u64::from(connection.extra_percent);
            pair[0] = IoSlice::new(bytemuck::bytes_of(header));
            // SAFETY: the size was checked against the slot's, and the kernel leaves the slot alone until it is done.
            pair[1] = IoSlice::new(unsafe { std::slice::from_raw_parts(slot, header.bytes as usize) });
        }
        let mut unwritten = &mut slices[..];
        IoSlice::advance_slices(&mut unwritten, self.written);
        let slowed_since = (extra_percent_bytes > 0).then(Instant::now);
        let Some(bytes) = unless_blocked(socket.write_vectored(unwritten))? else { return Ok(false) };
        if let Some(began) = slowed_since {
            Slowdown::linger(began, (extra_percent_bytes / offered_bytes) as u16);
        }
        self.written += bytes;
        while let Some(&header) = self.queue.front() {
            let Some(rest) = self.written.checked_sub(size_of::<Header>() + header.bytes as usize) else {
                break;
            };
            self.written = rest;
            self.queue.pop_front();
            let at = index(&self.connections, header.name);
            self.connections[at].finish();
        }
        Ok(true)
    }
}

impl Sending {
    pub(in crate::transport) fn new(
        name: u64,
        half: Half,
        wire: Wire,
        history: Arc<History>,
        extra_percent: u16,
    ) -> Self {
        Self {
            name,
            half,
            wire,
            stopwatch: Stopwatch::new(history),
            ready: 0,
            accepted: 0,
            done: 0,
            released: 0,
            flagged_words: 0,
            extra_percent,
        }
    }

    fn is_drained(&self) -> bool {
        self.done == self.ready && self.announced().is_none()
    }

    /// The size of the next message, if the kernel has announced it.
    fn announced(&self) -> Option<u64> {
        let notice = self.half.notice(self.ready + 1).load(Ordering::Acquire);
        ((notice >> 32) as u32 == (self.ready + 1) as u32).then_some(u64::from(notice as u32))
    }

    fn advance(&mut self, queue: &mut VecDeque<Header>) -> io::Result<bool> {
        let before = (self.ready, self.accepted);
        while let Some(bytes) = self.announced() {
            if bytes > self.half.site.slot_bytes {
                return Err(io::Error::other(format!(
                    "a kernel announced {bytes} bytes, which no slot holds"
                )));
            }
            if self.wire.protocol == Protocol::Ll && !self.flags_have_landed(bytes) {
                break;
            }
            self.ready += 1;
            self.stopwatch.set_bytes(self.ready, bytes);
            self.stopwatch.end_phase(self.ready, 0);
        }
        while self.accepted < self.ready.min(self.released + FIFO_SLOTS) {
            self.accepted += 1;
            self.stopwatch.end_phase(self.accepted, 1);
            queue.push_back(Header {
                name: self.name,
                number: self.accepted,
                bytes: self.stopwatch.bytes(self.accepted),
            });
        }
        Ok((self.ready, self.accepted) != before)
    }

    /// LL has no fence, so its notice can overtake its data.
    fn flags_have_landed(&mut self, bytes: u64) -> bool {
        let number = self.ready + 1;
        // SAFETY: the words are aligned and inside the slot, and the kernel writes each of them whole.
        let words = unsafe {
            std::slice::from_raw_parts(self.half.slot(number).cast::<AtomicU64>(), bytes as usize / 8)
        };
        let flagged =
            |word: &&AtomicU64| (word.load(Ordering::Acquire) >> 32) as u32 == self.wire.ll_flag(number);
        self.flagged_words += words[self.flagged_words..].iter().take_while(flagged).count();
        let landed = self.flagged_words == words.len();
        if landed {
            self.flagged_words = 0;
        }
        landed
    }

    fn finish(&mut self) {
        self.done += 1;
        if self.wire.cleans_after(self.done) {
            // SAFETY: this is the whole slot, and the kernel may not use it until the head moves.
            unsafe { self.half.slot(self.done).write_bytes(0, self.half.site.slot_bytes as usize) };
        }
        self.stopwatch.end_phase(self.done, 2);
        self.half.head().store(self.done, Ordering::Release);
    }
}
