//! Replaces the files of earlier advice, without losing what the user has put into them.

use std::collections::BTreeSet;
use std::path::Path;

use super::Recommendation;
use super::files::{self, ADVICE_FILE, CONF_FILE, HEADER_LINES, MSCCL_FILE, RULES_FILE, SIGNATURE};
use super::sentences::LIMIT_VARIABLES;
use crate::error::{Error, Result};
use crate::files::read_text;
use crate::settings::conf_line;
use crate::settings::tuner::NATIVE_PREFIX;

const MOVE_IT: &str = "Move it, or choose another --out";

/// A folder that `tune` is about to write into.
pub struct Folder<'a> {
    dir: &'a Path,
    /// The advice that its files were written from.
    earlier: Option<Recommendation>,
}

impl<'a> Folder<'a> {
    pub fn open(dir: &'a Path) -> Self {
        Self { dir, earlier: files::read(&dir.join(ADVICE_FILE)).ok() }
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
        match (is_ours, new) {
            (false, None) => Ok(Some(old)),
            (false, Some(_)) => refuse("`tune` did not write this file".into()),
            (true, _) if name == CONF_FILE => {
                let old = read_text(&path)?;
                self.merge_conf(&old, new.map(String::from_utf8_lossy).as_deref()).or_else(refuse)
            }
            (true, _) => match self.added_line(name, &path)? {
                Some(line) => refuse(format!("`tune` did not write its line `{line}`, which would be lost")),
                // Left from earlier advice, a file would pass for a part of this.
                None => Ok(new.map(Vec::from)),
            },
        }
    }

    /// The new text, with the lines that the user has added to the old.
    fn merge_conf(&self, old: &str, new: Option<&str>) -> Result<Option<Vec<u8>>, String> {
        let start = old.lines().position(|line| line.contains(SIGNATURE)).unwrap_or_default();
        let is_header =
            |at: usize, line: &str| (start..start + HEADER_LINES).contains(&at) && line.starts_with('#');
        let is_added = |&(at, line): &(usize, &str)| !is_header(at, line) && !self.is_earlier_limit(line);
        let added = Vec::from_iter(old.lines().enumerate().filter(is_added).map(|(_, line)| line));
        let Some(new) = new else {
            let is_needed =
                self.earlier.as_ref().is_some_and(Recommendation::is_for_nccl) || !added.is_empty();
            return if is_needed {
                Err("it holds settings for NCCL, and this advice has none".into())
            } else {
                Ok(None)
            };
        };
        let setting_in =
            |name: &str| added.iter().find(|line| conf_line(line).is_some_and(|it| it.0 == name));
        let mut lines = Vec::new();
        for line in new.lines().filter(|line| !added.contains(line)) {
            match conf_line(line).and_then(|(name, _)| Some((name, setting_in(name)?))) {
                Some((name, theirs)) if LIMIT_VARIABLES.contains(&name) => {
                    return Err(format!(
                        "`tune` did not write its line `{theirs}`, and now advises `{line}`"
                    ));
                }
                Some(_) => {}
                None => lines.push(line),
            }
        }
        Ok(Some(String::from_iter(lines.iter().chain(&added).flat_map(|&line| [line, "\n"])).into_bytes()))
    }

    fn is_earlier_limit(&self, line: &str) -> bool {
        conf_line(line).is_some_and(|(name, value)| match &self.earlier {
            Some(earlier) => {
                // Format 1 sets the symmetric kernels' count, measured or not.
                let written = Recommendation { has_symmetric: true, ..earlier.clone() }.limit_variables();
                written.iter().any(|&(known, count)| known == name && value.trim().parse() == Ok(count))
            }
            None => LIMIT_VARIABLES.contains(&name),
        })
    }

    /// The first rule or range in a file that the earlier advice does not account for.
    fn added_line(&self, name: &str, path: &Path) -> Result<Option<String>> {
        let written = match (name, &self.earlier) {
            (RULES_FILE, Some(earlier)) => files::example_plugin_rules(earlier)?,
            (MSCCL_FILE, Some(earlier)) => files::msccl_algos(earlier).unwrap_or_default(),
            _ => return Ok(None),
        };
        let active = |text: &str| {
            let lines = text.lines().map(|line| line.strip_prefix(NATIVE_PREFIX).unwrap_or(line).trim());
            let is_active =
                |line: &&str| !line.is_empty() && !line.starts_with('#') && !line.starts_with("<!--");
            Vec::from_iter(lines.filter(is_active).map(String::from))
        };
        let known = BTreeSet::from_iter(active(&written));
        Ok(active(&read_text(path)?).into_iter().find(|line| !known.contains(line)))
    }
}
