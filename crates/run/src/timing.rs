//! The time of an operation, and the columns that hold it.

use collbench_core::Result;
use collbench_core::table::Record;
use serde::{Deserialize, Serialize};

/// The time of one operation over a cell's samples.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub samples: u32,
    pub median_us: f64,
    /// The ends of the median's 95% interval.
    pub low_us: f64,
    pub high_us: f64,
    pub min_us: f64,
    pub max_us: f64,
}

impl Timing {
    /// A time of which nothing else is known, as in a log. No comparison can take its NaN bounds for a narrow
    /// interval.
    pub const fn without_samples(median_us: f64) -> Self {
        Self {
            samples: 0,
            median_us,
            low_us: f64::NAN,
            high_us: f64::NAN,
            min_us: f64::NAN,
            max_us: f64::NAN,
        }
    }

    /// The ends of the median's 95% interval, if the run has them.
    pub fn interval_us(&self) -> Option<(f64, f64)> {
        (self.low_us..=self.high_us).contains(&self.median_us).then_some((self.low_us, self.high_us))
    }

    /// Reads the columns whose names start with `name`. What the file lacks is as in `Timing::without_samples`.
    pub(super) fn read(record: &Record, samples: &str, name: &str) -> Result<Self> {
        let column = |part| [name, part, "_us"].concat();
        let median_us: f64 = record.required(&column(""))?;
        if !median_us.is_finite() || median_us < 0.0 {
            return Err(record.fault(&column(""), format!("{median_us} is not a time")));
        }
        let bound = |part| Ok(record.optional(&column(part))?.unwrap_or(f64::NAN));
        let timing = Self {
            samples: record.optional(samples)?.unwrap_or(0),
            median_us,
            low_us: bound("_low")?,
            high_us: bound("_high")?,
            min_us: bound("_min")?,
            max_us: bound("_max")?,
        };
        // Half an interval, or one that an edited time has left, says nothing.
        let (low_us, high_us) = timing.interval_us().unwrap_or((f64::NAN, f64::NAN));
        Ok(Self { low_us, high_us, ..timing })
    }
}

/// Seven significant digits without an exponent, so that neither 8 bytes nor 8 GiB loses precision.
pub(super) fn decimal(value: Option<f64>) -> String {
    let finite = value.filter(|value| value.is_finite());
    let rounded = finite.and_then(|value| format!("{value:.6e}").parse::<f64>().ok());
    rounded.map(|value| value.to_string()).unwrap_or_default()
}
