//! Which workers and communicators a rank keeps alive, and which worker goes when another needs room.
//!
//! A communicator is never destroyed, since that can hang, so only the end of its worker frees what it holds. Every
//! rank has a roster of its own, and all make the same entries.

use std::collections::HashSet;
use std::sync::Arc;

use collbench_core::collective::{Algorithm, Collective};

use super::WorkerSpec;
use crate::engine::nccl::CommConfig;

/// Each has a CUDA context and its own buffers.
pub const MAX_WORKERS: usize = 8;
/// Each takes two of an NVSwitch's 128 multicast groups, and running out is fatal. Registered buffers need some too.
const MAX_COMMUNICATORS: usize = 44;

/// The worker that has been idle for longest comes first.
#[derive(Default)]
pub struct Roster(Vec<Entry>);

/// NCCL connects an algorithm inside its first call on a communicator.
pub type ConnectedAlgorithm = (CommConfig, Collective, Algorithm);

struct Entry {
    spec: Arc<WorkerSpec>,
    communicators: HashSet<CommConfig>,
    algorithms: HashSet<ConnectedAlgorithm>,
    /// Whether it holds a cell that is still to be sampled.
    is_busy: bool,
}

impl Roster {
    pub fn has_worker(&self, spec: &WorkerSpec) -> bool {
        self.find(spec).is_some()
    }

    /// How many of a cell's communicators have yet to be made.
    pub fn missing(&self, spec: &WorkerSpec, communicators: &HashSet<CommConfig>) -> usize {
        let missing = |entry: &Entry| communicators.difference(&entry.communicators).count();
        self.find(spec).map_or(communicators.len(), missing)
    }

    pub fn has_room(&self, spec: &WorkerSpec, communicators: &HashSet<CommConfig>) -> bool {
        let live: usize = self.0.iter().map(|entry| entry.communicators.len()).sum();
        live + self.missing(spec, communicators) <= MAX_COMMUNICATORS
            && (self.has_worker(spec) || self.0.len() < MAX_WORKERS)
    }

    /// The idle worker to retire for a cell of `spec`. The cell's own goes last.
    pub fn next_to_retire(&self, spec: &WorkerSpec) -> Option<Arc<WorkerSpec>> {
        let idle = self.0.iter().filter(|entry| !entry.is_busy);
        idle.min_by_key(|entry| *entry.spec == *spec).map(|entry| entry.spec.clone())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Enters a cell, whose worker is busy until [`Roster::release_all`].
    pub fn add(&mut self, spec: &Arc<WorkerSpec>, mut communicators: HashSet<CommConfig>) {
        let mut algorithms = HashSet::new();
        for old in self.0.extract_if(.., |entry| entry.spec == *spec) {
            communicators.extend(old.communicators);
            algorithms = old.algorithms;
        }
        self.0.push(Entry { spec: spec.clone(), communicators, algorithms, is_busy: true });
    }

    pub fn has_run(&self, spec: &WorkerSpec, algorithm: ConnectedAlgorithm) -> bool {
        self.find(spec).is_some_and(|entry| entry.algorithms.contains(&algorithm))
    }

    pub fn note_run(&mut self, spec: &WorkerSpec, algorithm: ConnectedAlgorithm) {
        if let Some(entry) = self.0.iter_mut().find(|entry| *entry.spec == *spec) {
            entry.algorithms.insert(algorithm);
        }
    }

    pub fn remove(&mut self, spec: &WorkerSpec) {
        self.0.retain(|entry| *entry.spec != *spec);
    }

    pub fn release_all(&mut self) {
        self.0.iter_mut().for_each(|entry| entry.is_busy = false);
    }

    fn find(&self, spec: &WorkerSpec) -> Option<&Entry> {
        self.0.iter().find(|entry| *entry.spec == *spec)
    }
}
