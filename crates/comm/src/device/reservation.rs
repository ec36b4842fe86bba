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

type Ranges = Vec<(Range<u64>, Access)>;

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
        let mut others = reserved.iter().filter(|(other, _)| **other != holder).flat_map(|(_, all)| all);
        let is_free = !others.any(|(theirs, their_access)| {
            theirs.start.max(range.start) < theirs.end.min(range.end)
                && (access, *their_access) != (Access::Read, Access::Read)
        });
        if is_free {
            reserved.entry(holder).or_default().push((range, access));
        }
        is_free
    }

    pub fn remove(&self, holder: Holder) {
        lock(&self.0).remove(&holder);
    }
}
