//! `results.csv`: the spelling of a row's columns, in both directions.

use std::fmt::Display;
use std::num::NonZeroU32;
use std::path::Path;

use collbench_core::Result;
use collbench_core::collective::names::nearest;
use collbench_core::table::{self, Record};

use super::axes::IfMissing;
use super::overlap::{self, Overlap};
use super::timing::decimal;
use super::{Axis, Cell, Location, Row, Status, Timing, Used};

/// The columns between the axes and the end of the line.
const OUTCOME_COLUMNS: [&str; 25] = [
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
    "nccl_nodes",
    "tuner",
    "env_unread",
    "fifo_bytes",
    "spare_cores",
];

/// The last columns of a sweep with `--split`.
const LOCATION_COLUMNS: [&str; 4] = ["round", "rail", "hosts", "lost_hosts"];

pub fn write_header(out: &mut Vec<u8>, has_overlap: bool, is_split: bool) -> Result<()> {
    let overlap = overlap::COLUMNS.into_iter().filter(|_| has_overlap);
    let optional = overlap.chain(LOCATION_COLUMNS.into_iter().filter(|_| is_split));
    table::write_line(out, ["cell"].into_iter().chain(Cell::AXES).chain(OUTCOME_COLUMNS).chain(optional))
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
        note(&row.note),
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
        spell(used.nccl_nodes, ""),
        note(used.tuner.as_deref().unwrap_or_default()),
        used.unread.join(" "),
        spell(used.fifo_bytes, ""),
        decimal(row.spare_cores),
    ];
    let fields = [row.cell.number.to_string()].into_iter().chain(row.cell.axes()).chain(outcome);
    let Location { round, rail, nodes, lost } = &row.location;
    let location = (!nodes.is_empty())
        .then(|| [spell(*round, ""), spell(*rail, ""), note(&nodes.join(" ")), note(&lost.join(" "))]);
    table::write_line(
        out,
        fields.chain(row.overlap.iter().flat_map(Overlap::fields)).chain(location.into_iter().flatten()),
    )
}

/// A row stays on one line, for `grep` and `tail`. A note may start with a file's name, which stays text.
pub fn note(text: &str) -> String {
    let quote = if is_formula(text) { "'" } else { "" };
    format!("{quote}{}", text.replace(['\r', '\n'], " "))
}

/// Whether a spreadsheet would evaluate the text.
fn is_formula(text: &str) -> bool {
    text.trim_start().starts_with(['=', '+', '-', '@'])
}

fn spell(value: Option<impl Display>, absent: &str) -> String {
    value.map_or_else(|| absent.to_owned(), |value| value.to_string())
}

/// The columns that every table of results needs.
pub const KEY_COLUMNS: [&str; 4] = ["collective", "ranks", "bytes", "time_us"];

/// Reads the text of a `results.csv`, and says in `warnings` what it had to assume.
pub fn read(path: &Path, text: &str, warnings: &mut Vec<String>) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    table::read(path, text, &KEY_COLUMNS, |record| {
        if rows.is_empty() {
            warnings.extend(unknown_columns(record).map(|names| format!("{}: {names}", path.display())));
            let doubtful = Axis::ALL.into_iter().filter(|axis| axis.if_missing() == IfMissing::Warn);
            let doubtful = doubtful.map(|axis| (axis.name(), axis.usual())).chain([("status", "ok")]);
            let missing = doubtful.filter(|(column, _)| !record.has_column(column));
            let assumed =
                Vec::from_iter(missing.map(|(column, value)| format!("{column} is {value}"))).join(", ");
            if !assumed.is_empty() {
                warnings
                    .push(format!("{}: it lacks columns, so it is assumed that {assumed}", path.display()));
            }
        }
        rows.push(read_row(record, rows.len() as u32)?);
        Ok(())
    })?;
    Ok(rows)
}

/// A misspelt axis would make rows that differ in it pass for repeats.
fn unknown_columns(record: &Record) -> Option<String> {
    let known = || {
        ["cell"]
            .into_iter()
            .chain(Cell::AXES)
            .chain(OUTCOME_COLUMNS)
            .chain(overlap::COLUMNS)
            .chain(LOCATION_COLUMNS)
    };
    let describe = |name: &str| match nearest(name, known().filter(|column| !record.has_column(column))) {
        Some(meant) => format!("`{name}` (did you mean `{meant}`?)"),
        None => format!("`{name}`"),
    };
    let unknown =
        Vec::from_iter(record.column_names().filter(|&name| known().all(|it| it != name)).map(describe));
    (!unknown.is_empty()).then(|| format!("unknown columns are ignored: {}", unknown.join(", ")))
}

fn read_row(record: &Record, position: u32) -> Result<Row> {
    let wrong: Option<u64> = record.optional("wrong")?;
    let status = if record.has_column("status") { record.required("status")? } else { Status::Ok };
    let status = match status {
        Status::Ok if wrong.is_some_and(|wrong| wrong > 0) => Status::Wrong,
        status => status,
    };
    let trace_id = record.optional::<String>("trace_id")?.map(|text| u128::from_str_radix(&text, 16));
    Ok(Row {
        cell: read_cell(record, position)?,
        location: read_location(record)?,
        shared_gpu: read_flag(record, "shared_gpu")?,
        virtual_nodes: read_flag(record, "virtual_nodes")?,
        used: read_used(record)?,
        status,
        note: read_note(record, "note")?,
        timing: (status == Status::Ok).then(|| Timing::read(record, "samples", "time")).transpose()?,
        spare_cores: record.optional("spare_cores")?,
        overlap: Overlap::read(record, status == Status::Ok)?,
        wrong,
        trace_id: trace_id.transpose().map_err(|cause| record.fault("trace_id", cause))?,
    })
}

fn read_note(record: &Record, column: &str) -> Result<String> {
    let note: String = record.optional(column)?.unwrap_or_default();
    Ok(note.strip_prefix('\'').filter(|rest| is_formula(rest)).map_or(note.clone(), str::to_owned))
}

fn read_location(record: &Record) -> Result<Location> {
    let names =
        |column| read_note(record, column).map(|text| text.split_whitespace().map(String::from).collect());
    let (round, rail) = (record.optional("round")?, record.optional("rail")?);
    Ok(Location { round, rail, nodes: names("hosts")?, lost: names("lost_hosts")? })
}

fn read_flag(record: &Record, column: &str) -> Result<bool> {
    match record.optional::<String>(column)?.unwrap_or_default().to_lowercase().as_str() {
        "1" | "true" => Ok(true),
        "" | "0" | "false" => Ok(false),
        other => Err(record.fault(column, format!("`{other}` is neither 0 nor 1"))),
    }
}

fn read_cell(record: &Record, position: u32) -> Result<Cell> {
    let cell = Cell::read_axes(record)?;
    let blocks = cell.collective.most_blocks(record.required::<NonZeroU32>("ranks")?.get());
    Ok(Cell {
        number: record.optional("cell")?.unwrap_or(position),
        count: record.optional("count")?.unwrap_or(cell.bytes / cell.dtype.bytes() / blocks),
        ..cell
    })
}

fn read_used(record: &Record) -> Result<Used> {
    Ok(Used {
        algorithm: record.optional("algorithm_used")?,
        protocol: record.optional("protocol_used")?,
        channels: record.optional("channels_used")?,
        threads: record.optional("threads_used")?,
        fifo_bytes: record.optional("fifo_bytes")?,
        transport: record.optional("transport")?,
        nccl_nodes: record.optional("nccl_nodes")?.map(NonZeroU32::get),
        tuner: Some(read_note(record, "tuner")?).filter(|name| !name.is_empty()),
        unread: read_note(record, "env_unread")?.split_whitespace().map(String::from).collect(),
    })
}
