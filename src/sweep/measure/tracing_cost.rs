//! What tracing costs: in a sample of the cells, operations are also timed untraced, in just the same way.

use std::collections::BTreeMap;
use std::time::Duration;

use collbench_core::collective::quantile::median;
use collbench_run::{Cell, Engine, TracingCost};

use super::statistics::{self, MIN_SAMPLES};

/// About this many of a plan's cells are compared, so that a long sweep hardly pays for it.
const COMPARED_CELLS: u32 = 60;
const MOST_RATIOS: usize = 500;

pub struct Comparisons {
    planned_cells: u32,
    /// Each compared cell's traced time over its untraced time.
    ratios: BTreeMap<Engine, Vec<f64>>,
}

/// When a cell's untraced operations run. Cells take turns, so that neither kind gains from going first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UntracedRun {
    Before,
    After,
}

impl Comparisons {
    pub fn new(planned_cells: u32) -> Self {
        Self { planned_cells: planned_cells.max(1), ratios: BTreeMap::new() }
    }

    /// `None` if the cell is not compared. All ranks get the same answer.
    pub fn turn(&self, cell: &Cell) -> Option<UntracedRun> {
        let done = self.ratios.get(&cell.engine).map_or(0, Vec::len);
        let is_drawn =
            fastrand::Rng::with_seed(cell.number.into()).u32(..self.planned_cells) < COMPARED_CELLS;
        (is_drawn && done < MOST_RATIOS).then_some(if done.is_multiple_of(2) {
            UntracedRun::Before
        } else {
            UntracedRun::After
        })
    }

    /// Adds a cell's times, and gives its engine's cost so far.
    pub fn add(&mut self, engine: Engine, traced: Vec<Duration>, untraced: Vec<Duration>) -> TracingCost {
        let middle = |times: Vec<Duration>| {
            Duration::from_secs_f64(median(times.iter().map(Duration::as_secs_f64)).unwrap_or_default())
        };
        let (traced, untraced, ratios) =
            (middle(traced), middle(untraced), self.ratios.entry(engine).or_default());
        ratios.push(traced.div_duration_f64(untraced));
        let summary = (ratios.len() >= MIN_SAMPLES).then(|| statistics::summarise(ratios));
        let estimates = summary.map(|it| [it.low_us, it.median_us, it.high_us].map(|ratio| ratio - 1.0));
        TracingCost { traced, untraced, cells: ratios.len() as u32, estimates }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use collbench_run::samples::measured;

    #[test]
    fn the_cost_is_the_median_over_a_bounded_sample_of_cells() {
        let (mut comparisons, mut costs) = (Comparisons::new(10_000), Vec::new());
        let times = |times_us: [u64; 3]| times_us.map(Duration::from_micros).to_vec();
        for cell in (0..10_000).map(|number| measured(number, Vec::new()).row.cell) {
            let Some(turn) = comparisons.turn(&cell) else { continue };
            assert_eq!(turn == UntracedRun::Before, costs.len() % 2 == 0);
            let traced_us = if costs.len() % 10 == 9 { 900 } else { 125 };
            costs.push(comparisons.add(cell.engine, times([traced_us, 5000, 1]), times([100, 100, 7000])));
        }
        let cells = costs.len() as u32;
        assert!((40..80).contains(&cells), "{cells}");
        assert_eq!(costs[MIN_SAMPLES - 2].estimates, None);
        assert_eq!(costs.pop().map(|cost| (cost.cells, cost.estimates)), Some((cells, Some([0.25; 3]))));
    }
}
