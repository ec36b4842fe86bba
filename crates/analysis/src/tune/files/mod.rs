//! The contents of the files that apply a recommendation.

mod conf;
mod plugin;
mod replace;
mod rules;

use std::collections::BTreeMap;
use std::path::Path;

use collbench_core::{Error, Result, settings};
use serde::{Deserialize, Serialize};

use super::evidence::Platform;
use super::{FORMAT, Recommendation};
pub use conf::SiteFile;
use conf::{SiteSetting, conf_file};
use rules::{msccl_algos, plugin_of, rules_file};

/// Where `sweep --tune` writes them, in its run folder.
pub const FOLDER: &str = collbench_run::TUNED_FOLDER;
pub const CONF_FILE: &str = "nccl.conf";
pub const RULES_FILE: &str = "nccl_tuner.conf";
pub const PLUGIN_FILE: &str = "libnccl-tuner-collbench.so";
pub const MSCCL_FILE: &str = "msccl_algos.xml";
pub const ADVICE_FILE: &str = "tune.json";
pub const ENV_FILE: &str = "env.sh";
pub const NAMES: [&str; 6] = [ENV_FILE, CONF_FILE, RULES_FILE, PLUGIN_FILE, MSCCL_FILE, ADVICE_FILE];

/// Every file that `tune` writes holds this, which is how it knows what it may replace.
const SIGNATURE: &str = "collbench tune, format";
const MEASURED_ON: &str = "Measured on";

/// The contents of some of the files, by name.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Files(pub BTreeMap<String, Vec<u8>>);

/// `tune.json`.
#[derive(Serialize, Deserialize)]
struct Stored<A> {
    #[serde(flatten)]
    advice: A,
    /// A later `tune` replaces these lines of `nccl.conf`, and keeps those that the user added.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    copied_settings: Vec<SiteSetting>,
}

impl Files {
    pub fn of(advice: &Recommendation, site: &SiteFile) -> Result<Self> {
        let stored = Stored { advice, copied_settings: site.copied(advice) };
        let json =
            serde_json::to_string_pretty(&stored).map_err(|cause| Error::failed(ADVICE_FILE, cause))?;
        let is_for_nccl = advice.is_for_nccl();
        let plugin = (is_for_nccl && foreign_processor(advice).is_none()).then(|| plugin_of(advice));
        let files = [
            (CONF_FILE, is_for_nccl.then(|| conf_file(advice, site).into_bytes())),
            (ENV_FILE, (!advice.env.is_baseline()).then(|| env_file(advice).into_bytes())),
            (RULES_FILE, Some(rules_file(advice).into_bytes())),
            (PLUGIN_FILE, plugin.transpose()?),
            (MSCCL_FILE, msccl_algos(advice).map(String::into_bytes)),
            (ADVICE_FILE, Some((json + "\n").into_bytes())),
        ];
        Ok(Self(files.into_iter().filter_map(|(name, contents)| Some((name.into(), contents?))).collect()))
    }
}

/// The variables with which the advice's engine follows it, once its files are in `dir`.
pub fn environment(advice: &Recommendation, site: &SiteFile, dir: &Path) -> Vec<(String, String)> {
    let file = |name: &str, file: &str| (name.into(), dir.join(file).display().to_string());
    let limits = advice.limit_variables().into_iter().map(|(name, count)| (name.into(), count.to_string()));
    let mut variables = match advice.has_limits() && advice.is_for_nccl() && !site.has_secret {
        true => vec![file(settings::CONF_FILE, CONF_FILE)],
        false => limits.collect(),
    };
    variables.extend(advice.has_rules().then(|| match advice.is_for_nccl() {
        true => file(settings::TUNER_PLUGIN, PLUGIN_FILE),
        false => file(settings::TUNER_CONFIG_FILE, RULES_FILE),
    }));
    advice.env.0.clone().into_iter().chain(variables).collect()
}

/// The sweep that runs the native engine as advised, once the files are in `dir`.
pub fn native_command(advice: &Recommendation, dir: &Path) -> String {
    let channels = advice.max_nchannels.map_or("auto".into(), |channels| channels.to_string());
    let rules = shell_word(&dir.join(RULES_FILE).display().to_string());
    let tuner = if advice.has_rules() { format!(" --tuner {rules}") } else { String::new() };
    format!("collbench sweep --engine native --algorithms auto --channels {channels}{tuner}")
}

/// The advised variables, for a job to source. Libraries beside NCCL may read theirs before NCCL reads `nccl.conf`.
fn env_file(advice: &Recommendation) -> String {
    let export = |(name, value): (&String, &String)| format!("export {name}={}\n", shell_word(value));
    comment(provenance(advice)) + &String::from_iter(advice.env.0.iter().map(export))
}

/// The text as one word of the shell.
pub fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|each| each.is_ascii_alphanumeric() || "/._-+:".contains(each));
    if is_plain && !text.is_empty() { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// The architecture of the measured hosts, if this build's plugin would not load there.
pub fn foreign_processor(advice: &Recommendation) -> Option<&str> {
    advice.basis.processor.as_deref().filter(|&processor| processor != std::env::consts::ARCH)
}

/// The advice in the text of a `tune.json`.
pub fn parse_advice(path: &Path, text: &str) -> Result<Recommendation> {
    Ok(parse_stored(path, text)?.advice)
}

fn parse_stored(path: &Path, text: &str) -> Result<Stored<Recommendation>> {
    let malformed = |cause| Error::invalid(path.display(), cause);
    let json: serde_json::Value = serde_json::from_str(text).map_err(malformed)?;
    // The version comes first: a later format may differ in any other field.
    if json["format"] != FORMAT {
        let cause = format!("its format is {}, and this release of collbench reads {FORMAT}", json["format"]);
        return Err(Error::invalid(path.display(), cause));
    }
    serde_json::from_value(json).map_err(malformed)
}

/// Who wrote a file, and what it can be trusted for.
fn provenance(advice: &Recommendation) -> [String; 2] {
    let basis = &advice.basis;
    let measured = || format!("{MEASURED_ON} {}.", Platform::of_basis(basis).name());
    let plain = |text: String| text.replace(char::is_control, " ");
    let tried = if advice.confirmation.is_some() { " Tried in fresh processes." } else { " Not confirmed." };
    let tried = if advice.keeps_defaults() { "" } else { tried };
    [format!("Written by {SIGNATURE} {FORMAT}.{tried}"), plain(basis.caveat.clone().unwrap_or_else(measured))]
}

fn comment(lines: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    lines.into_iter().map(|line| format!("# {}\n", line.as_ref())).collect()
}
