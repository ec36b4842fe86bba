//! The advice, on sweeps whose truth is known.

mod choices;
mod damaged;
mod files;
pub mod machine;
mod overlap;
mod search;
mod truth;
mod workloads;

use collbench_run::Row;

use super::{Options, Recommendation, from_rows};

fn advise(rows: &[Row]) -> Recommendation {
    advise_with(rows, &Options::default())
}

fn advise_with(rows: &[Row], options: &Options) -> Recommendation {
    from_rows(&Vec::from_iter(rows), options).unwrap()
}

/// Each rule's algorithm, protocol and channels.
fn settings(advice: &Recommendation) -> Vec<String> {
    advice
        .rules
        .iter()
        .map(|rule| format!("{} {} {}", rule.algorithm, rule.protocol, rule.channels))
        .collect()
}

fn warns(advice: &Recommendation, words: &str) -> bool {
    advice.all_warnings().iter().any(|warning| warning.contains(words))
}
