//! `nccl.conf`. NCCL reads only one such file, so besides the limits it holds the settings of the one that a job has now.

use std::fmt::Write;
use std::path::Path;

use collbench_core::settings::{Restriction, Settings, conf_file_of, conf_lines};
use collbench_core::{Error, Result, settings};
use collbench_run::{RunInfo, is_secret};
use serde::{Deserialize, Serialize};

use super::{comment, provenance};
use crate::tune::setting::{is_allowed, is_limit};
use crate::tune::{AdvisedRule, Recommendation};

/// How the line starts that says what to do with `nccl.conf`.
const PURPOSES: [&str; 4] = [
    "Name this file in NCCL_CONF_FILE",
    "Add these limits to the file",
    "No channel limit",
    "The default channel limits",
];
const COPIED: &str = "which NCCL no longer reads once it is given this file:";

/// The configuration file that a job has now.
#[derive(Default)]
pub struct SiteFile {
    /// Each with the file that it is from.
    settings: Vec<SiteSetting>,
    /// A secret is never copied, and the job then has to keep its own file.
    pub has_secret: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SiteSetting {
    pub name: String,
    pub value: String,
    pub file: String,
}

impl SiteFile {
    /// What the runs recorded of the file, and then what this user's file, given by its path and text, has besides.
    pub fn new(runs: &[&RunInfo], own_file: Option<(&Path, &str)>) -> Result<Self> {
        let mut site = Self::default();
        for setting in runs.iter().flat_map(|run| &run.settings) {
            let file = conf_file_of(&setting.origin).filter(|&file| file != settings::SYSTEM_CONF_FILE);
            file.inspect(|file| site.add(&setting.name, &setting.value, file));
        }
        // A run records only `NCCL_*`, and NCCL puts every line into the environment, where `FI_*` has its effect.
        if let Some((path, text)) = own_file {
            // A limit that the defaults were not measured with is left from earlier advice.
            let own = conf_lines(text).filter_map(|(_, setting)| setting).filter(|(name, _)| !is_limit(name));
            own.for_each(|(name, value)| site.add(name, value, &path.display().to_string()));
        }
        match site.settings.iter().find(|it| it.value.contains(char::REPLACEMENT_CHARACTER)) {
            Some(SiteSetting { name, file, .. }) => {
                Err(Error::invalid(file, format!("the value of {name} is not UTF-8, so it cannot be copied")))
            }
            None => Ok(site),
        }
    }

    /// Where a written `nccl.conf`, with the lines that it kept, disagrees with the advice or with this file. Each
    /// continues a sentence that starts with its name.
    pub fn conflicts(&self, advice: &Recommendation, written: &str) -> Vec<String> {
        let (mut all, mut conflicts) = (Settings::default(), Vec::new());
        let advised = advice.limit_variables();
        for (name, value) in conf_lines(written).filter_map(|(_, setting)| setting) {
            all.set(name, value, "");
            let site = self.settings.iter().find(|it| it.name == name);
            if let Some(advised) = advice.env.0.get(name) {
                conflicts.extend(
                    (advised != value).then(|| format!("keeps its own {name}, and the advice is {advised}")),
                );
            } else if is_limit(name) && site.is_none() && advised.iter().all(|it| it.0 != name) {
                conflicts.push(format!("keeps {name}={value}, which is no part of this advice"));
            } else if let Some(site) = site.filter(|site| site.value != value && !is_limit(name)) {
                conflicts.push(format!("keeps its own {name}, and {} has {name}={}", site.file, site.value));
            }
        }
        let is_ruled_out = |rule: &&AdvisedRule| {
            let open = Restriction::read(&all, rule.collective).unwrap_or_default();
            rule.pair.is_some_and(|pair| !is_allowed(&open, pair))
        };
        conflicts.extend(advice.rules.iter().find(is_ruled_out).map(AdvisedRule::names).map(|[algorithm, protocol]| {
            format!("keeps an NCCL_ALGO or NCCL_PROTO that rules out {algorithm} {protocol}, so that rule would gain nothing")
        }));
        conflicts
    }

    /// The settings that the advice's `nccl.conf` takes over.
    pub(super) fn copied(&self, advice: &Recommendation) -> Vec<SiteSetting> {
        let is_kept = |it: &&SiteSetting| {
            advice.is_for_nccl()
                && !(advice.has_limits() && is_limit(&it.name))
                && !advice.env.0.contains_key(&it.name)
        };
        self.settings.iter().filter(is_kept).cloned().collect()
    }

    fn add(&mut self, name: &str, value: &str, file: &str) {
        if is_secret(name, value) || value.contains("***") {
            self.has_secret = true;
        } else if self.settings.iter().all(|known| known.name != name) {
            let [name, value, file] = [name, value, file].map(|text| text.replace(['\r', '\n'], " "));
            self.settings.push(SiteSetting { name, value, file });
        }
    }
}

pub fn conf_file(advice: &Recommendation, site: &SiteFile) -> String {
    let [author, basis] = provenance(advice);
    let purpose = match (advice.has_limits(), site.has_secret) {
        (true, false) => "Name this file in NCCL_CONF_FILE. The environment wins over it.",
        (true, true) => {
            "Add these limits to the file that you have, which holds a secret that is not copied here."
        }
        (false, _) => "No channel limit is advised.",
    };
    let mut text = comment([&author, &basis, purpose]);
    advice.limit_variables().iter().for_each(|(name, value)| _ = writeln!(text, "{name}={value}"));
    let for_nccl = advice.env.0.iter().filter(|(name, _)| name.starts_with("NCCL_"));
    for_nccl.for_each(|(name, value)| _ = writeln!(text, "{name}={value}"));
    for settings in site.copied(advice).chunk_by(|a, b| a.file == b.file) {
        text += &comment([format!("From {}, {COPIED}", settings[0].file)]);
        settings.iter().for_each(|it| _ = writeln!(text, "{}={}", it.name, it.value));
    }
    text
}

/// Whether `tune` writes such a comment into `nccl.conf`, below the provenance.
pub fn is_conf_comment(line: &str) -> bool {
    line.strip_prefix("# ")
        .is_some_and(|it| it.ends_with(COPIED) || PURPOSES.iter().any(|start| it.starts_with(start)))
}
