//! Whether a rank was getting on when it wrote its dump, by its own clock.
//!
//! A dump has no time of writing. But PyTorch's watchdog retires a call soon after it ends, and writing a dump stamps
//! the calls that have started or ended and are not yet retired. Those stamps are thus the time of writing. Without any,
//! the file's own time can show that it was written soon or just at the time-out. Any other time may be that of a copy.

use std::path::Path;
use std::time::UNIX_EPOCH;

use super::Entry;
use crate::Liveness;

/// A start and an end that were noticed this close together were noticed in one look.
const ONE_LOOK_NS: i64 = 20_000;
/// A rank has stalled if nothing ends for this long, and for this many times its longest earlier pause.
const SHORTEST_STALL_NS: i64 = 1_000_000_000;
const PAUSES_IN_A_STALL: i64 = 3;
/// A job's first calls wait for communicators and compilers, so they do not set its pace.
const WARM_UP_CALLS: u64 = 100;
/// PyTorch writes its dumps within this long of a time-out.
const DUMPING_NS: i64 = 15_000_000_000;
/// The watchdog looks every 100 ms. A call that it took longer to retire was seen waiting, as a stuck one is.
const SEEN_WAITING_NS: i64 = 120_000_000;
/// So many such waits are a habit of the job.
const USUAL_WAITS: usize = 2;

pub fn of(path: &Path, entries: &[Entry]) -> Liveness {
    // Only the last entry of a batch has a state.
    let batches = entries.chunk_by(|one, next| next.shares_number_with(one));
    let calls = Vec::from_iter(batches.filter_map(<[Entry]>::last));
    let first_unfinished = calls.iter().position(|call| call.state().is_unfinished());
    // The watchdog retires an unfinished call only at its time-out.
    if calls.iter().any(|call| call.retired && call.state().is_unfinished()) {
        return Liveness::Stalled;
    }
    let Some(current) = first_unfinished.or(calls.len().checked_sub(1)) else { return Liveness::Unknown };
    let Some(issued_ns) = calls[current].issued_ns() else { return Liveness::Unknown };

    let last_retired_ns = calls.iter().filter_map(|call| call.retired_ns()).max();
    let progress_ns = last_retired_ns.unwrap_or(0).max(issued_ns);
    let times = calls.iter().flat_map(|call| [call.issued_ns(), call.started_ns(), call.completed_ns()]);
    let latest_ns = times.flatten().fold(issued_ns, i64::max);
    // A back end whose watchdog looked for starts would stamp them long before the dump.
    let notices_starts_late = calls.iter().any(|call| {
        call.retired_ns()
            .zip(call.started_ns())
            .is_some_and(|(end_ns, start_ns)| end_ns - start_ns < ONE_LOOK_NS)
    });
    let is_stamped = calls.iter().any(|call| {
        !call.retired
            && (call.completed_ns().is_some() || (notices_starts_late && call.started_ns().is_some()))
    });

    let timeout_ns = known(calls[current].timeout_ms).map_or(i64::MAX, |ms| ms.saturating_mul(1_000_000));
    let stall_ns =
        longest_pause_ns(&calls[..=current]).saturating_mul(PAUSES_IN_A_STALL).max(SHORTEST_STALL_NS);
    let is_overdue = latest_ns - progress_ns > stall_ns || latest_ns - issued_ns >= timeout_ns;
    let is_recent =
        |file_ns: i64| (file_ns - progress_ns).abs() <= stall_ns && file_ns - issued_ns < timeout_ns;
    let is_at_time_out =
        |file_ns: i64| (0..DUMPING_NS).contains(&(file_ns - issued_ns).saturating_sub(timeout_ns));
    let (is_waiting, file_ns) = (first_unfinished.is_some(), modified_ns(path));
    match is_overdue {
        true if is_waiting => Liveness::Stalled,
        false if is_stamped || (last_retired_ns.is_some() && file_ns.is_some_and(is_recent)) => {
            Liveness::Moving
        }
        false if is_waiting && file_ns.is_some_and(is_at_time_out) => Liveness::Stalled,
        false if is_waiting && waits_like(calls[current], &calls[..current]) >= USUAL_WAITS => {
            Liveness::OftenWaits
        }
        _ => Liveness::Unknown,
    }
}

/// How often a call like this one was seen waiting, with nothing before it unfinished.
fn waits_like(call: &Entry, earlier: &[&Entry]) -> usize {
    let is_alike = |other: &Entry| {
        (&other.profiling_name, &other.input_sizes, other.pg_id)
            == (&call.profiling_name, &call.input_sizes, call.pg_id)
    };
    let wait_ns =
        |pair: &&[&Entry]| Some(pair[1].retired_ns()? - pair[0].retired_ns().max(pair[1].issued_ns())?);
    earlier.windows(2).filter(|pair| is_alike(pair[1]) && wait_ns(pair) > Some(SEEN_WAITING_NS)).count()
}

fn modified_ns(path: &Path) -> Option<i64> {
    path.metadata().ok()?.modified().ok()?.duration_since(UNIX_EPOCH).ok()?.as_nanos().try_into().ok()
}

/// The longest that a call took to be retired, or to be followed by the next.
fn longest_pause_ns(calls: &[&Entry]) -> i64 {
    let warm_up = calls[..calls.len() / 2].partition_point(|call| call.record_id < WARM_UP_CALLS);
    let pause_ns =
        |pair: &[&Entry]| Some(pair[0].retired_ns().max(pair[1].issued_ns())? - pair[0].issued_ns()?);
    calls[warm_up..].windows(2).filter_map(pause_ns).max().unwrap_or(0)
}

/// JSON has 0 for an unknown time.
fn known(time: Option<i64>) -> Option<i64> {
    time.filter(|time| *time > 0)
}

impl Entry<'_> {
    pub(super) fn issued_ns(&self) -> Option<i64> {
        known(self.time_created_ns)
    }

    fn started_ns(&self) -> Option<i64> {
        known(self.time_discovered_started_ns)
    }

    fn completed_ns(&self) -> Option<i64> {
        known(self.time_discovered_completed_ns)
    }

    fn retired_ns(&self) -> Option<i64> {
        self.completed_ns().filter(|_| self.retired)
    }
}
