//! A job's records as the workload that `tune` weighs settings by.

#[cfg(test)]
mod tests;
mod transfers;

use std::collections::{BTreeMap, HashMap};

use collbench_analysis::tune::{self, TimedCall, Usage, Workload};
use collbench_core::collective::names::counted;
use collbench_core::collective::{Collective, distinct};
use collbench_core::{Error, Result};
use collbench_records::{Call, Group, Kernel, Operation, Record, Records, Source, Span, outside_us};
use transfers::{Transfer, Transfers};

/// A kernel that starts this close to the end of another was waiting for it.
const BACK_TO_BACK_US: f64 = 50.0;

/// One rank's calls that a sweep can measure, each with its kind.
struct RankCalls<'a> {
    record: &'a Record,
    calls: Vec<(&'a Call, tune::Call)>,
}

/// `name` is for messages.
pub fn workload(name: &str, records: &Records) -> Result<Workload> {
    let nodes = NcclNodes::of(&records.records);
    let mut ranks = Vec::from_iter(records.records.iter().map(|record| RankCalls::of(record, &nodes)));
    ranks.retain(|rank| !rank.calls.is_empty());
    let source = ranks.iter().map(|rank| rank.record.source).min();
    ranks.retain(|rank| Some(rank.record.source) == source);
    // Ranks that share a file garble a few of each other's lines, so only a log with no good line is refused.
    let garbled =
        records.records.iter().filter(|_| source.is_none_or(|it| it == Source::NcclLog)).filter_map(
            |record| {
                let lines = &record.setup.as_ref()?.garbled;
                Some((record.path.display().to_string(), lines.len(), *lines.first()?))
            },
        );
    let garbled = distinct(garbled);
    if ranks.is_empty() {
        return Err(match garbled.first() {
            Some((path, _, line)) => Error::invalid(
                format_args!("{path}:{line}"),
                "a call needs its `count`, a known `datatype` and `[nranks=N]`",
            ),
            None => Error::invalid(
                name,
                "it lists no calls with their sizes. A log needs NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=COLL",
            ),
        });
    }
    let garbled = garbled.iter().map(|(path, count, first)| {
        format!("{path}: {} could not be read, first line {first}.", counted(count, "call"))
    });
    let problems = records.problems.iter().map(|problem| format!("{}: {}.", problem.file, problem.message));

    let mut transfers = Transfers::default();
    for rank in &ranks {
        rank.calls.iter().for_each(|&(call, kind)| transfers.add(rank.record, call, kind));
    }
    let mut calls = BTreeMap::<tune::Call, Usage>::new();
    // Stages of a pipeline differ, so each kind of call counts as on the rank that makes it most often.
    for (call, usage) in ranks.iter().flat_map(|rank| rank.usage(&transfers)) {
        let most = calls.entry(call).or_insert(usage);
        *most = if usage.count > most.count { usage } else { *most };
    }
    // The rank that waits least sets the job's pace.
    let with_steps =
        ranks.iter().filter(|rank| rank.has_steps()).map(|rank| (rank.waiting_us(&transfers), rank));
    let pacing = with_steps.min_by(|a, b| a.0.total_cmp(&b.0));
    Ok(Workload {
        name: name.into(),
        calls,
        ranks: records.records.iter().find_map(|record| record.world),
        steps: pacing.map_or(Vec::new(), |(_, rank)| rank.steps(&transfers)),
        warnings: garbled.chain(problems).collect(),
    })
}

impl<'a> RankCalls<'a> {
    /// If the record has steps, only their calls.
    fn of(record: &'a Record, nodes: &NcclNodes) -> Self {
        let shapes =
            Vec::from_iter(record.groups.iter().map(|group| (nodes.of_group(record, group), stride(group))));
        let kind = |call: &'a Call| {
            let (ranks, &(nodes, stride)) = (record.group_of(call)?.size, shapes.get(call.group? as usize)?);
            let collective = match call.operation.collective()? {
                Collective::AllToAllV => Collective::AllToAll,
                other => other,
            };
            let bytes = call.bytes.filter(|&bytes| bytes > 0 && ranks > 1)?;
            Some((call, tune::Call { collective, ranks, nodes, bytes, dtype: call.dtype, stride }))
        };
        let mut own = Self { record, calls: record.calls.iter().filter_map(kind).collect() };
        if own.has_steps() {
            own.calls.retain(|(call, _)| step_of(call).is_some());
        }
        own
    }

    fn has_steps(&self) -> bool {
        self.calls.iter().any(|(call, _)| step_of(call).is_some())
    }

    fn waiting_us(&self, transfers: &Transfers) -> f64 {
        let waiting_us = |&(call, kind): &(&Call, _)| {
            Some(call.duration_us? - transfers.of_call(self.record, call, kind)?.duration_us)
        };
        self.calls.iter().filter_map(waiting_us).sum::<f64>() / self.step_count()
    }

    fn step_count(&self) -> f64 {
        distinct(self.calls.iter().map(|(call, _)| step_of(call))).len() as f64
    }

    fn usage(&self, transfers: &Transfers) -> BTreeMap<tune::Call, Usage> {
        let mut times = BTreeMap::<tune::Call, (u64, Vec<f64>, Vec<f64>)>::new();
        // A receive is the other half of some send.
        for &(call, kind) in
            self.calls.iter().filter(|(call, _)| !matches!(call.operation, Operation::Recv(_)))
        {
            let (count, transfers_us, _) = times.entry(kind).or_default();
            *count += 1;
            transfers_us
                .extend(transfers.of_call(self.record, call, kind).map(|transfer| transfer.duration_us));
        }
        for (timed, ..) in self.timeline(transfers) {
            times.entry(timed.call).and_modify(|(.., exposed_us)| exposed_us.push(timed.exposed_us));
        }
        let mean = |times_us: Vec<f64>| {
            (!times_us.is_empty()).then(|| times_us.iter().sum::<f64>() / times_us.len() as f64)
        };
        let steps = self.step_count();
        let usage = |(kind, (count, transfers_us, exposed_us))| {
            (
                kind,
                Usage {
                    count: count as f64 / steps,
                    transfer_us: mean(transfers_us),
                    exposed_us: mean(exposed_us),
                },
            )
        };
        times.into_iter().map(usage).collect()
    }

    /// The calls that have kernels, in the order in which they ended. Their host's waits are left at zero.
    fn timeline(&self, transfers: &Transfers) -> Vec<(TimedCall, &'a Call, &'a Kernel)> {
        let timed = self.calls.iter().filter_map(|&(call, kind)| {
            let kernel = call.kernel.as_deref()?;
            let Transfer { duration_us: transfer_us, queued_us } =
                transfers.of_call(self.record, call, kind)?;
            let timed = TimedCall {
                call: kind,
                transfer_us,
                exposed_us: kernel.exposed_us.min(transfer_us),
                queued_us,
                host_wait_us: 0.0,
                follows: false,
            };
            Some((timed, call, kernel))
        });
        let mut timeline = Vec::from_iter(timed);
        timeline.sort_by(|a, b| a.2.span.end_us.total_cmp(&b.2.span.end_us));
        for at in 1..timeline.len() {
            let gap_us = timeline[at].2.span.start_us - timeline[at - 1].2.span.end_us;
            timeline[at].0.follows = gap_us.abs() < BACK_TO_BACK_US;
        }
        timeline
    }

    fn steps(&self, transfers: &Transfers) -> Vec<tune::Step> {
        let mut by_step = BTreeMap::<u32, Vec<_>>::new();
        for each in self.timeline(transfers) {
            by_step.entry(each.2.step.unwrap_or_default()).or_default().push(each);
        }
        let step = |(at, timeline): (u32, Vec<(TimedCall, &Call, &Kernel)>)| {
            let (span, last_end_us) =
                (self.record.steps.get(at as usize)?.span, timeline.last()?.2.span.end_us);
            let mut launched_us = span.start_us;
            let mut waited_until = |end_us: f64| {
                let since = Span { start_us: launched_us, end_us: end_us.max(launched_us) };
                launched_us = since.end_us;
                since.duration_us() - outside_us(since, &self.record.host_waits)
            };
            let with_wait = |(timed, call, _): &(TimedCall, &Call, _)| TimedCall {
                host_wait_us: call.issued_us.map_or(0.0, &mut waited_until),
                ..*timed
            };
            let calls = timeline.iter().map(with_wait).collect();
            let final_wait_us = waited_until(span.end_us) + (last_end_us - span.end_us).max(0.0);
            Some(tune::Step { duration_us: span.duration_us(), calls, final_wait_us })
        };
        by_step.into_iter().filter_map(step).collect()
    }
}

fn step_of(call: &Call) -> Option<u32> {
    call.kernel.as_ref()?.step
}

fn stride(group: &Group) -> Option<u32> {
    let stride = group.members.get(1)?.checked_sub(group.members[0])?;
    group.members.windows(2).all(|two| two[0].checked_add(stride) == Some(two[1])).then_some(stride)
}

/// The nodes that NCCL counted, by a group's size and stride. A trace's host names do not show NVLink domains.
struct NcclNodes(HashMap<(u32, Option<u32>), Option<u32>>);

impl NcclNodes {
    fn of(records: &[Record]) -> Self {
        let mut counts = HashMap::new();
        for group in records.iter().filter(|record| Self::are_in(record)).flat_map(|record| &record.groups) {
            let known = counts.entry((group.size, stride(group))).or_insert(group.nodes);
            *known = known.filter(|_| *known == group.nodes);
        }
        Self(counts)
    }

    fn are_in(record: &Record) -> bool {
        matches!(record.source, Source::NcclLog | Source::Inspector)
    }

    fn of_group(&self, record: &Record, group: &Group) -> Option<u32> {
        let stride = stride(group);
        if Self::are_in(record) {
            group.nodes
        } else {
            *self.0.get(&(group.size, stride)).filter(|_| stride.is_some())?
        }
    }
}
