//! Chooses among the environments that were measured, by what the engine's own choice takes under each.

use std::collections::BTreeMap;

use collbench_core::collective::{Collective, size};
use collbench_core::{Error, Result};
use collbench_run::{Axis, Cell, Env, Row, Status};

use super::advice::env_gain::BETWEEN_PROCESSES;
use super::evidence::sound_rows;
use super::setting::Candidate;
use super::{EnvGain, Options, SizeGain, Workload};
use crate::grouped;
use crate::statistics::{Estimate, Margin};

/// Without a workload, slower sizes may lose this share of the time that the faster ones save, with a call of each size.
const MOST_LOSS: f64 = 0.05;
/// The standard errors by which an environment must win or lose.
const Z: f64 = 3.0;

#[derive(Default)]
pub struct EnvChoice {
    pub env: Env,
    /// Over the baseline. `None` if that is the choice.
    pub gain: Option<EnvGain>,
    /// Sentences about the others.
    pub passed_over: Vec<String>,
}

/// How one environment did against another.
pub struct EnvComparison<'a> {
    /// Its times over the other's: a list by size for each data type, placement and so on of each collective.
    ratios: Vec<(Collective, Vec<(u64, Estimate)>)>,
    /// The other's times, in the same order.
    other_us: Vec<f64>,
    workload: Option<&'a Workload>,
    /// Whether it lacks a time that the other has.
    is_partial: bool,
    /// Why it cannot be advised, however fast it is.
    pub obstacle: Option<String>,
    margin: Margin,
}

/// `rows` are of one platform. The choice is the baseline unless another is faster, and loses little anywhere.
pub fn choose_env(rows: &[&Row], options: &Options) -> Result<EnvChoice> {
    let mut by_env = grouped(rows.iter().map(|&row| (&row.cell.env, row)));
    let (baseline, mut choice) = (by_env.remove(&Env::default()).unwrap_or_default(), EnvChoice::default());
    if baseline.is_empty() && !by_env.is_empty() {
        let cause = "no row has the site's own variables, so none can be said to be faster. Add `default` to each list";
        return Err(Error::invalid("--env", cause));
    }
    let mut good = Vec::new();
    for (env, rows) in &by_env {
        let comparison = EnvComparison::of(rows, &baseline, options);
        match (&comparison.obstacle, comparison.loss()) {
            (Some(cause), _) => choice.passed_over.push(format!("{env} is not advised: {cause}.")),
            (None, _) if !comparison.gains() => {}
            (None, Some(loss)) => {
                let gain = comparison.mean().inverse().value();
                choice.passed_over.push(format!("{env} gains {gain:.2}x on average, but {loss}."));
            }
            (None, None) => good.push((*env, comparison)),
        }
    }
    // Wrong data under the defaults is what the user must hear.
    good.retain(|_| baseline.iter().all(|row| row.status != Status::Wrong));
    let fastest = good.iter().map(|(_, it)| it.mean()).min_by(Estimate::total_cmp).unwrap_or_default();
    good.retain(|(_, it)| !Margin::new(options.tolerance, Z).is_exceeded_by(it.mean().over(fastest)));
    good.sort_by(|a, b| a.0.0.len().cmp(&b.0.0.len()).then(a.1.mean().total_cmp(&b.1.mean())));
    if let Some((env, comparison)) = good.first() {
        (choice.env, choice.gain) = ((*env).clone(), Some(comparison.gain()));
    }
    Ok(choice)
}

impl<'a> EnvComparison<'a> {
    /// Each list has the rows of one environment.
    pub fn of(rows: &[&Row], other_rows: &[&Row], options: &'a Options) -> Self {
        // A slow stray among the other's rows would pass for a gain. One among its own may be a real loss, so it counts.
        let ((_, noise), (sound, other_noise)) = (sound_rows(rows), sound_rows(other_rows));
        let (own, other) = (curves(rows, noise), curves(&sound, other_noise));
        let ratios = Vec::from_iter(other.iter().map(|(curve, times)| {
            let ratio =
                |(bytes, time): (&u64, &Estimate)| Some((*bytes, own.get(curve)?.get(bytes)?.over(*time)));
            (curve.collective, Vec::from_iter(times.iter().filter_map(ratio)))
        }));
        Self {
            is_partial: ratios
                .iter()
                .zip(other.values())
                .any(|((_, ratios), times)| ratios.len() < times.len()),
            margin: Margin::new(BETWEEN_PROCESSES.max(options.tolerance), Z).among(ratios.len() as f64),
            obstacle: obstacle(rows),
            other_us: (ratios.iter().zip(other.values()))
                .flat_map(|((_, ratios), times)| ratios.iter().map(|(bytes, _)| times[bytes].value()))
                .collect(),
            workload: options.workload.as_ref(),
            ratios,
        }
    }

    fn all(&self) -> impl Iterator<Item = Estimate> {
        self.ratios.iter().flat_map(|(_, ratios)| ratios.iter().map(|&(_, ratio)| ratio))
    }

    /// Its time over the other's.
    pub fn mean(&self) -> Estimate {
        Estimate::mean(self.all()).unwrap_or_default()
    }

    /// Whether it is faster on average, and clearly so at two sizes. One alone could be a stray.
    pub fn gains(&self) -> bool {
        self.exceeds_margin(Estimate::inverse)
    }

    /// The same for the other.
    pub fn loses(&self) -> bool {
        self.exceeds_margin(|ratio| ratio)
    }

    fn exceeds_margin(&self, directed: fn(Estimate) -> Estimate) -> bool {
        let sizes = |ratios: &[(u64, Estimate)]| {
            ratios.iter().filter(|&&(_, ratio)| self.margin.is_exceeded_by(directed(ratio))).count()
        };
        directed(self.mean()).log > 0.0 && self.ratios.iter().any(|(_, ratios)| sizes(ratios) > 1)
    }

    /// Where it is slower than its gains make up for, or might be.
    pub fn loss(&self) -> Option<String> {
        let slower = self.ratios.iter().find_map(|(collective, ratios)| {
            let (bytes, worst) = self.margin.greatest_excess(ratios.iter().copied())?;
            Some(format!("{collective} of {} takes {:.2}x as long", size::format(bytes), worst.value()))
        });
        slower
            .filter(|_| !self.makes_up_for_losses())
            .or_else(|| self.is_partial.then(|| "it has no time at some sizes".into()))
    }

    /// A variable cannot be set for some sizes alone, so microseconds at small ones may buy milliseconds at large ones.
    fn makes_up_for_losses(&self) -> bool {
        let sizes = self
            .ratios
            .iter()
            .flat_map(|(collective, ratios)| ratios.iter().map(move |it| (*collective, it)));
        let added_us =
            Vec::from_iter(sizes.zip(&self.other_us).map(|((collective, &(bytes, ratio)), other_us)| {
                (collective, bytes, other_us * (ratio.value() - 1.0))
            }));
        let Some(workload) = self.workload else {
            // Each collective must stand by itself, since a job may use only one.
            let by_collective =
                grouped(added_us.iter().map(|&(collective, _, added_us)| (collective, added_us)));
            return by_collective.values().all(|added_us| {
                let [lost_us, saved_us] =
                    [1.0, -1.0].map(|sign| added_us.iter().map(|it| (sign * it).max(0.0)).sum::<f64>());
                lost_us <= MOST_LOSS * saved_us
            });
        };
        let added_to_calls = workload.calls().map(|(call, calls)| {
            let distance = |bytes: u64| (bytes.max(1) as f64 / call.bytes.max(1) as f64).ln().abs();
            let measured = added_us.iter().filter(|&&(collective, ..)| collective == call.collective);
            let nearest =
                measured.min_by(|a, b| distance(a.1).total_cmp(&distance(b.1)).then(b.2.total_cmp(&a.2)))?;
            Some(calls * nearest.2)
        });
        added_to_calls.sum::<Option<f64>>().is_some_and(|added_us| added_us < 0.0)
    }

    fn gain(&self) -> EnvGain {
        let by_size = self.ratios.iter().flat_map(|&(collective, ref ratios)| {
            ratios.iter().map(move |&(bytes, ratio)| ((collective, bytes), ratio))
        });
        let size_gain = |((collective, bytes), ratios)| {
            Some(SizeGain { collective, bytes, gain: Estimate::mean(ratios)?.inverse().into() })
        };
        EnvGain {
            mean: self.mean().inverse().into(),
            sizes: grouped(by_size).into_iter().filter_map(size_gain).collect(),
        }
    }
}

/// The times of the engine's own choice, by what a cell asks for but its size and environment, and then by size.
fn curves(rows: &[&Row], noise: f64) -> BTreeMap<Cell, BTreeMap<u64, Estimate>> {
    let own = rows.iter().copied().filter(|row| Candidate::of(&row.cell) == Candidate::DEFAULTS);
    let time = |row: &Row| {
        let curve = row.cell.only(|axis| !matches!(axis, Axis::Env | Axis::Bytes | Axis::Group));
        Some(((curve, row.cell.bytes), Estimate::of(&row.cost().filter(|it| it.median_us > 0.0)?, noise)))
    };
    let mut curves = BTreeMap::<_, BTreeMap<_, _>>::new();
    for ((curve, bytes), repeats) in grouped(own.filter_map(time)) {
        curves.entry(curve).or_default().extend(Estimate::mean(repeats).map(|mean| (bytes, mean)));
    }
    curves
}

fn obstacle(rows: &[&Row]) -> Option<String> {
    let is_its_fault = |row: &&&Row| {
        row.status == Status::Wrong || row.is_fault() && Candidate::of(&row.cell) == Candidate::DEFAULTS
    };
    if let Some(row) = rows.iter().find(is_its_fault) {
        Some(format!("cell {} ended as `{}`", row.cell.number, row.status))
    } else if let Some(name) = unread_variables(rows.iter().copied()).first() {
        Some(format!("NCCL never read {name}"))
    } else {
        rows.first()?.cell.env.has_secret().then(|| "its value was not recorded".into())
    }
}

/// The variables that some of these rows ran with, and that none of those was seen to read.
pub fn unread_variables<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Vec<&'a str> {
    let timed = rows.into_iter().filter(|row| row.timing.is_some());
    let uses = timed
        .flat_map(|row| row.cell.env.0.keys().map(|name| (name.as_str(), row.used.unread.contains(name))));
    grouped(uses).into_iter().filter(|(_, unread)| !unread.contains(&false)).map(|(name, _)| name).collect()
}
