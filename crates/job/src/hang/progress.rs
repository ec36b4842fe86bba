//! How far each rank had come when it wrote its dump. A dump may lack its oldest calls or all finished ones, so the
//! absence of a call proves nothing by itself.

use std::collections::BTreeSet;

use collbench_records::{Call, Counters, Liveness, State};

use crate::join::{Job, Process, needs_all};

pub struct Dumps<'j, 'a> {
    pub job: &'j Job<'a>,
    /// Each process's unfinished calls, the oldest first.
    pub unfinished: Vec<Vec<&'a Call>>,
    /// The highest sequence number of each group in any dump.
    newest: Vec<u64>,
}

/// Where a member stands with one collective.
#[derive(Clone, Copy)]
pub enum Progress<'a> {
    Finished,
    /// Without the call if the dump has forgotten it.
    Unfinished(Option<&'a Call>),
    NotIssued,
    Unknown,
    NoDump,
}

impl<'j, 'a> Dumps<'j, 'a> {
    pub fn of(job: &'j Job<'a>) -> Self {
        let newest = |(index, group): (usize, &crate::join::Group)| {
            let last = |&process: &usize| job.processes[process].collectives(index).last()?.sequence;
            group.processes.iter().filter_map(last).max().unwrap_or(0)
        };
        let newest = job.groups.iter().enumerate().map(newest).collect();
        Self { job, unfinished: job.processes.iter().map(unfinished).collect(), newest }
    }

    /// The call that a rank is in, or would run next. `None` without a dump too.
    pub fn oldest(&self, rank: u32) -> Option<&'a Call> {
        self.unfinished[self.job.index_of(rank)?].first().copied()
    }

    /// Whether it left a dump, and waits for nobody.
    pub fn is_idle(&self, rank: u32) -> bool {
        self.job.index_of(rank).is_some_and(|index| self.unfinished[index].is_empty())
    }

    pub fn ranks_that_are(&self, liveness: Liveness) -> impl Iterator<Item = u32> {
        let records = self.job.processes.iter().map(|process| process.record);
        records.filter(move |record| record.liveness == liveness).filter_map(|record| record.rank)
    }

    /// The ranks that had not issued a call which another has finished. No single moment is like that.
    pub fn outdated(&self) -> Vec<u32> {
        let mut ranks = BTreeSet::new();
        // Some versions count a batch of sends as a collective, on the ranks that take part.
        for (index, group) in self.job.groups.iter().enumerate().filter(|(_, group)| !group.has_sends) {
            let last_finished = |&process: &usize| {
                let mut calls = self.job.processes[process].collectives(index).iter();
                calls.rfind(|call| call.state == State::Completed && needs_all(call.operation))?.sequence
            };
            let Some(last) = group.processes.iter().filter_map(last_finished).max() else { continue };
            let is_outdated = |&&rank: &&u32| matches!(self.progress(rank, index, last), Progress::NotIssued);
            ranks.extend(group.members.iter().filter(is_outdated));
        }
        ranks.into_iter().collect()
    }

    pub fn progress(&self, rank: u32, group: usize, sequence: u64) -> Progress<'a> {
        let Some(index) = self.job.index_of(rank) else { return Progress::NoDump };
        let process = &self.job.processes[index];
        let calls = process.collectives(group);
        let from = calls.partition_point(|call| call.sequence < Some(sequence));
        // A group's collectives run in order.
        if calls[from..].iter().any(|call| call.state == State::Completed) {
            return Progress::Finished;
        }
        match (calls.get(from), self.counters(process, group)) {
            (Some(call), _) if call.sequence == Some(sequence) && call.state.is_unfinished() => {
                Progress::Unfinished(Some(call))
            }
            // A dump lists only the groups that its rank has used.
            (None, _) if !calls.is_empty() || process.own_index(group).is_none() => Progress::NotIssued,
            (_, None) => Progress::Unknown,
            (None, Some(last)) if last.issued < sequence => Progress::NotIssued,
            (_, Some(last)) if last.completed >= sequence || self.is_idle(rank) => Progress::Finished,
            _ => Progress::Unfinished(None),
        }
    }

    /// Whether the dump is known to hold all of its rank's unfinished collectives.
    pub fn has_forgotten_nothing(&self, rank: u32) -> bool {
        let Some(process) = self.job.index_of(rank).map(|index| &self.job.processes[index]) else {
            return false;
        };
        let holds_all = |&group: &usize| {
            let first = process.collectives(group).first();
            first.is_some_and(|call| call.state == State::Completed)
                || self.counters(process, group).is_some_and(|last| {
                    last.completed + 1 >= first.and_then(|call| call.sequence).unwrap_or(last.issued + 1)
                })
        };
        process.record.calls.first().is_some_and(|call| call.state == State::Completed)
            || process.groups().iter().all(holds_all)
    }

    /// A member's counters, unless they may be those of sends.
    fn counters(&self, process: &Process, group: usize) -> Option<Counters> {
        let counters = process.record.groups[process.own_index(group)?].counters?;
        let is_possible = counters.issued <= self.newest[group] || self.newest[group] == 0;
        (is_possible && !self.job.groups[group].has_sends).then_some(counters)
    }
}

fn unfinished<'a>(process: &Process<'a>) -> Vec<&'a Call> {
    let mut has_completed = vec![false; process.record.groups.len()];
    let mut calls = Vec::new();
    for call in process.record.calls.iter().rev() {
        let Some(group) = call.group else { continue };
        // Sends to different peers finish in any order, but a group's collectives do not.
        let is_passed = !call.operation.is_send_or_recv() && {
            has_completed[group as usize] |= call.state == State::Completed;
            has_completed[group as usize]
        };
        if call.state.is_unfinished() && !is_passed {
            calls.push(call);
        }
    }
    calls.reverse();
    calls
}
