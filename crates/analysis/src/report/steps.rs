//! What the page shows of traced steps: each cell's time by phase, and the timelines of a few cells.

use std::collections::{BTreeMap, HashMap};

use collbench_core::{Error, Result};
use collbench_run::{Phase, Run};

use super::data::{ChartData, ChartPoint};
use super::timeline::TimelineChart;

const MOST_TIMELINES: usize = 48;

/// A damaged step file costs only the steps, and the result says so.
pub fn add(data: &mut ChartData, runs: &[Run], named_cells: &[u32]) -> Result<Vec<String>> {
    data.phases = Phase::all().map(|phase| (phase.source(), phase.name())).collect();
    let chosen = choose_timelines(&data.points, named_cells);
    let mut warnings = Vec::new();
    for (index, run) in runs.iter().enumerate().filter(|(_, run)| run.is_folder()) {
        let own = data.points.iter().enumerate().filter(|(_, point)| point.run == index);
        let points: HashMap<u32, usize> = own.map(|(index, point)| (point.row.cell.number, index)).collect();
        let outcomes = [add_totals(data, run, &points), add_timelines(data, run, &points, &chosen)];
        warnings.extend(
            outcomes
                .into_iter()
                .filter_map(Result::err)
                .map(|error| format!("{error}. The report lacks those steps")),
        );
    }
    let has_timeline =
        |cell: u32| data.timelines.keys().any(|&point| data.points[point].row.cell.number == cell);
    match named_cells.iter().find(|&&cell| !has_timeline(cell)) {
        Some(cell) => {
            Err(Error::invalid(format!("--cell {cell}"), "no run has a time and stored steps for that cell"))
        }
        None => Ok(warnings),
    }
}

/// The points that get a timeline, and whether `--cell` named each. The fastest cell of a size and the engine's own choice get
/// one, at evenly spread sizes if there are too many.
fn choose_timelines(points: &[ChartPoint], named_cells: &[u32]) -> HashMap<usize, bool> {
    let is_default =
        |point: &ChartPoint| point.row.cell.algorithm.is_auto() && point.row.cell.channels.is_none();
    let traced = Vec::from_iter((0..points.len()).filter(|&index| points[index].row.trace_id.is_some()));
    let of_size = |candidates: &[usize]| -> Vec<usize> {
        candidates
            .iter()
            .copied()
            .filter(|&index| index == candidates[0] || is_default(&points[index]))
            .collect()
    };
    let sizes = Vec::from_iter(traced.chunk_by(|&a, &b| points[a].size() == points[b].size()).map(of_size));
    let stride = sizes.iter().map(Vec::len).sum::<usize>().div_ceil(MOST_TIMELINES).max(1);
    let usual = sizes.into_iter().step_by(stride).flatten().map(|index| (index, false));
    let named = (0..points.len()).filter(|&index| named_cells.contains(&points[index].row.cell.number));
    usual.chain(named.map(|index| (index, true))).collect()
}

fn add_totals(data: &mut ChartData, run: &Run, points: &HashMap<u32, usize>) -> Result<()> {
    let mut totals: BTreeMap<usize, Vec<u64>> = BTreeMap::new();
    run.for_each_step_total(|total| {
        if let Some(&point) = points.get(&total.cell) {
            let sum =
                &mut totals.entry(point).or_insert_with(|| vec![0; data.phases.len()])[total.phase.index()];
            *sum = sum.saturating_add(total.total_ns);
        }
    })?;
    data.phase_ns.extend(totals);
    Ok(())
}

/// A cell's last operation is kept, as the one least touched by warming up.
fn add_timelines(
    data: &mut ChartData,
    run: &Run,
    points: &HashMap<u32, usize>,
    chosen: &HashMap<usize, bool>,
) -> Result<()> {
    for operation in run.operations()? {
        let operation = operation?;
        if let Some((&point, &is_named)) =
            points.get(&operation.cell).and_then(|point| chosen.get_key_value(point))
        {
            let engine = data.points[point].row.cell.engine;
            let mut chart = TimelineChart::of(&operation, engine, is_named);
            chart.is_recorded = run.is_recording();
            data.timelines.insert(point, chart);
        }
    }
    Ok(())
}
