//! NCCL and its Inspector know a process only by its rank in each communicator. This finds its rank in the job.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use crate::{Group, Operation, Record, Source, runs};

/// Gives the records of both their ranks, their groups' members, and their peers' ranks in the job.
pub fn link(records: &mut [Record]) {
    let known_world = records.iter().find_map(|record| record.world);
    for source in [Source::NcclLog, Source::Watch, Source::Inspector] {
        let mut own = Vec::from_iter(records.iter_mut().filter(|record| record.source == source));
        runs::separate(&mut own, known_world);
        let run = |record: &Record| record.is_of_other_run.then_some(record.linked_set);
        own.sort_by_key(|record| run(record));
        for own in own.chunk_by_mut(|one, next| run(one) == run(next)) {
            let largest = own.iter().flat_map(|record| &record.groups).map(|group| group.size).max();
            let world = known_world.filter(|_| !own[0].is_of_other_run).or(largest);
            name_groups(own, world);
            find_ranks(own, world);
            if source == Source::Inspector && known_world.is_none() {
                rank_by_launch_order(own);
            }
            find_members(own);
        }
    }
}

/// Old releases log no identifier. Groups of all ranks are then told by their order, and others cannot be joined.
fn name_groups(records: &mut [&mut Record], world: Option<u32>) {
    for (number, record) in records.iter_mut().enumerate() {
        let mut of_all = 0;
        for (at, group) in record.groups.iter_mut().enumerate().filter(|(_, group)| group.name.is_empty()) {
            let is_of_all = Some(group.size) == world;
            of_all += u32::from(is_of_all);
            group.name = if is_of_all { format!("#{of_all}") } else { format!("#{number}.{at}") };
        }
    }
}

/// The largest communicator is taken for the whole job, unless other processes have others of that size.
fn find_ranks(records: &mut [&mut Record], world: Option<u32>) {
    let names_in = |record: &Record| {
        let of_all =
            record.groups.iter().filter(|group| Some(group.size) == world && group.position.is_some());
        Vec::from_iter(of_all.map(|group| group.name.clone()))
    };
    let mut lists = records.iter().map(|record| names_in(record)).filter(|names| !names.is_empty());
    let Some(mut common) = lists.next() else { return };
    lists.for_each(|names| common.retain(|name| names.contains(name)));
    let Some(name) = common.first() else { return };
    // One host's files may hold a communicator of that host, and only parts of smaller ones that leave it.
    let groups = || records.iter().flat_map(|record| &record.groups);
    let nodes = groups().filter(|group| group.name == *name).find_map(|group| group.nodes);
    if nodes.is_some() && groups().any(|group| group.nodes > nodes) {
        return;
    }
    for record in records {
        let position =
            record.groups.iter().find(|group| group.name == *name).and_then(|group| group.position);
        (record.rank, record.world) = (position.filter(|&rank| Some(rank) < world), world);
    }
}

/// Inspector leaves out small calls, and so often the communicator of all ranks. But launchers number processes host by
/// host and in the order of their start, and that is taken if every communicator is whole and has its members in that order.
fn rank_by_launch_order(records: &mut [&mut Record]) {
    let world = records.len() as u32;
    let is_one_job = records.iter().all(|it| it.rank.is_none() && it.linked_set == 0 && it.pid.is_some());
    if !is_one_job {
        return;
    }
    records.sort_by_cached_key(|record| (record.host.clone(), record.pid));
    let mut hosts = Vec::from_iter(records.chunk_by_mut(|a, b| a.host == b.host));
    hosts.sort_by_key(|host| {
        host[0].groups.iter().filter_map(|group| group.position).map(u64::from).sum::<u64>()
    });
    let meet =
        |a: &Record, b: &Record| a.groups.iter().any(|own| b.groups.iter().any(|it| it.name == own.name));
    let mut is_ordered = hosts.windows(2).all(|two| meet(two[0][0], two[1][0]));
    let mut unseen = HashMap::<&str, Range<u32>>::new();
    for group in hosts.iter().flat_map(|host| host.iter()).flat_map(|record| &record.groups) {
        is_ordered &= unseen.entry(&group.name).or_insert(0..group.size).next() == group.position;
    }
    let is_ranked = is_ordered && unseen.values().all(Range::is_empty);
    for (rank, record) in (0..).zip(hosts.into_iter().flatten()) {
        (record.rank, record.world) = (is_ranked.then_some(rank), Some(world));
    }
}

fn find_members(records: &mut [&mut Record]) {
    let mut seen = HashMap::<String, BTreeMap<u32, u32>>::new();
    for record in records.iter() {
        for group in &record.groups {
            seen.entry(group.name.clone()).or_default().extend(group.position.zip(record.rank));
        }
    }
    let mut members = HashMap::<(String, u32), Arc<[u32]>>::new();
    for record in records {
        for Group { name, size, members: own, .. } in &mut record.groups {
            let list = || {
                let ranks = &seen[name];
                let is_whole = ranks.keys().copied().eq(0..*size)
                    && BTreeSet::from_iter(ranks.values()).len() == ranks.len();
                ranks.values().copied().filter(|_| is_whole).collect()
            };
            *own = members.entry((name.clone(), *size)).or_insert_with(list).clone();
        }
        for call in &mut record.calls {
            if let (Operation::Send(peer) | Operation::Recv(peer), Some(group)) =
                (&mut call.operation, call.group)
            {
                *peer = peer.and_then(|peer| seen[&record.groups[group as usize].name].get(&peer).copied());
            }
        }
    }
}
