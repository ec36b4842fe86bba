//! The configuration file that a job has now. NCCL reads only one, so the written `nccl.conf` must hold its settings.

use std::path::Path;

use collbench_core::settings::{self, Restriction, Settings, conf_file_of, conf_lines};
use collbench_core::{Error, Result};
use collbench_files::{read_config, user_conf_file};
use collbench_run::{RunInfo, is_secret};

use super::{Recommendation, Rule, is_limit};

#[derive(Default)]
pub struct SiteFile {
    /// Each with the file that it is from.
    pub settings: Vec<SiteSetting>,
    /// A secret is never copied, and the job then has to keep its own file.
    pub has_secret: bool,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct SiteSetting {
    pub name: String,
    pub value: String,
    pub file: String,
}

impl SiteFile {
    /// What the runs recorded of the file, and then what this user's file has besides.
    pub fn read(runs: &[&RunInfo]) -> Result<Self> {
        let mut site = Self::recorded(runs);
        if let Some(path) = user_conf_file().filter(|path| path.exists()) {
            site.add_file(&path, &read_config(&path)?);
        }
        match site.settings.iter().find(|it| it.value.contains(char::REPLACEMENT_CHARACTER)) {
            Some(SiteSetting { name, file, .. }) => {
                Err(Error::invalid(file, format!("the value of {name} is not UTF-8, so it cannot be copied")))
            }
            None => Ok(site),
        }
    }

    pub fn recorded(runs: &[&RunInfo]) -> Self {
        let mut site = Self::default();
        for setting in runs.iter().flat_map(|run| &run.settings) {
            let file = conf_file_of(&setting.origin).filter(|&file| file != settings::SYSTEM_CONF_FILE);
            file.inspect(|file| site.add(&setting.name, &setting.value, file));
        }
        site
    }

    /// A run records only `NCCL_*`, and NCCL puts every line into the environment, where `FI_*` has its effect.
    pub fn add_file(&mut self, path: &Path, text: &str) {
        for (_, setting) in conf_lines(text) {
            // A limit that the defaults were not measured with is left from earlier advice.
            let setting = setting.filter(|(name, _)| !is_limit(name));
            setting.inspect(|(name, value)| self.add(name, value, &path.display().to_string()));
        }
    }

    /// Where a written `nccl.conf`, with the lines that it kept, disagrees with the advice or with this file.
    pub fn conflicts(&self, advice: &Recommendation, written: &Path) -> Result<Vec<String>> {
        let (text, mut all, mut conflicts) = (read_config(written)?, Settings::default(), Vec::new());
        let advised = advice.limit_variables();
        for (name, value) in conf_lines(&text).filter_map(|(_, setting)| setting) {
            all.set(name, value, "");
            let site = self.settings.iter().find(|it| it.name == name);
            if is_limit(name) && site.is_none() && advised.iter().all(|it| it.0 != name) {
                conflicts.push(format!("keeps {name}={value}, which is no part of this advice"));
            } else if let Some(site) = site.filter(|site| site.value != value && !is_limit(name)) {
                conflicts.push(format!("keeps its own {name}, and {} has {name}={}", site.file, site.value));
            }
        }
        let is_ruled_out = |rule: &&Rule| {
            let open = Restriction::read(&all, rule.collective).unwrap_or_default();
            rule.algorithm.parse().is_ok_and(|algorithm| !open.allows_algorithm(algorithm))
                || rule.protocol.parse().is_ok_and(|it| open.on_protocol(it) == Some(false))
        };
        conflicts.extend(advice.forced_rules().find(is_ruled_out).map(|Rule { algorithm, protocol, .. }| {
            format!("keeps an NCCL_ALGO or NCCL_PROTO that rules out {algorithm} {protocol}, so that rule would gain nothing")
        }));
        Ok(conflicts.into_iter().map(|conflict| format!("{} {conflict}", written.display())).collect())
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
