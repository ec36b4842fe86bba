//! Whether Flight Recorder's dumps show a stuck job, and on whom. A rank that merely waits is never named.

mod habit;
mod logs;
mod mismatch;
mod progress;
mod waits;

use std::collections::BTreeSet;

use collbench_records::{Fact, Frame, Liveness, State};
use rayon::prelude::*;
use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::join::{Job, needs_all};
use crate::{CallName, Evidence, Note, Suspect, SuspectKind};
use progress::{Dumps, Progress};
use waits::OpenCall;

/// A job that is stuck, or whose ranks made calls that do not match.
#[derive(Debug)]
pub struct Hang {
    pub cause: Cause,
    /// False if nothing shows that the waits have lasted, so that it holds only if the dumps are of a time-out.
    pub is_certain: bool,
    /// Those that wait for a suspect first.
    pub waits: Vec<Wait>,
}

impl Serialize for Hang {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Hang", 3)?;
        fields.serialize_field("message", &self.to_string())?;
        fields.serialize_field("is_certain", &self.is_certain)?;
        fields.serialize_field("waits", &self.waits)?;
        fields.end()
    }
}

/// Only the first two name anybody.
#[derive(Debug)]
pub enum Cause {
    /// The suspects, with the count of the other ranks that wait.
    Ranks {
        ranks: Vec<u32>,
        waiting: usize,
    },
    /// These ranks made other calls than the rest, and nobody waits.
    Mismatch(Vec<u32>),
    /// Each call, and the ranks that made it.
    EvenMismatch(Vec<(CallName, Vec<u32>)>),
    /// All members have come to a call, and these have not finished it.
    Inside {
        call: CallName,
        ranks: Vec<u32>,
    },
    Deadlock(Vec<u32>),
    /// The waits end at these ranks, which left no dump.
    NoDumps(Vec<u32>),
    /// These ranks' dumps end before calls that others have finished, so they are of another moment or another run.
    Outdated(Vec<u32>),
    /// The dumps lack the calls that would tell.
    Unknown,
}

/// A call that is the oldest unfinished one of some ranks.
#[derive(Debug, serde::Serialize)]
pub struct Wait {
    pub call: CallName,
    pub waiting: Vec<u32>,
    /// The members that have not come to it.
    pub awaited: Vec<u32>,
    pub stack: Vec<Frame>,
}

/// `job` is that of the dumps. Logs have no states, so in their place they can show only a mismatch.
pub fn judge(job: &Job, logs: Option<&Job>, notes: &mut Vec<Note>) -> Option<(Hang, Vec<Suspect>)> {
    let dumps = Dumps::of(job);
    let open = waits::open_calls(&dumps);
    let mismatches: Vec<_> =
        (0..job.groups.len()).into_par_iter().filter_map(|group| mismatch::first(job, group)).collect();
    let has_stalled = has_stalled(&dumps, logs);
    let is_evident = has_stalled || !mismatches.is_empty();
    let (mut suspects, cause) = match mismatches.is_empty() {
        true => without_mismatch(&dumps, logs, &open, has_stalled, notes)?,
        false => {
            let (mut suspects, mut cause) = (Vec::new(), None);
            for mismatch in mismatches {
                match mismatch {
                    Ok(ranks) => suspects.extend(ranks),
                    Err(even) => cause = cause.or(Some(even)),
                }
            }
            suspects.extend(never_called(&dumps, &open, &suspects));
            (suspects, cause)
        }
    };

    suspects.sort_by_key(|suspect| suspect.rank);
    suspects.dedup_by_key(|suspect| suspect.rank);
    let ranks = Vec::from_iter(suspects.iter().map(|suspect| suspect.rank));
    let is_suspect = |rank: &u32| ranks.binary_search(rank).is_ok();
    let mut waits = Vec::from_iter(open.iter().filter_map(|call| Wait::of(call, is_suspect)));
    waits.sort_by_key(|wait| !wait.awaited.iter().any(is_suspect));
    let waiting = BTreeSet::from_iter(waits.iter().flat_map(|wait| &wait.waiting)).len();
    let all_differ = suspects.iter().all(|suspect| suspect.kind == SuspectKind::Mismatch);
    let cause = match cause {
        Some(cause) if ranks.is_empty() => cause,
        _ if waiting == 0 && all_differ => Cause::Mismatch(ranks),
        _ => Cause::Ranks { ranks, waiting },
    };
    // A circle of waits cannot end.
    let is_certain = is_evident
        || matches!(cause, Cause::Deadlock(_))
        || suspects.iter().any(|suspect| matches!(suspect.evidence, Evidence::OutOfOrder { .. }));
    if !is_certain && dumps.ranks_that_are(Liveness::OftenWaits).next().is_some() {
        notes.push(Note::UsualWaits(cause));
        return None;
    }
    notes.extend((!is_certain).then_some(Note::NoWaitingTimes));
    Some((Hang { cause, is_certain, waits }, suspects))
}

fn has_stalled(dumps: &Dumps, logs: Option<&Job>) -> bool {
    let mut setups =
        logs.iter().flat_map(|logs| &logs.processes).filter_map(|process| process.record.setup.as_ref());
    let is_waiting = |rank: u32| !dumps.is_idle(rank);
    dumps.ranks_that_are(Liveness::Stalled).any(is_waiting)
        || setups.any(|setup| setup.facts.contains(&Fact::TimedOut))
            && dumps.unfinished.iter().any(|calls| !calls.is_empty())
            && dumps.ranks_that_are(Liveness::Moving).next().is_none()
}

/// The suspects, or why there are none. `None` if the job is not stuck.
fn without_mismatch(
    dumps: &Dumps,
    logs: Option<&Job>,
    open: &[OpenCall],
    has_stalled: bool,
    notes: &mut Vec<Note>,
) -> Option<(Vec<Suspect>, Option<Cause>)> {
    if dumps.job.has_call(|_| true) && !dumps.job.has_call(|call| call.state != State::Unknown) {
        notes.push(Note::NoStates);
    }
    let mut suspects = never_finished(dumps, open);
    let behind = BTreeSet::from_iter(suspects.iter().map(|suspect| suspect.rank));
    let is_stuck = |call: &OpenCall| {
        (!call.is_finished_by_some() || !call.ranks(|each| matches!(each, Progress::NotIssued)).is_empty())
            && call.unfinished().iter().any(|rank| !behind.contains(rank))
    };
    if !has_stalled && !open.iter().any(is_stuck) {
        return None;
    }
    suspects.extend(never_started(dumps, open));
    suspects.extend(never_called(dumps, open, &suspects));
    let outdated = dumps.outdated();
    if !has_stalled {
        let are_of_one_moment = outdated.is_empty() && behind.len() * 2 <= dumps.job.processes.len();
        if !are_of_one_moment || is_moving(dumps, &suspects) {
            notes.push(Note::DumpsOfRunningJob);
            return None;
        }
    }
    if !outdated.is_empty() {
        return Some((Vec::new(), Some(Cause::Outdated(outdated))));
    }
    match if suspects.is_empty() { by_elimination(dumps, logs, open) } else { Ok(suspects) } {
        Ok(suspects) => Some((suspects, None)),
        Err(cause) => Some((Vec::new(), Some(cause))),
    }
}

/// Whether most ranks were getting on, or one that seems held up. A rank that fails may write its own dump at once.
fn is_moving(dumps: &Dumps, suspects: &[Suspect]) -> bool {
    let suspects = BTreeSet::from_iter(suspects.iter().map(|suspect| suspect.rank));
    let moving = Vec::from_iter(dumps.ranks_that_are(Liveness::Moving));
    moving.len() * 2 > dumps.job.processes.len()
        || moving.iter().any(|rank| !dumps.is_idle(*rank) && !suspects.contains(rank))
}

/// Ranks whose peers finished a call without them. A GPU that fails leaves these signs while its host goes on.
fn never_finished(dumps: &Dumps, open: &[OpenCall]) -> Vec<Suspect> {
    let mut suspects = Vec::new();
    for open in open.iter().filter(|open| needs_all(open.call.operation) && open.is_finished_by_some()) {
        // A fault in the middle of a call stops some healthy members too, but then nobody finishes the next one.
        let next = open.call.sequence.unwrap_or_default().saturating_add(1);
        let has_finished_next =
            |&(rank, _): &(u32, _)| matches!(dumps.progress(rank, open.group, next), Progress::Finished);
        let next_needs_all = |rank: u32| matches!(dumps.progress(rank, open.group, next), Progress::Unfinished(Some(call)) if needs_all(call.operation));
        let is_next_finished = open.members.iter().any(has_finished_next);
        let is_alone = open.ranks(|progress| !matches!(progress, Progress::Finished)).len() == 1;
        for &(rank, progress) in &open.members {
            if let Progress::Unfinished(Some(call)) = progress
                && (is_alone || (is_next_finished && next_needs_all(rank)))
            {
                let evidence = Evidence::NeverFinished { call: open.name.clone() };
                suspects.push((
                    call.issued_us.unwrap_or_default(),
                    Suspect::new(rank, evidence).with_stack_of(call),
                ));
            }
        }
    }
    // A rank keeps the first evidence against it, which should be its oldest call.
    suspects.sort_by(|one, other| one.0.total_cmp(&other.0));
    suspects.into_iter().map(|(_, suspect)| suspect).collect()
}

/// Ranks whose GPU never reached a call that others run. Only dumps with timing tell that.
fn never_started(dumps: &Dumps, open: &[OpenCall]) -> Vec<Suspect> {
    let mut suspects = Vec::new();
    for open in open {
        if open
            .ranks(|each| matches!(each, Progress::Unfinished(Some(call)) if call.state == State::Started))
            .is_empty()
        {
            continue;
        }
        for &rank in &open.arrived {
            let calls = dumps.job.index_of(rank).map_or(&[][..], |index| &dumps.unfinished[index]);
            if calls.iter().all(|call| call.state == State::Scheduled) && dumps.has_forgotten_nothing(rank) {
                let evidence = Evidence::NeverStarted { call: open.name.clone() };
                suspects.push(Suspect::new(rank, evidence).with_stack_of(calls[0]));
            }
        }
    }
    suspects
}

/// Ranks that have nothing unfinished, and that a rank other than the `known` suspects waits for.
fn never_called(dumps: &Dumps, open: &[OpenCall], known: &[Suspect]) -> Vec<Suspect> {
    let known = BTreeSet::from_iter(known.iter().map(|suspect| suspect.rank));
    let mut open = Vec::from_iter(open);
    // The evidence is the call that lacks the fewest ranks. Later calls also lack those that wait in that one.
    open.sort_by_cached_key(|open| (open.arrived.is_empty(), open.awaited().len()));
    let (mut suspects, mut named) = (Vec::new(), BTreeSet::new());
    for open in open {
        let waiting = Vec::from_iter(open.unfinished().into_iter().filter(|rank| !known.contains(rank)));
        // A member may have finished a call that it has forgotten, but not if most members still wait in it.
        let unknown = open.ranks(|progress| matches!(progress, Progress::Unknown)).len();
        let absent = open.ranks(|progress| match progress {
            Progress::NotIssued => !waiting.is_empty(),
            Progress::Unknown => waiting.len() > unknown && !open.is_finished_by_some(),
            _ => false,
        });
        for rank in absent.into_iter().filter(|&rank| dumps.is_idle(rank) && named.insert(rank)) {
            let process = dumps.job.index_of(rank).map(|index| &dumps.job.processes[index]);
            let last =
                process.and_then(|process| Some(dumps.job.name(process, process.record.calls.last()?)));
            let evidence = Evidence::NeverCalled { call: open.name.clone(), waiting: waiting.clone(), last };
            suspects.push(Suspect::new(rank, evidence).with_stack_of(open.call));
        }
    }
    suspects
}

/// Where the waits end, if no dump gives its own rank away.
fn by_elimination(dumps: &Dumps, logs: Option<&Job>, open: &[OpenCall]) -> Result<Vec<Suspect>, Cause> {
    let current = || open.iter().filter(|open| !open.arrived.is_empty());
    if let Some(open) = current().find(|open| open.members.len() > 1 && open.awaited().is_empty()) {
        return Err(Cause::Inside { call: open.name.clone(), ranks: open.arrived.clone() });
    }
    let has_no_dump = |rank: &u32| dumps.job.index_of(*rank).is_none();
    let absent = BTreeSet::from_iter(current().flat_map(OpenCall::awaited).filter(has_no_dump));
    let deadlocked = waits::deadlocked(open);
    if !deadlocked.is_empty() {
        // Where a dump has forgotten the call that its rank is in, the circle may be none.
        let is_certain =
            absent.is_empty() && deadlocked.iter().all(|&rank| dumps.has_forgotten_nothing(rank));
        return match out_of_order(dumps, open, &deadlocked) {
            Some(suspects) if is_certain => Ok(suspects),
            _ if is_certain => Err(Cause::Deadlock(deadlocked.into_iter().collect())),
            _ => Err(Cause::Unknown),
        };
    }
    // Of several ranks without a dump, one may be waiting for another.
    let is_only_one_absent = dumps.job.processes.len() + 1 == dumps.job.world as usize;
    let absent = Vec::from_iter(absent);
    let for_absent = Vec::from_iter(current().filter(|open| open.awaited() == absent));
    // A rank whose dump was merely lost may wait in one of these calls like the others.
    let never_came =
        |logs: &Job| for_absent.iter().all(|open| logs::end_before(logs, dumps, open, absent[0]));
    match for_absent.iter().max_by_key(|open| open.arrived.len()) {
        Some(open) if is_only_one_absent && absent.len() == 1 && logs.is_some_and(never_came) => {
            let evidence = Evidence::NoDump { call: open.name.clone(), waiting: open.arrived.clone() };
            Ok(vec![Suspect::new(absent[0], evidence).with_stack_of(open.call)])
        }
        _ if absent.is_empty() => Err(Cause::Unknown),
        _ => Err(Cause::NoDumps(absent)),
    }
}

/// The one rank of a deadlock that broke its habit, if all others kept theirs.
fn out_of_order(dumps: &Dumps, open: &[OpenCall], deadlocked: &BTreeSet<u32>) -> Option<Vec<Suspect>> {
    let mut suspects = Vec::new();
    for &rank in deadlocked {
        let (process, own) = (&dumps.job.processes[dumps.job.index_of(rank)?], dumps.oldest(rank)?);
        if !habit::is_usual_lately(process.record, own)? {
            let awaited =
                open.iter().find(|open| !open.arrived.is_empty() && open.awaited().contains(&rank))?;
            let evidence =
                Evidence::OutOfOrder { own: dumps.job.name(process, own), awaited: awaited.name.clone() };
            suspects.push(Suspect::new(rank, evidence).with_stack_of(own));
        }
    }
    (suspects.len() == 1).then_some(suspects)
}

impl Wait {
    fn of(open: &OpenCall, is_suspect: impl Fn(&u32) -> bool) -> Option<Self> {
        let (suspects, mut waiting): (Vec<u32>, Vec<u32>) =
            open.arrived.iter().partition(|rank| is_suspect(rank));
        waiting.retain(|rank| open.issuer.is_none_or(|issuer| issuer == *rank));
        let own = |(rank, progress): &(u32, Progress<'_>)| match progress {
            Progress::Unfinished(Some(call)) if waiting.first() == Some(rank) => Some((*call).clone()),
            _ => None,
        };
        // A suspect may have made another call.
        let call = open.members.iter().find_map(own)?;
        let name =
            CallName { operation: call.operation, dtype: call.dtype, bytes: call.bytes, ..open.name.clone() };
        let awaited = BTreeSet::from_iter(open.awaited().into_iter().chain(suspects)).into_iter().collect();
        Some(Self { call: name, waiting, awaited, stack: call.stack.as_deref().cloned().unwrap_or_default() })
    }
}
