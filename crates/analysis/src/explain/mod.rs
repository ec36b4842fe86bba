//! Where each cell's time went, and which rank or link held the others up. `docs/explain.md` gives the method.
//!
//! It judges by the steps and by where the ranks ran. It never judges by the command, the plan or the rows' notes,
//! which say what was planted.

mod bursts;
mod evidence;
mod index;
mod links;
mod moves;
mod pace;
mod path;
mod split;
mod stalls;
mod suspects;
#[cfg(test)]
mod tests;
mod words;

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use index::Index;
pub use path::Part;
pub use split::Split;
use suspects::Detective;
pub use suspects::{Measure, Suspect};
pub use words::duration;

use collbench_core::{Error, Result};
use collbench_run::{Engine, Operation, Row, Run, Status};

use super::nodes::Checkup;

/// What a run's steps and groups show.
#[derive(Serialize)]
pub struct Explanation<'a> {
    pub run: &'a str,
    /// How many stored operations it rests on. With none, no suspect could have been found.
    pub operations: u64,
    /// Those of them that were searched for suspects. A pair has too few nodes to compare them by their steps.
    #[serde(skip)]
    pub judged_operations: u64,
    /// What the groups of a split show. In JSON, its findings head the suspects.
    #[serde(skip)]
    pub nodes: Checkup<'a>,
    /// Worst first.
    pub suspects: Vec<Suspect>,
    /// What cannot be seen in this run, in sentences.
    pub caveats: Vec<String>,
    pub cells: Vec<Account<'a>>,
    /// Every rank and link against the others, whether suspect or not.
    pub measures: Vec<Measure>,
}

/// What is known of one cell.
#[derive(Debug, Serialize)]
pub struct Account<'a> {
    #[serde(skip)]
    pub row: &'a Row,
    pub cell: u32,
    /// The median with tracing off.
    pub time_us: Option<f64>,
    /// What limits the cell, in a sentence.
    pub limit: String,
    /// Of the stored operation with the median length.
    pub critical_path: Option<Split>,
}

/// Explains every cell, or only `chosen`. Suspects always rest on the whole run.
pub fn explain(run: &Run, chosen: Option<u32>) -> Result<Explanation<'_>> {
    let rows: HashMap<u32, &Row> = run.rows.iter().map(|row| (row.cell.number, row)).collect();
    if let Some(cell) = chosen.filter(|cell| !rows.contains_key(cell)) {
        return Err(Error::invalid(
            format!("--cell {cell}"),
            format!("{} has no row with that number", run.name()),
        ));
    }
    let clock_errors_ns = run.clock_errors_ns()?;
    let mut study = Study {
        detective: Detective::new(&run.info),
        splits: BTreeMap::new(),
        operations: 0,
        judged_operations: 0,
    };
    let damage = for_each_cell(run, |operations| {
        // A killed sweep may have stored a cell's steps and not its row.
        if let Some(row) = rows.get(&operations[0].cell).filter(|row| row.status == Status::Ok) {
            study.add(row, operations, clock_errors_ns.get(&row.cell.number).copied().unwrap_or(0));
        }
    });

    let Study { detective, mut splits, operations, judged_operations } = study;
    let nodes = Checkup::of(run);
    let mut caveats = nodes.caveats.clone();
    // Nobody misses the steps of a run that was made to compare nodes.
    if nodes.headline().is_none() || operations > 0 || damage.is_err() && run.is_folder() {
        caveats.extend(words::caveats(run, operations, damage.err(), &detective.unjudged_ranks()));
    }
    let floors = words::Floors::new(&run.rows);
    let wanted = run.rows.iter().filter(|row| chosen.is_none_or(|cell| cell == row.cell.number));
    let cells = wanted.map(|row| {
        let critical_path = splits.remove(&row.cell.number);
        Account {
            row,
            cell: row.cell.number,
            time_us: row.timing.map(|timing| timing.median_us),
            limit: words::limit(row, critical_path.as_ref(), &floors),
            critical_path,
        }
    });
    let (suspects, measures) = detective.conclude();
    let (run, cells) = (&run.info.id, cells.collect());
    Ok(Explanation { run, operations, judged_operations, nodes, suspects, caveats, cells, measures })
}

impl Explanation<'_> {
    pub fn to_json(&self) -> serde_json::Result<serde_json::Value> {
        let mut document = serde_json::to_value(self)?;
        let findings = self.nodes.findings.iter().map(serde_json::to_value);
        document["suspects"] =
            findings.chain(self.suspects.iter().map(serde_json::to_value)).collect::<Result<_, _>>()?;
        document["faulty_cells"] = serde_json::to_value(&self.nodes.faulty_cells)?;
        document["not_judged"] = serde_json::to_value(&self.nodes.not_judged)?;
        Ok(document)
    }
}

/// What has been learnt from the cells so far.
struct Study<'a> {
    detective: Detective<'a>,
    splits: BTreeMap<u32, Split>,
    operations: u64,
    judged_operations: u64,
}

impl Study<'_> {
    fn add(&mut self, row: &Row, operations: &[Operation], clock_error_ns: u64) {
        let indexes: Vec<Index> = operations.iter().map(|operation| Index::new(&operation.trace)).collect();
        let (mut splits, is_judged) = (Vec::new(), !row.cell.split.has_rounds());
        for (operation, index) in operations.iter().zip(&indexes) {
            let legs = match row.cell.engine {
                Engine::Native => path::follow(index),
                Engine::Nccl => path::outline(index),
            };
            if is_judged {
                self.detective.add_path(index, &legs);
            }
            splits.push(Split { clock_error_ns, ..Split::new(operation, row, &legs) });
        }
        if is_judged {
            self.detective.add_cell(row, &indexes, clock_error_ns);
            self.judged_operations += operations.len() as u64;
        }
        self.operations += operations.len() as u64;
        splits.sort_by_key(|split| split.length_ns);
        self.splits.insert(row.cell.number, splits.swap_remove((splits.len() - 1) / 2));
    }
}

/// Visits the operations that have kernel steps, a cell at a time. What precedes any damage is still visited.
fn for_each_cell(run: &Run, mut visit: impl FnMut(&[Operation])) -> Result<()> {
    let (mut cell, mut outcome) = (Vec::<Operation>::new(), Ok(()));
    for operation in run.operations()? {
        match operation {
            Ok(operation) if operation.trace.kernel.is_empty() => {}
            Ok(operation) => {
                if cell
                    .last()
                    .is_some_and(|last| last.cell != operation.cell || last.index >= operation.index)
                {
                    visit(&std::mem::take(&mut cell));
                }
                cell.push(operation);
            }
            Err(error) => outcome = Err(error),
        }
    }
    if !cell.is_empty() {
        visit(&cell);
    }
    outcome
}
