//! Metrics of a command that runs beside a job, and so must never wait for a collector.

use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use collbench_core::{Error, Result};
use opentelemetry::KeyValue;
use opentelemetry_proto::tonic::resource::v1::Resource;
use tokio::sync::watch;

use super::exposition::Exposition;
use super::otlp::{Collector, Signal, metric_interval, variable};
use super::server::MetricsServer;

/// Short enough for an alert on a hang.
const INTERVAL: Duration = Duration::from_secs(5);
/// How long the last metrics may take.
const FINISHING_TIME: Duration = Duration::from_secs(5);

/// Serves the latest text to Prometheus, and has a thread that sends it over OTLP at intervals.
pub struct Publisher {
    server: Option<MetricsServer>,
    latest: watch::Sender<Exposition>,
    /// Dropping it tells the thread to send once more, and end.
    running: Sender<()>,
    /// It is disconnected once there is no thread.
    warnings: Receiver<String>,
}

impl Publisher {
    /// Checks the destinations and binds the port. Without `otlp`, the `OTEL_*` variables may name a collector.
    /// `instance` tells this process from the others of its run, and becomes Prometheus's label of that name.
    pub fn start(listen: Option<&str>, otlp: Option<&str>, run: &str, instance: &str) -> Result<Self> {
        let collector = Collector::configure(Signal::Metrics, otlp, &variable)?;
        if otlp.is_some() && collector.is_none() {
            let cause = "there are only metrics to send, which its path or OTEL_METRICS_EXPORTER rules out";
            return Err(Error::invalid("--otlp", cause));
        }
        let server = listen.map(|address| MetricsServer::bind(address, Exposition::default())).transpose()?;
        let (latest, text) = watch::channel(Exposition::default());
        let ((running, stop), (warn, warnings)) = (mpsc::channel(), mpsc::channel());
        if let Some(collector) = collector {
            let resource =
                collector.resource(run, [KeyValue::new("service.instance.id", instance.to_owned())]);
            let sending =
                Sending { collector, resource, interval: metric_interval(INTERVAL)?, text, stop, warn };
            let thread = std::thread::Builder::new().name("otlp".into()).spawn(|| sending.run());
            thread.map_err(|cause| Error::failed("starting to send metrics", cause))?;
        }
        Ok(Self { server, latest, running, warnings })
    }

    pub fn listening_on(&self) -> Option<SocketAddr> {
        self.server.as_ref().map(MetricsServer::address)
    }

    /// Replaces the metrics with `text`, which is in Prometheus's format.
    pub fn publish(&self, text: String) {
        let text = Exposition::from(text);
        self.server.iter().for_each(|server| server.publish(text.clone()));
        self.latest.send_replace(text);
    }

    /// There is one for each outage of the collector.
    pub fn take_warning(&self) -> Option<String> {
        self.warnings.try_recv().ok()
    }

    /// Sends the latest metrics, closes the port, and gives the last warning.
    pub fn finish(self) -> Option<String> {
        let earlier = self.warnings.try_iter().last();
        drop(self.running);
        match self.warnings.recv_timeout(FINISHING_TIME) {
            Ok(warning) => Some(warning),
            Err(RecvTimeoutError::Disconnected) => earlier,
            Err(RecvTimeoutError::Timeout) => {
                Some(format!("the collector did not take the last metrics within {FINISHING_TIME:?}"))
            }
        }
    }
}

/// The thread's share.
struct Sending {
    collector: Collector,
    resource: Resource,
    interval: Duration,
    text: watch::Receiver<Exposition>,
    stop: Receiver<()>,
    warn: Sender<String>,
}

impl Sending {
    fn run(self) {
        let (mut is_last, mut is_failing) = (false, false);
        while !is_last {
            is_last = self.stop.recv_timeout(self.interval) == Err(RecvTimeoutError::Disconnected);
            let text = self.text.borrow().clone();
            let sent = self.collector.send_metrics(text, &self.resource);
            if let (Err(error), false) = (&sent, is_failing) {
                // Nobody listens once the publisher is gone.
                let _ = self.warn.send(error.to_string());
            }
            is_failing = sent.is_err();
        }
    }
}
