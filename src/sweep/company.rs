//! Decides which rival is sampled next, and keeps the communicators of a split job in step.
//!
//! They share links and switches, so a time means most while all do the same. Every sample starts from a round of the
//! whole job, and a communicator that has enough samples keeps running for as long as another needs more.

use serde::{Deserialize, Serialize};

use crate::job::Job;

/// A rank's place among the communicators that run at once. The default is that of a job which is one communicator.
#[derive(Default)]
pub struct Company<'a> {
    /// All ranks of all communicators.
    job: Option<&'a Job>,
    team: u32,
    /// Whether kernels of several communicators share a GPU.
    is_crowded: bool,
    /// Rivals take turns, from this position on.
    next_rival: usize,
}

/// What a rank wants. The least of all ranks' wishes is granted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Wish {
    Work { team: u32 },
    Sample { has_had_turn: bool, rival: usize },
    NoMoreSamples,
    Done,
}

impl<'a> Company<'a> {
    pub fn of(job: &'a Job, team: u32, is_crowded: bool) -> Self {
        Self { job: Some(job), team, is_crowded, next_rival: 0 }
    }

    /// Comes before each group of rivals.
    pub fn begin(&mut self) {
        self.next_rival = 0;
    }

    /// Comes before work that is not a sample, and holds the others' samples off until this rank's next call.
    ///
    /// On a shared GPU it also waits for the others' work. Allocating or loading there waits for their kernels, which may
    /// be waiting for a launch that it holds up.
    pub fn before_work(&mut self) {
        let wish = Wish::Work { team: self.team };
        while self.ask(wish) < wish && self.is_crowded {}
    }

    /// The rival that all sample now, until nobody wants more. It need not be one of this rank's `unfinished`.
    pub fn next_sample(&mut self, unfinished: &[usize]) -> Option<usize> {
        loop {
            let wishes =
                unfinished.iter().map(|&rival| Wish::Sample { has_had_turn: rival < self.next_rival, rival });
            match self.ask(wishes.min().unwrap_or(Wish::NoMoreSamples)) {
                Wish::Work { .. } => {}
                Wish::Sample { rival, .. } => return Some(rival),
                Wish::NoMoreSamples | Wish::Done => return None,
            }
        }
    }

    /// Waits until every communicator of `job` has finished its rivals.
    pub fn finish(job: &Job) {
        while Company::of(job, 0, false).ask(Wish::Done) != Wish::Done {}
    }

    /// A job that has ended grants `Done`. Its next round says why.
    fn ask(&mut self, wish: Wish) -> Wish {
        let granted = match self.job {
            None => wish,
            Some(job) => job.roll_call(&wish).into_iter().flatten().flatten().min().unwrap_or(Wish::Done),
        };
        if let Wish::Sample { rival, .. } = granted {
            self.next_rival = rival + 1;
        }
        granted
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;
    use std::time::Duration;

    use super::*;
    use crate::{lock, on_threads};

    #[test]
    fn all_sample_the_same_rival_until_nobody_wants_more() {
        // How many samples each team needs of each rival.
        let needs = [[1, 0, 2], [3, 0, 1], [0, 0, 0]];
        let seen =
            on_threads(Job::local(3, Duration::from_secs(60)).iter().zip(needs), |(job, mut needs)| {
                let (mut company, mut seen) = (Company::of(job, job.rank(), false), Vec::new());
                // The last team needs longer to get ready.
                (0..=job.rank()).for_each(|_| company.before_work());
                while let Some(rival) =
                    company.next_sample(&Vec::from_iter((0..3).filter(|&at| needs[at] > 0)))
                {
                    needs[rival] -= 1;
                    seen.push(rival);
                }
                Company::finish(job);
                seen
            });
        assert_eq!(seen, [[0, 2, 0, 2, 0]; 3]);
    }

    #[test]
    fn on_a_shared_gpu_teams_work_one_at_a_time() {
        let order = Mutex::new(Vec::new());
        on_threads(&Job::local(3, Duration::from_secs(60)), |job| {
            let mut company = Company::of(job, job.rank(), true);
            for _ in 0..2 {
                company.before_work();
                lock(&order).push(job.rank());
            }
            Company::finish(job);
        });
        assert_eq!(*lock(&order), [0, 0, 1, 1, 2, 2]);
    }
}
