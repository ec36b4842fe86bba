//! Cuts the files of a run that was stopped back to the same whole cells, so that more can be appended.

#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use super::dialect::MAX_ROW_BYTES;
use super::events::Operations;
use super::table::MAX_FILE_BYTES;
use super::{CLOCKS_FILE, EVENTS_FILE, RESULTS_FILE, STEPS_FILE, results};
use crate::collective::size;
use crate::error::{Error, Result};

/// What is left of a run.
pub struct Mended {
    /// The cells before this one have their rows.
    pub cells: u32,
    /// The steps in `events.bin`.
    pub steps_kept: u64,
}

/// `group_ends` holds the number after the last cell of each group of rivals, in order. Rivals were sampled in turns,
/// so a group whose rows are not all there is measured again.
pub fn mend(dir: &Path, group_ends: &[u32]) -> Result<Mended> {
    let path = dir.join(RESULTS_FILE);
    let row_ends = row_ends(&path)?;
    let cells =
        group_ends.iter().copied().take_while(|&end| (end as usize) < row_ends.len()).last().unwrap_or(0);
    let (events_bytes, steps_kept) = events_before(&dir.join(EVENTS_FILE), cells)?;
    let mut lengths = vec![(row_ends[cells as usize], path), (events_bytes, dir.join(EVENTS_FILE))];
    for path in [STEPS_FILE, CLOCKS_FILE].map(|name| dir.join(name)).into_iter().filter(|path| path.exists())
    {
        lengths.push((lines_before(&path, cells)?, path));
    }
    // No file is cut until all have been accepted.
    lengths.iter().try_for_each(|(bytes, path)| cut(path, *bytes))?;
    Ok(Mended { cells, steps_kept })
}

/// Where the header and each whole row end. Only the last line may be damaged, as a crash leaves it.
fn row_ends(path: &Path) -> Result<Vec<u64>> {
    if path.metadata().is_ok_and(|file| file.len() > MAX_FILE_BYTES) {
        return Err(edited(path, &format!("it is larger than {}", size::format(MAX_FILE_BYTES))));
    }
    let text = std::fs::read(path).map_err(|cause| Error::invalid(path.display(), cause))?;
    let header = |(has_overlap, is_split)| {
        let mut header = Vec::new();
        results::write_header(&mut header, has_overlap, is_split).map(|()| header)
    };
    let headers = [(false, false), (true, false), (false, true), (true, true)].map(header);
    let header = headers.into_iter().flatten().find(|header| text.starts_with(header));
    let header = header.ok_or_else(|| edited(path, "its header is not the one that this release writes"))?;
    let whole_lines = text.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
    let mut reader = csv::Reader::from_reader(&text[..whole_lines]);
    let (mut ends, mut row) = (vec![header.len() as u64], csv::ByteRecord::new());
    loop {
        let cell = ends.len() - 1;
        match reader.read_byte_record(&mut row) {
            Ok(true) if row[0] == *cell.to_string().as_bytes() => ends.push(reader.position().byte()),
            Ok(false) => return Ok(ends),
            // A note may hold a line break, inside which the file can end.
            Err(_) if reader.position().byte() == whole_lines as u64 => return Ok(ends),
            _ => return Err(edited(path, &format!("its row {} is not cell {cell}", cell + 1))),
        }
    }
}

/// The length of the operations of the cells before `cells`, and their steps.
fn events_before(path: &Path, cells: u32) -> Result<(u64, u64)> {
    let mut operations = Operations::open(path)?;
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
