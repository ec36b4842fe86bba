//! The sizes at which advice is confirmed, and their rows with the files and without.

use std::collections::BTreeSet;

use collbench_core::Result;
use collbench_core::collective::Collective;
use collbench_core::collective::quantile::median;
use collbench_run::{Buffers, Row, Split, Status};

use super::collective::CollectiveSearch;
use super::sizes::between;
use super::{Bench, Probe};
use crate::statistics::Estimate;
use crate::statistics::launches::{self, launch_slack_us, without_offset_us};
use crate::tune::calls::Variant;
use crate::tune::evidence::find_outliers;
use crate::tune::{AdvisedRule, Options, Recommendation, Shape};

/// All-to-all, if it was not tuned, is tried at every this many sizes.
const ALL_TO_ALL_STRIDE: usize = 4;
/// Crossovers are measured halfway between the grid's sizes, so confirming takes another place.
const BETWEEN_SHARE: f64 = 0.6;

/// One size of one collective, both ways.
#[derive(Clone)]
pub struct Trial {
    pub collective: Collective,
    pub split: Split,
    pub shape: Shape,
    pub size: u64,
    /// False for an all-to-all that is only confirmed.
    pub is_tuned: bool,
    pub is_between: bool,
    pub defaults: Vec<Row>,
    pub with_files: Vec<Row>,
    /// What the process with the files adds to every launch, beyond what the defaults' process adds.
    pub launch_offset_us: f64,
}

/// The job's own calls. Of a grid, a size for each step, and one for any rule that these would miss.
pub fn trials(advice: &Recommendation, searches: &[CollectiveSearch], options: &Options) -> Vec<Trial> {
    let mut trials = Vec::new();
    for (search, shape) in searches.iter().filter_map(|search| Some((search, search.shape()?))) {
        let (collective, measured) = (search.collective, search.sizes_measured());
        let mut sizes = if options.only_job_calls { measured.clone() } else { stepped(&search.grid) };
        for rule in advice.rules.iter().filter(|rule| (rule.collective, rule.shape) == (collective, shape)) {
            let range = rule.min_bytes..=rule.max_bytes;
            let is_missed = sizes.range(range.clone()).next().is_none();
            sizes.extend(measured.range(range).next_back().filter(|_| is_missed));
        }
        trials.extend(sizes.into_iter().map(|size| Trial {
            collective,
            split: search.split,
            shape,
            size,
            is_tuned: true,
            is_between: !measured.contains(&size),
            defaults: Vec::new(),
            with_files: Vec::new(),
            launch_offset_us: 0.0,
        }));
    }
    // Limits reach all-to-all. Rules do not, so it also shows the offset between launches.
    let has_offsets = searches.iter().flat_map(|search| &search.rows).any(|row| launch_slack_us(row) > 0.0);
    let needs_all_to_all = (advice.has_limits() || has_offsets)
        && !options.only_job_calls
        && searches.iter().all(|search| search.collective != Collective::AllToAll);
    if let Some(first) = trials.first().cloned().filter(|_| needs_all_to_all) {
        let untuned = Trial { collective: Collective::AllToAll, is_tuned: false, is_between: false, ..first };
        let sizes = searches[0].grid.iter().rev().step_by(ALL_TO_ALL_STRIDE).rev();
        trials.extend(sizes.map(|&size| Trial { size, ..untuned.clone() }));
    }
    trials
}

/// By turns on the grid and off it.
fn stepped(grid: &[u64]) -> BTreeSet<u64> {
    let off_grid = |at: usize| between(grid[at], *grid.get(at + 1)?, BETWEEN_SHARE);
    let starts_off = usize::from(grid.len() > 2);
    (0..grid.len()).map(|at| off_grid(at).filter(|_| at % 2 == starts_off).unwrap_or(grid[at])).collect()
}

/// How much longer a launch takes with the files, going by the short calls that they do not change. The trials are of
/// one pair of processes.
pub fn launch_offset_us<'a>(trials: impl Iterator<Item = &'a Trial>) -> f64 {
    let times_us = |trial: &Trial| {
        let [default_us, files_us] = [&trial.defaults, &trial.with_files].map(|rows| {
            let varying = rows.iter().filter(|row| launch_slack_us(row) > 0.0);
            median(varying.filter_map(|row| Some(row.cost()?.median_us)))
        });
        default_us.zip(files_us)
    };
    launches::launch_offset_us(trials.filter(|trial| trial.changes_nothing()).filter_map(times_us))
}

/// The positions of the trials with a lone row that the sizes next to it contradict.
pub fn with_outliers(trials: &[Trial], noise: f64) -> Vec<usize> {
    let outliers = outlier_rows(trials, noise);
    let has_stray =
        |trial: &Trial| trial.defaults.iter().chain(&trial.with_files).any(|row| outliers.contains(row));
    (0..trials.len()).filter(|&at| has_stray(&trials[at])).collect()
}

/// Removes the outliers that a repeat has replaced.
pub fn drop_outliers(trials: &mut [Trial], noise: f64) {
    let outliers = outlier_rows(trials, noise);
    for rows in trials.iter_mut().flat_map(|trial| [&mut trial.defaults, &mut trial.with_files]) {
        if !rows.iter().all(|row| outliers.contains(row)) {
            rows.retain(|row| !outliers.contains(row));
        }
    }
}

fn outlier_rows(trials: &[Trial], noise: f64) -> Vec<Row> {
    let defaults = Vec::from_iter(trials.iter().flat_map(|trial| &trial.defaults));
    let with_files = Vec::from_iter(trials.iter().flat_map(|trial| &trial.with_files));
    [defaults, with_files]
        .iter()
        .flat_map(|rows| find_outliers(rows, noise))
        .map(|it| it.row.clone())
        .collect()
}

impl Trial {
    /// Both ways once. Which goes first alternates, so that drift favours neither.
    pub fn run(&mut self, turn: usize, bench: &mut impl Bench) -> Result<()> {
        let files_first = turn.is_multiple_of(2);
        for with_files in [files_first, !files_first] {
            let rows =
                bench.confirm(&Probe::of_defaults(self.collective, self.split, self.size), with_files)?;
            if with_files { &mut self.with_files } else { &mut self.defaults }.extend(rows);
        }
        Ok(())
    }

    pub fn bytes(&self) -> u64 {
        self.with_files.first().map_or(self.size, |row| row.cell.bytes)
    }

    pub fn is_in(&self, rule: &AdvisedRule) -> bool {
        (self.collective, self.shape) == (rule.collective, rule.shape) && rule.covers(self.bytes())
    }

    /// Whether the two differ only in size.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.collective, self.split) == (other.collective, other.split)
    }

    /// What went wrong with the files. A size that fails without them too is none of their doing.
    pub fn fault(&self) -> Option<Status> {
        let fails_anyway = self.defaults.iter().any(Row::is_fault);
        let faults = self.with_files.iter().filter(|row| row.is_fault()).map(|row| row.status);
        faults
            .min_by_key(|&status| status != Status::Wrong)
            .filter(|&it| it == Status::Wrong || !fails_anyway)
    }

    /// Whether the engine ran the rule, if it reported what it ran.
    pub fn follows(&self, rule: &AdvisedRule) -> Option<bool> {
        let follows = |row: &Row| {
            let (algorithm, protocol) = (row.used.algorithm.as_ref()?, row.used.protocol?);
            let is_within = rule.channels == 0 || row.used.channels.is_none_or(|used| used <= rule.channels);
            Some(
                is_within
                    && rule.pair.is_some_and(|pair| Some(pair) == algorithm.built_in().zip(Some(protocol))),
            )
        };
        self.with_files.iter().filter(|row| row.cell.buffers != Buffers::Symmetric).filter_map(follows).min()
    }

    /// Whether the engine ran just what it runs by default. Then a difference in time is none of the files' doing.
    pub fn changes_nothing(&self) -> bool {
        let ran =
            |Row { used, .. }: &Row| (used.algorithm.clone(), used.protocol, used.channels, used.threads);
        let is_same = |row: &Row| {
            let mut defaults =
                self.defaults.iter().filter(|it| Variant::of(&it.cell) == Variant::of(&row.cell));
            row.used.channels.is_some() && defaults.all(|default| ran(default) == ran(row))
        };
        self.with_files.iter().all(is_same)
    }

    /// The defaults' time, and that time over the one with the files.
    pub fn times(&self, noise: f64, tolerance: f64) -> Option<(Estimate, Estimate)> {
        let time = |rows: &[Row], offset_us: f64, variant: &Variant| {
            let estimate = |row: &Row| {
                let time = Estimate::of(&row.cost()?, noise);
                let without_us = without_offset_us(time.value(), offset_us, launch_slack_us(row));
                Some(Estimate { log: without_us.ln(), ..time })
            };
            Estimate::mean(rows.iter().filter(|row| Variant::of(&row.cell) == *variant).filter_map(estimate))
        };
        let variants = BTreeSet::from_iter(self.defaults.iter().map(|row| Variant::of(&row.cell)));
        let both = variants.iter().filter_map(|it| {
            time(&self.defaults, 0.0, it).zip(time(&self.with_files, self.launch_offset_us, it))
        });
        let both = Vec::from_iter(both);
        let loss =
            Estimate::of_variants(both.iter().map(|&(default, other)| other.over(default)), tolerance)?;
        Some((Estimate::mean(both.iter().map(|&(default, _)| default))?, loss.inverse()))
    }

    pub fn forget(&mut self) {
        self.defaults.clear();
        self.with_files.clear();
    }
}
