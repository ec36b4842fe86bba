//! The files that hold rules: the plugin, the table for other tuners, and the ranges for MSCCL.

use std::fmt::Write;

use collbench_core::Result;
use collbench_core::collective::{Algorithm, Collective, Protocol};
use collbench_core::settings::tuner;
use collbench_core::settings::tuner::{FALLBACK_LINE, NATIVE_PREFIX};
use quick_xml::escape::escape;

use super::plugin::{COLLECTIVES, build_plugin};
use super::{SIGNATURE, comment, provenance};
use crate::tune::setting::{Pair, nccl_spelling};
use crate::tune::{AdvisedRule, FORMAT, Recommendation};

/// Where nothing was measured, the example plugin gets LL up to this size.
const FALLBACK_LL_BYTES: u64 = 64 << 10;

pub fn rules_file(advice: &Recommendation) -> String {
    if advice.is_for_nccl() { example_plugin_rules(advice) } else { native_rules(advice) }
}

/// Where there is no rule, it repeats the choices of the site's tuner that it displaces.
pub fn plugin_of(advice: &Recommendation) -> Result<Vec<u8>> {
    let mut repeated = Vec::new();
    for ranges in advice.rules.chunk_by(AdvisedRule::shares_calls_with) {
        let (last, earlier) = (&ranges[ranges.len() - 1], &ranges[..ranges.len() - 1]);
        let beyond = AdvisedRule {
            min_bytes: last.max_bytes.saturating_add(1),
            max_bytes: u64::MAX,
            pair: None,
            ..last.clone()
        };
        for range in earlier.iter().chain([&beyond, last]).filter(|range| !range.is_forced()) {
            repeated.extend(advice.site_choices.iter().filter_map(|choice| choice.within(range)));
        }
    }
    let rules = Vec::from_iter(rows(advice.rules.iter().chain(&repeated)).filter(nccl_can_run));
    build_plugin(&rules, &provenance(advice).join(" "))
}

/// Those that overrule the engine, as a tuner takes them.
fn rows<'a>(rules: impl IntoIterator<Item = &'a AdvisedRule>) -> impl Iterator<Item = tuner::Rule> {
    rules.into_iter().filter_map(
        |&AdvisedRule { collective, shape, min_bytes, max_bytes, pair, channels, .. }| {
            let (channels, nodes, ranks) =
                ((channels > 0).then_some(channels), Some(shape.nodes), Some(shape.ranks));
            Some(tuner::Rule {
                min_bytes,
                channels,
                nodes,
                ranks,
                ..on_any_shape(collective, pair?, max_bytes)
            })
        },
    )
}

fn on_any_shape(collective: Collective, (algorithm, protocol): Pair, max_bytes: u64) -> tuner::Rule {
    let (min_bytes, channels, nodes, ranks, calls, registered) = Default::default();
    tuner::Rule {
        collective,
        min_bytes,
        max_bytes,
        algorithm,
        protocol,
        channels,
        nodes,
        ranks,
        calls,
        registered,
    }
}

fn nccl_can_run(rule: &tuner::Rule) -> bool {
    let has_flag_protocols = matches!(rule.algorithm, Algorithm::Ring | Algorithm::Tree);
    rule.suits_nccl() && (has_flag_protocols || rule.protocol == Protocol::Simple)
}

/// NVIDIA's plugin takes every line for a comment.
fn native_rules(advice: &Recommendation) -> String {
    let mut text =
        comment(provenance(advice)) + &comment(["For the native engine alone: collbench sweep --tuner FILE"]);
    text += &tuner::write(&[]);
    rows(&advice.rules).for_each(|row| _ = writeln!(text, "{NATIVE_PREFIX}{row}"));
    text
}

pub fn example_plugin_rules(advice: &Recommendation) -> String {
    let mut text = comment(provenance(advice));
    text += &comment([
        "For NCCL_TUNER_CONFIG_FILE: NVIDIA's example plugin, from NCCL 2.30.3, or collbench's native engine.",
        "That plugin forces a ring even for fp8, which NCCL keeps off rings above 8 ranks. collbench's plugin does not.",
    ]);
    text += &tuner::write(&[]);
    for row in rows(&advice.rules) {
        let _ = writeln!(text, "{}{row}", if nccl_can_run(&row) { "" } else { NATIVE_PREFIX });
    }
    let _ = writeln!(text, "{FALLBACK_LINE}");
    text += &comment([
        "The example plugin runs a call that matches no row on one channel, and a row must name an algorithm.",
        "So these rows repeat the engine's own choice where it was seen, and take a ring everywhere else.",
        "On shapes that were not measured, that may be slower than NCCL's choice. collbench's plugin needs no such rows.",
    ]);
    let fallbacks = rows(&advice.own_choices).filter(nccl_can_run).chain(catch_all(advice));
    fallbacks.for_each(|row| _ = writeln!(text, "{row}"));
    text
}

/// Rings for every collective, size and shape. Later rows serve when `NCCL_PROTO` rules the earlier ones out.
fn catch_all(advice: &Recommendation) -> impl Iterator<Item = tuner::Rule> {
    let rings = [
        (Protocol::Ll, FALLBACK_LL_BYTES),
        (Protocol::Simple, u64::MAX),
        (Protocol::Ll128, u64::MAX),
        (Protocol::Ll, u64::MAX),
    ];
    let all = COLLECTIVES.into_iter().flat_map(move |collective| {
        rings.map(|(protocol, max_bytes)| on_any_shape(collective, (Algorithm::Ring, protocol), max_bytes))
    });
    all.filter(|row| advice.barred.iter().all(|it| it.setting.pair != Some((row.algorithm, row.protocol))))
}

/// MSCCL's parser takes only the plainest XML, and comments only before the root.
pub fn msccl_algos(advice: &Recommendation) -> Option<String> {
    let mut loads = advice.msccl.iter().flat_map(|file| &file.loads).peekable();
    loads.peek()?;
    let mut text = format!(
        "<!-- Written by {SIGNATURE} {FORMAT}. Not measured for NCCL on a cluster, nor on MSCCL: these ranges come from the native engine. -->\n<msccl_algos>\n",
    );
    for load in loads {
        let (path, protocol) = (escape(&load.path), nccl_spelling(load.protocol.name()));
        // MSCCL's upper bound is exclusive.
        let (first, end) = (load.min_bytes, load.max_bytes + 1);
        let _ = writeln!(
            text,
            r#"  <load path="{path}" minbytes="{first}" maxbytes="{end}" proto="{protocol}"/>"#
        );
    }
    Some(text + "</msccl_algos>\n")
}
