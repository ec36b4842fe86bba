//! Ranks that lose time inside their calls.
//!
//! A bad link slows a call on all its members alike, so one group cannot say whose it is. But like groups can be held
//! against each other, and a rank that two slow groups share is the cause of both.

use std::collections::{BTreeMap, BTreeSet};

use collbench_analysis::statistics::lower_median;
use collbench_records::Operation;
use rayon::prelude::*;

use crate::join::Job;
use crate::late::LEAST_SHARE;
use crate::parallelism::BULK_BYTES;
use crate::{Evidence, Note, SlowGroup, Suspect};

/// A slow group's transfers take at least this many times as long as the median group's.
const LEAST_RATIO: f64 = 1.5;
const FEWEST_CALLS: usize = 3;

/// The median transfer time and the count of a group's calls of each operation and size.
type Transfers = BTreeMap<(Operation, u64), (f64, usize)>;

pub fn judge(job: &Job, notes: &mut Vec<Note>) -> Vec<Suspect> {
    let slow = slow_groups(job);
    let mut of_rank = BTreeMap::<u32, Vec<&SlowGroup>>::new();
    for group in &slow {
        group.members.iter().for_each(|&rank| of_rank.entry(rank).or_default().push(group));
    }
    // Two groups with the same members are no more evidence than one.
    of_rank.retain(|_, groups| groups.iter().any(|group| group.members != groups[0].members));
    // Where slow groups cross in several ranks, some of those are healthy.
    let is_only_one =
        |group: &&SlowGroup| group.members.iter().filter(|rank| of_rank.contains_key(rank)).count() == 1;
    let named = BTreeSet::from_iter(
        of_rank.iter().filter(|(_, groups)| groups.iter().any(is_only_one)).map(|(rank, _)| *rank),
    );
    let unexplained = slow.iter().filter(|group| !group.members.iter().any(|rank| named.contains(rank)));
    notes.extend(unexplained.cloned().map(Note::SlowGroup));
    let suspect = |rank: u32| {
        Suspect::new(rank, Evidence::Slow { groups: of_rank[&rank].iter().copied().cloned().collect() })
    };
    named.into_iter().map(suspect).collect()
}

fn slow_groups(job: &Job) -> Vec<SlowGroup> {
    let transfers: Vec<_> =
        (0..job.groups.len()).into_par_iter().map(|group| transfers(job, group)).collect();
    let mut of_shape = BTreeMap::<_, Vec<f64>>::new();
    for (group, transfers) in job.groups.iter().zip(&transfers) {
        transfers.iter().for_each(|(call, (us, _))| {
            of_shape.entry((group.shape, group.nodes, *call)).or_default().push(*us)
        });
    }
    let usual_us =
        BTreeMap::from_iter(of_shape.into_iter().filter_map(|(key, each)| Some((key, lower_median(each)?))));

    let slow = |(group, transfers): (&crate::join::Group, &Transfers)| {
        let own_us: f64 = transfers.values().map(|(us, count)| us * *count as f64).sum();
        let usual = transfers
            .iter()
            .map(|(call, (_, count))| usual_us[&(group.shape, group.nodes, *call)] * *count as f64);
        let usual_us: f64 = usual.sum();
        let record = job.processes[group.processes[0]].record;
        let mut issued_us =
            record.calls.iter().filter(|call| call.duration_us.is_some()).filter_map(|call| call.issued_us);
        let extent_us =
            issued_us.next().zip(issued_us.next_back()).map_or(0.0, |(first_us, last_us)| last_us - first_us);
        let matters = usual_us > 0.0
            && own_us >= LEAST_RATIO * usual_us
            && own_us - usual_us >= LEAST_SHARE * extent_us;
        matters.then(|| SlowGroup {
            name: group.name.into(),
            members: group.members.to_vec(),
            ratio: own_us / usual_us,
            extra_us_per_step: (!record.steps.is_empty())
                .then(|| (own_us - usual_us) / record.steps.len() as f64),
        })
    };
    job.groups.iter().zip(&transfers).filter_map(slow).collect()
}

/// Only of calls that every member timed, since the one without a record may have come late.
fn transfers(job: &Job, group: usize) -> Transfers {
    let process = &job.processes[job.groups[group].processes[0]];
    let mut each = BTreeMap::<_, Vec<f64>>::new();
    for call in process.collectives(group) {
        let times = job.times(process, call).filter(|times| times.members == job.size_of(group) as usize);
        if let Some((bytes, times)) = call.bytes.filter(|bytes| *bytes >= BULK_BYTES).zip(times) {
            each.entry((call.operation, bytes)).or_default().push(times.least_us);
        }
    }
    each.retain(|_, times_us| times_us.len() >= FEWEST_CALLS);
    each.into_iter()
        .filter_map(|(call, times_us)| Some((call, (lower_median(times_us.clone())?, times_us.len()))))
        .collect()
}
