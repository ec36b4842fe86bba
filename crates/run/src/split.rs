//! The ways of dividing a job into communicators that run at once, and where such a group ran.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use collbench_core::collective::names::{find, fold, nearest};
use collbench_core::{Error, Result, serde_as_text};
use serde::{Deserialize, Serialize};

/// Stands between a host's name and a node's number, where a host is several nodes.
const PART_MARK: char = '/';

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Split {
    /// The job is one communicator.
    #[default]
    None,
    /// The ranks of each node.
    Node,
    /// The same local rank of every node.
    Rail,
    /// All ranks of two nodes, whose partners change from round to round.
    Pairs,
    /// The same local rank of those two nodes.
    RailPairs,
    /// Runs of this many ranks.
    Div(NonZeroU32),
    /// Ranks that are this far apart.
    Mod(NonZeroU32),
}

/// Where a group ran. It is empty for a job that is one communicator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Location {
    /// Only pairs have rounds.
    pub round: Option<u32>,
    /// The position of its ranks on their nodes, if the split is by that.
    pub rail: Option<u32>,
    /// As [`node_names`] gives them.
    pub nodes: Vec<String>,
    /// Those of them on which a process had died or fallen silent, if that cost the row its time.
    pub lost: Vec<String>,
}

impl Split {
    /// Whether its groups are two nodes each, and take several rounds.
    pub const fn has_rounds(self) -> bool {
        matches!(self, Self::Pairs | Self::RailPairs)
    }
}

/// Each node's name by its number, from each rank's node and host. It is the host's, or such as `gpu01/3` where a host
/// is several nodes.
pub fn node_names<'a>(ranks: impl IntoIterator<Item = (u32, &'a str)>) -> BTreeMap<u32, String> {
    let hosts: BTreeMap<u32, &str> = ranks.into_iter().collect();
    let mut nodes_on: BTreeMap<&str, u32> = BTreeMap::new();
    hosts.values().for_each(|host| *nodes_on.entry(host).or_default() += 1);
    let name = |(&node, &host): (&u32, &&str)| {
        let word = host.replace(|character: char| character.is_whitespace() || character == PART_MARK, "_");
        (node, if nodes_on[host] > 1 { format!("{word}{PART_MARK}{node}") } else { word })
    };
    hosts.iter().map(name).collect()
}

/// The host in a node's name.
pub fn host_of(node: &str) -> &str {
    node.split_once(PART_MARK).map_or(node, |(host, _)| host)
}

impl fmt::Display for Split {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::None => formatter.write_str("none"),
            Self::Node => formatter.write_str("node"),
            Self::Rail => formatter.write_str("rail"),
            Self::Pairs => formatter.write_str("pairs"),
            Self::RailPairs => formatter.write_str("rail-pairs"),
            Self::Div(ranks) => write!(formatter, "div:{ranks}"),
            Self::Mod(groups) => write!(formatter, "mod:{groups}"),
        }
    }
}

impl FromStr for Split {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, operand) = text.split_once(':').unwrap_or((text, ""));
        let number = || {
            let cause = format!("`{}` needs a number from 1 up, as in {}:8", text.trim(), fold(kind));
            operand.trim().parse().map_err(|_| Error::Invalid(cause))
        };
        match (fold(kind).as_str(), nearest(kind, ["div", "mod"])) {
            ("div", _) => number().map(Self::Div),
            ("mod", _) => number().map(Self::Mod),
            (_, Some(near)) if !operand.is_empty() => Err(Error::Invalid(format!(
                "unknown split `{}`. Did you mean `{near}:{operand}`?",
                text.trim()
            ))),
            // The last two are there to be listed, and cannot match.
            _ => find(
                "split",
                text,
                &[
                    (Self::None, &["none"]),
                    (Self::Node, &["node", "nodes"]),
                    (Self::Rail, &["rail", "rails"]),
                    (Self::Pairs, &["pairs", "pair"]),
                    (Self::RailPairs, &["rail-pairs"]),
                    (Self::None, &["div:N"]),
                    (Self::None, &["mod:N"]),
                ],
            ),
        }
    }
}

serde_as_text!(Split);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_are_read_leniently_and_mistakes_are_named() {
        let read =
            |text: &str| text.parse::<Split>().map_or_else(|error| error.to_string(), |it| it.to_string());
        assert_eq!(
            [" Node", "RAIL_PAIRS", "Div: 8", "mod:2"].map(read),
            ["node", "rail-pairs", "div:8", "mod:2"]
        );
        assert!(
            ["div:0", "div", "div:N", "mod:-1"].map(read).iter().all(|it| it.contains("a number from 1 up"))
        );
        assert!(read("piars").contains("Did you mean `pairs`?") && read("node:2").contains("unknown split"));
        assert_eq!(read("dvi:2"), "unknown split `dvi:2`. Did you mean `div:2`?");
    }

    #[test]
    fn a_host_that_is_several_nodes_numbers_them() {
        let names = node_names([(0, "a"), (0, "a"), (1, "b c"), (2, "a")]);
        assert_eq!(Vec::from_iter(names.values()), ["a/0", "b_c", "a/2"]);
        assert_eq!(host_of(&names[&2]), "a");
    }
}
