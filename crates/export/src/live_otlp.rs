//! What a running sweep sends over OTLP. The run folder is the queue of spans, so a slow collector loses none.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use collbench_core::{Error, Result};
use collbench_run::{Measured, Run, RunInfo, RunWriter};

use super::exposition::Exposition;
use super::otlp::{Collectors, Delivery, MetricBatches, SpanBatches, metric_interval};

/// Between two passes, each signal starts requests for this long. The rest waits for the next gap.
const SENDING_TIME: Duration = Duration::from_secs(2);
const METRIC_INTERVAL: Duration = Duration::from_secs(15);

pub struct LiveOtlp {
    collectors: Collectors,
    dir: PathBuf,
    info: RunInfo,
    /// Opened at the first new row, since a resumed sweep may rewrite the stored steps until then.
    spans: Option<Result<SpanBatches>>,
    span_delivery: Delivery,
    /// What is left of the latest snapshot of the metrics. Its losses do not count, since a later one replaces it.
    snapshot: Option<MetricBatches>,
    snapshot_delivery: Delivery,
    next_snapshot: Instant,
    interval: Duration,
}

impl LiveOtlp {
    pub fn new(flag: Option<&str>, writer: &RunWriter) -> Result<Self> {
        let collectors = Collectors::configure(flag)?;
        let interval = collectors.metrics.as_ref().map(|_| metric_interval(METRIC_INTERVAL)).transpose()?;
        Ok(Self {
            collectors,
            dir: writer.dir().to_owned(),
            info: writer.info().clone(),
            spans: None,
            span_delivery: Delivery::default(),
            snapshot: None,
            snapshot_delivery: Delivery::default(),
            next_snapshot: Instant::now(),
            interval: interval.unwrap_or_default(),
        })
    }

    pub fn sends_spans(&self) -> bool {
        self.collectors.traces.is_some()
    }

    /// `candidates` have just been stored. No request is under way when this returns.
    pub fn send_between_passes(&mut self, candidates: &[Measured], metrics: impl FnOnce() -> Exposition) {
        if let Some(collector) = &self.collectors.metrics {
            if self.snapshot.is_none() && Instant::now() >= self.next_snapshot {
                self.snapshot =
                    Some(collector.metric_batches(metrics(), &collector.resource_of_run(&self.info)));
                self.next_snapshot = Instant::now() + self.interval;
            }
            let deadline = Instant::now() + SENDING_TIME;
            self.snapshot
                .take_if(|snapshot| self.snapshot_delivery.send_until(deadline, collector, snapshot));
        }
        if let Some(collector) = &self.collectors.traces
            && let Ok(spans) =
                self.spans.get_or_insert_with(|| collector.span_batches(&Run::open(&self.dir)?))
        {
            spans.add_rows(candidates.iter().map(|measured| &measured.row));
            self.span_delivery.send_until(Instant::now() + SENDING_TIME, collector, spans);
        }
    }

    /// Sends the final metrics and the spans that are left, and says what did not arrive.
    pub fn finish(&mut self, metrics: &Exposition) -> Vec<Error> {
        let collectors = std::mem::take(&mut self.collectors);
        let points = collectors
            .metrics
            .map(|collector| collector.send_metrics(metrics.clone(), &collector.resource_of_run(&self.info)));
        let spans = collectors.traces.map(|collector| match self.spans.take() {
            Some(Ok(spans)) => spans.finish(&collector, std::mem::take(&mut self.span_delivery)),
            _ => collector.send_spans(&Run::open(&self.dir)?),
        });
        spans.into_iter().chain(points).filter_map(Result::err).collect()
    }
}
