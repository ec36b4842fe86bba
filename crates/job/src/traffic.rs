//! Which calls the job makes, and where their time goes.

use std::collections::{BTreeMap, BTreeSet};

use collbench_analysis::statistics::{lower_median, quantile};
use collbench_core::collective::{Collective, DataType};
use collbench_records::{Operation, Record, spans};
use rayon::prelude::*;
use serde::Serialize;

use crate::join::{Job, Process};
use crate::machines::Machines;
use crate::{Parallelism, parallelism};

/// Like calls, over all groups of one size.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Traffic {
    pub collective: Collective,
    pub ranks: u32,
    /// Inspector records none.
    pub dtype: Option<DataType>,
    pub bytes: u64,
    /// Those of one rank, over the whole record.
    pub calls: u64,
}

/// Groups that play the same part on different ranks, such as all tensor-parallel pairs.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct GroupShape {
    pub description: Option<String>,
    pub parallelism: Option<Parallelism>,
    /// The size of each group.
    pub ranks: u32,
    /// The distance between neighbouring members' ranks, if it is known and even.
    pub stride: Option<u32>,
    /// The hosts that each group spans.
    pub nodes: Option<u32>,
    /// How many such groups the records show.
    pub count: u32,
    pub calls: Vec<GroupCalls>,
    /// Into the joined job's shapes.
    #[serde(skip)]
    pub(crate) index: Option<usize>,
}

/// Like calls in the groups of one shape. Over the whole record, the count is the busiest rank's, and totals are
/// the mean rank's.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct GroupCalls {
    pub collective: Collective,
    pub dtype: Option<DataType>,
    pub bytes: Option<u64>,
    pub calls: u64,
    /// With the waits for peers.
    pub total_us: Option<f64>,
    /// The part of `total_us` that no computation hides.
    pub exposed_us: Option<f64>,
    /// One call's time on the rank that came last, which is nearest to the transfer alone.
    pub transfer_us: Option<f64>,
    pub busbw_gb_s: Option<f64>,
    pub expected_gb_s: Option<f64>,
    /// Where the expected figure comes from.
    pub source: Option<String>,
}

/// One rank's communication over its whole trace.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RankTime {
    pub rank: Option<u32>,
    /// While any of NCCL's kernels ran.
    pub communication_us: f64,
    /// The part of that during which nothing was computed.
    pub exposed_us: f64,
}

/// What makes calls alike. The sizes of all-to-all-v differ every time, so they are alike within a factor of two.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    shape: Option<usize>,
    collective: Collective,
    dtype: Option<DataType>,
    size: Option<u64>,
}

/// One rank's calls of one kind.
#[derive(Default)]
struct Tally {
    /// All but receives.
    issued: u64,
    received: u64,
    bytes: u128,
    durations_us: Vec<f64>,
    exposed_us: Option<f64>,
    /// Of the calls to which this rank came last.
    transfers_us: Vec<f64>,
}

/// The job's calls by the size of their groups, and by their shape.
pub fn count(job: &Job, steps: Option<u32>, machines: &Machines) -> (Vec<Traffic>, Vec<GroupShape>) {
    let tallies: Vec<_> = job.processes.par_iter().map(|process| tally(job, process)).collect();
    let mut by_kind = BTreeMap::<Kind, Vec<&Tally>>::new();
    tallies.iter().flatten().for_each(|(kind, tally)| by_kind.entry(*kind).or_default().push(tally));
    let rows =
        BTreeMap::from_iter(by_kind.iter().map(|(kind, tallies)| (*kind, GroupCalls::of(*kind, tallies))));

    let mut traffic = BTreeMap::<_, u64>::new();
    for tallies in &tallies {
        let mut own = BTreeMap::<_, u64>::new();
        for (kind, tally) in tallies {
            if let Some((shape, bytes)) = kind.shape.zip(rows[kind].bytes) {
                *own.entry((kind.collective, job.shapes[shape].ranks, kind.dtype, bytes)).or_default() +=
                    tally.calls();
            }
        }
        own.into_iter()
            .for_each(|(key, calls)| _ = traffic.insert(key, calls.max(*traffic.get(&key).unwrap_or(&0))));
    }
    let traffic = traffic.into_iter();
    let traffic = traffic.map(|((collective, ranks, dtype, bytes), calls)| Traffic {
        collective,
        ranks,
        dtype,
        bytes,
        calls,
    });

    let mut by_shape = BTreeMap::<_, Vec<GroupCalls>>::new();
    rows.into_iter().for_each(|(kind, row)| by_shape.entry(kind.shape).or_default().push(row));
    let shapes =
        by_shape.into_iter().map(|(shape, calls)| GroupShape::of(job, shape, calls, steps, machines));
    (traffic.collect(), shapes.collect())
}

fn tally(job: &Job, process: &Process) -> BTreeMap<Kind, Tally> {
    let mut tallies = BTreeMap::<Kind, Tally>::new();
    for call in &process.record.calls {
        let shape = job.shape_of(process, call);
        let is_alone = shape.is_some_and(|shape| job.shapes[shape].ranks < 2);
        let Some(collective) = call.operation.collective().filter(|_| !is_alone) else { continue };
        let size = call.bytes.map(|bytes| {
            if collective == Collective::AllToAllV { bytes.leading_zeros().into() } else { bytes }
        });
        let tally = tallies.entry(Kind { shape, collective, dtype: call.dtype, size }).or_default();
        *(if matches!(call.operation, Operation::Recv(_)) {
            &mut tally.received
        } else {
            &mut tally.issued
        }) += 1;
        tally.bytes += u128::from(call.bytes.unwrap_or_default());
        if let Some(duration_us) = call.duration_us {
            tally.durations_us.push(duration_us);
            let came_last = job.times(process, call).is_some_and(|times| times.least_us == duration_us);
            tally.transfers_us.extend(came_last.then_some(duration_us));
        }
        if let Some(kernel) = &call.kernel {
            *tally.exposed_us.get_or_insert(0.0) += kernel.exposed_us;
        }
    }
    tallies
}

impl Tally {
    /// As in nccl-tests, a send and a receive make one call.
    fn calls(&self) -> u64 {
        self.issued.max(self.received)
    }

    /// A dump's last calls have no time yet, and count as the mean one. Sends without one may be part of a batch.
    fn total_us(&self, collective: Collective) -> Option<f64> {
        let (timed, all) = (self.durations_us.len() as u64, self.issued + self.received);
        (timed == all || (2 * timed > all && collective != Collective::SendRecv))
            .then(|| self.durations_us.iter().sum::<f64>() * (all as f64 / timed as f64))
    }
}

impl GroupCalls {
    fn of(kind: Kind, tallies: &[&Tally]) -> Self {
        let mean = |of: &dyn Fn(&Tally) -> Option<f64>| {
            tallies.iter().map(|tally| of(tally)).sum::<Option<f64>>().map(|sum| sum / tallies.len() as f64)
        };
        let entries: u64 = tallies.iter().map(|tally| tally.issued + tally.received).sum();
        let bytes = tallies.iter().map(|tally| tally.bytes).sum::<u128>() / u128::from(entries);
        let element_bytes =
            kind.dtype.filter(|_| kind.collective == Collective::AllToAllV).map_or(1, DataType::bytes);
        Self {
            collective: kind.collective,
            dtype: kind.dtype,
            bytes: kind.size.map(|_| bytes as u64 / element_bytes * element_bytes),
            calls: tallies.iter().map(|tally| tally.calls()).max().unwrap_or_default(),
            total_us: mean(&|tally| tally.total_us(kind.collective)),
            exposed_us: mean(&|tally| tally.exposed_us),
            transfer_us: match kind.collective {
                // Of a send and its receive, one waits for the other.
                Collective::SendRecv => {
                    quantile(tallies.iter().flat_map(|tally| &tally.durations_us).copied(), 0.25)
                }
                _ => lower_median(tallies.iter().flat_map(|tally| &tally.transfers_us).copied()),
            },
            busbw_gb_s: None,
            expected_gb_s: None,
            source: None,
        }
    }
}

impl GroupShape {
    /// Calls without a group, as in a CUDA graph, make a shape of 0 ranks.
    fn of(
        job: &Job,
        index: Option<usize>,
        calls: Vec<GroupCalls>,
        steps: Option<u32>,
        machines: &Machines,
    ) -> Self {
        let groups = Vec::from_iter(job.groups.iter().filter(|group| Some(group.shape) == index));
        let shape = index.map(|index| job.shapes[index]);
        let ranks = shape.map_or(0, |shape| shape.ranks);
        let nodes =
            BTreeSet::from_iter(groups.iter().map(|group| group.nodes.or(machines.nodes(&group.members))));
        let mut own = Self {
            description: shape.and_then(|shape| shape.description).map(String::from),
            parallelism: None,
            ranks,
            stride: shape.and_then(|shape| shape.stride),
            nodes: nodes.first().copied().flatten().filter(|_| nodes.len() == 1),
            count: groups.len() as u32,
            calls,
            index,
        };
        own.parallelism = index.and_then(|_| parallelism::guess(&own, job.world, steps));
        let machine = own.nodes.map(|nodes| machines.machine(ranks, nodes));
        for calls in own.calls.iter_mut().filter(|_| ranks > 1) {
            let Some((bytes, transfer_us)) = calls.bytes.zip(calls.transfer_us.filter(|us| *us > 0.0)) else {
                continue;
            };
            calls.busbw_gb_s = Some(bytes as f64 / transfer_us / 1e3 * calls.collective.bus_factor(ranks));
            let figure = machine
                .as_ref()
                .and_then(|machine| machines.figures.expected(machine, calls.collective, bytes));
            calls.expected_gb_s = figure.map(|figure| figure.busbw_gb_s);
            calls.source = figure.map(|figure| figure.source.clone());
        }
        own
    }
}

impl RankTime {
    pub(crate) fn of(record: &Record) -> Self {
        let kernels = || record.calls.iter().filter_map(|call| call.kernel.as_deref());
        let running = spans::merged(kernels().map(|kernel| kernel.span).collect());
        Self {
            rank: record.rank,
            communication_us: running.iter().map(|span| span.duration_us()).sum(),
            exposed_us: kernels().map(|kernel| kernel.exposed_us).sum(),
        }
    }
}
