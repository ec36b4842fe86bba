//! What all processes of a job, and all parts of a resumed run, must have in common.

use super::Plan;
use crate::error::{Error, Result};
use crate::job::{Facts, contrast};
use crate::run::{RunInfo, redact_setting};
use crate::settings::is_per_host;

/// The facts of a plan as [`Plan::describe`] gives it, with the NCCL version and the settings that it runs under.
fn facts<'a>(
    plan: &serde_json::Value,
    nccl_version: Option<&str>,
    settings: impl Iterator<Item = (&'a str, &'a str)>,
) -> Facts {
    let mut facts: Facts = settings
        .filter(|(name, _)| !is_per_host(name))
        .map(|(name, value)| (name.into(), redact_setting(name, value.trim())))
        .collect();
    facts.extend(nccl_version.map(|version| ("NCCL's version".into(), version.into())));
    for (key, value) in plan.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        match (key.as_str(), value) {
            // A version or a checksum counts, and not where a host keeps the file.
            ("nccl-lib" | "msccl-paths", _) => {}
            ("msccl", serde_json::Value::Object(files)) => {
                facts.extend(
                    files
                        .iter()
                        .map(|(name, sum)| (format!("the checksum of the MSCCL file {name}"), text(sum))),
                );
            }
            ("nodes", _) => drop(facts.insert("the number of nodes".into(), text(value))),
            _ => drop(facts.insert(format!("--{key}"), text(value))),
        }
    }
    facts
}

/// Refuses to add rows to a `stored` run that could not be compared with those that it has.
pub fn check_resumable(stored: &RunInfo, new: &RunInfo) -> Result<()> {
    let [stored, new] = [stored, new].map(facts_of_run);
    let Some(item) = new.keys().chain(stored.keys()).find(|&item| stored.get(item) != new.get(item)) else {
        return Ok(());
    };
    let [is, was] = contrast([&new, &stored].map(|facts| facts.get(item).map(String::as_str)));
    Err(Error::invalid(
        "--resume",
        format!("{item} is {is}, but was {was}. Start a new run with another --out"),
    ))
}

fn facts_of_run(info: &RunInfo) -> Facts {
    let settings = info.settings.iter().map(|setting| (setting.name.as_str(), setting.value.as_str()));
    let mut facts = facts(&info.plan, info.versions.get("nccl").map(String::as_str), settings);
    // It changes no time, and may be why the run stopped.
    facts.remove("--timeout");
    let mut models = Vec::from_iter(info.devices.iter().map(|device| device.name.as_str()));
    models.dedup();
    let nodes = Vec::from_iter(info.devices.iter().map(|device| device.node.to_string()));
    facts.extend([("the GPU model".into(), models.join(", ")), ("each rank's node".into(), nodes.join(","))]);
    let version = |name| Some((format!("{name}'s version"), info.versions.get(name)?.clone()));
    facts.extend(["collbench", "libfabric"].into_iter().filter_map(version));
    facts
}

/// A value as a flag would give it.
fn text(value: &serde_json::Value) -> String {
    match value {
        serde_json::Value::String(text) => text.clone(),
        serde_json::Value::Array(values) => Vec::from_iter(values.iter().map(text)).join(","),
        value => value.to_string(),
    }
}

impl Plan {
    pub fn facts(&self) -> Facts {
        let settings = self.request.settings.iter().map(|(name, setting)| (name, setting.value.as_str()));
        facts(&self.describe(), self.nccl_versions().as_deref(), settings)
    }

    /// Those of the libraries that are swept, if any is.
    pub fn nccl_versions(&self) -> Option<String> {
        let versions =
            Vec::from_iter(self.request.nccl_libraries.iter().map(|library| library.version.to_string()));
        (!versions.is_empty()).then(|| versions.join(","))
    }
}
