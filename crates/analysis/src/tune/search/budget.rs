//! Shares `--budget` among the phases of a search, and keeps enough of it for confirming.

use std::collections::BTreeSet;
use std::time::Duration;

/// Variables gain the most, but their finalists and the rest of the search need time too.
const SCREENING_SHARE: f64 = 0.45;
/// Confirming measures some sizes again, and may take a second round.
const CONFIRMING_MARGIN: u32 = 2;

/// In the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// Variables at a few sizes.
    Screening,
    /// The best of them at every size.
    Finalists,
    /// Channels and rules.
    Searching,
    Confirming,
    /// Registered and symmetric buffers.
    Buffers,
}

pub struct Budget {
    limit: Option<Duration>,
    /// The probes that measure the engine's own choice at every size of every collective.
    probes_in_pass: u32,
    /// A pass starts the engine once for each split.
    splits: u32,
    /// The longest that it has taken to start the engine and measure a first probe.
    start: Duration,
    /// The time that the other probes took, and their candidates.
    probing: (Duration, u32),
    has_searched: bool,
    cut: BTreeSet<Phase>,
}

impl Budget {
    pub fn new(limit: Option<Duration>, probes_in_pass: u32, splits: u32) -> Self {
        let (start, probing, has_searched, cut) = Default::default();
        Self { limit, probes_in_pass, splits, start, probing, has_searched, cut }
    }

    pub fn note_start(&mut self, took: Duration) {
        self.start = self.start.max(took);
    }

    pub fn note_probe(&mut self, took: Duration, candidates: u32) {
        self.probing = (self.probing.0 + took, self.probing.1 + candidates);
    }

    /// Whether a phase may go on, `spent` into the search. One that has been refused stays so.
    pub fn allows(&mut self, phase: Phase, spent: Duration) -> bool {
        let Some(limit) = self.limit else { return true };
        let pass = self.probing.0 / self.probing.1.max(1) * self.probes_in_pass;
        let fits = match phase {
            // Besides its own start, it leaves time for the finalists' and for the search's first.
            Phase::Screening => {
                spent < limit.mul_f64(SCREENING_SHARE) && spent + self.start * (self.splits + 2) < limit
            }
            Phase::Finalists | Phase::Confirming => spent < limit,
            // Advice needs one row at least.
            Phase::Searching if !std::mem::replace(&mut self.has_searched, true) => true,
            Phase::Searching => {
                spent + (self.start + 2 * pass) * CONFIRMING_MARGIN + self.start * (self.splits - 1) < limit
            }
            Phase::Buffers => spent + self.start < limit,
        };
        self.cut.extend((!fits).then_some(phase));
        !self.has_cut(phase)
    }

    pub fn has_cut(&self, phase: Phase) -> bool {
        self.cut.contains(&phase)
    }

    /// What remains of the limit, if there is one.
    pub fn left(&self, spent: Duration) -> Option<Duration> {
        self.limit.map(|limit| limit.saturating_sub(spent))
    }

    /// What was not finished, in words.
    pub fn unfinished(&self) -> Vec<&'static str> {
        let subject = |phase: &Phase| match phase {
            Phase::Screening | Phase::Finalists => "variables",
            Phase::Searching | Phase::Confirming => "channels and rules",
            Phase::Buffers => "kinds of buffer",
        };
        collbench_core::collective::distinct(self.cut.iter().map(subject))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_ends_while_confirming_still_fits() {
        let seconds = Duration::from_secs;
        let mut budget = Budget::new(Some(seconds(100)), 20, 1);
        budget.note_start(seconds(3));
        budget.note_probe(seconds(1), 10);
        assert!(
            budget.allows(Phase::Screening, seconds(44)) && !budget.allows(Phase::Screening, seconds(46))
        );
        // A pass takes 2 s, so confirming is given 2 * (3 + 2 * 2) s.
        assert!([50, 85].map(|spent| budget.allows(Phase::Searching, seconds(spent))) == [true; 2]);
        assert!([87, 50].map(|spent| budget.allows(Phase::Searching, seconds(spent))) == [false; 2]);
        assert!(budget.allows(Phase::Confirming, seconds(99)));
        assert_eq!(budget.unfinished(), ["variables", "channels and rules"]);
    }

    #[test]
    fn time_is_kept_for_a_start_under_each_split() {
        let allows = |phase, spent| {
            let mut budget = Budget::new(Some(Duration::from_secs(100)), 3, 3);
            budget.note_start(Duration::from_secs(15));
            budget.has_searched = true;
            budget.allows(phase, Duration::from_secs(spent))
        };
        assert_eq!([24, 26].map(|spent| allows(Phase::Screening, spent)), [true, false]);
        assert_eq!([39, 41].map(|spent| allows(Phase::Searching, spent)), [true, false]);
    }
}
