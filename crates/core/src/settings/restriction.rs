//! The syntax of `NCCL_ALGO` and `NCCL_PROTO`, such as `^LL128` or `ring;allreduce:tree,ring`.

use super::Settings;
use crate::collective::names::{fold, nearest};
use crate::collective::{Algorithm, Collective, Protocol};
use crate::{Error, Result};

const COLLECTIVES: [(&str, Collective); 5] = [
    ("Broadcast", Collective::Broadcast),
    ("Reduce", Collective::Reduce),
    ("AllGather", Collective::AllGather),
    ("ReduceScatter", Collective::ReduceScatter),
    ("AllReduce", Collective::AllReduce),
];

/// NCCL's names, MSCCL's name for its files, and the native engine's own algorithm.
const ALGORITHMS: [&str; 9] =
    ["Tree", "Ring", "PAT", "CollNetDirect", "CollNetChain", "NVLS", "NVLSTree", "MSCCL", "Direct"];
const PROTOCOLS: [&str; 3] = ["LL", "LL128", "Simple"];

/// What the two settings leave open to one collective.
#[derive(Default)]
pub struct Restriction {
    algorithms: Option<Vec<&'static str>>,
    protocols: Option<Vec<&'static str>>,
}

impl Restriction {
    pub fn read(settings: &Settings, collective: Collective) -> Result<Self> {
        let read = |name, names| {
            let open = settings.parsed(name, |text| allowed(text, collective, names))?;
            Ok(open.flatten().filter(|_| is_tunable(collective)))
        };
        Ok(Self { algorithms: read(super::ALGO, &ALGORITHMS)?, protocols: read(super::PROTO, &PROTOCOLS)? })
    }

    pub fn allows_algorithm(&self, algorithm: Algorithm) -> bool {
        self.allows_named(algorithm.name())
    }

    pub fn allows_msccl(&self) -> bool {
        self.allows_named("msccl")
    }

    fn allows_named(&self, name: &str) -> bool {
        self.algorithms.as_ref().is_none_or(|open| open.iter().any(|each| fold(each) == fold(name)))
    }

    /// Whether `NCCL_PROTO` allows a protocol, if it says anything about the collective.
    pub fn on_protocol(&self, protocol: Protocol) -> Option<bool> {
        Some(self.protocols.as_ref()?.contains(&PROTOCOLS[protocol as usize]))
    }
}

/// Whether NCCL has a choice of algorithm and protocol for a collective. It runs the others as sends and receives.
pub fn is_tunable(collective: Collective) -> bool {
    COLLECTIVES.iter().any(|&(_, tunable)| tunable == collective)
}

/// Those of `names` that `text` allows for `collective`, unless it says nothing about that collective.
fn allowed(text: &str, collective: Collective, names: &[&'static str]) -> Result<Option<Vec<&'static str>>> {
    let mut allowed = None;
    for (index, entry) in text.split(';').filter(|entry| !entry.is_empty()).enumerate() {
        let (applies, list) = match entry.split_once(':') {
            Some((prefix, list)) => {
                (COLLECTIVES[position(prefix, &COLLECTIVES.map(|(name, _)| name))?].1 == collective, list)
            }
            None if index == 0 => (true, entry),
            None => {
                return Err(Error::Invalid(format!(
                    "`{entry}` needs a collective, as in `allreduce:{entry}`"
                )));
            }
        };
        let (excludes, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
        let listed =
            list.split(',').map(|name| Ok(names[position(name, names)?])).collect::<Result<Vec<_>>>()?;
        if applies {
            allowed = Some(names.iter().copied().filter(|name| listed.contains(name) != excludes).collect());
        }
    }
    Ok(allowed)
}

/// NCCL ignores case and nothing else, so a spelling that is accepted here also works in a job.
fn position(text: &str, names: &[&str]) -> Result<usize> {
    names.iter().position(|name| name.eq_ignore_ascii_case(text)).ok_or_else(|| {
        let hint = nearest(text, names.iter().copied())
            .map_or(String::new(), |name| format!(" Did you mean `{name}`?"));
        Error::Invalid(format!("unknown name `{text}`.{hint} Known: {}", names.join(", ")))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_entries_override_the_first_for_their_collective() {
        let read = |text, collective| allowed(text, collective, &["LL", "LL128", "Simple"]);
        let text = "^ll128;allreduce:LL128,simple";
        assert_eq!(read(text, Collective::Reduce), Ok(Some(vec!["LL", "Simple"])));
        assert_eq!(read(text, Collective::AllReduce), Ok(Some(vec!["LL128", "Simple"])));
        assert_eq!(read("allreduce:LL", Collective::Reduce), Ok(None));
        for wrong in ["LL;Simple", "all_reduce:LL", "allgather:LL64", "LL,"] {
            assert!(read(wrong, Collective::Reduce).is_err(), "{wrong}");
        }
    }
}
