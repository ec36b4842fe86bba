//! A process's view of one group: the last finished round, what else the coordinator has said, and whether the group has failed.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, LazyLock, Mutex, OnceLock, PoisonError};
use std::thread::Thread;
use std::time::{Duration, Instant};

use collbench_core::threads::lock;
use collbench_core::{Error, Result};

use super::message::{Delivery, GroupId, LoggedCall, MessageAddress};
use super::process_map::ProcessMap;

const SPIN_TIME: Duration = Duration::from_micros(500);
static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

/// A round's control messages to this process, in the order of their addresses and then their senders.
pub type Deliveries = Arc<Vec<Delivery>>;

type AbortCallback = Box<dyn FnOnce() + Send>;

pub struct Group {
    pub id: GroupId,
    pub process_map: ProcessMap,
    state: Mutex<State>,
    changed: Condvar,
    /// A copy of the number of rounds, which can be watched without the lock.
    rounds: AtomicU64,
    /// `None` once the abort flag has been raised.
    listeners: Mutex<Option<Vec<AbortCallback>>>,
    /// The calls of this process's ranks that the coordinator has yet to hear of, and the thread that tells it.
    pub unsent_calls: Mutex<Vec<LoggedCall>>,
    pub call_sender: OnceLock<Result<Thread>>,
}

#[derive(Default)]
struct State {
    rounds: u64,
    /// No rank can be a whole round behind, so only the last is kept.
    finished: Deliveries,
    broken: Option<Error>,
    is_aborted: bool,
    /// The failure that raised the abort flag, if one did.
    cause: Option<Error>,
    inbox: HashMap<MessageAddress, VecDeque<Arc<[u8]>>>,
    /// The last ticket up to which each rank's calls have been matched.
    matched: HashMap<u32, u64>,
}

impl Group {
    pub fn new(id: GroupId, process_map: ProcessMap) -> Self {
        let listeners = Mutex::new(Some(Vec::new()));
        Self {
            id,
            process_map,
            state: Mutex::default(),
            changed: Condvar::new(),
            rounds: AtomicU64::new(0),
            listeners,
            unsent_calls: Mutex::default(),
            call_sender: OnceLock::new(),
        }
    }

    /// The number of the round that is open.
    pub fn round(&self) -> Result<u64> {
        let state = lock(&self.state);
        state.broken.clone().map_or(Ok(state.rounds), Err)
    }

    /// The outcome of `round`, if it has one within `patience`.
    pub fn wait(&self, round: u64, patience: Duration) -> Option<Result<Deliveries>> {
        // Waking from a sleep takes longer than most rounds do.
        let (began, has_spare_cores) = (Instant::now(), 2 * self.process_map.len() <= *CORES);
        while has_spare_cores && self.rounds.load(Ordering::Relaxed) == round && began.elapsed() < SPIN_TIME {
            std::thread::yield_now();
        }
        let is_open = |state: &mut State| state.rounds == round && state.broken.is_none();
        let waited = self.changed.wait_timeout_while(lock(&self.state), patience, is_open);
        let state = waited.unwrap_or_else(PoisonError::into_inner).0;
        if state.rounds == round { state.broken.clone().map(Err) } else { Some(Ok(state.finished.clone())) }
    }

    pub fn finish(&self, deliveries: Vec<Delivery>) {
        let mut state = lock(&self.state);
        (state.rounds, state.finished) = (state.rounds + 1, Arc::new(deliveries));
        drop(state);
        self.rounds.fetch_add(1, Ordering::Relaxed);
        self.changed.notify_all();
    }

    /// The first error stays.
    pub fn break_off(&self, error: Error) {
        lock(&self.state).broken.get_or_insert(error);
        self.changed.notify_all();
    }

    pub fn listen(&self, listener: AbortCallback) {
        match &mut *lock(&self.listeners) {
            Some(listeners) => listeners.push(listener),
            None => listener(),
        }
    }

    pub fn is_aborted(&self) -> bool {
        lock(&self.listeners).is_none()
    }

    /// Says whether this call raised the flag. Every listener has been called when it returns, in either case.
    pub fn raise_abort_flag(&self) -> bool {
        let mut listeners = lock(&self.listeners);
        let is_first = listeners.take().map(|all| all.into_iter().for_each(|listener| listener())).is_some();
        drop(listeners);
        self.change(|state| state.is_aborted = true);
        is_first
    }

    /// The first cause stays, and none comes after the abort.
    pub fn note_cause(&self, error: Error) {
        let mut state = lock(&self.state);
        if !state.is_aborted {
            state.cause.get_or_insert(error);
        }
    }

    pub fn cause(&self) -> Option<Error> {
        lock(&self.state).cause.clone()
    }

    pub fn deliver(&self, address: MessageAddress, bytes: Arc<[u8]>) {
        self.change(|state| state.inbox.entry(address).or_default().push_back(bytes));
    }

    /// The next message with this address, if it comes within `patience`.
    pub fn receive(&self, address: MessageAddress, patience: Duration) -> Option<Result<Arc<[u8]>>> {
        self.wait_for(patience, |state| state.inbox.get_mut(&address)?.pop_front())
    }

    pub fn note_matched(&self, rank: u32, ticket: u64) {
        self.change(|state| _ = state.matched.insert(rank, ticket));
    }

    pub fn wait_until_matched(&self, rank: u32, ticket: u64, patience: Duration) -> Option<Result<()>> {
        self.wait_for(patience, |state| (state.matched.get(&rank) >= Some(&ticket)).then_some(()))
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.changed.notify_all();
    }

    /// What `find` finds within `patience`. Unlike a round, this goes on when a rank leaves, and ends at an abort.
    fn wait_for<T>(
        &self,
        patience: Duration,
        mut find: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<Result<T>> {
        let mut found = None;
        let is_open = |state: &mut State| {
            let aborted =
                || state.cause.clone().unwrap_or(Error::Failed("the communicator has been aborted".into()));
            found = state.is_aborted.then(aborted).map(Err);
            found = find(state).map(Ok).or(found.take());
            found.is_none()
        };
        drop(self.changed.wait_timeout_while(lock(&self.state), patience, is_open));
        found
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.call_sender.get().into_iter().flatten().for_each(Thread::unpark);
    }
}
