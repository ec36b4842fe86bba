//! What `--otlp` and the standard `OTEL_*` variables say about a collector.

use std::time::Duration;

use collbench_core::{Error, Result};
use percent_encoding::percent_decode_str;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{Certificate, Client, ClientBuilder, Identity, Url};

use super::{Protocol, Signal, grpc};
use crate::client::{HttpClient, extend_url, parse_url};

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

/// The time between two snapshots of the metrics.
pub fn metric_interval(default: Duration) -> Result<Duration> {
    let name = "OTEL_METRIC_EXPORT_INTERVAL";
    variable(name).map_or(Ok(default), |value| parse_milliseconds(name, &value))
}

/// The variables of one signal.
pub struct Settings<'a> {
    pub signal: Signal,
    pub variables: Variables<'a>,
}

impl Settings<'_> {
    /// A client for the signal's full URL. `None` if the signal goes nowhere.
    pub fn client(&self, flag: Option<&str>) -> Result<Option<(HttpClient, Protocol)>> {
        let exporters = (self.variables)(&self.signal.exporter_variable());
        let is_off = exporters.is_some_and(|list| !list.to_ascii_lowercase().contains("otlp"));
        let endpoint = match flag {
            Some(text) => Some(("--otlp".to_owned(), text.to_owned())),
            None => self.get("ENDPOINT").filter(|_| !is_true((self.variables)("OTEL_SDK_DISABLED"))),
        };
        let Some((origin, text)) = endpoint.filter(|_| !is_off) else { return Ok(None) };
        let protocol = self.protocol()?;
        let Some(url) = self.url(&origin, &text, protocol)? else { return Ok(None) };

        let headers = self.get("HEADERS").map(|(name, list)| parse_headers(&name, &list)).transpose()?;
        let builder = match (self.client_builder()?, protocol, url.scheme()) {
            (builder, Protocol::Http, _) => builder.http1_only(),
            // A proxy for plain HTTP does not pass gRPC on.
            (builder, Protocol::Grpc, "http") => builder.http2_prior_knowledge().no_proxy(),
            (builder, Protocol::Grpc, _) => builder.http2_prior_knowledge(),
        };
        Ok(Some((HttpClient::new(&origin, url, headers.unwrap_or_default(), builder)?, protocol)))
    }

    pub fn gzip(&self) -> Result<bool> {
        match self.get("COMPRESSION") {
            Some((_, value)) if value.eq_ignore_ascii_case("gzip") => Ok(true),
            Some((name, value)) if !value.eq_ignore_ascii_case("none") => {
                Err(Error::invalid(name, format!("`{value}` is neither `gzip` nor `none`")))
            }
            _ => Ok(false),
        }
    }

    /// The name and value of the signal's own variable, or else of the one for all signals.
    fn get(&self, suffix: &str) -> Option<(String, String)> {
        [self.own_name(suffix), format!("OTEL_EXPORTER_OTLP_{suffix}")]
            .into_iter()
            .find_map(|name| (self.variables)(&name).map(|value| (name, value)))
    }

    fn own_name(&self, suffix: &str) -> String {
        format!("OTEL_EXPORTER_OTLP_{}_{suffix}", self.signal.name().to_uppercase())
    }

    fn protocol(&self) -> Result<Protocol> {
        match self.get("PROTOCOL") {
            Some((_, value)) if value.eq_ignore_ascii_case("grpc") => Ok(Protocol::Grpc),
            Some((name, value)) if !value.eq_ignore_ascii_case("http/protobuf") => {
                Err(Error::invalid(name, format!("collbench sends `http/protobuf` or `grpc`, not `{value}`")))
            }
            _ => Ok(Protocol::Http),
        }
    }

    /// `None` if `text` is the full URL of the other signal.
    fn url(&self, origin: &str, text: &str, protocol: Protocol) -> Result<Option<Url>> {
        let mut url = if protocol == Protocol::Grpc && !text.contains("://") {
            let is_insecure = is_true(self.get("INSECURE").map(|(_, value)| value));
            parse_url(origin, &format!("{}://{text}", if is_insecure { "http" } else { "https" }))?
        } else {
            parse_url(origin, text)?
        };
        // People often give a signal's full URL where a base is asked for.
        let is_named = |signal: &Signal| url.path().ends_with(&format!("/v1/{}", signal.name()));
        let of_own_variable = (origin == self.own_name("ENDPOINT")).then_some(self.signal);
        let named = of_own_variable.or([Signal::Traces, Signal::Metrics].into_iter().find(is_named));
        match (named, protocol) {
            (Some(signal), _) if signal != self.signal => return Ok(None),
            (_, Protocol::Grpc) => url.set_path(grpc::path(self.signal)),
            (None, Protocol::Http) => url = extend_url(url, &["v1", self.signal.name()]),
            (Some(_), Protocol::Http) => {}
        }
        Ok(Some(url))
    }

    /// A client with the time-out and certificates that the variables ask for.
    fn client_builder(&self) -> Result<ClientBuilder> {
        let mut builder = Client::builder().timeout(TIMEOUT);
        if let Some((name, value)) = self.get("TIMEOUT") {
            builder = builder.timeout(parse_milliseconds(&name, &value)?);
        }
        let read = |(name, path): &(String, String)| {
            std::fs::read(path).map_err(|cause| Error::invalid(name, format!("{path}: {cause}")))
        };
        if let Some(file) = self.get("CERTIFICATE") {
            let roots = Certificate::from_pem_bundle(&read(&file)?).ok().filter(|roots| !roots.is_empty());
            let none = || Error::invalid(&file.0, format!("{} holds no PEM certificate", file.1));
            builder = builder.tls_certs_only(roots.ok_or_else(none)?);
        }
        match (self.get("CLIENT_CERTIFICATE"), self.get("CLIENT_KEY")) {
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
}

fn is_true(value: Option<String>) -> bool {
    value.is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

fn parse_milliseconds(name: &str, value: &str) -> Result<Duration> {
    let Ok(milliseconds @ 1..) = value.parse::<u32>() else {
        return Err(Error::invalid(name, format!("`{value}` is not a positive number of milliseconds")));
    };
    Ok(Duration::from_millis(milliseconds.into()))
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
