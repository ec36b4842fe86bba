//! The time that each of some peers spends in communication, step by step.

use std::collections::{BTreeMap, BTreeSet};

use collbench_analysis::statistics::median;
use collbench_records::{Call, Operation};
use rayon::prelude::*;

use super::buckets::Buckets;
use crate::GroupShape;
use crate::join::{Job, Process, kind};

/// A call that comes less often is part of the start-up.
const FEWEST_REPEATS: usize = 3;
/// Like transfers take up to this many times as long as the quickest, with no wait in them.
const TRANSFER_SPREAD: f64 = 1.25;

pub struct StepTimes {
    /// For each peer, for each step. From a trace it is the exposed time.
    pub times_us: Vec<Vec<f64>>,
    pub step_us: Option<f64>,
    /// Whether the record marks its steps.
    pub are_marked: bool,
    /// If waits in several groups at once may each have counted: for each peer and step, what its calls took beyond the same
    /// calls of the quickest peer.
    pub own_waits_us: Option<Vec<Vec<f64>>>,
}

impl StepTimes {
    pub fn of(job: &Job, shapes: &[GroupShape], peers: &[&Process]) -> Option<Self> {
        Self::of_marked_steps(peers).or_else(|| Self::of_repeats(job, shapes, peers))
    }

    fn of_marked_steps(peers: &[&Process]) -> Option<Self> {
        let exposed = |process: &&Process| {
            let mut by_number = BTreeMap::<u64, f64>::new();
            for kernel in process.record.calls.iter().filter_map(|call| call.kernel.as_deref()) {
                let Some(step) = kernel.step else { continue };
                *by_number.entry(process.record.steps[step as usize].number).or_default() +=
                    kernel.exposed_us;
            }
            by_number
        };
        let exposed = Vec::from_iter(peers.iter().map(exposed));
        let common = Vec::from_iter(
            exposed[0].keys().filter(|number| exposed.iter().all(|own| own.contains_key(number))),
        );
        let steps = peers.iter().flat_map(|process| &process.record.steps);
        let step_us =
            median(steps.filter(|step| common.contains(&&step.number)).map(|step| step.span.duration_us()))?;
        let times_us = exposed.iter().map(|own| common.iter().map(|number| own[number]).collect()).collect();
        Some(Self { times_us, step_us: Some(step_us), are_marked: true, own_waits_us: None })
    }

    /// The rarest call that recurs is taken to come once in a step. The calls that every peer timed are cut into as
    /// many parts, and the first is dropped, since it may hold the start-up.
    fn of_repeats(job: &Job, shapes: &[GroupShape], peers: &[&Process]) -> Option<Self> {
        let series: Vec<_> = peers.par_iter().map(|process| timed_series(job, process)).collect();
        let mut common = BTreeMap::<Series, Vec<u64>>::new();
        for (key, calls) in &series[0] {
            let mut numbers = Vec::from_iter(calls.iter().filter_map(|call| call.sequence));
            numbers.dedup();
            for own in &series[1..] {
                let mut calls = own.get(key).into_iter().flatten().peekable();
                numbers.retain(|&number| {
                    while calls.next_if(|call| call.sequence < Some(number)).is_some() {}
                    calls.peek().is_some_and(|call| call.sequence == Some(number))
                });
            }
            common.insert(*key, numbers);
        }
        let steps = repeats(&series[0], &common)?;
        // A rank may have waited in calls that the others lack, and would then seem late.
        let recurring = series.iter().flatten().filter(|(_, calls)| calls.len() >= steps);
        let is_common = |key| common.get(key).is_some_and(|numbers| numbers.len() >= steps);
        if !BTreeSet::from_iter(recurring.map(|(key, _)| key)).into_iter().all(is_common) {
            return None;
        }
        common.retain(|_, numbers| numbers.len() >= steps);

        let buckets_of = |key: &Series| {
            let shape = shapes.iter().find(|shape| shape.index == Some(key.0))?;
            Buckets::of(shape, key.1, &Vec::from_iter(series.iter().map(|own| &own[key][..])))
        };
        let buckets = Vec::from_iter(common.keys().map(buckets_of));
        let times_us = |(process, own): (&&Process, &BTreeMap<Series, Vec<&Call>>)| {
            let mut times_us = vec![0.0; steps];
            for ((key, numbers), buckets) in common.iter().zip(&buckets) {
                for of_step in
                    Vec::from_iter(with_steps(&own[key], numbers, steps)).chunk_by(|a, b| a.0 == b.0)
                {
                    let calls = of_step.iter().map(|&(_, call)| call);
                    times_us[of_step[0].0] += match buckets {
                        Some(buckets) => buckets.time_us(job, process, &Vec::from_iter(calls)),
                        None => calls.map(time_us).sum(),
                    };
                }
            }
            times_us.split_off(1)
        };
        let mut ends_us = vec![0.0_f64; steps];
        for (step, call) in
            common.iter().flat_map(|(key, numbers)| with_steps(&series[0][key], numbers, steps))
        {
            ends_us[step] = ends_us[step].max(call.issued_us.unwrap_or(0.0));
        }
        Some(Self {
            times_us: peers.par_iter().zip(&series).map(times_us).collect(),
            step_us: median(ends_us.windows(2).map(|pair| pair[1] - pair[0])).filter(|us| *us > 0.0),
            are_marked: false,
            own_waits_us: (BTreeSet::from_iter(common.keys().map(|(shape, _)| shape)).len() > 1)
                .then(|| own_waits_us(&series, &common, steps)),
        })
    }
}

fn own_waits_us(
    series: &[BTreeMap<Series, Vec<&Call>>],
    common: &BTreeMap<Series, Vec<u64>>,
    steps: usize,
) -> Vec<Vec<f64>> {
    let mut waits_us = vec![vec![0.0; steps]; series.len()];
    for (key, numbers) in common {
        let times_us = |own: &BTreeMap<Series, Vec<&Call>>| {
            let mut times_us = vec![0.0; numbers.len()];
            with_steps(&own[key], numbers, numbers.len())
                .for_each(|(at, call)| times_us[at] += time_us(call));
            times_us
        };
        let times_us: Vec<_> = series.par_iter().map(times_us).collect();
        for at in 0..numbers.len() {
            let least_us = times_us.iter().map(|own| own[at]).fold(f64::INFINITY, f64::min);
            for (waits_us, own) in waits_us.iter_mut().zip(&times_us) {
                waits_us[at * steps / numbers.len()] += (own[at] - TRANSFER_SPREAD * least_us).max(0.0);
            }
        }
    }
    waits_us.into_iter().map(|mut own| own.split_off(1)).collect()
}

fn time_us(call: &Call) -> f64 {
    call.kernel.as_ref().map(|it| it.exposed_us).or(call.duration_us).unwrap_or(0.0)
}

/// The calls that have one of these numbers, each with its step.
fn with_steps<'a>(
    calls: &[&'a Call],
    numbers: &[u64],
    steps: usize,
) -> impl Iterator<Item = (usize, &'a Call)> {
    let position = |call: &Call| numbers.binary_search(&call.sequence?).ok();
    calls.iter().filter_map(move |&call| Some((position(call)? * steps / numbers.len(), call)))
}

/// A shape of group, and an operation.
type Series = (usize, Operation);

fn timed_series<'a>(job: &Job, process: &Process<'a>) -> BTreeMap<Series, Vec<&'a Call>> {
    let mut series = BTreeMap::<Series, Vec<&Call>>::new();
    for call in process.record.calls.iter().filter(|call| call.duration_us.is_some()) {
        if let Some(shape) = job.shape_of(process, call) {
            // Peers that exchange send and receive in opposite orders, under the same numbers.
            let operation =
                if call.operation.is_send_or_recv() { Operation::Send(None) } else { kind(call.operation) };
            series.entry((shape, operation)).or_default().push(call);
        }
    }
    series.values_mut().for_each(|calls| calls.sort_by_key(|call| call.sequence));
    series
}

/// How often the rarest call comes, of those that go on after the start-up.
fn repeats(series: &BTreeMap<Series, Vec<&Call>>, common: &BTreeMap<Series, Vec<u64>>) -> Option<usize> {
    let halfway_us = median(series.values().flatten().filter_map(|call| call.issued_us));
    let mut counts = BTreeMap::<_, (usize, bool)>::new();
    for (key, calls) in series {
        let is_common =
            |call: &&&Call| call.sequence.is_some_and(|number| common[key].binary_search(&number).is_ok());
        for call in calls.iter().filter(is_common) {
            let sizes_vary = call.operation != key.1 && !call.operation.is_send_or_recv();
            let (count, goes_on) = counts.entry((key, call.bytes.filter(|_| !sizes_vary))).or_default();
            (*count, *goes_on) = (*count + 1, *goes_on || call.issued_us >= halfway_us);
        }
    }
    counts
        .into_values()
        .filter(|&(count, goes_on)| goes_on && count >= FEWEST_REPEATS)
        .map(|(count, _)| count)
        .min()
}
