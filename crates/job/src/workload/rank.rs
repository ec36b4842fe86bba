//! One rank's calls, without their waits for peers: how much each kind counts, and the steps that they make up.

use std::collections::{BTreeMap, HashMap};

use collbench_analysis::tune::{self, TimedCall, Usage};
use collbench_core::collective::distinct;
use collbench_records::{Call, Kernel, Operation, Record, Span, spans};

use super::{NcclNodes, is_from_nccl};
use crate::join::{self, Job, Process};

/// A kernel that starts this close to the end of another was waiting for it.
const BACK_TO_BACK_US: f64 = 50.0;

/// Those that a sweep can measure. If the record has steps, only theirs.
pub struct RankCalls<'a> {
    record: &'a Record,
    calls: Vec<SizedCall<'a>>,
}

struct SizedCall<'a> {
    call: &'a Call,
    kind: tune::Call,
    /// Its time on the member that came last. `None` if it has no time, or not all members' are known.
    transfer_us: Option<f64>,
    queued_us: Option<f64>,
}

impl<'a> RankCalls<'a> {
    /// Those of each rank that has any.
    pub fn of_job(job: &Job<'a>, nodes: &NcclNodes) -> Vec<Self> {
        let mut ranks = Vec::from_iter(job.processes.iter().map(|process| Self::of(job, process, nodes)));
        ranks.retain(|rank| !rank.calls.is_empty());
        // For a send, or where the member that came last may have left no record, the shortest like call stands in.
        let mut shortest_us = HashMap::<tune::Call, f64>::new();
        for SizedCall { call, kind, .. } in ranks.iter().flat_map(|rank| &rank.calls) {
            if let Some(duration_us) = call.duration_us {
                shortest_us.entry(*kind).and_modify(|it| *it = it.min(duration_us)).or_insert(duration_us);
            }
        }
        for sized in ranks.iter_mut().flat_map(|rank| &mut rank.calls) {
            sized.transfer_us = sized.transfer_us.or(shortest_us.get(&sized.kind).copied());
        }
        ranks
    }

    fn of(job: &Job<'a>, process: &Process<'a>, nccl_nodes: &NcclNodes) -> Self {
        let record = process.record;
        let sized = |call: &'a Call| {
            let join::Shape { ranks, stride, .. } = job.shapes[job.shape_of(process, call)?];
            let nodes = match is_from_nccl(job.source) {
                true => record.group_of(call)?.nodes,
                false => stride.and_then(|_| *nccl_nodes.get(&(ranks, stride))?),
            };
            let collective = join::kind(call.operation).collective()?;
            let bytes = call.bytes.filter(|&bytes| bytes > 0 && ranks > 1)?;
            let times = job.times(process, call);
            Some(SizedCall {
                call,
                kind: tune::Call { collective, ranks, nodes, bytes, dtype: call.dtype, stride },
                transfer_us: times.filter(|it| it.members >= ranks as usize).map(|it| it.least_us),
                queued_us: times.map_or_else(
                    || Some(join::launch_to_end_us(call)? - call.duration_us?),
                    |it| it.queued_us,
                ),
            })
        };
        let mut own = Self { record, calls: record.calls.iter().filter_map(sized).collect() };
        if own.has_steps() {
            own.calls.retain(|sized| sized.step().is_some());
        }
        own
    }

    pub fn has_steps(&self) -> bool {
        self.calls.iter().any(|sized| sized.step().is_some())
    }

    /// For peers, in a step.
    pub fn waiting_us(&self) -> f64 {
        let waiting_us = |sized: &SizedCall| Some(sized.call.duration_us? - sized.transfer_us?);
        self.calls.iter().filter_map(waiting_us).sum::<f64>() / self.step_count()
    }

    /// A record without steps counts as one.
    fn step_count(&self) -> f64 {
        distinct(self.calls.iter().map(SizedCall::step)).len() as f64
    }

    pub fn usage(&self) -> BTreeMap<tune::Call, Usage> {
        let mut by_kind = BTreeMap::<tune::Call, Vec<&SizedCall>>::new();
        // A receive is the other half of some send.
        for sized in self.calls.iter().filter(|sized| !matches!(sized.call.operation, Operation::Recv(_))) {
            by_kind.entry(sized.kind).or_default().push(sized);
        }
        let steps = self.step_count();
        let usage = |calls: Vec<&SizedCall>| {
            let count = calls.len() as f64;
            let mean = |time_us: fn(&SizedCall) -> Option<f64>| {
                Some(calls.iter().map(|sized| time_us(sized)).sum::<Option<f64>>()? / count)
            };
            Usage {
                count: count / steps,
                transfer_us: mean(|it| it.transfer_us),
                exposed_us: mean(|it| it.exposed_us()),
            }
        };
        by_kind.into_iter().map(|(kind, calls)| (kind, usage(calls))).collect()
    }

    /// The kinds of call that spend most of their transfers beside another's, each with that kind and how many of it run
    /// during one.
    pub fn concurrent(&self) -> Vec<(tune::Call, (tune::Call, u32))> {
        type Kinds = (tune::Call, tune::Call);
        let mut transfers =
            Vec::from_iter(self.calls.iter().filter_map(|it| Some((it.kind, it.transfer()?))));
        transfers.sort_by(|a, b| a.1.start_us.total_cmp(&b.1.start_us));
        // The time that two kinds share, and how often they meet.
        let mut shared = BTreeMap::<Kinds, (f64, f64)>::new();
        for (at, &(kind, span)) in transfers.iter().enumerate() {
            let later = transfers[at + 1..].iter().take_while(|(_, other)| other.start_us < span.end_us);
            for &(other, other_span) in later.filter(|(other, _)| *other != kind) {
                for kinds in [(kind, other), (other, kind)] {
                    let (shared_us, meetings) = shared.entry(kinds).or_default();
                    *shared_us += span.end_us.min(other_span.end_us) - other_span.start_us;
                    *meetings += 1.0;
                }
            }
        }
        let (usage, steps, shared) = (self.usage(), self.step_count(), Vec::from_iter(shared));
        let partner = |others: &[(Kinds, (f64, f64))]| {
            let &((kind, other), (_, meetings)) = others.iter().max_by(|a, b| a.1.0.total_cmp(&b.1.0))?;
            let (own, shared_us) = (usage.get(&kind)?, others.iter().map(|it| it.1.0).sum::<f64>());
            let calls = own.count * steps;
            (2.0 * shared_us >= calls * own.transfer_us?)
                .then(|| (kind, (other, (meetings / calls).round().max(1.0) as u32)))
        };
        shared.chunk_by(|a, b| a.0.0 == b.0.0).filter_map(partner).collect()
    }

    pub fn steps(&self) -> Vec<tune::Step> {
        let mut by_step = BTreeMap::<u32, Vec<(&SizedCall, &Kernel)>>::new();
        for (sized, kernel) in self.calls.iter().filter_map(|it| Some((it, it.call.kernel.as_deref()?))) {
            by_step.entry(kernel.step.unwrap_or_default()).or_default().push((sized, kernel));
        }
        let step = |(at, calls): (u32, _)| Some(self.step(self.record.steps.get(at as usize)?.span, calls));
        by_step.into_iter().filter_map(step).collect()
    }

    fn step(&self, span: Span, mut calls: Vec<(&SizedCall, &Kernel)>) -> tune::Step {
        calls.sort_by(|a, b| a.1.span.end_us.total_cmp(&b.1.span.end_us));
        let (mut launched_us, mut ended_us) = (span.start_us, f64::NEG_INFINITY);
        let mut host_wait_until = |end_us: f64| {
            let since = Span { start_us: launched_us, end_us: end_us.max(launched_us) };
            launched_us = since.end_us;
            since.duration_us() - spans::outside_us(since, &self.record.host_waits)
        };
        let thread_changes = thread_changes(&calls);
        let timed = calls.into_iter().zip(thread_changes).filter_map(|((sized, kernel), thread_changes)| {
            let follows = (kernel.span.start_us - ended_us).abs() < BACK_TO_BACK_US;
            ended_us = kernel.span.end_us;
            Some(TimedCall {
                call: sized.kind,
                transfer_us: sized.transfer_us?,
                exposed_us: sized.exposed_us()?,
                queued_us: sized.queued_us.map_or(f64::INFINITY, |queued_us| queued_us.max(0.0)),
                host_wait_us: sized.call.issued_us.map_or(0.0, &mut host_wait_until),
                follows,
                thread_changes,
            })
        });
        let calls = timed.collect();
        let final_wait_us = host_wait_until(span.end_us) + (ended_us - span.end_us).max(0.0);
        tune::Step { duration_us: span.duration_us(), calls, final_wait_us }
    }
}

/// For each of a step's calls, in the order of their ends, how often another thread took over the launching while it
/// was the next to end.
fn thread_changes(calls: &[(&SizedCall, &Kernel)]) -> Vec<u32> {
    let launch = |(sized, kernel): &(&SizedCall, &Kernel)| sized.call.issued_us.zip(kernel.thread);
    let mut launches = Vec::from_iter(calls.iter().filter_map(launch));
    launches.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut changes = vec![0; calls.len()];
    for at_us in launches.windows(2).filter(|pair| pair[0].1 != pair[1].1).map(|pair| pair[1].0) {
        let next = calls.partition_point(|(_, kernel)| kernel.span.end_us <= at_us);
        if calls.get(next).and_then(launch).is_some_and(|(launched_us, _)| launched_us < at_us) {
            changes[next] += 1;
        }
    }
    changes
}

impl SizedCall<'_> {
    fn step(&self) -> Option<u32> {
        self.call.kernel.as_ref()?.step
    }

    /// The end of its kernel, which first waits for the other members.
    fn transfer(&self) -> Option<Span> {
        let end_us = self.call.kernel.as_ref()?.span.end_us;
        Some(Span { start_us: end_us - self.transfer_us?, end_us })
    }

    /// Waiting comes first and computation hides the start of a call, so what is exposed is taken to be transfer.
    fn exposed_us(&self) -> Option<f64> {
        Some(self.call.kernel.as_ref()?.exposed_us.min(self.transfer_us?))
    }
}
