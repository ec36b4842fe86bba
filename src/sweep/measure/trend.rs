//! Each setting's times at the last few sizes, by which a row that a passing disturbance has spoilt is known at once.

use std::collections::HashMap;

use collbench_analysis::statistics::curve::{self, Interval, Neighbour, REACH};
use collbench_run::{Cell, Row};

use crate::sweep::history::setting;

/// A time is measured again if it is this many times as long or as short as the smaller sizes predict.
const RATIO: f64 = 1.5;

/// By the axes other than size, the largest sizes so far first.
#[derive(Default)]
pub struct Trends(HashMap<Cell, Vec<Neighbour>>);

impl Trends {
    pub fn add(&mut self, row: &Row) {
        let Some(timing) = row.timing else { return };
        let earlier = self.0.entry(setting(&row.cell)).or_default();
        earlier.retain(|each| each.bytes < row.cell.bytes);
        earlier.insert(0, Neighbour { bytes: row.cell.bytes, time: Interval::at(timing.median_us) });
        earlier.truncate(REACH);
    }

    pub fn contradict(&self, cell: &Cell, time_us: f64) -> bool {
        let smaller = self.0.get(&setting(cell)).filter(|earlier| earlier[0].bytes < cell.bytes);
        let expected = smaller.and_then(|smaller| curve::expected(cell.bytes, smaller, &[]));
        expected.is_some_and(|expected| expected.excess(time_us) > RATIO)
    }
}
