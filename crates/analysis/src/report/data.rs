//! The measurements, as the page's scripts read them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;

use collbench_run::{Axis, Cell, Role, Row, Run, Timing, slowest};
use serde::Serialize;

use super::advice::LimitCurve;
use super::nodes::PairMatrix;
use super::timeline::TimelineChart;
use crate::wording::phrase;

#[derive(Default, Serialize)]
pub struct ChartData<'a> {
    /// Each as its axes and their values in words.
    workloads: Vec<Vec<(&'static str, String)>>,
    sources: Vec<String>,
    /// The one that the recommendation is for.
    pub advised_source: Option<usize>,
    /// Those that are hidden at first.
    pub screened_sources: BTreeSet<usize>,
    /// Each as its values of the axes that are settings.
    settings: Vec<Vec<String>>,
    /// The algorithm, protocol and channel count that ran, where known.
    used: Vec<[Option<String>; 3]>,
    pub points: Vec<ChartPoint<'a>>,
    /// Each as its source and name.
    pub phases: Vec<(&'static str, &'static str)>,
    /// By point: the nanoseconds in each phase.
    pub phase_ns: BTreeMap<usize, Vec<u64>>,
    pub timelines: BTreeMap<usize, TimelineChart>,
    pub limits: Option<LimitCurve>,
    pub matrices: Vec<PairMatrix>,
}

/// A cell with a time. Of repeats, it is the median one, and of a split's groups the slowest.
pub struct ChartPoint<'a> {
    pub run: usize,
    pub row: &'a Row,
    /// What `tune` judges by: beside a product, the time for both.
    pub timing: Timing,
    /// Indices into the lists above.
    pub workload: usize,
    pub source: usize,
    setting: usize,
    used: usize,
    repeats: usize,
}

/// Gives each distinct value the next index.
struct Indexed<T>(HashMap<T, usize>);

impl<'a> ChartData<'a> {
    pub fn of(runs: &'a [Run], names: &[String]) -> Self {
        let (mut workloads, mut sources) = (Indexed::new(), Indexed::new());
        let (mut settings, mut used) = (Indexed::new(), Indexed::new());
        let mut points = Vec::new();
        for (run, row) in runs
            .iter()
            .enumerate()
            .flat_map(|(index, run)| slowest(&run.rows).into_iter().map(move |row| (index, row)))
        {
            // A logarithmic axis has no place for nothing.
            let Some(timing) = row.cost().filter(|timing| timing.median_us > 0.0 && row.cell.bytes > 0)
            else {
                continue;
            };
            let [workload, source, setting] = split_axes(&row.cell);
            let ran = &row.used;
            let ran = [
                ran.algorithm.clone().map(String::from),
                ran.protocol.map(|each| each.to_string()),
                ran.channels.map(|each| each.to_string()),
            ];
            points.push(ChartPoint {
                run,
                row,
                timing,
                workload: workloads.index((workload, row.overlap.map(|overlap| overlap.shape.to_string()))),
                source: sources.index((run, source)),
                setting: settings.index(setting),
                used: used.index(ran),
                repeats: 1,
            });
        }
        let has_products = points.iter().any(|point| point.row.overlap.is_some());
        let in_words = |(axes, product): (Axes, Option<String>)| {
            let axes = axes.iter().map(|(axis, value)| (axis.name(), phrase([(*axis, value.as_str())])));
            let overlap = product.map_or("alone".into(), |shape| format!("beside {shape}"));
            Vec::from_iter(axes.chain(has_products.then_some(("overlap", overlap))))
        };
        Self {
            workloads: workloads.into_values().map(in_words).collect(),
            sources: source_labels(&Vec::from_iter(sources.into_values()), names),
            settings: settings
                .into_values()
                .map(|axes| axes.into_iter().map(|(_, value)| value).collect())
                .collect(),
            used: used.into_values().collect(),
            points: medians(points),
            ..Self::default()
        }
    }
}

type Axes = Vec<(Axis, String)>;

/// Those of the workload, the source and the setting.
fn split_axes(cell: &Cell) -> [Axes; 3] {
    let mut parts: [Axes; 3] = Default::default();
    for (axis, value) in Axis::ALL.into_iter().zip(cell.axes_of_slowest()) {
        let part = match axis.role() {
            Role::Workload | Role::Communicator => 0,
            Role::Source => 1,
            Role::Setting => 2,
            Role::Size => continue,
        };
        parts[part].push((axis, value));
    }
    parts
}

/// Each source by its run's name, and by what tells it from the run's other sources.
fn source_labels(sources: &[(usize, Axes)], names: &[String]) -> Vec<String> {
    let label = |(run, axes): &(usize, Axes)| {
        let differs = |axis: &&(Axis, String)| {
            sources.iter().any(|(other, theirs)| other == run && !theirs.contains(axis))
        };
        let own = phrase(axes.iter().filter(differs).map(|(axis, value)| (*axis, value.as_str())));
        let own = own.replace("nccl, ", "NCCL ");
        let is_baseline =
            axes.iter().filter(differs).any(|(axis, value)| *axis == Axis::Env && value.is_empty());
        let own = if own.is_empty() && is_baseline { "no swept variable".into() } else { own };
        match (own.is_empty(), names.len()) {
            (true, _) => names[*run].clone(),
            (false, 1) => own,
            (false, _) => format!("{}: {own}", names[*run]),
        }
    };
    sources.iter().map(label).collect()
}

/// One point for each cell, in order of workload, source, size and time.
fn medians(mut points: Vec<ChartPoint>) -> Vec<ChartPoint> {
    let cell = |point: &ChartPoint| (point.size(), point.setting);
    let by_time = |a: &ChartPoint, b: &ChartPoint| a.timing.median_us.total_cmp(&b.timing.median_us);
    points.sort_by(|a, b| cell(a).cmp(&cell(b)).then(by_time(a, b)));
    let repeats = points.chunk_by(|a, b| cell(a) == cell(b));
    let mut medians =
        Vec::from_iter(repeats.map(|all| ChartPoint { repeats: all.len(), ..all[all.len() / 2] }));
    medians.sort_by(|a, b| a.size().cmp(&b.size()).then(by_time(a, b)));
    medians
}

impl ChartPoint<'_> {
    /// What it shares with its candidates.
    pub fn size(&self) -> (usize, usize, u64) {
        (self.workload, self.source, self.row.cell.bytes)
    }
}

/// An array, since names would triple the page's size. `page/model.js` has the same order.
impl Serialize for ChartPoint<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { row, timing, workload, source, setting, used, repeats, .. } = *self;
        let (low_us, high_us) = timing.interval_us().map(|(low, high)| (low as f32, high as f32)).unzip();
        let busbw_gb_s = row.bus_bandwidth().map(|bytes_s| (bytes_s / 1e9) as f32);
        let alone_us = row.overlap.and(row.timing).map(|alone| alone.median_us as f32);
        let place = (workload, source, setting, used, row.cell.number, row.cell.bytes);
        (place, (timing.median_us as f32, low_us, high_us, busbw_gb_s, timing.samples, repeats, alone_us))
            .serialize(serializer)
    }
}

impl<T: Hash + Eq> Indexed<T> {
    fn new() -> Self {
        Self(HashMap::new())
    }

    fn index(&mut self, value: T) -> usize {
        let next = self.0.len();
        *self.0.entry(value).or_insert(next)
    }

    fn into_values(self) -> impl Iterator<Item = T> {
        BTreeMap::from_iter(self.0.into_iter().map(|(value, index)| (index, value))).into_values()
    }
}
