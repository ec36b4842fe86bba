//! The row that stands for all groups of a split: a job moves at the pace of its slowest communicator.

use std::collections::HashMap;

use super::{Axis, Cell, Row, Split, Status};

/// Of rows that differ only in their group, the one with the longest time, or the first if none has a time, in the order
/// in which each first came. Every row of a job that is not split is kept.
pub fn slowest<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Vec<&'a Row> {
    let (mut kept, mut places) = (Vec::<&Row>::new(), HashMap::new());
    for row in rows {
        let place = match row.cell.split {
            Split::None => kept.len(),
            _ => *places.entry(row.cell.only(|axis| axis != Axis::Group)).or_insert(kept.len()),
        };
        match kept.get_mut(place) {
            None => kept.push(row),
            Some(known) if row.is_slower_than(known) => *known = row,
            Some(_) => {}
        }
    }
    kept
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
