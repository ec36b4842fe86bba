//! A process's view of one group: the last finished round, and whether the group has failed.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use collbench_core::threads::lock;
use collbench_core::{Error, Result};

use super::message::{Delivery, GroupId};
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
}

#[derive(Default)]
struct State {
    rounds: u64,
    /// No rank can be a whole round behind, so only the last is kept.
    finished: Deliveries,
    broken: Option<Error>,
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
        listeners.take().map(|listeners| listeners.into_iter().for_each(|listener| listener())).is_some()
    }
}
