//! Turns Prometheus's text into OTLP requests. A stored run has only that text, so all metrics go this way.
//!
//! Names stay whole and carry no unit, so that a Prometheus behind the collector gives them back as they were.

use std::io::{BufRead, BufReader, Lines};
use std::ops::Range;

use collbench_core::collective::names::counted;
use collbench_core::{Error, Result};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::number_data_point::Value;
use opentelemetry_proto::tonic::metrics::v1::{
    AggregationTemporality, Gauge, Histogram, HistogramDataPoint, Metric, NumberDataPoint, ResourceMetrics,
    ScopeMetrics, Sum,
};
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;

use super::{Batch, Collector, Delivery, ITEMS_PER_REQUEST, attribute, scope};
use crate::exposition::Exposition;

pub struct MetricBatches {
    lines: Lines<BufReader<Exposition>>,
    resource: Resource,
    /// From the start of the counters to the time of the values.
    period_ns: Range<u64>,
    /// The family that is being read: without points, and with those of this batch.
    declared: Metric,
    family: Option<Metric>,
    /// The earlier families of this batch.
    full: Vec<Metric>,
    /// The histogram that is being read. Its `count` is that of its buckets so far.
    buckets: HistogramDataPoint,
    /// The points that have been read.
    points: u64,
    malformed_lines: u64,
}

impl Iterator for MetricBatches {
    type Item = Batch;

    fn next(&mut self) -> Option<Batch> {
        let before = self.points;
        while self.points - before < ITEMS_PER_REQUEST as u64
            && let Some(line) = self.lines.next()
        {
            self.malformed_lines += u64::from(line.ok().and_then(|line| self.read(&line)).is_none());
        }
        let items @ 1.. = self.points - before else { return None };
        let metrics = self.full.drain(..).chain(self.family.take()).collect();
        let scope_metrics = vec![ScopeMetrics { scope: scope(), metrics, ..Default::default() }];
        let resource = Some(self.resource.clone());
        let resource_metrics = vec![ResourceMetrics { resource, scope_metrics, ..Default::default() }];
        Some(Batch { body: ExportMetricsServiceRequest { resource_metrics }.encode_to_vec(), items })
    }
}

impl MetricBatches {
    pub(super) fn new(text: Exposition, resource: Resource, period_ns: Range<u64>) -> Self {
        let (declared, family, full, buckets, points, malformed_lines) = Default::default();
        let lines = BufReader::new(text).lines();
        Self { lines, resource, period_ns, declared, family, full, buckets, points, malformed_lines }
    }

    /// Sends them all, and returns the number of points if they have all arrived.
    pub(super) fn send(mut self, collector: &Collector) -> Result<u64> {
        let mut delivery = Delivery::default();
        delivery.send_all(collector, &mut self);
        // If the delivery was given up, the rest are only counted.
        self.by_ref().for_each(drop);
        match (delivery.outcome(collector, self.points)?, self.malformed_lines) {
            (points, 0) => Ok(points),
            (points, lines) => Err(Error::Invalid(format!(
                "the metrics have {}. The other {points} points were delivered",
                counted(lines, "malformed line")
            ))),
        }
    }

    fn read(&mut self, line: &str) -> Option<()> {
        if let Some(help) = line.strip_prefix("# HELP ") {
            self.declared.description = help.split_once(' ')?.1.to_owned();
        } else if let Some(declaration) = line.strip_prefix("# TYPE ") {
            let (name, kind) = declaration.split_once(' ')?;
            self.full.extend(self.family.take());
            (self.declared.name, self.declared.data) = (name.to_owned(), Some(no_points(kind)?));
        } else if !line.is_empty() {
            self.add(Sample::parse(line)?)?;
        }
        Some(())
    }

    fn add(&mut self, sample: Sample) -> Option<()> {
        let suffix = sample.name.strip_prefix(&self.declared.name)?;
        let Range { start: start_time_unix_nano, end: time_unix_nano } = self.period_ns;
        match (self.family.get_or_insert_with(|| self.declared.clone()).data.as_mut()?, suffix) {
            (Data::Gauge(Gauge { data_points }) | Data::Sum(Sum { data_points, .. }), "") => {
                data_points.push(NumberDataPoint {
                    value: Some(Value::AsDouble(sample.value)),
                    attributes: sample.attributes(),
                    start_time_unix_nano,
                    time_unix_nano,
                    ..Default::default()
                });
            }
            (Data::Histogram(_), "_bucket") => return add_bucket(&mut self.buckets, &sample),
            (Data::Histogram(_), "_sum") => {
                self.buckets.sum = Some(sample.value);
                return Some(());
            }
            (Data::Histogram(Histogram { data_points, .. }), "_count") => {
                data_points.push(HistogramDataPoint {
                    attributes: sample.attributes(),
                    start_time_unix_nano,
                    time_unix_nano,
                    ..std::mem::take(&mut self.buckets)
                });
            }
            _ => return None,
        }
        self.points += 1;
        Some(())
    }
}

fn no_points(kind: &str) -> Option<Data> {
    let aggregation_temporality = AggregationTemporality::Cumulative.into();
    match kind {
        "gauge" => Some(Data::Gauge(Gauge::default())),
        "counter" => {
            Some(Data::Sum(Sum { aggregation_temporality, is_monotonic: true, data_points: vec![] }))
        }
        "histogram" => Some(Data::Histogram(Histogram { aggregation_temporality, data_points: vec![] })),
        _ => None,
    }
}

/// A bucket of Prometheus includes those before it, and one of OTLP does not. OTLP leaves out the last bound.
fn add_bucket(point: &mut HistogramDataPoint, sample: &Sample) -> Option<()> {
    let bound: f64 = sample.labels.iter().find(|(name, _)| *name == "le")?.1.parse().ok()?;
    let count = sample.value as u64;
    point.explicit_bounds.extend(bound.is_finite().then_some(bound));
    point.bucket_counts.push(count.checked_sub(point.count)?);
    point.count = count;
    Some(())
}

/// A line such as `name{label="text"} 1.5`. Each of ours has a label.
struct Sample<'a> {
    name: &'a str,
    labels: Vec<(&'a str, String)>,
    value: f64,
}

impl<'a> Sample<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (name, rest) = line.split_once('{')?;
        let (mut rest, value) = rest.rsplit_once("} ")?;
        let mut labels = Vec::new();
        while !rest.is_empty() {
            let (label, quoted) = rest.split_once("=\"")?;
            let (mut characters, mut text) = (quoted.chars(), String::new());
            loop {
                match characters.next()? {
                    '"' => break,
                    '\\' => text.push(characters.next().map(|it| if it == 'n' { '\n' } else { it })?),
                    character => text.push(character),
                }
            }
            labels.push((label, text));
            rest = characters.as_str().trim_start_matches(',');
        }
        Some(Self { name, labels, value: value.parse().ok()? })
    }

    /// To Prometheus, an empty label is an absent one.
    fn attributes(self) -> Vec<KeyValue> {
        let present = self.labels.into_iter().filter(|(_, text)| !text.is_empty());
        present.map(|(label, text)| attribute(label.into(), text)).collect()
    }
}
