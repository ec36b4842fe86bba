//! The proxy: a node's thread that moves slots between FIFOs in host memory and TCP sockets.
//!
//! It knows nothing of operations. Kernels announce each message in the FIFO, so a replayed CUDA graph needs
//! no help from the host. All connections from one node to another share a socket. A message is written only
//! when its slot at the far end is free, so one stalled connection never blocks the others.

mod history;
mod receive;
mod send;
mod socket;

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

pub(super) use history::History;
pub use history::Recording;
use receive::{Receivers, Receiving};
use send::{Outbound, Sending};

use super::fifo::Half;
use crate::error::{Error, Result};
use crate::lock;
use crate::schedule::flat::Wire;
use crate::threads::Courtesy;

/// With launches under way but nothing moving for this long, the proxy stops spinning.
const SPIN_TIME: Duration = Duration::from_millis(200);
const NAP: Duration = Duration::from_millis(1);
const IDLE_NAP: Duration = Duration::from_millis(100);

/// Where a proxy listens, and the secret that a peer must present.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    socket: SocketAddr,
    secret: [u64; 2],
}

pub struct Proxy {
    address: Address,
    commands: Sender<Command>,
    new_receivers: Sender<Receiving>,
    shared: Arc<Shared>,
    /// The peers to which a socket is open, in the order of the thread's list.
    peers: Mutex<Vec<Address>>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    /// The ranks that have launches under way.
    busy_ranks: AtomicU32,
    /// Counts the rounds in which something moved.
    moves: AtomicU64,
    stop: AtomicBool,
    failure: Mutex<Option<String>>,
}

enum Command {
    Socket(Outbound),
    Sender { socket: usize, sending: Box<Sending> },
}

impl Proxy {
    /// Starts the thread, listening on loopback. `on_failure` is called if it meets an error and stops.
    pub fn start(on_failure: impl FnOnce() + Send + 'static) -> Result<Self> {
        let failure = |cause| Error::failed("starting a proxy", cause);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(failure)?;
        listener.set_nonblocking(true).map_err(failure)?;
        let address = Address {
            socket: listener.local_addr().map_err(failure)?,
            secret: socket::secret().map_err(failure)?,
        };
        let ((commands, inbox), shared) = (channel(), Arc::new(Shared::default()));
        let (receivers, new_receivers) = Receivers::new(listener, address.secret);
        let mut service = Service { inbox, outbound: Vec::new(), receivers };
        let theirs = shared.clone();
        let serve = move || {
            if let Err(cause) = service.run(&theirs) {
                *lock(&theirs.failure) = Some(format!("a proxy failed: {cause}"));
                on_failure();
            }
        };
        let thread =
            std::thread::Builder::new().name("collbench-proxy".into()).spawn(serve).map_err(failure)?;
        Ok(Self { address, commands, new_receivers, shared, peers: Mutex::default(), thread: Some(thread) })
    }

    pub fn address(&self) -> Address {
        self.address
    }

    /// Says that a rank has begun or ended its launches. The proxy spins only while some have.
    pub fn set_busy(&self, busy: bool) {
        self.shared.busy_ranks.fetch_add(if busy { 1 } else { u32::MAX }, Ordering::AcqRel);
        self.wake();
    }

    /// A number that changes as long as messages move.
    pub fn heartbeat(&self) -> u64 {
        self.shared.moves.load(Ordering::Relaxed)
    }

    /// Why the thread stopped, if it has.
    pub fn failure(&self) -> Option<String> {
        lock(&self.shared.failure).clone()
    }

    pub(super) fn add_sender(
        &self,
        name: u64,
        half: Half,
        wire: Wire,
        peer: Address,
        extra_percent: u16,
    ) -> Result<Arc<History>> {
        let mut peers = lock(&self.peers);
        let socket = match peers.iter().position(|&known| known == peer) {
            Some(socket) => socket,
            None => {
                let opened = Outbound::connect(peer)
                    .map_err(|cause| Error::failed(format!("connecting to {}", peer.socket), cause))?;
                self.tell(&self.commands, Command::Socket(opened))?;
                peers.push(peer);
                peers.len() - 1
            }
        };
        let history = Arc::new(History::default());
        let sending = Box::new(Sending::new(name, half, wire, history.clone(), extra_percent));
        self.tell(&self.commands, Command::Sender { socket, sending })?;
        Ok(history)
    }

    pub(super) fn add_receiver(&self, name: u64, half: Half, wire: Wire) -> Result<Arc<History>> {
        let history = Arc::new(History::default());
        self.tell(&self.new_receivers, Receiving::new(name, half, wire, history.clone()))?;
        Ok(history)
    }

    fn tell<T>(&self, thread: &Sender<T>, news: T) -> Result<()> {
        thread
            .send(news)
            .map_err(|_| Error::Failed(self.failure().unwrap_or("the proxy has stopped".into())))?;
        self.wake();
        Ok(())
    }

    fn wake(&self) {
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Release);
        self.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

/// The thread's own state.
struct Service {
    inbox: Receiver<Command>,
    outbound: Vec<Outbound>,
    receivers: Receivers,
}

impl Service {
    fn run(&mut self, shared: &Shared) -> io::Result<()> {
        let mut poller = socket::Poller::default();
        let (mut last_move, mut courtesy) = (Instant::now(), Courtesy::default());
        while !shared.stop.load(Ordering::Acquire) {
            // Read before the round, so that the round sees all that a rank did before it became idle.
            let busy = shared.busy_ranks.load(Ordering::Acquire) > 0;
            if self.round(&mut poller)? {
                shared.moves.fetch_add(1, Ordering::Relaxed);
                last_move = Instant::now();
            } else if !busy && self.outbound.iter().all(Outbound::is_drained) {
                std::thread::park_timeout(IDLE_NAP);
                last_move = Instant::now();
            } else if last_move.elapsed() < SPIN_TIME {
                courtesy.give_way();
            } else {
                std::thread::park_timeout(NAP);
            }
        }
        Ok(())
    }

    /// Advances every connection as far as it goes without blocking, and says whether any moved.
    fn round(&mut self, poller: &mut socket::Poller) -> io::Result<bool> {
        for command in self.inbox.try_iter() {
            match command {
                Command::Socket(outbound) => self.outbound.push(outbound),
                Command::Sender { socket, sending } => self.outbound[socket].add(*sending),
            }
        }
        let sockets = self.outbound.iter().map(Outbound::descriptor).chain(self.receivers.descriptors());
        poller.poll(sockets)?;
        let mut readable = poller.readable();
        let mut moved = false;
        for outbound in &mut self.outbound {
            moved |= outbound.advance(readable.next() == Some(true))?;
        }
        Ok(self.receivers.advance(readable)? || moved)
    }
}
