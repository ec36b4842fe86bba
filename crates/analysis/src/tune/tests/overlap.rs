//! Advice from rows that ran beside a matrix product.

use collbench_core::collective::GemmShape;
use collbench_run::{Overlap, OverlapTimes, Row, Slowed, Timing};

use super::machine::{grid, row};
use super::{advise, warns};

const PRODUCT_US: f64 = 1500.0;

/// Alone, 32 channels are fastest. Each takes one of 132 multiprocessors from the product for as long as it runs,
/// and from 8 on the product is the last to finish.
pub fn beside(
    bytes: u64,
    pair: Option<(&str, collbench_core::collective::Protocol)>,
    channels: Option<u32>,
) -> Row {
    let count = f64::from(channels.unwrap_or(32));
    let collective_us = 400.0 + 8000.0 / count;
    let product_us = PRODUCT_US + collective_us * count / 132.0;
    let row = row(bytes, pair, channels, collective_us);
    let both_us = collective_us.max(product_us);
    let times = OverlapTimes {
        both: Timing { median_us: both_us, low_us: both_us, high_us: both_us, ..row.timing.unwrap() },
        product: Slowed { alone_us: PRODUCT_US, beside_us: product_us },
        collective: Slowed { alone_us: collective_us, beside_us: collective_us },
    };
    Row { overlap: Some(Overlap { shape: GemmShape { m: 8, n: 8, k: 8 }, times: Some(times) }), ..row }
}

#[test]
fn the_time_for_both_decides() {
    let rows = grid(beside);
    let alone = Vec::from_iter(rows.iter().map(|row| Row { overlap: None, ..row.clone() }));
    assert!(advise(&alone).keeps_defaults());

    let advice = advise(&[rows, alone].concat());
    assert_eq!((advice.max_nchannels, advice.forced_rules().count()), (Some(8), 0));
    let curve = Vec::from_iter(advice.curve.iter().map(|point| point.limits_time_us.unwrap().round()));
    assert_eq!(curve[curve.len() - 4..], [2400.0, 1585.0, 1609.0, 1658.0]);
    assert!(advice.gain_sentences().iter().any(|sentence| sentence.contains("gemm:8x8x8")));
    assert!(warns(&advice, "are for NCCL beside gemm:8x8x8, and leave out 903 rows of NCCL."));
}
