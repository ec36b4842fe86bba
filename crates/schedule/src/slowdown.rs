//! A rank or a link that is made slow on purpose, so that there is something to find.

use std::time::Instant;

use collbench_core::{Error, Result};

use super::flat::{FlatProgram, FlatStep, Item, StepHead};

/// What is slowed, and by how much. The default slows nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Slowdown {
    /// All of this rank's moves take longer.
    pub rank: Option<u32>,
    /// (sender, receiver). Between nodes, the sender's proxy takes longer to write. Inside a node it is the
    /// sender's moves that write to the link, so those take longer.
    pub link: Option<(u32, u32)>,
    /// 100 makes it twice as slow.
    pub extra_percent: u16,
}

impl Slowdown {
    /// What a row's note says of it. `None` if nothing is slowed.
    pub fn describe(self) -> Option<String> {
        let rank = self.rank.map(|rank| format!("rank {rank}"));
        let link =
            self.link.map(|(sender, receiver)| format!("the link from rank {sender} to rank {receiver}"));
        let slowed = rank.into_iter().chain(link).reduce(|rank, link| format!("{rank} and {link}"))?;
        Some(format!(
            "{slowed} ran {} times as slowly on purpose",
            f64::from(100 + self.extra_percent) / 100.0
        ))
    }

    pub fn check(self, ranks: u32) -> Result<()> {
        let ends = self.link.into_iter().flat_map(|(sender, receiver)| [sender, receiver]);
        let mut named = self
            .rank
            .map(|rank| ("--slow-rank", rank))
            .into_iter()
            .chain(ends.map(|rank| ("--slow-link", rank)));
        if let Some((flag, rank)) = named.find(|&(_, rank)| rank >= ranks) {
            return Err(Error::invalid(flag, format!("{rank} is outside 0 to {}", ranks - 1)));
        }
        if self.link.is_some_and(|(sender, receiver)| sender == receiver) {
            return Err(Error::invalid("--slow-link", "a link joins two different ranks"));
        }
        Ok(())
    }

    /// The extra time of the link from `sender` to `receiver`.
    pub fn of_link(self, sender: u32, receiver: u32) -> u16 {
        if self.link == Some((sender, receiver)) { self.extra_percent } else { 0 }
    }

    /// Marks the steps of `rank` that are to take longer. `is_direct` says that no proxy serves a peer.
    pub fn mark(self, program: &mut FlatProgram, rank: u32, is_direct: impl Fn(u32) -> bool) {
        let is_slowed = |step: &FlatStep| {
            self.rank == Some(rank)
                || step.sends.iter().any(|sent| self.link == Some((rank, sent.peer)) && is_direct(sent.peer))
        };
        for each in program.lanes.iter_mut().flat_map(|lane| &mut lane.loops) {
            for step in each.steps.iter().filter(|step| is_slowed(step)) {
                let head = &mut each.items[step.items.start];
                *head = Item::literal(StepHead { extra_percent: self.extra_percent, ..head.head() });
            }
        }
    }

    /// Stays busy for `extra_percent` of the time since `began`. A sleep would overshoot by far.
    pub fn linger(began: Instant, extra_percent: u16) {
        let until = began.elapsed() * (100 + u32::from(extra_percent)) / 100;
        while began.elapsed() < until {
            std::hint::spin_loop();
        }
    }
}

impl FlatProgram {
    /// Whether any step is marked to take longer.
    pub fn is_slowed(&self) -> bool {
        self.lanes.iter().flat_map(|lane| &lane.loops).any(|each| {
            each.steps.iter().any(|step| each.items[step.items.start].head::<StepHead>().extra_percent > 0)
        })
    }
}
