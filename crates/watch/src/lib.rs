//! The watcher of a running job. Start at [`Watcher::start`]. It hears from the plugin in each of the job's processes,
//! keeps each rank's latest calls as a record, and hands those to the analysis of `collbench job`.
//!
//! The job never waits for it, and it prints nothing itself.

mod alarms;
mod benchmark;
mod files;
mod folder;
mod kinds;
mod metrics;
mod process;
mod rank;
mod session;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

pub use benchmark::{Benchmark, RuleUse};
use collbench_core::{Error, Result};
use collbench_export::Publisher;
use collbench_job::Diagnosis;
use folder::Folder;
pub use kinds::{Kind, Tally};
use session::Session;

/// A stalled disk or collector delays the end of the command by no more than this.
const FINISHING_TIME: Duration = Duration::from_secs(10);

pub struct Options {
    /// The metrics' label `run`.
    pub name: String,
    pub host: String,
    pub out: Option<PathBuf>,
    pub publisher: Option<Publisher>,
    pub benchmark: Option<Benchmark>,
    pub hang_after: Duration,
    pub tell: fn(Notice),
}

/// What the user should hear of.
pub enum Notice<'a> {
    /// A hang, or a late or slow rank. It `is_whole` if this watcher has all of the job's ranks.
    Verdict {
        diagnosis: &'a Diagnosis,
        is_whole: bool,
    },
    MovingAgain,
    /// The first call that ran against a tuned rule, and its communicator's size.
    IgnoredRule(&'a Kind, u32),
    /// At the end, rank 0's calls with their communicators' sizes, if there is a benchmark.
    Comparison(Vec<(u32, &'a Kind, &'a Tally)>),
    Lost(u64),
    /// At the end, if no process made a communicator.
    SawNothing,
    Warning(String),
}

/// A thread that watches until [`Watcher::finish`].
pub struct Watcher {
    /// The variables with which a command is watched.
    pub environment: [(&'static str, OsString); 2],
    /// Takes whether the command succeeded.
    ending: Sender<bool>,
    /// It is disconnected once the thread has ended.
    has_ended: Receiver<()>,
}

impl Watcher {
    pub fn start(options: Options) -> Result<Self> {
        let folder = Folder::create()?;
        let environment = folder.environment();
        let ((ending, end), (alive, has_ended)) = (channel(), channel());
        let session =
            Session::new(folder, options).map_err(|cause| Error::failed("starting to watch", cause))?;
        // The analysis would otherwise take all of the job's cores.
        let one_thread = rayon::ThreadPoolBuilder::new().num_threads(1).panic_handler(drop).build();
        one_thread.map_err(|cause| Error::failed("starting to watch", cause))?.spawn(move || {
            session.run(&end);
            drop(alive);
        });
        Ok(Self { environment, ending, has_ended })
    }

    /// For a command that never started.
    pub fn cancel(self) {
        drop(self.ending);
        let _ = self.has_ended.recv_timeout(FINISHING_TIME);
    }

    /// Hears the job's last messages, and writes and sends everything once more. It says whether that ended in time.
    pub fn finish(self, has_succeeded: bool) -> bool {
        let _ = self.ending.send(has_succeeded);
        self.has_ended.recv_timeout(FINISHING_TIME) != Err(RecvTimeoutError::Timeout)
    }
}
