//! The files that apply a recommendation.

use std::fmt::Write;
use std::path::Path;

use collbench_core::collective::{Algorithm, Protocol};
use collbench_core::settings::tuner::{self, FALLBACK_LINE, NATIVE_PREFIX};
use collbench_core::{Error, Result, settings};
use collbench_files::{read_text, save};
use collbench_schedule::msccl::configured_name;
use quick_xml::escape::escape;
use serde::{Deserialize, Serialize};

use super::advice::{FORMAT, Recommendation, Rule};
use super::basis::Platform;
use super::replace::Folder;
use super::site::SiteSetting;
use super::{SiteFile, is_limit, plugin};

/// Where `sweep --tune` writes them, in its run folder.
pub const FOLDER: &str = collbench_run::TUNED_FOLDER;
pub const CONF_FILE: &str = "nccl.conf";
pub const RULES_FILE: &str = "nccl_tuner.conf";
pub const PLUGIN_FILE: &str = "libnccl-tuner-collbench.so";
pub const MSCCL_FILE: &str = "msccl_algos.xml";
pub const ADVICE_FILE: &str = "tune.json";

/// Every file that `tune` writes holds this, which is how it knows what it may replace.
pub(super) const SIGNATURE: &str = "collbench tune, format";
pub(super) const MEASURED_ON: &str = "Measured on";
/// How the line starts that says what to do with `nccl.conf`.
const PURPOSES: [&str; 4] = [
    "Name this file in NCCL_CONF_FILE",
    "Add these limits to the file",
    "No channel limit",
    "The default channel limits",
];
const COPIED: &str = "which NCCL no longer reads once it is given this file:";
/// Where nothing was measured, the example plugin gets LL up to this size.
const FALLBACK_LL_BYTES: u64 = 64 << 10;

/// Each file's name, and its contents if this advice has any for it.
#[derive(Serialize, Deserialize)]
pub struct Files(Vec<(String, Option<Vec<u8>>)>);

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
        let stored = Stored { advice, copied_settings: copied(advice, site) };
        let json =
            serde_json::to_string_pretty(&stored).map_err(|cause| Error::failed(ADVICE_FILE, cause))?;
        let is_for_nccl = advice.is_for_nccl();
        let plugin = (is_for_nccl && foreign_processor(advice).is_none()).then(|| plugin_of(advice));
        let files = [
            (CONF_FILE, is_for_nccl.then(|| conf(advice, site).into_bytes())),
            (RULES_FILE, Some(rules(advice)?.into_bytes())),
            (PLUGIN_FILE, plugin.transpose()?),
            (MSCCL_FILE, msccl_algos(advice).map(String::into_bytes)),
            (ADVICE_FILE, Some((json + "\n").into_bytes())),
        ];
        Ok(Self(files.map(|(name, contents)| (name.into(), contents)).into()))
    }

    /// Replaces only what `tune` wrote, and changes nothing if that would lose anything else.
    pub fn write(&self, dir: &Path) -> Result<()> {
        let folder = Folder::open(dir);
        let settle = |(name, new): &(String, Option<Vec<u8>>)| {
            Ok((dir.join(name), folder.contents(name, new.as_deref())?))
        };
        let files = self.0.iter().map(settle).collect::<Result<Vec<_>>>()?;
        std::fs::create_dir_all(dir).map_err(|cause| Error::invalid(dir.display(), cause))?;
        for (path, contents) in files.iter().filter(|(path, contents)| std::fs::read(path).ok() != *contents)
        {
            match contents {
                // A running job may have the old plugin mapped, so a file is never changed in place.
                Some(contents) => save(path, contents),
                None => std::fs::remove_file(path),
            }
            .map_err(|cause| Error::invalid(path.display(), cause))?;
        }
        Ok(())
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
    variables.extend(advice.forced_rules().next().map(|_| match advice.is_for_nccl() {
        true => file(settings::TUNER_PLUGIN, PLUGIN_FILE),
        false => file(settings::TUNER_CONFIG_FILE, RULES_FILE),
    }));
    variables
}

/// The architecture of the measured hosts, if this build's plugin would not load there.
pub fn foreign_processor(advice: &Recommendation) -> Option<&str> {
    advice.basis.processor.as_deref().filter(|&processor| processor != std::env::consts::ARCH)
}

/// Reads a `tune.json`.
pub fn read(path: &Path) -> Result<Recommendation> {
    let malformed = |cause| Error::invalid(path.display(), cause);
    let text = read_text(path)?;
    let json: serde_json::Value = serde_json::from_str(&text).map_err(malformed)?;
    // The version comes first: a later format may differ in any other field.
    if json["format"] != FORMAT {
        let cause = format!("its format is {}, and this release of collbench reads {FORMAT}", json["format"]);
        return Err(Error::invalid(path.display(), cause));
    }
    serde_json::from_value(json).map_err(malformed)
}

pub(super) fn copied_settings(path: &Path) -> Option<Vec<SiteSetting>> {
    let stored: Stored<serde_json::Value> = serde_json::from_str(&read_text(path).ok()?).ok()?;
    Some(stored.copied_settings)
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

fn conf(advice: &Recommendation, site: &SiteFile) -> String {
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
    for settings in copied(advice, site).chunk_by(|a, b| a.file == b.file) {
        text += &comment([format!("From {}, {COPIED}", settings[0].file)]);
        settings.iter().for_each(|it| _ = writeln!(text, "{}={}", it.name, it.value));
    }
    text
}

fn copied(advice: &Recommendation, site: &SiteFile) -> Vec<SiteSetting> {
    let is_kept = |it: &&SiteSetting| advice.is_for_nccl() && !(advice.has_limits() && is_limit(&it.name));
    site.settings.iter().filter(is_kept).cloned().collect()
}

/// Whether `tune` writes such a comment into `nccl.conf`, below the provenance.
pub(super) fn is_conf_comment(line: &str) -> bool {
    line.strip_prefix("# ")
        .is_some_and(|it| it.ends_with(COPIED) || PURPOSES.iter().any(|start| it.starts_with(start)))
}

pub(super) fn rules(advice: &Recommendation) -> Result<String> {
    if advice.is_for_nccl() { example_plugin_rules(advice) } else { native_rules(advice) }
}

fn plugin_of(advice: &Recommendation) -> Result<Vec<u8>> {
    let mut repeated = Vec::new();
    for (at, range) in advice.rules.iter().enumerate() {
        let is_last = advice
            .rules
            .get(at + 1)
            .is_none_or(|next| (next.collective, next.shape) != (range.collective, range.shape));
        let beyond = is_last.then(|| Rule {
            min_bytes: range.max_bytes.saturating_add(1),
            max_bytes: u64::MAX,
            ..range.clone()
        });
        for range in beyond.iter().chain((!range.is_forced()).then_some(range)) {
            repeated.extend(advice.site_choices.iter().filter_map(|choice| choice.within(range)));
        }
    }
    let rules =
        Vec::from_iter(rows(advice.forced_rules().chain(&repeated))?.into_iter().filter(nccl_can_run));
    plugin::build(&rules, &provenance(advice).join(" "))
}

fn rows<'a>(rules: impl Iterator<Item = &'a Rule>) -> Result<Vec<tuner::Rule>> {
    let row = |rule: &Rule| {
        Ok(tuner::Rule {
            collective: rule.collective,
            min_bytes: rule.min_bytes,
            max_bytes: rule.max_bytes,
            algorithm: rule.algorithm.parse()?,
            protocol: rule.protocol.parse()?,
            channels: Some(rule.channels).filter(|&channels| channels > 0),
            nodes: Some(rule.shape.nodes),
            ranks: Some(rule.shape.ranks),
            calls: None,
            registered: None,
        })
    };
    rules.map(row).collect()
}

fn nccl_can_run(rule: &tuner::Rule) -> bool {
    let has_flag_protocols = matches!(rule.algorithm, Algorithm::Ring | Algorithm::Tree);
    rule.suits_nccl() && (has_flag_protocols || rule.protocol == Protocol::Simple)
}

/// NVIDIA's plugin takes every line for a comment.
fn native_rules(advice: &Recommendation) -> Result<String> {
    let mut text =
        comment(provenance(advice)) + &comment(["For the native engine alone: collbench sweep --tuner FILE"]);
    text += &tuner::write(&[]);
    rows(advice.forced_rules())?.iter().for_each(|row| _ = writeln!(text, "{NATIVE_PREFIX}{row}"));
    Ok(text)
}

pub(super) fn example_plugin_rules(advice: &Recommendation) -> Result<String> {
    let mut text = comment(provenance(advice));
    text += &comment([
        "For NCCL_TUNER_CONFIG_FILE: NVIDIA's example plugin, from NCCL 2.30.3, or collbench's native engine.",
        "That plugin forces a ring even for fp8, which NCCL keeps off rings above 8 ranks. collbench's plugin does not.",
    ]);
    text += &tuner::write(&[]);
    for row in rows(advice.forced_rules())? {
        let _ = writeln!(text, "{}{row}", if nccl_can_run(&row) { "" } else { NATIVE_PREFIX });
    }
    let _ = writeln!(text, "{FALLBACK_LINE}");
    text += &comment([
        "The example plugin runs a call that matches no row on one channel, and a row must name an algorithm.",
        "So these rows repeat the engine's own choice where it was seen, and take a ring everywhere else.",
        "On shapes that were not measured, that may be slower than NCCL's choice. collbench's plugin needs no such rows.",
    ]);
    let fallbacks =
        rows(advice.own_choices.iter())?.into_iter().filter(nccl_can_run).chain(catch_all(advice));
    fallbacks.for_each(|row| _ = writeln!(text, "{row}"));
    Ok(text)
}

/// Rings for every collective, size and shape. Later rows serve when `NCCL_PROTO` rules the earlier ones out.
fn catch_all(advice: &Recommendation) -> Vec<tuner::Rule> {
    let is_barred = |protocol: Protocol| {
        advice.barred.iter().any(|barred| barred.algorithm == "ring" && barred.protocol == protocol.name())
    };
    let rings = [
        (Protocol::Ll, FALLBACK_LL_BYTES),
        (Protocol::Simple, u64::MAX),
        (Protocol::Ll128, u64::MAX),
        (Protocol::Ll, u64::MAX),
    ];
    let ring = |collective, (protocol, max_bytes)| tuner::Rule {
        collective,
        min_bytes: 0,
        max_bytes,
        algorithm: Algorithm::Ring,
        protocol,
        channels: None,
        nodes: None,
        ranks: None,
        calls: None,
        registered: None,
    };
    let usable = || rings.into_iter().filter(|&(protocol, _)| !is_barred(protocol));
    plugin::COLLECTIVES
        .into_iter()
        .flat_map(|collective| usable().map(move |each| ring(collective, each)))
        .collect()
}

/// MSCCL's parser takes only the plainest XML, and comments only before the root.
pub(super) fn msccl_algos(advice: &Recommendation) -> Option<String> {
    let mut loads = advice.msccl.iter().flat_map(|file| &file.loads).peekable();
    loads.peek()?;
    let mut text = format!(
        "<!-- {} Not measured for NCCL on a cluster, nor on MSCCL: these ranges come from the native engine. -->\n<msccl_algos>\n",
        format_args!("Written by {SIGNATURE} {FORMAT}.")
    );
    for load in loads {
        let (path, protocol) = (escape(&load.path), configured_name(load.protocol));
        // MSCCL's upper bound is exclusive.
        let (first, end) = (load.min_bytes, load.max_bytes + 1);
        let _ = writeln!(
            text,
            r#"  <load path="{path}" minbytes="{first}" maxbytes="{end}" proto="{protocol}"/>"#
        );
    }
    Some(text + "</msccl_algos>\n")
}
