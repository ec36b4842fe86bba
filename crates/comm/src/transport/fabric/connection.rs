//! The two ends of a connection over a fabric. Completions and control messages may come in any order, and are put
//! back in it.

use std::collections::VecDeque;
use std::io;
use std::time::Instant;

use collbench_schedule::{AddressTable, FIFO_SLOTS, Slowdown};

use super::endpoint::{Local, Peer, Remote};
use super::port::{Notification, Port};
use crate::transport::proxy::{ConnectionId, Fifos, MessageHeader};

/// The way to the other end.
#[derive(Clone, Copy)]
pub struct RemoteEnd {
    /// The position of this end's adapter.
    pub adapter: usize,
    pub peer: Peer,
    pub secret: [u64; 2],
}

pub struct Sender {
    pub path: RemoteEnd,
    sources: AddressTable<Local>,
    targets: AddressTable<Remote>,
    /// The messages that are not finished, oldest first.
    flights: VecDeque<Flight>,
}

struct Flight {
    message: MessageHeader,
    write: Stage,
    /// The control message that announces the write.
    notice: Stage,
    /// Since when it has had the link to itself, if a slowdown is planted there.
    slowed_since: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Due,
    Posted,
    Ended,
}

pub struct Receiver {
    pub path: RemoteEnd,
    /// The number of the last message that has been published.
    published: u64,
    /// The notices of later ones, by slot.
    early: [Option<MessageHeader>; FIFO_SLOTS as usize],
}

impl RemoteEnd {
    pub fn send(self, port: &mut Port, is_credit: bool, message: MessageHeader) -> io::Result<bool> {
        port.send(self.peer, Notification { secret: self.secret, is_credit: is_credit.into(), message })
    }
}

impl Sender {
    pub fn new(path: RemoteEnd, sources: AddressTable<Local>, targets: AddressTable<Remote>) -> Self {
        Self { path, sources, targets, flights: VecDeque::new() }
    }

    pub fn queue(&mut self, message: MessageHeader) {
        let write = if message.bytes == 0 { Stage::Ended } else { Stage::Due };
        self.flights.push_back(Flight { message, write, notice: Stage::Due, slowed_since: None });
    }

    pub fn is_drained(&self) -> bool {
        self.flights.is_empty()
    }

    /// Posts what it can, and says false if the provider refused something. Unless the fabric `is_ordered`, a notice
    /// waits until its write is confirmed.
    pub fn post(&mut self, port: &mut Port, is_ordered: bool, is_slowed: bool) -> io::Result<bool> {
        for flight in &mut self.flights {
            let message = flight.message;
            if flight.write == Stage::Due {
                let places = self.sources.entry(message.number).zip(self.targets.entry(message.number));
                let (from, to) =
                    places.filter(|(from, to)| message.bytes <= from.bytes.min(to.bytes)).ok_or_else(
                        || io::Error::other(format!("a message of {} bytes has no place", message.bytes)),
                    )?;
                let (from, to) = (from.buffer.at(from.offset), (self.path.peer, to.buffer.at(to.offset)));
                flight.slowed_since = is_slowed.then(Instant::now);
                // SAFETY: the place is registered while its half lives, and the kernel waits for `Sending::finish`.
                if !unsafe { port.write(message, from, to, !is_ordered)? } {
                    return Ok(false);
                }
                flight.write = Stage::Posted;
            }
            if flight.notice == Stage::Due && (flight.write == Stage::Ended || is_ordered && !is_slowed) {
                if !self.path.send(port, false, message)? {
                    return Ok(false);
                }
                flight.notice = Stage::Posted;
            }
        }
        Ok(true)
    }

    pub fn end_write(&mut self, number: u64, extra_percent: u16) {
        let Some(flight) = self.flight(number) else { return };
        flight.write = Stage::Ended;
        if let Some(began) = flight.slowed_since.take() {
            Slowdown::linger(began, extra_percent);
            let later = self.flights.iter_mut().filter_map(|flight| flight.slowed_since.as_mut());
            later.for_each(|since| *since = Instant::now());
        }
    }

    pub fn end_notice(&mut self, number: u64) {
        self.flight(number).into_iter().for_each(|flight| flight.notice = Stage::Ended);
    }

    /// Tells the proxy of the messages for which the fabric has no more use.
    pub fn finish(&mut self, name: ConnectionId, fifos: &mut Fifos) {
        while self.flights.front().is_some_and(|flight| [flight.write, flight.notice] == [Stage::Ended; 2]) {
            self.flights.pop_front();
            fifos.finish(name);
        }
    }

    fn flight(&mut self, number: u64) -> Option<&mut Flight> {
        self.flights.iter_mut().find(|flight| flight.message.number == number)
    }
}

impl Receiver {
    pub fn new(path: RemoteEnd) -> Self {
        Self { path, published: 0, early: Default::default() }
    }

    /// Takes in a notice, and publishes the messages whose turn it then is.
    pub fn notice(&mut self, message: MessageHeader, fifos: &mut Fifos) -> io::Result<()> {
        let slot = |number: u64| (number % FIFO_SLOTS) as usize;
        if self.early[slot(message.number)].replace(message).is_some() {
            return Err(io::Error::other(format!("message {} was not expected", message.number)));
        }
        while let Some(next) = self.early[slot(self.published + 1)].take() {
            fifos.incoming(next)?.publish_written()?;
            self.published += 1;
        }
        Ok(())
    }
}
