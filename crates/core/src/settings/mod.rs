//! NCCL's settings, each with its origin: a flag, the environment or a configuration file.

mod filter;
mod names;
mod restriction;
pub mod tuner;
pub mod version;
pub mod xml;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use filter::NameFilter;
pub use names::*;
pub use restriction::{Restriction, is_tunable};

use crate::collective::size;
use crate::{Error, Result, table};

pub const SYSTEM_CONF_FILE: &str = "/etc/nccl.conf";

/// The `NCCL_*` variables. No others are kept, since they may hold secrets.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Settings(BTreeMap<String, Setting>);

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Setting {
    pub value: String,
    /// `environment`, a flag, or a file and a line.
    pub origin: String,
}

impl Settings {
    /// Replaces any earlier value.
    pub fn set(&mut self, name: &str, value: &str, origin: &str) {
        if name.starts_with("NCCL_") {
            self.0.insert(name.into(), Setting { value: value.into(), origin: origin.into() });
        }
    }

    /// Fills gaps from a configuration file, and gives the places of the lines that NCCL would silently lose.
    pub fn fill_from(&mut self, path: &Path, text: &str) -> Vec<String> {
        let mut lost = Vec::new();
        for (number, setting) in conf_lines(text) {
            let origin = format!("{}:{number}", path.display());
            match setting {
                Some((name, _)) if self.0.contains_key(name) => {}
                Some((name, value)) => self.set(name, value, &origin),
                None => lost.push(origin),
            }
        }
        lost
    }

    /// As in NCCL, an empty value and -2 mean unset.
    pub fn get(&self, name: &str) -> Option<&Setting> {
        self.0.get(name).filter(|setting| !matches!(setting.value.trim(), "" | "-2"))
    }

    /// A setting that `parse` has accepted, if it is set.
    pub fn parsed<T>(&self, name: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        let read = |setting: &Setting| parse(setting.value.trim()).map_err(|cause| self.blame(name, cause));
        self.get(name).map(read).transpose()
    }

    /// What `read` makes of the file that a setting names, if it is set.
    pub fn file<T>(&self, name: &str, read: impl FnOnce(&Path) -> Result<T>) -> Result<Option<T>> {
        self.parsed(name, |path| read(Path::new(path)))
    }

    /// An error that names a setting, and the flag or the file that it came from.
    pub fn blame(&self, name: &str, cause: impl std::fmt::Display) -> Error {
        match self.0.get(name).map_or("environment", |setting| &setting.origin) {
            "environment" => Error::invalid(name, cause),
            flag if flag.starts_with("--") => Error::invalid(flag, cause),
            line => Error::invalid(format_args!("{line}: {name}"), cause),
        }
    }

    /// A size or count that has passed `check`, if it is set.
    pub fn number<T>(&self, name: &str, check: impl FnOnce(u64) -> Result<T>) -> Result<Option<T>> {
        self.parsed(name, |value| size::parse(value).and_then(check))
    }

    /// An integer, written as in C, that must lie in `range`.
    pub fn integer(&self, name: &str, range: std::ops::RangeInclusive<i64>) -> Result<Option<i64>> {
        self.parsed(name, |value| match parse_integer(value) {
            Some(number) if range.contains(&number) => Ok(number),
            Some(number) if number < *range.start() => {
                Err(Error::Invalid(format!("{number} is below {}", range.start())))
            }
            Some(number) => Err(Error::Invalid(format!("{number} is above {}", range.end()))),
            None => Err(Error::Invalid(format!("{value:.60?} is not a whole number"))),
        })
    }

    pub fn is_on(&self, name: &str) -> Result<bool> {
        Ok(self.integer(name, 0..=1)? == Some(1))
    }

    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.get(name).map(|setting| PathBuf::from(setting.value.trim()))
    }

    /// Every `NCCL_*` setting, declared or not, by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Setting)> {
        self.0.iter().map(|(name, setting)| (name.as_str(), setting))
    }

    /// The settings in effect that the `topo` commands follow.
    pub fn of_topology(&self) -> BTreeMap<&str, &Setting> {
        self.iter().filter(|(name, _)| Follower::Topo.follows(name) && self.get(name).is_some()).collect()
    }

    /// The names of those that they do not follow, apart from logging.
    pub fn beyond_topology(&self) -> Vec<&str> {
        let is_beyond = |name: &&str| !Follower::Topo.follows(name) && !name.starts_with("NCCL_DEBUG");
        self.0.keys().map(String::as_str).filter(is_beyond).collect()
    }

    pub fn of(pairs: &[(&str, &str)]) -> Self {
        let mut settings = Self::default();
        pairs.iter().for_each(|(name, value)| settings.set(name, value, "environment"));
        settings
    }
}

/// The configuration file in a setting's origin, if it is from one.
pub fn conf_file_of(origin: &str) -> Option<&str> {
    origin.rsplit_once(':').filter(|(_, line)| line.parse::<u32>().is_ok()).map(|(file, _)| file)
}

/// The lines of a configuration file that are meant to set something: each one's number, and what NCCL takes from it.
pub fn conf_lines(text: &str) -> impl Iterator<Item = (u32, Option<(&str, &str)>)> {
    let is_meant = |(line, _): &(&str, u32)| !line.trim().is_empty() && !line.trim_start().starts_with('#');
    table::lines(text).filter(is_meant).map(|(line, number)| (number, conf_line(line)))
}

/// The name and value in a line of a configuration file. NCCL takes spaces as part of the name, so it loses those.
pub fn conf_line(line: &str) -> Option<(&str, &str)> {
    line.split_once('=').filter(|(name, _)| !name.starts_with('#') && !name.contains(char::is_whitespace))
}

/// An integer as C writes it: hexadecimal after `0x`, and octal after `0`.
pub fn parse_integer(text: &str) -> Option<i64> {
    let (sign, digits) =
        text.strip_prefix('-').map_or((1, text.strip_prefix('+').unwrap_or(text)), |rest| (-1, rest));
    let (radix, digits) = match digits.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &digits[2..]),
        [b'0', _, ..] => (8, &digits[1..]),
        _ => (10, digits),
    };
    Some(sign * i64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with(['+', '-']))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_are_written_as_in_c() {
        let read = ["0", "12", "-1", "0x1F", "010", "08", "1.5", "--1", "0x", ""].map(parse_integer);
        assert_eq!(read, [Some(0), Some(12), Some(-1), Some(31), Some(8), None, None, None, None, None]);
    }

    #[test]
    fn a_file_only_fills_gaps_and_its_first_line_wins() {
        let mut settings = Settings::of(&[(MIN_NCHANNELS, "4")]);
        let text = "# site\r\nNCCL_MIN_NCHANNELS=9\r\nNCCL_MAX_NCHANNELS=8\r\nNCCL_MAX_NCHANNELS=2\r\nTOKEN=x\r\nNCCL_CROSS_NIC=7";
        assert!(settings.fill_from(Path::new("site.conf"), text).is_empty());
        let known = settings.of_topology();
        let described = |name| (known[name].value.as_str(), known[name].origin.as_str());
        assert_eq!(
            [MIN_NCHANNELS, MAX_NCHANNELS].map(described),
            [("4", "environment"), ("8", "site.conf:3")]
        );
        assert_eq!(settings.iter().count(), 3);
        let refusal = settings.integer(CROSS_NIC, 0..=2).unwrap_err();
        assert_eq!(refusal.to_string(), "site.conf:6: NCCL_CROSS_NIC: 7 is above 2");
    }

    #[test]
    fn a_line_that_nccl_would_lose_is_reported_and_not_used() {
        for line in ["export NCCL_ALGO=Ring", "NCCL_ALGO = Ring", "NCCL_ALGO"] {
            let mut settings = Settings::default();
            assert_eq!(settings.fill_from(Path::new("a.conf"), line), ["a.conf:1"]);
            assert_eq!(settings.iter().count(), 0);
        }
    }
}
