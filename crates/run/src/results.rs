//! `results.csv`: the spelling of a row's columns, in both directions.

use std::fmt::Display;
use std::num::NonZeroU32;
use std::path::Path;

use collbench_core::Result;
use collbench_core::collective::names::nearest;

use super::axes::IfMissing;
use super::overlap::{self, Overlap};
use super::table::{self, Line};
use super::{Axis, Cell, Location, Row, Status, Timing, Used};

/// The columns between the axes and the end of the line.
const OUTCOME_COLUMNS: [&str; 22] = [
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
fn note(text: &str) -> String {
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

/// Seven significant digits without an exponent, so that neither 8 bytes nor 8 GiB loses precision.
pub(super) fn decimal(value: Option<f64>) -> String {
    let finite = value.filter(|value| value.is_finite());
    spell(finite.and_then(|value| format!("{value:.6e}").parse::<f64>().ok()), "")
}

/// The columns that every table of results needs.
pub const KEY_COLUMNS: [&str; 4] = ["collective", "ranks", "bytes", "time_us"];

/// Reads the text of a `results.csv`, and says in `warnings` what it had to assume.
pub fn read(path: &Path, text: &str, warnings: &mut Vec<String>) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    table::read_saved(path, text, &KEY_COLUMNS, |line| {
        if rows.is_empty() {
            warnings.extend(unknown_columns(line).map(|names| format!("{}: {names}", path.display())));
            let doubtful = Axis::ALL.into_iter().filter(|axis| axis.if_missing() == IfMissing::Warn);
            let doubtful = doubtful.map(|axis| (axis.name(), axis.usual())).chain([("status", "ok")]);
            let missing = doubtful.filter(|(column, _)| !line.has_column(column));
            let assumed =
                Vec::from_iter(missing.map(|(column, value)| format!("{column} is {value}"))).join(", ");
            if !assumed.is_empty() {
                warnings
                    .push(format!("{}: it lacks columns, so it is assumed that {assumed}", path.display()));
            }
        }
        rows.push(read_row(line, rows.len() as u32)?);
        Ok(())
    })?;
    Ok(rows)
}

/// A misspelt axis would make rows that differ in it pass for repeats.
fn unknown_columns(line: &Line) -> Option<String> {
    let known = || {
        ["cell"]
            .into_iter()
            .chain(Cell::AXES)
            .chain(OUTCOME_COLUMNS)
            .chain(overlap::COLUMNS)
            .chain(LOCATION_COLUMNS)
    };
    let describe = |name: &str| match nearest(name, known().filter(|column| !line.has_column(column))) {
        Some(meant) => format!("`{name}` (did you mean `{meant}`?)"),
        None => format!("`{name}`"),
    };
    let unknown =
        Vec::from_iter(line.column_names().filter(|&name| known().all(|it| it != name)).map(describe));
    (!unknown.is_empty()).then(|| format!("unknown columns are ignored: {}", unknown.join(", ")))
}

/// Hands each row of a file that collbench wrote to `visit`, holding one at a time.
pub fn for_each_row(path: &Path, mut visit: impl FnMut(Row) -> Result<()>) -> Result<()> {
    table::read(path, |line| visit(read_row(line, line.required("cell")?)?))
}

fn read_row(line: &Line, position: u32) -> Result<Row> {
    let wrong: Option<u64> = line.optional("wrong")?;
    let status = if line.has_column("status") { line.required("status")? } else { Status::Ok };
    let status = match status {
        Status::Ok if wrong.is_some_and(|wrong| wrong > 0) => Status::Wrong,
        status => status,
    };
    let trace_id = line.optional::<String>("trace_id")?.map(|text| u128::from_str_radix(&text, 16));
    Ok(Row {
        cell: read_cell(line, position)?,
        location: read_location(line)?,
        shared_gpu: read_flag(line, "shared_gpu")?,
        virtual_nodes: read_flag(line, "virtual_nodes")?,
        used: read_used(line)?,
        status,
        note: read_note(line, "note")?,
        timing: (status == Status::Ok).then(|| read_timing(line, "samples", "time")).transpose()?,
        overlap: Overlap::read(line, status == Status::Ok)?,
        wrong,
        trace_id: trace_id.transpose().map_err(|cause| line.fault("trace_id", cause))?,
    })
}

fn read_note(line: &Line, column: &str) -> Result<String> {
    let note: String = line.optional(column)?.unwrap_or_default();
    Ok(note.strip_prefix('\'').filter(|rest| is_formula(rest)).map_or(note.clone(), str::to_owned))
}

fn read_location(line: &Line) -> Result<Location> {
    let names =
        |column| read_note(line, column).map(|text| text.split_whitespace().map(String::from).collect());
    let (round, rail) = (line.optional("round")?, line.optional("rail")?);
    Ok(Location { round, rail, nodes: names("hosts")?, lost: names("lost_hosts")? })
}

fn read_flag(line: &Line, column: &str) -> Result<bool> {
    match line.optional::<String>(column)?.unwrap_or_default().to_lowercase().as_str() {
        "1" | "true" => Ok(true),
        "" | "0" | "false" => Ok(false),
        other => Err(line.fault(column, format!("`{other}` is neither 0 nor 1"))),
    }
}

fn read_cell(line: &Line, position: u32) -> Result<Cell> {
    let cell = Cell::read_axes(line)?;
    let blocks = cell.collective.most_blocks(line.required::<NonZeroU32>("ranks")?.get());
    Ok(Cell {
        number: line.optional("cell")?.unwrap_or(position),
        count: line.optional("count")?.unwrap_or(cell.bytes / cell.dtype.bytes() / blocks),
        ..cell
    })
}

fn read_used(line: &Line) -> Result<Used> {
    Ok(Used {
        algorithm: line.optional("algorithm_used")?,
        protocol: line.optional("protocol_used")?,
        channels: line.optional("channels_used")?,
        threads: line.optional("threads_used")?,
        transport: line.optional("transport")?,
        nccl_nodes: line.optional("nccl_nodes")?.map(NonZeroU32::get),
        tuner: Some(read_note(line, "tuner")?).filter(|name| !name.is_empty()),
    })
}

/// Reads the columns whose names start with `name`. What the file lacks is as in `Timing::without_samples`.
pub(super) fn read_timing(line: &Line, samples: &str, name: &str) -> Result<Timing> {
    let column = |part| [name, part, "_us"].concat();
    let median_us: f64 = line.required(&column(""))?;
    if !median_us.is_finite() || median_us < 0.0 {
        return Err(line.fault(&column(""), format!("{median_us} is not a time")));
    }
    let bound = |part| Ok(line.optional(&column(part))?.unwrap_or(f64::NAN));
    let timing = Timing {
        samples: line.optional(samples)?.unwrap_or(0),
        median_us,
        low_us: bound("_low")?,
        high_us: bound("_high")?,
        min_us: bound("_min")?,
        max_us: bound("_max")?,
    };
    // Half an interval, or one that an edited time has left, says nothing.
    let (low_us, high_us) = timing.interval_us().unwrap_or((f64::NAN, f64::NAN));
    Ok(Timing { low_us, high_us, ..timing })
}
