//! The calls of a process that have not ended, or that the watcher has not heard the last of.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Call, Heartbeat, Member, Message, Part, Progress, Steps};
use crate::abi::Choice;
use crate::{Communicator, StepTimes};

/// Beyond this many, the oldest is lost. The newest are those that tell who is stuck.
const MOST_CALLS: usize = 16_384;
/// Steps stay open only after an abort.
const MOST_OPEN_STEPS: usize = 16_384;

pub struct Queue {
    members: BTreeMap<usize, MemberState>,
    last_member: usize,
    /// Their numbers rise.
    entries: VecDeque<Entry>,
    last_call: usize,
    /// The launches to which NCCL is still adding. Their calls are not yet told.
    open_launches: Vec<Launch>,
    /// With their members.
    open_steps: BTreeMap<usize, (usize, StepTimes)>,
    last_step: usize,
    /// Copies of NCCL's few names, which outlive the library.
    names: Vec<&'static str>,
}

struct Launch {
    member: usize,
    issued_ns: u64,
    first_call: usize,
    /// The number of its sends and receives.
    batch: Option<usize>,
}

#[derive(Default)]
struct MemberState {
    member: Member,
    is_told: bool,
    has_left: bool,
    collectives: u64,
    batches: u64,
    /// The number of the last call that was found ended in an earlier round.
    last_ended: usize,
    /// Receives and sends.
    steps: [Steps; 2],
}

#[derive(Default)]
struct Entry {
    call: Call<'static>,
    told: Option<Progress>,
    started_kernels: u32,
    ended_kernels: u32,
    /// The ended kernels of the last round.
    ended_before: u32,
    /// From the first kernel's start to the last one's end, on the GPU's clock.
    span_ns: Option<(u64, u64)>,
}

impl Queue {
    pub const fn new() -> Self {
        Self {
            members: BTreeMap::new(),
            last_member: 0,
            entries: VecDeque::new(),
            last_call: 0,
            open_launches: Vec::new(),
            open_steps: BTreeMap::new(),
            last_step: 0,
            names: Vec::new(),
        }
    }

    pub fn calls(&self) -> usize {
        self.last_call
    }

    pub fn join(&mut self, communicator: Communicator, device: Option<u32>) -> usize {
        self.last_member += 1;
        let Communicator { name, hash, nodes, ranks, rank: position } = communicator;
        let (number, name) = (self.last_member, name.replace(char::is_control, " "));
        let member = Member { number, hash, position, ranks, nodes, device, name };
        self.members.insert(number, MemberState { member, ..MemberState::default() });
        number
    }

    /// Whether it was the last.
    pub fn leave(&mut self, member: usize) -> bool {
        // NCCL does not close a launch that fails.
        self.open_launches.retain(|open| open.member != member);
        self.members.get_mut(&member).map(|state| state.has_left = true).is_some()
            && self.members.values().all(|state| state.has_left)
    }

    pub fn add_collective(
        &mut self,
        member: usize,
        issued_ns: u64,
        function: &str,
        dtype: &str,
        count: u64,
        choice: Choice<&str>,
    ) -> Option<usize> {
        let state = self.members.get_mut(&member)?;
        state.collectives += 1;
        let call = Call {
            member,
            sequence: state.collectives,
            progress: if choice.channels > 0 { Progress::Issued } else { Progress::Unreported },
            issued_ns,
            algorithm: self.name(choice.algorithm),
            protocol: self.name(choice.protocol),
            channels: choice.channels,
            parts: vec![Part { function: self.name(function), dtype: self.name(dtype), count, peer: None }],
            ..Call::default()
        };
        Some(self.add(call))
    }

    pub fn add_to_batch(
        &mut self,
        member: usize,
        issued_ns: u64,
        is_send: bool,
        dtype: &str,
        count: u64,
        peer: u32,
    ) -> Option<usize> {
        self.members.get(&member)?;
        let open = self.launch(member, issued_ns).batch;
        let number = open.unwrap_or_else(|| self.add(Call { member, issued_ns, ..Call::default() }));
        self.launch(member, issued_ns).batch = Some(number);
        let (function, dtype) = (if is_send { SEND } else { RECEIVE }, self.name(dtype));
        entry(&mut self.entries, number)?.call.parts.push(Part { function, dtype, count, peer: Some(peer) });
        Some(number)
    }

    /// The first use opens it.
    fn launch(&mut self, member: usize, issued_ns: u64) -> &mut Launch {
        let at =
            self.open_launches.iter().position(|open| open.issued_ns == issued_ns).unwrap_or_else(|| {
                self.open_launches.push(Launch {
                    member,
                    issued_ns,
                    first_call: self.last_call + 1,
                    batch: None,
                });
                self.open_launches.len() - 1
            });
        &mut self.open_launches[at]
    }

    pub fn close_launch(&mut self, issued_ns: u64) {
        let Some(at) = self.open_launches.iter().position(|open| open.issued_ns == issued_ns) else { return };
        if let Some(number) = self.open_launches.swap_remove(at).batch {
            self.close_batch(number);
        }
    }

    fn close_batch(&mut self, number: usize) {
        let Some(Entry { call, .. }) = entry(&mut self.entries, number) else { return };
        let Some(state) = self.members.get_mut(&call.member) else { return };
        let own = Some(state.member.position);
        if call.parts.iter().any(|part| part.peer != own && part.count > 0) {
            call.progress = Progress::Issued;
        }
        let count = match all_to_all(&call.parts, &state.member) {
            Some(part) => {
                call.parts = vec![part];
                &mut state.collectives
            }
            None => {
                call.parts.retain(|part| part.peer != own);
                &mut state.batches
            }
        };
        *count += 1;
        call.sequence = *count;
    }

    fn add(&mut self, call: Call<'static>) -> usize {
        if self.entries.len() >= MOST_CALLS {
            self.entries.pop_front();
        }
        let first_call = self.launch(call.member, call.issued_ns).first_call;
        self.last_call += 1;
        let call = Call { number: self.last_call, shares_launch: first_call < self.last_call, ..call };
        if let Some(first) = entry(&mut self.entries, first_call) {
            first.call.shares_launch = true;
        }
        self.entries.push_back(Entry { call, ..Entry::default() });
        self.last_call
    }

    fn name(&mut self, name: &str) -> &'static str {
        self.names.iter().copied().find(|known| *known == name).unwrap_or_else(|| {
            let copy = &*String::from(name).leak();
            self.names.push(copy);
            copy
        })
    }

    pub fn start_kernel(&mut self, call: usize, gpu_ns: u64) {
        if let Some(entry) = entry(&mut self.entries, call) {
            entry.started_kernels += 1;
            let (start_ns, _) = entry.span_ns.get_or_insert((gpu_ns, 0));
            *start_ns = gpu_ns.min(*start_ns);
        }
    }

    pub fn end_kernel(&mut self, call: usize, gpu_ns: u64) {
        if let Some(Entry { ended_kernels, span_ns: Some((_, end_ns)), .. }) = entry(&mut self.entries, call)
        {
            *ended_kernels += 1;
            *end_ns = gpu_ns.max(*end_ns);
        }
    }

    pub fn start_step(&mut self, member: usize, is_send: bool, now_ns: u64) -> usize {
        if self.open_steps.len() >= MOST_OPEN_STEPS {
            self.open_steps.pop_first();
        }
        self.last_step += 1;
        self.open_steps.insert(self.last_step, (member, StepTimes::new(is_send, now_ns)));
        self.last_step
    }

    pub fn enter_phase(&mut self, step: usize, phase: usize, now_ns: u64, bytes: u64) {
        if let Some((_, times)) = self.open_steps.get_mut(&step) {
            times.enter_phase(phase, now_ns, bytes);
        }
    }

    pub fn end_step(&mut self, step: usize, now_ns: u64) {
        let Some((member, times)) = self.open_steps.remove(&step) else { return };
        let Some(state) = self.members.get_mut(&member) else { return };
        let (is_send, phase_ns) = (times.is_send(), times.phase_ns(now_ns));
        let step = Steps { member, is_send, count: 1, bytes: times.bytes, phase_ns };
        state.steps[usize::from(is_send)].add(&step);
    }

    /// One round of messages. In a process's last round, no more kernels are waited for.
    pub fn take_news(&mut self, now_ns: u64, is_last: bool) -> Vec<Message<'static>> {
        let mut news = Vec::new();
        for state in self.members.values_mut().filter(|state| !state.is_told) {
            state.is_told = true;
            news.push(Message::Joined(state.member.clone()));
        }
        let told = self.open_launches.iter().map(|open| open.first_call - 1).min().unwrap_or(self.last_call);
        self.update(told, is_last);
        let mut last_ended = BTreeMap::new();
        self.entries.retain_mut(|entry| {
            let Some(state) = self.members.get(&entry.call.member) else { return false };
            if entry.call.number > told {
                return true;
            }
            if entry.told.replace(entry.call.progress) != Some(entry.call.progress) {
                news.push(Message::Call(entry.call.clone()));
            }
            let has_ended = entry.call.progress == Progress::Ended;
            last_ended.extend(has_ended.then_some((entry.call.member, entry.call.number)));
            !has_ended && !state.has_left
        });
        self.members.retain(|number, state| {
            state.last_ended = state.last_ended.max(last_ended.get(number).copied().unwrap_or(0));
            let steps = std::mem::take(&mut state.steps).into_iter().filter(|steps| steps.count > 0);
            news.extend(steps.map(Message::Steps).chain(state.has_left.then_some(Message::Left(*number))));
            !state.has_left
        });
        let oldest = self.entries.front().map_or(told + 1, |entry| entry.call.number);
        news.push(Message::Heartbeat(Heartbeat { now_ns, told, oldest }));
        news
    }

    fn update(&mut self, told: usize, is_last: bool) {
        let mut launches = BTreeMap::<_, Vec<_>>::new();
        for entry in self.entries.iter_mut().take_while(|entry| entry.call.number <= told) {
            let Some(state) = self.members.get(&entry.call.member) else { continue };
            entry.update(state.last_ended, is_last || state.has_left);
            launches.entry((entry.call.member, entry.call.issued_ns)).or_default().push(entry);
        }
        launches.into_values().filter(|launch| launch.len() > 1).for_each(end_together);
    }
}

/// The calls of one launch run at once, and NCCL gives each the whole time. So they end together, with durations that
/// add up to the time that their kernels cover.
fn end_together(mut launch: Vec<&mut Entry>) {
    let is_running = launch.iter().any(|entry| entry.call.progress == Progress::Running);
    launch.retain(|entry| entry.call.duration_ns.is_some());
    launch.sort_by_key(|entry| entry.span_ns);
    let (mut covered_ns, mut reached_ns, mut sum_ns) = (0, 0, 0);
    for (start_ns, end_ns) in launch.iter().filter_map(|entry| entry.span_ns) {
        covered_ns += u128::from(end_ns.saturating_sub(reached_ns.max(start_ns)));
        sum_ns += u128::from(end_ns - start_ns);
        reached_ns = reached_ns.max(end_ns);
    }
    for Entry { call, .. } in launch {
        (call.progress, call.duration_ns) = match is_running {
            true => (Progress::Running, None),
            false => (
                Progress::Ended,
                call.duration_ns.map(|ns| (u128::from(ns) * covered_ns / sum_ns.max(1)) as u64),
            ),
        };
    }
}

impl Entry {
    fn update(&mut self, last_ended: usize, is_last: bool) {
        let call = &mut self.call;
        // Sends, receives and calls on SHARP do not say how many kernels to expect, so a round without any ends them.
        let is_quiet = std::mem::replace(&mut self.ended_before, self.ended_kernels) == self.ended_kernels;
        let has_all = call.channels > 0 && self.ended_kernels >= call.channels.into();
        match self.span_ns {
            Some((start_ns, end_ns))
                if self.ended_kernels == self.started_kernels && (has_all || is_quiet || is_last) =>
            {
                (call.progress, call.duration_ns) = (Progress::Ended, end_ns.checked_sub(start_ns));
            }
            // A communicator's kernels run in order.
            _ if call.number < last_ended => call.progress = Progress::Ended,
            Some(_) => call.progress = Progress::Running,
            None => {}
        }
    }
}

impl Steps {
    pub fn add(&mut self, other: &Self) {
        let phase_ns = [0, 1, 2].map(|phase| self.phase_ns[phase] + other.phase_ns[phase]);
        *self = Self { count: self.count + other.count, bytes: self.bytes + other.bytes, phase_ns, ..*other };
    }
}

const SEND: &str = "Send";
const RECEIVE: &str = "Recv";

fn entry(entries: &mut VecDeque<Entry>, number: usize) -> Option<&mut Entry> {
    let at = entries.binary_search_by_key(&number, |entry| entry.call.number).ok()?;
    entries.get_mut(at)
}

/// NCCL reports an all-to-all as its sends and receives. With two or three ranks, only a send to oneself tells it from
/// an exchange between neighbours.
fn all_to_all(parts: &[Part<'static>], member: &Member) -> Option<Part<'static>> {
    let of = |function| parts.iter().filter(move |part| part.function == function);
    let reaches_all = |function| {
        let mut peers = BTreeSet::from_iter(of(function).filter_map(|part| part.peer));
        peers.extend((member.ranks > 3).then_some(member.position));
        peers.len() == member.ranks as usize
    };
    let first = parts.first().filter(|_| reaches_all(SEND) && reaches_all(RECEIVE))?;
    let total = |function| of(function).fold(0, |sum: u64, part| sum.saturating_add(part.count));
    let is_even = parts.iter().all(|part| part.count == first.count);
    Some(Part {
        function: if is_even { "AllToAll" } else { "AllToAllV" },
        dtype: first.dtype,
        count: total(SEND).max(total(RECEIVE)),
        peer: None,
    })
}
