//! Reservations: a reader-writer lock on ranges of an allocation, which refuses instead of waiting.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use collbench_core::threads::lock;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// Who has reserved a range. One holder's ranges never conflict with each other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder(u64);

/// The reserved ranges of one allocation.
#[derive(Default)]
pub struct Reserved(Mutex<BTreeMap<Holder, Ranges>>);

#[derive(Default)]
struct Ranges {
    read: RangeSet,
    written: RangeSet,
}

/// The ends of disjoint ranges, by their starts.
#[derive(Default)]
struct RangeSet(BTreeMap<u64, u64>);

impl Default for Holder {
    /// One that is unlike all others.
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl Reserved {
    /// Returns false if another holder has a part of the range, and one of the two writes.
    pub fn try_add(&self, holder: Holder, range: Range<u64>, access: Access) -> bool {
        let mut reserved = lock(&self.0);
        let mut others = reserved.iter().filter(|(other, _)| **other != holder).map(|(_, theirs)| theirs);
        let is_free = range.is_empty()
            || !others.any(|theirs| {
                theirs.written.meets(&range) || access == Access::Write && theirs.read.meets(&range)
            });
        if is_free && !range.is_empty() {
            let own = reserved.entry(holder).or_default();
            if access == Access::Write { &mut own.written } else { &mut own.read }.insert(range);
        }
        is_free
    }

    pub fn remove(&self, holder: Holder) {
        lock(&self.0).remove(&holder);
    }
}

impl RangeSet {
    fn meets(&self, range: &Range<u64>) -> bool {
        self.0.range(..range.end).next_back().is_some_and(|(_, &end)| end > range.start)
    }

    fn insert(&mut self, mut range: Range<u64>) {
        while let Some((&start, &end)) =
            self.0.range(..=range.end).next_back().filter(|it| *it.1 >= range.start)
        {
            if start <= range.start && range.end <= end {
                return;
            }
            self.0.remove(&start);
            range = range.start.min(start)..range.end.max(end);
        }
        self.0.insert(range.start, range.end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_meets_exactly_the_ranges_that_share_a_byte_with_one_of_its_own() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut draw = || {
            let start = rng.u64(..200);
            start..start + rng.u64(1..20)
        };
        for _ in 0..200 {
            let (mut set, inserted) = (RangeSet::default(), [(); 8].map(|()| draw()));
            inserted.iter().for_each(|range| set.insert(range.clone()));
            for range in [(); 20].map(|()| draw()) {
                let meets = inserted.iter().any(|own| own.start < range.end && range.start < own.end);
                assert_eq!(set.meets(&range), meets, "{range:?} in {inserted:?}");
            }
        }
    }
}
