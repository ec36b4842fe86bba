//! A proxy's listener, and the sockets on which it receives and gives credits.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use collbench_schedule::FIFO_SLOTS;

use super::socket::{self, HeaderReader, unless_blocked};
use crate::transport::proxy::{ConnectionId, Fifos, MessageHeader};

/// The most sockets that may stay open without having presented the secret, and for how long.
const MAX_UNAUTHENTICATED: usize = 256;
const AUTHENTICATION_TIME: Duration = Duration::from_secs(10);

pub struct Listener {
    listener: TcpListener,
    secret: [u64; 2],
    sockets: Vec<Inbound>,
    /// The id of the proxy that sends on each connection.
    senders: BTreeMap<ConnectionId, u64>,
    /// By that id. The credit for a first zero-copy transfer may be due before its socket has been accepted.
    unsent_credits: BTreeMap<u64, Vec<u8>>,
}

struct Inbound {
    socket: TcpStream,
    accepted: Instant,
    is_closed: bool,
    /// The id of the proxy at the other end, once it has presented the secret.
    sender: Option<u64>,
    headers: HeaderReader,
    /// The message being read, and how much of it has come.
    message: Option<MessageHeader>,
    filled: usize,
    /// LL lines wait here, because a socket may write a flag before the data beside it.
    lines: Vec<u64>,
}

impl Listener {
    pub fn new(listener: TcpListener, secret: [u64; 2]) -> Self {
        let (sockets, senders, unsent_credits) = Default::default();
        Self { listener, secret, sockets, senders, unsent_credits }
    }

    pub fn expect(&mut self, name: ConnectionId, sender: u64) {
        self.senders.insert(name, sender);
    }

    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.sockets.iter().map(|inbound| inbound.socket.as_raw_fd()).chain([self.listener.as_raw_fd()])
    }

    pub fn credit(&mut self, credit: MessageHeader) {
        self.unsent_credits
            .entry(self.senders[&credit.name])
            .or_default()
            .extend(bytemuck::bytes_of(&credit));
    }

    pub fn forget(&mut self, name: ConnectionId) {
        self.senders.remove(&name);
    }

    /// `readable` follows the order of [`Listener::descriptors`].
    pub fn advance(
        &mut self,
        mut readable: impl Iterator<Item = bool>,
        fifos: &mut Fifos,
    ) -> io::Result<bool> {
        let mut moved = false;
        for inbound in &mut self.sockets {
            if let Some(credits) = inbound.sender.and_then(|sender| self.unsent_credits.get_mut(&sender)) {
                inbound.write_credits(credits);
            }
            if readable.next() == Some(true) {
                inbound.read(self.secret, fifos)?;
                moved |= inbound.sender.is_some();
            }
        }
        let has_overstayed =
            |it: &Inbound| it.sender.is_none() && it.accepted.elapsed() > AUTHENTICATION_TIME;
        self.sockets.retain(|inbound| !inbound.is_closed && !has_overstayed(inbound));
        if readable.next() == Some(true) {
            self.accept(fifos)?;
        }
        Ok(moved)
    }

    /// Takes a limited number at a time, so that a flood cannot keep messages from moving.
    fn accept(&mut self, fifos: &mut Fifos) -> io::Result<()> {
        for _ in 0..MAX_UNAUTHENTICATED / 4 {
            let socket = match unless_blocked(self.listener.accept()) {
                Ok(Some((socket, _))) if socket::configure(&socket).is_ok() => socket,
                Ok(None) => break,
                Err(cause) if cause.kind() != ErrorKind::ConnectionAborted => return Err(cause),
                // It has gone already, as a port scan's does.
                _ => continue,
            };
            let strangers = || (0..self.sockets.len()).filter(|&at| self.sockets[at].sender.is_none());
            if let Some(oldest) = strangers().next().filter(|_| strangers().count() >= MAX_UNAUTHENTICATED) {
                self.sockets.remove(oldest);
            }
            let mut inbound = Inbound::new(socket);
            inbound.read(self.secret, fifos)?;
            self.sockets.push(inbound);
        }
        Ok(())
    }
}

impl Inbound {
    fn new(socket: TcpStream) -> Self {
        let (is_closed, sender, headers, message, filled, lines) = Default::default();
        Self { socket, accepted: Instant::now(), is_closed, sender, headers, message, filled, lines }
    }

    fn write_credits(&mut self, credits: &mut Vec<u8>) {
        if !credits.is_empty() {
            match unless_blocked(self.socket.write(credits)) {
                Ok(written) => drop(credits.drain(..written.unwrap_or(0))),
                // The sender has shut down, and has no use for them.
                Err(_) => credits.clear(),
            }
        }
    }

    /// Reads a few messages at most, so that a busy socket does not keep credits from going back.
    fn read(&mut self, secret: [u64; 2], fifos: &mut Fifos) -> io::Result<()> {
        for _ in 0..FIFO_SLOTS {
            let Some(message) = self.message.or_else(|| self.read_header(secret)) else { break };
            self.message = Some(message);
            if !self.read_payload(message, fifos)? {
                break;
            }
            self.message = None;
        }
        Ok(())
    }

    fn read_header(&mut self, secret: [u64; 2]) -> Option<MessageHeader> {
        match self.headers.read(&mut self.socket) {
            Ok(Some(header)) if self.sender.is_some() => return Some(header),
            Ok(Some(header)) if (header.name ^ secret[0]) | (header.number ^ secret[1]) == 0 => {
                self.sender = Some(header.bytes);
                return self.read_header(secret);
            }
            Ok(None) => {}
            // A stranger, or a peer that has shut down.
            Ok(Some(_)) | Err(_) => self.is_closed = true,
        }
        None
    }

    fn read_payload(&mut self, message: MessageHeader, fifos: &mut Fifos) -> io::Result<bool> {
        let mut incoming = fifos.incoming(message)?;
        let (bytes, is_staged) = (message.bytes as usize, incoming.needs_whole_words());
        let target = if is_staged {
            self.lines.resize(self.lines.len().max(bytes.div_ceil(8)), 0);
            &mut bytemuck::cast_slice_mut(&mut self.lines)[..bytes]
        } else {
            incoming.place()
        };
        // If the socket fails, the sender or the job says so, and they know whose it was.
        let is_whole =
            socket::fill(&mut self.socket, target, &mut self.filled).inspect_err(|_| self.is_closed = true);
        if !is_whole.unwrap_or(false) {
            return Ok(false);
        }
        incoming.publish(is_staged.then_some(&self.lines[..]));
        Ok(true)
    }
}
