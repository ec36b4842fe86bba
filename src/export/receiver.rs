//! Sending to a server over HTTP, with deadlines and retries, and the Pushgateway that uses no more.

use std::time::Duration;

use reqwest::header::{CONTENT_TYPE, HeaderMap, RETRY_AFTER};
use reqwest::{Body, Client, ClientBuilder, RequestBuilder, StatusCode, Url, redirect};
use tokio::runtime::Runtime;

use super::exposition::Exposition;
use super::secrets::Secrets;
use crate::error::{Error, Result};
use crate::run::redact_url;

/// The time allowed for one request, which is also OTLP's default.
pub const TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// The pauses before each further try at a busy server that names none itself.
const PAUSES_MS: [u64; 4] = [100, 400, 1000, 2000];

/// A server that takes data at one URL.
pub struct Receiver {
    url: Url,
    /// Given a streamed body, the blocking client would report a closed stream in place of a refusal's cause.
    client: Client,
    runtime: Runtime,
    pub secrets: Secrets,
}

/// Reads an HTTP or HTTPS URL. The error does not repeat the text, whose password may be what is malformed.
pub fn parse_url(origin: &str, text: &str) -> Result<Url> {
    let expected = "expected a URL that starts with http:// or https://";
    match Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        Ok(_) => Err(Error::invalid(origin, expected)),
        Err(cause) => Err(Error::invalid(origin, format!("{expected} ({cause})"))),
    }
}

/// `url` with `path` added to its own.
pub fn extend_url(mut url: Url, path: &str) -> Url {
    url.set_path(&format!("{}/{path}", url.path().trim_end_matches('/')));
    url
}

impl Receiver {
    /// `origin` is the flag or variable that gave the URL.
    pub fn new(origin: &str, url: Url, headers: HeaderMap, mut builder: ClientBuilder) -> Result<Self> {
        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but AWS-LC is a far larger C build"
        )]
        let provider = rustls::crypto::ring::default_provider();
        // It fails only if a provider is already installed, which serves as well.
        let _ = provider.install_default();
        if url.scheme() == "http" {
            // Plain HTTP must work on a host that has no certificate store.
            builder = builder.tls_certs_only([]);
        }
        // Clusters often set `http_proxy` and forget to exempt the host itself.
        if matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            builder = builder.no_proxy();
        }
        let refuse = |cause: reqwest::Error| Error::invalid(origin, root_cause(&cause.without_url()));
        let client = builder
            .default_headers(headers.clone())
            .connect_timeout(CONNECT_TIMEOUT)
            // A redirect to a login page would turn into a GET, and look like success.
            .redirect(redirect::Policy::none())
            // Between requests nothing runs that would notice a connection being closed.
            .pool_max_idle_per_host(0)
            .user_agent(concat!("collbench/", env!("CARGO_PKG_VERSION")))
            .build()
            .map_err(refuse)?;
        let secrets = Secrets::of(&url, &client.post(url.clone()).build().map_err(refuse)?, &headers);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        Ok(Self { url, client, secrets, runtime: runtime.map_err(|cause| Error::failed(origin, cause))? })
    }

    /// The URL without its credentials.
    pub fn name(&self) -> String {
        redact_url(self.url.as_str())
    }

    pub fn post(&self) -> RequestBuilder {
        self.client.post(self.url.clone())
    }

    /// Sends a request and returns the reply's body, or the cause of failure. Only a server that says it is
    /// busy is tried again: an absent one should cost no time, and a silent one may have taken the data.
    pub fn send(&self, request: impl Fn() -> RequestBuilder) -> Result<Vec<u8>, String> {
        let mut pauses = PAUSES_MS.map(Duration::from_millis).into_iter();
        loop {
            let reply = self.runtime.block_on(exchange(request()));
            let (status, asked_pause, body) = reply.map_err(|cause| root_cause(&cause.without_url()))?;
            if status.is_success() {
                return Ok(body);
            }
            match (status.as_u16(), pauses.next()) {
                (429 | 502..=504, Some(pause)) => {
                    std::thread::sleep(asked_pause.unwrap_or(pause).min(TIMEOUT))
                }
                _ => {
                    return Err(format!("it answered {status} {}", self.secrets.quote(&body))
                        .trim_end()
                        .into());
                }
            }
        }
    }
}

/// The reply's status, the pause that it asks for, and its body.
async fn exchange(request: RequestBuilder) -> reqwest::Result<(StatusCode, Option<Duration>, Vec<u8>)> {
    let response = request.send().await?;
    let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    Ok((response.status(), seconds.map(Duration::from_secs), response.bytes().await?.into()))
}

/// The outer errors only say that a request failed.
fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

/// A Prometheus Pushgateway.
pub struct Gateway(Receiver);

impl Gateway {
    pub fn new(base_url: &str) -> Result<Self> {
        let url = parse_url("--push", base_url)?;
        Receiver::new("--push", url, HeaderMap::new(), Client::builder().timeout(TIMEOUT)).map(Self)
    }

    /// Replaces the run's own group, so that pushing twice is harmless and other runs stay.
    pub fn push(&self, run: &str, text: &Exposition) -> Result<()> {
        let url = extend_url(self.0.url.clone(), &format!("metrics/job/collbench/run/{run}"));
        let put = || self.0.client.put(url.clone()).header(CONTENT_TYPE, prometheus::TEXT_FORMAT);
        self.0.send(|| put().body(Body::wrap(text.clone()))).map(drop).map_err(|cause| {
            Error::failed(format!("the metrics were not pushed to {}", self.0.name()), cause)
        })
    }
}
