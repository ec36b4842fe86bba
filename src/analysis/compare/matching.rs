//! Pairs the cells of two runs by their axes.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use crate::error::{Error, Result};
use crate::run::{Cell, Engine, Row, Run, Split, Status, slowest_and_faulty};

/// A cell's axes, with those that matching passes over left empty. Cells that share it differ only in size.
pub type Series = Rc<[String]>;

pub struct Matched<'a> {
    /// The version taken from each run, if they were chosen.
    pub versions: Option<[String; 2]>,
    /// Series by series, with sizes rising.
    pub pairs: Vec<Pair<'a>>,
    /// The axes that have more than one value.
    pub varied: Vec<&'static str>,
    /// Each axis on which the runs share no value, with their values.
    pub disjoint_axes: Vec<String>,
    /// Whether each split's slowest group stands for all, because the runs' groups are not on the same nodes.
    pub is_by_slowest: bool,
}

/// One combination of the axes, in both runs.
pub struct Pair<'a> {
    pub series: Series,
    pub bytes: u64,
    pub first: Side<'a>,
    pub second: Side<'a>,
}

/// A cell's rows in one run: none, one, or several repeats.
#[derive(Default)]
pub struct Side<'a> {
    pub rows: Vec<&'a Row>,
}

impl Side<'_> {
    /// The worst of the repeats.
    pub fn fault(&self) -> Option<&Row> {
        self.rows.iter().copied().find(|row| !matches!(row.status, Status::Ok | Status::Skipped))
    }

    pub fn is_ok(&self) -> bool {
        self.fault().is_none() && self.rows.iter().any(|row| row.status == Status::Ok)
    }
}

pub fn match_cells<'a>(
    first: &'a Run,
    second: Option<&'a Run>,
    versions: Option<&[String; 2]>,
) -> Result<Matched<'a>> {
    let runs = [first, second.unwrap_or(first)];
    let known = runs.map(versions_in);
    let chosen = choose_versions(runs, &known, versions, second.is_none())?;
    let keeps_version = chosen.is_none() && known[0].len() > 1;
    let is_by_slowest = have_other_groups(runs);
    let mut table: BTreeMap<Vec<String>, BTreeMap<u64, [Side; 2]>> = BTreeMap::new();
    for (side, run) in runs.into_iter().enumerate() {
        let version = chosen.map(|chosen| chosen[side]);
        let is_wanted = |row: &&Row| match (version, row.cell.engine) {
            (Some(_), Engine::Nccl) => row.cell.nccl_version.as_deref() == version,
            // Within one run, other rows would be compared with themselves.
            _ => second.is_some(),
        };
        let rows = run.rows.iter().filter(is_wanted);
        for row in if is_by_slowest { slowest_and_faulty(rows) } else { rows.collect() } {
            let sizes = table.entry(series(&row.cell, keeps_version, is_by_slowest)).or_default();
            sizes.entry(row.cell.bytes).or_default()[side].rows.push(row);
        }
    }
    let mut pairs = Vec::new();
    for (series, sizes) in table {
        let series = Series::from(series);
        pairs.extend(sizes.into_iter().map(|(bytes, [first, second])| Pair {
            series: series.clone(),
            bytes,
            first,
            second,
        }));
    }
    let (varied, disjoint_axes) = survey(&pairs);
    Ok(Matched {
        versions: chosen.map(|both| both.map(String::from)),
        pairs,
        varied,
        disjoint_axes,
        is_by_slowest,
    })
}

/// Whether a group of one number is on other nodes in each run.
fn have_other_groups(runs: [&Run; 2]) -> bool {
    let [first, second] = runs.map(|run| {
        let rows = run.rows.iter().filter(|row| row.cell.split != Split::None);
        BTreeMap::from_iter(rows.map(|row| ((row.cell.split, row.cell.group), &row.venue.nodes)))
    });
    first.iter().any(|(group, nodes)| second.get(group).is_some_and(|other| other != nodes))
}

fn series(cell: &Cell, keeps_version: bool, is_by_slowest: bool) -> Vec<String> {
    let is_kept = |axis| axis != "bytes" && (axis != "nccl_version" || keeps_version);
    Cell::AXES
        .into_iter()
        .zip(if is_by_slowest { cell.axes_of_slowest() } else { cell.axes().into() })
        .map(|(axis, value)| if is_kept(axis) { value } else { String::new() })
        .collect()
}

/// In the order of the rows, which is that of `--nccl-lib OLD,NEW`.
fn versions_in(run: &Run) -> Vec<&str> {
    let mut seen = BTreeSet::new();
    run.rows
        .iter()
        .filter_map(|row| row.cell.nccl_version.as_deref())
        .filter(|version| seen.insert(*version))
        .collect()
}

/// The version to take from each run. `None` takes all rows.
fn choose_versions<'a>(
    runs: [&Run; 2],
    known: &[Vec<&'a str>; 2],
    asked: Option<&'a [String; 2]>,
    is_one_run: bool,
) -> Result<Option<[&'a str; 2]>> {
    let refuse = |side: usize, advice: &str| {
        let held = if known[side].is_empty() { "none".into() } else { known[side].join(", ") };
        Err(Error::invalid(runs[side].name(), format!("{advice}. Its NCCL versions: {held}")))
    };
    if let Some(asked) = asked {
        return match (0..2).find(|&side| !known[side].contains(&asked[side].as_str())) {
            Some(side) => refuse(side, &format!("it has no rows of version {}", asked[side])),
            None => Ok(Some([&asked[0], &asked[1]])),
        };
    }
    let are_alike = BTreeSet::from_iter(&known[0]) == BTreeSet::from_iter(&known[1]);
    match (&known[0][..], known.iter().position(|versions| versions.len() > 1)) {
        (&[old, new], _) if is_one_run => Ok(Some([old, new])),
        (_, None) if is_one_run => refuse(0, "name a second run, or one run with two NCCL versions"),
        (_, Some(side)) if is_one_run || !are_alike => {
            refuse(side, "say what to compare with --versions OLD,NEW")
        }
        _ => Ok(None),
    }
}

/// The axes that vary, and a description of those on which the runs have nothing in common.
fn survey(pairs: &[Pair]) -> (Vec<&'static str>, Vec<String>) {
    let (mut varied, mut disjoint) = (Vec::new(), Vec::new());
    let all_series: Vec<&[Pair]> = pairs.chunk_by(|a, b| Rc::ptr_eq(&a.series, &b.series)).collect();
    for (index, axis) in Cell::AXES.into_iter().enumerate() {
        let values = |has: fn(&Pair) -> bool| -> BTreeSet<&str> {
            all_series
                .iter()
                .filter(|pairs| pairs.iter().any(has))
                .map(|pairs| pairs[0].series[index].as_str())
                .collect()
        };
        let (first, second) =
            (values(|pair| !pair.first.rows.is_empty()), values(|pair| !pair.second.rows.is_empty()));
        varied.extend((first.union(&second).count() > 1).then_some(axis));
        if first.is_disjoint(&second) && !first.is_empty() && !second.is_empty() {
            let [first, second] = [first, second].map(|values| Vec::from_iter(values).join(", "));
            disjoint.push(format!("{axis} ({first} against {second})"));
        }
    }
    (varied, disjoint)
}
