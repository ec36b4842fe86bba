//! The metrics of a run and of its cells. `docs/metrics.md` lists them all.

use std::collections::{BTreeSet, HashMap, HashSet};

use collbench_core::collective::quantile::median;
use collbench_core::event::{Trace, now_ns};
use collbench_core::{Error, Result};
use collbench_run::{Cell, Measured, Row, Run, RunInfo, Status, slowest};
use prometheus::{Gauge, IntCounter};

use super::exposition::Exposition;
use super::families::{CellGauges, Families, MetricFamily};
use super::group_metrics::GroupMetrics;
use super::step_metrics::StepMetrics;

const RUN_INFO: &str = "collbench_run_info";
/// The labels of `collbench_cell_info` beyond the axes.
const OUTCOME_LABELS: [&str; 6] =
    ["cell", "status", "algorithm_used", "protocol_used", "channels_used", "trace_id"];

/// Every metric of one run.
pub struct Metrics {
    families: Families,
    operation_seconds: CellGauges,
    bus_bandwidth: CellGauges,
    traced_seconds: CellGauges,
    overlap_seconds: CellGauges,
    cell_info: CellGauges,
    cells: MetricFamily,
    tracing_cost: MetricFamily,
    tracing_cost_cells: MetricFamily,
    tracing_cost_seconds: MetricFamily,
    steps: StepMetrics,
    groups: GroupMetrics,
    /// They wait for the last round, since of a split's groups only the slowest gets a cell's series.
    rows_of_pairs: Vec<Row>,
    /// By cell, the median length of its traced operations.
    traced_ns: HashMap<u32, f64>,
    events_dropped: IntCounter,
    events_left_out: IntCounter,
    running: Gauge,
    last_progress: Gauge,
}

impl Metrics {
    /// The metrics of a sweep that is about to measure its first cell.
    pub fn live(info: &RunInfo) -> Result<Self> {
        let metrics = Self::new(info)?;
        metrics.running.set(1.0);
        metrics.note_progress();
        Ok(metrics)
    }

    /// What the rows and `steps.csv` tell of a run that has no `metrics.prom`. The histograms stay empty,
    /// because the stored events are only a part of the steps.
    pub fn rebuilt(run: &Run) -> Result<Exposition> {
        let mut metrics = Self::new(&run.info)?;
        metrics.families.remove(&metrics.events_dropped)?;
        metrics.families.remove(&metrics.events_left_out)?;
        metrics.families.remove(&metrics.last_progress)?;
        metrics.add_stored(run)?;
        metrics.end_rounds();
        Ok(metrics.text())
    }

    /// The text of a run's `metrics.prom`. Its labels are taken anew from `info`, which holds no secret.
    pub fn stored(info: &RunInfo, text: &str) -> Result<Exposition> {
        let is_about_run =
            |line: &&str| line.strip_prefix(RUN_INFO).is_some_and(|rest| rest.starts_with('{'));
        let own = Self::new(info)?.families.text([]);
        let about = own.split_inclusive('\n').find(is_about_run).unwrap_or_default();
        let lines = text.split_inclusive('\n').map(|line| if is_about_run(&line) { about } else { line });
        Ok(String::from_iter(lines).into())
    }

    fn new(info: &RunInfo) -> Result<Self> {
        let families = Families::new(&info.id);
        let about = families.options(RUN_INFO, "Always 1. Its labels describe the run.");
        families.add(Gauge::with_opts(about.const_labels(run_labels(info)?)))?.set(1.0);
        families.gauge("collbench_cells_planned", "Cells in the plan.")?.set(info.cells.into());
        let mut cells =
            families.counters("collbench_cells_total", "Cells that have ended, by status.", &["status"]);
        // A series that exists at 0 lets a query see its first increase.
        for status in Status::ALL {
            *cells.at(&[status.name()]) = 0.0;
        }
        Ok(Self {
            operation_seconds: families.cell_gauges(
                "collbench_operation_seconds",
                "The median time of one operation, with tracing off.",
                &Cell::AXES,
            ),
            bus_bandwidth: families.cell_gauges(
                "collbench_bus_bandwidth_bytes_per_second",
                "Bus bandwidth at the median time, as nccl-tests defines it.",
                &Cell::AXES,
            ),
            traced_seconds: families.cell_gauges(
                "collbench_traced_operation_seconds",
                "The median time from a traced operation's first step to the end of its last.",
                &Cell::AXES,
            ),
            overlap_seconds: families.cell_gauges(
                "collbench_overlap_seconds",
                "The median times of one operation and one matrix product: each alone, each beside the other, and both.",
                &[&Cell::AXES[..], &["overlap", "part"]].concat(),
            ),
            cell_info: families.cell_gauges(
                "collbench_cell_info",
                "Always 1. Its labels give a cell's number, status and trace, and what ran.",
                &[&Cell::AXES[..], &OUTCOME_LABELS].concat(),
            ),
            cells,
            tracing_cost: families.gauges(
                "collbench_tracing_cost_ratio",
                "How much longer a traced operation takes than an untraced one: the median, and its 95% interval.",
                &["engine", "estimate"],
            ),
            tracing_cost_seconds: families.gauges(
                "collbench_single_operation_seconds",
                "The median time of an operation launched alone, in the cells that measure the cost of tracing.",
                &["cell", "tracing"],
            ),
            tracing_cost_cells: families.gauges(
                "collbench_tracing_cost_cells",
                "The cells in which the cost of tracing was measured.",
                &["engine"],
            ),
            groups: GroupMetrics::default(),
            rows_of_pairs: Vec::new(),
            traced_ns: HashMap::new(),
            steps: StepMetrics::new(&families, info)?,
            events_dropped: families.counter(
                "collbench_events_dropped_total",
                "Steps that overflowed the recording buffers, and count nowhere else.",
            )?,
            events_left_out: families.counter(
                "collbench_events_left_out_total",
                "Steps that count in the metrics but were not kept for traces. Known when the sweep ends.",
            )?,
            running: families.gauge("collbench_running", "1 until the sweep ends, and then 0.")?,
            last_progress: families.gauge(
                "collbench_last_progress_timestamp_seconds",
                "When the sweep started or last ended a cell.",
            )?,
            families,
        })
    }

    /// Counts the candidates of all groups that ran at once.
    pub fn add_turn(&mut self, candidates: &[Measured]) {
        candidates.iter().for_each(|measured| self.count(measured));
        self.add_rows(candidates.iter().map(|measured| &measured.row));
    }

    fn count(&mut self, Measured { row, traces, tracing_cost }: &Measured) {
        *self.cells.at(&[row.status.name()]) += 1.0;
        self.steps.add_traces(row, traces);
        self.events_dropped.inc_by(traces.iter().map(|trace| trace.dropped).sum());
        self.note_progress();
        if let Some(cost) = tracing_cost {
            let engine = row.cell.engine.name();
            *self.tracing_cost_cells.at(&[engine]) = cost.cells.into();
            for (tracing, time) in [("on", cost.traced), ("off", cost.untraced)] {
                *self.tracing_cost_seconds.at(&[row.cell.number.to_string().as_str(), tracing]) =
                    time.as_secs_f64();
            }
            for (estimate, value) in
                ["low", "median", "high"].into_iter().zip(cost.estimates.into_iter().flatten())
            {
                *self.tracing_cost.at(&[engine, estimate]) = value;
            }
        }
        self.traced_ns.extend(row.timing.and(median_length_ns(traces)).map(|ns| (row.cell.number, ns)));
    }

    /// Counts the rows and `steps.csv` of a stored run. Of rows with the same axes, the last gives the gauges.
    pub fn add_stored(&mut self, run: &Run) -> Result<()> {
        run.rows.iter().for_each(|row| *self.cells.at(&[row.status.name()]) += 1.0);
        let mut seen = HashSet::new();
        self.add_rows(run.rows.iter().rev().filter(|row| seen.insert(row.cell.axes())));
        let of_pairs = run.rows.iter().filter(|row| row.cell.split.has_rounds());
        let of_pairs: HashSet<u32> = of_pairs.map(|row| row.cell.number).collect();
        if run.is_folder() {
            run.for_each_step_total(|total| self.steps.add_total(total, of_pairs.contains(&total.cell)))?;
        }
        Ok(())
    }

    fn add_rows<'a>(&mut self, rows: impl Iterator<Item = &'a Row>) {
        let (of_pairs, others): (Vec<_>, Vec<_>) =
            rows.inspect(|row| self.groups.add(row)).partition(|row| row.cell.split.has_rounds());
        self.rows_of_pairs.extend(of_pairs.into_iter().cloned());
        slowest(others).into_iter().for_each(|row| self.write_row(row));
    }

    /// Comes after the last row.
    pub fn end_rounds(&mut self) {
        slowest(&std::mem::take(&mut self.rows_of_pairs)).into_iter().for_each(|row| self.write_row(row));
    }

    fn write_row(&mut self, row: &Row) {
        let axes = row.cell.axes_of_slowest();
        if let Some(length_ns) = self.traced_ns.get(&row.cell.number) {
            self.traced_seconds.add(&axes, length_ns / 1e9);
        }
        if let Some(timing) = row.timing {
            self.operation_seconds.add(&axes, timing.median_us / 1e6);
        }
        if let Some(bytes_per_second) = row.bus_bandwidth().filter(|value| value.is_finite()) {
            self.bus_bandwidth.add(&axes, bytes_per_second);
        }
        for (shape, times) in row.overlap.iter().filter_map(|overlap| Some((overlap.shape, overlap.times?))) {
            for (part, time_us) in times.parts_us().into_iter().filter(|(_, time_us)| time_us.is_finite()) {
                let labels = [&axes[..], &[shape.to_string(), part.into()]].concat();
                self.overlap_seconds.add(&labels, time_us / 1e6);
            }
        }
        let used = &row.used;
        let outcome: [Option<String>; OUTCOME_LABELS.len()] = [
            Some(row.cell.number.to_string()),
            Some(row.status.to_string()),
            used.algorithm.clone().map(String::from),
            used.protocol.map(|protocol| protocol.to_string()),
            used.channels.map(|channels| channels.to_string()),
            row.trace_id.map(|id| format!("{id:032x}")),
        ];
        self.cell_info.add(&[&axes[..], &outcome.map(Option::unwrap_or_default)].concat(), 1.0);
    }

    fn note_progress(&self) {
        self.last_progress.set((now_ns() / 1_000_000) as f64 / 1e3);
    }

    pub fn events_dropped(&self) -> u64 {
        self.events_dropped.get()
    }

    pub fn finish(&mut self, steps_left_out: u64) {
        self.events_left_out.inc_by(steps_left_out);
        self.running.set(0.0);
    }

    /// Everything, in Prometheus's text format.
    pub fn text(&self) -> Exposition {
        let of_groups = self.groups.series(&self.families);
        let head = self.families.text(
            [&self.cells, &self.tracing_cost, &self.tracing_cost_cells, &self.tracing_cost_seconds]
                .into_iter()
                .chain(self.steps.series())
                .chain(&of_groups),
        );
        let of_cells = [
            &self.operation_seconds,
            &self.bus_bandwidth,
            &self.traced_seconds,
            &self.overlap_seconds,
            &self.cell_info,
        ];
        [head.into()].into_iter().chain(of_cells.into_iter().flat_map(CellGauges::text)).collect()
    }
}

/// A trace that lost steps has no known length.
fn median_length_ns(traces: &[Trace]) -> Option<f64> {
    let whole = traces.iter().filter(|trace| trace.dropped == 0);
    median(whole.filter_map(Trace::extent_ns).map(|(start, end)| (end - start) as f64))
}

/// The labels of `collbench_run_info`.
fn run_labels(info: &RunInfo) -> Result<HashMap<String, String>> {
    let gpus = info.devices.iter().filter(|device| device.ordinal.is_some());
    let models: BTreeSet<&str> = gpus.map(|device| device.name.as_str()).collect();
    let host_count = if info.hosts.is_empty() { String::new() } else { info.hosts.len().to_string() };
    let mut labels = HashMap::from([
        ("run".to_owned(), info.id.clone()),
        ("started".to_owned(), info.started.clone()),
        ("gpu_model".to_owned(), Vec::from_iter(models).join(", ")),
        ("host_count".to_owned(), host_count),
        ("shared_gpu".to_owned(), u8::from(info.shared_gpu).to_string()),
        ("virtual_nodes".to_owned(), u8::from(info.virtual_nodes).to_string()),
    ]);
    labels.extend(info.versions.iter().map(|(name, version)| (format!("{name}_version"), version.clone())));
    let own: BTreeSet<String> = labels.keys().cloned().collect();
    for (key, value) in &info.labels {
        let mut name = key.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let reserved = own.contains(&name) || ["job", "instance", "le", "quantile"].contains(&name.as_str());
        if reserved || !name.starts_with(|c: char| c.is_ascii_alphabetic()) {
            name.insert_str(0, "label_");
        }
        if labels.insert(name.clone(), value.clone()).is_some() {
            let cause = format!("in Prometheus, it and another label would both be called `{name}`");
            return Err(Error::invalid(format!("--label {key}"), cause));
        }
    }
    Ok(labels)
}
