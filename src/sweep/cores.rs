//! The cores that a process may use, and those that it keeps busy. A launcher often gives it only one.

use std::num::NonZero;
use std::time::{Duration, Instant};

use collbench_core::threads::allowed_cores;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// One launches, and a proxy spins.
const THREADS_PER_RANK: u32 = 2;

/// The cores that a process may run on.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cores {
    pub allowed: Vec<usize>,
    /// A container's quota can make it less than their number.
    pub usable: u32,
}

impl Cores {
    /// `None` if the kernel does not tell.
    pub fn own() -> Option<Self> {
        let allowed = allowed_cores()?;
        Some(Self { allowed, usable: std::thread::available_parallelism().map(NonZero::get).ok()? as u32 })
    }

    /// The cores left to each of several processes that may run on the same ones.
    pub fn share(&self, processes: usize) -> u32 {
        self.usable.min(self.allowed.len().div_ceil(processes) as u32)
    }
}

/// What to tell the user, if a process's ranks would wait for a core.
pub fn shortage(cores: u32, ranks: u32) -> Option<String> {
    let needed = THREADS_PER_RANK * ranks;
    (cores < needed).then(|| {
        format!(
            "a process has {cores} of the {needed} cores that its ranks keep busy, so times would include waits for a core. \
             Use `srun --cpus-per-task {needed}` or `mpirun --bind-to none`"
        )
    })
}

/// The outcome of `work`, and the cores that all of this process's threads kept busy meanwhile.
pub fn busy_during<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
    let (began, used_before) = (Instant::now(), cpu_time());
    let outcome = work();
    (outcome, (cpu_time() - used_before).div_duration_f64(began.elapsed()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_needs_two_cores_of_its_process_share() {
        let cores = |allowed, usable| Cores { allowed: Vec::from_iter(0..allowed), usable };
        assert_eq!([cores(16, 16).share(1), cores(16, 16).share(8), cores(96, 4).share(2)], [16, 2, 4]);
        assert_eq!(shortage(16, 8), None);
        assert!(shortage(15, 8).unwrap().contains("15 of the 16 cores"));
        let own = Cores::own().unwrap();
        assert!((1..=own.allowed.len()).contains(&(own.usable as usize)));
    }
}
