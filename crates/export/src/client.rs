//! Sending to a server over HTTP, with deadlines and retries.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::time::Duration;

use collbench_core::{Error, Result};
use collbench_run::redact_url;
use http_body_util::BodyExt;
use hyper::Response;
use hyper::http::response::Parts;
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Client, ClientBuilder, Method, Request, RequestBuilder, StatusCode, Url, redirect};
use tokio::runtime::Runtime;

use super::secrets::Secrets;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// The pauses before each further try, unless a busy server names one itself.
const PAUSES_MS: [u64; 4] = [100, 400, 1000, 2000];
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// Sends data to one server.
pub struct HttpClient {
    url: Url,
    /// Given a streamed body, the blocking client would report a closed stream in place of a refusal's cause.
    client: Client,
    runtime: Runtime,
    pub secrets: Secrets,
    /// Whether the server has ever taken a connection.
    was_reached: Cell<bool>,
}

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    /// The server has taken the request, so another copy would double its data.
    #[error("its answer was cut off after `{0}`")]
    CutOff(StatusCode),
    /// The server is busy, has broken the connection or has gone away.
    #[error("{cause}")]
    Temporary { cause: String, asked_pause: Option<Duration> },
    /// The server was never there, and should cost no time.
    #[error("{0}")]
    Unreachable(String),
    /// The server has no such path or method.
    #[error("{0}")]
    NotServed(String),
    /// Also a silent server, which may have taken the data.
    #[error("{0}")]
    Failed(String),
}

impl SendError {
    pub fn asked_pause(&self) -> Option<Duration> {
        let Self::Temporary { asked_pause, .. } = self else { return None };
        asked_pause.map(|pause| pause.min(LONGEST_PAUSE))
    }
}

/// A successful answer.
pub struct Reply {
    /// With the trailers.
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

/// Tries again after each temporary failure, a few times.
pub fn with_retries<T>(attempt: impl Fn() -> Result<T, SendError>) -> Result<T, SendError> {
    for pause in PAUSES_MS.map(Duration::from_millis) {
        match attempt() {
            Err(error @ SendError::Temporary { .. }) => {
                std::thread::sleep(error.asked_pause().unwrap_or(pause))
            }
            outcome => return outcome,
        }
    }
    attempt()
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

/// `url` with `segments` added to its path.
pub fn extend_url(mut url: Url, segments: &[&str]) -> Url {
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(segments);
    }
    url
}

impl HttpClient {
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
        let refuse = |cause| Error::invalid(origin, root_cause(cause));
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
        let runtime = runtime.map_err(|cause| Error::failed(origin, cause))?;
        Ok(Self { url, client, secrets, runtime, was_reached: Cell::new(false) })
    }

    /// The URL without its credentials.
    pub fn name(&self) -> String {
        redact_url(self.url.as_str())
    }

    pub fn port(&self) -> Option<u16> {
        self.url.port()
    }

    pub fn post(&self) -> RequestBuilder {
        self.client.post(self.url.clone())
    }

    /// A request to a path below the server's URL.
    pub fn request(&self, method: Method, segments: &[&str]) -> RequestBuilder {
        self.client.request(method, extend_url(self.url.clone(), segments))
    }

    /// Sends a request, with retries, and returns the reply's body.
    pub fn send(&self, request: impl Fn() -> RequestBuilder) -> Result<Vec<u8>, SendError> {
        with_retries(|| self.send_once(request())).map(|reply| reply.body)
    }

    /// The client's runtime runs only in here, so nothing is sent once this has returned.
    pub fn send_once(&self, request: RequestBuilder) -> Result<Reply, SendError> {
        let request = request.build().map_err(|error| SendError::Failed(root_cause(error)))?;
        self.runtime.block_on(self.exchange(request))
    }

    async fn exchange(&self, request: Request) -> Result<Reply, SendError> {
        let may_repeat = request.method().is_idempotent();
        let response = self.client.execute(request).await.map_err(|error| self.classify(error))?;
        self.was_reached.set(true);
        let (Parts { status, mut headers, .. }, body) = Response::from(response).into_parts();
        let body = body.collect().await.map(|body| {
            headers.extend(body.trailers().cloned().unwrap_or_default());
            Vec::from(body.to_bytes())
        });
        if status.is_success() {
            let cut_off = |error| if may_repeat { self.classify(error) } else { SendError::CutOff(status) };
            return Ok(Reply { headers, body: body.map_err(cut_off)? });
        }
        let cause = format!("it answered {status} {}", self.secrets.quote(&body.unwrap_or_default()));
        let cause = cause.trim_end().to_owned();
        let seconds = headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        Err(match status.as_u16() {
            429 | 502..=504 => SendError::Temporary { cause, asked_pause: seconds.map(Duration::from_secs) },
            404 | 405 => SendError::NotServed(cause),
            _ => SendError::Failed(cause),
        })
    }

    fn classify(&self, error: reqwest::Error) -> SendError {
        if !error.is_connect() || is_broken_connection(&error) {
            self.was_reached.set(true);
        }
        if !self.was_reached.get() {
            SendError::Unreachable(root_cause(error))
        } else if error.is_timeout() && !error.is_connect() {
            SendError::Failed(root_cause(error))
        } else {
            SendError::Temporary { cause: root_cause(error), asked_pause: None }
        }
    }
}

/// A connection that breaks in the TLS handshake counts as a failure to connect, although the server is there.
fn is_broken_connection(error: &(dyn std::error::Error + 'static)) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    let Some(error) = error.downcast_ref::<io::Error>() else {
        return error.source().is_some_and(is_broken_connection);
    };
    matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
        || error.get_ref().is_some_and(|inner| is_broken_connection(inner))
}

/// The outer errors only say that a request failed.
fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let mut cause: &dyn std::error::Error = &error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    cause.to_string()
}
