//! Joins the command line and the configuration file. Each key of the file becomes the flag of that name, so both are
//! read by the same code.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use clap::builder::ValueParser;
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, CommandFactory, FromArgMatches, Parser, ValueHint};
use collbench_core::collective::names::{fold, nearest};
use collbench_core::{Error, Result};
use collbench_files::read_config;
use toml::{Spanned, Value};

use super::SweepFlags;
use crate::cli::join::JoinFlags;
use crate::cli::values::{listed_paths, switch};

/// The [`SweepFlags`] on the command line, whose values have not been read yet.
pub struct GivenFlags(ArgMatches);

impl Args for GivenFlags {
    fn augment_args(command: Command) -> Command {
        let unread =
            |flag: Arg| if takes_values(&flag) { flag.value_parser(ValueParser::os_string()) } else { flag };
        command.args(SweepFlags::command().get_arguments().cloned().map(unread))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for GivenFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl GivenFlags {
    pub(super) fn parse_with(&self, config: Option<&Path>) -> Result<SweepFlags> {
        let mut command = SweepFlags::command();
        let flags = Vec::from_iter(command.get_arguments().cloned());
        let mut keys = config.map(|path| read_keys(path, &flags)).transpose()?.unwrap_or_default();
        let mut all = Vec::new();
        for flag in &flags {
            let (id, from_file) = (flag.get_id().as_str(), keys.remove(name(flag)));
            let (place, arguments) = match from_file {
                _ if self.0.value_source(id) == Some(ValueSource::CommandLine) => {
                    let values = self.0.get_raw(id).into_iter().flatten();
                    (format!("--{}", name(flag)), values.map(|value| argument(flag, value)).collect())
                }
                Some(Key { place, texts, folder }) => {
                    let arguments = arguments_of_key(flag, &texts, folder)
                        .map_err(|cause| Error::invalid(&place, cause))?;
                    (place, arguments)
                }
                None => continue,
            };
            // Alone first, so that a refusal can name the place.
            command.try_get_matches_from_mut(&arguments).map_err(|refusal| refused(place, &refusal))?;
            all.extend(arguments);
        }
        SweepFlags::try_parse_from(all).map_err(|refusal| refused("sweep", &refusal))
    }
}

fn refused(place: impl std::fmt::Display, refusal: &clap::Error) -> Error {
    match (refusal.source(), refusal.kind()) {
        (Some(cause), _) => Error::invalid(place, cause),
        // This is how clap refuses an empty path.
        (None, ErrorKind::InvalidValue) => Error::invalid(place, "it is empty"),
        (None, kind) => Error::invalid(place, kind),
    }
}

fn name(flag: &Arg) -> &str {
    flag.get_long().unwrap_or_default()
}

fn takes_values(flag: &Arg) -> bool {
    flag.get_action().takes_values()
}

/// `--flag=value`, or `--flag` if it takes none.
fn argument(flag: &Arg, value: &OsStr) -> OsString {
    let mut argument = OsString::from(format!("--{}", name(flag)));
    argument.extend([OsStr::new("="), value].into_iter().filter(|_| takes_values(flag)));
    argument
}

/// A key of a configuration file.
struct Key<'a> {
    /// The file, the line and the key.
    place: String,
    texts: Vec<String>,
    /// What its relative paths start from.
    folder: &'a Path,
}

fn arguments_of_key(flag: &Arg, texts: &[String], folder: &Path) -> Result<Vec<OsString>> {
    let is_list = matches!(flag.get_action(), ArgAction::Append);
    if texts.len() > 1 && !is_list {
        return Err(Error::Invalid("it takes one value".into()));
    } else if !takes_values(flag) && !switch(&texts[0])? {
        return Ok(Vec::new());
    }
    let values = texts.iter().flat_map(|text| match flag.get_value_hint() {
        ValueHint::AnyPath if is_list => listed_paths(folder, text.as_ref()),
        ValueHint::AnyPath => vec![folder.join(text)],
        _ => vec![text.into()],
    });
    Ok(values.map(|value| argument(flag, value.as_os_str())).collect())
}

/// By the name of the flag.
fn read_keys<'a>(path: &'a Path, flags: &'a [Arg]) -> Result<BTreeMap<&'a str, Key<'a>>> {
    let text = read_config(path)?.replace("\r\n", "\n").replace('\r', "\n");
    let place = |offset| format!("{}:{}", path.display(), line_number(&text, offset));
    let table: BTreeMap<Spanned<String>, Value> = toml::from_str(&text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let line = text.lines().nth(line_number(&text, offset) - 1).unwrap_or_default();
        Error::invalid(place(offset), format!("{}.{}", error.message(), syntax_hint(line)))
    })?;
    let mut keys = BTreeMap::new();
    for (written, value) in table {
        let (line, written) = (place(written.span().start), written.get_ref());
        let unknown =
            || Error::invalid(&line, format!("unknown key `{written}`.{}", key_hint(written, &value, flags)));
        let key = flags.iter().map(name).find(|key| fold(key) == fold(written)).ok_or_else(unknown)?;
        let place = format!("{line}: {written}");
        let texts = texts(&value).filter(|texts| !texts.is_empty());
        let texts = texts
            .ok_or_else(|| Error::invalid(&place, "it must be a text, a number, or a list of one or more"))?;
        if keys.insert(key, Key { place, texts, folder: path.parent().unwrap_or(path) }).is_some() {
            return Err(Error::invalid(line, format!("`{key}` is given twice")));
        }
    }
    Ok(keys)
}

/// What to do about a key that is not known.
fn key_hint(written: &str, value: &Value, flags: &[Arg]) -> String {
    let joining = JoinFlags::augment_args(Command::new("sweep"));
    match nearest(written, flags.iter().map(name)) {
        _ if joining.get_arguments().any(|flag| fold(name(flag)) == fold(written)) => {
            " Flags for joining a job work only on the command line".into()
        }
        Some(key) => format!(" Did you mean `{key}`?"),
        None if value.is_table() => " Keys stand at the top, with no [section] above them".into(),
        None => String::new(),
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

/// A value as flags would give it. A table is `KEY=VALUE` pairs, whose values may be lists.
fn texts(value: &Value) -> Option<Vec<String>> {
    let scalar = |value: &Value| match value {
        Value::String(text) => Some(text.clone()),
        Value::Array(_) | Value::Table(_) => None,
        other => Some(other.to_string()),
    };
    match value {
        Value::Array(values) => values.iter().map(scalar).collect(),
        Value::Table(pairs) => {
            let list = |value: &Value| match value {
                Value::Array(items) => {
                    let items = items.iter().map(|item| Some(scalar(item)?.replace(',', "\\,")));
                    items.collect::<Option<Vec<_>>>().map(|items| items.join(","))
                }
                value => scalar(value),
            };
            pairs.iter().map(|(key, value)| Some(format!("{key}={}", list(value)?))).collect()
        }
        value => Some(vec![scalar(value)?]),
    }
}
