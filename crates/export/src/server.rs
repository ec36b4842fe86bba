//! The Prometheus endpoint. A scrape only copies text that was rendered between timed passes.

use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::thread::JoinHandle;
use std::time::Duration;

use collbench_core::{Error, Result};
use collbench_run::redact_url;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::watch;

use super::exposition::Exposition;

/// A server on one sleeping thread. Dropping it closes the port and every connection.
pub struct MetricsServer {
    address: SocketAddr,
    snapshot: watch::Sender<Exposition>,
    thread: Option<JoinHandle<()>>,
}

impl MetricsServer {
    pub fn bind(address: &str, text: Exposition) -> Result<Self> {
        // The endpoint has no password, so other hosts reach it only at an address that the user wrote out.
        let port = address.strip_prefix(':').unwrap_or(address).parse::<u16>();
        let full = port.map_or_else(|_| address.to_owned(), |port| format!("127.0.0.1:{port}"));
        let listener = TcpListener::bind(full).map_err(|cause| {
            let hint = "It takes a free PORT or HOST:PORT of this machine, such as 127.0.0.1:9464";
            Error::invalid(format!("--listen {}", redact_url(address)), format!("{cause}. {hint}"))
        })?;
        Self::serve(listener, text).map_err(|cause| Error::failed("starting the metrics endpoint", cause))
    }

    fn serve(listener: TcpListener, text: Exposition) -> std::io::Result<Self> {
        let address = listener.local_addr()?;
        listener.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = {
            let _context = runtime.enter();
            tokio::net::TcpListener::from_std(listener)?
        };
        let (snapshot, mut latest) = watch::channel(text);
        runtime.spawn(accept(listener, latest.clone()));
        let run_until_dropped = move || runtime.block_on(async { while latest.changed().await.is_ok() {} });
        let thread = std::thread::Builder::new().name("metrics".into()).spawn(run_until_dropped)?;
        Ok(Self { address, snapshot, thread: Some(thread) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Replaces the text that scrapes get.
    pub fn publish(&self, text: Exposition) {
        self.snapshot.send_replace(text);
    }
}

impl Drop for MetricsServer {
    fn drop(&mut self) {
        // The thread ends when the sender that it listens to is gone.
        self.snapshot = watch::Sender::default();
        if let Some(thread) = self.thread.take() {
            // A panic there has already been printed.
            let _ = thread.join();
        }
    }
}

async fn accept(listener: tokio::net::TcpListener, latest: watch::Receiver<Exposition>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Without the pause, a lack of file descriptors would spin a core during a timed pass.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let latest = latest.clone();
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(respond(&request, latest.borrow().clone())))
        });
        // The timer lets hyper close connections that send nothing.
        tokio::spawn(
            http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service),
        );
    }
}

fn respond(request: &Request<Incoming>, text: Exposition) -> Response<Exposition> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics" | "/") => (StatusCode::OK, text),
        _ => (StatusCode::NOT_FOUND, "collbench serves GET /metrics\n".to_owned().into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(prometheus::TEXT_FORMAT));
    response
}
