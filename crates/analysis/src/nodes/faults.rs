//! Cells that were wrong, failed or timed out: whose they are, and each in words.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;

use collbench_core::collective::names::counted;
use collbench_core::collective::{Collective, Placement, size};
use collbench_run::{Axis, Cell, Row, Run, Status};
use serde::Serialize;

use crate::wording::{listed, phrase};

/// The faults of one split's groups.
#[derive(Default)]
pub struct GroupFaults<'a> {
    /// Each group's first that most others do not have.
    pub own: HashMap<u32, Status>,
    /// Those of the settings in which more than three quarters of the groups have one. They point to no node.
    pub shared: Vec<&'a Row>,
}

/// A cell that was wrong, failed or timed out.
#[derive(Debug, Serialize)]
pub struct FaultyCell {
    pub cell: u32,
    pub status: Status,
    pub collective: Collective,
    pub bytes: u64,
    pub placement: Placement,
    pub hosts: Vec<String>,
    pub wrong: Option<u64>,
    pub note: String,
    #[serde(skip)]
    setting: String,
}

impl<'a> GroupFaults<'a> {
    /// One that came from a lost process says nothing of the group's other nodes.
    pub fn of(rows: &[&'a Row]) -> Self {
        let (mut ran, mut by_setting) =
            (BTreeMap::<_, BTreeSet<u32>>::new(), BTreeMap::<_, Vec<&Row>>::new());
        for row in rows.iter().filter(|row| row.location.lost.is_empty() && row.status != Status::Skipped) {
            ran.entry(row.cell.collective).or_default().insert(row.cell.group);
            if row.is_fault() {
                let setting = Cell { bytes: 0, ranks: 0, nodes: 0, ..row.cell.clone() };
                by_setting.entry(setting.axes_of_slowest()).or_default().push(row);
            }
        }
        let mut faults = Self::default();
        for faulty in by_setting.into_values() {
            let groups = BTreeSet::from_iter(faulty.iter().map(|row| row.cell.group)).len();
            if 4 * groups > 3 * ran[&faulty[0].cell.collective].len() {
                faults.shared.extend(faulty);
            } else {
                faulty.iter().for_each(|row| _ = faults.own.entry(row.cell.group).or_insert(row.status));
            }
        }
        faults
    }
}

impl FaultyCell {
    pub fn all(run: &Run) -> Vec<Self> {
        let of = |row: &Row| {
            let cell = &row.cell;
            let shown = [Axis::Algorithm, Axis::Protocol, Axis::Channels, Axis::Dtype, Axis::Op];
            let shown = shown.into_iter().map(|axis| (axis, cell.value(axis)));
            Self {
                cell: cell.number,
                status: row.status,
                collective: cell.collective,
                bytes: cell.bytes,
                placement: cell.placement,
                hosts: hosts(run, row).to_vec(),
                wrong: row.wrong,
                note: row.note.clone(),
                setting: phrase(shown.filter(|(_, value)| value != "auto")),
            }
        };
        run.rows.iter().filter(|row| row.is_fault()).map(of).collect()
    }
}

/// Where a row ran. A bare table may not tell.
pub fn hosts<'a>(run: &'a Run, row: &'a Row) -> &'a [String] {
    if row.location.nodes.is_empty() { &run.info.hosts } else { &row.location.nodes }
}

impl fmt::Display for FaultyCell {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { status, collective, setting, .. } = self;
        let (size, placement) =
            (size::format(self.bytes), phrase([(Axis::Placement, self.placement.name())]));
        write!(formatter, "{status}: {collective}, {setting}, at {size}, {placement}")?;
        if !self.hosts.is_empty() {
            write!(formatter, ", on {}", listed(&self.hosts))?;
        }
        if let Some(wrong) = self.wrong.filter(|&wrong| wrong > 0) {
            write!(formatter, ", with {}", counted(wrong as usize, "wrong element"))?;
        }
        if self.note.is_empty() { Ok(()) } else { write!(formatter, ": {}", self.note) }
    }
}
