//! Reads back what a sweep has written, in memory that does not grow with the number of cells.
//!
//! Unlike `Run::open`, it relies on the rows being in the order in which they were measured.

use super::RunWriter;
use crate::error::{Error, Result};
use crate::run::events::Operations;
use crate::run::{Cell, EVENTS_FILE, RESULTS_FILE, Row, STEPS_FILE, Slowest, SlowestOnDisk, StepTotal};
use crate::run::{results, steps};

impl RunWriter {
    pub fn for_each_row(&self, visit: impl FnMut(Row) -> Result<()>) -> Result<()> {
        results::for_each_row(&self.dir.join(RESULTS_FILE), visit)
    }

    /// Visits the rows that did the same work, a size at a time. The slowest of a split's groups stands for all.
    pub fn for_each_size(&self, mut visit: impl FnMut(&[Row]) -> Result<()>) -> Result<()> {
        let spilling = |cause| Error::unwritten("the slowest pairs' rows to a temporary file", cause);
        let mut end_turn = |turn: &mut Slowest<Row>, rounds: &mut SlowestOnDisk<Row>| {
            let mut rivals: Vec<Row> = Vec::new();
            for row in turn.drain().into_iter().map(Ok).chain(rounds.drain()) {
                let row = row.map_err(spilling)?;
                if rivals.last().is_some_and(|last| !last.cell.has_same_work(&row.cell)) {
                    visit(&std::mem::take(&mut rivals))?;
                }
                rivals.push(row);
            }
            if rivals.is_empty() { Ok(()) } else { visit(&rivals) }
        };
        let (mut turn, mut rounds, mut last) = (Slowest::default(), SlowestOnDisk::new(&self.dir), None);
        self.for_each_row(|row| {
            if last.replace(row.cell.clone()).is_some_and(|last| row.cell.begins_turn_after(&last)) {
                end_turn(&mut turn, &mut rounds)?;
            }
            match row.cell.split.has_rounds() {
                true => rounds.add(&row).map_err(spilling)?,
                false => turn.add(row),
            }
            Ok(())
        })?;
        end_turn(&mut turn, &mut rounds)
    }

    pub fn for_each_step_total(&self, visit: impl FnMut(StepTotal)) -> Result<()> {
        steps::read(&self.dir.join(STEPS_FILE), visit)
    }

    /// They come in the order of their rows.
    pub fn operations(&self) -> Result<Operations> {
        Operations::open(&self.dir.join(EVENTS_FILE))
    }
}

impl Cell {
    /// Whether every group has had its row for the work of `last`, which is the cell before this one.
    ///
    /// Groups that run at once come in ascending order. Pairs do the same work again in every round, so all their
    /// rounds count as one turn.
    pub fn begins_turn_after(&self, last: &Self) -> bool {
        let starts_over = self.group < last.group || self.group == last.group && !self.has_same_work(last);
        self.split != last.split || starts_over && !self.split.has_rounds()
    }

    fn has_same_work(&self, other: &Self) -> bool {
        let work = |&Self { collective, dtype, op, root, placement, aggregate, launch, bytes, .. }| {
            (collective, dtype, op, root, placement, aggregate, launch, bytes)
        };
        work(self) == work(other)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run::samples::{manifest, measured};
    use crate::run::{Run, Split, Status, Timing, slowest};

    /// Each row by its split, group, size, channels and time. One without a time has timed out.
    fn written(
        rows: impl Iterator<Item = (Split, u32, u64, u32, Option<f64>)>,
    ) -> (RunWriter, tempfile::TempDir) {
        let made_up =
            |((split, group, bytes, channels, time_us), number): ((_, _, _, _, Option<f64>), u32)| {
                let mut each = measured(number, Vec::new());
                each.row.cell = Cell { split, group, bytes, channels: Some(channels), ..each.row.cell };
                each.row.timing = time_us.map(Timing::without_samples);
                each.row.status = if time_us.is_some() { Status::Ok } else { Status::Timeout };
                each
            };
        let (mut rows, folder) = (Vec::from_iter(rows.zip(0..).map(made_up)), tempfile::tempdir().unwrap());
        let mut writer = RunWriter::create(folder.path(), manifest(rows.len() as u32)).unwrap();
        writer.record(&mut rows).unwrap();
        (writer, folder)
    }

    #[test]
    fn sizes_come_one_at_a_time_with_the_same_slowest_groups_as_from_all_rows() {
        // Group 1 has another shape, so its sizes are rounded otherwise, and it has one that the others lack.
        let nodes =
            [(0, 64), (1, 60), (2, 64), (1, 90), (0, 128), (1, 120), (2, 128)].map(|it| (Split::Node, it));
        let pairs = [(5, 64), (0, 64), (5, 128), (0, 128), (3, 64), (3, 128)].map(|it| (Split::Pairs, it));
        let whole = [(0, 64), (0, 128)].map(|it| (Split::None, it));
        let mut rng = fastrand::Rng::with_seed(1);
        let rows = nodes.into_iter().chain(pairs).chain(whole).flat_map(|(split, (group, bytes))| {
            [1, 2].map(|channels| (split, group, bytes, channels, Some(f64::from(rng.u16(..)))))
        });
        let (writer, folder) = written(rows);
        let (mut sizes, run) = (Vec::new(), Run::open(folder.path()).unwrap());
        let note = |rivals: &[Row]| {
            sizes.push(Vec::from_iter(rivals.iter().map(|row| row.cell.number)));
            Ok(())
        };
        writer.for_each_size(note).unwrap();
        let expected = Vec::from_iter(slowest(&run.rows).iter().map(|row| row.cell.number));
        assert_eq!(sizes, Vec::from_iter(expected.chunks(2)));
    }
}
