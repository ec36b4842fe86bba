//! One side of a comparison of one cell.

use collbench_run::{Row, Status, Timing};

use crate::statistics::median;

/// A cell's rows in one run: none, one, or several repeats.
#[derive(Clone, Default)]
pub struct Side<'a> {
    pub rows: Vec<&'a Row>,
}

impl Side<'_> {
    /// The worst of the repeats.
    pub fn fault(&self) -> Option<&Row> {
        self.rows.iter().copied().find(|row| !matches!(row.status, Status::Ok | Status::Skipped))
    }

    pub fn is_ok(&self) -> bool {
        self.fault().is_none() && self.rows.iter().any(|row| row.status == Status::Ok)
    }

    pub fn timings(&self) -> impl Iterator<Item = Timing> {
        self.rows.iter().filter_map(|row| row.timing)
    }

    /// The median of the repeats, if they are all sound.
    pub fn time_us(&self) -> Option<f64> {
        let times_us = || self.timings().map(|timing| timing.median_us);
        median(times_us()).filter(|_| self.is_ok() && times_us().all(|time_us| time_us > 0.0))
    }
}
