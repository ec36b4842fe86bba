//! How the ranks of a job agree: rounds of control messages in which every rank takes part.
//!
//! Messages are bytes even though the ranks share a process, so that nothing above this module can come to
//! depend on shared memory.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

/// One rank's membership. Dropping it ends the others' waits with an error.
pub struct Job {
    rank: u32,
    hub: Arc<Hub>,
}

/// What a rank posts in a round: one message for everyone, or one for each rank.
type Post = Vec<Vec<u8>>;

struct Hub {
    ranks: u32,
    timeout: Duration,
    state: Mutex<Round>,
    changed: Condvar,
}

#[derive(Default)]
struct Round {
    number: u64,
    posts: Vec<Option<Post>>,
    /// The posts of the round before, which slower ranks have yet to read.
    finished: Arc<Vec<Post>>,
    broken: Option<Error>,
}

impl Job {
    /// The members of a job whose ranks are threads of this process. No round waits longer than `timeout`.
    pub fn local(ranks: u32, timeout: Duration) -> Vec<Self> {
        let state = Mutex::new(Round { posts: vec![None; ranks as usize], ..Round::default() });
        let hub = Arc::new(Hub { ranks, timeout, state, changed: Condvar::new() });
        (0..ranks).map(|rank| Self { rank, hub: hub.clone() }).collect()
    }

    pub fn rank(&self) -> u32 {
        self.rank
    }

    pub fn ranks(&self) -> u32 {
        self.hub.ranks
    }

    /// Every rank's value, in rank order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        self.round(vec![encode(value)?])?.iter().map(|post| decode(&post[0])).collect()
    }

    /// Every rank's value on rank 0, and nothing on the others.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let posts = self.round(vec![encode(value)?])?;
        posts.iter().filter(|_| self.rank == 0).map(|post| decode(&post[0])).collect()
    }

    /// Gives `values[r]` to rank `r`, and returns what each rank gave this one.
    pub fn all_to_all<T: Serialize + DeserializeOwned>(&self, values: &[T]) -> Result<Vec<T>> {
        let post = values.iter().map(encode).collect::<Result<_>>()?;
        self.round(post)?
            .iter()
            .map(|post| decode(post.get(self.rank as usize).map_or(&[], Vec::as_slice)))
            .collect()
    }

    /// The value that rank 0 makes.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, make: impl FnOnce() -> T) -> Result<T> {
        let post = if self.rank == 0 { encode(&make())? } else { Vec::new() };
        decode(&self.round(vec![post])?[0][0])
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

    fn round(&self, post: Post) -> Result<Arc<Vec<Post>>> {
        let hub = &*self.hub;
        let mut round = hub.lock();
        if let Some(error) = &round.broken {
            return Err(error.clone());
        }
        let number = round.number;
        round.posts[self.rank as usize] = Some(post);
        if round.posts.iter().all(Option::is_some) {
            round.finished = Arc::new(round.posts.iter_mut().filter_map(Option::take).collect());
            round.number += 1;
            hub.changed.notify_all();
        }
        let unfinished = |round: &mut Round| round.number == number && round.broken.is_none();
        let waited = hub.changed.wait_timeout_while(round, hub.timeout, unfinished);
        let mut round = waited.unwrap_or_else(PoisonError::into_inner).0;
        if round.number != number {
            return Ok(round.finished.clone());
        }
        let late = round.posts.iter().position(Option::is_none).unwrap_or_default();
        let timeout = humantime::format_duration(hub.timeout);
        hub.changed.notify_all();
        let error =
            Error::Timeout(format!("rank {} waited {timeout} for rank {late} to join a call", self.rank));
        Err(round.broken.get_or_insert(error).clone())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.hub.lock().broken.get_or_insert(Error::Failed(format!("rank {} has left", self.rank)));
        self.hub.changed.notify_all();
    }
}

impl Hub {
    fn lock(&self) -> MutexGuard<'_, Round> {
        crate::lock(&self.state)
    }
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|cause| Error::failed("encoding a control message", cause))
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| Error::failed("the ranks are in different calls", cause))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::on_threads;

    #[test]
    fn rounds_deliver_in_rank_order() {
        on_threads(Job::local(5, Duration::from_secs(60)), |job| {
            for round in 0..50 {
                assert_eq!(job.all_gather(&(job.rank() + round)).unwrap(), Vec::from_iter(round..round + 5));
            }
            let given: Vec<_> = (0..5).map(|to| (job.rank(), to)).collect();
            assert_eq!(
                job.all_to_all(&given).unwrap(),
                Vec::from_iter((0..5).map(|from| (from, job.rank())))
            );
            assert_eq!(job.broadcast(|| job.rank() + 7).unwrap(), 7);
            let outcome = if job.rank() < 3 { Ok(()) } else { Err(Error::Invalid(job.rank().to_string())) };
            assert_eq!(job.all_ok(outcome), Err(Error::Invalid("3".into())));
        });
    }

    #[test]
    fn a_missing_rank_is_named() {
        let jobs = Job::local(2, Duration::from_millis(10));
        assert!(
            matches!(jobs[0].all_gather(&()), Err(Error::Timeout(message)) if message.contains("for rank 1"))
        );
        let mut jobs = Job::local(2, Duration::from_secs(60));
        jobs.pop();
        assert_eq!(jobs[0].all_gather(&()), Err(Error::Failed("rank 1 has left".into())));
    }
}
