//! Ends a job in good order on SIGINT and SIGTERM, and ends this process if its ranks do not return after a fault.

use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use collbench_comm::job::{AbortFlag, Job};
use collbench_core::{Error, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{exit, signal_name};

use super::output::tell_error;

/// Launchers pass on a signal that the terminal has sent to everyone already. Only a later one means "now".
const ECHO_TIME: Duration = Duration::from_secs(2);
/// A signal for the whole job reaches process 0 within this time. A process that leaves no sooner is not taken for lost.
const SPREAD_TIME: Duration = Duration::from_secs(1);
/// The limits of the time that ranks get to return, which is otherwise a quarter of the time-out.
const MIN_GRACE: Duration = Duration::from_secs(1);
const MAX_GRACE: Duration = Duration::from_secs(10);

/// The first signal that came, or 0.
static SIGNAL: AtomicI32 = AtomicI32::new(0);

/// Lives while ranks are at work. After that, a signal ends the process at once, as it would any other.
pub struct Guard {
    _at_work: Arc<Sender<()>>,
}

impl Guard {
    /// If the job `outlives_losses`, a signal to a process other than 0 takes only that one out.
    pub fn new(processes: &Job, timeout: Duration, outlives_losses: bool) -> Result<Self> {
        let signals = Signals::new([SIGINT, SIGTERM].into_iter().filter(|&signal| !is_ignored(signal)));
        let signals = signals.map_err(|cause| Error::failed("watching for signals", cause))?;
        let (at_work, returned) = channel();
        let at_work = Arc::new(at_work);
        let own = processes.rank();
        let whom = if processes.ranks() > 1 {
            format!(" to process {own} on {}", processes.member(own).host)
        } else {
            String::new()
        };
        let (abort_flag, watched) = (processes.abort_flag(), Arc::downgrade(&at_work));
        let interrupt = move |abort_flag: &AbortFlag, name: &str| {
            if outlives_losses && own > 0 {
                std::thread::sleep(SPREAD_TIME);
                abort_flag.leave(&format!("it got {name}"));
            } else {
                abort_flag.interrupt_all(Error::Failed(format!("interrupted by {name}{whom}")));
            }
        };
        std::thread::spawn(move || pass_on(signals, &abort_flag, interrupt, &watched));

        let (abort_flag, grace) = (processes.abort_flag(), (timeout / 4).clamp(MIN_GRACE, MAX_GRACE));
        let watch = move || {
            if returned.recv_timeout(grace) == Err(RecvTimeoutError::Timeout) {
                // A rank is held inside the driver or a library. Every finished row is on disk.
                abort_flag.failure().iter().for_each(tell_error);
                die_if_signalled(None);
                exit(1);
            }
        };
        processes.on_abort(move || drop(std::thread::spawn(watch)));
        Ok(Self { _at_work: at_work })
    }
}

fn pass_on(
    mut signals: Signals,
    abort_flag: &AbortFlag,
    interrupt: impl Fn(&AbortFlag, &str),
    at_work: &Weak<Sender<()>>,
) {
    let mut first: Option<Instant> = None;
    for signal in signals.forever() {
        let _ = SIGNAL.compare_exchange(0, signal, Ordering::AcqRel, Ordering::Acquire);
        match first {
            Some(first) if first.elapsed() < ECHO_TIME => {}
            // After a fault elsewhere, a launcher signals this process while it writes its last files.
            None if at_work.strong_count() > 0 || abort_flag.is_raised() => {
                first = Some(Instant::now());
                interrupt(abort_flag, signal_name(signal).unwrap_or("a signal"));
            }
            _ => die_if_signalled(None),
        }
    }
}

/// A shell ends its loop only if the command died of the signal, and not if it just failed.
pub fn die_if_signalled(last_words: Option<&Error>) {
    let signal = SIGNAL.load(Ordering::Acquire);
    if signal != 0 {
        last_words.into_iter().for_each(tell_error);
        die_of(signal);
    }
}

pub fn die_of(signal: i32) -> ! {
    // SAFETY: the default action is valid for any signal, and the process is about to end.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    // The first process of a container is immune to that.
    exit(128 + signal)
}

/// Whether whoever started the process has told it to ignore `signal`, as a shell does for background jobs.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only reads the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
