//! Delivers a run's spans over OTLP/HTTP, and counts those that did not arrive.
//!
//! The SDK's batch processor drops most of a burst, and its exporter hides the spans that a collector
//! rejects. Both report success, so the requests are made here.

use std::collections::HashMap;
use std::io::Write;
use std::time::Duration;

use collbench_core::{Error, Result};
use collbench_run::{Row, Run, RunInfo, TracedOperation};
use flate2::write::GzEncoder;
use opentelemetry::KeyValue;
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span};
use opentelemetry_proto::transform::common::tonic::ResourceAttributesWithSchema;
use opentelemetry_sdk::resource::EnvResourceDetector;
use percent_encoding::percent_decode_str;
use prost::Message;
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Certificate, Client, ClientBuilder, Identity, Url};

use super::client::{HttpClient, SendError, extend_url, parse_url};
use super::spans::Traces;

/// Half of what Jaeger's queue holds by default. It drops the overflow, and still reports success.
const SPANS_PER_REQUEST: usize = 1_000;
/// After this many requests in a row have failed, each with its retries, the rest are not sent.
const MOST_FAILURES_IN_A_ROW: u32 = 3;
/// The time allowed for one request, which is OTLP's default.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Looks up an environment variable.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The process's own variables. OpenTelemetry reads an empty one as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var_os(name)
        .map(|value| value.to_string_lossy().trim().to_owned())
        .filter(|value| !value.is_empty())
}

/// Sends spans to one collector.
pub struct OtlpExporter {
    client: HttpClient,
    gzip: bool,
    service_name: Option<String>,
}

/// The spans of one run on their way to a collector.
struct Delivery<'a> {
    collector: &'a OtlpExporter,
    info: &'a RunInfo,
    resource: Resource,
    batch: Vec<Span>,
    spans: u64,
    delivered: u64,
    /// Why the latest spans that were lost did not arrive.
    failure: Option<String>,
    failures_in_a_row: u32,
    /// Spans that the collector took, in answers whose count of rejected ones was cut off.
    unconfirmed: u64,
}

impl OtlpExporter {
    /// The collector that `--otlp` names, or else the variables. `None` if neither does.
    pub fn configure(flag: Option<&str>, variables: Variables) -> Result<Option<Self>> {
        let (origin, url) = match flag {
            Some(text) => ("--otlp".to_owned(), traces_url(parse_url("--otlp", text)?)),
            None => match url_from_variables(variables)? {
                Some(found) => found,
                None => return Ok(None),
            },
        };
        let gzip = match setting(variables, "COMPRESSION") {
            Some((_, value)) if value.eq_ignore_ascii_case("gzip") => true,
            Some((name, value)) if !value.eq_ignore_ascii_case("none") => {
                return Err(Error::invalid(name, format!("`{value}` is neither `gzip` nor `none`")));
            }
            _ => false,
        };
        let headers =
            setting(variables, "HEADERS").map(|(name, list)| parse_headers(&name, &list)).transpose()?;
        let client = HttpClient::new(&origin, url, headers.unwrap_or_default(), client_builder(variables)?)?;
        Ok(Some(Self { client, gzip, service_name: variables("OTEL_SERVICE_NAME") }))
    }

    /// Sends every stored operation, holding one at a time, and returns the number of spans. If any did not
    /// arrive, the error says how many and why.
    pub fn send(&self, run: &Run) -> Result<u64> {
        let rows: HashMap<u32, _> = run.rows.iter().map(|row| (row.cell.number, row)).collect();
        let (mut delivery, mut damage) = (Delivery::new(self, &run.info), None);
        for operation in run.operations()?.map_while(|read| read.map_err(|error| damage = Some(error)).ok()) {
            // A sweep that was killed may have stored a cell's steps and not its row.
            rows.get(&operation.cell).iter().for_each(|row| delivery.add(row, &operation));
        }
        delivery.end(damage)
    }

    fn post(&self, resource: &Resource, spans: Vec<Span>) -> Result<ExportTraceServiceResponse, SendError> {
        let (name, version) = ("collbench".to_owned(), env!("CARGO_PKG_VERSION").to_owned());
        let scope = Some(InstrumentationScope { name, version, ..Default::default() });
        let scope_spans = vec![ScopeSpans { scope, spans, ..Default::default() }];
        let resource_spans =
            vec![ResourceSpans { resource: Some(resource.clone()), scope_spans, ..Default::default() }];
        let mut body = ExportTraceServiceRequest { resource_spans }.encode_to_vec();
        if self.gzip {
            let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
            body = encoder
                .write_all(&body)
                .and_then(|()| encoder.finish())
                .map_err(|cause| SendError::Failed(cause.to_string()))?;
        }
        let reply = self.client.send(|| {
            let request =
                self.client.post().header(CONTENT_TYPE, "application/x-protobuf").body(body.clone());
            if self.gzip { request.header(CONTENT_ENCODING, "gzip") } else { request }
        })?;
        ExportTraceServiceResponse::decode(reply.as_slice())
            .map_err(|_| SendError::Failed("its answer is not OTLP".into()))
    }

    /// Later attributes override earlier ones, so the user's variables win.
    fn resource(&self, info: &RunInfo) -> Resource {
        let version =
            info.versions.get("collbench").map(|version| KeyValue::new("service.version", version.clone()));
        let labels = info
            .labels
            .iter()
            .map(|(key, value)| KeyValue::new(format!("collbench.label.{key}"), value.clone()));
        let resource = opentelemetry_sdk::Resource::builder_empty()
            .with_service_name("collbench")
            .with_attribute(KeyValue::new("collbench.run", info.id.clone()))
            .with_attributes(version.into_iter().chain(labels))
            .with_detector(Box::new(EnvResourceDetector::new()))
            .with_attributes(self.service_name.clone().map(|name| KeyValue::new("service.name", name)))
            .build();
        Resource {
            attributes: ResourceAttributesWithSchema::from(&resource).attributes.0,
            ..Default::default()
        }
    }
}

impl<'a> Delivery<'a> {
    fn new(collector: &'a OtlpExporter, info: &'a RunInfo) -> Self {
        let (batch, spans, delivered, failure, failures_in_a_row, unconfirmed) = Default::default();
        let resource = collector.resource(info);
        Self { collector, info, resource, batch, spans, delivered, failure, failures_in_a_row, unconfirmed }
    }

    fn add(&mut self, row: &Row, operation: &TracedOperation) {
        let traces = Traces::new(self.info, row, operation);
        self.spans += traces.span_count();
        if !self.has_given_up() {
            traces.for_each_span(|span| {
                self.batch.push(span);
                if self.batch.len() == SPANS_PER_REQUEST {
                    self.flush();
                }
            });
        }
    }

    fn has_given_up(&self) -> bool {
        self.failures_in_a_row >= MOST_FAILURES_IN_A_ROW
    }

    fn flush(&mut self) {
        let (count, spans) = (self.batch.len() as u64, std::mem::take(&mut self.batch));
        if count == 0 || self.has_given_up() {
            return;
        }
        let reply = self.collector.post(&self.resource, spans);
        let has_failed = matches!(reply, Err(SendError::Failed(_)));
        self.failures_in_a_row = if has_failed { self.failures_in_a_row + 1 } else { 0 };
        match reply.map(|reply| reply.partial_success.unwrap_or_default()) {
            Ok(partial) if partial.rejected_spans > 0 => {
                self.delivered += count.saturating_sub(partial.rejected_spans.unsigned_abs());
                let said = self.collector.client.secrets.quote(partial.error_message.as_bytes());
                self.failure = Some(format!("it rejected them, saying {said:?}"));
            }
            Ok(_) => self.delivered += count,
            Err(SendError::CutOff(_)) => self.unconfirmed += count,
            Err(SendError::Failed(cause)) => self.failure = Some(cause),
        }
    }

    /// `damage` is what ended the stored operations early.
    fn end(mut self, damage: Option<Error>) -> Result<u64> {
        self.flush();
        let Self { collector, spans, delivered, failure, unconfirmed, .. } = self;
        let name = collector.client.name();
        match (failure, damage) {
            (Some(cause), _) => Err(Error::failed(
                format!("{} of {spans} spans were not delivered to {name}", spans - delivered - unconfirmed),
                cause,
            )),
            (None, Some(error)) => {
                Err(Error::Invalid(format!("{error}. The {spans} spans before it were delivered")))
            }
            (None, None) if unconfirmed > 0 => Err(Error::failed(
                format!("{name} did not confirm {unconfirmed} of {spans} spans"),
                "it took them, but its answer was cut off before it said whether it rejects any",
            )),
            (None, None) => Ok(spans),
        }
    }
}

/// People often give the full URL where a base is asked for.
fn traces_url(base: Url) -> Url {
    if base.path().ends_with("/v1/traces") { base } else { extend_url(base, &["v1", "traces"]) }
}

/// The name and value of the variable for traces, or else of the one for all signals.
fn setting(variables: Variables, suffix: &str) -> Option<(String, String)> {
    [format!("OTEL_EXPORTER_OTLP_TRACES_{suffix}"), format!("OTEL_EXPORTER_OTLP_{suffix}")]
        .into_iter()
        .find_map(|name| variables(&name).map(|value| (name, value)))
}

fn url_from_variables(variables: Variables) -> Result<Option<(String, Url)>> {
    let disabled = variables("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
        || variables("OTEL_TRACES_EXPORTER").is_some_and(|list| !list.to_ascii_lowercase().contains("otlp"));
    let Some((origin, text)) = setting(variables, "ENDPOINT").filter(|_| !disabled) else { return Ok(None) };
    if let Some((name, protocol)) =
        setting(variables, "PROTOCOL").filter(|(_, value)| value != "http/protobuf")
    {
        let remedy = "Give its HTTP address with --otlp, or set OTEL_TRACES_EXPORTER=none";
        return Err(Error::invalid(
            name,
            format!("collbench sends `http/protobuf`, not `{protocol}`. {remedy}"),
        ));
    }
    let url = parse_url(&origin, &text)?;
    let url = if origin.contains("_TRACES_") { url } else { traces_url(url) };
    Ok(Some((origin, url)))
}

/// A client with the time-out and certificates that the variables ask for.
fn client_builder(variables: Variables) -> Result<ClientBuilder> {
    let mut builder = Client::builder().timeout(TIMEOUT);
    if let Some((name, value)) = setting(variables, "TIMEOUT") {
        let Ok(timeout_ms @ 1..) = value.parse::<u32>() else {
            return Err(Error::invalid(name, format!("`{value}` is not a positive number of milliseconds")));
        };
        builder = builder.timeout(Duration::from_millis(timeout_ms.into()));
    }
    let read = |(name, path): &(String, String)| {
        std::fs::read(path).map_err(|cause| Error::invalid(name, format!("{path}: {cause}")))
    };
    if let Some(file) = setting(variables, "CERTIFICATE") {
        let roots = Certificate::from_pem_bundle(&read(&file)?).ok().filter(|roots| !roots.is_empty());
        let none = || Error::invalid(&file.0, format!("{} holds no PEM certificate", file.1));
        builder = builder.tls_certs_only(roots.ok_or_else(none)?);
    }
    match (setting(variables, "CLIENT_CERTIFICATE"), setting(variables, "CLIENT_KEY")) {
        (Some(certificate), Some(key)) => {
            let identity = Identity::from_pem(&[read(&certificate)?, read(&key)?].join(&b'\n'));
            let cause = format!("{} and {} are not a PEM certificate and its key", certificate.1, key.1);
            Ok(builder.identity(identity.map_err(|_| Error::invalid(certificate.0, cause))?))
        }
        (Some((name, _)), None) | (None, Some((name, _))) => {
            Err(Error::invalid(name, "CLIENT_CERTIFICATE and CLIENT_KEY must be set together"))
        }
        (None, None) => Ok(builder),
    }
}

/// Reads `name=value,name=value`, with percent escapes. An error gives a position, since values are secret.
fn parse_headers(origin: &str, list: &str) -> Result<HeaderMap> {
    let parse = |entry: &str| {
        let (name, value) = entry.split_once('=')?;
        let mut value = HeaderValue::from_bytes(&Vec::from_iter(percent_decode_str(value.trim()))).ok()?;
        value.set_sensitive(true);
        Some((name.trim().parse::<HeaderName>().ok()?, value))
    };
    let malformed =
        |position| Error::invalid(origin, format!("entry {position} is not a header's name=value"));
    let entries = list.split(',').zip(1..).filter(|(entry, _)| !entry.trim().is_empty());
    entries.map(|(entry, position)| parse(entry).ok_or_else(|| malformed(position))).collect()
}
