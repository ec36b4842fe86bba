//! Pairs the cells of two runs by their axes.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use collbench_core::{Error, Result};
use collbench_run::{Axis, Cell, Engine, Row, Run, Split};

use super::groups::{Groups, Match, Places};
use super::side::Side;
use crate::sizes::SizeRange;

/// A cell's axes, with those that matching passes over left empty. Cells that share it differ only in size.
pub type Series = Rc<[String]>;

pub struct Matched<'a> {
    /// The version taken from each run, if they were chosen.
    pub versions: Option<[String; 2]>,
    /// Series by series, with sizes rising.
    pub pairs: Vec<Pair<'a>>,
    /// The axes that have more than one value.
    pub varied: Vec<Axis>,
    /// Each axis on which the runs share no value, with their values.
    pub disjoint_axes: Vec<String>,
    /// Those that are to be judged.
    pub sizes: SizeRange,
}

impl<'a> Matched<'a> {
    /// The pairs at the sizes that are to be judged.
    pub fn wanted(&self) -> impl Iterator<Item = &Pair<'a>> {
        self.pairs.iter().filter(|pair| self.is_wanted(pair))
    }

    pub fn is_wanted(&self, pair: &Pair) -> bool {
        pair.first.rows.first().or(pair.second.rows.first()).is_some_and(|row| self.sizes.contains(&row.cell))
    }
}

/// One combination of the axes, in both runs.
pub struct Pair<'a> {
    pub series: Series,
    pub bytes: u64,
    pub first: Side<'a>,
    pub second: Side<'a>,
    /// Whether its groups ran on different hosts, and are paired by their ranks in time.
    pub is_ranked: bool,
}

impl Pair<'_> {
    /// Whether they differ only in size.
    pub fn shares_series_with(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.series, &other.series)
    }
}

pub fn match_cells<'a>(
    first: &'a Run,
    second: Option<&'a Run>,
    versions: Option<&[String; 2]>,
    sizes: SizeRange,
) -> Result<Matched<'a>> {
    let runs = [first, second.unwrap_or(first)];
    let known = runs.map(versions_in);
    let chosen = choose_versions(runs, &known, versions, second.is_none())?;
    let keeps_version = chosen.is_none() && known[0].len() > 1;
    let rows = [0, 1].map(|side| {
        let version = chosen.map(|chosen| chosen[side]);
        let is_wanted = |row: &&Row| match (version, row.cell.engine) {
            (Some(_), Engine::Nccl) => row.cell.nccl_version.as_deref() == version,
            // Within one run, other rows would be compared with themselves.
            _ => second.is_some(),
        };
        Vec::from_iter(runs[side].rows.iter().filter(is_wanted))
    });
    let places = Places::new(&rows);
    let mut table: BTreeMap<Vec<String>, BTreeMap<u64, [Groups; 2]>> = BTreeMap::new();
    for (side, rows) in rows.into_iter().enumerate() {
        for row in rows {
            let place = places.of(side, row);
            let sizes = table.entry(series(&row.cell, place.0, keeps_version)).or_default();
            sizes.entry(row.cell.bytes).or_default()[side].entry(place).or_default().rows.push(row);
        }
    }
    let mut pairs = Vec::new();
    for (axes, sizes) in table {
        let mut by_group: BTreeMap<String, Vec<Pair>> = BTreeMap::new();
        for (bytes, groups) in sizes {
            for Match { name, is_ranked, sides: [first, second] } in places.pair(groups) {
                let group = by_group.entry(name.clone()).or_default();
                let series = group.first().map_or_else(|| of_group(&axes, &name), |pair| pair.series.clone());
                group.push(Pair { series, bytes, first, second, is_ranked });
            }
        }
        pairs.extend(by_group.into_values().flatten());
    }
    let (varied, disjoint_axes) = survey(&pairs);
    Ok(Matched { versions: chosen.map(|both| both.map(String::from)), pairs, varied, disjoint_axes, sizes })
}

/// It leaves the group empty.
fn series(cell: &Cell, split: Split, keeps_version: bool) -> Vec<String> {
    let value = |axis| match axis {
        Axis::Split => split.to_string(),
        Axis::Bytes | Axis::Group => String::new(),
        Axis::NcclVersion if !keeps_version => String::new(),
        _ => cell.value(axis),
    };
    Axis::ALL.map(value).into()
}

fn of_group(axes: &[String], group: &str) -> Series {
    Axis::ALL.map(|axis| if axis == Axis::Group { group } else { &axes[axis as usize] }.to_owned()).into()
}

/// The oldest first.
fn versions_in(run: &Run) -> Vec<&str> {
    let versions = BTreeSet::from_iter(run.rows.iter().filter_map(|row| row.cell.nccl_version.as_deref()));
    let mut versions = Vec::from_iter(versions);
    versions.sort_by_key(|version| {
        Vec::from_iter(
            version.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse::<u64>().ok()),
        )
    });
    versions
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
    match (&known[0][..], known.iter().position(|versions| versions.len() > 1)) {
        (&[old, new], _) if is_one_run => Ok(Some([old, new])),
        (_, None) if is_one_run => refuse(0, "name a second run, or one run with two NCCL versions"),
        (_, Some(side)) if is_one_run || known[0] != known[1] => {
            refuse(side, "say what to compare with --versions OLD,NEW")
        }
        _ => Ok(None),
    }
}

/// The axes that vary, and a description of those on which the runs have nothing in common.
fn survey(pairs: &[Pair]) -> (Vec<Axis>, Vec<String>) {
    let (mut varied, mut disjoint) = (Vec::new(), Vec::new());
    let all_series: Vec<&[Pair]> = pairs.chunk_by(Pair::shares_series_with).collect();
    for axis in Axis::ALL {
        let values = |has: fn(&Pair) -> bool| -> BTreeSet<&str> {
            all_series
                .iter()
                .filter(|pairs| pairs.iter().any(has))
                .map(|pairs| pairs[0].series[axis as usize].as_str())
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
