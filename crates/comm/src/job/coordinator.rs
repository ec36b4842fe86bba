//! The coordinator's state: who has contributed to each group's round, and who has gone. It does no I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use collbench_core::Error;
use collbench_core::event::now_ns;

use super::message::{ABSENT, ControlMessage, Down, Ending, GroupId, ProcessMap, Up, encode};
use super::names::list;

/// The group of all processes, whose first round is the joining.
pub const PROCESSES: GroupId = 0;

/// Messages to send, each with its process.
pub type Outbox = Vec<(u32, Down)>;

pub struct CoordinatorState {
    processes: u32,
    groups: HashMap<GroupId, GroupState>,
    gone: BTreeMap<u32, Departure>,
}

struct Departure {
    error: Error,
    /// A process that says goodbye has finished its work, so nothing under way needs to stop.
    is_sudden: bool,
}

#[derive(Default)]
struct GroupState {
    id: GroupId,
    process_map: ProcessMap,
    processes: BTreeSet<u32>,
    round: u64,
    contributions: BTreeMap<u32, Vec<ControlMessage>>,
    left: BTreeSet<u32>,
    broken: Option<Error>,
    aborted: bool,
    /// In a group that outlives lost processes, what stands for each lost rank's contribution.
    absent: Option<BTreeMap<u32, ControlMessage>>,
}

impl CoordinatorState {
    pub fn new(processes: u32) -> Self {
        Self { processes, groups: HashMap::new(), gone: BTreeMap::new() }
    }

    /// Takes in a message. The error says why no sound process would have sent it.
    pub fn receive(&mut self, from: u32, message: Up, out: &mut Outbox) -> Result<(), &'static str> {
        match message {
            Up::Open { group, process_map } => self.open(from, group, process_map, out)?,
            Up::Contribute { group, rank, messages } => {
                self.group_of(from, group, rank)?.contribute(rank, messages, out)
            }
            Up::Overdue { group, rank, round, waited } => {
                let group = self.group_of(from, group, rank)?;
                match group.stragglers(round) {
                    Some(late) => late.into_iter().for_each(|process| self.evict(process, waited, out)),
                    None => group.give_up(rank, round, waited, out),
                }
            }
            Up::Left { group: id, rank } => {
                let group = self.group_of(from, id, rank)?;
                group.left.insert(rank);
                if !group.is_absent(rank) {
                    group.break_off(&Error::Failed(format!("rank {rank} has left")), out);
                }
                if group.left.len() == group.process_map.len() {
                    self.groups.remove(&id);
                }
            }
            // A process that has been evicted can no longer end anything.
            Up::Abort { .. } | Up::Fail { .. } | Up::End(_)
                if self.gone.get(&from).is_some_and(|it| it.is_sudden) => {}
            // These two may come from a helper thread, after the group's last rank has left.
            Up::Abort { group } => self.groups.get_mut(&group).into_iter().for_each(|it| it.abort(out)),
            Up::Fail { group, error } => {
                self.groups.get_mut(&group).into_iter().for_each(|group| group.fail(&error, out));
            }
            Up::Outlive { group } => {
                self.groups.get_mut(&group).into_iter().for_each(|it| _ = it.absent.get_or_insert_default());
            }
            Up::End(ending) => out.extend((0..self.processes).map(|to| (to, Down::End(ending.clone())))),
            Up::Time => out.push((from, Down::Time { now_ns: now_ns() })),
            Up::Leave(error) => self.lose(from, error, out),
            Up::Goodbye => {
                let error = Error::Failed(format!("process {from} has left"));
                self.depart(from, Departure { error, is_sudden: false }, out);
            }
        }
        Ok(())
    }

    /// Fails every group of which `process` has a rank, unless it has said goodbye.
    pub fn lose(&mut self, process: u32, error: Error, out: &mut Outbox) {
        self.depart(process, Departure { error, is_sudden: true }, out);
    }

    /// Ends a process that still answers, but whose ranks do not.
    fn evict(&mut self, process: u32, waited: Duration, out: &mut Outbox) {
        let waited = humantime::format_duration(waited);
        let error =
            Error::Failed(format!("lost process {process}: its ranks kept the others waiting for {waited}"));
        out.push((process, Down::End(Ending { error: error.clone(), is_wanted: false })));
        self.lose(process, error, out);
    }

    fn depart(&mut self, process: u32, departure: Departure, out: &mut Outbox) {
        let departure = self.gone.entry(process).or_insert(departure);
        for group in self.groups.values_mut().filter(|group| group.processes.contains(&process)) {
            group.note_departure(process, departure, out);
        }
    }

    fn open(
        &mut self,
        from: u32,
        id: GroupId,
        process_map: ProcessMap,
        out: &mut Outbox,
    ) -> Result<(), &'static str> {
        if process_map.iter().any(|&process| process >= self.processes) {
            return Err("a process that is not in the job");
        }
        let group = self.groups.entry(id).or_insert_with(|| GroupState::new(id, process_map));
        // The process has passed over whatever it was told before it knew the group.
        out.extend(group.broken.clone().map(|error| (from, Down::Broken { group: id, error })));
        out.extend(group.aborted.then_some((from, Down::Abort { group: id })));
        for (process, departure) in &self.gone {
            if group.processes.contains(process) {
                group.note_departure(*process, departure, out);
            }
        }
        Ok(())
    }

    fn group_of(&mut self, from: u32, id: GroupId, rank: u32) -> Result<&mut GroupState, &'static str> {
        let owns_rank = |group: &&mut GroupState| group.process_map.get(rank as usize) == Some(&from);
        self.groups.get_mut(&id).filter(owns_rank).ok_or("a rank that is not its own")
    }
}

impl GroupState {
    fn new(id: GroupId, process_map: ProcessMap) -> Self {
        Self { id, processes: process_map.iter().copied().collect(), process_map, ..Self::default() }
    }

    fn contribute(&mut self, rank: u32, messages: Vec<ControlMessage>, out: &mut Outbox) {
        if !self.is_absent(rank) {
            self.contributions.insert(rank, messages);
            self.finish_if_whole(out);
        }
    }

    fn is_absent(&self, rank: u32) -> bool {
        self.absent.as_ref().is_some_and(|absent| absent.contains_key(&rank))
    }

    fn finish_if_whole(&mut self, out: &mut Outbox) {
        let absent = self.absent.as_ref().map_or(0, BTreeMap::len);
        if self.broken.is_some() || self.contributions.len() + absent < self.process_map.len() {
            return;
        }
        let mut empty = vec![Vec::new(); self.process_map.len()];
        self.absent.iter().flatten().for_each(|(&rank, cause)| empty[rank as usize].push(cause.clone()));
        let mut sorted: BTreeMap<u32, _> = self.processes.iter().map(|&to| (to, empty.clone())).collect();
        for (from, messages) in std::mem::take(&mut self.contributions) {
            for message in messages {
                let deliver =
                    |contributions: &mut Vec<Vec<_>>| contributions[from as usize].push(message.clone());
                match message.to.map(|to| self.process_map.get(to as usize)) {
                    None => sorted.values_mut().for_each(deliver),
                    Some(process) => process.and_then(|it| sorted.get_mut(it)).into_iter().for_each(deliver),
                }
            }
        }
        self.round += 1;
        for (to, contributions) in sorted {
            out.push((to, Down::Finished { group: self.id, contributions }));
        }
    }

    fn late_ranks(&self) -> impl Iterator<Item = u32> {
        (0..self.process_map.len() as u32)
            .filter(|&rank| !self.contributions.contains_key(&rank) && !self.is_absent(rank))
    }

    /// The processes that `round` waits for, if the group can do without them.
    fn stragglers(&self, round: u64) -> Option<BTreeSet<u32>> {
        let late = BTreeSet::from_iter(self.late_ranks().map(|rank| self.process_map[rank as usize]));
        let is_waiting = round == self.round && self.broken.is_none();
        (is_waiting && self.absent.is_some() && !late.contains(&0)).then_some(late)
    }

    fn give_up(&mut self, rank: u32, round: u64, waited: Duration, out: &mut Outbox) {
        if round != self.round {
            return;
        }
        let late = self.late_ranks();
        let waited = humantime::format_duration(waited);
        let message = match (self.id, round) {
            (PROCESSES, 0) => format!("{} did not join within {waited}", list("process", "processes", late)),
            (PROCESSES, _) => {
                format!("process {rank} waited {waited} for {}", list("process", "processes", late))
            }
            _ => format!("rank {rank} waited {waited} for {} to join a call", list("rank", "ranks", late)),
        };
        self.break_off(&Error::Timeout(message), out);
    }

    fn note_departure(&mut self, process: u32, departure: &Departure, out: &mut Outbox) {
        let cause = encode(&departure.error).ok().filter(|_| departure.is_sudden);
        if let Some((absent, cause)) = self.absent.as_mut().zip(cause) {
            let cause = ControlMessage { to: ABSENT, bytes: cause.into() };
            for (rank, _) in (0..).zip(self.process_map.iter()).filter(|&(_, &own)| own == process) {
                self.contributions.remove(&rank);
                absent.insert(rank, cause.clone());
            }
            return self.finish_if_whole(out);
        }
        self.break_off(&departure.error, out);
        if departure.is_sudden {
            self.abort(out);
        }
    }

    fn fail(&mut self, error: &Error, out: &mut Outbox) {
        self.break_off(error, out);
        self.abort(out);
    }

    fn break_off(&mut self, error: &Error, out: &mut Outbox) {
        if self.broken.is_none() {
            self.broken = Some(error.clone());
            self.tell_all(&Down::Broken { group: self.id, error: error.clone() }, out);
        }
    }

    fn abort(&mut self, out: &mut Outbox) {
        if !std::mem::replace(&mut self.aborted, true) {
            self.tell_all(&Down::Abort { group: self.id }, out);
        }
    }

    fn tell_all(&self, message: &Down, out: &mut Outbox) {
        out.extend(self.processes.iter().map(|&to| (to, message.clone())));
    }
}
