//! Reads the items of a flag's list. An item may stand for several values, as `all` and `1..32` do.

use std::str::FromStr;

use collbench_core::collective::limits::MAX_RANKS;
use collbench_core::collective::names::{find, fold};
use collbench_core::collective::{Algorithm, AlgorithmId, Collective, size};
use collbench_core::{Error, Result};

use crate::Engine;

/// The items of a comma-separated list. There is at least one.
pub fn items(list: &str) -> Result<Vec<&str>> {
    let items = Vec::from_iter(list.split(',').filter(|item| !item.trim().is_empty()));
    if items.is_empty() { Err(Error::Invalid("the list is empty".into())) } else { Ok(items) }
}

pub fn one<T: FromStr<Err = Error>>(text: &str) -> Result<Vec<T>> {
    Ok(vec![text.parse()?])
}

/// A name, or `all`.
pub fn names<T: Clone + FromStr<Err = Error>>(text: &str, all: &[T]) -> Result<Vec<T>> {
    if fold(text) == "all" { Ok(all.to_vec()) } else { one(text) }
}

pub fn or_auto<T>(text: &str, parse: impl Fn(&str) -> Result<Vec<T>>) -> Result<Vec<Option<T>>> {
    if fold(text) == "auto" { Ok(vec![None]) } else { Ok(parse(text)?.into_iter().map(Some).collect()) }
}

/// A number or a range, each value of which must pass `check`.
pub fn counts(text: &str, check: impl Fn(u64) -> Result<u32>) -> Result<Vec<u32>> {
    size::parse_range(text)?.into_iter().map(check).collect()
}

pub fn within(value: u64, least: u32, most: u32) -> Result<u32> {
    let inside = u32::try_from(value).ok().filter(|value| (least..=most).contains(value));
    inside.ok_or_else(|| Error::Invalid(format!("{value} is outside the limits of {least} to {most}")))
}

/// `auto` gives none, and leaves the choice to the sweep.
pub fn engines(text: &str) -> Result<Vec<Engine>> {
    let choices: [(&[Engine], &[&str]); 4] = [
        (&[], &["auto"]),
        (&[Engine::Native], &["native"]),
        (&[Engine::Nccl], &["nccl"]),
        (Engine::ALL, &["both", "all"]),
    ];
    Ok(find("engine", text, &choices)?.into())
}

pub fn collectives(text: &str) -> Result<Vec<Collective>> {
    names(text, &Vec::from_iter(Collective::ALL.iter().copied().filter(|&each| each != Collective::Custom)))
}

/// `all` gives the native engine's. A sweep of NCCL adds those that only it has.
pub fn algorithms(text: &str) -> Result<Vec<AlgorithmId>> {
    let known = Algorithm::NATIVE.into_iter().chain(Algorithm::NCCL_ONLY).map(Some).chain([None]);
    let known = Vec::from_iter(known.map(|each| (each, [each.map_or("auto", Algorithm::name)])));
    let spellings = Vec::from_iter(known.iter().map(|(each, name)| (*each, &name[..])));
    Ok(match fold(text).as_str() {
        "none" => Vec::new(),
        "all" => Algorithm::NATIVE.map(AlgorithmId::BuiltIn).into(),
        _ => vec![find("algorithm", text, &spellings)?.map_or(AlgorithmId::Auto, AlgorithmId::BuiltIn)],
    })
}

pub fn roots(text: &str) -> Result<Vec<Option<u32>>> {
    if fold(text) == "all" || text.trim() == "-1" {
        return Ok(vec![None]);
    }
    Ok(vec![Some(within(size::parse(text)?, 0, MAX_RANKS)?)])
}
