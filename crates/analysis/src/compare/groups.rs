//! Which group of a split stands against which. Groups on the same hosts are the same, whatever their numbers. The
//! others are ranked by their times, and the slowest stands against the slowest.

use std::collections::{BTreeMap, BTreeSet};

use collbench_run::{Row, Split};

use super::side::Side;

/// A group's split, rail and hosts, and its position among the groups that have the same.
pub type Place<'a> = (Split, Option<u32>, BTreeSet<&'a String>, u32);

/// The rows of one cell in each group of a run.
pub type Groups<'a> = BTreeMap<Place<'a>, Side<'a>>;

/// One cell of a group in each run.
pub struct Match<'a> {
    /// The group's number in the first run, or its rank.
    pub name: String,
    pub is_ranked: bool,
    pub sides: [Side<'a>; 2],
}

pub struct Places<'a> {
    /// For each run, the numbers of the groups at each place, but for its position.
    numbers: [BTreeMap<Place<'a>, BTreeSet<u32>>; 2],
    /// For each run, the splits that have groups of so many ranks and nodes.
    splits: [BTreeMap<(u32, u32), BTreeSet<Split>>; 2],
}

impl<'a> Places<'a> {
    pub fn new(runs: &[Vec<&'a Row>; 2]) -> Self {
        let mut places = Self { numbers: Default::default(), splits: Default::default() };
        let rows = || (0..2).flat_map(|side| runs[side].iter().map(move |&row| (side, row)));
        for (side, Row { cell, .. }) in rows() {
            places.splits[side].entry((cell.ranks, cell.nodes)).or_default().insert(cell.split);
        }
        for (side, row) in rows() {
            let site = places.site(side, row);
            places.numbers[side].entry(site).or_default().insert(row.cell.group);
        }
        places
    }

    /// A log's only test of its shape is no split. It becomes one if the other run has several groups of that shape.
    fn site(&self, side: usize, row: &'a Row) -> Place<'a> {
        let Row { cell, location, .. } = row;
        let is_lone_test = cell.split == Split::None && !location.nodes.is_empty();
        let other = self.splits[1 - side].get(&(cell.ranks, cell.nodes)).and_then(BTreeSet::first);
        match other.copied().filter(|_| is_lone_test).unwrap_or(cell.split) {
            Split::None => (Split::None, None, BTreeSet::new(), 0),
            split if location.nodes.is_empty() => (split, location.rail, BTreeSet::new(), cell.group),
            split => (split, location.rail, location.nodes.iter().collect(), 0),
        }
    }

    pub fn of(&self, side: usize, row: &'a Row) -> Place<'a> {
        let mut place = self.site(side, row);
        place.3 += self.numbers[side][&place].range(..row.cell.group).count() as u32;
        place
    }

    /// The number of the run's group at a place.
    fn number(&self, side: usize, place: &Place<'a>) -> Option<u32> {
        let (site, position) = match place {
            (split, _, hosts, _) if *split != Split::None && hosts.is_empty() => (place.clone(), 0),
            (split, rail, hosts, position) => ((*split, *rail, hosts.clone(), 0), *position),
        };
        self.numbers[side].get(&site)?.iter().nth(position as usize).copied()
    }

    /// Pairs the groups of one cell.
    pub fn pair(&self, [first, second]: [Groups<'a>; 2]) -> Vec<Match<'a>> {
        let typical = {
            let timed = by_time(first.values().filter(|side| side.time_us().is_some()).cloned().collect());
            timed.get(timed.len().saturating_sub(1) / 2).cloned().unwrap_or_default()
        };
        let mut same: BTreeMap<u32, [Side; 2]> = BTreeMap::new();
        let mut others = [Vec::new(), Vec::new()];
        for (side, groups) in [first, second].into_iter().enumerate() {
            for (place, rows) in groups {
                match self.number(0, &place).zip(self.number(1, &place)) {
                    _ if place.0 == Split::None => same.entry(place.3).or_default()[side] = rows,
                    Some((number, _)) => same.entry(number).or_default()[side] = rows,
                    None => others[side].push(rows),
                }
            }
        }
        let [mut old, new] = others;
        // An added group stands against a typical one.
        old.resize(old.len().max(new.len()), typical);
        // Where most groups stay, one that was slower than all of them excuses nothing in its successor.
        let stayed = same.values().map(|[first, _]| first).filter(|side| side.time_us().is_some());
        let slowest = by_time(stayed.cloned().collect()).pop().filter(|_| same.len() > old.len());
        let excused =
            |old: Side<'a>| slowest.clone().filter(|it| it.time_us() < old.time_us()).unwrap_or(old);
        let mut new = by_time(new).into_iter();
        let count = new.len();
        let ranked = by_time(old).into_iter().enumerate().map(|(index, old)| match new.next() {
            Some(new) => {
                Match { name: rank_name(count - index), is_ranked: true, sides: [excused(old), new] }
            }
            None => Match {
                name: old.rows[0].cell.group.to_string(),
                is_ranked: false,
                sides: [old, Side::default()],
            },
        });
        let same = same.into_iter().map(|(number, sides)| Match {
            name: number.to_string(),
            is_ranked: false,
            sides,
        });
        same.chain(ranked).collect()
    }
}

/// The fastest first, and those without a time last.
fn by_time(mut sides: Vec<Side>) -> Vec<Side> {
    // The bits of positive numbers are in their order.
    sides.sort_by_cached_key(|side| side.time_us().unwrap_or(f64::INFINITY).to_bits());
    sides
}

fn rank_name(rank: usize) -> String {
    if rank == 1 { "slowest".into() } else { format!("ranked {rank}") }
}
