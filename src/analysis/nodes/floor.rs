//! `--min-busbw`: the bus bandwidth that every group must reach.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::collective::Collective;
use crate::error::{Error, Result};
use crate::run::{Cell, Engine, Row, Split};

/// `40`, or `pairs=40` for one split.
#[derive(Clone, Copy, Debug)]
pub struct Floor {
    pub split: Option<Split>,
    gb_s: f64,
}

/// A group whose best cell of a collective is below its floor, or a floor that nothing was measured against.
#[derive(Debug, Serialize)]
pub struct Shortfall {
    pub floor_gb_s: f64,
    pub split: Option<Split>,
    #[serde(flatten)]
    pub best: Option<Best>,
}

#[derive(Debug, Serialize)]
pub struct Best {
    pub engine: Engine,
    pub nccl_version: Option<String>,
    pub collective: Collective,
    pub group: u32,
    pub hosts: Vec<String>,
    /// 0 if every cell went wrong.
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
}

/// Worst first.
pub fn shortfalls(floors: &[Floor], rows: &[Row]) -> Vec<Shortfall> {
    let mut bests = Bests::new(floors);
    rows.iter().for_each(|row| bests.add(row));
    bests.shortfalls()
}

/// The best that each group has done so far at each collective.
pub struct Bests<'a> {
    floors: &'a [Floor],
    bests: BTreeMap<Contest, Best>,
}

/// The position of a floor, and then the engine, NCCL's version, split, collective and group that are held against it.
type Contest = (usize, Engine, Option<String>, Split, Collective, u32);

impl<'a> Bests<'a> {
    pub fn new(floors: &'a [Floor]) -> Self {
        Self { floors, bests: BTreeMap::new() }
    }

    /// A split's own floor replaces the general one.
    pub fn add(&mut self, row: &Row) {
        let Cell { engine, ref nccl_version, split, collective, group, .. } = row.cell;
        let of = |split| self.floors.iter().position(|floor| floor.split == split);
        let Some(floor) = of(Some(split)).or(of(None)).filter(|_| row.timing.is_some() || row.is_fault())
        else {
            return;
        };
        let key = (floor, engine, nccl_version.clone(), split, collective, group);
        let best = self.bests.entry(key).or_insert_with(|| {
            let (nccl_version, hosts) = (nccl_version.clone(), row.venue.nodes.clone());
            Best { engine, nccl_version, collective, group, hosts, busbw_gb_s: 0.0 }
        });
        best.busbw_gb_s = best.busbw_gb_s.max(row.bus_bandwidth().unwrap_or(0.0) / 1e9);
    }

    /// Worst first.
    pub fn shortfalls(self) -> Vec<Shortfall> {
        let Self { floors, bests } = self;
        let is_unused = |&(at, floor): &(usize, &Floor)| {
            if floor.split.is_some() { bests.keys().all(|key| key.0 != at) } else { bests.is_empty() }
        };
        let unused = floors.iter().enumerate().filter(is_unused);
        let mut shortfalls = Vec::from_iter(unused.map(|(_, floor)| Shortfall {
            floor_gb_s: floor.gb_s,
            split: floor.split,
            best: None,
        }));
        for ((floor, _, _, split, ..), best) in bests {
            let floor_gb_s = floors[floor].gb_s;
            if best.busbw_gb_s < floor_gb_s {
                shortfalls.push(Shortfall { floor_gb_s, split: Some(split), best: Some(best) });
            }
        }
        let share = |it: &Shortfall| it.best.as_ref().map_or(0.0, |best| best.busbw_gb_s / it.floor_gb_s);
        shortfalls.sort_by(|a, b| share(a).total_cmp(&share(b)));
        shortfalls
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (floor_gb_s, split) = (self.floor_gb_s, self.split.filter(|&split| split != Split::None));
        let Some(Best { engine, nccl_version, collective, group, hosts, busbw_gb_s }) = &self.best else {
            let under = split.map_or(String::new(), |split| format!(" under --split {split}"));
            return write!(formatter, "no cell ran{under}, so nothing reached {floor_gb_s} GB/s");
        };
        let engine = nccl_version.as_ref().map_or(engine.to_string(), |version| format!("NCCL {version}"));
        let place = split.map_or(String::new(), |split| {
            format!(", split {split}, group {group} ({})", crate::analysis::wording::hosts(hosts))
        });
        write!(formatter, "{engine} {collective}{place}: at most {busbw_gb_s:.3} GB/s, below {floor_gb_s}")
    }
}
