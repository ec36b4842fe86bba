//! How messages name sets of ranks and processes.

/// A list names this many runs of numbers at most.
const MAX_RUNS: usize = 8;

/// Such as `rank 3`, or `ranks 0 to 7, 12`. The numbers must ascend.
pub fn list(singular: &str, plural: &str, numbers: impl IntoIterator<Item = u32>) -> String {
    let numbers: Vec<u32> = numbers.into_iter().collect();
    let describe = |run: &[u32]| match run {
        [first, _, .., last] => format!("{first} to {last}"),
        _ => Vec::from_iter(run.iter().map(u32::to_string)).join(", "),
    };
    let mut runs = numbers.chunk_by(|before, after| before + 1 == *after);
    let named = Vec::from_iter(runs.by_ref().take(MAX_RUNS).map(describe)).join(", ");
    let noun = if numbers.len() == 1 { singular } else { plural };
    match runs.map(<[u32]>::len).sum() {
        0 => format!("{noun} {named}"),
        more => format!("{noun} {named} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_shortened_and_long_lists_cut() {
        assert_eq!(list("rank", "ranks", [3]), "rank 3");
        assert_eq!(list("rank", "ranks", [0, 1, 2, 3, 7, 8, 12]), "ranks 0 to 3, 7, 8, 12");
        assert_eq!(list("rank", "ranks", (0..20).step_by(2)), "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 2 more");
    }
}
