//! The environment variables that a sweep varies, and their combinations.

use std::str::FromStr;

use collbench_analysis::tune::search::Variables;
use collbench_core::collective::distinct;
use collbench_core::{Error, Result};
use collbench_run::{Env, is_secret};

/// Each combination has workers of its own.
const MAX_COMBINATIONS: usize = 4096;
/// The value that leaves a variable as the site has it.
const DEFAULT: &str = "default";

/// One `--env NAME=A,B`.
#[derive(Clone)]
pub struct SweptVariable {
    name: String,
    values: Vec<String>,
}

/// All of a sweep's.
#[derive(Clone, Default)]
pub struct SweptVariables {
    given: Vec<SweptVariable>,
    /// Those that a search has chosen to measure, in place of all.
    chosen: Option<Vec<Env>>,
}

impl FromStr for SweptVariable {
    type Err = Error;

    /// No message quotes a value, which may be a secret.
    fn from_str(text: &str) -> Result<Self> {
        let pair = text.split_once('=').filter(|(name, _)| Env::is_name(name.trim()));
        let (name, list) = pair.ok_or_else(|| Error::Invalid("it takes NAME=A,B".into()))?;
        // No argument holds a zero, so it can stand for the escaped commas.
        let list = list.replace("\\,", "\0");
        let values = distinct(list.split(',').map(|value| value.trim().replace('\0', ",")));
        if values.iter().any(|value| value.is_empty() || value.contains(char::is_whitespace)) {
            return Err(Error::invalid(name, "a value can neither be empty nor hold a space"));
        }
        Ok(Self { name: name.trim().into(), values })
    }
}

impl SweptVariable {
    /// The value at a position, as rows record it. A secret is known only by its position.
    fn label(&self, position: usize) -> String {
        let value = &self.values[position];
        if is_secret(&self.name, value) { Env::secret_label(position) } else { value.clone() }
    }
}

impl SweptVariables {
    pub fn new(variables: Vec<SweptVariable>) -> Result<Self> {
        let is_repeat = |&at: &usize| variables[..at].iter().any(|other| other.name == variables[at].name);
        if let Some(at) = (1..variables.len()).find(is_repeat) {
            return Err(Error::invalid(
                "--env",
                format!("{} is given twice. List all its values in one", variables[at].name),
            ));
        }
        let combinations =
            variables.iter().fold(1usize, |count, each| count.saturating_mul(each.values.len()));
        if combinations > MAX_COMBINATIONS {
            return Err(Error::invalid(
                "--env",
                format!("the values cross into more than {MAX_COMBINATIONS} combinations"),
            ));
        }
        Ok(Self { given: variables, chosen: None })
    }

    pub fn is_empty(&self) -> bool {
        self.given.is_empty()
    }

    pub fn with_chosen(&self, envs: Vec<Env>) -> Self {
        Self { chosen: Some(envs), ..self.clone() }
    }

    /// What a search may try: each variable's values as rows record them, but for its default.
    pub fn candidates(&self) -> Variables {
        let labels = |variable: &SweptVariable| {
            let set = (0..variable.values.len()).filter(|&position| variable.values[position] != DEFAULT);
            (variable.name.clone(), Vec::from_iter(set.map(|position| variable.label(position))))
        };
        self.given.iter().map(labels).filter(|(_, labels)| !labels.is_empty()).collect()
    }

    /// The values of the `env` axis. The last variable changes fastest.
    pub fn combinations(&self) -> Vec<Env> {
        if let Some(chosen) = &self.chosen {
            return chosen.clone();
        }
        self.given.iter().fold(vec![Env::default()], |combinations, variable| {
            let with_each_value = |env: Env| {
                (0..variable.values.len()).map(move |position| {
                    let mut env = env.clone();
                    if variable.values[position] != DEFAULT {
                        env.0.insert(variable.name.clone(), variable.label(position));
                    }
                    env
                })
            };
            combinations.into_iter().flat_map(with_each_value).collect()
        })
    }

    /// The names and true values that a combination stands for.
    pub fn values<'a>(&'a self, env: &'a Env) -> impl Iterator<Item = (&'a str, &'a str)> + Clone {
        env.0.iter().map(|(name, label)| {
            let secret = self.given.iter().filter(|variable| variable.name == *name).find_map(|variable| {
                Some(&variable.values[(0..variable.values.len()).find(|&at| variable.label(at) == *label)?])
            });
            (name.as_str(), secret.unwrap_or(label).as_str())
        })
    }
}
