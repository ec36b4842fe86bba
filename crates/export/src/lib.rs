//! Sends a run to Prometheus, an OTLP collector and Perfetto.
//!
//! A running sweep hands its rows to [`Exporters`], and a stored run goes out through [`Replay`] or [`write_perfetto`].
//! `metrics.rs` declares the metrics, and `otlp/spans.rs` the spans. Other commands declare theirs with [`Families`], and
//! hand the text to a [`Publisher`].
//!
//! Nothing here works during a timed pass: the server gives out a snapshot, and OTLP is sent while the ranks wait.

mod client;
mod exposition;
mod families;
mod gateway;
mod group_metrics;
mod live;
mod live_otlp;
mod metrics;
mod otlp;
mod perfetto;
mod publisher;
mod replay;
mod secrets;
mod server;
mod step_metrics;
mod steps;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use families::{Families, MetricFamily};
pub use gateway::Gateway;
pub use live::Exporters;
pub use perfetto::write_perfetto;
pub use publisher::Publisher;
pub use replay::Replay;

/// Where to send a run, beyond its folder.
#[derive(Clone, Default)]
pub struct Destinations {
    /// The address of the Prometheus endpoint.
    pub listen: Option<String>,
    /// A Pushgateway's base URL.
    pub push: Option<String>,
    /// An OTLP collector's URL. Without it, the `OTEL_*` variables may name one.
    pub otlp: Option<String>,
    /// How long the endpoint outlives the sweep.
    pub linger: Duration,
}
