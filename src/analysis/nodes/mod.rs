//! Names bad nodes, NICs and links from the groups of a split sweep. `docs/nodes.md` gives the method.
//!
//! It judges by times, statuses and where the groups ran, and never by what a note says was planted.

mod blame;
mod case;
pub mod floor;
mod roster;
mod standings;
#[cfg(test)]
mod tests;
mod words;

use std::collections::{BTreeSet, HashSet};

use serde::Serialize;

use case::Case;
use roster::Roster;
pub use standings::{Health, Standing, Table};

use crate::collective::names::named_enum;
use crate::error::{Error, Result};
use crate::run::{Engine, Run, host_of};

/// What a run's groups show.
pub struct Checkup<'a> {
    pub tables: Vec<Table<'a>>,
    /// Worst first.
    pub findings: Vec<Finding>,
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
    }
}

/// Its fields are those of a suspect that the steps show, so that both can stand in one list.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    /// What is named, such as `gpu17, mlx5_3`.
    pub name: String,
    pub host: Option<String>,
    /// The node's first, or that of the NIC. A bare table does not tell.
    pub rank: Option<u32>,
    pub rail: Option<u32>,
    pub nic: Option<String>,
    pub peer_host: Option<String>,
    pub peer: Option<u32>,
    /// Its speed over the median. It is 0 for one that hangs, fails, gives wrong results or is lost.
    pub share_of_median: f64,
    pub evidence: String,
    #[serde(skip)]
    pub nodes: Vec<String>,
}

impl<'a> Checkup<'a> {
    pub fn of(run: &'a Run) -> Self {
        let (tables, roster) = (standings::tables(&run.rows), Roster::of(&run.info));
        let lost = BTreeSet::from_iter(run.rows.iter().flat_map(|row| &row.venue.lost));
        let mut findings = Vec::from_iter(lost.into_iter().map(|node| {
            roster.finding(Kind::Node, &[node], None, 0.0, "a process on it died or fell silent".into())
        }));
        // NCCL comes first, since its word on a node is the one that jobs will feel.
        let engines = Vec::from_iter(BTreeSet::from_iter(tables.iter().map(|table| table.engine)));
        for &engine in engines.iter().rev() {
            let own = Vec::from_iter(tables.iter().filter(|table| table.engine == engine));
            let mut found = Case::new(&own, &roster).conclude();
            for finding in found.iter_mut().filter(|_| engines.len() > 1) {
                finding.evidence +=
                    if engine == Engine::Nccl { ", under NCCL" } else { ", under the native engine" };
            }
            findings.append(&mut found);
        }
        let mut seen = HashSet::new();
        findings.retain(|finding| seen.insert((finding.nodes.clone(), finding.rail, finding.name.clone())));
        findings.sort_by(|a, b| a.share_of_median.total_cmp(&b.share_of_median));
        Self { caveats: words::caveats(&tables, &findings, &roster), tables, findings }
    }

    /// Whether there was anything to judge by.
    fn has_evidence(&self) -> bool {
        let mut standings = self.tables.iter().flat_map(|table| &table.standings);
        !self.findings.is_empty() || standings.any(|standing| standing.health != Health::Unknown)
    }

    /// The hosts of bad nodes and NICs, without their domains, as Slurm calls them.
    ///
    /// A run that cannot show any is refused, so that its empty list is not taken for good news.
    pub fn bad_hosts(&self) -> Result<Vec<&str>> {
        if !self.has_evidence() {
            return Err(Error::Invalid("the run has no groups to compare. Sweep with --split pairs".into()));
        }
        let bad = self.findings.iter().filter(|finding| matches!(finding.kind, Kind::Node | Kind::Nic));
        let hosts = bad.map(|finding| host_of(&finding.nodes[0])).map(|host| {
            match host.parse::<std::net::IpAddr>() {
                Ok(_) => host,
                Err(_) => host.split('.').next().unwrap_or(host),
            }
        });
        Ok(BTreeSet::from_iter(hosts).into_iter().collect())
    }

    /// What was compared and what came of it, in a sentence. `None` if nothing was.
    pub fn headline(&self) -> Option<String> {
        self.has_evidence().then(|| words::headline(&self.tables, self.findings.len()))
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{}: {}", self.name, self.evidence)
    }
}
