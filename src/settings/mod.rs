//! NCCL's settings, each with its origin: a flag, the environment or a configuration file.

mod names;
mod restriction;
mod text;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use names::*;
pub use restriction::allowed;
pub use text::{read_text, read_text_up_to};

use crate::collective::size;
use crate::error::{Error, Result};

const SYSTEM_CONF_FILE: &str = "/etc/nccl.conf";

/// The `NCCL_*` variables. No others are kept, since they may hold secrets.
#[derive(Clone, Debug, Default)]
pub struct Settings(BTreeMap<String, Setting>);

#[derive(Clone, Debug, serde::Serialize)]
pub struct Setting {
    pub value: String,
    /// `environment`, a flag, or a file and a line.
    pub origin: String,
}

impl Settings {
    pub fn from_environment() -> Self {
        let mut settings = Self::default();
        for (name, value) in std::env::vars_os() {
            settings.set(&name.to_string_lossy(), &value.to_string_lossy(), "environment");
        }
        settings
    }

    /// Replaces any earlier value.
    pub fn set(&mut self, name: &str, value: &str, origin: &str) {
        if name.starts_with("NCCL_") {
            self.0.insert(name.into(), Setting { value: value.into(), origin: origin.into() });
        }
    }

    /// Fills gaps as NCCL does: from `NCCL_CONF_FILE` or else `~/.nccl.conf`, and then from the system's file.
    /// Gives the places of the lines that NCCL would silently lose.
    pub fn read_conf_files(&mut self) -> Result<Vec<String>> {
        let mut lost = Vec::new();
        let in_home = || Some(std::env::home_dir()?.join(".nccl.conf")).filter(|path| path.exists());
        let system = Some(PathBuf::from(SYSTEM_CONF_FILE)).filter(|path| path.exists());
        for path in self.path(CONF_FILE).or_else(in_home).into_iter().chain(system) {
            lost.extend(self.fill_from(&path, &read_text(&path)?));
        }
        Ok(lost)
    }

    fn fill_from(&mut self, path: &Path, text: &str) -> Vec<String> {
        let mut lost = Vec::new();
        for (line, number) in text.replace("\r\n", "\n").split(['\n', '\r']).zip(1..) {
            if line.trim().is_empty() || line.trim_start().starts_with('#') {
                continue;
            }
            let origin = format!("{}:{number}", path.display());
            // NCCL takes spaces as part of the name.
            match line.split_once('=').filter(|(name, _)| !name.contains(char::is_whitespace)) {
                Some((name, _)) if self.0.contains_key(name) => {}
                Some((name, value)) => self.set(name, value, &origin),
                None => lost.push(origin),
            }
        }
        lost
    }

    /// As in NCCL, an empty value and -2 mean unset.
    fn given(&self, name: &str) -> Option<&Setting> {
        self.0.get(name).filter(|setting| !matches!(setting.value.trim(), "" | "-2"))
    }

    /// A setting that `parse` has accepted, if it is set.
    pub fn parsed<T>(&self, name: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        let read = |Setting { value, origin }: &Setting| {
            parse(value.trim()).map_err(|cause| match origin.as_str() {
                "environment" => Error::invalid(name, cause),
                _ => Error::invalid(format_args!("{origin}: {name}"), cause),
            })
        };
        self.given(name).map(read).transpose()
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
        self.given(name).map(|setting| PathBuf::from(&setting.value))
    }

    /// Each variable's name and value, and whether the native engine follows it.
    pub fn all(&self) -> impl Iterator<Item = (&str, &str, bool)> {
        self.0.iter().map(|(name, setting)| {
            (name.as_str(), setting.value.as_str(), OF_ENGINE.contains(&name.as_str()))
        })
    }

    /// The settings in effect that the `topo` commands follow.
    pub fn of_topology(&self) -> BTreeMap<&'static str, &Setting> {
        OF_TOPOLOGY.into_iter().filter_map(|name| Some((name, self.given(name)?))).collect()
    }

    /// The names of those that they do not follow, apart from logging.
    pub fn beyond_topology(&self) -> Vec<&str> {
        let is_beyond = |name: &&str| !OF_TOPOLOGY.contains(name) && !name.starts_with("NCCL_DEBUG");
        self.0.keys().map(String::as_str).filter(is_beyond).collect()
    }

    #[cfg(test)]
    pub fn of(pairs: &[(&str, &str)]) -> Self {
        let mut settings = Self::default();
        pairs.iter().for_each(|(name, value)| settings.set(name, value, "environment"));
        settings
    }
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
        assert_eq!(settings.all().count(), 3);
        let refusal = settings.integer(CROSS_NIC, 0..=2).unwrap_err();
        assert_eq!(refusal.to_string(), "site.conf:6: NCCL_CROSS_NIC: 7 is above 2");
    }

    #[test]
    fn a_line_that_nccl_would_lose_is_reported_and_not_used() {
        for line in ["export NCCL_ALGO=Ring", "NCCL_ALGO = Ring", "NCCL_ALGO"] {
            let mut settings = Settings::default();
            assert_eq!(settings.fill_from(Path::new("a.conf"), line), ["a.conf:1"]);
            assert_eq!(settings.all().count(), 0);
        }
    }
}
