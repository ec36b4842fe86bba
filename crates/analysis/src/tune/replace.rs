//! Replaces the files of earlier advice, without losing what the user has put into them.

use std::path::Path;

use collbench_core::settings::conf_line;
use collbench_core::settings::tuner::NATIVE_PREFIX;
use collbench_core::{Error, Result};
use collbench_files::read_text;

use super::Recommendation;
use super::files::{self, ADVICE_FILE, CONF_FILE, MEASURED_ON, PLUGIN_FILE, RULES_FILE, SIGNATURE};
use super::sentences::LIMIT_VARIABLES;
use super::site::SiteSetting;

const MOVE_IT: &str = "Move it, or choose another --out";

/// A folder that `tune` is about to write into.
pub struct Folder<'a> {
    dir: &'a Path,
    /// The advice that its files were written from.
    earlier: Option<Recommendation>,
    /// What was then copied into its `nccl.conf` from another file.
    copied: Vec<SiteSetting>,
}

impl<'a> Folder<'a> {
    pub fn open(dir: &'a Path) -> Self {
        let path = dir.join(ADVICE_FILE);
        let mut copied = files::copied_settings(&path).unwrap_or_default();
        // What a job read from this very file may be the user's own.
        let own = dir.join(CONF_FILE).canonicalize().ok();
        copied
            .retain(|setting| Path::new(&setting.file).canonicalize().ok().is_none_or(|it| Some(it) != own));
        Self { dir, earlier: files::read(&path).ok(), copied }
    }

    /// What a file is to hold, given the new advice's contents for it. `None` is no file.
    pub fn contents(&self, name: &str, new: Option<&[u8]>) -> Result<Option<Vec<u8>>> {
        let path = self.dir.join(name);
        let refuse = |cause: String| Err(Error::invalid(path.display(), format!("{cause}. {MOVE_IT}")));
        let old = match std::fs::read(&path) {
            Ok(old) if Some(&old[..]) != new => old,
            Err(cause) if path.exists() => return refuse(cause.to_string()),
            _ => return Ok(new.map(Vec::from)),
        };
        let is_ours = String::from_utf8_lossy(&old).contains(SIGNATURE)
            || name == ADVICE_FILE && self.earlier.is_some();
        if !is_ours {
            return if new.is_none() {
                Ok(Some(old))
            } else {
                refuse("`tune` did not write this file".into())
            };
        } else if [ADVICE_FILE, PLUGIN_FILE].contains(&name) {
            // Left from earlier advice, a file would pass for a part of this.
            return Ok(new.map(Vec::from));
        }
        let Some(earlier) = &self.earlier else {
            return refuse(format!("without its {ADVICE_FILE}, `tune` cannot tell its own lines from yours"));
        };
        let (old, new_text) = (read_text(&path)?, String::from_utf8_lossy(new.unwrap_or_default()));
        if name != CONF_FILE {
            return lost_edit(earlier, name, &old, &new_text)?.map_or(Ok(new.map(Vec::from)), refuse);
        } else if old.contains(char::REPLACEMENT_CHARACTER) {
            return refuse("it has a line that is not UTF-8, which would be changed".into());
        }
        match self.merge_conf(earlier, &old, &new_text) {
            Ok(merged) if new.is_some() => Ok(Some(merged)),
            Ok(added) if added.is_empty() && !earlier.is_for_nccl() => Ok(None),
            Ok(_) => refuse("it holds settings for NCCL, and this advice has none".into()),
            Err(cause) => refuse(cause),
        }
    }

    /// The new text, with the lines that the user has added to the old.
    fn merge_conf(&self, earlier: &Recommendation, old: &str, new: &str) -> Result<Vec<u8>, String> {
        // Format 1 sets the symmetric kernels' count, measured or not.
        let limits = Recommendation { has_symmetric: true, ..earlier.clone() }.limit_variables();
        let is_ours = |line: &str| match conf_line(line) {
            Some((name, value)) => {
                limits.iter().any(|&(known, count)| known == name && value.trim().parse() == Ok(count))
                    || self.copied.iter().any(|it| it.name == name && it.value == value)
            }
            None => is_provenance(line, earlier) || files::is_conf_comment(line),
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
                    return Err(format!(
                        "`tune` did not write its line `{theirs}`, and now advises `{line}`"
                    ));
                }
                None if was_removed(name) => return Err(taken_out(line)),
                Some(_) => {}
                None => lines.push(line),
            }
        }
        Ok(String::from_iter(lines.iter().chain(&added).flat_map(|&line| [line, "\n"])).into_bytes())
    }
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

/// What the user has changed in a file of rules or ranges, and would lose if `new` replaced it.
fn lost_edit(earlier: &Recommendation, name: &str, old: &str, new: &str) -> Result<Option<String>> {
    let written = match name {
        RULES_FILE => files::rules(earlier)?,
        _ => files::msccl_algos(earlier).unwrap_or_default(),
    };
    let known = written.clone() + &files::example_plugin_rules(earlier)?;
    let lines = |text| {
        let lines = str::lines(text).map(|line| line.strip_prefix(NATIVE_PREFIX).unwrap_or(line).trim());
        Vec::from_iter(lines.filter(|line| !line.is_empty() && !is_provenance(line, earlier)))
    };
    let [old, new, written, known] = [old, new, &written, &known].map(lines);
    let removed =
        written.iter().find(|line| !line.starts_with('#') && !old.contains(line) && new.contains(line));
    let added = old.iter().find(|line| !known.contains(line));
    let lost = |line| format!("`tune` did not write its line `{line}`, which would be lost");
    Ok(removed.map(|line| taken_out(line)).or(added.map(lost)))
}
