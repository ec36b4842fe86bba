//! Decides which candidate is sampled next, and keeps the communicators of a split job in step.
//!
//! They share links and switches, so a time means most while all do the same. Every sample starts from a round of the
//! whole job, and a communicator that has enough samples keeps running for as long as another needs more.

use collbench_comm::job::Job;
use serde::{Deserialize, Serialize};

/// A rank's place among the communicators that run at once. The default is that of a job which is not split, and
/// sends no message.
#[derive(Default)]
pub struct Lockstep<'a> {
    /// All ranks of all communicators.
    job: Option<&'a Job>,
    subcomm: u32,
    /// Whether kernels of several communicators share a GPU.
    shares_gpu: bool,
    /// Candidates take turns, from this position on.
    next_candidate: usize,
}

/// What a rank needs to do next. All ranks take the earliest kind that any of them asks for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Action {
    Work { subcomm: u32 },
    Sample { has_had_turn: bool, candidate: usize },
    NoMoreSamples,
    Done,
}

impl<'a> Lockstep<'a> {
    pub fn of(job: &'a Job, subcomm: u32, shares_gpu: bool) -> Self {
        Self { job: Some(job), subcomm, shares_gpu, next_candidate: 0 }
    }

    /// Comes before each group of candidates.
    pub fn begin(&mut self) {
        self.next_candidate = 0;
    }

    /// Comes before work that is not a sample, and holds the others' samples off until this rank's next call.
    ///
    /// On a shared GPU it also waits for the others' work. Allocating or loading there waits for their kernels, which may
    /// be waiting for a launch that it holds up.
    pub fn before_work(&mut self) {
        let action = Action::Work { subcomm: self.subcomm };
        while self.ask(action) < action && self.shares_gpu {}
    }

    /// The candidate that all sample now, until nobody wants more. It need not be one of this rank's `unfinished`.
    pub fn next_sample(&mut self, unfinished: &[usize]) -> Option<usize> {
        loop {
            let actions = unfinished.iter().map(|&candidate| Action::Sample {
                has_had_turn: candidate < self.next_candidate,
                candidate,
            });
            match self.ask(actions.min().unwrap_or(Action::NoMoreSamples)) {
                Action::Work { .. } => {}
                Action::Sample { candidate, .. } => return Some(candidate),
                Action::NoMoreSamples | Action::Done => return None,
            }
        }
    }

    /// Waits until every communicator of `job` has finished its candidates.
    pub fn finish(job: &Job) {
        while Lockstep::of(job, 0, false).ask(Action::Done) != Action::Done {}
    }

    /// A job that has ended grants `Done`. Its next round says why.
    fn ask(&mut self, action: Action) -> Action {
        let granted = match self.job {
            None => action,
            Some(job) => {
                job.reduce(&action, |all| all.into_iter().min()).ok().flatten().unwrap_or(Action::Done)
            }
        };
        if let Action::Sample { candidate, .. } = granted {
            self.next_candidate = candidate + 1;
        }
        granted
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;
    use std::time::Duration;

    use super::*;
    use collbench_core::threads::{lock, on_threads};

    #[test]
    fn all_sample_the_same_candidate_until_nobody_wants_more() {
        // How many samples each sub-communicator needs of each candidate.
        let needs = [[1, 0, 2], [3, 0, 1], [0, 0, 0]];
        let seen =
            on_threads(Job::local(3, Duration::from_secs(60)).iter().zip(needs), |(job, mut needs)| {
                let (mut lockstep, mut seen) = (Lockstep::of(job, job.rank(), false), Vec::new());
                // The last sub-communicator needs longer to get ready.
                (0..=job.rank()).for_each(|_| lockstep.before_work());
                while let Some(candidate) =
                    lockstep.next_sample(&Vec::from_iter((0..3).filter(|&at| needs[at] > 0)))
                {
                    needs[candidate] -= 1;
                    seen.push(candidate);
                }
                Lockstep::finish(job);
                seen
            });
        assert_eq!(seen, [[0, 2, 0, 2, 0]; 3]);
    }

    #[test]
    fn on_a_shared_gpu_subcomms_work_one_at_a_time() {
        let order = Mutex::new(Vec::new());
        on_threads(&Job::local(3, Duration::from_secs(60)), |job| {
            let mut lockstep = Lockstep::of(job, job.rank(), true);
            for _ in 0..2 {
                lockstep.before_work();
                lock(&order).push(job.rank());
            }
            Lockstep::finish(job);
        });
        assert_eq!(*lock(&order), [0, 0, 1, 1, 2, 2]);
    }
}
