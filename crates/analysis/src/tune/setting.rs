//! What a job can be told to do, and which of those things a row measured.

use std::fmt;

use collbench_core::collective::names::counted;
use collbench_core::collective::{Algorithm, AlgorithmId, Protocol};
use collbench_core::settings::is_tunable;
use collbench_run::{Buffers, Cell, Engine, Row};
use serde::{Deserialize, Serialize};

use super::advice::AUTO;

pub type Pair = (Algorithm, Protocol);

/// A channel limit. `None` is the engine's own.
pub type Limit = Option<u32>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Setting {
    /// `None` is the engine's own choice.
    pub pair: Option<Pair>,
    /// For the engine's own choice, the job's limit. For a pair, the rule's ceiling.
    pub channels: Limit,
}

/// The axes that tell candidates apart, as a cell has them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Candidate {
    pub algorithm: AlgorithmId,
    pub protocol: Option<Protocol>,
    pub channels: Option<u32>,
}

/// Kernels that share a set of channels. NCCL builds each set apart, so one may have more than another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    /// Also trees, PAT and the native engine's own algorithms.
    Ring,
    Nvls,
    CollNet,
    Symmetric,
    Sends,
}

impl Family {
    fn of(algorithm: Algorithm) -> Self {
        match algorithm {
            Algorithm::Nvls | Algorithm::NvlsTree => Self::Nvls,
            Algorithm::CollNetDirect | Algorithm::CollNetChain => Self::CollNet,
            _ => Self::Ring,
        }
    }

    /// Those whose channels a row's count says something about.
    pub fn shown_by(row: &Row) -> Vec<Self> {
        let algorithm = row.used.algorithm.as_ref().unwrap_or(&row.cell.algorithm).built_in();
        match row.cell.engine {
            Engine::Native => vec![Self::Ring, Self::CollNet],
            Engine::Nccl if row.cell.buffers == Buffers::Symmetric => vec![Self::Symmetric],
            Engine::Nccl if !is_tunable(row.cell.collective) => vec![Self::Sends],
            Engine::Nccl => vec![algorithm.map_or(Self::Ring, Self::of)],
        }
    }
}

impl Candidate {
    pub fn of(cell: &Cell) -> Self {
        Self { algorithm: cell.algorithm.clone(), protocol: cell.protocol, channels: cell.channels }
    }

    pub fn own(channels: Option<u32>) -> Self {
        Self { algorithm: AlgorithmId::Auto, protocol: None, channels }
    }

    pub fn on(&self, channels: u32) -> Self {
        Self { channels: Some(channels), ..self.clone() }
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.algorithm)?;
        self.protocol.iter().try_for_each(|protocol| write!(formatter, " {protocol}"))?;
        self.channels
            .iter()
            .try_for_each(|channels| write!(formatter, " on {}", counted(channels, "channel")))
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.pair, self.channels) {
            (None, None) => formatter.write_str("the engine's own choice"),
            (None, Some(limit)) => write!(formatter, "a limit of {}", counted(limit, "channel")),
            (Some((algorithm, protocol)), channels) => {
                Candidate { algorithm: algorithm.into(), protocol: Some(protocol), channels }.fmt(formatter)
            }
        }
    }
}

impl Setting {
    pub fn own(limit: Limit) -> Self {
        Self { pair: None, channels: limit }
    }

    /// What a row asked for. `None` if no rule could ask for it: an MSCCL file, or half of a pair.
    pub fn of(row: &Row) -> Option<Self> {
        let cell = &row.cell;
        if cell.algorithm.is_auto() && cell.protocol.is_none() {
            return Some(Self::own(cell.channels));
        }
        let algorithm = row.used.algorithm.as_ref().unwrap_or(&cell.algorithm);
        let pair = (algorithm.built_in()?, row.used.protocol.or(cell.protocol)?);
        Some(Self { pair: Some(pair), channels: cell.channels })
    }

    /// The reverse of [`Setting::names`].
    pub fn named(algorithm: &str, protocol: &str, channels: Limit) -> Self {
        Self { pair: AlgorithmId::from(algorithm).built_in().zip(protocol.parse().ok()), channels }
    }

    /// `None` for the engine's own choice.
    pub fn family(self) -> Option<Family> {
        self.pair.map(|(algorithm, _)| Family::of(algorithm))
    }

    /// The algorithm and protocol, as `results.csv` spells them.
    pub fn names(self) -> (String, String) {
        let spell = |(algorithm, protocol): Pair| (algorithm.to_string(), protocol.to_string());
        self.pair.map_or((AUTO.into(), AUTO.into()), spell)
    }
}

/// The pair that the engine reported running.
pub fn pair_used(row: &Row) -> Option<Pair> {
    Some((row.used.algorithm.as_ref()?.built_in()?, row.used.protocol?))
}
