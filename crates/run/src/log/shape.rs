//! On how many ranks and nodes a test ran. Published tables often lack some `# Rank` lines, or all of them.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use collbench_core::collective::names::counted;
use collbench_core::collective::{Backend, Collective};

use super::columns::TableRow;
use super::identify;
use super::scan::LoggedTest;

const NO_RANK_LINES: &str = "lacks the `# Rank` lines above the table";

pub struct Shape {
    /// Those of rank 0's group, which are all unless `NCCL_TESTS_SPLIT` is set.
    pub ranks: u32,
    pub nodes: u32,
    /// Those of all groups, since the log has one time for all. Empty unless all are known.
    pub hosts: Vec<String>,
    pub groups: usize,
    pub shared_gpu: bool,
    /// What was worked out or assumed, as the rest of a sentence about the test.
    pub doubt: Option<String>,
}

impl Shape {
    /// For a test with figures, which must fit both. The error is the cause.
    pub fn with_collective(
        path: &Path,
        test: &LoggedTest,
        entries: &[TableRow],
    ) -> Result<(Self, Collective), String> {
        if let Some(shape) = Self::listed(test) {
            return identify::collective(path, test, entries, shape.ranks)
                .map(|collective| (shape, collective));
        }
        let unknown = || format!("it {NO_RANK_LINES}, and its figures do not tell how many ranks ran");
        let ranks = test.stated_ranks.or_else(|| ranks_by_figures(test, entries)).ok_or_else(unknown)?;
        let collective = identify::collective(path, test, entries, ranks)?;
        // Some collectives have the same figures on any number of ranks.
        if test.stated_ranks.is_none() && collective.bus_factor(2) == collective.bus_factor(4) {
            return Err(unknown());
        }
        let source = match test.stated_ranks {
            Some(_) => "names no host".into(),
            None => format!("{NO_RANK_LINES}. Its figures are those of {}", counted(ranks as usize, "rank")),
        };
        let nodes = match test.ranks_per_process == Some(ranks) {
            true => "One process ran them, so they are on one node",
            false => "The nodes are unknown, and are counted as one",
        };
        let doubt = Some(format!("{source}. {nodes}"));
        Ok((Self { ranks, nodes: 1, hosts: Vec::new(), groups: 1, shared_gpu: false, doubt }, collective))
    }

    /// What the `# Rank` lines say, if there are any.
    pub fn listed(test: &LoggedTest) -> Option<Self> {
        let (first, last) = (test.ranks.first()?, test.ranks.iter().max_by_key(|rank| rank.rank)?);
        let members = || test.ranks.iter().filter(|rank| rank.group == first.group);
        let gpus = BTreeSet::from_iter(test.ranks.iter().map(|rank| (&rank.host, rank.ordinal, &rank.bus)));
        let on_gpu = test.engine.is_none_or(|(_, backend)| backend != Backend::Cpu);
        let mut shape = Self {
            ranks: members().count() as u32,
            nodes: HashSet::<_>::from_iter(members().map(|rank| &rank.host)).len() as u32,
            hosts: hosts(test),
            groups: BTreeSet::from_iter(test.ranks.iter().map(|rank| rank.group)).len(),
            shared_gpu: on_gpu && gpus.len() < test.ranks.len(),
            doubt: None,
        };
        if shape.groups == 1 && last.rank >= shape.ranks {
            let (listed, ranks) = (shape.ranks, last.rank.checked_add(1)?);
            // The last rank has its host's last GPU.
            let has_all_hosts = u64::from(shape.nodes) * (u64::from(last.ordinal) + 1) == u64::from(ranks);
            let nodes =
                if has_all_hosts { "" } else { ". Its nodes are unknown, and only those listed are counted" };
            shape.doubt = Some(format!("lists only {listed} of its {ranks} ranks{nodes}"));
            shape.ranks = ranks;
            shape.hosts.retain(|_| has_all_hosts);
        }
        Some(shape)
    }
}

/// Those that are listed, sorted.
pub fn hosts(test: &LoggedTest) -> Vec<String> {
    BTreeSet::from_iter(test.ranks.iter().map(|rank| &rank.host)).into_iter().cloned().collect()
}

/// Where each rank has a block, the size and the count tell. In an all-reduce, busbw is 2 (n - 1) / n times algbw, and
/// their rounding must leave one n.
fn ranks_by_figures(test: &LoggedTest, entries: &[TableRow]) -> Option<u32> {
    let largest = entries.iter().max_by_key(|entry| entry.bytes)?;
    let blocks = (largest.bytes / largest.dtype.bytes()).checked_div(largest.count)?;
    if blocks > 1 {
        return blocks.try_into().ok();
    }
    let ranks_at = |busbw: f64, algbw: f64| 2.0 / (2.0 - busbw / algbw.max(0.0)).max(0.0);
    let (mut least, mut most) = (1.0, f64::INFINITY);
    for half in entries.iter().flat_map(|entry| &entry.halves) {
        let (bus, alg) = (half.busbw_gb_s, half.algbw_gb_s);
        least = ranks_at(bus.value - bus.slack, alg.value + alg.slack).max(least);
        most = ranks_at(bus.value + bus.slack, alg.value - alg.slack).min(most);
    }
    // Figures with every digit leave no slack for the error of this arithmetic.
    let step = f64::from(test.ranks_per_process.unwrap_or(1).max(1));
    let [least, most] = [(least / step - 1e-6).ceil(), (most / step + 1e-6).floor()];
    u32::try_from((least * step) as u64).ok().filter(|_| least == most)
}
