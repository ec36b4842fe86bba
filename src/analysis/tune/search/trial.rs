//! The sizes at which advice is confirmed, and their rows with the files and without.

use std::collections::{BTreeMap, BTreeSet};

use super::{Bench, between};
use crate::analysis::tune::{Recommendation, Rule};
use crate::collective::Collective;
use crate::error::Result;
use crate::run::{Buffers, Row, Status};

/// All-to-all, if it was not tuned, is tried at every this many sizes.
const ALL_TO_ALL_STRIDE: usize = 4;
/// Crossovers are measured halfway between the grid's sizes, so confirming takes another place.
const BETWEEN_SHARE: f64 = 0.6;

/// One size of one collective, both ways.
pub struct Trial {
    pub collective: Collective,
    pub size: u64,
    /// False for an all-to-all that only shows what the limits do to it.
    pub is_tuned: bool,
    pub is_between: bool,
    pub defaults: Vec<Row>,
    pub with_files: Vec<Row>,
}

/// A size for each step of the grid, by turns on it and off it, and one for any rule that these would miss.
pub fn trials(
    advice: &Recommendation,
    grid: &[u64],
    tuned: &BTreeMap<Collective, BTreeSet<u64>>,
) -> Vec<Trial> {
    let off_grid = |at: usize| between(grid[at], *grid.get(at + 1)?, BETWEEN_SHARE);
    let starts_off = usize::from(grid.len() > 2);
    let stepped: Vec<u64> =
        (0..grid.len()).map(|at| off_grid(at).filter(|_| at % 2 == starts_off).unwrap_or(grid[at])).collect();
    let trial = |collective, size, is_tuned, is_between| Trial {
        collective,
        size,
        is_tuned,
        is_between,
        defaults: Vec::new(),
        with_files: Vec::new(),
    };
    let mut trials = Vec::new();
    for (&collective, measured) in tuned {
        let mut sizes = BTreeSet::from_iter(stepped.iter().copied());
        for rule in advice.rules.iter().filter(|rule| rule.collective == collective) {
            let range = rule.min_bytes..=rule.max_bytes;
            let is_missed = sizes.range(range.clone()).next().is_none();
            sizes.extend(measured.range(range).next_back().filter(|_| is_missed));
        }
        trials.extend(sizes.into_iter().map(|size| trial(collective, size, true, !measured.contains(&size))));
    }
    if advice.has_limits() && !tuned.contains_key(&Collective::AllToAll) {
        let sizes = grid.iter().rev().step_by(ALL_TO_ALL_STRIDE).rev();
        trials.extend(sizes.map(|&size| trial(Collective::AllToAll, size, false, false)));
    }
    trials
}

impl Trial {
    /// Both ways once. Which goes first alternates, so that drift favours neither.
    pub fn run(&mut self, turn: usize, bench: &mut impl Bench) -> Result<()> {
        let files_first = turn.is_multiple_of(2);
        for with_files in [files_first, !files_first] {
            let rows = bench.confirm(self.collective, self.size, with_files)?;
            if with_files { &mut self.with_files } else { &mut self.defaults }.extend(rows);
        }
        Ok(())
    }

    pub fn bytes(&self) -> u64 {
        self.with_files.first().map_or(self.size, |row| row.cell.bytes)
    }

    pub fn is_in(&self, rule: &Rule) -> bool {
        self.collective == rule.collective && (rule.min_bytes..=rule.max_bytes).contains(&self.bytes())
    }

    pub fn fault(&self) -> Option<Status> {
        self.with_files
            .iter()
            .map(|row| row.status)
            .find(|status| !matches!(status, Status::Ok | Status::Skipped))
    }

    /// Whether the engine ran the rule, if it reported what it ran.
    pub fn follows(&self, rule: &Rule) -> Option<bool> {
        let follows = |row: &Row| {
            let (algorithm, protocol) = (row.used.algorithm.as_ref()?, row.used.protocol?);
            let is_within = rule.channels == 0 || row.used.channels.is_none_or(|used| used <= rule.channels);
            Some(*algorithm == rule.algorithm && protocol.name() == rule.protocol && is_within)
        };
        self.with_files.iter().filter(|row| row.cell.buffers != Buffers::Symmetric).filter_map(follows).min()
    }

    /// Whether the engine ran just what it runs by default. Then a difference in time is none of the files' doing.
    pub fn changes_nothing(&self) -> bool {
        let mut both = self.defaults.iter().zip(&self.with_files);
        both.all(|(default, other)| default.used.channels.is_some() && default.used == other.used)
    }

    pub fn forget(&mut self) {
        self.defaults.clear();
        self.with_files.clear();
    }
}
