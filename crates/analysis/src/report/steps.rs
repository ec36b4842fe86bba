//! What the page shows of traced steps: each cell's time by phase, and the timelines of a few cells.

use std::collections::{BTreeMap, HashMap};

use collbench_core::event::{Direction, KernelPhase, ProxyPhase};
use collbench_core::{Error, Result};
use collbench_run::{Engine, Operation, Phase, Run};
use serde::Serialize;

use super::data::{Data, Point};

/// All timelines together stay at about 2 MB.
const MOST_TIMELINES: usize = 48;
const STEPS_PER_TIMELINE: usize = 1000;
/// For a cell that was asked for. A browser draws no more in a second or two.
const STEPS_PER_NAMED_TIMELINE: usize = 8000;

/// One traced operation, or as many of its channels as fit.
#[derive(Serialize)]
pub struct Timeline {
    length_ns: u64,
    /// How many steps it had, shown or not.
    all_steps: u64,
    steps: Vec<Step>,
    /// Whether `--cell` asked for it.
    is_named: bool,
}

/// Rank, channel, lane (of a proxy, the message's number), peers (from and to), bytes, start, and each phase's
/// index in `Data::phases` with its length. Times are nanoseconds.
#[derive(Serialize)]
struct Step(u32, u32, u32, [Option<u32>; 2], u64, u64, Vec<(usize, u64)>);

fn all_phases() -> impl Iterator<Item = Phase> {
    let kernel = KernelPhase::ALL.iter().copied().map(Phase::Kernel);
    kernel.chain([Phase::Unsplit]).chain(ProxyPhase::ALL.iter().copied().map(Phase::Proxy))
}

fn index_of(phase: Phase) -> usize {
    all_phases().position(|each| each == phase).unwrap_or_default()
}

/// A damaged step file costs only the steps, and the result says so.
pub fn add(data: &mut Data, runs: &[Run], named_cells: &[u32]) -> Result<Vec<String>> {
    data.phases = all_phases().map(|phase| (phase.source(), phase.name())).collect();
    let budgets = timeline_budgets(&data.points, named_cells);
    let mut warnings = Vec::new();
    for (index, run) in runs.iter().enumerate().filter(|(_, run)| run.is_folder()) {
        let own = data.points.iter().enumerate().filter(|(_, point)| point.run == index);
        let points: HashMap<u32, usize> = own.map(|(index, point)| (point.row.cell.number, index)).collect();
        let outcomes = [add_totals(data, run, &points), add_timelines(data, run, &points, &budgets)];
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

/// By point, how many steps its timeline may have. The fastest cell of a size and the engine's own choice get
/// one, at evenly spread sizes if there are too many.
fn timeline_budgets(points: &[Point], named_cells: &[u32]) -> HashMap<usize, usize> {
    let is_default = |point: &Point| point.row.cell.algorithm == "auto" && point.row.cell.channels.is_none();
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
    let usual = sizes.into_iter().step_by(stride).flatten().map(|index| (index, STEPS_PER_TIMELINE));
    let named = (0..points.len()).filter(|&index| named_cells.contains(&points[index].row.cell.number));
    usual.chain(named.map(|index| (index, STEPS_PER_NAMED_TIMELINE))).collect()
}

fn add_totals(data: &mut Data, run: &Run, points: &HashMap<u32, usize>) -> Result<()> {
    let mut totals: BTreeMap<usize, Vec<u64>> = BTreeMap::new();
    run.for_each_step_total(|total| {
        if let Some(&point) = points.get(&total.cell) {
            let sum =
                &mut totals.entry(point).or_insert_with(|| vec![0; data.phases.len()])[index_of(total.phase)];
            *sum = sum.saturating_add(total.total_ns);
        }
    })?;
    data.phase_ns.extend(totals);
    Ok(())
}

/// A cell's last operation is kept, as the one least touched by warming up.
fn add_timelines(
    data: &mut Data,
    run: &Run,
    points: &HashMap<u32, usize>,
    budgets: &HashMap<usize, usize>,
) -> Result<()> {
    for operation in run.operations()? {
        let operation = operation?;
        if let Some((&point, &budget)) =
            points.get(&operation.cell).and_then(|point| budgets.get_key_value(point))
        {
            let engine = data.points[point].row.cell.engine;
            data.timelines.insert(point, Timeline::of(&operation, engine, budget));
        }
    }
    Ok(())
}

impl Timeline {
    /// Keeps the first channels whole. If even one is too long, it keeps that one's start.
    fn of(operation: &Operation, engine: Engine, budget: usize) -> Self {
        let offset = |start_ns: u64| start_ns.saturating_sub(operation.start_ns);
        let kernel = operation.trace.kernel.iter().map(|step| {
            let peers = [step.received, step.sent].map(|message| message.map(|message| message.peer));
            let phases = KernelPhase::ALL.iter().map(|&phase| Phase::of_kernel(phase, engine));
            Step(
                step.rank,
                step.channel,
                step.lane,
                peers,
                step.bytes,
                offset(step.start_ns),
                stays(phases, &step.phase_ns),
            )
        });
        let proxy = operation.trace.proxy.iter().map(|step| {
            let peers = [Direction::Recv, Direction::Send]
                .map(|end| (step.direction == end).then_some(step.message.peer));
            let stays = stays(
                step.direction.phases().into_iter().map(|phase| Some(Phase::Proxy(phase))),
                &step.phase_ns,
            );
            Step(
                step.rank,
                step.channel,
                step.message.number,
                peers,
                step.bytes,
                offset(step.start_ns),
                stays,
            )
        });
        let mut steps: Vec<Step> = kernel.chain(proxy).collect();
        let all_steps = steps.len() as u64 + operation.left_out + operation.trace.dropped;
        steps.sort_by_key(|&Step(_, channel, _, _, _, start_ns, _)| (channel, start_ns));
        if let Some(&Step(_, cut_channel, ..)) = steps.get(budget) {
            let whole = steps.partition_point(|&Step(_, channel, ..)| channel < cut_channel);
            steps.truncate(if whole > 0 { whole } else { budget });
            steps.shrink_to_fit();
        }
        Self {
            length_ns: operation.end_ns - operation.start_ns,
            all_steps,
            steps,
            is_named: budget == STEPS_PER_NAMED_TIMELINE,
        }
    }
}

/// The phases in which a step spent time, as their indices and lengths.
fn stays(phases: impl Iterator<Item = Option<Phase>>, lengths_ns: &[u64]) -> Vec<(usize, u64)> {
    let spent = phases.zip(lengths_ns).filter(|&(_, &length_ns)| length_ns > 0);
    spent.filter_map(|(phase, &length_ns)| Some((index_of(phase?), length_ns))).collect()
}
