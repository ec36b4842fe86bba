//! Chooses among the environments that were measured, by what the engine's own choice takes under each.

mod comparison;

use std::collections::BTreeMap;

use collbench_core::settings::parse_integer;
use collbench_core::{Error, Result};
use collbench_run::{Env, Row, Status};

use super::advice::env_gain::BETWEEN_PROCESSES;
use super::evidence::sound_rows;
use super::setting::Candidate;
use super::{EnvGain, Options};
use crate::grouped;
use crate::statistics::{Estimate, Margin};
pub use comparison::{EnvComparison, unread_variables};
use comparison::{Z, curve_of, is_fault_of_defaults};

const OUTDONE: &str = "other settings gain more without it. Sweep those with it too";

#[derive(Default)]
pub struct EnvChoice {
    pub env: Env,
    /// Over the baseline. `None` if that is the choice.
    pub gain: Option<EnvGain>,
    /// Sentences about the others.
    pub passed_over: Vec<String>,
}

/// Each list has one run's rows, all of one platform. The choice is the baseline unless another is faster, and loses
/// little anywhere.
pub fn choose_env(runs: &[Vec<&Row>], options: &Options) -> Result<EnvChoice> {
    let is_baseline = |row: &&Row| row.cell.env.is_baseline();
    let (baseline, others): (Vec<&Row>, Vec<&Row>) = runs.iter().flatten().copied().partition(is_baseline);
    if baseline.is_empty() && !others.is_empty() {
        let cause = "no row has the site's own variables, so none can be said to be faster. Add `default` to each list";
        return Err(Error::invalid("--env", cause));
    }
    let (mut choice, mut good) = (EnvChoice::default(), Vec::new());
    for (env, rows) in grouped(others.into_iter().map(|row| (&row.cell.env, row))) {
        // What differs between runs would pass for a gain.
        let own_runs = runs.iter().filter(|rows| rows.iter().any(|row| row.cell.env == *env));
        let baseline = Vec::from_iter(own_runs.flatten().copied().filter(is_baseline));
        let comparison = EnvComparison::of(&rows, &baseline, options);
        let doubt = comparison.loss().or_else(|| comparison.lack_of_cores());
        let doubt = doubt.or_else(|| is_outdone(&rows, &baseline).then(|| OUTDONE.into()));
        let remark = match (&comparison.obstacle, doubt) {
            (Some(cause), _) => format!("is not advised: {cause}"),
            _ if baseline.is_empty() => {
                "is not advised: its run has no row with the site's own variables".into()
            }
            _ if baseline.iter().any(is_fault_of_defaults) => {
                "ran soundly where the defaults failed. Find out why they do".into()
            }
            (None, None) if comparison.gains() => {
                good.push((env, comparison));
                continue;
            }
            (None, doubt) if comparison.wins_somewhere() => {
                let doubt = doubt.unwrap_or("it gains too little overall".into());
                format!("is up to {:.2}x as fast, but {doubt}", comparison.best().inverse().value())
            }
            _ => continue,
        };
        choice.passed_over.push(format!("{env} {remark}."));
    }
    // Wrong data under the defaults is what the user must hear.
    good.retain(|_| baseline.iter().all(|row| row.status != Status::Wrong));
    let fastest = good.iter().map(|(_, it)| it.in_job()).min_by(Estimate::total_cmp).unwrap_or_default();
    good.retain(|(_, it)| !Margin::new(options.tolerance, Z).is_exceeded_by(it.in_job().over(fastest)));
    good.sort_by(|a, b| a.0.0.len().cmp(&b.0.0.len()).then(a.1.in_job().total_cmp(&b.1.in_job())));
    // Threads and buffers cost a job, which has several communicators, more than a sweep shows. So the least that keeps up wins.
    let alike = good.iter().filter(|(env, _)| env.0.keys().eq(good[0].0.0.keys()));
    let amounts = |env: &Env| Vec::from_iter(env.0.values().map(|value| parse_integer(value)));
    if let Some((env, comparison)) = alike.min_by_key(|(env, _)| amounts(env)) {
        (choice.env, choice.gain) = ((*env).clone(), Some(comparison.gain()));
    }
    Ok(choice)
}

/// Whether rules or limits without the variables beat the best that were measured with them.
fn is_outdone(rows: &[&Row], baseline: &[&Row]) -> bool {
    let best = |rows: &[&Row]| {
        let times = sound_rows(rows)
            .0
            .into_iter()
            .filter_map(|row| Some(((curve_of(row), row.cell.bytes), row.cost()?.median_us)));
        BTreeMap::from_iter(
            grouped(times)
                .into_iter()
                .map(|(key, times_us)| (key, times_us.into_iter().fold(f64::INFINITY, f64::min))),
        )
    };
    let is_forced = |row: &&Row| Candidate::of(&row.cell) != Candidate::DEFAULTS;
    let (own, other) = (best(rows), best(&Vec::from_iter(baseline.iter().copied().filter(is_forced))));
    let logs = Vec::from_iter(own.iter().filter_map(|(key, own_us)| Some((own_us / other.get(key)?).ln())));
    logs.iter().sum::<f64>() > logs.len() as f64 * BETWEEN_PROCESSES.ln_1p()
}

pub fn never_read(name: &str) -> String {
    format!(
        "NCCL never read {name}, so its values changed nothing. Check its spelling, and that it is for the transport in use."
    )
}
