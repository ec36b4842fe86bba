//! Tells the runs apart whose NCCL logs lie together, as after a restart.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use crate::Record;

/// Numbers the sets of processes that share communicators, and marks those of other runs than the longest. Two sets are
/// of different runs if they use one GPU, or if each has all of the job's `world` ranks.
pub fn separate(records: &mut [&mut Record], world: Option<u32>) {
    let has_all_ranks = |set: &[usize], records: &[&mut Record]| {
        set.iter().flat_map(|&at| &records[at].groups).any(|group| Some(group.size) == world)
    };
    let mut sets = linked_sets(records);
    sets.sort_by_cached_key(|set| {
        let calls = set.iter().map(|&at| records[at].calls.len()).max();
        Reverse((has_all_ranks(set, records), calls, set.len()))
    });
    let mut gpus_in_use = HashSet::new();
    for (number, set) in (0..).zip(&sets) {
        let gpu = |&at: &usize| records[at].host.clone().zip(records[at].bus_id.clone());
        let gpus = HashSet::from_iter(set.iter().filter_map(gpu));
        let is_other_run = number > 0 && (has_all_ranks(set, records) || !gpus_in_use.is_disjoint(&gpus));
        if !is_other_run {
            gpus_in_use.extend(gpus);
        }
        for &at in set {
            (records[at].linked_set, records[at].is_of_other_run) = (number, is_other_run);
        }
    }
}

/// A process that names no communicator, or not all of its own, is in none.
fn linked_sets(records: &[&mut Record]) -> Vec<Vec<usize>> {
    let is_named = |record: &Record| {
        !record.groups.is_empty() && record.groups.iter().all(|group| !group.name.is_empty())
    };
    let mut is_left = Vec::from_iter(records.iter().map(|record| is_named(record)));
    let mut members = HashMap::<&str, Vec<usize>>::new();
    for (at, record) in records.iter().enumerate().filter(|(at, _)| is_left[*at]) {
        record.groups.iter().for_each(|group| members.entry(&group.name).or_default().push(at));
    }
    let mut sets = Vec::new();
    for first in 0..records.len() {
        let (mut set, mut reached) = (Vec::new(), vec![first]);
        while let Some(at) = reached.pop() {
            if std::mem::take(&mut is_left[at]) {
                set.push(at);
                reached.extend(
                    records[at].groups.iter().filter_map(|group| members.remove(&*group.name)).flatten(),
                );
            }
        }
        sets.extend((!set.is_empty()).then_some(set));
    }
    sets
}
