//! `--min-busbw`: a gate that a run passes only if it is whole, has no fault, and every group reaches its floor.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use super::faults::{self, FaultyCell};
use super::roster::Roster;
use super::words::listed;
use crate::collective::Collective;
use crate::collective::names::counted;
use crate::error::{Error, Result};
use crate::run::{Cell, Engine, Row, Run, Split};

/// `40`, or `pairs=40` for one split.
#[derive(Clone, Copy, Debug)]
pub struct Floor {
    pub split: Option<Split>,
    gb_s: f64,
}

/// A reason for which a run fails the gate.
#[derive(Debug, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Shortfall {
    /// What was left out, or could not be held against a floor.
    Missing {
        message: String,
    },
    Slow(Best),
    Faulty(FaultyCell),
}

/// A group's best cell of a collective.
#[derive(Debug, Serialize)]
pub struct Best {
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
}

impl FromStr for Floor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (split, rate) = text.split_once('=').map_or((None, text), |(split, rate)| (Some(split), rate));
        let gb_s = rate.trim().parse().ok().filter(|gb_s: &f64| gb_s.is_finite() && *gb_s > 0.0);
        let refusal =
            || Error::Invalid(format!("`{}` is not GB/s above 0, such as 40 or pairs=40", text.trim()));
        Ok(Self { gb_s: gb_s.ok_or_else(refusal)?, split: split.map(str::parse).transpose()? })
    }
}

impl Floor {
    /// Refuses floors that could not mean what they say for a run with these `splits`.
    pub fn check_all(floors: &[Self], splits: &[Split]) -> Result<()> {
        for (at, floor) in floors.iter().enumerate() {
            let cause = match floor.split {
                _ if floors[..at].iter().any(|other| other.split == floor.split) => {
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
        Self::check_all(
            floors,
            &Vec::from_iter(run.rows.iter().map(|row| row.cell.split).chain(perhaps_lost)),
        )
    }

    /// A split's own floor replaces the general one.
    fn of(floors: &[Self], split: Split) -> Option<&Self> {
        let of = |split| floors.iter().find(|floor| floor.split == split);
        of(Some(split)).or(of(None))
    }
}

/// What is missing, then the slow groups with the worst first, then the faulty cells. Without floors there is no gate.
pub fn judge(floors: &[Floor], run: &Run) -> Vec<Shortfall> {
    if floors.is_empty() {
        return Vec::new();
    }
    let mut bests = bests(floors, run);
    let missing = [run.missing.clone(), unused_floors(floors, &bests), untested(&bests, run)].concat();
    bests.retain(|best| best.busbw_gb_s < best.floor_gb_s);
    bests.sort_by(|a, b| (a.busbw_gb_s / a.floor_gb_s).total_cmp(&(b.busbw_gb_s / b.floor_gb_s)));
    let missing = missing.into_iter().map(|message| Shortfall::Missing { message });
    let faulty = FaultyCell::all(run).into_iter().map(Shortfall::Faulty);
    missing.chain(bests.into_iter().map(Shortfall::Slow)).chain(faulty).collect()
}

/// Of every group that has a floor. A cell that was repeated counts with its slowest time, or a good test would hide a
/// slow one.
fn bests(floors: &[Floor], run: &Run) -> Vec<Best> {
    let mut groups = BTreeMap::<_, (&Row, BTreeMap<_, f64>)>::new();
    for row in &run.rows {
        let Cell { engine, ref nccl_version, split, collective, group, ranks, .. } = row.cell;
        let key = (engine, nccl_version, split, collective, group, ranks, &row.venue.nodes);
        let (_, cells) = groups.entry(key).or_insert((row, BTreeMap::new()));
        if let Some(rate) = row.bus_bandwidth().filter(|rate| rate.is_finite()) {
            cells.entry(row.cell.axes()).and_modify(|least| *least = least.min(rate)).or_insert(rate);
        }
    }
    let best = |(row, cells): (&Row, BTreeMap<_, f64>)| {
        let Cell { engine, nccl_version, split, collective, group, ranks, .. } = row.cell.clone();
        let (floor_gb_s, hosts) = (Floor::of(floors, split)?.gb_s, faults::hosts(run, row).to_vec());
        let busbw_gb_s = cells.into_values().fold(0.0, f64::max) / 1e9;
        Some(Best { floor_gb_s, split, engine, nccl_version, collective, group, ranks, hosts, busbw_gb_s })
    };
    groups.into_values().filter_map(best).collect()
}

fn unused_floors(floors: &[Floor], bests: &[Best]) -> Vec<String> {
    let is_unused = |floor: &&Floor| !bests.iter().any(|best| floor.split.is_none_or(|it| it == best.split));
    let sentence = |floor: &Floor| {
        let under = floor.split.map_or(String::new(), |split| format!(" under --split {split}"));
        format!("no cell ran{under}, so nothing reached {} GB/s", floor.gb_s)
    };
    floors.iter().filter(is_unused).map(sentence).collect()
}

/// The nodes that met no floor, and those that lack a collective that most others have.
fn untested(bests: &[Best], run: &Run) -> Vec<String> {
    let mut tested = BTreeMap::<Collective, BTreeSet<&String>>::new();
    bests.iter().for_each(|best| tested.entry(best.collective).or_default().extend(&best.hosts));
    if bests.iter().all(|best| best.split == Split::None) && run.is_folder() || tested.is_empty() {
        return Vec::new();
    }
    let (all, any) = (Roster::of(run).nodes, BTreeSet::from_iter(tested.values().flatten().copied()));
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

impl fmt::Display for Best {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { floor_gb_s, split, engine, nccl_version, collective, group, hosts, busbw_gb_s, .. } = self;
        let engine = nccl_version.as_ref().map_or(engine.to_string(), |version| format!("NCCL {version}"));
        let place = match split {
            Split::None => format!(", {}", counted(self.ranks as usize, "rank")),
            split => format!(", split {split}, group {group}"),
        };
        let hosts = if hosts.is_empty() { String::new() } else { format!(" ({})", listed(hosts)) };
        write!(formatter, "{engine} {collective}{place}{hosts}: ")?;
        match *busbw_gb_s > 0.0 || self.ranks == 1 {
            true => write!(formatter, "at most {busbw_gb_s:.3} GB/s, below {floor_gb_s}"),
            false => write!(formatter, "no cell has a time, so nothing reached {floor_gb_s} GB/s"),
        }
    }
}
