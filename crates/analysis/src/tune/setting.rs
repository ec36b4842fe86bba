//! What a job can be told to do, and which of those things a row measured.

use std::fmt;

use collbench_core::collective::names::counted;
use collbench_core::collective::{Algorithm, AlgorithmId, Protocol};
use collbench_core::settings::{Restriction, is_tunable};
use collbench_run::{Buffers, Cell, Engine, Row};
use serde::{Deserialize, Serialize};

pub type Pair = (Algorithm, Protocol);

/// A channel limit. `None` is the engine's own.
pub type Limit = Option<u32>;

/// What a job can be told to do with a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobSetting {
    /// `None` is the engine's own choice.
    #[serde(flatten, with = "stored_pair")]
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
        let algorithm = algorithm_run(row).built_in();
        match row.cell.engine {
            Engine::Native => vec![Self::Ring, Self::CollNet],
            Engine::Nccl if row.cell.buffers == Buffers::Symmetric => vec![Self::Symmetric],
            Engine::Nccl if !is_tunable(row.cell.collective) => vec![Self::Sends],
            Engine::Nccl => vec![algorithm.map_or(Self::Ring, Self::of)],
        }
    }
}

impl Candidate {
    pub const DEFAULTS: Self = Self { algorithm: AlgorithmId::Auto, protocol: None, channels: None };

    pub fn of(cell: &Cell) -> Self {
        Self { algorithm: cell.algorithm.clone(), protocol: cell.protocol, channels: cell.channels }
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

impl fmt::Display for JobSetting {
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

impl JobSetting {
    pub const DEFAULTS: Self = Self { pair: None, channels: None };

    pub fn own(limit: Limit) -> Self {
        Self { pair: None, channels: limit }
    }

    /// What a row asked for. `None` if no rule could ask for it: an MSCCL file, or half of a pair.
    pub fn of(row: &Row) -> Option<Self> {
        let cell = &row.cell;
        if cell.algorithm.is_auto() && cell.protocol.is_none() {
            return Some(Self::own(cell.channels));
        }
        let pair = (algorithm_run(row).built_in()?, row.used.protocol.or(cell.protocol)?);
        Some(Self { pair: Some(pair), channels: cell.channels })
    }

    pub fn forced(pair: Pair, channels: Limit) -> Self {
        Self { pair: Some(pair), channels }
    }

    /// `None` for the engine's own choice.
    pub fn family(self) -> Option<Family> {
        self.pair.map(|(algorithm, _)| Family::of(algorithm))
    }
}

/// The pair that the engine reported running.
pub fn pair_used(row: &Row) -> Option<Pair> {
    Some((row.used.algorithm.as_ref()?.built_in()?, row.used.protocol?))
}

/// The algorithm that the engine reported, or else the one that was asked for.
pub fn algorithm_run(row: &Row) -> &AlgorithmId {
    row.used.algorithm.as_ref().unwrap_or(&row.cell.algorithm)
}

/// Whether a row asked for the defaults.
pub fn is_baseline(row: &Row) -> bool {
    Candidate::of(&row.cell) == Candidate::DEFAULTS
}

/// Whether `NCCL_ALGO` and `NCCL_PROTO` leave a pair to a tuner.
pub fn is_allowed(restriction: &Restriction, (algorithm, protocol): Pair) -> bool {
    restriction.allows_algorithm(algorithm) && restriction.on_protocol(protocol) != Some(false)
}

/// Whether a variable bounds the channels of some kind of kernel.
pub fn is_limit(name: &str) -> bool {
    ["NCHANNELS", "NRINGS", "_CTAS"].iter().any(|end| name.ends_with(end))
}

/// The algorithm and protocol, as `results.csv` spells them.
pub fn pair_names(pair: Option<Pair>) -> [&'static str; 2] {
    pair.map_or(["auto"; 2], |(algorithm, protocol)| [algorithm.name(), protocol.name()])
}

/// Such as `Tree` or `LL128`. NCCL ignores case, and takes no hyphen.
pub fn nccl_spelling(name: &str) -> String {
    match name {
        "tree" => "Tree".into(),
        "ring" => "Ring".into(),
        "simple" => "Simple".into(),
        _ => name.replace('-', "").to_uppercase(),
    }
}

/// In JSON, a pair is an `algorithm` and a `protocol`, which are both `auto` without one.
pub mod stored_pair {
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

    use super::{Pair, pair_names};

    #[derive(Serialize, Deserialize)]
    struct Names {
        algorithm: String,
        protocol: String,
    }

    pub fn serialize<S: Serializer>(pair: &Option<Pair>, serializer: S) -> Result<S::Ok, S::Error> {
        let [algorithm, protocol] = pair_names(*pair).map(String::from);
        Names { algorithm, protocol }.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Pair>, D::Error> {
        let Names { algorithm, protocol } = Names::deserialize(deserializer)?;
        let pair = || collbench_core::Result::Ok((algorithm.parse()?, protocol.parse()?));
        let pair: Option<collbench_core::Result<Pair>> =
            (pair_names(None) != [&algorithm, &protocol]).then(pair);
        pair.transpose().map_err(de::Error::custom)
    }
}
