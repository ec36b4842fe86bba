//! The metrics of the watched ranks. `docs/watch.md` lists them, and states the bound on their series.

use std::cmp::Reverse;
use std::time::Duration;

use collbench_core::event::Direction;
use collbench_export::{Families, MetricFamily};
use collbench_job::Suspect;
use collbench_records::Operation;

use crate::kinds::{Kind, Tally};
use crate::process::Process;
use crate::rank::{Communicator, Rank};

/// A rank shows those that it used last.
const MOST_COMMUNICATORS: usize = 16;
const MOST_KINDS: usize = 32;
const MOST_STALLED_CALLS: usize = 8;

macro_rules! metrics {
    ($($field:ident: $kind:ident $name:literal $labels:expr, $help:literal;)+) => {
        pub struct Metrics {
            families: Families,
            $($field: MetricFamily,)+
        }

        impl Metrics {
            pub fn new(run: &str) -> Self {
                let families = Families::new(run);
                Self { $($field: families.$kind(concat!("collbench_job_", $name), $help, &$labels),)+ families }
            }

            pub fn text(&self) -> String {
                self.families.text([$(&self.$field),+])
            }
        }
    };
}

const RANK: [&str; 1] = ["rank"];
const MEMBER: [&str; 3] = ["rank", "communicator", "position"];
const KIND: [&str; 10] = [
    "rank",
    "communicator",
    "ranks",
    "nodes",
    "collective",
    "size",
    "algorithm",
    "protocol",
    "channels",
    "rule",
];

metrics! {
    info: gauges "rank_info" ["rank", "host"], "1 for each watched rank.";
    rank_gpu: counters "rank_gpu_seconds_total" RANK, "The rank's time in NCCL's kernels.";
    waiting: counters "rank_waiting_seconds_total" RANK, "The part of it beyond the fastest like call that this watcher saw.";
    running: gauges "rank_running_seconds" RANK, "For how long a kernel has run with no call ending.";
    lost: counters "lost_calls_total" RANK, "Calls of the rank's process that the watcher did not hear of.";
    left_out: gauges "left_out" RANK, "Communicators and kinds of call that have no series.";
    suspect: gauges "suspect" ["rank", "kind"], "1 for a rank that this watcher's own ranks show to be at fault.";
    begun: gauges "last_call_begun" MEMBER, "The number of the last collective whose kernel began.";
    ended: gauges "last_call_ended" MEMBER, "The number of the last collective whose kernel ended.";
    bulk: counters "bulk_bytes_total" MEMBER, "The size of the large collectives in which all members do the same.";
    stalled: gauges "stalled_call" ["rank", "communicator", "peer"], "The number of a call that has run beyond the threshold.";
    steps: counters "proxy_steps_total" ["rank", "direction"], "Sampled messages between nodes.";
    step_bytes: counters "proxy_step_bytes_total" ["rank", "direction"], "Their size.";
    step_time: counters "proxy_step_seconds_total" ["rank", "direction", "phase"], "Their time in each phase.";
    calls: counters "calls_total" KIND, "Calls of one member of the communicator.";
    gpu: counters "gpu_seconds_total" KIND, "Their time on the GPU, with waits for peers.";
    bus_bytes: counters "bus_bytes_total" KIND, "Their size times the bus factor. Over their time it is the bus bandwidth.";
    benchmark: counters "benchmark_seconds_total" KIND, "The sweep's time for those that it covers.";
    compared: counters "compared_seconds_total" KIND, "The time of those same calls on the GPU.";
}

impl Metrics {
    pub fn add_rank(
        &mut self,
        number: u32,
        host: &str,
        process: &Process,
        rank: &Rank,
        hang_after: Duration,
    ) {
        let label = &*number.to_string();
        // What a process was doing when it fell silent says nothing of now.
        let running_for = if process.is_silent() { Duration::ZERO } else { rank.running_for };
        *self.info.at(&[label, host]) = 1.0;
        *self.rank_gpu.at(&[label]) = rank.gpu_us / 1e6;
        *self.waiting.at(&[label]) = rank.waiting_us / 1e6;
        *self.running.at(&[label]) = running_for.as_secs_f64();
        *self.lost.at(&[label]) = process.lost_calls as f64;
        if running_for >= hang_after {
            self.add_stall(label, rank);
        }
        self.add_steps(label, rank);

        let mut communicators = Vec::from_iter(rank.communicators.values());
        communicators.sort_by_key(|own| Reverse(own.last_call));
        communicators.iter().take(MOST_COMMUNICATORS).for_each(|own| self.add_member(label, own));
        // All members make the same calls, so one speaks for them. The hash spreads that work over the ranks.
        let speaks = |own: &&&Communicator| {
            own.member.hash % u64::from(own.member.ranks) == u64::from(own.member.position)
        };
        let spoken_for = communicators.iter().filter(speaks);
        let mut kinds =
            Vec::from_iter(spoken_for.flat_map(|own| own.tallies.iter().map(move |it| (own, it))));
        kinds.sort_by_key(|(_, (_, tally))| Reverse(tally.last_call));
        kinds.iter().take(MOST_KINDS).for_each(|(own, (kind, tally))| self.add_kind(label, own, kind, tally));
        let left_out =
            communicators.len().saturating_sub(MOST_COMMUNICATORS) + kinds.len().saturating_sub(MOST_KINDS);
        *self.left_out.at(&[label]) = left_out as f64;
    }

    pub fn add_suspect(&mut self, suspect: &Suspect) {
        *self.suspect.at(&[suspect.rank.to_string(), suspect.kind.to_string()]) = 1.0;
    }

    fn add_stall(&mut self, label: &str, rank: &Rank) {
        for (communicator, call) in rank.running_calls().take(MOST_STALLED_CALLS) {
            let peer = match call.operation {
                Operation::Send(peer) | Operation::Recv(peer) => text(peer),
                _ => String::new(),
            };
            *self.stalled.at(&[label, &communicator.name(), &peer]) = call.sequence.unwrap_or(0) as f64;
        }
    }

    fn add_steps(&mut self, label: &str, rank: &Rank) {
        for steps in rank.steps.iter().filter(|steps| steps.count > 0) {
            let direction = if steps.is_send { Direction::Send } else { Direction::Recv };
            *self.steps.at(&[label, direction.name()]) = steps.count as f64;
            *self.step_bytes.at(&[label, direction.name()]) = steps.bytes as f64;
            for (phase, ns) in direction.phases().into_iter().zip(steps.phase_ns) {
                *self.step_time.at(&[label, direction.name(), phase.name()]) = ns as f64 / 1e9;
            }
        }
    }

    fn add_member(&mut self, label: &str, own: &Communicator) {
        let labels = [label, &own.name(), &own.member.position.to_string()];
        *self.begun.at(&labels) = own.begun as f64;
        *self.ended.at(&labels) = own.ended as f64;
        *self.bulk.at(&labels) = own.bulk_bytes as f64;
    }

    fn add_kind(&mut self, label: &str, own: &Communicator, kind: &Kind, tally: &Tally) {
        let labels = [
            label.into(),
            own.name(),
            own.member.ranks.to_string(),
            own.member.nodes.to_string(),
            text(kind.collective),
            kind.size_class.to_string(),
            text(kind.algorithm.as_ref()),
            text(kind.protocol),
            text(kind.channels),
            kind.rule.name().into(),
        ];
        *self.calls.at(&labels) = tally.calls as f64;
        *self.gpu.at(&labels) = tally.gpu_us / 1e6;
        *self.bus_bytes.at(&labels) = tally.bus_bytes;
        if tally.compared_calls > 0 {
            *self.benchmark.at(&labels) = tally.benchmark_us / 1e6;
            *self.compared.at(&labels) = tally.compared_us / 1e6;
        }
    }
}

/// Empty for what is not known.
pub fn text(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
