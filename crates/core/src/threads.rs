//! Small conveniences for threads.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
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

/// The cores on which this thread may run, if the kernel tells.
pub fn allowed_cores() -> Option<Vec<usize>> {
    // SAFETY: the set is plain data, the call gets its size, and only bits within it are read.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        (libc::sched_getaffinity(0, size_of_val(&set), &mut set) == 0)
            .then(|| (0..libc::CPU_SETSIZE as usize).filter(|&core| libc::CPU_ISSET(core, &set)).collect())
    }
}

/// Runs `work` on those of the `preferred` cores that this thread may use, if there are any. The threads that it starts
/// stay there, and the pages that it touches first lie beside them.
pub fn on_cores<T>(preferred: &[usize], work: impl FnOnce() -> T) -> T {
    // SAFETY: as above, and the cores are some of those that the kernel listed. A refusal costs only speed.
    let move_to = |cores: &[usize]| unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        cores.iter().for_each(|&core| libc::CPU_SET(core, &mut set));
        libc::sched_setaffinity(0, size_of_val(&set), &set);
    };
    let allowed = allowed_cores().unwrap_or_default();
    let chosen = Vec::from_iter(allowed.iter().copied().filter(|core| preferred.contains(core)));
    if chosen.is_empty() || chosen == allowed {
        return work();
    }
    move_to(&chosen);
    let outcome = work();
    move_to(&allowed);
    outcome
}

/// The cores on which some threads that wait for each other were last seen.
///
/// Linux may wake two of them on one core while another is idle, and leave them there for many milliseconds.
pub struct CoresInUse(Vec<AtomicUsize>);

impl CoresInUse {
    const ASLEEP: usize = usize::MAX;

    pub fn new(threads: usize) -> Self {
        Self((0..threads).map(|_| AtomicUsize::new(Self::ASLEEP)).collect())
    }

    pub fn leave(&self, thread: usize) {
        self.0[thread].store(Self::ASLEEP, Ordering::Relaxed);
    }

    /// Notes where the calling thread runs. If another of them is there too, it moves to a core that none is on.
    pub fn spread(&self, thread: usize) {
        // SAFETY: the call only reads a number.
        let Ok(own) = usize::try_from(unsafe { libc::sched_getcpu() }) else { return };
        let is_taken = |core: usize| {
            (0..).zip(&self.0).any(|(other, it)| other != thread && it.load(Ordering::Relaxed) == core)
        };
        let free = || {
            allowed_cores()?.into_iter().filter(|&core| !is_taken(core)).min_by_key(|core| core.abs_diff(own))
        };
        let core = is_taken(own).then(free).flatten().unwrap_or(own);
        // It says so first, or the other thread would move too.
        if self.0[thread].load(Ordering::Relaxed) != core {
            self.0[thread].store(core, Ordering::Relaxed);
        }
        if core != own {
            on_cores(&[core], || ());
        }
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_leaves_the_core_of_another_only_for_a_free_one() {
        let allowed = allowed_cores().unwrap();
        let cores = CoresInUse::new(allowed.len() + 1);
        let seen = || Vec::from_iter(cores.0.iter().map(|core| core.load(Ordering::Relaxed)));
        for thread in 0..=allowed.len() {
            cores.spread(thread);
        }
        let mut taken = seen()[..allowed.len()].to_vec();
        taken.sort_unstable();
        assert_eq!((&taken, allowed_cores().as_ref()), (&allowed, Some(&allowed)));
        assert!(allowed.contains(&seen()[allowed.len()]));
    }

    #[test]
    fn a_thread_stays_on_the_cores_where_it_was_started() {
        let allowed = allowed_cores().unwrap();
        let started_on =
            |cores: &[usize]| on_cores(cores, || std::thread::spawn(allowed_cores)).join().unwrap();
        let last = allowed[allowed.len() - 1];
        assert_eq!(started_on(&[last, 5000]), Some(vec![last]));
        assert_eq!([started_on(&[5000]), allowed_cores()], [Some(allowed.clone()), Some(allowed)]);
    }
}
