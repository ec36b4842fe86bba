//! The value of the `env` axis: the swept environment variables that a cell sets.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use collbench_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::redact::HIDDEN;

/// Spelt as `A=1 B=2`, in the order of the names. It is empty for the baseline, which leaves all as the site has them.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Env(pub BTreeMap<String, String>);

impl Env {
    pub fn is_baseline(&self) -> bool {
        self.0.is_empty()
    }

    /// How a secret is recorded: by its position among its variable's values.
    pub fn secret_label(position: usize) -> String {
        format!("{HIDDEN}{}", position + 1)
    }

    pub fn has_secret(&self) -> bool {
        self.0.values().any(|value| value.starts_with(HIDDEN))
    }

    /// Whether a shell would take it for the name of a variable.
    pub fn is_name(text: &str) -> bool {
        text.starts_with(|first: char| !first.is_ascii_digit())
            && text.chars().all(|each| each.is_ascii_alphanumeric() || each == '_')
    }
}

impl fmt::Display for Env {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&Vec::from_iter(self.0.iter().map(|(name, value)| format!("{name}={value}"))).join(" "))
    }
}

impl FromStr for Env {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let variable = |word: &str| match word.split_once('=') {
            Some((name, value)) if Self::is_name(name) => Ok((name.into(), value.into())),
            _ => Err(Error::Invalid(format!("`{word}` is not NAME=VALUE"))),
        };
        text.split_whitespace().map(variable).collect::<Result<_>>().map(Self)
    }
}
