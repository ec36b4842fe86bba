//! The sizes that a test announces, which show how much of it never ran.

/// `minBytes 8 maxBytes 1024 step: 2(factor)`
#[derive(Clone, Copy)]
pub struct Sizes {
    pub min_bytes: u64,
    pub max_bytes: u64,
    pub step: Step,
}

#[derive(Clone, Copy)]
pub enum Step {
    Factor(u64),
    Bytes(u64),
}

impl Step {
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

impl Sizes {
    /// The size that follows a row. A row's own size may have been rounded down to whole elements.
    pub fn after(&self, row_bytes: u64) -> Option<u64> {
        let next = match self.step {
            Step::Factor(factor) => {
                let sizes =
                    std::iter::successors(Some(self.min_bytes.max(1)), |size| size.checked_mul(factor));
                sizes.filter(|&size| size >= row_bytes).nth(1)
            }
            Step::Bytes(step) => {
                let steps = row_bytes.saturating_sub(self.min_bytes).div_ceil(step).checked_add(1)?;
                steps.checked_mul(step)?.checked_add(self.min_bytes)
            }
        };
        next.filter(|&size| size <= self.max_bytes)
    }
}
