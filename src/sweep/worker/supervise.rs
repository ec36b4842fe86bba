//! The sweep's side: it starts a worker when a cell first needs it, and replaces one that hangs or dies.

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use collbench_comm::job::Job;
use collbench_core::threads::lock;
use collbench_core::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{COMMAND, Message, WorkerConfig, receive, send};
use crate::engine::nccl::{Environment, Leftovers, Library, Options, Shape, Source};
use crate::sweep::Fault;
use crate::sweep::runner::{Order, Reply};
use crate::sweep::workload::Workload;

/// The least time allowed for starting and connecting, which take long on a large cluster.
const SETUP_TIME: Duration = Duration::from_secs(120);
/// How long a killed worker gets to disappear. The driver first takes its GPU memory back.
const EXIT_TIME: Duration = Duration::from_secs(10);
/// A communicator that NCCL has failed to make this often is not tried again.
const MAX_FAILED_CONNECTS: u32 = 2;

/// What is fixed when a worker starts. Cells that differ in it cannot share one.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Profile {
    pub library: Library,
    pub environment: Environment,
    pub source: Source,
}

/// A rank of this process.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct WorkerRank {
    pub rank: u32,
    /// `None` is the host.
    pub gpu: Option<u32>,
    /// Each virtual node gets workers of its own.
    pub virtual_node: Option<u32>,
}

/// The workers of this process's ranks.
pub struct Workers {
    worker_ranks: Vec<WorkerRank>,
    ranks: u32,
    arena_bytes: u64,
    timeout: Duration,
    fault: Option<Fault>,
    worker_sets: Mutex<HashMap<Profile, Arc<WorkerSet>>>,
    failed_connects: Mutex<FailedConnects>,
}

/// For each rank, how often a communicator could not be made, and the last reason.
type FailedConnects = HashMap<(u32, Profile, Shape), (u32, Error)>;

/// The workers with one profile: one for each virtual node.
struct WorkerSet {
    processes: Vec<Mutex<Child>>,
    lines: HashMap<u32, Mutex<Connection>>,
    is_killed: AtomicBool,
    leftovers: Mutex<Leftovers>,
}

/// A rank's way to its runner.
struct Connection {
    socket: UnixStream,
    process: usize,
    connected: HashSet<Shape>,
}

impl Workers {
    pub fn new(
        worker_ranks: Vec<WorkerRank>,
        ranks: u32,
        arena_bytes: u64,
        timeout: Duration,
        fault: Option<Fault>,
    ) -> Self {
        Self {
            worker_ranks,
            ranks,
            arena_bytes,
            timeout,
            fault,
            worker_sets: Mutex::default(),
            failed_connects: Mutex::default(),
        }
    }

    /// Makes sure that there is a worker with a communicator of this shape. All ranks must call this, and all
    /// get the same outcome.
    pub fn connect(&self, job: &Job, profile: &Profile, shape: Shape) -> Result<()> {
        let rank = job.rank();
        let is_connected =
            |worker_set: &Arc<WorkerSet>| lock(&worker_set.lines[&rank]).connected.contains(&shape);
        if self.worker_set(profile).is_some_and(|worker_set| is_connected(&worker_set)) {
            return Ok(());
        }
        let key = (rank, profile.clone(), shape);
        if let Some((MAX_FAILED_CONNECTS.., cause)) = lock(&self.failed_connects).get(&key) {
            return Err(Error::Unsupported(format!("this communicator has failed twice: {cause}")));
        }
        let connected = self.start_and_connect(job, profile, shape);
        if let Err(error) = &connected {
            let mut failures = lock(&self.failed_connects);
            let before = failures.get(&key).map_or(0, |(count, _)| *count);
            failures.insert(key, (before + 1, error.clone()));
        }
        connected
    }

    fn start_and_connect(&self, job: &Job, profile: &Profile, shape: Shape) -> Result<()> {
        let (rank, patience) = (job.rank(), self.timeout.max(SETUP_TIME));
        let worker_set = job.all_ok(self.start(profile))?;
        let invitation = job.broadcast(|| worker_set.ask::<Vec<u8>>(rank, &Message::Invite, patience))??;
        let own = worker_set.ask::<()>(rank, &Message::Connect { shape, invitation }, patience);
        // The others would wait for this rank. The first to give up has the cause, and the rest only its effect.
        let own = own.map_err(|error| (!matches!(error, Error::Unsupported(_)) && worker_set.kill(), error));
        let failures: Vec<(bool, Error)> =
            job.all_gather(&own)?.into_iter().filter_map(Result::err).collect();
        if let Some((_, cause)) = failures.iter().find(|(is_first, _)| *is_first).or(failures.first()) {
            return Err(cause.clone());
        }
        lock(&worker_set.lines[&rank]).connected.insert(shape);
        // Now as well as before a kill, since a worker that crashes takes its list with it.
        if rank == self.worker_ranks[0].rank {
            worker_set.note_leftovers();
        }
        Ok(())
    }

    pub fn prepare(
        &self,
        rank: u32,
        profile: &Profile,
        cell: u32,
        workload: &Workload,
        options: Options,
    ) -> Result<()> {
        let message = Message::Prepare { cell, workload: workload.clone(), options };
        self.running(profile)?.ask(rank, &message, self.timeout.max(SETUP_TIME))
    }

    /// NCCL shows no progress, so the time-out covers the whole order.
    pub fn obey(&self, rank: u32, profile: &Profile, cell: u32, order: Order) -> Result<Reply> {
        self.running(profile)?.ask(rank, &Message::Obey { cell, order }, self.timeout)
    }

    /// Ends the waits of this process's other ranks. Says whether it was the first to do so.
    ///
    /// NCCL's own abort is not tried, since it can hang too.
    pub fn kill(&self, profile: &Profile) -> bool {
        self.worker_set(profile).is_some_and(|worker_set| worker_set.kill())
    }

    pub fn kill_all(&self) {
        for worker_set in lock(&self.worker_sets).values() {
            worker_set.kill();
        }
    }

    /// Discards a worker, so that the next cell gets a fresh one. All ranks must call this.
    pub fn dismiss(&self, job: &Job, profile: &Profile) -> Result<()> {
        let worker_set = lock(&self.worker_sets).remove(profile);
        drop(worker_set);
        job.all_ok(Ok(()))
    }

    fn worker_set(&self, profile: &Profile) -> Option<Arc<WorkerSet>> {
        lock(&self.worker_sets).get(profile).cloned()
    }

    fn running(&self, profile: &Profile) -> Result<Arc<WorkerSet>> {
        self.worker_set(profile).ok_or_else(|| Error::Failed("NCCL's worker is not running".into()))
    }

    fn start(&self, profile: &Profile) -> Result<Arc<WorkerSet>> {
        let mut worker_sets = lock(&self.worker_sets);
        if let Some(worker_set) = worker_sets.get(profile) {
            return Ok(worker_set.clone());
        }
        let mut worker_set = WorkerSet {
            processes: Vec::new(),
            lines: HashMap::new(),
            is_killed: AtomicBool::new(false),
            leftovers: Mutex::default(),
        };
        for worker_ranks in self.worker_ranks.chunk_by(|a, b| a.virtual_node == b.virtual_node) {
            self.spawn(profile, worker_ranks, &mut worker_set)
                .map_err(|cause| Error::failed("starting NCCL's worker", cause))?;
        }
        Ok(worker_sets.entry(profile.clone()).or_insert(Arc::new(worker_set)).clone())
    }

    fn spawn(
        &self,
        profile: &Profile,
        worker_ranks: &[WorkerRank],
        worker_set: &mut WorkerSet,
    ) -> std::io::Result<()> {
        let pairs = worker_ranks.iter().map(|_| UnixStream::pair()).collect::<std::io::Result<Vec<_>>>()?;
        let inherited: Vec<RawFd> = pairs.iter().map(|(_, theirs)| theirs.as_raw_fd()).collect();
        let worker_config = WorkerConfig {
            library: profile.library.path.clone(),
            ranks: self.ranks,
            arena_bytes: self.arena_bytes,
            source: profile.source,
            worker_ranks: worker_ranks.iter().copied().zip(inherited.iter().copied()).collect(),
            fault: self.fault,
        };
        let mut environment = profile.environment.clone();
        worker_ranks[0].virtual_node.inspect(|&node| environment.act_as_node(node));
        let mut child = command(&environment, inherited).spawn()?;
        let briefed = child.stdin.as_mut().map_or(Ok(()), |lifeline| send(lifeline, &worker_config));
        let process = worker_set.processes.len();
        worker_set.processes.push(Mutex::new(child));
        for (worker_rank, (socket, _)) in worker_ranks.iter().zip(pairs) {
            worker_set.lines.insert(
                worker_rank.rank,
                Mutex::new(Connection { socket, process, connected: HashSet::new() }),
            );
        }
        briefed
    }
}

fn command(environment: &Environment, inherited: Vec<RawFd>) -> Command {
    // This path is the running program, even if its file has been replaced.
    let mut command = Command::new("/proc/self/exe");
    // NCCL logs to standard output, which is for results.
    command.arg0("collbench").arg(COMMAND).stdin(Stdio::piped()).stdout(std::io::stderr());
    for (name, value) in &environment.0 {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    // SAFETY: between fork and exec, the closure only calls `fcntl` on descriptors that the parent holds open.
    unsafe {
        command.pre_exec(move || {
            match inherited.iter().all(|&socket| libc::fcntl(socket, libc::F_SETFD, 0) == 0) {
                true => Ok(()),
                false => Err(std::io::Error::last_os_error()),
            }
        });
    }
    command
}

impl WorkerSet {
    fn ask<T: DeserializeOwned>(&self, rank: u32, message: &Message, patience: Duration) -> Result<T> {
        let Connection { socket, process, .. } = &mut *lock(&self.lines[&rank]);
        let answer = socket
            .set_read_timeout(Some(patience))
            .and_then(|()| socket.set_write_timeout(Some(patience)))
            .and_then(|()| send(socket, message))
            .and_then(|()| receive::<Result<T>>(socket));
        match answer {
            Ok(Err(Error::Failed(cause))) => Err(Error::failed(format!("rank {rank}"), cause)),
            Ok(answer) => answer,
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                let patience = humantime::format_duration(patience);
                Err(Error::Timeout(format!("rank {rank} waited {patience} for NCCL")))
            }
            Err(_) if self.is_killed.load(Ordering::Acquire) => {
                Err(Error::Failed("NCCL's worker was stopped".into()))
            }
            Err(error) => Err(Error::Failed(match self.exit_status(*process) {
                Some(status) => format!("NCCL's worker for rank {rank} crashed ({status})"),
                None => format!("NCCL's worker for rank {rank} broke off: {error}"),
            })),
        }
    }

    fn kill(&self) -> bool {
        let is_first = !self.is_killed.swap(true, Ordering::AcqRel);
        if is_first {
            self.note_leftovers();
            // It fails only if the process has ended already.
            self.processes.iter().for_each(|process| _ = lock(process).kill());
        }
        is_first
    }

    fn note_leftovers(&self) {
        for mut process in self.processes.iter().map(lock) {
            // Once a process has been waited for, its number may be another's.
            if matches!(process.try_wait(), Ok(None)) {
                lock(&self.leftovers).add_those_of(process.id());
            }
        }
    }

    fn exit_status(&self, process: usize) -> Option<std::process::ExitStatus> {
        let began = Instant::now();
        loop {
            let status = lock(&self.processes[process]).try_wait();
            match status {
                Ok(None) if began.elapsed() < EXIT_TIME => std::thread::sleep(Duration::from_millis(1)),
                ended => return ended.ok().flatten(),
            }
        }
    }
}

impl Drop for WorkerSet {
    fn drop(&mut self) {
        self.kill();
        for process in 0..self.processes.len() {
            self.exit_status(process);
        }
    }
}

impl Drop for Workers {
    /// Kills them all first, so that they free their memory at the same time.
    fn drop(&mut self) {
        self.kill_all();
    }
}
