//! Sets of intervals of time.

use crate::Span;

/// In order, and without overlap.
pub fn merged(spans: Vec<Span>) -> Vec<Span> {
    bridged(spans, |_| false)
}

/// The same, with the gaps that `closes` chooses filled.
pub fn bridged(mut spans: Vec<Span>, closes: impl Fn(Span) -> bool) -> Vec<Span> {
    spans.sort_unstable_by(|one, other| one.start_us.total_cmp(&other.start_us));
    spans.dedup_by(|next, kept| {
        let gap = Span { start_us: kept.end_us, end_us: next.start_us };
        let joins = gap.duration_us() <= 0.0 || closes(gap);
        if joins {
            kept.end_us = kept.end_us.max(next.end_us);
        }
        joins
    });
    spans.shrink_to_fit();
    spans
}

/// How much of `span` lies outside `merged`.
pub fn outside_us(span: Span, merged: &[Span]) -> f64 {
    let first = merged.partition_point(|other| other.end_us <= span.start_us);
    let crossing = merged[first..].iter().take_while(|other| other.start_us < span.end_us);
    let inside_us: f64 =
        crossing.map(|other| other.end_us.min(span.end_us) - other.start_us.max(span.start_us)).sum();
    (span.duration_us() - inside_us).max(0.0)
}
