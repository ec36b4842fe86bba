//! What must be known of all cells before the first is measured, from one pass over them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use collbench_core::collective::{DataType, Protocol, ReduceOp};
use collbench_core::{Error, Result};
use collbench_run::{Engine, Env};
use collbench_schedule::flat::Reduction;

use super::{CellOverrides, Plan, PlannedCell};
use crate::sweep::worker::{MAX_WORKERS, WorkerSpec};

const MAX_CELLS: u32 = 1_000_000;
/// The kernel of what reduces nothing, and of the barrier.
pub const COPYING: Reduction = Reduction { dtype: DataType::F32, op: ReduceOp::Sum };

#[derive(Default)]
pub struct PlanTotals {
    pub cells: u32,
    /// The room that a rank needs for the buffers of the largest cell.
    pub arena_bytes: u64,
    pub expected_time: Duration,
    /// The most cells of one group that can run.
    pub most_candidates: u32,
    /// The most of those cells times their ranks.
    pub most_candidate_ranks: u64,
    /// The reasons for which cells need a newer NCCL, each with their number.
    pub(super) nccl_lacks: BTreeMap<String, u32>,
    /// Those that the native engine's cells may need.
    pub kernels: Vec<(Protocol, Reduction)>,
    /// For each of the workers that NCCL needs first, the first cell's settings.
    pub first_workers: Vec<CellOverrides>,
    /// The number of each round's first cell.
    pub(super) first_cells: Vec<u32>,
    worker_specs: HashMap<Env, HashSet<Arc<WorkerSpec>>>,
}

impl PlanTotals {
    pub(super) fn of(plan: &Plan) -> Result<Self> {
        let mut totals = Self::default();
        for round in plan.round_numbers() {
            totals.first_cells.push(totals.cells);
            for turn in plan.unnumbered_turns(round) {
                totals.expected_time = totals.expected_time.saturating_add(plan.expected_time(&turn[0]));
                for group in &turn {
                    totals.arena_bytes = totals.arena_bytes.max(group.workload.arena_bytes());
                    totals.most_candidates = totals.most_candidates.max(group.running());
                    let candidate_ranks = u64::from(group.running()) * u64::from(group.workload.ranks);
                    totals.most_candidate_ranks = totals.most_candidate_ranks.max(candidate_ranks);
                    group.candidates.iter().for_each(|planned| totals.add(planned));
                }
                if totals.cells > MAX_CELLS {
                    return Err(Error::Invalid(format!("the axes cross into more than {MAX_CELLS} cells")));
                }
            }
        }
        Ok(totals)
    }

    fn add(&mut self, PlannedCell { cell, skip, needs_newer_nccl, overrides }: &PlannedCell) {
        self.cells += 1;
        if let Some(lack) = skip.as_ref().filter(|_| *needs_newer_nccl) {
            *self.nccl_lacks.entry(lack.clone()).or_default() += 1;
        }
        if let Some(overrides) = overrides {
            let is_new =
                self.worker_specs.entry(cell.env.clone()).or_default().insert(overrides.spec.clone());
            if is_new && self.first_workers.len() < MAX_WORKERS {
                self.first_workers.push(overrides.clone());
            }
        }
        if cell.engine == Engine::Native && skip.is_none() {
            let reduction = cell.op.map_or(COPYING, |op| Reduction { dtype: cell.dtype, op });
            for &protocol in Protocol::ALL.iter().filter(|&&each| cell.protocol.is_none_or(|own| own == each))
            {
                if !self.kernels.contains(&(protocol, reduction)) {
                    self.kernels.push((protocol, reduction));
                }
            }
        }
    }

    /// Whether the native engine has a cell to run.
    pub fn needs_native(&self) -> bool {
        !self.kernels.is_empty()
    }

    /// How many arenas a rank needs: one for the native engine, and one in each of NCCL's workers under one
    /// environment. Those of further environments live side by side only as far as there is room.
    pub fn arenas(&self) -> u64 {
        let workers = self.worker_specs.values().map(HashSet::len).max().unwrap_or(0);
        workers.min(MAX_WORKERS) as u64 + u64::from(self.needs_native())
    }
}
