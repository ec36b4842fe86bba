//! Non-blocking ways to use sockets.

use std::io::{self, ErrorKind, Read};
use std::net::TcpStream;
use std::os::fd::RawFd;

use crate::transport::proxy::MessageHeader;

/// A header that may arrive in pieces.
#[derive(Default)]
pub struct HeaderReader {
    header: MessageHeader,
    filled: usize,
}

impl HeaderReader {
    pub fn read(&mut self, socket: &mut TcpStream) -> io::Result<Option<MessageHeader>> {
        let whole = fill(socket, bytemuck::bytes_of_mut(&mut self.header), &mut self.filled)?;
        Ok(whole.then_some(self.header))
    }
}

/// Reads what has arrived of `buffer`. Once it is whole, says so and resets `filled`.
pub fn fill(socket: &mut TcpStream, buffer: &mut [u8], filled: &mut usize) -> io::Result<bool> {
    while *filled < buffer.len() {
        match unless_blocked(socket.read(&mut buffer[*filled..]))? {
            Some(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Some(bytes) => *filled += bytes,
            None => return Ok(false),
        }
    }
    *filled = 0;
    Ok(true)
}

pub fn unless_blocked<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub fn configure(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    socket.set_nonblocking(true)
}

/// Asks about all sockets in one system call.
#[derive(Default)]
pub struct Poller(Vec<libc::pollfd>);

impl Poller {
    /// Negative descriptors are passed over.
    pub fn poll(&mut self, descriptors: impl Iterator<Item = RawFd>) -> io::Result<()> {
        self.0.clear();
        self.0.extend(descriptors.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }));
        // SAFETY: the pointer and the length are those of one vector.
        if unsafe { libc::poll(self.0.as_mut_ptr(), self.0.len() as libc::nfds_t, 0) } < 0 {
            unless_blocked::<()>(Err(io::Error::last_os_error()))?;
        }
        Ok(())
    }

    /// Whether each socket of the last poll has something to read, or has closed.
    pub fn readable(&self) -> impl Iterator<Item = bool> {
        self.0.iter().map(|each| each.revents != 0)
    }
}
