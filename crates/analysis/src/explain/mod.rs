//! Where each cell's time went, and which rank or link held the others up. `docs/explain.md` gives the method.
//!
//! It judges by the steps and by where the ranks ran. It never judges by the command, the plan or the rows' notes,
//! which say what was planted.

mod breakdown;
mod bursts;
mod ends;
mod index;
mod links;
mod moves;
mod pace;
mod path;
mod ratios;
mod stalls;
mod suspects;
#[cfg(test)]
mod tests;
mod words;

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

pub use breakdown::Breakdown;
use index::Index;
pub use path::Part;
use suspects::Evidence;
pub use suspects::{Measure, Suspect};
pub use words::duration;

use collbench_core::{Error, Result};
use collbench_run::{Engine, Row, Run, Status, TracedOperation};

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
    pub cells: Vec<CellExplanation<'a>>,
    /// Every rank and link against the others, whether suspect or not.
    pub measures: Vec<Measure>,
}

/// What is known of one cell.
#[derive(Debug, Serialize)]
pub struct CellExplanation<'a> {
    #[serde(skip)]
    pub row: &'a Row,
    pub cell: u32,
    /// The median with tracing off.
    pub time_us: Option<f64>,
    /// What limits the cell, in a sentence.
    pub limit: String,
    /// Of the stored operation with the median length.
    pub critical_path: Option<Breakdown>,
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
    let (tick_ns, mut blurred_cells) = (run.clock_tick_ns()?, 0);
    let (mut evidence, mut breakdowns) = (Evidence::new(&run.info), BTreeMap::new());
    let (mut operations, mut judged_operations) = (0, 0);
    let damage = for_each_cell(run, |stored| {
        // A killed sweep may have stored a cell's steps and not its row.
        let Some(row) = rows.get(&stored[0].cell).filter(|row| row.status == Status::Ok) else { return };
        let clock_error_ns = clock_errors_ns.get(&row.cell.number).copied().unwrap_or(0);
        let is_judged = !row.cell.split.has_rounds();
        breakdowns
            .insert(row.cell.number, study(row, stored, clock_error_ns, is_judged.then_some(&mut evidence)));
        blurred_cells += u32::from(tick_ns.is_some_and(|tick_ns| stored[0].trace.is_blurred_by(tick_ns)));
        operations += stored.len() as u64;
        judged_operations += if is_judged { stored.len() as u64 } else { 0 };
    });

    let (nodes, cells) = rayon::join(|| Checkup::of(run), || explain_cells(run, chosen, breakdowns));
    let mut caveats = nodes.caveats.clone();
    // Nobody misses the steps of a run that was made to compare nodes.
    if nodes.headline().is_none() || operations > 0 || damage.is_err() && run.is_folder() {
        caveats.extend(words::caveats(run, operations, damage.err(), &evidence.unjudged_ranks()));
    }
    caveats.extend(tick_ns.filter(|_| blurred_cells > 0).map(|tick_ns| {
        format!(
            "The GPU's clock ticks every {tick_ns} ns. In {blurred_cells} of the cells many phases are no longer than that, \
             and read as 0 or one tick: trust their sums, and not single steps."
        )
    }));
    let (suspects, measures) = evidence.conclude();
    let run = &run.info.id;
    Ok(Explanation { run, operations, judged_operations, nodes, suspects, caveats, cells, measures })
}

fn explain_cells(
    run: &Run,
    chosen: Option<u32>,
    mut breakdowns: BTreeMap<u32, Breakdown>,
) -> Vec<CellExplanation<'_>> {
    let smallest = words::SmallestSizes::new(&run.rows);
    let wanted = run.rows.iter().filter(|row| chosen.is_none_or(|cell| cell == row.cell.number));
    let cells = wanted.map(|row| {
        let critical_path = breakdowns.remove(&row.cell.number);
        CellExplanation {
            row,
            cell: row.cell.number,
            time_us: row.timing.map(|timing| timing.median_us),
            limit: words::limit(row, critical_path.as_ref(), &smallest),
            critical_path,
        }
    });
    cells.collect()
}

impl Explanation<'_> {
    pub fn to_json(&self) -> serde_json::Result<serde_json::Value> {
        let mut document = serde_json::to_value(self)?;
        let findings = self.nodes.findings.iter().map(serde_json::to_value);
        document["suspects"] =
            findings.chain(self.suspects.iter().map(serde_json::to_value)).collect::<Result<_, _>>()?;
        document["faulty_cells"] = serde_json::to_value(&self.nodes.faulty_cells)?;
        document["slowest_pairs"] = serde_json::to_value(&self.nodes.slowest_pairs)?;
        document["not_judged"] = serde_json::to_value(&self.nodes.not_judged)?;
        Ok(document)
    }
}

/// The critical path of a cell's operation with the median length. What its steps show of ranks and links is added to
/// `evidence`.
fn study(
    row: &Row,
    operations: &[TracedOperation],
    clock_error_ns: u64,
    evidence: Option<&mut Evidence>,
) -> Breakdown {
    let indexes = Vec::from_iter(operations.iter().map(|operation| Index::new(&operation.trace)));
    let path_of =
        |index| if row.cell.engine == Engine::Native { path::follow(index) } else { path::outline(index) };
    let paths = Vec::from_iter(indexes.iter().map(path_of));
    evidence.into_iter().for_each(|evidence| evidence.add_cell(row, &indexes, &paths, clock_error_ns));
    let breakdown =
        |(operation, segments): (_, &Vec<_>)| Breakdown::new(operation, row, segments, clock_error_ns);
    let mut breakdowns = Vec::from_iter(operations.iter().zip(&paths).map(breakdown));
    breakdowns.sort_by_key(|breakdown| breakdown.length_ns);
    breakdowns.swap_remove((breakdowns.len() - 1) / 2)
}

/// Visits the operations that have kernel steps, a cell at a time. What precedes any damage is still visited.
fn for_each_cell(run: &Run, mut visit: impl FnMut(&[TracedOperation])) -> Result<()> {
    let (mut cell, mut outcome) = (Vec::<TracedOperation>::new(), Ok(()));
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
