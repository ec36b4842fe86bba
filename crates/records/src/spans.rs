//! Sets of intervals of time.

use crate::Span;

/// In order, with those that are at most `gap_us` apart made one.
pub fn merged(mut spans: Vec<Span>, gap_us: f64) -> Vec<Span> {
    spans.sort_unstable_by(|one, other| one.start_us.total_cmp(&other.start_us));
    spans.dedup_by(|next, kept| {
        let joins = next.start_us <= kept.end_us + gap_us;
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
