//! The algorithms, and what each can run.

use std::cmp::Ordering;
use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::names::fold;
use super::{Collective, Placement, Protocol};
use crate::named_enum;

named_enum! {
    /// An algorithm that is built into the native engine, NCCL or both.
    pub enum Algorithm as "algorithm" {
        /// A chain inside each node, and a double binary tree between nodes.
        Tree = "tree",
        /// Each rank talks to its two neighbours.
        Ring = "ring",
        /// All pairs inside each node, and a reducing switch between nodes.
        CollNetDirect = "collnet-direct",
        /// A chain inside each node, and a reducing switch between nodes.
        CollNetChain = "collnet-chain",
        /// NVSwitch reduces. Only NCCL has it.
        Nvls = "nvls",
        /// NVSwitch reduces inside each node, and a tree joins the nodes. Only NCCL has it.
        NvlsTree = "nvls-tree",
        /// Parallel aggregated trees.
        Pat = "pat",
        /// Each rank talks to every other. Only the native engine has it.
        Direct = "direct",
    }
}

/// What a cell asks to run, or what an engine says that it ran.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", from = "String")]
pub enum AlgorithmId {
    /// The engine's own choice.
    #[default]
    Auto,
    BuiltIn(Algorithm),
    /// An MSCCL file, by its stem.
    Msccl(String),
    /// A name that only an engine or a log knows, such as that of one of NCCL's symmetric kernels.
    Other(String),
}

impl Algorithm {
    /// Those of the native engine.
    pub const NATIVE: [Self; 6] =
        [Self::Ring, Self::Tree, Self::Pat, Self::CollNetDirect, Self::CollNetChain, Self::Direct];
    /// Those of NCCL, in the order of its numbers for them.
    pub const NCCL: [Self; 7] = [
        Self::Tree,
        Self::Ring,
        Self::CollNetDirect,
        Self::CollNetChain,
        Self::Nvls,
        Self::NvlsTree,
        Self::Pat,
    ];
    /// Those that NCCL has and the native engine has not.
    pub const NCCL_ONLY: [Self; 2] = [Self::Nvls, Self::NvlsTree];

    /// Whether NCCL has it.
    pub fn is_in_nccl(self) -> bool {
        Self::NCCL.contains(&self)
    }

    /// Its spelling in a file of tuner rules.
    pub fn name_in_rules(self) -> String {
        self.name().replace('-', "_")
    }

    /// Why the native engine cannot run this collective with it, if it cannot.
    pub fn refusal(self, collective: Collective, protocol: Option<Protocol>, nodes: u32) -> Option<String> {
        use Collective::{AllGather, AllReduce, Broadcast, Custom, Reduce, ReduceScatter};
        let serves = match self {
            Self::Ring => matches!(collective, AllReduce | AllGather | ReduceScatter | Broadcast | Reduce),
            Self::Tree | Self::CollNetDirect | Self::CollNetChain => collective == AllReduce,
            Self::Pat => matches!(collective, AllGather | ReduceScatter),
            Self::Direct => !matches!(collective, Broadcast | Reduce | Custom),
            Self::Nvls | Self::NvlsTree => return Some(format!("only NCCL has {self}")),
        };
        if !serves {
            Some(format!("{self} has no {collective}"))
        } else if self.uses_switch() && nodes < 2 {
            Some(format!("{self} needs at least 2 nodes"))
        } else if self.uses_switch() && protocol.is_some_and(|protocol| protocol != Protocol::Simple) {
            Some(format!("{self} runs only under simple"))
        } else {
            None
        }
    }

    /// Whether it reduces in the CollNet switch.
    pub fn uses_switch(self) -> bool {
        matches!(self, Self::CollNetDirect | Self::CollNetChain)
    }

    /// The most peers from which a rank receives on one channel.
    pub fn fan_in(self, ranks: u32) -> u32 {
        match self {
            Self::Ring => 1,
            Self::Tree | Self::CollNetChain => 4,
            Self::Pat => ranks.next_power_of_two().ilog2(),
            Self::CollNetDirect | Self::Direct | Self::Nvls | Self::NvlsTree => ranks,
        }
    }

    /// Why the messages of this collective need FIFO slots, if they do.
    pub fn needs_slots(self, collective: Collective, placement: Placement) -> Option<String> {
        use Collective::{AllGather, AllReduce, AllToAll, Broadcast};
        match (self, collective) {
            (Self::Ring, AllReduce) | (Self::Direct, AllToAll) if placement == Placement::In => {
                Some(format!("in place, {collective} would overwrite input that it still needs"))
            }
            (Self::Ring, AllReduce | AllGather | Broadcast) | (Self::Direct, AllGather | AllToAll) => None,
            (Self::Direct, _) if collective.is_point_to_point() => None,
            _ => Some(format!("{self} has no zero-copy {collective}")),
        }
    }
}

impl AlgorithmId {
    pub fn is_auto(&self) -> bool {
        *self == Self::Auto
    }

    pub fn built_in(&self) -> Option<Algorithm> {
        if let Self::BuiltIn(algorithm) = self { Some(*algorithm) } else { None }
    }

    /// The stem of its MSCCL file, if it is one.
    pub fn msccl(&self) -> Option<&str> {
        if let Self::Msccl(stem) = self { Some(stem) } else { None }
    }

    /// Its spelling, in two parts.
    fn spelling(&self) -> (&str, &str) {
        match self {
            Self::Auto => ("", "auto"),
            Self::BuiltIn(algorithm) => ("", algorithm.name()),
            Self::Msccl(stem) => ("msccl:", stem),
            Self::Other(name) => ("", name),
        }
    }
}

impl From<Algorithm> for AlgorithmId {
    fn from(algorithm: Algorithm) -> Self {
        Self::BuiltIn(algorithm)
    }
}

/// Case and separators do not matter, except after a colon.
impl From<&str> for AlgorithmId {
    fn from(text: &str) -> Self {
        // Folding allocates, and a large table has a million names that need none.
        if let Some(&algorithm) = Algorithm::ALL.iter().find(|each| each.name() == text) {
            return algorithm.into();
        }
        match (text.split_once(':'), fold(text)) {
            (Some((kind, stem)), _) if kind.eq_ignore_ascii_case("msccl") => Self::Msccl(stem.into()),
            (Some((kind, name)), _) => Self::Other(format!("{}:{name}", kind.to_lowercase())),
            (None, word) if word == "auto" => Self::Auto,
            (None, word) => match Algorithm::ALL.iter().find(|each| fold(each.name()) == word) {
                Some(&algorithm) => algorithm.into(),
                None if word.chars().all(char::is_alphanumeric) && !word.is_empty() => Self::Other(word),
                None => Self::Other(text.into()),
            },
        }
    }
}

impl From<String> for AlgorithmId {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<AlgorithmId> for String {
    fn from(algorithm: AlgorithmId) -> Self {
        algorithm.to_string()
    }
}

impl FromStr for AlgorithmId {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(text.into())
    }
}

impl fmt::Display for AlgorithmId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.spelling() {
            ("", name) => formatter.pad(name),
            (prefix, stem) => formatter.pad(&[prefix, stem].concat()),
        }
    }
}

/// By spelling, as tables list them.
impl Ord for AlgorithmId {
    fn cmp(&self, other: &Self) -> Ordering {
        // Nearly all that are compared are the same, which shows sooner than their names do.
        if self == other {
            return Ordering::Equal;
        }
        let [own, other] =
            [self, other].map(Self::spelling).map(|(prefix, name)| prefix.bytes().chain(name.bytes()));
        own.cmp(other)
    }
}

impl PartialOrd for AlgorithmId {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_name_gives_the_same_identifier() {
        let spelt = |text| AlgorithmId::from(text).to_string();
        assert_eq!(
            ["NVLSTree", "nvls_tree"].map(AlgorithmId::from),
            [0; 2].map(|_| Algorithm::NvlsTree.into())
        );
        assert_eq!(AlgorithmId::from("MSCCL:My_Ring"), AlgorithmId::Msccl("My_Ring".into()));
        assert_eq!(AlgorithmId::from("Auto"), AlgorithmId::Auto);
        assert_eq!(
            ["Symmetric:AllReduce_AGxLL", "DDA", "ring+direct"].map(spelt),
            ["symmetric:AllReduce_AGxLL", "dda", "ring+direct"]
        );
    }
}
