//! What earlier rows mean for the cells to come: which are done, and which are not to be tried again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use collbench_core::Result;
use collbench_run::{Cell, Row, Run, RunWriter, Status};
use serde::{Deserialize, Serialize};

use super::plan::CandidateGroup;

/// A setting's remaining sizes are skipped after this many time-outs.
const MAX_TIMEOUTS: u32 = 2;
/// A cell is passed over once the run has crashed in it this often.
const MAX_CRASHES: usize = 2;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct History {
    /// The cells before this one had their rows when the sweep began.
    cells_done: u32,
    /// Those of them that are to be measured again.
    unmeasured: BTreeSet<u32>,
    /// By [`setting`].
    timeouts: BTreeMap<Cell, u32>,
    /// The cell of each crash.
    crashes: Vec<u32>,
    /// When a search's budget ends, by this process's clock.
    #[serde(skip)]
    pub deadline: Option<Instant>,
}

impl History {
    /// That of a probe, which has no earlier rows.
    pub fn within(time_left: Option<Duration>) -> Self {
        Self { deadline: time_left.and_then(|left| Instant::now().checked_add(left)), ..Self::default() }
    }

    /// That of a run which is about to be resumed.
    pub fn of(writer: &RunWriter) -> Result<Self> {
        let rows = Run::open(writer.dir())?.rows;
        let (crashes, unmeasured) =
            (writer.info().resumed.iter().filter_map(|it| it.crashed_cell), writer.unmeasured());
        let mut history = Self {
            cells_done: rows.len() as u32,
            crashes: crashes.collect(),
            unmeasured: unmeasured.clone(),
            ..Self::default()
        };
        rows.iter().filter(|row| !unmeasured.contains(&row.cell.number)).for_each(|row| history.count(row));
        Ok(history)
    }

    pub fn is_empty(&self) -> bool {
        self.cells_done == 0
    }

    pub fn is_done(&self, turn: &[CandidateGroup]) -> bool {
        turn.iter().all(|group| {
            let can_run = !group.subcomm.ranks.is_empty();
            let mut cells = group.candidates.iter().map(|planned| &planned.cell);
            cells.all(|cell| self.has_row(cell) && !(can_run && self.unmeasured.contains(&cell.number)))
        })
    }

    /// Whether the cell had a row when the sweep began.
    pub fn has_row(&self, cell: &Cell) -> bool {
        cell.number < self.cells_done
    }

    /// Why a cell is not to be run, if it is not.
    pub fn objection(&self, cell: &Cell) -> Option<String> {
        let has_timed_out = self.timeouts.get(&setting(cell)).is_some_and(|&count| count >= MAX_TIMEOUTS);
        let crashed = self.is_fatal(cell).then_some("the run has crashed twice in this cell");
        crashed.or(has_timed_out.then_some("this setting has timed out twice")).map(String::from)
    }

    /// Takes in a new row. A cell that crashes the run is a fault, and not merely something that cannot run.
    pub fn settle(&mut self, row: &mut Row) {
        if self.is_fatal(&row.cell) {
            row.status = Status::Failed;
        }
        self.count(row);
    }

    fn count(&mut self, row: &Row) {
        if row.status == Status::Timeout {
            *self.timeouts.entry(setting(&row.cell)).or_default() += 1;
        }
    }

    fn is_fatal(&self, cell: &Cell) -> bool {
        self.crashes.iter().filter(|&&crashed| crashed == cell.number).count() >= MAX_CRASHES
    }
}

/// A cell without its size.
pub fn setting(cell: &Cell) -> Cell {
    Cell { number: 0, bytes: 0, count: 0, ..cell.clone() }
}
