//! What nccl-tests' flags and variables ask for, and the work that this comes to.

use std::time::Duration;

use collbench_core::collective::{Collective, DataType, Placement, ReduceOp};
use collbench_run::Buffers;

use super::split::SplitRule;
use super::traffic::Traffic;
use crate::engine::nccl::Library;
use crate::sweep::workload::CellWorkload;

#[derive(Clone)]
pub struct PerfTest {
    pub collective: Collective,
    /// `None` is the native engine.
    pub library: Option<Library>,
    pub threads: u32,
    pub gpus_per_thread: u32,
    pub min_bytes: u64,
    pub max_bytes: u64,
    pub step_bytes: u64,
    /// Above 1, it replaces `step_bytes`.
    pub step_factor: u64,
    pub iterations: u32,
    pub warm_ups: u32,
    pub aggregate: u32,
    /// `None` repeats for ever.
    pub cycles: Option<u32>,
    pub checks: u32,
    pub dtypes: Vec<DataType>,
    pub ops: Vec<ReduceOp>,
    /// `None` is every rank.
    pub root: Option<u32>,
    pub average: Average,
    pub blocking: Blocking,
    /// 0 launches eagerly.
    pub graph_launches: u32,
    pub times_each_iteration: bool,
    pub timeout: Duration,
    pub buffers: Buffers,
    pub cta_policy: Option<u32>,
    pub unalign: u64,
    pub split: Option<SplitRule>,
    pub traffic: Traffic,
}

/// Which of the threads' times is reported.
#[derive(Clone, Copy)]
pub enum Average {
    First,
    Mean,
    Least,
    Most,
}

/// What follows each timed iteration.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Blocking {
    Nothing,
    WaitAndBarrier,
    Wait,
    WaitAndUntimedBarrier,
}

/// A data type, an operation and a root.
pub type Variant = (DataType, Option<ReduceOp>, Option<u32>);

impl PerfTest {
    /// The sizes of the table's lines.
    pub(super) fn sizes(&self) -> impl Iterator<Item = u64> {
        let next = |&size: &u64| match self.step_factor {
            2.. => size.checked_mul(self.step_factor),
            _ => size.checked_add(self.step_bytes),
        };
        std::iter::successors(Some(self.min_bytes), next).take_while(|&size| size <= self.max_bytes)
    }

    pub(super) fn workload(
        &self,
        (dtype, op, root): Variant,
        size: u64,
        placement: Placement,
        ranks: u32,
    ) -> CellWorkload {
        let collective = self.collective;
        let count = collective.count_for_size(size, dtype, ranks);
        let matrix = (collective == Collective::AllToAllV).then(|| self.traffic.counts(ranks, count, dtype));
        let count = if matrix.is_some() && self.traffic.is_from_file() { 0 } else { count };
        let (aggregate, unalign) = (self.aggregate, self.unalign);
        CellWorkload {
            collective,
            dtype,
            op,
            root,
            placement,
            aggregate,
            ranks,
            count,
            matrix,
            rotates: true,
            has_fixed_batch: true,
            unalign,
        }
    }

    /// Each type, operation and root, in the table's order.
    pub(super) fn variants(&self, roots: u32) -> Vec<Variant> {
        let ops =
            if self.collective.reduces() { self.ops.iter().copied().map(Some).collect() } else { vec![None] };
        let roots: Vec<_> = match self.collective.has_root() {
            true => self.root.map_or(0..roots, |root| root..root + 1).map(Some).collect(),
            false => vec![None],
        };
        let with_op = self.dtypes.iter().flat_map(|&dtype| ops.iter().map(move |&op| (dtype, op)));
        with_op.flat_map(|(dtype, op)| roots.iter().map(move |&root| (dtype, op, root))).collect()
    }

    /// Room for one out-of-place set of the largest size.
    pub(super) fn arena_bytes(&self, ranks: u32) -> u64 {
        let largest = |variant| self.workload(variant, self.max_bytes, Placement::Out, ranks).set_bytes();
        self.variants(1).into_iter().map(largest).max().unwrap_or(0)
    }
}
