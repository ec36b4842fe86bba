//! The records of one kind, joined: which ranks' groups are the same, and which of their calls.

use std::collections::BTreeMap;
use std::sync::Arc;

use collbench_core::collective::Collective;
use collbench_records::{Call, Operation, Record, Source};
use foldhash::{HashMap, HashMapExt};
use rayon::prelude::*;

use crate::CallName;

pub struct Job<'a> {
    pub source: Source,
    /// The ranks of the whole job, recorded or not.
    pub world: u32,
    /// By rank.
    pub processes: Vec<Process<'a>>,
    pub groups: Vec<Group<'a>>,
    pub shapes: Vec<Shape<'a>>,
}

pub struct Process<'a> {
    pub record: &'a Record,
    /// For each of the record's groups, its index in [`Job::groups`].
    groups: Vec<usize>,
    /// For each of the record's groups, its calls that all members take part in.
    collectives: Vec<Vec<&'a Call>>,
}

pub struct Group<'a> {
    pub name: &'a str,
    /// Those that are known.
    pub members: Arc<[u32]>,
    /// An index into [`Job::shapes`].
    pub shape: usize,
    /// The members that left a record, as indices into [`Job::processes`].
    pub processes: Vec<usize>,
    pub nodes: Option<u32>,
    pub has_sends: bool,
    times: HashMap<CallKey, Times>,
}

/// What groups that play the same part have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape<'a> {
    pub ranks: u32,
    pub stride: Option<u32>,
    pub description: Option<&'a str>,
}

/// Names a collective within its group.
pub type CallKey = (u64, Operation);

/// The durations of one collective on its members. Each includes the wait for the last to come.
#[derive(Clone, Copy)]
pub struct Times {
    /// That of the last to come, which is nearest to the transfer alone.
    pub least_us: f64,
    /// The upper median.
    pub usual_us: f64,
    pub members: usize,
    /// From the last member's launch to the start of the transfer.
    pub queued_us: Option<f64>,
}

impl<'a> Job<'a> {
    /// A cut-off trace lacks calls of any of its steps, so it is used only if no whole record has calls.
    pub fn of(all: &'a [Record], source: Source, world: u32) -> Self {
        let is_used = |record: &&Record| record.source == source && !record.is_of_other_run;
        let mut records = Vec::from_iter(all.iter().filter(is_used));
        if source == Source::Kineto && all.iter().any(|record| !record.is_cut_off && !record.calls.is_empty())
        {
            records.retain(|record| !record.is_cut_off);
        }
        records.sort_by_key(|record| record.rank);
        let processes = records.into_par_iter().map(Process::of).collect();
        let mut job = Self { source, world, processes, groups: Vec::new(), shapes: Vec::new() };
        job.join_groups();
        let times: Vec<_> =
            (0..job.groups.len()).into_par_iter().map(|group| job.time_calls(group)).collect();
        job.groups.iter_mut().zip(times).for_each(|(group, times)| group.times = times);
        job
    }

    fn join_groups(&mut self) {
        // Groups that one call split off can share a name.
        let mut joined = BTreeMap::<_, Vec<(usize, usize)>>::new();
        for (index, process) in self.processes.iter().enumerate() {
            for (own, group) in process.record.groups.iter().enumerate() {
                let key = (group.members.first(), group.size, group.name.as_str());
                joined.entry(key).or_default().push((index, own));
            }
        }
        let mut shapes = BTreeMap::new();
        for places in joined.into_values() {
            let group = &self.processes[places[0].0].record.groups[places[0].1];
            let members: Arc<[u32]> = match group.description.as_deref() {
                _ if !group.members.is_empty() => group.members.clone(),
                Some("default_pg") => (0..self.world).collect(),
                _ => places.iter().filter_map(|&(index, _)| self.processes[index].record.rank).collect(),
            };
            let ranks = group.size.max(members.len() as u32);
            let stride = stride(&members).filter(|_| members.len() == ranks as usize);
            let shape = Shape { ranks, stride, description: group.description.as_deref() };
            let shape = *shapes.entry(shape).or_insert_with(|| {
                self.shapes.push(shape);
                self.shapes.len() - 1
            });
            places.iter().for_each(|&(index, own)| self.processes[index].groups[own] = self.groups.len());
            let processes = places.into_iter().map(|(index, _)| index).collect();
            let (name, nodes, times) = (&group.name, group.nodes, HashMap::new());
            self.groups.push(Group { name, members, shape, processes, nodes, has_sends: false, times });
        }
        for process in &self.processes {
            let sends = process.record.calls.iter().filter(|call| call.operation.is_send_or_recv());
            sends
                .filter_map(|call| process.group_of(call))
                .for_each(|group| self.groups[group].has_sends = true);
        }
    }

    fn time_calls(&self, group: usize) -> HashMap<CallKey, Times> {
        let calls =
            self.groups[group].processes.iter().flat_map(|&index| self.processes[index].collectives(group));
        let mut durations = HashMap::<CallKey, Vec<(f64, &Call)>>::new();
        for (key, timed) in calls.filter_map(|call| Some((key(call)?, (call.duration_us?, *call)))) {
            durations.entry(key).or_default().push(timed);
        }
        let times = |mut each: Vec<(f64, &Call)>| {
            each.sort_by(|a, b| a.0.total_cmp(&b.0));
            let (least_us, usual_us) = (each[0].0, each[each.len() / 2].0);
            let last_launch_us = each.iter().filter_map(|(_, call)| launch_to_end_us(call)).reduce(f64::min);
            Times {
                least_us,
                usual_us,
                members: each.len(),
                queued_us: last_launch_us.map(|us| us - least_us),
            }
        };
        durations.into_iter().map(|(key, each)| (key, times(each))).collect()
    }

    pub fn times(&self, process: &Process, call: &Call) -> Option<Times> {
        self.groups[process.group_of(call)?].times.get(&key(call)?).copied()
    }

    pub fn shape_of(&self, process: &Process, call: &Call) -> Option<usize> {
        Some(self.groups[process.group_of(call)?].shape)
    }

    /// Whether any of its calls is like that.
    pub fn has_call(&self, is_it: fn(&Call) -> bool) -> bool {
        self.processes.iter().flat_map(|process| &process.record.calls).any(is_it)
    }

    /// Whether its steps lack calls, so that nothing can be said of a step.
    pub fn has_cut_steps(&self) -> bool {
        self.source == Source::Kineto && self.processes.iter().any(|process| process.record.is_cut_off)
    }

    pub fn size_of(&self, group: usize) -> u32 {
        self.shapes[self.groups[group].shape].ranks
    }

    /// An index into [`Job::processes`].
    pub fn index_of(&self, rank: u32) -> Option<usize> {
        self.processes.binary_search_by_key(&Some(rank), |process| process.record.rank).ok()
    }

    pub fn name(&self, process: &Process, call: &Call) -> CallName {
        let group = process.record.group_of(call);
        CallName {
            group: group.map(|group| group.name.clone()),
            description: group.and_then(|group| group.description.clone()),
            operation: call.operation,
            // A trace's numbers may be our own.
            sequence: call
                .sequence
                .filter(|_| self.source != Source::Kineto && !call.operation.is_send_or_recv()),
            dtype: call.dtype,
            bytes: call.bytes,
        }
    }
}

impl<'a> Process<'a> {
    fn of(record: &'a Record) -> Self {
        let mut collectives = vec![Vec::new(); record.groups.len()];
        for call in record.calls.iter().filter(|call| !call.operation.is_send_or_recv()) {
            call.group.into_iter().for_each(|group| collectives[group as usize].push(call));
        }
        Self { record, groups: vec![0; record.groups.len()], collectives }
    }

    /// An index into [`Job::groups`].
    pub fn group_of(&self, call: &Call) -> Option<usize> {
        Some(self.groups[call.group? as usize])
    }

    /// Its groups, as indices into [`Job::groups`].
    pub fn groups(&self) -> &[usize] {
        &self.groups
    }

    /// Where its own record lists the group.
    pub fn own_index(&self, group: usize) -> Option<usize> {
        self.groups.iter().position(|each| *each == group)
    }

    pub fn collectives(&self, group: usize) -> &[&'a Call] {
        self.own_index(group).map_or(&[], |own| &self.collectives[own])
    }
}

/// `None` for a send or a receive.
pub fn key(call: &Call) -> Option<CallKey> {
    Some((call.sequence?, kind(call.operation))).filter(|_| !call.operation.is_send_or_recv())
}

pub fn launch_to_end_us(call: &Call) -> Option<f64> {
    Some(call.kernel.as_ref()?.span.end_us - call.issued_us?)
}

/// An operation without what differs between the ranks that take part.
pub fn kind(operation: Operation) -> Operation {
    match operation {
        Operation::Collective(Collective::AllToAllV) => Operation::Collective(Collective::AllToAll),
        Operation::Send(_) => Operation::Send(None),
        Operation::Recv(_) => Operation::Recv(None),
        _ => operation,
    }
}

/// Whether no member can finish before all have begun.
pub fn needs_all(operation: Operation) -> bool {
    operation.collective().is_some_and(|collective| !collective.has_root()) && !operation.is_send_or_recv()
}

fn stride(members: &[u32]) -> Option<u32> {
    let mut distances = members.windows(2).map(|pair| pair[1].abs_diff(pair[0]));
    let first = distances.next()?;
    distances.all(|distance| distance == first).then_some(first)
}
