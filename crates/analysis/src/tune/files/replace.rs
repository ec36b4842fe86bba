//! Replaces the files of earlier advice, without losing what the user has put into them.

use std::path::Path;

use collbench_core::settings::conf_line;
use collbench_core::settings::tuner::NATIVE_PREFIX;
use collbench_core::{Error, Result};

use super::conf::is_conf_comment;
use super::rules::{example_plugin_rules, msccl_algos, rules_file};
use super::{
    ADVICE_FILE, CONF_FILE, Files, MEASURED_ON, NAMES, PLUGIN_FILE, RULES_FILE, SIGNATURE, Stored,
    parse_stored,
};
use super::{ENV_FILE, env_file};
use crate::tune::Recommendation;
use crate::tune::advice::sentences::LIMIT_VARIABLES;

impl Files {
    /// What `dir`, which holds `old`, is to hold for these files. It is an error if that would lose anything that `tune`
    /// did not write. `is_old_conf` says whether a path leads to the `nccl.conf` in `dir`.
    pub fn replacing(&self, old: &Self, dir: &Path, is_old_conf: impl Fn(&Path) -> bool) -> Result<Self> {
        let stored = old.0.get(ADVICE_FILE).map(|json| parse_stored(&dir.join(ADVICE_FILE), &text(json)));
        let mut earlier = stored.and_then(Result::ok);
        // What a job read from this very file may be the user's own.
        earlier.iter_mut().for_each(|it| it.copied_settings.retain(|it| !is_old_conf(it.file.as_ref())));
        let mut files = self.clone();
        for name in NAMES {
            let new = self.0.get(name);
            let Some(old) = old.0.get(name).filter(|&old| Some(old) != new) else { continue };
            let refuse = |cause| {
                Error::invalid(dir.join(name).display(), format!("{cause}. Move it, or choose another --out"))
            };
            let kept = merged(name, old, new.map(Vec::as_slice), earlier.as_ref()).map_err(refuse)?;
            files.0.extend(kept.map(|contents| (name.into(), contents)));
        }
        Ok(files)
    }
}

/// What a file is to hold, if some of its old contents stay. The error says what would be lost.
fn merged(
    name: &str,
    old: &[u8],
    new: Option<&[u8]>,
    earlier: Option<&Stored<Recommendation>>,
) -> Result<Option<Vec<u8>>, String> {
    let (old_text, new_text) = (text(old), text(new.unwrap_or_default()));
    let is_ours = old_text.contains(SIGNATURE) || name == ADVICE_FILE && earlier.is_some();
    match (name, earlier) {
        _ if !is_ours && new.is_none() => Ok(Some(old.into())),
        _ if !is_ours => Err("`tune` did not write this file".into()),
        // Left from earlier advice, a file would pass for a part of this.
        (ADVICE_FILE | PLUGIN_FILE, _) => Ok(None),
        (_, None) => Err(format!("without its {ADVICE_FILE}, `tune` cannot tell its own lines from yours")),
        (CONF_FILE, _) if old_text.contains(char::REPLACEMENT_CHARACTER) => {
            Err("it has a line that is not UTF-8, which would be changed".into())
        }
        (CONF_FILE, Some(earlier)) => match merge_conf(earlier, &old_text, &new_text)? {
            merged if new.is_some() => Ok(Some(merged)),
            added if added.is_empty() && !earlier.advice.is_for_nccl() => Ok(None),
            _ => Err("it holds settings for NCCL, and this advice has none".into()),
        },
        (_, Some(earlier)) => lost_edit(&earlier.advice, name, &old_text, &new_text).map_or(Ok(None), Err),
    }
}

/// An editor may have added a byte-order mark.
fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}').into()
}

/// The new text, with the lines that the user has added to the old.
fn merge_conf(stored: &Stored<Recommendation>, old: &str, new: &str) -> Result<Vec<u8>, String> {
    let earlier = &stored.advice;
    // Format 1 sets the symmetric kernels' count, measured or not.
    let limits = Recommendation { has_symmetric: true, ..earlier.clone() }.limit_variables();
    let is_ours = |line: &str| match conf_line(line) {
        Some((name, value)) => {
            limits.iter().any(|&(known, count)| known == name && value.trim().parse() == Ok(count))
                || earlier.env.0.get(name).is_some_and(|advised| advised == value)
                || stored.copied_settings.iter().any(|it| it.name == name && it.value == value)
        }
        None => is_provenance(line, earlier) || is_conf_comment(line),
    };
    let added = Vec::from_iter(old.lines().filter(|line| !is_ours(line)));
    let was_removed = |name: &str| {
        earlier.limit_variables().iter().any(|it| it.0 == name) && setting(old.lines(), name).is_none()
    };
    let mut lines = Vec::new();
    for line in new.lines().filter(|line| !added.contains(line)) {
        let name = conf_line(line).map_or("", |(name, _)| name);
        match setting(added.iter().copied(), name) {
            Some(theirs) if LIMIT_VARIABLES.contains(&name) => {
                return Err(format!("`tune` did not write its line `{theirs}`, and now advises `{line}`"));
            }
            None if was_removed(name) => return Err(taken_out(line)),
            Some(_) => {}
            None => lines.push(line),
        }
    }
    Ok(String::from_iter(lines.iter().chain(&added).flat_map(|&line| [line, "\n"])).into_bytes())
}

fn setting<'a>(mut lines: impl Iterator<Item = &'a str>, name: &str) -> Option<&'a str> {
    lines.find(|line| conf_line(line).is_some_and(|it| it.0 == name))
}

fn is_provenance(line: &str, earlier: &Recommendation) -> bool {
    let is_caveat = |comment: &str| earlier.basis.caveat.as_deref() == Some(comment);
    line.contains(SIGNATURE)
        || line.strip_prefix("# ").is_some_and(|it| it.starts_with(MEASURED_ON) || is_caveat(it))
}

fn taken_out(line: &str) -> String {
    format!("its line `{line}` was taken out, and `tune` would put it back")
}

/// What the user has changed in a file of rules, ranges or variables, and would lose if `new` replaced it.
fn lost_edit(earlier: &Recommendation, name: &str, old: &str, new: &str) -> Option<String> {
    let written = match name {
        RULES_FILE => rules_file(earlier),
        ENV_FILE => env_file(earlier),
        _ => msccl_algos(earlier).unwrap_or_default(),
    };
    let known = written.clone() + &example_plugin_rules(earlier);
    let lines = |text| {
        let lines = str::lines(text).map(|line| line.strip_prefix(NATIVE_PREFIX).unwrap_or(line).trim());
        Vec::from_iter(lines.filter(|line| !line.is_empty() && !is_provenance(line, earlier)))
    };
    let [old, new, written, known] = [old, new, &written, &known].map(lines);
    let removed =
        written.iter().find(|line| !line.starts_with('#') && !old.contains(line) && new.contains(line));
    let added = old.iter().find(|line| !known.contains(line));
    let lost = |line| format!("`tune` did not write its line `{line}`, which would be lost");
    removed.map(|line| taken_out(line)).or(added.map(lost))
}
