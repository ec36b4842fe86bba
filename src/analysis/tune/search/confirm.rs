//! Runs the written files in turns with the defaults, and withdraws what does not hold.
//!
//! The gain that the search predicts is a little too high, since each rule is the luckiest of its rivals. These
//! rows played no part in the choice.

use std::collections::{BTreeMap, BTreeSet};

use super::{Bench, between};
use crate::analysis::tune::estimate::{Estimate, Margin};
use crate::analysis::tune::series::spans;
use crate::analysis::tune::{AUTO, Confirmation, Gains, Options, Recommendation, Rule, Shape};
use crate::collective::{Collective, size};
use crate::error::Result;
use crate::run::{Buffers, Row, Status};

/// The standard errors by which a size must be slower. It is tested twice, and there are many.
const Z_SLOWER: f64 = 3.0;
/// How often a size that seems slower is measured again before anything is withdrawn.
const REPEATS: usize = 2;
/// All-to-all, if it was not tuned, is tried at every this many sizes.
const ALL_TO_ALL_STRIDE: usize = 4;
/// Crossovers are measured halfway between the grid's sizes, so confirming takes another place.
const BETWEEN_SHARE: f64 = 0.6;

/// One size of one collective, both ways.
struct Trial {
    collective: Collective,
    size: u64,
    /// False for an all-to-all that only shows what the limits do to it.
    is_tuned: bool,
    is_between: bool,
    defaults: Vec<Row>,
    with_files: Vec<Row>,
}

struct Judge<'a> {
    options: &'a Options,
    noise: f64,
}

/// `tuned` has the sizes at which the search measured each collective.
pub fn confirm(
    advice: &mut Recommendation,
    grid: &[u64],
    tuned: &BTreeMap<Collective, BTreeSet<u64>>,
    options: &Options,
    bench: &mut impl Bench,
) -> Result<()> {
    let mut trials = trials(advice, grid, tuned);
    let judge = Judge { options, noise: advice.basis.noise };
    let mut withdrawn = Vec::new();
    // Each round after the first has fewer rules or no limits, and measures only the sizes that this changed.
    while !advice.keeps_defaults() && trials.iter().any(|trial| trial.with_files.is_empty()) {
        let collectives = Vec::from_iter(BTreeSet::from_iter(trials.iter().map(|trial| trial.collective)));
        bench.apply(advice, &collectives, &Vec::from_iter(trials.iter().map(|trial| trial.size)))?;
        judge.measure(&mut trials, bench)?;
        let reasons = judge.withdraw(advice, &mut trials);
        if reasons.is_empty() {
            break;
        }
        withdrawn.extend(reasons);
    }
    if advice.keeps_defaults() {
        trials.clear();
    }
    for rule in &mut advice.rules {
        rule.confirmed = Estimate::mean(judge.gains_in(rule, &trials)).map(Estimate::gain);
    }
    advice.confirmation = Some(judge.sum_up(advice, &trials, withdrawn));
    Ok(())
}

/// A size for each step of the grid, by turns on it and off it, and one for any rule that these would miss.
fn trials(advice: &Recommendation, grid: &[u64], tuned: &BTreeMap<Collective, BTreeSet<u64>>) -> Vec<Trial> {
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
    fn run(&mut self, turn: usize, bench: &mut impl Bench) -> Result<()> {
        let files_first = turn.is_multiple_of(2);
        for with_files in [files_first, !files_first] {
            let rows = bench.confirm(self.collective, self.size, with_files)?;
            if with_files { &mut self.with_files } else { &mut self.defaults }.extend(rows);
        }
        Ok(())
    }

    fn bytes(&self) -> u64 {
        self.with_files.first().map_or(self.size, |row| row.cell.bytes)
    }

    fn is_in(&self, rule: &Rule) -> bool {
        self.collective == rule.collective && (rule.min_bytes..=rule.max_bytes).contains(&self.bytes())
    }

    fn fault(&self) -> Option<Status> {
        self.with_files
            .iter()
            .map(|row| row.status)
            .find(|status| !matches!(status, Status::Ok | Status::Skipped))
    }

    /// Whether the engine ran the rule, if it reported what it ran.
    fn follows(&self, rule: &Rule) -> Option<bool> {
        let follows = |row: &Row| {
            let (algorithm, protocol) = (row.used.algorithm.as_ref()?, row.used.protocol?);
            let is_within = rule.channels == 0 || row.used.channels.is_none_or(|used| used <= rule.channels);
            Some(*algorithm == rule.algorithm && protocol.name() == rule.protocol && is_within)
        };
        self.with_files.iter().filter(|row| row.cell.buffers != Buffers::Symmetric).filter_map(follows).min()
    }

    /// Whether the engine ran just what it runs by default. Then a difference in time is none of the files' doing.
    fn changes_nothing(&self) -> bool {
        let mut both = self.defaults.iter().zip(&self.with_files);
        both.all(|(default, other)| default.used.channels.is_some() && default.used == other.used)
    }

    fn forget(&mut self) {
        self.defaults.clear();
        self.with_files.clear();
    }
}

impl Judge<'_> {
    fn measure(&self, trials: &mut [Trial], bench: &mut impl Bench) -> Result<()> {
        for (turn, trial) in trials.iter_mut().filter(|trial| trial.with_files.is_empty()).enumerate() {
            trial.run(turn, bench)?;
            for repeat in 1..=REPEATS {
                if self.gain(trial).is_some_and(|gain| self.falls_short(gain, 1.0, 0.0))
                    && !self.accepts_losses()
                {
                    trial.run(turn + repeat, bench)?;
                }
            }
        }
        Ok(())
    }

    /// A budget or a workload may make some sizes slower on purpose.
    fn accepts_losses(&self) -> bool {
        self.options.max_channels.is_some() || self.options.workload.is_some()
    }

    fn time(&self, rows: &[Row]) -> Option<Estimate> {
        Estimate::mean(rows.iter().filter_map(|row| Some(Estimate::of(&row.timing?, self.noise))))
    }

    fn gain(&self, trial: &Trial) -> Option<Estimate> {
        Some(self.time(&trial.defaults)?.over(self.time(&trial.with_files)?))
    }

    fn gains_in(&self, rule: &Rule, trials: &[Trial]) -> Vec<Estimate> {
        trials.iter().filter(|trial| trial.is_in(rule)).filter_map(|trial| self.gain(trial)).collect()
    }

    fn falls_short(&self, gain: Estimate, expected: f64, z: f64) -> bool {
        let loss = Estimate { log: expected.ln() - gain.log, ..gain };
        Margin::new(self.options.tolerance, z).is_exceeded_by(loss)
    }

    /// Takes out what did not hold, forgets the trials that this changes, and says what it was.
    fn withdraw(&self, advice: &mut Recommendation, trials: &mut [Trial]) -> Vec<String> {
        if let Some(reason) = self.against_limits(advice, trials) {
            (advice.min_nchannels, advice.max_nchannels, advice.p2p_nchannels) = (None, None, None);
            advice.rules.iter_mut().filter(|rule| !rule.is_forced()).for_each(|rule| rule.channels = 0);
            trials.iter_mut().for_each(Trial::forget);
            return vec![format!("the limits, which {reason}")];
        }
        let (mut rules, mut reasons) = (Vec::new(), Vec::new());
        for rule in &advice.rules {
            let whole = self.against_rule(rule, trials);
            let mut inside: Vec<&mut Trial> = trials.iter_mut().filter(|trial| trial.is_in(rule)).collect();
            let objection = |trial: &Trial| whole.clone().or_else(|| self.against_size(rule, trial));
            let objections: Vec<_> = inside.iter().map(|trial| (trial.bytes(), objection(trial))).collect();
            for (part, objection) in cut(rule, &objections) {
                let Some(objection) = objection else {
                    rules.push(part);
                    continue;
                };
                let Rule { collective, algorithm, protocol, .. } = &part;
                reasons.push(format!(
                    "{algorithm} {protocol} for {collective}, {}, which {objection}",
                    part.sizes()
                ));
                inside.iter_mut().filter(|trial| trial.is_in(&part)).for_each(|trial| trial.forget());
                rules.push(left_to_engine(part, advice.max_nchannels));
            }
        }
        advice.rules = merged(rules);
        reasons
    }

    /// What speaks against the limits: the ranges that have nothing else.
    fn against_limits(&self, advice: &Recommendation, trials: &[Trial]) -> Option<String> {
        let forced = |trial: &Trial| advice.forced_rules().any(|rule| trial.is_in(rule));
        let faulty = trials.iter().filter(|trial| !forced(trial)).find_map(|trial| {
            Some(format!(
                "gave a `{}` row for {} of {}",
                trial.fault()?,
                trial.collective,
                size::format(trial.bytes())
            ))
        });
        let slower = || {
            advice.rules.iter().filter(|rule| !rule.is_forced()).find_map(|rule| {
                let counts =
                    |trial: &&Trial| trial.is_in(rule) && (self.accepts_losses() || !trial.changes_nothing());
                let changed = trials.iter().filter(counts);
                let gain = Estimate::mean(changed.filter_map(|trial| self.gain(trial)))?;
                let reason = || format!("ran {}, {}, at {}", rule.collective, rule.sizes(), speed(gain));
                self.falls_short(gain, self.least_gain(rule)?, Z_SLOWER).then(reason)
            })
        };
        faulty.or_else(slower).filter(|_| advice.has_limits())
    }

    /// The gain below which a range has not held. `None` if a loss is accepted there and none was predicted.
    fn least_gain(&self, rule: &Rule) -> Option<f64> {
        if self.accepts_losses() { rule.gain.rules.map(|gain| gain.low.min(1.0)) } else { Some(1.0) }
    }

    /// What speaks against a rule over its whole range.
    fn against_rule(&self, rule: &Rule, trials: &[Trial]) -> Option<String> {
        let gain = Estimate::mean(self.gains_in(rule, trials)).filter(|_| rule.is_forced())?;
        // Without the rule, the range would get what the limits alone give.
        let without = rule.gain.limits.map_or(0.0, |gain| gain.low.min(1.0));
        let is_slower = self.least_gain(rule).is_some_and(|least| self.falls_short(gain, least, Z_SLOWER));
        (gain.value() <= without || is_slower).then(|| format!("ran at {}", speed(gain)))
    }

    /// What speaks against a rule at one size.
    fn against_size(&self, rule: &Rule, trial: &Trial) -> Option<String> {
        let at = size::format(trial.bytes());
        let is_blamed = !self.accepts_losses() && !trial.changes_nothing();
        let slower = self.gain(trial).filter(|&gain| is_blamed && self.falls_short(gain, 1.0, Z_SLOWER));
        match (trial.fault(), trial.follows(rule), slower) {
            _ if !rule.is_forced() => None,
            (Some(status), ..) => Some(format!("gave a `{status}` row at {at}")),
            (_, Some(false), _) => Some(format!("the engine did not follow at {at}")),
            (.., slower) => slower.map(|gain| format!("ran {at} at {}", speed(gain))),
        }
    }

    fn sum_up(&self, advice: &Recommendation, trials: &[Trial], withdrawn: Vec<String>) -> Confirmation {
        let timed: Vec<&Trial> = trials.iter().filter(|trial| self.gain(trial).is_some()).collect();
        let tuned: Vec<&Trial> = timed.iter().copied().filter(|trial| trial.is_tuned).collect();
        let rule_of = |trial: &Trial| advice.forced_rules().find(|rule| trial.is_in(rule));
        let ruled: Vec<_> = tuned.iter().filter_map(|trial| Some(trial.follows(rule_of(trial)?))).collect();
        let all_to_all = timed.iter().filter(|trial| trial.collective == Collective::AllToAll);
        Confirmation {
            gain: self.overall_gain(&tuned).map(Estimate::gain),
            alltoall: Estimate::mean(all_to_all.filter_map(|trial| self.gain(trial))).map(Estimate::gain),
            sizes: tuned.len(),
            sizes_between: tuned.iter().filter(|trial| trial.is_between).count(),
            sizes_ruled: ruled.len(),
            sizes_in_force: ruled.iter().filter(|&&follows| follows == Some(true)).count(),
            withdrawn,
        }
    }

    fn overall_gain(&self, trials: &[&Trial]) -> Option<Estimate> {
        let mut parts = Vec::new();
        for trials in trials.chunk_by(|a, b| a.collective == b.collective) {
            let sizes: Vec<u64> = trials.iter().map(|trial| trial.bytes()).collect();
            let cell = &trials[0].with_files[0].cell;
            let weights = match &self.options.workload {
                Some(workload) => {
                    workload.calls_at(cell.collective, Shape { ranks: cell.ranks, nodes: cell.nodes }, &sizes)
                }
                None => spans(&sizes),
            };
            for (trial, weight) in trials.iter().zip(weights) {
                parts.push((weight, self.time(&trial.defaults)?, self.time(&trial.with_files)?));
            }
        }
        // Two processes differ even where they run the same thing, and more sizes do not average that out.
        let unchanged =
            trials.iter().filter(|trial| trial.changes_nothing()).filter_map(|trial| self.gain(trial));
        let offset = Estimate::mean(unchanged).unwrap_or_default().log;
        let gain = Estimate::ratio(parts, self.options.workload.is_some())?;
        Some(Estimate { variance: gain.variance + offset * offset, ..gain })
    }
}

fn speed(gain: Estimate) -> String {
    format!("{:.2} times the defaults' speed", gain.value())
}

/// Cuts a rule into the parts that held and those that did not. The sizes between two trials go with the one
/// that failed, and wrong data or a hang anywhere condemns the whole.
fn cut(rule: &Rule, trials: &[(u64, Option<String>)]) -> Vec<(Rule, Option<String>)> {
    let fault =
        trials.iter().filter_map(|(_, objection)| objection.clone()).find(|text| text.starts_with("gave"));
    let runs: Vec<_> = trials.chunk_by(|a, b| a.1.is_some() == b.1.is_some()).collect();
    if fault.is_some() || runs.len() <= 1 {
        return vec![(rule.clone(), fault.or(trials.first().and_then(|trial| trial.1.clone())))];
    }
    let mut parts: Vec<(Rule, Option<String>)> = Vec::new();
    for (position, run) in runs.iter().enumerate() {
        let (last, objection) = &run[run.len() - 1];
        let max_bytes = match runs.get(position + 1) {
            None => rule.max_bytes,
            Some(next) if objection.is_some() => next[0].0 - 1,
            Some(_) => *last,
        };
        let min_bytes = parts.last().map_or(rule.min_bytes, |(before, _)| before.max_bytes + 1);
        parts.push((Rule { min_bytes, max_bytes, ..rule.clone() }, objection.clone()));
    }
    parts
}

fn left_to_engine(rule: Rule, limit: Option<u32>) -> Rule {
    let gain = Gains { rules: rule.gain.limits, ..rule.gain };
    Rule { algorithm: AUTO.into(), protocol: AUTO.into(), channels: limit.unwrap_or(0), gain, ..rule }
}

/// Joins neighbours that are both left to the engine. What was predicted for either does not hold for both.
fn merged(mut rules: Vec<Rule>) -> Vec<Rule> {
    rules.dedup_by(|next, last| {
        let meet = next.collective == last.collective && next.min_bytes == last.max_bytes + 1;
        let is_joined = meet && !next.is_forced() && !last.is_forced();
        if is_joined {
            (last.max_bytes, last.gain) = (next.max_bytes, Gains::default());
        }
        is_joined
    });
    rules
}
