//! Each cell's time in both runs, for a spreadsheet.

use std::collections::HashMap;

use super::matching::{Matched, Pair};
use super::noise::CellChange;
use super::ranges::ChangedRange;
use super::span::Span;

#[derive(Debug)]
pub struct CellPair {
    /// Of this cell alone.
    pub span: Span,
    pub first_us: Option<f64>,
    pub second_us: Option<f64>,
    /// `slower` or `faster` in a range that changed beyond the noise, and else `same`, `lost`, `new` or `untimed`.
    pub result: &'static str,
}

pub fn list(ranges: &[ChangedRange], cells: &[CellChange], matched: &Matched) -> Vec<CellPair> {
    let mut changed = HashMap::new();
    for range in ranges {
        let result = if range.log_ratio > 0.0 { "slower" } else { "faster" };
        changed.extend(range.members.iter().map(|&index| (std::ptr::from_ref(cells[index].pair), result)));
    }
    let line = |pair: &Pair| {
        let (first_us, second_us) = (pair.first.time_us(), pair.second.time_us());
        let result = match (first_us, second_us) {
            (Some(_), Some(_)) => changed.get(&std::ptr::from_ref(pair)).copied().unwrap_or("same"),
            (Some(_), None) => "lost",
            (None, Some(_)) => "new",
            (None, None) => "untimed",
        };
        CellPair { span: Span::of(&[pair], matched), first_us, second_us, result }
    };
    matched.wanted().map(line).collect()
}
