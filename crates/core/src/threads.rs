//! Small conveniences for threads.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Locks even after another thread has panicked, so that the first panic is the only one reported.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` on each item in a thread of its own, and returns the results in order.
pub fn on_threads<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

/// How long a thread that has nothing to do sleeps, if this machine has more of a job's processes than cores.
static CROWDED_NAP_US: AtomicU64 = AtomicU64::new(0);

/// Says how many of a job's processes this machine has. Returns its cores if they are fewer.
pub fn share_machine(processes: usize) -> Option<usize> {
    // Several times the cost of waking, so that those who wait leave the cores to those who can work.
    const NAP_US_PER_PROCESS: usize = 60;
    // SAFETY: the call only reads a number. It counts all cores, since a launcher may bind each process to one.
    let cores = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize;
    (processes > cores).then(|| {
        CROWDED_NAP_US.store((NAP_US_PER_PROCESS * processes / cores) as u64, Ordering::Relaxed);
        cores
    })
}

/// Lets other threads run while this one has nothing to do, and comes back as soon as it can.
///
/// Yielding is quickest among threads that yield too. But a thread that does not, such as a compiler on the
/// same core, keeps the core for its whole time slice, whereas a sleeper takes it back when it wakes.
#[derive(Default)]
pub struct Backoff {
    slow_yields: u32,
    sleep_until: Option<Instant>,
}

impl Backoff {
    pub fn snooze(&mut self) {
        const SLOW_YIELD: Duration = Duration::from_micros(700);
        const SLEEPING_TIME: Duration = Duration::from_millis(100);
        if let nap_us @ 1.. = CROWDED_NAP_US.load(Ordering::Relaxed) {
            return std::thread::sleep(Duration::from_micros(nap_us));
        }
        let began = Instant::now();
        if self.sleep_until.is_some_and(|until| began < until) {
            return std::thread::sleep(Duration::from_micros(1));
        }
        std::thread::yield_now();
        // One slow yield may be a neighbour's long step. Several close together are a competitor.
        self.slow_yields = if began.elapsed() > SLOW_YIELD {
            self.slow_yields + 16
        } else {
            self.slow_yields.saturating_sub(1)
        };
        if self.slow_yields > 32 {
            (self.slow_yields, self.sleep_until) = (32, Some(Instant::now() + SLEEPING_TIME));
        }
    }
}
