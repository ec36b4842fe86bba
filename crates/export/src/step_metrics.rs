//! The metrics of steps: histograms by engine, algorithm and protocol, and counters by rank and by link.

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::Result;
use collbench_core::event::{ProxyPhase, Trace};
use collbench_run::{Engine, Phase, Row, RunInfo, StepTotal, for_each_phase, summarise};
use prometheus::local::LocalHistogram;
use prometheus::{HistogramOpts, HistogramVec};

use super::families::{Families, MetricFamily};

const BUCKETS_SECONDS: [f64; 22] = [
    1e-7, 2e-7, 5e-7, 1e-6, 2e-6, 5e-6, 1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02,
    0.05, 0.1, 0.2, 0.5, 1.0,
];

/// An engine's algorithm and protocol take 250 series. Further algorithms share the name `other`, so that
/// a folder of MSCCL files cannot flood Prometheus.
const MOST_ALGORITHMS: usize = 24;

pub struct StepMetrics {
    kernel_seconds: HistogramVec,
    proxy_seconds: HistogramVec,
    rank_seconds: MetricFamily,
    link_wait_seconds: MetricFamily,
    link_wire_seconds: MetricFamily,
    link_wire_bytes: MetricFamily,
    link_wire_messages: MetricFamily,
    algorithms: BTreeSet<(Engine, String)>,
    hosts: BTreeMap<u32, String>,
}

impl StepMetrics {
    pub fn new(families: &Families, info: &RunInfo) -> Result<Self> {
        let histograms = |name, help| {
            let options = HistogramOpts::from(families.options(name, help)).buckets(BUCKETS_SECONDS.into());
            // No engine or phase starts with another and no protocol ends with another, so the crate tells these apart.
            families.add(HistogramVec::new(options, &["engine", "phase", "algorithm", "protocol"]))
        };
        Ok(Self {
            kernel_seconds: histograms(
                "collbench_kernel_step_seconds",
                "The time of a kernel step in a phase.",
            )?,
            proxy_seconds: histograms(
                "collbench_proxy_step_seconds",
                "The time of a proxy step in a phase.",
            )?,
            rank_seconds: families.counters(
                "collbench_rank_step_seconds_total",
                "The time of a rank's traced steps in a phase. Steps that overlap all count.",
                &["rank", "host", "source", "phase"],
            ),
            link_wait_seconds: families.counters(
                "collbench_link_wait_seconds_total",
                "The time that a rank's kernel waited for a peer's data or for its credit.",
                &["rank", "peer", "phase"],
            ),
            link_wire_seconds: families.counters(
                "collbench_link_wire_seconds_total",
                "The time that the network took to accept a rank's messages to a peer.",
                &["rank", "peer"],
            ),
            link_wire_bytes: families.counters(
                "collbench_link_wire_bytes_total",
                "The bytes of those messages, flags included.",
                &["rank", "peer"],
            ),
            link_wire_messages: families.counters(
                "collbench_link_wire_messages_total",
                "The number of those messages.",
                &["rank", "peer"],
            ),
            algorithms: BTreeSet::new(),
            hosts: info.devices.iter().map(|device| (device.rank, device.host.clone())).collect(),
        })
    }

    pub fn series(&self) -> [&MetricFamily; 5] {
        [
            &self.rank_seconds,
            &self.link_wait_seconds,
            &self.link_wire_seconds,
            &self.link_wire_bytes,
            &self.link_wire_messages,
        ]
    }

    /// Counts every step of a cell, under the algorithm and protocol that ran.
    pub fn add_traces(&mut self, row: &Row, traces: &[Trace]) {
        if traces.is_empty() {
            return;
        }
        let (algorithm, protocol) = (
            &row.used.algorithm.clone().map(String::from).unwrap_or_default(),
            row.used.protocol.map_or("", |protocol| protocol.name()),
        );
        let (engine, key) = (row.cell.engine, (row.cell.engine, algorithm.to_owned()));
        if self.algorithms.len() < MOST_ALGORITHMS {
            self.algorithms.insert(key.clone());
        }
        let algorithm = if self.algorithms.contains(&key) { algorithm } else { "other" };

        // A series is looked up once a cell, not once a step. Local histograms flush when dropped.
        let mut histograms: [Option<LocalHistogram>; Phase::COUNT] = Default::default();
        for trace in traces {
            for_each_phase(trace, engine, |time| {
                let family = match time.phase {
                    Phase::Kernel(_) | Phase::Unsplit => &self.kernel_seconds,
                    Phase::Proxy(_) => &self.proxy_seconds,
                };
                histograms[time.phase.index()]
                    .get_or_insert_with(|| {
                        family
                            .with_label_values(&[engine.name(), time.phase.name(), algorithm, protocol])
                            .local()
                    })
                    .observe(time.length_ns as f64 / 1e9);
            });
        }
        for total in summarise(&row.cell, traces) {
            self.add_total(total, row.cell.split.has_rounds());
        }
    }

    /// Adds a sum of steps to the counters of its rank and link. Pairs have no link's, since every two ranks would get one.
    pub fn add_total(&mut self, total: StepTotal, is_of_pair: bool) {
        let StepTotal { rank, peer, phase, steps, total_ns, bytes, .. } = total;
        let host = self.hosts.get(&rank).map_or("", String::as_str);
        let (rank, seconds) = (rank.to_string(), total_ns as f64 / 1e9);
        *self.rank_seconds.at(&[rank.as_str(), host, phase.source(), phase.name()]) += seconds;
        let Some(peer) = peer.filter(|_| !is_of_pair).map(|peer| peer.to_string()) else { return };
        match phase {
            Phase::Kernel(wait) => {
                *self.link_wait_seconds.at(&[rank.as_str(), &peer, wait.name()]) += seconds;
            }
            Phase::Proxy(ProxyPhase::SendWire) => {
                *self.link_wire_seconds.at(&[&rank, &peer]) += seconds;
                *self.link_wire_bytes.at(&[&rank, &peer]) += bytes as f64;
                *self.link_wire_messages.at(&[&rank, &peer]) += steps as f64;
            }
            Phase::Unsplit | Phase::Proxy(_) => {}
        }
    }
}
