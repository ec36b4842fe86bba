//! A process's part in a job: it carries its ranks' messages to the coordinator, and the answers to its groups.
//!
//! Process 0 is the coordinator. Its own messages take the same way as the others', without a socket.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, Weak, mpsc};

use collbench_core::Error;
use collbench_core::event::now_ns;
use collbench_core::threads::lock;
use tokio::sync::mpsc::UnboundedSender;

use super::connection::Frame;
use super::coordinator::{CoordinatorState, Outbox};
use super::group::Group;
use super::message::{Down, Ending, GroupId, Up};
use super::process_map::{PackedMap, ProcessMap};

/// A longer message for several processes is compressed. Most are tables with a similar entry for each rank.
const MAX_PLAIN_BYTES: usize = 16 << 10;

/// What messages call a process.
type Namer = Box<dyn Fn(u32) -> String + Send>;

pub struct Session {
    pub process: u32,
    route: Route,
    groups: Mutex<Groups>,
    /// `None` until more is known of a process than its number.
    namer: Mutex<Option<Namer>>,
    /// Who waits for the coordinator's clock. It gets that, and this process's at the moment of arrival.
    time_replies: Mutex<Option<mpsc::Sender<[u64; 2]>>>,
}

enum Route {
    Here(Mutex<Coordinator>),
    Through(UnboundedSender<Frame>),
}

struct Coordinator {
    state: CoordinatorState,
    connections: BTreeMap<u32, UnboundedSender<Frame>>,
}

#[derive(Default)]
struct Groups {
    open: HashMap<GroupId, Weak<Group>>,
    /// Why the whole job has ended, if it has.
    ended: Option<Ending>,
}

impl Session {
    pub fn coordinating(processes: u32) -> Arc<Self> {
        let coordinator =
            Coordinator { state: CoordinatorState::new(processes), connections: BTreeMap::new() };
        Self::new(0, Route::Here(Mutex::new(coordinator)))
    }

    pub fn following(process: u32, connection: UnboundedSender<Frame>) -> Arc<Self> {
        Self::new(process, Route::Through(connection))
    }

    fn new(process: u32, route: Route) -> Arc<Self> {
        let (groups, namer, time_replies) = Default::default();
        Arc::new(Self { process, route, groups, namer, time_replies })
    }

    /// The group with this id, which all of its ranks in this process share.
    pub fn open(&self, id: GroupId, process_map: ProcessMap) -> Arc<Group> {
        let group = {
            let mut groups = lock(&self.groups);
            groups.open.retain(|_, group| group.strong_count() > 0);
            let known = groups.open.get(&id).and_then(Weak::upgrade);
            let group = known.unwrap_or_else(|| Arc::new(Group::new(id, process_map)));
            groups.open.insert(id, Arc::downgrade(&group));
            groups.ended.iter().for_each(|ending| fail(&group, &ending.error));
            group
        };
        // Every rank says so, since another thread's word may not have gone out yet.
        self.send(Up::Open { group: id, process_map: PackedMap::of(&group.process_map) });
        group
    }

    /// It does not wait. A message for a connection that has ended is dropped.
    pub fn send(&self, message: Up) {
        match &self.route {
            Route::Here(_) => self.receive(self.process, message),
            Route::Through(connection) => _ = connection.send(Frame::of(&message)),
        }
    }

    /// Ends every group here at once, and on the other processes as soon as they hear.
    pub fn end(&self, ending: Ending) {
        self.send(Up::End(ending.clone()));
        self.deliver(Down::End(ending));
    }

    /// Ends every group here, and has the coordinator take this process for lost. After an ending it changes nothing.
    pub fn leave(&self, cause: &str) {
        if self.ending().is_none() {
            let error = Error::Failed(format!("lost {}: {cause}", self.name(self.process)));
            self.send(Up::Leave(error.clone()));
            self.deliver(Down::End(Ending { error, is_wanted: true }));
        }
    }

    pub fn ending(&self) -> Option<Ending> {
        lock(&self.groups).ended.clone()
    }

    /// Where the answer to [`Up::Time`] will come.
    pub fn expect_time(&self) -> mpsc::Receiver<[u64; 2]> {
        let (sender, answers) = mpsc::channel();
        if self.ending().is_none() {
            *lock(&self.time_replies) = Some(sender);
        }
        answers
    }

    pub fn name_by(&self, namer: impl Fn(u32) -> String + Send + 'static) {
        *lock(&self.namer) = Some(Box::new(namer));
    }

    pub fn name(&self, process: u32) -> String {
        lock(&self.namer).as_ref().map_or_else(|| format!("process {process}"), |namer| namer(process))
    }

    /// Takes in what the coordinator says.
    pub fn deliver(&self, message: Down) {
        let find = |id| lock(&self.groups).open.get(&id).and_then(Weak::upgrade);
        match message {
            Down::Finished { group, deliveries } => _ = find(group).map(|group| group.finish(deliveries)),
            Down::Broken { group, error } => _ = find(group).map(|group| group.break_off(error)),
            Down::Abort { group } => _ = find(group).map(|group| group.raise_abort_flag()),
            Down::Cause { group, error } => _ = find(group).map(|group| group.note_cause(error)),
            Down::Send { group, address, bytes } => {
                _ = find(group).map(|group| group.deliver(address, bytes))
            }
            Down::Matched { group, rank, ticket } => {
                _ = find(group).map(|group| group.note_matched(rank, ticket))
            }
            Down::End(ending) => {
                let mut groups = lock(&self.groups);
                let error = groups.ended.get_or_insert(ending).error.clone();
                groups.open.values().filter_map(Weak::upgrade).for_each(|group| fail(&group, &error));
                lock(&self.time_replies).take();
            }
            Down::Deflated(bytes) => self.deliver(
                Down::inflate(&bytes).unwrap_or_else(|error| Down::End(Ending { error, is_wanted: false })),
            ),
            Down::Time { now_ns: theirs_ns } => {
                let times_ns = [theirs_ns, now_ns()];
                lock(&self.time_replies).iter().for_each(|sender| _ = sender.send(times_ns));
            }
        }
    }

    /// On the coordinator: takes in a process's message.
    pub fn receive(&self, from: u32, message: Up) {
        self.coordinate(|state, out| {
            if let Err(cause) = state.receive(from, message, out) {
                state.lose(from, Error::Failed(format!("{} spoke of {cause}", self.name(from))), out);
            }
        });
    }

    /// On the coordinator: connects a process that has joined.
    pub fn attach(&self, process: u32, connection: UnboundedSender<Frame>) {
        if let Route::Here(coordinator) = &self.route {
            lock(coordinator).connections.insert(process, connection);
        }
    }

    /// Notes that the connection to `process` is gone. Without the coordinator, nothing can go on.
    pub fn lose(&self, process: u32, cause: &str) {
        let error = Error::Failed(format!("lost {}: {cause}", self.name(process)));
        match &self.route {
            Route::Here(coordinator) => {
                self.coordinate(|state, out| state.lose(process, error, out));
                lock(coordinator).connections.remove(&process);
            }
            Route::Through(_) => self.deliver(Down::End(Ending { error, is_wanted: false })),
        }
    }

    /// Messages go out under the lock, so that every process hears them in the same order.
    fn coordinate(&self, change: impl FnOnce(&mut CoordinatorState, &mut Outbox)) {
        let Route::Here(coordinator) = &self.route else { return };
        let (mut coordinator, mut out) = (lock(coordinator), Outbox::new());
        change(&mut coordinator.state, &mut out);
        for (processes, message) in out {
            let connections =
                Vec::from_iter(processes.iter().filter_map(|to| coordinator.connections.get(to)));
            if !connections.is_empty() {
                let frame = frame_for(connections.len(), &message);
                connections.into_iter().for_each(|connection| _ = connection.send(frame.clone()));
            }
            if processes.contains(&self.process) {
                self.deliver(message);
            }
        }
    }
}

fn frame_for(processes: usize, message: &Down) -> Frame {
    let plain = Frame::of(message);
    let is_worth_it = processes > 1 && plain.body().len() > MAX_PLAIN_BYTES;
    is_worth_it.then(|| Down::deflated(plain.body())).flatten().map_or(plain, |deflated| Frame::of(&deflated))
}

fn fail(group: &Group, error: &Error) {
    group.note_cause(error.clone());
    group.break_off(error.clone());
    group.raise_abort_flag();
}
