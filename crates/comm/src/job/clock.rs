//! How far each process's clock is from process 0's.
//!
//! An answer is written after its question is sent and before it comes back. That bounds the offset on both sides,
//! however unequal the two ways are.

use std::collections::BTreeMap;

use collbench_core::event::{Offset, now_ns};
use collbench_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::Job;
use super::message::Up;

const QUESTIONS: usize = 12;

/// A number that lies between these two.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Interval(i64, i64);

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Reading {
    offset_ns: Interval,
    /// The process's clock minus its machine's monotonic one, which never changes.
    base_ns: Interval,
}

impl Job {
    /// What to add to each rank's times to get process 0's, on rank 0, and nothing on the others. A lost rank has
    /// `None`. All ranks must call this.
    pub fn clock_offsets(&self) -> Result<Vec<Option<Offset>>> {
        let own = self.member(self.rank).process;
        let asks = self.members().position(|member| member.process == own) == Some(self.rank as usize);
        let readings = self.gather_each(&asks.then(|| self.read_clock()).transpose()?)?;
        let of_process = |(member, reading): (&super::Member, Result<Option<Reading>>)| {
            Some((member.process, (member.clock, reading.ok()??)))
        };
        let offsets = pool(&self.members().zip(readings).filter_map(of_process).collect());
        Ok(self
            .members()
            .filter(|_| self.rank == 0)
            .map(|member| offsets.get(&member.process).copied())
            .collect())
    }

    fn read_clock(&self) -> Result<Reading> {
        let session = &self.process.session;
        let base_ns = Interval::tightest(|| {
            let (before, own, after) = (monotonic_ns(), now_ns() as i64, monotonic_ns());
            Ok(Interval(own - after, own - before))
        })?;
        if session.process == 0 {
            return Ok(Reading { offset_ns: Interval(0, 0), base_ns });
        }
        let answers = session.expect_time();
        let offset_ns = Interval::tightest(|| {
            let sent = now_ns() as i64;
            session.send(Up::Time);
            // Either the answer comes, or the coordinator's silence ends the job.
            let ended = |_| self.failure().unwrap_or(Error::Failed("the job has ended".into()));
            let [theirs, received] = answers.recv().map_err(ended)?.map(|time| time as i64);
            Ok(Interval(theirs.wrapping_sub(received), theirs.wrapping_sub(sent)))
        })?;
        Ok(Reading { offset_ns, base_ns })
    }
}

/// Each process's offset, from its clock's number and its reading. Processes that read one clock pool their
/// readings, so that they agree with each other far better than with process 0.
fn pool(readings: &BTreeMap<u32, (u32, Reading)>) -> BTreeMap<u32, Offset> {
    let mut clocks: BTreeMap<u32, Interval> = BTreeMap::new();
    for &(clock, Reading { offset_ns, base_ns }) in readings.values() {
        let monotonic = Interval(offset_ns.0.wrapping_add(base_ns.0), offset_ns.1.wrapping_add(base_ns.1));
        clocks.entry(clock).and_modify(|known| *known = known.and(monotonic)).or_insert(monotonic);
    }
    let offset = |(&process, &(clock, Reading { offset_ns, base_ns })): (&u32, &(u32, Reading))| {
        let Interval(low, high) = clocks[&clock];
        // Readings that contradict each other were not of one clock after all.
        let pooled = Interval(low.wrapping_sub(base_ns.1), high.wrapping_sub(base_ns.0));
        (process, if low <= high { pooled.and(offset_ns) } else { offset_ns }.middle())
    };
    readings.iter().map(offset).collect()
}

impl Interval {
    fn tightest(mut measure: impl FnMut() -> Result<Self>) -> Result<Self> {
        let first = measure()?;
        // If the clock drifts by more than the bounds' width meanwhile, the later ones hold.
        let narrow =
            |known: Self, new: Self| Some(known.and(new)).filter(|both| both.0 <= both.1).unwrap_or(new);
        (1..QUESTIONS).try_fold(first, |known, _| Ok(narrow(known, measure()?)))
    }

    fn and(self, other: Self) -> Self {
        Self(self.0.max(other.0), self.1.min(other.1))
    }

    fn middle(self) -> Offset {
        Offset { ns: self.0.midpoint(self.1), error_ns: self.1.abs_diff(self.0).div_ceil(2) }
    }
}

fn monotonic_ns() -> i64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a whole `timespec`, and this clock always exists.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each process is its clock's number, its bounds and its base.
    fn pooled(processes: &[(u32, i64, i64, i64)]) -> Vec<(i64, u64)> {
        let reading = |&(clock, low, high, base): &(u32, i64, i64, i64)| {
            (clock, Reading { offset_ns: Interval(low, high), base_ns: Interval(base, base) })
        };
        let offsets = pool(&(0..).zip(processes.iter().map(reading)).collect());
        offsets.values().map(|offset| (offset.ns, offset.error_ns)).collect()
    }

    #[test]
    fn processes_of_one_clock_pool_their_readings() {
        let processes = [(0, 0, 0, 500), (0, -130, -60, 600), (1, 1000, 1100, 0), (1, 1060, 1200, 20)];
        assert_eq!(pooled(&processes), [(0, 0), (-100, 0), (1090, 10), (1070, 10)]);
    }

    #[test]
    fn contradicting_readings_stand_alone() {
        assert_eq!(pooled(&[(0, 0, 0, 0), (0, 990, 1010, 0)]), [(0, 0), (1000, 10)]);
    }
}
