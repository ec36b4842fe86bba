//! Leaves each rank one trace and one dump, and refuses to mix two jobs.

use std::collections::BTreeMap;

use collbench_core::collective::Collective;
use collbench_core::{Error, Result};
use foldhash::HashMap;
use rayon::prelude::*;

use crate::{Operation, Problem, Record, Source, State, stale};

/// A rank may have left the same dump as a pickle and as JSON, or several traces or dumps as the job went on.
/// The latest is kept.
pub fn drop_repeats(records: Vec<Record>, problems: &mut Vec<Problem>) -> Result<Vec<Record>> {
    let is_pytorch = |record: &Record| matches!(record.source, Source::Kineto | Source::FlightRecorder);
    // No other reader fills it in.
    let mut sized = records.iter().filter(|record| record.world.is_some());
    if let Some(first) = sized.next()
        && let Some(other) = sized.find(|other| other.world != first.world)
    {
        return Err(two_jobs(first, other));
    }

    let mut of_rank = BTreeMap::<_, Vec<usize>>::new();
    for (index, record) in records.iter().enumerate().filter(|(_, record)| is_pytorch(record)) {
        of_rank.entry((record.source, record.rank)).or_default().push(index);
    }
    let mut is_kept = vec![true; records.len()];
    for indices in of_rank.values() {
        let merit = |index: usize| {
            let record = &records[index];
            (!record.is_cut_off, end(record), record.calls.iter().rev().any(|call| call.stack.is_some()))
        };
        let best = indices.iter().copied().max_by_key(|&index| merit(index)).expect("no list is empty");
        for &index in indices.iter().filter(|&&index| index != best) {
            let (repeat, kept) = (&records[index], &records[best]);
            is_kept[index] = false;
            if repeat.is_cut_off || end(repeat) == end(kept) {
                continue;
            }
            // Traces of later steps may have a folder of their own. Two jobs mostly trace the same steps.
            let ((repeat_step, _), (kept_step, _)) = (end(repeat), end(kept));
            if repeat.path.parent() != kept.path.parent() && repeat_step == kept_step {
                return Err(two_jobs(repeat, kept));
            }
            let message =
                format!("it is left out, since {} is a later record of its rank", kept.path.display());
            problems.push(Problem::new(&repeat.path, message));
        }
    }
    let kept = records.into_iter().zip(is_kept).filter_map(|(record, is_kept)| is_kept.then_some(record));
    let mut records = Vec::from_iter(kept);
    stale::drop_traces_before_dumps(&mut records, problems);
    if let Some([one, other]) = stale::traces_of_two_runs(&records) {
        return Err(two_jobs(one, other));
    }
    refuse_unlike_calls(Vec::from_iter(records.iter().filter(|record| is_pytorch(record))))?;
    Ok(records)
}

/// A job may overwrite only some of an earlier one's files. Members of one job's group finish the same calls.
fn refuse_unlike_calls(records: Vec<&Record>) -> Result<()> {
    let habits: Vec<_> = records.par_iter().map(|record| habits(record)).collect();
    let mut firsts = HashMap::default();
    for (record, habits) in records.iter().zip(&habits) {
        for (group, own) in record.groups.iter().zip(habits) {
            let key = (record.source, &group.name, group.members.first());
            let (first, theirs) = *firsts.entry(key).or_insert((record, own));
            if is_mostly_foreign(own, theirs) && is_mostly_foreign(theirs, own) {
                return Err(two_jobs(first, record));
            }
        }
    }
    Ok(())
}

/// How often a rank finished each kind of call in a group.
type Habits = HashMap<(Collective, u64), usize>;

/// For each of its groups, those collectives whose size all members must agree on.
fn habits(record: &Record) -> Vec<Habits> {
    use Collective::{AllGather, AllReduce, ReduceScatter};
    let mut habits = vec![Habits::default(); record.groups.len()];
    for call in record.calls.iter().filter(|call| call.state == State::Completed) {
        if let (
            Some(group),
            Operation::Collective(collective @ (AllReduce | AllGather | ReduceScatter)),
            Some(bytes),
        ) = (call.group, call.operation, call.bytes)
        {
            *habits[group as usize].entry((collective, bytes)).or_default() += 1;
        }
    }
    habits
}

/// Whether most of a rank's calls recur, and are none that the other ever made.
fn is_mostly_foreign(own: &Habits, other: &Habits) -> bool {
    const FEWEST_REPEATS: usize = 3;
    let foreign = own.iter().filter(|(kind, count)| **count >= FEWEST_REPEATS && !other.contains_key(kind));
    2 * foreign.map(|(_, count)| count).sum::<usize>() > own.values().sum()
}

/// Its last step, and when its last call was issued.
fn end(record: &Record) -> (Option<u64>, Option<i64>) {
    let issued_us = record.calls.last().and_then(|call| call.issued_us);
    (record.steps.last().map(|step| step.number), issued_us.map(|us| us as i64))
}

fn two_jobs(one: &Record, other: &Record) -> Error {
    let (one, other) = (one.path.display(), other.path.display());
    Error::Invalid(format!(
        "{one} and {other} are records of different jobs. Give those of one job at a time"
    ))
}
