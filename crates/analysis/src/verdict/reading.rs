//! One group's bus bandwidth in one collective, held against its figures.

use std::collections::BTreeMap;

use collbench_core::collective::{Algorithm, Collective, ReduceOp};
use collbench_core::named_enum;
use collbench_run::{Axis, Buffers, Cell, Engine, Row, Run, Split};
use serde::Serialize;

use super::figures::{Curve, Figure, LARGE_BYTES};
use super::machine::{Inventory, Machine};
use crate::grouped;
use crate::sizes::{is_aligned, most_asked_bytes};

/// Below the size that is judged, releases and settings move bandwidth by more than the tolerance. There, a size from
/// `DIP_FROM_BYTES` is low only under this share of its figure.
const DIP_SHARE: f64 = 0.75;
pub(super) const DIP_FROM_BYTES: u64 = 64 << 20;
/// With this many bytes for each rank, real nodes have over two thirds of their best bandwidth. So under this share of
/// any figure, even a larger size's, they are low.
const COLLAPSE_FROM_BYTES_PER_RANK: u64 = 64 << 20;
const COLLAPSE_SHARE: f64 = 0.5;

/// One collective on one kind of machine, which any number of groups ran.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Test {
    pub engine: Engine,
    pub nccl_version: Option<String>,
    pub split: Split,
    #[serde(flatten)]
    pub machine: Machine,
    pub collective: Collective,
}

/// A row and its bus bandwidth.
#[derive(Clone, Copy)]
pub struct Rate<'a> {
    pub row: &'a Row,
    pub gb_s: f64,
}

named_enum! {
    /// How a bandwidth stands against its figures. The worst comes last.
    pub enum Standing as "standing" {
        AsExpected = "as-expected",
        NoFigure = "no-figure",
        /// The machine has figures, but none that holds at the sizes that ran.
        OtherSizes = "other-sizes",
        /// It is below its figure, but ran only with settings or types that the figure is not for.
        OtherSettings = "other-settings",
        Low = "low",
    }
}

/// The size that decides a group's standing.
#[derive(Clone, Copy)]
pub struct Reading<'a> {
    pub rate: Rate<'a>,
    pub standing: Standing,
    /// Under `OtherSizes`, the nearest one.
    pub figure: Option<&'a Figure>,
    /// The fault that would give this bandwidth, if it is low.
    pub cause: Option<&'a str>,
}

/// The timed rows of each group of each test. One rank alone does not communicate.
pub fn tests<'a>(run: &'a Run, inventory: &Inventory) -> BTreeMap<Test, Vec<Vec<&'a Row>>> {
    let groups = groups(run.rows.iter().filter(|row| row.cell.ranks > 1 && gb_s(row).is_some()));
    grouped(groups.map(|rows| {
        let Cell { engine, ref nccl_version, split, collective, .. } = rows[0].cell;
        let machine = inventory.machine(&rows);
        (Test { engine, nccl_version: nccl_version.clone(), split, machine, collective }, rows)
    }))
}

/// The rows of each collective of each group.
pub fn groups<'a>(rows: impl Iterator<Item = &'a Row>) -> impl Iterator<Item = Vec<&'a Row>> {
    let key = |row: &'a Row| {
        let Cell { engine, ref nccl_version, split, collective, group, ranks, nodes, .. } = row.cell;
        (engine, nccl_version, split, collective, group, ranks, nodes, &row.location.nodes)
    };
    grouped(rows.map(|row| (key(row), row))).into_values()
}

fn gb_s(row: &Row) -> Option<f64> {
    row.bus_bandwidth().filter(|rate| rate.is_finite()).map(|rate| rate / 1e9)
}

/// A cell that was repeated counts with its slowest time, or a good test would hide a slow one.
pub fn rates<'a>(rows: &[&'a Row]) -> Vec<Rate<'a>> {
    let mut cells = BTreeMap::<Cell, Rate>::new();
    for rate in rows.iter().filter_map(|&row| Some(Rate { row, gb_s: gb_s(row)? })) {
        let slowest = cells.entry(rate.row.cell.only(|_| true)).or_insert(rate);
        if rate.gb_s < slowest.gb_s {
            *slowest = rate;
        }
    }
    cells.into_values().collect()
}

/// At each size, the smallest first, the best setting of the slowest data type. Where any rows ran as published
/// figures do, only they count.
pub fn rates_by_size<'a>(rows: &[&'a Row]) -> Vec<Rate<'a>> {
    let has_plain = rows.iter().any(|row| is_plain(row));
    let rates = rates(rows).into_iter().filter(|rate| !has_plain || is_plain(rate.row));
    let by_type = grouped(rates.map(|rate| ((rate.row.cell.bytes, rate.row.cell.dtype), rate)));
    let order = |a: &Rate, b: &Rate| a.gb_s.total_cmp(&b.gb_s);
    let bests = Vec::from_iter(by_type.into_values().filter_map(|rates| rates.into_iter().max_by(order)));
    let sizes = bests.chunk_by(|a, b| a.row.cell.bytes == b.row.cell.bytes);
    sizes.filter_map(|rates| rates.iter().copied().min_by(order)).collect()
}

fn is_plain(row: &Row) -> bool {
    is_usual(&row.cell) && row.overlap.is_none()
}

/// Whether it ran as nccl-tests does by default: the engine's own choice, on a sum that NVSwitch can compute.
fn is_usual(cell: &Cell) -> bool {
    (cell.algorithm.is_auto() && cell.protocol.is_none() && cell.channels.is_none() && cell.threads.is_none())
        && (cell.env.is_baseline() && cell.buffers != Buffers::Symmetric && is_aligned(cell))
        && cell.op.is_none_or(|op| op == ReduceOp::Sum && cell.dtype.bytes() > 1)
}

impl<'a> Reading<'a> {
    /// It is of the largest size that a figure settles, unless another has collapsed. `None` if no row has a time.
    pub fn of(rows: &[&'a Row], curve: &Curve<'a>) -> Option<Self> {
        let rates = rates_by_size(rows);
        let reading = Self::of_largest(&rates, rows, curve)?;
        let dip = || dip(&rates, rows, curve).filter(|_| reading.standing == Standing::AsExpected);
        Some(match dip().or_else(|| collapse(rows, curve)) {
            Some((rate, figure)) if reading.standing != Standing::Low => {
                Self { rate, standing: Standing::Low, figure: Some(figure), cause: None }
            }
            _ => reading,
        })
    }

    fn of_largest(rates: &[Rate<'a>], rows: &[&Row], curve: &Curve<'a>) -> Option<Self> {
        let largest = *rates.last()?;
        let Some((rate, figure)) =
            rates.iter().rev().find_map(|&rate| Some((rate, settled_by(rate, curve)?)))
        else {
            let bytes = largest.row.cell.bytes;
            let figure = curve.above(bytes).or(curve.up_to(bytes));
            let standing = if figure.is_some() { Standing::OtherSizes } else { Standing::NoFigure };
            return Some(Self { rate: largest, standing, figure, cause: None });
        };
        let standing = if rate.gb_s < figure.least_gb_s() {
            shortfall(rate, figure, rows)
        } else {
            Standing::AsExpected
        };
        // A switch that is seen to reduce is not off, whatever the bandwidth.
        let used = rate.row.used.algorithm.as_ref().and_then(|it| it.built_in());
        let may_be_off = used.is_none_or(|it| !Algorithm::NCCL_ONLY.contains(&it));
        let cause = curve.cause(rate).filter(|_| standing == Standing::Low && may_be_off);
        Some(Self { rate, standing, figure: Some(figure), cause })
    }
}

/// The largest size that is far below the figure for it, or for a smaller size.
fn dip<'a>(rates: &[Rate<'a>], rows: &[&Row], curve: &Curve<'a>) -> Option<(Rate<'a>, &'a Figure)> {
    rates.iter().rev().filter(|rate| rate.row.cell.bytes >= DIP_FROM_BYTES).find_map(|&rate| {
        let figure = curve.up_to(most_asked_bytes(&rate.row.cell))?;
        is_below(DIP_SHARE, rate, figure, rows).then_some((rate, figure))
    })
}

/// The slowest row, in either placement, that is too large for latency to explain what it lacks of the nearest figure.
fn collapse<'a>(rows: &[&'a Row], curve: &Curve<'a>) -> Option<(Rate<'a>, &'a Figure)> {
    let collapsed = rows.iter().filter_map(|&row| {
        let (bytes, rate) = (most_asked_bytes(&row.cell), Rate { row, gb_s: gb_s(row)? });
        let figure = curve.up_to(bytes).or(curve.above(bytes))?;
        // A known-good run vouches only for its faster placement.
        let is_like =
            is_plain(row) && figure.cell.as_ref().is_none_or(|it| it.placement == row.cell.placement);
        let is_large = bytes >= COLLAPSE_FROM_BYTES_PER_RANK * u64::from(row.cell.ranks);
        (is_like && is_large && is_below(COLLAPSE_SHARE, rate, figure, rows)).then_some((rate, figure))
    });
    collapsed.min_by(|a, b| a.0.gb_s.total_cmp(&b.0.gb_s))
}

fn is_below(share: f64, rate: Rate, figure: &Figure, rows: &[&Row]) -> bool {
    rate.gb_s < share * figure.busbw_gb_s && shortfall(rate, figure, rows) == Standing::Low
}

/// Takes the hosts and the cause of each low result. Hosts that are also low in a way that no cause explains have some
/// other fault, which met a cause's bandwidth by chance.
pub fn drop_chance_causes<'a, T: 'a>(low: impl Iterator<Item = (&'a [String], &'a mut Option<T>)>) {
    for causes in grouped(low).into_values().filter(|causes| causes.iter().any(|it| it.is_none())) {
        causes.into_iter().for_each(|cause| *cause = None);
    }
}

/// Bandwidth grows with the size until it levels off. So a smaller size's figure can show only that a rate is low, and a
/// larger size's only that it is good.
fn settled_by<'a>(rate: Rate, curve: &Curve<'a>) -> Option<&'a Figure> {
    let (cell, bytes) = (&rate.row.cell, most_asked_bytes(&rate.row.cell));
    let holds = |it: &&Figure| it.bytes >= cell.bytes.min(LARGE_BYTES) || rate.gb_s < it.least_gb_s();
    curve.up_to(bytes).filter(holds).or(curve.above(bytes).filter(|it| rate.gb_s >= it.least_gb_s()))
}

/// The standing of a rate that is below its figure.
fn shortfall(rate: Rate, figure: &Figure, rows: &[&Row]) -> Standing {
    let setting = |cell: &Cell| {
        cell.only(|axis| {
            ![Axis::Bytes, Axis::Placement, Axis::NcclVersion, Axis::Split, Axis::Group].contains(&axis)
        })
    };
    let ran_the_same = |cell: &Cell| rows.iter().any(|row| setting(&row.cell) == setting(cell));
    let is_like = is_plain(rate.row) && figure.cell.as_ref().is_none_or(is_usual)
        || figure.cell.as_ref().is_some_and(ran_the_same);
    if is_like { Standing::Low } else { Standing::OtherSettings }
}
