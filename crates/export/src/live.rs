//! The exporters of a running sweep.

use std::net::SocketAddr;
use std::time::Duration;

use collbench_core::{Error, Result};
use collbench_run::{Measured, Run, RunWriter};

use super::Destinations;
use super::exposition::Exposition;
use super::gateway::Gateway;
use super::live_otlp::LiveOtlp;
use super::metrics::Metrics;
use super::server::MetricsServer;

pub struct Exporters {
    pub(crate) metrics: Metrics,
    server: Option<MetricsServer>,
    gateway: Option<Gateway>,
    otlp: LiveOtlp,
    linger: Duration,
}

impl Exporters {
    /// Checks every destination's spelling and binds the port, so that a mistake costs no measurement.
    pub fn start(destinations: Destinations, writer: &RunWriter) -> Result<Self> {
        let metrics = Metrics::live(writer.info())?;
        Ok(Self {
            gateway: destinations.push.as_deref().map(Gateway::new).transpose()?,
            otlp: LiveOtlp::new(destinations.otlp.as_deref(), writer)?,
            server: destinations
                .listen
                .map(|address| MetricsServer::bind(&address, metrics.text()))
                .transpose()?,
            metrics,
            linger: destinations.linger,
        })
    }

    pub fn listening_on(&self) -> Option<SocketAddr> {
        self.server.as_ref().map(MetricsServer::address)
    }

    /// Counts the candidates of a turn, which the writer has recorded, and sends what is due. All the work is done when it returns.
    pub fn record(&mut self, candidates: &[Measured]) {
        self.metrics.add_turn(candidates);
        self.publish();
        self.otlp.send_between_passes(candidates, || self.metrics.text());
    }

    /// Counts the cells that a run had before it was resumed. Their steps are in no histogram.
    pub fn restore(&mut self, run: &Run) -> Result<()> {
        self.metrics.add_stored(run)?;
        self.publish();
        Ok(())
    }

    fn publish(&self) {
        if let Some(server) = &self.server {
            server.publish(self.metrics.text());
        }
    }

    /// Writes `metrics.prom`, and sends it and the spans that are left. It returns warnings: a receiver's
    /// failure is never an error, because the run folder has everything.
    pub fn finish(&mut self, writer: &RunWriter) -> Result<Vec<String>> {
        let left_out = writer.steps_left_out();
        self.metrics.end_rounds();
        self.metrics.finish(left_out);
        let text = self.metrics.text();
        writer.write_metrics(text.clone())?;
        self.publish();

        let mut warnings = Vec::new();
        if let dropped @ 1.. = self.metrics.events_dropped() {
            warnings
                .push(format!("{dropped} steps overflowed the recording buffers, and count in no summary"));
        }
        // Most long sweeps leave some out. The report and `export --perfetto` say so where it shows.
        if left_out > 0 && self.otlp.sends_spans() {
            warnings.push(format!(
                "{left_out} of {} traced steps count in steps.csv and the metrics, but were not kept for \
                 traces. A sweep of fewer cells keeps more of each",
                writer.steps_traced()
            ));
        }
        warnings.extend(self.send(writer, &text));
        Ok(warnings)
    }

    /// Sends a run that has its `metrics.prom` already, and gives the warnings.
    pub fn send_stored(&mut self, writer: &RunWriter) -> Result<Vec<String>> {
        let stored = Run::open(writer.dir())?.final_metrics()?.unwrap_or_default();
        Ok(self.send(writer, &Metrics::stored(writer.info(), &stored)?))
    }

    fn send(&mut self, writer: &RunWriter, text: &Exposition) -> Vec<String> {
        let (dir, mut warnings) = (writer.dir().display(), Vec::new());
        if let Some(gateway) = self.gateway.take() {
            let advise =
                |error| Some(format!("{error}. To send them later: collbench export {dir} --push URL"));
            warnings.extend(gateway.push(&writer.info().id, text).unwrap_or_else(advise));
        }
        warnings.extend(self.otlp.finish(text).iter().map(|error| match error {
            Error::Unsupported(_) => error.to_string(),
            _ => format!("{error}. To send them later: collbench export {dir} --otlp URL"),
        }));
        warnings
    }

    /// Keeps the endpoint up for a last scrape.
    pub fn linger(self) {
        if self.server.is_some() {
            std::thread::sleep(self.linger);
        }
    }
}
