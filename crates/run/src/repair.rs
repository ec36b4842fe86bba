//! Cuts the files of a run that was stopped back to the same whole cells, so that more can be appended.

#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;

use collbench_core::collective::size;
use collbench_core::table::MAX_ROW_BYTES;
use collbench_core::{Error, Result};
use collbench_files::save_with;

use super::events::EventFile;
use super::{CLOCKS_FILE, Cell, EVENTS_FILE, RESULTS_FILE, STEPS_FILE, results, write_failure};

/// The axes that every run of this format has. It may have begun without any other.
const FIRST_AXES: &str = "engine backend collective algorithm protocol channels threads aggregate ranks nodes dtype op root \
                          placement launch buffers nccl_version split group bytes";
/// The further columns of `results.csv` that it may have begun without.
const LATER_COLUMNS: [&str; 5] = ["nccl_nodes", "tuner", "env_unread", "fifo_bytes", "spare_cores"];

/// What is left of a run.
pub struct Repaired {
    /// The cells before this one have their rows.
    pub cells: u32,
    /// The steps in `events.bin`.
    pub steps_kept: u64,
}

/// `group_ends` gives the number after the last cell of each group of candidates, in order. Candidates were sampled in turns,
/// so a group whose rows are not all there is measured again.
pub fn repair(
    dir: &Path,
    max_results_bytes: u64,
    group_ends: impl IntoIterator<Item = u32>,
) -> Result<Repaired> {
    let path = dir.join(RESULTS_FILE);
    if path.metadata().is_ok_and(|file| file.len() > max_results_bytes) {
        return Err(edited(&path, &format!("it is larger than {}", size::format(max_results_bytes))));
    }
    let (cells, results_bytes) = whole_groups(&path, &read(&path)?, group_ends.into_iter())?;
    let (events_bytes, steps_kept) = events_before(&dir.join(EVENTS_FILE), cells)?;
    let mut lengths = vec![(results_bytes, path), (events_bytes, dir.join(EVENTS_FILE))];
    for path in [STEPS_FILE, CLOCKS_FILE].map(|name| dir.join(name)).into_iter().filter(|path| path.exists())
    {
        lengths.push((lines_before(&path, cells)?, path));
    }
    // No file is cut until all have been accepted.
    lengths.iter().try_for_each(|(bytes, path)| cut(path, *bytes))?;
    Ok(Repaired { cells, steps_kept })
}

/// How many rows the whole groups have, and where the last ends. Only the last line may be damaged, as a crash
/// leaves it.
fn whole_groups(path: &Path, text: &[u8], group_ends: impl Iterator<Item = u32>) -> Result<(u32, u64)> {
    let whole_lines = &text[..text.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1)];
    let mut reader = csv::Reader::from_reader(whole_lines);
    let (mut whole, mut group_ends) = ((0, header(path, text)?.0), group_ends.peekable());
    let mut row = csv::ByteRecord::new();
    for cell in 0.. {
        match reader.read_byte_record(&mut row) {
            Ok(true) if row[0] == *cell.to_string().as_bytes() => {}
            Ok(false) => break,
            // A note may hold a line break, inside which the file can end.
            Err(_) if reader.position().byte() == whole_lines.len() as u64 => break,
            _ => return Err(edited(path, &format!("its row {} is not cell {cell}", cell + 1))),
        }
        if let Some(cells) = group_ends.next_if_eq(&(cell + 1)) {
            whole = (cells, reader.position().byte());
        }
    }
    Ok(whole)
}

/// The length of a file's header, and the one that this release would write in its place.
fn header(path: &Path, text: &[u8]) -> Result<(u64, String)> {
    let line = text[..text.len().min(MAX_ROW_BYTES)]
        .split_inclusive(|&byte| byte == b'\n')
        .next()
        .unwrap_or_default();
    let first_columns = |header: &[u8]| {
        let header = String::from_utf8_lossy(header);
        let later_axes =
            Cell::AXES.into_iter().filter(|axis| !FIRST_AXES.split(' ').any(|first| first == *axis));
        let later = Vec::from_iter(later_axes.chain(LATER_COLUMNS));
        Vec::from_iter(header.split([',', '\n']).filter(|name| !later.contains(name))).join(",")
    };
    let own = |(has_overlap, is_split)| {
        let mut own = Vec::new();
        results::write_header(&mut own, has_overlap, is_split).ok()?;
        (first_columns(&own) == first_columns(line)).then(|| String::from_utf8_lossy(&own).into())
    };
    let own = [(false, false), (true, false), (false, true), (true, true)].into_iter().find_map(own);
    Ok((line.len() as u64, own.ok_or_else(|| edited(path, "its header is not one that collbench writes"))?))
}

/// Gives a repaired `results.csv` the columns that have been added since its run began, and says whether it lacked any.
pub fn add_result_columns(path: &Path) -> Result<bool> {
    add_columns(path, &header(path, &read(path)?)?.1)
}

/// The same for any table, whose header is now `own`.
pub fn add_columns(path: &Path, own: &str) -> Result<bool> {
    let text = read(path)?;
    let mut reader = csv::Reader::from_reader(&text[..]);
    let old = reader.headers().map_err(|cause| Error::invalid(path.display(), cause))?;
    let places = Vec::from_iter(own.trim_end().split(',').map(|name| old.iter().position(|old| old == name)));
    if places.iter().copied().eq((0..old.len()).map(Some)) {
        return Ok(false);
    }
    let copy = |out: &mut dyn Write| {
        out.write_all(own.as_bytes())?;
        let mut writer = csv::Writer::from_writer(out);
        for row in reader.byte_records() {
            let row = row?;
            writer.write_record(places.iter().map(|place| place.map_or(&[][..], |at| &row[at])))?;
        }
        writer.flush()
    };
    save_with(path, copy).map(|()| true).map_err(|cause| write_failure(path, cause))
}

/// As bytes, since a crash may have cut a character.
fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|cause| Error::invalid(path.display(), cause))
}

/// The length of the operations of the cells before `cells`, and their steps.
fn events_before(path: &Path, cells: u32) -> Result<(u64, u64)> {
    let mut operations = EventFile::open(path)?;
    let (mut bytes, mut steps) = (operations.offset(), 0);
    while let Some(operation) =
        operations.next().and_then(Result::ok).filter(|operation| operation.cell < cells)
    {
        (bytes, steps) = (operations.offset(), steps + operation.trace.steps());
    }
    Ok((bytes, steps))
}

/// The length of a table's header, and of its whole lines that start with a cell before `cells`.
fn lines_before(path: &Path, cells: u32) -> Result<u64> {
    let unreadable = |cause| Error::invalid(path.display(), cause);
    let mut reader = BufReader::new(File::open(path).map_err(unreadable)?);
    let (mut line, mut bytes, mut has_ended) = (Vec::new(), 0, false);
    for number in 1u64.. {
        line.clear();
        reader.by_ref().take(MAX_ROW_BYTES as u64).read_until(b'\n', &mut line).map_err(unreadable)?;
        // A crash leaves half a line, and a power cut may leave zeros.
        if !line.ends_with(b"\n") || line.windows(2).any(|pair| pair == [0, 0]) {
            break;
        }
        match String::from_utf8_lossy(&line).split(',').next().and_then(|cell| cell.parse::<u32>().ok()) {
            _ if number == 1 => bytes += line.len() as u64,
            None => return Err(edited(path, &format!("its line {number} starts with no cell"))),
            Some(cell) if cell >= cells => has_ended = true,
            Some(_) if has_ended => return Err(edited(path, &format!("its line {number} is out of order"))),
            Some(_) => bytes += line.len() as u64,
        }
    }
    Ok(bytes)
}

fn edited(path: &Path, sign: &str) -> Error {
    Error::invalid(path.display(), format!("{sign}, so it has been edited, and cannot be resumed"))
}

fn cut(path: &Path, bytes: u64) -> Result<()> {
    let cut = File::options().write(true).open(path).and_then(|file| file.set_len(bytes));
    cut.map_err(|cause| Error::invalid(path.display(), cause))
}
