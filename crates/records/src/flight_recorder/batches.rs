//! The members of a coalesced batch stay `scheduled` for ever. Only the entry that closes the batch has its state, and
//! a dump of unfinished calls leaves that out once it has finished.

use std::collections::BTreeSet;

use super::Entry;
use crate::{Group, State};

/// Gives each member the state of its batch. `indices` has each entry's group.
pub fn share_states(entries: &mut [Entry], groups: &[Group], indices: &[u32]) {
    let lone_members = lone_members(entries, groups, indices);
    for batch in entries.chunk_by_mut(|one, next| next.shares_number_with(one)) {
        // Without its closing entry, the batch had finished or was not yet launched.
        let state = match batch {
            [only] if !lone_members.contains(&only.record_id) => continue,
            [.., last] if last.closes_batch() => last.state.clone(),
            _ => "".into(),
        };
        batch.iter_mut().for_each(|entry| entry.state.clone_from(&state));
    }
}

/// The ids of the sends and receives that were batches of one, and whose closing entry is left out. A plain one that is
/// unfinished looks the same, so the group must be seen to use batches.
fn lone_members(entries: &[Entry], groups: &[Group], indices: &[u32]) -> BTreeSet<u64> {
    if entries.iter().any(|entry| entry.state() == State::Completed) {
        return BTreeSet::new();
    }
    let counters = |at: usize| groups[indices[at] as usize].counters;
    let is_before_gap =
        |at: usize| entries.get(at + 1).map(|next| next.record_id.abs_diff(entries[at].record_id) > 1);
    let shows_batches = |&at: &usize| {
        let has_finished = counters(at).is_some_and(|it| entries[at].p2p_seq_id <= it.completed);
        entries.get(at + 1).is_some_and(|next| next.shares_number_with(&entries[at]))
            || is_before_gap(at) == Some(true) && has_finished
    };
    let transfers = || (0..entries.len()).filter(|&at| entries[at].is_p2p && !entries[at].closes_batch());
    let batching = BTreeSet::from_iter(transfers().filter(shows_batches).map(|at| indices[at]));
    let is_member = |&at: &usize| {
        let is_idle = || counters(at).is_some_and(|it| it.issued == it.completed);
        batching.contains(&indices[at]) && is_before_gap(at).unwrap_or_else(is_idle)
    };
    transfers().filter(is_member).map(|at| entries[at].record_id).collect()
}

impl Entry<'_> {
    pub(super) fn closes_batch(&self) -> bool {
        self.profiling_name.ends_with(":coalesced")
    }

    pub(super) fn shares_number_with(&self, earlier: &Self) -> bool {
        (self.collective_seq_id, self.p2p_seq_id) == (earlier.collective_seq_id, earlier.p2p_seq_id)
            && self.process_group.0.0 == earlier.process_group.0.0
    }
}
