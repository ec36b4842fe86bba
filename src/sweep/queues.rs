//! How many hardware queues CUDA gives a process. Ranks that share a GPU each need one, but under MPS all processes draw
//! on one small pool. A number that the user has set always stands.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

const VARIABLE: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
/// CUDA's default without MPS.
const USUAL: u32 = 8;
const MOST: u32 = 32;

/// Whether the variable's value is ours rather than the user's.
static IS_OURS: AtomicBool = AtomicBool::new(false);

/// Asks for queues for this many busy streams on one GPU. CUDA reads the number once, when it starts.
///
/// # Safety
/// No other thread may exist yet.
pub unsafe fn reserve(streams: u32) {
    if std::env::var_os(VARIABLE).is_none() {
        // SAFETY: the caller vouches that nothing else reads the environment.
        unsafe { std::env::set_var(VARIABLE, needed(streams).to_string()) };
        IS_OURS.store(true, Ordering::Relaxed);
    }
}

pub fn set_by_user() -> Option<usize> {
    std::env::var(VARIABLE).ok().filter(|_| !IS_OURS.load(Ordering::Relaxed))?.trim().parse().ok()
}

/// A worker with one rank on a GPU runs as a job does. Where ranks share one, NCCL's own streams need queues too.
pub fn set_for_worker(worker: &mut Command, shares_gpu: bool) {
    match (IS_OURS.load(Ordering::Relaxed), shares_gpu) {
        (true, true) => _ = worker.env(VARIABLE, MOST.to_string()),
        (true, false) => _ = worker.env_remove(VARIABLE),
        (false, _) => {}
    }
}

/// The null stream takes one.
fn needed(streams: u32) -> u32 {
    if streams < USUAL { USUAL } else { MOST }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_more_than_seven_streams_raise_the_number() {
        assert_eq!([1, 7, 8, 31].map(super::needed), [8, 8, 32, 32]);
    }
}
