//! The socket on which a proxy sends to another, and gets its credits.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Write};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use collbench_schedule::Slowdown;
use socket2::{SockRef, TcpKeepalive};

use super::Contact;
use super::socket::{self, HeaderReader, unless_blocked};
use crate::transport::proxy::{ConnectionId, Fifos, MessageHeader};

/// How often an idle link is probed. The kernel allows nothing shorter.
const PROBE_PERIOD: Duration = Duration::from_secs(1);
const MESSAGES_PER_CALL: usize = 16;

pub struct Outbound {
    pub peer: Contact,
    pub senders: Vec<ConnectionId>,
    /// Messages in the order in which they go out.
    pub queue: VecDeque<MessageHeader>,
    /// How much of the first has been written, its header included.
    written: usize,
    /// `None` once the peer has closed it.
    socket: Option<TcpStream>,
    credits: HeaderReader,
}

impl Outbound {
    pub fn connect(peer: Contact, own_id: u64, silence_limit: Duration) -> io::Result<Self> {
        let connected = TcpStream::connect_timeout(&peer.address, silence_limit);
        let advise = |cause| {
            format!("connecting to {}: {cause}. NCCL_SOCKET_IFNAME chooses the interface", peer.address)
        };
        let mut socket = connected.map_err(|cause| io::Error::other(advise(cause)))?;
        socket.write_all(bytemuck::bytes_of(&MessageHeader {
            name: peer.secret[0],
            number: peer.secret[1],
            bytes: own_id,
        }))?;
        socket::configure(&socket)?;
        if !peer.address.ip().is_loopback() {
            // A sender that waits for a credit has nothing in flight, so only probes would find the link cut.
            let options = SockRef::from(&socket);
            options.set_tcp_keepalive(
                &TcpKeepalive::new().with_time(PROBE_PERIOD).with_interval(PROBE_PERIOD),
            )?;
            options.set_tcp_user_timeout(Some(silence_limit))?;
        }
        let (senders, queue, credits) = Default::default();
        Ok(Self { peer, senders, queue, written: 0, socket: Some(socket), credits })
    }

    pub fn descriptor(&self) -> RawFd {
        self.socket.as_ref().map_or(-1, AsRawFd::as_raw_fd)
    }

    /// A credit that reaches a closed socket resets it, which discards what the peer has not acknowledged.
    pub fn is_acknowledged(&self) -> bool {
        let mut bytes: libc::c_int = 0;
        // SAFETY: this request writes one int. It fails for a socket that has been closed.
        unsafe { libc::ioctl(self.descriptor(), libc::TIOCOUTQ, &mut bytes) != 0 || bytes == 0 }
    }

    pub fn advance(&mut self, readable: bool, fifos: &mut Fifos) -> io::Result<bool> {
        match if readable { self.read_credits(fifos) } else { Ok(()) } {
            // A peer that shuts down closes the socket. That is an error only if there is more to send.
            Err(cause) if matches!(cause.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => {
                self.socket = None;
            }
            outcome => outcome?,
        }
        let has_more = |&name: &ConnectionId| fifos.sender(name).is_some_and(|sender| !sender.is_drained());
        if self.socket.is_none() && self.senders.iter().any(has_more) {
            return Err(io::Error::other("the other end closed it"));
        }
        self.write(fifos)
    }

    fn read_credits(&mut self, fifos: &mut Fifos) -> io::Result<()> {
        let Some(socket) = &mut self.socket else { return Ok(()) };
        while let Some(credit) = self.credits.read(socket)? {
            fifos.credit(credit);
        }
        Ok(())
    }

    /// Writes as many waiting messages as the socket takes in one call.
    fn write(&mut self, fifos: &mut Fifos) -> io::Result<bool> {
        let Some(socket) = self.socket.as_mut().filter(|_| !self.queue.is_empty()) else { return Ok(false) };
        let mut slices = [IoSlice::new(&[]); 2 * MESSAGES_PER_CALL];
        let (mut offered_bytes, mut extra_percent_bytes) = (0, 0);
        for (pair, header) in slices.chunks_mut(2).zip(&self.queue) {
            let sender = fifos.sender(header.name).ok_or(ErrorKind::NotFound)?;
            offered_bytes += header.bytes;
            extra_percent_bytes += header.bytes * u64::from(sender.extra_percent);
            pair[0] = IoSlice::new(bytemuck::bytes_of(header));
            pair[1] = IoSlice::new(sender.payload(header.number));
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
            let Some(rest) = self.written.checked_sub(size_of::<MessageHeader>() + header.bytes as usize)
            else {
                break;
            };
            self.written = rest;
            self.queue.pop_front();
            fifos.finish(header.name);
        }
        Ok(true)
    }
}
