//! Sends a stored run to the destinations that a sweep can have.

use std::net::SocketAddr;

use collbench_core::Result;
use collbench_run::Run;

use super::Destinations;
use super::exposition::Exposition;
use super::gateway::Gateway;
use super::metrics::Metrics;
use super::otlp::{self, OtlpExporter};
use super::server::MetricsServer;

/// The destinations of a stored run. Its endpoint serves until it is dropped.
pub struct Replay<'a> {
    run: &'a Run,
    metrics: Exposition,
    lacks_histograms: bool,
    server: Option<MetricsServer>,
    gateway: Option<Gateway>,
    collector: Option<OtlpExporter>,
}

impl<'a> Replay<'a> {
    /// Checks every destination and binds the port. Nothing is sent yet. With `use_variables`, the `OTEL_*`
    /// variables may name the collector.
    pub fn new(run: &'a Run, destinations: &Destinations, use_variables: bool) -> Result<Self> {
        let (mut metrics, mut lacks_histograms) = (Exposition::default(), false);
        if destinations.listen.is_some() || destinations.push.is_some() {
            let stored = run.final_metrics()?;
            lacks_histograms = stored.is_none();
            metrics =
                stored.map_or_else(|| Metrics::rebuilt(run), |text| Metrics::stored(&run.info, &text))?;
        }
        let mut collector = None;
        if destinations.otlp.is_some() || use_variables {
            collector = OtlpExporter::configure(destinations.otlp.as_deref(), &otlp::variable)?;
        }
        if collector.is_some() {
            run.operations()?;
        }
        let gateway = destinations.push.as_deref().map(Gateway::new).transpose()?;
        let server = destinations
            .listen
            .as_ref()
            .map(|address| MetricsServer::bind(address, metrics.clone()))
            .transpose()?;
        Ok(Self { run, metrics, lacks_histograms, server, gateway, collector })
    }

    pub fn listening_on(&self) -> Option<SocketAddr> {
        self.server.as_ref().map(MetricsServer::address)
    }

    /// Whether the metrics were rebuilt, because the run has no `metrics.prom`.
    pub fn lacks_histograms(&self) -> bool {
        self.lacks_histograms
    }

    pub fn has_collector(&self) -> bool {
        self.collector.is_some()
    }

    /// `None` without a Pushgateway. A push that succeeds may give a warning.
    pub fn push(&self) -> Option<Result<Option<String>>> {
        self.gateway.as_ref().map(|gateway| gateway.push(&self.run.info.id, &self.metrics))
    }

    /// The number of spans, if all arrived. `None` without a collector.
    pub fn send_spans(&self) -> Option<Result<u64>> {
        self.collector.as_ref().map(|collector| collector.send(self.run))
    }
}
