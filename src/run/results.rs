//! `results.csv`: the spelling of a row's columns, in both directions.

use std::fmt::Display;
use std::num::NonZeroU32;
use std::path::Path;

use super::table::{self, Line};
use super::{Buffers, Cell, Row, Status, Timing, Used};
use crate::error::Result;

/// The columns between the axes and the end of the line.
const OUTCOME_COLUMNS: [&str; 20] = [
    "count",
    "transport",
    "shared_gpu",
    "virtual_nodes",
    "algorithm_used",
    "protocol_used",
    "channels_used",
    "threads_used",
    "status",
    "note",
    "samples",
    "time_us",
    "time_low_us",
    "time_high_us",
    "time_min_us",
    "time_max_us",
    "algbw_gb_s",
    "busbw_gb_s",
    "wrong",
    "trace_id",
];

impl Cell {
    /// The names that columns, metric labels and span attributes give to what was asked for.
    pub const AXES: [&str; 20] = [
        "engine",
        "backend",
        "collective",
        "algorithm",
        "protocol",
        "channels",
        "threads",
        "aggregate",
        "ranks",
        "nodes",
        "dtype",
        "op",
        "root",
        "placement",
        "launch",
        "buffers",
        "nccl_version",
        "split",
        "group",
        "bytes",
    ];

    /// The value of each of `AXES`.
    pub fn axes(&self) -> [String; 20] {
        [
            self.engine.to_string(),
            self.backend.to_string(),
            self.collective.to_string(),
            self.algorithm.clone(),
            spell(self.protocol, "auto"),
            spell(self.channels, "auto"),
            spell(self.threads, "auto"),
            self.aggregate.to_string(),
            self.ranks.to_string(),
            self.nodes.to_string(),
            self.dtype.to_string(),
            spell(self.op, "none"),
            spell(self.root, "-1"),
            self.placement.to_string(),
            self.launch.to_string(),
            self.buffers.to_string(),
            spell(self.nccl_version.as_ref(), ""),
            // Every job is one communicator.
            "none".to_owned(),
            "0".to_owned(),
            self.bytes.to_string(),
        ]
    }
}

pub fn write_header(out: &mut Vec<u8>) -> Result<()> {
    table::write_line(out, ["cell"].into_iter().chain(Cell::AXES).chain(OUTCOME_COLUMNS))
}

pub fn write_row(out: &mut Vec<u8>, row: &Row) -> Result<()> {
    let used = &row.used;
    let time = |pick: fn(Timing) -> f64| decimal(row.timing.map(pick));
    let outcome: [String; OUTCOME_COLUMNS.len()] = [
        row.cell.count.to_string(),
        spell(used.transport, ""),
        u8::from(row.shared_gpu).to_string(),
        u8::from(row.virtual_nodes).to_string(),
        spell(used.algorithm.as_ref(), ""),
        spell(used.protocol, ""),
        spell(used.channels, ""),
        spell(used.threads, ""),
        row.status.to_string(),
        // A row stays on one line, for `grep` and `tail`.
        row.note.replace(['\r', '\n'], " "),
        spell(row.timing.map(|timing| timing.samples), ""),
        time(|timing| timing.median_us),
        time(|timing| timing.low_us),
        time(|timing| timing.high_us),
        time(|timing| timing.min_us),
        time(|timing| timing.max_us),
        decimal(row.algorithm_bandwidth().map(|bytes_s| bytes_s / 1e9)),
        decimal(row.bus_bandwidth().map(|bytes_s| bytes_s / 1e9)),
        spell(row.wrong, ""),
        spell(row.trace_id.map(|id| format!("{id:032x}")), ""),
    ];
    table::write_line(out, [row.cell.number.to_string()].into_iter().chain(row.cell.axes()).chain(outcome))
}

fn spell(value: Option<impl Display>, absent: &str) -> String {
    value.map_or_else(|| absent.to_owned(), |value| value.to_string())
}

/// Seven significant digits without an exponent, so that neither 8 bytes nor 8 GiB loses precision.
fn decimal(value: Option<f64>) -> String {
    let finite = value.filter(|value| value.is_finite());
    spell(finite.and_then(|value| format!("{value:.6e}").parse::<f64>().ok()), "")
}

pub fn read(path: &Path) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    table::read(path, |line| read_row(line).map(|row| rows.push(row)))?;
    Ok(rows)
}

fn read_row(line: &Line) -> Result<Row> {
    let status = line.required("status")?;
    let flag = |column| Ok(line.optional::<u8>(column)?.is_some_and(|value| value != 0));
    let trace_id = line.optional::<String>("trace_id")?.map(|text| u128::from_str_radix(&text, 16));
    Ok(Row {
        cell: read_cell(line)?,
        shared_gpu: flag("shared_gpu")?,
        virtual_nodes: flag("virtual_nodes")?,
        used: read_used(line)?,
        status,
        note: line.optional("note")?.unwrap_or_default(),
        timing: (status == Status::Ok).then(|| read_timing(line)).transpose()?,
        wrong: line.optional("wrong")?,
        trace_id: trace_id.transpose().map_err(|cause| line.fault("trace_id", cause))?,
    })
}

fn read_cell(line: &Line) -> Result<Cell> {
    if line.unless::<String>("split", "none")?.is_some() {
        return Err(line.fault("split", "this release of collbench reads only `none`"));
    }
    Ok(Cell {
        number: line.required("cell")?,
        engine: line.required("engine")?,
        backend: line.required("backend")?,
        collective: line.required("collective")?,
        algorithm: line.required("algorithm")?,
        protocol: line.unless("protocol", "auto")?,
        channels: line.unless("channels", "auto")?,
        threads: line.unless("threads", "auto")?,
        aggregate: line.optional("aggregate")?.unwrap_or(1),
        ranks: line.required::<NonZeroU32>("ranks")?.get(),
        nodes: line.required("nodes")?,
        dtype: line.required("dtype")?,
        op: line.unless("op", "none")?,
        root: line.unless("root", "-1")?,
        placement: line.required("placement")?,
        launch: line.required("launch")?,
        buffers: line.optional("buffers")?.unwrap_or(Buffers::Plain),
        nccl_version: line.optional("nccl_version")?,
        bytes: line.required("bytes")?,
        count: line.required("count")?,
    })
}

fn read_used(line: &Line) -> Result<Used> {
    Ok(Used {
        algorithm: line.optional("algorithm_used")?,
        protocol: line.optional("protocol_used")?,
        channels: line.optional("channels_used")?,
        threads: line.optional("threads_used")?,
        transport: line.optional("transport")?,
    })
}

/// A file that has only the median gives 0 samples and NaN bounds, which no comparison can mistake for
/// a narrow interval.
fn read_timing(line: &Line) -> Result<Timing> {
    let median_us: f64 = line.required("time_us")?;
    if !median_us.is_finite() || median_us < 0.0 {
        return Err(line.fault("time_us", format!("{median_us} is not a time")));
    }
    let bound = |column| Ok(line.optional(column)?.unwrap_or(f64::NAN));
    Ok(Timing {
        samples: line.optional("samples")?.unwrap_or(0),
        median_us,
        low_us: bound("time_low_us")?,
        high_us: bound("time_high_us")?,
        min_us: bound("time_min_us")?,
        max_us: bound("time_max_us")?,
    })
}
