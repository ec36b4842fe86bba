//! How the ranks of a job find each other and agree: rounds of control messages in which every rank takes part.
//!
//! Process 0 coordinates, and every other process has one connection to it. Messages are bytes even between
//! ranks of one process, so that nothing above this module can come to depend on shared memory.

mod clock;
mod connection;
mod control_thread;
mod coordinator;
mod facts;
#[cfg(test)]
mod fuzz;
mod group;
mod handshake;
mod hostlist;
mod interface;
mod launcher;
mod member;
mod message;
mod names;
mod rendezvous;
mod secret;
mod session;
mod store;
mod survivors;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use collbench_core::settings::Settings;
use collbench_core::{Error, Result};

use control_thread::ControlThread;
pub use facts::{Facts, contrast};
use group::{Contributions, Group};
pub use interface::Interface;
use member::HostInfo;
pub use member::{Member, numbered};
use message::{ControlMessage, Ending, GroupId, ProcessMap, Up, decode, encode};
pub use names::list;
pub use rendezvous::{JoinOptions, Origin};
pub(crate) use rendezvous::{listen, silence_limit};
pub(crate) use secret::random;
use serde::Serialize;
use serde::de::DeserializeOwned;

use session::Session;

/// A rank waits this much longer than the time-out for the others, which may be exporting or compiling.
/// A process that has died or stopped is noticed sooner, by its silence.
const PATIENCE: Duration = Duration::from_secs(600);

/// One rank's membership. Dropping it ends the others' waits with an error.
pub struct Job {
    rank: u32,
    patience: Duration,
    group: Arc<Group>,
    process: Arc<Process>,
}

/// What all jobs of this process share.
struct Process {
    session: Arc<Session>,
    members: Vec<Member>,
    origin: Origin,
    control_thread: Option<ControlThread>,
}

/// Lets any thread stop what a job's ranks have under way. It does not keep the job alive.
#[derive(Clone)]
pub struct AbortFlag {
    session: Arc<Session>,
    group: Arc<Group>,
}

impl Job {
    /// The members of a job whose ranks are threads of this process. No round waits longer than `patience`.
    pub fn local(ranks: u32, patience: Duration) -> Vec<Self> {
        let process = Process::alone(&Settings::default());
        let process_map: ProcessMap = vec![0; ranks as usize].into();
        (0..ranks).map(|rank| Self::open(&process, 1, process_map.clone(), rank, patience)).collect()
    }

    /// Joins the launcher's other processes, if there are any. Each process is one rank of the result.
    pub fn join(options: &JoinOptions, settings: &Settings) -> Result<Self> {
        let patience = options.timeout.saturating_add(PATIENCE);
        let Some(launch) = options.launch()? else {
            let process = Process::alone(settings);
            return Ok(Self::open(&process, coordinator::PROCESSES, [0].into(), 0, patience));
        };
        let (mut control_thread, origin) = options.connect(&launch, settings)?;
        let (session, _listening) = (control_thread.session.clone(), control_thread.listening.take());
        let group = session.open(coordinator::PROCESSES, (0..launch.processes).collect());
        let own = vec![ControlMessage { to: None, bytes: encode(&HostInfo::find(settings))?.into() }];
        let contributions = round(&session, &group, launch.process, own, options.join_timeout);
        // Those that did come must hear why, before they find the coordinator gone.
        let contributions = contributions
            .inspect_err(|error| session.end(Ending { error: error.clone(), is_wanted: false }))?;
        let members = Member::all(&read_all(&contributions, None)?);
        session
            .set_names(members.iter().map(|it| format!("process {} on {}", it.process, it.host)).collect());
        let process = Arc::new(Process { session, members, origin, control_thread: Some(control_thread) });
        Ok(Self { rank: launch.process, patience, group, process })
    }

    fn open(
        process: &Arc<Process>,
        id: GroupId,
        process_map: ProcessMap,
        rank: u32,
        patience: Duration,
    ) -> Self {
        Self { rank, patience, group: process.session.open(id, process_map), process: process.clone() }
    }

    /// A new job in which this process has `ranks` ranks, after those of the processes before it. From now on,
    /// messages about a lost process name these ranks.
    pub fn expand(&self, ranks: u32) -> Result<Vec<Self>> {
        let offers: Vec<(u32, GroupId)> = self.all_gather(&(ranks, random::<GroupId>()?))?;
        let mut process_map = Vec::new();
        let mut names: Vec<String> =
            (0..self.process.members.len() as u32).map(|it| self.process.session.name(it)).collect();
        for (rank, &(count, _)) in (0..).zip(&offers) {
            let (member, first) = (self.member(rank), process_map.len() as u32);
            names[member.process as usize] =
                format!("{} on {}", list("rank", "ranks", first..first + count), member.host);
            process_map.extend((0..count).map(|_| member.process));
        }
        self.process.session.set_names(names);
        let (process_map, first): (ProcessMap, u32) =
            (process_map.into(), offers[..self.rank as usize].iter().map(|it| it.0).sum());
        let open = |rank| Self::open(&self.process, offers[0].1, process_map.clone(), rank, self.patience);
        Ok((first..first + ranks).map(open).collect())
    }

    /// A new job of the ranks that give the same `colour`, in their present order. Such jobs hold their rounds
    /// apart, and one fails only by its own ranks or by the loss of process 0.
    pub fn split(&self, colour: u64) -> Result<Self> {
        let offers: Vec<(u64, GroupId)> = self.all_gather(&(colour, random::<GroupId>()?))?;
        let same_colour: Vec<usize> = (0..offers.len()).filter(|&rank| offers[rank].0 == colour).collect();
        let process_map = same_colour.iter().map(|&rank| self.group.process_map[rank]).collect();
        let rank = same_colour.partition_point(|&rank| rank < self.rank as usize) as u32;
        Ok(Self::open(&self.process, offers[same_colour[0]].1, process_map, rank, self.patience))
    }

    /// A new job of the same ranks, with an abort flag of its own, whose rounds wait no longer than `patience`.
    pub(crate) fn duplicate(&self, patience: Duration) -> Result<Self> {
        let mut duplicate = self.split(0)?;
        duplicate.patience = patience;
        Ok(duplicate)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> u32 {
        self.group.process_map.len() as u32
    }

    /// The process that runs `rank`.
    pub fn member(&self, rank: u32) -> &Member {
        &self.process.members[self.group.process_map[rank as usize] as usize]
    }

    /// Each rank's process, in rank order.
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        (0..self.ranks()).map(|rank| self.member(rank))
    }

    /// How the processes met.
    pub fn origin(&self) -> &Origin {
        &self.process.origin
    }

    /// What messages call the process of `rank`, such as `ranks 8 to 15 on gpu02`.
    pub fn name(&self, rank: u32) -> String {
        self.process.session.name(self.member(rank).process)
    }

    /// Where this rank must listen for the others to reach it. That is loopback if they share a machine.
    pub fn address(&self) -> Result<IpAddr> {
        let own = self.member(self.rank);
        if self.members().all(|other| other.machine == own.machine) {
            return Ok(Ipv4Addr::LOCALHOST.into());
        }
        own.interface.as_ref().map(|interface| interface.address).map_err(|error| self.blame(error.clone()))
    }

    /// Says in which process an error arose, if there are several.
    pub fn blame(&self, error: Error) -> Error {
        if self.process.members.len() == 1 {
            return error;
        }
        let place = |message| format!("{}: {message}", self.name(self.rank));
        match error {
            Error::Invalid(message) => Error::Invalid(place(message)),
            Error::Unsupported(message) => Error::Unsupported(place(message)),
            Error::Timeout(message) => Error::Timeout(place(message)),
            Error::Failed(message) => Error::Failed(place(message)),
        }
    }

    /// Every rank's value, in rank order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        read_all(&self.round(vec![control_message(None, value)?])?, None)
    }

    /// Every rank's value on rank 0, and nothing on the others.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let contributions = self.round(vec![control_message(Some(0), value)?])?;
        if self.rank == 0 { read_all(&contributions, Some(0)) } else { Ok(Vec::new()) }
    }

    /// Gives `values[r]` to rank `r`, and returns what each rank gave this one.
    pub fn all_to_all<T: Serialize + DeserializeOwned>(&self, values: &[T]) -> Result<Vec<T>> {
        let messages =
            (0..).zip(values).map(|(to, value)| control_message(Some(to), value)).collect::<Result<_>>()?;
        read_all(&self.round(messages)?, Some(self.rank))
    }

    /// The value that rank 0 makes.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, make: impl FnOnce() -> T) -> Result<T> {
        self.hear_rank_0(make, self.patience)
    }

    /// The same, but the others wait for as long as rank 0's process lives.
    pub fn announce<T: Serialize + DeserializeOwned>(&self, make: impl FnOnce() -> T) -> Result<T> {
        self.hear_rank_0(make, Duration::MAX)
    }

    fn hear_rank_0<T: Serialize + DeserializeOwned>(
        &self,
        make: impl FnOnce() -> T,
        patience: Duration,
    ) -> Result<T> {
        let messages = if self.rank == 0 { vec![control_message(None, &make())?] } else { Vec::new() };
        read(&round(&self.process.session, &self.group, self.rank, messages, patience)?[0], None)
    }

    /// Every rank's value if all succeeded. Otherwise all get the error of the lowest rank that failed.
    pub fn agree<T: Serialize + DeserializeOwned>(&self, outcome: Result<T>) -> Result<Vec<T>> {
        self.all_gather(&outcome)?.into_iter().collect()
    }

    /// Keeps this rank's own value, if all ranks succeeded.
    pub fn all_ok<T>(&self, outcome: Result<T>) -> Result<T> {
        self.agree(outcome.as_ref().map(|_| ()).map_err(Error::clone))?;
        outcome
    }

    /// Why no further round can succeed, if none can.
    pub fn failure(&self) -> Option<Error> {
        self.group.round().err()
    }

    /// Whether it was an interruption that ended the job, and no fault before that.
    pub fn was_interrupted(&self) -> bool {
        let ending = self.process.session.ending();
        ending.is_some_and(|ending| ending.is_wanted && self.failure() == Some(ending.error))
    }

    /// Takes this process out of all its jobs, though other threads may still hold them, so that it can exit at once.
    /// Messages that are still queued would otherwise be lost, and the others would take it for dead.
    ///
    /// A `failure` ends the other processes' jobs with that error.
    pub fn disconnect(self, failure: Option<Error>) {
        if let Some(error) = failure {
            self.process.session.end(Ending { error: self.blame(error), is_wanted: false });
        }
        self.process.control_thread.iter().for_each(ControlThread::disconnect);
    }

    /// A handle on the job's abort flag, for any thread.
    pub fn abort_flag(&self) -> AbortFlag {
        AbortFlag { session: self.process.session.clone(), group: self.group.clone() }
    }

    /// Has `listener` called once, when the abort flag is raised on any rank or a rank's process is lost.
    /// It runs on another thread, must be quick, and must not use any job.
    pub fn on_abort(&self, listener: impl FnOnce() + Send + 'static) {
        self.group.listen(Box::new(listener));
    }

    fn round(&self, messages: Vec<ControlMessage>) -> Result<Contributions> {
        round(&self.process.session, &self.group, self.rank, messages, self.patience)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.process.session.send(Up::Left { group: self.group.id, rank: self.rank });
    }
}

impl Process {
    fn alone(settings: &Settings) -> Arc<Self> {
        let (session, members) = (Session::coordinating(1), Member::all(&[HostInfo::find(settings)]));
        Arc::new(Self { session, members, origin: Origin::default(), control_thread: None })
    }
}

impl AbortFlag {
    /// Calls every rank's listeners. Rounds go on. Says whether this process had not yet seen the flag raised.
    pub fn raise(&self) -> bool {
        let is_first = self.group.raise_abort_flag();
        if is_first {
            self.session.send(Up::Abort { group: self.group.id });
        }
        is_first
    }

    /// Whether this process has seen the flag raised.
    pub fn is_raised(&self) -> bool {
        self.group.is_aborted()
    }

    /// As [`Job::failure`].
    pub fn failure(&self) -> Option<Error> {
        self.group.round().err()
    }

    /// Also ends the job's rounds with `error`.
    pub fn fail(&self, error: Error) {
        self.session.send(Up::Fail { group: self.group.id, error });
        self.group.raise_abort_flag();
    }

    /// Ends this process's part in every job. To the others it is lost, for this cause.
    pub fn leave(&self, cause: &str) {
        self.session.leave(cause);
    }

    /// Fails every job of every process, because the user has asked for it.
    pub fn interrupt_all(&self, error: Error) {
        self.session.end(Ending { error, is_wanted: true });
    }
}

fn round(
    session: &Session,
    group: &Group,
    rank: u32,
    messages: Vec<ControlMessage>,
    patience: Duration,
) -> Result<Contributions> {
    let round = group.round()?;
    session.send(Up::Contribute { group: group.id, rank, messages });
    loop {
        match group.wait(round, patience) {
            Some(outcome) => return outcome,
            // Either the coordinator ends the round, or its silence does.
            None => session.send(Up::Overdue { group: group.id, rank, round, waited: patience }),
        }
    }
}

fn control_message(to: Option<u32>, value: &impl Serialize) -> Result<ControlMessage> {
    Ok(ControlMessage { to, bytes: encode(value)?.into() })
}

fn read<T: DeserializeOwned>(contribution: &[ControlMessage], to: Option<u32>) -> Result<T> {
    let found = contribution.binary_search_by_key(&to, |message| message.to);
    decode(&contribution[found.map_err(|_| Error::Failed("the ranks are in different calls".into()))?].bytes)
}

fn read_all<T: DeserializeOwned>(contributions: &Contributions, to: Option<u32>) -> Result<Vec<T>> {
    contributions.iter().map(|contribution| read(contribution, to)).collect()
}
