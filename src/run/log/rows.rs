//! Turns one test of a log into rows. What the log does not say stays empty.

use std::collections::HashSet;
use std::path::Path;

use super::identify;
use super::scan::Test;
use super::table::{Entry, Half, Header, algorithm_name};
use crate::collective::{Backend, Collective, Placement};
use crate::error::{Error, Result};
use crate::run::{Buffers, Cell, Engine, Launch, Row, Status, Timing, Used};
use crate::settings;

/// What all of a test's rows share.
struct Shared<'a> {
    test: &'a Test,
    header: &'a Header,
    collective: Collective,
    ranks: u32,
    nodes: u32,
    shared_gpu: bool,
    note: String,
}

pub fn of_test(path: &Path, test: &Test, warnings: &mut Vec<String>) -> Result<Vec<Row>> {
    let place = |line| format!("{}, line {line}", path.display());
    let refuse = |cause: String| Error::invalid(place(test.first_line), cause);
    let header = usable_header(test).map_err(refuse)?;
    let mut left_out = Vec::new();
    let mut entries = Vec::new();
    // A size that rounds down to nothing times no communication.
    for (line, fields) in test.rows.iter().filter(|(_, fields)| fields[0] != "0") {
        match header.entry(*line, fields) {
            Ok(entry) => entries.push(entry),
            Err(cause) => left_out.push((*line, cause)),
        }
    }
    if let ([], [(line, cause), ..]) = (&entries[..], &left_out[..]) {
        return Err(Error::invalid(place(*line), cause));
    }
    let shared = Shared::new(path, test, header, &entries).map_err(refuse)?;
    let mut rows = Vec::new();
    for entry in &entries {
        if let Err(cause) = shared.add_rows(entry, &mut rows) {
            left_out.push((entry.line, cause.to_owned()));
        }
    }
    if let Some((line, cause)) = left_out.iter().min() {
        let more =
            if left_out.len() > 1 { format!(", as are {} more", left_out.len() - 1) } else { String::new() };
        warnings.push(format!("{}: {cause}. It is left out{more}", place(*line)));
    }
    warnings.extend(ending(test, &rows).map(|cause| format!("{}: {cause}", place(test.first_line))));
    Ok(rows)
}

fn usable_header(test: &Test) -> Result<&Header, String> {
    match (&test.header, &test.failure) {
        (_, Some((_, message))) if test.rows.is_empty() => {
            Err(format!("it failed before its first row: {message}"))
        }
        (None, _) => Err("it has no table of results".into()),
        (Some(header), _) if header.has_enqueue_time => {
            Err("it ran with -C 1, so its times are those of enqueueing, and not of the operations".into())
        }
        _ if test.ranks.is_empty() => {
            Err("it lacks the `# Rank` lines above the table, which say how many ranks and nodes ran".into())
        }
        (Some(header), _) => Ok(header),
    }
}

/// What is amiss with the end of a test, unless its rows show it.
fn ending(test: &Test, rows: &[Row]) -> Option<String> {
    let shown = rows.iter().any(|row| row.status != Status::Ok);
    match (test.check_failed, &test.failure) {
        (Some(true), _) if !shown => {
            Some("this test's check failed, at a size that the log does not show".into())
        }
        (None, Some((_, message))) if !shown => Some(format!("this test ended early: {message}")),
        (None, None) => Some("this test has no footer, so it may have ended early".into()),
        _ => None,
    }
}

impl<'a> Shared<'a> {
    fn new(path: &Path, test: &'a Test, header: &'a Header, entries: &[Entry]) -> Result<Self, String> {
        let members = || test.ranks.iter().filter(|rank| rank.group == test.ranks[0].group);
        let ranks = members().count() as u32;
        let groups = test.ranks.iter().map(|rank| rank.group).collect::<HashSet<_>>().len();
        let gpus: HashSet<_> = test.ranks.iter().map(|rank| (&rank.host, rank.ordinal, &rank.bus)).collect();
        let on_gpu = test.engine.is_none_or(|(_, backend)| backend != Backend::Cpu);
        let mut notes = Vec::from_iter((groups > 1).then(|| format!("{groups} groups ran at once")));
        let steering = test.settings.iter().filter(|(name, _)| {
            ["_ALGO", "_PROTO", "_NCHANNELS", "_CTAS"].iter().any(|ending| name.ends_with(ending))
        });
        notes.extend(steering.map(|(name, value)| format!("{name}={value}")));
        Ok(Self {
            test,
            header,
            collective: identify::collective(path, test, entries, ranks)?,
            ranks,
            nodes: members().map(|rank| &rank.host).collect::<HashSet<_>>().len() as u32,
            shared_gpu: on_gpu && gpus.len() < test.ranks.len(),
            note: notes.join("; "),
        })
    }

    /// The error says why a part of the entry gave no row.
    fn add_rows(&self, entry: &Entry, rows: &mut Vec<Row>) -> Result<(), &'static str> {
        let fits = |half| identify::bandwidth_fits(self.collective, entry.bytes, half, self.ranks);
        if !entry.halves.iter().all(fits) {
            return Err("this row's size, time and bandwidth disagree");
        }
        let placements = [Placement::Out, Placement::In];
        let mut placements =
            placements.into_iter().skip(self.test.in_place_only.into()).take(self.header.halves);
        rows.extend(
            entry
                .halves
                .iter()
                .zip(&mut placements)
                .map(|(half, placement)| self.row(entry, half, placement)),
        );
        let is_last = self.test.rows.last().is_some_and(|(line, _)| *line == entry.line);
        match (placements.next(), &self.test.failure) {
            (None, _) => {}
            (Some(placement), Some((status, message))) if is_last => {
                rows.push(Row { status: *status, note: message.clone(), ..self.untimed(entry, placement) });
            }
            (Some(_), _) => return Err("the rest of this row is missing"),
        }
        Ok(())
    }

    fn row(&self, entry: &Entry, half: &Half, placement: Placement) -> Row {
        let mut row = self.untimed(entry, placement);
        let differs = half.check.is_some_and(|check| check != 0.0);
        match self.test.check_failed {
            _ if self.header.counts_wrong => row.wrong = half.check.map(|count| count as u64),
            // The old layouts print the largest difference, and only the footer says whether it was too large.
            Some(false) => row.wrong = half.check.map(|_| 0),
            Some(true) if differs => {
                row.status = Status::Wrong;
                row.note = "the test's check failed, and this row is among those with a difference".into();
            }
            _ => {}
        }
        if self.header.counts_wrong && differs {
            row.status = Status::Wrong;
        }
        row.timing = (row.status == Status::Ok).then(|| Timing::without_samples(half.time_us.value));
        row.used = entry.used.clone();
        row
    }

    fn untimed(&self, entry: &Entry, placement: Placement) -> Row {
        let (test, collective) = (self.test, self.collective);
        let setting = |name: &str| test.settings.get(name);
        let limit = |name| setting(name).and_then(|value| value.parse::<u32>().ok());
        let pinned = |least, most| limit(least).filter(|&least| Some(least) == limit(most));
        let (engine, backend) = test.engine.unwrap_or((Engine::Nccl, Backend::Cuda));
        let cell = Cell {
            number: 0,
            engine,
            backend,
            collective,
            algorithm: setting(settings::ALGO)
                .and_then(|name| algorithm_name(name))
                .unwrap_or_else(|| "auto".into()),
            protocol: setting(settings::PROTO).and_then(|name| name.parse().ok()),
            channels: pinned(settings::MIN_NCHANNELS, settings::MAX_NCHANNELS)
                .or(pinned(settings::MIN_CTAS, settings::MAX_CTAS)),
            threads: None,
            aggregate: test.aggregate.unwrap_or(1),
            ranks: self.ranks,
            nodes: self.nodes,
            dtype: entry.dtype,
            op: entry.op.filter(|_| collective.reduces()),
            root: entry.root.filter(|_| collective.has_root()),
            placement,
            launch: if test.graph { Launch::Graph } else { Launch::Eager },
            buffers: Buffers::Plain,
            nccl_version: library_version(test).filter(|_| engine == Engine::Nccl),
            split: Default::default(),
            group: 0,
            bytes: entry.bytes,
            count: entry.count,
        };
        Row {
            cell,
            venue: Default::default(),
            shared_gpu: self.shared_gpu,
            virtual_nodes: false,
            used: Used::default(),
            status: Status::Ok,
            note: self.note.clone(),
            timing: None,
            wrong: None,
            trace_id: None,
            overlap: None,
        }
    }
}

/// RCCL is named, so that its figures are never taken for NCCL's.
fn library_version(test: &Test) -> Option<String> {
    let is_amd = test.versions.contains_key("rccl_tests") || test.ranks[0].model.starts_with("AMD");
    match test.versions.get("rccl") {
        Some(version) => Some(format!("rccl-{version}")),
        None if is_amd => Some("rccl".into()),
        None => test.versions.get("nccl").cloned(),
    }
}
