//! The text given for each key, from a flag or else from the configuration file, and where it was given.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use collbench_core::collective::names::{fold, nearest};
use collbench_core::collective::size::MAX_RANGE_VALUES;
use collbench_core::{Error, Result};
use collbench_files::read_config;
use serde::Serialize;
use toml::{Spanned, Value};

const JOINING_FLAGS: [&str; 4] = ["rendezvous", "rank", "world", "join-timeout"];

pub struct Values(BTreeMap<String, Given>);

#[derive(Default)]
struct Given {
    texts: Vec<String>,
    /// The flag, or the file, line and key.
    place: String,
    /// What relative paths start from.
    folder: PathBuf,
}

impl Values {
    /// `flags` serialises to a table of every key, whose values are empty where no flag was given.
    pub fn new(flags: &impl Serialize, config: Option<&Path>) -> Result<Self> {
        let flags = serde_json::to_value(flags).map_err(|cause| Error::failed("reading the flags", cause))?;
        let mut values = Self(BTreeMap::new());
        for (key, value) in flags.as_object().into_iter().flatten() {
            let texts = match value {
                serde_json::Value::Bool(true) => vec!["on".into()],
                serde_json::Value::Array(texts) => {
                    texts.iter().filter_map(|text| text.as_str()).map(String::from).collect()
                }
                value => value.as_str().map(String::from).into_iter().collect(),
            };
            values.0.insert(key.clone(), Given { texts, place: format!("--{key}"), ..Given::default() });
        }
        config.map(|path| values.add_config(path, &read_config(path)?)).transpose()?;
        Ok(values)
    }

    fn add_config(&mut self, path: &Path, text: &str) -> Result<()> {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let place = |offset| format!("{}:{}", path.display(), line_number(&text, offset));
        let table: BTreeMap<Spanned<String>, Value> = toml::from_str(&text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = text.lines().nth(line_number(&text, offset) - 1).unwrap_or_default();
            Error::invalid(place(offset), format!("{}.{}", error.message(), syntax_hint(line)))
        })?;
        let mut seen = Vec::new();
        for (written, value) in table {
            let (line, written) = (place(written.span().start), written.get_ref());
            let hint = self.key_hint(written, &value);
            let known = self.0.iter_mut().find(|(key, _)| fold(key) == fold(written));
            let (key, given) =
                known.ok_or_else(|| Error::invalid(&line, format!("unknown key `{written}`.{hint}")))?;
            if seen.contains(key) {
                return Err(Error::invalid(line, format!("`{key}` is given twice")));
            }
            seen.push(key.clone());
            let place = format!("{line}: {written}");
            let texts = texts(&value).filter(|texts| !texts.is_empty());
            let texts = texts.ok_or_else(|| {
                Error::invalid(&place, "it must be a text, a number, or a list of one or more")
            })?;
            if given.texts.is_empty() {
                *given = Given { texts, place, folder: path.parent().unwrap_or(path).into() };
            }
        }
        Ok(())
    }

    /// What to do about a key that is not known.
    fn key_hint(&self, written: &str, value: &Value) -> String {
        match nearest(written, self.0.keys().map(String::as_str)) {
            _ if JOINING_FLAGS.iter().any(|flag| fold(flag) == fold(written)) => {
                " Flags for joining a job work only on the command line".into()
            }
            Some(key) => format!(" Did you mean `{key}`?"),
            None if value.is_table() => " Keys stand at the top, with no [section] above them".into(),
            None => String::new(),
        }
    }

    /// Reads each text of a key whole.
    pub fn each<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Vec<T>> {
        let given = &self.0[key];
        given
            .texts
            .iter()
            .map(|text| parse(text).map_err(|cause| Error::invalid(&given.place, cause)))
            .collect()
    }

    pub fn one<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
        let mut values = self.each(key, parse)?;
        if values.len() > 1 {
            return Err(Error::invalid(&self.0[key].place, "it takes one value"));
        }
        Ok(values.pop())
    }

    /// Reads a comma-separated list, each item of which may stand for several values.
    pub fn list<T>(&self, key: &str, parse: impl Fn(&str) -> Result<Vec<T>>) -> Result<Vec<T>> {
        let Given { texts, place, .. } = &self.0[key];
        let mut values = Vec::new();
        for text in texts {
            if text.split(',').all(|item| item.trim().is_empty()) {
                return Err(Error::invalid(place, "the list is empty"));
            }
            for item in text.split(',').filter(|item| !item.trim().is_empty()) {
                values.extend(parse(item).map_err(|cause| Error::invalid(place, cause))?);
                if values.len() > MAX_RANGE_VALUES {
                    return Err(Error::invalid(place, format!("it has more than {MAX_RANGE_VALUES} values")));
                }
            }
        }
        Ok(values)
    }

    /// Opens a list of paths. Those in a configuration file are relative to it.
    pub fn paths<T>(&self, key: &str, open: impl Fn(&Path) -> Result<T>) -> Result<Vec<T>> {
        let given = &self.0[key];
        let paths = given.texts.iter().flat_map(|text| match given.folder.join(text) {
            whole if whole.exists() => vec![whole],
            _ => text.split(',').map(|item| given.folder.join(item.trim())).collect(),
        });
        paths.map(|path| open(&path)).collect()
    }
}

fn line_number(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
}

/// TOML's own messages do not name the commonest causes of a bad line.
fn syntax_hint(line: &str) -> &'static str {
    let line = line.split('#').next().unwrap_or_default();
    let is_unquoted = |(_, value): (&str, &str)| {
        !value.contains(['"', '\'']) && toml::from_str::<toml::Table>(&format!("key = {value}")).is_err()
    };
    if line.contains(['\u{a0}', '\u{200b}', '“', '”', '„', '‘', '’']) {
        " The line has a curly quote or a special space, as text pasted from a page may. Type it again"
    } else if line.split_once('=').is_some_and(is_unquoted) {
        " Sizes, times and names need quotes, as in sizes = \"1K..1M\""
    } else {
        ""
    }
}

/// A value as flags would give it. A table is `KEY=VALUE` pairs.
fn texts(value: &Value) -> Option<Vec<String>> {
    let scalar = |value: &Value| match value {
        Value::String(text) => Some(text.clone()),
        Value::Array(_) | Value::Table(_) => None,
        other => Some(other.to_string()),
    };
    match value {
        Value::Array(values) => values.iter().map(scalar).collect(),
        Value::Table(pairs) => {
            pairs.iter().map(|(key, value)| Some(format!("{key}={}", scalar(value)?))).collect()
        }
        value => Some(vec![scalar(value)?]),
    }
}
