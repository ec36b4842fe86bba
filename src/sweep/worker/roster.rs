//! Which workers and communicators a rank keeps alive, and which worker goes when another needs room.
//!
//! A communicator is never destroyed, since that can hang, so only the end of its worker frees what it holds. Every
//! rank has a roster of its own, and all make the same entries.

use std::collections::HashSet;
use std::sync::Arc;

use collbench_core::collective::{Algorithm, Collective};

use super::{WorkerSpec, mps};
use crate::engine::nccl::CommConfig;
use crate::sweep::queues;

/// Each has a CUDA context and its own buffers.
pub const MAX_WORKERS: usize = 8;
/// Each takes two of an NVSwitch's 128 multicast groups, and running out is fatal. Registered buffers need some too.
const MAX_COMMUNICATORS: usize = 44;

pub struct Roster {
    /// The worker that has been idle for longest comes first.
    entries: Vec<Entry>,
    pub max_workers: usize,
}

/// NCCL connects an algorithm inside its first call on a communicator. `None` is its own choice.
pub type ConnectedAlgorithm = (CommConfig, Collective, Option<Algorithm>);

struct Entry {
    spec: Arc<WorkerSpec>,
    communicators: HashSet<CommConfig>,
    algorithms: HashSet<ConnectedAlgorithm>,
    /// Whether it holds a cell that is still to be sampled.
    is_busy: bool,
}

impl Roster {
    /// `sharing` ranks are on this GPU. Under MPS, a worker is a process for each of them.
    pub fn new(gpu: Option<u32>, sharing: u32) -> Self {
        let processes =
            gpu.filter(|&gpu| mps::is_running(gpu)).map(|_| mps::max_processes(queues::set_by_user()));
        Self::within(processes, sharing)
    }

    /// The GPU has room for this many `processes`, or for any number.
    fn within(processes: Option<usize>, sharing: u32) -> Self {
        let workers = processes.map_or(MAX_WORKERS, |processes| processes / sharing as usize);
        Self { entries: Vec::new(), max_workers: workers.clamp(1, MAX_WORKERS) }
    }

    pub fn has_worker(&self, spec: &WorkerSpec) -> bool {
        self.find(spec).is_some()
    }

    /// How many of a cell's communicators have yet to be made.
    pub fn missing(&self, spec: &WorkerSpec, communicators: &[CommConfig]) -> usize {
        let missing =
            |entry: &Entry| communicators.iter().filter(|it| !entry.communicators.contains(it)).count();
        self.find(spec).map_or(communicators.len(), missing)
    }

    pub fn has_room(&self, spec: &WorkerSpec, communicators: &[CommConfig]) -> bool {
        let live: usize = self.entries.iter().map(|entry| entry.communicators.len()).sum();
        live + self.missing(spec, communicators) <= MAX_COMMUNICATORS
            && (self.has_worker(spec) || self.entries.len() < self.max_workers)
    }

    /// The idle worker to retire for a cell of `spec`. The cell's own goes last.
    pub fn next_to_retire(&self, spec: &WorkerSpec) -> Option<Arc<WorkerSpec>> {
        let idle = self.entries.iter().filter(|entry| !entry.is_busy);
        idle.min_by_key(|entry| *entry.spec == *spec).map(|entry| entry.spec.clone())
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Enters a cell, whose worker is busy until [`Roster::release_all`].
    pub fn add(&mut self, spec: &Arc<WorkerSpec>, needed: &[CommConfig]) {
        let (mut communicators, mut algorithms) =
            (HashSet::from_iter(needed.iter().copied()), HashSet::new());
        for old in self.entries.extract_if(.., |entry| entry.spec == *spec) {
            communicators.extend(old.communicators);
            algorithms = old.algorithms;
        }
        self.entries.push(Entry { spec: spec.clone(), communicators, algorithms, is_busy: true });
    }

    pub fn has_run(&self, spec: &WorkerSpec, algorithm: ConnectedAlgorithm) -> bool {
        self.find(spec).is_some_and(|entry| entry.algorithms.contains(&algorithm))
    }

    pub fn note_run(&mut self, spec: &WorkerSpec, algorithm: ConnectedAlgorithm) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| *entry.spec == *spec) {
            entry.algorithms.insert(algorithm);
        }
    }

    pub fn remove(&mut self, spec: &WorkerSpec) {
        self.entries.retain(|entry| *entry.spec != *spec);
    }

    pub fn release_all(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.is_busy = false);
    }

    fn find(&self, spec: &WorkerSpec) -> Option<&Entry> {
        self.entries.iter().find(|entry| *entry.spec == *spec)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_mps_all_workers_processes_fit_in_its_queues() {
        let workers = |queues, sharing| Roster::within(Some(mps::max_processes(queues)), sharing).max_workers;
        assert_eq!([2, 4, 8, 16, 64].map(|ranks| workers(None, ranks)), [8, 8, 5, 2, 1]);
        assert_eq!([0, 1, 8, 32].map(|queues| workers(Some(queues), 4)), [8, 8, 2, 1]);
        assert_eq!(Roster::within(None, 64).max_workers, 8);
    }
}
