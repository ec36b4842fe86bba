//! Rows that are too little off to be outliers, and that the advice must still not depend on.

use collbench_core::collective::Protocol;
use collbench_run::{Row, Used};

use super::choices::changed;
use super::machine::{add_noise, row, scale, sizes};
use super::{advise, warns};
use crate::tune::Recommendation;

const LAST: u64 = 1 << 30;
const RING: Option<(&str, Protocol)> = Some(("ring", Protocol::Simple));

/// The defaults on a straight line, and a ring that takes `ratio` times as long. The rows do not say what ran.
fn beside_a_ring(ratio: impl Fn(u64) -> f64) -> Vec<Row> {
    let both = |bytes: u64| {
        let time_us = 20.0 + bytes as f64 / 1e5;
        [row(bytes, None, None, time_us), row(bytes, RING, None, time_us * ratio(bytes))]
    };
    let mut rows = changed(sizes().flat_map(both).collect(), |row| row.used = Used::default());
    add_noise(&mut rows, 0.002, 0.002, &mut fastrand::Rng::with_seed(1));
    rows
}

/// With the defaults' rows at some sizes that many times slower.
fn slow_defaults(rows: Vec<Row>, sizes: &[u64], factor: f64) -> Vec<Row> {
    let is_slow = |row: &Row| row.cell.algorithm.is_auto() && sizes.contains(&row.cell.bytes);
    changed(rows, |row| scale(row, if is_slow(row) { factor } else { 1.0 }))
}

/// The rows, and a second measurement of those at some sizes.
fn repeated(rows: Vec<Row>, sizes: &[u64]) -> Vec<Row> {
    let again = Vec::from_iter(rows.iter().filter(|row| sizes.contains(&row.cell.bytes)).cloned());
    [rows, changed(again, |row| scale(row, 1.001))].concat()
}

fn ruled(advice: &Recommendation) -> Vec<u64> {
    sizes().filter(|&bytes| advice.forced_rules().any(|rule| rule.covers(bytes))).collect()
}

#[test]
fn one_fast_row_makes_no_rule_until_it_is_repeated() {
    for (bytes, factor) in sizes().flat_map(|bytes| [1.13, 1.2].map(|factor| (bytes, factor))) {
        let rows = beside_a_ring(|at| if at == bytes { 1.07 / factor } else { 1.07 });
        assert_eq!(ruled(&advise(&rows)), [0; 0], "{bytes} {factor}");
        assert_eq!(ruled(&advise(&repeated(rows, &[bytes]))), [bytes], "{bytes} {factor}");
    }
    let advice = advise(&beside_a_ring(|at| if at == LAST { 1.11 / 1.2 } else { 1.11 }));
    assert_eq!(advice.headline(), "Keep the defaults.");
    assert!(advice.passed_over[0].ends_with("Sweep 1 GiB again, and give `tune` both runs."), "{advice:?}");
}

#[test]
fn one_fast_row_does_not_carry_a_rule_to_where_it_loses() {
    let advice = advise(&beside_a_ring(|at| {
        0.5 + 0.61 * (at as f64 / LAST as f64).powf(0.2) / if at == LAST { 1.3 } else { 1.0 }
    }));
    assert!(ruled(&advice).contains(&(128 << 20)) && !ruled(&advice).contains(&LAST), "{:?}", advice.rules);
}

#[test]
fn slow_defaults_at_the_two_first_or_last_sizes_make_no_rule_until_they_are_repeated() {
    for pair in [[1 << 10, 2 << 10], [LAST / 2, LAST]] {
        for (factor, ratio) in [(1.1, 1.0), (1.3, 1.2), (3.0, 1.0), (3.0, 2.0), (50.0, 1.2)] {
            let rows = slow_defaults(beside_a_ring(|_| ratio), &pair, factor);
            let advice = advise(&rows);
            let case = format!("{pair:?} {factor} {ratio}: {advice:?}");
            assert!(
                advice.keeps_defaults() && advice.passed_over.len() + advice.set_aside.len() > 0,
                "{case}"
            );
            let confirmed = ruled(&advise(&repeated(rows, &pair)));
            assert!(pair.iter().all(|bytes| confirmed.contains(bytes)), "{case}");
        }
    }
}

#[test]
fn a_slow_range_of_three_sizes_is_real_at_an_end_too() {
    for range in [[1 << 10, 2 << 10, 4 << 10], [1 << 20, 2 << 20, 4 << 20], [LAST / 4, LAST / 2, LAST]] {
        let advice = advise(&slow_defaults(beside_a_ring(|_| 1.2), &range, 2.0));
        assert_eq!(ruled(&advice), range);
    }
}

#[test]
fn a_rule_that_gains_without_the_rows_in_doubt_stays_and_promises_only_that() {
    let advice = advise(&slow_defaults(beside_a_ring(|_| 0.8), &[LAST / 2, LAST], 2.0));
    assert_eq!(ruled(&advice), Vec::from_iter(sizes()));
    let gain = advice.gain.rules.unwrap();
    assert_eq!(gain.to_string(), "1.25x (1.25 to 1.34)");
    assert!(warns(&advice, "at 512 MiB and 1 GiB is not counted in full"), "{:?}", advice.warnings);
}

#[test]
fn a_bend_at_the_last_size_is_believed_if_other_channel_counts_share_it() {
    let rows = beside_a_ring(|at| if at == LAST { 1.11 / 1.2 } else { 1.11 });
    let rings = Vec::from_iter(rows.iter().filter(|row| !row.cell.algorithm.is_auto()).cloned());
    let fewer = changed(rings, |row| {
        row.cell.channels = Some(4);
        scale(row, 1.5);
    });
    assert_eq!(ruled(&advise(&[rows, fewer].concat())), [LAST]);
}

#[test]
fn one_fast_row_does_not_make_a_limit_safe() {
    let both = |bytes: u64| {
        let time_us = 20.0 + bytes as f64 / 1e5;
        let limited_us = if bytes == 64 << 20 { time_us * 0.99 } else { 10.0 + bytes as f64 / 0.9e5 };
        [row(bytes, None, None, time_us), row(bytes, None, Some(8), limited_us)]
    };
    let mut rows = Vec::from_iter([10, 14, 18, 22, 26].into_iter().flat_map(|shift| both(1 << shift)));
    add_noise(&mut rows, 0.0, 0.002, &mut fastrand::Rng::with_seed(1));
    let advice = advise(&rows);
    assert_eq!(advice.max_nchannels, None);
    assert!(advice.passed_over[0].ends_with("Sweep 64 MiB again."), "{:?}", advice.passed_over);
}

#[test]
fn an_outlier_is_named_with_the_bound_that_it_breaks() {
    let bound_us = |factor, words| {
        let advice = advise(&slow_defaults(beside_a_ring(|_| 1.2), &[1 << 24], factor));
        let (_, rest) = advice.set_aside[0].reason.split_once(words).unwrap();
        rest.trim_end_matches(" us").parse::<f64>().unwrap()
    };
    // The true time is 187.8 µs.
    assert!((187.0..220.0).contains(&bound_us(3.0, "give at most ")));
    assert!((100.0..189.0).contains(&bound_us(0.2, "give at least ")));
}

#[test]
fn a_fast_row_of_the_defaults_is_set_aside_if_what_they_ran_took_longer() {
    for stray in sizes() {
        let three = |bytes: u64| {
            let time_us = 20.0 + bytes as f64 / 1e5;
            let own_us = if bytes == stray { 0.7 * time_us } else { time_us };
            let tree = row(bytes, Some(("tree", Protocol::Ll)), None, 0.7 * time_us);
            [row(bytes, None, None, own_us), row(bytes, None, Some(32), time_us), tree]
        };
        let advice = advise(&Vec::from_iter(sizes().flat_map(three)));
        assert_eq!(Vec::from_iter(advice.set_aside.iter().map(|it| it.bytes)), [stray]);
        assert!(ruled(&advice).len() >= sizes().count() - 1, "{stray}: {:?}", ruled(&advice));
    }
}

#[test]
fn the_defaults_are_not_cleared_across_a_gap_that_is_too_wide_to_bridge() {
    let headline = |lost: std::ops::Range<u64>| {
        let mut rows = beside_a_ring(|_| 1.2);
        rows.retain(|row| !(row.cell.algorithm.is_auto() && lost.contains(&row.cell.bytes)));
        advise(&rows).headline()
    };
    assert_eq!(headline(1 << 20..1 << 21), "Keep the defaults.");
    assert!(headline(1 << 20..1 << 24).starts_with("This run cannot tell"));
}
