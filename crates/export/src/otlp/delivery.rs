//! Batches on their way to a collector: when they are tried, and what became of them.

use std::time::{Duration, Instant};

use collbench_core::{Error, Result};

use super::{Batch, Collector, Rejected};
use crate::client::{SendError, with_retries};

/// Once nothing is timed any more, the rest are not sent after this many requests in a row have failed.
const MOST_FAILURES_IN_A_ROW: u32 = 3;
/// After a failure, a sweep goes on for this many times as long as the failure took before the next try. So a
/// collector that is away adds at most 5% to its time.
const PAUSE_FACTOR: u32 = 20;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Delivery {
    /// A batch that the collector may still take.
    held: Option<Batch>,
    paused_until: Option<Instant>,
    delivered: u64,
    /// Items that the collector took, in answers whose count of rejected ones was cut off.
    unconfirmed: u64,
    /// Why the latest items that were lost did not arrive.
    failure: Option<SendError>,
    failures_in_a_row: u32,
}

impl Delivery {
    /// Sends between two timed passes. It starts no request after `deadline`, waits for no busy collector, and
    /// leaves no request under way. It returns whether nothing is left.
    pub fn send_until(
        &mut self,
        deadline: Instant,
        collector: &Collector,
        mut batches: impl Iterator<Item = Batch>,
    ) -> bool {
        while Instant::now() < deadline && self.paused_until.is_none_or(|until| Instant::now() >= until) {
            let Some(batch) = self.held.take().or_else(|| batches.next()) else { return true };
            let began = Instant::now();
            let reply = collector.send_once(&batch);
            if let Err(error) = &reply {
                let pause = error.asked_pause().unwrap_or(SHORTEST_PAUSE).max(began.elapsed() * PAUSE_FACTOR);
                self.paused_until = Some(Instant::now() + pause);
            }
            match reply {
                Err(SendError::Temporary { .. } | SendError::Unreachable(_)) => self.held = Some(batch),
                reply => self.count(&batch, reply),
            }
        }
        false
    }

    /// Sends all that is left, unless the collector keeps failing.
    pub fn send_all(&mut self, collector: &Collector, mut batches: impl Iterator<Item = Batch>) {
        // A collector that kept failing during the sweep gets one more try.
        self.failures_in_a_row = self.failures_in_a_row.min(MOST_FAILURES_IN_A_ROW - 1);
        while self.failures_in_a_row < MOST_FAILURES_IN_A_ROW
            && let Some(batch) = self.held.take().or_else(|| batches.next())
        {
            self.count(&batch, with_retries(|| collector.send_once(&batch)));
        }
    }

    fn count(&mut self, batch: &Batch, reply: Result<Rejected, SendError>) {
        let failures_before = std::mem::take(&mut self.failures_in_a_row);
        match reply {
            Ok(Rejected { items: 0, .. }) => self.delivered += batch.items,
            Ok(Rejected { items, reason }) => {
                self.delivered += batch.items - items;
                self.failure = Some(SendError::Failed(format!("it rejected them, saying {reason:?}")));
            }
            Err(SendError::CutOff(_)) => self.unconfirmed += batch.items,
            Err(error) => (self.failure, self.failures_in_a_row) = (Some(error), failures_before + 1),
        }
    }

    /// `total` if all of that many items have arrived.
    pub fn outcome(self, collector: &Collector, total: u64) -> Result<u64> {
        let Self { delivered, unconfirmed, failure, .. } = self;
        let (name, items) = (collector.client.name(), collector.signal.items());
        let lost =
            format!("{} of {total} {items} were not delivered to {name}", total - delivered - unconfirmed);
        match failure {
            Some(SendError::NotServed(cause)) if delivered == 0 => Err(Error::Unsupported(format!(
                "{lost}: {cause}. If it takes no {}, set {}=none",
                collector.signal.name(),
                collector.signal.exporter_variable()
            ))),
            Some(cause) if delivered == 0 => {
                Err(Error::failed(lost, format!("{cause}{}", collector.protocol_hint())))
            }
            Some(cause) => Err(Error::failed(lost, cause)),
            None if unconfirmed > 0 => Err(Error::failed(
                format!("{name} did not confirm {unconfirmed} of {total} {items}"),
                "it took them, but its answer was cut off before it said whether it rejects any",
            )),
            None => Ok(total),
        }
    }
}
