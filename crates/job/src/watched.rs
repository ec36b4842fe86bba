//! A hang in the records of `watch`. They are judged as dumps are, but they know more: which ranks have passed the
//! threshold, and whose process has stopped. And one watcher has only its own node's.

use std::collections::BTreeSet;

use collbench_records::Liveness;

use crate::join::Job;
use crate::{Cause, Evidence, Hang, Suspect, hang};

pub fn judge(job: &Job) -> Option<(Hang, Vec<Suspect>)> {
    let ranks_that_are = |liveness| {
        let records = job.processes.iter().map(|process| process.record);
        Vec::from_iter(records.filter(|record| record.liveness == liveness).filter_map(|record| record.rank))
    };
    ranks_that_are(Liveness::Stalled).first()?;
    let (mut hang, mut suspects) = hang::judge(job, None, &mut Vec::new())?;
    let silent = ranks_that_are(Liveness::Silent);
    for suspect in suspects.iter_mut().filter(|suspect| silent.contains(&suspect.rank)) {
        *suspect = Suspect::new(suspect.rank, Evidence::Silent);
    }
    if suspects.is_empty() && !silent.is_empty() {
        suspects.extend(silent.iter().map(|&rank| Suspect::new(rank, Evidence::Silent)));
        hang.waits.iter_mut().for_each(|wait| wait.waiting.retain(|rank| !silent.contains(rank)));
        hang.waits.retain(|wait| !wait.waiting.is_empty());
        let waiting = BTreeSet::from_iter(hang.waits.iter().flat_map(|wait| &wait.waiting)).len();
        hang.cause = Cause::Ranks { ranks: silent, waiting };
    } else if suspects.is_empty() && job.processes.len() < job.world as usize {
        // A group's members without a record are not known, so it would seem that all have come to the call.
        hang.cause = Cause::Unknown;
    }
    Some((hang, suspects))
}
