//! NCCL's releases, and the first in which each thing that collbench uses appeared.

use serde::{Deserialize, Serialize};

/// A release, as the number that `ncclGetVersion` gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Version(u32);

/// Something that not every supported release has.
#[derive(Clone, Copy)]
pub struct Feature {
    pub since: Version,
    /// What the user cannot have without it.
    pub purpose: &'static str,
}

impl Feature {
    /// A tuner plugin that sees the table of costs.
    pub const TUNER: Self = Self::new(22, "forcing an algorithm or a protocol");
    pub const PROFILER: Self = Self::new(23, "reporting what ran");
    pub const FP8: Self = Self::new(24, "fp8");
    /// Before this, an empty `NCCL_ALGO` allows nothing instead of everything.
    pub const SETTING_LISTS: Self = Self::new(24, "overriding a configuration file's algorithms");
    pub const MANY_CHANNELS: Self = Self::new(25, "more than 32 channels");
    /// Earlier profilers get no GPU times, no sizes of proxy steps and no wait for the peer.
    pub const STEP_TIMES: Self = Self::new(27, "timing kernels and proxy steps");
    pub const WINDOWS: Self = Self::new(27, "symmetric windows");
    pub const CTA_POLICY: Self = Self::new(27, "a CTA policy");
    pub const SHARED_GPU: Self = Self::new(30, "several ranks of a node on one GPU");
    /// With these, `minCTAs` became a floor for each call too. Before, it only set how many channels were built.
    pub const CALL_BOUNDS: Self = Self::new(31, "bounds on the channels of one call");

    const fn new(minor: u32, purpose: &'static str) -> Self {
        Self { since: Version::new(2, minor, 0), purpose }
    }
}

impl Version {
    pub const OLDEST: Self = Self::new(2, 19, 0);

    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self(major * 10_000 + minor * 100 + patch)
    }

    /// Releases up to 2.8 had one digit for the minor number.
    pub const fn from_code(code: u32) -> Self {
        if code < 10_000 { Self::new(code / 1000, code / 100 % 10, code % 100) } else { Self(code) }
    }

    /// Reads what `Display` writes.
    pub fn parse(text: &str) -> Option<Self> {
        let parts: Vec<u8> = text.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?;
        let [major, minor, patch] = <[u8; 3]>::try_from(parts).ok()?.map(u32::from);
        Some(Self::new(major, minor, patch))
    }

    pub const fn code(self) -> u32 {
        self.0
    }

    pub fn has(self, feature: Feature) -> bool {
        self >= feature.since
    }

    /// Says what is missing, of the features that are marked as needed.
    pub fn first_lack(self, features: impl IntoIterator<Item = (bool, Feature)>) -> Option<String> {
        features.into_iter().filter(|(is_needed, _)| *is_needed).find_map(|(_, feature)| self.lack(feature))
    }

    /// Says what is missing, if this release lacks the feature.
    pub fn lack(self, feature: Feature) -> Option<String> {
        let (major, minor) = (feature.since.0 / 10_000, feature.since.0 / 100 % 100);
        (!self.has(feature))
            .then(|| format!("NCCL {self} is too old for {}, which came in {major}.{minor}", feature.purpose))
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}.{}.{}", self.0 / 10_000, self.0 / 100 % 100, self.0 % 100)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_numberings_are_read() {
        assert_eq!([2708, 22703].map(|code| Version::from_code(code).to_string()), ["2.7.8", "2.27.3"]);
    }

    #[test]
    fn a_lack_names_the_release_that_ends_it() {
        let lack = Version::new(2, 21, 5).lack(Feature::TUNER).unwrap();
        assert!(lack.contains("2.21.5") && lack.ends_with("came in 2.22"), "{lack}");
        assert_eq!(Version::new(2, 22, 3).lack(Feature::TUNER), None);
    }
}
