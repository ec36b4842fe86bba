//! Rough guesses at a plan's time and memory, for `--dry-run` and the progress bar.

use std::sync::LazyLock;
use std::time::Duration;

use collbench_core::collective::Backend;

use super::{CandidateGroup, Plan};

/// What each rank adds to a cell by its part in the cell's few dozen rounds.
const SECONDS_PER_RANK: f64 = 1.25e-3;
/// On the CPU, a ring has a step for every pair of ranks, and each step is a turn on a core.
const CORE_SECONDS_PER_PAIR: f64 = 70e-6;
const CORE_BYTES_PER_SECOND: f64 = 2e9;
/// A search measures about this many cells at a size, those of its confirmation included.
const SEARCHED_CELLS: u32 = 10;
/// On the CPU, the program itself, and each rank's thread.
const PROCESS_BYTES: u64 = 32 << 20;
const RANK_BYTES: u64 = 1 << 20;
/// What each candidate of a size adds to a rank, in its program, its steps and the FIFOs that it writes.
const CANDIDATE_BYTES: u64 = 512 << 10;
/// Those take at most this many times the rank's buffers, and no more than its FIFOs hold.
const FIFO_FACTOR: u64 = 16;
const FIFO_BYTES: u64 = 16 << 20;
/// However small its size, a candidate's ring has steps for every peer.
const CANDIDATE_BYTES_PER_PEER: u64 = 768;

static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

impl Plan {
    /// How long a group takes: a fixed cost for each cell, and a dozen operations.
    pub fn expected_time(&self, group: &CandidateGroup) -> Duration {
        let (method, workload, ranks) = (&self.request.method, &group.workload, f64::from(self.ranks));
        // A check, a trace and some six samples.
        let runs = 5 + 7 * method.batch_length.unwrap_or(1);
        let bytes = runs as f64 * workload.bytes() as f64 * f64::from(workload.aggregate);
        let moving_seconds = match self.backend {
            Backend::Cpu => {
                let machines = if self.virtual_nodes { 1 } else { self.nodes };
                let cores = *CORES as f64 * f64::from(machines);
                let for_a_rank =
                    f64::from(workload.ranks) * CORE_SECONDS_PER_PAIR + bytes / CORE_BYTES_PER_SECOND;
                for_a_rank * (ranks / cores).max(1.0)
            }
            _ if self.nodes > 1 => bytes / 1e9,
            _ => bytes / 20e9,
        };
        let work = Duration::from_secs_f64(moving_seconds + ranks * SECONDS_PER_RANK);
        let running = if self.request.tune { group.running().min(SEARCHED_CELLS) } else { group.running() };
        let passes = if method.overlap.is_some() { 3 } else { 1 };
        (method.cell_time + work).saturating_mul(passes * running)
    }

    /// The memory of its device that a rank takes. On a GPU it counts only the buffers of the engines and their workers.
    pub fn expected_bytes_per_rank(&self) -> u64 {
        let arena_bytes = self.totals.arena_bytes;
        let for_candidates = CANDIDATE_BYTES * u64::from(self.totals.most_candidates);
        let on_host = PROCESS_BYTES / u64::from(self.ranks)
            + RANK_BYTES
            + CANDIDATE_BYTES_PER_PEER * self.totals.most_candidate_ranks
            + arena_bytes.saturating_mul(FIFO_FACTOR).min(for_candidates).min(FIFO_BYTES);
        arena_bytes.saturating_mul(self.totals.arenas()).saturating_add(if self.backend == Backend::Cpu {
            on_host
        } else {
            0
        })
    }
}
