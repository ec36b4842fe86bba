//! What NCCL's logs tell of a rank that left no dump.

use super::progress::Dumps;
use super::waits::OpenCall;
use crate::join::Job;

/// Whether the rank's log ends just before a call. A log that ends earlier has lost lines, since the rank took part in
/// the call before.
pub fn end_before(logs: &Job, dumps: &Dumps, open: &OpenCall, rank: u32) -> bool {
    let last = |job: &Job, rank: u32, group: usize| {
        let process = &job.processes[job.index_of(rank)?];
        process.collectives(group).last()?.sequence.filter(|_| !process.record.is_cut_off)
    };
    // Logs and dumps name groups differently, and count batches differently.
    let is_same_group = |&group: &usize| {
        let mut witnesses = open.arrived.iter().filter(|&&other| logs.index_of(other).is_some()).peekable();
        logs.groups[group].members == dumps.job.groups[open.group].members
            && witnesses.peek().is_some()
            && witnesses.all(|&other| last(logs, other, group) == last(dumps.job, other, open.group))
    };
    let groups = Vec::from_iter((0..logs.groups.len()).filter(is_same_group));
    let lacks_only_it = |&group: &usize| last(logs, rank, group).map(|last| last + 1) == open.call.sequence;
    open.issuer.is_none() && !groups.is_empty() && groups.iter().all(lacks_only_it)
}
