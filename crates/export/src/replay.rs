//! Sends a stored run to the destinations that a sweep can have.

use std::net::SocketAddr;

use collbench_core::Result;
use collbench_run::Run;

use super::Destinations;
use super::exposition::Exposition;
use super::gateway::Gateway;
use super::metrics::Metrics;
use super::otlp::Collectors;
use super::server::MetricsServer;

/// The destinations of a stored run. Its endpoint serves until it is dropped.
pub struct Replay<'a> {
    run: &'a Run,
    metrics: Exposition,
    lacks_histograms: bool,
    server: Option<MetricsServer>,
    gateway: Option<Gateway>,
    collectors: Collectors,
}

impl<'a> Replay<'a> {
    /// Checks every destination and binds the port. Nothing is sent yet. With `use_variables`, the `OTEL_*`
    /// variables may name the collector.
    pub fn new(run: &'a Run, destinations: &Destinations, use_variables: bool) -> Result<Self> {
        let mut collectors = Collectors::default();
        if destinations.otlp.is_some() || use_variables {
            collectors = Collectors::configure(destinations.otlp.as_deref())?;
        }
        // A log or a bare table has metrics, but no spans.
        collectors.traces.take_if(|_| !run.is_folder() && collectors.metrics.is_some());
        if collectors.traces.is_some() {
            run.operations().map(drop)?;
        }
        let (mut metrics, mut lacks_histograms) = (Exposition::default(), false);
        if destinations.listen.is_some() || destinations.push.is_some() || collectors.metrics.is_some() {
            let stored = run.final_metrics()?;
            lacks_histograms = stored.is_none();
            metrics =
                stored.map_or_else(|| Metrics::rebuilt(run), |text| Metrics::stored(&run.info, &text))?;
        }
        let gateway = destinations.push.as_deref().map(Gateway::new).transpose()?;
        let server = destinations
            .listen
            .as_ref()
            .map(|address| MetricsServer::bind(address, metrics.clone()))
            .transpose()?;
        Ok(Self { run, metrics, lacks_histograms, server, gateway, collectors })
    }

    pub fn listening_on(&self) -> Option<SocketAddr> {
        self.server.as_ref().map(MetricsServer::address)
    }

    /// Whether the metrics were rebuilt, because the run has no `metrics.prom`.
    pub fn lacks_histograms(&self) -> bool {
        self.lacks_histograms
    }

    pub fn has_collector(&self) -> bool {
        self.collectors.traces.is_some() || self.collectors.metrics.is_some()
    }

    /// `None` without a Pushgateway. A push that succeeds may give a warning.
    pub fn push(&self) -> Option<Result<Option<String>>> {
        self.gateway.as_ref().map(|gateway| gateway.push(&self.run.info.id, &self.metrics))
    }

    /// The number of spans, if all arrived. `None` without a collector.
    pub fn send_spans(&self) -> Option<Result<u64>> {
        self.collectors.traces.as_ref().map(|collector| collector.send_spans(self.run))
    }

    /// The same for the metrics' points. The error is `Unsupported` if the server takes no metrics at all.
    pub fn send_metrics(&self) -> Option<Result<u64>> {
        let collector = self.collectors.metrics.as_ref()?;
        Some(collector.send_metrics(self.metrics.clone(), &collector.resource_of_run(&self.run.info)))
    }
}
