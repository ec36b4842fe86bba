//! Sends spans and metrics over OTLP, by HTTP or gRPC, and counts those that did not arrive.
//!
//! The SDK's batch processor drops most of a burst, and its exporters hide what a collector rejects. Both report
//! success, so the requests are made here.

mod delivery;
mod grpc;
mod metric_batches;
mod span_batches;
pub mod spans;
mod variables;

use std::io::Write;

use collbench_core::event::now_ns;
use collbench_core::{Error, Result};
use collbench_run::{Run, RunInfo};
use flate2::write::GzEncoder;
use opentelemetry::{KeyValue, Value};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceResponse;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use opentelemetry_proto::tonic::common::{self, v1::InstrumentationScope};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::transform::common::tonic::ResourceAttributesWithSchema;
use opentelemetry_sdk::resource::EnvResourceDetector;
use prost::Message;
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::client::{HttpClient, SendError};
use super::exposition::Exposition;

pub use delivery::Delivery;
pub use metric_batches::MetricBatches;
pub use span_batches::SpanBatches;
pub use variables::{Variables, metric_interval, variable};

/// Half of the spans that Jaeger's queue holds by default. It drops the overflow, and still reports success.
/// As many spans or points also stay well under the 4 MiB that gRPC servers accept.
const ITEMS_PER_REQUEST: usize = 1_000;

/// What OpenTelemetry calls a kind of data.
#[derive(Clone, Copy, PartialEq)]
pub enum Signal {
    Traces,
    Metrics,
}

impl Signal {
    /// As in its URL.
    fn name(self) -> &'static str {
        match self {
            Self::Traces => "traces",
            Self::Metrics => "metrics",
        }
    }

    fn items(self) -> &'static str {
        match self {
            Self::Traces => "spans",
            Self::Metrics => "metric points",
        }
    }

    /// The variable that turns it off.
    fn exporter_variable(self) -> String {
        format!("OTEL_{}_EXPORTER", self.name().to_uppercase())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    Http,
    Grpc,
}

/// An encoded request, and the number of spans or points in it.
pub struct Batch {
    body: Vec<u8>,
    items: u64,
}

/// How many items of a batch a collector has refused, and why.
struct Rejected {
    items: u64,
    reason: String,
}

/// Where each signal goes.
#[derive(Default)]
pub struct Collectors {
    pub traces: Option<Collector>,
    pub metrics: Option<Collector>,
}

impl Collectors {
    pub fn configure(flag: Option<&str>) -> Result<Self> {
        let traces = Collector::configure(Signal::Traces, flag, &variable)?;
        let metrics = Collector::configure(Signal::Metrics, flag, &variable)?;
        if flag.is_some() && traces.is_none() && metrics.is_none() {
            let cause = "OTEL_TRACES_EXPORTER or OTEL_METRICS_EXPORTER has turned off all that it would get";
            return Err(Error::invalid("--otlp", cause));
        }
        Ok(Self { traces, metrics })
    }
}

/// The receiver of one signal.
pub struct Collector {
    signal: Signal,
    protocol: Protocol,
    client: HttpClient,
    gzip: bool,
    service_name: Option<String>,
    /// When the counters are said to have started.
    started_ns: u64,
}

impl Collector {
    /// The collector that `--otlp` names, or else the variables. `None` if neither does, or the signal is off.
    pub fn configure(signal: Signal, flag: Option<&str>, variables: Variables) -> Result<Option<Self>> {
        let settings = variables::Settings { signal, variables };
        let Some((client, protocol)) = settings.client(flag)? else { return Ok(None) };
        let (gzip, service_name) = (settings.gzip()?, variables("OTEL_SERVICE_NAME"));
        Ok(Some(Self { signal, protocol, client, gzip, service_name, started_ns: now_ns() }))
    }

    /// Sends every stored operation, and returns the number of spans. If any did not arrive, the error says how
    /// many and why.
    pub fn send_spans(&self, run: &Run) -> Result<u64> {
        self.span_batches(run)?.finish(self, Delivery::default())
    }

    pub fn span_batches(&self, run: &Run) -> Result<SpanBatches> {
        SpanBatches::new(run, self.resource_of_run(&run.info))
    }

    /// Sends metrics as their values at this moment, and returns the number of points. The error is
    /// [`Error::Unsupported`] if the server takes no metrics at all.
    pub fn send_metrics(&self, text: Exposition, resource: &Resource) -> Result<u64> {
        self.metric_batches(text, resource).send(self)
    }

    pub fn metric_batches(&self, text: Exposition, resource: &Resource) -> MetricBatches {
        MetricBatches::new(text, resource.clone(), self.started_ns..now_ns())
    }

    pub fn resource_of_run(&self, info: &RunInfo) -> Resource {
        let version =
            info.versions.get("collbench").map(|version| KeyValue::new("service.version", version.clone()));
        let labels = info
            .labels
            .iter()
            .map(|(key, value)| KeyValue::new(format!("collbench.label.{key}"), value.clone()));
        self.resource(&info.id, version.into_iter().chain(labels))
    }

    /// Later attributes override earlier ones, so the user's variables win.
    pub fn resource(&self, run: &str, attributes: impl IntoIterator<Item = KeyValue>) -> Resource {
        let resource = opentelemetry_sdk::Resource::builder_empty()
            .with_service_name("collbench")
            .with_attribute(KeyValue::new("collbench.run", run.to_owned()))
            .with_attributes(attributes)
            .with_detector(Box::new(EnvResourceDetector::new()))
            .with_attributes(self.service_name.clone().map(|name| KeyValue::new("service.name", name)))
            .build();
        Resource {
            attributes: ResourceAttributesWithSchema::from(&resource).attributes.0,
            ..Default::default()
        }
    }

    fn send_once(&self, batch: &Batch) -> Result<Rejected, SendError> {
        let compressed = self.gzip.then(|| compress(&batch.body)).transpose();
        let compressed = compressed.map_err(|cause| SendError::Failed(cause.to_string()))?;
        let body = compressed.unwrap_or_else(|| batch.body.clone());
        let answer = match self.protocol {
            Protocol::Grpc => grpc::call(&self.client, &body, self.gzip)?,
            Protocol::Http => {
                let request = self.client.post().header(CONTENT_TYPE, "application/x-protobuf").body(body);
                let request = if self.gzip { request.header(CONTENT_ENCODING, "gzip") } else { request };
                self.client.send_once(request)?.body
            }
        };
        let (items, reason) = match self.signal {
            Signal::Traces => ExportTraceServiceResponse::decode(&answer[..])
                .map(|answer| answer.partial_success.map(|it| (it.rejected_spans, it.error_message))),
            Signal::Metrics => ExportMetricsServiceResponse::decode(&answer[..])
                .map(|answer| answer.partial_success.map(|it| (it.rejected_data_points, it.error_message))),
        }
        .map_err(|_| SendError::Failed("its answer is not OTLP".into()))?
        .unwrap_or_default();
        let items = u64::try_from(items).unwrap_or(0).min(batch.items);
        Ok(Rejected { items, reason: self.client.secrets.quote(reason.as_bytes()) })
    }

    /// A server answers the other protocol with errors that do not show the mistake.
    pub(crate) fn protocol_hint(&self) -> &'static str {
        match (self.protocol, self.client.port()) {
            (Protocol::Http, Some(4317)) => ". Port 4317 usually needs OTEL_EXPORTER_OTLP_PROTOCOL=grpc",
            (Protocol::Grpc, Some(4318)) => {
                ". Port 4318 usually needs OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf"
            }
            _ => "",
        }
    }
}

pub fn attribute(key: String, value: impl Into<Value>) -> common::v1::KeyValue {
    common::v1::KeyValue { key, value: Some(value.into().into()), ..Default::default() }
}

fn scope() -> Option<InstrumentationScope> {
    let (name, version) = ("collbench".to_owned(), env!("CARGO_PKG_VERSION").to_owned());
    Some(InstrumentationScope { name, version, ..Default::default() })
}

fn compress(body: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(body)?;
    encoder.finish()
}
