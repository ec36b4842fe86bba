//! The host as a device: a few worker threads, each of which takes turns among the streams given to it.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use collbench_core::threads::{Backoff, CoresInUse, lock};
use collbench_core::{Error, Result};
use fastrand::Rng;

/// Rounds without progress after which a worker offers its core to others, and after which it naps.
const ROUNDS_BEFORE_YIELD: u32 = 16;
const ROUNDS_BEFORE_NAP: u32 = 100_000;

/// Work that never blocks, so that many can share a thread.
pub trait Task: Send + Sync {
    /// Does what can be done now. Given `shuffle`, it does one small thing of that generator's choice.
    fn advance(&self, shuffle: Option<&mut Rng>) -> Advance;
}

/// A closure is a task that has no choices to shuffle.
impl<F: Fn() -> Advance + Send + Sync> Task for F {
    fn advance(&self, _: Option<&mut Rng>) -> Advance {
        self()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Advance {
    Blocked,
    Moved,
    Done,
}

pub struct WorkerPool {
    most: usize,
    seed: Option<u64>,
    cores: Arc<CoresInUse>,
    /// A worker's streams each hold a clone of its sender, so the reference count is its load.
    started: Mutex<Vec<Arc<Sender<Batch>>>>,
}

/// A stream's end of its worker.
pub struct Queue {
    worker: Arc<Sender<Batch>>,
    progress: Arc<Progress>,
    submitted: u64,
    /// Tasks that are kept back while the stream is held.
    held: Option<Vec<Arc<dyn Task>>>,
}

#[derive(Default)]
struct Progress {
    finished: Mutex<u64>,
    changed: Condvar,
}

struct Batch {
    progress: Arc<Progress>,
    tasks: VecDeque<Arc<dyn Task>>,
    finished: u64,
}

impl WorkerPool {
    pub fn new(most: usize, seed: Option<u64>) -> Self {
        Self { most, seed, cores: CoresInUse::new(most).into(), started: Mutex::default() }
    }

    /// Local ranks are assigned to the workers in turn. A stream without one goes to the least busy.
    pub fn queue(&self, local_rank: Option<usize>) -> Result<Queue> {
        let mut started = lock(&self.started);
        let load = |at: &usize| started.get(*at).map_or(1, Arc::strong_count);
        let at = local_rank.map_or_else(
            || (0..self.most).min_by_key(load).unwrap_or(0),
            |local_rank| local_rank % self.most,
        );
        while started.len() <= at {
            let ((sender, inbox), shuffle) = (channel(), self.seed.map(Rng::with_seed));
            let (cores, number) = (self.cores.clone(), started.len());
            let thread = std::thread::Builder::new().name("collbench-worker".into());
            thread
                .spawn(move || work(&inbox, shuffle, &cores, number))
                .map_err(|cause| Error::failed("starting a worker", cause))?;
            started.push(Arc::new(sender));
        }
        Ok(Queue { worker: started[at].clone(), progress: Arc::default(), submitted: 0, held: None })
    }
}

impl Queue {
    pub fn push(&mut self, task: Arc<dyn Task>) -> Result<()> {
        match &mut self.held {
            Some(held) => held.push(task),
            None => self.submit([task].into())?,
        }
        Ok(())
    }

    pub fn hold(&mut self) {
        self.held.get_or_insert_default();
    }

    pub fn release(&mut self) -> Result<()> {
        self.held.take().filter(|held| !held.is_empty()).map_or(Ok(()), |held| self.submit(held.into()))
    }

    fn submit(&mut self, tasks: VecDeque<Arc<dyn Task>>) -> Result<()> {
        self.submitted += tasks.len() as u64;
        let batch = Batch { progress: self.progress.clone(), tasks, finished: 0 };
        self.worker.send(batch).map_err(|_| Error::Failed("a worker thread has died".into()))
    }

    /// Whether everything submitted is done, after waiting for at most `patience`.
    pub fn is_idle(&self, patience: Duration) -> bool {
        let busy = |finished: &mut u64| *finished < self.submitted;
        let waited = self.progress.changed.wait_timeout_while(lock(&self.progress.finished), patience, busy);
        *waited.unwrap_or_else(PoisonError::into_inner).0 == self.submitted
    }
}

/// Runs until every stream and the device itself are gone.
fn work(inbox: &Receiver<Batch>, mut shuffle: Option<Rng>, cores: &CoresInUse, number: usize) {
    let mut streams: Vec<Batch> = Vec::new();
    let (mut idle_rounds, mut backoff) = (0, Backoff::default());
    loop {
        let received = if streams.is_empty() {
            cores.leave(number);
            inbox.recv().map_err(TryRecvError::from).inspect(|_| cores.spread(number))
        } else {
            inbox.try_recv()
        };
        match received {
            Ok(mut batch) => {
                match streams.iter_mut().find(|stream| Arc::ptr_eq(&stream.progress, &batch.progress)) {
                    Some(stream) => stream.tasks.append(&mut batch.tasks),
                    None => streams.push(batch),
                }
                continue;
            }
            Err(TryRecvError::Disconnected) => return,
            Err(TryRecvError::Empty) => {}
        }

        let mut moved = false;
        for turn in 0..streams.len() {
            let at = shuffle.as_mut().map_or(turn, |rng| rng.usize(..streams.len()));
            moved |= streams[at].advance(shuffle.as_mut());
        }
        streams.retain(|stream| !stream.tasks.is_empty());
        idle_rounds = if moved { 0 } else { ROUNDS_BEFORE_NAP.min(idle_rounds + 1) };
        match idle_rounds {
            0 => {}
            1..ROUNDS_BEFORE_YIELD => std::hint::spin_loop(),
            ROUNDS_BEFORE_YIELD..ROUNDS_BEFORE_NAP => {
                cores.spread(number);
                backoff.snooze();
            }
            _ => std::thread::sleep(Duration::from_micros(50)),
        }
    }
}

impl Batch {
    /// Whether anything happened.
    fn advance(&mut self, mut shuffle: Option<&mut Rng>) -> bool {
        let mut moved = false;
        while let Some(task) = self.tasks.front() {
            match task.advance(shuffle.as_deref_mut()) {
                Advance::Done => self.tasks.pop_front(),
                outcome => return moved || outcome == Advance::Moved,
            };
            self.finished += 1;
            moved = true;
        }
        // Waking the waiter costs a system call, so it is told only when the queue has run dry.
        *lock(&self.progress.finished) += std::mem::take(&mut self.finished);
        self.progress.changed.notify_all();
        moved
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_local_rank_decides_the_worker_in_whatever_order_streams_are_made() {
        let workers = WorkerPool::new(3, None);
        let queues =
            [Some(4), Some(0), Some(1), None, Some(3)].map(|local_rank| workers.queue(local_rank).unwrap());
        let position =
            |queue: &Queue| lock(&workers.started).iter().position(|it| Arc::ptr_eq(it, &queue.worker));
        assert_eq!(queues.each_ref().map(position), [1, 0, 1, 2, 0].map(Some));
    }
}
