//! Runs the written files in turns with the defaults, and withdraws what does not hold.
//!
//! The gain that the search predicts is a little too high, since each rule is the luckiest of its candidates. These
//! rows played no part in the choice.

use std::collections::BTreeSet;

use collbench_core::Result;
use collbench_core::collective::{Collective, size};
use collbench_run::{Row, Status};

use super::Bench;
use super::collective::CollectiveSearch;
use super::trial::{Trial, drop_outliers, launch_offset_us, trials, with_outliers};
use crate::statistics::{Estimate, Margin};
use crate::tune::choose::HIDDEN_LOSS;
use crate::tune::evidence::spans;
use crate::tune::setting::JobSetting;
use crate::tune::{AdvisedRule, Barred, Confirmation, Gain, Options, Recommendation, SizeGain};

/// The standard errors by which a size must be slower. It is tested twice, and there are many.
const Z_SLOWER: f64 = 3.0;
/// How often a size that seems slower is measured again before anything is withdrawn.
const REPEATS: usize = 2;

/// What calls for new advice, and not just for less of it.
pub enum Restart {
    /// Why they are withdrawn.
    Limits(String),
    WrongDefaults(Box<Row>),
}

struct Confirmer<'a> {
    options: &'a Options,
    noise: f64,
}

/// `earlier` is what has been withdrawn so far.
pub fn confirm(
    advice: &mut Recommendation,
    searches: &[CollectiveSearch],
    options: &Options,
    earlier: &[String],
    bench: &mut impl Bench,
) -> Result<Option<Restart>> {
    let mut trials = trials(advice, searches, options);
    let confirmer = Confirmer { options, noise: advice.basis.noise };
    let mut withdrawn = earlier.to_vec();
    // Each round after the first has fewer rules, and measures only the sizes that this changed.
    while !advice.keeps_defaults() && trials.iter().any(|trial| trial.with_files.is_empty()) {
        confirmer.measure(advice, &mut trials, bench)?;
        if let Some(row) =
            trials.iter().flat_map(|trial| &trial.defaults).find(|row| row.status == Status::Wrong)
        {
            return Ok(Some(Restart::WrongDefaults(row.clone().into())));
        }
        let faults = faults(advice, &trials);
        advice.barred.extend(faults.iter().cloned());
        if let Some(loss) = confirmer.loss_without_a_rule(advice, &trials) {
            if confirmer.are_limits_to_blame(advice, &trials, bench)? {
                return Ok(Some(Restart::Limits(format!("the limits, which {loss}"))));
            }
            withdrawn.push(format!("all rules, since their plugin, in place of the site's tuner, {loss}"));
            advice.drop_rules();
            trials.iter_mut().for_each(Trial::forget);
            continue;
        }
        let reasons = confirmer.withdraw_rules(advice, &faults, &mut trials);
        if reasons.is_empty() {
            break;
        }
        withdrawn.extend(reasons);
    }
    if advice.keeps_defaults() {
        trials.clear();
    }
    if let Some(loss) = confirmer.loss_to_workload(&trials).filter(|_| advice.has_limits()) {
        return Ok(Some(Restart::Limits(format!("the limits, which {loss}"))));
    }
    for rule in &mut advice.rules {
        let gain = Estimate::mean(confirmer.gains_in(rule, &trials));
        rule.confirmed = gain.map(|gain| confirmer.between_processes(gain, &trials).into());
    }
    replace_predictions(advice, trials.iter().filter_map(|trial| confirmer.size_gain(trial)).collect());
    advice.confirmation = Some(confirmer.sum_up(advice, &trials, withdrawn));
    Ok(None)
}

impl Confirmer<'_> {
    /// Starts afresh with some advice, and runs the trials that have no rows.
    fn measure(&self, advice: &Recommendation, trials: &mut [Trial], bench: &mut impl Bench) -> Result<()> {
        let collectives = Vec::from_iter(BTreeSet::from_iter(trials.iter().map(|trial| trial.collective)));
        bench.apply(advice, &collectives, &Vec::from_iter(trials.iter().map(|trial| trial.size)))?;
        let new = Vec::from_iter((0..trials.len()).filter(|&at| trials[at].with_files.is_empty()));
        for (turn, &at) in new.iter().enumerate() {
            trials[at].run(turn, bench)?;
            let offset_us = launch_offset_us(new.iter().map(|&at| &trials[at]));
            new.iter().for_each(|&at| trials[at].launch_offset_us = offset_us);
            for repeat in 1..=REPEATS {
                let is_slower = self.gain(&trials[at]).is_some_and(|gain| self.falls_short(gain, 1.0, 0.0));
                if is_slower && !self.accepts_losses() {
                    trials[at].run(turn + repeat, bench)?;
                }
            }
        }
        for at in with_outliers(trials, self.noise).into_iter().filter(|at| new.contains(at)) {
            trials[at].run(at + 1, bench)?;
        }
        drop_outliers(trials, self.noise);
        Ok(())
    }

    /// A budget or a workload may make some sizes slower on purpose.
    fn accepts_losses(&self) -> bool {
        self.options.max_channels.is_some() || self.options.workload.is_some()
    }

    fn gain(&self, trial: &Trial) -> Option<Estimate> {
        Some(trial.times(self.noise, self.options.tolerance)?.1)
    }

    fn gains_in(&self, rule: &AdvisedRule, trials: &[Trial]) -> Vec<Estimate> {
        trials.iter().filter(|trial| trial.is_in(rule)).filter_map(|trial| self.gain(trial)).collect()
    }

    fn falls_short(&self, gain: Estimate, expected: f64, z: f64) -> bool {
        let loss = Estimate { log: expected.ln() - gain.log, ..gain };
        Margin::new(self.options.tolerance, z).is_exceeded_by(loss)
    }

    /// Takes out the rules that did not hold, forgets the trials that this changes, and says what they were.
    fn withdraw_rules(
        &self,
        advice: &mut Recommendation,
        faults: &[Barred],
        trials: &mut [Trial],
    ) -> Vec<String> {
        let (mut rules, mut reasons) = (Vec::new(), Vec::new());
        for rule in &advice.rules {
            let fault =
                faults.iter().find(|fault| fault.setting.pair == rule.pair).map(|fault| fault.reason.clone());
            let whole = fault.or_else(|| self.against_rule(rule, trials));
            let mut inside: Vec<&mut Trial> = trials.iter_mut().filter(|trial| trial.is_in(rule)).collect();
            let objection = |trial: &Trial| whole.clone().or_else(|| self.against_size(rule, trial));
            let objections: Vec<_> = inside.iter().map(|trial| (trial.bytes(), objection(trial))).collect();
            for (part, objection) in cut(rule, &objections) {
                let Some(objection) = objection else {
                    rules.push(part);
                    continue;
                };
                let (collective, [algorithm, protocol]) = (part.collective, part.names());
                reasons.push(format!(
                    "{algorithm} {protocol} for {collective}, {}, which {objection}",
                    part.sizes()
                ));
                inside.iter_mut().filter(|trial| trial.is_in(&part)).for_each(|trial| trial.forget());
                rules.push(part.left_to_engine(advice.max_nchannels));
            }
        }
        advice.rules = AdvisedRule::merge_own(rules);
        reasons
    }

    /// What went wrong or was slower at the sizes that no rule covers.
    fn loss_without_a_rule(&self, advice: &Recommendation, trials: &[Trial]) -> Option<String> {
        let forced = |trial: &Trial| advice.forced_rules().any(|rule| trial.is_in(rule));
        let faulty = trials.iter().filter(|trial| !forced(trial)).find_map(|trial| {
            let bytes = size::format(trial.bytes());
            Some(format!("gave a `{}` row for {} of {bytes}", trial.fault()?, trial.collective))
        });
        if self.accepts_losses() {
            let below_prediction = |rule: &AdvisedRule| {
                let gain = Estimate::mean(self.gains_in(rule, trials))?;
                let reason = || format!("ran {}, {}, at {}", rule.collective, rule.sizes(), speed(gain));
                self.falls_short(gain, self.least_gain(rule)?, Z_SLOWER).then(reason)
            };
            return faulty
                .or_else(|| advice.rules.iter().filter(|rule| !rule.is_forced()).find_map(below_prediction));
        }
        let slower = |trials: &[Trial]| {
            let changed = trials.iter().filter(|trial| !forced(trial) && !trial.changes_nothing());
            let losses = changed.filter_map(|trial| Some((trial.bytes(), self.gain(trial)?.inverse())));
            let (bytes, loss) = Margin::new(self.options.tolerance, Z_SLOWER).greatest_excess(losses)?;
            Some(format!(
                "ran {} of {} at {}",
                trials[0].collective,
                size::format(bytes),
                speed(loss.inverse())
            ))
        };
        faulty.or_else(|| trials.chunk_by(Trial::is_like).find_map(slower))
    }

    /// The plugin displaces a site's tuner, so a loss may be its doing. Those sizes are then tried without it.
    fn are_limits_to_blame(
        &self,
        advice: &Recommendation,
        trials: &[Trial],
        bench: &mut impl Bench,
    ) -> Result<bool> {
        if !advice.has_limits() || !advice.has_rules() {
            return Ok(advice.has_limits());
        }
        let mut limits_alone = advice.clone();
        limits_alone.drop_rules();
        let is_open = |trial: &&Trial| !advice.forced_rules().any(|rule| trial.is_in(rule));
        let mut again = Vec::from_iter(trials.iter().filter(is_open).cloned());
        again.iter_mut().for_each(Trial::forget);
        self.measure(&limits_alone, &mut again, bench)?;
        Ok(self.loss_without_a_rule(advice, &again).is_some())
    }

    /// A workload may lose at some sizes, but not in all.
    fn loss_to_workload(&self, trials: &[Trial]) -> Option<String> {
        let timed =
            Vec::from_iter(trials.iter().filter(|trial| trial.is_tuned && self.gain(trial).is_some()));
        let is_promised = self.options.workload.is_some() && self.options.max_channels.is_none();
        let gain = self.overall_gain(&timed).filter(|_| is_promised)?;
        match self.falls_short(gain, 1.0, 2.0) {
            true => Some(format!("ran the workload at {}", speed(gain))),
            false => self.hidden_loss(gain, 1.0).map(|doubt| format!("ran the workload at {doubt}")),
        }
    }

    /// A job's few calls have no neighbours to average their noise with, so an interval must itself rule out a loss.
    fn hidden_loss(&self, gain: Estimate, without: f64) -> Option<String> {
        let (gain, least) = (Gain::from(gain), without / (1.0 + self.options.tolerance + HIDDEN_LOSS));
        (self.options.only_job_calls && gain.low < least)
            .then(|| format!("{gain}, too unevenly to rule out a loss"))
    }

    /// The gain below which a range has not held. `None` if a loss is accepted there and none was predicted.
    fn least_gain(&self, rule: &AdvisedRule) -> Option<f64> {
        if self.accepts_losses() { rule.gain.rules.map(|gain| gain.low.min(1.0)) } else { Some(1.0) }
    }

    /// What speaks against a rule over its whole range.
    fn against_rule(&self, rule: &AdvisedRule, trials: &[Trial]) -> Option<String> {
        let gain = Estimate::mean(self.gains_in(rule, trials)).filter(|_| rule.is_forced())?;
        // Without the rule, the range would get what the limits alone give.
        let without = rule.gain.limits.map_or(0.0, |gain| gain.low.min(1.0));
        let is_slower = self.least_gain(rule).is_some_and(|least| self.falls_short(gain, least, Z_SLOWER));
        let how = (gain.value() <= without || is_slower).then(|| speed(gain));
        how.or_else(|| self.hidden_loss(gain, without)).map(|how| format!("ran at {how}"))
    }

    /// What speaks against a rule at one size.
    fn against_size(&self, rule: &AdvisedRule, trial: &Trial) -> Option<String> {
        let at = size::format(trial.bytes());
        let is_blamed = !self.accepts_losses() && !trial.changes_nothing();
        let slower = self.gain(trial).filter(|&gain| is_blamed && self.falls_short(gain, 1.0, Z_SLOWER));
        match (trial.follows(rule), slower) {
            _ if !rule.is_forced() => None,
            (Some(false), _) => Some(format!("the engine did not follow at {at}")),
            (_, slower) => slower.map(|gain| format!("ran {at} at {}", speed(gain))),
        }
    }

    /// The defaults' time and the gain. Of a job's few calls, the noise of an unchanged one could outweigh all the rest.
    fn credited(&self, trial: &Trial) -> Option<(Estimate, Estimate)> {
        let (default, gain) = trial.times(self.noise, self.options.tolerance)?;
        Some((
            default,
            if self.options.only_job_calls && trial.changes_nothing() { Estimate::default() } else { gain },
        ))
    }

    fn size_gain(&self, trial: &Trial) -> Option<SizeGain> {
        let (default, gain) = self.credited(trial)?;
        Some(SizeGain::new(trial.collective, trial.shape, trial.bytes(), default.value(), gain))
    }

    fn sum_up(&self, advice: &Recommendation, trials: &[Trial], withdrawn: Vec<String>) -> Confirmation {
        let timed: Vec<&Trial> = trials.iter().filter(|trial| self.gain(trial).is_some()).collect();
        let tuned: Vec<&Trial> = timed.iter().copied().filter(|trial| trial.is_tuned).collect();
        let rule_of = |trial: &Trial| advice.forced_rules().find(|rule| trial.is_in(rule));
        let ruled: Vec<_> = tuned.iter().filter_map(|trial| Some(trial.follows(rule_of(trial)?))).collect();
        let all_to_all = timed.iter().filter(|trial| trial.collective == Collective::AllToAll);
        let all_to_all = Estimate::mean(all_to_all.filter_map(|trial| self.gain(trial)));
        Confirmation {
            gain: self.overall_gain(&tuned).map(Gain::from),
            alltoall: all_to_all.map(|gain| self.between_processes(gain, trials).into()),
            sizes: tuned.len(),
            sizes_between: tuned.iter().filter(|trial| trial.is_between).count(),
            sizes_ruled: ruled.len(),
            sizes_in_force: ruled.iter().filter(|&&follows| follows == Some(true)).count(),
            withdrawn,
        }
    }

    fn overall_gain(&self, trials: &[&Trial]) -> Option<Estimate> {
        let mut parts = Vec::new();
        for trials in trials.chunk_by(|a, b| a.is_like(b)) {
            let sizes: Vec<u64> = trials.iter().map(|trial| trial.bytes()).collect();
            let weights = match &self.options.workload {
                Some(workload) => workload.calls_at(trials[0].collective, trials[0].shape, &sizes),
                None => spans(&sizes),
            };
            for (trial, weight) in trials.iter().zip(weights) {
                let (default, gain) = self.credited(trial)?;
                // The gain's variance is that of both sides.
                let default = Estimate { variance: 0.0, ..default };
                parts.push((weight, default, Estimate { log: default.log - gain.log, ..gain }));
            }
        }
        let gain = Estimate::ratio(parts, self.options.workload.is_some())?;
        Some(self.between_processes(gain, trials.iter().copied()))
    }

    /// Widens a gain's interval. Two processes differ even where they run the same thing, and more sizes do not average
    /// that out.
    fn between_processes<'t>(&self, gain: Estimate, trials: impl IntoIterator<Item = &'t Trial>) -> Estimate {
        let unchanged = trials.into_iter().filter(|trial| trial.changes_nothing());
        let offset = Estimate::mean(unchanged.filter_map(|trial| self.gain(trial))).unwrap_or_default().log;
        Estimate { variance: gain.variance + offset * offset, ..gain }
    }
}

/// The saving in a step then rests on rows that played no part in the choice.
pub fn replace_predictions(advice: &mut Recommendation, measured: Vec<SizeGain>) {
    if advice.keeps_defaults() {
        advice.call_gains.iter_mut().for_each(|size| size.gain = Estimate::default().into());
    } else if !advice.call_gains.is_empty() {
        advice.call_gains = measured;
    }
}

/// Wrong data or a hang under one rule condemns every rule with its algorithm and protocol.
fn faults(advice: &Recommendation, trials: &[Trial]) -> Vec<Barred> {
    let fault = |rule: &AdvisedRule| {
        let mut inside = trials.iter().filter(|trial| trial.is_in(rule));
        let (status, bytes) = inside.find_map(|trial| Some((trial.fault()?, trial.bytes())))?;
        let reason = format!("gave a `{status}` row at {} of {}", size::format(bytes), rule.collective);
        Some(Barred { setting: JobSetting { pair: rule.pair, channels: None }, reason })
    };
    advice.forced_rules().filter_map(fault).collect()
}

fn speed(gain: Estimate) -> String {
    format!("{:.2} times the defaults' speed", gain.value())
}

/// Cuts a rule into the parts that held and those that did not. The sizes between two trials go with the one
/// that failed.
fn cut(rule: &AdvisedRule, trials: &[(u64, Option<String>)]) -> Vec<(AdvisedRule, Option<String>)> {
    let runs: Vec<_> = trials.chunk_by(|a, b| a.1.is_some() == b.1.is_some()).collect();
    if runs.len() <= 1 {
        return vec![(rule.clone(), trials.first().and_then(|trial| trial.1.clone()))];
    }
    let mut parts: Vec<(AdvisedRule, Option<String>)> = Vec::new();
    for (position, run) in runs.iter().enumerate() {
        let (last, objection) = &run[run.len() - 1];
        let max_bytes = match runs.get(position + 1) {
            None => rule.max_bytes,
            Some(next) if objection.is_some() => next[0].0 - 1,
            Some(_) => *last,
        };
        let min_bytes = parts.last().map_or(rule.min_bytes, |(before, _)| before.max_bytes + 1);
        parts.push((AdvisedRule { min_bytes, max_bytes, ..rule.clone() }, objection.clone()));
    }
    parts
}
