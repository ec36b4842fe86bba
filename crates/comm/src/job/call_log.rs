//! Tells the coordinator which calls a rank makes, in batches and without waiting, so that it can match them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use collbench_core::threads::lock;
use collbench_core::{Error, Result};

use super::Job;
use super::group::Group;
use super::message::{LoggedCall, Sequence, Up};
use super::session::Session;

/// Batches leave this often. Large jobs send them less often, so that the coordinator's load has a bound.
const LEAST_PERIOD: Duration = Duration::from_millis(1);
const PERIOD_PER_PROCESS: Duration = Duration::from_micros(25);
/// After so many periods without a call, the thread sleeps until the next.
const IDLE_PERIODS: u32 = 1000;

/// How long a rank that has failed waits to hear of a disagreement, which would be the cause.
const NEWS_TIME: Duration = Duration::from_millis(250);

/// One rank's log. It does not keep the job alive.
pub struct CallLog {
    session: Arc<Session>,
    group: Arc<Group>,
    rank: u32,
    period: Duration,
    /// How often it has logged calls, and that count when it last asked whether they match.
    logged: AtomicU64,
    asked: AtomicU64,
}

impl Job {
    pub(crate) fn call_log(&self) -> CallLog {
        let period = LEAST_PERIOD.max(PERIOD_PER_PROCESS * self.process.members.len() as u32);
        let (session, group) = (self.process.session.clone(), self.group.clone());
        CallLog { session, group, rank: self.rank, period, logged: 0.into(), asked: 0.into() }
    }
}

impl CallLog {
    /// If the other ranks' calls turn out to differ, the job's abort flag is raised, with that [cause](Self::cause).
    pub fn add(&self, calls: impl IntoIterator<Item = (Sequence, Arc<str>)>) -> Result<()> {
        let call = |(sequence, description)| LoggedCall { rank: self.rank, sequence, description };
        lock(&self.group.unsent_calls).extend(calls.into_iter().map(call));
        self.logged.fetch_add(1, Ordering::Relaxed);
        let start = || {
            let (session, group, period) = (self.session.clone(), Arc::downgrade(&self.group), self.period);
            let thread = std::thread::Builder::new().name("collbench-calls".into());
            let started = thread.spawn(move || send_batches(&session, &group, period));
            Ok(started.map_err(|cause| Error::failed("starting a thread", cause))?.thread().clone())
        };
        self.group.call_sender.get_or_init(start).as_ref().map_err(Error::clone)?.unpark();
        Ok(())
    }

    /// Asks whether all calls so far have been matched. The rank may make no more until it has the answer.
    pub fn ask(&self) {
        let ticket = self.logged.load(Ordering::Relaxed);
        if self.asked.swap(ticket, Ordering::Relaxed) != ticket {
            send_calls(&self.session, &self.group);
            self.session.send(Up::AwaitMatch { group: self.group.id, rank: self.rank, ticket });
        }
    }

    /// Waits for the answer. After `patience`, an unmatched call fails the job.
    pub fn wait_until_matched(&self, patience: Duration) -> Result<()> {
        self.ask();
        let (group, rank, ticket) = (self.group.id, self.rank, self.asked.load(Ordering::Relaxed));
        if ticket == 0 {
            return Ok(());
        }
        loop {
            match self.group.wait_until_matched(rank, ticket, patience) {
                Some(outcome) => return outcome,
                None => self.session.send(Up::MatchOverdue { group, rank }),
            }
        }
    }

    /// How the ranks disagree, if the calls that they have made by now show that.
    pub fn disagreement(&self) -> Option<Error> {
        send_calls(&self.session, &self.group);
        self.group.wait_until_matched(self.rank, u64::MAX, NEWS_TIME.max(2 * self.period));
        self.cause()
    }

    /// The failure that raised the abort flag, if one did and this rank has logged calls.
    pub fn cause(&self) -> Option<Error> {
        self.group.cause().filter(|_| self.logged.load(Ordering::Relaxed) > 0)
    }
}

fn send_batches(session: &Session, group: &Weak<Group>, period: Duration) {
    let mut idle_periods = 0;
    loop {
        std::thread::sleep(period);
        let Some(has_sent) = group.upgrade().map(|group| send_calls(session, &group)) else { return };
        idle_periods = if has_sent { 0 } else { idle_periods + 1 };
        if idle_periods >= IDLE_PERIODS {
            std::thread::park();
        }
    }
}

/// Says whether there were any. They leave under the lock, so that batches keep their order.
pub(super) fn send_calls(session: &Session, group: &Group) -> bool {
    let mut unsent = lock(&group.unsent_calls);
    let has_any = !unsent.is_empty();
    if has_any {
        session.send(Up::Calls { group: group.id, calls: std::mem::take(&mut unsent) });
    }
    has_any
}
