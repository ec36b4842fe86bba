//! Finds the traces that an earlier run of the same job left. Their calls are the same, so only times can tell.

use collbench_core::collective::Collective::{AllGather, AllReduce, ReduceScatter};
use foldhash::HashMap;

use crate::{Operation, Problem, Record, Source, Span};

/// By how much a trace's times of kernels may be off, and how fast two hosts' clocks may drift apart.
const ERROR_US: f64 = 20.0;
const DRIFT: f64 = 1e-4;

/// Leaves out each trace that ended before its own rank made the job's first call. One process has one clock.
pub fn drop_traces_before_dumps(records: &mut Vec<Record>, problems: &mut Vec<Problem>) {
    let dumps = records.iter().filter(|record| record.source == Source::FlightRecorder);
    let starts = HashMap::from_iter(dumps.filter_map(|dump| {
        let first = dump.calls.first().filter(|_| dump.has_first_call)?;
        Some((dump.rank, (first.issued_us?, dump.path.clone())))
    }));
    records.retain(|record| {
        let times = extent(record).filter(|_| record.epoch_us > 0.0).zip(starts.get(&record.rank));
        let Some((_, (_, dump))) = times.filter(|(trace, (start_us, _))| trace.end_us < *start_us) else {
            return true;
        };
        let message = format!("it is left out, since it ended before the job of {} began", dump.display());
        problems.push(Problem::new(&record.path, message));
        false
    });
}

/// Two traces that share a group, and were not recorded at the same time. Their clocks must say so, and unless these are
/// of one host, so must their calls.
pub fn traces_of_two_runs(records: &[Record]) -> Option<[&Record; 2]> {
    let mut firsts = HashMap::default();
    for (record, own) in records.iter().filter_map(|record| Some((record, extent(record)?))) {
        for group in &record.groups {
            let (first, theirs) =
                *firsts.entry((&group.name, group.members.first())).or_insert((record, own));
            let are_apart = own.end_us < theirs.start_us || theirs.end_us < own.start_us;
            if are_apart && cannot_have_met(first, record) {
                return Some([first, record]);
            }
        }
    }
    None
}

/// From a trace's first kernel of NCCL to its last, by its host's clock.
fn extent(record: &Record) -> Option<Span> {
    let spans = || record.calls.iter().filter_map(|call| Some(call.kernel.as_ref()?.span));
    Some(Span {
        start_us: record.epoch_us + spans().map(|span| span.start_us).reduce(f64::min)?,
        end_us: record.epoch_us + spans().map(|span| span.end_us).reduce(f64::max)?,
    })
}

/// No member ends a collective before all have begun it. So in one run, some offset between two clocks makes each
/// collective's two kernels overlap. On one host that offset is 0, which the caller has ruled out.
fn cannot_have_met(one: &Record, other: &Record) -> bool {
    let theirs = collectives(other);
    let both = collectives(one).into_iter().filter_map(|(key, own)| Some((own, *theirs.get(&key)?)));
    let offsets = Vec::from_iter(
        both.map(|(own, theirs)| (theirs.start_us - own.end_us, theirs.end_us - own.start_us)),
    );
    let least_us = offsets.iter().map(|offset| offset.0).fold(f64::NEG_INFINITY, f64::max);
    let most_us = offsets.iter().map(|offset| offset.1).fold(f64::INFINITY, f64::min);
    let error_us = ERROR_US + DRIFT * extent(one).map_or(0.0, Span::duration_us);
    let share_host = one.host.is_some() && one.host == other.host;
    !offsets.is_empty() && (share_host || least_us > most_us + error_us)
}

/// The kernels that need every member, by their group and their number in it.
fn collectives(record: &Record) -> HashMap<(&str, Option<u32>, u64), Span> {
    let needing_all = (record.calls.iter()).filter(|call| {
        matches!(call.operation, Operation::Collective(AllReduce | AllGather | ReduceScatter))
    });
    HashMap::from_iter(needing_all.filter_map(|call| {
        let group = record.group_of(call)?;
        Some(((&*group.name, group.members.first().copied(), call.sequence?), call.kernel.as_ref()?.span))
    }))
}
