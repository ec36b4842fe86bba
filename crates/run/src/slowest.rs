//! The row that stands for all groups of a split: a job moves at the pace of its slowest communicator.

use super::Axis;
use std::borrow::Borrow;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::{Cell, Row, Split, Status};

/// Of rows that differ only in their group, it keeps the one with the longest time, or the first if none has a time.
/// It keeps every row of a job that is not split.
pub struct Slowest<R> {
    rows: Vec<R>,
    /// The position in `rows` for each value of the other axes.
    places: HashMap<String, usize>,
}

impl<R> Default for Slowest<R> {
    fn default() -> Self {
        Self { rows: Vec::new(), places: HashMap::new() }
    }
}

impl<R: Borrow<Row>> Slowest<R> {
    pub fn add(&mut self, row: R) {
        let cell = &row.borrow().cell;
        if cell.split == Split::None {
            return self.rows.push(row);
        }
        match self.places.entry(cell.axes_of_slowest().join("\0")) {
            Entry::Vacant(place) => {
                place.insert(self.rows.len());
                self.rows.push(row);
            }
            Entry::Occupied(place) if row.borrow().is_slower_than(self.rows[*place.get()].borrow()) => {
                self.rows[*place.get()] = row;
            }
            Entry::Occupied(_) => {}
        }
    }

    /// In the order in which each first came.
    pub fn drain(&mut self) -> Vec<R> {
        std::mem::take(self).rows
    }
}

/// What [`Slowest`] keeps of one run's rows.
pub fn slowest<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Vec<&'a Row> {
    let mut slowest = Slowest::default();
    rows.into_iter().for_each(|row| slowest.add(row));
    slowest.rows
}

/// The same, and then the row of every group that went wrong, which counts whatever the others' times.
pub fn slowest_and_faulty<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Vec<&'a Row> {
    let (faulty, rest): (Vec<_>, Vec<_>) =
        rows.into_iter().partition(|row| row.cell.split != Split::None && row.is_fault());
    [slowest(rest), faulty].concat()
}

impl Row {
    /// Any row with a time is slower than one without.
    fn is_slower_than(&self, other: &Self) -> bool {
        self.cost().map(|timing| timing.median_us) > other.cost().map(|timing| timing.median_us)
    }

    /// Whether it ran, or should have, and gave no time.
    pub fn is_fault(&self) -> bool {
        !matches!(self.status, Status::Ok | Status::Skipped)
    }
}

impl Cell {
    /// Its axes as the slowest of its split's groups, whichever that is.
    pub fn axes_of_slowest(&self) -> Vec<String> {
        let is_hidden = |axis| axis == Axis::Group && self.split != Split::None;
        Axis::ALL.map(|axis| if is_hidden(axis) { "slowest".into() } else { self.value(axis) }).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Timing;
    use crate::samples::measured;

    #[test]
    fn the_slowest_group_stands_for_each_setting() {
        let row = |(number, (split, channels, time_us)): (u32, (Split, u32, Option<f64>))| {
            let row = measured(0, Vec::new()).row;
            Row {
                cell: Cell { number, group: number, split, channels: Some(channels), ..row.cell.clone() },
                status: if time_us.is_some() { Status::Ok } else { Status::Timeout },
                timing: time_us.map(Timing::without_samples),
                ..row
            }
        };
        let cells = [
            (Split::Node, 1, None),
            (Split::Node, 2, Some(9.0)),
            (Split::Node, 1, Some(7.0)),
            (Split::Node, 1, Some(5.0)),
            (Split::Rail, 1, None),
            (Split::None, 1, Some(1.0)),
            (Split::None, 1, Some(2.0)),
        ];
        let rows = Vec::from_iter((0..).zip(cells).map(row));
        let numbers = |rows: Vec<&Row>| Vec::from_iter(rows.iter().map(|row| row.cell.number));
        assert_eq!(numbers(slowest(&rows)), [2, 1, 4, 5, 6]);
        assert_eq!(numbers(slowest_and_faulty(&rows)), [1, 2, 5, 6, 0, 4]);
    }
}
