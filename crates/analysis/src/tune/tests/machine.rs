//! A made-up machine whose true times are known, and noisy sweeps of it.

use std::f64::consts::TAU;

use collbench_core::collective::{Backend, Protocol};
use collbench_run::{Engine, Row, Timing, Used, samples};
use fastrand::Rng;

use crate::tune::Recommendation;

pub const CHANNELS: [u32; 6] = [1, 2, 4, 8, 16, 32];

/// 1 KiB to 1 GiB.
pub fn sizes() -> impl Iterator<Item = u64> + Clone {
    (10..=30).map(|shift| 1 << shift)
}

pub fn pairs() -> impl Iterator<Item = (&'static str, Protocol)> + Clone {
    ["ring", "tree"]
        .into_iter()
        .flat_map(|algorithm| Protocol::ALL.iter().map(move |&each| (algorithm, each)))
}

/// An exact `ok` all-reduce of NCCL on 16 GPUs in two nodes. `None` is `auto`.
pub fn row(bytes: u64, pair: Option<(&str, Protocol)>, channels: Option<u32>, time_us: f64) -> Row {
    let mut row = samples::measured(0, Vec::new()).row;
    let cell = &mut row.cell;
    (cell.engine, cell.backend, cell.ranks, cell.nodes) = (Engine::Nccl, Backend::Cuda, 16, 2);
    (cell.algorithm, cell.protocol) = (pair.map_or("auto", |pair| pair.0).into(), pair.map(|pair| pair.1));
    (cell.bytes, cell.count, cell.channels) = (bytes, bytes / 4, channels);
    let (algorithm, protocol) = pair.unwrap_or(("ring", Protocol::Simple));
    let used = Used {
        algorithm: Some(algorithm.into()),
        protocol: Some(protocol),
        channels: channels.or(Some(32)),
        ..Used::default()
    };
    Row { virtual_nodes: false, used, timing: Some(timing(time_us, 0.0)), ..row }
}

fn timing(median_us: f64, error: f64) -> Timing {
    let (low_us, high_us) = (median_us * (-1.96 * error).exp(), median_us * (1.96 * error).exp());
    Timing { samples: 9, median_us, low_us, high_us, min_us: low_us, max_us: high_us }
}

pub fn scale(row: &mut Row, factor: f64) {
    let timing = row.timing.as_mut().unwrap();
    [&mut timing.median_us, &mut timing.low_us, &mut timing.high_us]
        .into_iter()
        .for_each(|time| *time *= factor);
}

/// Multiplies each time by normal noise of standard deviation `real`, and gives intervals that claim `stated`.
pub fn add_noise(rows: &mut [Row], real: f64, stated: f64, rng: &mut Rng) {
    for each in rows.iter_mut().filter_map(|row| row.timing.as_mut()) {
        let normal = (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos();
        *each = timing(each.median_us * (real * normal).exp(), stated);
    }
}

/// Every pair and `auto` under every count at every size, and `auto` alone.
pub fn grid(mut make: impl FnMut(u64, Option<(&'static str, Protocol)>, Option<u32>) -> Row) -> Vec<Row> {
    let mut rows = Vec::new();
    for bytes in sizes() {
        rows.push(make(bytes, None, None));
        for pair in pairs().map(Some).chain([None]) {
            rows.extend(CHANNELS.map(|channels| make(bytes, pair, Some(channels))));
        }
    }
    rows
}

/// Each pair has a latency, and a bandwidth that grows with channels until the links are full.
pub struct Machine {
    /// By pair: microseconds, and bytes a microsecond for one channel.
    pairs: Vec<(f64, f64)>,
    pub saturating_channels: u32,
    /// The engine takes every size for this many times as large, and so changes protocol at the wrong ones.
    pub misjudgement: f64,
    /// Whether small sizes leave channels idle.
    pub drops_channels: bool,
}

impl Machine {
    pub fn new(rng: &mut Rng) -> Self {
        let mut about = |value: f64| value * (0.75 + 0.5 * rng.f64());
        let typical = [(20.0, 3e3), (35.0, 9e3), (70.0, 13e3), (12.0, 2e3), (22.0, 6e3), (50.0, 9e3)];
        Self {
            pairs: typical.map(|(latency_us, rate)| (about(latency_us), about(rate))).into(),
            saturating_channels: 4 << rng.u32(0..3),
            misjudgement: [0.1, 0.3, 4.0, 10.0][rng.usize(0..4)],
            drops_channels: rng.bool(),
        }
    }

    fn channels_used(&self, bytes: u64, channels: u32) -> u32 {
        if self.drops_channels { channels.min((bytes >> 13).clamp(1, 64) as u32) } else { channels }
    }

    fn own_pair(&self, bytes: u64) -> (&'static str, Protocol) {
        let judged = |&pair: &_| self.time_us((bytes as f64 * self.misjudgement) as u64, Some(pair), None);
        pairs().min_by(|a, b| judged(a).total_cmp(&judged(b))).unwrap()
    }

    pub fn time_us(&self, bytes: u64, pair: Option<(&str, Protocol)>, channels: Option<u32>) -> f64 {
        let pair = pair.unwrap_or_else(|| self.own_pair(bytes));
        let (latency_us, rate) = self.pairs[pairs().position(|each| each == pair).unwrap()];
        let working = self.channels_used(bytes, channels.unwrap_or(32)).min(self.saturating_channels);
        latency_us + bytes as f64 / (rate * f64::from(working))
    }

    pub fn best(&self, bytes: u64) -> ((&'static str, Protocol), f64) {
        pairs()
            .map(|pair| (pair, self.time_us(bytes, Some(pair), None)))
            .min_by(|a, b| a.1.total_cmp(&b.1))
            .unwrap()
    }

    pub fn row(&self, bytes: u64, pair: Option<(&str, Protocol)>, channels: Option<u32>) -> Row {
        let mut row = row(bytes, pair, channels, self.time_us(bytes, pair, channels));
        let (algorithm, protocol) = pair.unwrap_or_else(|| self.own_pair(bytes));
        (row.used.algorithm, row.used.protocol) = (Some(algorithm.into()), Some(protocol));
        row.used.channels = Some(self.channels_used(bytes, channels.unwrap_or(32)));
        row
    }

    pub fn sweep(&self) -> Vec<Row> {
        grid(|bytes, pair, channels| self.row(bytes, pair, channels))
    }

    /// The time of a job that follows some advice.
    pub fn advised_us(&self, advice: &Recommendation, bytes: u64) -> f64 {
        match advice.forced_rules().find(|rule| rule.covers(bytes)) {
            Some(rule) => {
                let pair = rule.pair.map(|(algorithm, protocol)| (algorithm.name(), protocol));
                self.time_us(bytes, pair, Some(rule.channels).filter(|&channels| channels > 0))
            }
            None => self.time_us(bytes, None, advice.max_nchannels),
        }
    }

    /// How much longer than the true best some advice takes at a size.
    pub fn loss(&self, advice: &Recommendation, bytes: u64) -> f64 {
        self.advised_us(advice, bytes) / self.best(bytes).1 - 1.0
    }
}
