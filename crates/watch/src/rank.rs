//! One rank's latest calls, its totals, and whether it is getting on.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use collbench_job::BULK_BYTES;
use collbench_profiler::watch::{self as plugin, Member, Progress, Steps};
use collbench_records::{Call, Counters, Group, Record, Source, State};

use crate::kinds::{Kind, Kinds, Tally};

/// The calls that are judged and written. They span a few steps of a large model.
pub const KEPT_CALLS: usize = 16_384;
/// An abort ends a stuck call too, and takes its communicator away within this time.
const ABORT_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Rank {
    device: Option<u32>,
    /// Its position in the first of its largest communicators, and that one's size.
    pub place: (u32, u32),
    /// By the members' numbers.
    pub communicators: BTreeMap<usize, Communicator>,
    calls: VecDeque<Kept>,
    /// The numbers of its calls that are issued, and of those among them whose kernels run.
    unfinished: BTreeSet<usize>,
    running: BTreeSet<usize>,
    /// For how long a kernel has been running with no call ending.
    pub running_for: Duration,
    /// Since any news of a call.
    pub quiet_for: Duration,
    /// Its calls when it passed the threshold. They outlast an abort, so that the hang can be named afterwards.
    pub stall: Option<Record>,
    /// For how long the stall has seemed over. `None` while it is not.
    free_for: Option<Duration>,
    pub gpu_us: f64,
    pub waiting_us: f64,
    /// Receives and sends.
    pub steps: [Steps; 2],
    /// Rises with any change to its record.
    pub version: u64,
}

#[derive(Default)]
pub struct Communicator {
    pub member: Member,
    pub has_left: bool,
    /// The number of the last call, in the process.
    pub last_call: usize,
    /// The sequence numbers of collectives.
    issued: u64,
    pub begun: u64,
    pub ended: u64,
    /// Of the large collectives in which all members do the same.
    pub bulk_bytes: u64,
    pub tallies: BTreeMap<Kind, Tally>,
}

/// A batch of sends and receives has several, with one number.
struct Kept {
    number: usize,
    member: usize,
    call: Call,
}

impl Communicator {
    pub fn name(&self) -> String {
        format!("{:#x}", self.member.hash)
    }

    fn advance(&mut self, collective: &plugin::Call) {
        let raise = |counter: &mut u64, has_reached: bool| {
            *counter = (*counter).max(if has_reached { collective.sequence } else { 0 });
        };
        raise(&mut self.issued, true);
        raise(&mut self.begun, matches!(collective.progress, Progress::Running | Progress::Ended));
        raise(&mut self.ended, collective.progress == Progress::Ended);
    }
}

impl Rank {
    pub fn new(member: Member) -> Self {
        let mut rank = Self { device: member.device, ..Self::default() };
        rank.join(member);
        rank
    }

    /// Whether a member of its process may be this rank.
    pub fn can_be(&self, member: &Member) -> bool {
        let is_peer = |own: &Communicator| own.member.hash == member.hash && !own.has_left;
        self.device == member.device && !self.communicators.values().any(is_peer)
    }

    pub fn join(&mut self, member: Member) {
        if member.ranks > self.place.1 {
            self.place = (member.position, member.ranks);
        }
        // A job may make and drop communicators without end.
        let first_kept = self.calls.front().map_or(0, |kept| kept.number);
        self.communicators.retain(|_, own| !own.has_left || own.last_call >= first_kept);
        self.communicators.insert(member.number, Communicator { member, ..Communicator::default() });
        self.version += 1;
    }

    pub fn leave(&mut self, member: usize) {
        if let Some(communicator) = self.communicators.get_mut(&member) {
            communicator.has_left = true;
            self.free_for = None;
        }
    }

    pub fn hear_steps(&mut self, steps: &Steps) {
        if self.communicators.contains_key(&steps.member) {
            self.steps[usize::from(steps.is_send)].add(steps);
        }
    }

    /// It ignores the calls of its process's other ranks.
    pub fn hear_call(&mut self, heard: &plugin::Call, is_new: bool, kinds: &mut Kinds) {
        let Some(communicator) = self.communicators.get_mut(&heard.member) else { return };
        communicator.last_call = communicator.last_call.max(heard.number);
        let duration_us = heard.duration_ns.map(|ns| ns as f64 / 1e3);
        let mut transfer_us: f64 = 0.0;
        for part in &heard.parts {
            let like = kinds.of(&communicator.member, heard, part);
            communicator.tallies.entry(like.kind.clone()).or_default().add(
                like,
                heard.number,
                is_new,
                duration_us,
            );
            transfer_us = transfer_us.max(duration_us.map_or(0.0, |us| like.fastest_with(us)));
            if !like.operation.is_send_or_recv() {
                communicator.advance(heard);
                let is_shared_work = like.operation.collective().is_some_and(|it| !it.has_root());
                let bytes = like.bytes.filter(|bytes| is_new && is_shared_work && *bytes >= BULK_BYTES);
                communicator.bulk_bytes = communicator.bulk_bytes.saturating_add(bytes.unwrap_or(0));
            }
            if is_new {
                let call = Call {
                    operation: like.operation,
                    dtype: like.dtype,
                    bytes: like.bytes,
                    sequence: Some(heard.sequence),
                    issued_us: Some((heard.issued_ns / 1000) as f64),
                    ..Call::default()
                };
                self.calls.push_back(Kept { number: heard.number, member: heard.member, call });
            }
        }
        self.calls.drain(..self.calls.len().saturating_sub(KEPT_CALLS));
        self.gpu_us += duration_us.unwrap_or(0.0);
        self.waiting_us += duration_us.map_or(0.0, |us| us - transfer_us);
        self.quiet_for = Duration::ZERO;
        if heard.progress == Progress::Ended {
            self.running_for = Duration::ZERO;
            self.free_for = self.free_for.or(self.stall.as_ref().map(|_| Duration::ZERO));
        }
        self.set_state(heard.number, heard.progress, duration_us);
    }

    fn set_state(&mut self, number: usize, progress: Progress, duration_us: Option<f64>) {
        let state = match progress {
            Progress::Unreported => State::Unknown,
            Progress::Issued => State::Scheduled,
            Progress::Running => State::Started,
            Progress::Ended => State::Completed,
        };
        for (set, is_in) in
            [(&mut self.unfinished, state.is_unfinished()), (&mut self.running, state == State::Started)]
        {
            _ = if is_in { set.insert(number) } else { set.remove(&number) };
        }
        let first = self.calls.partition_point(|kept| kept.number < number);
        for kept in self.calls.range_mut(first..).take_while(|kept| kept.number == number) {
            (kept.call.state, kept.call.duration_us) = (state, duration_us);
        }
        self.version += 1;
    }

    /// Lets time pass on its process's clock. Nothing more will be heard of the calls before `oldest`.
    pub fn pass(&mut self, elapsed: Duration, oldest: usize) {
        while let Some(&number) = self.unfinished.first().filter(|number| **number < oldest) {
            self.set_state(number, Progress::Unreported, None);
        }
        self.running_for = if self.running.is_empty() { Duration::ZERO } else { self.running_for + elapsed };
        self.quiet_for += elapsed;
        self.free_for = self.free_for.map(|time| time + elapsed);
        if self.free_for >= Some(ABORT_TIME) {
            self.end_stall();
        }
    }

    pub fn note_stall(&mut self, hang_after: Duration) {
        if self.running_for >= hang_after && (self.stall.is_none() || self.free_for.is_some()) {
            (self.stall, self.free_for) = (Some(self.record()), None);
            self.version += 1;
        }
    }

    /// Takes the end of the stuck call for a true one, if it has ended.
    pub fn end_stall(&mut self) {
        if self.stall.is_some() && (self.free_for.is_some() || self.running.is_empty()) {
            (self.stall, self.free_for) = (None, None);
            self.version += 1;
        }
    }

    /// The calls whose kernels run.
    pub fn running_calls(&self) -> impl Iterator<Item = (&Communicator, &Call)> {
        let first = self.running.first().copied().unwrap_or(usize::MAX);
        let calls = self.calls.range(self.calls.partition_point(|kept| kept.number < first)..);
        let running = calls.filter(|kept| kept.call.state == State::Started);
        running.filter_map(|kept| Some((self.communicators.get(&kept.member)?, &kept.call)))
    }

    /// Its groups and calls.
    pub fn record(&self) -> Record {
        let group = |own: &Communicator| Group {
            name: own.name(),
            description: Some(own.member.name.clone()).filter(|name| !name.is_empty()),
            size: own.member.ranks,
            position: Some(own.member.position),
            nodes: Some(own.member.nodes),
            counters: Some(Counters { issued: own.issued, completed: own.ended }),
            ..Group::default()
        };
        let members = Vec::from_iter(self.communicators.keys().copied());
        let call = |kept: &Kept| {
            Some(Call { group: Some(members.binary_search(&kept.member).ok()? as u32), ..kept.call.clone() })
        };
        Record {
            groups: self.communicators.values().map(group).collect(),
            calls: self.calls.iter().filter_map(call).collect(),
            ..Record::new(Source::Watch, "")
        }
    }
}
