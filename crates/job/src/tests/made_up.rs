//! Plays a made-up job with tensor, data and pipeline groups, and writes the records that it would leave.

use std::collections::HashMap;
use std::sync::Arc;

use collbench_core::collective::{Collective, DataType};
use collbench_records::{Call, Counters, Group, Kernel, Operation, Record, Source, Span, State, Step};
use fastrand::Rng;

pub const STEPS: usize = 6;
const TRANSFER_US: f64 = 1_000.0;
const COMPUTE_US: f64 = 2_000.0;
/// Each rank's groups, in the order of its record.
const WORLD: usize = 0;
const TENSOR: usize = 1;
const DATA: usize = 2;
const PIPELINE: usize = 3;

/// The sizes of the groups. Tensor-parallel ranks are neighbours, and stages are farthest apart.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub tensor: u32,
    pub data: u32,
    pub stages: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Its host issues nothing more.
    HostStops,
    /// Its GPU runs nothing more, while its host goes on.
    GpuStops,
    /// Its host stops, and has seen none of its calls of the last step finish.
    GpuFails,
    OtherOperation,
    OtherSize,
    /// It leaves one collective out.
    Skips,
    /// Its host loses so many microseconds before each step.
    Late(f64),
    /// Its computation takes so many times as long.
    SlowGpu(f64),
    /// Each of its transfers takes so many times as long.
    SlowLink(f64),
}

/// What a dump keeps.
#[derive(Clone, Copy, Debug, Default)]
pub struct Recorder {
    pub has_timing: bool,
    pub keeps_only_unfinished: bool,
    pub capacity: Option<usize>,
    pub lacks_counters: bool,
}

#[derive(Clone)]
struct Planned {
    call: Call,
    step: usize,
    idle_us: f64,
    compute_us: f64,
    /// When its kernel began, and when it ended.
    start_us: Option<f64>,
    end_us: Option<f64>,
}

struct Rank {
    groups: Vec<Group>,
    calls: Vec<Planned>,
    /// The calls before this one have finished.
    next: usize,
    /// Where its fault strikes.
    fault: Option<(Fault, usize)>,
    clock_offset_us: f64,
    /// How many calls its host issues beyond the one that its GPU is in.
    lead: usize,
}

pub struct MadeUpJob {
    ranks: Vec<Rank>,
}

impl Layout {
    pub fn random(random: &mut Rng) -> Self {
        let layout = Self { tensor: 1 << random.u32(0..3), data: random.u32(1..5), stages: random.u32(1..5) };
        if layout.ranks() > 1 { layout } else { Self::random(random) }
    }

    pub fn ranks(self) -> u32 {
        self.tensor * self.data * self.stages
    }

    fn groups(self, rank: u32, are_described: bool) -> Vec<Group> {
        let group = |(description, stride, size): (&str, u32, u32)| {
            let first = rank - rank / stride % size * stride;
            Group {
                name: format!("{description}{first}"),
                description: (are_described || description == "default_pg").then(|| description.into()),
                size,
                members: Arc::from_iter((0..size).map(|index| first + index * stride)),
                ..Group::default()
            }
        };
        let stage_ranks = self.tensor * self.data;
        let all = [
            ("default_pg", 1, self.ranks()),
            ("tp", 1, self.tensor),
            ("dp", self.tensor, self.data),
            ("pp", stage_ranks, self.stages),
        ];
        all.map(group).into()
    }

    /// One step's calls: their group, operation and size.
    fn step(self, rank: u32) -> Vec<(usize, Operation, u64)> {
        let stage_ranks = self.tensor * self.data;
        let before = rank.checked_sub(stage_ranks);
        let after = Some(rank + stage_ranks).filter(|next| *next < self.ranks());
        let collective = Operation::Collective;
        let mut calls = Vec::new();
        // Two micro-batches, forward and backward.
        for (from, to) in [(before, after), (after, before)].repeat(2) {
            calls.extend(from.map(|peer| (PIPELINE, Operation::Recv(Some(peer)), 4 << 20)));
            calls.extend(
                [(TENSOR, collective(Collective::AllReduce), 8 << 20); 2].iter().filter(|_| self.tensor > 1),
            );
            calls.extend(to.map(|peer| (PIPELINE, Operation::Send(Some(peer)), 4 << 20)));
        }
        let gradients = [
            (DATA, collective(Collective::ReduceScatter), 96 << 20),
            (DATA, collective(Collective::AllGather), 48 << 20),
        ];
        calls.extend(gradients.iter().filter(|_| self.data > 1));
        calls.push((WORLD, collective(Collective::AllReduce), 4));
        calls
    }
}

impl Rank {
    fn new(layout: Layout, rank: u32, fault: Option<Fault>, are_described: bool, random: &mut Rng) -> Self {
        // The last stage computes the loss too, and GPUs differ a little.
        let is_last_stage = rank >= layout.ranks() - layout.tensor * layout.data;
        let pace = if is_last_stage { 1.5 } else { 1.0 } * (1.0 + 0.02 * random.f64());
        let pace = if let Some(Fault::SlowGpu(factor)) = fault { pace * factor } else { pace };
        let one_step = layout.step(rank);
        let mut calls = Vec::new();
        for step in 0..STEPS {
            for (index, &(group, operation, bytes)) in one_step.iter().enumerate() {
                let (group, dtype, bytes) = (Some(group as u32), Some(DataType::Bf16), Some(bytes));
                calls.push(Planned {
                    call: Call { group, operation, dtype, bytes, ..Call::default() },
                    step,
                    idle_us: if let (Some(Fault::Late(us)), 0) = (fault, index) { us } else { 0.0 },
                    compute_us: COMPUTE_US * pace * (1.0 + 0.1 * random.f64()),
                    start_us: None,
                    end_us: None,
                });
            }
        }
        // Faults strike in the fourth step, so that all ranks have a past and are stuck before they end.
        let needs_collective = matches!(fault, Some(Fault::OtherOperation | Fault::OtherSize | Fault::Skips));
        let can_strike = |at: &usize| {
            calls[*at].step == 3 && !(needs_collective && calls[*at].call.operation.is_send_or_recv())
        };
        let at = random.choice(Vec::from_iter((0..calls.len()).filter(can_strike))).unwrap();
        match fault {
            Some(Fault::OtherOperation) => {
                calls[at].call.operation = Operation::Collective(Collective::AllToAll)
            }
            Some(Fault::OtherSize) => calls[at].call.bytes = Some(12345),
            Some(Fault::Skips) => _ = calls.remove(at),
            Some(Fault::HostStops | Fault::GpuFails) => calls.truncate(at),
            _ => {}
        }
        let mut counts = HashMap::<_, u64>::new();
        for Planned { call, .. } in &mut calls {
            call.sequence = Some(*counts.entry(call.group).and_modify(|count| *count += 1).or_insert(1));
        }
        Self {
            groups: layout.groups(rank, are_described),
            calls,
            next: 0,
            fault: fault.map(|fault| (fault, at)),
            clock_offset_us: 1e9 + 5e6 * random.f64(),
            lead: random.usize(0..30),
        }
    }

    /// The call that its GPU is in.
    fn current(&self) -> Option<&Planned> {
        self.calls.get(self.next).filter(|_| self.fault != Some((Fault::GpuStops, self.next)))
    }

    fn arrival_us(&self) -> f64 {
        let free_us = self.next.checked_sub(1).and_then(|last| self.calls[last].end_us).unwrap_or(0.0);
        free_us + self.calls[self.next].idle_us + self.calls[self.next].compute_us
    }

    fn record(&self, source: Source, rank: usize) -> Record {
        let (rank, world) = (Some(rank as u32), Some(self.groups[WORLD].size));
        Record { rank, world, groups: self.groups.clone(), ..Record::new(source, "made up") }
    }
}

impl MadeUpJob {
    /// Runs until the job ends or is stuck.
    pub fn play(layout: Layout, faults: &[(u32, Fault)], random: &mut Rng) -> Self {
        let fault = |rank: u32| faults.iter().find(|(faulty, _)| *faulty == rank).map(|(_, fault)| *fault);
        let are_described = random.bool();
        let ranks =
            (0..layout.ranks()).map(|rank| Rank::new(layout, rank, fault(rank), are_described, random));
        let mut job = Self { ranks: ranks.collect() };
        while (0..job.ranks.len()).filter(|&rank| job.run_call(rank, random).is_some()).count() > 0 {}
        job
    }

    /// Runs a rank's current call, if all who take part are in it.
    fn run_call(&mut self, rank: usize, random: &mut Rng) -> Option<()> {
        let call = self.ranks[rank].current()?.call.clone();
        let (members, peers_operation) = match call.operation {
            Operation::Send(peer) => (vec![rank as u32, peer?], Operation::Recv(Some(rank as u32))),
            Operation::Recv(_) => return None,
            operation => (self.ranks[rank].groups[call.group? as usize].members.to_vec(), operation),
        };
        let members = Vec::from_iter(members.into_iter().map(|member| member as usize));
        for &member in members.iter().filter(|member| **member != rank) {
            let other = &self.ranks[member].current()?.call;
            ((other.group, other.operation, other.bytes) == (call.group, peers_operation, call.bytes))
                .then_some(())?;
        }
        let slowdown = |&member: &usize| {
            if let Some((Fault::SlowLink(factor), _)) = self.ranks[member].fault { factor } else { 1.0 }
        };
        let transfer_us =
            TRANSFER_US * members.iter().map(slowdown).fold(1.0, f64::max) * (1.0 + 0.1 * random.f64());
        let end_us =
            members.iter().map(|&member| self.ranks[member].arrival_us()).fold(0.0, f64::max) + transfer_us;
        for member in members {
            let rank = &mut self.ranks[member];
            let start_us = rank.arrival_us();
            (rank.calls[rank.next].start_us, rank.calls[rank.next].end_us) = (Some(start_us), Some(end_us));
            rank.next += 1;
        }
        Some(())
    }

    pub fn dumps(&self, recorder: Recorder) -> Vec<Record> {
        let dump = |(number, rank): (usize, &Rank)| {
            let mut record = rank.record(Source::FlightRecorder, number);
            let seen = match rank.fault {
                Some((Fault::GpuFails, _)) => {
                    rank.next - rank.calls.iter().filter(|each| each.step == 0).count()
                }
                _ => rank.next,
            };
            let mut counters = vec![Counters { issued: 0, completed: 0 }; record.groups.len()];
            for (index, planned) in rank.calls.iter().enumerate().take(rank.next + 1 + rank.lead) {
                let is_running = index == rank.next && rank.current().is_some();
                let state = match index < seen {
                    true => State::Completed,
                    false if recorder.has_timing && is_running => State::Started,
                    false => State::Scheduled,
                };
                let duration_us =
                    planned.end_us.zip(planned.start_us).map(|(end_us, start_us)| end_us - start_us);
                let call = Call {
                    state,
                    issued_us: planned.start_us.map(|us| us + rank.clock_offset_us),
                    duration_us: duration_us.filter(|_| recorder.has_timing && state == State::Completed),
                    ..planned.call.clone()
                };
                let last = &mut counters[call.group.unwrap() as usize];
                last.issued += 1;
                last.completed += u64::from(state == State::Completed);
                record.calls.push(call);
            }
            record.calls.drain(..record.calls.len().saturating_sub(recorder.capacity.unwrap_or(usize::MAX)));
            record.calls.retain(|call| !(recorder.keeps_only_unfinished && call.state == State::Completed));
            for (group, counters) in record.groups.iter_mut().zip(counters) {
                group.counters = (!recorder.lacks_counters).then_some(counters);
            }
            record
        };
        self.ranks.iter().enumerate().map(dump).collect()
    }

    /// Of a job that ended.
    pub fn traces(&self) -> Vec<Record> {
        let trace = |(number, rank): (usize, &Rank)| {
            let mut record = rank.record(Source::Kineto, number);
            let mut step_start_us = rank.clock_offset_us;
            for (step, calls) in rank.calls.chunk_by(|one, next| one.step == next.step).enumerate() {
                for planned in calls {
                    let [start_us, end_us] =
                        [planned.start_us, planned.end_us].map(|us| us.unwrap() + rank.clock_offset_us);
                    let kernel = Kernel {
                        span: Span { start_us, end_us },
                        exposed_us: end_us - start_us,
                        step: Some(step as u32),
                        thread: None,
                    };
                    record.compute.push(Span { start_us: start_us - planned.compute_us, end_us: start_us });
                    record.calls.push(Call {
                        state: State::Completed,
                        issued_us: Some(start_us),
                        duration_us: Some(end_us - start_us),
                        kernel: Some(Box::new(kernel)),
                        ..planned.call.clone()
                    });
                }
                let end_us = calls[calls.len() - 1].end_us.unwrap() + rank.clock_offset_us;
                record
                    .steps
                    .push(Step { number: step as u64, span: Span { start_us: step_start_us, end_us } });
                step_start_us = end_us;
            }
            record.compute_us = Some(rank.calls.iter().map(|planned| planned.compute_us).sum());
            record
        };
        self.ranks.iter().enumerate().map(trace).collect()
    }
}
