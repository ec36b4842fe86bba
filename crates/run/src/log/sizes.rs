//! The sizes that a test announces, which show how much of it never ran.

use std::collections::BTreeSet;

/// `minBytes 8 maxBytes 1024 step: 2(factor)`
#[derive(Clone, Copy)]
pub struct SizeRange {
    pub min_bytes: u64,
    pub max_bytes: u64,
    pub step: SizeStep,
}

#[derive(Clone, Copy)]
pub enum SizeStep {
    Factor(u64),
    Bytes(u64),
}

impl SizeStep {
    /// `2(factor)` or `1048576(bytes)`
    pub fn parse(word: &str) -> Option<Self> {
        let (number, kind) = word.split_once('(')?;
        let number = number.parse().ok()?;
        if kind.eq_ignore_ascii_case("factor)") {
            (number > 1).then_some(Self::Factor(number))
        } else {
            (number > 0).then_some(Self::Bytes(number))
        }
    }
}

impl SizeRange {
    /// The size that follows a row. A row's own size may have been rounded down to whole elements.
    pub fn after(&self, row_bytes: u64) -> Option<u64> {
        self.at_least(self.at_least(row_bytes)?.checked_add(1)?)
    }

    /// The first size of each gap after one of `rows`, which rounding made smaller by less than `slack`. A table with other
    /// sizes than those announced shows none.
    pub fn gaps(&self, rows: &BTreeSet<u64>, slack: u64) -> Vec<u64> {
        if !rows.iter().all(|&row| self.at_least(row).is_some_and(|size| size - row < slack)) {
            return Vec::new();
        }
        let next = rows.iter().filter_map(|row| self.at_least(row.saturating_add(slack)));
        let is_absent = |&size: &u64| rows.range(size - slack + 1..=size).next().is_none();
        BTreeSet::from_iter(next.filter(is_absent)).into_iter().collect()
    }

    fn at_least(&self, bytes: u64) -> Option<u64> {
        let size = match self.step {
            SizeStep::Factor(factor) => {
                std::iter::successors(Some(self.min_bytes.max(1)), |size| size.checked_mul(factor))
                    .find(|&size| size >= bytes)
            }
            SizeStep::Bytes(step) => bytes
                .saturating_sub(self.min_bytes)
                .div_ceil(step)
                .checked_mul(step)?
                .checked_add(self.min_bytes),
        };
        size.filter(|&size| size <= self.max_bytes)
    }
}
