//! The worker processes of one kind, as the sweep sees them: starting them, asking them and killing them.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Child, ExitStatus, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use collbench_core::threads::lock;
use collbench_core::{Error, Result};
use serde::de::DeserializeOwned;

use super::mps;
use super::protocol::{COMMAND, WorkerConfig, WorkerJob, WorkerRank, WorkerRequest, receive, send};
use crate::engine::nccl::{Allocator, Environment, Library, ShmFiles};
use crate::sweep::queues;

/// How long a killed worker gets to disappear. The driver first takes its GPU memory back.
const EXIT_TIME: Duration = Duration::from_secs(10);

/// What is fixed when a worker starts. Cells that differ in it cannot share one.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct WorkerSpec {
    pub library: Library,
    pub environment: Environment,
    pub allocator: Allocator,
}

/// The workers that serve this process's ranks under one [`WorkerSpec`].
#[derive(Default)]
pub struct WorkerSet {
    processes: Vec<Mutex<Child>>,
    /// For each rank, the position of its process, and the socket to its runner there.
    sockets: HashMap<u32, (usize, Mutex<UnixStream>)>,
    is_killed: AtomicBool,
    shm_files: Mutex<ShmFiles>,
}

impl WorkerSet {
    pub fn start(spec: &WorkerSpec, job: WorkerJob, ranks: &[WorkerRank]) -> Result<Self> {
        let mut set = Self::default();
        for ranks in ranks.chunk_by(|a, b| share_process(a, b, mps::is_running)) {
            set.spawn(spec, job, ranks).map_err(|cause| Error::failed("starting NCCL's worker", cause))?;
        }
        Ok(set)
    }

    fn spawn(&mut self, spec: &WorkerSpec, job: WorkerJob, ranks: &[WorkerRank]) -> io::Result<()> {
        let pairs = ranks.iter().map(|_| UnixStream::pair()).collect::<io::Result<Vec<_>>>()?;
        let inherited: Vec<RawFd> = pairs.iter().map(|(_, theirs)| theirs.as_raw_fd()).collect();
        let config = WorkerConfig {
            library: spec.library.path.clone(),
            allocator: spec.allocator,
            job,
            ranks: ranks.iter().copied().zip(inherited.iter().copied()).collect(),
        };
        let mut environment = spec.environment.clone();
        ranks[0].virtual_node.inspect(|&node| environment.act_as_node(node));
        let shares_gpu = ranks.len() > 1 && ranks[0].gpu.is_some();
        let mut child = command(&environment, shares_gpu, inherited).spawn()?;
        let sent = child.stdin.as_mut().map_or(Ok(()), |stdin| send(stdin, &config));
        for (own, (socket, _)) in ranks.iter().zip(pairs) {
            self.sockets.insert(own.rank, (self.processes.len(), Mutex::new(socket)));
        }
        self.processes.push(Mutex::new(child));
        sent
    }

    pub fn ask<T: DeserializeOwned>(
        &self,
        rank: u32,
        request: &WorkerRequest,
        timeout: Duration,
    ) -> Result<T> {
        self.request(rank, request, timeout)?;
        self.answer(rank, timeout)
    }

    /// Asks without waiting. The rank's next call must be for the answer.
    pub fn request(&self, rank: u32, request: &WorkerRequest, timeout: Duration) -> Result<()> {
        let socket = &mut *lock(&self.sockets[&rank].1);
        let sent = socket.set_write_timeout(Some(timeout)).and_then(|()| send(socket, request));
        sent.map_err(|error| self.explain(rank, error, timeout))
    }

    pub fn answer<T: DeserializeOwned>(&self, rank: u32, timeout: Duration) -> Result<T> {
        let socket = &mut *lock(&self.sockets[&rank].1);
        match socket.set_read_timeout(Some(timeout)).and_then(|()| receive::<Result<T>>(socket)) {
            Ok(Err(Error::Failed(cause))) => Err(Error::failed(format!("rank {rank}"), cause)),
            Ok(answer) => answer,
            Err(error) => Err(self.explain(rank, error, timeout)),
        }
    }

    /// Why a rank's socket failed.
    fn explain(&self, rank: u32, error: io::Error, timeout: Duration) -> Error {
        if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) {
            return Error::Timeout(format!(
                "rank {rank} waited {} for NCCL",
                humantime::format_duration(timeout)
            ));
        }
        if self.is_killed.load(Ordering::Acquire) {
            return Error::Failed("NCCL's worker was stopped".into());
        }
        Error::Failed(match self.exit_status(self.sockets[&rank].0) {
            Some(status) => format!("NCCL's worker for rank {rank} crashed ({status})"),
            None => format!("NCCL's worker for rank {rank} broke off: {error}"),
        })
    }

    /// Says whether this call was the first.
    pub fn kill(&self) -> bool {
        let is_first = !self.is_killed.swap(true, Ordering::AcqRel);
        if is_first {
            self.note_shm_files();
            // It fails only if the process has ended already.
            self.processes.iter().for_each(|process| _ = lock(process).kill());
        }
        is_first
    }

    pub fn note_shm_files(&self) {
        for mut process in self.processes.iter().map(lock) {
            // Once a process has been waited for, its number may be another's.
            if matches!(process.try_wait(), Ok(None)) {
                lock(&self.shm_files).add_those_of(process.id());
            }
        }
    }

    fn exit_status(&self, process: usize) -> Option<ExitStatus> {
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

/// A job has a process for each GPU, and NCCL takes other paths where ranks share one. But without MPS, processes take
/// turns on a GPU, which costs milliseconds.
fn share_process(a: &WorkerRank, b: &WorkerRank, has_mps: impl Fn(u32) -> bool) -> bool {
    a.virtual_node == b.virtual_node && a.gpu == b.gpu && !a.gpu.is_some_and(has_mps)
}

fn command(environment: &Environment, shares_gpu: bool, inherited: Vec<RawFd>) -> process::Command {
    // This path is the running program, even if its file has been replaced.
    let mut command = process::Command::new("/proc/self/exe");
    // NCCL logs to standard output, which is for results.
    command.arg0("collbench").arg(COMMAND).stdin(Stdio::piped()).stdout(io::stderr());
    queues::set_for_worker(&mut command, shares_gpu);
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
                false => Err(io::Error::last_os_error()),
            }
        });
    }
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_share_a_process_only_on_one_device_without_mps() {
        let sizes = |places: &[(Option<u32>, Option<u32>)], has_mps| {
            let rank = |(&(gpu, virtual_node), rank)| WorkerRank { rank, gpu, virtual_node };
            let ranks = Vec::from_iter(places.iter().zip(0..).map(rank));
            Vec::from_iter(ranks.chunk_by(|a, b| share_process(a, b, |_| has_mps)).map(<[_]>::len))
        };
        let on_gpus = [0, 0, 1, 2].map(|gpu| (Some(gpu), None));
        assert_eq!(sizes(&on_gpus, false), [2, 1, 1]);
        assert_eq!(sizes(&on_gpus, true), [1; 4]);
        assert_eq!(sizes(&[0, 0, 1].map(|node| (None, Some(node))), true), [2, 1]);
    }
}
