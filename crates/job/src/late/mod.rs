//! Ranks that come late to their calls.
//!
//! Ranks that do the same work take equally long over a step, and whatever one needs less for itself it spends waiting
//! in some call. So the late rank is the one with the least time in communication, summed over all its groups. That
//! compares no clocks, and clears a rank that is late in one group because it waited in another.

mod buckets;
mod peers;
mod steps;

use std::collections::BTreeMap;
use std::f64::consts::SQRT_2;

use collbench_analysis::statistics::{
    Trusted, chance_of_at_least, critical_value, median, robust_deviation, student_factor, upper_median,
};
use collbench_records::Source;

use crate::join::{Job, Process};
use crate::{CallName, Evidence, GroupShape, Lateness, Note, Suspect};
use steps::StepTimes;

/// A delay counts from this share of a step, since healthy GPUs differ by a few percent.
pub const LEAST_SHARE: f64 = 0.05;
/// Hosts jitter by milliseconds, so it must also be this long, or else a third of a short step.
const CLEAR_DELAY_US: f64 = 5_000.0;
const LEAST_DELAY_US: f64 = 2_000.0;
/// Over so many steps jitter averages out, so a shorter delay counts too if it is steady.
const MANY_STEPS: usize = 50;
/// From so many peers on, their scatter is known.
const MANY_PEERS: usize = 8;
/// Jitter passes for a delay in about one job of a hundred.
const CHANCES_FOR_EACH_PEER: usize = 25;
/// With fewer degrees of freedom, Student's factor would pass all bounds.
const LEAST_FREEDOM: usize = 2;
/// A delay of this share of a step is never put down to jitter.
const MOST_JITTER: f64 = 1.0 / 3.0;
/// A late rank's own calls take at most this share of its delay longer than the quickest peer's.
const MOST_OWN_WAIT: f64 = 0.2;
/// The chance that a rank is named for delays that befall all ranks alike.
const FALSE_ALARM: f64 = 1e-3;

/// `None` if no two ranks of these records can be compared.
pub fn judge(job: &Job, shapes: &[GroupShape], notes: &mut Vec<Note>) -> Option<Vec<Suspect>> {
    let mut suspects = None;
    for peers in peers::peers(job, shapes) {
        let peers = Vec::from_iter(peers.into_iter().map(|index| &job.processes[index]));
        let Some(steps) = StepTimes::of(job, shapes, &peers) else { continue };
        let suspects = suspects.get_or_insert_with(Vec::new);
        let steady = |index: usize| steadily_late_call(job, peers[index]);
        let delays = Delays::of(&steps);
        let [late, doubtful] = late_peers(&steps, &delays, |index| steady(index).map_or(0.0, |(_, us)| us));
        let (late, waiting): (Vec<_>, Vec<_>) =
            late.into_iter().partition(|peer| !waits_itself(&steps, &delays, peer));
        let ranks = |found: &[(usize, Vec<f64>)]| {
            Vec::from_iter(found.iter().filter_map(|(index, _)| peers[*index].record.rank))
        };
        // Those whose wait for a late rank counted twice would seem to wait for most.
        let most_are_late = most_are_late(&delays, &peers)
            .filter(|_| steps.own_waits_us.is_none() || late.is_empty() && waiting.is_empty());
        // Inspector may lack sends and all-to-alls. A rank that waits in those seems as late as the one that it waits for.
        if job.source == Source::Inspector && (late.len() > 1 || most_are_late.is_some()) {
            notes.extend((!late.is_empty()).then(|| Note::LateOrWaiting(ranks(&late))));
            return None;
        }
        notes.extend(most_are_late);
        if late.is_empty() {
            notes.extend((!waiting.is_empty()).then(|| Note::LateAndWaiting(ranks(&waiting))));
            notes.extend(late_by_an_unknown_share(&steps, &delays, &peers).filter(|_| waiting.is_empty()));
        }
        notes.extend(doubtful.into_iter().filter_map(|(index, delays_us)| {
            Some(Note::WithinJitter { rank: peers[index].record.rank?, waited_us: median(delays_us)? })
        }));
        for (index, delays_us) in late {
            let rank = peers[index].record.rank?;
            let waited_us = median(delays_us.iter().copied())?;
            let is_short = waited_us < clear_delay_us(&steps);
            match steps.times_us[index].len() {
                // Ranks start their profilers at different moments.
                1 => notes.push(Note::LateOnce { rank, waited_us }),
                count => suspects.push(Suspect::new(
                    rank,
                    Evidence::Late(Lateness {
                        waited_us,
                        step_us: steps.step_us,
                        late_steps: delays_us.len(),
                        steps: count,
                        has_steps: steps.are_marked,
                        is_short,
                        latest: match is_short {
                            true => steady(index),
                            false => latest_call(job, peers[index], delays_us.len()),
                        },
                        extra_compute_us: extra_compute_us(&peers, index),
                    }),
                )),
            }
        }
    }
    suspects
}

/// For each peer and step, how much less it waits than the middle peer does.
struct Delays {
    by_peer_us: Vec<Vec<f64>>,
    /// What the peers' scatter explains.
    beyond_scatter_us: f64,
    /// From this on, a delay counts.
    least_us: f64,
    /// How far jitter from step to step may move a peer's typical delay.
    by_chance_us: f64,
}

impl Delays {
    fn of(steps: &StepTimes) -> Self {
        let (peers, count) = (steps.times_us.len(), steps.times_us[0].len());
        let usual = |step: usize| upper_median(steps.times_us.iter().map(|own| own[step])).unwrap_or(0.0);
        let usual_us = Vec::from_iter((0..count).map(usual));
        let leads_us = |own: &Vec<f64>| {
            Vec::from_iter(usual_us.iter().zip(own).map(|(usual_us, own_us)| usual_us - own_us))
        };
        let by_peer_us = Vec::from_iter(steps.times_us.iter().map(leads_us));

        let typical_us = by_peer_us.iter().filter_map(|own| median(own.iter().copied()));
        let scatter_us =
            robust_deviation(typical_us, Trusted::HALF).filter(|_| peers >= MANY_PEERS).unwrap_or(0.0);
        let share_us = match steps.step_us {
            Some(step_us) => LEAST_SHARE * step_us,
            None => median(usual_us.iter().copied()).unwrap_or(0.0) / 2.0,
        };
        let beyond_scatter_us = critical_value(peers) * scatter_us;
        // Waits that count twice scatter too, and the more so the later a rank is.
        let most_us = steps.step_us.map_or(f64::INFINITY, |step_us| MOST_JITTER * step_us);
        let beyond_scatter_us =
            if steps.own_waits_us.is_some() { beyond_scatter_us.min(most_us) } else { beyond_scatter_us };
        let least_us = share_us.max(clear_delay_us(steps)).max(beyond_scatter_us);

        let by_chance_us = reach_of_jitter_us(&steps.times_us).min(most_us);
        Self { by_peer_us, beyond_scatter_us, least_us, by_chance_us }
    }
}

/// How far a peer's typical time may lie from the others' by chance, going by how that changes from step to step.
fn reach_of_jitter_us(times_us: &[Vec<f64>]) -> f64 {
    let (peers, steps) = (times_us.len(), times_us[0].len());
    let sums_us = Vec::from_iter((0..steps).map(|step| times_us.iter().map(|own| own[step]).sum::<f64>()));
    let over_others_us =
        |own: &[f64], step: usize| own[step] - (sums_us[step] - own[step]) / (peers - 1) as f64;
    let change_us =
        |own: &[f64], step: usize| (over_others_us(own, step) - over_others_us(own, step - 1)) / SQRT_2;
    let changes_us = times_us.iter().flat_map(|own| (1..steps).map(|step| change_us(own, step)));
    let jitter_us = robust_deviation(changes_us, Trusted::FOUR_FIFTHS).unwrap_or(0.0);
    // Few are trimmed, so each is a whole degree of freedom.
    let freedom = ((peers - 1) * (steps - 1)).max(LEAST_FREEDOM);
    let critical = critical_value(CHANCES_FOR_EACH_PEER * peers);
    critical * student_factor(2 * freedom, critical) * jitter_us / (steps as f64).sqrt()
}

fn is_most(some: usize, all: usize) -> bool {
    4 * some >= 3 * all
}

/// Where the middle peer is late itself, that shows only in the few that wait for it.
fn most_are_late(delays: &Delays, peers: &[&Process]) -> Option<Note> {
    let least_us = delays.least_us.max(delays.by_chance_us);
    let waits =
        |own: &[f64]| own.len() > 1 && is_most(own.iter().filter(|&&us| -us >= least_us).count(), own.len());
    let waiting = Vec::from_iter(delays.by_peer_us.iter().zip(peers).filter(|(own, _)| waits(own)));
    let waited_us = -median(waiting.iter().flat_map(|(own, _)| own.iter().copied()))?;
    Some(Note::MostAreLate {
        waiting: waiting.iter().filter_map(|(_, peer)| peer.record.rank).collect(),
        waited_us,
    })
}

/// Where waits may count twice, a peer that only passes a delay on seems late too. But unlike the late one, it has waited.
fn waits_itself(steps: &StepTimes, delays: &Delays, (index, late_us): &(usize, Vec<f64>)) -> bool {
    let Some(waits_us) = &steps.own_waits_us else { return false };
    let (delay_us, least_us) =
        (late_us.iter().sum::<f64>(), late_us.iter().copied().fold(f64::INFINITY, f64::min));
    // A delay is shorter than a step. Otherwise these are parts of steps, and it may have waited in any.
    let are_parts = steps.step_us.is_none_or(|step_us| delay_us > step_us * late_us.len() as f64);
    let counts = |step: &usize| are_parts || delays.by_peer_us[*index][*step] >= least_us;
    let waited_us = |own: &Vec<f64>| (0..own.len()).filter(counts).map(|step| own[step]).sum::<f64>();
    let of_any_us = waits_us.iter().map(waited_us).fold(f64::INFINITY, f64::min);
    waited_us(&waits_us[*index])
        > (MOST_OWN_WAIT * delay_us).min(of_any_us + delays.least_us * late_us.len() as f64)
}

/// Without a clock, a delay must be large beside the time in communication. One that is only steady leaves the question open.
fn late_by_an_unknown_share(steps: &StepTimes, delays: &Delays, peers: &[&Process]) -> Option<Note> {
    let scatter_us = if steps.own_waits_us.is_some() { 0.0 } else { delays.beyond_scatter_us };
    let least_us = CLEAR_DELAY_US.max(scatter_us).max(delays.by_chance_us);
    let is_steady =
        |own: &[f64]| own.len() > 1 && is_most(own.iter().filter(|&&us| us >= least_us).count(), own.len());
    let steady =
        delays.by_peer_us.iter().zip(peers).filter(|(own, _)| steps.step_us.is_none() && is_steady(own));
    let found = steady.filter_map(|(own, peer)| Some((peer.record.rank?, median(own.iter().copied())?)));
    found.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(rank, waited_us)| Note::UnknownShare { rank, waited_us })
}

/// The late peers, and those that may be late only by jitter. Each has its delay in each step in which it is late.
fn late_peers(
    steps: &StepTimes,
    delays: &Delays,
    steady_delay_us: impl Fn(usize) -> f64,
) -> [Vec<(usize, Vec<f64>)>; 2] {
    let (peers, count) = (steps.times_us.len(), steps.times_us[0].len());
    let Delays { beyond_scatter_us, least_us, by_chance_us, .. } = *delays;
    let mut delays_us = delays.by_peer_us.clone();
    let least_steady_us =
        steps.step_us.filter(|_| count >= MANY_STEPS).map(|us| (LEAST_SHARE * us).max(beyond_scatter_us));
    let is_most_steps = |delays: usize| is_most(delays, count);
    for (index, own) in delays_us.iter_mut().enumerate() {
        // A host that is behind delays every call of a step, so the sum alone would overstate a short delay.
        let is_steady = |least_us: &f64| {
            is_most_steps(own.iter().filter(|us| *us >= least_us).count())
                && steady_delay_us(index) >= *least_us
        };
        let least_us = least_steady_us.filter(is_steady).unwrap_or(least_us);
        own.retain(|delay_us| *delay_us >= least_us);
    }

    let all_delays: usize = delays_us.iter().map(Vec::len).sum();
    let is_habit = |index: usize, own_us: &[f64]| {
        let delays = own_us.len();
        let is_beyond_chance =
            || chance_of_at_least(delays, all_delays, 1.0 / peers as f64) * (peers as f64) < FALSE_ALARM;
        // Where all calls are alike, each passes for a step, and a rank is late in few of them.
        let outweighs_calls =
            || !steps.are_marked && own_us.iter().sum::<f64>() > steps.times_us[index].iter().sum();
        (is_most_steps(delays) && median(own_us.iter().copied()) > Some(by_chance_us))
            || (delays >= 3 && (10 * delays >= count || outweighs_calls()) && is_beyond_chance())
    };
    let (late, mut doubtful): (Vec<_>, Vec<_>) =
        delays_us.into_iter().enumerate().partition(|(index, own)| is_habit(*index, own));
    doubtful.retain(|(_, own)| is_most_steps(own.len()));
    [late, doubtful]
}

/// From this length on, a delay is no jitter.
fn clear_delay_us(steps: &StepTimes) -> f64 {
    steps.step_us.map_or(CLEAR_DELAY_US, |step_us| (step_us / 3.0).clamp(LEAST_DELAY_US, CLEAR_DELAY_US))
}

/// The recurring kind of call to which it comes latest, and its median delay there.
fn steadily_late_call(job: &Job, process: &Process) -> Option<(CallName, f64)> {
    let mut kinds = BTreeMap::new();
    for call in &process.record.calls {
        let delay_us = job.times(process, call).zip(call.duration_us).map(|(times, us)| times.usual_us - us);
        kinds
            .entry((call.group, call.operation, call.bytes))
            .or_insert((call, Vec::new()))
            .1
            .extend(delay_us);
    }
    let recurring = kinds.into_values().filter(|(_, delays_us)| delays_us.len() >= MANY_STEPS / 2);
    let medians = recurring.filter_map(|(call, delays_us)| Some((call, median(delays_us)?)));
    let (call, delay_us) = medians.max_by(|one, other| one.1.total_cmp(&other.1))?;
    Some((CallName { sequence: None, ..job.name(process, call) }, delay_us))
}

/// The middle one of the `steps` calls to which it came latest.
fn latest_call(job: &Job, process: &Process, steps: usize) -> Option<(CallName, f64)> {
    let calls = process.record.calls.iter();
    let mut delays = Vec::from_iter(
        calls.filter_map(|call| Some((job.times(process, call)?.usual_us - call.duration_us?, call))),
    );
    delays.sort_by(|one, other| other.0.total_cmp(&one.0));
    let &(delay_us, call) = delays.get(steps / 2)?;
    Some((CallName { sequence: None, ..job.name(process, call) }, delay_us))
}

fn extra_compute_us(peers: &[&Process], index: usize) -> Option<f64> {
    let per_step = |process: &Process| {
        let steps = process.record.steps.len();
        process.record.compute_us.filter(|_| steps > 0).map(|us| us / steps as f64)
    };
    let others = peers.iter().enumerate().filter(|(other, _)| *other != index);
    Some(per_step(peers[index])? - median(others.filter_map(|(_, process)| per_step(process)))?)
}
