//! How the ranks of a job find each other and agree: rounds of control messages in which every rank takes part.
//!
//! Process 0 coordinates, and every other process has one connection to it. Messages are bytes even between
//! ranks of one process, so that nothing above this module can come to depend on shared memory.
//!
//! [`Job::all_gather`], [`Job::agree`] and [`Job::all_to_all`] cost the coordinator the square of the ranks. What a large
//! job does again and again must use the other rounds.

mod call_log;
mod call_matcher;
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
mod process_map;
mod rendezvous;
mod secret;
mod session;
mod store;
mod survivors;
#[cfg(test)]
mod tests;
mod unique_id;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use collbench_core::settings::Settings;
use collbench_core::{Error, Result};

pub(crate) use call_log::CallLog;
use control_thread::ControlThread;
pub use facts::{Facts, contrast};
use group::{Deliveries, Group};
pub use interface::Interface;
use member::HostInfo;
pub use member::{Member, host_name, numbered};
pub(crate) use message::Sequence;
use message::{ControlMessage, Delivery, Ending, GroupId, MessageAddress, Up, decode, encode};
pub use names::list;
use process_map::ProcessMap;
pub use rendezvous::{JoinOptions, Origin};
pub(crate) use rendezvous::{listen, silence_limit};
pub(crate) use secret::random;
use serde::Serialize;
use serde::de::DeserializeOwned;

use session::Session;
pub use unique_id::UniqueId;

/// A rank waits this much longer than the time-out for the others, which may be exporting or compiling.
/// A process that has died or stopped is noticed sooner, by its silence.
const PATIENCE: Duration = Duration::from_secs(600);
/// Up to this many ranks, a reduction is quickest as one round in which each gets the values of all.
const MAX_ALL_GATHERING_RANKS: u32 = 64;

/// One rank's membership. Dropping it ends the others' waits with an error.
pub struct Job {
    rank: u32,
    patience: Duration,
    /// Whether its rounds go on without a lost process.
    outlives_losses: bool,
    group: Arc<Group>,
    process: Arc<Process>,
}

/// What all jobs of this process share.
struct Process {
    session: Arc<Session>,
    members: Arc<[Member]>,
    interface: Result<Interface>,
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
        let (control_thread, origin) = options.connect(&launch, settings)?;
        Self::connected(control_thread, origin, launch.processes, options, settings)
    }

    /// Waits for the other processes, once this one has its connection.
    fn connected(
        mut control_thread: ControlThread,
        origin: Origin,
        processes: u32,
        options: &JoinOptions,
        settings: &Settings,
    ) -> Result<Self> {
        let (rank, patience) = (control_thread.session.process, options.timeout.saturating_add(PATIENCE));
        let (session, _listening) = (control_thread.session.clone(), control_thread.listening.take());
        let group = session.open(coordinator::PROCESSES, (0..processes).collect());
        let members = meet(&session, &group, &HostInfo::find(settings), options.join_timeout);
        // Those that did come must hear why, before they find the coordinator gone.
        let members =
            members.inspect_err(|error| session.end(Ending { error: error.clone(), is_wanted: false }))?;
        let named = members.clone();
        session.name_by(move |process| format!("process {process} on {}", named[process as usize].host));
        let (interface, control_thread) = (Interface::find(settings), Some(control_thread));
        let process = Arc::new(Process { session, members, interface, origin, control_thread });
        Ok(Self { rank, patience, outlives_losses: false, group, process })
    }

    fn open(
        process: &Arc<Process>,
        id: GroupId,
        process_map: ProcessMap,
        rank: u32,
        patience: Duration,
    ) -> Self {
        let group = process.session.open(id, process_map);
        Self { rank, patience, outlives_losses: false, group, process: process.clone() }
    }

    /// A new job in which this process has `ranks` ranks, after those of the processes before it. From now on,
    /// messages about a lost process name these ranks.
    pub fn expand(&self, ranks: u32) -> Result<Vec<Self>> {
        let (counts, id) = self.offer(ranks)?;
        let ranks_of = |(&process, &count): (&u32, &u32)| std::iter::repeat_n(process, count as usize);
        let process_map: ProcessMap = self.group.process_map.iter().zip(&counts).flat_map(ranks_of).collect();
        let (members, named) = (self.process.members.clone(), process_map.clone());
        self.process.session.name_by(move |process| {
            let own = (0..named.len() as u32).filter(|&rank| named[rank as usize] == process);
            format!("{} on {}", list("rank", "ranks", own), members[process as usize].host)
        });
        let first: u32 = counts[..self.rank as usize].iter().sum();
        let open = |rank| Self::open(&self.process, id, process_map.clone(), rank, self.patience);
        Ok((first..first + ranks).map(open).collect())
    }

    /// A new job of the ranks that give the same `colour`, in their present order. Such jobs hold their rounds
    /// apart, and one fails only by its own ranks or by the loss of process 0.
    pub fn split(&self, colour: u64) -> Result<Self> {
        self.split_by_key(colour, 0)
    }

    /// The same, with the ranks in the order of their keys first.
    pub(crate) fn split_by_key(&self, colour: u64, key: i64) -> Result<Self> {
        let (given, id) = self.offer((colour, key))?;
        let mut same_colour = Vec::from_iter((0..given.len()).filter(|&rank| given[rank].0 == colour));
        same_colour.sort_by_key(|&rank| given[rank].1);
        let process_map = same_colour.iter().map(|&rank| self.group.process_map[rank]).collect();
        let rank = same_colour.iter().take_while(|&&rank| rank != self.rank as usize).count() as u32;
        Ok(Self::open(&self.process, self.child_id((id, colour)), process_map, rank, self.patience))
    }

    /// Every rank's value, and an id for a new group.
    fn offer<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<(Vec<T>, GroupId)> {
        let id = (self.rank == 0).then(random::<GroupId>).transpose()?;
        self.reduce(&(value, id), |offers| {
            let id = offers[0].1.unwrap_or_default();
            (offers.into_iter().map(|(value, _)| value).collect(), id)
        })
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

    /// Where other machines reach this process.
    pub fn interface(&self) -> &Result<Interface> {
        &self.process.interface
    }

    /// Where this rank must listen for the others to reach it. That is loopback if they share a machine.
    pub fn address(&self) -> Result<IpAddr> {
        let own = self.member(self.rank);
        if self.members().all(|other| other.machine == own.machine) {
            return Ok(Ipv4Addr::LOCALHOST.into());
        }
        self.interface()
            .as_ref()
            .map(|interface| interface.address)
            .map_err(|error| self.blame(error.clone()))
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
        read_all(&self.round(vec![control_message(None, value)?])?, None, self.ranks())
    }

    /// Every rank's value on rank 0, and nothing on the others.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let deliveries = self.round(vec![control_message(Some(0), value)?])?;
        if self.rank == 0 { read_all(&deliveries, Some(0), self.ranks()) } else { Ok(Vec::new()) }
    }

    /// What `fold` makes of every rank's value, in rank order. It may run on any rank, or on all. A job that outlives
    /// losses leaves out the lost ranks.
    pub fn reduce<T: Serialize + DeserializeOwned, R: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        fold: impl FnOnce(Vec<T>) -> R,
    ) -> Result<R> {
        let to = (self.ranks() > MAX_ALL_GATHERING_RANKS).then_some(0);
        let deliveries = self.round(vec![control_message(to, value)?])?;
        let values = || match self.outlives_losses {
            true => read_any(&deliveries, to),
            false => read_all(&deliveries, to, self.ranks()),
        };
        let folded = || values().map(fold);
        if to.is_none() { folded() } else { self.broadcast(folded)? }
    }

    /// Gives a value to a rank, if this one has any to give, and returns those that it was given, in rank order.
    pub fn send_to<T: Serialize + DeserializeOwned>(&self, sent: Option<(u32, T)>) -> Result<Vec<T>> {
        let message = sent.map(|(to, value)| control_message(Some(to), &value)).transpose()?;
        read_any(&self.round(Vec::from_iter(message))?, Some(self.rank))
    }

    /// Gives `values[r]` to rank `r`, and returns what each rank gave this one.
    pub fn all_to_all<T: Serialize + DeserializeOwned>(&self, values: &[T]) -> Result<Vec<T>> {
        let messages =
            (0..).zip(values).map(|(to, value)| control_message(Some(to), value)).collect::<Result<_>>()?;
        read_all(&self.round(messages)?, Some(self.rank), self.ranks())
    }

    /// Gives a value to one rank, without a round. Those with the same `tag` arrive in order.
    pub(crate) fn send(&self, to: u32, tag: u8, value: &impl Serialize) -> Result<()> {
        let (address, bytes) = (MessageAddress { from: self.rank, to, tag }, encode(value)?.into());
        self.process.session.send(Up::Send { group: self.group.id, address, bytes });
        Ok(())
    }

    /// Waits for what a rank gave with [`Job::send`].
    pub(crate) fn receive<T: DeserializeOwned>(&self, from: u32, tag: u8) -> Result<T> {
        let late = || {
            let (rank, waited) = (self.rank, humantime::format_duration(self.patience));
            Err(Error::Timeout(format!("rank {rank} waited {waited} for rank {from} to join a call")))
        };
        let address = MessageAddress { from, to: self.rank, tag };
        decode(&self.group.receive(address, self.patience).unwrap_or_else(late)?)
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
        read(&round(&self.process.session, &self.group, self.rank, messages, patience)?, None, 0)
    }

    /// Every rank's value if all succeeded. Otherwise all get the error of the lowest rank that failed.
    pub fn agree<T: Serialize + DeserializeOwned>(&self, outcome: Result<T>) -> Result<Vec<T>> {
        self.all_gather(&outcome)?.into_iter().collect()
    }

    /// Keeps this rank's own value if all ranks succeeded, and otherwise gives the same error.
    pub fn all_ok<T>(&self, outcome: Result<T>) -> Result<T> {
        self.reduce(&outcome.as_ref().map(|_| ()).map_err(Error::clone), Result::<()>::from_iter)??;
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

    fn round(&self, messages: Vec<ControlMessage>) -> Result<Deliveries> {
        round(&self.process.session, &self.group, self.rank, messages, self.patience)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        call_log::send_calls(&self.process.session, &self.group);
        self.process.session.send(Up::Left { group: self.group.id, rank: self.rank });
    }
}

impl Process {
    fn alone(settings: &Settings) -> Arc<Self> {
        let (session, members) = (Session::coordinating(1), Member::all(&[HostInfo::find(settings)]).into());
        let interface = Interface::find(settings);
        Arc::new(Self { session, members, interface, origin: Origin::default(), control_thread: None })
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
        self.group.note_cause(error.clone());
        self.session.send(Up::Fail { group: self.group.id, error });
        self.group.raise_abort_flag();
    }

    /// The failure that raised the flag, if one did.
    pub(crate) fn cause(&self) -> Option<Error> {
        self.group.cause()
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

/// The first two rounds of all processes: each says where it is, and process 0 tells all.
fn meet(session: &Session, group: &Group, own: &HostInfo, patience: Duration) -> Result<Arc<[Member]>> {
    let (process, processes) = (session.process, group.process_map.len() as u32);
    let heard = round(session, group, process, vec![control_message(Some(0), own)?], patience)?;
    let tell = || control_message(None, &Member::all(&read_all(&heard, Some(0), processes)?));
    let told = Vec::from_iter((process == 0).then(tell).transpose()?);
    read(&round(session, group, process, told, PATIENCE)?, None, 0)
}

fn round(
    session: &Session,
    group: &Group,
    rank: u32,
    messages: Vec<ControlMessage>,
    patience: Duration,
) -> Result<Deliveries> {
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

fn read<T: DeserializeOwned>(deliveries: &[Delivery], to: Option<u32>, from: u32) -> Result<T> {
    let found = deliveries.binary_search_by_key(&(to, from), |delivery| (delivery.to, delivery.from));
    decode(&deliveries[found.map_err(|_| in_different_calls())?].bytes)
}

/// The values with this address, in the order of their senders.
fn read_any<T: DeserializeOwned>(deliveries: &[Delivery], to: Option<u32>) -> Result<Vec<T>> {
    let own = deliveries[deliveries.partition_point(|it| it.to < to)..].iter().take_while(|it| it.to == to);
    own.map(|delivery| decode(&delivery.bytes)).collect()
}

/// The same, where each of the `ranks` must have sent one.
fn read_all<T: DeserializeOwned>(deliveries: &[Delivery], to: Option<u32>, ranks: u32) -> Result<Vec<T>> {
    Some(read_any(deliveries, to)?).filter(|all| all.len() == ranks as usize).ok_or_else(in_different_calls)
}

fn in_different_calls() -> Error {
    Error::Failed("the ranks are in different calls".into())
}
