//! Names bad nodes, NICs and links from the groups of a split sweep. `docs/nodes.md` gives the method.
//!
//! It judges by times, statuses and where the groups ran, and never by what a note says was planted.

mod blame;
mod coverage;
mod faults;
mod findings;
pub mod floor;
mod grade;
mod node_list;
mod scores;
mod sets;
mod speeds;
#[cfg(test)]
mod tests;
mod words;

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::str::FromStr;

use serde::Serialize;

pub use faults::{FaultyCell, hosts};
use findings::Diagnosis;
pub use grade::Health;
use node_list::NodeList;
pub use scores::{Score, Table};

use collbench_core::named_enum;
use collbench_run::{Engine, Run, Status, host_of};

/// So many of the slowest pairs are listed.
const LISTED_PAIRS: usize = 10;

/// What a run's groups show.
pub struct Checkup<'a> {
    pub tables: Vec<Table<'a>>,
    /// Worst first.
    pub findings: Vec<Finding>,
    /// The worst of the pairs that findings only count, such as those between sets. Worst first.
    pub slowest_pairs: Vec<SlowPair>,
    pub faulty_cells: Vec<FaultyCell>,
    /// The hosts of each group in which a test failed or timed out.
    pub dead: Vec<Vec<String>>,
    /// What was neither named, nor measured and found good, in sentences. With any, there is no all-clear.
    pub not_judged: Vec<String>,
    /// What cannot be seen in this run, in sentences.
    pub caveats: Vec<String>,
}

named_enum! {
    pub enum Kind as "kind of finding" {
        Node = "node",
        Nic = "nic",
        /// The way between two nodes that are both sound.
        Link = "link",
        /// Two nodes that are bad together, and cannot be told apart.
        Pair = "pair",
        /// A rail or another group whose nodes are not known to be bad.
        Group = "group",
        /// A round in which most pairs of sound nodes were bad.
        Round = "round",
        /// Sets of nodes that are bad only with each other.
        Sets = "sets",
        /// What so many nodes have that it points to none of them.
        Shared = "shared",
    }
}

/// Its fields are those of a suspect that the steps show, so that both can stand in one list.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    /// What is named, such as `gpu17, mlx5_3`.
    pub name: String,
    pub host: Option<String>,
    /// The node's first, or that of its bad rail. A bare table does not tell.
    pub rank: Option<u32>,
    pub rail: Option<u32>,
    pub nic: Option<String>,
    pub peer_host: Option<String>,
    pub peer: Option<u32>,
    /// Its speed over the median. It is 0 for one that hangs, fails, gives wrong results or is lost.
    pub share_of_median: f64,
    pub evidence: String,
    /// The nodes of each set, the largest first, if the finding is of sets.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sets: Vec<Vec<String>>,
    #[serde(skip)]
    pub nodes: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct SlowPair {
    pub hosts: Vec<String>,
    pub rail: Option<u32>,
    pub share_of_median: f64,
    /// Its best, in the collective in which it is slow.
    pub busbw_gb_s: Option<f64>,
    pub evidence: String,
}

impl<'a> Checkup<'a> {
    pub fn of(run: &'a Run) -> Self {
        let (tables, node_list) = (scores::tables(run), NodeList::of(run));
        let lost = BTreeSet::from_iter(run.rows.iter().flat_map(|row| &row.location.lost));
        let mut findings = Vec::from_iter(lost.into_iter().map(|node| {
            node_list.finding(Kind::Node, &[node], None, 0.0, "a process on it died or fell silent".into())
        }));
        // NCCL comes first, since its word on a node is the one that jobs will feel.
        let engines = Vec::from_iter(BTreeSet::from_iter(tables.iter().map(|table| table.engine)));
        let mut slowest_pairs = Vec::new();
        for &engine in engines.iter().rev() {
            let own = Vec::from_iter(tables.iter().filter(|table| table.engine == engine));
            let diagnosis = Diagnosis::new(&own, &node_list);
            let mut found = diagnosis.conclude();
            if slowest_pairs.is_empty() {
                slowest_pairs = SlowPair::worst_of(diagnosis.unnamed_pairs().collect());
            }
            for finding in found.iter_mut().filter(|_| engines.len() > 1) {
                finding.evidence +=
                    if engine == Engine::Nccl { ", under NCCL" } else { ", under the native engine" };
            }
            findings.append(&mut found);
        }
        let mut seen = HashSet::new();
        findings.retain(|finding| seen.insert((finding.nodes.clone(), finding.rail, finding.name.clone())));
        findings.sort_by(|a, b| a.share_of_median.total_cmp(&b.share_of_median));
        let faulty_cells = FaultyCell::all(run);
        let not_judged = coverage::gaps(run, &tables, &findings, &faulty_cells, &node_list);
        let dead = faulty_cells.iter().filter(|it| it.status != Status::Wrong).map(|it| &it.hosts);
        Self {
            dead: BTreeSet::from_iter(dead).into_iter().cloned().collect(),
            slowest_pairs,
            caveats: words::caveats(&tables, &findings, &node_list),
            tables,
            findings,
            faulty_cells,
            not_judged,
        }
    }

    /// Whether there was anything to judge by.
    pub fn has_evidence(&self) -> bool {
        !self.findings.is_empty() || self.tables.iter().any(Table::has_judged)
    }

    /// Whether every node is either among the bad hosts, or was measured and found good.
    pub fn has_judged_all(&self) -> bool {
        let is_settled = |it: &Finding| matches!(it.kind, Kind::Node | Kind::Nic | Kind::Link | Kind::Sets);
        self.has_evidence() && self.not_judged.is_empty() && self.findings.iter().all(is_settled)
    }

    /// The hosts of bad nodes and NICs, without their domains, as Slurm calls them.
    pub fn bad_hosts(&self) -> Vec<&str> {
        let short =
            |host| if IpAddr::from_str(host).is_ok() { host } else { host.split('.').next().unwrap_or(host) };
        let hosts = self.findings.iter().filter_map(Finding::bad_node).map(host_of).map(short);
        BTreeSet::from_iter(hosts).into_iter().collect()
    }

    /// What was compared and what came of it, in a sentence. `None` if nothing was.
    pub fn headline(&self) -> Option<String> {
        self.has_evidence()
            .then(|| words::headline(&self.tables, &self.findings, !self.not_judged.is_empty()))
    }
}

impl Finding {
    /// The node that jobs should keep off, if it names one or a NIC of one.
    pub fn bad_node(&self) -> Option<&str> {
        self.nodes.first().filter(|_| matches!(self.kind, Kind::Node | Kind::Nic)).map(String::as_str)
    }

    /// A line for each set, with all of its nodes.
    pub fn set_lines(&self) -> Vec<String> {
        self.sets
            .iter()
            .zip(1..)
            .map(|(nodes, number)| format!("set {number}: {}", nodes.join(", ")))
            .collect()
    }
}

impl SlowPair {
    pub(crate) fn worst_of(mut pairs: Vec<&Score>) -> Vec<Self> {
        pairs.sort_by(|a, b| a.speed().total_cmp(&b.speed()));
        let of = |pair: &Score| Self {
            hosts: pair.location.nodes.clone(),
            rail: pair.location.rail,
            share_of_median: pair.speed(),
            busbw_gb_s: pair.busbw_gb_s,
            evidence: words::of_slow_pair(pair),
        };
        pairs.into_iter().take(LISTED_PAIRS).map(of).collect()
    }
}

impl std::fmt::Display for SlowPair {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{}: {}", self.hosts.join(" and "), self.evidence)
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{}: {}", self.name, self.evidence)
    }
}
