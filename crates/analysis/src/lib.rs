//! What a run means. Each module answers one question from the rows of a [`collbench_run::Run`], and needs no GPU.
//! The caller opens the runs, reads any other file, and saves or prints what comes back.
//!
//! | Question | Start at |
//! |---|---|
//! | Which settings should a job use? | [`tune::recommend`], or [`tune::search::Search`] to choose what to measure too |
//! | Did anything get slower? | [`compare::compare`] |
//! | Is the cluster healthy? | [`verdict::Assessment::of`], and [`verdict::Figures::expected`] for one figure |
//! | Which nodes are bad? | [`nodes::Checkup::of`], and [`nodes::floor::judge`] for `--min-busbw` |
//! | Where did the time go? | [`explain::explain`] |
//! | All of that on one page | [`report::Page`] |
//!
//! They tell noise from real differences by [`statistics`].

pub mod compare;
pub mod explain;
pub mod nodes;
pub mod report;
pub mod sizes;
pub mod statistics;
pub mod tune;
pub mod verdict;
pub mod wording;

use std::collections::BTreeMap;

/// The values of each key, in the order in which they came.
fn grouped<K: Ord, V>(items: impl IntoIterator<Item = (K, V)>) -> BTreeMap<K, Vec<V>> {
    let mut groups = BTreeMap::<K, Vec<V>>::new();
    items.into_iter().for_each(|(key, value)| groups.entry(key).or_default().push(value));
    groups
}
