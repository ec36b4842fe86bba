//! Members of a group that make different calls under one sequence number.

use std::collections::BTreeMap;

use collbench_core::collective::{Collective, DataType};
use collbench_records::{Call, Operation, Source, State};

use super::{Cause, habit};
use crate::join::{Job, Process, kind};
use crate::{Evidence, Suspect};

/// What all members must agree on.
type Signature = (Operation, Option<u64>, Option<DataType>);

/// The members that made one of the differing calls.
type Side<'j, 'a> = Vec<(&'j Process<'a>, &'a Call)>;

/// The ranks at fault in the group's first mismatch, or why they are not known. All later calls are out of step anyway.
pub fn first(job: &Job, group: usize) -> Option<Result<Vec<Suspect>, Cause>> {
    let members = || job.groups[group].processes.iter().map(|&index| &job.processes[index]);
    let calls =
        || members().flat_map(|process| process.collectives(group).iter().map(move |call| (process, *call)));
    let mut seen = foldhash::HashMap::default();
    // Some versions count a batch of sends as a collective, on the ranks that take part.
    let is_numbered_alike = |call: &Call| !job.groups[group].has_sends || call.state != State::Completed;
    let calls = || calls().filter(|(_, call)| call.sequence.is_some() && is_numbered_alike(call));
    let is_even = has_even_exchanges(job, group);
    let signature = |call: &Call| signature(call, is_even);
    let differs = |call: &&Call| {
        signature(call).is_some_and(|signature| *seen.entry(call.sequence).or_insert(signature) != signature)
    };
    let sequence = calls().map(|(_, call)| call).filter(differs).map(|call| call.sequence).min()?;
    // A log's calls are numbered by counting, so a lost line makes later ones differ. A true mismatch ends the logs.
    let is_last =
        |process: &Process| process.collectives(group).last().is_some_and(|call| call.sequence == sequence);
    if job.source == Source::NcclLog && !members().all(is_last) {
        return None;
    }

    let mut sides = BTreeMap::<Signature, Side>::new();
    for (process, call) in calls().filter(|(_, call)| call.sequence == sequence) {
        signature(call)
            .into_iter()
            .for_each(|signature| sides.entry(signature).or_default().push((process, call)));
    }
    let sides = Vec::from_iter(sides.into_values());
    let ranks = |side: &Side| Vec::from_iter(side.iter().filter_map(|(process, _)| process.record.rank));
    let name = |side: &Side| job.name(side[0].0, side[0].1);
    let Some(right) = right_side(&sides) else {
        return Some(Err(Cause::EvenMismatch(sides.iter().map(|side| (name(side), ranks(side))).collect())));
    };
    let wrong = sides.iter().enumerate().filter(|(index, _)| *index != right).flat_map(|(_, side)| side);
    let suspect = |&(process, call): &(&Process, &Call)| {
        let (usual, others) = (name(&sides[right]), ranks(&sides[right]));
        let evidence = Evidence::OtherCall { own: job.name(process, call), usual, others };
        Some(Suspect::new(process.record.rank?, evidence).with_stack_of(call))
    };
    Some(Ok(wrong.filter_map(suspect).collect()))
}

/// The largest side. Of equally large ones, it is the one that alone does as it did before.
fn right_side(sides: &[Side]) -> Option<usize> {
    let most = sides.iter().map(Vec::len).max()?;
    let largest = Vec::from_iter((0..sides.len()).filter(|&index| sides[index].len() == most));
    if let [only] = largest[..] {
        return Some(only);
    }
    let is_usual =
        |&index: &usize| Some((habit::is_usual(sides[index][0].0.record, sides[index][0].1)?, index));
    let habits: Vec<_> = largest.iter().map(is_usual).collect::<Option<_>>()?;
    let mut usual = habits.into_iter().filter(|(is_usual, _)| *is_usual);
    usual.next().filter(|_| usual.next().is_none()).map(|(_, index)| index)
}

/// Whether the dumps show only all-to-alls of equal blocks in the group, so that sizes which differ are a fault.
fn has_even_exchanges(job: &Job, group: usize) -> bool {
    let mut calls =
        job.groups[group].processes.iter().flat_map(|&index| job.processes[index].collectives(group));
    let mut finished_bytes = foldhash::HashMap::default();
    let is_even = |call: &&Call| match (call.operation, call.state) {
        (Operation::Collective(Collective::AllToAllV), _) => false,
        (Operation::Collective(Collective::AllToAll), State::Completed) => {
            *finished_bytes.entry(call.sequence).or_insert(call.bytes) == call.bytes
        }
        _ => true,
    };
    job.source == Source::FlightRecorder && calls.all(is_even)
}

fn signature(call: &Call, has_even_exchanges: bool) -> Option<Signature> {
    use Collective::*;
    match kind(call.operation) {
        Operation::Unknown => None,
        _ if call.state == State::Unknown && call.bytes.is_none() => None,
        operation @ Operation::Collective(AllReduce | ReduceScatter | Reduce) => {
            Some((operation, call.bytes, call.dtype))
        }
        operation @ Operation::Collective(AllGather | Broadcast) => Some((operation, call.bytes, None)),
        operation @ Operation::Collective(AllToAll) if has_even_exchanges => {
            Some((operation, call.bytes, None))
        }
        operation => Some((operation, None, None)),
    }
}
