//! The coordinator's state: who has contributed to each group's round, and who has gone. It does no I/O.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use collbench_core::Error;
use collbench_core::event::now_ns;

use super::call_matcher::CallMatcher;
use super::message::{ABSENT, ControlMessage, Delivery, Down, Ending, GroupId, LoggedCall, Up, encode};
use super::names::list;
use super::process_map::{PackedMap, ProcessMap};

/// The group of all processes, whose first round is the joining.
pub const PROCESSES: GroupId = 0;

/// Messages to send, each with the processes that get it.
pub type Outbox = Vec<(Vec<u32>, Down)>;

pub struct CoordinatorState {
    processes: u32,
    groups: HashMap<GroupId, GroupState>,
    gone: BTreeMap<u32, Departure>,
    /// Why the whole job has ended, if it has.
    ended: Option<Ending>,
}

struct Departure {
    error: Error,
    /// A process that says goodbye has finished its work, so nothing under way needs to stop.
    is_sudden: bool,
}

#[derive(Default)]
struct GroupState {
    id: GroupId,
    packed_map: PackedMap,
    process_map: ProcessMap,
    processes: BTreeSet<u32>,
    round: u64,
    contributions: BTreeMap<u32, Vec<ControlMessage>>,
    left: BTreeSet<u32>,
    broken: Option<Error>,
    aborted: bool,
    /// In a group that outlives lost processes, what stands for each lost rank's contribution.
    absent: Option<BTreeMap<u32, Arc<[u8]>>>,
    calls: CallMatcher,
}

impl CoordinatorState {
    pub fn new(processes: u32) -> Self {
        Self { processes, groups: HashMap::new(), gone: BTreeMap::new(), ended: None }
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
                // All ranks run out of patience together, and the first has settled it.
                if round != group.round || group.broken.is_some() {
                    return Ok(());
                }
                match group.stragglers() {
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
                group.answer_matches(out);
                if group.left.len() == group.process_map.len() {
                    self.groups.remove(&id);
                }
            }
            Up::Send { group: id, address, bytes } => {
                let group = self.group_of(from, id, address.from)?;
                let &process =
                    group.process_map.get(address.to as usize).ok_or("a rank that is not in the group")?;
                out.push((vec![process], Down::Send { group: id, address, bytes }));
            }
            // This may come from a helper thread, after the group's last rank has left.
            Up::Calls { group, calls } => {
                self.groups.get_mut(&group).map_or(Ok(()), |group| group.add_calls(from, calls, out))?;
            }
            Up::AwaitMatch { group, rank, ticket } => {
                let group = self.group_of(from, group, rank)?;
                group.calls.wait(rank, ticket);
                group.answer_matches(out);
            }
            Up::MatchOverdue { group, rank } => {
                let group = self.group_of(from, group, rank)?;
                group.calls.overdue(rank).into_iter().for_each(|call| group.fail(&Error::Timeout(call), out));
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
            // A signal reaches every process, and each says so.
            Up::End(_) if self.ended.is_some() => {}
            Up::End(ending) => {
                out.push(((0..self.processes).collect(), Down::End(self.ended.insert(ending).clone())))
            }
            Up::Time => out.push((vec![from], Down::Time { now_ns: now_ns() })),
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
        out.push((vec![process], Down::End(Ending { error: error.clone(), is_wanted: false })));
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
        packed_map: PackedMap,
        out: &mut Outbox,
    ) -> Result<(), &'static str> {
        out.extend(self.ended.clone().map(|ending| (vec![from], Down::End(ending))));
        match self.groups.entry(id) {
            Entry::Occupied(known) => {
                let group = known.into_mut();
                // The process has passed over whatever it was told before it knew the group.
                out.extend(group.broken.clone().map(|error| (vec![from], Down::Broken { group: id, error })));
                out.extend(group.aborted.then(|| (vec![from], Down::Abort { group: id })));
                if group.packed_map != packed_map {
                    group.break_off(&Error::Failed("the ranks disagree on who they are".into()), out);
                }
            }
            Entry::Vacant(new) => {
                let process_map = packed_map.unpack().ok_or("a group that no job can have")?;
                let processes = BTreeSet::from_iter(process_map.iter().copied());
                if processes.last() >= Some(&self.processes) {
                    return Err("a process that is not in the job");
                }
                let gone =
                    Vec::from_iter(processes.iter().filter_map(|process| self.gone.get_key_value(process)));
                let group = new.insert(GroupState {
                    id,
                    calls: CallMatcher::new(process_map.len() as u32),
                    packed_map,
                    process_map,
                    processes,
                    ..GroupState::default()
                });
                gone.into_iter()
                    .for_each(|(&process, departure)| group.note_departure(process, departure, out));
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
    fn contribute(&mut self, rank: u32, messages: Vec<ControlMessage>, out: &mut Outbox) {
        if !self.is_absent(rank) {
            self.contributions.insert(rank, messages);
            self.finish_if_whole(out);
        }
    }

    fn add_calls(&mut self, from: u32, calls: Vec<LoggedCall>, out: &mut Outbox) -> Result<(), &'static str> {
        for call in calls {
            if self.process_map.get(call.rank as usize) != Some(&from) {
                return Err("a rank that is not its own");
            } else if self.aborted {
                break;
            } else if let Err(disagreement) = self.calls.add(call) {
                self.fail(&Error::Failed(disagreement), out);
            }
        }
        self.answer_matches(out);
        Ok(())
    }

    fn answer_matches(&mut self, out: &mut Outbox) {
        if self.aborted {
            return;
        }
        for (rank, ticket) in self.calls.take_matched() {
            out.push((vec![self.process_map[rank as usize]], Down::Matched { group: self.id, rank, ticket }));
        }
        self.calls.hopeless(&self.left).into_iter().for_each(|call| self.fail(&Error::Failed(call), out));
    }

    fn is_absent(&self, rank: u32) -> bool {
        self.absent.as_ref().is_some_and(|absent| absent.contains_key(&rank))
    }

    fn finish_if_whole(&mut self, out: &mut Outbox) {
        let absent = self.absent.as_ref().map_or(0, BTreeMap::len);
        if self.broken.is_some() || self.contributions.len() + absent < self.process_map.len() {
            return;
        }
        let lost = self.absent.iter().flatten().map(|(&from, cause)| Delivery {
            to: ABSENT,
            from,
            bytes: cause.clone(),
        });
        let (mut for_all, mut addressed) = (Vec::new(), BTreeMap::<u32, Vec<Delivery>>::new());
        lost.for_each(|delivery| addressed.entry(self.process_map[0]).or_default().push(delivery));
        for (from, messages) in std::mem::take(&mut self.contributions) {
            for ControlMessage { to, bytes } in messages {
                let delivery = Delivery { to, from, bytes };
                match to.map(|to| self.process_map.get(to as usize)) {
                    None => for_all.push(delivery),
                    Some(Some(&process)) => addressed.entry(process).or_default().push(delivery),
                    Some(None) => {}
                }
            }
        }
        self.round += 1;
        // Most processes get the same answer, which is then encoded and kept once.
        let others = Vec::from_iter(self.processes.iter().copied().filter(|it| !addressed.contains_key(it)));
        for (process, mut own) in addressed {
            own.sort_by_key(|delivery| delivery.to);
            let deliveries = for_all.iter().cloned().chain(own).collect();
            out.push((vec![process], Down::Finished { group: self.id, deliveries }));
        }
        out.push((others, Down::Finished { group: self.id, deliveries: for_all }));
    }

    fn late_ranks(&self) -> impl Iterator<Item = u32> {
        (0..self.process_map.len() as u32)
            .filter(|&rank| !self.contributions.contains_key(&rank) && !self.is_absent(rank))
    }

    /// The processes that the round waits for, if the group can do without them.
    fn stragglers(&self) -> Option<BTreeSet<u32>> {
        let late = BTreeSet::from_iter(self.late_ranks().map(|rank| self.process_map[rank as usize]));
        (self.absent.is_some() && !late.contains(&0)).then_some(late)
    }

    fn give_up(&mut self, rank: u32, round: u64, waited: Duration, out: &mut Outbox) {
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
            let cause: Arc<[u8]> = cause.into();
            for (rank, _) in (0..).zip(self.process_map.iter()).filter(|&(_, &own)| own == process) {
                self.contributions.remove(&rank);
                absent.insert(rank, cause.clone());
            }
            return self.finish_if_whole(out);
        }
        match departure.is_sudden {
            true => self.fail(&departure.error, out),
            false => self.break_off(&departure.error, out),
        }
    }

    fn fail(&mut self, error: &Error, out: &mut Outbox) {
        if !self.aborted {
            self.tell_all(Down::Cause { group: self.id, error: error.clone() }, out);
        }
        self.break_off(error, out);
        self.abort(out);
    }

    fn break_off(&mut self, error: &Error, out: &mut Outbox) {
        if self.broken.is_none() {
            self.broken = Some(error.clone());
            self.tell_all(Down::Broken { group: self.id, error: error.clone() }, out);
        }
    }

    fn abort(&mut self, out: &mut Outbox) {
        if !std::mem::replace(&mut self.aborted, true) {
            self.tell_all(Down::Abort { group: self.id }, out);
        }
    }

    fn tell_all(&self, message: Down, out: &mut Outbox) {
        out.push((self.processes.iter().copied().collect(), message));
    }
}
