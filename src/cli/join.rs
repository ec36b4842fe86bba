//! The flags by which a command joins a job of several processes.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use clap::Args;
use collbench_comm::job::{Job, JoinOptions};
use collbench_core::settings::Settings;
use collbench_core::{Error, Result};

use super::tell;

/// A wait for the others that lasts this long is mentioned.
const QUIET_TIME: Duration = Duration::from_secs(10);
/// How long a process that cannot start looks for the others, to spare them their wait.
const APOLOGY_TIME: Duration = Duration::from_secs(5);

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Joining (srun, mpirun and torchrun need none of these)")]
pub struct JoinFlags {
    /// Where process 0 listens for the others
    #[arg(long, value_name = "HOST:PORT")]
    rendezvous: Option<String>,
    /// This process's number, from 0
    #[arg(long, value_name = "R")]
    rank: Option<u32>,
    /// The number of processes. 1 runs alone, whatever a launcher says
    #[arg(long, value_name = "N")]
    world: Option<u32>,
    /// How long to wait for all processes to come [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = super::values::duration)]
    join_timeout: Option<Duration>,
}

impl JoinFlags {
    /// The job in which each process is one rank. A lost process ends the others' waits within `timeout`.
    pub fn join(&self, settings: &Settings, timeout: Option<Duration>) -> Result<Job> {
        let options = self.options(timeout);
        let (joining, joined) = channel::<()>();
        let limit = humantime::format_duration(options.join_timeout);
        std::thread::spawn(move || {
            if joined.recv_timeout(QUIET_TIME) == Err(RecvTimeoutError::Timeout) {
                tell(format_args!("notice: waiting for the job's other processes, for up to {limit}"));
            }
        });
        let processes = Job::join(&options, settings)?;
        drop(joining);
        processes.all_ok(Ok(()))?;
        if let Some(notice) = processes.origin().notice.as_ref().filter(|_| processes.rank() == 0) {
            tell(format_args!("notice: {notice}"));
        }
        Ok(processes)
    }

    /// Tells the processes that are in [`JoinFlags::join`] why this one cannot start, and gives the error back.
    pub fn withdraw(&self, error: Error) -> Error {
        let mut options = self.options(None);
        options.join_timeout = options.join_timeout.min(APOLOGY_TIME);
        if let Ok(processes) = Job::join(&options, &Settings::default()) {
            let _ = processes.all_ok::<()>(Err(processes.blame(error.clone())));
        }
        error
    }

    fn options(&self, timeout: Option<Duration>) -> JoinOptions {
        let defaults = JoinOptions::default();
        JoinOptions {
            rendezvous: self.rendezvous.clone(),
            process: self.rank,
            processes: self.world,
            join_timeout: self.join_timeout.unwrap_or(defaults.join_timeout),
            timeout: timeout.unwrap_or(defaults.timeout),
        }
    }
}
