//! Differences other than in the median time: cells that were lost or went wrong, and changes in what ran.

use std::collections::BTreeSet;

use collbench_run::{Row, Used};
use serde::Serialize;

use super::matching::{Matched, Pair};
use super::side::Side;
use super::span::Span;

/// One repeat is noisier than the median of several. It must be this far over the limit, at so many sizes in a row.
const REPEAT_MARGIN: f64 = 1.25;
const REPEAT_SIZES: usize = 3;

/// The same thing, at neighbouring sizes of one series.
#[derive(Debug, Serialize)]
pub struct Event {
    #[serde(flatten)]
    pub span: Span,
    /// A status, `missing`, or the changes in the `_used` columns.
    pub outcome: String,
    /// The second run's note on the smallest size.
    pub note: String,
}

pub fn lost(matched: &Matched) -> Vec<Event> {
    events(matched, |pair| {
        let status = || culprit(&pair.second).map_or("missing".into(), |row| row.status.to_string());
        (pair.first.is_ok() && !pair.second.is_ok()).then(status)
    })
}

pub fn faults(matched: &Matched) -> Vec<Event> {
    events(matched, |pair| {
        let (before, now) = (pair.first.fault(), pair.second.fault().filter(|_| !pair.first.is_ok())?);
        Some(match before {
            Some(before) if before.status == now.status => format!("{} again", now.status),
            Some(before) => format!("{}, after {}", now.status, before.status),
            None => now.status.to_string(),
        })
    })
}

/// Cells that are `ok` in both runs, and still cannot be compared.
pub fn untimed(matched: &Matched) -> Vec<Event> {
    events(matched, |pair| {
        let sides = [&pair.first, &pair.second];
        (sides.iter().all(|side| side.is_ok()) && sides.iter().any(|side| side.time_us().is_none()))
            .then(|| "a time is 0".into())
    })
}

/// Losses that a median can hide: the slowest repeat is slower than the first run's slowest, or the fastest than its
/// fastest. `limit` is a share of the first time.
pub fn slower_repeats(matched: &Matched, limit: f64) -> Vec<Event> {
    let factor = REPEAT_MARGIN * (1.0 + limit);
    let of = |name: &str, pick: fn(f64, f64) -> f64, needs_as_many: bool| {
        events(matched, |pair| {
            // Which groups are paired by rank depends on their medians, and with fewer repeats the fastest is slower anyway.
            let repeats = pair.second.rows.len();
            let is_fair =
                !pair.is_ranked && repeats > 1 && (!needs_as_many || repeats >= pair.first.rows.len());
            let time_us =
                |side: &Side| side.timings().map(|it| it.median_us).reduce(pick).filter(|&us| us > 0.0);
            (is_fair && time_us(&pair.second)? > factor * time_us(&pair.first)?).then(|| {
                format!("the {name} repeat is over {:.0}% slower than before", 100.0 * (factor - 1.0))
            })
        })
    };
    let all = of("slowest", f64::max, false).into_iter().chain(of("fastest", f64::min, true));
    all.filter(|event| event.span.cells >= REPEAT_SIZES).collect()
}

/// The hosts that only the second run has, and only in cells with nothing to stand against.
pub fn unjudged_hosts<'a>(matched: &Matched<'a>) -> Vec<String> {
    let (mut known, mut added) = (BTreeSet::new(), BTreeSet::new());
    let hosts = |side: &Side<'a>| side.rows.first().copied().into_iter().flat_map(|row| &row.location.nodes);
    for Pair { first, second, .. } in &matched.pairs {
        known.extend(hosts(first));
        if first.rows.is_empty() { &mut added } else { &mut known }.extend(hosts(second));
    }
    added.difference(&known).map(|&host| host.clone()).collect()
}

pub fn used_changes(matched: &Matched) -> Vec<Event> {
    events(matched, |pair| {
        let (first, second) =
            (columns(&pair.first.rows.first()?.used), columns(&pair.second.rows.first()?.used));
        // A column that one run leaves empty is unknown, and not changed.
        let change = |((name, first), (_, second)): ((_, Option<String>), (_, Option<String>))| {
            first
                .zip(second)
                .filter(|(first, second)| first != second)
                .map(|(first, second)| format!("{name} {first} -> {second}"))
        };
        let changes: Vec<String> = first.into_iter().zip(second).filter_map(change).collect();
        (!changes.is_empty()).then(|| changes.join(", "))
    })
}

fn columns(used: &Used) -> [(&'static str, Option<String>); 5] {
    [
        ("algorithm", used.algorithm.clone().map(String::from)),
        ("protocol", used.protocol.map(|protocol| protocol.to_string())),
        ("channels", used.channels.map(|channels| channels.to_string())),
        ("threads", used.threads.map(|threads| threads.to_string())),
        ("transport", used.transport.map(|transport| transport.to_string())),
    ]
}

fn culprit<'a>(side: &'a Side) -> Option<&'a Row> {
    side.fault().or(side.rows.first().copied())
}

fn events(matched: &Matched, outcome: impl Fn(&Pair) -> Option<String>) -> Vec<Event> {
    let outcomes: Vec<(&Pair, Option<String>)> = matched.wanted().map(|pair| (pair, outcome(pair))).collect();
    let alike = outcomes.chunk_by(|(a, one), (b, other)| a.shares_series_with(b) && one == other);
    let event = |alike: &[(&Pair, Option<String>)]| {
        let outcome = alike[0].1.clone()?;
        let pairs: Vec<&Pair> = alike.iter().map(|&(pair, _)| pair).collect();
        let note = culprit(&pairs[0].second).map(|row| row.note.clone()).unwrap_or_default();
        Some(Event { span: Span::of(&pairs, matched), outcome, note })
    };
    alike.filter_map(event).collect()
}
