//! The ranks that do the same work, and so can be compared. A pipeline's stages do not.

use std::collections::{BTreeMap, BTreeSet};

use collbench_records::Operation;

use crate::join::Job;
use crate::parallelism::BULK_BYTES;
use crate::{GroupShape, Parallelism};

/// Sets of indices into the job's processes.
pub fn peers(job: &Job, shapes: &[GroupShape]) -> Vec<Vec<usize>> {
    let pipelines = pipelines(job);
    let mut stages = Sets::new(job.processes.len());
    for group in &job.groups {
        let shape = shapes.iter().find(|shape| shape.index == Some(group.shape));
        let is_in_one_stage = pipelines.as_ref().is_none_or(|pipelines| {
            let apart = BTreeSet::from_iter(group.processes.iter().map(|&index| pipelines.root(index)));
            apart.len() == group.processes.len() && shape.is_some_and(shares_work)
        });
        if is_in_one_stage {
            group.processes.iter().for_each(|&index| stages.unite(group.processes[0], index));
        }
    }
    let mut sets = BTreeMap::<usize, Vec<usize>>::new();
    for index in (0..job.processes.len()).filter(|&index| job.processes[index].record.rank.is_some()) {
        sets.entry(stages.root(index)).or_default().push(index);
    }
    sets.into_values().filter(|set| set.len() > 1).collect()
}

/// Groups that cross stages carry only losses and norms, or a shared embedding.
fn shares_work(shape: &GroupShape) -> bool {
    shape.parallelism != Some(Parallelism::Pipeline)
        && shape.calls.iter().any(|calls| calls.bytes >= Some(BULK_BYTES) && !calls.collective.has_root())
}

/// The processes that sends and receives join. `None` if there are no such calls.
fn pipelines(job: &Job) -> Option<Sets> {
    let mut pipelines = None;
    for (index, process) in job.processes.iter().enumerate() {
        let sends = process.record.calls.iter().filter(|call| call.operation.is_send_or_recv());
        for (operation, group) in
            BTreeSet::from_iter(sends.map(|call| (call.operation, process.group_of(call))))
        {
            let sets = pipelines.get_or_insert_with(|| Sets::new(job.processes.len()));
            if let Operation::Send(Some(peer)) | Operation::Recv(Some(peer)) = operation {
                job.index_of(peer).into_iter().for_each(|peer| sets.unite(index, peer));
            }
            // A group that was made for sends is a pipeline, even where a record between two stages is missing.
            if let Some(group) = group.filter(|&group| job.size_of(group) < job.world) {
                sets.unite(index, job.groups[group].processes[0]);
            }
        }
    }
    pipelines
}

/// Disjoint sets, each a tree of indices.
struct Sets {
    parents: Vec<usize>,
    sizes: Vec<usize>,
}

impl Sets {
    fn new(count: usize) -> Self {
        Self { parents: (0..count).collect(), sizes: vec![1; count] }
    }

    fn root(&self, mut index: usize) -> usize {
        while self.parents[index] != index {
            index = self.parents[index];
        }
        index
    }

    fn unite(&mut self, one: usize, other: usize) {
        let mut roots = [self.root(one), self.root(other)];
        roots.sort_by_key(|&root| self.sizes[root]);
        let [small, large] = roots;
        if small != large {
            self.parents[small] = large;
            self.sizes[large] += self.sizes[small];
        }
    }
}
