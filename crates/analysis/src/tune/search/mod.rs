//! Decides what `sweep --tune` measures: few of the grid's cells, some sizes between them, and then the
//! written files against the defaults.

mod budget;
mod collective;
mod confirm;
mod sizes;
mod trial;
mod variables;

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::Result;
use collbench_core::collective::Collective;
use collbench_run::{Cell, Row, Split};
use serde::{Deserialize, Serialize};

pub use super::setting::Candidate;
use super::{AdvisedRule, Confirmation, Options, Recommendation, from_rows};
pub use budget::{Budget, Phase};
use collective::{CollectiveSearch, SLACK};
use confirm::Restart;
use sizes::REFINEMENTS;
pub use sizes::{possible_sizes, searched_sizes, thinned};
pub use variables::{Variables, search_variables, usual_variables};

/// With fewer sizes, repeats that contradict each other on a busy host could leave none to judge by.
const WIDE_GRID_SIZES: usize = 8;

/// Whatever measures for the search. Once a phase is out of time, it gives no rows.
pub trait Bench {
    fn measure(&mut self, probe: &Probe) -> Result<Vec<Row>>;
    /// Writes the advice's files, and starts afresh both with them and without. Each of `collectives` will be
    /// asked for at no other sizes than `sizes`.
    fn apply(&mut self, advice: &Recommendation, collectives: &[Collective], sizes: &[u64]) -> Result<()>;
    /// The engine's own choice at one size, with the files or with the defaults.
    fn confirm(&mut self, probe: &Probe, with_files: bool) -> Result<Vec<Row>>;
    /// Whether it has given no rows for that reason.
    fn has_cut(&self, phase: Phase) -> bool;
}

/// Candidates to measure together, for every data type, placement and so on of the plan.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Probe {
    pub collective: Collective,
    pub split: Split,
    pub size: u64,
    pub candidates: Vec<Candidate>,
}

impl Probe {
    /// The engine's own choice alone.
    pub fn of_defaults(collective: Collective, split: Split, size: u64) -> Self {
        Self { collective, split, size, candidates: vec![Candidate::DEFAULTS] }
    }
}

pub struct Search {
    /// Those of one split are together, since a change of split restarts the engine. A job's costliest comes first.
    searches: Vec<CollectiveSearch>,
    /// How long the calls at each size hold the job up. It is empty for a grid.
    costs: BTreeMap<(Split, Collective, u64), f64>,
    options: Options,
}

impl Search {
    /// `cells` are those of the full grid that can run, and `grid` is the sizes to search. Of a job's own calls, each
    /// collective is searched at the sizes of its cells.
    pub fn new(cells: impl Iterator<Item = Cell>, grid: &[u64], options: &Options) -> Self {
        let mut planned = BTreeMap::<(Split, Collective), (BTreeSet<u64>, BTreeSet<Candidate>)>::new();
        let mut job_calls = BTreeSet::new();
        for cell in cells {
            job_calls.insert((cell.split, cell.collective, cell.bytes, cell.ranks));
            let (sizes, candidates) = planned.entry((cell.split, cell.collective)).or_default();
            sizes.insert(cell.bytes);
            candidates.insert(Candidate::of(&cell));
        }
        let search = |(calls, (sizes, candidates))| {
            let grid = if options.only_job_calls { Vec::from_iter(sizes) } else { grid.into() };
            CollectiveSearch::new(calls, grid, &candidates, options.max_channels)
        };
        let job = options.workload.as_ref().filter(|_| options.only_job_calls);
        let mut costs = BTreeMap::new();
        for (call, cost) in job.iter().flat_map(|job| job.costs()) {
            let alike = job_calls.iter().filter(|it| (it.1, it.3) == (call.collective, call.ranks));
            if let Some(&(split, collective, size, _)) = alike.min_by_key(|it| it.2.abs_diff(call.bytes)) {
                *costs.entry((split, collective, size)).or_default() += cost;
            }
        }
        let mut searches: Vec<CollectiveSearch> = planned.into_iter().map(search).collect();
        let total = |split: Split| {
            costs.iter().filter(|(call, _)| call.0 == split).map(|(_, cost)| cost).sum::<f64>()
        };
        searches.sort_by(|a, b| total(b.split).total_cmp(&total(a.split)));
        Self { searches, costs, options: options.clone() }
    }

    /// The advice, once fresh processes have confirmed it. What did not hold has been withdrawn.
    pub fn run(mut self, bench: &mut impl Bench) -> Result<Recommendation> {
        for searches in self.searches.chunk_by_mut(|a, b| a.split == b.split) {
            match self.options.only_job_calls {
                true => survey_by_cost(searches, &self.costs, bench)?,
                false => searches.iter_mut().try_for_each(|search| search.survey(bench))?,
            }
            // A limit reaches every collective, so it needs rows of all.
            self.options.constraints.without_limits |= bench.has_cut(Phase::Searching);
            for search in searches {
                search.lower_channels(self.options.tolerance + SLACK, bench)?;
            }
        }
        self.try_limits(bench)?;
        self.repeat_if_noisy(bench)?;
        // A job makes no calls between its own sizes.
        let refinements = if self.options.only_job_calls { 0 } else { REFINEMENTS };
        for _ in 0..refinements {
            self.refine(bench)?;
        }
        // Finer sizes may have moved the choice to a limit that has not been tried alone.
        self.settle_limits(bench)?;
        self.confirm(bench)
    }

    /// If the limits do not hold, the rules that went with them give way to those that need none.
    fn confirm(&mut self, bench: &mut impl Bench) -> Result<Recommendation> {
        let mut withdrawn = Vec::new();
        loop {
            let mut advice = self.advice(bench)?;
            if advice.keeps_defaults() && withdrawn.is_empty() {
                return Ok(advice);
            }
            match confirm::confirm(&mut advice, &self.searches, &self.options, &withdrawn, bench)? {
                Some(Restart::WrongDefaults(row)) => self.searches[0].rows.push(*row),
                _ if bench.has_cut(Phase::Confirming) => return self.unconfirmed(advice, bench),
                None => return Ok(advice),
                Some(Restart::Limits(reason)) => {
                    withdrawn.push(reason);
                    self.options.constraints.without_limits = true;
                    self.options.constraints.barred = advice.barred;
                }
            }
        }
    }

    /// What is left of some advice when there is no time to confirm it.
    fn unconfirmed(&mut self, tried: Recommendation, bench: &mut impl Bench) -> Result<Recommendation> {
        self.options.constraints.without_limits = true;
        self.options.constraints.barred = tried.barred;
        let mut advice = self.advice(bench)?;
        advice.drop_rules();
        let withdrawn = vec!["all limits and rules, which the budget left no time to confirm".into()];
        confirm::replace_predictions(&mut advice, Vec::new());
        Ok(Recommendation { confirmation: Some(Confirmation { withdrawn, ..Default::default() }), ..advice })
    }

    fn advice(&mut self, bench: &mut impl Bench) -> Result<Recommendation> {
        self.searches.iter_mut().try_for_each(|search| search.measure_outliers_again(bench))?;
        from_rows(&Vec::from_iter(self.searches.iter().flat_map(|search| &search.rows)), &self.options)
    }

    /// The lowest count that is within `slack` of the best everywhere: for sends and receives, and for the rest.
    fn needs(&self, slack: f64) -> [Option<u32>; 2] {
        [false, true].map(|has_pairs| {
            let alike = self.searches.iter().filter(|search| search.has_pairs() == has_pairs);
            alike.filter_map(|search| search.fewest_channels(slack)).max()
        })
    }

    /// Measures the engine's own choice under each limit that the job might get.
    fn try_limits(&mut self, bench: &mut impl Bench) -> Result<()> {
        let tolerance = self.options.tolerance;
        let limits = [self.needs(tolerance), self.needs(tolerance + SLACK)];
        for limit in BTreeSet::from_iter(limits.into_iter().flatten().flatten()) {
            // The defaults stand for a limit that they use anyway.
            if self.searches.iter().all(|search| search.own_channels() == Some(limit)) {
                continue;
            }
            for search in &mut self.searches {
                if search.fewest_channels(tolerance + SLACK) <= Some(limit) {
                    search.complete(limit, bench)?;
                }
            }
        }
        self.settle_limits(bench)
    }

    /// On a wide grid, noise at any sizes widens the margins at all. It may then be all that keeps the defaults in place.
    fn repeat_if_noisy(&mut self, bench: &mut impl Bench) -> Result<()> {
        let (advice, tolerance) = (self.advice(bench)?, self.options.tolerance);
        let is_wide =
            !self.options.only_job_calls && self.searches.iter().all(|it| it.grid.len() >= WIDE_GRID_SIZES);
        if !is_wide || !advice.keeps_defaults() || advice.basis.noise <= tolerance {
            return Ok(());
        }
        self.searches.iter_mut().try_for_each(|search| search.measure_leaders_again(2.0 * tolerance, bench))
    }

    /// Measures every size under the limits that are advised, until that no longer changes them.
    fn settle_limits(&mut self, bench: &mut impl Bench) -> Result<()> {
        loop {
            let advice = self.advice(bench)?;
            let before: usize = self.searches.iter().map(CollectiveSearch::cells).sum();
            let needs = self.needs(self.options.tolerance + SLACK);
            for search in &mut self.searches {
                let limit = advice.p2p_nchannels.filter(|_| !search.has_pairs()).or(advice.max_nchannels);
                // A workload can do with a count that is far too slow at the sizes that it seldom sends.
                let may_do = |&lower: &u32| {
                    self.options.workload.is_some() || needs[usize::from(search.has_pairs())] <= Some(lower)
                };
                let lower = search.count_below(limit.or(search.own_channels())).filter(may_do);
                for limit in limit.and_then(|limit| search.count_for(limit)).into_iter().chain(lower) {
                    search.complete(limit, bench)?;
                }
            }
            if self.searches.iter().map(CollectiveSearch::cells).sum::<usize>() == before {
                return Ok(());
            }
        }
    }

    /// Measures the two sides of each crossover halfway between the sizes that enclose it.
    fn refine(&mut self, bench: &mut impl Bench) -> Result<()> {
        let advice = self.advice(bench)?;
        let meet = |two: &&[AdvisedRule]| {
            two[0].collective == two[1].collective && two[0].max_bytes + 1 == two[1].min_bytes
        };
        for two in advice.rules.windows(2).filter(meet) {
            if let Some(search) =
                self.searches.iter_mut().find(|search| search.collective == two[0].collective)
            {
                search.split_crossover(&two[0], &two[1], bench)?;
            }
        }
        Ok(())
    }
}

/// Measures a job's calls under one split from the costliest down, so that a budget cuts off those that matter least.
fn survey_by_cost(
    searches: &mut [CollectiveSearch],
    costs: &BTreeMap<(Split, Collective, u64), f64>,
    bench: &mut impl Bench,
) -> Result<()> {
    let mut calls = Vec::new();
    for (which, search) in searches.iter().enumerate() {
        let cost = |size| costs.get(&(search.split, search.collective, size)).copied().unwrap_or(0.0);
        calls.extend(search.grid.iter().map(|&size| (cost(size), which, size)));
    }
    calls.sort_by(|a, b| b.0.total_cmp(&a.0));
    calls.into_iter().try_for_each(|(_, which, size)| searches[which].survey_size(size, bench))?;
    searches.iter_mut().try_for_each(|search| search.measure_outliers_again(bench))
}
