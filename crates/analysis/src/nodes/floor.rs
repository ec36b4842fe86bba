//! `--min-busbw`: a gate that a run passes only if it is whole, has no fault, and every group reaches its floor.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use collbench_core::collective::names::{counted, fold};
use collbench_core::collective::{Collective, Placement, distinct, size};
use collbench_core::{Error, Result};
use collbench_run::{AbsentSizes, Axis, Cell, Engine, Role, Row, Run, Split};
use serde::Serialize;

use super::faults::{self, FaultyCell};
use super::node_list::NodeList;
use super::scores;
use super::words;
use crate::grouped;
use crate::sizes::SizeRange;
use crate::verdict::reading::{self, Reading};
use crate::verdict::{Figure, Figures, Standing};
use crate::wording::{listed, phrase};

/// A test has collapsed if its largest size has less than this share of its best bandwidth.
const COLLAPSE_SHARE: f64 = 0.75;
/// So has one that reaches the floor, and then has less than this share of it at a larger size in every placement.
const DIP_SHARE: f64 = 0.5;

/// `40` or `expected`. `pairs=40` is for one split, and `40@1G` for one size.
#[derive(Clone, Copy, Debug)]
pub struct Floor {
    pub split: Option<Split>,
    least: Least,
    bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Least {
    GbPerSecond(f64),
    /// Each group's figure. A group without one fails.
    Expected,
    /// The same, but a group without one passes.
    ExpectedIfKnown,
}

/// A reason for which a run fails the gate.
#[derive(Debug, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Shortfall {
    /// What was left out, or could not be held against a floor.
    Missing {
        message: String,
    },
    Slow(BestRate),
    Faulty(FaultyCell),
}

/// A group's best cell of a collective.
#[derive(Debug, Serialize)]
pub struct BestRate {
    pub floor_gb_s: f64,
    pub split: Split,
    pub engine: Engine,
    pub nccl_version: Option<String>,
    pub collective: Collective,
    pub group: u32,
    pub ranks: u32,
    pub hosts: Vec<String>,
    /// 0 if no cell has a time.
    pub busbw_gb_s: f64,
    /// The test or the size that the figure is of, if the group reaches the floor elsewhere.
    pub only_in: Option<String>,
    /// The figure that the floor comes from.
    pub expected_gb_s: Option<f64>,
    /// The fault that the bandwidth points to.
    pub cause: Option<String>,
}

impl FromStr for Floor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (split, rate) = text.split_once('=').map_or((None, text), |(split, rate)| (Some(split), rate));
        let (rate, bytes) = rate.split_once('@').map_or((rate, None), |(rate, bytes)| (rate, Some(bytes)));
        let least = match (fold(rate).as_str(), rate.trim().parse::<f64>()) {
            ("expected", _) => Least::Expected,
            ("expectedifknown", _) => Least::ExpectedIfKnown,
            (_, Ok(gb_s)) if gb_s.is_finite() && gb_s > 0.0 => Least::GbPerSecond(gb_s),
            _ => {
                return Err(Error::Invalid(format!(
                    "`{}` is not GB/s above 0, such as 40, pairs=40 or 40@1G, nor `expected` or `expected-if-known`",
                    text.trim()
                )));
            }
        };
        Ok(Self {
            least,
            split: split.map(str::parse).transpose()?,
            bytes: bytes.map(size::parse).transpose()?,
        })
    }
}

impl Floor {
    /// Refuses floors that could not mean what they say for a run with these `splits`.
    pub fn check_all(floors: &[Self], splits: &[Split]) -> Result<()> {
        for (at, floor) in floors.iter().enumerate() {
            let cause = match floor.split {
                _ if floors[..at]
                    .iter()
                    .any(|other| (other.split, other.bytes) == (floor.split, floor.bytes)) =>
                {
                    "it has two values for the same groups. Decimals take a point, as in 37.5".into()
                }
                Some(split) if !splits.contains(&split) => format!("the run has no --split {split}"),
                _ => continue,
            };
            return Err(Error::invalid("--min-busbw", cause));
        }
        Ok(())
    }

    /// The same for a run that has been made. If it is not whole, a split that it lacks may be no mistake.
    pub fn check_for(floors: &[Self], run: &Run) -> Result<()> {
        let perhaps_lost = floors.iter().filter_map(|floor| floor.split).filter(|_| !run.missing.is_empty());
        let splits = run.rows.iter().flat_map(|row| splits_of(run, row));
        Self::check_all(floors, &Vec::from_iter(splits.chain(perhaps_lost)))
    }

    /// The floor for one size, or for any. A split's own replaces the general one.
    fn at(floors: &[Self], splits: [Split; 2], bytes: Option<u64>) -> Option<&Self> {
        let of = |split| floors.iter().find(|floor| (floor.split, floor.bytes) == (split, bytes));
        splits.into_iter().find_map(|split| of(Some(split))).or(of(None))
    }

    fn at_size(&self) -> String {
        self.bytes.map_or(String::new(), |bytes| format!(" at {}", size::format(bytes)))
    }

    fn passes_unknown(&self) -> bool {
        self.least == Least::ExpectedIfKnown
    }
}

/// A row's split, and the one whose floor it takes otherwise: a log's only test on one host is a node all the same.
fn splits_of(run: &Run, row: &Row) -> [Split; 2] {
    let is_lone_test = row.cell.split == Split::None && !run.is_folder() && !row.location.nodes.is_empty();
    [row.cell.split, if is_lone_test { row.split_by_hosts() } else { row.cell.split }]
}

/// What is missing, then the slow groups with the worst first, then the faulty cells. Without floors there is no gate.
pub fn judge(floors: &[Floor], run: &Run, figures: &Figures) -> Vec<Shortfall> {
    if floors.is_empty() {
        return Vec::new();
    }
    let Bests { mut bests, unjudged, .. } = Bests::of(floors, run, figures);
    let gaps = [unused_floors(floors, &bests), untested(&bests, run), unmeasured(&bests, run), unjudged];
    // The first rows that a log lacks could only raise its best bandwidth, so they matter only to a floor at their size.
    let would_judge = |absent: &AbsentSizes, floor: &Floor| {
        floor.bytes.map_or(absent.bytes.end == u64::MAX, |bytes| absent.bytes.contains(&bytes))
    };
    let absent = run.absent_sizes.iter().filter(|it| floors.iter().any(|floor| would_judge(it, floor)));
    let missing =
        [run.missing.clone(), absent.map(|it| it.message.clone()).collect(), gaps.concat()].concat();
    bests.retain(|best| best.busbw_gb_s < best.floor_gb_s);
    bests.sort_by(|a, b| (a.busbw_gb_s / a.floor_gb_s).total_cmp(&(b.busbw_gb_s / b.floor_gb_s)));
    reading::drop_chance_causes(
        bests.iter_mut().filter(|it| it.expected_gb_s.is_some()).map(|it| (&it.hosts[..], &mut it.cause)),
    );
    let missing = missing.into_iter().map(|message| Shortfall::Missing { message });
    let faulty = FaultyCell::all(run).into_iter().map(Shortfall::Faulty);
    missing.chain(bests.into_iter().map(Shortfall::Slow)).chain(faulty).collect()
}

/// The tests that `expected-if-known` lets pass unjudged.
pub fn waived(floors: &[Floor], run: &Run, figures: &Figures) -> Vec<String> {
    if floors.iter().any(Floor::passes_unknown) { Bests::of(floors, run, figures).waived } else { Vec::new() }
}

struct Bests {
    /// Of every group and each floor that it has.
    bests: Vec<BestRate>,
    /// A sentence for whatever should have been held against a figure, and could not.
    unjudged: Vec<String>,
    waived: Vec<String>,
}

impl Bests {
    fn of(floors: &[Floor], run: &Run, figures: &Figures) -> Self {
        let (inventory, sizes) = (figures.inventory(run), distinct(floors.iter().map(|floor| floor.bytes)));
        let (mut bests, mut unjudged, mut waived) = (Vec::new(), Vec::new(), Vec::new());
        for group in reading::groups(run.rows.iter()) {
            let splits = splits_of(run, group[0]);
            for floor in sizes.iter().filter_map(|&bytes| Floor::at(floors, splits, bytes)) {
                let sizes = floor.bytes.map_or(SizeRange::ALL, SizeRange::only);
                let rows = Vec::from_iter(group.iter().copied().filter(|row| sizes.contains(&row.cell)));
                let mut best = BestRate::unmeasured(floor, group[0], run);
                if let Least::GbPerSecond(gb_s) = floor.least {
                    best.hold_against_rate(gb_s, &rows);
                } else {
                    let machine = inventory.machine(&group);
                    let curve = figures.curve(&machine, best.engine, best.collective);
                    let (collective, at) = (best.collective, floor.at_size());
                    match Reading::of(&rows, &curve) {
                        None if best.ranks > 1 => {
                            unjudged.push(format!("{collective} has no time{at} on {}", listed(&best.hosts)))
                        }
                        Some(reading) if matches!(reading.standing, Standing::AsExpected | Standing::Low) => {
                            best.hold_against_figure(reading);
                        }
                        _ if floor.passes_unknown() => waived.push(format!("{machine} in {collective}{at}")),
                        _ => unjudged.push(format!("no figure holds for {collective}{at} on {machine}")),
                    }
                }
                bests.push(best);
            }
        }
        Self { bests, unjudged: distinct(unjudged), waived: distinct(waived) }
    }
}

impl BestRate {
    /// That of the group of `row`, with neither a floor nor a rate.
    fn unmeasured(floor: &Floor, row: &Row, run: &Run) -> Self {
        let Cell { engine, ref nccl_version, split, collective, group, ranks, .. } = row.cell;
        Self {
            floor_gb_s: 0.0,
            split: floor.split.unwrap_or(split),
            engine,
            nccl_version: nccl_version.clone(),
            collective,
            group,
            ranks,
            hosts: faults::hosts(run, row).to_vec(),
            busbw_gb_s: 0.0,
            only_in: floor.bytes.map(|bytes| format!("at {}", size::format(bytes))),
            expected_gb_s: None,
            cause: None,
        }
    }

    fn hold_against_rate(&mut self, floor_gb_s: f64, rows: &[&Row]) {
        let rates = Vec::from_iter(reading::rates(rows).iter().map(|rate| (&rate.row.cell, rate.gb_s)));
        (self.floor_gb_s, self.busbw_gb_s) = (floor_gb_s, highest(&rates));
        if let Some((gb_s, part)) = slow_part(&rates, floor_gb_s) {
            self.busbw_gb_s = gb_s;
            self.only_in = Some(self.only_in.iter().fold(part, |part, at| format!("{part}, {at}")));
        }
    }

    fn hold_against_figure(&mut self, Reading { rate, figure, cause, .. }: Reading) {
        self.floor_gb_s = figure.map_or(0.0, Figure::least_gb_s);
        self.busbw_gb_s = rate.gb_s;
        self.only_in = Some(format!("at {}", size::format(rate.row.cell.bytes)));
        self.expected_gb_s = figure.map(|figure| figure.busbw_gb_s);
        self.cause = cause.map(String::from);
    }
}

/// A cell and its GB/s.
type Rate<'a> = (&'a Cell, f64);

fn highest<'a>(rates: impl IntoIterator<Item = &'a Rate<'a>>) -> f64 {
    rates.into_iter().map(|&(_, gb_s)| gb_s).fold(0.0, f64::max)
}

/// In a group that reaches the floor, the slowest part that should and does not: a whole test, one size, or its largest
/// size in one placement. A test of only smaller sizes than those that reach the floor measures latency.
fn slow_part(rates: &[Rate], floor_gb_s: f64) -> Option<(f64, String)> {
    let least_bytes =
        rates.iter().filter(|(_, gb_s)| *gb_s >= floor_gb_s).map(|(cell, _)| cell.bytes).min()?;
    // Each test must reach the floor with some setting, in either placement.
    let tells_tests =
        |axis: &Axis| matches!(axis.role(), Role::Workload | Role::Source) && *axis != Axis::Placement;
    let test = |cell: &Cell| {
        Vec::from_iter(Axis::ALL.into_iter().filter(tells_tests).map(|axis| (axis, cell.value(axis))))
    };
    let tests =
        grouped(rates.iter().filter(|(cell, _)| cell.bytes >= least_bytes).map(|&rate| (test(rate.0), rate)));
    let mut parts = Vec::new();
    for (axes, own) in &tests {
        let is_telling = |axis: &&(Axis, String)| tests.keys().any(|other| !other.contains(axis));
        let telling = || axes.iter().filter(is_telling).map(|(axis, value)| (*axis, value.as_str()));
        let best = highest(own);
        if best < floor_gb_s {
            let words = Some(phrase(telling())).filter(|words| !words.is_empty());
            parts.push((best, words.unwrap_or("the defaults".into())));
            continue;
        }
        let by_size = grouped(own.iter().map(|rate| (rate.0.bytes, rate)));
        let sizes = by_size.into_iter().map(|(bytes, rates)| (bytes, highest(rates)));
        for (bytes, gb_s) in
            sizes.skip_while(|it| it.1 < floor_gb_s).filter(|it| it.1 < DIP_SHARE * floor_gb_s)
        {
            let test = telling().next().map_or(String::new(), |_| phrase(telling()) + ", ");
            parts.push((gb_s, format!("{test}at {}", size::format(bytes))));
        }
        for placement in Placement::ALL {
            let placed = || own.iter().filter(|(cell, _)| cell.placement == *placement);
            let Some(bytes) = placed().map(|(cell, _)| cell.bytes).max() else { continue };
            let gb_s = highest(placed().filter(|(cell, _)| cell.bytes == bytes));
            if gb_s < floor_gb_s.min(COLLAPSE_SHARE * best) {
                let test = phrase(telling().chain([(Axis::Placement, placement.name())]));
                parts.push((gb_s, format!("{test}, at {}", size::format(bytes))));
            }
        }
    }
    parts.into_iter().min_by(|a, b| a.0.total_cmp(&b.0))
}

/// The groups that reach their floor, but lack a large size that like groups have. A fault speaks for itself.
fn unmeasured(bests: &[BestRate], run: &Run) -> Vec<String> {
    let passed = bests.iter().filter(|best| best.busbw_gb_s >= best.floor_gb_s);
    let passed = BTreeSet::from_iter(passed.map(|it| (it.engine, it.split, it.group, it.collective)));
    let faulty = run.rows.iter().filter(|row| row.is_fault());
    let faulty = BTreeSet::from_iter(faulty.map(|row| (row.cell.split, row.cell.group)));
    let mut sentences = Vec::new();
    for scores::Table { engine, split, scores, .. } in scores::tables(run) {
        for score in scores.iter().filter(|it| !faulty.contains(&(split, it.group))) {
            let lacks =
                score.lacks.filter(|it| passed.contains(&(engine, split, score.group, it.collective)));
            sentences.extend(lacks.map(|scope| {
                format!(
                    "{} under `--split {split}`: no time{}",
                    listed(&score.location.nodes),
                    words::scope(scope)
                )
            }));
        }
    }
    sentences
}

fn unused_floors(floors: &[Floor], bests: &[BestRate]) -> Vec<String> {
    let is_unused = |floor: &&Floor| !bests.iter().any(|best| floor.split.is_none_or(|it| it == best.split));
    let sentence = |floor: &Floor| {
        let under = floor.split.map_or(String::new(), |split| format!(" under --split {split}"));
        match floor.least {
            Least::GbPerSecond(gb_s) => format!("no cell ran{under}, so nothing reached {gb_s} GB/s"),
            _ => format!("no cell ran{under}, so nothing reached its expected bandwidth"),
        }
    };
    floors.iter().filter(is_unused).map(sentence).collect()
}

/// The nodes that met no floor, and those that lack a collective that most others have.
fn untested(bests: &[BestRate], run: &Run) -> Vec<String> {
    let mut tested = BTreeMap::<Collective, BTreeSet<&String>>::new();
    bests.iter().for_each(|best| tested.entry(best.collective).or_default().extend(&best.hosts));
    if bests.iter().all(|best| best.split == Split::None) && run.is_folder() || tested.is_empty() {
        return Vec::new();
    }
    let (all, any) = (NodeList::of(run).nodes, BTreeSet::from_iter(tested.values().flatten().copied()));
    let never = Vec::from_iter(all.iter().filter(|node| !any.contains(node)));
    let lacking =
        tested.iter().filter(|(_, nodes)| 2 * nodes.len() > any.len()).filter_map(|(collective, nodes)| {
            let others = Vec::from_iter(any.difference(nodes));
            (!others.is_empty())
                .then(|| format!("{collective} ran on most nodes, but not on {}", listed(&others)))
        });
    let never = (!never.is_empty()).then(|| format!("no group with a floor ran on {}", listed(&never)));
    never.into_iter().chain(lacking).collect()
}

impl fmt::Display for Shortfall {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Missing { message } => message.fmt(formatter),
            Self::Slow(best) => best.fmt(formatter),
            Self::Faulty(cell) => cell.fmt(formatter),
        }
    }
}

impl fmt::Display for BestRate {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { floor_gb_s, split, engine, nccl_version, collective, group, hosts, busbw_gb_s, .. } = self;
        let engine = nccl_version.as_ref().map_or(engine.to_string(), |version| format!("NCCL {version}"));
        let place = match split {
            Split::None => format!(", {}", counted(self.ranks as usize, "rank")),
            split => format!(", split {split}, group {group}"),
        };
        let hosts = if hosts.is_empty() { String::new() } else { format!(" ({})", listed(hosts)) };
        let part = self.only_in.as_ref().map_or(String::new(), |part| format!(", {part}"));
        write!(formatter, "{engine} {collective}{place}{hosts}{part}: ")?;
        if let Some(expected_gb_s) = self.expected_gb_s {
            let cause = self.cause.as_ref().map_or(String::new(), |cause| format!(". Probably {cause}"));
            return write!(
                formatter,
                "at most {busbw_gb_s:.3} GB/s, below {floor_gb_s:.3}, where {expected_gb_s:.2} is expected{cause}"
            );
        }
        match *busbw_gb_s > 0.0 || self.ranks == 1 {
            true => write!(formatter, "at most {busbw_gb_s:.3} GB/s, below {floor_gb_s}"),
            false => write!(formatter, "no cell has a time, so nothing reached {floor_gb_s} GB/s"),
        }
    }
}
