//! The configuration file that a job has now. NCCL reads only one, so the written `nccl.conf` must hold its settings.

use std::path::Path;

use super::is_limit;
use crate::error::Result;
use crate::run::{RunInfo, is_secret};
use crate::settings::{self, conf_file_of, conf_lines, read_config};

#[derive(Default)]
pub struct SiteFile {
    /// Each with the file that it is from.
    pub settings: Vec<SiteSetting>,
    /// A secret is never copied, and the job then has to keep its own file.
    pub has_secret: bool,
}

pub struct SiteSetting {
    pub name: String,
    pub value: String,
    pub file: String,
}

impl SiteFile {
    /// What the runs recorded of the file, and then what this user's file has besides.
    pub fn read(runs: &[&RunInfo]) -> Result<Self> {
        let mut site = Self::recorded(runs);
        if let Some(path) = settings::user_conf_file().filter(|path| path.exists()) {
            site.add_file(&path, &read_config(&path)?);
        }
        Ok(site)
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

    fn add(&mut self, name: &str, value: &str, file: &str) {
        if is_secret(name, value) || value.contains("***") {
            self.has_secret = true;
        } else if self.settings.iter().all(|known| known.name != name) {
            let [name, value, file] = [name, value, file].map(|text| text.replace(['\r', '\n'], " "));
            self.settings.push(SiteSetting { name, value, file });
        }
    }
}
