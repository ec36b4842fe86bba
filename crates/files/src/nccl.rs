//! Reads NCCL's settings from the environment and from its files.

use std::path::{Path, PathBuf};

use collbench_core::Result;
use collbench_core::settings::tuner::{self, RuleFile};
use collbench_core::settings::{CONF_FILE, SYSTEM_CONF_FILE, Settings};

use super::{read_config, read_text};

/// With more, it is some other kind of file, and the first warnings show that.
const MAX_LOST_LINES: usize = 20;

/// The settings that NCCL would have in this process, and warnings about the files that they came from.
pub fn load_settings() -> Result<(Settings, Vec<String>)> {
    let mut settings = Settings::default();
    for (name, value) in std::env::vars_os() {
        settings.set(&name.to_string_lossy(), &value.to_string_lossy(), "environment");
    }
    let warn =
        |place| format!("{place}: NCCL ignores this line: write NAME=VALUE, with no space or `export`");
    let warnings = read_conf_files(&mut settings)?.into_iter().take(MAX_LOST_LINES).map(warn).collect();
    Ok((settings, warnings))
}

/// Fills gaps as NCCL does: from `NCCL_CONF_FILE` or else `~/.nccl.conf`, and then from the system's file.
/// Gives the places of the lines that NCCL would silently lose.
pub fn read_conf_files(settings: &mut Settings) -> Result<Vec<String>> {
    let mut lost = Vec::new();
    let system = Some(PathBuf::from(SYSTEM_CONF_FILE)).filter(|path| path.exists());
    let named = settings.file(CONF_FILE, |path| Ok((path.to_path_buf(), read_config(path)?)))?;
    named.iter().for_each(|(path, text)| lost.extend(settings.fill_from(path, text)));
    for path in home_conf_file().filter(|path| named.is_none() && path.exists()).into_iter().chain(system) {
        lost.extend(settings.fill_from(&path, &read_config(&path)?));
    }
    Ok(lost)
}

/// The one file that NCCL would read in this process, besides the system's.
pub fn user_conf_file() -> Option<PathBuf> {
    std::env::var_os(CONF_FILE).filter(|path| !path.is_empty()).map(PathBuf::from).or_else(home_conf_file)
}

fn home_conf_file() -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(".nccl.conf"))
}

pub fn read_rules(path: &Path) -> Result<RuleFile> {
    tuner::parse(&path.display().to_string(), &read_text(path)?)
}
