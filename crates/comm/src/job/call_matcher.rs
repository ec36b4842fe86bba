//! The coordinator's check that a group's ranks make the same calls. It runs behind the calls, and does no I/O.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;

use super::message::{LoggedCall, Sequence};
use super::names::list;

#[derive(Default)]
pub struct CallMatcher {
    ranks: u32,
    sequences: BTreeMap<Sequence, Progress>,
    /// How many of each rank's calls are open.
    open_calls: HashMap<u32, u64>,
    /// The ranks that wait for their calls to be matched, each with its ticket.
    waiting: BTreeMap<u32, u64>,
}

#[derive(Default)]
struct Progress {
    matched: u64,
    /// The calls after those, which some ranks have yet to make.
    open: VecDeque<OpenCall>,
    /// How many calls each rank has made.
    made: HashMap<u32, u64>,
}

struct OpenCall {
    description: Arc<str>,
    ranks: Vec<u32>,
}

impl Sequence {
    /// Its two ranks, unless it is every rank's.
    fn pair(self) -> Option<[u32; 2]> {
        match self {
            Self::Collectives => None,
            Self::Transfers { from, to } => Some([from, to]),
            Self::Launches { lower, higher } => Some([lower, higher]),
        }
    }

    fn name_call(self, number: u64) -> String {
        match self {
            Self::Collectives => format!("collective {number}"),
            Self::Transfers { from, to } => format!("transfer {number} from rank {from} to rank {to}"),
            Self::Launches { lower, higher } => format!("launch {number} of ranks {lower} and {higher}"),
        }
    }
}

impl CallMatcher {
    pub fn new(ranks: u32) -> Self {
        Self { ranks, ..Self::default() }
    }

    /// The error says how the ranks disagree.
    pub fn add(&mut self, LoggedCall { rank, sequence, description }: LoggedCall) -> Result<(), String> {
        if sequence.pair().is_some_and(|[first, second]| first == second || ![first, second].contains(&rank))
        {
            return Err(format!("rank {rank} has a call of other ranks"));
        }
        let progress = self.sequences.entry(sequence).or_default();
        let made = progress.made.entry(rank).or_default();
        let (number, position) = (*made, made.saturating_sub(progress.matched) as usize);
        *made += 1;
        match progress.open.get_mut(position) {
            None => progress.open.push_back(OpenCall { description, ranks: vec![rank] }),
            Some(open) if open.description == description => open.ranks.push(rank),
            Some(open) => {
                return Err(format!(
                    "the ranks disagree on {}: {}, and rank {rank} has {description}",
                    sequence.name_call(number),
                    open.describe()
                ));
            }
        }
        *self.open_calls.entry(rank).or_default() += 1;
        let members = sequence.pair().map_or(self.ranks as usize, |pair| pair.len());
        if progress.open[0].ranks.len() == members {
            progress.matched += 1;
            for rank in progress.open.pop_front().into_iter().flat_map(|call| call.ranks) {
                self.open_calls.entry(rank).and_modify(|calls| *calls -= 1);
            }
        }
        Ok(())
    }

    pub fn wait(&mut self, rank: u32, ticket: u64) {
        self.waiting.insert(rank, ticket);
    }

    /// The waiting ranks whose calls have all been matched by now, with their tickets.
    pub fn take_matched(&mut self) -> Vec<(u32, u64)> {
        let is_matched = |rank: &u32| self.open_calls.get(rank).is_none_or(|&calls| calls == 0);
        let matched =
            Vec::from_iter(self.waiting.iter().filter(|it| is_matched(it.0)).map(|it| (*it.0, *it.1)));
        matched.iter().for_each(|(rank, _)| _ = self.waiting.remove(rank));
        matched
    }

    /// A call that can never be matched, because a rank that lacks it has `left`, or because all ranks wait.
    pub fn hopeless(&self, left: &BTreeSet<u32>) -> Option<String> {
        if self.waiting.len() + left.len() >= self.ranks as usize {
            return self.unmatched(|_, _| true);
        } else if left.is_empty() {
            return None;
        }
        self.unmatched(|_, lacking| lacking.iter().any(|rank| left.contains(rank)))
    }

    /// A call of `rank` that has not been matched.
    pub fn overdue(&self, rank: u32) -> Option<String> {
        self.unmatched(|open, _| open.ranks.contains(&rank))
    }

    /// Describes the first open call that `is_meant`, given the ranks that lack it.
    fn unmatched(&self, is_meant: impl Fn(&OpenCall, &[u32]) -> bool) -> Option<String> {
        self.sequences.iter().find_map(|(sequence, progress)| {
            progress.open.iter().zip(progress.matched..).find_map(|(open, number)| {
                let members = sequence.pair().map_or_else(|| (0..self.ranks).collect(), Vec::from);
                let lacks = |rank: &u32| progress.made.get(rank).is_none_or(|&made| made <= number);
                let lacking = Vec::from_iter(members.into_iter().filter(lacks));
                is_meant(open, &lacking).then(|| {
                    let (call, others) = (sequence.name_call(number), have(lacking, "nothing to match it"));
                    format!("the ranks disagree on {call}: {}, and {others}", open.describe())
                })
            })
        })
    }
}

impl OpenCall {
    fn describe(&self) -> String {
        have(self.ranks.clone(), &self.description)
    }
}

fn have(mut ranks: Vec<u32>, what: &str) -> String {
    ranks.sort_unstable();
    let verb = if ranks.len() == 1 { "has" } else { "have" };
    format!("{} {verb} {what}", list("rank", "ranks", ranks))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(rank: u32, sequence: Sequence, description: &str) -> LoggedCall {
        LoggedCall { rank, sequence, description: description.into() }
    }

    #[test]
    fn a_rank_is_matched_once_all_others_have_made_its_calls() {
        let mut matcher = CallMatcher::new(3);
        for (rank, description) in [(0, "a"), (0, "b"), (1, "a"), (2, "a"), (2, "b")] {
            matcher.add(call(rank, Sequence::Collectives, description)).unwrap();
        }
        (0..2).for_each(|rank| matcher.wait(rank, 7));
        assert_eq!((matcher.take_matched(), matcher.hopeless(&[].into())), (vec![(1, 7)], None));
        let lacking =
            "the ranks disagree on collective 1: ranks 0, 2 have b, and rank 1 has nothing to match it";
        assert_eq!([matcher.overdue(0), matcher.overdue(1)], [Some(lacking.into()), None]);
        assert_eq!([1, 2].map(|left| matcher.hopeless(&[left].into())), [Some(lacking.into()), None]);
        matcher.add(call(1, Sequence::Collectives, "b")).unwrap();
        assert_eq!(matcher.take_matched(), [(0, 7)]);
    }

    #[test]
    fn each_pair_and_direction_has_an_order_of_its_own() {
        let mut matcher = CallMatcher::new(3);
        let [there, back] = [(0, 2), (2, 0)].map(|(from, to)| Sequence::Transfers { from, to });
        for (rank, sequence, description) in
            [(0, there, "a"), (0, back, "b"), (2, back, "b"), (2, there, "a")]
        {
            matcher.add(call(rank, sequence, description)).unwrap();
        }
        matcher.add(call(2, there, "c")).unwrap();
        assert_eq!(
            matcher.add(call(0, there, "d")).unwrap_err(),
            "the ranks disagree on transfer 1 from rank 0 to rank 2: rank 2 has c, and rank 0 has d"
        );
    }
}
