//! Sends a run to Prometheus, an OTLP collector and Perfetto.
//!
//! A running sweep hands its rows to [`Exporters`], and a stored run goes out through [`Replay`] or [`write_perfetto`].
//! `metrics.rs` declares the metrics, and `spans.rs` the spans.
//!
//! Nothing here works during a timed pass: the server gives out a snapshot, and spans are sent from the stored events
//! when the sweep has ended.

mod client;
mod exposition;
mod families;
mod gateway;
mod group_metrics;
mod live;
mod metrics;
mod otlp;
mod perfetto;
mod replay;
mod secrets;
mod server;
mod spans;
mod step_metrics;
mod steps;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use gateway::Gateway;
pub use live::Exporters;
pub use perfetto::write_perfetto;
pub use replay::Replay;

/// Where to send a run, beyond its folder.
#[derive(Clone, Default)]
pub struct Destinations {
    /// The address of the Prometheus endpoint.
    pub listen: Option<String>,
    /// A Pushgateway's base URL.
    pub push: Option<String>,
    /// An OTLP/HTTP base URL. Without it, the `OTEL_*` variables may name one.
    pub otlp: Option<String>,
    /// How long the endpoint outlives the sweep.
    pub linger: Duration,
}
