//! Training repeats itself, so a rank's own earlier calls say what its next one should be.

use std::collections::BTreeSet;

use collbench_core::collective::Collective;
use collbench_records::{Call, Operation, Record};

use crate::join::kind;

/// The most and the fewest calls before a call that are compared with earlier ones.
const LONGEST_CONTEXT: usize = 256;
const SHORTEST_CONTEXT: usize = 3;
/// A rank that left out a call may get this much farther before it is stuck.
const RECENT_CALLS: usize = 32;
/// Half of the calls that Flight Recorder keeps by default.
const LONG_HISTORY: usize = 1000;

/// Whether the rank made this same call where its earlier calls were most like those before it. `None` if there is no
/// such place.
pub fn is_usual(record: &Record, call: &Call) -> Option<bool> {
    is_usual_at(&record.calls, position(record, call)?)
}

/// The same for the call and those just before it.
pub fn is_usual_lately(record: &Record, call: &Call) -> Option<bool> {
    let last = position(record, call)?;
    let mut recent = last - RECENT_CALLS.min(last / 2)..=last;
    match recent.any(|at| is_usual_at(&record.calls, at) == Some(false)) {
        true => Some(false),
        false => is_usual_at(&record.calls, last),
    }
}

/// `None` if the dump has forgotten so much that it may not hold a whole step.
fn position(record: &Record, call: &Call) -> Option<usize> {
    let position = record.calls.iter().rposition(|each| std::ptr::eq(each, call))?;
    let mut groups = BTreeSet::new();
    let mut firsts = record.calls.iter().filter(|call| groups.insert(call.group));
    (position >= LONG_HISTORY || firsts.all(|call| call.sequence <= Some(1))).then_some(position)
}

fn is_usual_at(calls: &[Call], position: usize) -> Option<bool> {
    let mut best = (0, false);
    for earlier in (0..position).rev() {
        let pairs = calls[..earlier].iter().rev().zip(calls[..position].iter().rev());
        let context = pairs.take(LONGEST_CONTEXT).take_while(|(one, other)| are_alike(one, other)).count();
        best = best.max((context, are_alike(&calls[earlier], &calls[position])));
        if best == (LONGEST_CONTEXT, true) {
            break;
        }
    }
    (best.0 >= SHORTEST_CONTEXT).then_some(best.1)
}

fn are_alike(one: &Call, other: &Call) -> bool {
    let sizes_vary = kind(one.operation) == Operation::Collective(Collective::AllToAll);
    (one.group, kind(one.operation), one.dtype) == (other.group, kind(other.operation), other.dtype)
        && (sizes_vary || one.bytes == other.bytes)
}
