//! The advice, on sweeps whose truth is known.

mod choices;
mod damaged;
mod doubts;
mod files;
pub mod machine;
mod noisy_search;
mod overlap;
mod published;
mod replay;
mod saving;
mod search;
mod spare_cores;
mod truth;
mod variables;
mod workloads;

use collbench_core::Result;
use collbench_core::collective::Protocol;
use collbench_run::{Row, Run};

use super::{Lookup, MscclFile, Options, Recommendation, from_rows};

struct NoFiles;

impl Lookup for NoFiles {
    fn confirmed(&self, _: &Run) -> Result<Option<Recommendation>> {
        Ok(None)
    }

    fn msccl_file(&self, _: &str, _: Protocol) -> Option<Result<MscclFile>> {
        None
    }
}

fn advise(rows: &[Row]) -> Recommendation {
    advise_with(rows, &Options::default())
}

fn advise_with(rows: &[Row], options: &Options) -> Recommendation {
    from_rows(&Vec::from_iter(rows), options).unwrap()
}

/// Each rule's algorithm, protocol and channels.
fn settings(advice: &Recommendation) -> Vec<String> {
    advice.rules.iter().map(|rule| format!("{} {}", rule.names().join(" "), rule.channels)).collect()
}

fn warns(advice: &Recommendation, words: &str) -> bool {
    advice.all_warnings().iter().any(|warning| warning.contains(words))
}
