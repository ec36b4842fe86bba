//! What a row says of a cell that did not run, was wrong or failed.

use std::time::Duration;

use collbench_core::{Error, Result};
use collbench_run::{Location, Measured, Overlap, Row, Status, Used};

use crate::sweep::plan::{CandidateGroup, Plan, PlannedCell};
use crate::sweep::runner::{Reply, Tally};
use crate::sweep::workload::FINDINGS;

/// A time-out's note quotes this many ranks.
const QUOTED_RANKS: usize = 8;

/// A cell before it runs. `objection` is a reason to skip it that the plan does not know.
pub fn blank(
    plan: &Plan,
    group: &CandidateGroup,
    planned: &PlannedCell,
    objection: Option<String>,
) -> Measured {
    let skip = planned.skip.clone().or(objection);
    let row = Row {
        cell: planned.cell.clone(),
        location: if plan.request.is_split() { group.subcomm.location.clone() } else { Location::default() },
        shared_gpu: plan.shared_gpu,
        virtual_nodes: plan.virtual_nodes,
        used: Used::default(),
        status: if skip.is_some() { Status::Skipped } else { Status::Ok },
        note: skip.unwrap_or_default(),
        timing: None,
        spare_cores: None,
        wrong: None,
        trace_id: None,
        overlap: plan.gemm().map(|shape| Overlap { shape, times: None }),
    };
    Measured { row, traces: Vec::new(), tracing_cost: None }
}

/// The rows of candidates that `error` has kept from running.
pub fn abandoned(plan: &Plan, group: &CandidateGroup, error: &Error) -> Vec<Measured> {
    let mut rows = Vec::from_iter(group.candidates.iter().map(|planned| blank(plan, group, planned, None)));
    rows.iter_mut().filter(|each| each.row.status == Status::Ok).for_each(|each| end(each, error));
    rows
}

/// A rank's reply. A failure says whether the rank was the first of its process to abort.
pub type Outcome = Result<Reply, (bool, Error)>;

/// All ranks' replies as one: the slowest time, the most channels and threads, the mean of the busy cores and the sum of
/// each tally. Otherwise the error that best explains why there is none.
pub fn combine(outcomes: Vec<Outcome>, timeout: Duration) -> Result<Reply> {
    cause(&outcomes, timeout).map_or(Ok(()), Err)?;
    let busy_cores: Option<f64> = outcomes.iter().flatten().map(|reply| reply.busy_cores).sum();
    let mut all = Reply { busy_cores: busy_cores.map(|sum| sum / outcomes.len() as f64), ..Reply::default() };
    for (rank, reply) in outcomes.into_iter().flatten().enumerate() {
        all.elapsed = all.elapsed.max(reply.elapsed);
        all.overlap_run = all.overlap_run.join(reply.overlap_run);
        for (sum, own) in all.tallies.iter_mut().zip(reply.tallies).filter(|(_, own)| own.count > 0) {
            sum.count += own.count;
            let place = own.first.map_or(String::new(), |it| format!(" at {it}"));
            sum.first.get_or_insert_with(|| format!("rank {rank}{place}"));
        }
        let Used { channels, threads, .. } = reply.report.used;
        if rank == 0 {
            all.report = reply.report;
        }
        let used = &mut all.report.used;
        (used.channels, used.threads) = (used.channels.max(channels), used.threads.max(threads));
    }
    Ok(all)
}

/// The error of the rank that aborted the others. If all were stuck, it says who waited for whom.
fn cause(outcomes: &[Outcome], timeout: Duration) -> Option<Error> {
    let failures = || outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    let is_stuck = |error: &Error| matches!(error, Error::Timeout(_));
    // Each process has its first. Those that timed out may only have waited for one that failed.
    let firsts = failures().filter(|(is_first, _)| *is_first).map(|(_, error)| error);
    if let Some(cause) = firsts.min_by_key(|error| is_stuck(error)) {
        return Some(cause.clone());
    }
    let errors = || failures().map(|(_, error)| error);
    let mut waits: Vec<String> = errors().filter(|error| is_stuck(error)).map(Error::to_string).collect();
    if waits.is_empty() {
        return errors().min_by_key(|error| matches!(error, Error::Unsupported(_))).cloned();
    }
    if waits.len() > QUOTED_RANKS {
        let more = waits.drain(QUOTED_RANKS..).count();
        waits.push(format!("{more} more ranks waited"));
    }
    let idle = outcomes
        .iter()
        .enumerate()
        .filter(|(_, each)| !each.as_ref().is_err_and(|(_, error)| is_stuck(error)));
    waits.extend(idle.take(QUOTED_RANKS).map(|(rank, _)| format!("rank {rank} waited for nobody")));
    Some(Error::Timeout(format!(
        "no progress for {}: {}",
        humantime::format_duration(timeout),
        waits.join("; ")
    )))
}

/// Whether all ranks' buffers were as expected. If not, the row becomes `wrong`.
pub fn judge(all: &Reply, when: &str, row: &mut Row) -> bool {
    let finding = |(tally, what): (&Tally, &str)| {
        Some(format!("{} {what}{when}, first on {}", tally.count, tally.first.as_ref()?))
    };
    let findings = Vec::from_iter(all.tallies.iter().zip(FINDINGS).filter_map(finding));
    row.wrong = Some(all.tallies.iter().map(|tally| tally.count).sum());
    if !findings.is_empty() {
        (row.status, row.timing, row.note) = (Status::Wrong, None, prefixed(findings.join("; "), &row.note));
    }
    findings.is_empty()
}

/// Says with which of its rivals a row was sampled, if they did not all fit at once.
pub fn note_part(part: u32, row: &mut Row) {
    if row.status == Status::Ok {
        let note = format!("sampled in part {part} of this size, since NCCL's communicators did not all fit");
        row.note = prefixed(note, &row.note);
    }
}

/// Says so if the GPU's clock is too coarse for a cell's traced steps, as Ampere's is at small sizes.
pub fn note_coarse_clock(Measured { row, traces, .. }: &mut Measured) {
    let Some(trace) = traces.first() else { return };
    let tick_ns = trace.corrections.iter().filter_map(|correction| correction.tick_ns).max();
    if let Some(tick_ns) = tick_ns.filter(|&tick_ns| trace.is_blurred_by(tick_ns)) {
        row.note = prefixed(
            format!("many traced phases are within the GPU clock's tick of {tick_ns} ns"),
            &row.note,
        );
    }
}

/// Ends a cell with an error.
pub fn end(measured: &mut Measured, error: &Error) {
    let row = &mut measured.row;
    row.status = match error {
        Error::Unsupported(_) => Status::Skipped,
        Error::Timeout(_) => Status::Timeout,
        _ => Status::Failed,
    };
    if row.status == Status::Skipped {
        row.used = Used::default();
    }
    (row.timing, row.note) = (None, prefixed(error.to_string(), &row.note));
    row.overlap.iter_mut().for_each(|overlap| overlap.times = None);
    measured.traces.clear();
}

pub fn prefixed(first: String, note: &str) -> String {
    if note.is_empty() { first } else { format!("{first}; {note}") }
}

#[cfg(test)]
mod tests {
    use collbench_core::event::{Clock, Correction, Offset};
    use collbench_run::samples::{measured, ring_trace};

    use super::*;

    #[test]
    fn a_row_notes_a_clock_that_is_coarser_than_its_steps() {
        let note = |tick_ns| {
            let mut trace = ring_trace(4, 1, 5);
            trace.corrections.push(Correction {
                rank: 0,
                clock: Clock::Gpu,
                offset: Offset::default(),
                drift: None,
                tick_ns,
            });
            let mut measured = measured(0, vec![trace]);
            note_coarse_clock(&mut measured);
            measured.row.note
        };
        assert_eq!([note(None), note(Some(32))], ["", ""]);
        assert_eq!(note(Some(1024)), "many traced phases are within the GPU clock's tick of 1024 ns");
    }
}
