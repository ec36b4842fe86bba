//! What a job can be told to do, and which of those things a row measured.

use super::advice::AUTO;
use crate::collective::Protocol;
use crate::run::Row;
use crate::settings::tuner::RuleAlgorithm;

pub type Pair = (RuleAlgorithm, Protocol);

/// A channel limit. `None` is the engine's own.
pub type Limit = Option<u32>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Setting {
    /// `None` is the engine's own choice.
    pub pair: Option<Pair>,
    /// For the engine's own choice, the job's limit. For a pair, the rule's ceiling.
    pub channels: Limit,
}

impl Setting {
    pub fn own(limit: Limit) -> Self {
        Self { pair: None, channels: limit }
    }

    /// What a row asked for. `None` if no rule could ask for it: an MSCCL file, or half of a pair.
    pub fn of(row: &Row) -> Option<Self> {
        let cell = &row.cell;
        if cell.algorithm == AUTO && cell.protocol.is_none() {
            return Some(Self::own(cell.channels));
        }
        let algorithm = row.used.algorithm.as_ref().unwrap_or(&cell.algorithm);
        let pair = (algorithm_named(algorithm)?, row.used.protocol.or(cell.protocol)?);
        Some(Self { pair: Some(pair), channels: cell.channels })
    }

    /// The algorithm and protocol, as `results.csv` spells them.
    pub fn names(self) -> (String, String) {
        let spell = |(algorithm, protocol): Pair| (algorithm.name().replace('_', "-"), protocol.to_string());
        self.pair.map_or((AUTO.into(), AUTO.into()), spell)
    }
}

/// The pair that the engine reported running.
pub fn pair_used(row: &Row) -> Option<Pair> {
    Some((algorithm_named(row.used.algorithm.as_ref()?)?, row.used.protocol?))
}

/// This is called for every row, so the lenient parser, which allocates, comes last.
fn algorithm_named(name: &str) -> Option<RuleAlgorithm> {
    let exact = RuleAlgorithm::ALL.iter().copied().find(|algorithm| algorithm.name() == name);
    exact.or_else(|| (name != AUTO && !name.contains(':')).then(|| name.parse().ok())?)
}
