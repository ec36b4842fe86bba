//! Turns a stored operation into spans: `operation`, then `channel`, then `kernel.step` and `proxy.step`.

use std::ops::Range;
use std::sync::Arc;

use collbench_run::{Cell, Row, RunInfo, Status, TracedOperation};
use opentelemetry::Value;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::trace::v1::span::{Link, SpanKind};
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{Span, Status as SpanStatus};

use crate::steps::{AnyStep, StepKind, senders};

/// By default Tempo refuses a trace over 5 MB, and Jaeger reads 10,000 spans of one from Elasticsearch.
/// A larger operation continues in further traces, so that nothing is lost.
pub const MOST_SPANS_PER_TRACE: usize = 8_000;

/// The traces of one operation: one, unless it is very large. It yields the spans of each, parents first.
pub struct Traces {
    info: Arc<RunInfo>,
    row: Row,
    operation: TracedOperation,
    steps: Vec<AnyStep>,
    /// For each step, the one that sent what it received.
    senders: Vec<Option<usize>>,
    next_part: usize,
    /// For each trace, the steps under each of its `channel` spans.
    parts: Vec<Vec<Range<usize>>>,
}

/// Where a span is.
#[derive(Clone, Copy)]
struct SpanKey {
    trace_id: u128,
    /// 0 for the root, odd for a step, and even for a channel.
    serial: usize,
}

impl SpanKey {
    /// Some servers need span ids to differ between traces too.
    fn span_id(self) -> Vec<u8> {
        (self.trace_id as u64).wrapping_add(self.serial as u64).max(1).to_be_bytes().into()
    }

    fn link(self) -> Link {
        Link { trace_id: self.trace_id.to_be_bytes().into(), span_id: self.span_id(), ..Link::default() }
    }

    fn span(self, name: &str, parent: Option<Self>, (start_ns, end_ns): (u64, u64)) -> Span {
        Span {
            trace_id: self.trace_id.to_be_bytes().into(),
            span_id: self.span_id(),
            parent_span_id: parent.map(Self::span_id).unwrap_or_default(),
            name: name.to_owned(),
            kind: SpanKind::Internal.into(),
            start_time_unix_nano: start_ns,
            end_time_unix_nano: end_ns,
            ..Span::default()
        }
    }
}

impl Iterator for Traces {
    type Item = Vec<Span>;

    fn next(&mut self) -> Option<Vec<Span>> {
        let (part, channels) = (self.next_part, self.parts.get(self.next_part)?);
        self.next_part += 1;
        let (root, mut spans) = (self.root(part), vec![self.operation_span(part)]);
        for range in channels {
            let channel = SpanKey { serial: 2 * range.start + 2, ..root };
            spans.push(self.channel_span(channel, root, &self.steps[range.clone()]));
            for at in range.clone() {
                let mut span = step_span(SpanKey { serial: 2 * at + 1, ..root }, channel, &self.steps[at]);
                span.links.extend(self.senders[at].map(|sender| self.place_of_step(sender).link()));
                spans.push(span);
            }
        }
        Some(spans)
    }
}

impl Traces {
    pub fn new(info: Arc<RunInfo>, row: Row, operation: TracedOperation) -> Self {
        let steps = AnyStep::all(&operation.trace, row.cell.engine);
        let (mut parts, mut part, mut spans, mut next) = (Vec::new(), Vec::new(), 1, 0);
        let channels = steps.chunk_by(|a, b| (a.channel, a.rank) == (b.channel, b.rank));
        for piece in channels.flat_map(|channel| channel.chunks(MOST_SPANS_PER_TRACE - 2)) {
            if spans + 1 + piece.len() > MOST_SPANS_PER_TRACE {
                parts.push(std::mem::take(&mut part));
                spans = 1;
            }
            part.push(next..next + piece.len());
            spans += 1 + piece.len();
            next += piece.len();
        }
        parts.push(part);
        let senders = senders(&operation.trace, &steps);
        Self { info, row, operation, steps, senders, next_part: 0, parts }
    }

    pub fn span_count(&self) -> u64 {
        (self.steps.len() + self.parts.iter().map(|channels| 1 + channels.len()).sum::<usize>()) as u64
    }

    fn root(&self, part: usize) -> SpanKey {
        SpanKey {
            trace_id: self.info.trace_id(self.operation.cell, self.operation.index, part as u16),
            serial: 0,
        }
    }

    fn place_of_step(&self, at: usize) -> SpanKey {
        let part = self.parts.partition_point(|channels| channels.last().is_some_and(|last| last.end <= at));
        SpanKey { serial: 2 * at + 1, ..self.root(part) }
    }

    fn operation_span(&self, part: usize) -> Span {
        let (row, operation) = (&self.row, &self.operation);
        let mut span = self.root(part).span("operation", None, (operation.start_ns, operation.end_ns));
        let axes = Cell::AXES.into_iter().zip(row.cell.axes());
        span.attributes.extend(axes.map(|(name, text)| match text.parse::<i64>() {
            Ok(number) => attribute(name, number),
            Err(_) => attribute(name, text),
        }));
        span.attributes.extend([
            attribute("run", self.info.id.clone()),
            number("cell", operation.cell),
            number("operation", operation.index),
            attribute("status", row.status.name()),
            attribute("shared_gpu", row.shared_gpu),
            attribute("virtual_nodes", row.virtual_nodes),
            number("steps_left_out", operation.left_out),
            number("steps_dropped", operation.trace.dropped),
            number("part", part as u64),
            number("parts", self.parts.len() as u64),
        ]);
        let used = &row.used;
        let reported = [
            used.algorithm.clone().map(|algorithm| attribute("algorithm_used", algorithm.to_string())),
            used.protocol.map(|protocol| attribute("protocol_used", protocol.name())),
            used.channels.map(|channels| number("channels_used", channels)),
            used.transport.map(|transport| attribute("transport", transport.name())),
        ];
        span.attributes.extend(reported.into_iter().flatten());
        if row.status != Status::Ok {
            span.status = Some(SpanStatus { code: StatusCode::Error.into(), message: row.note.clone() });
        }
        // The first part, which the row names, leads to all the others, and they lead back.
        let others = if part == 0 { 1..self.parts.len() } else { 0..1 };
        span.links.extend(others.map(|other| self.root(other).link()));
        span
    }

    /// `steps` is never empty, and is in order of time.
    fn channel_span(&self, place: SpanKey, root: SpanKey, steps: &[AnyStep]) -> Span {
        let first = &steps[0];
        let end_ns = steps.iter().map(|step| step.end_ns).fold(first.end_ns, u64::max);
        let mut span = place.span("channel", Some(root), (first.start_ns, end_ns));
        span.attributes.extend([number("rank", first.rank), number("channel", first.channel)]);
        let device = self.info.devices.iter().find(|device| device.rank == first.rank);
        span.attributes.extend(device.map(|device| attribute("host", device.host.clone())));
        span
    }
}

fn step_span(place: SpanKey, channel: SpanKey, step: &AnyStep) -> Span {
    let own = match step.kind {
        StepKind::Kernel { lane, index } => [number("lane", lane), number("step", index)],
        StepKind::Proxy { direction, message } => {
            [attribute("direction", direction.name()), number("message", message.number)]
        }
    };
    let mut span = place.span(step.name(), Some(channel), (step.start_ns, step.end_ns));
    let peer = step.received.or(step.sent).map_or(-1, |message| i64::from(message.peer));
    span.attributes.reserve(11);
    span.attributes.extend([
        number("rank", step.rank),
        number("channel", step.channel),
        attribute("peer", peer),
        number("bytes", step.bytes),
    ]);
    span.attributes.extend(own);
    if let (Some(_), Some(sent)) = (step.received, step.sent) {
        span.attributes.push(number("send_peer", sent.peer));
    }
    let phases = step.phases_ns.iter().copied();
    span.attributes.extend(phases.map(|(phase, length_ns)| number(&[phase, "_ns"].concat(), length_ns)));
    span
}

fn attribute(name: &str, value: impl Into<Value>) -> KeyValue {
    super::attribute(["collbench.", name].concat(), value)
}

fn number(name: &str, value: impl Into<u64>) -> KeyValue {
    attribute(name, value.into() as i64)
}
