//! Runs the watched command so that its launcher cannot tell the difference.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus};

use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGURG, SIGUSR1, SIGUSR2, SIGXCPU};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::cli::interrupt::{die_of, is_ignored};

const PASSED_ON: [i32; 9] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGURG, SIGXCPU];

/// While it lives, none of those signals ends this process.
pub struct Signals(SignalsInfo<WithRawSiginfo>);

impl Signals {
    /// One that is ignored stays so, for the command too.
    pub fn catch() -> io::Result<Self> {
        SignalsInfo::new(PASSED_ON.into_iter().filter(|&signal| !is_ignored(signal)).chain([SIGCHLD]))
            .map(Self)
    }

    /// Passes signals on until the command has ended. It has our input, output and process group.
    pub fn run(&mut self, words: &[OsString], environment: &[(&str, OsString)]) -> io::Result<ExitStatus> {
        let mut child =
            Command::new(&words[0]).args(&words[1..]).envs(environment.iter().cloned()).spawn()?;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            for signal in self.0.wait() {
                let is_from_keyboard =
                    signal.si_code == libc::SI_KERNEL && [SIGINT, SIGQUIT].contains(&signal.si_signo);
                // The terminal has sent those to the command too.
                if signal.si_signo != SIGCHLD && !is_from_keyboard {
                    // SAFETY: the child has not been waited for, so the id is still its own.
                    unsafe { libc::kill(child.id() as libc::pid_t, signal.si_signo) };
                }
            }
        }
    }
}

/// Ends this process as the command ended.
pub fn end_like(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        // SAFETY: the limit is a valid record. It keeps our core file from replacing the command's.
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 }) };
        die_of(signal);
    }
    ExitCode::from(status.code().unwrap_or(1) as u8)
}
