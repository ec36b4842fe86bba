//! Finds where processes that must agree do not.

use std::collections::BTreeMap;

use collbench_core::{Error, Result};

use super::Job;

/// Values by the name that a message gives them. Only text, so that any two versions can compare theirs.
pub type Facts = BTreeMap<String, String>;

/// A message quotes this much of a value.
const QUOTED_CHARS: usize = 100;

impl Job {
    /// Fails on every rank, naming the odd one and the item, unless all have the same facts.
    pub fn compare(&self, facts: &Facts) -> Result<()> {
        let all = self.gather(facts)?;
        self.broadcast(|| difference(&all, |rank| self.name(rank as u32)))?
            .map_or(Ok(()), |it| Err(Error::Invalid(it)))
    }
}

fn difference(all: &[Facts], name: impl Fn(usize) -> String) -> Option<String> {
    let differs = |item: &&String| all.iter().any(|facts| facts.get(*item) != all[0].get(*item));
    let odd = all.iter().find(|&facts| *facts != all[0])?;
    let item = odd.keys().chain(all[0].keys()).find(differs)?;
    let mut counts: BTreeMap<_, usize> = BTreeMap::new();
    all.iter().for_each(|facts| *counts.entry(facts.get(item)).or_default() += 1);
    // In a tie, the lowest rank stands for what is right.
    let usual = (0..all.len()).rev().max_by_key(|&rank| counts[&all[rank].get(item)])?;
    let odd = (0..all.len()).find(|&rank| all[rank].get(item) != all[usual].get(item))?;
    let [odd_value, usual_value] = contrast([odd, usual].map(|rank| all[rank].get(item).map(String::as_str)));
    Some(format!("{item} is {odd_value} for {}, but {usual_value} for {}", name(odd), name(usual)))
}

/// Two values as a message shows them. Long ones are cut to the part where they differ.
pub fn contrast(values: [Option<&str>; 2]) -> [String; 2] {
    let [first, second] = values.map(Option::unwrap_or_default);
    let common = first.chars().zip(second.chars()).take_while(|(a, b)| a == b).count();
    let is_long = first.len().max(second.len()) > QUOTED_CHARS;
    let skipped = if is_long { common.saturating_sub(QUOTED_CHARS / 2) } else { 0 };
    let quote = |value: &str| {
        let part: String = value.chars().skip(skipped).take(QUOTED_CHARS).collect();
        let dots = |is_cut| if is_cut { "…" } else { "" };
        format!("`{}{part}{}`", dots(skipped > 0), dots(value.chars().count() > skipped + QUOTED_CHARS))
    };
    values.map(|value| value.map_or("absent".into(), quote))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(values: &[Option<&str>]) -> Option<String> {
        let facts = |value: &Option<&str>| {
            value
                .iter()
                .map(|value| ("X".into(), value.to_string()))
                .chain([("A".into(), "same".into())])
                .collect()
        };
        difference(&Vec::from_iter(values.iter().map(facts)), |rank| format!("rank {rank}"))
    }

    #[test]
    fn the_minority_is_named() {
        assert_eq!(of(&[Some("1"); 3]), None);
        assert_eq!(of(&[Some("1"), Some("2")]).unwrap(), "X is `2` for rank 1, but `1` for rank 0");
        assert_eq!(of(&[Some("1"), None, None]).unwrap(), "X is `1` for rank 0, but absent for rank 1");
    }

    #[test]
    fn long_values_are_cut_to_their_difference() {
        let [first, second] = ["a", "b"].map(|middle| format!("{0}{middle}{0}", "x".repeat(500)));
        let message = of(&[Some(&first), Some(&second)]).unwrap();
        assert!(message.len() < 300 && message.contains("xbx") && message.contains("xax"), "{message}");
    }
}
