//! The proxy: a thread that moves messages between a network and FIFOs in host memory, or the users' buffers.
//!
//! It knows nothing of operations. Kernels announce each message in the FIFO, so a replayed CUDA graph needs
//! no help from the host.

#[cfg(test)]
pub(super) mod fuzz;
mod network;
mod receive;
mod send;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use collbench_core::event::Direction;
use collbench_core::threads::{Backoff, lock};
use collbench_core::{Error, Result};
use collbench_schedule::FIFO_SLOTS;
use collbench_schedule::flat::Wire;
pub use network::{ConnectionId, MessageHeader, Network, NetworkError};

use super::fifo::Half;
use super::history::History;
use crate::device::Memory;
use receive::{Incoming, Receiving};
use send::Sending;

/// With launches under way but nothing moving for this long, the proxy stops spinning.
const SPIN_TIME: Duration = Duration::from_millis(200);
const NAP: Duration = Duration::from_millis(1);
const IDLE_NAP: Duration = Duration::from_millis(100);
/// Nothing but its FIFO says that a sender has begun. A round looks at this many, so that it takes no longer for the
/// connections that earlier operations have left.
const SEARCHED_SENDERS: usize = 32;
/// A sender stays active through this many rounds without a message, which outlasts the pauses in a run of launches.
const ACTIVE_ROUNDS: u32 = 4096;

/// This process's proxies, so that the rank which starts one can name it to the others.
static LIVE: Mutex<BTreeMap<ProxyId, Weak<Proxy>>> = Mutex::new(BTreeMap::new());

pub type ProxyId = u64;

/// Is told of a failure and the rank at fault, if that is known, and puts it into words.
pub type OnFailure = Box<dyn Fn(Option<u32>, &io::Error) -> Error + Send + Sync>;

pub struct Proxy {
    id: ProxyId,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    /// The thread holds it for one round at a time, and ranks take it to add connections.
    /// There is none once the proxy has withdrawn.
    service: Mutex<Option<Service>>,
    /// The ranks that have launches under way.
    busy_ranks: AtomicU32,
    /// Counts the rounds in which something moved.
    moves: AtomicU64,
    stop: AtomicBool,
    on_failure: OnFailure,
    failure: OnceLock<Error>,
}

struct Service {
    network: Box<dyn Network>,
    fifos: Fifos,
}

/// The ends that a proxy serves.
#[derive(Default)]
pub struct Fifos {
    senders: BTreeMap<ConnectionId, Sending>,
    receivers: BTreeMap<ConnectionId, Receiving>,
    /// The senders that have had messages of late, each with the rounds that it has left if no more come.
    active_senders: BTreeMap<ConnectionId, u32>,
    /// Where the search for further ones goes on.
    next_sender: ConnectionId,
    /// The receivers whose kernels have messages to consume, or transfers to let in.
    active_receivers: BTreeSet<ConnectionId>,
}

impl Proxy {
    pub fn start(network: Box<dyn Network>, on_failure: OnFailure) -> Result<Arc<Self>> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let service = Mutex::new(Some(Service { network, fifos: Fifos::default() }));
        let (busy_ranks, moves, stop, failure) = Default::default();
        let shared = Arc::new(Shared { service, busy_ranks, moves, stop, on_failure, failure });
        let theirs = shared.clone();
        let thread = std::thread::Builder::new().name("collbench-proxy".into()).spawn(move || theirs.serve());
        let thread = Some(thread.map_err(|cause| Error::failed("starting a proxy", cause))?);
        let proxy = Arc::new(Self { id: NEXT.fetch_add(1, Ordering::Relaxed), shared, thread });
        lock(&LIVE).insert(proxy.id, Arc::downgrade(&proxy));
        Ok(proxy)
    }

    pub fn id(&self) -> ProxyId {
        self.id
    }

    /// A proxy of this process.
    pub fn find(id: ProxyId) -> Option<Arc<Self>> {
        lock(&LIVE).get(&id)?.upgrade()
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

    /// Why it can no longer be used, if it cannot.
    pub fn failure(&self) -> Option<Error> {
        self.shared.failure.get().cloned()
    }

    /// Waits until all that kernels have announced has been delivered. A kernel ends once its last message is in its FIFO.
    /// It gives up after a failure, or once nothing has moved for `patience`.
    pub fn drain(&self, patience: Duration, is_aborted: impl Fn() -> bool) {
        let has_more = || {
            lock(&self.shared.service).as_ref().is_some_and(|Service { network, fifos }| {
                !(fifos.senders.values().all(Sending::is_drained) && network.has_delivered())
            })
        };
        let (mut heartbeat, mut last_move) = (self.heartbeat(), Instant::now());
        self.set_busy(true);
        while has_more() && self.failure().is_none() && !is_aborted() && last_move.elapsed() < patience {
            std::thread::sleep(NAP);
            if self.heartbeat() != heartbeat {
                (heartbeat, last_move) = (self.heartbeat(), Instant::now());
            }
        }
        self.set_busy(false);
    }

    /// After an abort, closes the network if zero-copy transfers could still land in buffers that their owner will
    /// use again.
    pub fn withdraw(&self) {
        lock(&self.shared.service).take_if(|service| service.fifos.uses_zero_copy());
    }

    /// Why an adapter cannot carry zero-copy transfers in a GPU's memory like `sample`, if it cannot.
    pub fn gpu_memory_obstacle(&self, sample: &Arc<Memory>, adapter: usize) -> Result<Option<String>> {
        let tried = self.change(None, |service| Ok(service.network.try_gpu_memory(sample, adapter)))?;
        Ok(tried.err().map(|cause| cause.to_string()))
    }

    pub(super) fn offer(&self, half: &Half) -> Result<Vec<u8>> {
        self.change(None, |service| {
            service.forget_abandoned();
            service.network.offer(half)
        })
    }

    /// Serves one end of a connection with rank `peer`, which offered `theirs`, for as long as the result lives.
    pub(super) fn add(
        &self,
        name: ConnectionId,
        half: Half,
        wire: Wire,
        theirs: &[u8],
        peer: u32,
        extra_percent: u16,
    ) -> Result<Arc<History>> {
        let (history, is_sender) = (Arc::<History>::default(), half.spec.direction == Direction::Send);
        self.change(is_sender.then_some(peer), |Service { network, fifos }| {
            network.join(name, &half, theirs)?;
            if is_sender {
                fifos.senders.insert(name, Sending::new(half, wire, history.clone(), peer, extra_percent));
            } else {
                fifos.receivers.insert(name, Receiving::new(half, wire, history.clone()));
                fifos.active_receivers.insert(name);
            }
            Ok(history)
        })
    }

    fn change<T>(&self, peer: Option<u32>, change: impl FnOnce(&mut Service) -> io::Result<T>) -> Result<T> {
        let mut service = lock(&self.shared.service);
        self.failure().map_or(Ok(()), Err)?;
        let service =
            service.as_mut().ok_or_else(|| Error::Failed("the communicator has been aborted".into()))?;
        change(service).map_err(|cause| self.shared.fail(peer, &cause))
    }

    fn wake(&self) {
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        lock(&LIVE).remove(&self.id);
        self.shared.stop.store(true, Ordering::Release);
        self.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn serve(&self) {
        let (mut last_move, mut backoff, mut has_napped) = (Instant::now(), Backoff::default(), false);
        while !self.stop.load(Ordering::Acquire) {
            // Read before the round, so that the round sees all that a rank did before it became idle.
            let is_busy = self.busy_ranks.load(Ordering::Acquire) > 0;
            let mut guard = lock(&self.service);
            let Some(service) = &mut *guard else { return };
            service.fifos.find_active_senders(if has_napped { usize::MAX } else { SEARCHED_SENDERS });
            let moved = match service.round() {
                Ok(moved) => moved,
                Err(NetworkError { sender, cause }) => {
                    self.fail(sender.and_then(|name| Some(service.fifos.sender(name)?.peer)), &cause);
                    return;
                }
            };
            let is_idle = !moved && !is_busy && service.fifos.senders.values().all(Sending::is_drained);
            // A network may report no progress until a long transfer has ended.
            let spins =
                !moved && (last_move.elapsed() < SPIN_TIME || is_busy && service.fifos.has_transfers_due());
            drop(guard);
            has_napped = !moved && (is_idle || !spins);
            if moved {
                self.moves.fetch_add(1, Ordering::Relaxed);
                last_move = Instant::now();
            } else if is_idle {
                std::thread::park_timeout(IDLE_NAP);
                last_move = Instant::now();
            } else if spins {
                backoff.snooze();
            } else {
                std::thread::park_timeout(NAP);
            }
        }
    }

    fn fail(&self, peer: Option<u32>, cause: &io::Error) -> Error {
        self.failure.get_or_init(|| (self.on_failure)(peer, cause)).clone()
    }
}

impl Service {
    /// Advances every active connection as far as it goes without blocking, and says whether any moved.
    fn round(&mut self) -> Result<bool, NetworkError> {
        let (Fifos { senders, receivers, active_senders, active_receivers, .. }, mut moved) =
            (&mut self.fifos, false);
        active_receivers.retain(|&name| {
            let Some(receiver) = receivers.get_mut(&name) else { return false };
            moved |= receiver.notice_consumed(name, &mut *self.network);
            receiver.is_active()
        });
        for (&name, rounds_left) in &mut *active_senders {
            *rounds_left -= 1;
            if let Some(sender) = senders.get_mut(&name).filter(|sender| !sender.is_drained()) {
                moved |= sender.advance(name, &mut *self.network)?;
                *rounds_left = ACTIVE_ROUNDS;
            }
        }
        active_senders.retain(|_, rounds_left| *rounds_left > 0);
        Ok(self.network.progress(&mut self.fifos)? || moved)
    }

    fn forget_abandoned(&mut self) {
        let mut stays = |name, direction, is_abandoned: bool| {
            is_abandoned.then(|| self.network.forget(name, direction)).is_none()
        };
        self.fifos.senders.retain(|&name, sender| stays(name, Direction::Send, sender.is_abandoned()));
        self.fifos.receivers.retain(|&name, receiver| stays(name, Direction::Recv, receiver.is_abandoned()));
    }
}

impl Fifos {
    /// Looks at the next `count` senders, in turn, for any that have a message.
    fn find_active_senders(&mut self, count: usize) {
        let mut in_turn =
            self.senders.range(self.next_sender..).chain(self.senders.range(..self.next_sender));
        let begun = in_turn.by_ref().take(count).filter(|(_, sender)| !sender.is_drained());
        self.active_senders.extend(begun.map(|(&name, _)| (name, ACTIVE_ROUNDS)));
        self.next_sender = in_turn.next().map_or(0, |(&name, _)| name);
    }

    pub fn sender(&self, name: ConnectionId) -> Option<&Sending> {
        self.senders.get(&name)
    }

    /// Takes in a credit, which may come after its sender has gone.
    pub fn credit(&mut self, MessageHeader { name, number, .. }: MessageHeader) {
        self.senders.get_mut(&name).into_iter().for_each(|sender| sender.release(number));
    }

    /// Notes that the network has no more use for a sender's oldest message.
    pub fn finish(&mut self, name: ConnectionId) {
        self.senders.get_mut(&name).into_iter().for_each(Sending::finish);
    }

    /// Whether a kernel is waiting for what a credit on this connection lets in.
    pub fn is_awaited(&self, name: ConnectionId) -> bool {
        self.receivers.get(&name).is_some_and(Receiving::awaits_transfer)
    }

    fn uses_zero_copy(&self) -> bool {
        self.receivers.values().any(Receiving::uses_zero_copy)
            || self.senders.values().any(Sending::uses_zero_copy)
    }

    fn has_transfers_due(&self) -> bool {
        self.receivers.values().any(Receiving::awaits_transfer)
            || self.senders.values().any(|sender| sender.uses_zero_copy() && !sender.is_drained())
    }

    /// Where a message that the network has been told of must go. Nothing about it is trusted.
    pub fn incoming(&mut self, message: MessageHeader) -> io::Result<Incoming<'_>> {
        let MessageHeader { name, number, bytes } = message;
        let incoming = self.receivers.get_mut(&name).and_then(|receiver| receiver.incoming(message));
        self.active_receivers.extend(incoming.is_some().then_some(name));
        incoming
            .ok_or_else(|| io::Error::other(format!("message {number} of {bytes} bytes was not expected")))
    }
}

/// The messages that may be sent before any credit has come. Zero-copy transfers wait until their receiver is ready.
fn first_credit(half: &Half) -> u64 {
    if half.zero_copy_transfers.is_some() { 0 } else { FIFO_SLOTS }
}

#[cfg(test)]
mod tests {
    use collbench_core::collective::Protocol;

    use super::*;
    use crate::device::Device;

    /// Takes every message at once.
    #[derive(Default)]
    struct Sink(Vec<ConnectionId>);

    impl Network for Sink {
        fn offer(&mut self, _: &Half) -> io::Result<Vec<u8>> {
            unreachable!()
        }

        fn join(&mut self, _: ConnectionId, _: &Half, _: &[u8]) -> io::Result<()> {
            unreachable!()
        }

        fn try_gpu_memory(&mut self, _: &Arc<Memory>, _: usize) -> io::Result<()> {
            unreachable!()
        }

        fn forget(&mut self, _: ConnectionId, _: Direction) {}

        fn credit(&mut self, _: ConnectionId, _: u64) {}

        fn send(&mut self, message: MessageHeader) {
            self.0.push(message.name);
        }

        fn progress(&mut self, fifos: &mut Fifos) -> Result<bool, NetworkError> {
            self.0.drain(..).for_each(|name| fifos.finish(name));
            Ok(false)
        }
    }

    #[test]
    fn a_round_serves_the_active_senders_and_only_searches_the_rest() {
        let halves = Half::allocate(&Device::cpu(), &[fuzz::spec(Direction::Send); 1000]).unwrap();
        let sender =
            |half: &Half| Sending::new(half.clone(), fuzz::wire(Protocol::Simple), Arc::default(), 1, 0);
        let fifos = Fifos { senders: (0..).zip(halves.iter().map(sender)).collect(), ..Fifos::default() };
        let mut service = Service { network: Box::<Sink>::default(), fifos };
        let round = |service: &mut Service| {
            service.fifos.find_active_senders(SEARCHED_SENDERS);
            service.round().ok().unwrap()
        };
        let rounds_to_send = |service: &mut Service, name: usize, number: u64| {
            halves[name].notice(number).store(number << 32 | 8, Ordering::Release);
            let rounds = (1..100).find(|_| round(service));
            assert_eq!(halves[name].head().load(Ordering::Acquire), number);
            rounds.unwrap()
        };
        assert_eq!(rounds_to_send(&mut service, 700, 1), 700 / SEARCHED_SENDERS + 1);
        assert_eq!(rounds_to_send(&mut service, 700, 2), 1);
        assert!(rounds_to_send(&mut service, 3, 1) > 1);
        assert_eq!(Vec::from_iter(service.fifos.active_senders.keys().copied()), [3, 700]);
        assert!((0..ACTIVE_ROUNDS).all(|_| !round(&mut service)) && service.fifos.active_senders.is_empty());
    }
}
