//! A run's stored operations as OTLP requests. One operation is in memory at a time, and the run may still be growing.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use collbench_core::{Error, Result};
use collbench_run::{Operations, Row, Run, RunInfo};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span};
use prost::Message;

use super::spans::Traces;
use super::{Batch, Collector, Delivery, ITEMS_PER_REQUEST, scope};

/// After it has run out, it gives more batches once the sweep has stored more.
pub struct SpanBatches {
    info: Arc<RunInfo>,
    resource: Resource,
    operations: Operations,
    /// By cell, the rows of the operations that have not been read.
    rows: HashMap<u32, Row>,
    /// What is left of the operation that was read last.
    traces: Option<Traces>,
    ready: VecDeque<Span>,
    /// The spans of all operations that have been read.
    spans: u64,
    /// What ended the stored operations early.
    damage: Option<Error>,
}

impl SpanBatches {
    pub(super) fn new(run: &Run, resource: Resource) -> Result<Self> {
        let (rows, traces, ready, spans, damage) = Default::default();
        let (info, operations) = (Arc::new(run.info.clone()), run.operations()?);
        let mut batches = Self { info, resource, operations, rows, traces, ready, spans, damage };
        batches.add_rows(&run.rows);
        Ok(batches)
    }

    /// Takes the rows that the sweep has just stored.
    pub fn add_rows<'a>(&mut self, rows: impl IntoIterator<Item = &'a Row>) {
        self.rows.extend(
            rows.into_iter().filter(|row| row.trace_id.is_some()).map(|row| (row.cell.number, row.clone())),
        );
    }

    /// Sends the rest, and returns the number of all spans if they have all arrived.
    pub fn finish(mut self, collector: &Collector, mut delivery: Delivery) -> Result<u64> {
        delivery.send_all(collector, &mut self);
        // If the delivery was given up, the rest are only counted.
        while self.read_operation().is_some() {}
        let spans = delivery.outcome(collector, self.spans)?;
        match self.damage {
            Some(error) => {
                Err(Error::Invalid(format!("{error}. The {spans} spans before it were delivered")))
            }
            None => Ok(spans),
        }
    }

    fn read_operation(&mut self) -> Option<Traces> {
        for read in &mut self.operations {
            let operation = read.map_err(|error| self.damage = Some(error)).ok()?;
            // A sweep that was killed may have stored a cell's steps and not its row.
            if let Some(row) = self.rows.get(&operation.cell) {
                let traces = Traces::new(self.info.clone(), row.clone(), operation);
                self.spans += traces.span_count();
                return Some(traces);
            }
        }
        self.rows.clear();
        None
    }

    fn next_trace(&mut self) -> Option<Vec<Span>> {
        self.traces.as_mut().and_then(Iterator::next).or_else(|| {
            self.traces = self.read_operation();
            self.traces.as_mut()?.next()
        })
    }
}

impl Iterator for SpanBatches {
    type Item = Batch;

    fn next(&mut self) -> Option<Batch> {
        while self.ready.len() < ITEMS_PER_REQUEST
            && let Some(spans) = self.next_trace()
        {
            self.ready.extend(spans);
        }
        let spans = Vec::from_iter(self.ready.drain(..self.ready.len().min(ITEMS_PER_REQUEST)));
        let items = spans.len() as u64;
        let scope_spans = vec![ScopeSpans { scope: scope(), spans, ..Default::default() }];
        let resource_spans =
            vec![ResourceSpans { resource: Some(self.resource.clone()), scope_spans, ..Default::default() }];
        (items > 0)
            .then(|| Batch { body: ExportTraceServiceRequest { resource_spans }.encode_to_vec(), items })
    }
}
