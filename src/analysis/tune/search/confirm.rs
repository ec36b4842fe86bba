//! Runs the written files in turns with the defaults, and withdraws what does not hold.
//!
//! The gain that the search predicts is a little too high, since each rule is the luckiest of its rivals. These
//! rows played no part in the choice.

use std::collections::{BTreeMap, BTreeSet};

use super::Bench;
use super::trial::{Trial, trials};
use crate::analysis::tune::estimate::{Estimate, Margin};
use crate::analysis::tune::series::spans;
use crate::analysis::tune::{AUTO, Barred, Confirmation, Gains, Options, Recommendation, Rule, Shape};
use crate::collective::{Collective, size};
use crate::error::Result;
use crate::run::Row;

/// The standard errors by which a size must be slower. It is tested twice, and there are many.
const Z_SLOWER: f64 = 3.0;
/// How often a size that seems slower is measured again before anything is withdrawn.
const REPEATS: usize = 2;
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
        Estimate::mean(rows.iter().filter_map(|row| Some(Estimate::of(&row.cost()?, self.noise))))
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
            advice
                .shapes
                .iter_mut()
                .for_each(|shape| (shape.min_nchannels, shape.max_nchannels) = (None, None));
            trials.iter_mut().for_each(Trial::forget);
            return vec![format!("the limits, which {reason}")];
        }
        let faults = faults(advice, trials);
        let (mut rules, mut reasons) = (Vec::new(), Vec::new());
        for rule in &advice.rules {
            let is_same =
                |fault: &&Barred| (&fault.algorithm, &fault.protocol) == (&rule.algorithm, &rule.protocol);
            let fault = faults.iter().find(is_same).map(|fault| fault.reason.clone());
            let whole = fault.or_else(|| self.against_rule(rule, trials));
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
        advice.barred.extend(faults);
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
        match (trial.follows(rule), slower) {
            _ if !rule.is_forced() => None,
            (Some(false), _) => Some(format!("the engine did not follow at {at}")),
            (_, slower) => slower.map(|gain| format!("ran {at} at {}", speed(gain))),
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

/// Wrong data or a hang under one rule condemns every rule with its algorithm and protocol.
fn faults(advice: &Recommendation, trials: &[Trial]) -> Vec<Barred> {
    let fault = |rule: &Rule| {
        let mut inside = trials.iter().filter(|trial| trial.is_in(rule));
        let (status, bytes) = inside.find_map(|trial| Some((trial.fault()?, trial.bytes())))?;
        let reason = format!("gave a `{status}` row at {} of {}", size::format(bytes), rule.collective);
        Some(Barred {
            algorithm: rule.algorithm.clone(),
            protocol: rule.protocol.clone(),
            channels: None,
            reason,
        })
    };
    advice.forced_rules().filter_map(fault).collect()
}

fn speed(gain: Estimate) -> String {
    format!("{:.2} times the defaults' speed", gain.value())
}

/// Cuts a rule into the parts that held and those that did not. The sizes between two trials go with the one
/// that failed.
fn cut(rule: &Rule, trials: &[(u64, Option<String>)]) -> Vec<(Rule, Option<String>)> {
    let runs: Vec<_> = trials.chunk_by(|a, b| a.1.is_some() == b.1.is_some()).collect();
    if runs.len() <= 1 {
        return vec![(rule.clone(), trials.first().and_then(|trial| trial.1.clone()))];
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
