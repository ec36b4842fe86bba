//! The files that apply a recommendation.

use std::fmt::Write;
use std::path::Path;

use quick_xml::escape::escape;
use serde::{Deserialize, Serialize};

use super::advice::{FORMAT, Recommendation, Rule};
use super::basis::Platform;
use super::plugin;
use crate::collective::Protocol;
use crate::error::{Error, Result};
use crate::schedule::msccl::configured_name;
use crate::settings::tuner::{self, FALLBACK_LINE, NATIVE_PREFIX, RuleAlgorithm};

/// Where `sweep --tune` writes them, in its run folder.
pub const FOLDER: &str = crate::run::TUNED_FOLDER;
pub const CONF_FILE: &str = "nccl.conf";
pub const RULES_FILE: &str = "nccl_tuner.conf";
pub const PLUGIN_FILE: &str = "libnccl-tuner-collbench.so";
pub const MSCCL_FILE: &str = "msccl_algos.xml";
pub const ADVICE_FILE: &str = "tune.json";

/// Every file that `tune` writes holds this, which is how it knows what it may replace.
const SIGNATURE: &str = "collbench tune, format";
/// Where nothing was measured, the example plugin gets LL up to this size.
const FALLBACK_LL_BYTES: u64 = 64 << 10;

/// Each file's name, and its contents if this advice has any for it.
#[derive(Serialize, Deserialize)]
pub struct Files(Vec<(String, Option<Vec<u8>>)>);

impl Files {
    pub fn of(advice: &Recommendation) -> Result<Self> {
        let json = serde_json::to_string_pretty(advice).map_err(|cause| Error::failed(ADVICE_FILE, cause))?;
        let for_nccl: Vec<_> = rows(advice.forced_rules())?.into_iter().filter(nccl_can_run).collect();
        let files = [
            (CONF_FILE, Some(conf(advice).into_bytes())),
            (RULES_FILE, Some(tuner_conf(advice)?.into_bytes())),
            (PLUGIN_FILE, Some(plugin::build(&for_nccl, &provenance(advice).join(" "))?)),
            (MSCCL_FILE, msccl_algos(advice).map(String::into_bytes)),
            (ADVICE_FILE, Some((json + "\n").into_bytes())),
        ];
        Ok(Self(files.map(|(name, contents)| (name.into(), contents)).into()))
    }

    /// Replaces only files that `tune` wrote, and leaves alone those that are already right.
    pub fn write(&self, dir: &Path) -> Result<()> {
        let files = || self.0.iter().map(|(name, contents)| (dir.join(name), contents));
        if let Some((path, _)) = files().find(|(path, contents)| contents.is_some() && is_foreign(path)) {
            let cause = "`tune` did not write this file. Move it, or choose another --out";
            return Err(Error::invalid(path.display(), cause));
        }
        std::fs::create_dir_all(dir).map_err(|cause| Error::invalid(dir.display(), cause))?;
        for (path, contents) in files().filter(|(path, contents)| std::fs::read(path).ok() != **contents) {
            match contents {
                // A running job may have the old plugin mapped, so a file is never changed in place.
                Some(contents) => crate::settings::save(&path, contents),
                None if is_foreign(&path) => Ok(()),
                // Left from earlier advice, it would pass for a part of this.
                None => std::fs::remove_file(&path),
            }
            .map_err(|cause| Error::invalid(path.display(), cause))?;
        }
        Ok(())
    }
}

/// Reads a `tune.json`.
pub fn read(path: &Path) -> Result<Recommendation> {
    let malformed = |cause| Error::invalid(path.display(), cause);
    let text = crate::settings::read_text(path)?;
    let json: serde_json::Value = serde_json::from_str(&text).map_err(malformed)?;
    // The version comes first: a later format may differ in any other field.
    if json["format"] != FORMAT {
        let cause = format!("its format is {}, and this release of collbench reads {FORMAT}", json["format"]);
        return Err(Error::invalid(path.display(), cause));
    }
    serde_json::from_value(json).map_err(malformed)
}

fn is_foreign(path: &Path) -> bool {
    let is_signed = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).contains(SIGNATURE);
    path.exists() && !std::fs::read(path).is_ok_and(is_signed) && read(path).is_err()
}

/// Who wrote a file, and what it can be trusted for.
fn provenance(advice: &Recommendation) -> [String; 2] {
    let basis = &advice.basis;
    let measured = || format!("Measured on {}.", Platform::of_basis(basis).name());
    let plain = |text: String| text.replace(char::is_control, " ");
    [format!("Written by {SIGNATURE} {FORMAT}."), plain(basis.caveat.clone().unwrap_or_else(measured))]
}

fn comment(lines: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    lines.into_iter().map(|line| format!("# {}\n", line.as_ref())).collect()
}

fn conf(advice: &Recommendation) -> String {
    let mut text = comment(provenance(advice));
    text += &comment([if advice.has_limits() {
        "Name this file in NCCL_CONF_FILE, or add its lines to the file that you have. The environment wins over both."
    } else {
        "The default channel limits are best, so this file sets nothing."
    }]);
    advice.variables().iter().for_each(|(name, value)| _ = writeln!(text, "{name}={value}"));
    text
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

/// How many of the rules NCCL's files leave out.
pub fn native_only(advice: &Recommendation) -> usize {
    rows(advice.forced_rules()).map_or(0, |rows| rows.iter().filter(|row| !nccl_can_run(row)).count())
}

fn nccl_can_run(rule: &tuner::Rule) -> bool {
    let has_flag_protocols = matches!(rule.algorithm, RuleAlgorithm::Ring | RuleAlgorithm::Tree);
    rule.suits_nccl() && (has_flag_protocols || rule.protocol == Protocol::Simple)
}

fn tuner_conf(advice: &Recommendation) -> Result<String> {
    let mut text = comment(provenance(advice));
    text += &comment([
        "For NCCL_TUNER_CONFIG_FILE: NVIDIA's example plugin, from NCCL 2.30.3, or collbench's native engine.",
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
        algorithm: RuleAlgorithm::Ring,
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
fn msccl_algos(advice: &Recommendation) -> Option<String> {
    let mut loads = advice.msccl.iter().flat_map(|file| &file.loads).peekable();
    loads.peek()?;
    let mut text = format!(
        "<!-- {} Not measured for NCCL on a cluster, nor on MSCCL: these ranges come from the native engine. -->\n<msccl_algos>\n",
        provenance(advice)[0]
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
