//! Who waits for whom: each unfinished call, and where the ranks that it needs stand.

use std::collections::{BTreeMap, BTreeSet};

use collbench_records::{Call, Operation};

use super::progress::{Dumps, Progress};
use crate::CallName;

/// A collective with all its members, or one send or receive with its peer.
pub struct OpenCall<'a> {
    pub name: CallName,
    pub group: usize,
    /// The rank that issued it, if it is a send or a receive. Its peer's call is another.
    pub issuer: Option<u32>,
    /// As one of the ranks that issued it recorded it.
    pub call: &'a Call,
    pub members: Vec<(u32, Progress<'a>)>,
    /// The members whose oldest unfinished call it is.
    pub arrived: Vec<u32>,
}

/// Each rank's oldest unfinished collective in each group, and its oldest unfinished send to and receive from each peer.
pub fn open_calls<'a>(dumps: &Dumps<'_, 'a>) -> Vec<OpenCall<'a>> {
    let mut open = BTreeMap::new();
    for (process, calls) in dumps.job.processes.iter().zip(&dumps.unfinished) {
        let mut queues = BTreeSet::new();
        for &call in calls {
            let (Some(rank), Some(group), Some(sequence)) =
                (process.record.rank, process.group_of(call), call.sequence)
            else {
                continue;
            };
            let pair = call.operation.is_send_or_recv().then_some((rank, call.operation));
            if !queues.insert((group, pair)) {
                continue;
            }
            open.entry((group, sequence, pair)).or_insert_with(|| {
                let members = match pair {
                    Some(_) => peers(dumps, rank, group, call),
                    None => {
                        let members = dumps.job.groups[group].members.iter();
                        members.map(|&member| (member, dumps.progress(member, group, sequence))).collect()
                    }
                };
                let has_arrived = |(member, progress): &&(u32, Progress)| match progress {
                    Progress::Unfinished(Some(own)) => {
                        dumps.oldest(*member).is_some_and(|oldest| run_together(own, oldest))
                    }
                    _ => false,
                };
                let arrived = members.iter().filter(has_arrived).map(|(member, _)| *member).collect();
                let issuer = pair.map(|_| rank);
                OpenCall { name: dumps.job.name(process, call), group, issuer, call, members, arrived }
            });
        }
    }
    open.into_values().collect()
}

/// Whether two calls of one rank are the same, or in one batch.
fn run_together(one: &Call, other: &Call) -> bool {
    let number = |call: &Call| (call.group, call.sequence, call.operation.is_send_or_recv());
    number(one) == number(other)
}

/// The two ends of a send or a receive. Their numbers differ, so the other end is the peer's oldest that fits.
fn peers<'a>(dumps: &Dumps<'_, 'a>, rank: u32, group: usize, call: &'a Call) -> Vec<(u32, Progress<'a>)> {
    let own = (rank, Progress::Unfinished(Some(call)));
    let (peer, fitting) = match call.operation {
        Operation::Send(Some(peer)) => (peer, Operation::Recv(Some(rank))),
        Operation::Recv(Some(peer)) => (peer, Operation::Send(Some(rank))),
        _ => return vec![own],
    };
    let Some(index) = dumps.job.index_of(peer) else { return vec![own, (peer, Progress::NoDump)] };
    let fits = |other: &&Call| {
        other.operation == fitting && dumps.job.processes[index].group_of(other) == Some(group)
    };
    let other = dumps.unfinished[index].iter().copied().find(fits);
    let mut ends =
        vec![own, (peer, other.map_or(Progress::NotIssued, |other| Progress::Unfinished(Some(other))))];
    ends.sort_by_key(|(rank, _)| *rank);
    ends
}

impl<'a> OpenCall<'a> {
    pub fn ranks(&self, select: impl Fn(Progress<'a>) -> bool) -> Vec<u32> {
        self.members.iter().filter(|(_, progress)| select(*progress)).map(|(rank, _)| *rank).collect()
    }

    pub fn unfinished(&self) -> Vec<u32> {
        self.ranks(|progress| matches!(progress, Progress::Unfinished(_)))
    }

    pub fn is_finished_by_some(&self) -> bool {
        self.members.iter().any(|(_, progress)| matches!(progress, Progress::Finished))
    }

    /// The members that have neither finished it nor arrived in it.
    pub fn awaited(&self) -> Vec<u32> {
        let arrived = BTreeSet::from_iter(&self.arrived);
        let mut awaited = self.ranks(|progress| !matches!(progress, Progress::Finished));
        awaited.retain(|rank| !arrived.contains(rank));
        awaited
    }
}

/// The ranks that wait for each other in a circle, and those that they wait for.
pub fn deadlocked(open: &[OpenCall]) -> BTreeSet<u32> {
    let mut calls = Vec::from_iter(open.iter().map(|call| (&call.arrived, call.awaited())));
    loop {
        // A call whose ranks nobody waits for is on no circle.
        let awaited = BTreeSet::from_iter(calls.iter().flat_map(|(_, awaited)| awaited).copied());
        let before = calls.len();
        calls.retain(|(arrived, _)| arrived.iter().any(|rank| awaited.contains(rank)));
        if calls.len() == before {
            return calls.into_iter().flat_map(|(arrived, _)| arrived).copied().collect();
        }
    }
}
