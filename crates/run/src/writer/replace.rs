//! Puts new rows in the places of old ones, when a resumed sweep measures cells again. All other rows stay as they are.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::time::Instant;

use collbench_core::{Error, Result};
use collbench_files::save_with;

use super::{Encoded, Measured, NewFile, RunWriter, SYNC_PERIOD};
use crate::events::EventFile;
use crate::{CLOCKS_FILE, EVENTS_FILE, RESULTS_FILE, Row, STEPS_FILE, Status, write_failure};

/// The files are copied whole, so the next copy waits this many times as long as the last one took.
const PAUSE_FACTOR: u32 = 10;

/// A line or a frame of a file: its cell, which a header lacks, and its length.
type Extent = (Option<u32>, u64);

impl Row {
    /// Whether it stands for a measurement that was not made. Wrong data and a hang among live processes are findings.
    pub(super) fn is_unmeasured(&self) -> bool {
        // Such a row timed the file, and not the baseline.
        let took_a_file = self.status == Status::Ok
            && self.cell.algorithm.is_auto()
            && self.used.algorithm.as_ref().is_some_and(|used| used.msccl().is_some());
        took_a_file
            || self.status == Status::Failed
            || self.status == Status::Timeout && !self.location.lost.is_empty()
    }
}

impl RunWriter {
    /// The cells that are to be measured again, although they had rows when the run was resumed.
    pub fn unmeasured(&self) -> &BTreeSet<u32> {
        &self.unmeasured
    }

    /// Takes the candidates of a turn that has rows already, and leaves in `candidates` those that replace their old rows: the
    /// unmeasured ones, and any that is wrong now. The others ran only to keep the network as busy as before.
    pub fn replace(&mut self, candidates: &mut Vec<Measured>) -> Result<()> {
        candidates.retain(|Measured { row, .. }| {
            self.unmeasured.contains(&row.cell.number) || row.status == Status::Wrong
        });
        for measured in candidates {
            let mut encoded = Encoded::default();
            self.encode(measured, &mut encoded)?;
            self.replacements.insert(measured.row.cell.number, encoded);
        }
        if Instant::now() >= self.next_replacing { self.write_replacements() } else { Ok(()) }
    }

    /// Writes what [`RunWriter::replace`] has held back. Until then the files have the old rows.
    pub fn write_replacements(&mut self) -> Result<()> {
        let (began, replacements) = (Instant::now(), std::mem::take(&mut self.replacements));
        if replacements.is_empty() {
            return Ok(());
        }
        self.check_still_ours()?;
        self.keep();
        let dir = &self.dir;
        let rewrite = |name, extents: fn(&Path) -> Result<Vec<Extent>>, part: fn(&Encoded) -> &[u8]| {
            let (path, new) = (dir.join(name), replacements.iter().map(|(&cell, new)| (cell, part(new))));
            let extents = extents(&path)?;
            save_with(&path, |out| splice(BufReader::new(File::open(&path)?), extents, new, out))
                .map_err(|cause| write_failure(&path, cause))?;
            NewFile::reopen(dir, name)
        };
        // Rows go last, so that whoever sees a row finds its steps.
        self.events = rewrite(EVENTS_FILE, frames, |new| &new.frames)?;
        self.steps = rewrite(STEPS_FILE, lines, |new| &new.totals)?;
        if self.clocks.is_some() {
            self.clocks = Some(rewrite(CLOCKS_FILE, lines, |new| &new.corrections)?);
        }
        self.results = rewrite(RESULTS_FILE, lines, |new| &new.rows)?.locked()?;
        self.next_replacing = Instant::now() + SYNC_PERIOD.max(began.elapsed() * PAUSE_FACTOR);
        Ok(())
    }
}

/// Copies `old`, with the `new` bytes of some cells instead of whatever it has of them. Both ascend by cell.
fn splice<'a>(
    mut old: impl Read,
    extents: Vec<Extent>,
    new: impl Iterator<Item = (u32, &'a [u8])>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (mut new, mut replaced) = (new.peekable(), None);
    for (cell, length) in extents {
        while let Some((number, bytes)) = new.next_if(|&(number, _)| Some(number) <= cell) {
            out.write_all(bytes)?;
            replaced = Some(number);
        }
        let mut extent = old.by_ref().take(length);
        match cell.is_some() && cell == replaced {
            true => io::copy(&mut extent, &mut io::sink())?,
            false => io::copy(&mut extent, out)?,
        };
    }
    new.try_for_each(|(_, bytes)| out.write_all(bytes))
}

fn lines(path: &Path) -> Result<Vec<Extent>> {
    let unreadable = |cause| Error::invalid(path.display(), cause);
    let mut extents: Vec<Extent> = Vec::new();
    for line in BufReader::new(File::open(path).map_err(unreadable)?).split(b'\n') {
        let line = line.map_err(unreadable)?;
        let cell = String::from_utf8_lossy(&line).split(',').next().and_then(|cell| cell.parse().ok());
        match extents.last_mut() {
            Some((last, length)) if *last == cell => *length += line.len() as u64 + 1,
            _ => extents.push((cell, line.len() as u64 + 1)),
        }
    }
    Ok(extents)
}

fn frames(path: &Path) -> Result<Vec<Extent>> {
    let mut operations = EventFile::open(path)?;
    let mut start = operations.offset();
    let mut extents = vec![(None, start)];
    while let Some(operation) = operations.next().transpose()? {
        extents.push((Some(operation.cell), operations.offset() - start));
        start = operations.offset();
    }
    Ok(extents)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Run;
    use crate::samples::{manifest, measured, ring_trace};

    /// A cell with a status, whose note says which part of the run made it.
    fn made(number: u32, status: Status, part: &str) -> Measured {
        let is_ok = status == Status::Ok;
        let mut made = measured(number, Vec::from_iter(is_ok.then(|| ring_trace(4, 1, 2))));
        (made.row.status, made.row.note) = (status, part.into());
        made.row.timing = made.row.timing.filter(|_| is_ok);
        made
    }

    #[test]
    fn only_failed_rows_and_newly_wrong_ones_are_replaced_and_the_steps_follow() {
        use Status::{Failed, Ok as Good, Timeout, Wrong};
        let folder = tempfile::tempdir().unwrap();
        let part = |statuses: &[Status], name| {
            Vec::from_iter(statuses.iter().zip(0..).map(|(&status, number)| made(number, status, name)))
        };
        let mut first = part(&[Failed, Good, Wrong, Failed, Timeout, Good, Good, Failed], "first");
        RunWriter::create(folder.path(), manifest(9)).unwrap().record(&mut first).unwrap();

        let (mut writer, _) = RunWriter::resume(folder.path(), manifest(9), 1..=9, |_, _| Ok(())).unwrap();
        writer.replace(&mut part(&[Good, Good, Good, Good, Good, Failed, Wrong, Good], "second")).unwrap();
        writer.write_replacements().unwrap();
        let refusal = RunWriter::resume(folder.path(), manifest(9), 1..=9, |_, _| Ok(())).unwrap_err();
        assert!(refusal.to_string().ends_with("another sweep is writing it"));
        writer.record(&mut [made(8, Good, "second")]).unwrap();

        let run = Run::open(folder.path()).unwrap();
        let rows = Vec::from_iter(run.rows.iter().map(|row| format!("{} {}", row.status, row.note)));
        let expected = "ok second,ok first,wrong first,ok second,timeout first,ok first,wrong second,ok second,ok second";
        assert_eq!(rows.join(","), expected);
        let mut summed = Vec::new();
        run.for_each_step_total(|total| summed.push(total.cell)).unwrap();
        summed.dedup();
        let traced = Vec::from_iter(run.operations().unwrap().map(|operation| operation.unwrap().cell));
        assert_eq!([summed, traced], [[0, 1, 3, 5, 7, 8]; 2]);
    }
}
