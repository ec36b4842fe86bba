//! Turns one test of a log into rows. What the log does not say stays empty.

use std::path::Path;

use collbench_core::collective::{Backend, Collective, DataType, Placement, ReduceOp, size};
use collbench_core::{Error, Result, settings};

use super::columns::{HalfRow, LogColumns, TableRow, algorithm_name};
use super::identify;
use super::scan::LoggedTest;
use super::shape::{self, Shape};
use super::{AbsentSizes, Contents};
use crate::{Cell, Engine, Launch, Location, Row, Status, Timing, Used};

/// A size is rounded down by less than this for each rank.
const ALIGNMENT_BYTES: u64 = 16;

/// Holds what all of a test's rows share.
struct RowBuilder<'a> {
    test: &'a LoggedTest,
    collective: Collective,
    shape: Shape,
    has_stars: bool,
    note: String,
}

/// Adds a test's rows to `log`, and what they lack. The error says why its table cannot be read at all.
pub fn add_test(path: &Path, test: &LoggedTest, log: &mut Contents) -> Result<()> {
    let place = |line| format!("{}, line {line}", path.display());
    let refuse = |cause: String| Error::invalid(place(test.first_line), cause);
    let mut left_out =
        Vec::from_iter(test.stray_rows.iter().map(|&line| (line, "this row is under no header".into())));
    let mut entries = Vec::new();
    // A size that rounds down to nothing times no communication.
    for (line, fields) in test.rows.iter().filter(|(_, fields)| fields[0] != "0") {
        match usable_header(test).map_err(refuse)?.entry(*line, fields) {
            Ok(entry) => entries.push(entry),
            Err(cause) => left_out.push((*line, cause)),
        }
    }
    let about_test = |text: &str| format!("{}: {} {text}", place(test.first_line), name(test));
    let has_figures = entries.iter().any(|entry| !entry.halves.is_empty());
    let (rows, ending) = match (&test.header, &left_out[..]) {
        (Some(header), _) if has_figures => {
            let (shape, collective) = Shape::with_collective(path, test, &entries).map_err(refuse)?;
            log.warnings.extend(shape.doubt.as_deref().map(about_test));
            RowBuilder::new(test, shape, collective, &entries).rows(header, &entries, &mut left_out)
        }
        (_, [(line, cause), ..]) if test.check_failed.is_some() => {
            return Err(Error::invalid(place(*line), cause));
        }
        _ => without_results(path, test, &entries),
    };
    if let Some((line, cause)) = left_out.iter().min() {
        let more =
            if left_out.len() > 1 { format!(", as are {} more", left_out.len() - 1) } else { String::new() };
        log.missing.push(format!("{}: {cause}. It is left out{more}", place(*line)));
    }
    if let Some(Row { cell, .. }) = rows.first() {
        if ending.is_none() && left_out.is_empty() {
            log.missing.extend(gaps(test, &entries, cell.ranks).map(|text| about_test(&text)));
        }
        let absent = late_start(test, cell).map(|it| AbsentSizes { message: about_test(&it.message), ..it });
        log.absent_sizes.extend(absent);
    }
    match ending {
        Some(text) => log.missing.push(about_test(&text)),
        None if test.check_failed.is_none() => {
            let message = about_test("has no footer, so it may have ended early");
            match entries.last().filter(|_| test.sizes.is_none()) {
                Some(last) => log
                    .absent_sizes
                    .push(AbsentSizes { bytes: last.bytes.saturating_add(1)..u64::MAX, message }),
                None => log.warnings.push(message),
            }
        }
        None => {}
    }
    log.rows.extend(rows);
    Ok(())
}

/// The sizes that a test announced and passed over, as when lines of its output were lost.
fn gaps(test: &LoggedTest, entries: &[TableRow], ranks: u32) -> Option<String> {
    let (sizes, slack) = (test.sizes?, ALIGNMENT_BYTES * u64::from(ranks));
    // With several types or operations, the table goes through its sizes once for each.
    let passes = entries.chunk_by(|a, b| (a.dtype, a.op, a.root) == (b.dtype, b.op, b.root));
    let gaps = passes.flat_map(|pass| sizes.gaps(&pass.iter().map(|entry| entry.bytes).collect(), slack));
    Some(format!("announced a size of {}, and has no row for it", size::format(gaps.min()?)))
}

/// The sizes that a test announced before its first row. `cell` is one of the test's.
fn late_start(test: &LoggedTest, cell: &Cell) -> Option<AbsentSizes> {
    let (min_bytes, first_bytes) = (test.sizes?.min_bytes, test.rows.first()?.1[0].parse::<u64>().ok()?);
    // Where each rank has a block, smaller sizes round down to nothing.
    let has_blocks = cell.collective.most_blocks(cell.ranks) > 1;
    let least_bytes = if has_blocks { ALIGNMENT_BYTES * u64::from(cell.ranks) } else { 0 };
    (first_bytes > min_bytes.max(least_bytes)).then(|| {
        let [announced, first] = [min_bytes, first_bytes].map(size::format);
        let message = format!(
            "announced sizes from {announced}, and its rows start at {first}. The smaller ones are not judged"
        );
        AbsentSizes { bytes: min_bytes..first_bytes, message }
    })
}

fn usable_header(test: &LoggedTest) -> Result<&LogColumns, String> {
    match &test.header {
        None => Err("its table has no header".into()),
        Some(header) if header.has_enqueue_time => {
            Err("it ran with -C 1, so its times are those of enqueueing, and not of the operations".into())
        }
        Some(header) => Ok(header),
    }
}

/// Such as `all_reduce_perf on gpu01, gpu02`.
fn name(test: &LoggedTest) -> String {
    let program = test.program.as_deref().unwrap_or("the test");
    match &shape::hosts(test)[..] {
        [] => program.into(),
        [first, _, _, _, .., last] => format!("{program} on {first} to {last}"),
        hosts => format!("{program} on {}", hosts.join(", ")),
    }
}

/// Why a test stopped before its end.
fn stop(test: &LoggedTest) -> (Status, String) {
    test.failure.clone().unwrap_or_else(|| (Status::Failed, "its output ends, with no error message".into()))
}

/// The one row of a test that timed nothing, if its collective and ranks are known, and what became of the test.
fn without_results(path: &Path, test: &LoggedTest, entries: &[TableRow]) -> (Vec<Row>, Option<String>) {
    let row = identify::by_name(path, test).zip(Shape::listed(test)).map(|(collective, shape)| {
        // No row shows the type, the operation or the root, so they are nccl-tests' defaults.
        let assumed = TableRow {
            line: test.first_line,
            bytes: 0,
            count: 0,
            dtype: DataType::F32,
            op: Some(ReduceOp::Sum),
            root: Some(0),
            halves: Vec::new(),
            used: Used::default(),
        };
        let first_bytes =
            entries.first().map(|entry| entry.bytes).or(test.sizes.map(|sizes| sizes.min_bytes));
        let builder = RowBuilder::new(test, shape, collective, entries);
        builder.stopped(entries.first().unwrap_or(&assumed), first_bytes.unwrap_or(0), builder.placement(0))
    });
    (Vec::from_iter(row), Some(format!("failed before its first result: {}", stop(test).1)))
}

impl<'a> RowBuilder<'a> {
    fn new(test: &'a LoggedTest, shape: Shape, collective: Collective, entries: &[TableRow]) -> Self {
        let mut notes =
            Vec::from_iter((shape.groups > 1).then(|| format!("{} groups ran at once", shape.groups)));
        let overrides = test.settings.iter().filter(|(name, _)| {
            ["_ALGO", "_PROTO", "_NCHANNELS", "_CTAS"].iter().any(|ending| name.ends_with(ending))
        });
        notes.extend(overrides.map(|(name, value)| format!("{name}={value}")));
        Self {
            test,
            collective,
            shape,
            has_stars: entries.iter().flat_map(|entry| &entry.halves).any(|half| half.is_starred),
            note: notes.join("; "),
        }
    }

    /// The table's rows, and what went wrong at its end. `left_out` gets the line and the cause of what gave no row.
    fn rows(
        &self,
        header: &LogColumns,
        entries: &[TableRow],
        left_out: &mut Vec<(usize, String)>,
    ) -> (Vec<Row>, Option<String>) {
        let (test, mut rows) = (self.test, Vec::new());
        let has_stopped = test.check_failed.is_none();
        let last_line = test.rows.last().map(|(line, _)| *line);
        for entry in entries {
            let fits = |half| identify::bandwidth_fits(self.collective, entry.bytes, half, self.shape.ranks);
            if !entry.halves.iter().all(fits) {
                left_out.push((entry.line, "this row's size, time and bandwidth disagree".into()));
                continue;
            }
            let halves = entry.halves.iter().enumerate();
            rows.extend(halves.map(|(index, half)| self.row(header, entry, half, self.placement(index))));
            if entry.halves.len() < header.halves && !(has_stopped && Some(entry.line) == last_line) {
                left_out.push((entry.line, "the rest of this row is missing".into()));
            }
        }
        let ending = match entries.last().filter(|_| has_stopped) {
            Some(last) => self.add_stop(header, last, &mut rows),
            None => (test.check_failed == Some(true) && rows.iter().all(|row| row.status == Status::Ok))
                .then(|| {
                    "failed its check: its footer says FAILED, for a size that the log does not show".into()
                }),
        };
        (rows, ending)
    }

    /// For a test with no footer, adds the row at which it stopped. `None` if nothing shows that it ended early.
    fn add_stop(&self, header: &LogColumns, last: &TableRow, rows: &mut Vec<Row>) -> Option<String> {
        let (test, (_, cause)) = (self.test, stop(self.test));
        let after = |bytes| test.sizes.and_then(|sizes| sizes.after(bytes));
        let row = match after(last.bytes) {
            _ if last.halves.len() < header.halves => {
                self.stopped(last, last.bytes, self.placement(last.halves.len()))
            }
            Some(bytes) => self.stopped(last, bytes, self.placement(0)),
            None => return test.failure.is_some().then(|| format!("failed after its last row: {cause}")),
        };
        let rest = after(row.cell.bytes).zip(test.sizes).map_or(String::new(), |(next, sizes)| {
            format!(
                ", and the sizes from {} to {} never ran",
                size::format(next),
                size::format(sizes.max_bytes)
            )
        });
        let text = format!("failed at {}{rest}: {cause}", size::format(row.cell.bytes));
        rows.push(row);
        Some(text)
    }

    /// That of a half of the table.
    fn placement(&self, half: usize) -> Placement {
        if half == 0 && !self.test.in_place_only { Placement::Out } else { Placement::In }
    }

    /// The row at which the test stopped. It is like `entry`, but for its size.
    fn stopped(&self, entry: &TableRow, bytes: u64, placement: Placement) -> Row {
        let (row, (status, note)) = (self.untimed(entry, placement), stop(self.test));
        let count = bytes / entry.dtype.bytes() / self.collective.most_blocks(self.shape.ranks);
        Row { cell: Cell { bytes, count, ..row.cell }, status, note, ..row }
    }

    fn row(&self, header: &LogColumns, entry: &TableRow, half: &HalfRow, placement: Placement) -> Row {
        let mut row = self.untimed(entry, placement);
        let differs = half.check.is_some_and(|check| check != 0.0);
        match self.test.check_failed {
            _ if header.counts_wrong => row.wrong = half.check.map(|count| count as u64),
            // The old layouts print the largest difference. Only a star or the footer says that it was too large.
            _ if half.is_starred => {
                row.status = Status::Wrong;
                row.note = "the test marks this row's difference as too large".into();
            }
            Some(true) if !self.has_stars && differs => {
                row.status = Status::Wrong;
                row.note = "the test's check failed, and this row is among those with a difference".into();
            }
            failed if self.has_stars || failed == Some(false) => row.wrong = half.check.map(|_| 0),
            _ => {}
        }
        if header.counts_wrong && differs {
            row.status = Status::Wrong;
        }
        row.timing = (row.status == Status::Ok).then(|| Timing::without_samples(half.time_us.value));
        row.used =
            Used { nccl_nodes: self.test.nccl_nodes.get(&self.shape.ranks).copied(), ..entry.used.clone() };
        row
    }

    fn untimed(&self, entry: &TableRow, placement: Placement) -> Row {
        let (test, collective) = (self.test, self.collective);
        let setting = |name: &str| test.settings.get(name);
        let limit = |name| setting(name).and_then(|value| value.parse::<u32>().ok());
        let pinned = |least, most| limit(least).filter(|&least| Some(least) == limit(most));
        let (engine, backend) = test.engine.unwrap_or((Engine::Nccl, Backend::Cuda));
        let cell = Cell {
            engine,
            backend,
            collective,
            algorithm: setting(settings::ALGO).and_then(|name| algorithm_name(name)).unwrap_or_default(),
            protocol: setting(settings::PROTO).and_then(|name| name.parse().ok()),
            channels: pinned(settings::MIN_NCHANNELS, settings::MAX_NCHANNELS)
                .or(pinned(settings::MIN_CTAS, settings::MAX_CTAS)),
            aggregate: test.aggregate.unwrap_or(1),
            ranks: self.shape.ranks,
            nodes: self.shape.nodes,
            dtype: entry.dtype,
            op: entry.op.filter(|_| collective.reduces()),
            root: entry.root.filter(|_| collective.has_root()),
            placement,
            launch: if test.graph { Launch::Graph } else { Launch::Eager },
            nccl_version: library_version(test).filter(|_| engine == Engine::Nccl),
            bytes: entry.bytes,
            count: entry.count,
            ..Cell::default()
        };
        Row {
            cell,
            location: Location { nodes: self.shape.hosts.clone(), ..Location::default() },
            shared_gpu: self.shape.shared_gpu,
            virtual_nodes: false,
            used: Used::default(),
            status: Status::Ok,
            note: self.note.clone(),
            timing: None,
            spare_cores: None,
            wrong: None,
            trace_id: None,
            overlap: None,
        }
    }
}

/// RCCL is named, so that its figures are never taken for NCCL's.
fn library_version(test: &LoggedTest) -> Option<String> {
    let is_amd = test.is_rccl
        || test.versions.contains_key("rccl_tests")
        || test.ranks.first().is_some_and(|rank| rank.model.starts_with("AMD"));
    match test.versions.get("rccl") {
        Some(version) => Some(format!("rccl-{version}")),
        None if is_amd => Some("rccl".into()),
        None => test.versions.get("nccl").cloned(),
    }
}
