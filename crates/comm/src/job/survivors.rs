//! Jobs whose rounds go on without a lost process, and parts of a job that need no round to be made.

use std::hash::{DefaultHasher, Hash, Hasher};

use collbench_core::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::message::{ABSENT, GroupId, Up, decode};
use super::{Job, control_message, read};

impl Job {
    /// The same ranks in a job that outlives the loss of any process but process 0. Its rounds are for
    /// [`Job::reduce`], [`Job::gather_each`], [`Job::send_to`] and what rank 0 says. A process that keeps one waiting for twice this
    /// job's patience is evicted, so that parts have given up on it by then.
    ///
    /// A job can have only one.
    pub fn fault_tolerant(&self) -> Self {
        let (id, process_map) = (self.child_id("survivors"), self.group.process_map.clone());
        let mut survivors =
            Self::open(&self.process, id, process_map, self.rank, self.patience.saturating_mul(2));
        survivors.outlives_losses = true;
        self.process.session.send(Up::Outlive { group: id });
        survivors
    }

    /// The job of `ranks`, in their order, or `None` if this rank is not among them. They must give the same `name`,
    /// which no other part may ever have. Nobody is waited for, so this works whoever has been lost.
    pub fn part(&self, name: impl Hash, ranks: &[u32]) -> Option<Self> {
        let rank = ranks.iter().position(|&rank| rank == self.rank)? as u32;
        let process_map = ranks.iter().map(|&rank| self.group.process_map[rank as usize]).collect();
        Some(Self::open(&self.process, self.child_id(name), process_map, rank, self.patience / 2))
    }

    /// On rank 0, every rank's value, or how its process was lost. The others get nothing.
    pub fn gather_each<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<Result<T>>> {
        let deliveries = self.round(vec![control_message(Some(0), value)?])?;
        let answer = |from| match deliveries.binary_search_by_key(&(ABSENT, from), |it| (it.to, it.from)) {
            Ok(at) => decode(&deliveries[at].bytes).map(Err),
            Err(_) => read(&deliveries, Some(0), from).map(Ok),
        };
        (0..self.ranks()).filter(|_| self.rank == 0).map(answer).collect()
    }

    /// All processes run one release, so they hash alike.
    pub(super) fn child_id(&self, name: impl Hash) -> GroupId {
        let mut hasher = DefaultHasher::new();
        (self.group.id, name).hash(&mut hasher);
        hasher.finish()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::time::Duration;

    use crate::job::tests::spread;
    use collbench_core::Error;
    use collbench_core::threads::on_threads;

    #[test]
    fn rounds_and_other_parts_go_on_without_a_lost_process() {
        on_threads(spread(&[1, 1, 2]), |job| {
            let survivors = job.fault_tolerant();
            assert_eq!(survivors.reduce(&job.rank(), |all| all), Ok(vec![0, 1, 2, 3]));
            match job.rank() {
                0 => job.process.session.lose(1, "planted"),
                // As if it had stopped, it says nothing more.
                1 => return std::mem::forget((survivors, job)),
                _ => {}
            }
            let lost = Error::Failed(format!("lost {}: planted", job.name(1)));
            assert_eq!(survivors.reduce(&job.rank(), |all| all), Ok(vec![0, 2, 3]));
            let gathered =
                if job.rank() == 0 { vec![Ok(0), Err(lost.clone()), Ok(2), Ok(3)] } else { Vec::new() };
            assert_eq!(survivors.gather_each(&job.rank()), Ok(gathered));
            if let Some(part) = survivors.part("struck", &[1, 2]) {
                assert_eq!(part.all_gather(&()), Err(lost));
            }
            if let Some(part) = survivors.part("whole", &[0, 3]) {
                assert_eq!(part.all_gather(&job.rank()), Ok(vec![0, 3]));
            }
            assert_eq!(survivors.broadcast(|| 5), Ok(5));
            assert!(!survivors.abort_flag().is_raised());
        });
    }

    #[test]
    fn a_reduction_over_many_ranks_leaves_out_the_lost() {
        on_threads(spread(&[1, 2, 70]), |job| {
            let survivors = job.fault_tolerant();
            survivors.gather_each(&()).unwrap();
            match job.rank() {
                0 => job.process.session.lose(1, "planted"),
                1 | 2 => return std::mem::forget((survivors, job)),
                _ => {}
            }
            let living = Vec::from_iter([0].into_iter().chain(3..73));
            assert_eq!(survivors.reduce(&job.rank(), |all| all), Ok(living));
            survivors.gather_each(&()).unwrap();
        });
    }

    #[test]
    fn a_process_whose_rank_never_comes_is_put_out() {
        let all_done = Barrier::new(2);
        let heard = on_threads(spread(&[1, 1]), |mut job| {
            let mut survivors = job.fault_tolerant();
            survivors.gather_each(&()).unwrap();
            (survivors.patience, job.patience) = (Duration::from_millis(20), Duration::from_secs(60));
            let heard = match job.rank() {
                0 => survivors.gather_each(&()).unwrap().remove(1),
                _ => job.all_gather(&()).map(drop),
            };
            all_done.wait();
            heard.unwrap_err().to_string()
        });
        assert_eq!(heard, ["lost process 1: its ranks kept the others waiting for 20ms"; 2]);
    }
}
