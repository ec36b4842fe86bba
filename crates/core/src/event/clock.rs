//! How one clock's times are moved onto another's, and how far that may be off.

use serde::{Deserialize, Serialize};

use crate::named_enum;

/// Quartz drifts by less than this, so it bounds what has not been measured.
const MAX_DRIFT_PPM: f64 = 200.0;

named_enum! {
    pub enum Clock as "clock" {
        /// A process's clock, against process 0's.
        Host = "host",
        /// A GPU's clock, against its process's.
        Gpu = "gpu",
    }
}

/// What to add to one clock's times to get another's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offset {
    pub ns: i64,
    /// The truth is at most this far from it.
    pub error_ns: u64,
}

/// An offset as it was at one moment.
#[derive(Clone, Copy, Debug)]
pub struct ClockSample {
    pub at_ns: u64,
    pub offset: Offset,
}

/// How fast an offset grows, in microseconds a second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Drift {
    pub ppm: f64,
    pub error_ppm: f64,
}

/// What has been added to one rank's times in a trace.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Correction {
    pub rank: u32,
    pub clock: Clock,
    pub offset: Offset,
    pub drift: Option<Drift>,
    /// The step by which a GPU's clock moves.
    pub tick_ns: Option<u64>,
}

impl ClockSample {
    /// `None` until the two are far enough apart to tell more than is known of any clock.
    pub fn drift_since(self, earlier: Self) -> Option<Drift> {
        let ppm = |ns: f64| ns * 1e6 / self.at_ns.saturating_sub(earlier.at_ns) as f64;
        let error_ppm = ppm((self.offset.error_ns + earlier.offset.error_ns) as f64);
        (error_ppm < MAX_DRIFT_PPM)
            .then(|| Drift { ppm: ppm(self.offset.ns.wrapping_sub(earlier.offset.ns) as f64), error_ppm })
    }

    /// The offset at a moment between this comparison and a later one, if the drift was steady meanwhile.
    pub fn interpolate(self, later: Self, at_ns: u64) -> Offset {
        let span_ns = later.at_ns.saturating_sub(self.at_ns).max(1);
        let share = at_ns.saturating_sub(self.at_ns).min(span_ns) as f64 / span_ns as f64;
        let growth_ns = later.offset.ns.wrapping_sub(self.offset.ns) as f64 * share;
        Offset {
            ns: self.offset.ns.wrapping_add(growth_ns as i64),
            error_ns: self.offset.error_ns.max(later.offset.error_ns),
        }
    }
}

impl Offset {
    /// The same offset, used for `span_ns` beyond the moment at which it held.
    pub fn held_for(self, span_ns: u64, drift: Option<Drift>) -> Self {
        let most_ppm = drift.map_or(MAX_DRIFT_PPM, |drift| drift.ppm.abs() + drift.error_ppm);
        Self { error_ns: self.error_ns + (most_ppm * span_ns as f64 / 1e6).ceil() as u64, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64, ns: i64, error_ns: u64) -> ClockSample {
        ClockSample { at_ns: seconds * 1_000_000_000, offset: Offset { ns, error_ns } }
    }

    #[test]
    fn a_drifting_clock_is_followed_between_comparisons() {
        let (before, after) = (at(10, -1_000_000, 5_000), at(20, -1_500_000, 15_000));
        assert_eq!(before.interpolate(after, 12_000_000_000), Offset { ns: -1_100_000, error_ns: 15_000 });
        let drift = after.drift_since(before);
        assert_eq!(drift, Some(Drift { ppm: -50.0, error_ppm: 2.0 }));
        assert_eq!(after.offset.held_for(1_000_000_000, drift).error_ns, 67_000);
    }

    #[test]
    fn a_drift_that_is_all_noise_is_not_given() {
        assert_eq!(at(1, 0, 0).drift_since(at(1, 0, 0)), None);
        assert_eq!(at(2, 9, 300_000).drift_since(at(1, 0, 0)), None);
        assert_eq!(Offset::default().held_for(1_000_000, None).error_ns, 200);
    }
}
