//! The ranks that do the same work, and so can be compared. A pipeline's stages do not.

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::collective::Collective;
use collbench_records::{Call, Operation, Source};

use crate::join::{Job, needs_all};
use crate::parallelism::{BULK_BYTES, by_description};
use crate::{GroupCalls, GroupShape, Parallelism};

/// The first and the last stage share an embedding, and in some models one more does.
const MOST_SHARING_STAGES: u32 = 3;
/// Smaller messages carry losses and flags, and make no pipeline.
const LEAST_ACTIVATION_BYTES: u64 = 1 << 10;

/// What sends and receives say of the job's pipelines.
struct Pipelines {
    /// The processes that they join.
    sets: Sets,
    /// Whether every one of them names its peer or its group.
    are_known: bool,
}

/// Sets of indices into the job's processes.
pub fn peers(job: &Job, shapes: &[GroupShape]) -> Vec<Vec<usize>> {
    let pipelines = Pipelines::of(job);
    let may_lack_sends = pipelines.is_none() && job.source == Source::Inspector;
    let mut stages = Sets::new(job.processes.len());
    for (index, group) in job.groups.iter().enumerate() {
        let shape = shapes.iter().find(|shape| shape.index == Some(group.shape));
        let is_in_one_stage = match &pipelines {
            Some(pipelines) => shape.is_some_and(|shape| pipelines.keep_to_a_stage(job, index, shape)),
            None if may_lack_sends => shape.is_some_and(shares_work),
            None => true,
        };
        if is_in_one_stage {
            group.processes.iter().for_each(|&index| stages.unite(group.processes[0], index));
        }
    }
    let mut sets = BTreeMap::<usize, Vec<usize>>::new();
    for index in (0..job.processes.len()).filter(|&index| job.processes[index].record.rank.is_some()) {
        sets.entry(stages.root(index)).or_default().push(index);
    }
    // There may be stages then, and a rank that waits for another stage in a call that is left out would seem late.
    if may_lack_sends && sets.len() > 1 {
        return Vec::new();
    }
    sets.into_values().filter(|set| set.len() > 1).collect()
}

/// The large reductions and gathers.
fn bulk_calls(shape: &GroupShape) -> impl Iterator<Item = &GroupCalls> {
    let is_of_all = |collective: Collective| !collective.has_root() && collective != Collective::SendRecv;
    shape.calls.iter().filter(move |calls| calls.bytes >= Some(BULK_BYTES) && is_of_all(calls.collective))
}

/// Groups that cross stages carry only losses and norms, or a shared embedding.
fn shares_work(shape: &GroupShape) -> bool {
    shape.parallelism != Some(Parallelism::Pipeline) && bulk_calls(shape).next().is_some()
}

fn may_share_embedding(shape: &GroupShape) -> bool {
    shape.ranks <= MOST_SHARING_STAGES
        && shape.parallelism != Some(Parallelism::Tensor)
        && shape.description.as_deref().and_then(by_description).is_none()
        && Vec::from_iter(bulk_calls(shape).map(|calls| calls.collective)) == [Collective::AllReduce]
}

/// Whether a group's reductions and gathers move most of a member's bytes, once the job is under way.
fn moves_most(job: &Job, group: usize) -> bool {
    let process = &job.processes[job.groups[group].processes[0]];
    let later = &process.record.calls[process.record.calls.len() / 2..];
    let bytes = |call: &Call| call.bytes.unwrap_or(0) as f64;
    let own = later.iter().filter(|call| process.group_of(call) == Some(group) && needs_all(call.operation));
    2.0 * own.map(bytes).sum::<f64>() > later.iter().map(bytes).sum()
}

impl Pipelines {
    /// `None` if the job has no sends or receives.
    fn of(job: &Job) -> Option<Self> {
        let mut pipelines = None;
        for (index, process) in job.processes.iter().enumerate() {
            let sends = process.record.calls.iter().filter(|call| call.operation.is_send_or_recv());
            let sends = sends
                .filter(|call| call.bytes.is_none_or(|bytes| bytes == 0 || bytes >= LEAST_ACTIVATION_BYTES));
            for (operation, group) in
                BTreeSet::from_iter(sends.map(|call| (call.operation, process.group_of(call))))
            {
                let Self { sets, are_known } = pipelines
                    .get_or_insert_with(|| Self { sets: Sets::new(job.processes.len()), are_known: true });
                let peer =
                    if let Operation::Send(peer) | Operation::Recv(peer) = operation { peer } else { None };
                peer.and_then(|peer| job.index_of(peer)).into_iter().for_each(|peer| sets.unite(index, peer));
                // A group that was made for sends is a pipeline, even where a record between two stages is missing.
                match group.filter(|&group| job.size_of(group) < job.world) {
                    Some(group) => sets.unite(index, job.groups[group].processes[0]),
                    None => *are_known &= peer.is_some(),
                }
            }
        }
        pipelines
    }

    /// Ranks of one stage may send to each other too, as under context parallelism. They still share their gradients.
    fn keep_to_a_stage(&self, job: &Job, group: usize, shape: &GroupShape) -> bool {
        let members = &job.groups[group].processes;
        let are_apart =
            BTreeSet::from_iter(members.iter().map(|&index| self.sets.root(index))).len() == members.len();
        let may_cross_stages = !are_apart || (!self.are_known && shape.ranks == job.world);
        shares_work(shape)
            && (self.are_known || !may_share_embedding(shape))
            && (!may_cross_stages
                || (moves_most(job, group) && (are_apart || shape.ranks > MOST_SHARING_STAGES)))
    }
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
